use crate::world::{World, put};

#[test]
fn each_mistake_gets_its_cause_and_queues_nothing() {
    let w = World::sandbox();
    w.write("broken.yaml", "run: [a\nname: x");
    w.write(
        "cloud.yaml",
        "resources: {infra: aws/us-east-1, use_spot: true, image_id: ami-1}\nrun: 'true'",
    );
    w.write("needs.yaml", "envs: {LR: }\nrun: 'true'");
    w.write("mount.yaml", "file_mounts: {/data: {source: ., mode: MOUNT}}");
    w.write("job.sh", "#!/bin/bash\n#SBATCH --gres=gpu:a100:2\nsrun x");
    for (line, code, words) in [
        ("broken.yaml", 1, "broken.yaml:2: this is not valid YAML"),
        ("absent.yaml", 1, "there is no file absent.yaml"),
        ("cloud.yaml", 1, "--infra slurm"),
        ("needs.yaml", 1, "--env LR=VALUE"),
        ("mount.yaml", 1, "mode: COPY"),
        ("job.sh", 1, "`tow convert job.sh`"),
        ("--gpus B300 true", 1, "has H100, not B300"),
        ("--gpus H100:16 true", 1, "--gpus H100:8 --num-nodes 2"),
        ("--num-nodes 3 true", 1, "only 2 nodes"),
        ("--infra slurm/locl true", 1, "did you mean `local`"),
        ("--partition nope true", 1, "it has gpu"),
        ("--workdir nowhere true", 1, "does not exist"),
        ("--image-id docker:ubuntu true", 1, "no Pyxis"),
        ("--config slurm.sbatch_options.constraint=nope true", 1, "Invalid feature specification"),
        ("--memory lots true", 2, "--memory"),
        ("--env UNSET true", 2, "UNSET is not set"),
        ("-c 9lives true", 2, "start with a letter"),
    ] {
        w.tow(&format!("launch -y {line}"), &[]).exits(code).says(words);
    }
    w.ok("convert job.sh").says("resources:\n  accelerators: A100:2");
    w.ok("launch --dryrun cloud.yaml --infra slurm")
        .says("cloud aws, region us-east-1, spot, machine image ami-1");
    assert_eq!(w.squeue("%i"), "");
    assert_eq!(w.json("status"), serde_json::json!([]));
}

#[test]
fn a_missing_or_malformed_sites_file_is_explained() {
    let w = World::bare();
    w.tow("check", &[]).exits(1).says(".slurm/config does not exist").says("HostName");
    put(&w.home.join(".slurm/config"), "Host a\n  Port twenty\n");
    w.tow("check", &[]).exits(1).says("config:2: `twenty` is not a port number");
    put(&w.home.join(".slurm/config"), "Host a\n  User \"me\n");
    w.tow("gpus list", &[]).exits(1).says("config:2: a quote is not closed");
    w.tow("logs dev", &[]).exits(1).says("no allocation named `dev`");
}
