//! `jobs retry` on two computers runs a job once.

use std::fs;

use crate::managed::column;
use crate::world::{World, eventually, put};

/// A wrapper keeps the first computer's sbatch waiting, as a slow controller or a limit on jobs would.
#[test]
fn a_retry_that_is_not_yet_submitted_is_one_computers_until_its_claim_is_old() {
    let w = World::sandbox();
    let (other, home) = (w.second_computer(), w.local("home"));
    let script =
        "[ -e failed ] || { : >failed; exit 1; }; echo $SKYPILOT_JOB_RANK >>$TOW_REAL_HOME/ran";
    w.tow("jobs launch -y --num-jobs 2", &[script]).exits(100);
    other.ok("status -r");
    w.wrap(
        "sbatch",
        "! mkdir ~/waiting 2>/dev/null || until [ -e ~/go ]; do sleep 0.1; done; exec $real \"$@\"",
    );
    std::thread::scope(|threads| {
        threads.spawn(|| w.ok("jobs retry -y 1-2").says("Submitted 2 jobs again"));
        eventually(|| home.join("waiting").exists());
        other
            .ok("jobs retry -y 1-2")
            .says("another computer is retrying 2 jobs")
            .says("Nothing was submitted");
        assert_eq!(w.squeue("%j"), "");

        w.ssh("touch -d '11 minutes ago' ~/.towline/jobs/*/retries/0.*").exits(0);
        other.ok("jobs retry -y 1-2").says("is retrying job 2").says("Submitted job 1 again");
        other.ok("jobs wait 1");
        put(&home.join("go"), "");
    });
    eventually(|| column(&w, "-r", "status") == ["SUCCEEDED"; 2]);
    assert_eq!(column(&other, "-r", "slurm_job_id"), column(&w, "", "slurm_job_id"));
    assert_eq!(fs::read_to_string(home.join("ran")).unwrap(), "0\n1\n");
}

/// A wrapper stands for a site that takes no more jobs from the first computer.
#[test]
fn a_job_that_was_found_held_back_is_followed_once_it_is_submitted() {
    let w = World::sandbox();
    let (other, home) = (w.second_computer(), w.local("home"));
    w.wrap("sbatch", "[[ $1 == --test-only || -e ~/room ]] || { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }; exec $real \"$@\"");
    let script = "echo >>$TOW_REAL_HOME/ran; until [ -e $TOW_REAL_HOME/go ]; do sleep 0.1; done";
    w.run("jobs launch -y -d", script).says("held back");
    other.ok("status -r");
    assert_eq!(column(&other, "", "status"), ["FAILED_NO_RESOURCE"]);
    put(&home.join("room"), "");
    w.ok("api stop");
    eventually(|| column(&w, "", "status") == ["RUNNING"]);
    other.ok("jobs retry -y 1").says("that attempt is followed");
    put(&home.join("go"), "");
    other.ok("jobs wait 1");
    assert_eq!(fs::read_to_string(home.join("ran")).unwrap(), "\n");
}

/// The claim is made by hand, as another computer would just before it claims the second task.
#[test]
fn a_pipelines_retry_is_not_shared_between_computers() {
    let w = World::sandbox();
    w.write("steps.yaml", "name: steps\n---\nname: one\nrun: exit 1\n---\nname: two\nrun: 'true'");
    w.tow("jobs launch -y steps.yaml", &[]).exits(100);
    w.ssh("cd ~/.towline/jobs/* && mkdir retries && touch retries/0.0.1").exits(0);
    w.ok("jobs retry -y 1").says("is retrying job 1").says("Nothing was submitted");
    assert_eq!(w.ssh("ls ~/.towline/jobs/*/retries").stdout, "0.0.1\n");
}
