//! `--notify`, with a webhook on loopback, and a script as Slurm's mail program.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::pool_faults::set_minute;
use crate::pools::launch;
use crate::world::{World, chmod, eventually, finish, put};

const SECRET: &str = "s3cr3t";
const GATE: &str = "until [ -e $TOW_REAL_HOME/go ]; do sleep 0.1; done";
const ONE_FAILS: &str = "[ $SKYPILOT_JOB_RANK != 1 ] || exit 3";

struct Webhook {
    url: String,
    texts: Arc<Mutex<Vec<String>>>,
}

impl Webhook {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/{SECRET}?a[0]=$(x)\"", listener.local_addr().unwrap());
        let texts = Arc::new(Mutex::new(Vec::new()));
        let heard = texts.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = BufReader::new(stream.unwrap());
                let head = Vec::from_iter(
                    (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
                );
                assert_eq!(head[0], format!("POST /{SECRET}?a[0]=$(x)\" HTTP/1.1"));
                let length =
                    head.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
                let body: Value =
                    serde_json::from_reader((&mut stream).take(length.parse().unwrap())).unwrap();
                heard.lock().unwrap().push(body["text"].as_str().unwrap().into());
                stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
            }
        });
        Self { url, texts }
    }

    /// Waits for so many, and forgets them.
    fn hears(&self, count: usize) -> Vec<String> {
        eventually(|| self.texts.lock().unwrap().len() >= count);
        let mut texts = std::mem::take(&mut *self.texts.lock().unwrap());
        texts.sort();
        texts
    }
}

fn await_all_sent(w: &World) {
    w.ok("jobs queue");
    eventually(|| fs::read_to_string(w.home.join(".towline/state/notices.json")).unwrap() == "[]");
}

#[test]
fn each_launch_tells_once_of_its_end_and_of_a_late_start() {
    let mail = tempfile::tempdir().unwrap();
    let (program, inbox) = (mail.path().join("mail"), mail.path().join("inbox"));
    put(&program, format!("#!/bin/sh\necho \"$*\" >>{}\n", inbox.display()));
    chmod(&program, 0o755);
    let w =
        World::sandbox_with(&[("TOW_TEST_SLURM_CONF", &format!("MailProg={}", program.display()))]);
    let hook = Webhook::start();
    let to_hook = format!("--cpus 1 --notify {}", hook.url);
    w.write(
        "pipeline.yaml",
        format!("name: steps\n---\nrun: {GATE}\n---\nrun: exit 4\n---\nrun: 'true'"),
    );
    w.write(
        "job.sbatch",
        format!("#!/bin/bash\n#SBATCH --array=0-1 --mem=100M\nTOW_REAL_HOME=~; {GATE}"),
    );

    // From the batch scripts, with no daemon.
    launch(&w, &format!("{to_hook} -n a\"$b"), &format!("{GATE}; exit 3"));
    launch(&w, &format!("{to_hook} -n grid --num-jobs 3"), &format!("{GATE}; {ONE_FAILS}"));
    launch(
        &w,
        &format!("{to_hook} -n pool --num-jobs 3 --workers 2"),
        &format!("{GATE}; {ONE_FAILS}"),
    );
    w.ok(&format!("jobs launch -y -d {to_hook} pipeline.yaml"));
    w.ok(&format!("sbatch -y -d {to_hook} job.sbatch"));
    w.settings("slurm: {notify: me@example.org}");
    launch(&w, "--cpus 1 -n one", &format!("{GATE}; exit 3"));
    launch(&w, "--cpus 1 -n many --num-jobs 3", &format!("{GATE}; {ONE_FAILS}"));
    launch(&w, "--cpus 1 -n few --num-jobs 3 --workers 2", GATE);
    launch(&w, "--cpus 1 --notify none", GATE);
    w.ok("api stop");
    w.ssh("touch ~/go");
    assert_eq!(
        hook.hears(5),
        [
            "a\"$b (job 1) FAILED: exit code 3",
            "grid (jobs 2-4) FAILED: 2 succeeded, 1 failed, 0 cancelled; job 3: exit code 3",
            "job.sbatch (jobs 9-10) SUCCEEDED: 2 succeeded, 0 failed, 0 cancelled",
            "pool (jobs 5-7) FAILED: 2 succeeded, 1 failed, 0 cancelled; job 6: exit code 3",
            "steps (job 8) FAILED: task 1: exit code 4",
        ]
    );
    let mails = |words: &str| {
        fs::read_to_string(&inbox)
            .unwrap_or_default()
            .lines()
            .filter(|line| line.contains(words))
            .count()
    };
    eventually(|| mails("me@example.org") == 3);
    await_all_sent(&w);
    let subjects = [
        "Name=one (job 11) FAILED: exit code 3.",
        "Name=many (jobs 12-14) FAILED: 2 succeeded, 1 failed, 0 cancelled; job 13: exit code 3.",
        "Name=few (jobs 15-17) SUCCEEDED: 3 succeeded",
    ];
    assert_eq!((subjects.map(mails), mails("")), ([1; 3], 3), "{:?}", fs::read_to_string(&inbox));
    w.tow("jobs wait 11", &[]).exits(100).says("FAILED (exit code 3)");

    // A start after a long wait, which is here five seconds.
    set_minute(&w, 1);
    w.ok("launch -y -c all --num-nodes 2 --gpus H100:8 --notify none");
    launch(&w, &format!("{to_hook} -n late --gpus H100"), "true");
    launch(&w, "-n queued --gpus H100", "true");
    eventually(|| {
        w.json("jobs queue 19")[0]["submitted_at"].as_i64()
            < Some(jiff::Timestamp::now().as_second() - 6)
    });
    w.ok("down -y all");
    assert_eq!(
        hook.hears(2),
        ["late (job 19) SUCCEEDED", "late (job 19) has started, after 0 min in the queue"]
    );
    eventually(|| {
        mails("Name=queued (job 20) has started") == 1
            && mails("Name=queued (job 20) SUCCEEDED.") == 1
    });
    set_minute(&w, 60);

    // The daemon sends for a node with no internet, for a job that never ran, and for an allocation.
    w.wrap("curl", "exit 7");
    launch(&w, &format!("{to_hook} -n cut --num-jobs 2"), ONE_FAILS);
    launch(&w, &format!("{to_hook} -n held --config slurm.sbatch_options.hold=true"), "true");
    w.ok("jobs cancel -y held");
    w.tow(&format!("launch -y -c dev {to_hook}"), &["exit 5"]).exits(100);
    w.ok("launch -y -c dev true");
    assert_eq!(
        hook.hears(3),
        [
            "cut (jobs 21-22) FAILED: 1 succeeded, 1 failed; job 22: exit code 3",
            "dev (job 1) FAILED: exit code 5",
            "held (job 23) CANCELLED"
        ]
    );
    await_all_sent(&w);
    eventually(|| mails("Name=dev (job 2) SUCCEEDED. This notice:") == 1);
    assert_eq!((hook.hears(0).len(), mails("")), (0, 6));
    assert_eq!(
        finish(w.command("grep").args(["-rlD", "skip", SECRET]).arg(w.home.join(".towline")), "")
            .stdout,
        ""
    );

    let late = w.tow("jobs launch -y", &["python src/train.py", "--notify", &hook.url]).exits(2);
    assert!(!late.says("`--notify` follows a quoted command").stderr.contains(SECRET));
    let late = w.tow("jobs exec 1", &["python x.py", &format!("--token={SECRET}")]).exits(2);
    assert!(!late.says("`--token` follows a quoted command").stderr.contains(SECRET));
    w.tow("jobs launch -y --notify hooks.example.org/key true", &[])
        .exits(2)
        .says("starts with https://");
    w.tow(&format!("launch -y --config slurm.notify={} true", hook.url), &[])
        .says("give it with --notify");
}
