"""maps.py towline CALLS WORKERS | submitit CALLS: squares numbers, and prints `took SECONDS WHAT`.

Each time starts before the executor is made. Each job has one CPU and 1 GiB.
"""

import sys
import tempfile
import time


def report(what: str, began: float, squares: list[int], calls: int) -> None:
    if squares != [number * number for number in range(calls)]:
        sys.exit(f"{what} gave wrong results")
    print("took", time.perf_counter() - began, what)


def with_towline(calls: int, workers: int) -> None:
    import towline

    began = time.perf_counter()
    with towline.Executor(towline.Resources(cpus=1, memory=1), workers=workers) as executor:
        squares = list(executor.map(lambda number: number * number, range(calls)))
        report("Towline, to the last result", began, squares, calls)
    report("Towline, with the nodes released", began, squares, calls)


def with_submitit(calls: int) -> None:
    """It keeps its default of 256 jobs at once."""
    import submitit

    with tempfile.TemporaryDirectory(dir=".") as folder:
        began = time.perf_counter()
        executor = submitit.AutoExecutor(folder, cluster="slurm")
        executor.update_parameters(cpus_per_task=1, mem_gb=1, timeout_min=30)
        jobs = executor.map_array(lambda number: number * number, range(calls))
        report("submitit", began, [job.result() for job in jobs], calls)


if __name__ == "__main__":
    if sys.argv[1] == "towline":
        with_towline(int(sys.argv[2]), int(sys.argv[3]))
    else:
        with_submitit(int(sys.argv[2]))
