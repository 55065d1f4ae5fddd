"""Run GPU work on Slurm from Python, with SkyPilot's names: `import towline as sky`."""

from importlib.metadata import version as _version

from towline import clouds, exceptions, jobs
from towline._allocations import cancel, down, exec, job_status, launch, queue, status, tail_logs
from towline._records import ClusterStatus, JobStatus, ManagedJobStatus, Record, StatusRefreshMode
from towline._requests import RequestId, get, stream_and_get
from towline._task import Resources, Slurm, Task

__version__ = _version("towline")

__all__ = [
    "ClusterStatus",
    "JobStatus",
    "ManagedJobStatus",
    "Record",
    "RequestId",
    "Resources",
    "Slurm",
    "StatusRefreshMode",
    "Task",
    "cancel",
    "clouds",
    "down",
    "exceptions",
    "exec",
    "get",
    "job_status",
    "jobs",
    "launch",
    "queue",
    "status",
    "stream_and_get",
    "tail_logs",
]
