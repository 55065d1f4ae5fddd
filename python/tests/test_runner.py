"""An executor's runner and the thread that feeds it, on this computer and with no cluster."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import cloudpickle
import pytest

from towline import ManagedJobStatus, Record, Resources, Task
from towline._requests import settled
from towline.exceptions import RemoteError, WorkerError
from towline.functions import _environment, _runner
from towline.functions._calls import Call, Calls
from towline.functions._link import MOST_INTERRUPTIONS, Link

PATIENCE = 100


class Pair:
    """Stands for the daemon: it starts the job, tells the link of it, and forwards nothing."""

    def __init__(self, directory):
        self.directory, self.calls, self.starts = directory, Calls(), 0
        # The port stays ours between the runner's starts, and takes no connection.
        self.reserved = socket.socket()
        self.reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reserved.bind(("127.0.0.1", 0))
        self.port = self.reserved.getsockname()[1]
        preparation = (_environment.cloudpickle_sources(), ["."])
        self.link = Link(self.calls, 7, self.port, "key", preparation)

    def start(self):
        # With -S it cannot find the cloudpickle that is installed here.
        script = _environment.run_script(sys.executable, self.port, 600).replace(" -u ", " -Su ", 1)
        variables = {_runner.KEY_VARIABLE: "key", "SKYPILOT_JOB_RANK": "0"}
        self.job = subprocess.Popen(
            ["/bin/sh", "-c", script], env=variables, cwd=self.directory, start_new_session=True
        )
        self.starts += 1
        row = Record(job_id=7, status=ManagedJobStatus.RUNNING, recovery_count=self.starts)
        self.link.hear(row)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.job.pid, signal.SIGKILL)
        self.job.wait()

    def submit(self, function):
        return self.calls.add(Call(cloudpickle.dumps(function), cloudpickle.dumps([((), {})])))

    def await_file(self, name):
        deadline = time.monotonic() + PATIENCE
        while not (self.directory / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    pair = Pair(tmp_path)
    monkeypatch.setattr("towline.jobs.forward", lambda _, port: settled(f"127.0.0.1:{port}"))
    pair.start()
    thread = threading.Thread(target=pair.link.run, daemon=True)
    thread.start()
    yield pair
    pair.calls.fail_all(WorkerError("the test is over"))
    pair.kill()
    pair.link.hang_up()
    thread.join(PATIENCE)
    pair.reserved.close()


def test_whatever_a_call_does_its_future_ends_and_the_next_one_runs(pair):
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def raise_picky():
        raise Picky(1, 2)

    def die_behind_a_child():
        if os.fork() == 0:
            time.sleep(600)
        os._exit(4)

    for function, kind, words in [
        (lambda: os._exit(3), WorkerError, "exited with code 3\nhint: `tow jobs logs 7`"),
        (lambda: os.kill(os.getpid(), signal.SIGUSR1), WorkerError, "ended by signal 10"),
        (die_behind_a_child, WorkerError, "exited with code 4"),
        (lambda: sys.exit(5), SystemExit, "5"),
        (lambda: threading.Lock(), TypeError, "cannot pickle"),
        (raise_picky, RemoteError, "Picky: 1 and 2"),
        (pytest.approx, ModuleNotFoundError, "pytest"),
    ]:
        with pytest.raises(kind, match=words):
            pair.submit(function).result(PATIENCE)
        assert pair.submit(lambda: lambda: 6).result(PATIENCE)() == 6


def test_a_cut_connection_runs_nothing_twice(pair):
    def count():
        with open("runs", "a") as runs:
            runs.write("x")
        while not os.path.exists("go"):
            time.sleep(0.01)
        return Path("runs").read_text()

    future = pair.submit(count)
    pair.await_file("runs")
    pair.link.hang_up()
    (pair.directory / "go").touch()
    assert future.result(PATIENCE) == "x"
    pair.link.hang_up()
    assert pair.submit(count).result(PATIENCE) == "xx"


def test_a_call_that_loses_its_worker_runs_again_but_not_for_ever(pair):
    future = pair.submit(lambda: (Path("runs").touch(), time.sleep(600)))
    for _ in range(MOST_INTERRUPTIONS + 1):
        pair.await_file("runs")
        assert future.running()
        pair.kill()
        (pair.directory / "runs").unlink()
        pair.start()
    assert "lost its worker 4 times" in str(future.exception(PATIENCE))


def test_a_preempted_runners_call_goes_back_to_the_queue_at_once(pair):
    future = pair.submit(lambda: (Path("runs").touch(), time.sleep(600)))
    pair.await_file("runs")
    pair.kill()
    pair.link.hear(Record(job_id=7, status=ManagedJobStatus.RECOVERING, recovery_count=1))
    with pair.calls.changed:
        assert pair.calls.changed.wait_for(pair.calls.has_waiting, PATIENCE)
    assert pair.calls.take(lambda: False).future is future


def test_a_dismissed_runner_leaves_and_takes_no_call(pair):
    pair.submit(os.getpid).result(PATIENCE)
    pair.link.is_dismissed = True
    future = pair.submit(os.getpid)
    assert pair.job.wait(PATIENCE) == 0
    assert future.cancel()


def test_another_key_is_turned_away(pair):
    first = pair.submit(os.getpid).result(PATIENCE)
    with socket.create_connection(("127.0.0.1", pair.port), PATIENCE) as line:
        with pytest.raises(ConnectionError, match="another program"):
            _runner.authenticate(line, "another executor's", pair.port, is_runner=False)
        assert line.recv(1) == b""
    assert pair.submit(os.getpid).result(PATIENCE) == first


def test_a_scripts_folder_is_imported_from_and_a_virtual_environment_is_not(tmp_path, monkeypatch):
    paths = ["scripts", ".venv/lib/python3/site-packages", "../other", "src"]
    monkeypatch.setattr(sys, "path", [str(tmp_path / path) for path in paths])
    assert _environment.import_paths(str(tmp_path)) == ["scripts", "src", "."]


def test_sites_with_another_python_are_left_out(monkeypatch, caplog):
    versions = {"old": "3.6", "same": _environment.OWN_VERSION, "silent": None}
    monkeypatch.setattr(_environment, "_version_on", versions.get)
    task = Task(resources=[Resources(infra=f"slurm/{site}") for site in versions])
    assert _environment.sites_with_own_version(task) == ["same", "silent"]
    assert "old has Python 3.6" in caplog.text
