"""A user's computer with a sandbox of its own: real Slurm behind real sshd."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


class World:
    def __init__(self, home):
        self.home, self.program = home, BIN / "tow"

    def run(self, *words, code=0):
        ran = subprocess.run(
            [BIN / words[0], *words[1:]], capture_output=True, text=True, timeout=200
        )
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran.stdout

    def tow(self, line, *more, code=0):
        return self.run("tow", *line.split(), *more, code=code)

    def json(self, line):
        return json.loads(self.tow(line, "-o", "json"))

    def squeue(self):
        """The names of Slurm's jobs, by OpenSSH and no Towline."""
        ssh = ["ssh", "-F", self.home / ".towline/local/ssh_config", "local", "squeue -ho %j"]
        return subprocess.check_output(ssh, text=True, timeout=60).split()

    @staticmethod
    def eventually(holds):
        deadline = time.monotonic() + 150
        while not holds():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.05)


@pytest.fixture
def bare(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        for name in list(os.environ):
            if not name.startswith("PYTEST_"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
        os.mkdir(f"{home}/project")
        monkeypatch.chdir(f"{home}/project")
        world = World(Path(home))
        yield world
        world.tow("local down")
        world.tow("api stop")


@pytest.fixture
def w(bare):
    bare.tow("local up")
    return bare
