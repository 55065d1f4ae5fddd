"""How long a pool takes for empty jobs, beside xargs and HyperQueue with as many slots."""

import os
import shlex
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rig import Rig, Step, show, show_calls
from scale import wait_until

SLOTS = 8
SIZES = (2000, 20000)
RUNS = int(os.environ.get("TOW_BENCH_RUNS", 3))
EMPTY = ":"
# Towline gives a script that has `$$` a new shell, and forks the other from one that is ready.
EMPTY_WITH_PID = ": $$"
# Each variable and a locale make bash slower to start, so xargs and HyperQueue get few.
BARE = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/", "SHELL=/bin/bash"]

Way = Callable[[int], float]


def seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


class Contest:
    """Each method runs so many jobs, ends the benchmark unless all succeed, and returns seconds."""

    def __init__(self, rig: Rig, hyperqueue_python: str) -> None:
        self.rig, self.hyperqueue_python = rig, hyperqueue_python
        # By a launch's options, script and size: the controller's requests in each run.
        self.requests: defaultdict[tuple[str, str, int], list[Counter[str]]] = defaultdict(list)

    def xargs(self, jobs: int) -> float:
        # It exits with 0 only if every command has.
        line = f"seq {jobs} | xargs -P{SLOTS} -n1 bash -c {EMPTY}"
        return seconds(partial(self.rig.run, *BARE, "bash", "-o", "pipefail", "-c", line))

    def hyperqueue(self, jobs: int) -> float:
        directory = tempfile.mkdtemp(dir=self.rig.home)
        isolated = [*BARE, "TQDM_DISABLE=1", "unshare", "--map-root-user", "--net", "-w", directory]
        script = [self.hyperqueue_python, "-B", str(Path(__file__).with_name("hq.py"))]
        output = self.rig.run(*isolated, *script, str(jobs), str(SLOTS), "bash", "-c", EMPTY)
        return float(output.splitlines()[-1])

    def towline(self, where: str, script: str, jobs: int) -> float:
        rig, times = self.rig, []
        name = f"bench-{time.monotonic_ns()}"
        line = f"jobs launch -y -n {name} {where} --cpus 1 --num-jobs {jobs} {shlex.quote(script)}"
        requests = rig.calls(lambda: times.append(seconds(partial(rig.tow, line))))
        self.requests[where, script, jobs].append(requests)
        states = Counter(job["status"] for job in rig.json(f"jobs queue {name}"))
        if states != {"SUCCEEDED": jobs}:
            sys.exit(f"`tow {line}` left its jobs as {dict(states)}")
        # A sweep's own workers must not take time from the next run, nor add to its requests.
        wait_until(lambda: len(rig.ssh("squeue -h").splitlines()) == 1)
        wait_until(lambda: [pool["name"] for pool in rig.json("jobs pool status")] == ["bench"])
        return times[0]


def compare(rig: Rig, hyperqueue_python: str) -> None:
    contest = Contest(rig, hyperqueue_python)
    launches = {
        "a ready pool": ("--pool bench", EMPTY),
        "a ready pool, new shells": ("--pool bench", EMPTY_WITH_PID),
        f"--workers {SLOTS}": (f"--workers {SLOTS}", EMPTY),
    }
    peers: dict[str, Way] = {"xargs": contest.xargs, "HyperQueue": contest.hyperqueue}
    ways = peers | {way: partial(contest.towline, *launch) for way, launch in launches.items()}
    times = defaultdict(list)
    for _ in range(RUNS):
        for jobs in SIZES:
            for way, run in ways.items():
                # No run pays for writing out the files of the last.
                os.sync()
                times[way, jobs].append(run(jobs))
    medians = {key: statistics.median(own) for key, own in times.items()}
    for jobs in SIZES:
        for way in ways:
            own, each = medians[way, jobs], times[way, jobs]
            ratios = (f"{own / medians[peer, jobs]:.2f}x {peer}" for peer in peers)
            remarks = f"({min(each) * 1000:.0f} to {max(each) * 1000:.0f}), {', '.join(ratios)}"
            show(f"{jobs} jobs, {way}", own * 1000, unit=f"ms {remarks}")
    few, many = SIZES
    for way in ways:
        show(f"{many} jobs against {few}, {way}", medians[way, many] / medians[way, few], unit="x")
    for way, (where, script) in launches.items():
        for jobs in SIZES:
            counts = sorted(contest.requests[where, script, jobs], key=Counter.total)
            show_calls(f"{jobs} jobs, {way}", counts[len(counts) // 2])


def measure(rig: Rig) -> None:
    hyperqueue_python = os.environ["TOW_BENCH_HYPERQUEUE"]
    try:
        pool = rig.home / "pool.yaml"
        pool.write_text(f"pool: {{workers: 1}}\nresources: {{cpus: {SLOTS}}}\n")
        rig.tow(f"jobs pool apply -y -p bench {pool}")
        # Once this has ended, the worker is ready.
        rig.tow(f"jobs launch -y --pool bench --cpus 1 --num-jobs {SLOTS} {EMPTY}")
        compare(rig, hyperqueue_python)
    finally:
        rig.close()
