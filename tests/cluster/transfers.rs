//! Uploads and downloads that are cut, or that meet other work.

use std::fs;
use std::path::Path;

use crate::world::{World, finish, put};

/// Bytes that do not compress.
fn noise(megabytes: usize, seed: &str) -> Vec<u8> {
    let mut bytes = vec![0; megabytes << 20];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// While `~/cut` exists, tar gets only so many bytes, as when the connection drops.
fn cut_uploads(w: &World, bytes: u32) {
    w.wrap(
        "tar",
        &format!("rm ~/cut 2>/dev/null || exec $real \"$@\"; head -c {bytes} | $real \"$@\""),
    );
    crate::world::put(&w.local("home/cut"), "");
}

#[test]
fn a_cut_upload_changes_no_file_and_a_large_one_resumes() {
    let w = World::sandbox();
    w.wrap("tar", "exec $real \"$@\"");
    w.write("small", noise(2, "old"));
    w.write("edited", "mine");
    w.run("launch -y -c dev --workdir .", "echo job >edited");
    let there = w.workdir("dev");
    w.write("small", noise(2, "new"));
    w.write("edited", "mine again");
    cut_uploads(&w, 1 << 20);
    w.tow("sync dev", &[]).exits(1);
    assert!(fs::read(there.join("small")).unwrap() == noise(2, "old"));
    assert_eq!(fs::read_to_string(there.join("edited")).unwrap(), "job\n");
    w.ok("sync dev");
    assert_eq!(
        w.ssh("cd ~/.towline && cat allocations/*/replaced/*/home/sky_workdir/*; ls uploads")
            .stdout,
        "job\n"
    );

    w.write("new/large", noise(12, "first"));
    for (line, words) in [
        ("sync dev", "cannot write the files"),
        ("sync dev", "Resuming: 2.8"),
        ("exec dev --sync true", "Resuming: 5.7"),
    ] {
        cut_uploads(&w, 3_000_000);
        w.tow(line, &[]).exits(1).says(words);
        assert!(!there.join("new").exists());
    }
    w.ok("sync dev").says("Resuming: 8.5").says("Sent 1 file (3.4");
    assert!(fs::read(there.join("new/large")).unwrap() == noise(12, "first"));

    // A part of another version is not resumed, and a launch takes up a cut launch's.
    cut_uploads(&w, 3_000_000);
    w.tow("jobs launch -y -d --workdir new true", &[]).exits(1);
    w.write("new/large", noise(12, "second"));
    cut_uploads(&w, 3_000_000);
    assert!(
        !w.tow("jobs launch -y -d --workdir new true", &[]).exits(1).stderr.contains("Resuming")
    );
    let sum = w.run("jobs launch -y --workdir new", "cksum <large").says("Resuming: 2.8");
    assert_eq!(sum.lines(), finish(w.command("sh").args(["-c", "cksum <new/large"]), "").lines());
    assert_eq!(w.ssh("ls ~/.towline/uploads").stdout, "");
}

#[test]
fn a_file_can_become_a_directory_and_a_jobs_link_is_followed() {
    let w = World::sandbox();
    w.write("thing", "file");
    w.write("linked/a", "1");
    let elsewhere = w.home.join("elsewhere");
    w.run(
        "launch -y -c dev --workdir .",
        &format!("mv linked {0}; ln -s {0} linked", elsewhere.display()),
    );
    fs::remove_file(w.project("thing")).unwrap();
    (0..250).for_each(|n| w.write(&format!("linked/.{n}"), "2"));
    w.write("thing/-inside", "directory");
    assert_eq!(w.ok("exec dev cat thing").lines(), ["file"]);
    let ran = w.ok("exec dev --sync cat thing/-inside");
    assert!(ran.lines() == ["directory"] && !ran.stderr.contains("another version"), "{ran:?}");
    assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 251);
}

#[test]
fn gather_follows_the_cluster_until_a_copy_is_edited() {
    let w = World::sandbox();
    w.run("launch -y -c dev", "mkdir out; cd out; echo best >best; echo best >mine; touch -d 2020-01-01 best mine; echo last | tee last >edited; ln -s ckpt-100 latest");
    w.ok("gather dev out got");
    w.write("got/edited", "by hand");
    w.run("exec dev", "cd out; mv best last; mv mine edited; ln -sfn ckpt-200 latest");
    w.ok("gather dev out got").says("Fetched 2 files").says("newer here, so left alone");
    let read = |name: &str| fs::read_to_string(w.project(name)).unwrap();
    assert_eq!([read("got/last"), read("got/edited")], ["best\n", "by hand"]);
    assert_eq!(fs::read_link(w.project("got/latest")).unwrap(), Path::new("ckpt-200"));
    w.ok("gather dev out got").says("Fetched 0 files");
    w.run("exec dev", "cd out; rm latest last; mkdir latest last; echo in | tee latest/x >last/x");
    w.ok("gather dev out got").says("Fetched 2 files");
    assert_eq!([read("got/latest/x"), read("got/last/x")], ["in\n", "in\n"]);
}

#[test]
fn an_absolute_mount_is_not_taken_from_running_work() {
    let w = World::sandbox();
    let at = w.home.join("shown").display().to_string();
    let task = |name: &str, destination: &str| {
        w.write(&format!("{name}/file"), name);
        w.write(
            "task.yaml",
            format!("file_mounts: {{{destination}: {name}}}\nrun: cat {destination}/file"),
        );
    };
    task("one", &at);
    assert_eq!(w.ok("launch -y -c one task.yaml").lines(), ["one"]);
    for (line, destination) in [
        ("launch -y -c two", at.clone()),
        ("launch -y -c two", format!("{at}/below")),
        ("jobs launch -y", at.clone()),
    ] {
        task("two", &destination);
        w.tow(line, &["task.yaml"]).exits(100).says("is in use on node").says("allocations/one-");
    }
    assert_eq!(w.run("exec one", &format!("cat {at}/*")).lines(), ["one"]);
    w.ok("stop -y one");
    assert_eq!(w.ok("launch -y -c two task.yaml").lines(), ["two"]);
    w.ok("down -y two");

    // Managed jobs with the same files share the path, though their workdirs differ.
    w.write("task.yaml", format!("file_mounts: {{{at}: one}}\nrun: cat {at}/file; sleep $WAIT"));
    w.ok("jobs launch -y -d task.yaml --env WAIT=600");
    crate::world::eventually(|| crate::managed::column(&w, "2", "status") == ["RUNNING"]);
    assert_eq!(w.ok("jobs launch -y task.yaml --env WAIT=0 --workdir two").lines(), ["one"]);
    task("two", &at);
    finish(w.command("touch").args(["-r", "one/file", "two/file"]), "").exits(0);
    w.tow("jobs launch -y task.yaml", &[]).exits(100).says("is in use on node");
}

#[test]
fn an_absolute_mount_is_shared_while_its_files_are_the_same() {
    let w = World::sandbox();
    let at = w.home.join("shown").display().to_string();
    let read = format!("cat {at}/file");
    w.write("lib/file", "same");
    let run = format!("mkdir -p {at}/__pycache__; touch {at}/__pycache__/$$; {read}");
    w.write("task.yaml", format!("file_mounts: {{{at}: lib}}\nrun: {run}"));
    w.ok("launch -y -c one task.yaml");
    w.ok("jobs launch -y task.yaml").says(") same").says("is shared with");
    w.ok("launch -y -c two task.yaml").says(") same").says("is shared with");
    assert_eq!(w.run("exec two", &read).lines(), ["same"]);
    w.write("lib/file", "edited");
    w.run("exec --sync two", &read).says("is in use on node").says("allocations/one-");
    w.ok("stop -y one");
    assert_eq!(w.run("exec two", &read).lines(), ["edited"]);
}

#[test]
fn managed_jobs_copy_a_mount_into_an_existing_directory_again() {
    let w = World::sandbox();
    let at = w.home.join("existing");
    put(&at.join("mine"), "mine\n");
    w.write("task.yaml", format!("file_mounts: {{{0}: lib}}\nrun: cat {0}/*", at.display()));
    for text in ["first", "first", "second"] {
        w.write("lib/sent", text);
        assert_eq!(w.ok("jobs launch -y task.yaml").lines(), ["mine", text]);
    }
}

#[test]
fn a_commit_made_on_the_node_stays_reachable() {
    let w = World::sandbox();
    let git = "git() { command git -c user.name=t -c user.email=t@localhost \"$@\"; }; ";
    let here = |script: &str| {
        finish(w.command("sh").args(["-ec", &format!("{git}{script}")]), "").exits(0)
    };
    let there = |script: &str| w.run("exec dev", &format!("{git}{script}"));
    here("git init -qb main; git commit -q --allow-empty -m first");
    w.ok("launch -y -c dev --workdir .");
    here("git commit -q --amend --allow-empty -m amended");
    assert!(!w.ok("sync dev").stderr.contains("kept there"));
    for (name, before, after) in [
        ("loose", ":", ":"),
        ("packed", ":", "git pack-refs --all"),
        ("detached", "git checkout -q --detach", ":"),
    ] {
        there(&format!("{before}; git commit -q --allow-empty -m {name}; {after}"));
        here("git commit -q --allow-empty -m laptop; touch .git/HEAD");
        w.ok("sync dev").says("it is kept there as the branch cluster-");
        assert!(there("git log --branches --format=%s").lines().contains(&name));
        assert_eq!(there("git log -1 --format=%s").lines(), ["laptop"]);
    }

    let stash = |text: &str| format!("echo {text} >f; git add f; git stash push -qm {text}; ");
    there(&(stash("lower") + &stash("upper")));
    here(&stash("laptop"));
    w.ok("sync dev");
    there("git log --branches --format=%s").says("On main: lower").says("On main: upper");
    there("git checkout -qb exp; git commit -q --allow-empty -m exp; git pack-refs --all");
    here("git commit -q --allow-empty -m laptop; git pack-refs --all");
    w.ok("sync dev");
    assert_eq!(there("git log -1 --format=%s exp").lines(), ["exp"]);

    here("git tag v1");
    let cloned = format!("launch -y -c clone --git-url {} --git-ref v1", w.project("").display());
    w.run(&cloned, &format!("{git}git commit -q --allow-empty -m job"));
    w.run(&cloned, "git log --branches --format=%s")
        .says("kept as the branch cluster-HEAD-")
        .says(") job");
}

/// A wrapper around tar stands in for a purge that strikes between unpacking and placing.
#[test]
fn a_file_that_is_purged_as_it_arrives_is_not_taken_for_sent() {
    let w = World::sandbox();
    w.write("old", "first");
    w.ok("launch -y -c dev --workdir .");
    w.wrap("tar", "$real \"$@\" && find ~/.towline/uploads -name \"$(<~/purged)\" -type f -delete");
    for (path, name) in [("old", "old"), ("fresh/new", "new")] {
        w.write(path, "later");
        put(&w.local("home/purged"), name);
        w.tow("sync dev", &[]).exits(1).says("vanished");
        put(&w.local("home/purged"), "nothing");
        w.ok("sync dev");
        assert_eq!(fs::read_to_string(w.workdir("dev").join(path)).unwrap(), "later");
    }
}
