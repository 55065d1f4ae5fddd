//! Monarch's way of working: ranks, contexts, and files in both directions.

use std::fs;
use std::process::Stdio;

use crate::terminal::Terminal;
use crate::world::{TOW, World, eventually, finish};

const TASK: &str = "meshes: {train: 1, eval: 1}\nresources: {accelerators: H100:4}\nworkdir: .";

#[test]
fn a_command_runs_on_the_chosen_ranks() {
    let w = World::sandbox();
    w.write("task.yaml", TASK);
    w.write("sub/file", "below\n");
    w.ok("launch -y -c dev task.yaml");
    let show = "echo $SLURMD_NODENAME $MONARCH_RANK_hosts/$MONARCH_SIZE_hosts $MONARCH_RANK_gpu/$MONARCH_SIZE_gpu $RANK/$WORLD_SIZE/$LOCAL_RANK";
    for (flags, expected) in [
        ("--all", &["node1 0/2 / //", "node2 1/2 / //"][..]),
        ("--mesh eval", &["node2 0/1 / //"]),
        ("--point host=1,gpu=3", &["node2 1/2 3/4 0/1/3"]),
        (
            "--all --per-host gpu=2",
            &[
                "node1 0/2 0/2 0/4/0",
                "node1 0/2 1/2 1/4/1",
                "node2 1/2 0/2 2/4/0",
                "node2 1/2 1/2 3/4/1",
            ],
        ),
    ] {
        assert_eq!(w.run(&format!("exec dev {flags}"), show).sorted_lines(), expected);
    }
    assert_eq!(w.ok("logs dev --rank 2").stdout, "node2 1/2 0/2 2/4/0\n");
    w.tow("logs dev --rank 4", &[]).exits(2).says("0 to 3");
    let nodes = w.run(
        "exec dev --all --per-host gpu=2",
        "echo $SKYPILOT_NODE_RANK $SKYPILOT_NUM_NODES $SKYPILOT_NODE_IPS",
    );
    assert_eq!(nodes.sorted_lines()[2], "1 2 127.0.0.1 127.0.0.1");

    let failing = "case $RANK in 1) exit 3;; 2) sleep 1; exit 4;; 3) sleep 600;; esac";
    let ran = w.tow("exec dev --all --per-host gpu=2 --exit-code", &[failing]).exits(3);
    ran.says("rank 1 (host=0,gpu=1): exit code 3\n  rank 2 (host=1,gpu=0): exit code 4\n  rank 3 (host=1,gpu=1): stopped");
    w.tow(
        "exec dev --all --keep-going",
        &["[ $SKYPILOT_NODE_RANK = 1 ] && sleep 12 && echo finished"],
    )
    .exits(100)
    .says("finished");
    for (flags, words) in [
        ("--mesh test", "train, eval"),
        ("--point host=2", "host below 2"),
        ("--tty --all", "one process"),
    ] {
        w.tow(&format!("exec dev {flags} true"), &[]).exits(2).says(words);
    }

    assert_eq!(w.run("exec dev --cwd sub -e A=b", "echo $A $(cat file)").lines(), ["b below"]);
    w.tow("exec dev --cwd absent echo ran", &[]).exits(100).says("absent");
    w.write("script", "#!/usr/bin/env python3\r\nprint(6 * 7)\r\n");
    assert_eq!(w.ok("exec dev --script script").lines(), ["42"]);
    let piped = finish(w.command(TOW).args("exec dev --all --script -".split(' ')), "echo piped");
    assert_eq!(piped.lines(), ["piped"; 2]);

    w.write("bug.py", "import os\nx = os.environ['A_KEY']\nbreakpoint()\nraise SystemExit(5)");
    let line = "exec dev --tty --exit-code --mesh eval --workdir . -e A_KEY=hidden python3 bug.py";
    let mut pdb =
        Terminal::start(&w, &[TOW].into_iter().chain(line.split(' ')).collect::<Vec<_>>());
    assert_eq!(pdb.shows("(Pdb)").types("p x * 2\r").shows("hiddenhidden").types("c\r").ends(), 5);
    let mut shell =
        Terminal::start(&w, &[TOW, "shell", "dev", "--point", "host=1", "--cwd", "sub", "--kill"]);
    shell
        .types("echo $SLURMD_NODENAME $(cat file)\r")
        .shows("node2 below")
        .types("exit\r")
        .shows("Released");
    assert_eq!((shell.ends(), w.squeue("%i")), (0, String::new()));
}

#[test]
fn a_directory_has_a_context() {
    let w = World::sandbox();
    w.write("task.yaml", TASK);
    w.tow("apply train.job", &[]).exits(2).says("nothing was submitted").says("monarch apply");
    w.tow("apply train.job --gpus H100", &[]).exits(2).says("takes no --gpus");
    w.tow("exec dev --workdir /on/the/node ls", &[]).exits(1).says("--cwd /on/the/node");
    w.tow("kill", &[]).exits(2).says("tow context use");
    assert_eq!(w.squeue("%i"), "");
    w.ok("apply task.yaml");
    let name = w.ok("context").stdout.trim().to_string();
    w.ok("apply task.yaml").says(&format!("Reusing {name}"));
    w.ok("launch -y -c other");
    let place = "echo $SKYPILOT_CLUSTER_INFO";
    w.write("below/file", "");
    finish(w.command(TOW).current_dir(w.project("below")).args(["exec", place]), "").says(&name);
    w.run("exec other", place).says("\"other\"");
    assert_eq!(w.ok("exec --mesh eval echo other").lines(), ["other"]);
    assert_eq!(w.ok("logs 2").lines(), ["other"]);
    w.ok("kill").says(&format!("Released {name}"));
    w.ok("context use other");
    w.ok("context ls").says("other");
    w.tow("exec --kill false", &[]).exits(100).says("Released other");
    assert_eq!(w.squeue("%i"), "");
    w.ok("context rm");
    w.tow("shell", &[]).exits(2).says("no allocation is named");
}

#[test]
fn files_are_synced_and_gathered() {
    let w = World::sandbox();
    w.write("code/a", "1");
    w.ok("launch -y -c dev --num-nodes 2 --workdir code");
    let there = |name: &str| fs::read_to_string(w.workdir("dev").join(name)).unwrap_or_default();
    let here = |name: &str| fs::read_to_string(w.project(name)).unwrap_or_default();
    w.write("code/a", "2");
    w.ok("sync dev");
    assert_eq!(there("a"), "2");

    let watchers = ["sync dev --watch", "gather dev out live --watch"]
        .map(|line| w.command(TOW).args(line.split(' ')).stderr(Stdio::null()).spawn().unwrap());
    for round in ["3", "4"] {
        w.write("code/new/b", round);
        eventually(|| there("new/b") == round);
        w.run("exec dev", "mkdir -p out && cp new/b out");
        eventually(|| here("live/b") == round);
    }
    for mut watcher in watchers {
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(watcher.id() as i32),
            nix::sys::signal::SIGINT,
        )
        .unwrap();
        watcher.wait().unwrap();
    }

    w.run(
        "exec dev",
        "cd out; mkdir -p 'd d' empty; printf x >'d d/-odd\nname'; ln -s b link; seq 3000000 >big",
    );
    w.write("live/b", "edited here");
    w.ok("gather dev ~/sky_workdir/out live").says("3 files").says("left alone");
    assert_eq!(
        [here("live/d d/-odd\nname"), here("live/link"), here("live/big")],
        ["x".into(), "edited here".into(), there("out/big")]
    );
    w.ok("gather dev out live").says("0 files");
    w.tow("gather dev absent live", &[]).exits(1).says("has no absent");
    w.write("scratch/file", "local");
    w.ok(&format!("gather dev {} nodes", w.project("scratch").display()));
    assert_eq!([here("nodes/hosts_0/file"), here("nodes/hosts_1/file")], ["local"; 2]);

    w.run("exec dev --all", "echo rank $SKYPILOT_NODE_RANK");
    w.ok("down -y dev");
    w.ok("gather dev out/b late");
    assert_eq!(here("late/b"), "4");
    let logs = w.ok("logs dev --sync-down").stdout;
    assert_eq!(fs::read_to_string(format!("{}/run-1.log", logs.trim())).unwrap(), "rank 1\n");
    assert_eq!(fs::read_dir(logs.trim()).unwrap().count(), 2);
}
