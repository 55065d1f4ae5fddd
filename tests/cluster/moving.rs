//! Commands that meet a launch in the queue, or between two tries.

use std::fs;

use serde_json::Value;

use crate::world::{World, eventually, put};

const LAUNCH: &str = "launch -y -c dev --retry-until-up --config slurm.provision_timeout=3";

/// Its first job stays queued. After that it refuses all, until it is opened.
fn closing_site() -> World {
    let w = World::sandbox();
    w.wrap(
        "sbatch",
        "[[ ! -e ~/open ]] || exec $real \"$@\"\n\
         [[ ! -e ~/closed ]] || { echo 'sbatch: error: not now' >&2; exit 1; }\n\
         [[ $* == *test-only* ]] || { : >~/closed; set -- --begin=now+600 \"$@\"; }\n\
         exec $real \"$@\"",
    );
    w
}

fn open(w: &World) {
    put(&w.local("home/open"), "");
}

fn status(w: &World) -> Value {
    w.json("status dev")[0].take()
}

fn wait_for_the_pause(w: &World) {
    eventually(|| status(w)["last_event"].to_string().contains("goes on trying"));
}

#[test]
fn what_was_asked_for_in_the_queue_goes_along_to_the_next_try() {
    let w = closing_site();
    w.write("first", "");
    w.run(&format!("{LAUNCH} --async --workdir . -i 5 --ports 8122"), "ls");
    let submitted_at = w.json("queue dev")["dev"][0]["submitted_at"].take();
    w.ok("forward dev 8123");
    w.ok("forward dev --remove 8122");
    w.ok("autostop dev -i 7 --down");
    wait_for_the_pause(&w);
    w.write("second", "");
    w.ok("sync dev");
    w.ok("forward dev 8124");
    open(&w);
    assert_eq!(w.ok("logs dev 1").lines(), ["first", "second"]);
    let up = status(&w);
    assert!(up["autostop"] == 7 && up["to_down"] == true, "{up}");
    let ports = up["ports"].as_array().unwrap().iter().map(|own| &own["remote"]);
    assert_eq!(Vec::from_iter(ports), [8123, 8124]);
    let on_cluster = w.workdir("dev").join("../../hold-1/autostop");
    assert!(fs::read_to_string(on_cluster).unwrap().starts_with("7 "));
    assert_eq!(w.json("queue dev")["dev"][0]["submitted_at"], submitted_at);
}

#[test]
fn autostop_start_and_launch_join_a_launch_that_is_between_two_tries() {
    let w = closing_site();
    w.run(&format!("{LAUNCH} --async -i 5"), "echo one");
    wait_for_the_pause(&w);
    w.ok("autostop --all --cancel").says("does not end when idle");
    // The wish is stored with the launch.
    w.kill_daemon();
    w.ok("launch --dryrun -c dev true").says("Reusing dev");
    let said = w.home.join("said");
    let joining = |line: &str| {
        let script = format!("{} {line} 2>>{}", crate::world::TOW, said.display());
        crate::world::finish(&mut w.command("sh"), &script)
    };
    let has_said = |words| fs::read_to_string(&said).is_ok_and(|text| text.contains(words));
    std::thread::scope(|scope| {
        let start = scope.spawn(|| joining("start -y dev"));
        let launch = scope.spawn(|| joining("launch -y -c dev echo two"));
        eventually(|| has_said("is queued for them") && has_said("Waiting for an earlier launch"));
        open(&w);
        start.join().unwrap().exits(0);
        assert_eq!(launch.join().unwrap().exits(0).lines(), ["two"]);
    });
    assert_eq!(w.ok("logs dev 1").lines(), ["one"]);
    assert_eq!(status(&w)["autostop"], -1);
}

#[test]
fn stop_and_down_between_two_tries_cancel_the_job() {
    for (command, cause) in [("stop", "it was stopped"), ("down", "")] {
        let w = closing_site();
        w.ok(&format!("{LAUNCH} --async true"));
        wait_for_the_pause(&w);
        w.ok(&format!("{command} -y dev"));
        w.tow("logs dev 1", &[]).exits(103);
        w.ok("status").says(cause);
    }
}

#[test]
fn a_launch_in_the_foreground_returns_when_its_job_is_cancelled() {
    let w = closing_site();
    std::thread::scope(|scope| {
        let launch = scope.spawn(|| w.tow(LAUNCH, &["true"]));
        eventually(|| w.json("status")[0]["name"] == "dev");
        wait_for_the_pause(&w);
        w.ok("cancel -y dev 1");
        launch.join().unwrap().exits(103);
    });
    open(&w);
    w.ok("exec dev true");
    assert!(!w.tow("logs dev 1", &[]).exits(103).stderr.contains("purged"));
}

#[test]
fn a_job_that_is_added_in_the_queue_ends_the_retries_with_a_notice() {
    let w = closing_site();
    w.ok(&format!("{LAUNCH} --config slurm.provision_timeout=8 --async true"));
    w.ok("exec dev -d true").says("or try again");
    w.tow("logs dev 2", &[]).exits(100).says("provision_timeout").says("tow down dev");
}

#[test]
fn a_closed_partition_and_a_missing_workdir_are_waited_out() {
    let w = closing_site();
    w.write("code/data", "sent\n");
    w.run(&format!("{LAUNCH} --async --workdir code"), "cat data");
    w.ssh("scontrol update partition=gpu state=drain").exits(0);
    fs::rename(w.project("code"), w.project("away")).unwrap();
    wait_for_the_pause(&w);
    // What it could never run is still refused at once.
    w.tow("launch -y --retry-until-up --gpus H200 true", &[]).exits(1).says("has H100");
    w.wrap("sinfo", "echo >>~/surveys; exec $real \"$@\"");
    let wait_for_two_rounds = || {
        let surveys = || fs::read(w.local("home/surveys")).unwrap_or_default().len();
        let before = surveys();
        eventually(|| surveys() >= before + 2 || w.states("dev") != ["PENDING"]);
    };
    wait_for_two_rounds();
    open(&w);
    w.ssh("scontrol update partition=gpu state=up").exits(0);
    wait_for_two_rounds();
    fs::rename(w.project("away"), w.project("code")).unwrap();
    assert_eq!(w.ok("logs dev 1").lines(), ["sent"]);
}
