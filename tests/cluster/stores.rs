//! Named stores and volumes on the host.

use std::fs;

use crate::world::{HELD, World, eventually};

#[test]
fn a_store_outlasts_its_tasks_until_it_is_deleted() {
    let w = World::sandbox();
    w.write("data/one", "1\n");
    w.write("two", "2\n");
    let outside = w.home.join("outside/runs").display().to_string();
    w.write(
        "fill.yaml",
        format!(
            "envs: {{NAME: null}}\nfile_mounts:\n  {outside}: {{name: $NAME, store: s3}}\n  ~/.cache/hub/data: {{name: data, source: data, mode: MOUNT_CACHED}}\n\
             run: cat ~/.cache/hub/data/one ~/.cache/hub/mine; echo first >>{outside}/log"
        ),
    );
    w.tow("launch -y fill.yaml", &[]).exits(1).says("--env NAME=VALUE");
    w.tow("launch -y fill.yaml --env NAME=../up", &[]).exits(1).says("names the store `../up`");
    crate::world::put(&w.local("home/.cache/hub/mine"), "mine\n");
    let first =
        w.ok("launch -y -c dev fill.yaml --env NAME=runs").says("runs, a lasting directory");
    assert_eq!(
        (first.lines(), first.stderr.matches("runs, a lasting").count()),
        (vec!["1", "mine"], 1)
    );
    assert!(!w.local("home/.cache/hub/data").is_symlink());

    // Other files cannot take its path while it runs, and the same store can.
    w.write("rival.yaml", format!("file_mounts: {{{outside}: {{name: other}}}}\nrun: echo ran"));
    w.tow("jobs launch -y rival.yaml", &[]).exits(100).says("is in use");
    w.write("rival.yaml", format!("file_mounts: {{{outside}: data}}\nrun: echo ran"));
    w.tow("jobs launch -y rival.yaml", &[]).exits(100).says("is in use");
    w.ok("jobs launch -y fill.yaml --env NAME=runs --num-jobs 2");
    w.tow("storage delete -y runs", &[]).exits(1).says("mounts it");

    // A store can be added to nodes that are held, and comes back with new ones.
    w.write("more.yaml", "volumes: {out: {name: runs, sub_path: deep/er}}\nfile_mounts: {copy: {name: data, source: [two], mode: COPY}}\nrun: cat copy/*; touch out/x copy/y");
    assert_eq!(w.ok("launch -y -c dev more.yaml").lines(), ["1", "2"]);
    w.ok("stop -y dev");
    w.ok("start -y dev");
    assert_eq!(w.run("exec dev", "ls out; ls ~/.cache/hub/data").lines(), ["x", "one", "two"]);
    // Nothing that is sent goes into a store through its link, now or after the store is no longer named.
    w.write("code/out/x", "local");
    w.ok("sync dev --workdir code").says("local files for ~/sky_workdir/out are not sent");
    w.write("plain.yaml", "file_mounts: {out: code/out}\nrun: cat out/x; rm out/*");
    w.tow("launch -y -c dev plain.yaml", &[]).exits(1).says("tow stop dev");
    w.ok(&format!("gather dev {outside} a"));
    w.ok("stop -y dev");
    assert_eq!(w.ok("launch -y -c dev plain.yaml").lines(), ["local"]);
    w.ok("down -y dev");
    w.write("both.yaml", "name: both\n---\nrun: mkdir out; touch out/early\n---\nvolumes: {out: other}\nrun: touch out/y\n---\nfile_mounts: {out: code/out}\nrun: ls out/ out.before*/");
    assert!(w.ok("jobs launch -y both.yaml").says("early").lines().iter().all(|line| *line != "y"));
    assert_eq!(fs::read(w.local("home/.towline/stores/runs/files/deep/er/x")).unwrap(), b"");
    w.ok("launch -y -c kept fill.yaml --env NAME=other --no-setup");
    w.ok("down -y kept");
    w.ok(&format!("gather kept {outside} d"));
    assert!(w.project("d/y").exists());
    w.ok(&format!("jobs gather 3-4 {outside}/log b"));
    w.ok("clean -y");
    w.ok("storage gather runs/log c");
    for copy in ["a/log", "b/log", "c/log"] {
        assert_eq!(fs::read_to_string(w.project(copy)).unwrap(), "first\n".repeat(3), "{copy}");
    }

    let names = || {
        Vec::from_iter(
            w.json("storage ls")
                .as_array()
                .unwrap()
                .iter()
                .map(|own| own["name"].as_str().unwrap().to_string()),
        )
    };
    assert_eq!(names(), ["data", "other", "runs"]);
    w.ok(&format!("jobs launch -y -d more.yaml {HELD}"));
    w.tow("storage delete -y runs", &[]).exits(1).says("mounts it");
    w.ok("jobs cancel -ay");
    eventually(|| w.squeue("%i").is_empty());
    w.tow("storage delete runs", &[]).exits(1);
    w.tow("storage delete -y run", &[]).exits(1).says("did you mean `runs`");
    w.ok("storage delete -y r* data");
    assert_eq!(names(), ["other"]);
    // What was deleted is sent again.
    assert_eq!(w.ok("jobs launch -y fill.yaml --env NAME=runs").lines(), ["1", "mine"]);
}
