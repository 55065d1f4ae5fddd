//! Sites that want a request in a form of their own. Wrappers around sbatch stand in for their
//! submit filters.

use std::fs;

use crate::world::World;

fn refuse(w: &World, condition: &str) {
    w.wrap("sbatch", &format!("if {condition}; then echo 'sbatch: error: house rules' >&2; exit 1; fi; exec $real \"$@\""));
}

#[test]
fn each_form_gets_the_same_resources() {
    let w = World::sandbox();
    let held = || w.ssh("squeue -hO tres-alloc:0").stdout.trim().to_string();
    let mut first = None;
    for (gpus, memory) in [
        ("gres", "per_node"),
        ("untyped_gres", "per_cpu"),
        ("per_node", "per_gpu"),
        ("total", "per_cpu"),
    ] {
        w.settings(&format!("slurm: {{request_gpus: {gpus}, request_memory: {memory}}}"));
        let devices = "echo $CUDA_VISIBLE_DEVICES";
        let ran =
            w.run("launch -y -c dev --num-nodes 2 --gpus H100:2 --cpus 4 --memory 8", devices);
        assert_eq!(ran.lines(), ["0,1"; 2], "{gpus}");
        assert_eq!(first.get_or_insert_with(held), &held(), "{gpus}");
        assert_eq!(w.run("exec dev --gpus H100:1", devices).lines(), ["0"]);
        assert_eq!(w.run("exec dev", devices).lines(), ["0,1"]);
        assert_eq!(crate::gateway::sh(&w, &format!("ssh dev-worker1 '{devices}'")).stdout, "0,1\n");
        w.ok("down -y dev");
    }
    w.settings("slurm: {request_memory: none, sbatch_options: {gres: 'lscratch:100,gpu:3'}}");
    w.wrap("sbatch", "exit 0");
    let script = w.ok("render --gpus H100:2 --memory 8 true").says("are ignored").stdout;
    assert!(
        script.contains("--gres=gpu:h100:2,lscratch:100\n") && !script.contains("#SBATCH --mem")
    );
    // Memory then comes with the CPUs, at this site's 256 MiB each.
    assert!(script.contains("--cpus-per-task=32\n"));
}

#[test]
fn check_finds_the_form_and_saves_it() {
    let w = World::sandbox();
    refuse(&w, "[[ $* == *--gres=* || $* == *--mem=* ]]");
    w.settings("slurm: # mine\n  time: 1h\n");
    w.tow("launch -y --gpus H100 true", &[]).exits(1).says("tow check --fix");
    w.ok("check").says("`request_gpus: per_node`, `request_memory: per_cpu`");
    w.ok("check --fix -y -v").says("Saved").says("Slurm would take a job");
    assert!(fs::read_to_string(w.home.join(".towline/config.yaml")).unwrap().contains("# mine"));
    w.ok("jobs launch -y --gpus H100 --memory 4 true");

    w.settings("");
    refuse(&w, "[[ $* == *--mem* ]]");
    w.ok("jobs launch -y --gpus H100 true").says("the site's defaults fill in");
    refuse(&w, "[[ $* == *--mem=* || $* == *--mem-per-cpu=* ]]");
    w.ok("check --fix -y").says("`request_memory: none`");
    w.ok("jobs launch -y --memory 4 true");
    w.settings("");
    refuse(&w, "[[ $* != *--time=* ]]");
    w.tow("launch -y true", &[]).exits(1).says("pass --time");
    w.ok("check").says("pass --time");
}

#[test]
fn listings_show_the_partition_that_the_site_chose() {
    let w =
        World::sandbox_with(&[("TOW_TEST_SLURM_CONF", "PartitionName=cpu Nodes=node2 Hidden=YES")]);
    w.wrap("sbatch", "exec $real \"${@/#--partition=*/--partition=cpu}\"");
    w.ok("launch -y -c dev").says("moves such a job to the partition cpu").says("dev on local/cpu");
    assert_eq!(w.json("status")[0]["zone"], "cpu");
    w.ok("jobs launch -y true");
    assert_eq!(crate::managed::jobs(&w, "1")[0]["zone"], "cpu");
}
