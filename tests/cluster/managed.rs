//! Managed jobs on one site.

use std::fs;

use serde_json::Value;

use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{TOW, World, eventually, finish, put};

on_both_runtimes!(a_sweep_runs_in_containers);

/// Oldest first.
pub fn jobs(w: &World, which: &str) -> Vec<Value> {
    let mut all = w.json(&format!("jobs queue -a {which}")).as_array().unwrap().clone();
    all.sort_by_key(|job| (job["job_id"].as_u64(), job["task_id"].as_u64()));
    all
}

pub fn column(w: &World, which: &str, key: &str) -> Vec<String> {
    jobs(w, which)
        .iter()
        .map(|job| job[key].as_str().map_or(job[key].to_string(), String::from))
        .collect()
}

pub fn secrets_left(w: &World) -> String {
    finish(w.command("grep").args(["-rlsa", "hunte[r]2"]).arg(w.home.join(".towline")), "").stdout
}

#[test]
fn a_job_has_its_own_copy_of_a_snapshot_and_ends_with_its_task() {
    let w = World::sandbox();
    w.write("code/data", "first\n");
    w.write("mounted", "shown\n");
    w.write(
        "task.yaml",
        format!(
            "name: train\nnum_nodes: 2\nworkdir: code\nresources: {{accelerators: H100:2}}\nsecrets: {{TOKEN: }}\nfile_mounts: {{{}/in: mounted}}\n\
             setup: python3 -c 'import site; open(site.getsitepackages()[0] + \"/mine.py\", \"w\")'\n\
             run: |\n  python3 -c 'import mine' && echo $(cat data {0}/in) $CUDA_VISIBLE_DEVICES ${{#TOKEN}} $SKYPILOT_MANAGED_JOB_ID\n  \
             [ $SKYPILOT_NODE_RANK = 1 ] || {{ sleep 1; echo changed >data; echo $VIRTUAL_ENV >env; }}",
            w.home.display()
        ),
    );
    let ran = w
        .ok("jobs launch -y task.yaml --secret TOKEN=hunter2")
        .says("Outputs are kept in")
        .says("Sent 2 files");
    assert_eq!(ran.lines(), ["first shown 0,1 7 1"; 2]);
    assert_eq!((w.squeue("%i"), secrets_left(&w)), (String::new(), String::new()));
    let again = w.ok("jobs launch -y -d task.yaml --secret TOKEN=a");
    assert!(again.stdout == "2\n" && !again.stderr.contains("Sent"));
    w.write("code/data", "later\n");
    assert_eq!(w.ok("jobs logs -n train").lines(), ["first shown 0,1 1 2"; 2]);
    assert_eq!(fs::read_dir(w.local("home/.towline/snapshots")).unwrap().count(), 1);
    w.ok("jobs gather 1 got");
    let packages = fs::read_to_string(w.project("got/env")).unwrap();
    assert!(
        packages.starts_with("/tmp/towline-") && !std::path::Path::new(packages.trim()).exists()
    );
    w.ok("jobs queue -v").says("#RECOVERIES").says("2x(H100:2").says("Slurm (local/gpu)");

    w.ok("jobs launch -y -d sleep 600");
    w.tow("jobs logs 3 --no-follow", &[]).exits(101);
    w.ok("clean -y --runs").says("job 1").says("job 2");
    assert_eq!(fs::read_dir(w.local("home/.towline/snapshots")).unwrap().count(), 1);
    w.tow("jobs logs 1", &[]).exits(102);
    w.ok("jobs cancel -y 3");
    assert_eq!(w.squeue("%i"), "");
    w.tow("jobs wait 3", &[]).exits(103);

    // It has until Slurm's KILL to save its state, also where no cgroup tracks it.
    let save = "trap 'sleep 1; echo saved; exit' TERM; echo began; sleep 600 & wait";
    let id = w.run("jobs launch -y -d", save).stdout;
    eventually(|| w.tow(&format!("jobs logs --no-follow {id}"), &[]).stdout.contains("began"));
    w.ok(&format!("jobs cancel -y {id}"));
    assert!(w.tow(&format!("jobs logs {id}"), &[]).exits(103).lines().contains(&"saved"));
}

#[test]
fn errors_are_retried_as_far_as_the_task_allows() {
    let w = World::sandbox();
    let task = |recovery: &str, run: &str| {
        w.write("task.yaml", format!("resources: {{job_recovery: {recovery}}}\nsetup: echo set up\nrun: |\n  echo >>tries; n=$(wc -l <tries); {run}"));
        w.ok("jobs launch -y -d task.yaml");
    };
    task("{max_restarts_on_errors: 1}", "echo $SKYPILOT_TASK_ID; exit 3");
    task("{recover_on_exit_codes: [33], strategy: FAILOVER}", "exit $((n < 3 ? 33 : 0))");
    task("{recover_on_exit_codes: 33}", "exit $((n < 2 ? 33 : n < 3 ? 4 : 0))");
    // Slurm's own words stand in for the kernel, since the sandbox limits no memory.
    task("EAGER_NEXT_REGION", "echo 'srun: error: node1: task 0: Out Of Memory'; exit 137");
    w.tow("jobs wait 1-4", &[])
        .exits(100)
        .says("Job 1: FAILED (exit code 3)")
        .says("1 succeeded, 3 failed");
    assert_eq!(column(&w, "", "recovery_count"), ["1", "2", "1", "0"]);
    assert_eq!(column(&w, "", "end_reason"), ["exit", "exit", "exit", "out_of_memory"]);
    let log = w.tow("jobs logs 1", &[]).exits(100);
    let [setup, first, note, second] = log.lines()[..] else { panic!("{log:?}") };
    assert!(
        setup == "set up"
            && first == second
            && first.starts_with("sky-managed-")
            && note.contains("recovery 1")
    );
    w.ok("jobs retry -y 2-3").says("job 3 again");
    w.ok("jobs wait 3");
}

#[test]
fn a_pipeline_stops_at_its_failing_stage_and_is_retried_from_there() {
    let w = World::sandbox();
    let mended = w.home.join("mended");
    w.write(
        "pipeline.yaml",
        format!(
            "name: flow\n---\nname: make\nrun: echo made >>out\n---\nname: check\nrun: test -e {}\n---\nname: use\nsecrets: {{A: }}\nrun: cat out\n---\nrun: echo $SKYPILOT_TASK_IDS | wc -w",
            mended.display()
        ),
    );
    w.ok("jobs launch -y -d pipeline.yaml --secret A=hunter2");
    w.kill_daemon();
    eventually(|| w.squeue("%i").is_empty());
    assert_eq!(secrets_left(&w), "");
    w.tow("jobs wait flow", &[]).exits(100).says("task check: exit code 1");
    assert_eq!(column(&w, "1", "status"), ["SUCCEEDED", "FAILED", "CANCELLED", "CANCELLED"]);
    assert_eq!(column(&w, "1", "end_reason")[2..], ["earlier_task"; 2]);
    put(&mended, "");
    w.tow("jobs retry -y flow", &[]).exits(1).says("--secret A");
    w.ok("jobs retry -y flow --secret A=b");
    assert_eq!(w.ok("jobs logs 1").lines(), ["made", "4"]);
    assert_eq!(w.ok("jobs logs 1 use").lines(), ["made"]);

    // An old Slurm starts a stage whose forerunner it has forgotten.
    w.wrap(
        "sbatch",
        "[[ $* != *afterok* ]] || set -- \"${@/afterok/afterany}\"; exec $real \"$@\"",
    );
    fs::remove_file(mended).unwrap();
    w.tow("jobs launch -y pipeline.yaml --secret A=b", &[]).exits(100);
    assert_eq!(column(&w, "2", "start_at")[2..], ["null"; 2]);
}

#[test]
fn a_group_ends_with_its_primary_task() {
    let w = World::sandbox();
    let flag = w.home.join("serving");
    w.write(
        "group.yaml",
        format!(
            "name: pair\nexecution: parallel\nprimary_tasks: [client]\ntermination_delay: 1s\n---\nname: server\nrun: touch {0}; sleep 600\n---\n\
             name: client\nrun: until [ -e {0} ]; do sleep 0.1; done; echo $SKYPILOT_JOBGROUP_NAME",
            flag.display()
        ),
    );
    w.ok("jobs launch -y -d group.yaml");
    w.kill_daemon();
    eventually(|| w.squeue("%i").is_empty());
    assert_eq!(w.ok("jobs logs 1 client").lines(), ["pair"]);
    w.ok("jobs wait 1");
    assert_eq!(column(&w, "1", "end_reason"), ["primary_ended", "exit"]);
}

#[test]
fn a_preempted_job_recovers_with_no_daemon() {
    let conf = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nSchedulerParameters=sched_interval=2\n\
        PartitionName=urgent Nodes=node1,node2 PriorityTier=2";
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", conf)]);
    // It exits with 0 once it has saved, which must not pass for success.
    let script = "echo $SKYPILOT_TASK_ID ${#A_KEY}; [ ! -e saved ] || exit 0; trap 'exit 0' TERM; touch saved; sleep 600 & wait";
    w.run("jobs launch -y -d --partition gpu --gpus H100:8 --env A_KEY=hunter2", script);
    let workdir = column(&w, "1", "workdir").remove(0);
    eventually(|| std::path::Path::new(&workdir).join("saved").exists());
    w.kill_daemon();
    w.ssh("sbatch --wait -p urgent -N2 --gres gpu:8 -o /dev/null --wrap true").exits(0);
    eventually(|| w.squeue("%i").is_empty());
    assert_eq!(secrets_left(&w), "");
    let log = w.ok("jobs logs 1");
    let ids: Vec<_> =
        log.lines().into_iter().filter(|line| line.starts_with("sky-managed-")).collect();
    assert!(ids.len() == 2 && ids[0] == ids[1] && ids[0].ends_with(" 7"), "{log:?}");
    assert_eq!(column(&w, "1", "recovery_count"), ["1"]);
}

/// Slurm looks at time limits every 30 s. It forgets a job here after 2.
#[test]
fn a_time_limit_ends_a_job_or_sends_it_on_to_a_new_slot() {
    let w = World::sandbox_with(&[(
        "TOW_TEST_SLURM_CONF",
        "MinJobAge=2\nSchedulerParameters=sched_interval=2",
    )]);
    w.write(
        "task.yaml",
        "resources: {job_recovery: {max_restarts_on_timeout: 1, timeout_grace: 100}}\n\
         run: |\n  [ ! -e saved ] || [ $SKYPILOT_JOB_RANK = 1 ] || exit 0\n  trap 'touch saved; exit 0' TERM; sleep 600 & wait",
    );
    w.ok("jobs launch -y -d task.yaml --time 2 --num-jobs 2");
    for name in ["late", "killed"] {
        w.ok(&format!("jobs launch -y -d -n {name} --time 10 sleep 600"));
    }
    eventually(|| column(&w, "3-4", "status") == ["RUNNING"; 2]);
    let ids = column(&w, "3-4", "slurm_job_id");
    w.kill_daemon();
    w.ssh(&format!("scontrol update job={} EndTime=now+1; scancel {}", ids[0], ids[1])).exits(0);
    eventually(|| !w.ssh("squeue -h -t all -o %j").stdout.contains("late"));
    w.tow("jobs wait 1-4", &[]).exits(100);
    assert_eq!(column(&w, "", "end_reason"), ["exit", "timeout", "timeout", "cancelled"]);
    assert_eq!(column(&w, "", "recovery_count"), ["1", "1", "0", "0"]);
}

#[test]
fn the_usual_loop_and_its_one_command() {
    let w = World::sandbox();
    w.write("train.yaml", "workdir: .\nenvs: {LR: }\nrun: echo $LR $STEPS ${#WANDB_API_KEY} ${#OWN_TOKEN} | tee result; [ \"$LR\" != bad ]");
    for (name, text) in [("a", "LR=1"), ("b", "LR='2 x'\nOWN_TOKEN=hunter2"), ("c", "LR=bad")] {
        w.write(&format!("configs/{name}"), text);
    }
    let script = format!(
        "for f in configs/*; do {TOW} jobs launch -n train-$(basename $f) -y -d train.yaml --env-file $f --env WANDB_API_KEY; done"
    );
    let looped = finish(w.command("sh").env("WANDB_API_KEY", "hunter2"), &script).exits(0);
    assert_eq!(looped.stderr.matches("Sent ").count(), 1);
    w.tow("jobs wait train-*", &[]).exits(100).says("2 succeeded, 1 failed");

    let sweep = "jobs launch -y -n grid train.yaml --env-files configs/* --sweep STEPS=10,2\\,0 --max-parallel 2";
    w.tow(sweep, &[]).exits(100).says("Job 9: FAILED (configs/c STEPS=2,0: exit code 1)");
    let table = w.ok("jobs queue").stdout;
    assert!(
        table.lines().count() == 5
            && table.contains("4-9")
            && table.contains("4 succeeded, 2 failed"),
        "{table}"
    );
    assert_eq!(w.ok("jobs queue grid").stdout.lines().count(), 7);
    assert_eq!(column(&w, "-s failed", "job_id"), ["3", "8", "9"]);
    assert_eq!(
        jobs(&w, "6")[0]["parameters"].to_string(),
        r#"{"STEPS":"10","LR":"2 x","OWN_TOKEN":"********"}"#
    );
    w.ok("jobs gather grid result got");
    let result = |id| fs::read_to_string(w.project(&format!("got/{id}/result"))).unwrap();
    assert_eq!([4, 7].map(result), ["1 10 0 0\n", "2 x 2,0 0 7\n"]);
    assert_eq!(
        finish(
            w.command("grep")
                .args(["-rlsa", "hunte[r]2", "--exclude-dir=configs"])
                .arg(w.home.join(".towline")),
            ""
        )
        .stdout,
        ""
    );

    w.write("mounts.yaml", "file_mounts: {data: $SET}\nrun: 'true'");
    for (flags, code, words) in [
        ("train.yaml --sweep STEPS=1", 1, "--env LR"),
        ("train.yaml --sweep LR", 2, "LR=0.01,0.1"),
        ("train.yaml --sweep LR=1 --sweep 1A=2", 2, "not a variable name"),
        ("train.yaml --env-files none/*", 2, "no file matches"),
        ("mounts.yaml --sweep SET=a,b", 2, "swept variable"),
    ] {
        w.tow(&format!("jobs launch -y {flags}"), &[]).exits(code).says(words);
    }
}

/// A wrapper stands in for the limit, which needs accounting.
#[test]
fn jobs_are_held_back_under_a_submit_limit_and_fed_in() {
    let w = World::sandbox();
    let limit = "n=$(squeue -hr | wc -l); [[ $* =~ --array=0-([0-9]+) ]]\n\
        ((n + BASH_REMATCH[1] + 1 <= 4)) || { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }\nexec $real \"$@\"";
    w.wrap("sbatch", limit);
    let (go, out) = (w.home.join("go"), w.home.join("out"));
    let script = format!(
        "until [ -e {} ]; do sleep 0.2; done; echo $SKYPILOT_JOB_RANK >>{}",
        go.display(),
        out.display()
    );
    w.run("jobs launch -y -d --num-jobs 12", &script)
        .says("held back on this computer: 8 of 12 jobs")
        .says("job 5: the site takes no more of your jobs");
    w.ok("jobs launch -y -d true").says("1 of 1 job");
    w.ok("jobs cancel -y 12");
    w.kill_daemon();
    w.ok("jobs queue").says("8 jobs held back");
    put(&go, "");
    w.tow("jobs wait 1-13", &[]).exits(103).says("12 succeeded, 1 cancelled");
    let mut ranks: Vec<u32> =
        fs::read_to_string(out).unwrap().lines().map(|rank| rank.parse().unwrap()).collect();
    ranks.sort_unstable();
    assert_eq!(ranks, Vec::from_iter(0..11));
}

#[test]
fn max_parallel_holds_across_arrays() {
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", "MaxArraySize=3")]);
    let here = w.home.join("running");
    fs::create_dir(&here).unwrap();
    let script = format!(
        "cd {}; touch $SKYPILOT_JOB_RANK; sleep 1; n=$(ls | wc -l); rm $SKYPILOT_JOB_RANK; [ $n -le 2 ]",
        here.display()
    );
    w.run("jobs launch -y --num-jobs 7 --max-parallel 2", &script).says("7 succeeded");
}

fn a_sweep_runs_in_containers(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    w.write("data", "sent\n");
    w.write("task.yaml", "workdir: .\nfile_mounts: {/in: data}\nsetup: echo $N >/installed\nrun: echo $PWD $(tool) $(cat /installed /in) ${#A_KEY} >out");
    w.ok(&format!("jobs launch -y task.yaml {image} --sweep N=1,2,3 --env A_KEY=abc"));
    w.ok("jobs gather 1-3 out got");
    assert_eq!(
        fs::read_to_string(w.project("got/3/out")).unwrap(),
        "/root/sky_workdir tool 3 sent 3\n"
    );
    assert_eq!(fs::read_dir(w.local("home/.towline/images")).unwrap().count(), 1);
    assert_eq!(fs::read_dir(w.home.join("nodes")).unwrap().count(), 0);
    w.tow(&format!("jobs launch -y {image}0 true"), &[])
        .exits(100)
        .says("FAILED_PRECHECKS")
        .says("no such image");
}
