//! Fix, then retry: new files and resources for work that exists.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::json;

use crate::managed::column;
use crate::world::{TOW, World, chmod, eventually, put};

fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap()
}

/// What Slurm has given the job, and which version of the program it runs.
fn program(version: &str, ending: &str) -> String {
    format!(
        "#!/bin/bash\necho {version} $SKYPILOT_NUM_GPUS_PER_NODE $SLURM_MEM_PER_NODE \
         $(squeue -hj $SLURM_JOB_ID -o '%l %P %k' | head -n 1) >>seen\n{ending}\n"
    )
}

/// Job 1 succeeds, and 2 and 3 fail. Wrappers stand for a site that refuses a job, or keeps it queued.
#[test]
fn a_retry_takes_new_files_and_resources_and_the_rest_of_its_sweep_does_not() {
    let partitions = "PartitionName=gpu2 Nodes=ALL MaxTime=60 Default=YES";
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", partitions)]);
    let first =
        "[ -e ckpt ] || for f in ckpt edited both; do echo job >$f; done; rm lost; [ $N = 1 ]";
    w.write("code/train", program("old", first));
    chmod(&w.project("code/train"), 0o755);
    for name in ["edited", "both", "lost", "dropped", "tool", "shape", "conf"] {
        w.write(&format!("code/{name}"), "1");
    }
    w.write("conf", "mounted");
    w.write(
        "task.yaml",
        "workdir: code\nfile_mounts: {conf: conf}\nresources: {accelerators: 'H100:1', memory: 1}\n\
         config: {slurm: {sbatch_options: {comment: mine}}}\nrun: ./train",
    );
    w.tow("jobs launch -y --time 20m --sweep N=1,2,3 task.yaml", &[]).exits(100);
    let dirs: Vec<PathBuf> = column(&w, "1-3", "workdir").iter().map(PathBuf::from).collect();
    let (old, resources) = ("old 1 1024 20:00 gpu2 mine\n", column(&w, "1-3", "resources"));
    assert_eq!(read(dirs[1].join("seen")), old);

    w.write("code/train", program("new", "./tool && [ -z \"$FAIL\" ]"));
    w.write("code/both", "2");
    w.write("code/conf", "2");
    w.write("code/new/it's $(odd)\n\\name", "2");
    fs::remove_file(w.project("code/dropped")).unwrap();
    fs::remove_file(w.project("code/shape")).unwrap();
    w.write("code/shape/inside", "2");
    w.write("code/tool", "true");

    let record = || w.ssh("cd ~/.towline && ls snapshots jobs/*; cat jobs/*/launch.json").stdout;
    let before = record();
    w.tow("jobs retry -y 2 --memory lots", &[]).exits(2).says("lots");
    w.tow("jobs retry -y 2 --workdir nowhere", &[]).exits(1).says("does not exist");
    w.tow("jobs retry -y 2 --workdir conf", &[]).exits(1).says("is not a directory");
    w.tow("jobs retry -y 2 --workdir code --gpus H100:9", &[]).exits(1).says("nothing was changed");
    w.wrap("sbatch", "[[ $* != *--mem=3072M* ]] || { echo 'sbatch: error: not today' >&2; exit 1; }; exec $real \"$@\"");
    w.tow("jobs retry -y 2 --workdir code --memory 3", &[]).exits(1).says("not today");
    w.tow("jobs retry 2 --workdir code --memory 2", &[])
        .exits(1)
        .says("2 GiB")
        .says("nobody answered");
    assert_eq!(record(), before);

    // Job 3 waits in the queue with the launch's files while job 2 gets new ones.
    w.wrap("sbatch", "[[ $* == *' 2.1' ]] && exec $real --hold \"$@\"; exec $real \"$@\"");
    w.ok("jobs retry -y 3")
        .says("the snapshot of job 3 is older than the files in")
        .says(&format!("kept in local:{}", dirs[2].display()));
    let retried = w.ok("jobs retry -y 2 --workdir code --gpus H100:2 --memory 2 --time 2h");
    assert!(!retried.says("so it goes to local/gpu").stderr.contains("older than"));
    w.tow("jobs wait 2", &[]).exits(100);
    w.release_all();
    w.tow("jobs wait 3", &[]).exits(100);
    let new = "new 2 2048 2:00:00 gpu mine\n";
    let seen = || dirs.iter().map(|dir| read(dir.join("seen"))).collect::<Vec<_>>();
    assert_eq!(seen(), [old.into(), [old, new].concat(), old.repeat(2)]);
    let now = column(&w, "1-3", "resources");
    assert!(now[1].contains("H100:2") && now[0] == resources[0] && now[2] == resources[2]);
    let names = ["ckpt", "edited", "both", "lost", "dropped", "conf", "shape/inside"];
    let files = names.map(|name| read(dirs[1].join(name)));
    assert_eq!(files, ["job\n", "job\n", "2", "1", "1", "mounted", "2"]);
    assert_eq!(read(dirs[1].join("new/it's $(odd)\n\\name")), "2");
    let kept = w.ssh(&format!("cd {}/../../replaced/* && grep -r .", dirs[1].display()));
    assert_eq!(kept.stdout, "both:job\n");
    w.tow("jobs logs 2", &[]).says("replace 1 of this job's own");
    assert!(!dirs[2].join("new").exists());

    // Only a mode changes now. Each job keeps the resources that it had.
    chmod(&w.project("code/tool"), 0o755);
    w.write("conf", "changed");
    w.ok("jobs retry -y 1-3 --workdir code").says("only a new launch sends file mounts");
    w.ok("jobs wait 1-3");
    let third = [old, old, "new 1 1024 20:00 gpu2 mine\n"].concat();
    assert_eq!(seen(), [old.into(), [old, new, new].concat(), third]);

    let other = w.second_computer();
    other.ok("status -r");
    assert_eq!(column(&other, "1-3", "resources"), now);
    w.ok("clean -y");
    assert_eq!(w.ssh("find ~/.towline -type f").stdout, "");
}

#[test]
fn sync_deletes_only_what_it_sent_and_start_takes_a_new_time() {
    let w = World::sandbox();
    let odd = "old/deep/it's $(odd)\n|name";
    for name in
        ["stays", "gone", "edited", "both", "ignored", odd, "out/gone", "moved/file", ".git/x"]
    {
        w.write(name, "1");
    }
    w.run(
        "launch -y -c dev --workdir . --time 30m --num-nodes 2 --gpus H100:1 --config slurm.node_workdirs=true",
        "echo job | tee edited both out/result; mv moved ../moved; ln -s ../moved; [ $SKYPILOT_NODE_RANK = 0 ] || echo 2 >gone",
    );
    let remote = w.workdir("dev");
    for name in ["gone", "edited"] {
        fs::remove_file(w.project(name)).unwrap();
    }
    for name in ["old", "out", "moved", ".git"] {
        fs::remove_dir_all(w.project(name)).unwrap();
    }
    w.write(".skyignore", "ignored");
    w.write("both", "2");
    w.write("stays", "2");

    let listing = || {
        w.ssh(&format!("cd {}/../.. && find home nodes -printf '%p %C@\\n'", remote.display()))
            .stdout
    };
    let before = listing();
    let sends = [
        "add     .skyignore",
        "replace both  (the cluster's version is set aside)",
        "update  stays",
    ];
    assert_eq!(Vec::from_iter(w.ok("sync dev --dryrun").stdout.lines()), sends);
    let changes =
        w.v1("sync", json!({"name": "dev", "delete": true, "dryrun": true})).pop().unwrap();
    let expected = [
        ("add", ".skyignore"),
        ("replace", "both"),
        ("keep", "edited"),
        ("keep", "gone"),
        ("keep", "moved/file"),
        ("delete", odd),
        ("delete", "out/gone"),
        ("update", "stays"),
    ];
    assert_eq!(
        changes["result"],
        json!(expected.map(|(action, path)| json!({"action": action, "path": path})))
    );
    w.ok("sync dev --delete --dryrun").says("delete  out/gone").says("5 files would change");
    w.tow("sync dev --dryrun --watch", &[]).exits(2);
    assert_eq!(listing(), before);

    w.ok("sync dev");
    assert!(remote.join("gone").exists());
    w.ok("sync dev --delete").says("Deleted old/deep").says("not deleted, since a job has changed");
    let second = remote.join("../../nodes/1/home/sky_workdir");
    for dir in [&remote, &second] {
        assert!(!dir.join("old").exists() && !dir.join("out/gone").exists());
        let kept = ["edited", "out/result", "moved/file", "ignored", ".git/x"];
        assert_eq!(kept.map(|name| read(dir.join(name))), ["job\n", "job\n", "1", "1", "1"]);
    }
    assert!(!remote.join("gone").exists() && second.join("gone").exists());
    w.ok("sync dev --delete --dryrun").says("nothing would change");

    // A job's file under a name that was once sent is its own, however alike it looks.
    put(&remote.join("gone"), "1");
    let mut watch = w.command(TOW);
    let watch = watch.args(["sync", "dev", "--delete", "--watch"]).stderr(Stdio::null());
    let mut watch = watch.spawn().unwrap();
    w.write("brief", "");
    eventually(|| remote.join("brief").exists());
    fs::remove_file(w.project("brief")).unwrap();
    eventually(|| !remote.join("brief").exists());
    assert!(remote.join("gone").exists());

    w.tow("start -y dev --time 1h", &[]).exits(1).says("`tow stop dev` first");
    let request = w.squeue("%D %C %m %b");
    w.ok("stop -y dev");
    watch.wait().unwrap();
    w.tow("start -y dev --time soon", &[]).exits(2).says("not a time limit");
    w.ssh("scontrol update PartitionName=gpu MaxTime=120").exits(0);
    w.tow("start -y dev --time 3h", &[]).exits(1).says("nothing was changed");
    w.ok("start -y dev --time 90m");
    assert_eq!(w.squeue("%l %D %C %m %b"), format!("1:30:00 {request}"));
    assert_eq!(w.json("status dev")[0]["time_limit"], 5400);
}
