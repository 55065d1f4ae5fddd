//! Accounts, QOSes and their limits, on real slurmdbd.

use crate::managed::jobs;
use crate::production::{Database, Production};
use crate::world::{World, eventually, put};

#[test]
fn the_main_path_runs_under_accounting_and_confinement() {
    let w = Production::start("");
    let openable =
        w.gpus.as_ref().map_or("echo $CUDA_VISIBLE_DEVICES | tr , '\\n' | wc -l".into(), |dir| {
            format!("LC_ALL=C cat {}/gpu* 2>&1 | grep -vc 'not permitted'", dir.display())
        });
    w.write("data", "sent\n");
    w.write("task.yaml", format!("num_nodes: 2\nworkdir: .\nresources: {{accelerators: H100:4, memory: 300MB}}\nsetup: cp data out\nrun: {openable}"));
    assert_eq!(w.ok("launch -y -c dev task.yaml").lines(), ["4", "4"]);
    assert_eq!(w.ok("exec dev --gpus H100:1 printenv CUDA_VISIBLE_DEVICES").lines(), ["0"]);
    assert_eq!(crate::gateway::sh(&w, "ssh dev 'cat $TOW_WORKDIR/out'").stdout, "sent\n");
    // Twelve threads are six cores, and three threads for each GPU would take two of those.
    let meet = "touch met-$SKYPILOT_INTERNAL_JOB_ID; until [ $(ls met-* | wc -l) = 4 ]; do sleep 0.1; done";
    (0..4).for_each(|_| drop(w.run("exec dev -d --gpus H100:1 --num-nodes 2", meet)));
    eventually(|| w.states("dev") == ["SUCCEEDED"; 6]);
    w.run("exec dev -d", "trap 'echo saved >out; exit' TERM; : >trapped; sleep 600 & wait");
    eventually(|| w.workdir("dev").join("trapped").exists());
    w.ok("cancel -ay dev");
    w.ok("gather dev out got");
    assert_eq!(w.ok("exec dev cat out").lines(), ["saved"]);
    if w.gpus.is_some() {
        let greedy = "python3 -c 'b\"x\" * (1 << 30)'";
        w.tow("exec dev", &[greedy]).exits(100).says("it ran out of memory");
        assert_eq!(w.json("queue dev")["dev"][0]["end_reason"], "out_of_memory");
        assert!(!w.tow("exec dev false", &[]).exits(100).stderr.contains("memory"));
        let in_a_step = format!("srun -N1 {greedy}");
        w.tow("exec dev", &[&in_a_step]).exits(100).says("it ran out of memory").says("(slurm) ");
        w.tow("jobs launch -y --memory 200MB", &[greedy]).exits(100).says("it ran out of memory");
        w.write("greedy.sh", format!("#!/bin/sh\n#SBATCH --mem=200M\n{greedy}\nexit 0\n"));
        w.tow("sbatch -y greedy.sh", &[]).exits(100).says("it ran out of memory");
    }
    w.ok("down -y dev");
    w.ok("jobs launch -y --num-jobs 2 --gpus H100:8 --config slurm.sbatch_options.hint=nomultithread true");
    assert_eq!(w.squeue("%i"), "");
}

#[test]
fn limits_are_known_before_anything_is_queued() {
    let w = Production::start(
        "PartitionName=secret Nodes=node2 Hidden=YES\n\
         PartitionName=whole Nodes=node2 Hidden=YES OverSubscribe=EXCLUSIVE\n\
         PartitionName=lean Nodes=node2 Hidden=YES MaxMemPerCPU=1000",
    );
    w.database.admin("add qos odd MaxTRES=cpu=5\nadd qos shut MaxSubmitJobs=0");
    w.database.admin("modify user $USER where account=vision set QOS+=odd,shut");
    eventually(|| w.ssh("sbatch --test-only -q odd --wrap true").code == 0);
    let exclusive = "--config slurm.sbatch_options.exclusive=true";
    w.ssh("scontrol update partition=gpu Nodes=node1 MaxTime=2-0").exits(0);
    w.ok("check")
        .says("vision (default), with the QOS")
        .says("the QOS capped allows 4 GPUs a user")
        .says("the partition speech is not open to the account vision")
        .says("the partition debug allows 00:10:00 a job");
    w.ok("launch -y -c full --gpus H100:8 --qos short")
        .says("00:30:00 (the limit of the QOS short");
    w.ok("launch --dryrun --gpus H100:1")
        .says("*  local/gpu")
        .says("not open to the account vision")
        .says("allows only 00:10:00");
    w.ok("launch --dryrun --gpus H100:1 --time 5m").says("*  local/debug");
    w.ok("launch --dryrun --gpus H100:1 --account speech").says("*  local/speech");
    w.ok("launch --dryrun --gpus H100:4 --partition secret").says("1x(H100:4, 12 CPUs, 64 GiB)");
    let h100 = |flags: &str| {
        let row = w.json(&format!("gpus list {flags}"))["H100"][0].clone();
        (row["free"].as_u64().unwrap(), row["usable"].as_u64().unwrap())
    };
    assert_eq!(
        (h100("--infra slurm/local/speech"), h100("--infra slurm/local/secret")),
        ((8, 0), (8, 8))
    );
    w.ok("down -y full");

    for (flags, why, instead) in [
        (
            "--qos capped --gpus H100:8",
            "allows 4 GPUs a user",
            "--gpus H100:4, or pass --qos normal",
        ),
        ("--qos short --time 1h", "allows 00:30:00 a job", "--time 00:30:00"),
        ("--qos gpuonly", "no less than 1 GPU", "--gpus GPU:1"),
        ("--partition speech", "not open to the account vision", "--account speech"),
        ("--qos nope", "nvalid qos", "one of yours: capped, few"),
        ("--partition whole --qos capped --gpus H100:1", "would hold whole nodes", "--qos normal"),
        (&format!("--qos capped --gpus H100:1 {exclusive}"), "4 GPUs a user", "leave out"),
        ("--qos odd --cpus 5", "5 CPUs a job", "--cpus 4"),
        ("--partition lean --qos odd --memory 8", "5 CPUs a job", "ask for --memory 4000MB"),
        ("--partition lean --qos odd --memory 8 --cpus 4", "5 CPUs a job", "for --memory 4000MB"),
        ("--qos shut", "allows 0", "--qos normal"),
    ] {
        for command in ["launch", "jobs launch"] {
            w.tow(&format!("{command} -y {flags} true"), &[]).exits(1).says(why).says(instead);
        }
    }
    let refusal = w.tow("launch -y --account nope --gpus H100:1 true", &[]).exits(1).stderr;
    assert!(refusal.lines().nth(1).unwrap().contains("Invalid account"), "{refusal}");
    for (line, names) in [
        ("-A nope", "speech, vision"),
        ("-A Speech -q nope", "--qos may be one of: capped, few"),
        ("-p nope", "--partition may be one of: gpu, speech"),
    ] {
        w.write("wrong.sh", format!("#!/bin/sh\n#SBATCH {line}\ntrue\n"));
        w.tow("sbatch -y wrong.sh", &[]).exits(1).says(names);
    }
    for settings in ["account: nope", "sbatch_options: {account: nope}"] {
        w.settings(&format!("slurm: {{{settings}}}"));
        w.ok("check").says("speech, vision; or correct it in your settings");
    }
    w.settings("");
    w.ok("jobs launch -y --partition lean --qos odd --memory 4000MB true");
    w.ok("jobs launch -y --partition whole --gpus H100:1 true").says("holds 8 GPUs on each");
    w.ok("launch -y -c some --qos capped --gpus H100:3");
    w.ok("launch --dryrun --qos capped --gpus H100:2")
        .says("same limit")
        .says("in use now: 3 GPUs");
    w.settings("slurm: {qos: capped}");
    assert_eq!(h100("--infra slurm/local/gpu"), (5, 1));
    w.settings("");
    w.ok("down -y some");

    w.admin("modify account vision set GrpTRES=cpu=5,mem=3G", "cpu=5(");
    w.ok("check");
    w.ok("jobs launch -y --gpus H100:8 true").says("1x(H100:8, 4 CPUs, 3 GiB)");
    w.admin("modify account vision set GrpTRESMins=gres/gpu=0", "gres/gpu=0(");
    w.ok("check");
    w.tow("launch -y --gpus H100:1 true", &[])
        .exits(1)
        .says("spent its budget")
        .says("--account speech");
    assert_eq!(w.squeue("%i"), "");
}

/// A wrapper stands in for a site that keeps users from its database.
#[test]
fn hidden_limits_are_learned_from_the_pending_reason() {
    let w = Production::start("");
    w.ssh("scontrol update partition=gpu MaxTime=2-0").exits(0);
    w.wrap("sacctmgr", "echo 'Access/permission denied' >&2; exit 1");
    w.admin("modify qos short set MaxTRES=cpu=4", "MaxTRESPJ=cpu=4");
    w.ok("check").says("does not show yours");
    for command in ["launch -c dev", "jobs launch", "jobs launch --num-jobs 2"] {
        w.ok(&format!("{command} -y --qos short --gpus H100:4 --partition gpu true"));
    }
    w.ok("launch --dryrun --partition debug").says("00:10:00 (the limit of the QOS debug");
    w.ok("launch --dryrun").says("allows only 00:10:00");
    w.wrap("scontrol", "[[ $* != *assoc_mgr* ]] && exec $real \"$@\"");
    w.ok("check");
    w.ok("launch --dryrun --partition debug").says("the partition's QOS may set a short one");
    // `dev` runs under another QOS, so it cannot be what fills this one.
    w.tow("launch -y --partition gpu --qos capped --gpus H100:8 true", &[])
        .exits(100)
        .says("never start");
    w.ok("down -y dev");
    for (flags, reason) in [
        ("--qos capped --gpus H100:8", "more than one user may have"),
        ("--qos short --time 1h", "a shorter --time"),
        ("--qos gpuonly", "less than its QOS demands"),
    ] {
        // A reason that other jobs may explain is believed only if none has run since.
        for command in ["launch", "jobs launch"] {
            let ran = w.tow(&format!("{command} -y --partition gpu {flags} true"), &[]);
            ran.exits(100).says("can never start").says(reason);
        }
    }
    w.tow("jobs launch -y --partition speech true", &[])
        .exits(100)
        .says("not open to the account vision");
    w.ok("launch -y -c first --qos capped --gpus H100:4 --partition gpu");
    w.ok("jobs launch -y -d -n second --qos capped --gpus H100:4 --partition gpu true");
    eventually(|| jobs(&w, "second")[0]["details"].to_string().contains("QOSMaxGRESPerUser"));
    w.ok("down -y first");
    w.ok("jobs wait second");
}

#[test]
fn a_job_that_can_never_start_goes_to_another_site() {
    let (w, other) = (Production::start(""), World::sandbox());
    let laptop = w.second_computer();
    let config = laptop.home.join(".slurm/config");
    let second = std::fs::read_to_string(other.local("ssh_config"))
        .unwrap()
        .replace("Host local", "Host spare");
    put(&config, std::fs::read_to_string(&config).unwrap() + &second);
    laptop.ok("check");
    // The daemon still has the old limits.
    w.admin("modify qos normal set MaxTRESPerUser=gres/gpu=4 MaxWall=77", "MaxWallPJ=77");
    laptop.ok("jobs launch -y --gpus H100:8 true");
    assert_eq!(jobs(&laptop, "1")[0]["region"], "spare");
    laptop.ok("launch --dryrun --gpus H100:8").says("*  spare/gpu").says("allows 4 GPUs a user");
    w.admin("modify qos normal set MaxTRESPerUser=gres/gpu=2 MaxWall=78", "MaxWallPJ=78");
    laptop.ok("launch -y -c dev --gpus H100:4 true").says("ask for --gpus H100:2");
    assert_eq!(laptop.json("status")[0]["region"], "spare");
    assert_eq!(w.squeue("%i"), "");
}

#[test]
fn ones_own_queued_jobs_hold_back_no_others() {
    let w = Production::start("MinJobAge=2");
    let wait = format!("until [ -e {}/go ]; do sleep 0.2; done", w.home.display());
    w.run("jobs launch -y -d -n many --qos few --num-jobs 5", &wait).says("2 of 5 jobs");
    w.settings("slurm: {qos: few}");
    let check = w.ok("check").says("as many jobs as the site allows").stdout;
    assert!(!check.contains("settings.md"), "{check}");
    w.settings("");
    w.ok("jobs launch -y --qos normal true");
    w.write("held.sh", "#!/bin/sh\n#SBATCH -q few -a 1-2\ntrue\n");
    w.write("free.sh", "#!/bin/sh\ntrue\n");
    w.ok("sbatch -yd held.sh");
    w.ok("sbatch -y free.sh");
    w.ok("jobs cancel -y held.sh");
    w.ok("jobs launch -yd -n pooled --qos few --num-jobs 2 --workers 1 true")
        .says("held back on this computer: 1 worker");
    w.ok("jobs cancel -y pooled");
    w.run(
        "jobs launch -y -d -n slow --num-jobs 40 --max-parallel 1 --gpus H100:1 --time 2d",
        &wait,
    );
    eventually(|| w.squeue("%r").contains("JobArrayTaskLimit"));
    w.ok("launch --dryrun --gpus H100:1").says("enough is free now");
    w.ok("jobs cancel -y slow");
    put(&w.home.join("go"), "");
    w.ok("jobs wait many").says("5 succeeded");

    // Only the accounts can tell how these ended, once the controller has forgotten them.
    w.ok("jobs launch -y -d -n lost --num-jobs 2 sleep 600");
    eventually(|| jobs(&w, "lost").iter().all(|job| job["status"] == "RUNNING"));
    w.kill_daemon();
    w.ssh("scancel --me").exits(0);
    eventually(|| {
        w.ssh("squeue -h -t all -o %j").stdout.lines().all(|name| !name.starts_with("lost"))
    });
    w.ssh("for log in ~/.towline/jobs/*/slurm/lost*.log; do : >$log; done").exits(0);
    w.tow("jobs wait lost", &[]).exits(103).says("2 cancelled");
}

/// A wrapper around sbatch stands in for the submit filter's script.
#[test]
fn a_filter_that_picks_the_qos_is_believed() {
    let w = Production::start("JobSubmitPlugins=throttle");
    w.admin("modify qos normal set MaxWall=7", "MaxWallPJ=7");
    w.tow("jobs launch -y --time 20m true", &[]).exits(1).says("--time 00:07:00");
    w.wrap("sbatch", "exec $real --qos=short \"$@\"");
    w.ok("jobs launch -y --time 20m true");
    assert_eq!(w.squeue("%i"), "");
}

#[test]
fn two_clusters_share_a_login_node() {
    let database = Database::start();
    let [near, far] = ["near", "far"]
        .map(|name| World::sandbox_with(&[("TOW_TEST_SLURM_CONF", &database.cluster_conf(name))]));
    let laptop = near.second_computer();
    let config = laptop.home.join(".slurm/config");
    put(&config, std::fs::read_to_string(&config).unwrap().replace("Host far", "Host near far"));
    let settings = "slurm: {cluster_configs: {far: {cluster: far}}}";
    laptop.settings(settings);
    laptop.ok("check").says("far: enabled");
    let which = "echo $SLURM_CLUSTER_NAME";
    assert_eq!(
        laptop.run("launch -y -c dev --infra slurm/far --gpus H100:1", which).lines(),
        ["far"]
    );
    assert_eq!(laptop.run("exec dev", which).lines(), ["far"]);
    assert_eq!(laptop.run("jobs launch -y --infra slurm/far", which).lines(), ["far"]);
    assert_eq!((near.squeue("%T"), far.squeue("%T")), (String::new(), "RUNNING".into()));

    let other = World::bare();
    put(&other.home.join(".slurm/config"), std::fs::read(&config).unwrap());
    other.settings(settings);
    let found = other.json("status -r")[0].clone();
    assert_eq!((&found["region"], &found["status"]), (&"far".into(), &"UP".into()));
    other.ok("down -y dev");
    assert_eq!(far.squeue("%T"), "");
}

#[test]
fn a_launch_that_can_start_asks_about_one_partition() {
    let others: String =
        (1..6).map(|n| format!("PartitionName=p{n} Nodes=node1,node2\n")).collect();
    let w = Production::start(&(others + "PartitionName=far Nodes=node1 AllocNodes=elsewhere"));
    let far = w.json("gpus list --infra slurm/local/far")["H100"][0].clone();
    assert_eq!((&far["free"], &far["usable"]), (&8.into(), &0.into()));
    w.wrap("sbatch", "echo \"$*\" >>~/asked; [[ $* == *test-only* || $* != *partition=gpu* || ! -e ~/shut ]] && exec $real \"$@\"; echo shut >&2; exit 1");
    let trials = || w.ssh("grep -c test-only ~/asked; rm ~/asked").stdout;
    w.ok("launch -y -c one --gpus H100:1 true").says("not asked");
    assert_eq!(trials(), "1\n");
    put(&w.local("home/shut"), "");
    w.ok("launch -y -c two --gpus H100:1 true");
    assert_eq!((trials(), &w.json("status two")[0]["zone"]), ("2\n".into(), &"p1".into()));
}
