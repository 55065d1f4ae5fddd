"""Managed jobs: batch jobs that end when their task does, and need no open laptop."""

from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal, overload

from towline._allocations import task_fields
from towline._daemon import events
from towline._records import ManagedJobStatus, Record, records
from towline._requests import RequestId, get, numbers, print_log, read_log, settled, submit
from towline._task import Task
from towline.exceptions import UsageError

__all__ = ["ManagedJobStatus", "cancel", "launch", "queue", "tail_logs"]


def launch(
    task: Task,
    name: str | None = None,
    *,
    num_jobs: int | None = None,
    detach_run: bool = True,
    retry_until_up: bool = False,
) -> RequestId[tuple[list[int], None]]:
    """Submits the task as it is now. Gives the job ids, and None for the controller."""
    request = submit(
        "jobs/launch",
        lambda result: (list[int](result["job_ids"]), None),
        task=task_fields(task),
        name=name,
        num_jobs=num_jobs,
        retry_until_up=retry_until_up,
    )
    for job_id in [] if detach_run else get(request)[0]:
        tail_logs(job_id=job_id)
    return request


def queue(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
) -> RequestId[list[Record]]:
    """A row for each task of each job, the newest launch first."""

    def finish(listing: Any) -> list[Record]:
        return records(listing["jobs"], ManagedJobStatus)

    if (ids := numbers(job_ids)) == []:
        return settled([])
    return submit("jobs/queue", finish, jobs=ids, skip_finished=skip_finished, refresh=refresh)


def cancel(
    name: str | None = None,
    job_ids: Sequence[int] | None = None,
    all: bool = False,
    all_users: bool = False,
) -> RequestId[None]:
    """Ends the jobs of that name, these jobs, or all."""
    jobs = [*([name] if name else []), *(numbers(job_ids) or [])]
    return submit("jobs/cancel", lambda _: None, jobs=jobs, all=all or all_users)


@overload
def tail_logs(
    name: str | None = None,
    job_id: int | None = None,
    follow: bool = True,
    controller: Literal[False] = False,
    refresh: bool = False,
    *,
    tail: int | None = None,
    output_stream: IO[str] | None = None,
    task: str | int | None = None,
    preload_content: Literal[True] = True,
) -> int: ...


@overload
def tail_logs(
    name: str | None = None,
    job_id: int | None = None,
    follow: bool = True,
    controller: Literal[False] = False,
    refresh: bool = False,
    *,
    tail: int | None = None,
    task: str | int | None = None,
    preload_content: Literal[False],
) -> Iterator[str]: ...


def tail_logs(
    name: str | None = None,
    job_id: int | None = None,
    follow: bool = True,
    controller: Literal[False] = False,
    refresh: bool = False,
    *,
    tail: int | None = None,
    output_stream: IO[str] | None = None,
    task: str | int | None = None,
    preload_content: bool = True,
) -> int | Iterator[str]:
    """As `towline.tail_logs`, for this job, the newest of that name, or else the newest."""
    if controller:
        raise UsageError("there is no controller", hint="jobs.queue() has each job's `details`")
    job, part = name if job_id is None else int(job_id), None if task is None else str(task)
    answer = events("jobs/logs", job=job, task=part, follow=follow, tail=tail)
    return print_log(answer, output_stream) if preload_content else read_log(answer)
