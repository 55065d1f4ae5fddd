//! A pool's workers that are preempted, lose their node or reach their time limit, with no daemon to help.

use std::collections::BTreeSet;
use std::fs;

use crate::managed::column;
use crate::pools::{count, launch};
use crate::world::{World, eventually, put};

const PREEMPTION: &str = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=node1,node2 PriorityTier=9";

/// A member notes its start and its end. Two of them wait for the test, and hold a lock while they do.
const MEMBER: &str = r#"cd $TOW_REAL_HOME; n=$SKYPILOT_JOB_RANK
echo $n >>started
case $n in 1000 | 1001)
  exec 9>lock-$n; flock -n 9 || echo $n >>overlaps
  trap 'sleep 1; echo $n >>saved; exit 0' TERM
  echo $SLURMD_NODENAME $SLURM_JOB_ID >>held
  until [ -e go ]; do sleep 0.1; done ;;
esac
echo $n >>ended"#;

/// This sandbox's processes on the node vanish with no word.
const LOSE_NODE2: &str = r#"files=$(grep -lsxzF SLURMD_NODENAME=node2 $(grep -lsxzF "HOME=$HOME" /proc/[0-9]*/environ))
next=$(echo "$files" | cut -d/ -f3)
while [ -n "$next" ]; do kill -STOP $next; all="$all $next"; next=$(pgrep -P $(echo $next | tr ' ' ,)); done
scontrol update node=node2 state=down reason=lost && { kill -KILL $all; true; }"#;

fn lines(w: &World, name: &str) -> Vec<String> {
    let text = fs::read_to_string(w.local("home").join(name)).unwrap_or_default();
    text.lines().map(String::from).collect()
}

/// Slurm holds a requeued job for two minutes, which only a daemon would cut short.
fn hurry(w: &World) {
    w.ssh("for id in $(squeue -h -t PD -o '%i %r' | awk '/BeginTime/ {print $1}'); do scontrol update job=$id starttime=now; done");
}

fn shorten_minute(w: &World) {
    let profile = w.local("home/.bash_profile");
    put(
        &profile,
        fs::read_to_string(&profile).unwrap_or_default() + "\nexport TOW_RUNNER_MINUTE=8\n",
    );
}

#[test]
fn each_of_5000_members_runs_once_through_a_preemption_and_a_lost_node() {
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", PREEMPTION)]);
    shorten_minute(&w);
    let ids = launch(&w, "--workers 2 --gpus H100:8 --partition gpu --num-jobs 5000", MEMBER);
    w.ok("api stop");
    eventually(|| lines(&w, "held").len() == 2);

    // The site cancels what it preempts, so the worker has itself requeued.
    w.ssh("sbatch -p urgent -w node1 --gres gpu:8 -o /dev/null --wrap true").exits(0);
    eventually(|| {
        hurry(&w);
        lines(&w, "held").len() == 3
    });
    assert_eq!(lines(&w, "saved").len(), 1);

    w.ssh(LOSE_NODE2).exits(0);
    w.ssh("touch ~/go");
    eventually(|| lines(&w, "ended").len() >= 5000);
    w.ssh("scontrol update node=node2 state=resume");
    eventually(|| {
        hurry(&w);
        w.squeue("%i").is_empty()
    });

    let (started, ended) = (lines(&w, "started"), lines(&w, "ended"));
    assert_eq!((ended.len(), BTreeSet::from_iter(&ended).len()), (5000, 5000));
    assert_eq!((started.len(), lines(&w, "overlaps")), (5002, Vec::new()));
    w.ok(&format!("jobs wait {ids}")).says("5000 succeeded");
    assert_eq!(column(&w, "1000-1003", "recovery_count"), ["0", "1", "1", "0"]);
    w.ok("jobs logs 1001").says("tow: recovery 1, on node");
}

/// Slurm sends USR2 ahead of the time limit, and looks only twice a minute. Here the test sends it.
#[test]
fn a_worker_goes_on_in_a_new_slot_and_ends_what_no_slot_is_enough_for() {
    let w = World::sandbox();
    shorten_minute(&w);
    let script =
        "echo $SKYPILOT_JOB_RANK >>$TOW_REAL_HOME/held; [ $SKYPILOT_JOB_RANK != 0 ] || sleep 600";
    let ids = launch(&w, "--workers 1 --num-jobs 2 --time 10 --max-restarts-on-timeout 1", script);
    for slot in 1..=2 {
        eventually(|| lines(&w, "held").len() == slot);
        w.ssh("scancel --batch --signal=USR2 $(squeue -ho %A)").exits(0);
    }
    w.tow(&format!("jobs wait {ids}"), &[])
        .exits(100)
        .says("Job 1: FAILED (it reached its time limit)");
    assert_eq!(lines(&w, "held"), ["0", "0", "1"]);

    // A member that kills what runs it comes back, with whoever ran beside it.
    let script = "cd $TOW_REAL_HOME; [ $SKYPILOT_JOB_RANK = 0 ] || { touch beside; until [ -e killed ]; do sleep 0.1; done; sleep 2; exit; }
        until [ -e beside ]; do sleep 0.1; done; [ -e killed ] || { touch killed; kill -KILL $PPID; sleep 600; }";
    let ids = launch(&w, "--workers 1 --num-jobs 2 --gpus H100:0.5", script);
    w.ok(&format!("jobs wait {ids}"));
    assert_eq!(column(&w, &ids, "recovery_count"), ["1", "1"]);

    // Cut off from storage and from Slurm, it ends its members, since another may soon take them.
    w.wrap("squeue", "[[ ! -e ~/cut || -z $SLURM_JOB_ID ]] || exit 1; exec $real \"$@\"");
    let ids = launch(
        &w,
        "--workers 1",
        "cd $TOW_REAL_HOME; [ -e pid ] || { echo $BASHPID >pid; sleep 600; }",
    );
    eventually(|| lines(&w, "pid").len() == 1);
    w.ssh("touch ~/cut; for file in ~/.towline/jobs/*/pool/workers/*; do ln -sf /dev/full $file; done")
        .exits(0);
    eventually(|| !fs::exists(format!("/proc/{}", lines(&w, "pid")[0])).unwrap());
    w.ssh("rm ~/cut");
    w.ok(&format!("jobs wait {ids}"));

    // Whoever cancels the workers in Slurm wants the nodes back.
    let ids = launch(&w, "--workers 1 --num-jobs 3", "sleep 600");
    eventually(|| count(&w, &ids, "RUNNING") == 1);
    w.ssh("scancel --user=$USER");
    w.tow(&format!("jobs wait {ids}"), &[]).exits(103).says("3 cancelled");
    assert_eq!(w.squeue("%i"), "");
}
