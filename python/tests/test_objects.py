"""What the package makes of its arguments, with no daemon."""

import importlib
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import towline as sky
from towline._arguments import chosen
from towline.exceptions import NotSupportedError, UsageError

ROOT = Path(__file__).parents[2]


def documents(dag):
    return [json.loads(text) for text in dag.to_yaml_str().split("\n---\n")]


@pytest.mark.parametrize(
    "path, same",
    [
        ("task.Task", sky.Task),
        ("resources.Resources", sky.Resources),
        ("dag.Dag", sky.Dag),
        ("data.Storage", sky.Storage),
        ("data.storage.StorageMode", sky.StorageMode),
        ("skylet.job_lib.JobStatus", sky.JobStatus),
        ("utils.status_lib.ClusterStatus", sky.ClusterStatus),
        ("utils.common.StatusRefreshMode", sky.StatusRefreshMode),
        ("jobs.state.ManagedJobStatus", sky.ManagedJobStatus),
        ("jobs.client.sdk.queue", sky.jobs.queue),
        ("client.sdk.launch", sky.launch),
        ("core.tail_logs", sky.tail_logs),
    ],
)
def test_skypilots_paths_can_be_imported(path, same):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"towline.{module}"), name) is same


def test_a_checkout_imports_with_nothing_installed():
    script = """import towline
print(towline.__version__)
try: towline.Executor()
except ImportError as error: print(error)"""
    words = [sys.executable, "-BSc", script]
    said = subprocess.check_output(words, env={"PYTHONPATH": ROOT / "python"}, text=True)
    version, advice = said.splitlines()
    assert f'\nversion = "{version}"\n' in (ROOT / "Cargo.toml").read_text()
    assert advice.endswith("pip install cloudpickle")


def test_every_route_has_a_call():
    routes = json.loads((ROOT / "docs/openapi.json").read_text())["paths"]
    source = "".join(path.read_text() for path in (ROOT / "python/towline").rglob("*.py"))
    called = {f"/v1/{route}" for route in re.findall(r'(?:submit|events)\(\s*"([\w/]+)"', source)}
    # That one is for the shell's completion. `status` has the names too.
    assert routes.keys() - called == {"/v1/names"}


def test_a_pipeline_follows_its_edges_and_keeps_text():
    text = 'a\n---\n"é" \x85\u2028 😀'
    with sky.Dag(name="three") as dag:
        last, first, middle = (sky.Task(name, run=text) for name in ("last", "first", "middle"))
        first >> middle >> last
    sky.Task("outside")
    header, *tasks = documents(dag)
    assert (header["name"], header["execution"]) == ("three", "serial")
    assert tasks == [{"name": name, "run": text} for name in ("first", "middle", "last")]
    assert "\x85" not in dag.to_yaml_str()


@pytest.mark.parametrize("edges", ["ab ac", "ac bc", "ab", "ab bc ca", "ab ba", "aa bc"])
def test_a_dag_that_is_no_chain_is_refused(edges):
    tasks = {name: sky.Task(name) for name in "abc"}
    dag = sky.Dag(tasks.values())
    for first, second in edges.split():
        dag.add_edge(tasks[first], tasks[second])
    with pytest.raises(UsageError, match="one chain"):
        dag.to_yaml_str()


def test_storage_and_overrides_become_a_task_files_fields():
    task = sky.Task(file_mounts={"a": "b"}, config={"slurm": {"time": "1h", "qos": "low"}})
    task.set_storage_mounts({"~/out": sky.Storage("runs", stores=[sky.StoreType.S3], mode="COPY")})
    overrides = {"slurm": {"time": "2h"}}
    config = {"_cluster_config_overrides": overrides, "ordered": [{"cpus": 1}, {"cpus": 2}]}
    task.set_resources(sky.Resources.from_yaml_config(config))
    assert pickle.loads(pickle.dumps(task)).to_yaml_config() == {
        "resources": {"ordered": [{"cpus": 1}, {"cpus": 2}]},
        "file_mounts": {
            "a": "b",
            "~/out": {"name": "runs", "persistent": True, "mode": "COPY", "store": "S3"},
        },
        "config": {"slurm": {"time": "2h", "qos": "low"}},
    }
    task.set_resources([sky.Resources(_cluster_config_overrides=overrides), sky.Resources()])
    with pytest.raises(UsageError, match="differ"):
        task.to_yaml_config()


def test_the_cloud_is_text_and_a_cloud():
    cloud = sky.Resources("slurm").cloud
    assert (cloud, isinstance(cloud, sky.clouds.Slurm)) == ("slurm", True)
    features = sky.clouds.CloudImplementationFeatures
    cloud.check_features_are_supported(None, {features.STOP})
    with pytest.raises(NotSupportedError):
        cloud.check_features_are_supported(None, {features.SPOT_INSTANCE})


def test_consecutive_ids_are_sent_as_ranges():
    assert chosen(range(1, 100_001)) == [[1, 100_000]]
    assert chosen([7, "lr-*", 3, "2", 2]) == ["lr-*", [2, 3], 7]


def test_bad_arguments_are_refused_before_any_request(monkeypatch):
    monkeypatch.setattr("towline._daemon._connect", lambda: pytest.fail("a request was made"))
    task = sky.Task(run="true")
    for call, words in [
        (lambda: sky.jobs.gather([], "out", "got"), "no job is named"),
        (lambda: sky.clean([]), "list of names is empty"),
        (lambda: sky.jobs.launch(task, sweep={"LR": "0.1"}), "not a list of values"),
        (lambda: sky.jobs.launch(task, sweep={"LR": [None]}), "LR has no value"),
        (lambda: sky.jobs.launch(task, env_sets=[]), "env_sets is empty"),
        (lambda: sky.jobs.launch(sky.Dag()), "no task"),
        (lambda: sky.launch(sky.Dag([task, sky.Task()])), "hint: jobs.launch"),
        (lambda: sky.launch(task, backend="docker"), "no backend"),
        (lambda: sky.jobs.wait(), "not clear which"),
        (lambda: sky.jobs.queue(version=3), "give 1 or 2"),
        (lambda: sky.sbatch(os.devnull + "/none"), "cannot read"),
        (lambda: task.set_storage_mounts({"/a": "s3://b"}), "not a Storage"),
        (lambda: task >> task, "with Dag"),
        (lambda: sky.Executor(workers=0), "workers cannot be 0"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
