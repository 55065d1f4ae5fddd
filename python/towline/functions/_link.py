"""The thread that feeds one runner, through all of its job's starts and every lost connection."""

import os
import pickle
import socket
import tempfile
import threading
from contextlib import suppress
from typing import Any

from towline import jobs
from towline._records import ManagedJobStatus, Record
from towline._requests import get
from towline.exceptions import NoAnswerError, TowlineError, WorkerError
from towline.functions._calls import Call, Calls, log_hint
from towline.functions._runner import LAST_WORD, authenticate, receive, send

# How often a call may lose its worker and run again. The call itself may be the cause.
MOST_INTERRUPTIONS = 3
_SLURMS_DOING = ("preempted", "timeout", "node_failure")
# In seconds. The first connection waits for a job step.
_CONNECT, _SHORTEST_PAUSE, _LONGEST_PAUSE = 100, 0.05, 5


def describe_end(job: Record) -> str:
    code = f", with exit code {job.exit_code}" if job.exit_code else ""
    return f"job {job.job_id} is {job.status.value}" + (f": {job.details}" if job.details else code)


class Link:
    def __init__(
        self, calls: Calls, job_id: int, port: int, key: str, preparation: tuple[Any, ...]
    ) -> None:
        self.calls, self.job_id, self.port = calls, job_id, port
        self.key, self.preparation = key, preparation
        # The job's newest row.
        self.job: Record | None = None
        self.was_reached = self.has_left = self.is_done = False
        # Its job is being cancelled from here, so it must take no call.
        self.is_dismissed = False
        # Why the last connection failed.
        self.trouble: Exception | None = None
        self._news = threading.Event()
        self._line: socket.socket | None = None
        # The call that the runner has, its number there, and the start of the runner that took it.
        self._call: Call | None = None
        self._number, self._start = 0, b""

    def hear(self, job: Record) -> None:
        """A lost node closes no connection, so the job's state does."""
        before, self.job = self.job, job
        if not before or (before.status, before.recovery_count) != (job.status, job.recovery_count):
            if before and before.status == ManagedJobStatus.RUNNING:
                self.hang_up()
            self._news.set()
            with self.calls.changed:
                self.calls.changed.notify_all()

    def hang_up(self) -> None:
        line, self._line = self._line, None
        self._news.set()
        if line:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def is_connected(self) -> bool:
        return self._line is not None and self.was_reached

    def _has_ended(self) -> bool:
        return self.calls.failure is not None or bool(self.job and self.job.status.is_terminal())

    def _takes_no_call(self) -> bool:
        return self.is_dismissed or self._line is None or self._has_ended()

    def run(self) -> None:
        try:
            self._keep_connected()
            if self._call and self.job and not self.calls.failure:
                self._account_for(self._call, self.job)
        except BaseException as error:
            self.calls.fail_all(WorkerError(f"the thread for job {self.job_id} failed: {error!r}"))
            raise
        finally:
            with self.calls.changed:
                self.is_done = True
                self.calls.changed.notify_all()

    def _keep_connected(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._has_ended():
            number, status = self._number, self.job and self.job.status
            if self._call and status in (ManagedJobStatus.RECOVERING, ManagedJobStatus.PENDING):
                # Another runner may be free long before this one is back.
                call, self._call = self._call, None
                self._run_again(call)
            elif status == ManagedJobStatus.RUNNING and not self.has_left:
                try:
                    self._serve()
                except (OSError, TowlineError) as error:
                    self.trouble = error
                finally:
                    self._line = None
            is_fresh = self._news.wait(pause) or number != self._number
            self._news.clear()
            pause = _SHORTEST_PAUSE if is_fresh else min(pause * 1.5, _LONGEST_PAUSE)

    def _serve(self) -> None:
        host, _, port = (get(jobs.forward(self.job_id, self.port)) or "").partition(":")
        with socket.create_connection((host, int(port or 0)), _CONNECT) as line:
            self._line = line
            authenticate(line, self.key, self.port, is_runner=False)
            line.settimeout(None)
            if self._has_ended():
                return
            self._take_report(*receive(line))
            self.was_reached = True
            send(line, ("prepare", *self.preparation))
            sent_function = None
            while True:
                if self._call is None:
                    if (call := self.calls.take(self._takes_no_call)) is None:
                        break
                    self._call, self._number = call, self._number + 1
                    function = None if call.function == sent_function else call.function
                    send(line, ("call", self._number, function, call.arguments))
                    sent_function = call.function
                self._take_report(*receive(line))
            send(line, ("leave",))
            # It hangs up as it exits. Only then is it sure to have heard.
            line.settimeout(_CONNECT)
            self.has_left = not line.recv(1)

    def _take_report(self, start: bytes, number: int, outcome: tuple[Any, ...] | None) -> None:
        call, has_restarted, self._start = self._call, start != self._start, start
        if call is None or (not has_restarted and number == self._number and outcome is None):
            return
        self._call = None
        if has_restarted:
            self._run_again(call)
        elif outcome is not None and number == self._number:
            call.settle(outcome, self.job_id)
        else:
            # It never arrived.
            self.calls.put_back(call)

    def _run_again(self, call: Call) -> None:
        call.interruptions += 1
        if call.interruptions <= MOST_INTERRUPTIONS:
            return self.calls.put_back(call)
        call.fail(
            WorkerError(
                f"the call has lost its worker {call.interruptions} times",
                hint=f"it may need more memory or a longer time limit; {log_hint(self.job_id)}",
            )
        )

    def _account_for(self, call: Call, job: Record) -> None:
        """The job has ended, and what became of its call is not known here."""
        if job.status == ManagedJobStatus.SUCCEEDED:
            try:
                self._take_report(*self._fetch_last_word())
            except (OSError, TowlineError, pickle.UnpicklingError, EOFError) as error:
                call.fail(WorkerError(f"cannot fetch the result of job {job.job_id}", [str(error)]))
        elif job.end_reason in _SLURMS_DOING:
            self._run_again(call)
        else:
            message = f"the call's worker has ended: {describe_end(job)}"
            call.fail(WorkerError(message, hint=log_hint(self.job_id)))

    def _fetch_last_word(self) -> Any:
        """A runner leaves that behind if this computer was away for long."""
        with tempfile.TemporaryDirectory() as directory:
            while True:
                try:
                    jobs.gather(self.job_id, LAST_WORD, directory)
                    break
                except NoAnswerError:
                    if self.calls.failure:
                        raise
                    self._news.wait(_LONGEST_PAUSE)
                    self._news.clear()
            with open(os.path.join(directory, LAST_WORD), "rb") as file:
                return pickle.load(file)
