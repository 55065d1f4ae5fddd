"""The program of an executor's job, and the wire format that it shares with the executor.

It travels as text and needs only the standard library. Calls run in a child process, so that a
crash costs one call, and so that the executor can connect again while a call goes on.

After `authenticate`, each message is a length and a pickle of plain values:

    from here   (start, number, outcome)     at once, and when a call ends. `start` names this
                                             process, and `number` the last call that it took
    to here     ("prepare", modules, paths)  cloudpickle's source, and additions to sys.path
                ("call", number, function, arguments)     no function means the last one
                ("leave",)

An outcome is None until the call ends, and then ("returned", pickle), ("raised", pickle, summary,
traceback) or ("died", exit code). On leaving, the last message from here is also put in LAST_WORD.
"""

import errno
import hmac
import importlib.abc
import importlib.util
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import Any

KEY_VARIABLE = "TOWLINE_EXECUTOR_KEY"
LAST_WORD = "towline-last-call.pickle"
PORT_TAKEN = 98

# In seconds: for the executor to connect at all, to prove itself, and to go on with a message.
FIRST_CONTACT, HANDSHAKE, STALL = 120, 20, 120


def send(line: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    # A timeout would be for the whole of one `sendall`.
    rest = memoryview(len(data).to_bytes(8, "big") + data)
    while rest:
        rest = rest[line.send(rest) :]


def _read(line: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := line.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return data


def receive(line: socket.socket) -> Any:
    return pickle.loads(_read(line, int.from_bytes(_read(line, 8), "big")))


def authenticate(line: socket.socket, key: str, port: int, is_runner: bool) -> None:
    """Each end proves that it has the key, before it unpickles anything. Others share the node."""

    def proof(of_runner: bool, challenge: bytes) -> bytes:
        return hmac.digest(key.encode(), b"%d %d " % (of_runner, port) + challenge, "sha256")

    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    challenge = os.urandom(32)
    line.sendall(challenge)
    line.sendall(proof(is_runner, bytes(_read(line, 32))))
    if not hmac.compare_digest(_read(line, 32), proof(not is_runner, challenge)):
        raise ConnectionError(f"another program answers on port {port}")


class _SentModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the executor's own cloudpickle from memory, so both ends have the same."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name in self.sources:
            return importlib.util.spec_from_loader(name, self, is_package="." not in name)
        return None

    def exec_module(self, module: Any) -> None:
        exec(compile(self.sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


def _run_call(dumps: Any, function: bytes, arguments: bytes) -> tuple[Any, ...]:
    try:
        call = pickle.loads(function)
        results = []
        for positional, named in pickle.loads(arguments):
            results.append(call(*positional, **named))
        return "returned", dumps(results)
    except BaseException as error:
        summary = "".join(traceback.format_exception_only(error)).strip()
        below_here = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, below_here))
        try:
            return "raised", dumps(error), summary, text
        except Exception:
            return "raised", b"", summary, text
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()


def _run_calls(line: socket.socket, modules: dict[str, str], paths: list[str]) -> None:
    sys.meta_path.insert(0, _SentModules(modules))
    dumps = importlib.import_module("cloudpickle").dumps
    sys.path[:0] = map(os.path.abspath, paths)
    with suppress(ConnectionError):
        while True:
            send(line, _run_call(dumps, *receive(line)))


class Runner:
    def __init__(self, listener: socket.socket, key: str, idle_seconds: float) -> None:
        self.listener, self.key, self.idle_seconds = listener, key, idle_seconds
        self.start, self.number = os.urandom(8), 0
        self.outcome: tuple[Any, ...] | None = None
        self.function = b""
        self.preparation: list[Any] = []
        self.executor: socket.socket | None = None
        # The process that runs calls, and the line to it.
        self.child: tuple[int, socket.socket] | None = None
        # None while a call runs.
        self.leaves_at: float | None = time.monotonic() + FIRST_CONTACT

    def serve(self) -> None:
        """Returns when it is told to, or has been idle too long. So a lost laptop frees nodes."""
        while self.leaves_at is None or time.monotonic() < self.leaves_at:
            busy = self.child[1] if self.child and self.leaves_at is None else None
            lines = [own for own in (self.listener, self.executor, busy) if own]
            ready = select.select(lines, [], [], 1)[0]
            if self.child and busy:
                self.hear_child(*self.child, has_news=busy in ready)
            if self.executor and self.executor in ready:
                self.hear_executor(self.executor)
            if self.listener in ready:
                self.accept()
        with open(LAST_WORD, "wb") as file:
            pickle.dump((self.start, self.number, self.outcome), file)
        self.end_child()

    def accept(self) -> None:
        line, _ = self.listener.accept()
        try:
            line.settimeout(HANDSHAKE)
            authenticate(line, self.key, self.listener.getsockname()[1], is_runner=True)
        except OSError:
            return line.close()
        self.hang_up()
        line.settimeout(STALL)
        self.executor = line
        self.report()

    def hang_up(self) -> None:
        if self.executor:
            self.executor.close()
        self.executor = None

    def report(self) -> None:
        try:
            if self.executor:
                send(self.executor, (self.start, self.number, self.outcome))
        except OSError:
            self.hang_up()

    def hear_executor(self, line: socket.socket) -> None:
        try:
            kind, *fields = receive(line)
        except OSError:
            return self.hang_up()
        if kind == "prepare":
            self.preparation = fields
            if self.leaves_at is not None:
                self.leaves_at = time.monotonic() + self.idle_seconds
        elif kind == "call":
            self.number, function, arguments = fields
            self.function, self.outcome, self.leaves_at = function or self.function, None, None
            # It may have been killed while it was idle.
            if not self.child or os.waitpid(self.child[0], os.WNOHANG)[0]:
                self.child = self.fork()
            with suppress(OSError):
                send(self.child[1], (self.function, arguments))
        elif kind == "leave":
            self.outcome, self.leaves_at = None, 0

    def fork(self) -> tuple[int, socket.socket]:
        own, childs = socket.socketpair()
        if pid := os.fork():
            childs.close()
            return pid, own
        own.close()
        self.listener.close()
        self.hang_up()
        _run_calls(childs, *self.preparation)
        sys.exit()

    def hear_child(self, pid: int, line: socket.socket, has_news: bool) -> None:
        if has_news:
            with suppress(OSError):
                return self.end_call(receive(line))
        # What the call has forked may keep the line open after its death.
        ended, status = os.waitpid(pid, 0 if has_news else os.WNOHANG)
        if ended:
            line.close()
            self.child, code = None, os.waitstatus_to_exitcode(status)
            if code in (-signal.SIGTERM, -signal.SIGKILL):
                # If Slurm is stopping the whole job, this process is next, and the call runs again.
                time.sleep(2)
            self.end_call(("died", code))

    def end_call(self, outcome: tuple[Any, ...]) -> None:
        self.outcome = outcome
        self.report()
        self.leaves_at = time.monotonic() + self.idle_seconds

    def end_child(self) -> None:
        """Gives its exit handlers a moment. The job's end kills what is left."""
        if self.child:
            self.child[1].close()
            deadline = time.monotonic() + 5
            while not os.waitpid(self.child[0], os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.02)


def main() -> None:
    port = int(sys.argv[1]) + int(os.environ["SKYPILOT_JOB_RANK"])
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        print(f"cannot listen on port {port}: {error}", file=sys.stderr)
        sys.exit(PORT_TAKEN if error.errno == errno.EADDRINUSE else 1)
    idle_seconds, sys.argv[1:] = float(sys.argv[2]), []
    Runner(listener, os.environ.pop(KEY_VARIABLE), idle_seconds).serve()


if __name__ == "__main__":
    main()
