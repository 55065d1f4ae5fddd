"""A user's computer with a sandbox of its own: real Slurm behind real sshd."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

BIN = Path(sys.executable).parent
FIXTURES = Path(__file__).parents[2] / "fixtures"


class World:
    def __init__(self, home):
        self.home, self.program = home, BIN / "tow"

    def run(self, *words, code=0):
        # Installing Monarch on the nodes takes minutes while the other tests have the processor.
        ran = subprocess.run(
            [BIN / words[0], *words[1:]], capture_output=True, text=True, timeout=400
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

    def shorten_minutes(self):
        """A minute of autostop or of sampling is a second in the sandbox's later jobs."""
        with open(self.home / ".towline/local/home/.bash_profile", "a") as profile:
            profile.write("\nexport TOW_RUNNER_MINUTE=1\n")

    def set_gpus(self, node, uses):
        """Has the stand-in for nvidia-smi give these percentages, on one node or on `all`."""
        home = self.home / ".towline/local/home"
        if not (home / "gpus").exists():
            (home / "gpus").mkdir()
            (home / "bin").mkdir(exist_ok=True)
            shutil.copy(FIXTURES / "gpus/nvidia-smi", home / "bin")
            (home / "bin/nvidia-smi").chmod(0o755)
        (home / "gpus/new").write_text(f"{uses}\n")
        (home / "gpus/new").rename(home / "gpus" / node)

    @staticmethod
    def eventually(holds):
        deadline = time.monotonic() + 150
        while not holds():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.05)


@contextmanager
def computer():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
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
def bare():
    with computer() as world:
        yield world


@pytest.fixture
def w(bare):
    bare.tow("local up")
    return bare


@pytest.fixture(scope="module")
def shared():
    """One sandbox for all the tests of a file."""
    with computer() as world:
        world.tow("local up")
        yield world


@pytest.fixture(scope="module")
def chromium():
    """Debian's."""
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        # Chromium's own services would call out.
        closed = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[closed],
            env={"HOME": home, "PATH": os.defpath},
        )
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    context = chromium.new_context(viewport={"width": 1240, "height": 900})
    faults, asked = [], set()
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda said: "Content Security" in said.text and faults.append(said))
    context.on("request", lambda request: asked.add(urlsplit(request.url).hostname))
    context.set_default_timeout(60_000)
    yield context.new_page()
    context.close()
    assert (faults, asked) == ([], {"127.0.0.1"})
