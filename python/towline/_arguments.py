"""From the forms that calls take to those of the daemon's routes."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from towline._requests import notice
from towline.exceptions import UsageError

Path = str | os.PathLike[str]
Variables = Mapping[str, object] | Iterable[tuple[str, object]] | None
# Managed jobs: an id, a name or a glob, or several of those.
Jobs = int | str | Iterable[int | str]
Names = str | Iterable[str] | None


def numbers(job_ids: Iterable[int | str] | None) -> list[int] | None:
    """Job ids from any collection. None stays None, since an empty one means no job."""
    try:
        if isinstance(job_ids, str):
            raise TypeError
        return None if job_ids is None else [int(id) for id in job_ids]
    except (TypeError, ValueError):
        raise UsageError(f"{job_ids!r} is not a list of job ids", hint="write [7, 8]") from None


def chosen(jobs: Jobs) -> list[Any]:
    """Consecutive ids become one pair of first and last, so a large sweep is a short request."""
    each = list(jobs) if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
    if not each:
        # To some routes, no job means the newest.
        raise UsageError("no job is named", hint="give ids, as jobs.launch() does, or a name")
    names = [own for own in each if isinstance(own, str) and not own.isdecimal()]
    spans: list[list[int]] = []
    for id in sorted(set(numbers(own for own in each if own not in names) or [])):
        if spans and spans[-1][1] == id - 1:
            spans[-1][1] = id
        else:
            spans.append([id, id])
    return [*names, *(first if first == last else [first, last] for first, last in spans)]


def listed(names: Names) -> list[str] | None:
    """Routes take no names for all, so a list that came out empty is refused."""
    if names is None:
        return None
    if not (each := [names] if isinstance(names, str) else list(names)):
        raise UsageError("the list of names is empty", hint="name some, or leave it out")
    return each


def assignments(variables: Variables, secret: bool = False) -> list[dict[str, Any]]:
    pairs = dict(variables or {}).items()
    for name, value in pairs:
        if value is None:
            raise UsageError(f"{name} has no value", hint="give text, or a number")
    return [{"name": name, "value": str(value), "secret": secret} for name, value in pairs]


def task_word(task: str | int | None) -> str | None:
    """A task of a pipeline or a group, by its name or number."""
    return None if task is None else str(task)


def whole_seconds(timeout: float | None) -> int | None:
    return None if timeout is None else math.ceil(timeout)


def only_own_work(all_users: bool) -> None:
    if all_users:
        notice("all_users covers only your own work, since Towline knows no other user's")
