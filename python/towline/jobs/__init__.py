"""Managed jobs: batch jobs that end when their task does, and need no open laptop."""

from towline.jobs._launch import launch, retry, sbatch
from towline.jobs._outputs import download_logs, forward, gather, metrics, results, tail_logs
from towline.jobs._pools import (
    pool_apply,
    pool_down,
    pool_status,
    pool_sync_down_logs,
    pool_tail_logs,
)
from towline.jobs._queue import cancel, queue, queue_v2, wait
from towline.jobs.state import ManagedJobStatus

__all__ = [
    "ManagedJobStatus",
    "cancel",
    "download_logs",
    "forward",
    "gather",
    "launch",
    "metrics",
    "pool_apply",
    "pool_down",
    "pool_status",
    "pool_sync_down_logs",
    "pool_tail_logs",
    "queue",
    "queue_v2",
    "results",
    "retry",
    "sbatch",
    "tail_logs",
    "wait",
]
