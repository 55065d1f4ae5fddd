"""Runs Python functions on the cluster. It needs the extra `towline[functions]`.

An executor launches a sweep on workers of its own. Each job of it is a *runner* (`_runner.py`),
which listens on its node's loopback and runs one call at a time. For each runner, a thread here
(`_link.py`) connects through a forwarded port, and feeds it from one queue (`_calls.py`). Another
thread (`_supervisor.py`) watches the jobs, replaces runners that have left, and ends them all.
"""

from towline.functions._executor import Executor

__all__ = ["Executor"]
