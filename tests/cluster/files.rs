use std::fs;

use crate::world::{World, chmod, finish, put};

#[test]
fn only_changes_are_sent_and_a_jobs_work_stays() {
    let w = World::sandbox();
    w.write(".gitignore", "\u{feff}*.ckpt\r\nbig/\r\n");
    for name in ["a.ckpt", "big/x", "results.csv", "edit", "sub/it's $(odd)\nname", "gone"] {
        w.write(name, "1");
    }
    w.write("tool", "#!/bin/sh\necho tool");
    chmod(&w.project("tool"), 0o750);
    std::os::unix::fs::symlink("tool", w.project("link")).unwrap();
    w.run(
        "launch -y -c dev --workdir .",
        "./link && echo job >results.csv && touch new && rm gone",
    )
    .says("Sent 7 files");
    let remote = w.workdir("dev");
    assert!(remote.join("link").is_symlink() && remote.join("sub/it's $(odd)\nname").exists());
    assert!(!remote.join("a.ckpt").exists() && !remote.join("big").exists());

    w.write("edit", "2");
    fs::remove_file(w.project("tool")).unwrap();
    let again = w
        .run("exec dev --workdir .", "cat edit gone results.csv; stat -c %a tool; ls new")
        .says("Sent 2 files");
    assert_eq!(again.lines(), ["21job", "750", "new"]);
    assert!(!w.ok("exec dev --workdir . true").stderr.contains("Sent"));

    w.write("results.csv", "mine");
    w.write("new/inside", "");
    assert_eq!(
        w.ok("exec dev --workdir . cat results.csv new/inside").says("and 1 more").lines(),
        ["mine"]
    );
    let kept = w.ssh(&format!(
        "cd {}/../../replaced/*/home/sky_workdir && cat results.csv && ls",
        remote.display()
    ));
    assert_eq!(kept.stdout, "job\nnew\nresults.csv\n");

    w.write(".skyignore", "big");
    w.write("dos.sh", "echo\r\n");
    w.ok("exec dev --workdir . ls a.ckpt").says("dos.sh has Windows line ends");
}

#[test]
fn file_mounts_land_where_the_task_says() {
    let w = World::sandbox();
    w.write("data/one", "1\n");
    w.write("two", "2\n");
    let outside = w.home.join("outside/deep");
    let mounts = format!(
        "~/$DIR: data, rel/two: two, ~/.cache/a/b: two, {}: {{source: [data, two], mode: COPY}}",
        outside.display()
    );
    w.write("task.yaml", format!("envs: {{DIR: d}}\nfile_mounts: {{{mounts}}}\nrun: cat ~/d/one rel/two {0}/data/one {0}/two", outside.display()));
    assert_eq!(w.ok("launch -y -c dev task.yaml").lines(), ["1", "2", "1", "2"]);
    assert!(w.local("home/.cache/a/b").exists());
    w.tow("launch -y task.yaml --config slurm.home=real", &[]).exits(1).says("real home");
    w.write("task.yaml", "file_mounts: {/proc/sys/kernel/version/x: two}");
    w.tow("launch -y task.yaml --config slurm.default_image=none", &[])
        .exits(1)
        .says("without root");
    assert_eq!(w.squeue("%T"), "RUNNING");
}

#[test]
fn a_git_workdir_is_cloned_on_the_login_node() {
    let w = World::sandbox();
    let commit = |script: &str| {
        let git = "git() { command git -c user.name=t -c user.email=t@localhost \"$@\"; }";
        finish(w.command("sh").args(["-ec", &format!("{git}; {script}")]), "").exits(0)
    };
    commit("git init -qb main; echo 1 >f; git add f; git commit -qm one; git tag v1");
    let url = format!("--git-url {}", w.project("").display());
    assert_eq!(
        w.run(&format!("launch -y -c dev {url}"), "cat f; echo $GIT_BRANCH; touch out").lines(),
        ["1", "main"]
    );
    commit("echo 2 >f; git commit -qam two");
    assert_eq!(w.run(&format!("exec dev {url}"), "cat f out").lines(), ["2"]);
    assert_eq!(
        w.run(&format!("exec dev {url} --git-ref v1"), "cat f; echo $GIT_TAG").lines(),
        ["1", "v1"]
    );
    w.tow(&format!("exec dev {url} --git-ref nope true"), &[]).exits(1).says("cannot clone");
}

/// rclone is real, with a remote that points at a directory. gsutil is a stand-in.
#[test]
fn buckets_are_copied_with_the_sites_own_tool() {
    let w = World::sandbox();
    put(&w.home.join("store/bucket/set/a"), "a\n");
    put(
        &w.local("home/.config/rclone/rclone.conf"),
        format!("[s3]\ntype = alias\nremote = {}/store\n", w.home.display()),
    );
    w.wrap("gsutil", "[[ $2 != cp ]] || echo \"$3\" >\"$4\"");
    w.write("task.yaml", "file_mounts:\n  set: s3://bucket/set\n  one: {source: 's3://bucket/set/a', mode: COPY}\n  g: gs://b/o\nrun: cat set/a one g");
    assert_eq!(w.ok("launch -y -c dev task.yaml").lines(), ["a", "a", "gs://b/o"]);
    w.write("task.yaml", "file_mounts: {x: 'oci://bucket'}");
    w.tow("launch -y task.yaml", &[]).exits(1).says("an rclone remote named oci");
    w.write("task.yaml", "file_mounts: {x: 's3://absent'}");
    w.tow("launch -y task.yaml", &[]).exits(1).says("cannot copy s3://absent");
    assert_eq!(w.squeue("%T"), "RUNNING");
}

#[test]
fn a_failed_look_at_the_cluster_is_not_taken_for_missing_files() {
    let w = World::sandbox();
    w.write("results", "mine");
    w.run("launch -y -c dev --workdir .", "echo job >results");
    w.wrap("xargs", "exit 1");
    w.tow("exec dev --workdir . true", &[]).exits(1).says("cannot look at the files");
    w.wrap("xargs", "echo 'stat: cannot statx: Input/output error' >&2; exit 123");
    w.tow("exec dev --workdir . true", &[]).exits(1).says("Input/output error");
    assert_eq!(fs::read_to_string(w.workdir("dev").join("results")).unwrap(), "job\n");
}

/// aws is a stand-in that knows one prefix and one object.
#[test]
fn aws_copies_prefixes_and_objects() {
    let w = World::sandbox();
    let cases = r#"'--profile r2 s3 ls s3://b/dir/') ;;
        '--profile r2 s3 sync '*) echo prefix >"${@: -1}/f" ;;
        's3 cp '*) echo object >"${@: -1}" ;;
        *) exit 1 ;;"#;
    w.wrap("aws", &format!("case $* in {cases} esac"));
    w.write("task.yaml", "file_mounts: {a: 's3://b/obj', b: 'r2://b/dir'}\nrun: cat a b/f");
    assert_eq!(w.ok("launch -y task.yaml").lines(), ["object", "prefix"]);
}

#[test]
fn a_terminal_shows_a_progress_bar() {
    let w = World::sandbox();
    w.write("big", vec![0; 4 << 20]);
    let line = format!("TERM=xterm {} launch -y --async --workdir .", crate::world::TOW);
    finish(w.command("script").args(["-qec", &line, "/dev/null"]), "").exits(0).says("/4.00 MiB");
}

#[test]
fn an_upload_that_was_cut_short_is_told_of_and_mended() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    w.write("data", "whole\n");
    w.wrap("tar", "$real \"$@\"; exit 2");
    w.tow("sync dev --workdir .", &[]).exits(1);
    w.ok("exec dev true").says("has not finished");
    w.wrap("tar", "exec $real \"$@\"");
    assert!(!w.ok("sync dev --workdir .").stderr.contains("another version"));
    assert!(!w.ok("exec dev cat data").says("whole").stderr.contains("notice"));
}
