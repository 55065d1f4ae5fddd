"""Allocations, which SkyPilot calls clusters, and the jobs inside them."""

from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal, overload

from towline._daemon import events
from towline._records import ClusterStatus, JobStatus, Record, StatusRefreshMode, records
from towline._requests import RequestId, get, numbers, print_log, read_log, settled, submit
from towline._task import Resources, Task
from towline.exceptions import UsageError


class Handle(Record):
    """An allocation's row, with the names that SkyPilot's handle has."""

    @property
    def cluster_name(self) -> str:
        return str(self["name"])

    def get_cluster_name(self) -> str:
        return self.cluster_name

    @property
    def launched_nodes(self) -> int:
        return int(self["nodes"])

    @property
    def launched_resources(self) -> Resources:
        fields = ("cloud", "region", "zone", "accelerators", "cpus", "memory")
        return Resources(**{name: self[name] for name in fields})


Started = tuple[int | None, Handle | None]


def task_fields(task: Task) -> dict[str, Any]:
    if not isinstance(task, Task):
        raise UsageError(f"{task!r} is not a Task", hint="Task.from_yaml(PATH) reads a task file")
    return task.to_yaml_config()


def _started(result: dict[str, Any] | None) -> Started:
    if result is None:
        return None, None
    rows = get(status([result["name"]]))
    return result["job_id"], rows[0].handle if rows else None


def launch(
    task: Task,
    cluster_name: str | None = None,
    retry_until_up: bool = False,
    idle_minutes_to_autostop: int | None = None,
    wait_for: Literal["jobs_and_ssh", "gpus", "jobs", "none"] | None = None,
    dryrun: bool = False,
    down: bool = False,
    *,
    no_setup: bool = False,
    fast: bool = False,
) -> RequestId[Started]:
    """Gets nodes, or reuses the name's, and submits the task. Gives its job id and a handle."""
    return submit(
        "launch",
        _started,
        task=task_fields(task),
        name=cluster_name,
        retry_until_up=retry_until_up,
        idle_minutes=idle_minutes_to_autostop,
        wait_for=wait_for,
        dryrun=dryrun,
        down=down,
        no_setup=no_setup,
    )


def exec(
    task: Task, cluster_name: str, dryrun: bool = False, down: bool = False
) -> RequestId[Started]:
    """Sends the workdir and submits `run` to nodes that are held. Gives the same as `launch`."""
    if down:
        raise UsageError("exec sets no autostop", hint="pass down=True to launch(), or call down()")
    fields = task_fields(task)
    if dryrun:
        return settled((None, None))
    return submit("exec", _started, task=fields, name=cluster_name)


def status(
    cluster_names: Sequence[str] | None = None,
    refresh: StatusRefreshMode | bool = StatusRefreshMode.NONE,
    all_users: bool = False,
) -> RequestId[list[Record]]:
    """The allocations, newest first. Those of other users are never known."""

    def finish(rows: list[dict[str, Any]]) -> list[Record]:
        found = records(rows, ClusterStatus)
        return [Record(row, handle=Handle(row)) for row in found]

    names = [cluster_names] if isinstance(cluster_names, str) else cluster_names
    if names is not None and not (names := list(names)):
        return settled([])
    ask = refresh in (True, StatusRefreshMode.FORCE)
    return submit("status", finish, names=names, refresh=ask)


def _jobs(queues: dict[str, list[dict[str, Any]]]) -> list[Record]:
    return records([job for jobs in queues.values() for job in jobs], JobStatus)


def queue(
    cluster_name: str, skip_finished: bool = False, all_users: bool = False
) -> RequestId[list[Record]]:
    """An allocation's jobs, newest first."""

    def finish(queues: Any) -> list[Record]:
        return [job for job in _jobs(queues) if not (skip_finished and job.status.is_terminal())]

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
    preload_content: Literal[True] = True,
) -> int: ...


@overload
def tail_logs(
    cluster_name: str,
    job_id: int | None = None,
    follow: bool = True,
    tail: int = 0,
    *,
    preload_content: Literal[False],
) -> Iterator[str]: ...


def tail_logs(
    cluster_name: str,
    job_id: int | None = None,
    follow: bool = True,
    tail: int = 0,
    output_stream: IO[str] | None = None,
    *,
    preload_content: bool = True,
) -> int | Iterator[str]:
    """Prints a job's output and returns the exit code of `tow logs`, or yields the output."""
    answer = events("logs", name=cluster_name, job_id=job_id, follow=follow, tail=tail)
    return print_log(answer, output_stream) if preload_content else read_log(answer)


def cancel(
    cluster_name: str,
    all: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
) -> RequestId[None]:
    """Ends these jobs, or all, and keeps the nodes."""
    return submit(
        "cancel", lambda _: None, name=cluster_name, all=all or all_users, job_ids=numbers(job_ids)
    )


def down(cluster_name: str, purge: bool = False) -> RequestId[None]:
    """Releases the nodes and keeps the files. It returns once Slurm has let go."""
    return submit("down", lambda _: None, name=cluster_name, purge=purge)
