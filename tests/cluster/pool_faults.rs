//! A pool's workers that are preempted, lose their node or reach their time limit, with no daemon to help,
//! and a pool whose storage fails.

use std::collections::BTreeSet;
use std::fs;

use crate::managed::column;
use crate::mishap::Hidden;
use crate::pools::{count, launch};
use crate::two_sites::{Pair, pair};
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
    set_minute(w, 8);
}

pub fn set_minute(w: &World, seconds: u32) {
    let profile = w.local("home/.bash_profile");
    put(
        &profile,
        fs::read_to_string(&profile).unwrap_or_default()
            + &format!("\nexport TOW_RUNNER_MINUTE={seconds}\n"),
    );
}

/// For the workers that are submitted meanwhile.
pub fn with_short_minute(w: &World, work: impl FnOnce()) {
    let profile = w.local("home/.bash_profile");
    let before = fs::read_to_string(&profile).unwrap_or_default();
    shorten_minute(w);
    work();
    put(&profile, before);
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

    // A warning that is early, as Slurm's own often is, leaves a member the rest of the slot.
    let script =
        "cd $TOW_REAL_HOME; echo >>early; until [ -e warned ]; do sleep 0.1; done; sleep 2";
    let ids = launch(&w, "--workers 1 --time 1", script);
    eventually(|| lines(&w, "early").len() == 1);
    w.ssh("scancel --batch --signal=USR2 $(squeue -ht R -o %A); touch ~/warned").exits(0);
    w.ok(&format!("jobs wait {ids}"));
    assert_eq!(lines(&w, "early").len(), 1);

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

#[test]
fn a_pool_whose_storage_fails_keeps_no_node_and_repeats_no_member() {
    let w = World::sandbox();
    let jobs = w.local("home/.towline/jobs");
    w.write("pool.yaml", "pool: {workers: 1}");
    w.ok("jobs pool apply -y -p p pool.yaml");
    let ids = launch(&w, "--workers 1 --num-jobs 2", "sleep 600");
    eventually(|| count(&w, &ids, "RUNNING") == 1);
    let hidden = Hidden::new(&jobs);
    w.tow("jobs pool down -y p", &[]).exits(1);
    std::thread::scope(|scope| {
        let cancel = scope.spawn(|| w.tow(&format!("jobs cancel -y {ids}"), &[]));
        eventually(|| w.squeue("%i").is_empty());
        drop(hidden);
        cancel.join().unwrap().exits(0);
    });
    assert_eq!(count(&w, &ids, "CANCELLED"), 2);

    // A daemon that was killed as it cancelled a sweep has left its entry in the queue.
    w.wrap("sbatch", HOLD);
    let id = launch(&w, "--workers 1", "true");
    assert_eq!(w.squeue("%T").trim(), "PENDING");
    let line = "job 0.0.0.4000000000.CANCELLED.0.0.0.0.0.9.-.cancelled";
    w.ssh(&format!("cd ~/.towline/jobs/{id}-*/journals && echo {line} >daemon-0")).exits(0);
    eventually(|| count(&w, &id, "CANCELLED") == 1 && w.squeue("%i").is_empty());

    // A purge takes the queue and the journal before the daemon has seen a member run.
    w.wrap("sbatch", "exec $real \"$@\"");
    let id = launch(
        &w,
        "--workers 1",
        "cd $TOW_REAL_HOME; echo ran >>ran; until [ -e go ]; do sleep 0.1; done",
    );
    w.ok("api stop");
    w.ssh("touch ~/go");
    eventually(|| w.squeue("%i").is_empty());
    w.ssh(&format!("rm ~/.towline/jobs/{id}-*/journals/*")).exits(0);
    w.tow(&format!("jobs wait {id}"), &[]).exits(100).says("queue has vanished");
    assert_eq!(lines(&w, "ran"), ["ran"]);
}

/// Keeps every job in Slurm's queue.
const HOLD: &str = "[[ $* != *--test-only* ]] || exec $real \"$@\"; exec $real --hold \"$@\"";

#[test]
fn members_leave_a_site_whose_workers_do_not_start() {
    let Pair { w, one, two: _two } = pair("");
    one.wrap("sbatch", HOLD);
    let ids = launch(&w, "--workers 4 --gpus H100:8 --num-jobs 4", "true");
    assert!(column(&w, &ids, "region").contains(&"one".into()));
    eventually(|| count(&w, &ids, "SUCCEEDED") == 4 && one.squeue("%i").is_empty());
    assert_eq!(column(&w, &ids, "region"), ["two"; 4]);
}

/// A pool in which the worker `1.1.0.7.n` has claimed the only member of a batch, and the functions of another worker.
const DEAD_WORKER: &str = r#"
cd "$(mktemp -d ~/case.XXXX)" || exit
# A job that is ending may have no /tmp.
export TMPDIR=/none
all_launches=$PWD pool=$PWD/pool me=2.1.0.8.n self=8 restarts=0 minute=6 dead=1.1.0.7.n entry=1.l.t.0.1.0.0.0.0.0.0.0.0
mkdir -p pool/{queue,workers,lanes} l/{batches/t,slurm,journals}
echo 0 >pool/workers/$dead
echo $dead >l/batches/t/0.0
echo 0 array 5.0 >l/slurm/t.members
echo max_slots=0 >l/batch-0.sh
# given TEXT: the dead worker's journal is RUNNING and then that. Its lane's note follows one that was cut short.
given() {
  printf "job 5.0.0.1.RUNNING.0.0.0.0.100.100.-.-\n$1" >l/journals/$dead
  printf 'lane 1 1.earlier .\nlane 1 1.l' >pool/lanes/$dead
  (me=$dead lane=1 entry=$entry.${losses:-0} && note_lane)
}
"#;

#[test]
fn a_hand_back_reads_what_a_full_disk_has_left_as_the_daemon_does() {
    let w = World::sandbox();
    let parts = [
        include_str!("../../src/script/sh/files.sh"),
        include_str!("../../src/script/sh/pool/entries.sh"),
        include_str!("../../src/script/sh/pool/lane.sh"),
        include_str!("../../src/script/sh/pool/peers.sh"),
        include_str!("../../src/script/sh/pool/worker.sh"),
        DEAD_WORKER,
    ];
    let (success, lost) =
        ("job 5.0.0.2.SUCCEEDED.0.0.0.0.100.101.0.ex", "hand_back $dead node_failure");
    let (again, late) =
        ("0.l.t.0.1.1.0.0.0.0.0.0.100", "ready_at=-9000000000 hand_back $dead timeout");
    // What happens; then the queue, and the states that the other worker has written.
    for (case, expected) in [
        (format!("given ''; {lost}"), format!("{again}.1 INTERRUPTED")),
        (format!("given '{success}'; {lost}"), format!("{again}.1 INTERRUPTED")),
        (format!("given '{success}{success}it\\n'; {lost}"), String::new()),
        (
            format!("given ''; echo job 5.0.0.99999.FAILED.0.0.0.0.100.101.-.timeout >l/journals/for-$dead; {lost}"),
            String::new(),
        ),
        (format!("losses=14 given ''; {lost}"), "FAILED".into()),
        (format!("losses=194 given ''; {late}"), format!("{again}.204 INTERRUPTED")),
        (format!("losses=204 given ''; {late}"), "FAILED".into()),
        (format!("given ''; rm l/batch-0.sh; {lost} && echo done"), "done".into()),
        // An idle worker does not leave the dead one's member behind because Slurm did not answer once.
        (
            "given ''; pause() { sleep 1; }; timeout() { ! mkdir asked 2>/dev/null && echo 8 0; }; await_work".into(),
            format!("{again}.1 INTERRUPTED"),
        ),
        // Nor does it stay for one that lives.
        (
            "given ''; pause() { sleep 1; echo $SECONDS >pool/workers/$dead; }; timeout() { false; }
            await_work || ((SECONDS > 15)) || echo left"
                .into(),
            "left".into(),
        ),
    ] {
        let show = "echo $(ls pool/queue; cut -d. -f5 l/journals/for-$me 2>/dev/null)";
        put(&w.local("home/case.sh"), format!("{}\n{case}\n{show}", parts.concat()));
        assert_eq!(w.ssh("bash ~/case.sh").stdout.trim(), expected, "{case}");
    }
}
