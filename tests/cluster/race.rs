//! `--race`, on two real clusters. Each entry is on hold until a test lets it start.

use std::fs;

use crate::managed::column;
use crate::two_sites::{Pair, pair};
use crate::world::{HELD, World, eventually, put};

/// Adds the site's name to a file that both sites can write.
fn note(w: &World) -> String {
    format!("cat data; echo $KEY $SKYPILOT_CLUSTER_INFO >>{}", w.project("ledger").display())
}

/// The sites on which a task has run since the last call.
fn ran_on(w: &World) -> Vec<&'static str> {
    let ledger = fs::read_to_string(w.project("ledger")).unwrap_or_default();
    w.write("ledger", "");
    ledger.lines().map(|line| if line.contains("\"one\"") { "one" } else { "two" }).collect()
}

fn is_bare(site: &World) -> bool {
    let count =
        |name| fs::read_dir(site.local("home/.towline").join(name)).into_iter().flatten().count();
    site.squeue("%i").is_empty() && count("allocations") + count("jobs") == 0
}

#[test]
fn the_first_site_to_start_runs_it_and_the_others_keep_nothing() {
    let Pair { w, one, two } = pair("");
    w.write("code/data", "sent\n");
    let flags = format!("-yd --race --cpus 1 --workdir code --secret KEY=hunter2 {HELD}");
    w.run(&format!("launch -c dev {flags}"), &note(&w))
        .says("queued on one as Slurm job")
        .says("on hold")
        .says("the first site to start it");
    w.ok("status").says("Slurm (racing)");
    w.ok("clean --dryrun --runs dev").says("nothing to clean");
    assert_eq!(
        w.json("status -r").as_array().map(|all| (all.len(), &all[0]["status"])),
        Some((1, &"INIT".into()))
    );
    w.ok("autostop dev -i 9");
    w.run(&format!("jobs launch {flags}"), &note(&w)).says("two as Slurm job");
    w.ok("jobs queue -v").says("it races on one, two");
    // A race outlives its daemon.
    w.kill_daemon();
    w.ok("status");
    two.release_all();
    w.ok("logs dev").says("sent");
    w.ok("jobs logs 1").says("sent");
    assert_eq!(ran_on(&w), ["two"; 2]);
    assert_eq!(
        [&w.json("status")[0]["region"], &w.json("status")[0]["autostop"]],
        [&"two".into(), &serde_json::json!(9)]
    );
    eventually(|| is_bare(&one));
    let other = two.second_computer();
    other.ok("status -r").says("dev");
    other.ok("jobs wait 1");
    other.ok("api stop");
    w.ok("down -y dev");
    // What a daemon leaves if it dies between writing an entry and storing the race.
    one.ssh("mkdir -p ~/.towline/allocations/cut-0123abcd/hold-1 && cd ~/.towline/allocations && touch cut-0123abcd/hold-1/record.json.racing && touch -d yesterday cut-* cut-*/*").exits(0);
    w.ok("clean -y cut").says("upload");

    // Slurm cannot wait for a job of another site.
    w.run(&format!("jobs launch -yd --infra slurm/two --cpus 1 {HELD}"), "true");
    w.run("jobs launch -yd --infra slurm/one --cpus 1 --depends-on 2", "true")
        .says("so the daemon does");
    assert_eq!(one.squeue("%i"), "");
    let other = one.second_computer();
    other.ok("status -r");
    other.ok("jobs queue -v").says("held it back for other jobs");
    other.ok("api stop");
    two.release_all();
    w.ok("jobs wait 3");

    w.settings("slurm: {race: true}");
    w.ok(&format!("launch -yd -c gone --cpus 1 {HELD} true"));
    w.ok(&format!("jobs launch -yd --cpus 1 {HELD} true"));
    assert_eq!([one.squeue("%i").lines().count(), two.squeue("%i").lines().count()], [2, 2]);
    w.ok("down -y gone");
    w.ok("jobs cancel -y 4");
    assert_eq!(
        [one.squeue("%i"), two.squeue("%i"), column(&w, "4", "status").concat()],
        ["", "", "CANCELLED"]
    );
    w.ok("jobs launch --dryrun --race --num-jobs 2 true").says("--race changes nothing");
}

#[test]
fn a_task_runs_once_when_both_start_with_no_daemon_or_a_site_is_silent() {
    let Pair { w, one, two } = pair("");
    for site in [&one, &two] {
        let profile = site.local("home/.bash_profile");
        put(
            &profile,
            fs::read_to_string(&profile).unwrap_or_default() + "\nexport TOW_RUNNER_MINUTE=6\n",
        );
    }
    let flags = format!("-yd --race --cpus 1 {HELD}");
    w.run(&format!("jobs launch {flags}"), &note(&w));
    w.kill_daemon();
    for site in [&one, &two] {
        site.release_all();
    }
    for site in [&one, &two] {
        eventually(|| {
            site.squeue("%T %r").replace('_', " ").contains("job requeued in held state")
        });
    }
    assert_eq!(ran_on(&w), [""; 0]);
    w.ok("jobs wait 1");
    assert_eq!((ran_on(&w).len(), column(&w, "1", "recovery_count")), (1, vec!["0".into()]));
    eventually(|| one.squeue("%i").is_empty() && two.squeue("%i").is_empty());

    w.run(&format!("launch -c dev {flags}"), &note(&w));
    let silence = "echo 'Socket timed out on send/recv operation' >&2; exit 1";
    ["squeue", "scancel"].into_iter().for_each(|program| one.wrap(program, silence));
    one.ssh("scontrol release $(/usr/bin/squeue -ho %A)").exits(0);
    two.release_all();
    w.ok("logs dev");
    ["squeue", "scancel"]
        .into_iter()
        .for_each(|program| fs::remove_file(one.local("home/bin").join(program)).unwrap());
    eventually(|| one.squeue("%i").is_empty());
    assert_eq!(ran_on(&w), ["two"]);
}
