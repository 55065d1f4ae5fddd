//! What work uses of its nodes, and what is done about GPUs that idle. `fixtures/gpus/nvidia-smi` stands in for the real tool.

use std::fs;

use serde_json::{Value, json};

use crate::managed::column;
use crate::pool_faults::set_minute;
use crate::pools::launch;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::terminal::Terminal;
use crate::world::{TOW, World, chmod, eventually, finish, only_entry, put};

on_both_runtimes!(a_job_in_a_container_is_measured);

/// Holds 200 MiB and a core until the test makes `~/go`. It does so in a step, which is no child of the worker's.
const HOG: &str = r#"srun --overlap -N1 -n1 -w $SLURMD_NODENAME python3 -c "
import os
held = bytearray(b'x') * (200 << 20)
while not os.path.exists('$TOW_REAL_HOME/go'): os.nice(1)""#;
/// A busy machine may take a sample late, so the test says when there has been one.
const UNTIL_SAMPLED: &str = "until rm $TOW_REAL_HOME/sampled 2>/dev/null; do sleep 0.1; done";
const POLICY: &str = "utilization_policy: {min_gpu_utilization: 10, time_window: 5m}";

/// `orders` are for the stand-in's cards, on one node or on `all`.
pub fn set_gpus(w: &World, node: &str, orders: &str) {
    let tool = w.local("home/bin/nvidia-smi");
    if !tool.exists() {
        put(&tool, include_str!("../../fixtures/gpus/nvidia-smi"));
        chmod(&tool, 0o755);
    }
    put(&w.local("home/gpus/new"), format!("{orders}\n"));
    fs::rename(w.local("home/gpus/new"), w.local("home/gpus").join(node)).unwrap();
}

/// For each node with a reading, the use of each GPU.
fn uses(w: &World, name: &str) -> Value {
    let of_node = |node: &Value| -> Value {
        node["gpus"].as_array().unwrap().iter().map(|gpu| gpu["utilization"].clone()).collect()
    };
    let top = w.json(&format!("top {name}"));
    top[0]["nodes"].as_array().into_iter().flatten().map(of_node).collect()
}

fn metrics(w: &World, request: Value) -> Value {
    w.v1("metrics", request).pop().unwrap()["result"].clone()
}

#[test]
fn running_work_is_measured_and_its_record_outlives_it() {
    let w = World::sandbox();
    set_minute(&w, 8);
    w.ok("top").says("Nothing is running");
    w.ok("usage").says("No GPUs were held in the last 7d");
    set_gpus(&w, "all", "90 0 40 0");
    set_gpus(&w, "node2", "70 N/A 40 0");
    launch(&w, "-n train --num-nodes 2 --gpus H100:2 --memory 64", HOG);
    eventually(|| uses(&w, "train") == json!([[90.0, 0.0], [70.0, null]]));
    eventually(|| {
        let node = w.json("top 1-3")[0]["nodes"][1].clone();
        node["cpus"].as_f64() > Some(0.0) && (0.2..0.4).contains(&node["memory"].as_f64().unwrap())
    });
    w.ok("top -v").says("2x H100:2").says("53% █████░░░░░").says("1 idle, 1 unknown").says("GPU 1");
    w.ok("top trian").says("Nothing of that name");
    let mut live = Terminal::start(&w, &[TOW, "top"]);
    assert_eq!(live.shows("53%").types("g").shows("node2").types("q").ends(), 0);

    // Where Slurm hides no GPU, each job still has its own.
    w.ok("launch -y -c dev --gpus H100:2");
    eventually(|| uses(&w, "dev") == json!([[40.0, 0.0]]));
    let job = std::thread::scope(|threads| {
        threads.spawn(|| {
            eventually(|| metrics(&w, json!({"name": "dev", "job_id": 1}))["used"]["gpus"] == 1);
            w.ssh("touch ~/sampled");
        });
        w.run("exec dev --gpus H100:1", &format!("sleep 6; {UNTIL_SAMPLED}"))
    });
    let job = job.says("Used while it ran: GPUs 40% busy,");
    assert_eq!(job.stdout, "");
    let of_job = metrics(&w, json!({"name": "dev", "job_id": 1}));
    assert_eq!((&of_job["used"]["gpus"], &of_job["is_shared"]), (&json!(1), &json!(true)));

    w.ssh("touch ~/go");
    // The mean of 90, 0 and 70 is over all samples, and one node may have taken one more than the other.
    let ended = w.ok("jobs wait 1");
    let mean = w.json("jobs queue -v")[0]["used"]["gpu_utilization"].as_f64().unwrap();
    assert!((50.0..57.0).contains(&mean), "{mean}");
    ended.says("Used: GPUs 5").says("% busy (1 unknown), peak GPU memory 45 of 80 GiB,");
    w.ok("jobs queue -v").says("peak memory 0.2 of 64 GiB");
    assert_eq!(w.json("jobs queue -v")[0]["used"]["unread_gpus"], 1);
    assert_eq!(w.json("jobs queue")[0].get("used"), None);
    let plotted = metrics(&w, json!({"job": 1}));
    assert_eq!(plotted["nodes"][1][1]["gpus"][1]["utilization"], Value::Null);
    assert_eq!(plotted["nodes"][1][1]["node"], "node2");

    // A driver that hangs holds up nothing, and its GPUs are not taken for idle.
    set_gpus(&w, "all", "hang");
    w.run("exec dev", "true");
    eventually(|| uses(&w, "dev") == json!([[null, null]]));
    w.ok("down -y dev");
    set_gpus(&w, "all", "90 0 40 0");

    launch(&w, "-n grid --workers 1 --gpus H100:1", &format!("sleep 5; {UNTIL_SAMPLED}"));
    eventually(|| uses(&w, "jobs-2") == json!([[90.0]]));
    w.ssh("touch ~/sampled");
    w.ok("jobs wait 2");
    assert_eq!(metrics(&w, json!({"job": 2}))["used"]["gpu_utilization"], 90.0);
    eventually(|| w.squeue("%i").is_empty() && w.json("top") == json!([]));
    w.write(
        "z.sbatch",
        "#!/bin/bash\n#SBATCH -N2 --gres=gpu:h100:1 --mem=1G\nuntil [ -e ~/end ]; do sleep 0.1; done",
    );
    w.ok("sbatch -y -d z.sbatch");
    eventually(|| uses(&w, "z.sbatch") == json!([[90.0]]));
    w.ok("top").says("only 1 of 2 nodes have a reading");
    w.ssh("touch ~/end");
    w.ok("jobs wait 3");

    let usage = w.json("usage");
    assert_eq!(
        Vec::from_iter((0..4).map(|at| &usage[at]["name"])),
        ["dev", "grid", "train", "z.sbatch"]
    );
    let share =
        |key: &str| usage[2][key].as_f64().unwrap() / usage[2]["gpu_hours"].as_f64().unwrap();
    assert!(
        [share("idle_gpu_hours"), share("unknown_gpu_hours")]
            .iter()
            .all(|own| (0.2..0.3).contains(own))
    );
    w.ok("usage --since 1h").says("local  H100");
    w.ok("clean -y");
    assert_eq!(w.json("usage"), usage);
}

#[test]
fn work_whose_gpus_idle_is_ended_if_it_asks() {
    let w = World::sandbox();
    set_minute(&w, 1);
    set_gpus(&w, "node1", "90 9 90 N/A");
    set_gpus(&w, "node2", "90 0");
    let place = |node: &str| format!("--config slurm.sbatch_options.nodelist={node}");
    let task = format!(
        "{POLICY}\nresources: {{accelerators: 'H100:2', job_recovery: {{max_restarts_on_errors: 3}}}}\nrun: trap 'echo saved; exit 0' TERM; sleep 600 & wait"
    );
    w.write("idle.yaml", task);
    w.ok(&format!("jobs launch -y -d idle.yaml {}", place("node1")));
    eventually(|| column(&w, "1", "status") == ["RUNNING"]);
    w.ok(&format!("jobs launch -y -d idle.yaml {}", place("node1")));
    w.ok(&format!("launch -y -c dev --gpus H100:2 {}", place("node2")));
    // Nothing but a GPU shows that this one is in use.
    w.ok("autostop dev -i 6 --wait-for gpus").says("with no job, shell or use of a GPU");

    w.tow("jobs logs 1", &[])
        .exits(100)
        .says("GPU 1 on node1 has been below 10% for 5 minutes")
        .says("saved");
    assert_eq!(
        [column(&w, "1", "end_reason"), column(&w, "1", "recovery_count")],
        [["idle_gpus"], ["0"]]
    );

    // In an allocation, only a job's own GPUs count, and the nodes stay.
    w.write("busy.yaml", format!("{POLICY}\nresources: {{accelerators: 'H100:1'}}\nrun: until [ -e go ]; do sleep 0.1; done"));
    w.ok("exec -d dev busy.yaml");
    w.tow("exec dev busy.yaml", &[])
        .exits(100)
        .says("FAILED (a GPU stayed below its utilization_policy)");
    w.run("exec dev", "touch go");
    w.ok("wait dev 1");
    let since = |w: &World| w.json("status dev")[0]["idle_since"].as_i64();
    eventually(|| since(&w).is_some());
    let first = since(&w).unwrap();
    eventually(|| since(&w) > Some(first + 11));
    set_gpus(&w, "node2", "4 0");
    eventually(|| w.json("status dev")[0]["status"] == "STOPPED");

    assert_eq!(column(&w, "2", "status"), ["RUNNING"]);
    w.tow("jobs logs 2 --no-follow", &[]).says("a GPU on node1 cannot be read");
    w.ok("jobs launch --dryrun --workers 1 idle.yaml")
        .says("ignored in a pool: utilization_policy");
}

fn a_job_in_a_container_is_measured(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    set_minute(&w, 8);
    // A very short job gets no summary, and a busy machine may take its first sample late.
    let hold = "dd if=/dev/zero bs=200M count=1 2>/dev/null | { sleep 6; until [ -e go ]; do sleep 0.2; done; }";
    std::thread::scope(|threads| {
        threads.spawn(|| {
            eventually(|| w.json("top")[0]["nodes"][0]["memory"].as_f64() > Some(0.19));
            put(&only_entry(&w.local("home/.towline/jobs")).join("1/home/sky_workdir/go"), "");
        });
        w.run(&format!("jobs launch -y {image}"), hold).says("peak memory 0.2 of");
    });
}

/// Runs the sampler's own functions, with no Slurm.
fn sampler(w: &World, script: &str) -> String {
    let parts = [
        include_str!("../../src/script/sh/processes.sh"),
        include_str!("../../src/script/sh/gpu_readings.sh"),
        include_str!("../../src/script/sh/memory.sh"),
        include_str!("../../src/script/sh/sampler.sh"),
    ];
    let ran = finish(
        w.command("bash").arg("-s"),
        &format!("{}\nexec 3>/dev/null\n{script}\n", parts.concat()),
    );
    ran.exits(0).stdout
}

/// The formats are those of nvidia-smi's manual, and of real output of amd-smi and rocm-smi.
#[test]
fn each_makers_tool_is_read() {
    let w = World::bare();
    let nvidia = "0, GPU-a, 25, 802, 12206\n1, GPU-b, [N/A], 10, 12206\n2, GPU-c, 100, [Insufficient Permissions], 12206";
    let amd = "WARNING: User is missing the following required groups: render, video\ngpu,gfx_activity,vcn_activity,total_vram,used_vram\n0,7,\"['N/A', 'N/A']\",65520,10\n1,N/A,\"[0, 0]\",65520,9\n";
    let rocm = "device,GPU use (%),VRAM Total Memory (B),VRAM Total Used Memory (B)\r\ncard0,3,21458059264,27856896\r\ncard1,97,21458059264,0\r\n";
    for (tool, output, status, own, expected) in [
        ("nvidia-smi", nvidia, 0, "SLURM_STEP_GPUS=2,0", "100 - 12206,25 802 12206 "),
        ("nvidia-smi", nvidia, 14, "CUDA_VISIBLE_DEVICES=GPU-b,MIG-a", "- 10 12206,- - - "),
        (
            "nvidia-smi",
            "0, GPU-a, 1, 2, 3\n1, GPU-b, 4, 5, 6",
            0,
            "SLURM_STEP_GPUS=4,5",
            "1 2 3,4 5 6 ",
        ),
        (
            "nvidia-smi",
            "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
            9,
            "",
            "- - -,- - - ",
        ),
        (
            "nvidia-smi",
            "Unable to determine the device handle for GPU0000:17:00.0: Unknown Error",
            255,
            "",
            "- - -,- - - 1",
        ),
        (
            "nvidia-smi",
            "0, GPU-a, $(touch x), 101, -1\n1, GPU-b, 101, 09, 3",
            0,
            "",
            "- 101 -,- - 3 ",
        ),
        ("amd-smi", amd, 0, "", "7 10 65520,- 9 65520 "),
        ("rocm-smi", rocm, 0, "", "3 26 20464,97 0 20464 "),
        ("rocm-smi", "device,GPU use (%)\ncard0,5\ncard1,6", 0, "", "5 - -,6 - - "),
        ("none", "", 0, "", "- - -,- - - "),
    ] {
        w.write("output", output);
        let script = format!(
            "{tool}() {{ cat output; return {status}; }}; TOW_NODE_GPUS=2 {own}; read_gpus; IFS=,; echo \"${{readings[*]}} $gpu_fault\""
        );
        assert_eq!(sampler(&w, &script), format!("{expected}\n"), "{output}");
    }
}

#[test]
fn a_record_stays_small_and_keeps_its_totals_through_a_requeue() {
    let w = World::bare();
    let start = "TOW_HOLD=. node=0 record=./usage-0-0 SLURMD_NODENAME=n step=10 lines=() held=0 ticks=0 peak=0
        read_gpus() { readings=('50 7 9' '0 0 9'); }; find_own_processes() { own_processes=(); }; take_up_record";
    sampler(
        &w,
        &format!(
            "{start}; for _ in {{1..3000}}; do take_sample; done; printf '1 n 99999' >>$record"
        ),
    );
    let script = format!(
        "{start}; take_sample; take_sample; wc -l <$record; head -n 1 $record; tail -n 1 $record"
    );
    let output = sampler(&w, &script);
    let lines = Vec::from_iter(
        output.lines().map(|line| line.split_once(" n ").map_or(line, |(_, rest)| rest)),
    );
    assert!((60..=240).contains(&lines[0].parse().unwrap()), "{output}");
    assert_eq!(
        lines[1..],
        [
            "10 0 0 0 50,7,9,7,10,500,0 0,0,9,0,10,0,10 .",
            "30020 0 0 0 50,7,9,7,30020,1501000,0 0,0,9,0,30020,0,30020 ."
        ]
    );
}

/// Pages that children share count once, and so do files in memory, and a peak that no sample meets.
#[test]
fn a_cgroup_tells_the_memory_where_there_is_one() {
    let w = Production::start("");
    if w.gpus.is_none() {
        return;
    }
    set_minute(&w, 8);
    let script = r#"file=$(mktemp -p /dev/shm); head -c 100M /dev/zero >$file; exec 3<$file; rm $file
        python3 -c 'bytearray(b"x") * (500 << 20)'
        python3 -c '
import os, time
held = bytearray(b"x") * (200 << 20)
[os.fork() for _ in range(3)]
time.sleep(600)'"#;
    launch(&w, "--memory 1", script);
    let about = |amount: &Value, mib: f64| {
        amount.as_f64().is_some_and(|gib| (mib..mib + 90.0).contains(&(gib * 1024.0)))
    };
    eventually(|| about(&w.json("top")[0]["nodes"][0]["memory"], 300.0));
    eventually(|| about(&w.json("jobs queue -v")[0]["used"]["peak_memory"], 595.0));
    w.ok("jobs cancel -y 1");
}
