//! What SkyPilot's tasks count on: root, conda, uv and Ray.

use std::path::{Path, PathBuf};

use crate::managed::column;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{TOW, World, finish, put};

on_both_runtimes!(a_task_that_needs_root_gets_the_default_image, an_image_with_pip_gets_uv);

#[test]
fn a_missing_tool_is_told_of_before_the_queue() {
    let w = World::sandbox();
    w.write("task.yaml", "setup: |\n  conda activate x\n  echo fine\nrun: echo ran");
    w.ok("validate task.yaml").says("calls conda, which jobs on most sites");
    w.ok("launch --dryrun task.yaml").says("calls conda, which jobs on local cannot use");
    w.ok("check -v").says("jobs lack").says("conda");
    w.ok("validate task.yaml").says("calls conda, which jobs on local cannot use");
    for command in ["launch", "jobs launch"] {
        w.ok(&format!("{command} -y task.yaml"))
            .says("setup passed, though it did not find `conda`");
    }
    // A script stands in for conda.
    w.wrap("conda", "true");
    w.ok("check");
    for command in ["validate", "launch --dryrun", "launch -y"] {
        let ran = w.ok(&format!("{command} task.yaml"));
        assert!(!(ran.stderr + &ran.stdout).contains("conda"), "{command}");
    }
}

#[test]
fn gpus_on_the_command_line_apply_to_each_task() {
    let w = World::sandbox();
    let task = "resources: {accelerators: A100:8}\nrun: echo $SKYPILOT_NUM_GPUS_PER_NODE";
    w.write("both.yaml", format!("name: both\n---\n{task}\n---\n{task}"));
    assert_eq!(w.ok("jobs launch -y both.yaml --gpus H100:2").lines(), ["2", "2"]);
}

/// Flags with which pip and uv find only uv's own wheel, and a package `own`, in the job's real home.
fn local_index(w: &World) -> String {
    let index = w.local("home/index");
    put(&index.join("own/own.py"), "print('own')");
    put(
        &index.join("own/own-1.dist-info/METADATA"),
        "Metadata-Version: 2.1\nName: own\nVersion: 1\n",
    );
    put(
        &index.join("own/own-1.dist-info/WHEEL"),
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    put(&index.join("own/own-1.dist-info/RECORD"), "own.py,,\n");
    let wheels = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../uv");
    let build = format!(
        "cd ~/index/own && python3 -m zipfile -c ../own-1-py3-none-any.whl * && cp {}/uv-*.whl ..",
        wheels.display()
    );
    w.ssh(&build).exits(0);
    format!(
        "--env PIP_NO_INDEX=1 --env UV_OFFLINE=1 --env PIP_FIND_LINKS={0} --env UV_FIND_LINKS={0}",
        index.display()
    )
}

#[test]
fn uv_comes_at_its_first_use() {
    let w = World::sandbox();
    let index = local_index(&w);
    w.tow("launch -y -c none --env PIP_NO_INDEX=1", &["uv --version"])
        .exits(100)
        .says("pip could not install it");
    put(&w.local("home/.venv/pyvenv.cfg"), "");
    assert_eq!(
        w.run(&format!("jobs launch -y {index}"), "uv pip install -q own && python -m own").lines(),
        ["own"]
    );
    let own_venv = "uv venv -q && uv pip install -q own && .venv/bin/python -m own && ! python -m own 2>/dev/null";
    assert_eq!(w.run(&format!("launch -y -c dev {index}"), own_venv).lines(), ["own"]);
    let system = ". .venv/bin/activate; uv pip install -q --system own; deactivate; python -m own";
    assert_eq!(w.run("exec dev", system).lines(), ["own"]);
    let from_pip = "pip install -q uv && UV_SYSTEM_PYTHON=1 uv pip install -q own && python -m own";
    assert_eq!(w.run(&format!("jobs launch -y {index}"), from_pip).lines(), ["own"]);
}

fn an_image_with_pip_gets_uv(runtime: Runtime) {
    let w = runtime.sandbox();
    let (registry, index) = (Registry::start(&w, None), local_index(&w));
    registry.push("lab/python:1 python");
    let flags = format!("launch -y --image-id docker:{}/lab/python:1 {index}", registry.host);
    assert_eq!(w.run(&flags, "uv pip install -q --system own && python3 -m own").lines(), ["own"]);
}

fn a_task_that_needs_root_gets_the_default_image(runtime: Runtime) {
    let w = runtime.sandbox();
    let registry = Registry::start(&w, None);
    registry.push("lab/usual:1 busybox");
    w.settings(&format!(
        "slurm: {{cluster_configs: {{local: {{default_image: '{}/lab/usual:1'}}}}}}",
        registry.host
    ));
    w.write("data/one", "1\n");
    // The tests may run as root, who can write anywhere else, and cannot make a link in a full directory's place.
    w.write("task.yaml", "file_mounts: {/etc/ssl: {name: kept, source: data}}\nrun: cat /etc/ssl/one; test -x ~/sky_templates/ray/stop_cluster");
    for command in ["launch -c dev", "launch -c dev", "jobs launch"] {
        assert_eq!(w.ok(&format!("{command} -y task.yaml")).lines(), ["1"]);
    }
    w.ok("launch --dryrun task.yaml")
        .says("cannot use /etc/ssl without root, so it runs in the container");
    w.tow("launch -y task.yaml --config slurm.default_image=none", &[])
        .exits(1)
        .says("without root");
    assert_eq!(w.run("exec dev --image-id default", "sudo tool").lines(), ["tool"]);

    w.write("both.yaml", "name: both\n---\nrun: sudo tool\n---\nrun: tool");
    assert_eq!(w.ok("jobs launch -y both.yaml --image-id default").lines(), ["tool"; 2]);
    w.write(
        "volume.yaml",
        format!(
            "volumes: {{/in: {{host_path: {}}}}}\nrun: cat /in/one",
            w.project("data").display()
        ),
    );
    assert_eq!(w.ok("jobs launch -y volume.yaml").lines(), ["1"]);
    // What can run on the host stays there.
    w.write(
        "host.yaml",
        format!("file_mounts: {{{}/in: data}}\nrun: '! command -v tool'", w.home.display()),
    );
    w.ok("jobs launch -y -n host host.yaml");
    assert_eq!(column(&w, "host", "status"), ["SUCCEEDED"]);
}

/// In a network namespace with only loopback, since Ray probes outside addresses.
#[test]
#[ignore = "needs Ray: set TOW_TEST_TORCH to the directory that has it"]
fn ray_from_the_torch_environment_runs_on_two_nodes() {
    let (w, bin) = (World::bare(), PathBuf::from(std::env::var("TOW_TEST_TORCH").unwrap()));
    w.write(
        "count.py",
        "import ray\nray.init()\n@ray.remote(num_gpus=1)\nclass Holder:\n    def node(self):\n        return ray.get_runtime_context().get_node_id()\n\
         holders = [Holder.remote() for _ in range(2)]\nprint('nodes', len(set(ray.get([own.node.remote() for own in holders]))))",
    );
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nworkdir: .\nresources: {{accelerators: H100, cpus: 2}}\nenvs: {{RAY_TMPDIR: {}}}\nrun: |\n  set -eu\n  PATH={}:$PATH\n  \
             source ~/sky_templates/ray/start_cluster\n  ~/sky_templates/ray/start_cluster\n  [ $SKYPILOT_NODE_RANK = 0 ] || exit 0\n  \
             ray job submit --address http://127.0.0.1:8265 -- python count.py\n  \
             ~/sky_templates/ray/stop_cluster\n  (: <>/dev/tcp/127.0.0.1/6379) 2>/dev/null || echo stopped",
            w.home.display(),
            bin.display()
        ),
    );
    let script = format!(
        "ip link set lo up && ip address add 127.0.0.2/8 dev lo && {TOW} local up && {TOW} launch -y --down task.yaml; code=$?\n\
         {TOW} local down; {TOW} api stop; exit $code"
    );
    let ran = finish(
        w.command_within(400, "unshare")
            .env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin")
            .args(["--net", "sh", "-c", &script]),
        "",
    );
    ran.exits(0).says("nodes 2").says("stopped");
}
