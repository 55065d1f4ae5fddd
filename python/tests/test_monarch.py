"""The real torchmonarch, on CPU. A client attaches once per process, so each is a program."""

import base64
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import towline as sky
from towline.exceptions import TowlineError
from towline.monarch import TowlineJob

# The nodes install from the wheels that scripts/test fetched.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{sys.prefix}/wheels", "PIP_NO_COMPILE": "0"}

# The directory of a python3 that has PyTorch, and the minor version of this one.
TORCH = os.environ.get("TOW_TEST_TORCH")

JOB = f"""
import towline
from towline.monarch import TowlineJob

job = TowlineJob(
    meshes={{"workers": 2}},
    resources=towline.Resources(cpus=2),
    cluster_name="actors",
    config={{"slurm": {{"time": "1h"}}}},
    workdir=".",
    file_mounts={{"mounted": "data"}},
    envs={OFFLINE | {"A_TOKEN": "hush-hush"}},
)
"""

CLIENT = """
import os
from monarch.actor import Actor, endpoint
from spec import job

class Where(Actor):
    @endpoint
    def tell(self):
        return os.environ["SLURMD_NODENAME"] + open("data").read() + open("mounted").read()

actors = job.state(cached_path=None).workers.spawn_procs().spawn("where", Where)
print(*actors.tell.call().get().values())
"""


def test_actors_answer_from_two_nodes_and_monarchs_commands_work(w):
    Path("data").write_text("+")
    Path("spec.py").write_text(JOB)
    Path("client.py").write_text(CLIENT)
    assert "Job is ready" in w.tow("apply spec.job")
    assert b"hush-hush" not in Path(".monarch/job_state.pkl").read_bytes()
    held = w.squeue()
    assert w.json("status")[0]["time_limit"] == 3600
    assert (
        w.run("monarch", "exec", "--point", "hosts=1", "printenv", "SLURMD_NODENAME") == "node2\n"
    )
    assert w.run("python", "client.py") == "node1++ node2++\n"
    assert (w.squeue(), len(w.json("queue")["actors"])) == (held, 1)
    w.run("monarch", "kill")
    assert w.squeue() == []


TOOLED_CLIENT = """
import os, sys, time
from monarch.actor import Actor, endpoint
from monarch.job import MeshAdminConfig
from towline.monarch import TowlineJob

# The sandbox's nodes are one computer, so each mounts and writes below a name of its own.
home = os.environ["HOME"]
job = TowlineJob({"workers": 2}, python_exe=sys.executable)
job.remote_mount("code", f"{home}/mounted/$SUBDIR", python_exe=None)
job.gather_mount(f"{home}/written/$SUBDIR", "gathered")
job.enable_telemetry(mesh_admin_config=MeshAdminConfig("127.0.0.1:0"))

class Copier(Actor):
    @endpoint
    def copy_the_note(self):
        node = os.environ["SKYPILOT_NODE_RANK"]
        with open(f"{home}/mounted/hosts_{node}/note") as file:
            note = file.read()
        if node == "1":
            breakpoint()
        with open(f"{home}/written/hosts_{node}/copy", "w") as file:
            file.write(note + node)

try:
    copiers = job.state().workers.spawn_procs().spawn("copiers", Copier)
    with job.profile() as profile:
        copiers.copy_the_note.call().get()
    print(*(open(f"gathered/hosts_{node}/copy").read() for node in "01"))
    # Spans reach the collector in batches.
    while b"copy_the_note" not in profile.export_perfetto_trace(str(time.time())).read_bytes():
        time.sleep(0.5)
finally:
    job.kill()
"""


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="needs FUSE")
def test_monarchs_mounts_debugger_and_tracing_work(w, monkeypatch):
    Path("code").mkdir()
    Path("code/note").write_text("sent")
    for node in "01":
        (w.home / f"written/hosts_{node}").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("MONARCH_DEBUG_SERVER_PORT", str(port))
    # `monarch debug` runs netcat.
    Path("nc").symlink_to(shutil.which("busybox"))
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    Path("client.py").write_text(TOOLED_CLIENT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    client = subprocess.Popen(["timeout", "300", sys.executable, "client.py"], **pipes)

    def listens():
        assert client.poll() is None
        with socket.socket() as knock:
            return knock.connect_ex(("127.0.0.1", port)) == 0

    w.eventually(listens)
    monarch = [w.program.with_name("monarch"), "debug", "--host", "127.0.0.1"]
    with subprocess.Popen(["timeout", "200", *monarch], **pipes) as debugger:

        def answer(prompt, words):
            seen = ""
            while not seen.endswith(prompt):
                seen += debugger.stdout.read(1) or pytest.fail(seen)
            print(words, file=debugger.stdin, flush=True)
            return seen

        answer("monarch_dbg> ", "list")
        w.eventually(lambda: "copy_the_note" in answer("monarch_dbg> ", "list"))
        answer("monarch_dbg> ", "attach copiers 1")
        answer("(Pdb) ", "note = 'mended'")
        answer("(Pdb) ", "c")
        assert client.communicate()[0].split()[-2:] == ["sent0", "mended1"]
    assert (client.returncode, w.squeue()) == (0, [])
    assert str(w.home) not in Path("/proc/mounts").read_text()


def test_a_mount_that_cannot_work_says_why_and_keeps_no_nodes(w, monkeypatch):
    job = TowlineJob({"workers": 1})
    job.remote_mount(".", "/proc/none", python_exe=None)
    with pytest.raises(TowlineError, match="(?s)remote_mount cannot work on node1.*tow sync"):
        job.state()
    assert w.squeue() == []
    with monkeypatch.context() as patch, pytest.raises(TowlineError, match="tow gather"):
        patch.setenv("PATH", "/none")
        job.gather_mount("out", "gathered")


@pytest.mark.skipif(not TORCH, reason="needs PyTorch: set TOW_TEST_TORCH")
def test_the_ddp_example_learns_the_same_line_on_each_rank(w):
    with open(w.home / ".towline/local/home/.bash_profile", "a") as profile:
        variables = " ".join(f"{name}={value}" for name, value in OFFLINE.items())
        print(f"export PATH={TORCH}:$PATH {variables}", file=profile)
    lines = w.run("python", Path(__file__).parents[2] / "examples/monarch/ddp.py").splitlines()
    assert lines == [f"rank {rank} on node{rank // 2 + 1}: y = 3.00x + 1.00" for rank in range(4)]
    assert w.squeue() == []


@pytest.mark.parametrize("size", [1, 1000])
def test_an_address_is_found_in_the_middle_of_another_line(bare, monkeypatch, size):
    """A list of events stands in for the daemon, and cuts the log into pieces of that size."""
    log = (
        b"(worker1, rank=1) Monarch worker 1 listens at tcp://10.0.0.2:38119.lib.rs:12. Done\n\n"
        b"(head, rank=0) Logs go to Monarch worker 0 listens at tcp://10.0.0.1:36503./tmp/me\n"
    )
    pieces = ({"log": base64.b64encode(log[at : at + size])} for at in range(0, len(log), size))
    monkeypatch.setattr("towline.monarch.events", lambda *_, **__: pieces)
    addresses = TowlineJob({"workers": 2})._addresses(1, lambda: None)
    assert addresses == ["tcp://10.0.0.1:36503", "tcp://10.0.0.2:38119"]


def test_a_failed_start_releases_the_nodes(w):
    job = TowlineJob({"workers": 2}, envs={"PIP_NO_INDEX": "1"})
    with pytest.raises(
        TowlineError, match="(?s)FAILED_SETUP, with exit code 1.*torchmonarch==0.7.0"
    ):
        job.state()
    assert (w.squeue(), w.json("status"), job.active) == ([], [], False)


def test_a_start_that_takes_too_long_gives_up_only_what_it_asked_for(w):
    w.tow("launch -y -c mine --num-nodes 2 --gpus H100:8")
    held = w.squeue()
    with pytest.raises(TimeoutError):
        TowlineJob({"workers": 1}, sky.Resources(accelerators="H100"), timeout=2).apply()
    with pytest.raises(TimeoutError):
        TowlineJob({"workers": 2}, cluster_name="mine", setup="sleep 600", timeout=2).apply()
    assert w.squeue() == held
    assert [job["status"] for job in w.json("queue")["mine"]] == ["CANCELLED"]


def test_other_arguments_replace_the_workers_and_keep_held_nodes(w):
    w.tow("launch -y -d -c mine -n training sleep 600")
    held = w.squeue()
    job = "TowlineJob({'w': 1}, cluster_name='mine', python_exe=sys.executable, envs={'A': A})"
    start = "import sys; from towline.monarch import TowlineJob; A = sys.argv[1]"
    for value in "12":
        w.run("python", "-c", f"{start}; {job}.state()", value)
    states = [job["status"] for job in w.json("queue")["mine"]]
    assert (w.squeue(), states) == (held, ["RUNNING", "CANCELLED", "RUNNING"])


def test_nodes_that_the_client_cannot_attach_to_are_released(w):
    start = "import sys, monarch.actor, towline.monarch; monarch.actor.this_host()"
    job = "towline.monarch.TowlineJob({'w': 1}, cluster_name='late', python_exe=sys.executable)"
    w.run("python", "-c", f"{start}; {job}.state()", code=1)
    assert (w.squeue(), len(w.json("queue late")["late"])) == ([], 1)
