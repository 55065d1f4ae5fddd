//! Allocations that end themselves, stop, start, and come back from a requeue.

use std::process::Stdio;

use crate::gateway::sh;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{World, eventually, put};

on_both_runtimes!(new_nodes_get_the_setup_again);

/// The runners' minute lasts 30 s here, which is two of a session's reports.
#[test]
fn idle_allocations_end_with_no_daemon_and_busy_ones_do_not() {
    let (w, connected) = (World::sandbox(), World::sandbox());
    for world in [&w, &connected] {
        put(&world.local("home/.bash_profile"), "export TOW_RUNNER_MINUTE=30");
    }
    let shells = [("shell", ""), ("ignored", " --wait-for jobs")].map(|(name, flag)| {
        connected.ok(&format!("launch -y -c {name} -i 1{flag}"));
        let mut ssh = connected.command("ssh");
        ssh.args(["-F", "../.ssh/config", name, "cat"])
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    });
    w.settings("slurm: {cluster_configs: {local: {autostop: 1m}}}");
    w.write(
        "task.yaml",
        "resources: {autostop: {idle_minutes: 1, wait_for: none}}\nrun: sleep 600",
    );
    w.ok("launch -y -d -c job sleep 600").says("stops after 1 minute");
    w.ok("launch -y -c off");
    w.ok("autostop off --cancel");
    w.ok("launch -y -c setting");
    sh(&w, "ssh setting 'touch here; sleep 600' >/dev/null 2>&1 &");
    eventually(|| w.local("home/here").exists());
    w.ok("launch -y -c flag --down true");
    w.ok("launch -y -d -c field task.yaml");
    w.ok("launch -y -c command -i -1");
    w.ok("autostop command -i 1 --down");
    let status = w.json("status command job");
    assert_eq!((&status[0]["autostop"], &status[0]["to_down"]), (&1.into(), &true.into()));
    assert!(status[0]["idle_since"].is_i64() && status[1]["idle_since"].is_null());
    w.kill_daemon();

    let held = |w: &World| {
        let mut names: Vec<String> =
            w.squeue("%j").lines().map(|job| job.split('-').next().unwrap().into()).collect();
        names.sort();
        names
    };
    eventually(|| held(&w) == ["job", "off"]);
    assert_eq!(held(&connected), ["shell"]);
    w.ok("status")
        .says("setting: it was idle for 1 minute")
        .says("field: it was idle")
        .says("flag was released: it was idle");
    assert_eq!(w.json("status").as_array().unwrap().len(), 4);
    assert_eq!(w.states("field"), ["CANCELLED"]);
    w.ok("start -y setting");
    assert_eq!(w.json("status setting")[0]["autostop"], 1);
    for mut shell in shells {
        shell.stdin.take();
        shell.wait().unwrap();
    }
}

fn stop_start_and_requeue(w: &World, flags: &str, setups: [&str; 2]) {
    let mount = w.home.join("mounted");
    let mount = mount.display();
    w.write("data", "sent\n");
    w.write(
        "task.yaml",
        format!("num_nodes: 2\nenvs: {{A: a}}\nsecrets: {{B: }}\nfile_mounts: {{{mount}: data}}\nsetup: printf $A$B, >>setups"),
    );
    w.ok(&format!("launch -y -c dev task.yaml --secret B=b {flags}"));
    let look = |nodes: &str| {
        w.run(&format!("exec dev {nodes}"), &format!("echo $(cat setups {mount})")).lines().concat()
    };
    w.ok("exec dev -d sleep 600");
    w.ok("stop -y dev");
    assert_eq!(w.squeue("%i"), "");
    w.ok("status").says("STOPPED").says("it was stopped");
    w.tow("exec dev true", &[]).exits(1).says("tow start dev");
    let _ = std::fs::remove_file(w.home.join("mounted"));
    if !flags.is_empty() {
        w.tow("start -y dev", &[]).exits(1).says("--secret B");
    }
    w.ok("start -y dev --secret B=c");
    assert_eq!(look("--point host=1"), setups[0]);

    w.run("exec dev -d", "echo once >>runs; sleep 600");
    eventually(|| w.workdir("dev").join("runs").exists());
    let before = sh(w, "ssh dev 'echo $TOW_SCRATCH'").stdout;
    let _ = std::fs::remove_file(w.home.join("mounted"));
    w.ssh("scontrol requeue $(squeue -ho %i)").exits(0);
    eventually(|| {
        ![String::new(), before.clone()].contains(&sh(w, "ssh dev 'echo $TOW_SCRATCH'").stdout)
    });
    let times = w.squeue("%V %S");
    let (requeued, started) = times.split_once(' ').unwrap();
    assert!(requeued < started, "a start within the same second would be refused: {times}");
    assert_eq!(look("--point host=1"), setups[1]);
    assert_eq!(w.ok("exec dev cat runs").lines(), ["once"]);
    w.ok("status").says("Slurm requeued it");
    assert!(w.states("dev")[4].starts_with("FAILED"));
    w.ok("down -y dev");
    w.tow("start -y dev", &[]).exits(1).says("was released");
}

#[test]
fn the_host_keeps_what_setup_made() {
    stop_start_and_requeue(&World::sandbox(), "", ["ab,ab,sent"; 2]);
}

fn new_nodes_get_the_setup_again(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    stop_start_and_requeue(&w, &image, ["ab,ab,ac,ac,sent", "ab,ab,ac,ac,a,a,sent"]);
    assert_eq!(std::fs::read_dir(w.home.join("nodes")).unwrap().count(), 0);
}

#[test]
fn status_tells_of_a_preemption() {
    let conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=node1,node2 PriorityTier=2";
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", conf)]);
    w.ok("launch -y -c dev --partition gpu --gpus H100:8 --num-nodes 2");
    w.ok("launch --dryrun --gpus H100").says("*  local/gpu").says("by preempting");
    w.ssh("sbatch -p urgent --gres gpu:1 -o /dev/null --wrap true").exits(0);
    eventually(|| w.json("status")[0]["last_event"] == "it was preempted");
}

#[test]
fn a_requeue_ends_the_running_job_at_once_and_keeps_the_waiting_ones() {
    // Under cgroups the runner outlives the jobs, and sees their GPUs come free.
    let w = crate::production::Production::start("");
    w.run("launch -y -d -c dev --gpus H100:1", "sleep 600");
    w.ok("exec dev -d sleep 600");
    w.run("exec dev -d --gpus H100:1 --secret S=kept", "echo $S");
    eventually(|| w.states("dev") == ["RUNNING", "RUNNING", "PENDING"]);
    w.ssh("scontrol requeuehold $(squeue -ho %i)").exits(0);
    eventually(|| w.states("dev")[1].starts_with("FAILED"));
    w.tow("logs dev 2 --no-follow", &[]).exits(100);
    assert_eq!(w.states("dev")[2], "PENDING");
    w.ssh("scontrol release $(squeue -ho %i)").exits(0);
    assert_eq!(w.ok("logs dev 3").lines(), ["kept"]);
}
