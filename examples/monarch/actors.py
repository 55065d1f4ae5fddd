"""python actors.py: an actor answers from each of two nodes, which are then released."""

import os

from monarch.actor import Actor, endpoint

import towline
from towline.monarch import TowlineJob


class Greeter(Actor):  # type: ignore[misc]
    @endpoint  # type: ignore[untyped-decorator]
    def greet(self) -> str:
        return f"hello from {os.environ['SLURMD_NODENAME']}"


job = TowlineJob(meshes={"workers": 2}, resources=towline.Resources(cpus=2))

if __name__ == "__main__":
    try:
        greeters = job.state().workers.spawn_procs().spawn("greeters", Greeter)
        print(*greeters.greet.call().get().values(), sep="\n")
    finally:
        job.kill()
