//! Sweeps on workers of their own, and pools with a name.

use std::fs;

use serde_json::{Value, json};

use crate::managed::{column, secrets_left};
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::two_sites::{Pair, pair};
use crate::world::{World, eventually, put};

on_both_runtimes!(members_share_their_workers_container);

/// Holds a job until the test makes `~/go`, in the real home.
const GATE: &str = "until [ -e $TOW_REAL_HOME/go ]; do sleep 0.1; done";

/// Launches with `-d`, and returns the ids.
pub fn launch(w: &World, flags: &str, script: &str) -> String {
    w.run(&format!("jobs launch -y -d {flags}"), script).stdout.trim().into()
}

pub fn count(w: &World, ids: &str, state: &str) -> usize {
    column(w, ids, "status").iter().filter(|own| *own == state).count()
}

fn pool(w: &World, name: &str) -> Value {
    w.json(&format!("jobs pool status {name}"))[0].clone()
}

/// Each worker's id, version and state.
fn workers(w: &World, name: &str) -> Vec<String> {
    let words = |own: &Value| {
        format!("{} {} {}", own["worker_id"], own["version"], own["status"].as_str().unwrap())
    };
    pool(w, name)["workers"].as_array().unwrap().iter().map(words).collect()
}

fn read(w: &World, name: &str) -> String {
    fs::read_to_string(w.project(name)).unwrap()
}

const SWEEP: &str = r#"
workdir: code
secrets: {TOKEN: }
envs: {count: 7}
setup: |
  echo "$SLURM_JOB_ID" >>$TOW_REAL_HOME/setups
  echo built >made
  mkdir empty
run: |
  echo "rank $SKYPILOT_JOB_RANK of $SKYPILOT_NUM_JOBS, job $SKYPILOT_MANAGED_JOB_ID"
  [ "$X" != bad ] || sh lib/check || exit
  printf '{"x": "%s", "sum": "%s"}' "$X" "$(echo $(cat made lib/data) $count ${#TOKEN} ${index-none})" >result.json
  echo "$X" >empty/own
"#;

/// Each job's `out` is a directory, but for three.
const GATHERED: &str = r#"
id=$SKYPILOT_MANAGED_JOB_ID
echo "log $id"
case $id in
  2) ;;
  3) echo plain >out ;;
  4) echo linked >real; ln -s real out ;;
  *) mkdir -p 'out/a b'; echo $id >'out/a b/id'; ln -s "$PWD/out/a b/id" out/own; ln -s ../../../1/work/out out/other ;;
esac
"#;

#[test]
fn many_members_are_gathered_as_each_would_be_alone() {
    let w = World::sandbox();
    w.run("jobs launch -y --workers 2 --num-jobs 120", GATHERED);
    w.ok("jobs gather 1-120 out got")
        .says("Fetched 236 files")
        .says("1 of 120 jobs have no out")
        .says("lead out of the directory are not fetched: other and 116 more");
    assert_eq!([read(&w, "got/3/out"), read(&w, "got/4/out")], ["plain\n", "linked\n"]);
    assert_eq!([read(&w, "got/1/a b/id"), read(&w, "got/120/own")], ["1\n", "120\n"]);
    assert_eq!(fs::read_dir(w.project("got/120")).unwrap().count(), 2);
    assert!(!w.project("got/2").exists());

    w.write("got/5/a b/id", "edited");
    w.ssh("cd ~/.towline/jobs/*/6/work && echo changed >'out/a b/id'");
    w.ok("jobs gather 1-120 out got").says("Fetched 1 file ").says("newer here");
    assert_eq!([read(&w, "got/5/own"), read(&w, "got/6/own")], ["edited", "changed\n"]);

    w.ok("jobs logs --sync-down 1-120").says("Fetched 120 files");
    let log = fs::read_to_string(w.home.join("sky_logs/managed/101/run-0.log"));
    assert_eq!(log.unwrap(), "log 101\n");
}

#[test]
fn a_sweep_runs_on_a_few_workers() {
    let w = World::sandbox();
    w.write("code/lib/data", "sent\n");
    w.write("code/lib/check", "exit 3\n");
    w.write("code/result.json", "from a run on the laptop");
    w.write("code/notes.txt", "");
    w.write("task.yaml", SWEEP);
    let line = "jobs launch -y task.yaml --workers 2 --secret TOKEN=hunter2 --num-jobs 3 --sweep";
    w.tow(line, &["X=a b,$(no),bad,'"])
        .exits(100)
        .says("2 workers for 12 jobs")
        .says("Job 7: FAILED (X=bad: exit code 3)");
    assert_eq!(w.ok("jobs logs 5").stdout, "rank 4 of 12, job 5\n");
    assert_eq!(column(&w, "5", "pool"), ["jobs-1"]);
    eventually(|| w.squeue("%i").is_empty() && secrets_left(&w).is_empty());
    assert!((1..=2).contains(&w.ssh("cat ~/setups").lines().len()));

    // A member leaves what it wrote, and no more than five files and directories beside that.
    let left = w.ssh("cd ~/.towline/jobs/*/5 && find . | sort; find .. -name 4.0 | wc -l").stdout;
    assert_eq!(
        left,
        ".\n./run-0.log\n./work\n./work/empty\n./work/empty/own\n./work/result.json\n1\n"
    );
    w.ok("jobs gather 1-12 got");
    assert_eq!(read(&w, "got/4/result.json"), r#"{"x": "$(no)", "sum": "built sent 7 7 none"}"#);
    assert!(read(&w, "got/10/tow-job.json").contains(r#""X": "'""#));
    w.ok("jobs results 1-12 result.json -o csv")
        .says(r#"1,"a b","SUCCEEDED","a b","built sent 7 7 none""#);

    w.write("code/lib/check", "true\n");
    w.tow("jobs retry -y 1-12", &[]).exits(1).says("TOKEN");
    w.ok("jobs retry -y 1-12 --workdir code --secret TOKEN=hunter22 --env count=8");
    w.ok("jobs wait 1-12");
    w.ok("jobs results 7 result.json -o csv").says(r#""bad","built sent 8 8 none""#);

    members_are_kept_apart(&w);
    members_cannot_change_each_others_small_files(&w);
    members_can_be_cancelled_and_awaited(&w);
    workers_that_cannot_work_are_stopped(&w);
    for (flags, words) in [
        ("--workers 2 --max-parallel 2", "cannot be given with --max-parallel"),
        ("--workers 2 --pool p", "cannot be given with --pool"),
        ("--workers 2 --num-nodes 2", "several nodes"),
        ("--workers 1001", "at most 1000"),
    ] {
        w.tow(&format!("jobs launch -y {flags} true"), &[]).exits(2).says(words);
    }
    w.write("swept.yaml", "setup: pip install torch==$V\nrun: 'true'");
    w.tow("jobs launch -y swept.yaml --workers 1 --sweep V=1,2", &[])
        .exits(2)
        .says("`setup` uses V");
    w.ok("jobs launch --dryrun --workers 2 --num-jobs 30000 true").says("about 120,0");

    eventually(|| w.squeue("%i").is_empty() && w.json("jobs pool status") == json!([]));
    w.ok("clean -y 1").says("pool");
    w.ok("clean -y");
    assert_eq!(w.ssh("find ~/.towline/{jobs,snapshots} -mindepth 1").stdout, "");
}

fn members_are_kept_apart(w: &World) {
    // Four share a card, each with a process of its own.
    let flags = "--workers 1 --gpus H100:0.25 --num-jobs 5";
    w.ok(&format!("jobs launch --dryrun {flags} true"))
        .says("takes 4 jobs at once, and its memory is not fenced");
    w.ok(&format!("jobs launch --dryrun {flags} --env CUDA_VISIBLE_DEVICES=0 true"))
        .says("may take each other's GPUs");
    let ids = launch(w, flags, &format!("echo $CUDA_VISIBLE_DEVICES $$ $MASTER_PORT; {GATE}"));
    eventually(|| count(w, &ids, "RUNNING") == 4);
    assert_eq!((count(w, &ids, "PENDING"), w.squeue("%b").trim()), (1, "gres:gpu:h100:1"));
    w.ssh("touch ~/go");
    let mut lines =
        Vec::from_iter(w.ok(&format!("jobs logs {ids}")).stdout.lines().map(String::from));
    assert!(lines.iter().all(|line| line.starts_with("0 ")), "{lines:?}");
    lines.sort_by_key(|line| line.split(' ').nth(1).map(String::from));
    lines.dedup_by_key(|line| line.split(' ').nth(1).map(String::from));
    assert_eq!(lines.len(), 5);
    w.ssh("rm ~/go");

    // What one does to its processes, or leaves behind, is no other's concern.
    let script = "case $SKYPILOT_JOB_RANK in
        0) kill -INT 0; sleep 9 ;;
        1) me=$BASHPID; (sleep 1; kill -CONT $me) & kill -STOP $me; exit 5 ;;
        2) setsid sleep 600 & echo $! >$TOW_REAL_HOME/left; sleep 1 ;;
        3) ! grep -qs sleep /proc/$(cat $TOW_REAL_HOME/left)/cmdline ;;
        4) [ -e again ] || { touch again; exit 1; } ;;
        5) echo x >large/out ;;
      esac";
    (0..33).for_each(|n| w.write(&format!("code/large/{n}"), ""));
    let flags = "--workers 1 --num-jobs 6 --max-restarts-on-errors 1 --workdir code";
    w.ok(&format!("jobs launch --dryrun {flags} true")).says("share the workdir's large files");
    let ids = launch(w, flags, script);
    w.tow(&format!("jobs wait {ids}"), &[]).exits(100);
    assert_eq!(column(w, &ids, "exit_code"), ["130", "5", "0", "0", "0", "0"]);
    assert_eq!(column(w, &ids, "recovery_count"), ["1", "1", "0", "0", "1", "0"]);
    eventually(|| {
        w.ok(&format!("jobs gather {ids} odd"))
            .stderr
            .contains("large/out was written into the code")
    });
}

/// Each job prints what it finds, changes all of that, and fails once.
const MEDDLER: &str = r#"
workdir: small
setup: (while sleep 0.1; do echo up >>server.log; done) >server.log &
run: |
  if [ ! -e again ]; then
    echo found $(cat config.yaml) $(find . -type f -size +0 | sort)
    lines=$(wc -l <server.log); until [ $(wc -l <server.log) -gt $lines ]; do sleep 0.1; done
    echo $SKYPILOT_JOB_RANK | tee config.yaml >'runs/a b/last.pt'
    rm -r data; ln -s ~/sky_workdir/data data
    mkdir src/__pycache__; touch src/__pycache__/x.pyc again
    # As a copy is that was cut short.
    printf ech >src/main.sh
    exit 1
  fi
  echo then $(cat config.yaml) $(sh src/main.sh)
"#;

fn members_cannot_change_each_others_small_files(w: &World) {
    w.write("small/config.yaml", "sent\n");
    w.write("small/runs/a b/.gitkeep", "");
    w.write("small/data/rows", "1\n");
    w.write("small/src/main.sh", "echo whole\n");
    w.write("meddler.yaml", MEDDLER);
    let ran =
        w.ok("jobs launch -y -d meddler.yaml --workers 1 --num-jobs 2 --max-restarts-on-errors 1");
    let (ids, last) = (ran.stdout.trim(), ran.stdout.trim().split('-').next_back().unwrap());
    w.ok(&format!("jobs wait {ids}"));
    w.ok(&format!("jobs logs {last}"))
        .says("found sent ./config.yaml ./data/rows ./src/main.sh\n")
        .says("then 1 whole\n");
    let left = w.ssh(&format!("cd ~/.towline/jobs/*/{last}/work && echo $(find . | sort)")).stdout;
    assert_eq!(left, ". ./again ./config.yaml ./data ./runs ./runs/a b ./runs/a b/last.pt\n");
}

fn members_can_be_cancelled_and_awaited(w: &World) {
    let ids = launch(
        w,
        "--workers 2 --num-jobs 5",
        &format!("trap 'echo saved; exit 0' TERM; : >began; {GATE}"),
    );
    let first: u32 = ids.split('-').next().unwrap().parse().unwrap();
    let after = launch(w, &format!("--workers 1 --depends-on {}", first + 1), "true");
    eventually(|| count(w, &ids, "RUNNING") == 2);
    let inside = || w.run(&format!("jobs exec {}", first + 1), "echo $SKYPILOT_JOB_RANK $(ls)");
    eventually(|| inside().stdout == "1 began\n");
    w.ok(&format!("jobs cancel -y {first} {}", first + 2));
    assert!(w.tow(&format!("jobs logs {first}"), &[]).exits(103).stdout.contains("saved"));
    eventually(|| {
        column(w, &ids, "status") == ["CANCELLED", "RUNNING", "CANCELLED", "RUNNING", "PENDING"]
    });
    assert_eq!(column(w, &after, "status"), ["PENDING"]);
    w.ssh("touch ~/go");
    w.ok(&format!("jobs wait {after}"));
    w.ok(&format!("jobs retry -y --cancelled {ids}"));
    w.ok(&format!("jobs wait {ids}"));
    w.ssh("rm ~/go");

    let ids = launch(w, "--workers 3 --gpus H100:8 --num-jobs 2500", GATE);
    eventually(|| w.squeue("%T").matches("RUNNING").count() == 2);
    w.ok("jobs cancel -ay");
    assert_eq!((count(w, &ids, "CANCELLED"), w.squeue("%i")), (2500, String::new()));
}

fn workers_that_cannot_work_are_stopped(w: &World) {
    w.write("broken.yaml", "setup: echo no such package; exit 4\nrun: 'true'");
    let ran = w
        .tow("jobs launch -y broken.yaml --workers 2 --num-jobs 50", &[])
        .exits(100)
        .says("50 jobs: 50 failed");
    let name = ran
        .stderr
        .split("tow jobs pool logs ")
        .last()
        .unwrap()
        .split('`')
        .next()
        .unwrap()
        .to_string();
    ran.says("FAILED_SETUP (its workers' setup failed: exit code 4");
    w.ok(&format!("jobs pool logs {name}")).says("no such package");
    w.tow("jobs logs", &[]).exits(100).says("no such package");

    // Each worker has a node to itself, and every job fails at once on one of them.
    let ids = launch(
        w,
        "--workers 2 --gpus H100:8 --num-jobs 100",
        &format!("[ $SLURMD_NODENAME = node1 ] || exit 1; {GATE}"),
    );
    eventually(|| w.squeue("%T %x").contains("PENDING node2"));
    w.ssh("touch ~/go");
    w.tow(&format!("jobs wait {ids}"), &[])
        .exits(100)
        .says("95 succeeded, 5 failed")
        .says("5 jobs failed on node2, which the pool has since given up");
    w.ssh("rm ~/go");
    w.tow("jobs launch -y --workers 2 --gpus H100:8 --num-jobs 40 false", &[])
        .exits(100)
        .says("40 jobs: 40 failed");
}

const POOL: &str = r#"
pool: {workers: 1}
resources: {accelerators: "H100:4", cpus: 8}
envs: {MODEL: small}
setup: |
  mkfifo ~/ask; echo ready with $MODEL
  setsid sh -c 'while :; do echo $MODEL >~/ask; sleep 0.1; done' >/dev/null 2>&1 &
"#;

#[test]
fn a_pool_is_made_shared_changed_and_taken_down() {
    let w = World::sandbox();
    w.write("pool.yaml", POOL);
    w.tow("jobs launch -y --pool p true", &[]).exits(102).says("there is no pool `p`");
    w.ok("jobs pool apply -y -p p pool.yaml");
    // What setup has left running serves the jobs.
    w.write("job.yaml", "setup: exit 1\nrun: head -n 1 ~/ask");
    assert_eq!(
        w.ok("jobs launch -y -p p job.yaml").says("have their own: setup").stdout,
        "small\n"
    );
    w.ok("jobs pool status").says("READY").says("1/1");
    w.ok("jobs pool logs p --no-follow").says("ready with small");
    w.ok("jobs queue").says("p (worker=1)");
    w.ok("status --all")
        .says("The pool p keeps 1 worker")
        .says("no Slurm jobs that Towline did not");
    w.ok("clean -y");
    assert_eq!(workers(&w, "p"), ["1 1 READY"]);

    let show = format!("echo \"gpus $CUDA_VISIBLE_DEVICES\"; {GATE}");
    let ids = [
        "--gpus H100:2",
        "--gpus H100:0.5 --num-jobs 2",
        "--cpus 4",
        "--gpus H100",
        "--gpus H100",
        "",
    ]
    .map(|flags| launch(&w, &format!("-p p {flags}"), &show));
    let all = format!("{}-{}", ids[0], ids[5]);
    eventually(|| count(&w, &all, "RUNNING") == 5);
    assert_eq!(pool(&w, "p")["pending_jobs"], 2);
    w.ssh("touch ~/go");
    let seen = w.ok(&format!("jobs logs {all}")).stdout;
    let seen = Vec::from_iter(seen.lines());
    assert_eq!(seen[..5], ["gpus 0,1", "gpus 2", "gpus 2", "gpus ", "gpus 3"]);
    assert_eq!(seen[6], "gpus 0,1,2,3");
    w.ssh("rm ~/go");

    // A change of size keeps the workers, and any other replaces them once their jobs have ended.
    let slurm_id = pool(&w, "p")["workers"][0]["slurm_job_id"].clone();
    w.ok("jobs pool apply -y -p p --workers 3");
    eventually(|| workers(&w, "p") == ["1 1 READY", "2 1 READY", "3 1 READY"]);
    w.ok("jobs pool apply -y -p p pool.yaml").says("has 1 worker.");
    eventually(|| workers(&w, "p") == ["1 1 READY"]);
    assert_eq!(pool(&w, "p")["workers"][0]["slurm_job_id"], slurm_id);
    let held = launch(&w, "-p p", GATE);
    eventually(|| count(&w, &held, "RUNNING") == 1);
    let sizes =
        "{min_workers: 0, max_workers: 2, upscale_delay_seconds: 0, downscale_delay_seconds: 2}";
    w.write("pool.yaml", POOL.replace("{workers: 1}", sizes));
    w.ok("jobs pool apply -y -p p pool.yaml --env MODEL=large").says("version 2");
    assert_eq!(w.ok("jobs launch -y -p p job.yaml").stdout, "large\n");
    assert_eq!(workers(&w, "p")[0], "1 1 SHUTTING_DOWN");
    w.ssh("touch ~/go");
    w.ok(&format!("jobs wait {held}"));
    w.ssh("rm ~/go");

    // Idle workers leave with no daemon, and a backlog brings new ones.
    w.ok("api stop");
    eventually(|| w.squeue("%i").is_empty());
    eventually(|| pool(&w, "p")["status"] == "NO_REPLICA");
    let backlog = launch(&w, "-p p --num-jobs 6 --secret TOKEN=hunter2", GATE);
    eventually(|| {
        workers(&w, "p") == ["4 2 READY", "5 2 READY"] && count(&w, &backlog, "RUNNING") == 2
    });
    w.ok("jobs cancel -y -p p").says("6 jobs");
    eventually(|| secrets_left(&w).is_empty());

    // Another computer finds it, gives it work, and takes it down.
    let last = launch(&w, "-p p", GATE);
    eventually(|| count(&w, &last, "RUNNING") == 1);
    let other = w.second_computer();
    other.ok("status -r").says("Found the pool p");
    assert_eq!(other.run("jobs launch -y -p p --gpus H100 --num-jobs 3 -d", "true").code, 0);
    other.ok("jobs pool down -y p");
    assert_eq!(w.squeue("%i"), "");
    w.tow(&format!("jobs wait {last}"), &[]).exits(100).says("its pool was taken down");
    eventually(|| w.json("jobs pool status") == json!([]));
    assert_eq!(w.squeue("%i"), "");
    w.tow(&format!("jobs retry -y {last}"), &[]).exits(1).says("was taken down");

    for (text, flags, words) in [
        ("setup: 'true'", "", "has no `pool`"),
        ("pool: {workers: 1}\nresources: {ports: 80}", "", "cannot have `ports`"),
        ("pool: {workers: 1}", "--workers 2", "takes no file"),
        ("pool: {workers: 1}", "-p jobs-3", "name of a sweep's workers"),
    ] {
        w.write("bad.yaml", text);
        w.tow(&format!("jobs pool apply -y {flags} bad.yaml"), &[]).exits(2).says(words);
    }
}

fn members_share_their_workers_container(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    w.write("data", "sent\n");
    w.write("task.yaml", "workdir: .\nfile_mounts: {/in: data}\nsetup: echo once >>/installed\nrun: echo $N $(tool) $(cat /installed /in data) ${#A_KEY} >out; [ $N != 3 ] || sleep 600");
    w.ok(&format!(
        "jobs launch -y -d task.yaml {image} --sweep N=1,2,3 --env A_KEY=abc --workers 1"
    ));
    eventually(|| column(&w, "1-3", "status") == ["SUCCEEDED", "SUCCEEDED", "RUNNING"]);
    w.ok("jobs cancel -y 3");
    w.ok("jobs gather 1-3 got");
    assert_eq!(read(&w, "got/2/out"), "2 tool once sent sent 3\n");
    assert_eq!(fs::read_dir(w.project("got/2")).unwrap().count(), 2);
    assert_eq!(fs::read_dir(w.home.join("nodes")).unwrap().count(), 0);
}

#[test]
fn workers_are_spread_over_sites_and_members_follow_those_that_run() {
    let Pair { w, one, two } = pair("");
    let ids = launch(
        &w,
        "--workers 4 --gpus H100:8 --num-jobs 20 --secret TOKEN=hunter2",
        "echo ${#TOKEN}",
    );
    assert_eq!(w.ok(&format!("jobs logs {ids}")).stdout, "7\n".repeat(20));
    assert_eq!(column(&w, &ids, "region").iter().filter(|site| *site == "one").count(), 10);
    eventually(|| {
        [&one, &two]
            .iter()
            .all(|site| site.squeue("%i").is_empty() && secrets_left(site).is_empty())
    });

    // Setup fails on one site only.
    put(&one.local("home/broken"), "");
    w.write("task.yaml", "setup: '[ ! -e $TOW_REAL_HOME/broken ]'\nrun: echo $X ${#TOKEN}");
    let ran = w.ok("jobs launch -y -d task.yaml --workers 4 --gpus H100:8 --sweep X=a,b,c,d --secret TOKEN=hunter2");
    assert_eq!(w.ok(&format!("jobs logs {}", ran.stdout.trim())).stdout, "a 7\nb 7\nc 7\nd 7\n");
    assert_eq!(column(&w, ran.stdout.trim(), "region"), ["two"; 4]);

    // The better site refuses, though it passed the trial.
    one.wrap("sbatch", "[[ $* != *--test-only* ]] || exec $real \"$@\"; echo 'sbatch: error: house rules' >&2; exit 1");
    eventually(|| [&one, &two].iter().all(|site| site.squeue("%i").is_empty()));
    let ids = launch(&w, "--workers 1 --num-jobs 3", "true");
    w.ok(&format!("jobs wait {ids}"));
    assert_eq!(column(&w, &ids, "region"), ["two"; 3]);
}
