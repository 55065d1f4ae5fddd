"""For `sky.clouds.Slurm()`."""

from towline._task import Slurm

__all__ = ["Slurm"]
