# tow jobs launch task.yaml
# Each task starts once the one before has succeeded, in the same workdir.
name: pipeline
---
name: prepare
resources:
  cpus: 2
run: seq 1000 >data.txt
---
name: train
resources:
  accelerators: GPU:1
run: echo "training on $(wc -l <data.txt) lines with GPU $CUDA_VISIBLE_DEVICES"
