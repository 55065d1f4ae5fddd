"""An executor's calls: the queue of those that wait, and how each one's future is settled."""

import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from towline.exceptions import RemoteError, RemoteTraceback, WorkerError


@dataclass
class Call:
    """A pickled function, and a pickled list of the arguments to run it with, one after another."""

    function: bytes
    arguments: bytes
    # Whether the future gets the list of results, and not the only one.
    is_chunk: bool = False
    interruptions: int = 0
    future: Future[Any] = field(default_factory=Future)

    def fail(self, error: BaseException) -> None:
        # `terminate_workers` may have come first.
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def settle(self, outcome: tuple[Any, ...], job_id: int) -> None:
        kind, *fields = outcome
        if kind == "died":
            return self.fail(_death(fields[0], job_id))
        if kind == "raised":
            return self.fail(_rebuilt(fields[0], fields[1], f"in job {job_id}\n{fields[2]}"))
        try:
            results = pickle.loads(fields[0])
        except BaseException as error:
            # Such as a class whose package only the cluster has.
            return self.fail(error)
        with suppress(InvalidStateError):
            self.future.set_result(results if self.is_chunk else results[0])


def _death(code: int, job_id: int) -> WorkerError:
    how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
    details = ["that often means that it ran out of memory"] if code == -signal.SIGKILL else []
    return WorkerError(f"the call's process {how}", details, log_hint(job_id))


def log_hint(job_id: int) -> str:
    return f"`tow jobs logs {job_id}` shows the output"


def _rebuilt(data: bytes, summary: str, traceback: str) -> BaseException:
    try:
        loaded = pickle.loads(data)
    except Exception:
        loaded = None
    error = loaded if isinstance(loaded, BaseException) else RemoteError(summary)
    error.__cause__ = RemoteTraceback(traceback.rstrip())
    return error


class Calls:
    """All the threads of an executor wait on `changed`. No future is settled while it is held."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.is_closed = False
        # Why no call can run any more.
        self.failure: Exception | None = None
        self._waiting: deque[Call] = deque()
        self._unsettled: dict[Future[Any], Call] = {}

    def add(self, call: Call) -> Future[Any]:
        with self.changed:
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self.failure:
                raise self.failure
            self._unsettled[call.future] = call
            call.future.add_done_callback(self._forget)
            self._waiting.append(call)
            if len(self._waiting) == 1:
                self.changed.notify_all()
        return call.future

    def _forget(self, future: Future[Any]) -> None:
        with self.changed:
            del self._unsettled[future]
            if not self._unsettled:
                self.changed.notify_all()

    def put_back(self, call: Call) -> None:
        with self.changed:
            self._waiting.appendleft(call)
            self.changed.notify_all()

    def has_waiting(self) -> bool:
        with self.changed:
            while self._waiting and self._waiting[0].future.done():
                _start(self._waiting.popleft())
            return bool(self._waiting)

    def take(self, gives_up: Callable[[], bool]) -> Call | None:
        """Waits for the next call, and marks it as running. None if no more will come."""
        with self.changed:
            while not gives_up():
                while self._waiting:
                    if _start(call := self._waiting.popleft()):
                        return call
                if self.is_closed:
                    break
                self.changed.wait()
            return None

    def is_over(self) -> bool:
        with self.changed:
            return bool(self.failure) or (self.is_closed and not self._unsettled)

    def close(self, cancel_futures: bool) -> None:
        with self.changed:
            self.is_closed = True
            doomed = list(self._unsettled) if cancel_futures else []
            self.changed.notify_all()
        # The last first, since runners go on taking from the front.
        for future in reversed(doomed):
            future.cancel()

    def fail_all(self, failure: Exception) -> None:
        with self.changed:
            self.failure = self.failure or failure
            doomed = list(self._unsettled.values())
            self.changed.notify_all()
        for call in doomed:
            call.fail(self.failure)
        self.has_waiting()


def _start(call: Call) -> bool:
    """Also tells `wait` and `as_completed` of a cancellation, which they hear of only this way."""
    future = call.future
    if future.running() or (future.done() and not future.cancelled()):
        return future.running()
    try:
        return future.set_running_or_notify_cancel()
    except RuntimeError:
        # It has been failed meanwhile.
        return False
