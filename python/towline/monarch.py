"""A Monarch job whose hosts are a Towline allocation. It needs the extra `towline[monarch]`."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.resources
import json
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

try:
    from monarch._src.job.job_sidecar import stop_job_sidecar
    from monarch.actor import attach_to_workers
    from monarch.job import JobState, JobTrait
except ImportError as missing:
    raise ImportError("towline.monarch needs Monarch: pip install torchmonarch") from missing

import towline
from towline._arguments import Path, Variables
from towline._daemon import events
from towline._requests import read_log, submit, words
from towline._setup import checked_setup
from towline._task import Choice
from towline.exceptions import ClusterDoesNotExist, TowlineError, UsageError

__all__ = ["TowlineJob"]

_PREFIX = "monarch-"
# Monarch's own threads write to the same log, so anything may come before or after these words.
_LISTENING = re.compile(r"Monarch worker (\d+) listens at (tcp://[\d.]+:\d+)\.")

_INSTALL = """\
{python} -c 'import importlib.metadata as m; assert m.version("torchmonarch") == "{version}"' 2>/dev/null ||
  {python} -m pip install --quiet 'torchmonarch=={version}'
"""  # noqa: E501

_MOUNT_CHECK = """
refuse_mount() {{
  echo "remote_mount cannot work on $SLURMD_NODENAME: $1" >&2
  echo 'TowlineJob(workdir=...) sends a directory instead, and `tow sync NAME --watch` keeps it fresh.' >&2
  exit 1
}}
[ -r /dev/fuse ] && [ -w /dev/fuse ] || refuse_mount 'the job may not use /dev/fuse.'
command -v fusermount3 >/dev/null || refuse_mount 'it has no fusermount3.'
for place in {places}; do
  mkdir -p "$place" 2>/dev/null || [ -e "$place" ] || refuse_mount "$place cannot be made; choose another with mntpoint=."
done
"""  # noqa: E501


def _steady(value: object) -> object:
    """The same in every process, which a set's order is not."""
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value)


class TowlineJob(JobTrait):  # type: ignore[misc]
    """Runs a Monarch worker on each node of an allocation, which is held until `kill`.

    `meshes` gives each mesh's number of nodes. `resources`, `workdir`, `file_mounts`, `setup`,
    `envs` and `config` are a `Task`'s. `timeout` bounds the start and its queueing, in seconds.
    """

    # Where `remote_mount` is to show directories on the nodes.
    _mount_points: tuple[str, ...] = ()

    def __init__(
        self,
        meshes: Mapping[str, int],
        resources: Choice | None = None,
        cluster_name: str | None = None,
        workdir: Path | None = None,
        file_mounts: Mapping[str, Any] | None = None,
        *,
        setup: str | None = None,
        envs: Variables = None,
        config: Mapping[str, Any] | None = None,
        python_exe: str = "python",
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        # Of the attributes, which Monarch stores.
        self._format = 1
        if not meshes or not all(isinstance(size, int) and size > 0 for size in meshes.values()):
            raise UsageError(
                f"{meshes!r} are not meshes", hint='give each a number of nodes: {"workers": 2}'
            )
        python = shlex.quote(python_exe)
        install = _INSTALL.format(python=python, version=importlib.metadata.version("torchmonarch"))
        worker = importlib.resources.files("towline").joinpath("_worker.py").read_text()
        task = towline.Task(
            setup=checked_setup(setup, python, "client", "python_exe") + install,
            run=f"exec {python} -c {shlex.quote(worker)}",
            envs=envs,
            workdir=workdir and os.path.abspath(os.path.expanduser(workdir)),
            file_mounts=file_mounts,
            resources=resources,
            config=config,
        )
        self._meshes, self._timeout = dict(meshes), None if timeout is None else float(timeout)
        fields = {**task.to_yaml_config(), "meshes": self._meshes}
        # The name tells a later process that running workers are the ones that it wants.
        digest = hashlib.sha256(json.dumps(fields, default=_steady).encode()).hexdigest()[:8]
        self._job_name = _PREFIX + digest
        self._task: dict[str, Any] | None = {**fields, "name": self._job_name}
        self.cluster_name = cluster_name or self._job_name
        self._shape = (self._meshes, fields.get("resources"), fields.get("config"))
        # Until the first attachment: whether the allocation was held before, and the workers' job.
        self._unproven: tuple[bool, int | None] | None = None
        # The job that Monarch is about to end this saved one for.
        self._successor: JobTrait | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Monarch pickles a running job to disk, where the values of its variables must not go."""
        has_variables = self._task is not None and "envs" in self._task
        task = None if self.active and has_variables else self._task
        return {**self.__dict__, "_task": task, "_unproven": None, "_successor": None}

    def remote_mount(
        self, source: str, mntpoint: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Monarch's own. The nodes are checked for FUSE before anything is installed on them."""
        super().remote_mount(source, mntpoint, *args, **kwargs)
        self._mount_points += (os.path.abspath(mntpoint or source).partition("$SUBDIR")[0],)

    def gather_mount(self, *args: Any, **kwargs: Any) -> None:
        """Monarch's own. On Linux it needs FUSE on this computer."""
        has_fuse = os.access("/dev/fuse", os.R_OK | os.W_OK) and shutil.which("fusermount3")
        if sys.platform == "linux" and not has_fuse:
            raise UsageError(
                "gather_mount needs /dev/fuse and fusermount3 on this computer",
                hint=f"install fuse3, or copy the files with `tow gather {self.cluster_name}"
                " REMOTE LOCAL --watch`",
            )
        super().gather_mount(*args, **kwargs)

    def state(self, *args: Any, **kwargs: Any) -> JobState:
        """Monarch's own. If attaching or mounting fails, what this start asked for is given up."""
        try:
            return super().state(*args, **kwargs)
        except BaseException:
            if self._unproven is not None:
                # The process that Monarch keeps for mounts and telemetry would outlive the nodes.
                with suppress(Exception):
                    stop_job_sidecar(self.apply_id)
                self._give_up(*self._unproven)
                self._status = "not_running"
            raise
        finally:
            self._unproven = None

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise UsageError(
                "a TowlineJob does not run its client", hint="run the script here instead"
            )
        if self._task is None:
            raise UsageError("this saved job has ended", hint="make the TowlineJob anew")
        if self._workers() is not None:
            return
        rows = towline.get(towline.status())
        held = any(row.name == self.cluster_name and row.status != "STOPPED" for row in rows)
        task = dict(self._task)
        if self._mount_points:
            places = shlex.join(self._mount_points)
            task["setup"] = _MOUNT_CHECK.format(places=places) + task["setup"]
        began, job_id, submitted = time.monotonic(), None, False

        def seconds_left() -> float | None:
            # A submission in progress could not be taken back.
            if self._timeout is None or not submitted:
                return None
            return began + self._timeout - time.monotonic()

        try:
            for event in events("launch", seconds_left, name=self.cluster_name, task=task):
                if "submitted" in event:
                    job_id, submitted = event["submitted"]["job_id"], True
                elif note := words(event):
                    print(note, file=sys.stderr, flush=True)
            self._addresses(job_id, seconds_left, show=True)
            self._unproven = (held, job_id)
        except BaseException as error:
            self._give_up(held, job_id)
            if isinstance(error, TimeoutError):
                raise TimeoutError(
                    f"the workers of {self.cluster_name} did not start within {self._timeout} s"
                ) from None
            raise

    def _give_up(self, held: bool, job_id: int | None) -> None:
        """Ends what a start has asked for, and no more."""
        if not held:
            with suppress(ClusterDoesNotExist):
                towline.down(self.cluster_name)
        elif job_id is not None:
            towline.cancel(self.cluster_name, job_ids=[job_id])

    def _jobs(self) -> list[towline.Record]:
        try:
            return towline.get(towline.queue(self.cluster_name))
        except ClusterDoesNotExist:
            return []

    def _workers(self) -> int | None:
        """The id of the job that runs them, if one does or is about to."""
        jobs = (job for job in self._jobs() if not job.status.is_terminal())
        return next((job.job_id for job in jobs if job.job_name == self._job_name), None)

    def _addresses(
        self, job_id: int | None, seconds_left: Callable[[], float | None], show: bool = False
    ) -> list[str]:
        nodes, text = sum(self._meshes.values()), ""
        found: dict[int, str] = {}
        answer = events("logs", seconds_left, name=self.cluster_name, job_id=job_id, follow=True)
        for piece in read_log(answer):
            if show:
                print(piece, end="", file=sys.stderr, flush=True)
            text = text[-2000:] + piece
            found.update((int(rank), address) for rank, address in _LISTENING.findall(text))
            if len(found) == nodes:
                answer.close()
                return [found[rank] for rank in range(nodes)]
        job = next(job for job in self._jobs() if job.job_id == job_id)
        code = f", with exit code {job.exit_code}" if job.exit_code else ""
        raise TowlineError(
            f"Monarch's workers did not start: their job is {job.status.value}{code}",
            text.splitlines()[-10:],
            f"`tow logs {self.cluster_name} {job_id}` shows all their output",
        )

    def _attach(self) -> list[str]:
        """Returns the workers' addresses."""
        job_id = self._workers()
        if job_id is None:
            raise TowlineError(
                f"the workers of {self.cluster_name} have ended",
                hint=f"`tow queue {self.cluster_name}` shows how; run your program again",
            )
        addresses = self._addresses(job_id, lambda: None)
        self._attach_client(self._gateway(addresses[0]))
        return addresses

    def _requires_sidecar_gateway(self) -> bool:
        """Mounts and telemetry live in a process of Monarch's, which has no route either."""
        return True

    def _prepare_client_gateway(self) -> None:
        self._attach()

    def _state(self) -> JobState:
        addresses = self._attach()
        hosts = {}
        for name, size in self._meshes.items():
            own, addresses = addresses[:size], addresses[size:]
            hosts[name] = attach_to_workers(name=name, ca="trust_all_connections", workers=own)
        return JobState(hosts)

    def _gateway(self, first: str) -> str:
        """A forward to the first worker, which passes the client's messages on to the others."""
        port = int(first.rpartition(":")[2])
        forward = towline.get(submit("forward", dict, name=self.cluster_name, port=port))
        return f"tcp://127.0.0.1:{forward['local']}"

    def can_run(self, spec: JobTrait) -> bool:
        same = (
            isinstance(spec, TowlineJob)
            and (spec.cluster_name, spec._job_name) == (self.cluster_name, self._job_name)
            and self._workers() is not None
        )
        self._successor = None if same or spec is self else spec
        return same

    def _kill(self) -> None:
        """Monarch also calls this by itself, on a saved job that no longer suits. The nodes then
        stay if they were not Monarch's to begin with, or if the next job can use them."""
        after, keep = self._successor, False
        if after is not None:
            jobs = self._jobs()
            keep = (bool(jobs) and not (jobs[-1].job_name or "").startswith(_PREFIX)) or (
                isinstance(after, TowlineJob)
                and (after.cluster_name, after._shape) == (self.cluster_name, self._shape)
            )
        self._give_up(keep, self._workers() if keep else None)
