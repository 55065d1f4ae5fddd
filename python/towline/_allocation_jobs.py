"""The jobs inside an allocation: their states and their output, and waiting for or ending them."""

import os
import shutil
from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal, overload

from towline._arguments import Path, numbers, only_own_work, whole_seconds
from towline._daemon import events
from towline._records import JobStatus, Record, records
from towline._requests import (
    UNFINISHED,
    RequestId,
    get,
    in_background,
    nothing,
    print_log,
    read_log,
    settled,
    submit,
)


def _jobs(queues: dict[str, list[dict[str, Any]]]) -> list[Record]:
    return records([job for jobs in queues.values() for job in jobs], JobStatus)


def queue(
    cluster_name: str, skip_finished: bool = False, all_users: bool = False
) -> RequestId[list[Record]]:
    """An allocation's jobs, newest first."""

    def finish(queues: Any) -> list[Record]:
        return [job for job in _jobs(queues) if not (skip_finished and job.status.is_terminal())]

    only_own_work(all_users)
    return submit("queue", finish, names=[cluster_name])


def job_status(
    cluster_name: str, job_ids: Sequence[int] | None = None
) -> RequestId[dict[int | None, JobStatus | None]]:
    """The state of these jobs, or else of the latest. One that does not exist has None."""
    ids = numbers(job_ids)

    def finish(queues: Any) -> dict[int | None, JobStatus | None]:
        states = {job.job_id: job.status for job in _jobs(queues)}
        return {id: states.get(id) for id in ids} if ids is not None else states or {None: None}

    return submit("queue", finish, names=[cluster_name], limit=1 if ids is None else None)


@overload
def tail_logs(
    cluster_name: str,
    job_id: int | None = None,
    follow: bool = True,
    tail: int = 0,
    output_stream: IO[str] | None = None,
    *,
    rank: int | None = None,
    preload_content: Literal[True] = True,
) -> int: ...


@overload
def tail_logs(
    cluster_name: str,
    job_id: int | None = None,
    follow: bool = True,
    tail: int = 0,
    *,
    rank: int | None = None,
    preload_content: Literal[False],
) -> Iterator[str]: ...


def tail_logs(
    cluster_name: str,
    job_id: int | None = None,
    follow: bool = True,
    tail: int = 0,
    output_stream: IO[str] | None = None,
    *,
    rank: int | None = None,
    preload_content: bool = True,
) -> int | Iterator[str]:
    """Prints a job's output and returns the exit code of `tow logs`, or yields the output."""
    answer = events("logs", name=cluster_name, job_id=job_id, follow=follow, tail=tail, rank=rank)
    return print_log(answer, output_stream) if preload_content else read_log(answer)


def hook_logs(
    cluster_name: str, event: str | None = None, output_stream: IO[str] | None = None
) -> None:
    """Prints the output of the hooks of that event, or of the last that fired."""
    print_log(events("logs/hooks", name=cluster_name, event=event), output_stream)


def download_logs(
    cluster_name: str, job_ids: Sequence[int | str] | None = None, local_dir: Path | None = None
) -> dict[str, str]:
    """Fetches the logs of these jobs, or of the latest. Returns each one's directory, by its id.

    They are below `~/sky_logs`. With `local_dir`, a copy is made there, and that is returned.
    """
    ids = numbers(job_ids)
    if ids is None:
        ids = [get(submit("job", dict, name=cluster_name))["job_id"]]
    paths = {str(id): get(submit("logs/gather", str, name=cluster_name, job_id=id)) for id in ids}
    if local_dir is None:
        return paths
    top = os.path.join(os.path.abspath(os.path.expanduser(local_dir)), cluster_name)
    return {
        id: shutil.copytree(path, os.path.join(top, id), dirs_exist_ok=True)
        for id, path in paths.items()
    }


def wait(
    cluster_name: str, job_ids: Sequence[int] | None = None, timeout: float | None = None
) -> RequestId[int]:
    """`get` gives the exit code of `tow wait`, once these jobs, or else all, have ended."""
    ids, seconds = numbers(job_ids), whole_seconds(timeout)
    if ids == []:
        return settled(0)

    def until_ended() -> int:
        code = get(submit("wait", dict, name=cluster_name, job_ids=ids, timeout=seconds))["code"]
        if code == UNFINISHED:
            raise TimeoutError(f"the jobs of {cluster_name} still go on after {timeout} s")
        return int(code)

    return in_background(until_ended)


def cancel(
    cluster_name: str,
    all: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
) -> RequestId[None]:
    """Ends these jobs, or all, and keeps the nodes."""
    only_own_work(all_users)
    ids = numbers(job_ids)
    return submit("cancel", nothing, name=cluster_name, all=all or all_users, job_ids=ids)
