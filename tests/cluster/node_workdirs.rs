//! `node_workdirs`: a home and a workdir for each node.

use std::fs;

use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::World;

on_both_runtimes!(each_container_has_its_own_workdir);

const OWN: &str = "--config slurm.node_workdirs=true";

/// `mkdir` refuses a second time, as `git clone` and `uv venv` do.
fn each_node_has_its_own(w: &World, flags: &str) {
    w.write("code/main", "sent\n");
    w.write("task.yaml", "num_nodes: 2\nworkdir: code\nsetup: set -e; mkdir project ~/env\nrun: echo $NODE_RANK >project/rank; cat main");
    w.tow(&format!("jobs launch -y task.yaml {flags}"), &[])
        .exits(100)
        .says("slurm.node_workdirs=true");
    assert_eq!(w.ok(&format!("launch -y -c dev task.yaml {flags} {OWN}")).lines(), ["sent"; 2]);

    // A change reaches each node, and what a job made of that file is kept.
    w.run("exec dev --num-nodes 2", "echo by $NODE_RANK >main");
    w.write("code/main", "edited\n");
    w.write("code/new/file", "new\n");
    let synced = w.run("exec dev --sync --num-nodes 2", "echo $(cat main new/file project/rank)");
    assert_eq!(synced.sorted_lines(), ["edited new 0", "edited new 1"]);
    assert_eq!(
        w.ssh("cat $(find ~/.towline -path '*/replaced/*' -name main)").sorted_lines(),
        ["by 0", "by 1"]
    );
    w.write("code/main", "again\n");
    w.ok("sync dev");
    assert_eq!(w.ssh("find ~/.towline -path '*/replaced/*' -name main").lines().len(), 2);
    w.ok("down -y dev");

    assert_eq!(w.ok(&format!("jobs launch -y task.yaml {flags} {OWN}")).lines(), ["again"; 2]);
    w.ok("gather dev project a");
    w.ok("jobs gather 2 project b");
    for (path, rank) in
        [("a/hosts_0", "0\n"), ("a/hosts_1", "1\n"), ("b/hosts_0", "0\n"), ("b/hosts_1", "1\n")]
    {
        assert_eq!(fs::read_to_string(w.project(path).join("rank")).unwrap(), rank);
    }
}

#[test]
fn each_node_has_its_own_home_on_the_host() {
    let w = World::sandbox();
    each_node_has_its_own(&w, "");
    w.ssh("git init -q ~/origin && cd ~/origin && touch file && git add . && git -c user.name=a -c user.email=a@b commit -qm one").exits(0);
    let git = format!("--git-url {} --num-nodes 2 {OWN}", w.local("home/origin").display());
    w.run(&format!("launch -y -c git {git}"), "test -e file");
    w.ssh(
        "cd ~/origin && git mv file moved && git -c user.name=a -c user.email=a@b commit -qm two",
    )
    .exits(0);
    assert_eq!(w.run(&format!("launch -y -c git {git}"), "ls").lines(), ["moved"; 2]);
    // A failure on the first node is no reason to suspect the sharing.
    w.write("task.yaml", "num_nodes: 2\nsetup: exit 1");
    assert!(!w.tow("launch -y task.yaml", &[]).exits(100).stdout.contains("node_workdirs"));
}

fn each_container_has_its_own_workdir(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    each_node_has_its_own(&w, &image);
}
