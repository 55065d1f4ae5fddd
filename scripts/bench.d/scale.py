"""How the head node's work grows with ranks, jobs and sweeps. It reads the sandbox's /proc."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from rig import Rig, show

NODES = 32
GATE = "until [ -e $TOW_REAL_HOME/bench-go ]; do sleep 1; done"


def wait_until(holds: Callable[[], bool]) -> None:
    while not holds():
        time.sleep(0.2)


def head_megabytes(slurm_id: str, home: Path) -> float:
    """Proportional set size of the job's processes on its first node, but for the ranks' own."""
    wanted = {f"SLURM_JOB_ID={slurm_id}", "SLURMD_NODENAME=node1", f"HOME={home}"}
    kilobytes = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if wanted <= set((process / "environ").read_text(errors="replace").split("\0")):
                kilobytes += int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
        except (OSError, IndexError):
            continue
    return kilobytes / 1024


def ranks(rig: Rig, home: Path) -> None:
    rig.tow(f"launch -y -c bench-wide --num-nodes {NODES} true")
    slurm_id = rig.json("status bench-wide")[0]["slurm_job_id"]

    def next_step() -> int:
        return int(rig.ssh(f"srun --jobid={slurm_id} --overlap -N1 printenv SLURM_STEP_ID"))

    before = next_step()
    (home / "up").mkdir()
    rig.tow(f"exec bench-wide -d --all --per-host gpu=8 ': >{home}/up/$RANK; exec sleep 600'")
    wait_until(lambda: len(list((home / "up").iterdir())) == NODES * 8)
    work = f"{NODES * 8} ranks on {NODES} nodes"
    show(f"{work}: the head's memory", head_megabytes(slurm_id, home), unit="MB")
    show(f"{work}: new steps", next_step() - before - 1, unit="steps")
    rig.tow("down -y bench-wide")


def queue(rig: Rig, home: Path, jobs: int) -> None:
    """The runner's time with its children's, from the first job queued to the last one's end."""
    rig.tow(f"launch -y -d -c bench-queue --gpus GPU:1 '{GATE}'")
    journal = Path(rig.json("status bench-queue")[0]["workdir"]).parents[1] / "hold-1/events"
    runner = journal.read_text().split(" runner ")[1].split()[0]
    for _ in range(3):
        runner = rig.run("pgrep", "-nP", runner, "slurm_script").strip()

    def seconds() -> float:
        fields = Path(f"/proc/{runner}/stat").read_text().split()
        return sum(map(int, fields[13:17])) / os.sysconf("SC_CLK_TCK")

    before = seconds()
    for _ in range(jobs):
        rig.tow("exec bench-queue -d --gpus GPU:1 true")
    (home / "bench-go").touch()
    wait_until(lambda: f"job {jobs + 1} SUCCEEDED" in journal.read_text())
    show(f"the runner's CPU for {jobs} queued GPU jobs", (seconds() - before) * 1000)
    (home / "bench-go").unlink()
    rig.tow("down -y bench-queue")


def member(rig: Rig, thousands: int) -> None:
    """What the first member's shell has read by the time that its script starts."""
    rows, columns = (",".join(map(str, range(count))) for count in (thousands, 1000))
    axes = f"--sweep A={rows} --sweep B={columns}"
    held = "--config slurm.sbatch_options.hold=true --max-parallel 1"
    first = rig.tow(f"jobs launch -y -d {held} {axes} 'grep rchar /proc/$$/io'").split("-")[0]
    rig.ssh(f"scontrol release {rig.json(f'jobs queue {first}')[0]['slurm_job_id']}")
    read = int(rig.tow(f"jobs logs {first}").split()[-1])
    show(f"one member of a sweep of {thousands * 1000} reads", read / 1000, unit="kB")
    rig.tow("jobs cancel -ay")


def measure(rig: Rig, home: Path) -> None:
    try:
        ranks(rig, home)
        for jobs in (100, 1000):
            queue(rig, home, jobs)
        for thousands in (1, 100):
            member(rig, thousands)
    finally:
        rig.close()
