//! Preemption with a grace period, warnings, and suspension.

use std::fs;

use crate::gateway::sh;
use crate::managed::jobs;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{World, eventually};

on_both_runtimes!(
    a_preempted_task_keeps_its_container_and_has_not_succeeded,
    signals_reach_the_task_and_end_nothing
);

fn production(runtime: Runtime) -> (Production, Registry, String) {
    let w = Production::start("");
    runtime.prepare(&w);
    let (registry, image) = Registry::with_busybox(&w);
    (w, registry, format!("{image} --config slurm.container_runtime={}", runtime.name()))
}

fn a_preempted_task_keeps_its_container_and_has_not_succeeded(runtime: Runtime) {
    let (w, _registry, image) = production(runtime);
    // Slurm's last TERM must find the batch script ready to record it, however long that pauses.
    w.wrap("sleep", "[[ $1 != 5 ]] || set 600; exec $real \"$@\"");
    // It takes longer than KillWait, and needs the image's files.
    let save = "trap 'sleep 7; tool >saved; exit 0' TERM; : >began; sleep 600 & wait";
    let flags = format!("-y -d --qos scavenger --gpus H100:8 --partition gpu {image}");
    w.run(&format!("launch -c dev {flags}"), save);
    w.run("exec dev -d --gpus H100:8", "echo waited");
    w.run(&format!("jobs launch -n batch {flags}"), &format!("[ ! -e saved ] || exit 0; {save}"));
    let batch = || jobs(&w, "batch").remove(0);
    let workdirs = [w.workdir("dev"), batch()["workdir"].as_str().unwrap().into()];
    eventually(|| workdirs.iter().all(|dir| dir.join("began").exists()));
    let go = w.home.join("go");
    w.ssh(&format!(
        "sbatch -N2 --gres=gpu:8 -o /dev/null --wrap 'until [ -e {} ]; do sleep 0.2; done'",
        go.display()
    ))
    .exits(0);
    let event = || w.json("status")[0]["last_event"].to_string();
    eventually(|| event().contains("of grace left"));
    w.tow("logs dev 1", &[]).exits(100).says("FAILED (it was preempted)");
    assert_eq!(w.states("dev"), ["FAILED", "PENDING"]);
    eventually(|| event().contains("queued again, since it was preempted"));
    eventually(|| batch()["status"] == "RECOVERING");
    assert!(batch()["details"].as_str().unwrap().starts_with("it was preempted"));
    workdirs
        .iter()
        .for_each(|dir| assert_eq!(fs::read_to_string(dir.join("saved")).unwrap(), "tool\n"));
    crate::world::put(&go, "");
    assert_eq!(w.ok("logs dev 2").lines(), ["waited"]);
    let log = w.ok("jobs logs batch").stdout;
    assert!(!log.contains("(setup"), "{log}");
    w.ok("down -y dev");
}

fn signals_reach_the_task_and_end_nothing(runtime: Runtime) {
    let (w, _registry, image) = production(runtime);
    let listen = "for name in USR1 USR2 HUP 40; do trap \"echo $name >>heard\" $name; done; : >heard; until [ -e go ]; do sleep 0.1; done";
    w.run(&format!("launch -y -d -c box {image}"), listen);
    w.run("launch -y -d -c host", listen);
    w.run(
        "jobs launch -y -d -n batch --num-nodes 2",
        &format!("[ $SKYPILOT_NODE_RANK = 1 ] || exit 0; {listen}"),
    );
    let workdirs = [
        w.workdir("box"),
        w.workdir("host"),
        jobs(&w, "batch")[0]["workdir"].as_str().unwrap().into(),
    ];
    let all_heard = |words: &str| {
        for dir in &workdirs {
            let heard = || fs::read_to_string(dir.join("heard"));
            eventually(|| heard().is_ok_and(|own| own.len() >= words.len()));
            assert_eq!(heard().unwrap(), words, "{dir:?}");
        }
    };
    all_heard("");
    let hosts = || {
        ["box", "host"]
            .map(|name| sh(&w, &format!("ssh {name} 'cat $TOW_DOOR/pid'")).exits(0).stdout)
    };
    let (before, mut expected) = (hosts(), String::new());
    for (flags, name) in [("", "USR1"), ("--batch", "USR2"), ("", "HUP"), ("--batch", "40")] {
        w.ssh(&format!("scancel {flags} --signal={name} $(squeue -ho %A)")).exits(0);
        expected += &format!("{name}\n");
        all_heard(&expected);
    }
    workdirs.iter().for_each(|dir| crate::world::put(&dir.join("go"), ""));
    for line in ["logs box 1", "logs host 1", "jobs wait batch"] {
        w.ok(line);
    }
    w.ssh("scancel --full --signal=TERM $(squeue -ho %A)").exits(0);
    // The batch script passes its own TERM on a moment later, which may meet the first job.
    eventually(|| w.tow("exec box tool", &[]).lines() == ["tool"]);
    assert_eq!(hosts(), before);
    w.ok("down -y box host");
}

#[test]
fn a_warning_of_the_time_limit_is_for_the_program_that_handles_it() {
    let w = Production::start("PrologFlags=Contain");
    let program = "import os, signal, sys, time\n\
                   signal.signal(signal.SIGUSR1, lambda *_: (print('saved'), open('saved', 'w'), sys.exit()))\n\
                   os.path.exists('saved') or (open('began', 'w'), time.sleep(600))";
    w.write("train.py", program);
    // Without cgroups Slurm itself signals every process, and `tee` has no handler.
    let run = if w.gpus.is_some() {
        "set -eo pipefail; python train.py | tee log & wait $!"
    } else {
        "python train.py & wait $!"
    };
    w.write("slots.yaml", format!("workdir: .\nresources: {{job_recovery: {{max_restarts_on_timeout: 1, timeout_signal: USR1, timeout_grace: 1m}}}}\nrun: {run}"));
    let flags = "-y -d --time 10 --workdir . --config slurm.sbatch_options.signal=USR1@60";
    w.run(&format!("launch -c dev {flags}"), run);
    w.run(&format!("jobs launch -n once {flags}"), run);
    w.ok("jobs launch -y -d -n slots --time 10 slots.yaml");
    let workdir = |name| std::path::PathBuf::from(jobs(&w, name)[0]["workdir"].as_str().unwrap());
    let workdirs = [w.workdir("dev"), workdir("once"), workdir("slots")];
    eventually(|| workdirs.iter().all(|dir| dir.join("began").exists()));
    w.ssh("for id in $(squeue -ho %A); do scontrol update job=$id EndTime=now+85; done").exits(0);
    w.tow("logs dev", &[]).exits(100).says("saved").says("FAILED (it reached its time limit)");
    w.tow("jobs logs once", &[]).exits(100).says("saved").says("it reached its time limit");
    w.ok("jobs logs slots").says("saved").says("recovery 1");
    assert_eq!(w.json("status")[0]["status"], "UP");
    // A site's private /tmp lasts only as long as this step.
    w.ssh("squeue -hs -o %i").says(".extern");
    w.ok("down -y dev");
}

/// The task stands in for a site that removes a job's private /tmp as soon as the job is ending.
#[test]
fn a_task_may_save_though_its_nodes_scratch_has_gone() {
    // The sandbox's own KillWait leaves the runner no longer than this task takes to save.
    let w = Production::start("KillWait=30");
    let save = "trap 'rm -rf /tmp/towline-$SLURM_JOB_ID.*; sleep 2; echo late; exit 0' TERM; : >began; sleep 600 & wait";
    w.run("launch -y -d -c dev", save);
    eventually(|| w.workdir("dev").join("began").exists());
    w.ssh("scancel --me").exits(0);
    eventually(|| w.json("status -r")[0]["status"] == "STOPPED");
    let log = w.tow("logs dev", &[]).exits(100);
    // Without cgroups, Slurm ends the runner together with the task.
    if w.gpus.is_some() {
        log.says("late");
        assert_eq!(w.states("dev"), ["FAILED"]);
    }
}

/// A wrapper stands in for nodes that start no more steps.
#[test]
fn logs_are_read_though_the_nodes_cannot_be_entered() {
    let w = World::sandbox();
    w.run(
        "launch -y -d -c dev",
        "echo early; : >began; until [ -e go ]; do sleep 0.1; done; echo late",
    );
    let workdir = w.workdir("dev");
    eventually(|| workdir.join("began").exists());
    w.wrap("srun", "echo 'srun: error: no more steps' >&2; exit 1");
    w.kill_daemon();
    assert_eq!(w.tow("logs dev --no-follow", &[]).exits(101).lines(), ["early"]);
    crate::world::put(&workdir.join("go"), "");
    assert_eq!(w.ok("logs dev").lines(), ["early", "late"]);
}

#[test]
fn a_suspension_is_shown_and_waited_out() {
    let w = World::sandbox();
    w.ok("launch -y -c dev true");
    w.ok("jobs launch -y -d -n batch sleep 600");
    eventually(|| jobs(&w, "batch")[0]["status"] == "RUNNING");
    w.ssh("scontrol suspend $(squeue -ho %A)").exits(0);
    eventually(|| w.ok("status").stderr.contains("Slurm has suspended it"));
    assert_eq!(w.json("status")[0]["status"], "INIT");
    w.ok("logs dev --no-follow");
    eventually(|| jobs(&w, "batch")[0]["details"] == "Slurm has suspended it");
    w.ok("jobs cancel -y batch");
    let said = w.project("said");
    let mut exec = w.command(crate::world::TOW);
    let mut exec = exec
        .args(["exec", "dev", "true"])
        .stderr(fs::File::create(&said).unwrap())
        .spawn()
        .unwrap();
    eventually(|| fs::read_to_string(&said).unwrap().contains("suspended"));
    w.ssh("scontrol resume $(squeue -ho %A)").exits(0);
    assert!(exec.wait().unwrap().success());
    w.ssh("scontrol suspend $(squeue -ho %A)").exits(0);
    w.ok("down -y dev");
    assert_eq!(w.squeue("%i"), "");
}

/// Slurm 22.05 would start them without their prologs, were they let back at once.
#[test]
fn a_requeued_job_never_skips_its_prolog() {
    let scripts = World::bare();
    scripts.write(
        "prolog",
        format!("#!/bin/sh\necho $SLURM_JOB_ID >>{}", scripts.project("ran").display()),
    );
    crate::world::chmod(&scripts.project("prolog"), 0o755);
    let conf = format!(
        "Prolog={}\nPreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nPartitionName=urgent Nodes=node1,node2 PriorityTier=9",
        scripts.project("prolog").display()
    );
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", &conf)]);
    // It leaves room for the other jobs, however soon it is back.
    w.ok("launch -y -c dev --gpus H100:8 --cpus 4 --memory 4 --partition gpu true");
    let id = w.squeue("%A");
    w.ssh("sbatch -W -p urgent -N2 --gres=gpu:8 -o /dev/null --wrap 'sleep 6'").exits(0);
    let twice = "[ ! -e began ] || exit 0; : >began; echo waits; sleep 600";
    w.run("jobs launch -y -d -n again --partition gpu", twice);
    eventually(|| w.tow("jobs logs again --no-follow", &[]).stdout.contains("waits"));
    let managed = jobs(&w, "again")[0]["slurm_job_id"].as_str().unwrap().to_string();
    let others =
        "for _ in 1 2 3 4 5 6; do sbatch -W -p gpu -w $node -o /dev/null --wrap true; done";
    w.ssh(&format!("node=$(squeue -hj {managed} -o %N); scontrol requeue {managed}; {others}"))
        .exits(0);
    w.ok("jobs wait again");
    assert_eq!(w.ok("exec dev echo back").lines(), ["back"]);
    let ran = fs::read_to_string(scripts.project("ran")).unwrap();
    assert_eq!([id, managed].map(|id| ran.lines().filter(|line| *line == id).count()), [2, 2]);
}
