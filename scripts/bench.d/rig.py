"""A user's computer, at some distance from one site, and how commands are timed on it."""

import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

Step = Callable[[], object]


def show(work: str, own: float, floor: float = 0, sky: float = 0, *, unit: str = "ms") -> None:
    line = f"{work:52} {own:8.1f} {unit:5}"
    line += f" floor {floor:8.1f} ms {own / floor:5.2f}x" if floor else ""
    line += f"  SkyPilot {sky:8.0f} ms {sky / own:5.0f}x" if sky else ""
    print(line, flush=True)


def show_calls(work: str, calls: Counter[str]) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in calls.most_common())
    show(work, calls.total(), unit=f"calls {kinds}")


def median(*steps: Step, runs: int, before: Step = lambda: None) -> list[float]:
    """Milliseconds for each step. They take turns, so that all meet the same weather."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(runs):
        for step, own in zip(steps, times, strict=True):
            before()
            began = time.perf_counter()
            step()
            own.append((time.perf_counter() - began) * 1000)
    return [statistics.median(own) for own in times]


class Rig:
    def __init__(self, home: Path, sites: Path, site: str, delay: int) -> None:
        self.home, self.site = home, site
        (home / "project").mkdir(parents=True)
        relay = shlex.join([sys.executable, str(Path(__file__).with_name("delay.py"))])
        proxy = f"ProxyCommand {relay} %h %p {delay}\n" if delay else ""
        config = home / "sites"
        config.write_text(proxy + sites.read_text())
        (home / "config.yaml").write_text(f"slurm: {{allowed_clusters: [{site}]}}")
        self.environment = os.environ | {
            "HOME": str(home),
            "TOW_HOME": str(home),
            "TOW_SLURM_CONFIG": str(config),
        }
        self.cold = ["ssh", "-F", str(config), "-oLogLevel=ERROR"]
        master = ["-oControlMaster=auto", f"-oControlPath={home}/master", "-oControlPersist=120"]
        self.warm = self.cold + master

    def run(self, *words: str) -> str:
        done = subprocess.run(
            words,
            env=self.environment,
            cwd=self.home / "project",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{shlex.join(words)} failed:\n{done.stderr}")
        return done.stdout

    def tow(self, line: str) -> str:
        return self.run(os.environ["TOW"], *shlex.split(line))

    def json(self, line: str) -> Any:
        return json.loads(self.tow(f"{line} -o json"))

    def ssh(self, script: str) -> str:
        return self.run(*self.warm, self.site, script)

    def calls(self, step: Step) -> Counter[str]:
        """The user's own requests to the controller that a step causes, by sdiag's count."""

        def count() -> Counter[str]:
            table = self.ssh("sdiag").split("by message type")[1].split("by user")[0]
            rows = re.findall(r"\bREQUEST_(\w+) .*? count:(\d+)", table)
            others = ("STATS_INFO", "COMPLETE_", "STEP_COMPLETE")
            return Counter({kind: int(n) for kind, n in rows if not kind.startswith(others)})

        before = count()
        step()
        return count() - before

    def close(self) -> None:
        for line in ("jobs cancel -ay", "down -ay", "clean -y --runs bench-*", "api stop"):
            words = [os.environ["TOW"], *line.split()]
            subprocess.run(words, env=self.environment, capture_output=True)
        subprocess.run([*self.warm, "-O", "exit", self.site], capture_output=True)
