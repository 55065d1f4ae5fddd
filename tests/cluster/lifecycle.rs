use std::fs;

use serde_json::json;

use crate::terminal::Terminal;
use crate::world::{TOW, World, chmod, eventually, finish, put};

#[test]
fn the_main_path() {
    let w = World::sandbox();
    w.ok("check").says("local: enabled");
    w.ok("gpus list").says("16 of 16 free");
    w.write("data.txt", "payload\n");
    w.write(
        "task.yaml",
        "name: demo\nnum_nodes: 2\nresources: {accelerators: h100:2}\nworkdir: .\nenvs: {A: 1.10}\n\
         setup: echo $SKYPILOT_SETUP_NODE_RANK >>order\n\
         run: echo $SKYPILOT_NODE_RANK/$SKYPILOT_NUM_NODES $SKYPILOT_NUM_GPUS_PER_NODE $CUDA_VISIBLE_DEVICES \
         $SLURMD_NODENAME $A $(cat ~/sky_workdir/data.txt order) $SKYPILOT_NODE_IPS $MASTER_ADDR",
    );
    let launched = w
        .ok("launch task.yaml -y -c dev")
        .says("holds 4 H100 GPUs on 2 nodes")
        .says("no time limit")
        .says("tow down dev");
    let rest = "1.10 payload 0 1 127.0.0.1 127.0.0.1 127.0.0.1";
    assert_eq!(
        launched.sorted_lines(),
        [format!("0/2 2 0,1 node1 {rest}"), format!("1/2 2 0,1 node2 {rest}")]
    );
    launched.says("(worker1, rank=1, pid=");

    let gpus = &w.json("gpus list")["H100"][0];
    assert_eq!(
        (&gpus["site"], &gpus["free"], &gpus["total"]),
        (&json!("local"), &json!(12), &json!(16))
    );
    let status = &w.json("status")[0];
    assert_eq!(
        (&status["status"], &status["node_names"]),
        (&json!("UP"), &json!(["node1", "node2"]))
    );
    assert_eq!(status["slurm_job_id"], w.squeue("%i"));
    let workdir = w.workdir("dev");
    w.ok("status -v").says("Slurm (local)").says("node1,node2").says(workdir.to_str().unwrap());

    w.kill_daemon();
    assert_eq!(w.run("exec dev", "echo $CUDA_VISIBLE_DEVICES | tee made").lines(), ["0,1"]);
    w.ok("launch -c dev task.yaml").says("Reusing dev");
    assert_eq!(fs::read_to_string(workdir.join("order")).unwrap(), "0\n1\n0\n1\n");
    assert_eq!(w.states("dev"), ["SUCCEEDED"; 3]);

    w.ok("exec dev -d sleep 600");
    w.ok("down -y dev");
    assert_eq!(w.squeue("%i"), "");
    assert_eq!(w.json("status"), json!([]));
    assert!(workdir.join("made").exists());
    assert_eq!(w.ok("logs dev 2").lines(), ["0,1"]);
    w.tow("logs dev 4", &[]).exits(103);
    w.tow("exec dev true", &[]).exits(1).says("was released");

    w.ok("launch -y -c dev --time 30").says("00:30:00 (from --time)").says("until");
    assert_ne!(w.workdir("dev"), workdir);
    assert_eq!(w.states("dev"), [""; 0]);
}

#[test]
fn a_queued_launch_runs_with_nobody_connected() {
    let w = World::sandbox();
    w.ok("launch -y -c all --gpus H100:8 --num-nodes 2");
    w.run("launch -y -d -c next --gpus H100:1", "echo 1 >>ran")
        .says("other jobs are using the nodes");
    w.run("exec -d next --gpus H100:1", "echo 2 >>ran");
    w.run("launch -d -c next --gpus H100:1", "echo 3 >>ran");
    w.ok("cancel -y next 2");
    assert_eq!(w.states("next"), ["PENDING", "CANCELLED", "PENDING"]);
    assert_eq!(w.json("status next")[0]["status"], "INIT");
    let (ran, blocker) =
        (w.workdir("next").join("ran"), w.json("status all")[0]["slurm_job_id"].clone());
    w.ok("api stop");
    w.ssh(&format!("scancel {blocker}")).exits(0);
    eventually(|| fs::read_to_string(&ran).is_ok_and(|text| text == "1\n3\n"));
    eventually(|| w.states("next") == ["SUCCEEDED", "CANCELLED", "SUCCEEDED"]);
}

#[test]
fn nodes_that_slurm_took_back_are_replaced_and_the_files_kept() {
    let w = World::sandbox();
    w.run("launch -y -c dev", "echo kept >file");
    w.ssh("scancel --me").exits(0);
    eventually(|| w.json("status")[0]["status"] == "STOPPED");
    w.tow("exec dev true", &[]).exits(1).says("cancelled in Slurm").says("tow start dev");
    assert_eq!(w.ok("launch -y -c dev cat file").says("Job 2: SUCCEEDED").lines(), ["kept"]);
}

#[test]
fn nothing_is_queued_without_a_yes_or_past_the_timeout() {
    let w = World::sandbox();
    w.ok("launch --dryrun --gpus H100:4 true").says("1x(H100:4, 16 CPUs, 64 GiB)");
    w.tow("launch true", &[]).exits(1).says("pass -y");
    finish(w.command(TOW).args(["launch", "true"]), "n\n").exits(1);
    w.tow("launch -y --config slurm.sbatch_options.begin=now+1hour --config slurm.provision_timeout=0", &[]).exits(1).says("provision_timeout");
    assert_eq!(w.squeue("%i"), "");
}

#[test]
fn down_says_that_it_waits_for_a_slow_epilog() {
    let scripts = World::bare();
    let (epilog, go) = (scripts.project("epilog"), scripts.project("go"));
    let wait = format!("until [ -e {} ] || [ ! -e $0 ]; do /bin/sleep 0.2; done", go.display());
    scripts.write("epilog", format!("#!/bin/sh\n{wait}\n"));
    chmod(&epilog, 0o755);
    let w =
        World::sandbox_with(&[("TOW_TEST_SLURM_CONF", &format!("Epilog={}", epilog.display()))]);
    w.ok("launch -y -c dev true");
    let mut down = Terminal::start(&w, &[TOW, "down", "-y", "dev"]);
    assert_ne!(down.shows("dev: waiting for Slurm to let go").types("\x03").ends(), 0);
    eventually(|| w.squeue("%T") == "COMPLETING");
    put(&go, "");
    eventually(|| w.json("status") == json!([]));
}

/// The wrapper stands for a controller that takes a cancellation and does nothing.
#[test]
fn down_asks_less_and_less_often_while_the_job_stays() {
    let w = World::sandbox();
    w.ok("launch -y -c dev true");
    w.wrap("scancel", "echo >>~/cancels");
    let mut down = Terminal::start(&w, &[TOW, "down", "-y", "dev"]);
    down.shows("waiting for Slurm");
    let cancels = fs::read(w.local("home/cancels")).unwrap().len();
    assert!(cancels < 70, "{cancels}");
    w.wrap("scancel", "exec $real \"$@\"");
    assert_eq!(down.shows("Released dev").ends(), 0);
}

#[test]
fn the_sandbox_leaves_no_process() {
    let w = World::sandbox();
    w.run("launch -y -c dev", "setsid sleep 600 >/dev/null 2>&1 &");
    w.ok("exec -d dev sleep 600");
    let ours = || {
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let mentions = |path: std::path::PathBuf| {
            fs::read(path)
                .is_ok_and(|text| String::from_utf8_lossy(&text).contains(w.home.to_str().unwrap()))
        };
        processes
            .filter(|process| {
                ["environ", "cmdline"].iter().any(|file| mentions(process.path().join(file)))
            })
            .count()
    };
    assert!(ours() > 5);
    w.ok("local down");
    eventually(|| ours() == 0);
}

#[test]
fn clean_deletes_only_what_was_released() {
    let w = World::sandbox();
    let [gone, kept, stopped] = ["gone", "kept", "stopped"].map(|name| {
        w.run(&format!("launch -y -c {name}"), "mkdir out; echo a >out/file; chmod -w out");
        w.workdir(name)
    });
    w.ok("down -y gone");
    w.ssh("scancel $(squeue -ho '%i %j' | awk '/stopped/ {print $1}')").exits(0);
    eventually(|| w.json("status stopped")[0]["status"] == "STOPPED");
    w.ok("clean -y --older-than 1h").says("nothing to clean");
    w.ok("clean --dryrun").says("gone").says("KiB");
    assert!(gone.exists());
    w.ok("clean -y").says("Freed");
    assert_eq!([gone, kept, stopped].map(|dir| dir.exists()), [false, true, true]);
    w.tow("logs gone", &[]).exits(1).says("no allocation named");
}
