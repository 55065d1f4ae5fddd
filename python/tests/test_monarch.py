"""The real torchmonarch, on CPU. A client attaches once per process, so each is a program."""

import sys
from pathlib import Path

import pytest

import towline as sky
from towline.exceptions import TowlineError
from towline.monarch import TowlineJob

# The nodes install from the wheels that scripts/test fetched.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{sys.prefix}/wheels", "PIP_NO_COMPILE": "0"}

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
    assert "Job is ready" in w.run("monarch", "apply", "spec.job")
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
