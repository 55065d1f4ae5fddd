//! Whatever Slurm holds stays known, also when someone else has had a hand in it.

use std::fs;

use serde_json::json;

use crate::managed::{column, jobs};
use crate::production::Production;
use crate::world::{HELD, TOW, World, eventually, finish, put};

const REAL_TEST_ONLY: &str = "[[ $* != *test-only* ]] || exec $real \"$@\"\n";

#[test]
fn an_unknown_complaint_from_sbatch_is_not_taken_for_a_refusal() {
    let w = World::sandbox();
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}$real \"$@\" >/dev/null; echo 'billing hook: database is locked' >&2; exit 1"));
    assert_eq!(w.ok("launch -y -c dev echo once").says("database is locked").lines(), ["once"]);
    assert_eq!(w.ok("jobs launch -y echo once").lines(), ["once"]);
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}echo 'no jobs on Sundays' >&2; exit 3"));
    for line in ["launch -y true", "jobs launch -y true"] {
        w.tow(line, &[]).exits(1).says("no jobs on Sundays");
    }
    assert_eq!((w.squeue("%T"), w.json("status").as_array().unwrap().len()), ("RUNNING".into(), 1));
}

/// The wrapper stands for nodes that went between the trial and the submission.
#[test]
fn a_refused_job_that_slurm_still_lists_is_not_taken_for_queued() {
    let w = World::sandbox();
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}exec $real --exclude=node1,node2 \"$@\""));
    w.write("plain.sh", "#!/bin/sh\ntrue\n");
    for line in [
        "launch -y true",
        "jobs launch -y true",
        "jobs launch -y --num-jobs 2 true",
        "sbatch -y plain.sh",
    ] {
        w.tow(line, &[]).exits(1).says("node configuration is not available");
    }
    assert_eq!(w.ssh("squeue -h -t all -o %T | uniq").stdout, "FAILED\n");
    assert_eq!(w.json("status"), serde_json::json!([]));
}

#[test]
fn another_computer_finds_work_whose_receipt_was_never_written() {
    let w = World::sandbox();
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}$real \"$@\" >/dev/null; touch ~/accepted; while [[ -e ~/accepted ]]; do sleep 0.1; done; touch ~/left; exit 1"));
    for line in ["jobs launch -y -d", "launch -y -d -c dev"] {
        // A new daemon would find the job itself, so each launch has a computer of its own.
        let lost = w.second_computer();
        std::thread::scope(|scope| {
            scope.spawn(|| lost.tow(&format!("{line} {HELD} true"), &[]));
            eventually(|| w.local("home/accepted").exists());
            lost.kill_daemon();
        });
        fs::remove_file(w.local("home/accepted")).unwrap();
        eventually(|| fs::remove_file(w.local("home/left")).is_ok());
    }
    w.ok("status -r").says("Found dev");
    assert_eq!(column(&w, "", "status"), ["PENDING"]);
    w.ok("api stop");
    w.ssh("rm -f ~/.towline/allocations/*/hold-1/slurm-job-id").exits(0);
    w.release_all();
    eventually(|| {
        w.squeue("%T") == "RUNNING"
            && w.ssh(
                "cat ~/.towline/allocations/*/hold-1/slurm-job-id ~/.towline/jobs/*/slurm/*.id",
            )
            .code
                == 0
    });
    let other = w.second_computer();
    other.ok("status -r");
    other.ok("jobs wait 1");
}

#[test]
fn a_job_that_was_renamed_is_followed_and_released() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    w.ok("jobs launch -y -d --num-jobs 2 sleep 600");
    w.ok("jobs launch -y -d sleep 600");
    eventually(|| column(&w, "", "status") == ["RUNNING"; 3]);
    w.ssh("for id in $(squeue -ho %i | grep -v _0); do scontrol update job=$id JobName='new|name'; done").exits(0);
    w.ok("api stop");
    assert_eq!(w.json("status -r")[0]["status"], "UP");
    assert_eq!(column(&w, "-r", "status"), ["RUNNING"; 3]);
    w.ok("exec dev true");
    w.ok("down -y dev");
    w.ok("jobs cancel -ay");
    assert_eq!(w.squeue("%i"), "");
}

#[test]
fn what_another_computer_started_again_is_found_by_every_command() {
    let w = World::sandbox();
    let other = w.second_computer();
    w.ok("launch -y -c dev");
    w.ok("stop -y dev");
    let restart = || {
        other.ok("status -r");
        other.ok("start -y dev");
    };
    restart();
    w.ok("start -y dev").says("already has its nodes");
    assert_eq!(w.squeue("%T"), "RUNNING");
    w.ok("stop -y dev");
    restart();
    w.ok("stop -y dev").says("Stopped dev");
    restart();
    w.ok("launch -y -c dev true").says("Reusing dev");
    // This computer still takes the earlier nodes for its own.
    w.ok("api stop");
    other.ok("stop -y dev");
    restart();
    w.ok("down -y dev");
    assert_eq!(w.squeue("%i"), "");

    w.ok("launch -y -c away");
    w.ok("stop -y away");
    other.ok("status -r");
    other.ok("start -y away");
    let hidden = crate::mishap::Hidden::new(&w.local("home/.towline/allocations"));
    w.tow("down -y away", &[]).exits(1).says("another computer");
    drop(hidden);
    w.ok("down -y away");
    assert_eq!((w.squeue("%i"), w.json("status")), (String::new(), json!([])));
}

#[test]
fn a_job_that_another_computer_retried_is_followed() {
    let w = World::sandbox();
    let other = w.second_computer();
    w.tow("jobs launch -y", &["[ ! -e seen ] || sleep 600; touch seen; false"]).exits(100);
    other.ok("status -r");
    w.ok("jobs retry -y 1");
    other.ok("jobs cancel -y -a").says("Cancelled job 1");
    assert_eq!(w.squeue("%T"), "");
    w.tow("jobs wait 1", &[]);
    other.ok("jobs retry -y --cancelled 1");
    eventually(|| w.json("jobs queue -r")[0]["status"] == "RUNNING");
}

#[test]
fn starting_an_allocation_whose_files_are_gone_says_so() {
    let w = World::sandbox();
    w.ok("launch -y -c dev true");
    w.ok("stop -y dev");
    w.ssh("rm -r ~/.towline/allocations");
    w.ok("start -y dev").says("the files of dev are not on");
}

#[test]
fn a_launch_that_retries_in_the_background_is_listed_and_can_be_ended() {
    let w = World::sandbox();
    let script = "mkdir ~/once 2>/dev/null && exec $real --begin=now+600 \"$@\"; echo >>~/refusals; echo 'sbatch: error: not now' >&2; exit 1";
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}{script}"));
    let refusals = || fs::read(w.local("home/refusals")).unwrap_or_default().len();
    w.ok("launch -y --async -r -c dev --config slurm.provision_timeout=1 true");
    eventually(|| refusals() >= 2);
    eventually(|| {
        w.json("status")[0]["last_event"]
            .as_str()
            .is_some_and(|event| event.contains("goes on trying"))
    });
    assert_eq!(w.states("dev"), ["PENDING"]);
    w.ok("launch --dryrun -c dev true");
    w.ok("cancel -y dev 1").says("Cancelled job 1");
    let so_far = refusals();
    eventually(|| refusals() > so_far + 1);
    assert_eq!(w.states("dev"), ["CANCELLED"]);
    w.ok("down -y dev").says("Released dev");
    // Were it still trying, it would take the name back as soon as it could.
    w.wrap("sbatch", "exec $real \"$@\"");
    w.ok("launch -y -c other sleep 5");
    assert_eq!((w.json("status").as_array().unwrap().len(), w.squeue("%T")), (1, "RUNNING".into()));
}

#[test]
fn a_sync_that_overlaps_a_start_keeps_the_live_record() {
    let w = World::sandbox();
    w.wrap("tar", "[[ ! -e ~/slow ]] || { touch ~/sending; while [[ -e ~/slow ]]; do sleep 0.1; done; }; exec $real \"$@\"");
    w.ok("launch -y -c dev");
    w.ok("stop -y dev");
    w.write("code/data", "sent");
    put(&w.local("home/slow"), "");
    std::thread::scope(|scope| {
        scope.spawn(|| w.ok("sync dev --workdir code"));
        eventually(|| w.local("home/sending").exists());
        w.ok("start -y dev");
        fs::remove_file(w.local("home/slow")).unwrap();
    });
    w.kill_daemon();
    eventually(|| w.json("status")[0]["status"] != "INIT");
    assert_eq!(w.json("status")[0]["status"], "UP");
    w.write("code/data", "later");
    assert_eq!(w.ok("exec dev --sync cat data").lines(), ["later"]);
}

#[test]
fn two_sites_files_may_give_one_name_to_different_clusters() {
    let (w, sites) = (World::bare(), [World::sandbox(), World::sandbox()]);
    for site in &sites {
        let mut command = w.command(TOW);
        command.env("TOW_SLURM_CONFIG", site.local("ssh_config"));
        finish(command.args("jobs launch -y -d sleep 600".split(' ')), "").exits(0);
    }
    eventually(|| column(&w, "-r", "status") == ["RUNNING"; 2]);
    w.ok("jobs cancel -y 1");
    assert_eq!((sites[0].squeue("%T"), sites[1].squeue("%T")), (String::new(), "RUNNING".into()));
    assert_eq!(column(&w, "-r", "status"), ["CANCELLED", "RUNNING"]);
}

/// A record that no tow writes stands for a bug.
#[test]
fn a_daemon_that_cannot_write_its_log_works_on() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    w.kill_daemon();
    let log = w.home.join(".towline/state/daemon.log");
    fs::remove_file(&log).unwrap();
    std::os::unix::fs::symlink("/dev/full", &log).unwrap();
    w.ok("status");
    // The daemon has it open by now, and the report of a failure would read it for ever.
    fs::remove_file(log).unwrap();
    assert_eq!(w.ok("launch -y -c other echo hi").lines(), ["hi"]);
    w.ok("down -ay");
    assert_eq!(w.squeue("%T"), "");
}

#[test]
fn a_watcher_goes_on_after_a_bug() {
    let w = World::sandbox();
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}[[ -e ~/room ]] && exec $real \"$@\"; echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"));
    w.ok("jobs launch -y -d --num-jobs 2 true");
    w.ok("api stop");
    let set_task = |task: u32| {
        w.database()
            .execute("UPDATE runs SET record = json_set(record, '$.task', ?)", [task])
            .unwrap()
    };
    set_task(5);
    w.ok("jobs queue -r").says("hit a bug");
    put(&w.local("home/room"), "");
    set_task(0);
    w.ok("jobs queue -r");
    w.ok("jobs wait 1-2");
}

#[test]
fn a_match_exec_that_hangs_holds_up_nothing_else_and_is_ended() {
    let w = World::bare();
    put(
        &w.home.join(".slurm/config"),
        "Host a\nMatch exec \"echo $$ >>started; exec sleep 600\"\n  Port 1\n",
    );
    let started = || fs::read_to_string(w.home.join("started")).unwrap_or_default();
    std::thread::scope(|scope| {
        let hanging: Vec<_> = (0..3).map(|_| scope.spawn(|| w.tow("gpus list", &[]))).collect();
        eventually(|| started().lines().count() == 3);
        w.ok("status");
        assert!(hanging.iter().all(|command| !command.is_finished()));
        for command in hanging {
            command
                .join()
                .unwrap()
                .exits(1)
                .says("config:2: the `Match exec` command did not end within 10 s");
        }
    });
    eventually(|| started().lines().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
}

#[test]
fn a_sweep_with_jobs_to_come_is_not_winding_down() {
    let w = World::sandbox();
    // The wrapper keeps the first job in Slurm after its end, as a slow epilog does.
    w.wrap("squeue", "$real \"$@\" | sed 's/|COMPLETED|/|COMPLETING|/'");
    w.wrap(
        "sbatch",
        &format!(
            "{REAL_TEST_ONLY}id=$($real --hold \"$@\") && scontrol release ${{id}}_0 && echo $id"
        ),
    );
    w.ok("jobs launch -y -d --num-jobs 3 true");
    eventually(|| column(&w, "", "status") == ["WINDING_DOWN", "PENDING", "PENDING"]);
    assert!(!w.ok("jobs queue").says("PENDING").stdout.contains("WINDING_DOWN"));
}

#[test]
fn a_retry_takes_new_values_and_logs_show_every_job_named() {
    let w = World::sandbox();
    w.write("envs/x", "F=old");
    let script = "echo $N $A $F ${#LATE_TOKEN}; [ $A = new ]";
    w.tow("jobs launch -y -n grid --env A=old --env-files envs/* --sweep N=1,2,3", &[script])
        .exits(100);
    w.write("envs/x", "F=edited\nOTHER=1");
    w.ok("jobs retry -y 2 --env A=new --env N=20 --secret LATE_TOKEN=abc --env-files envs/*")
        .says("OTHER; --env sets them");
    w.ok("jobs wait 2");
    w.ok("jobs retry -y 3 --secret LATE_TOKEN=abc");
    let all = w
        .tow("jobs logs 1-3", &[])
        .exits(100)
        .says("3 jobs: 1 succeeded, 2 failed")
        .says("(grid #2, pid=");
    assert_eq!(
        all.lines(),
        ["1 old old 0", "2 old old 0", "20 new edited 3", "3 old old 0", "3 old old 3"]
    );
    let retried = &jobs(&w, "2")[0];
    assert_eq!(
        (&retried["label"], &retried["parameters"]),
        (&json!("envs/x N=20"), &json!({"N": "20", "F": "edited", "A": "new"}))
    );
    assert_eq!(w.tow("jobs logs", &[]).says("`tow jobs logs 1-3` shows all").lines().len(), 2);
    assert_eq!(w.ssh("find ~/.towline -name 'secrets-*'").stdout, "");
}

#[test]
fn watchers_go_on_after_a_bug() {
    let w = Production::start("");
    let bugs = w.home.join("bugs");
    w.ok("api stop");
    finish(w.command(TOW).args(["api", "start"]).env("TOW_TEST_BUGS", &bugs), "").exits(0);
    w.ok(&format!("launch -y -d -c dev {HELD} true"));
    w.ok(&format!("jobs launch -y -d {HELD} true"));
    ["allocation-watcher", "site-watcher"].iter().for_each(|name| put(&bugs.join(name), ""));
    eventually(|| fs::read_dir(&bugs).unwrap().count() == 0);
    w.release_all();
    eventually(|| w.json("status")[0]["status"] == "UP");
    eventually(|| column(&w, "", "status") == ["SUCCEEDED"]);
    w.ok("down -y dev");
    assert_eq!(w.squeue("%i"), "");
}

/// A preloaded library stands in for a kernel that gives no secure random numbers.
#[test]
fn no_key_is_made_without_randomness() {
    let w = World::bare();
    w.write(
        "none.c",
        "#include <errno.h>\n#include <sys/syscall.h>\n#include <unistd.h>\n\
         ssize_t getrandom(void *to, size_t size, unsigned flags) {\n\
         if (flags || !size) return syscall(SYS_getrandom, to, size, flags);\nerrno = EIO; return -1; }",
    );
    finish(w.command("cc").args(["-shared", "-fPIC", "-o", "none.so", "none.c"]), "").exits(0);
    let mut up = w.command(TOW);
    up.args(["local", "up"]).env("LD_PRELOAD", w.project("none.so"));
    assert_ne!(finish(&mut up, "").code, 0);
    assert!(!w.local("run/munge.key").exists());
}

#[test]
fn a_job_keeps_its_number_through_the_tries_of_a_name_that_has_files() {
    let w = World::sandbox();
    w.ok("launch -y -c dev true");
    w.ok("stop -y dev");
    let script = "! mkdir ~/once 2>/dev/null || set -- --begin=now+600 \"$@\"; exec $real \"$@\"";
    w.wrap("sbatch", &format!("{REAL_TEST_ONLY}{script}"));
    w.ok("launch -y --async -r -c dev --config slurm.provision_timeout=1 echo again");
    assert_eq!(w.ok("logs dev 2").lines(), ["again"]);
    assert_eq!(w.states("dev"), ["SUCCEEDED"; 2]);
    let other = w.second_computer();
    other.ok("status -r");
    assert_eq!(other.ok("logs dev 2").lines(), ["again"]);
}

/// Nodes that share a munged all show it the same credential, and a complaint of that can crash slurmd.
#[test]
fn a_sandbox_takes_one_credential_from_each_of_its_nodes() {
    for w in [&World::sandbox(), &*Production::start("")] {
        w.ssh(
            "socket=$(scontrol show config | grep -o '/[^ ,]*munge.sock' | tail -n 1) && munge -nS $socket >shown &&
             unmunge -S $socket <shown && unmunge -S $socket <shown",
        )
        .exits(0);
    }
}
