//! Shared storage that cannot be read or written for a while, is out of inodes, or is purged.

use std::fs;
use std::path::PathBuf;

use crate::gateway::sh;
use crate::managed::{column, jobs};
use crate::mishap::{Hidden, use_up_inodes};
use crate::world::{HELD, World, eventually, finish, put};

/// Slurm forgets a job 2 s after its end.
fn forgetful() -> World {
    World::sandbox_with(&[(
        "TOW_TEST_SLURM_CONF",
        "MinJobAge=2\nSchedulerParameters=sched_interval=1,batch_sched_delay=0",
    )])
}

fn wait_until_forgotten(w: &World) {
    eventually(|| w.ssh("squeue -h -t all").exits(0).stdout.is_empty());
}

/// A script that waits for the file `go`, leaves a line in `ledger`, and exits with `$CODE`.
fn gated(w: &World) -> String {
    format!(
        "until [ -e {0}/go ]; do sleep 0.1; done; echo ran >>{0}/ledger; exit ${{CODE:-0}}",
        w.home.display()
    )
}

fn launch_dir(w: &World) -> PathBuf {
    PathBuf::from(&column(w, "1", "workdir")[0]).ancestors().nth(3).unwrap().into()
}

#[test]
fn a_job_keeps_its_state_while_its_directory_cannot_be_read() {
    let w = forgetful();
    w.run("jobs launch -y -d --sweep CODE=0,3", &gated(&w));
    eventually(|| column(&w, "", "status") == ["RUNNING"; 2]);
    let dir = launch_dir(&w);
    w.ok("api stop");
    put(&w.home.join("go"), "");
    wait_until_forgotten(&w);

    let hidden = Hidden::new(&dir);
    w.ok("jobs queue -r").says("showing what was last known").says("cannot read");
    assert_eq!(column(&w, "-r", "status"), ["RUNNING"; 2]);
    assert!(column(&w, "", "details")[0].starts_with("unconfirmed"));
    w.ok("jobs retry -y 1-2").says("nothing to retry");
    w.ok("jobs launch -y true");
    let other = w.second_computer();
    drop((hidden, other.ok("status -r")));
    fs::rename(&dir, w.home.join("away")).unwrap();
    w.ok("jobs queue -r").says("has vanished");
    assert_eq!(column(&w, "1-2", "status"), ["RUNNING"; 2]);
    fs::rename(w.home.join("away"), &dir).unwrap();
    assert_eq!(column(&w, "1-2 -r", "status"), ["SUCCEEDED", "FAILED"]);

    // As the first release recorded it after such an outage.
    let misrecord = || {
        let change = "UPDATE runs SET state = 'FAILED_CONTROLLER', record = json_set(record, '$.state', 'FAILED_CONTROLLER', '$.reason', 'unknown') WHERE job = 1";
        w.database().execute(change, []).unwrap();
    };
    misrecord();
    let hidden = Hidden::new(&dir.join("states"));
    w.tow("jobs retry -y 1", &[]).exits(1).says("cannot read");
    other.ok("status -r").says("Found 2 managed jobs");
    drop(hidden);
    w.ok("jobs retry -y 1").says("nothing to retry");
    misrecord();
    assert_eq!(column(&w, "1 -r", "status"), ["SUCCEEDED"]);
    assert_eq!(fs::read_to_string(w.home.join("ledger")).unwrap(), "ran\n".repeat(2));
}

#[test]
fn a_job_that_cannot_store_its_end_is_still_reported_as_it_ended() {
    let w = forgetful();
    w.run("jobs launch -y -d --sweep CODE=0,3", &gated(&w));
    eventually(|| column(&w, "", "status") == ["RUNNING"; 2]);
    let hidden = Hidden::new(&launch_dir(&w).join("states"));
    w.ok("api stop");
    put(&w.home.join("go"), "");
    wait_until_forgotten(&w);
    drop(hidden);
    w.tow("jobs wait 1-2", &[]).exits(100);
    assert_eq!(
        [column(&w, "", "status"), column(&w, "", "exit_code")],
        [["SUCCEEDED", "FAILED"], ["0", "3"]]
    );
}

/// A small tmpfs stands for the quota, so this needs root.
#[test]
fn a_job_ends_rightly_with_no_inode_left() {
    let w = forgetful();
    let disk = w.local("home/.towline");
    let Some(_mounted) = w.mount(&["-t", "tmpfs", "-o", "nr_inodes=500", "test"], &disk) else {
        return;
    };
    w.run("jobs launch -y -d --sweep CODE=0,3", &gated(&w));
    eventually(|| column(&w, "", "status") == ["RUNNING"; 2]);
    let states = launch_dir(&w).join("states");
    w.ok("api stop");
    use_up_inodes(&disk.join("filler"));
    put(&w.home.join("go"), "");
    wait_until_forgotten(&w);
    assert_eq!(finish(w.command("ls").arg(states), "").stdout.matches("RUNNING").count(), 0);
    assert_eq!(column(&w, "-r", "status"), ["SUCCEEDED", "FAILED"]);
}

#[test]
fn waiting_jobs_outlast_an_outage_and_an_end_waits_for_the_journal() {
    let w = World::sandbox();
    w.run("launch -y -d -c dev --gpus H100:1", &gated(&w));
    w.ok("exec dev -d --gpus H100:1 echo second");
    w.ok("exec dev -d --gpus H100:1 echo third");
    eventually(|| w.states("dev") == ["RUNNING", "PENDING", "PENDING"]);
    let hold = w.workdir("dev").join("../../hold-1").canonicalize().unwrap();
    let hidden = Hidden::new(&hold);
    put(&w.home.join("go"), "");
    // A new daemon finds the runner without the journal, too.
    w.ok("api stop");
    eventually(|| w.states("dev")[0] == "SUCCEEDED");
    assert_eq!(w.states("dev")[1..], ["PENDING"; 2]);
    w.tow("logs dev 1", &[]).exits(1).says("cannot read the job's log");
    drop(hidden);
    assert_eq!(w.ok("logs dev 3").lines(), ["third"]);
    eventually(|| fs::read_to_string(hold.join("events")).unwrap().contains("job 1 SUCCEEDED"));

    fs::remove_file(w.home.join("go")).unwrap();
    w.run("exec dev -d", &gated(&w));
    w.ok("api stop");
    put(&w.home.join("go"), "");
    eventually(|| fs::read_to_string(hold.join("events")).unwrap().contains("job 4 SUCCEEDED"));
    w.ssh("scancel -u $(id -u)").exits(0);
    eventually(|| w.squeue("%i").is_empty());
    let hidden = Hidden::new(&hold);
    eventually(|| {
        w.json("status")[0]["unconfirmed"].as_str().is_some_and(|why| why.contains("cannot read"))
    });
    w.second_computer().ok("status -r").says("is passed over");
    drop(hidden);
    eventually(|| w.json("status")[0]["status"] == "STOPPED");
    assert_eq!(w.states("dev"), ["SUCCEEDED"; 4]);
}

#[test]
fn a_live_allocation_works_on_after_a_purge() {
    let w = World::sandbox();
    w.write("data", "sent\n");
    w.run("launch -y -c dev --workdir . -i 30", "python -c pass");
    w.ssh("find ~/.towline -type f -delete; find ~/.towline -mindepth 1 -type d -empty -delete")
        .exits(0);
    w.ok("api stop");
    let script = "cat data; python -c 'import sys; print(sys.prefix != sys.base_prefix)'";
    assert_eq!(w.run("exec dev --sync", script).lines(), ["sent", "True"]);
    assert_eq!(sh(&w, "ssh dev echo in").stdout, "in\n");
    let other = w.second_computer();
    other.ok("status -r").says("Found dev");
    assert_eq!(
        (other.states("dev"), other.json("status")[0]["autostop"].clone()),
        (vec!["SUCCEEDED".into(); 2], 30.into())
    );
    // A purge by time of access takes what is seldom used, perhaps in the middle of a job.
    w.run("exec dev", "cd \"$TOW_TOOLS\" && rm own-gpus && srun true");
    for name in ["own-gpus", "uvx", "salloc", "sky_templates/ray/stop_cluster"] {
        w.run("exec dev", &format!("rm \"$TOW_TOOLS/{name}\""));
        w.run("exec dev", &format!("test -x \"$TOW_TOOLS/{name}\""));
    }
}

#[test]
fn no_job_runs_on_a_snapshot_that_has_changed() {
    let w = World::sandbox();
    ["code/a", "code/b", "set/x"].iter().for_each(|name| w.write(name, "pristine\n"));
    let mount = w.home.join("shown");
    w.write(
        "task.yaml",
        format!("workdir: code\nfile_mounts: {{{0}: set}}\nrun: cat a b {0}/*", mount.display()),
    );
    let is_sent_anew = || {
        let ran = w.ok("jobs launch -y task.yaml");
        assert_eq!(ran.lines(), ["pristine"; 3]);
        ran.stderr.contains("Sent")
    };
    assert_eq!([is_sent_anew(), is_sent_anew()], [true, false]);
    for change in [
        "rm home/sky_workdir/a",
        "x=$(find mounts -name x); cp -p $x ~/x; chmod u+w $x; echo modified >$x; touch -r ~/x $x",
        "touch $(find mounts -name shown)/y",
    ] {
        w.ssh(&format!("cd ~/.towline/snapshots && cd $(ls -t | head -n 1) && {change}")).exits(0);
        assert!(is_sent_anew(), "{change}");
    }

    std::os::unix::fs::symlink("a", w.project("code/link")).unwrap();
    for (change, name) in [("rm", "b"), ("rm", "link"), ("touch", "added")] {
        let id = w.ok(&format!("jobs launch -y -d task.yaml {HELD}")).stdout;
        let newest = "cd ~/.towline/snapshots && cd $(ls -t | head -n 1)";
        w.ssh(&format!("{newest} && {change} home/sky_workdir/{name}")).exits(0);
        w.release_all();
        let words = format!("launch again: home/sky_workdir/{name}");
        w.tow(&format!("jobs logs {id}"), &[]).exits(100).says(&words);
        assert_eq!(jobs(&w, &id)[0]["status"], "FAILED_PRECHECKS");
    }
}

/// A wrapper around find stands in for a purge that strikes between the upload and its seal.
#[test]
fn a_snapshot_that_lost_a_file_before_its_seal_runs_no_job() {
    let w = crate::production::Production::start("");
    ["code/a", "code/-b c", "set/x"].iter().for_each(|name| w.write(name, "whole\n"));
    w.write("task.yaml", "workdir: code\nfile_mounts: {~/set: set}\nrun: cat ./* ~/set/x");
    w.wrap(
        "find",
        "[[ $* != *manifest* ]] || $real . -name \"$(<~/purged)\" -delete; $real \"$@\"",
    );
    for name in ["a", "-b c", "x"] {
        put(&w.local("home/purged"), name);
        w.tow("jobs launch -y task.yaml", &[]).exits(1).says("vanished");
        assert_eq!(fs::read_dir(w.local("home/.towline/snapshots")).unwrap().count(), 0);
    }
    w.ssh("cd && git init -q repo && cd repo && echo whole >x && git add x && git -c user.name=a -c user.email=a@a commit -qm x").exits(0);
    w.write(
        "git.yaml",
        format!("workdir: {{url: 'file://{}'}}\nrun: ls", w.local("home/repo").display()),
    );
    w.tow("jobs launch -y git.yaml", &[]).exits(1).says("vanished");
    put(&w.local("home/purged"), "nothing");
    assert_eq!(w.ok("jobs launch -y task.yaml").lines(), ["whole"; 3]);
}

#[test]
fn a_retry_after_a_purge_has_its_parameters_and_its_earlier_tasks() {
    let w = World::sandbox();
    let check = format!("echo $N; test -e {}/mended", w.home.display());
    w.tow("jobs launch -y --sweep N=7,8", &[&check]).exits(100);
    w.write("flow.yaml", format!("name: flow\n---\nrun: 'true'\n---\nrun: {check}"));
    w.tow("jobs launch -y flow.yaml", &[]).exits(100);
    w.ssh("cd ~/.towline/jobs && rm */members.sh */states/* */batch-* */slurm/*").exits(0);
    put(&w.home.join("mended"), "");
    w.ok("jobs retry -y 2-3");
    w.ok("jobs wait 2-3");
    assert_eq!(w.ok("jobs logs 2").lines(), ["8", "8"]);
}
