//! `config.hooks`, `event_callback` and `job`.

use std::fs;

use crate::managed::column;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{HELD, World, eventually, put};

on_both_runtimes!(hooks_run_in_the_container_as_a_preempted_job_loses_its_nodes);

fn heard(w: &World, file: &str) -> Vec<String> {
    fs::read_to_string(w.home.join(file)).unwrap_or_default().lines().map(String::from).collect()
}

#[test]
fn hooks_run_in_order_before_the_nodes_go_and_need_no_daemon() {
    let w = World::sandbox();
    let log = w.home.join("log").display().to_string();
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nenvs: {{WHO: me}}\nsecrets: {{A_TOKEN: null}}\nconfig:\n  hooks:\n  \
             - run: echo \"$SKYPILOT_HOOK_EVENT $WHO ${{#A_TOKEN}} ${{PWD##*/}} $NODE_RANK\" | tee -a {log}\n  \
             - {{run: sleep 600, events: [stop], timeout: 1}}\n  - {{run: exit 3, events: stop}}\n  - {{run: echo last >>{log}, events: [stop, down]}}\n"
        ),
    );
    let secret = "--secret A_TOKEN=hush-9d2e";
    w.ok(&format!("launch -y -c dev task.yaml {secret}"));
    w.tow("logs dev --hook", &[]).exits(1).says("no such hook");
    w.ok("stop -y dev").says("a hook for stop failed");
    assert_eq!(heard(&w, "log"), ["stop me 9 sky_workdir 0", "last"]);
    w.ok("logs dev --hook")
        .says("hook 2 passed its timeout")
        .says("hook 3 failed with exit code 3");
    assert_eq!(w.ssh("grep -rl hush-9d2e ~/.towline").stdout, "");

    // Slurm takes the nodes, and gives others.
    put(&w.home.join("log"), "");
    w.tow("start -y dev", &[]).exits(1).says("--secret A_TOKEN");
    w.ok(&format!("start -y dev {secret}"));
    w.ssh("scontrol requeue $(squeue -ho %A)").exits(0);
    eventually(|| heard(&w, "log").len() == 2);
    let mut preempted = heard(&w, "log");
    preempted.sort();
    assert_eq!(preempted, ["preemption me 9 sky_workdir 0", "preemption me 9 sky_workdir 1"]);
    put(&w.home.join("log"), "");
    eventually(|| w.json("status dev")[0]["status"] == "INIT");
    w.run("exec dev", "true");
    w.ok("down -y dev").says("Released dev");
    assert_eq!(heard(&w, "log"), ["down me 9 sky_workdir 0", "last"]);
    assert!(w.ok("logs dev 1 --hook stop").says("number is ignored").stdout.starts_with("stop me"));

    // The older form, on nodes that are held already. A minute of autostop is made a second.
    let profile = w.local("home/.bash_profile");
    put(&profile, fs::read_to_string(&profile).unwrap() + "export TOW_RUNNER_MINUTE=1\n");
    put(&w.home.join("log"), "");
    w.ok("launch -y -c idle");
    w.write("idle.yaml", format!("resources: {{autostop: {{idle_minutes: 8, down: true, hook: 'echo $SKYPILOT_HOOK_EVENT >>{log}'}}}}"));
    w.ok("launch -y -c idle idle.yaml");
    w.kill_daemon();
    eventually(|| w.squeue("%i").is_empty());
    assert_eq!(heard(&w, "log"), ["down"]);

    put(&w.home.join("log"), "");
    w.write("task.yaml", fs::read_to_string(w.project("task.yaml")).unwrap() + "run: exit 5");
    w.tow(&format!("jobs launch -y task.yaml {secret}"), &[])
        .exits(100)
        .says("down me 9")
        .says("exit code 5");
    assert_eq!(heard(&w, "log"), ["down me 9 sky_workdir 0", "last"]);
}

fn hooks_run_in_the_container_as_a_preempted_job_loses_its_nodes(runtime: Runtime) {
    let w = Production::start("");
    runtime.prepare(&w);
    let (_registry, image) = Registry::with_busybox(&w);
    let log = w.home.join("log").display().to_string();
    w.write(
        "task.yaml",
        format!(
            "config: {{hooks: [{{run: 'sleep 1; echo $SKYPILOT_HOOK_EVENT $(tool) >>hooked'}}]}}\nevent_callback: echo $JOB_STATUS >>{log}\n\
             run: '[ ! -e began ] || exit 0; touch began; sleep 600'"
        ),
    );
    let flags = format!(
        "-y -d task.yaml --qos scavenger --gpus H100:8 --partition gpu {image} --config slurm.container_runtime={}",
        runtime.name()
    );
    w.ok(&format!("launch -c dev {flags}")).says("event_callback is for `tow jobs launch`");
    w.ok(&format!("jobs launch {flags}"));
    let workdirs = [w.workdir("dev"), column(&w, "1", "workdir")[0].clone().into()];
    eventually(|| workdirs.iter().all(|dir| dir.join("began").exists()));
    w.ssh("sbatch -N2 --gres=gpu:8 -o /dev/null --wrap true").exits(0);
    w.ok("jobs wait 1");
    w.run("exec dev", "true");
    w.ok("down -y dev");
    for dir in workdirs {
        assert_eq!(fs::read_to_string(dir.join("hooked")).unwrap(), "preemption tool\ndown tool\n");
    }
    // The daemon's call for the submission runs beside the job's own.
    let mut statuses = heard(&w, "log");
    statuses.sort_by_key(|status| status != "SUBMITTED");
    assert_eq!(
        statuses,
        ["SUBMITTED", "STARTING", "STARTED", "RECOVERING", "RECOVERED", "SUCCEEDED"]
    );
}

#[test]
fn a_callback_hears_of_each_event_once() {
    let w = World::sandbox();
    let task = |more: &str| {
        let say = format!(
            "echo $JOB_STATUS $TASK_ID $TASK_NAME $EVENT_TYPE $WHO $A_TOKEN >>{}/log-$JOB_ID; exit 1",
            w.home.display()
        );
        w.write(
            "task.yaml",
            format!(
                "name: t\nenvs: {{WHO: \"m'e\", A_TOKEN: hush}}\nevent_callback: {say}\n{more}"
            ),
        )
    };
    let hears = |job: u32, statuses: &[&str]| {
        let file = format!("log-{job}");
        eventually(|| heard(&w, &file).len() >= statuses.len());
        let (mut lines, mut expected) = (
            heard(&w, &file),
            Vec::from_iter(statuses.iter().map(|own| format!("{own} 0 t Spot m'e hush"))),
        );
        // The daemon's call for the submission runs beside the job's own.
        [&mut lines, &mut expected]
            .into_iter()
            .for_each(|all| all.sort_by_key(|line| !line.starts_with("SUBMITTED")));
        assert_eq!(lines, expected);
    };
    task("resources: {job_recovery: {max_restarts_on_errors: 1}}\nrun: exit 1");
    w.ok(&format!("jobs launch -y -d task.yaml {HELD}"));
    hears(1, &["SUBMITTED"]);
    w.kill_daemon();
    w.release_all();
    hears(1, &["SUBMITTED", "STARTING", "STARTED", "RECOVERING", "RECOVERED", "FAILED"]);

    task("run: touch began; sleep 600");
    w.ok("jobs launch -y -d task.yaml");
    hears(2, &["SUBMITTED", "STARTING", "STARTED"]);
    w.ok("jobs cancel -y 2");
    hears(2, &["SUBMITTED", "STARTING", "STARTED", "CANCELLING", "CANCELLED"]);

    task("job: {wait_for_scheduling_timeout: 2}\nrun: touch ran");
    w.tow(&format!("jobs launch -y task.yaml {HELD}"), &[]).exits(103);
    hears(3, &["SUBMITTED", "CANCELLING", "CANCELLED"]);
    eventually(|| column(&w, "3", "end_reason") == ["not_started"]);
    // With no daemon, the batch script sees that it is late.
    task("job: {wait_for_scheduling_timeout: 5s}\nrun: touch ran");
    w.ok(&format!("jobs launch -y -d task.yaml {HELD}"));
    let late = std::time::Instant::now() + std::time::Duration::from_secs(7);
    w.kill_daemon();
    eventually(|| std::time::Instant::now() > late);
    w.ssh("scontrol release $(squeue -ho %A)");
    eventually(|| w.squeue("%i").is_empty());
    assert_eq!(
        [column(&w, "4", "status"), column(&w, "4", "end_reason")].concat(),
        ["CANCELLED", "not_started"]
    );
    assert_eq!(w.ssh("find ~/.towline -name ran").stdout, "");
    hears(1, &["SUBMITTED", "STARTING", "STARTED", "RECOVERING", "RECOVERED", "FAILED"]);
}
