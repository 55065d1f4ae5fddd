"""Speaks to the daemon's public routes (docs/api.md), starting it if need be."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sysconfig
from collections.abc import Callable, Generator
from typing import Any

from towline import exceptions
from towline.exceptions import NoAnswerError, TowlineError

Event = dict[str, Any]

_ERRORS: dict[str, type[TowlineError]] = {
    "usage": exceptions.UsageError,
    "no_answer": NoAnswerError,
    "no_such_job": exceptions.NoSuchJobError,
    "no_such_allocation": exceptions.ClusterDoesNotExist,
    "not_up": exceptions.ClusterNotUpError,
    "no_fit": exceptions.ResourcesUnavailableError,
}

# By the variables that choose a daemon.
_sockets: dict[tuple[str | None, ...], str] = {}


def tow(*arguments: str) -> str:
    """Runs a command, by the program of this package's wheel if there is one. PATH may lack it."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    beside = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    program = shutil.which("tow", path=os.pathsep.join([*beside, *os.get_exec_path()]))
    if program is None:
        raise TowlineError("the program `tow` was not found", hint="install it, or put it on PATH")
    ran = subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if ran.returncode != 0:
        words, _, hint = ran.stderr.strip().removeprefix("error: ").partition("\nhint: ")
        raise TowlineError(words, hint=hint or None)
    return ran.stdout


def _connect() -> socket.socket:
    key = (os.environ.get("TOW_HOME"), os.environ.get("HOME"))
    line = socket.socket(socket.AF_UNIX)
    if key not in _sockets or line.connect_ex(_sockets[key]) != 0:
        line.close()
        tow("api", "start")
        _sockets[key] = json.loads(tow("api", "info", "-o", "json"))["socket"]
        line = socket.socket(socket.AF_UNIX)
        line.connect(_sockets[key])
    return line


def plain(value: object) -> object:
    """JSON for paths, sets and other libraries' numbers."""
    if isinstance(value, (set, frozenset)):
        return dict.fromkeys(sorted(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise exceptions.UsageError(
        f"a {type(value).__name__} cannot be part of a task", hint="give text, or a number"
    )


def _is_text(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


def events(
    route: str, seconds_left: Callable[[], float | None] = lambda: None, /, **fields: Any
) -> Generator[Event, None, None]:
    """The answer's lines, of which the last has the `result`.

    A wait for the next that outlasts `seconds_left` raises TimeoutError.
    Closing it is like Ctrl-C: what was submitted goes on.
    """
    env = {name: value for name, value in os.environ.items() if _is_text(name + value)}
    given = {name: value for name, value in fields.items() if value is not None}
    body = json.dumps({**given, "origin": {"cwd": os.getcwd(), "env": env}}, default=plain)
    connection = http.client.HTTPConnection("towline")
    try:
        connection.sock = line = _connect()
        line.settimeout(None)
        connection.request("POST", f"/v1/{route}", body)
        response = connection.getresponse()
        if response.status != 200:
            raise TowlineError(
                f"the daemon did not take the request ({response.status} {response.reason})",
                hint="it may be an older tow; `tow api stop` makes way for this one",
            )
        while True:
            left = seconds_left()
            if left is not None and left <= 0:
                raise TimeoutError
            line.settimeout(left)
            if not (text := response.readline()).endswith(b"\n"):
                break
            event: Event = json.loads(text)
            if error := event.get("error"):
                kind = _ERRORS.get(error["kind"], TowlineError)
                raise kind(error["message"], error["details"], error["hint"])
            if "result" in event:
                connection.close()
                yield event
                return
            yield event
    except (ConnectionError, FileNotFoundError, http.client.HTTPException):
        pass
    finally:
        connection.close()
    raise NoAnswerError(
        "the daemon stopped before this call was done",
        hint="jobs go on without it; status() and jobs.queue() take up from here",
    )
