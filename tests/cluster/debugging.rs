//! `debug` and `profile`, with the real pdb and py-spy.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::terminal::Terminal;
use crate::world::{Ran, TOW, World, eventually, finish};

on_both_runtimes!(ranks_in_a_container_are_debugged_and_profiled);

const TRAIN: &str = "\
import os, time

def step():
    loss = 10 + int(os.environ['SLURM_PROCID'])
    breakpoint()
    loss += 1
    print('loss', loss)

def idle():
    if os.fork():
        print('idle')
    time.sleep(600)

step()
idle()
";

fn waiting(w: &World) -> Vec<u64> {
    let all = w.json("debug dev");
    all.as_array().unwrap().iter().map(|own| own["rank"].as_u64().unwrap()).collect()
}

fn typing(w: &World, flags: &str, keys: &str) -> Ran {
    finish(w.command(TOW).args(["debug", "dev"]).args(flags.split_whitespace()), keys).exits(0)
}

/// Two ranks wait, are entered and go on; then they and their children are profiled, with the job's own py-spy.
fn debug_and_profile(w: &World, flags: &str) {
    w.write("train.py", TRAIN);
    // A script's own PYTHONPATH changes nothing.
    let run = "PATH=$PWD/tools:$PATH PYTHONPATH=. python3 train.py";
    w.run(&format!("launch -y -d -c dev --num-nodes 2 --workdir . {flags}"), run);
    eventually(|| waiting(w) == [0, 1]);
    w.ok("queue dev").says("RUNNING (2 ranks are at a breakpoint)");
    w.ok("debug dev").says("train.py:").says(" in step").says("tow debug dev --rank 0");
    w.tow("debug dev --rank 2", &[]).exits(1).says("--list");

    // The end of input detaches, and a new daemon knows who waits.
    typing(w, "--rank 1", "p loss * 3, 'é'\nloss = 40\n").says("(33, 'é')");
    w.kill_daemon();
    eventually(|| waiting(w) == [0, 1]);
    typing(w, "--rank 1", "until 7\nprint('now', loss)\nc\n").says("now 41");
    eventually(|| waiting(w) == [0]);
    w.ok("queue dev").says("rank 0 is at a breakpoint");
    w.ok("debug dev --continue");
    let log = || w.tow("logs dev --no-follow", &[]);
    eventually(|| waiting(w).is_empty() && log().stdout.matches(") idle").count() == 2);
    log().says("loss 11").says("loss 41").says("`tow debug dev` attaches");

    w.tow("profile dev", &[]).exits(1).says("pip install py-spy");
    let py_spy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../tools/bin/py-spy");
    let own = w.workdir("dev").join("tools/py-spy");
    fs::create_dir(own.parent().unwrap()).unwrap();
    fs::copy(py_spy, own).expect("scripts/test installs py-spy");
    let path = w.ok("profile dev --duration 2s").says("Sampled 4 Python processes").stdout;
    let trace: Value = serde_json::from_slice(&fs::read(path.trim()).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let pids = |name: &str| {
        let own = events.iter().filter(|event| event["name"] == name);
        BTreeSet::from_iter(own.map(|event| event["pid"].as_u64().unwrap()))
    };
    assert_eq!((pids("idle").len(), pids("idle")), (4, pids("process_name")));
    let names = events.iter().filter_map(|event| event["args"]["name"].as_str());
    let names = Vec::from_iter(names.map(|name| name.split(", pid").next().unwrap()));
    let expected =
        [0, 0, 1, 1].map(|at| format!("job 1 rank {at}: python3 train.py (node{}", at + 1));
    assert_eq!(names, expected);
}

#[test]
fn ranks_wait_at_a_breakpoint_and_are_profiled() {
    let w = World::sandbox();
    debug_and_profile(&w, "");

    // Stands in for py-spy on a node that forbids it, with the real one's words.
    let refusal = "#!/bin/sh\necho 'Permission Denied: Try running again' >&2; exit 1";
    fs::write(w.workdir("dev").join("tools/py-spy"), refusal).unwrap();
    w.write("old.json", "kept");
    w.tow("profile dev --file old.json", &[]).exits(1).says("Permission Denied").says("forbids");
    assert_eq!(fs::read_to_string(w.project("old.json")).unwrap(), "kept");
    std::os::unix::fs::symlink("old.json", w.project("link")).unwrap();
    w.tow("profile dev --file link", &[]).exits(2).says("ordinary file");
    // An interrupted profile leaves nothing running.
    fs::write(
        w.workdir("dev").join("tools/py-spy"),
        format!("#!/bin/sh\nexec flock -s {} sleep 600", w.project("lock").display()),
    )
    .unwrap();
    w.write("lock", "");
    let is_sampling = || fs::File::open(w.project("lock")).unwrap().try_lock().is_err();
    let mut terminal = Terminal::start(&w, &[TOW, "profile", "dev", "--duration", "5m"]);
    eventually(is_sampling);
    assert_eq!(terminal.types("\x03").ends(), 130);
    eventually(|| !is_sampling());
    w.tow("profile dev --duration 1h", &[]).exits(2).says("5m");
    w.ok("cancel -y dev 1");
    w.tow("profile dev", &[]).exits(1).says("no job of dev is running");
    w.tow("debug dev", &[]).exits(1).says("no rank");

    // A rank that srun starts, in a thread, is found too, and is forgotten with its job.
    let threaded = "import threading; threading.Thread(target=lambda: (breakpoint(), 0)).start()";
    w.run("exec dev -d", &format!("srun -N2 -n2 python3 -c '{threaded}'"));
    eventually(|| waiting(&w) == [0, 1]);
    typing(&w, "--rank 1", "import os; print(os.environ['SLURMD_NODENAME'])\n").says("node2");
    w.ok("debug dev --rank 0 --continue").says("shows 1 more");
    w.ok("cancel -y dev 2");
    assert!(waiting(&w).is_empty());

    // A step may lead into the next breakpoint, which has a pdb of its own.
    w.run("exec dev -d", "python3 -c 'for turn in range(3):\n  breakpoint()\n  pass'");
    eventually(|| waiting(&w) == [0]);
    typing(&w, "", "n\nn\nn\np turn + 100\nq\n").says("101");
    w.tow("wait dev", &[]).exits(100);

    // Input of the script's own is used, and a managed job never holds its GPUs for a person.
    let short = "python3 -c 'x = 6; breakpoint(); pass'";
    w.run("exec dev", &format!("printf 'p x * 7\\nc\\n' | {short}")).says("42");
    w.tow("jobs launch -y", &[short]).exits(100).says("BdbQuit");
}

fn ranks_in_a_container_are_debugged_and_profiled(runtime: Runtime) {
    let w = runtime.sandbox();
    let registry = Registry::start(&w, None);
    registry.push("lab/python:1 python");
    debug_and_profile(&w, &format!("--image-id docker:{}/lab/python:1", registry.host));
}
