"""Request ids, and the output of jobs."""

import base64
import codecs
import functools
import logging
import sys
import threading
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from typing import IO, Any, Generic, TypeVar

from towline._daemon import Event, events
from towline.exceptions import UsageError

T = TypeVar("T")

# The exit code for jobs that have not ended.
UNFINISHED = 101

_logger = logging.getLogger("towline")


class RequestId(str, Generic[T]):
    """What a call returns. `get` gives its result."""

    _notes: list[str]
    _outcome: Future[T]

    def _hear(self, answer: Iterator[Event], finish: Callable[[Any], T], until: str) -> None:
        for event in answer:
            if "result" in event:
                self._outcome.set_result(finish(event["result"]))
            elif note := words(event):
                self._notes.append(note)
            if until in event:
                return

    def _hear_the_rest(self, answer: Iterator[Event], finish: Callable[[Any], T]) -> None:
        try:
            self._hear(answer, finish, until="result")
        except Exception as error:
            self._outcome.set_exception(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a result can go to another process."""
        if self._outcome.done() and self._outcome.exception() is None:
            return settled, (self._outcome.result(), str(self))
        return str, (str(self),)


def _new(text: str | None = None) -> RequestId[Any]:
    request: RequestId[Any] = RequestId(text or uuid.uuid4())
    request._notes, request._outcome = [], Future()
    return request


def settled(result: T, text: str | None = None) -> RequestId[T]:
    request: RequestId[T] = _new(text)
    request._outcome.set_result(result)
    return request


@functools.cache
def notice(text: str) -> None:
    """For an argument that has no effect. It is said once, since programs poll in loops."""
    _logger.warning("notice: %s", text)


def nothing(_: object) -> None:
    """Finishes a request that has no result."""


def words(event: Event) -> str | None:
    """What the CLI would say of its progress. Warnings are logged at once."""
    if "warning" in event:
        _logger.warning("notice: %s", event["warning"])
    return event.get("note") or event.get("waiting")


def submit(route: str, finish: Callable[[Any], T], /, **fields: Any) -> RequestId[T]:
    """Returns once the work needs this process no more, so an unused id hides no error."""
    return request_for(events(route, **fields), finish)


def request_for(answer: Iterator[Event], finish: Callable[[Any], T]) -> RequestId[T]:
    """What follows a `submitted` line is read in the background."""
    request: RequestId[T] = _new()
    request._hear(answer, finish, until="submitted")
    if not request._outcome.done():
        threading.Thread(target=request._hear_the_rest, args=(answer, finish), daemon=True).start()
    return request


def in_background(work: Callable[[], T]) -> RequestId[T]:
    """For a request that only waits, so that `get` is what blocks."""
    request: RequestId[T] = _new()

    def finish() -> None:
        try:
            request._outcome.set_result(work())
        except Exception as error:
            request._outcome.set_exception(error)

    threading.Thread(target=finish, daemon=True).start()
    return request


def _known(request_id: RequestId[T]) -> Future[T]:
    if not isinstance(request_id, RequestId):
        raise UsageError(
            f"{request_id!r} is not a request of this process",
            hint="pass what launch(), status() or another call returned",
        )
    return request_id._outcome


def get(request_id: RequestId[T]) -> T:
    """The request's result. For a launch, this waits until the nodes are up."""
    return _known(request_id).result()


def stream_and_get(
    request_id: RequestId[T],
    *,
    tail: int | None = None,
    follow: bool = True,
    output_stream: IO[str] | None = None,
) -> T:
    """The same, printing the request's progress. `tail_logs` prints a job's own output."""
    outcome = _known(request_id)
    shown = max(0, len(request_id._notes) - tail) if tail else 0
    while True:
        done = outcome.done()
        for note in request_id._notes[shown:]:
            print(note, file=output_stream or sys.stdout, flush=True)
            shown += 1
        if done or not follow:
            return outcome.result()
        wait([outcome], timeout=0.1)


def read_log(answer: Iterator[Event]) -> Generator[str, None, int]:
    """A job's output in pieces, and then the exit code of `tow logs`."""
    decoder, code = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for event in answer:
        if "log" in event:
            yield decoder.decode(base64.b64decode(event["log"]))
        elif "result" in event:
            code = (event["result"] or {}).get("code", 0)
        elif note := words(event):
            _logger.info("%s", note)
    if rest := decoder.decode(b"", final=True):
        yield rest
    return code


def print_log(answer: Iterator[Event], stream: IO[str] | None) -> int:
    pieces = read_log(answer)
    while True:
        try:
            print(next(pieces), end="", file=stream or sys.stdout, flush=True)
        except StopIteration as end:
            return int(end.value)
