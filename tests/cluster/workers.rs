//! The worker on each node: what it starts, what it ends, and what it outlasts.

use std::fs;

use crate::gateway::sh;
use crate::managed::column;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{World, eventually, only_entry, put};

on_both_runtimes!(a_container_keeps_daemons_and_outlasts_its_tmp_and_its_worker);

/// Leaves the process group and the environment behind, and prints its pid.
const DAEMON: &str = "setsid env -i /bin/sh -c 'echo $$ >pid; exec sleep 600' & until [ -s pid ]; do sleep 0.1; done; cat pid; rm pid";
const GATE: &str = ": >began; until [ -e go ]; do sleep 0.1; done";

fn runs(pid: &str) -> bool {
    !fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty()
}

fn worker_steps(w: &World) -> String {
    w.ssh("squeue -hs -o '%i %j' | awk '/tow-tasks/ {print $1}'").stdout.trim().into()
}

/// The pid of an allocation's runner, which is the newest of three generations below the batch script.
pub fn runner(w: &World, name: &str) -> String {
    let script = format!(
        "pid=$(awk '/ runner /{{print $3}}' ~/.towline/allocations/{name}-*/hold-1/events)
         for _ in 1 2 3; do pid=$(pgrep -nP $pid slurm_script); done; echo $pid"
    );
    w.ssh(&script).exits(0).stdout.trim().into()
}

#[test]
fn jobs_and_sessions_take_no_step_and_no_controller() {
    let w = World::sandbox();
    w.ok("launch -y -c dev --num-nodes 2 --gpus H100:2 true");
    let next_step =
        || w.ssh("srun --jobid=$(squeue -ho %A) --overlap -N1 printenv SLURM_STEP_ID").stdout;
    let before: u32 = next_step().trim().parse().unwrap();
    assert_eq!(w.ok("exec dev --all --per-host gpu=8 echo up").lines().len(), 16);
    w.ok("exec dev --gpus H100:1 true");
    assert_eq!(next_step().trim(), (before + 1).to_string());

    w.run("exec dev -d --gpus H100:2 --num-nodes 2", GATE);
    (0..3).for_each(|n| drop(w.run("exec dev -d --gpus H100:1", &format!(": >ran-{n}"))));
    w.run("exec dev -d", "sleep 600");
    w.write("task.yaml", format!("setup: '{GATE}'\nrun: ': >ran'"));
    w.ok("jobs launch -y -d task.yaml");
    let dirs = [w.workdir("dev"), column(&w, "1", "workdir")[0].clone().into()];
    eventually(|| dirs.iter().all(|dir| dir.join("began").exists()));
    let controller = "$(pgrep -P $(cat ~/../supervisor.lock) -x slurmctld)";
    w.ssh(&format!("kill -STOP {controller}")).exits(0);
    dirs.iter().for_each(|dir| put(&dir.join("go"), ""));
    w.ok("cancel -y dev 8");
    eventually(|| w.states("dev")[3..7] == ["SUCCEEDED"; 4] && dirs[1].join("ran").exists());
    w.ssh(&format!("kill -CONT {controller}")).exits(0);
    w.ok("jobs wait 1");
}

/// A wrapper has srun's words for a controller that is away.
#[test]
fn a_worker_that_slurm_could_not_start_is_tried_again() {
    let w = World::sandbox();
    w.wrap(
        "srun",
        "[[ $* == *tow-tasks* ]] && mkdir ~/missed-$SLURM_JOB_ID 2>/dev/null || exec $real \"$@\"\n\
         echo 'srun: error: Unable to confirm allocation for job 2: Unable to contact slurm controller (connect failure)' >&2; exit 1",
    );
    assert_eq!(w.ok("launch -y echo once").lines(), ["once"]);
    assert_eq!(w.ok("jobs launch -y echo once").lines().last(), Some(&"once"));
    w.wrap("srun", "[[ $* != *tow-tasks* ]] || { echo 'srun: error: house rules' >&2; exit 1; }; exec $real \"$@\"");
    w.tow("launch -y true", &[]).exits(100).says("house rules");
    w.tow("jobs launch -y true", &[]).exits(100).says("house rules").says("FAILED_PRECHECKS");
    assert_eq!(column(&w, "2", "end_reason"), ["no_workers"]);
}

#[test]
fn a_job_ends_its_daemons_unless_they_are_to_be_kept() {
    for w in [&World::sandbox(), &*Production::start("")] {
        let leave = |command: &str| w.run(command, DAEMON).lines().concat();
        let ended = leave("launch -y -c dev");
        eventually(|| !runs(&ended));
        let kept = leave("exec dev --config slurm.keep_daemons=true");
        let by_default =
            [leave("launch -c dev --config slurm.keep_daemons=true"), leave("exec dev")];
        let unkept = leave("exec dev --config slurm.keep_daemons=false");
        eventually(|| !runs(&unkept));

        w.write(
            "task.yaml",
            format!(
                "setup: |\n  {DAEMON}\nrun: |\n  {DAEMON}; : >began; kill -0 {kept}; sleep 600"
            ),
        );
        w.ok("launch -d -c dev task.yaml");
        eventually(|| w.workdir("dev").join("began").exists());
        let log = w.tow("logs dev --no-follow", &[]);
        assert!(log.lines().len() == 2 && log.lines().into_iter().all(runs), "{log:?}");
        w.ok("cancel -y dev");
        eventually(|| !log.lines().into_iter().any(runs));
        w.tow("exec dev", &["kill 0"]).exits(100).says("exit code 143");
        assert!(runs(&kept) && by_default.iter().all(|pid| runs(pid)));
        let failed = w.tow("exec dev", &[&format!("{DAEMON}; exit 3")]).exits(100).lines().concat();
        w.ok("cancel -y dev 3").says("already ended").says("daemons that it left are ended");
        eventually(|| !runs(&failed) && !runs(&by_default[0]));
        assert!(runs(&kept));
        w.ok("down -y dev");
        eventually(|| !runs(&kept));
    }
}

#[test]
fn a_job_ends_its_steps_and_the_children_that_lost_its_mark() {
    let w = World::sandbox();
    w.ok("launch -y -c dev --num-nodes 2");
    for (redirect, code) in [("", 0), ("&>/dev/null", 100)] {
        let script = format!(
            ": >pids; srun sh -c 'echo $$ >>pids; exec sleep 600' {redirect} &
             until [ $(wc -l <pids) = 2 ]; do sleep 0.1; done; exit {code}"
        );
        w.tow("exec dev", &[&script]).exits(code);
        let pids = fs::read_to_string(w.workdir("dev").join("pids")).unwrap();
        assert_eq!(pids.lines().count(), 2);
        eventually(|| !pids.lines().any(runs));
    }
    w.run(
        "exec dev",
        "salloc -J inner -N1 sh -c ': >began; sleep 600' & until [ -e began ]; do sleep 0.1; done",
    );
    eventually(|| !w.squeue("%j").contains("inner"));

    let stubborn = "sh -c 'echo $$ >pid; trap \"\" TERM; exec sleep 600'";
    w.run("exec dev -d", &format!("ulimit -x unlimited; timeout 600 setsid {stubborn} & wait"));
    let pid = || fs::read_to_string(w.workdir("dev").join("pid")).unwrap_or_default();
    eventually(|| runs(pid().trim()) && pid().ends_with('\n'));
    w.ok("cancel -y dev");
    eventually(|| !runs(pid().trim()));
}

/// A task's own job may land on the same node, with all the task's variables.
#[test]
fn a_job_that_a_task_submitted_outlives_it() {
    let w = World::sandbox();
    w.run("launch -y -c dev", &format!("sbatch -Q -w $SLURMD_NODENAME -o /dev/null --wrap '{GATE}; : >ended'; until [ -e began ]; do sleep 0.1; done"));
    put(&w.workdir("dev").join("go"), "");
    eventually(|| w.workdir("dev").join("ended").exists());
}

#[test]
fn term_reaches_the_program_when_slurm_signals_only_the_worker() {
    let pgid = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", "ProctrackType=proctrack/pgid")]);
    let program = "import os, signal, sys, time\n\
                   signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print('saved'), sys.exit()))\n\
                   print(signal.getsignal(signal.SIGINT) == signal.SIG_IGN)\n\
                   os.system('scancel --signal=TERM $SLURM_JOB_ID')\ntime.sleep(60)";
    pgid.write("program.py", program);
    let ran = pgid.tow("launch -y -c dev --workdir .", &["python program.py; echo went on"]);
    assert_eq!(ran.exits(100).says("exit code 143").lines(), ["False", "saved"]);
    let left = pgid.run("exec dev --config slurm.keep_daemons=true", DAEMON).lines().concat();
    pgid.ssh("scancel --signal=KILL --me").exits(0);
    eventually(|| !runs(&left));
}

#[test]
fn a_job_may_empty_or_fill_its_nodes_scratch() {
    let w = World::sandbox();
    let disk = w.home.join("disk");
    let mounted = w.mount(&["-t", "tmpfs", "-o", "size=1m", "test"], &disk);
    w.ok(&format!("launch -y -c dev --num-nodes 2 --config slurm.tmpdir={}", disk.display()));
    assert_eq!(sh(&w, "ssh dev echo in").stdout, "in\n");
    w.run("exec dev", &format!("rm -r {}/*", disk.display()));
    assert_eq!(sh(&w, "ssh dev echo in").stdout, "in\n");
    assert_eq!(w.ok("exec dev --all echo on").lines(), ["on"; 2]);
    w.kill_daemon();
    assert_eq!(w.ok("exec dev echo again").lines(), ["again"]);
    assert_eq!(sh(&w, "ssh dev echo in").stdout, "in\n");
    w.ok("down -y dev");
    if mounted.is_some() {
        w.ok(&format!("launch -y -c dev --config slurm.tmpdir={}", disk.display()));
        // The journal's last page is filled too.
        w.tow("exec dev", &["cat /dev/zero >$TOW_SCRATCH/filler; yes '' >>$TOW_SCRATCH/events"])
            .exits(100);
        assert_eq!(w.ok("exec dev echo full").lines(), ["full"]);
        w.kill_daemon();
        assert_eq!(w.ok("exec dev echo again").lines(), ["again"]);
        w.ok("down -y dev");
    }
}

#[test]
fn a_lost_worker_ends_its_jobs_and_is_replaced() {
    let w = World::sandbox();
    w.run("launch -y -d -c dev --num-nodes 2 --gpus H100:1", "echo $$ >>pids; sleep 600");
    let pids = || fs::read_to_string(w.workdir("dev").join("pids")).unwrap_or_default();
    eventually(|| pids().lines().count() == 2);
    w.ssh(&format!("scancel --signal=KILL {}", worker_steps(&w))).exits(0);
    eventually(|| w.ok("status").stderr.contains("worker was lost"));
    w.tow("logs dev 1", &[]).exits(100).says("FAILED_DRIVER (a node's worker was lost)");
    assert_eq!(w.json("queue")["dev"][0]["end_reason"], "no_workers");
    assert_eq!(w.ok("exec dev --gpus H100:1 --num-nodes 2 echo next").lines(), ["next"; 2]);
    eventually(|| !pids().lines().any(runs));

    // Slurm kills a step's processes one by one, and a rank may be the first.
    w.run("exec dev -d", "echo $$ $(ps -o ppid= -p $PPID) >next; mv next pids; exec sleep 600");
    eventually(|| pids().lines().count() == 1);
    let (rank, worker) =
        pids().trim().split_once(' ').map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
    w.ssh(&format!("kill -9 {rank}; sleep 0.2; kill -9 {worker}")).exits(0);
    w.tow("logs dev 3", &[]).exits(100).says("FAILED_DRIVER (a node's worker was lost)");
    w.ok("down -y dev");

    let kill_own = "[ ! -e killed ] || exit 0; : >killed; scancel --signal=KILL $(squeue -hs -o '%i %j' | awk '/tow-tasks/ {print $1}'); sleep 600";
    w.write(
        "task.yaml",
        format!(
            "resources: {{job_recovery: {{max_restarts_on_errors: 1}}}}\nconfig: {{slurm: {{keep_daemons: true}}}}\n\
             setup: sleep 600 &>/dev/null & echo $! >server\nrun: |\n  grep -q sleep /proc/$(cat server)/cmdline || exit\n  {kill_own}"
        ),
    );
    // What `setup` left running went with the worker, so it is run again.
    w.ok("jobs launch -y task.yaml").says("recovery 1");
    w.tow("jobs launch -y", &[kill_own]).exits(100).says("worker was lost");
    assert_eq!(column(&w, "2", "end_reason"), ["no_workers"]);
}

#[test]
fn a_restart_brings_back_the_daemons_of_setup() {
    let w = World::sandbox();
    w.write(
        "task.yaml",
        "num_nodes: 2\nresources: {job_recovery: {max_restarts_on_errors: 1}}\nconfig: {slurm: {keep_daemons: true}}\n\
         setup: sleep 600 &>/dev/null & echo $! >server-$SKYPILOT_SETUP_NODE_RANK\nrun: |\n  \
         [ -e once ] || { [ $NODE_RANK = 0 ] && sleep 600; sleep 1; : >once; exit 3; }\n  \
         grep -q sleep /proc/$(cat server-$NODE_RANK)/cmdline",
    );
    w.ok("jobs launch -y task.yaml").says("recovery 1");
}

#[test]
fn a_worker_that_dies_while_the_controller_is_away_is_missed() {
    let w = World::sandbox();
    w.ok("launch -y -c dev --num-nodes 2 true");
    w.run(
        "exec dev -d --point host=1",
        &format!("{GATE}; kill -9 $(ps -o ppid= -p $PPID); sleep 600"),
    );
    eventually(|| w.workdir("dev").join("began").exists());
    let controller = "$(pgrep -P $(cat ~/../supervisor.lock) -x slurmctld)";
    w.ssh(&format!("kill -STOP {controller}")).exits(0);
    put(&w.workdir("dev").join("go"), "");
    eventually(|| w.states("dev")[1] == "FAILED_DRIVER");
    w.ssh(&format!("kill -CONT {controller}")).exits(0);
    assert_eq!(w.ok("exec dev --all echo on").lines(), ["on"; 2]);
}

#[test]
fn a_job_that_a_dead_workers_term_cut_short_has_not_succeeded() {
    let w = Production::start("");
    w.run("launch -y -d -c dev --num-nodes 2", "true");
    w.run("exec dev -d", "trap 'exit 0' TERM; : >began; sleep 600 & wait");
    eventually(|| w.workdir("dev").join("began").exists());
    w.tow("exec dev --point host=1", &["kill -9 $(ps -o ppid= -p $PPID); sleep 600"]).exits(100);
    w.tow("logs dev 2", &[]).exits(100).says("FAILED");
    w.ok("down -y dev");
}

/// The sandbox's nodes share this computer's processes, so these look for what `pkill` would hit.
#[test]
fn what_jobs_do_to_processes_harms_no_other_job() {
    let w = World::sandbox();
    w.ok("launch -y -c trainer");
    let own = "w=$(ps -o ppid= -p $PPID); tr '\\0' ' ' </proc/${w// }/cmdline";
    let command_line = w.run("exec trainer", own).lines().concat();
    assert!(
        command_line.contains("bash")
            && !["worker", "trainer"].iter().any(|word| command_line.contains(word))
    );
    let holder = format!(
        "kill $(pgrep -xf 'sleep infinity' -P $(pgrep -d, -P $(ps -o ppid= -p $(ps -o ppid= -p {}))))",
        runner(&w, "trainer")
    );
    w.run("exec trainer", &holder);
    w.tow("exec trainer", &["kill -9 $PPID; sleep 600"]).exits(100).says("exit code 137");

    let left = w.run("exec trainer", "ulimit -x unlimited; sleep 600 & echo $!").lines().concat();
    eventually(|| !runs(&left));
    w.run("exec trainer -d", "ulimit -x unlimited; : >began; sleep 600");
    eventually(|| w.workdir("trainer").join("began").exists());
    w.ok("cancel -y trainer").says("Cancelled job 5");
}

/// The variable shortens half an hour of patience.
#[test]
fn a_runner_that_hangs_holds_nodes_only_while_they_have_a_job() {
    let w = World::sandbox();
    put(&w.local("home/.bash_profile"), "export TOW_RUNNER_SILENCE=8");
    w.run("launch -y -d -c dev", GATE);
    eventually(|| w.workdir("dev").join("began").exists());
    w.ok("launch -y -c idle");
    let id = w.json("status idle")[0]["slurm_job_id"].as_str().unwrap().to_string();
    let (busy, idle) = (runner(&w, "dev"), runner(&w, "idle"));
    w.ssh(&format!("kill -STOP {busy} {idle}")).exits(0);
    eventually(|| !w.squeue("%A").contains(&id));
    assert_eq!(w.squeue("%T"), "RUNNING");
    put(&w.workdir("dev").join("go"), "");
    w.ssh(&format!("kill -CONT {busy}")).exits(0);
    w.ok("logs dev 1");
}

fn a_container_keeps_daemons_and_outlasts_its_tmp_and_its_worker(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    let launch = format!("launch -y -c dev --config slurm.keep_daemons=true {image}");
    let daemon = w.run(&launch, &format!(": >/made; {DAEMON}; rm -rf /tmp/*")).lines().concat();
    w.run("exec dev", &format!("kill -0 {daemon}"));
    assert_eq!(sh(&w, "ssh -tt dev echo in").stdout.trim(), "in");
    let before = worker_steps(&w);
    w.ssh(&format!("scancel --signal=KILL {before}")).exits(0);
    eventually(|| w.ok("status").stderr.contains("worker was lost"));
    w.ok("exec dev ls /made");
    assert_eq!(sh(&w, "ssh dev ls /made").stdout, "/made\n");
    eventually(|| !runs(&daemon));
    w.ok("down -y dev");
}

mod only_pyxis {
    use super::*;

    /// A wrapper stands in for a private /tmp, in which Pyxis cannot find a container again.
    #[test]
    #[ignore = "needs Pyxis: set TOW_TEST_PYXIS to its spank_pyxis.so"]
    fn containers_that_cannot_be_found_again_are_made_afresh() {
        let w = Runtime::Pyxis.sandbox();
        let (_registry, image) = Registry::with_busybox(&w);
        w.wrap("srun", "[[ $* =~ container-name=([^ ]+) ]] && enroot list | grep -q ${BASH_REMATCH[1]} && exit 1; exec $real \"$@\"");
        w.write("task.yaml", "setup: echo once >>/made\nrun: ': >/lost'");
        w.ok(&format!("launch -y -c dev {image} task.yaml"));
        w.ssh(&format!("scancel --signal=KILL {}", worker_steps(&w))).exits(0);
        eventually(|| w.ok("status").stderr.contains("the containers' own files"));
        assert_eq!(w.run("exec dev", "cat /made; ! [ -e /lost ]").lines(), ["once"]);
        w.ok("down -y dev");
    }

    /// enroot stands in for Slurm, which removes a job's private /tmp.
    #[test]
    #[ignore = "needs Pyxis: set TOW_TEST_PYXIS to its spank_pyxis.so"]
    fn a_container_that_loses_its_files_says_so_and_holds_nothing_up() {
        let w = Runtime::Pyxis.sandbox();
        let (_registry, image) = Registry::with_busybox(&w);
        let mark = w.home.file_name().unwrap().to_str().unwrap();
        let run = format!(": >/{mark}; echo began; sleep 600");
        w.write("task.yaml", format!("config: {{hooks: [run: 'true']}}\nrun: '{run}'"));
        w.ok(&format!("jobs launch -y -d {image} task.yaml"));
        let log = || w.tow("jobs logs 1 --no-follow", &[]).stdout;
        eventually(|| log().contains("began"));
        let data = "$(enroot info | sed -n 's/^ *ENROOT_DATA_PATH=//p')";
        w.ssh(&format!("enroot remove -f $(basename $(dirname {data}/*/{mark}))")).exits(0);
        let setup = only_entry(&w.local("home/.towline/jobs")).join("1/task-0/jobs/1/setup-0.log");
        eventually(|| fs::read_to_string(&setup).unwrap().contains("files are gone"));
        w.ok("jobs cancel -y 1");
        eventually(|| w.squeue("%i").is_empty());
        assert!(!log().contains("/dev/null"), "{}", log());
        assert_eq!(fs::read_dir(w.home.join("nodes")).unwrap().count(), 0);
    }
}
