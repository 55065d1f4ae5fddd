//! Managed jobs that hang or meet a bad node, with no daemon to help.

use std::fs;

use serde_json::json;

use crate::managed::{column, jobs};
use crate::pools::launch;
use crate::usage::set_gpus;
use crate::world::{World, eventually};

/// The second node of its first start is the bad one. The other rank prints for a while, and then waits for it.
const TRAIN: &str = r#"
import os, pathlib, threading, time
home, node = pathlib.Path(os.environ["TOW_REAL_HOME"]), os.environ["SLURMD_NODENAME"]
def all_reduce(): threading.Event().wait()
def load_batch(): threading.Event().wait()
print("began on", node)
if not (home / "bad").exists() and os.environ["SKYPILOT_NODE_RANK"] == "1":
    (home / "bad").write_text(node)
time.sleep(2)
while not (home / "bad").exists(): time.sleep(0.1)
if (home / "bad").read_text() == node: load_batch()
print("step 1")
if not os.environ.get("SLURM_RESTART_COUNT"): all_reduce()
with open(home / "done", "a") as done: print("hung", file=done)
"#;

/// Runs `script` on the node of its first start, and succeeds on any other.
fn on_first_node(name: &str, script: &str) -> String {
    format!(
        "cd $TOW_REAL_HOME; [ -e {name} ] || echo $SLURMD_NODENAME >{name}
        [ $(cat {name}) = $SLURMD_NODENAME ] || {{ echo {name} >>done; exit; }}; {script}"
    )
}

#[test]
fn a_job_that_hangs_or_meets_a_bad_node_goes_on_elsewhere() {
    let w = World::sandbox_with(&[("TOW_TEST_NODE_COUNT", "4")]);
    let read = |name: &str| fs::read_to_string(w.local("home").join(name)).unwrap_or_default();
    set_gpus(&w, "all", "90 90 90 90 90 90 90 90");
    set_gpus(&w, "node4", "lost");
    w.write("code/train.py", TRAIN);
    let three = "--cpus 1 --config slurm.sbatch_options.exclude=node4";
    let again = "--max-restarts-on-errors";
    launch(
        &w,
        &format!("{three} --num-nodes 2 --gpus H100 --workdir code --max-silence 10s {again} 1"),
        "python3 train.py --token hunter2",
    );
    launch(&w, &format!("{three} {again} 2"), &on_first_node("twice", "exit 3"));
    let ecc = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1";
    launch(&w, &format!("{three} --gpus H100 {again} 1"), &on_first_node("ecc", ecc));
    // This one has no other node to go to.
    let only = "--cpus 1 --config slurm.sbatch_options.exclude=node[1-3]";
    launch(&w, &format!("{only} --gpus H100 {again} 1"), "exit 4");
    let on_rank =
        |rank: u32, script: &str| format!("[ $SKYPILOT_NODE_RANK != {rank} ] || {{ {script}; }}");
    let silent = format!("{three} --num-nodes 2 --max-silence 10s");
    launch(&w, &silent, &format!("trap 'exit 0' TERM; {}", on_rank(1, "sleep 600 & wait")));
    // One rank's progress bar is enough.
    launch(
        &w,
        &silent,
        &(on_rank(1, "for _ in $(seq 24); do printf '\\r.'; sleep 1; done; exit") + "; sleep 24"),
    );
    launch(&w, &format!("{three} --num-nodes 2"), &on_rank(1, "exit 5"));
    let stuck = "[ $SKYPILOT_JOB_RANK = 0 ] || exec python3 -c 'def load(): input()\nimport os; os.dup2(os.pipe()[0], 0); load()'
        for _ in $(seq 24); do echo; sleep 1; done";
    launch(
        &w,
        &format!("{three} --workers 1 --gpus H100:0.5 --num-jobs 2 --max-silence 10s {again} 1"),
        stuck,
    );
    w.ok("api stop");
    for count in 1..=4 {
        eventually(|| read("done").lines().count() >= count);
    }

    w.ok("jobs wait 1-3 6");
    let bad = read("bad");
    let log = w
        .ok("jobs logs 1")
        .says("no rank has printed anything for 10 s")
        .says(" in load_batch")
        .says(" in all_reduce");
    let log = log
        .says(&format!("what was running on {bad}"))
        .says("python3 train.py")
        .says("GPU 0: 90% busy");
    assert!(!log.stdout.contains("hunter2"));
    log.says(&format!("it is requeued away from {bad}, since it hung"));
    for (job, node) in jobs(&w, "1-3").iter().zip([bad, read("twice"), read("ecc")]) {
        assert_eq!(job["avoided_nodes"], json!([node.trim()]));
        assert!(
            !job["node_names"]
                .as_array()
                .unwrap()
                .iter()
                .any(|own| own == node.trim() || own == "node4")
        );
        assert_eq!(job["details"], format!("requeued away from {}", node.trim()));
    }
    assert_eq!(column(&w, "1-7", "recovery_count"), ["1", "2", "1", "1", "0", "0", "0"]);
    w.ok("jobs logs 2").says("since it failed twice in a row there");
    w.ok("jobs logs 3").says("since a GPU has failed");
    w.tow("jobs logs 4", &[]).exits(100).says("it stays on node4 though a GPU has failed");
    w.tow("jobs logs 5", &[]).exits(100).says("sleep 600").says("FAILED (it hung");
    assert_eq!([column(&w, "5", "end_reason"), column(&w, "7", "failed_rank")], [["hang"], ["1"]]);

    w.tow("jobs logs 9", &[])
        .exits(100)
        .says(" in load")
        .says("tow: it hung; recovery 1")
        .says("FAILED (it hung");
    w.ok("jobs wait 8");

    for (silence, words) in
        [("20", "needs a unit, as in 20m"), ("5s", "less than 10s"), ("soon", "not a time")]
    {
        w.tow(&format!("jobs launch -y --max-silence {silence} true"), &[]).says(words);
    }
}
