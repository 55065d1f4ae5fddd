"""How long `map` of short calls takes with towline.Executor, beside submitit."""

import os
import re
import shlex
import statistics
from collections import Counter, defaultdict
from pathlib import Path

from rig import Rig, show, show_calls
from scale import wait_until

CALLS = int(os.environ.get("TOW_BENCH_CALLS", 1000))
RUNS = int(os.environ.get("TOW_BENCH_RUNS", 3))
WORKERS = 8
MAPS = Path(__file__).with_name("maps.py")


class Contest:
    def __init__(self, rig: Rig, python: str) -> None:
        self.rig, self.program = rig, [python, "-B", str(MAPS)]
        self.times: defaultdict[str, list[float]] = defaultdict(list)

    def _record(self, output: str) -> None:
        # submitit logs to stdout too.
        for seconds, what in re.findall(r"^took (\S+) (.+)", output, re.MULTILINE):
            self.times[what].append(float(seconds))

    def towline(self) -> None:
        """From the user's computer, with this checkout's package and the `tow` under test."""
        path = f"PATH={Path(os.environ['TOW']).parent}:{os.environ['PATH']}"
        package = f"PYTHONPATH={MAPS.parents[2] / 'python'}"
        words = [*self.program, "towline", str(CALLS), str(WORKERS)]
        self._record(self.rig.run("env", path, package, *words))

    def submitit(self) -> None:
        """On the login node, since it calls sbatch itself."""
        self._record(self.rig.ssh(shlex.join([*self.program, "submitit", str(CALLS)])))


def measure(rig: Rig) -> None:
    contest = Contest(rig, os.environ["TOW_BENCH_SUBMITIT"])
    requests: dict[str, Counter[str]] = {}
    try:
        for _ in range(RUNS):
            for way in (contest.towline, contest.submitit):
                requests[way.__name__] = rig.calls(way)
                wait_until(lambda: not rig.ssh("squeue -h"))
    finally:
        rig.close()
    peer = statistics.median(contest.times["submitit"])
    for what, each in contest.times.items():
        own = statistics.median(each)
        remarks = f"({min(each):.1f} to {max(each):.1f}), submitit takes {peer / own:.1f}x"
        show(f"map of {CALLS}, {what}", own, unit=f"s {remarks}")
    for name, calls in requests.items():
        show_calls(f"map of {CALLS}, {name}", calls)
