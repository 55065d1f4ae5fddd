"""What managed jobs have printed, written and used, and their ports."""

import os
from collections.abc import Iterator
from typing import IO, Any, Literal, overload

from towline._arguments import Jobs, Path, chosen, task_word
from towline._daemon import events
from towline._records import ManagedJobStatus, Record, as_records, records
from towline._requests import RequestId, get, notice, print_log, read_log, submit
from towline.exceptions import UsageError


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
    rank: int | None = None,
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
    rank: int | None = None,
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
    rank: int | None = None,
    preload_content: bool = True,
) -> int | Iterator[str]:
    """As `towline.tail_logs`, for this job, the newest of that name, or else the newest."""
    if controller:
        raise UsageError("there is no controller", hint="jobs.queue() has each job's `details`")
    job = name if job_id is None else int(job_id)
    answer = events("jobs/logs", job=job, task=task_word(task), follow=follow, tail=tail, rank=rank)
    return print_log(answer, output_stream) if preload_content else read_log(answer)


def download_logs(
    name: str | None = None,
    job_id: int | None = None,
    refresh: bool = False,
    controller: bool = False,
    local_dir: Path = "~/sky_logs",
) -> dict[int, str]:
    """Fetches the logs of this job, of that name's newest launch, or else of the newest launch.

    Returns the directory of each job that has started, by its id.
    """
    if controller:
        notice("there is no controller, so the job's own logs are fetched")
    job = name if job_id is None else int(job_id)
    jobs = None if job is None else [job]
    top = get(submit("jobs/gather", str, jobs=jobs, local=os.path.join(local_dir, "managed")))
    rows = get(submit("jobs/queue", dict, jobs=jobs, launches=1))["jobs"]
    paths = {row["job_id"]: os.path.join(top, str(row["job_id"])) for row in rows}
    return {id: path for id, path in paths.items() if os.path.isdir(path)}


def gather(jobs: Jobs, remote: str, local: Path) -> RequestId[str]:
    """Fetches a path of each job's workdir, into `local/ID` if there are several. Gives `local`."""
    return submit("jobs/gather", str, jobs=chosen(jobs), remote=remote, local=local)


def results(jobs: Jobs, file: str, sort: str | None = None) -> RequestId[list[Record]]:
    """A row for each job, with its `parameters` and the `values` of a JSON or CSV file of its.

    Read the latter as `row["values"]`, since `row.values` is the method of a dict.
    """

    def finish(rows: list[dict[str, Any]]) -> list[Record]:
        return records(rows, ManagedJobStatus)

    return submit("jobs/results", finish, jobs=chosen(jobs), file=file, sort=sort)


def metrics(job_id: int, task: str | int | None = None) -> RequestId[Record]:
    """The readings over the job's life."""
    return submit("metrics", as_records, job=job_id, task=task_word(task))


def forward(
    job: int | str,
    port: int,
    local: int | None = None,
    *,
    node: int = 0,
    task: str | int | None = None,
    remove: bool = False,
) -> RequestId[str | None]:
    """Forwards a port of a job, and gives its local address. With `remove`, it closes that."""

    def finish(forwards: list[dict[str, Any]]) -> str | None:
        matching = (own for own in forwards if (own["node"], own["remote"]) == (node, port))
        return next((f"127.0.0.1:{own['local']}" for own in matching), None)

    return submit(
        "jobs/forward",
        finish,
        job=job,
        ports=[[local, port]],
        node=node,
        task=task_word(task),
        remove=remove,
    )
