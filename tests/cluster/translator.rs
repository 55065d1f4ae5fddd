use std::fs;

use crate::world::{World, finish, put};

#[test]
fn a_rendered_script_runs_under_plain_sbatch() {
    let w = World::sandbox();
    w.write(
        "task.yaml",
        "name: my task\nnum_nodes: 2\nresources: {accelerators: H100:2}\nenvs: {V: \"$(id) 'q'\", API_KEY: hush}\n\
         config: {slurm: {sbatch_options: {comment: 'a \"b\" #c \\d'}}}\nsetup: touch ready\n\
         run: |\n  cat <<EOF >rank$SKYPILOT_NODE_RANK\n  $V $API_KEY $CUDA_VISIBLE_DEVICES $(ls ready)\n  EOF\n  \
         [ $SKYPILOT_NODE_RANK = 0 ] && exit; until [ -s rank0 ]; do sleep 0.1; done\n  \
         squeue -h -j $SLURM_JOB_ID -o '%j|%k'; exit 3",
    );
    let script = w.ok("render task.yaml").stdout;
    assert!(!script.contains("hush"));
    put(&w.local("home/job/task.sbatch"), script);
    w.ok("api stop");
    w.ssh("cd ~/job && API_KEY=given sbatch --wait --output=log task.sbatch").exits(3);
    let read = |name: &str| fs::read_to_string(w.local("home/job").join(name)).unwrap();
    assert_eq!([read("rank0"), read("rank1")], ["$(id) 'q' given 0,1 ready\n"; 2]);
    assert_eq!(read("log"), "my task|a \"b\" #c \\d\n");
}

#[test]
fn every_form_passes_shellcheck_with_no_site() {
    let w = World::bare();
    w.write("task.yaml", "resources: {accelerators: H100}\nsecrets: {A: }\nrun: echo $unquoted");
    for flags in [
        "",
        "--hold",
        "--image-id docker:nvcr.io/a/b",
        "--image-id /a.sif",
        "--hold --image-id docker:a --git-url u --git-ref v",
    ] {
        let script = w
            .ok(&format!("render task.yaml {flags}"))
            .says("not fitted to a cluster")
            .says("#SBATCH --gres=gpu:h100:1")
            .stdout;
        assert_eq!(script.contains("sleep infinity"), flags.contains("--hold"));
        assert_eq!(script.contains("--container-image"), flags.contains("docker:"));
        finish(w.command("shellcheck").arg("-"), &script).exits(0);
    }
    w.write("task.yaml", "num_nodes: 2\nfile_mounts: {a: {name: a}, /b: {source: 's3://b'}}\nconfig: {hooks: [{run: 'true'}]}");
    for flags in ["", "--hold --image-id default --git-url u --config slurm.node_workdirs=true"] {
        finish(
            w.command("shellcheck").arg("-"),
            &w.ok(&format!("render task.yaml {flags}")).stdout,
        )
        .exits(0);
    }
}

#[test]
fn slurm_gets_what_the_settings_and_the_node_call_for() {
    let conf = "PartitionName=short Nodes=node1 MaxTime=60 DefCpuPerGPU=3 DefMemPerGPU=1000";
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", conf)]);
    w.settings(
        "slurm: {cluster_configs: {local: {partition_configs: {short: {quota: {account: lab}}}}}}",
    );
    let asked = |flags: &str| {
        w.ok(&format!("launch -y -c dev {flags}"));
        // What was allocated, since squeue's %m shows a per-GPU default on some versions.
        let tres = w.ssh("squeue --noheader --Format=tres-alloc:200").stdout;
        let memory = tres.split(',').find_map(|part| part.strip_prefix("mem=")).unwrap();
        let job = w.squeue(&format!("%P %C {memory} %l %a"));
        w.ok("down -y dev");
        job
    };
    assert_eq!(asked("--gpus H100-SXM:2 --partition short"), "short 6 2000M 1:00:00 lab");
    assert_eq!(asked("--gpus H100:2 --partition short --memory 0.5"), "short 6 512M 1:00:00 lab");
    assert_eq!(
        asked("--gpus H100:4 --cpus 2+ --memory 0.5 --time 2h --account mine"),
        "gpu 16 512M 2:00:00 mine"
    );
    assert_eq!(
        asked("--time 5 --config slurm.omit_directives=[mem,cpus-per-task]"),
        "gpu 1 256M 5:00 (null)"
    );
    w.ok("gpus list -v").says("short").says("01:00:00").says("128 GiB");

    // The wrapper stands in for a submit filter that allows less than the partition says.
    w.wrap("sbatch", "[[ $* == *--time=* ]] && { echo 'at most 30 minutes of walltime' >&2; exit 1; }; exec $real \"$@\"");
    w.ok("api stop");
    w.ok("launch --dryrun --partition short").says("Slurm refused 01:00:00");
    w.tow("launch --dryrun --time 45", &[]).exits(1).says("at most 30 minutes").says("--time");
}

#[test]
fn validate_needs_no_cluster_daemon_or_local_path() {
    let w = World::bare();
    let task = "workdir: nowhere\nresources: {cloud: AWS, accelerators: {H100:8, L4: 1}, disk_size: 9}\nenvs: {É_: 1}\n".replace("É_: 1", "A: é, B: ");
    let utf16: Vec<u8> = format!("\u{feff}{}", task.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    w.write("clean.yaml", &task);
    w.write("windows.yaml", utf16);
    let found = w.json("validate clean.yaml");
    assert_eq!(found, w.json("validate windows.yaml"));
    let task = &found["tasks"][0];
    assert_eq!(task["envs"], serde_json::json!({"A": "é", "B": null}));
    assert_eq!(
        (task["alternatives"][0]["gpu"].as_str(), task["alternatives"][0]["count"].as_u64()),
        (Some("H100"), Some(8))
    );
    assert!(found["notices"].to_string().contains("disk_size"));
    w.write("huge.yaml", "#".repeat(2 << 20));
    w.tow("validate huge.yaml", &[]).exits(1).says("1 MiB");
    assert!(!w.home.join(".towline").exists());
}

#[test]
#[ignore = "needs PyTorch: set TOW_TEST_TORCH to a python3's directory that has it"]
fn torchrun_spans_two_nodes() {
    let w = World::sandbox();
    put(
        &w.local("home/.bash_profile"),
        format!("PATH={}:$PATH", std::env::var("TOW_TEST_TORCH").unwrap()),
    );
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/multi-node");
    let ran = w.tow("launch -y --workdir", &[example, &format!("{example}/task.yaml")]).exits(0);
    ran.says("rank 0 of 2: the sum is 3").says("rank 1 of 2: the sum is 3");
}
