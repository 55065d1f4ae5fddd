import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import towline as sky
from towline.exceptions import (
    ClusterDoesNotExist,
    ClusterNotUpError,
    NoAnswerError,
    NoSuchJobError,
    ResourcesUnavailableError,
    TowlineError,
    UsageError,
)


def log(tail_logs, *where, code=0, **named):
    stream = io.StringIO()
    assert tail_logs(*where, **named, output_stream=stream) == code
    return [line.split(") ", 1)[1] for line in stream.getvalue().splitlines()]


def test_an_allocations_life(w, capsys):
    Path("data").write_text("sent\n")
    text = 'it\'s "$HOME" `id` é \\n: #'
    task = sky.Task("one", setup="echo ready", run=["cat data", 'echo "$A" $CUDA_VISIBLE_DEVICES'])
    task.workdir = Path(".")
    task.update_envs({"A": text})
    task.set_resources(sky.Resources(cloud=sky.Slurm(), accelerators={"H100": 2}))
    assert sky.get(sky.launch(task, "dev", dryrun=True)) == (None, None)
    job, handle = sky.stream_and_get(sky.launch(task, "dev", idle_minutes_to_autostop=30))
    assert "Submitted dev as Slurm job" in capsys.readouterr().out
    assert (job, handle.cluster_name, handle.head_ip) == (1, "dev", "127.0.0.1")
    assert log(sky.tail_logs, "dev", job, follow=True) == ["ready", "sent", f"{text} 0,1"]
    (row,) = sky.get(sky.status(refresh=sky.StatusRefreshMode.FORCE))
    assert (row["name"], row.status, row.autostop) == ("dev", sky.ClusterStatus.UP, 30)

    assert sky.get(sky.exec(sky.Task(run="echo no; exit 3"), "dev"))[0] == 2
    assert log(sky.tail_logs, "dev", code=100) == ["no"]
    sky.exec(sky.Task(run="echo waits; sleep 600"), cluster_name="dev")
    assert "waits" in next(sky.tail_logs("dev", 3, preload_content=False))
    assert sky.get(sky.job_status("dev")) == {3: sky.JobStatus.RUNNING}
    assert [job.job_id for job in sky.get(sky.queue("dev", skip_finished=True))] == [3]
    with pytest.raises(UsageError):
        sky.cancel("dev", job_ids=[])
    sky.get(sky.cancel("dev", job_ids=[3]))
    states = sky.get(sky.job_status("dev", [2, 3, 9]))
    assert states == {2: sky.JobStatus.FAILED, 3: sky.JobStatus.CANCELLED, 9: None}
    assert states[3].is_terminal()
    sky.get(sky.down("dev"))
    assert (sky.get(sky.status()), w.squeue()) == ([], [])


def test_a_launch_returns_from_the_queue_and_get_waits(w):
    whole = sky.Task(num_nodes=2, run="echo up", resources=sky.Resources(accelerators="H100:8"))
    sky.get(sky.launch(whole, "first"))
    second = sky.launch(whole, "second")
    assert sky.get(sky.status(["second"]))[0].status == sky.ClusterStatus.INIT
    interrupt = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        sky.get(second)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(sky.get, second) for _ in range(3)]
        sky.down("first")
        assert [wait.result()[1].status for wait in waits] == [sky.ClusterStatus.UP] * 3
    assert sky.get(pickle.loads(pickle.dumps(second)))[1].get_cluster_name() == "second"
    assert sky.get(sky.status([])) == []
    with pytest.raises(ClusterNotUpError, match="was released"):
        sky.exec(whole, "first")


def test_the_usual_sweep(w):
    Path("train.yaml").write_text("envs: {LR: null, V: 1.10}\nrun: echo $LR $V; [ $LR != 1 ]")
    task = sky.Task.from_yaml("train.yaml")
    assert task.envs == {"LR": None, "V": "1.10"}
    with pytest.raises(TowlineError, match="needs a value for LR\nhint: pass --env LR"):
        sky.jobs.launch(task)
    for lr in [0.01, 1e-5, 1]:
        task.update_envs({"LR": lr})
        sky.jobs.launch(task, name=f"lr-{lr}", detach_run=True, retry_until_up=True)
    assert log(sky.jobs.tail_logs, job_id=1) == ["0.01 1.10"]
    assert log(sky.jobs.tail_logs, name="lr-1e-05") == ["1e-05 1.10"]
    assert log(sky.jobs.tail_logs, code=100) == ["1 1.10"]

    assert sky.get(sky.jobs.launch(sky.Task(run="sleep 600"), "nap", num_jobs=2)) == ([4, 5], None)
    with pytest.raises(UsageError):
        sky.jobs.cancel(job_ids=[])
    assert sky.get(sky.jobs.queue(job_ids=[])) == []
    sky.get(sky.jobs.cancel(job_ids=range(4, 5)))
    assert [job.job_id for job in sky.get(sky.jobs.queue(True, skip_finished=True))] == [5]
    sky.get(sky.jobs.cancel(name="nap"))
    states = [job["status"].value for job in sky.get(sky.jobs.queue(refresh=False))]
    assert states == ["CANCELLED", "CANCELLED", "FAILED", "SUCCEEDED", "SUCCEEDED"]


def test_a_file_read_and_changed_means_what_it_did(w):
    Path("task.yaml").write_bytes(
        "\ufeffmeshes: {a: 1, b: 1}\r\nsecrets: [TOKEN]\r\nconfig: {slurm: {time: 90m}}\r\n"
        "resources: {cpus: 2, ordered: [{gpus: L4}, {gpus: 'H100:4'}]}\r\nrun: echo $TOKEN".encode()
    )
    task = sky.Task.from_yaml("task.yaml").update_secrets({"TOKEN": "hush"})
    assert "hush" not in repr(task)
    task.set_resources(one.copy(memory=4) for one in task.resources)
    assert task.set_resources_override({"memory": 3}).num_nodes == 2
    _, held = sky.get(sky.launch(task, "dev"))
    assert (held.resources_str, held.time_limit) == ("2x(H100:4, 2 CPUs, 3 GiB)", 5400)
    assert log(sky.tail_logs, "dev") == ["hush", "hush"]


def test_errors_have_the_clis_hints(w):
    Path("bad.yaml").write_text("run: ls\nnum_node: 2")
    sixteen = sky.Task(resources=sky.Resources(accelerators="H100:16"))
    for call, kind, words in [
        (lambda: sky.Task.from_yaml("bad.yaml"), TowlineError, "bad.yaml:2: .*`num_nodes`"),
        (lambda: sky.Task.from_yaml("none.yaml"), TowlineError, "no file .*\nhint: "),
        (lambda: sky.launch(sixteen), ResourcesUnavailableError, "hint: .*--num-nodes 2"),
        (lambda: sky.launch(sky.Task(resources=sky.Resources(cpu=2))), TowlineError, "^unk.*cpus"),
        (lambda: sky.launch(sky.Task(run=print)), UsageError, "cannot be part of a task"),
        (lambda: sky.launch("task.yaml"), UsageError, "hint: Task.from_yaml"),
        (lambda: sky.launch(sky.Task(), "a b"), UsageError, "cannot be an allocation's name"),
        (lambda: sky.down("dev"), ClusterDoesNotExist, "hint: `tow status`"),
        (lambda: sky.jobs.tail_logs(job_id=7), NoSuchJobError, "no managed job 7"),
        (lambda: sky.jobs.cancel(job_ids="12"), UsageError, "not a list of job ids"),
        (lambda: sky.tail_logs("dev", tail=-1), UsageError, "tail: invalid"),
        (lambda: sky.get("1234"), UsageError, "not a request"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert w.squeue() == []


def test_a_killed_daemon_is_an_error_and_then_comes_back(w):
    sky.get(sky.launch(sky.Task(run="echo up; sleep 600"), "dev"))
    lines = sky.tail_logs("dev", preload_content=False)
    next(lines)
    os.kill(w.json("api info")["pid"], signal.SIGKILL)
    with pytest.raises(NoAnswerError):
        list(lines)
    w.eventually(lambda: subprocess.run([w.program, "api", "info"]).returncode == 1)
    assert sky.get(sky.job_status("dev")) == {1: sky.JobStatus.RUNNING}


def test_the_documented_routes_work_with_curl(w):
    def post(route, body):
        socket = w.json("api info")["socket"]
        words = ["curl", "-s", "--unix-socket", socket, f"http://towline/v1/{route}", "-d", body]
        return [json.loads(line) for line in subprocess.check_output(words).splitlines()]

    w.tow("api start")
    answer = post("launch", '{"name": "dev", "task": "run: echo hi"}')
    assert {"submitted": {"name": "dev", "job_id": 1}} in answer
    assert answer[-1] == {"result": {"name": "dev", "job_id": 1}}
    assert post("logs", '{"name": "dev", "follow": true}')[-1]["result"]["code"] == 0
    assert post("gpus", "")[-1]["result"][0]["gpus"][0]["total"] == 16
    for body in ['{"nam": "dev"}', "{}", "[", '{"name": "dev", "origin": 1}']:
        assert post("down", body)[-1]["error"]["kind"] == "usage"
    assert len(w.squeue()) == 1


def test_the_example_runs(w):
    shutil.copytree(Path(__file__).parents[2] / "examples/sweep", "sweep")
    os.chdir("sweep")
    assert w.run("python", "sweep.py").count("loss") == 3
