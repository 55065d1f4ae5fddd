"""`towline.Executor`."""

import atexit
import concurrent.futures
import itertools
import math
import os
import secrets
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, ParamSpec, TypeVar

from towline._arguments import Path, Variables
from towline._task import Choice, Task, merged
from towline.exceptions import UsageError, WorkerError
from towline.functions import _environment
from towline.functions._calls import Call, Calls
from towline.functions._pickling import make_dumps
from towline.functions._supervisor import Supervisor

P = ParamSpec("P")
T = TypeVar("T")


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or count < 1:
        raise UsageError(f"{name} cannot be {count!r}", hint="give a whole number from 1")


def _random_name(stem: str) -> str:
    """The executor ends its jobs by their name, so no other may have it."""
    return f"{stem}-{secrets.token_hex(4)}"


class Executor(concurrent.futures.Executor):
    """Runs callables on `workers` Slurm jobs, each of which has `resources` and runs `setup` once.

    `python` is the workers' interpreter, which must have this one's version. A worker leaves after
    `idle_seconds` without a call, and later calls bring it back. The rest are a `Task`'s fields.
    Results are pickles, so whoever can write your files on the cluster can run code here.
    """

    def __init__(
        self,
        resources: Choice | None = None,
        setup: str | Sequence[str] | None = None,
        workers: int = 1,
        *,
        workdir: Path | None = ".",
        envs: Variables = None,
        secrets: Variables = None,
        file_mounts: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        python: str | None = None,
        idle_seconds: float = 300,
        name: str = "functions",
    ) -> None:
        local = None if workdir is None else os.path.abspath(os.path.expanduser(workdir))
        self._dumps = make_dumps(local)
        _check_count("workers", workers)
        if not isinstance(idle_seconds, (int, float)) or not 1 <= idle_seconds < math.inf:
            raise UsageError(f"idle_seconds cannot be {idle_seconds!r}", hint="give 1 or more")
        task = Task(
            setup=_environment.setup_script(setup, python or "python3"),
            envs=envs,
            secrets=secrets,
            workdir=local,
            file_mounts=file_mounts,
            resources=resources,
            config=config,
        )
        # The login node does not show what an image has, or what `setup` will install.
        if python is None and not any(one.image_id for one in task.resources):
            if sites := _environment.sites_with_own_version(task):
                task.config = merged(config or {}, {"slurm": {"allowed_clusters": sites}})

        def make_task(first_port: int) -> Task:
            task.run = _environment.run_script(python or "python3", first_port, idle_seconds)
            return task

        self.name = _random_name(name)
        self._calls, self._pid = Calls(), os.getpid()
        preparation = (_environment.cloudpickle_sources(), _environment.import_paths(local))
        self._supervisor = Supervisor(self._calls, self.name, workers, make_task, preparation)
        self._supervisor.start()
        atexit.register(self._at_exit)

    @property
    def job_ids(self) -> list[int]:
        """The managed jobs that run or have run the calls, and have their output and files."""
        return list(self._supervisor.job_ids)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Pickles the call as it is now, and raises at once if that cannot be done."""
        return self._calls.add(Call(self._dumps(fn), self._dumps([(args, kwargs)])))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Yields the results in order. `fn` is pickled once, and sent once to each worker."""
        _check_count("chunksize", chunksize)
        deadline = None if timeout is None else time.monotonic() + timeout
        function, items = self._dumps(fn), zip(*iterables, strict=False)
        calls = []
        while chunk := list(itertools.islice(items, chunksize)):
            calls.append(Call(function, self._dumps([(own, {}) for own in chunk]), is_chunk=True))
        return _results(deque(self._calls.add(call) for call in calls), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Gives the nodes back once the calls have ended. Ctrl-C meanwhile ends them at once."""
        try:
            self._calls.close(cancel_futures)
            if wait:
                self._await_end()
        except KeyboardInterrupt:
            self.terminate_workers()
            raise

    def terminate_workers(self) -> None:
        """Cancels the calls that wait, fails those that run, and gives the nodes back."""
        self._calls.close(cancel_futures=True)
        self._calls.fail_all(WorkerError("the executor's workers were terminated"))
        self._await_end()

    def _await_end(self) -> None:
        self._supervisor.has_ended.wait()
        atexit.unregister(self._at_exit)

    def __exit__(self, kind: object, error: object, traceback: object) -> Literal[False]:
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            self.terminate_workers()
        else:
            self.shutdown()
        return False

    def _at_exit(self) -> None:
        # A forked process has none of the threads.
        if os.getpid() == self._pid:
            self.__exit__(None, getattr(sys, "last_value", None), None)


def _results(futures: deque[Future[list[T]]], deadline: float | None) -> Iterator[T]:
    try:
        while futures:
            chunk = futures[0].result(None if deadline is None else deadline - time.monotonic())
            futures.popleft()
            yield from chunk
    finally:
        for future in reversed(futures):
            future.cancel()
