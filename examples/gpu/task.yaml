# tow launch -c gpu task.yaml
# GPU stands for any model; `tow gpus list` has the names.
resources:
  accelerators: GPU:2
  autostop: 10m
run: |
  echo "my GPUs are $CUDA_VISIBLE_DEVICES"
  if command -v nvidia-smi >/dev/null; then nvidia-smi --list-gpus; fi
