"""The calls beyond SkyPilot's core, on one sandbox."""

import io
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest

import towline as sky
from towline.exceptions import InvalidClusterNameError

SERVE = "import http.server as h; h.test(h.SimpleHTTPRequestHandler, port=0, bind='127.0.0.1')"


def printed(call, *where, **named):
    stream = io.StringIO()
    call(*where, **named, output_stream=stream)
    return stream.getvalue()


def test_sites_and_the_daemon(shared):
    assert sky.api_info().version == sky.__version__
    assert [(site.site, site.enabled) for site in sky.get(sky.check("local"))] == [("local", True)]
    assert sky.get(sky.gpus("local"))[0].gpus[0].total == 16
    assert "#SBATCH --nodes=2" in sky.get(sky.render(sky.Task(run="true", num_nodes=2)))
    with pytest.raises(InvalidClusterNameError, match="hint: start with a letter"):
        sky.launch(sky.Task(), "1st")


def test_an_allocation_with_a_store_is_stopped_and_started(shared, caplog):
    Path("code").mkdir()
    task = sky.Task(setup="true", run="echo kept >~/out/file; echo said", workdir="code")
    task.set_storage_mounts({"~/out": sky.Storage(name="runs")})
    task.num_nodes = 2
    task.set_resources(sky.Resources(accelerators="H100:1"))
    backend = sky.backends.CloudVmRayBackend()
    job, handle = sky.get(sky.launch(sky.Dag([task]), "dev", backend=backend, fast=True))
    assert "no_setup=True" in caplog.text
    assert handle.stable_internal_external_ips == [("127.0.0.1", "127.0.0.1")] * 2
    assert isinstance(handle.launched_resources.cloud, sky.clouds.Slurm)
    assert (sky.get(sky.wait("dev")), handle.get_hourly_price()) == (0, 0)
    logs = sky.download_logs("dev", None, "logs")
    assert logs == {str(job): str(Path("logs/dev/1").absolute())}
    assert "said" in Path(logs["1"], "run-1.log").read_text()

    Path("code/new").write_text("sent")
    assert sky.get(sky.sync("dev", dryrun=True)) == [{"action": "add", "path": "new"}]
    sky.sync("dev")
    sky.gather("dev", "new", Path("got"))
    assert Path("got/new").read_text() == "sent"

    serve = sky.Task(run=f'echo $SKYPILOT_NODE_RANK; exec {sys.executable} -uc "{SERVE}"')
    job, _ = sky.get(sky.exec(serve, "dev", ranks={"point": {"host": 0}}))
    shared.eventually(lambda: " port " in printed(sky.tail_logs, "dev", job, False))
    port = int(printed(sky.tail_logs, "dev", job, False).split(" port ")[1].split()[0])
    address = sky.get(sky.forward("dev", port))
    assert sky.core.endpoints("dev") == {port: address}
    assert urlopen(f"http://{address}/new").read() == b"sent"
    assert sky.get(sky.forward("dev", port, remove=True)) is None
    # Nodes that go before their first sample count for no GPU-hours.
    shared.eventually(lambda: any(sky.get(sky.metrics("dev")).nodes))
    assert [row.id for row in sky.get(sky.top())] == ["dev"]
    assert sky.get(sky.metrics("dev")).requested.gpus == 1
    with pytest.raises(TimeoutError):
        sky.get(sky.wait("dev", [job], timeout=0))

    sky.autostop("dev", 45, down=True)
    assert [(row.autostop, row.to_down) for row in sky.core.status("dev")] == [(45, True)]
    sky.stop("dev")
    assert (sky.core.status("dev")[0].status, shared.squeue()) == (sky.ClusterStatus.STOPPED, [])
    handle = sky.get(sky.start("dev", idle_minutes_to_autostop=20))
    assert (handle.status, handle.autostop) == (sky.ClusterStatus.UP, 20)
    sky.down("dev")
    assert [row.gpu for row in sky.get(sky.usage())] == ["H100"]

    assert [store.name for store in sky.get(sky.storage_ls())] == ["runs"]
    assert Path(sky.get(sky.storage_gather("runs", "store")), "file").read_text() == "kept\n"
    assert [store.name for store in sky.get(sky.storage_delete("runs"))] == ["runs"]
    assert [row.name for row in sky.get(sky.clean("dev", runs=True, dryrun=True))] == ["dev"]


def test_a_sweep_on_workers_is_retried_and_compared(shared):
    task = sky.Task(run='[ $N$FIXED != 3no ] && echo "{\\"twice\\": $((N * 2))}" | tee m.json')
    task.update_envs({"FIXED": "no"})
    ids, _ = sky.get(sky.jobs.launch(task, "grid", sweep={"N": range(1, 4)}, workers=1))
    assert sky.get(sky.jobs.wait("grid")) == 100
    rows, total, counts, _ = sky.get(sky.jobs.queue(job_ids=ids, version=2))
    assert (len(rows), total, counts) == (3, 3, {"SUCCEEDED": 2, "FAILED": 1})
    sky.jobs.retry(ids, envs={"FIXED": "yes"})
    assert sky.get(sky.jobs.wait(ids)) == 0
    rows = sky.get(sky.jobs.results(ids, "m.json", sort="-twice"))
    assert [(row.parameters["N"], row["values"]["twice"]) for row in rows] == [
        ("3", 6),
        ("2", 4),
        ("1", 2),
    ]
    got = Path(sky.get(sky.jobs.gather("grid", "m.json", "grid")))
    assert (got / f"{ids[0]}/m.json").read_text() == '{"twice": 2}\n'
    logs = sky.jobs.download_logs("grid", None, False, False, "logs")
    assert sorted(logs) == ids
    assert "4" in Path(logs[ids[1]], "run-0.log").read_text()
    listing = sky.get(sky.jobs.queue_v2(job_ids=ids[1:], limit=1, fields=["job_id"]))
    everything = {job.job_id for job in sky.get(sky.jobs.queue())}
    assert listing == ([{"job_id": ids[1]}], 2, {"SUCCEEDED": 2}, len(everything))


def test_a_pipeline_a_group_and_a_script_that_waits_for_them(shared):
    text = 'it\'s "$HOME" \\n\n---\n\u2028😀'
    with sky.Dag(name="two") as dag:
        second = sky.Task("second", run="cat passed")
        sky.Task("first", run='printf %s "$A" >passed', envs={"A": text}) >> second
    (pipeline,), _ = sky.get(sky.jobs.launch(dag))
    both = sky.Dag.from_yaml_str(
        "{execution: parallel, primary_tasks: [main]}\n---\n{name: main, run: 'true'}\n"
        "---\n{name: side, run: sleep 600}"
    )
    (group,), _ = sky.get(sky.jobs.launch(both))
    Path("job.sbatch").write_text('#!/bin/bash\n#SBATCH --time=5\necho "$1 $B"\n')
    request = sky.sbatch("job.sbatch", ["a b"], envs={"B": 2}, name="own", depends_on=[pipeline])
    assert sky.get(sky.jobs.wait(job_id=pipeline, task="first", poll_interval=0.3)) == 0
    assert sky.get(sky.jobs.wait([group, *sky.get(request)[0]])) == 0
    assert printed(sky.jobs.tail_logs, "own") == "a b 2\n"
    sky.jobs.gather(pipeline, "passed", "pipeline")
    assert Path("pipeline/passed").read_text() == text
    rows = sky.get(sky.jobs.queue(job_ids=[group]))
    assert {row.task_name: row.is_primary for row in rows} == {"main": True, "side": False}


def test_a_named_pool(shared):
    worker = sky.Task(setup="echo warmed", resources=sky.Resources(cpus=2))
    assert sky.get(sky.jobs.pool_apply(worker, "warm", workers=1)) == "warm"
    task = sky.Task(run="echo $A$B; sleep $B", resources=sky.Resources(cpus=1))
    sets = [{"A": "x", "B": 0}, {"A": "y", "B": 600}]
    (quick, slow), _ = sky.get(sky.jobs.launch(task, pool="warm", env_sets=sets))
    assert printed(sky.jobs.tail_logs, job_id=quick) == "x0\n"
    with pytest.raises(TimeoutError):
        sky.get(sky.jobs.wait(job_id=slow, timeout=0))
    (pool,) = sky.get(sky.jobs.pool_status("warm"))
    assert (pool.max_workers, [own.worker_id for own in pool.workers]) == (1, [1])
    assert "warmed" in printed(sky.jobs.pool_tail_logs, "warm", follow=False)
    assert list(Path(sky.jobs.pool_sync_down_logs("warm", "workers")).rglob("setup-0.log"))
    sky.jobs.cancel(pool="warm")
    assert sky.get(sky.jobs.wait(job_id=slow)) == 103
    sky.jobs.pool_down("warm")
    assert "warm" not in [pool.name for pool in sky.get(sky.jobs.pool_status())]


def test_a_job_that_towline_did_not_submit(shared):
    ssh = ["ssh", "-F", shared.home / ".towline/local/ssh_config", "local"]
    number = subprocess.check_output([*ssh, "sbatch --parsable --hold --wrap=true"], text=True)
    job = f"local:{number.strip()}"
    assert [row.id for row in sky.get(sky.slurm.queue()).slurm_jobs] == [job]
    sky.slurm.cancel(job)
    assert sky.get(sky.slurm.status(job))[0].status == sky.ManagedJobStatus.CANCELLED
