//! What scripts and coding agents count on.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::manual::blocks;
use crate::world::{HELD, Ran, TOW, World, chmod, finish, put};

const DROPPED: &str = "standard input is not passed";

/// A shell that has `tow` and the home's `bin` on its path, and stops at the first failure.
pub fn shell(w: &World, script: &str) -> Command {
    let tow = std::path::Path::new(TOW).parent().unwrap().display();
    let mut command = w.command("bash");
    command.env("PATH", format!("{}/bin:{tow}:/usr/bin:/bin", w.home.display()));
    command.args(["-euo", "pipefail", "-c", script]);
    command
}

fn parsed(ran: Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap()
}

#[test]
fn a_script_gets_ids_errors_and_streams_and_can_wait() {
    let w = World::sandbox();
    let sh = |script: &str| finish(&mut shell(&w, script), "");
    let gate = "until [ -e $TOW_REAL_HOME/go ]; do sleep 0.1; done";
    assert_eq!(parsed(w.ok("launch -y -o json -c dev")), json!({"name": "dev", "job_id": null}));
    assert_eq!(parsed(w.ok("launch -o json --dryrun")), json!({"name": null, "job_id": null}));
    w.tow("wait dev", &[]).exits(102);
    assert_eq!(w.run("launch -y -c dev -o id", &format!("{gate}; exit 3")).stdout, "1\n");
    assert_eq!(parsed(w.ok("exec dev -o json echo hello")), json!({"name": "dev", "job_id": 2}));
    assert_eq!(w.ok("wait dev 2").says("Job 2: SUCCEEDED").stdout, "");
    w.tow("wait dev --timeout 1", &[]).exits(101).says("Job 1: RUNNING").says("Timed out after 1s");
    w.tow("wait dev 1 9", &[]).exits(102);
    w.tow("wait dev --timeout soon", &[]).exits(2);
    let waited = w.v1("wait", json!({"name": "dev", "job_ids": [1], "timeout": 0})).pop().unwrap();
    assert_eq!(waited["result"]["code"], 101);
    assert_eq!(waited["result"]["jobs"][0]["status"], "RUNNING");
    assert_eq!(w.ok("exec dev -o id sleep 600").stdout, "3\n");
    w.ok("cancel -y dev 3");
    w.tow("wait dev 2 3", &[]).exits(103);
    put(&w.local("home/go"), "");
    w.tow("wait dev 1 2 3 --timeout 2m", &[]).exits(100).says("Job 1: FAILED (exit code 3)");

    assert_eq!(w.ok(&format!("jobs launch -y -o id --num-jobs 2 {HELD} true")).stdout, "1\n2\n");
    w.tow("jobs wait 1-2 --timeout 0", &[]).exits(101).says("2 pending");
    w.release_all();
    assert_eq!(parsed(w.ok("jobs launch -y -o json true")), json!({"job_ids": [3]}));
    assert_eq!(parsed(w.ok("jobs launch --dryrun -o json true")), json!({"job_ids": []}));

    for (line, code, kind) in [
        ("launch -y -o json --gpus H100:99 true", 1, "no_fit"),
        ("launch -o json -c other true", 1, "failed"),
        ("exec nowhere -o json true", 1, "no_such_allocation"),
        ("exec dev -o json --raw true", 2, "usage"),
        ("jobs launch --dryrunn -o json true", 2, "usage"),
        ("jobs launch -y -o json missing.yaml", 1, "failed"),
    ] {
        let ran = w.tow(line, &[]).exits(code).says("error: ");
        assert_eq!(parsed(ran)["error"]["kind"], kind, "{line}");
    }
    for line in ["exec nowhere -o id true", "exec nowhere kubectl -o json", "queue nowhere -o json"]
    {
        assert_eq!(w.tow(line, &[]).exits(1).stdout, "", "{line}");
    }

    let bytes: Vec<u8> =
        (0..3_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    w.write("bytes", &bytes);
    let raw = sh("tow exec dev --raw 'cat; printf \"no end\" >&2; exit 7' <bytes >back").exits(7);
    assert_eq!(raw.stderr, "no end");
    assert!(fs::read(w.project("back")).unwrap() == bytes);
    let seen = sh("printf '\\n~.\\r\\n' | tow exec dev --raw -e A=b 'echo $A $PWD; cat'").exits(0);
    assert_eq!(seen.stdout, format!("b {}\n\n~.\r\n", w.workdir("dev").display()));
    assert_eq!(sh("tow exec dev --raw yes | head -n 1").exits(141).stdout, "y\n");
    // `cat` ends only once ssh has let go of the pipe.
    let told = "tow exec dev --raw 'echo >&2; sleep 600' 2>errors & exec <errors; read; kill $!; cat; wait $!";
    sh(&format!("mkfifo errors; {told}")).exits(143);
    assert_eq!(w.states("dev").len(), 3);

    let dropped = sh("echo rest | { tow exec dev cat; cat; }").exits(0).says(DROPPED);
    assert_eq!((dropped.stdout.as_str(), dropped.stderr.matches(DROPPED).count()), ("rest\n", 1));
    sh("tow exec dev -d true <bytes").exits(0).says(DROPPED);
    // The last has a pipe that stays open and empty.
    let quiet =
        sh("echo true >script; tow exec dev --script - <script; tow exec dev true </dev/null; \
        : | tow exec dev true; mkfifo open; tow exec dev true <>open");
    assert!(!quiet.exits(0).stderr.contains(DROPPED));
    w.ok("jobs wait 1-3 --timeout 2m");
    w.ok("down -y dev");
    w.tow("wait dev 1", &[]).exits(100);
}

/// The sandbox is both clusters, and scripts stand in for kubectl. The test plays the admin who adds
/// the key, and the user who accepts the host's.
#[test]
fn every_command_of_the_skill_works() {
    let (cluster, w) = (World::sandbox(), World::bare());
    let entry = fs::read_to_string(cluster.local("ssh_config")).unwrap();
    let value = |keyword: &str| {
        entry
            .lines()
            .find_map(|line| line.trim().strip_prefix(keyword))
            .unwrap()
            .trim_matches([' ', '"'])
    };
    let (port, key) = (value("Port "), w.home.join(".ssh/id_ed25519"));
    let host_key = fs::read_to_string(cluster.local("run/host_key.pub")).unwrap();
    put(&w.home.join(".ssh/known_hosts"), format!("[127.0.0.1]:{port},[west]:{port} {host_key}"));
    put(&w.home.join("forward.py"), include_str!("../../fixtures/kubectl.py"));
    let kubectl = w.home.join("bin/kubectl");
    put(
        &kubectl,
        "#!/bin/sh\n[ $1 != get ] || exec printf 127.0.0.1\nexec python3 ~/forward.py \"$@\"\n",
    );
    chmod(&kubectl, 0o755);

    let (skill, mut printed) = (w.ok("skill").stdout, String::new());
    assert!(skill.starts_with("---\nname: towline\ndescription: "));
    for block in blocks(&skill) {
        if let Some(name) = block.file_name() {
            let path = name.strip_prefix("~/").map_or(w.project(name), |own| w.home.join(own));
            put(&path, block.text);
            continue;
        }
        let mut command = shell(&w, &format!("set -x\n{}", block.text));
        command.env("LOGIN_USER", value("User ")).env("LOGIN_PORT", port).env("KEY", &key);
        let ran = finish(&mut command, "").exits(0);
        if ran.stdout.starts_with("ssh-ed25519 ") {
            let allowed = cluster.local("run/user_key.pub");
            put(&allowed, fs::read_to_string(&allowed).unwrap() + &ran.stdout);
        }
        printed += &ran.stdout;
    }
    assert!(printed.contains("trained with 0.1 on GPU") && printed.contains("\n2\n"), "{printed}");
    for result in ["dev", "grid/1", "grid/2"] {
        assert!(w.project(&format!("results/{result}/result.txt")).exists(), "{result}");
    }
    assert!(
        fs::read_to_string(w.home.join("kubectl.log")).unwrap().contains("--context=my-context")
    );
    assert_eq!(w.json("status"), json!([]));
}
