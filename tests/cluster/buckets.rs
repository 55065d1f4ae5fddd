//! Buckets on a real S3 server, mounted with the real rclone.

use std::fs;

use nix::sys::signal::Signal;

use crate::managed::column;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::s3::{KEY, S3, has_fuse};
use crate::world::{World, eventually, eventually_empty, finish, put};

on_both_runtimes!(a_container_has_its_buckets_and_stores);

/// The nodes' scratch is then below `nodes` in the world's home.
fn sandbox() -> World {
    let w = World::sandbox();
    Runtime::Pyxis.prepare(&w);
    w
}

/// Nothing is mounted, no scratch is left, and no file has the password.
fn assert_tidy(w: &World) {
    let nodes = w.home.join("nodes");
    eventually(|| {
        !fs::read_to_string("/proc/self/mountinfo").unwrap().contains(nodes.to_str().unwrap())
    });
    eventually_empty(|| finish(w.command("find").arg(&nodes).args(["-mindepth", "1"]), "").stdout);
    eventually_empty(|| w.ssh(&format!("grep -rl {KEY} ~/.towline")).stdout);
}

/// An upload begins only three seconds after its file was closed.
const SLOW: &str = "mode: MOUNT_CACHED, config: {mount_cached: {vfs_write_back: 3s}}";

#[test]
fn a_job_ends_after_its_uploads_and_keeps_its_exit_code() {
    if !has_fuse() {
        return;
    }
    let w = sandbox();
    let s3 = S3::start(&w);
    let (flags, outside) = (s3.flags(), w.home.join("outside/data").display().to_string());
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nfile_mounts:\n  {outside}: {{source: s3://lab/in, type: DATASET_RO}}\n  \"~/o'ut\": {{source: s3://lab/out, {SLOW}}}\n\
             run: |\n  cat {outside}/seed && ! touch {outside}/new 2>/dev/null || exit 1\n  \
             echo $SKYPILOT_NODE_RANK >~/\"o'ut/rank $SKYPILOT_NODE_RANK\"; touch wrote-$NODE_RANK\n  [ $NODE_RANK = 0 ] || exit 0; until [ -e wrote-1 ]; do sleep 0.1; done; exit 7"
        ),
    );
    let launched =
        w.tow(&format!("launch -y -c dev task.yaml {flags}"), &[]).exits(100).says("exit code 7");
    assert_eq!(launched.lines(), ["seed", "seed"]);
    assert_eq!(s3.rclone("lsf own:lab/out", "").stdout, "rank 0\nrank 1\n");

    // A file that another job keeps open holds up only that job, and `stop` waits for it.
    w.run("exec dev -d", "exec 3>~/\"o'ut/open\"; echo early >&3; touch began; sleep 600");
    let workdir = w.workdir("dev");
    eventually(|| workdir.join("began").exists());
    w.run("exec dev", "echo quick >~/\"o'ut/quick\"");
    assert_eq!([s3.read("out/quick"), s3.read("out/open")], ["quick\n", ""]);
    w.run("exec dev", "cd ~/o?ut; echo odd >$'two\\nlines'");
    assert_eq!(s3.rclone("cat own:lab/out --include two*", "").stdout, "odd\n");
    w.tow("gather dev", &["~/o'ut/quick", "here"]).exits(1).says("s3://lab/out");
    w.ok("stop -y dev");
    assert_eq!(s3.read("out/open"), "early\n");
    assert_tidy(&w);
    w.tow("start -y dev", &[]).exits(1).says("--secret AWS_SECRET_ACCESS_KEY");
    w.ok(&format!("start -y dev --secret AWS_SECRET_ACCESS_KEY={KEY}"));
    assert_eq!(w.run("exec dev", "cat ~/\"o'ut/open\"").lines(), ["early"]);
    w.write("other.yaml", "file_mounts: {~/more: {source: s3://lab/more}}");
    w.tow("launch -y -c dev other.yaml", &[]).exits(1).says("tow stop dev");
    w.ok("down -y dev");

    w.write("sweep.yaml", format!("file_mounts: {{out: {{source: s3://lab/sweep, {SLOW}}}}}\nrun: echo done >out/$SKYPILOT_JOB_RANK"));
    w.ok(&format!("jobs launch -y --num-jobs 2 sweep.yaml {flags}"));
    w.ok("jobs wait 1-2");
    assert_eq!(s3.rclone("lsf own:lab/sweep", "").stdout, "0\n1\n");
    assert_tidy(&w);
    w.ok("clean -y");
    assert_eq!(s3.read("out/quick"), "quick\n");
}

#[test]
fn a_mount_that_fails_or_dies_fails_its_job_and_loses_nothing() {
    if !has_fuse() {
        return;
    }
    let w = sandbox();
    let s3 = S3::start(&w);
    let flags = s3.flags();
    let task = |source: &str, run: &str| {
        w.write(
            "task.yaml",
            format!("file_mounts: {{out: {{source: s3://{source}, {SLOW}}}}}\nrun: {run}"),
        )
    };
    task("absent", "touch out/x");
    w.tow(&format!("launch -y task.yaml {flags}"), &[]).exits(1).says("cannot list s3://absent");
    task("lab/in/seed", "true");
    w.tow(&format!("launch -y task.yaml {flags}"), &[]).exits(1).says("mode: COPY");
    assert_eq!(w.squeue("%i"), "");

    // The wrapper stands for a node on which FUSE is closed.
    task("lab/out", "touch out/x");
    w.wrap("rclone", "[[ $1 != mount || $2 == --help ]] || { echo 'Fatal error: no FUSE here' >&2; exit 1; }; exec $real \"$@\"");
    w.tow(&format!("launch -y -c failed task.yaml {flags}"), &[]).says("no FUSE here");
    assert_eq!(w.states("failed"), ["FAILED_DRIVER"]);
    w.tow(&format!("jobs launch -y task.yaml {flags}"), &[]).exits(100).says("no FUSE here");
    assert_eq!(column(&w, "1", "end_reason"), ["bucket"]);

    let pid = w.home.join("pid").display().to_string();
    w.wrap("rclone", &format!("[[ $1 != mount ]] || echo $$ >{pid}; [[ $1 != mount ]] || set -- \"$@\" --vfs-write-back=1h; exec $real \"$@\""));
    task(
        "lab/out",
        "echo precious >out/saved; echo too >out/torn; touch began; while :; do mkdir -p out/more; sleep 0.05; done 2>/dev/null",
    );
    w.ok(&format!("launch -y -d -c dev task.yaml {flags}"));
    let workdir = w.workdir("dev");
    eventually(|| workdir.join("began").exists());
    // As if rclone died while it rewrote its record of one file.
    let nodes = w.home.join("nodes").display().to_string();
    let record = format!("$(find {nodes} -xdev -path '*/vfsMeta/*' -name torn)");
    w.ssh(&format!("truncate -s 0 {record} && kill -KILL $(cat {pid})")).exits(0);
    w.tow("logs dev 1", &[]).exits(100).says("s3://lab/out is no longer mounted").says("unsent");
    assert_eq!(w.ssh("cat $(find ~/.towline -path '*/unsent/*' -name saved)").stdout, "precious\n");
    assert_eq!(w.ssh("cat $(find ~/.towline -path '*/unsent/*' -name torn)").stdout, "too\n");
    // Another job on the node leaves the dead mount alone. Beneath it is a directory that root could write to.
    task("lab/out", "'true'");
    w.ok(&format!("launch -y -c other task.yaml {flags}"));
    assert!(fs::write(workdir.join("out/new"), "").is_err());
    // Should the user remove the mount, that directory is closed by its mode.
    let fails = |command: &str| {
        let as_user = "[ $(id -u) != 0 ] || as='setpriv --bounding-set=-all --inh-caps=-all'";
        w.ssh(&format!("cd {} && {{ {as_user}; ! $as {command}; }}", workdir.display())).code == 0
    };
    for _ in ["dead", "removed"] {
        assert!(fails("touch out/new") && !fails("touch beside"));
        // The kernel remembers the dead mount's attributes for a second.
        eventually(|| fails("stat out/."));
        w.tow("exec dev", &["touch ran"]).exits(100).says("no longer mounted");
        assert!(!workdir.join("ran").exists());
        w.ssh(&format!("fusermount3 -uz $(readlink {}/out)", workdir.display()));
    }
    assert!(w.json("status dev")[0]["last_event"].as_str().unwrap().contains("tow start dev"));
    w.ok("down -ay");

    // The wrapper stands for a mount that never comes. A minute is made two seconds from here on.
    let profile = w.local("home/.bash_profile");
    put(&profile, fs::read_to_string(&profile).unwrap() + "export TOW_RUNNER_MINUTE=2\n");
    w.wrap("rclone", "[[ $1 != mount || $2 == --help ]] || exec sleep 600; exec $real \"$@\"");
    w.tow(&format!("jobs launch -y task.yaml {flags}"), &[]).exits(100).says("given ten minutes");

    // The server goes before the upload.
    fs::remove_file(w.local("home/bin/rclone")).unwrap();
    task(
        "lab/out",
        "exec 3>out/late; echo late >&3; touch began; until [ -e go ]; do sleep 0.1; done",
    );
    w.ok(&format!("jobs launch -y -d task.yaml {flags}"));
    let workdir = std::path::PathBuf::from(&column(&w, "3", "workdir")[0]);
    eventually(|| workdir.join("began").exists());
    s3.signal(Signal::SIGKILL);
    put(&workdir.join("go"), "");
    w.tow("jobs logs 3", &[]).exits(100).says("did not get all that was written");
    assert_eq!(column(&w, "3", "end_reason"), ["bucket"]);
    assert_eq!(w.ssh("cat $(find ~/.towline -path '*/unsent/*' -name late)").stdout, "late\n");
    assert_tidy(&w);
}

#[test]
fn a_site_with_no_fuse_says_so_and_can_copy_instead() {
    let w = sandbox();
    let s3 = S3::start(&w);
    let flags = s3.flags();
    // This computer has FUSE, so the node's lack of it is written into what `check --deep` has learned.
    w.ok("check");
    let known = w.home.join(".towline/state/tools.json");
    put(
        &known,
        fs::read_to_string(&known)
            .unwrap()
            .replace(r#""only_on_login":[]"#, r#""only_on_login":["fuse"]"#),
    );
    w.write("task.yaml", "num_nodes: 2\nfile_mounts: {~/data: {source: s3://lab/in}}\nrun: cat ~/data/seed; mkdir -p results; echo early >results/early; echo new >~/data/$SKYPILOT_NODE_RANK");
    w.tow(&format!("launch --dryrun task.yaml {flags}"), &[])
        .exits(1)
        .says("no FUSE")
        .says("slurm.buckets=copy");
    let copied = w.ok(&format!("launch -y -c dev task.yaml {flags} --config slurm.buckets=copy"));
    assert_eq!(copied.lines(), ["seed", "seed"]);
    assert_eq!([s3.read("in/0"), s3.read("in/1")], ["new\n"; 2]);
    // Only what a job has changed goes back, and nothing is deleted.
    s3.rclone("rcat own:lab/in/seed", "theirs\n").exits(0);
    w.run("exec dev", "rm ~/data/1; echo newer >~/data/0; mv results ~/data/moved");
    assert_eq!(s3.read("in/moved/early"), "early\n");
    assert_eq!(
        [s3.read("in/0"), s3.read("in/1"), s3.read("in/seed")],
        ["newer\n", "new\n", "theirs\n"]
    );
    s3.signal(Signal::SIGKILL);
    w.tow("exec dev", &["echo kept >~/data/late"]).exits(100).says("the files are kept in");
    w.ok("gather dev ~/data/late here");
    assert_eq!(fs::read_to_string(w.project("here/late")).unwrap(), "kept\n");
    w.ok("down -y dev").says("did not get all that was written");
    assert_tidy(&w);
    if has_fuse() {
        w.ok("check -v --deep").says("they can be mounted");
        w.ok(&format!("launch --dryrun task.yaml {flags}"));
    }
}

#[test]
fn what_a_preempted_task_saves_reaches_its_bucket() {
    if !has_fuse() {
        return;
    }
    let w = Production::start("");
    let s3 = S3::start(&w);
    w.write("task.yaml", "num_nodes: 2\nfile_mounts: {out: {source: s3://lab/out}}\nrun: |\n  ! test -e began-$NODE_RANK || exit 0\n  trap 'sleep 1; echo saved >out/$NODE_RANK; exit' TERM; : >began-$NODE_RANK; sleep 600 & wait");
    w.ok(&format!(
        "jobs launch -y -d task.yaml --qos scavenger --gpus H100:8 --partition gpu {}",
        s3.flags()
    ));
    let workdir = std::path::PathBuf::from(&column(&w, "1", "workdir")[0]);
    eventually(|| ["began-0", "began-1"].iter().all(|name| workdir.join(name).exists()));
    w.ssh("sbatch -N2 --gres=gpu:8 -o /dev/null --wrap true").exits(0);
    w.ok("jobs wait 1");
    assert_eq!([s3.read("out/0"), s3.read("out/1")], ["saved\n"; 2]);
}

fn a_container_has_its_buckets_and_stores(runtime: Runtime) {
    if !has_fuse() {
        return;
    }
    let w = runtime.sandbox();
    let ((_registry, image), s3) = (Registry::with_busybox(&w), S3::start(&w));
    w.write("seeds/one", "1\n");
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nfile_mounts:\n  /opt/tool: {{source: s3://lab/in, config: {{mount: {{read_only: true}}}}}}\n  \
             out: {{source: s3://lab/out, {SLOW}}}\n  /seeds: {{name: seeds, source: seeds, type: DATASET_RO}}\n\
             volumes: {{/kept: results, /scratch: {{size: 1Gi}}}}\n\
             run: |\n  echo $(cat /opt/tool/seed /seeds/one) $(find /seeds -type f)\n  \
             ! touch /opt/tool/new 2>/dev/null && ! touch /seeds/new 2>/dev/null && touch /scratch/x && echo $NODE_RANK | tee /kept/$NODE_RANK >out/$NODE_RANK"
        ),
    );
    let flags = format!("task.yaml {image} {}", s3.flags());
    assert_eq!(w.ok(&format!("launch -y -c dev {flags}")).lines(), ["seed 1 /seeds/one"; 2]);
    assert_eq!([s3.read("out/0"), s3.read("out/1")], ["0\n", "1\n"]);
    w.ok("down -y dev");
    s3.rclone("delete own:lab/out", "").exits(0);
    w.ok(&format!("jobs launch -y {flags}"));
    assert_eq!([s3.read("out/0"), s3.read("out/1")], ["0\n", "1\n"]);
    assert_tidy(&w);
    w.ok("jobs gather 1 /kept got");
    assert_eq!(finish(w.command("ls").arg("got"), "").stdout, "0\n1\n");
}
