//! `--depends-on`, on one site. `race` has it across two.

use crate::managed::column;
use crate::world::{HELD, World, eventually};

#[test]
fn a_job_follows_those_it_depends_on_with_no_daemon() {
    let w = World::sandbox();
    let ledger = w.local("home/ledger");
    let note = |word: &str| format!("echo {word} >>{}", ledger.display());
    w.run(&format!("jobs launch -yd --cpus 1 {HELD} --num-jobs 2"), &note("first"));
    w.run(&format!("jobs launch -yd --cpus 1 {HELD}"), "exit 3");
    w.run("jobs launch -yd --cpus 1 --depends-on 1,2", &note("second"));
    w.run("jobs launch -yd --cpus 1 --depends-on 1-3", &note("never"));
    w.write("last.sh", format!("#!/bin/sh\n{}\n", note("never")));
    w.ok("sbatch -yd --depends-on 5 last.sh");
    w.tow("jobs launch -yd --depends-on 99 true", &[]).exits(102).says("no managed job 99");
    w.ok("api stop");
    w.ssh("scontrol release $(squeue -ho '%F %r' | awk '/JobHeld/ {print $1}')").exits(0);
    eventually(|| w.squeue("%j").is_empty());
    assert_eq!(std::fs::read_to_string(&ledger).unwrap(), "first\nfirst\nsecond\n");
    w.tow("jobs wait 5", &[]).exits(103).says("job 3 is FAILED, and it depends on that");
    w.tow("jobs wait 6", &[]).exits(103).says("job 5 is CANCELLED");
    assert_eq!(column(&w, "5", "end_reason"), ["dependency"]);
    w.tow("jobs launch -yd --depends-on 4,3 true", &[]).exits(1).says("job 3 is FAILED, so this");
    w.tow("jobs retry -y --cancelled 5", &[])
        .exits(1)
        .says("job 3 is FAILED, so job 5 would never");
    w.ok("jobs launch -y --cpus 1 --depends-on 4 true");
}
