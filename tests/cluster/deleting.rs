//! `clean` deletes only what is unused at that moment, and nothing beyond it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use crate::managed::column;
use crate::world::{TOW, World, chmod, eventually, finish, put};

/// Runs a command, does `meanwhile` when it has asked its question, and answers yes.
fn answering_late(w: &World, line: &str, meanwhile: impl FnOnce()) -> String {
    let mut command = w.command(TOW);
    command
        .args(line.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut stderr, mut said) = (child.stderr.take().unwrap(), Vec::new());
    while !said.ends_with(b"] ") {
        said.push(0);
        let end = said.len();
        stderr.read_exact(&mut said[end - 1..]).unwrap();
    }
    meanwhile();
    child.stdin.take().unwrap().write_all(b"yes\n").unwrap();
    stderr.read_to_end(&mut said).unwrap();
    child.wait().unwrap();
    String::from_utf8(said).unwrap()
}

#[test]
fn what_is_used_again_while_the_question_is_open_is_kept() {
    let w = World::sandbox();
    let other = w.second_computer();
    for (name, then) in
        [("running", "sleep 600"), ("finished", "true"), ("theirs", "true"), ("idle", "true")]
    {
        w.tow(
            &format!("jobs launch -y -n {name}"),
            &[&format!("[ -e ckpt ] || {{ touch ckpt; exit 1; }}; {then}")],
        )
        .exits(100);
    }
    w.ok("launch -y -c dev touch ckpt");
    w.ok("stop -y dev");
    other.ok("status -r");
    w.ok("down -y dev");
    let said = answering_late(&w, "clean", || {
        w.ok("jobs retry -y running finished");
        other.ok("jobs retry -y theirs");
        other.ok("start -y dev");
        w.ok("jobs wait finished");
        other.ok("jobs wait theirs");
        other.ok("stop -y dev");
    });
    assert_eq!(said.matches("has been used since it was listed").count(), 4, "{said}");
    assert_eq!(w.ssh("find ~/.towline -name ckpt | wc -l").stdout, "4\n");
    assert_eq!(column(&w, "", "job_name"), ["running", "finished", "theirs"]);
    assert!(!w.ok("clean --dryrun").stdout.contains("allocation"));
    w.ok("jobs retry -y theirs").says("another computer has retried job 3 already");
    w.ok("jobs wait theirs");

    w.tow("jobs launch -y -n late false", &[]).exits(100);
    let said = answering_late(&w, "jobs retry late", || drop(w.ok("clean -y late")));
    assert!(said.contains("was removed with `tow clean`"), "{said}");
}

#[test]
fn clean_changes_no_hard_linked_file_and_enters_no_mount() {
    let w = World::sandbox();
    let data = w.home.join("dataset");
    put(&data.join("file"), "precious");
    chmod(&data.join("file"), 0o444);
    w.run(
        "launch -y -c dev",
        &format!("mkdir closed 'mount point'; ln {}/file closed; chmod 0 closed", data.display()),
    );
    let workdir = w.workdir("dev");
    w.ok("down -y dev");
    if let Some(_mounted) =
        w.mount(&["--bind", data.to_str().unwrap()], &workdir.join("mount point"))
    {
        w.tow("clean -y", &[]).exits(1).says("mount point; unmount it first");
        assert!(data.join("file").exists());
    }
    // Root needs no permission, so the wrapper fails the first try as it would for a user.
    w.wrap(
        "rm",
        "[[ $* == *allocations/* ]] && mkdir ~/tried 2>/dev/null && exit 1; exec $real \"$@\"",
    );
    w.ok("api stop");
    w.ok("clean -y");
    assert!(!workdir.exists() && w.local("home/tried").exists());
    assert_eq!(fs::metadata(data.join("file")).unwrap().permissions().mode() & 0o777, 0o444);
}

#[test]
fn clean_lists_what_a_cut_launch_has_left() {
    let w = World::sandbox();
    w.write("data", "sent");
    let hang = |program: &str, when: &str| {
        w.wrap(program, &format!("$real \"$@\"; [[ $* != {when} ]] || {{ touch ~/hanging; while [[ -e ~/hanging ]]; do sleep 0.1; done; }}"));
    };
    for (line, program, when, left) in [
        ("jobs launch -y --workdir . true", "tar", "*", "snapshot"),
        ("jobs launch -y --workdir . true", "mv", "*.part*snapshots/*[^t]", "snapshot"),
        ("jobs launch -y --workdir . --secret A=b true", "mv", "*launch.json", "upload"),
        ("launch -y -c dev --workdir . true", "tar", "*", "upload"),
    ] {
        hang(program, when);
        std::thread::scope(|scope| {
            scope.spawn(|| w.tow(line, &[]).exits(1));
            eventually(|| w.local("home/hanging").exists());
            w.ok("clean -y").says("nothing to clean");
            w.kill_daemon();
        });
        fs::remove_file(w.local("home/bin").join(program)).unwrap();
        fs::remove_file(w.local("home/hanging")).unwrap();
        eventually(|| fs::read_dir(w.local("home/.towline/uploads")).unwrap().count() == 0);
        w.ok("clean --dryrun").says(left);
        let count = || {
            finish(w.command("find").arg(w.local("home/.towline")).args(["-mindepth", "2"]), "")
                .stdout
        };
        eventually(|| w.tow("clean -y", &[]).code == 0 && count().is_empty());
    }
}
