# tow launch -c hello task.yaml
name: hello
num_nodes: 2
resources:
  accelerators: H100:2
workdir: .
envs:
  GREETING: hello
setup: echo "setting up $SLURMD_NODENAME"
run: sh greet.sh
