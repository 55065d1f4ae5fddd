"""Request ids, and the output of jobs."""

import base64
import codecs
import logging
import sys
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, Generic, TypeVar

from towline._daemon import Event, events
from towline.exceptions import UsageError

T = TypeVar("T")

_logger = logging.getLogger("towline")


class RequestId(str, Generic[T]):
    """What a call returns. `get` gives its result, in the process that made the call."""

    _events: Iterator[Event]
    _notes: list[str]
    _finish: Callable[[Any], T]
    _outcome: tuple[T] | BaseException | None = None

    def _read(self, stream: IO[str] | None = None, until: str = "result") -> None:
        if stream is not None:
            stream.writelines(f"{note}\n" for note in self._notes)
            self._notes.clear()
        try:
            for event in self._events:
                if "result" in event:
                    self._outcome = (self._finish(event["result"]),)
                elif note := words(event):
                    if stream is None:
                        self._notes.append(note)
                    else:
                        print(note, file=stream, flush=True)
                if until in event:
                    return
        except BaseException as error:
            self._outcome = error
            raise


def words(event: Event) -> str | None:
    """What the CLI would say of its progress. Warnings are logged at once."""
    if "warning" in event:
        _logger.warning("notice: %s", event["warning"])
    return event.get("note") or event.get("waiting")


def submit(route: str, finish: Callable[[Any], T], /, **fields: Any) -> RequestId[T]:
    """Returns once the work needs this process no more, so an unused id hides no error."""
    request: RequestId[T] = RequestId(uuid.uuid4())
    request._events, request._notes, request._finish = events(route, **fields), [], finish
    request._read(until="submitted")
    return request


def _result(request_id: RequestId[T], stream: IO[str] | None) -> T:
    if not isinstance(request_id, RequestId):
        raise UsageError(
            f"{request_id!r} is not a request of this process",
            hint="pass what launch(), status() or another call returned",
        )
    request_id._read(stream)
    if isinstance(request_id._outcome, tuple):
        return request_id._outcome[0]
    raise request_id._outcome or RuntimeError("the request has no result")


def get(request_id: RequestId[T]) -> T:
    """The request's result. For a launch, this waits until the nodes are up."""
    return _result(request_id, None)


def stream_and_get(request_id: RequestId[T], *, output_stream: IO[str] | None = None) -> T:
    """The same, printing the request's progress. `tail_logs` prints a job's own output."""
    return _result(request_id, output_stream or sys.stdout)


def read_log(answer: Iterator[Event]) -> Generator[str, None, int]:
    """A job's output in pieces, and then the exit code of `tow logs`."""
    decoder, code = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for event in answer:
        if "log" in event:
            yield decoder.decode(base64.b64decode(event["log"]))
        elif "result" in event:
            code = event["result"]["code"]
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
