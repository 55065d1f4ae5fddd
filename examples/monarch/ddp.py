"""python ddp.py: Monarch's actors fit a line with DistributedDataParallel, on two nodes' CPUs.

Only the nodes need PyTorch, which their setup installs.
"""

import os

from monarch.actor import Actor, current_rank, current_size, endpoint

import towline
from towline.monarch import TowlineJob


class Trainer(Actor):  # type: ignore[misc]
    @endpoint  # type: ignore[untyped-decorator]
    def train(self, steps: int) -> str:
        import torch
        import torch.distributed as dist

        # Towline has set MASTER_ADDR and MASTER_PORT on every node.
        rank, size = current_rank().rank, current_size()
        dist.init_process_group("gloo", rank=rank, world_size=size["hosts"] * size["cpus"])
        line = torch.nn.Linear(1, 1)
        model = torch.nn.parallel.DistributedDataParallel(line)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        # Each rank has data of its own, and all end with the same weights.
        x = torch.randn(64, 1, generator=torch.Generator().manual_seed(rank))
        for _ in range(steps):
            optimizer.zero_grad()
            (model(x) - (3 * x + 1)).square().mean().backward()
            optimizer.step()
        dist.destroy_process_group()
        slope, offset = line.weight.item(), line.bias.item()
        return f"rank {rank} on {os.environ['SLURMD_NODENAME']}: y = {slope:.2f}x + {offset:.2f}"


job = TowlineJob(
    meshes={"trainers": 2},
    resources=towline.Resources(cpus=2, memory=4),
    setup="python -c 'import torch' 2>/dev/null || pip install --quiet torch",
)

if __name__ == "__main__":
    try:
        processes = job.state().trainers.spawn_procs(per_host={"cpus": 2})
        print(*processes.spawn("trainers", Trainer).train.call(100).get().values(), sep="\n")
    finally:
        job.kill()
