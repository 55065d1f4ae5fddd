# tow launch -c ddp task.yaml
name: all-reduce
num_nodes: 2
workdir: .
resources:
  cpus: 2
  memory: 4
setup: python -c 'import torch' 2>/dev/null || pip install --quiet torch
run: |
  python -m torch.distributed.run --nnodes="$SKYPILOT_NUM_NODES" --node-rank="$SKYPILOT_NODE_RANK" \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" --nproc-per-node=1 all_reduce.py
