//! Slurm is real here too; wrappers around its commands inject the faults.

use crate::world::{World, eventually};

#[test]
fn a_lost_answer_from_sbatch_does_not_submit_twice() {
    let w = World::sandbox();
    w.wrap("sbatch", "[[ $1 == --test-only ]] && exec $real \"$@\"\n$real \"$@\" >/dev/null; echo 'Socket timed out on send/recv operation' >&2; exit 1");
    assert_eq!(w.ok("launch -y -c dev echo once").lines(), ["once"]);
    assert_eq!(w.squeue("%T"), "RUNNING");
}

#[test]
fn a_late_refusal_leaves_nothing() {
    let w = World::sandbox();
    w.wrap(
        "sbatch",
        "[[ $1 == --test-only ]] || { echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1; }",
    );
    w.tow("launch -y -c dev true", &[])
        .exits(1)
        .says("AssocMaxSubmitJobLimit")
        .says("as many jobs as the site allows");
    assert_eq!(w.json("status"), serde_json::json!([]));
}

#[test]
fn an_empty_answer_from_squeue_ends_nothing() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    w.wrap("squeue", "exit 0");
    w.ok("api stop");
    eventually(|| {
        w.json("status")[0]["unconfirmed"].as_str().is_some_and(|why| why.contains("does not list"))
    });
    assert_eq!(w.json("status")[0]["status"], "UP");
    w.wrap("squeue", "exec $real \"$@\"");
    w.ok("exec dev true");
}

#[test]
fn a_cut_link_loses_no_line() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    let cut = "scancel --signal=KILL $(squeue -s -h -o '%i %j' | grep tow-link | cut -d' ' -f1)";
    let ran = w.run("exec dev", &format!("seq 3; sleep 0.5; {cut}; seq 4 6"));
    assert_eq!(ran.lines(), ["1", "2", "3", "4", "5", "6"]);
}

#[test]
fn two_launches_of_one_name_share_its_nodes() {
    let w = World::sandbox();
    std::thread::scope(|scope| {
        (0..2).for_each(|_| drop(scope.spawn(|| w.ok("launch -y -c dev true"))))
    });
    assert_eq!(w.squeue("%T"), "RUNNING");
    assert_eq!(w.states("dev"), ["SUCCEEDED"; 2]);
}

/// The wrapper stands in for an srun that ends without having run its step.
#[test]
fn a_link_that_gets_only_one_of_its_steps_is_opened_again() {
    let w = World::sandbox();
    for (name, step) in [("a", "tow-link-in"), ("b", "tow-link")] {
        let once =
            format!("[[ $* != *--job-name={step}\\ * ]] || ! mkdir ~/{step} 2>/dev/null || exit 0");
        w.wrap("srun", &format!("{once}; exec $real \"$@\""));
        assert_eq!(w.run(&format!("launch -y -c {name}"), "echo ran").lines(), ["ran"]);
        assert!(w.local(&format!("home/{step}")).exists());
        eventually(|| w.ssh("squeue -hs -o %j").stdout.matches("tow-link").count() == 2);
        w.ok(&format!("down -y {name}"));
    }
}
