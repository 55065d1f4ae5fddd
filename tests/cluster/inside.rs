//! Entering running jobs, and the user's Slurm jobs that Towline did not submit.

use std::fs;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::gateway::sh;
use crate::managed::{column, jobs};
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::terminal::Terminal;
use crate::world::{HELD, TOW, World, eventually, finish, free_port, put};

on_both_runtimes!(a_job_is_entered_in_its_container);

fn piped(w: &World, words: &[&str], input: &str) -> (i32, String, String) {
    let ran = finish(w.command(TOW).args(words), input);
    (ran.code, ran.stdout, ran.stderr)
}

fn local_port(w: &World, job: &str) -> u16 {
    w.json(&format!("jobs forward {job}"))[0]["local"].as_u64().unwrap() as u16
}

fn page(w: &World, port: u16) -> String {
    sh(w, &format!("curl -s localhost:{port}/page")).stdout
}

fn is_closed(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_err()
}

/// What holds for a terminal, wherever it is.
pub fn uses_a_terminal(w: &World, words: &[&str], dir: &str) {
    let mut shell = Terminal::start(w, &[&[TOW], words].concat());
    shell.types("stty size; echo ${PWD##*/}-$((1+1))\r").shows("30 100").shows(&format!("{dir}-2"));
    shell.types("sh -c 'echo $((2+2))go; exec sleep 600'\r").shows("4go");
    shell.types("\x03").shows("^C").types("echo status=$?\r").shows("status=130");
    assert_eq!(shell.types("exit 3\r").ends(), 3);
}

/// A command with no terminal ends when its reader leaves, and takes its ssh along when it is told to end.
fn ends_in_a_pipeline(w: &World, command: &str) {
    let bash = |script: &str| finish(w.command("bash").args(["-o", "pipefail", "-c", script]), "");
    assert_eq!(bash(&format!("{TOW} {command} yes | head -n 1")).exits(141).stdout, "y\n");
    // `cat` ends only once ssh has let go of the pipe.
    let told = "'while echo >&2; do sleep 0.2; done' 2>errors & exec <errors; rm errors; read; kill $!; cat; wait $!";
    bash(&format!("mkfifo errors; {TOW} {command} {told}")).exits(143);
}

const FIT: &str = "name: fit\nnum_nodes: 2\nresources: {accelerators: H100:2}\nenvs: {LR: 0.1}\nsecrets: {KEY: k}\n";

/// Job 1 is `FIT`, and may still be queued.
fn has_the_jobs_surroundings(w: &World) {
    let show = "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $LR $KEY $SKYPILOT_NODE_RANK $SKYPILOT_MANAGED_JOB_ID ${PWD##*/}";
    assert_eq!(w.run("jobs exec 1", show).stdout, "node1 0,1 0.1 k 0 1 sky_workdir\n");
    assert_eq!(w.run("jobs exec fit --node 1", show).stdout, "node2 0,1 0.1 k 1 1 sky_workdir\n");
    assert_eq!(
        piped(w, &["jobs", "exec", "1", "cat; printf err >&2; [ -t 1 ] || exit 42"], "a\0b"),
        (42, "a\0b".into(), "err".into())
    );
    assert_eq!(w.run("jobs exec 1 printf %s-%s -n", "$LR *").stdout, "-n-$LR *");
    uses_a_terminal(w, &["jobs", "shell", "1"], "sky_workdir");
    let outside = w.run("jobs exec --host 1", "echo $CUDA_VISIBLE_DEVICES ${LR:-none} ${PWD##*/}");
    assert_eq!(outside.stdout, "0,1 none sky_workdir\n");
}

#[test]
fn a_managed_job_is_entered_on_any_of_its_nodes() {
    let w = World::sandbox();
    let run = "run: echo rank $SKYPILOT_NODE_RANK; echo $HOME >home; until [ -e stop ]; do sleep 0.2; done";
    w.write("fit.yaml", format!("{FIT}{run}"));
    w.ok(&format!("jobs launch -y -d {HELD} fit.yaml"));
    assert_eq!(
        w.tow("jobs logs --status", &[]).exits(101).stdout.get(..14),
        Some("Job 1: PENDING")
    );
    assert_eq!(jobs(&w, "1")[0]["node_names"], json!([]));
    let mut early = Terminal::start(&w, &[TOW, "jobs", "exec", "1", "echo in-$((1+1))"]);
    early.shows("on hold");
    w.release_all();
    assert_eq!(early.shows("in-2").ends(), 0);

    has_the_jobs_surroundings(&w);
    w.run("jobs exec 1", "until [ -s home ]; do sleep 0.1; done; grep -qxF $HOME home");
    assert_eq!(piped(&w, &["jobs", "shell", "1"], "echo $LR").1, "0.1\n");
    ends_in_a_pipeline(&w, "jobs exec 1");
    w.ok("jobs queue").says("node1,node2");
    w.tow("jobs exec 1 --node 2 true", &[]).exits(2).says("its nodes are 0 to 1");
    w.tow("jobs shell 1 --task 3", &[]).exits(102).says("no task 3");
    w.tow("jobs shell 9", &[]).exits(102);

    // An older batch script does not say where its workers are.
    let ranks = format!("{}/ranks", jobs(&w, "1")[0]["log_path"].as_str().unwrap());
    let lines = fs::read_to_string(&ranks).unwrap();
    fs::write(&ranks, lines.split_once('\n').unwrap().1).unwrap();
    let old = w.run("jobs exec 1", "ls home; echo ${LR:-none}").says("an older tow");
    assert_eq!(old.stdout, "home\nnone\n");
    fs::write(&ranks, lines).unwrap();

    // A session does not keep its job from ending.
    let cut = w.tow("jobs exec 1", &["touch stop; sleep 600"]);
    assert!(cut.code != 0 && (cut.code != 255 || cut.stderr.starts_with("tow: ")), "{cut:?}");
    assert_eq!(w.ok("jobs logs 1 --rank 1").stdout, "rank 1\n");
    w.tow("jobs logs 1 --rank 2", &[]).exits(2).says("its ranks are 0 to 1");
    assert_eq!(w.ok("jobs logs fit --status").stdout, "Job 1: SUCCEEDED\n");
    assert_eq!(jobs(&w, "1")[0]["node_names"], json!(["node1", "node2"]));
    w.tow("jobs shell 1", &[]).exits(1).says("has ended: SUCCEEDED");

    w.run("jobs launch -y -d -n grid --sweep A=a,b --ports 8123", "sleep 600")
        .says("a sweep's ports");
    w.tow("jobs shell grid", &[]).exits(2).says("several jobs");
    assert_eq!(
        ["2", "3"].map(|id| w.run(&format!("jobs exec {id}"), "echo $A").stdout),
        ["a\n", "b\n"]
    );
}

fn a_job_is_entered_in_its_container(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    w.write(
        "fit.yaml",
        format!("{FIT}setup: echo $SKYPILOT_SETUP_NODE_RANK >/installed; until [ -e go ]; do sleep 0.1; done\nrun: echo $$ >pid$NODE_RANK; sleep 600"),
    );
    w.ok(&format!("jobs launch -y -d {image} fit.yaml"));
    // Under Apptainer, a session starts in another way once `run` has begun.
    w.run("jobs exec 1", "until [ -s /installed ]; do sleep 0.1; done; : >go; until [ -s pid0 -a -s pid1 ]; do sleep 0.1; done");
    eventually(|| column(&w, "1", "status") == ["RUNNING"]);
    has_the_jobs_surroundings(&w);
    let look = "cat /installed; pwd; tool";
    assert_eq!(w.run("jobs exec 1 --node 1", look).stdout, "1\n/root/sky_workdir\ntool\n");
    w.tow("jobs exec --host 1 test -e /installed", &[]).exits(1);
    // What py-spy does first.
    let inspect = "cat /proc/$(cat pid0)/maps";
    w.run("jobs exec --host 1", inspect).says("[stack]");
    w.run("jobs exec 1", inspect).says("[stack]");
    w.run("jobs exec 1 --node 1", &inspect.replace('0', "1")).says("[stack]");
    let mut open = Terminal::start(&w, &[TOW, "jobs", "exec", "1", "echo in-$((1+1)); sleep 600"]);
    open.shows("in-2");
    w.ok("jobs cancel -y 1");
    assert_ne!(open.ends(), 0);
    eventually(|| fs::read_dir(w.home.join("nodes")).unwrap().count() == 0);
}

#[test]
fn a_forward_follows_its_job() {
    let w = World::sandbox();
    let (port, other) = (free_port(), free_port());
    let task = |name: &str| {
        format!(
            "---\nname: {name}\nresources: {{ports: {port}}}\nrun: |\n  echo {name} $SLURMD_NODENAME >page; rm -f code\n  \
             busybox httpd -f -p 127.0.0.1:{port} &\n  until [ -s code ]; do sleep 0.2; done; exit $(cat code)\n"
        )
    };
    w.write("flow.yaml", format!("name: flow\n{}{}", task("first"), task("second")));
    w.ok("jobs launch -y -d flow.yaml").says(&format!("leads to port {port} of job 1"));
    let local = local_port(&w, "1");
    eventually(|| page(&w, local) == "first node1\n");
    w.ok(&format!("jobs forward flow {other}:{port}"));
    w.tow(&format!("jobs forward 1 {other}:1"), &[]).exits(1).says("cannot listen");
    w.tow("jobs forward 1 http", &[]).exits(2).says("not a port");
    w.tow("jobs forward 1 --node 1 80", &[]).exits(2).says("no node 1");

    let id = column(&w, "1", "slurm_job_id").remove(0);
    w.ssh(&format!(
        "scontrol update NodeName=node1 State=DRAIN Reason=test; scontrol requeue {id}"
    ))
    .exits(0);
    eventually(|| page(&w, local) == "first node2\n");
    // A listing may be a moment old.
    eventually(|| jobs(&w, "1")[0]["node_names"] == json!(["node2"]));

    w.kill_daemon();
    w.ok("jobs forward").says(&format!("localhost:{other}"));
    assert_eq!(page(&w, other), "first node2\n");
    w.ok(&format!("jobs forward 1 --remove {other}:{port}"));
    eventually(|| is_closed(other));

    let workdir = column(&w, "1", "workdir").remove(0);
    let end_with = |code: &str| fs::write(format!("{workdir}/code"), code).unwrap();
    end_with("0");
    eventually(|| page(&w, local) == "second node2\n");
    assert_eq!(w.run("jobs exec 1", "echo ${SKYPILOT_TASK_ID##*-}").stdout, "1\n");
    w.tow("jobs shell 1 --task first", &[]).exits(1).says("has ended");
    end_with("3");
    w.tow("jobs wait 1", &[]).exits(100);
    eventually(|| is_closed(local));
    assert_eq!(w.json("jobs forward"), json!([]));
    w.tow("jobs forward 1 80", &[]).exits(1).says("has ended: FAILED");
    w.ok("jobs retry -y 1");
    eventually(|| page(&w, local) == "second node2\n");
}

fn others(w: &World) -> Vec<Value> {
    let mut all = w.json("status --all")["slurm_jobs"].as_array().unwrap().clone();
    all.sort_by_key(|job| job["id"].as_str().unwrap().to_string());
    all
}

#[test]
fn the_users_other_slurm_jobs_are_listed_read_entered_and_cancelled() {
    // Only the backfill scheduler starts a heterogeneous job.
    let w = World::sandbox_with(&[(
        "TOW_TEST_SLURM_CONF",
        "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1",
    )]);
    let (port, home) = (free_port(), w.local("home"));
    put(
        &home.join("lab/train.sh"),
        format!(
            "#!/bin/bash\n#SBATCH -N2 --gpus=4 -J 'a|b' -o %x-%j.out -e %j.err\necho one; echo oops >&2; echo served >page\n\
             busybox httpd -f -p 127.0.0.1:{port} &\nuntil [ -e stop ]; do sleep 0.2; done; printf '1\\r2\\rtwo\\n'; kill $!; exit 3\n"
        ),
    );
    let submit = "cd lab && sbatch train.sh && sbatch -a 1-2 -J arr -o '%A_%2a.log' --wrap 'echo member $SLURM_ARRAY_TASK_ID; sleep 600' && \
        sbatch --hold -a 7-13:2%2 -J late --wrap 'echo $SLURM_ARRAY_TASK_ID'";
    let ran = piped(&w, &["ssh", "local", submit], "");
    assert_eq!((ran.0, ran.1.lines().next()), (0, Some("Submitted batch job 1")), "{ran:?}");
    let late = format!("local:{}", ran.1.split_whitespace().last().unwrap());
    assert_eq!(
        piped(&w, &["ssh", "local", "cat;", "pwd", ">&2;", "exit", "7"], "a\0b"),
        (7, "a\0b".into(), format!("{}\n", home.display()))
    );
    uses_a_terminal(&w, &["ssh", "local"], "home");
    ends_in_a_pipeline(&w, "ssh local");
    w.tow("ssh locl true", &[]).exits(1).says("did you mean `local`");

    // Towline's own are left out, even under another name, but not a job that one of them submits.
    w.ok("launch -y -c dev");
    w.run("jobs launch -y -d -n own", "sleep 600");
    let own = column(&w, "1", "slurm_job_id").remove(0);
    w.run("jobs exec 1", "sbatch --hold -J child --wrap true");
    let other = w.second_computer();
    assert_eq!(others(&other).len(), 5);
    other.ok("status --all").says("`tow status -r` finds it");
    w.ssh(&format!("scontrol update JobId={own} Name=renamed")).exits(0);
    let listed = others(&w);
    let names: Vec<_> = listed.iter().map(|job| job["job_name"].as_str().unwrap()).collect();
    assert_eq!(names, ["a|b", "arr", "arr", "late", "child"]);
    assert_eq!(
        ["id", "status", "node_names"].map(|key| &listed[0][key]),
        [&json!("local:1"), &json!("RUNNING"), &json!(["node1", "node2"])]
    );
    w.ok("status --all").says("dev").says(&format!("{late}_[7,9,11,13%2]")).says("on hold");
    w.tow(&format!("jobs logs --status {late}_[7,9,11,13%2]"), &[]).exits(101).says("_13: PENDING");
    w.tow(&format!("jobs cancel {late}_[7,9,...]"), &[]).exits(2).says("names the whole array");
    w.ok(&format!("jobs cancel -y {late}_[9-13:2%2]"));
    w.ok("status --all").says(&format!("{late}_[7%2]"));
    assert_eq!(w.json("status --all")["allocations"][0]["name"], w.json("status")[0]["name"]);
    w.tow(&format!("jobs logs --no-follow local:{own}"), &[]).exits(101).says("managed job 1");

    let show = "echo $SLURMD_NODENAME $SLURM_JOB_ID $SLURM_GPUS_ON_NODE ${PWD##*/}; exit 5";
    let each =
        ["0", "1"].map(|node| w.tow("jobs exec local:1 --node", &[node, show]).exits(5).stdout);
    let gpus = |line: &str| line.split(' ').nth(2).unwrap().parse::<u32>().unwrap();
    assert!(each[1].starts_with("node2 1 ") && each[1].ends_with(" lab\n"), "{each:?}");
    assert_eq!(gpus(&each[0]) + gpus(&each[1]), 4);
    assert_eq!(w.run("jobs exec local:1", "echo $SLURM_JOB_NAME $SLURM_NNODES").stdout, "a|b 2\n");
    uses_a_terminal(&w, &["jobs", "shell", "local:2_2"], "lab");
    w.ok(&format!("jobs forward local:1 {port}"));
    let local = local_port(&w, "local:1");
    eventually(|| page(&w, local) == "served\n");

    assert_eq!(w.tow("jobs logs --no-follow local:2_1", &[]).exits(101).stdout, "member 1\n");
    w.tow("jobs logs local:2", &[]).exits(2).says("such as local:2_");
    w.tow("jobs logs local:1 --rank 0", &[]).exits(2).says("only for managed jobs");
    w.tow("jobs logs local:1x", &[]).exits(2).says("not the id of one Slurm job");
    w.tow("jobs logs local:999", &[]).exits(102).says("knows no job");
    for command in ["jobs wait local:1", "jobs queue local:1"] {
        w.tow(command, &[]).exits(102).says("SITE:SLURM_ID is for");
    }
    let mut following = Terminal::start(&w, &[TOW, "jobs", "logs", "local:1"]);
    following.shows("one").shows("oops");
    put(&home.join("lab/stop"), "");
    assert_eq!(following.shows("two").shows("Job local:1: FAILED").ends(), 100);
    assert_eq!(w.tow("jobs logs local:1 --tail 1", &[]).exits(100).stdout, "two\noops\n");
    w.tow("jobs shell local:1", &[]).exits(1).says("has ended: FAILED");
    assert_eq!(w.json("jobs forward"), json!([]));
    eventually(|| is_closed(local));

    w.ok("jobs cancel -y -a");
    w.tow("jobs cancel -y local:*", &[]).exits(102);
    w.tow("jobs cancel local:2", &[]).exits(1).says("Cancel local:2 (arr, 2 jobs)?");
    assert_eq!(others(&w).len(), 4);
    assert_eq!(piped(&w, &["jobs", "cancel", "local:2_2"], "y\n").0, 0);
    eventually(|| w.tow("jobs logs --status local:2_2", &[]).code == 103);
    w.tow("jobs logs --status local:2", &[]).exits(101).says("Job local:2_1: RUNNING");
    w.ok("jobs cancel local:1").says("has ended");
    w.ssh(&format!("scontrol release {}_7", &late[6..])).exits(0);
    assert_eq!(w.ok(&format!("jobs logs {late}_7")).stdout, "7\n");

    // Each part of a heterogeneous job is entered, and the job as a whole in its first.
    let parts = "#SBATCH -w node1\n#SBATCH hetjob\n#SBATCH -w node2 --gpus=2";
    w.write("het.sh", format!("#!/bin/sh\n{parts}\nsleep 600\n"));
    w.ok("sbatch -y -d -n het het.sh");
    let het = format!("local:{}", column(&w, "het", "slurm_job_id")[0]);
    let show = "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES";
    let seen = ["het".into(), format!("{het}+0"), format!("{het}+1")]
        .map(|job| w.run(&format!("jobs exec {job}"), show).stdout);
    assert_eq!(seen, ["node1\n", "node1\n", "node2 0,1\n"]);

    // The sandbox runs jobs for only one user, so its answer is made another's.
    w.wrap("squeue", r#"$real "$@" | sed "s/\x1f$UID\x1f$(id -un)\x1f/\x1f4242\x1frival\x1f/""#);
    for command in ["jobs cancel -y", "jobs shell", "jobs logs"] {
        w.tow(command, &["local:2_1"]).exits(1).says("rival's job, not yours");
    }
    w.wrap("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1");
    assert_eq!(w.json("status --all")["unanswered"], json!(["local"]));
}
