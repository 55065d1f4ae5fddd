"""Pools with a name: workers that run `setup` once, and then many jobs."""

from collections.abc import Sequence
from typing import IO, Literal

from towline._arguments import Names, Path, listed
from towline._daemon import events
from towline._records import Record, as_records
from towline._requests import RequestId, get, nothing, print_log, submit
from towline._task import Task
from towline.dag import Dag, task_fields


def pool_apply(
    task: Task | Dag | None,
    pool_name: str | None = None,
    mode: Literal["rolling", "blue_green"] = "rolling",
    workers: int | None = None,
    *,
    dryrun: bool = False,
) -> RequestId[str]:
    """Makes or updates a pool, and gives its name. The task describes one worker.

    `workers` is a fixed size, in place of the task's `pool`. With no task, it resizes the pool.
    """
    fields = None if task is None else task_fields(task)
    if fields is not None and workers is not None:
        fields["pool"], workers = {"workers": workers}, None
    return submit(
        "jobs/pool/apply",
        str,
        task=fields,
        name=pool_name,
        mode=mode,
        workers=workers,
        dryrun=dryrun,
    )


def pool_status(pool_names: Names = None) -> RequestId[list[Record]]:
    """A row for each of these pools, or for all, with its `workers`."""
    return submit("jobs/pool/status", as_records, names=listed(pool_names), refresh=True)


def pool_down(pool_names: Names = None, all: bool = False, purge: bool = False) -> RequestId[None]:
    """Ends these pools, or all, and fails the jobs that they still have."""
    return submit("jobs/pool/down", nothing, names=listed(pool_names), all=all, purge=purge)


def pool_tail_logs(
    pool_name: str,
    worker_id: int | None = None,
    follow: bool = True,
    tail: int | None = None,
    output_stream: IO[str] | None = None,
) -> None:
    """Prints a worker's `setup`, and what became of it."""
    workers = None if worker_id is None else [worker_id]
    answer = events("jobs/pool/logs", name=pool_name, workers=workers, follow=follow, tail=tail)
    print_log(answer, output_stream)


def pool_sync_down_logs(
    pool_name: str, local_dir: Path = "~/sky_logs/pools", worker_ids: Sequence[int] | None = None
) -> str:
    """Fetches the logs of these workers, or of all, and returns their directory."""
    return get(submit("jobs/pool/logs", str, name=pool_name, workers=worker_ids, local=local_dir))
