//! What is read from a cluster is data: it reaches no configuration, path or terminal as it is.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::managed::column;
use crate::world::{World, only_entry, put};

/// Writes `original` to `file` with the field at `pointer` replaced.
fn forge(file: &Path, original: &Value, pointer: &str, value: Value) {
    let mut forged = original.clone();
    *forged.pointer_mut(pointer).unwrap() = value;
    put(file, forged.to_string());
}

fn read(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

#[test]
fn a_record_is_adopted_only_if_every_field_is_sound() {
    let w = World::sandbox();
    w.ok("launch -y -c dev true");
    w.ok("jobs launch -y -n pair --num-jobs 2 true");
    let hold = only_entry(&w.local("home/.towline/allocations")).join("hold-1");
    let files =
        [hold.join("record.json"), only_entry(&w.local("home/.towline/jobs")).join("launch.json")];
    let originals = [read(&files[0]), read(&files[1])];
    let other = w.second_computer();
    for forgeries in [
        [
            ("/allocation/name", json!("dev\n  LocalCommand from-the-cluster\n#")),
            ("/launch/token", json!("../x")),
        ],
        [("/allocation/name", json!("* !x")), ("/launch/jobs", json!(u32::MAX))],
        [("/allocation/id", json!("../../.ssh")), ("/runs/1/task", json!(7))],
        [("/allocation/dir", json!("/home")), ("/runs/1/job", json!(0))],
        [("/allocation/placement/nodes", json!(u32::MAX)), ("/launch/stages", json!([]))],
        [("/allocation/hold", json!(9)), ("/launch/targets/0/stages/0/snapshot", json!("../.."))],
        [
            ("/allocation/launched_at", json!(i64::MIN)),
            ("/runs/0/parameters", json!([["A;id", "1"]])),
        ],
    ] {
        for ((file, original), (pointer, value)) in files.iter().zip(&originals).zip(forgeries) {
            forge(file, original, pointer, value);
        }
        let ran = other.ok("status --refresh");
        assert_eq!(ran.stderr.matches("is not valid").count(), 2, "{ran:?}");
        assert_eq!((other.json("status"), other.json("jobs queue")), (json!([]), json!([])));
    }

    // What concerns the computer that wrote a record, or another cluster, is left behind.
    let port = crate::world::free_port();
    forge(
        &files[0],
        &originals[0],
        "/allocation/forwards",
        json!([{"local": port, "remote": 22, "node": 0}]),
    );
    let mut targets = [0; 2].map(|_| originals[1]["launch"]["targets"][0].clone());
    (targets[1]["site"], targets[1]["sites_file"]) =
        (json!("elsewhere"), json!("/from/the/cluster"));
    forge(&files[1], &originals[1], "/launch/targets", json!(targets));
    other.ok("status --refresh").says("Found dev").says("Found 2 managed jobs");
    assert_eq!(other.json("status")[0]["ports"], json!([]));
    assert_eq!(column(&other, "", "status"), ["SUCCEEDED"; 2]);
    other.ok("api stop");
    let stored = fs::read(other.home.join(".towline/state/state.db")).unwrap();
    assert!(
        String::from_utf8_lossy(&stored).contains("pair")
            && !String::from_utf8_lossy(&stored).contains("/from/the/cluster")
    );
}

#[test]
fn no_listing_carries_a_clusters_control_characters() {
    let w = World::sandbox();
    w.ok("launch -y -c dev -n MARK echo out");
    w.ok("jobs launch -y -n MARK echo out");
    let hold = only_entry(&w.local("home/.towline/allocations")).join("hold-1");
    let launch = only_entry(&w.local("home/.towline/jobs")).join("launch.json");
    for file in [hold.join("record.json"), hold.join("jobs/1/job.json"), launch] {
        let escape = r"x\u001b]0;title\u0007\u009b2J\ny";
        let text = fs::read_to_string(&file).unwrap().replace("\"MARK\"", &format!("\"{escape}\""));
        put(&file, text.replace("\"partition\":\"gpu\"", &format!("\"partition\":\"{escape}\"")));
    }
    w.wrap("sinfo", "$real \"$@\" | sed 's/h100/h100\\x1b[2J/'");
    w.wrap("squeue", "set -o pipefail; $real \"$@\" | sed 's/|gpu|/|x\\x1b]0;title\\x07|/'");
    let other = w.second_computer();
    for line in [
        "status -r -v",
        "status -o json",
        "queue -v",
        "logs dev",
        "jobs queue -v",
        "jobs queue -o json",
        "jobs logs 1",
        "clean --dryrun",
    ] {
        let ran = other.ok(line);
        let all = ran.stdout + &ran.stderr;
        assert!(
            all.contains("title") && !all.contains(|c: char| c.is_control() && c != '\n'),
            "{line}: {all:?}"
        );
        assert!(!all.contains("\ny"), "{line}: {all:?}");
    }
    assert!(!other.ok("gpus list -v").stdout.contains('\x1b'));
}

#[test]
fn gather_takes_no_name_or_link_that_leads_out_of_its_directory() {
    let w = World::sandbox();
    let secret = w.home.join("secret");
    put(&secret, "mine");
    let links = format!(
        "ln -s {} abs; ln -s ../../secret up; ln -s . dot; ln -s dot/../x through; ln -s $PWD/file own",
        secret.display()
    );
    w.run("launch -y -c dev", &format!("mkdir out; cd out; echo theirs >file; {links}"));
    w.ok("gather dev out got")
        .says("links that lead out of the directory are not fetched")
        .says("and 2 more");
    let mut names: Vec<_> =
        fs::read_dir(w.project("got")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["dot", "file", "own"]);
    assert_eq!(fs::read_link(w.project("got/own")).unwrap(), Path::new("file"));

    // The wrapper answers with another archive than the listing promised.
    for (kind, name) in [("LNKTYPE", "./file"), ("SYMTYPE", "./file"), ("REGTYPE", "../escaped")] {
        let forge = format!(
            "import sys, tarfile\nt = tarfile.open(fileobj=sys.stdout.buffer, mode='w|'); m = tarfile.TarInfo('{name}')\n\
             m.type, m.linkname = tarfile.{kind}, '{}'; t.addfile(m); t.close()",
            secret.display()
        );
        w.wrap("tar", &format!("cat >/dev/null; exec python3 -c \"{forge}\""));
        w.ok("api stop");
        w.tow("gather dev out/file forged", &[])
            .exits(1)
            .says("file: it changed while it was fetched");
        assert_eq!(fs::read_dir(w.project("forged")).unwrap().count(), 0);
        assert!(!w.project("escaped").exists());
    }
}
