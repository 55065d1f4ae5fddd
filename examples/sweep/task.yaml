# tow jobs launch task.yaml --sweep LR=0.01,0.1,0.5
# tow jobs gather train results
name: train
resources:
  accelerators: GPU:1
workdir: .
envs:
  LR: # has no value, so each launch must give one
run: python train.py "$LR"
