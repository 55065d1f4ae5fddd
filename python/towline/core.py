"""The calls about allocations, returning their results in place of request ids."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from towline import _allocation_jobs, _allocations, _files, _ports
from towline._requests import RequestId, get

P = ParamSpec("P")
T = TypeVar("T")


def _direct(call: Callable[P, RequestId[T]]) -> Callable[P, T]:
    @functools.wraps(call)
    def result(*arguments: P.args, **named: P.kwargs) -> T:
        return get(call(*arguments, **named))

    return result


autostop = _direct(_allocations.autostop)
cancel = _direct(_allocation_jobs.cancel)
down = _direct(_allocations.down)
download_logs = _allocation_jobs.download_logs
endpoints = _direct(_ports.endpoints)
job_status = _direct(_allocation_jobs.job_status)
queue = _direct(_allocation_jobs.queue)
start = _direct(_allocations.start)
status = _direct(_allocations.status)
stop = _direct(_allocations.stop)
storage_delete = _direct(_files.storage_delete)
storage_ls = _direct(_files.storage_ls)
tail_logs = _allocation_jobs.tail_logs
