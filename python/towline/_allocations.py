"""Allocations, which SkyPilot calls clusters: getting them, giving them jobs, and ending them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from towline._arguments import Variables, assignments, only_own_work
from towline._daemon import Event, events
from towline._records import ClusterStatus, Record, StatusRefreshMode, records
from towline._requests import RequestId, get, nothing, notice, request_for, settled, submit
from towline._task import Task
from towline.backends import CloudVmRayBackend, Handle
from towline.dag import Dag, task_fields
from towline.exceptions import InvalidClusterNameError, UsageError

Started = tuple[int | None, Handle | None]
WaitFor = Literal["jobs_and_ssh", "gpus", "jobs", "none"] | None

# The daemon judges names. This only chooses the class of its error.
_NAME = re.compile(r"[A-Za-z]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


def _handle(name: str) -> Handle | None:
    rows = get(status([name]))
    return rows[0].handle if rows else None


def _started(result: dict[str, Any] | None) -> Started:
    return (None, None) if result is None else (result["job_id"], _handle(result["name"]))


def _check_backend(backend: object) -> None:
    if backend is not None and not isinstance(backend, CloudVmRayBackend):
        raise UsageError(f"there is no backend {backend!r}", hint="leave `backend` out")


def launch(
    task: Task | Dag,
    cluster_name: str | None = None,
    retry_until_up: bool = False,
    idle_minutes_to_autostop: int | None = None,
    wait_for: WaitFor = None,
    dryrun: bool = False,
    down: bool = False,
    backend: CloudVmRayBackend | None = None,
    *,
    no_setup: bool = False,
    fast: bool = False,
    race: bool = False,
    notify: str | None = None,
) -> RequestId[Started]:
    """Gets nodes, or reuses the name's, and submits the task. Gives its job id and a handle."""
    _check_backend(backend)
    fields = task_fields(task)
    if fast and not no_setup and fields.get("setup"):
        notice("fast=True does not skip `setup` on nodes that are held; no_setup=True does")
    try:
        return submit(
            "launch",
            _started,
            task=fields,
            name=cluster_name,
            retry_until_up=retry_until_up,
            idle_minutes=idle_minutes_to_autostop,
            wait_for=wait_for,
            dryrun=dryrun,
            down=down,
            no_setup=no_setup,
            race=race,
            notify=notify,
        )
    except UsageError as error:
        if isinstance(cluster_name, str) and not _NAME.fullmatch(cluster_name):
            raise InvalidClusterNameError(*error.args) from None
        raise


def exec(
    task: Task | Dag,
    cluster_name: str,
    dryrun: bool = False,
    down: bool = False,
    backend: CloudVmRayBackend | None = None,
    *,
    ranks: Mapping[str, Any] | None = None,
    cwd: str | None = None,
    keep_going: bool = False,
    sync: bool = False,
) -> RequestId[Started]:
    """Sends the workdir and submits `run` to nodes that are held. Gives the same as `launch`.

    `ranks` chooses where it runs, such as `{"mesh": "trainers", "per_host": {"gpu": 8}}`.
    """
    _check_backend(backend)
    if down:
        raise UsageError("exec sets no autostop", hint="pass down=True to launch(), or call down()")
    fields = task_fields(task)
    if dryrun:
        return settled((None, None))
    selection = {
        name: list(value.items()) if isinstance(value, Mapping) else value
        for name, value in (ranks or {}).items()
    }
    return submit(
        "exec",
        _started,
        task=fields,
        name=cluster_name,
        ranks=selection,
        cwd=cwd,
        keep_going=keep_going,
        sync=sync,
    )


def status(
    cluster_names: Sequence[str] | None = None,
    refresh: StatusRefreshMode | bool = StatusRefreshMode.NONE,
    all_users: bool = False,
) -> RequestId[list[Record]]:
    """The allocations, newest first. Those of other users are never known."""

    def finish(rows: list[dict[str, Any]]) -> list[Record]:
        found = records(rows, ClusterStatus)
        return [Record(row, handle=Handle(row)) for row in found]

    only_own_work(all_users)
    names = [cluster_names] if isinstance(cluster_names, str) else cluster_names
    if names is not None and not (names := list(names)):
        return settled([])
    ask = refresh in (True, StatusRefreshMode.FORCE)
    return submit("status", finish, names=names, refresh=ask)


def _release(
    name: str, stop: bool, purge: bool, graceful: bool, graceful_timeout: int | None
) -> RequestId[None]:
    if graceful and purge:
        notice("graceful is ignored: with purge, uploads are not awaited")
    if graceful_timeout is not None:
        notice("graceful_timeout is ignored: uploads are awaited for as long as they advance")
    return submit("down", nothing, name=name, stop=stop, purge=purge)


def down(
    cluster_name: str,
    purge: bool = False,
    graceful: bool = False,
    graceful_timeout: int | None = None,
) -> RequestId[None]:
    """Releases the nodes and keeps the files. It returns once Slurm has let go.

    It is always `graceful`: uploads to buckets finish first, unless `purge` is set.
    """
    return _release(cluster_name, False, purge, graceful, graceful_timeout)


def stop(
    cluster_name: str,
    purge: bool = False,
    graceful: bool = False,
    graceful_timeout: int | None = None,
) -> RequestId[None]:
    """As `down`, but keeps the name for `start`."""
    return _release(cluster_name, True, purge, graceful, graceful_timeout)


def start(
    cluster_name: str,
    idle_minutes_to_autostop: int | None = None,
    wait_for: WaitFor = None,
    retry_until_up: bool = False,
    down: bool = False,
    force: bool = False,
    *,
    secrets: Variables = None,
    time: str | None = None,
) -> RequestId[Handle | None]:
    """Asks for a stopped allocation's nodes again. `get` gives its handle once they are up."""
    if retry_until_up:
        notice("start() ignores retry_until_up: it waits in the queue of the allocation's site")
    if force:
        notice("start() ignores force: an allocation that is up stays as it is")
    starting = events(
        "start",
        name=cluster_name,
        idle_minutes=idle_minutes_to_autostop,
        wait_for=wait_for,
        down=down,
        variables=assignments(secrets, secret=True),
        time=time,
    )

    def until_up() -> Iterator[Event]:
        # That route answers as soon as Slurm has the job.
        for event in starting:
            yield {"submitted": event["result"]} if "result" in event else event
        yield from events("ready", name=cluster_name)

    return request_for(until_up(), lambda _: _handle(cluster_name))


def autostop(
    cluster_name: str, idle_minutes: int, wait_for: WaitFor = None, down: bool = False
) -> RequestId[None]:
    """Has the allocation end itself after so many idle minutes. A negative number is never."""
    return submit(
        "autostop",
        nothing,
        names=[cluster_name],
        idle_minutes=idle_minutes,
        wait_for=wait_for,
        down=down,
    )
