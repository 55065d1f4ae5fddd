"""The executor, on one sandbox."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError, wait
from pathlib import Path

import pytest

import towline
from towline.exceptions import PythonVersionError, WorkerError
from towline.functions._pickling import make_dumps

PATIENCE = 150


def held(path):
    """A call that writes its runner's pid to `path`, and ends when that file is gone."""

    def call():
        Path(f"{path}.new").write_text(str(os.getppid()))
        os.rename(f"{path}.new", path)
        while os.path.exists(path):
            time.sleep(0.05)
        return "let go"

    return call


def states(executor):
    return [job.status.value for job in towline.get(towline.jobs.queue(job_ids=executor.job_ids))]


def test_calls_run_on_the_workers_and_the_nodes_go_back(shared, monkeypatch):
    monkeypatch.setattr("towline.functions._supervisor._LEAVING", PATIENCE)
    Path("code").mkdir()
    monkeypatch.chdir("code")
    Path("local_code.py").write_text("def fail(text):\n    raise KeyError(text)\n")
    Path("select.py").write_text("raise SystemExit('not the one that the runner needs')")
    gpu, step, large = towline.Resources(accelerators="H100:1"), 3, os.urandom(3 << 20)
    setup = "echo prepared >made # it's a comment"
    with towline.Executor(gpu, setup, 2, envs={"A": "it's $HOME"}) as executor:
        assert list(executor.map(lambda n: n * step, range(200))) == list(range(0, 600, 3))
        assert list(executor.map(pow, range(5), [2] * 9, chunksize=2)) == [0, 1, 4, 9, 16]
        seen = executor.submit(lambda: (Path("made").read_text(), dict(os.environ)))
        made, variables = seen.result(PATIENCE)
        assert (made, variables["A"]) == ("prepared\n", "it's $HOME")
        assert variables["CUDA_VISIBLE_DEVICES"].isdigit()
        assert "TOWLINE_EXECUTOR_KEY" not in variables
        assert executor.submit(lambda data: data[::-1], data=large).result(PATIENCE) == large[::-1]
        error = executor.submit(lambda: __import__("local_code").fail("no")).exception(PATIENCE)
        assert (type(error), error.args) == (KeyError, ("no",))
        assert "line 2, in fail\n    raise KeyError(text)" in str(error.__cause__)
        last = executor.submit(abs, -1)
    assert (last.result(0), shared.squeue()) == (1, [])
    assert "SUCCEEDED" in states(executor)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_a_call_outlives_the_daemon_and_not_its_job(shared):
    file = shared.home / "held"
    with towline.Executor(workdir=None) as executor:
        running, waiting = executor.submit(held(file)), executor.submit(abs, -1)
        shared.eventually(file.exists)
        assert (running.cancel(), waiting.cancel()) == (False, True)
        os.kill(towline.api_info().pid, signal.SIGKILL)
        file.unlink()
        assert running.result(PATIENCE) == "let go"

        killed, cancelled, never = (executor.submit(held(file)) for _ in range(3))
        shared.eventually(file.exists)
        runner = int(file.read_text())
        os.kill(runner, signal.SIGKILL)
        assert "is FAILED" in str(killed.exception(PATIENCE))
        shared.eventually(lambda: int(file.read_text()) != runner)
        towline.jobs.cancel(executor.name)
        for future in (cancelled, never):
            assert isinstance(future.exception(PATIENCE), WorkerError)
            assert "is CANCELLED" in str(future.exception())
        with pytest.raises(WorkerError, match="no worker left"):
            executor.submit(abs, 1)
    file.unlink()
    assert (len(executor.job_ids), shared.squeue()) == (2, [])


def test_a_result_waits_for_a_computer_that_slept_and_ctrl_c_frees_the_nodes(shared):
    script = f"""import os, time, towline
def held():
    open({str(shared.home / "asleep")!r}, "w").close()
    while os.path.exists({str(shared.home / "asleep")!r}): time.sleep(0.05)
    return "kept"
executor = towline.Executor(workdir=None, idle_seconds=1, python="python3")
print(executor.job_ids[0], flush=True)
print(executor.submit(held).result(), flush=True)
executor.submit(held).result()
"""
    file, pipe = shared.home / "asleep", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdout=pipe, text=True) as program:
        try:
            job = int(program.stdout.readline())
            shared.eventually(file.exists)
            program.send_signal(signal.SIGSTOP)
            towline.api_stop()
            file.unlink()
            shared.eventually(lambda: shared.squeue() == [])
            program.send_signal(signal.SIGCONT)
            assert program.stdout.readline() == "kept\n"
            assert towline.get(towline.jobs.wait(job_id=job)) == 0
            shared.eventually(file.exists)
            program.send_signal(signal.SIGINT)
            assert program.wait(PATIENCE) == -signal.SIGINT
        finally:
            program.kill()
    assert shared.squeue() == []


def test_ctrl_c_in_a_block_settles_every_future(shared):
    blocked = {"slurm": {"sbatch_options": {"begin": "now+3600"}}}
    with pytest.raises(KeyboardInterrupt), towline.Executor(config=blocked) as executor:
        future = executor.submit(abs, 1)
        raise KeyboardInterrupt
    assert (wait([future], PATIENCE).done, shared.squeue()) == ({future}, [])
    with pytest.raises(CancelledError):
        future.result()


def test_another_python_is_named(shared, monkeypatch):
    for module in ("functions._environment", "_setup"):
        monkeypatch.setattr(f"towline.{module}.OWN_VERSION", "3.99")
    theirs = f"{sys.version_info.major}.{sys.version_info.minor}"
    before = len(towline.get(towline.jobs.queue()))
    with pytest.raises(PythonVersionError, match=f"Python 3.99, .*\n  local has Python {theirs}"):
        towline.Executor()
    assert (len(towline.get(towline.jobs.queue())), shared.squeue()) == (before, [])

    # What only `setup` can show fails it, as any other error there would.
    with towline.Executor(python="python3", workers=2, workdir=None) as executor:
        with pytest.raises(WorkerError, match=f"(?s)FAILED_SETUP.*workers have Python {theirs}"):
            executor.submit(abs, 1).result(PATIENCE)
    assert shared.squeue() == []


def test_a_scripts_own_function_keeps_its_file_name_below_the_workdir():
    script = {"__name__": "__main__"}
    exec(compile("def outer(): return lambda: 7", "/home/me/lab/runs/fit.py", "exec"), script)
    inner = pickle.loads(make_dumps("/home/me/lab")(script["outer"]))()
    assert (inner(), inner.__code__.co_filename) == (7, "runs/fit.py")
