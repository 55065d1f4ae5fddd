"""Prints each figure beside its floor, and beside SkyPilot's where that is installed."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import functions
import pools
import scale
from rig import Rig, median, show, show_calls

FIRST_OUTPUT = """f=$(mktemp -p ~ .bench.XXXXXX); sbatch -Q --gres=gpu:1 -o $f --wrap='echo hi'
until [ -s $f ]; do sleep 0.005; done; rm $f"""
LAUNCH = "launch -y -c bench-fresh --gpus {}:1 'echo hi'"
HELD = "jobs launch -y -d -n bench-sweep --config slurm.sbatch_options.hold=true --num-jobs"


def skypilot(site: str, gpu: str) -> dict[str, float]:
    """Medians of three, after a launch that warms its server."""

    def sky(line: str) -> None:
        subprocess.run(["sky", *shlex.split(line)], check=True, capture_output=True)

    def launch() -> None:
        sky(f"launch -y -c bench-sky --infra slurm/{site} --gpus {gpu}:1 'echo hi'")

    def clear() -> None:
        subprocess.run(["sky", "down", "-y", "bench-sky"], capture_output=True)
        subprocess.run(os.environ.get("TOW_BENCH_BEFORE_SKY", "true"), shell=True, check=True)

    clear()
    launch()
    times = {"launch": median(launch, runs=3, before=clear)[0]}
    lines = ["exec bench-sky true", "gpus list --infra slurm", "status", "queue", "logs bench-sky"]
    times |= {line.split()[0]: median(partial(sky, line), runs=3)[0] for line in lines}
    sky("down -y bench-sky")
    sky("api stop")
    return times


def commands(rig: Rig, sky: dict[str, float], runs: int, label: str) -> None:
    rig.tow("launch -y -c bench-held --gpus GPU:1 true")
    srun = f"srun --jobid={rig.json('status')[0]['slurm_job_id']} --overlap true"
    for line, floor in [
        ("exec bench-held true", srun),
        ("gpus list", "sinfo"),
        ("status", "sinfo"),
        ("queue", "sinfo"),
        ("logs bench-held", "sinfo"),
    ]:
        own, bare = median(partial(rig.tow, line), partial(rig.ssh, floor), runs=runs)
        show(line + label, own, bare, sky.get(line.split()[0], 0))
    through = partial(rig.run, "ssh", "-F", str(rig.home / "ssh_config"), "bench-held", "true")
    show(
        f"ssh NAME true{label}",
        *median(through, partial(rig.run, *rig.cold, rig.site, srun), runs=9),
    )

    # Slurm schedules once a second, so the runs start at evenly spread times after a round.
    phases = cycle((step // 2 + 0.5) / runs for step in range(2 * runs))

    def settle() -> None:
        if len(rig.json("status")) > 1:
            rig.tow("down -y bench-fresh")
        rig.ssh(FIRST_OUTPUT)
        time.sleep(next(phases))

    launch = partial(rig.tow, LAUNCH.format(next(iter(rig.json("gpus list")))))
    own, bare = median(launch, partial(rig.ssh, FIRST_OUTPUT), runs=runs, before=settle)
    show(f"launch{label}", own, bare, sky.get("launch", 0))
    if not label:
        counts = []
        for _ in range(5):
            settle()
            counts.append(rig.calls(launch))
        show_calls("launch", sorted(counts, key=Counter.total)[2])
        show_calls("idle for 35 s", rig.calls(partial(time.sleep, 35)))


def container(rig: Rig, image: str) -> None:
    rig.tow(f"launch -y -c bench-box --image-id {image} true")
    job = rig.json("status bench-box")[0]
    step = f"srun --jobid={job['slurm_job_id']} --overlap"
    name = rig.ssh(f"{step} enroot list | grep -o 'tow-{job['slurm_job_id']}-.*'").strip()
    bare = partial(rig.ssh, f"{step} --container-name={name}:exec true")
    show(
        "exec true in a container", *median(partial(rig.tow, "exec bench-box true"), bare, runs=20)
    )


def files(rig: Rig, count: int, label: str) -> None:
    top = rig.home / "project" / f"tree-{count}"
    for number in range(count):
        path = top / str(number // 100) / f"{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {number}\n" * 100)
    name, copy = f"bench-{count}", f".bench-{os.getpid()}"
    sync = partial(rig.tow, f"sync {name} --workdir {top}")
    rsync = partial(
        rig.run, "rsync", "-a", "-e", shlex.join(rig.warm), f"{top}/", f"{rig.site}:{copy}"
    )
    rig.tow(f"launch -y -c {name}")
    show(f"sync of {count} files, first{label}", *median(sync, rsync, runs=1))
    show(f"sync of {count} files, unchanged{label}", *median(sync, rsync, runs=5))
    edit = top / "0" / "0.py"
    times = median(sync, rsync, runs=5, before=lambda: edit.write_text(edit.read_text() + "#"))
    show(f"sync of {count} files, one edit{label}", *times)
    rig.tow(f"down -y {name}")
    rig.ssh(f"rm -r {copy}")


def sweeps(rig: Rig) -> None:
    stored = 0
    for size in [100, 900, *[1000] * 9]:
        launch = partial(rig.tow, f"{HELD} {size} true")
        if stored in (0, 1000):
            show(f"sweep of {size}", median(launch, runs=1)[0])
        elif stored == 2000:
            show_calls(f"sweep of {size}", rig.calls(launch))
        else:
            launch()
        rig.tow("jobs cancel -ay")
        stored += size
        if stored in (1000, 10000):
            show(f"jobs queue, {stored} stored", median(partial(rig.tow, "jobs queue"), runs=9)[0])
    memory = rig.run("ps", "-o", "rss=", "-p", str(rig.json("api info")["pid"]))
    show("the daemon's resident memory", int(memory) / 1024, unit="MB")


def nodes(rig: Rig, home: Path) -> None:
    """A script stands in for sinfo, since the sandbox has two nodes."""
    row = "|gpu*|mixed|8/184/0/192|2|2048000|1024|gpu:h100:8(S:0-1)|gpu:h100:3(IDX:0-2)|ib\n"
    (home / "bin").mkdir()
    (home / "bin/sinfo").write_text(f"#!/bin/sh\nexec cat {home}/nodes\n")
    (home / "bin/sinfo").chmod(0o755)
    for count in (1000, 10000):
        (home / "nodes").write_text("".join(f"n{number}{row}" for number in range(count)))
        show(f"gpus list of {count} nodes", median(partial(rig.tow, "gpus list"), runs=20)[0])
    shutil.rmtree(home / "bin")


def measure(scratch: Path, sites: Path, site: str, sandbox: Path | None) -> None:
    near, far = (Rig(scratch / str(delay), sites, site, delay) for delay in (0, 50))
    try:
        gpu = next(iter(near.json("gpus list")))
        commands(near, skypilot(site, gpu) if shutil.which("sky") and not sandbox else {}, 40, "")
        if image := os.environ.get("TOW_BENCH_IMAGE"):
            container(near, image)
        for count in (1000, 10000):
            files(near, count, "")
        near.tow("api stop")
        sweeps(near)
        if sandbox:
            nodes(near, sandbox / "local/home")
        commands(far, {}, 40, ", 50 ms away")
        files(far, 10000, ", 50 ms away")
    finally:
        near.close()
        far.close()


@contextmanager
def sandbox(home: Path, nodes: int) -> Iterator[Path]:
    """Gives its sites file."""
    own = os.environ | {"TOW_HOME": str(home), "TOW_TEST_NODE_COUNT": str(nodes)}
    subprocess.run([os.environ["TOW"], "local", "up"], env=own, check=True, capture_output=True)
    try:
        yield home / "local/ssh_config"
    finally:
        subprocess.run([os.environ["TOW"], "local", "down"], env=own, capture_output=True)


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        scratch = Path(name)
        if sys.argv[1:] == ["--scale"]:
            with sandbox(scratch / "site", scale.NODES) as sites:
                rig = Rig(scratch / "user", sites, "local", 0)
                scale.measure(rig, scratch / "site/local/home")
        elif sys.argv[1:] == ["--pools"]:
            with sandbox(scratch / "site", 2) as sites:
                pools.measure(Rig(scratch / "user", sites, "local", 0))
        elif sys.argv[1:] == ["--functions"]:
            with sandbox(scratch / "site", 2) as sites:
                functions.measure(Rig(scratch / "user", sites, "local", 0))
        elif len(sys.argv) > 1:
            sites = Path(os.environ.get("TOW_SLURM_CONFIG", Path.home() / ".slurm/config"))
            measure(scratch, sites, sys.argv[1], None)
        else:
            with sandbox(scratch / "site", 2) as sites:
                measure(scratch, sites, "local", scratch / "site")


if __name__ == "__main__":
    main()
