"""Lists managed jobs, waits for them and cancels them."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, overload

from towline._arguments import Jobs, chosen, numbers, only_own_work, task_word, whole_seconds
from towline._records import ManagedJobStatus, Record, records
from towline._requests import (
    UNFINISHED,
    RequestId,
    get,
    in_background,
    nothing,
    notice,
    settled,
    submit,
)
from towline.exceptions import UsageError

# The rows; how many jobs match; how many of those rows have each state; how many jobs there are.
Listing = tuple[list[Record], int, dict[str, int], int]

_POLL_INTERVAL = 15


def _rows(jobs: Jobs | None, **fields: Any) -> list[Record]:
    if jobs == []:
        return []
    listing = get(submit("jobs/queue", dict, jobs=None if jobs is None else chosen(jobs), **fields))
    return records(listing["jobs"], ManagedJobStatus)


@overload
def queue(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
    version: Literal[1] = 1,
    *,
    name: str | None = None,
) -> RequestId[list[Record]]: ...


@overload
def queue(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
    *,
    version: Literal[2],
) -> RequestId[Listing]: ...


def queue(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
    version: int = 1,
    *,
    name: str | None = None,
) -> RequestId[list[Record]] | RequestId[Listing]:
    """A row for each task of each job, the newest launch first. `version=2` is `queue_v2`."""
    if version not in (1, 2):
        raise UsageError(f"there is no version {version!r} of the queue", hint="give 1 or 2")
    if name is not None and job_ids is not None:
        raise UsageError("both name and job_ids are given", hint="keep one")
    if version == 2:
        return queue_v2(refresh, skip_finished, all_users, job_ids, name=name)
    only_own_work(all_users)
    jobs = numbers(job_ids) if name is None else name
    return settled(_rows(jobs, skip_finished=skip_finished, refresh=refresh))


def queue_v2(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Sequence[int] | None = None,
    limit: int | None = None,
    fields: Sequence[str] | None = None,
    *,
    name: str | None = None,
) -> RequestId[Listing]:
    """The rows of the first `limit` jobs, with only `fields` if those are given; the number of
    jobs that match; the number of their tasks in each state; and the number of all jobs."""
    rows = get(queue(refresh, skip_finished, all_users, job_ids, name=name))
    ids = list(dict.fromkeys(row.job_id for row in rows))
    counts = dict(Counter(row.status.value for row in rows))
    shown = set(ids[:limit])
    rows = [row for row in rows if row.job_id in shown]
    if fields is not None and rows:
        if unknown := sorted(set(fields) - rows[0].keys()):
            notice(f"jobs have no field {', '.join(unknown)}, so that is None")
        rows = [Record({field: row.get(field) for field in fields}) for row in rows]
    # A sweep is one row here, which keeps this short.
    sweeps = {row.job_id: row.summary for row in _rows(None, summarize=True)}
    total = sum(sum(sweep["counts"].values()) if sweep else 1 for sweep in sweeps.values())
    return settled((rows, len(ids), counts, total))


def wait(
    name: Jobs | None = None,
    job_id: int | None = None,
    timeout: float | None = None,
    poll_interval: float = _POLL_INTERVAL,
    task: str | int | None = None,
) -> RequestId[int]:
    """`get` gives the exit code of `tow jobs wait` once the jobs have ended, or a TimeoutError.

    `name` means its newest launch, and may be ids too. Only the wait for one `task` polls.
    """
    given: list[Jobs] = [own for own in (name, job_id) if own is not None]
    if len(given) != 1:
        raise UsageError("it is not clear which jobs", hint="give either a name or ids")
    if task is None and poll_interval != _POLL_INTERVAL:
        notice("jobs.wait() needs no poll_interval: it is told when the jobs end")
    jobs, began = chosen(given[0]), time.monotonic()

    def look() -> int:
        if task is None:
            outcome = submit("jobs/wait", dict, jobs=jobs, timeout=whole_seconds(timeout))
        else:
            outcome = submit("jobs/status", dict, jobs=jobs, task=task_word(task))
        return int(get(outcome)["code"])

    def until_ended() -> int:
        while (code := look()) == UNFINISHED:
            left = poll_interval if timeout is None else began + timeout - time.monotonic()
            if task is None or left <= 0:
                raise TimeoutError(f"the jobs still go on after {timeout} s")
            time.sleep(min(left, poll_interval))
        return code

    return in_background(until_ended)


def cancel(
    name: str | None = None,
    job_ids: Sequence[int] | None = None,
    all: bool = False,
    all_users: bool = False,
    pool: str | None = None,
    *,
    task: str | int | None = None,
) -> RequestId[None]:
    """Ends the jobs of that name, these jobs, a pool's, or all. `task` ends only that part."""
    only_own_work(all_users)
    ids = numbers(job_ids)
    jobs = [*([name] if name else []), *(chosen(ids) if ids else [])]
    return submit(
        "jobs/cancel", nothing, jobs=jobs, all=all or all_users, pool=pool, task=task_word(task)
    )
