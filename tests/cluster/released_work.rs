//! What each release stored, on the computer and on the cluster, opens whole and goes on.
//!
//! `TOW_TEST_RECORD=NAME scripts/test release` records this commit as `fixtures/releases/NAME`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::gateway::sh;
use crate::managed::column;
use crate::world::{World, eventually, finish, put};

/// Stands for the test's own home in the fixtures.
const HOME: &str = "/home/me";
const CLUSTER: &str = "home/.towline";
/// git keeps no empty directory, so a file of this name stands for one.
const EMPTY: &str = ".empty";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/releases")
}

pub fn releases() -> Vec<PathBuf> {
    fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub fn recording() -> Option<PathBuf> {
    let release = fixtures().join(std::env::var_os("TOW_TEST_RECORD")?);
    fs::create_dir_all(&release).unwrap();
    Some(release)
}

/// Copies text files with one home replaced by another. Links are left out: jobs make them again.
fn copy(from: &Path, to: &Path, homes: (&str, &str)) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (kind, target) = (entry.file_type().unwrap(), to.join(entry.file_name()));
        if kind.is_dir() {
            copy(&entry.path(), &target, homes);
        } else if kind.is_file() && entry.file_name() != EMPTY {
            put(&target, fs::read_to_string(entry.path()).unwrap().replace(homes.0, homes.1));
            fs::set_permissions(&target, entry.metadata().unwrap().permissions()).unwrap();
        }
    }
    if homes.1 == HOME && fs::read_dir(to).unwrap().next().is_none() {
        put(&to.join(EMPTY), "");
    }
}

fn record(release: &Path) {
    let w = World::sandbox();
    w.write("code/data", "sent\n");
    w.run("launch -y -d -c live --gpus H100:1 --workdir code -i 90 --env LR=0.1", "cat data");
    w.ok("logs live");
    w.run("launch -y -c paused --workdir code", "echo kept | tee result");
    w.ok("stop -y paused");
    let script =
        "echo $CODE $(cat data) | tee result; [ -e ../../../../../../mended ] || exit $CODE";
    w.tow("jobs launch -y -n grid --workdir code --sweep CODE=0,3", &[script]).exits(100);
    w.write(
        "flow.yaml",
        "name: flow\n---\nname: make\nrun: echo made >out\n---\nname: use\nrun: test -e ../../../../../../mended && cat out",
    );
    w.tow("jobs launch -y flow.yaml", &[]).exits(100);
    w.ok("api stop");
    let homes = (w.home.to_str().unwrap(), HOME);
    copy(&w.local(CLUSTER), &release.join("cluster"), homes);
    let dump = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); print(*db.iterdump(), sep='\\n'); \
        print('PRAGMA user_version = %d;' % db.execute('PRAGMA user_version').fetchone())";
    let database = w.home.join(".towline/state/state.db");
    let sql = finish(w.command("python3").args(["-c", dump]).arg(database), "").exits(0).stdout;
    put(&release.join("state.sql"), sql.replace(homes.0, homes.1));
}

/// A sandbox that holds the release's files, and runs its batch script under the recorded job id.
fn restore(release: &Path) -> World {
    let mut allocations = fs::read_dir(release.join("cluster/allocations")).unwrap();
    let live = allocations
        .find_map(|entry| {
            entry.ok()?.file_name().into_string().ok().filter(|id| id.starts_with("live-"))
        })
        .unwrap();
    let hold = format!("allocations/{live}/hold-1");
    let id = fs::read_to_string(release.join("cluster").join(&hold).join("slurm-job-id")).unwrap();
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", &format!("FirstJobId={id}"))]);
    let home = w.home.to_str().unwrap();
    copy(&release.join("cluster"), &w.local(CLUSTER), (HOME, home));
    let database = w.home.join(".towline/state/state.db");
    put(&database, "");
    let sql = fs::read_to_string(release.join("state.sql")).unwrap().replace(HOME, home);
    rusqlite::Connection::open(database).unwrap().execute_batch(&sql).unwrap();
    // The script takes this for a requeue, and so leaves the recorded job as it ended.
    let submit = format!(
        "cd ~/.towline/{hold} && SLURM_RESTART_COUNT=1 sbatch --parsable --output=slurm.log batch.sh"
    );
    assert_eq!(w.ssh(&submit).exits(0).stdout, id);
    eventually(|| w.squeue("%T") == "RUNNING");
    w
}

fn shows_the_recorded_work(w: &World) {
    let state = |name| w.json(&format!("status {name}"))[0]["status"].clone();
    eventually(|| state("live") == "UP" && state("paused") == "STOPPED");
    assert_eq!(w.json("status live")[0]["autostop"], 90);
    assert_eq!(w.ok("logs live 1").lines(), ["sent"]);
    assert_eq!(w.ok("logs paused 1").lines(), ["kept"]);
    assert_eq!(column(w, "grid", "label"), ["CODE=0", "CODE=3"]);
    assert_eq!(column(w, "grid", "status"), ["SUCCEEDED", "FAILED"]);
    assert_eq!(column(w, "flow", "status"), ["SUCCEEDED", "FAILED"]);
}

#[test]
fn the_work_of_each_release_opens_whole_and_goes_on() {
    recording().inspect(|release| record(release));
    for release in releases() {
        let w = restore(&release);
        shows_the_recorded_work(&w);
        let other = w.second_computer();
        other.ok("status --refresh");
        shows_the_recorded_work(&other);

        w.write("code/more", "later\n");
        w.ok("sync live");
        let seen = w.run("exec live --gpus H100:1", "cat data more; echo $CUDA_VISIBLE_DEVICES");
        assert_eq!(seen.lines(), ["sent", "later", "0"]);
        w.ok("launch -y -c live");
        assert_eq!(sh(&w, "ssh live 'echo $LR'").exits(0).stdout, "0.1\n");
        w.ok("start -y paused --time 3h");
        assert_eq!(w.ok("exec paused cat result").lines(), ["kept"]);

        put(&w.local("home/mended"), "");
        if release.ends_with("304554e") {
            w.tow("jobs retry -y grid --workdir code", &[]).exits(1).says("an older tow");
        }
        w.ok("jobs retry -y grid --time 45m --memory 1").says("45:00");
        w.ok("jobs retry -y flow");
        w.ok("jobs wait 1-3");
        assert_eq!(w.ok("jobs logs 2").lines(), ["3 sent"; 2]);
        assert_eq!(w.ok("jobs logs 3 use").lines(), ["made"]);
        w.ok("jobs gather 1 result got");
        assert_eq!(fs::read_to_string(w.project("got/result")).unwrap(), "0 sent\n");

        w.ok("down -y live paused");
        assert_eq!(w.squeue("%i"), "");
        w.ok("clean -y");
        assert_eq!(w.ssh("find ~/.towline -type f").stdout, "");
    }
}
