# tow launch -c box task.yaml
# The site needs Pyxis or Apptainer. --image-id tries another image.
resources:
  image_id: docker:busybox:1.36
  accelerators: GPU:1
  autostop: 10m
setup: echo "what setup installs stays" >/installed
run: |
  cat /installed
  echo "I am $(id -un), in $PWD, with GPU $CUDA_VISIBLE_DEVICES"
