"""Run GPU work on Slurm from Python, with SkyPilot's names: `import towline as sky`."""

from towline import (
    backends,
    clouds,
    core,
    data,
    exceptions,
    jobs,
    resources,
    skylet,
    slurm,
    task,
    utils,
)
from towline._allocation_jobs import (
    cancel,
    download_logs,
    hook_logs,
    job_status,
    queue,
    tail_logs,
    wait,
)
from towline._allocations import autostop, down, exec, launch, start, status, stop
from towline._files import clean, gather, storage_delete, storage_gather, storage_ls, sync
from towline._ports import endpoints, forward
from towline._records import ClusterStatus, JobStatus, ManagedJobStatus, Record, StatusRefreshMode
from towline._requests import RequestId, get, stream_and_get
from towline._server import api_info, api_start, api_stop, own_version
from towline._sites import check, gpus, metrics, profile, render, top, usage
from towline._task import Resources, Task
from towline.clouds import Slurm
from towline.dag import Dag, DagExecution
from towline.data import Storage, StorageMode, StoreType
from towline.functions import Executor
from towline.jobs import sbatch

__version__ = own_version()

__all__ = [
    "ClusterStatus",
    "Dag",
    "DagExecution",
    "Executor",
    "JobStatus",
    "ManagedJobStatus",
    "Record",
    "RequestId",
    "Resources",
    "Slurm",
    "StatusRefreshMode",
    "Storage",
    "StorageMode",
    "StoreType",
    "Task",
    "api_info",
    "api_start",
    "api_stop",
    "autostop",
    "backends",
    "cancel",
    "check",
    "clean",
    "clouds",
    "core",
    "data",
    "down",
    "download_logs",
    "endpoints",
    "exceptions",
    "exec",
    "forward",
    "gather",
    "get",
    "gpus",
    "hook_logs",
    "job_status",
    "jobs",
    "launch",
    "metrics",
    "profile",
    "queue",
    "render",
    "resources",
    "sbatch",
    "skylet",
    "slurm",
    "start",
    "status",
    "stop",
    "storage_delete",
    "storage_gather",
    "storage_ls",
    "stream_and_get",
    "sync",
    "tail_logs",
    "task",
    "top",
    "usage",
    "utils",
    "wait",
]
