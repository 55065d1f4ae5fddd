"""Adds up one number from each rank, on CPUs."""

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the sum is {total.item()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
