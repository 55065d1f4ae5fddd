"""An executor's runners: launches them, watches their jobs, replaces them, and ends them."""

import io
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from towline import jobs
from towline._arguments import chosen
from towline._daemon import events
from towline._records import ManagedJobStatus, Record, records
from towline._requests import get, nothing, notice, submit
from towline._task import Task
from towline.exceptions import NoAnswerError, NoSuchJobError, TowlineError, WorkerError
from towline.functions._calls import Calls, log_hint
from towline.functions._link import Link, describe_end
from towline.functions._runner import KEY_VARIABLE, PORT_TAKEN

_logger = logging.getLogger("towline")

# Below the ports that Linux hands out by itself, with room for a thousand runners.
_FIRST_PORTS = range(10000, 19000)
# In seconds: the pauses between looks at the jobs, which only ask the daemon.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 3
# How long runners get to leave by themselves, workers to be gone, and calls to wait unexplained.
_LEAVING, _RELEASE, _PATIENCE = 15, 120, 15


class Supervisor:
    """`make_task` is given the first runner's port. `preparation` is the runners' first message."""

    def __init__(
        self,
        calls: Calls,
        name: str,
        workers: int,
        make_task: Callable[[int], Task],
        preparation: tuple[Any, ...],
    ) -> None:
        self.calls, self.name, self.workers = calls, name, workers
        self.make_task, self.preparation = make_task, preparation
        self.job_ids: list[int] = []
        self.has_ended = threading.Event()
        self._key = secrets.token_hex(32)
        self._links: list[Link] = []
        self._pools: list[str] = []
        # How many runners to keep. One that no other would do better than is not replaced.
        self._wanted = workers
        # The runners in a row that ended before they were reached.
        self._misses = 0
        self._cause: TowlineError | None = None

    def start(self) -> None:
        try:
            self._launch()
            threading.Thread(target=self._run, name=self.name, daemon=True).start()
        except BaseException as error:
            self.calls.fail_all(WorkerError("the executor did not start"))
            # Another error means that nothing was submitted.
            if isinstance(error, NoAnswerError) or not isinstance(error, TowlineError):
                self._release()
            raise

    def _launch(self) -> None:
        count, port = self._wanted - len(self._links), secrets.choice(_FIRST_PORTS)
        task = self.make_task(port).update_secrets({KEY_VARIABLE: self._key})
        ids, _ = get(jobs.launch(task, self.name, num_jobs=count, workers=count))
        self.job_ids += ids
        self._pools.append(f"jobs-{ids[0]}")
        for rank, job_id in enumerate(ids):
            link = Link(self.calls, job_id, port + rank, self._key, self.preparation)
            self._links.append(link)
            threading.Thread(target=link.run, name=f"{self.name}-{job_id}", daemon=True).start()

    def _run(self) -> None:
        try:
            self._tend()
        except BaseException as error:
            self.calls.fail_all(WorkerError(f"the executor's thread failed: {error!r}"))
            raise
        finally:
            try:
                self._release()
            finally:
                self.has_ended.set()

    def _is_short(self) -> bool:
        return len(self._links) < self._wanted and self.calls.has_waiting()

    def _tend(self) -> None:
        steady_since, seen = time.monotonic(), None
        while not self.calls.is_over():
            try:
                self._look()
                self._remove_ended()
                if self._is_short():
                    self._replace()
            except TowlineError as error:
                # The calls may well be running, so that ends none.
                notice(f"{self.name}: trying again: {error.message}")
                time.sleep(_LONGEST_PAUSE)
            if not self._links and not self._wanted and self._cause:
                return self.calls.fail_all(self._cause)
            state = [(link.job_id, link.is_connected()) for link in self._links]
            if state != seen:
                steady_since, seen = time.monotonic(), state
            steady = time.monotonic() - steady_since
            if steady > _PATIENCE:
                self._explain_wait()
            with self.calls.changed:
                self.calls.changed.wait_for(
                    lambda: self.calls.is_over() or self._is_short(),
                    min(_SHORTEST_PAUSE + steady / 20, _LONGEST_PAUSE),
                )

    def _look(self) -> None:
        links = {link.job_id: link for link in self._links}
        for event in events("jobs/queue", jobs=chosen(links)) if links else []:
            if "warning" in event:
                notice(event["warning"])
            if "result" in event:
                found = {
                    job.job_id: job for job in records(event["result"]["jobs"], ManagedJobStatus)
                }
                for job_id, link in links.items():
                    link.hear(found.get(job_id) or _cleaned(job_id))

    def _explain_wait(self) -> None:
        if self._links and not any(link.is_connected() for link in self._links):
            first = self._links[0]
            if why := first.trouble or (first.job and first.job.details):
                notice(f"{self.name} has no worker now: {why}")

    def _remove_ended(self) -> None:
        has_idle_left = False
        for link in [own for own in self._links if own.is_done]:
            self._links.remove(link)
            if link.job and not link.is_dismissed and not self.calls.failure:
                self._judge(link, link.job)
                has_idle_left |= link.was_reached and link.job.status == ManagedJobStatus.SUCCEEDED
        if has_idle_left and not self.calls.has_waiting():
            self._dismiss_queued()

    def _dismiss_queued(self) -> None:
        """Each would get its nodes, only to sit idle too."""
        with self.calls.changed:
            queued = [own for own in self._links if not (own.was_reached or own.is_dismissed)]
            for link in queued:
                link.is_dismissed = True
        if queued:
            jobs.cancel(job_ids=[link.job_id for link in queued])

    def _judge(self, link: Link, job: Record) -> None:
        """Decides whether an ended runner may be replaced."""
        self._misses = 0 if link.was_reached else self._misses + 1
        has_crashed = job.end_reason == "exit" and job.exit_code not in (0, None, PORT_TAKEN)
        has_run = job.status in (ManagedJobStatus.SUCCEEDED, ManagedJobStatus.FAILED)
        if not has_run or (has_crashed and not link.was_reached):
            log = io.StringIO()
            with suppress(TowlineError):
                jobs.tail_logs(job_id=job.job_id, follow=False, tail=10, output_stream=log)
            cause = WorkerError(
                f"the executor has no worker left: {describe_end(job)}",
                log.getvalue().splitlines(),
                log_hint(job.job_id),
            )
        elif self._misses > 2 * self.workers:
            cause = WorkerError(
                "the executor cannot reach its workers",
                [describe_end(job), *([str(link.trouble)] if link.trouble else [])],
                "it needs `tow jobs forward` to work on that site; `tow api logs` may say more",
            )
        else:
            return
        self._wanted, self._cause = max(self._wanted - 1, 0), cause

    def _replace(self) -> None:
        try:
            self._launch()
        except NoAnswerError:
            raise
        except TowlineError as error:
            _logger.warning("notice: %s gets no more workers: %s", self.name, error.message)
            self._wanted, self._cause = len(self._links), error

    def _release(self) -> None:
        """Returns once Slurm has let go of the nodes."""
        try:
            leaving = [link.job_id for link in self._links if link.was_reached]
            if leaving and not self.calls.failure:
                # `jobs.wait` starts a thread, which Python may refuse while it exits.
                submit("jobs/wait", nothing, jobs=chosen(leaving), timeout=_LEAVING)
            with suppress(NoSuchJobError):
                jobs.cancel(self.name)
            began = time.monotonic()
            while self._holds_nodes():
                if (waited := time.monotonic() - began) > _RELEASE:
                    raise NoAnswerError("Slurm has not let go yet")
                # Each look asks Slurm.
                time.sleep(0.5 + waited / 4)
        except TowlineError as error:
            _logger.warning(
                "notice: %s may still hold nodes: %s; `tow jobs cancel %s` ends them",
                *(self.name, error.message, self.name),
            )
        finally:
            self.calls.fail_all(WorkerError("the executor was shut down"))
            for link in self._links:
                link.hang_up()

    def _holds_nodes(self) -> bool:
        pools = get(jobs.pool_status(self._pools)) if self._pools else []
        return any(worker.status != "FAILED" for pool in pools for worker in pool.workers)


def _cleaned(job_id: int) -> Record:
    """The row of a job that has ended and been forgotten between two looks."""
    unknown = dict.fromkeys(("exit_code", "end_reason", "recovery_count"))
    status = ManagedJobStatus.FAILED_CONTROLLER
    return Record(unknown, job_id=job_id, status=status, details="`tow clean` has removed it")
