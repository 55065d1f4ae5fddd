"""Has a pdb that runs out of input wait for `tow debug`. The job's ~/.pdbrc runs this file in it.

In the node's directory `breakpoints`, each thread that waits has ID.at, which the worker passes on
to the journal. Until someone attaches, it has the FIFOs ID.out and ID.in, opened in that order.
"""

from __future__ import annotations

import contextlib
import io
import json
import linecache
import os
import pdb
import sys
import threading
from typing import IO, Any


class Line:
    """pdb's input and output. No failure of the other end reaches the program."""

    def __init__(self, debugger: pdb.Pdb, job: str) -> None:
        self.debugger, self.job = debugger, job
        self.ends: tuple[IO[bytes], IO[bytes]] | None = None
        names = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        self.rank = next((os.environ[n] for n in names if os.environ.get(n, "").isdigit()), "0")
        scratch = "/.towline" if os.environ.get("TOW_CONTAINER") else os.environ["TOW_SCRATCH"]
        self.door = os.path.join(scratch, os.environ["SLURMD_NODENAME"], "door")

    def path(self, ending: str) -> str:
        return os.path.join(self.door, "breakpoints", f"{threading.get_native_id()}.{ending}")

    def place(self) -> str:
        frame, number = self.debugger.stack[self.debugger.curindex]
        code = frame.f_code
        text = f"{os.path.basename(code.co_filename)}:{number} in {code.co_name}"
        return "".join(c if c.isprintable() else "?" for c in text[:200])

    def announce(self) -> None:
        with open(self.path("new"), "w", encoding="utf-8") as file:
            print(self.job, self.rank, self.place(), file=file)
        os.rename(self.path("new"), self.path("at"))

    def remove(self, *endings: str) -> None:
        for ending in endings:
            with contextlib.suppress(OSError):
                os.remove(self.path(ending))

    def await_user(self) -> tuple[IO[bytes], IO[bytes]]:
        os.makedirs(os.path.dirname(self.path("")), 0o700, exist_ok=True)
        if os.stat(self.door).st_uid != os.geteuid():
            raise PermissionError(f"{self.door} is another user's")
        self.remove("out", "in")
        os.mkfifo(self.path("out"), 0o600)
        os.mkfifo(self.path("in"), 0o600)
        self.announce()
        name = json.loads(os.environ["SKYPILOT_CLUSTER_INFO"])["cluster_name"]
        words = f"rank {self.rank} waits at {self.place()}; `tow debug {name}` attaches"
        print(f"\ntow: {words}", file=sys.stderr, flush=True)
        self.ends = open(self.path("out"), "wb"), open(self.path("in"), "rb")
        self.remove("out", "in")
        self.show_place()
        self.write(self.debugger.prompt)
        return self.ends

    def show_place(self) -> None:
        """Before Python 3.13, pdb's own way to do so undoes the user's assignments."""
        frame, number = self.debugger.stack[self.debugger.curindex]
        source = linecache.getline(frame.f_code.co_filename, number).strip()
        self.write(f"> {self.place()}\n-> {source}\n")

    def hang_up(self) -> None:
        for end in self.ends or ():
            with contextlib.suppress(OSError):
                end.close()
        self.ends = None

    def readline(self) -> str:
        while True:
            if self.ends:
                with contextlib.suppress(OSError):
                    self.announce()
            line = (self.ends or self.await_user())[1].readline()
            if line:
                return line.decode(errors="replace")
            self.hang_up()

    def write(self, text: str) -> int:
        if self.ends:
            with contextlib.suppress(OSError):
                self.ends[0].write(text.encode(errors="backslashreplace"))
                self.ends[0].flush()
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")

    def resume(self) -> None:
        """The user stays attached through a step, and on the way to a breakpoint of pdb's own."""
        self.remove("at")
        debugger: Any = self.debugger
        if debugger.quitting or (debugger.stoplineno == -1 and not debugger.breaks):
            self.hang_up()


def wait_at_end_of_input(debugger: Any, job: str) -> None:
    # Each breakpoint() may make a new pdb, which runs this file again while the user is attached.
    own = vars(pdb).setdefault("_tow_thread", threading.local())

    def take_over(_: str = "") -> None:
        if not hasattr(own, "line"):
            own.line = Line(debugger, job)
            # A child would keep the user's session open.
            os.register_at_fork(after_in_child=own.line.hang_up)
        own.line.debugger = debugger
        debugger.stdin = debugger.stdout = own.line
        debugger.use_rawinput, debugger.postloop = False, own.line.resume

    debugger.do_EOF = take_over
    if hasattr(own, "line"):
        take_over()
        own.line.show_place()


def main() -> None:
    jobs, job = os.path.split(os.environ.get("TOW_JOB", ""))
    # A session, or a Slurm job that the task has submitted, has the same variables.
    is_own = os.environ.get("SLURM_JOB_ID") == os.environ.get("TOW_SLURM_ID")
    if not is_own or os.path.basename(jobs) != "jobs" or os.isatty(0):
        return
    frame: Any = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("self"), pdb.Pdb):
        frame = frame.f_back
    # One that was given streams of its own, as Monarch's is, needs no help.
    if frame and frame.f_locals["self"].use_rawinput:
        wait_at_end_of_input(frame.f_locals["self"], job)


main()
