//! Every key that a release put in `-o json` or in a `/v1` answer is still there, with its type.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::released_work::{recording, releases};
use crate::world::{World, eventually};

/// Lines of `PATH TYPE`.
#[derive(Default)]
struct Shapes(BTreeSet<String>);

impl Shapes {
    fn add(&mut self, path: &str, value: &Value) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(items) => {
                items.iter().for_each(|item| self.add(&format!("{path}[]"), item));
                "array"
            }
            Value::Object(fields) => {
                fields.iter().for_each(|(key, own)| self.add(&format!("{path}.{key}"), own));
                "object"
            }
        };
        self.0.insert(format!("{path} {kind}"));
    }

    /// A key that was null may have any type.
    fn has(&self, line: &str) -> bool {
        match line.strip_suffix("null") {
            Some(path) => self.0.iter().any(|own| own.starts_with(path)),
            None => self.0.contains(line),
        }
    }
}

#[test]
fn every_key_of_each_release_is_still_answered() {
    let (w, mut shapes) = (World::sandbox(), Shapes::default());
    w.write("code/data", vec![0; 1 << 20]);
    w.write(
        "task.yaml",
        "name: t\nmeshes: {all: 2}\nworkdir: code\nenvs: {A: 1}\nsecrets: {B: x}\nsetup: 'true'\nrun: echo hi; exit 3\n\
         resources: {infra: slurm/local/gpu, accelerators: H100:1, cpus: 1, memory: 1, disk_size: 9}\nconfig: {slurm: {sbatch_options: {time: 60}}}",
    );
    let task = fs::read_to_string(w.project("task.yaml")).unwrap();
    w.ok("api start");
    let mut call = |route: &str, request: Value| {
        for line in w.v1(route, request) {
            // Whether these come depends on timing.
            if line.get("waiting").is_none() && line.get("note").is_none() {
                shapes.add(&format!("/v1/{route}: "), &line);
            }
        }
    };
    call("parse", json!({"text": task}));
    call("gpus", json!({}));
    call(
        "launch",
        json!({"task": task, "name": "dev", "dryrun": false, "no_setup": false,
        "retry_until_up": false, "idle_minutes": 30, "down": true, "wait_for": "jobs"}),
    );
    call("logs", json!({"name": "dev", "job_id": 1, "follow": true, "tail": 9}));
    call("exec", json!({"name": "dev", "task": {"run": "sleep 600"}}));
    eventually(|| w.states("dev") == ["FAILED", "RUNNING"]);
    call("cancel", json!({"name": "dev", "job_ids": [2], "all": false}));
    call("forward", json!({"name": "dev", "port": 8888}));
    w.ok("exec dev --all true");
    eventually(|| w.json("status")[0]["idle_since"].is_i64());
    call("status", json!({"names": ["dev"], "refresh": true}));
    call("queue", json!({"names": ["dev"], "limit": 9}));
    call("logs", json!({"name": "absent"}));
    call(
        "jobs/launch",
        json!({"task": {"name": "t", "run": "echo hi"}, "name": "pair", "num_jobs": 2, "retry_until_up": false}),
    );
    w.tow("jobs launch -y --sweep A=1,2", &["exit 3"]).exits(100);
    call("jobs/logs", json!({"job": 1, "task": "0", "follow": true, "tail": 9}));
    w.ok("jobs wait 1-2");
    call(
        "jobs/queue",
        json!({"jobs": [1, [2, 4], "pair"], "search": "1-4", "states": ["SUCCEEDED", "FAILED"],
        "skip_finished": false, "refresh": true, "summarize": true, "limit": 9}),
    );
    call("jobs/cancel", json!({"jobs": [1], "all": false, "task": "0"}));
    let listings: Vec<_> = [
        "check",
        "gpus list",
        "status",
        "queue",
        "jobs queue",
        "forward dev 8888",
        "validate task.yaml",
        "api info",
    ]
    .map(|line| (line, w.json(line)))
    .into();
    call("down", json!({"name": "dev", "purge": false}));
    listings.iter().for_each(|(line, value)| shapes.add(&format!("tow {line}: "), value));

    if let Some(release) = recording() {
        let text: String = shapes.0.iter().map(|line| format!("{line}\n")).collect();
        fs::write(release.join("json.txt"), text).unwrap();
    }
    for release in releases() {
        let recorded = fs::read_to_string(release.join("json.txt")).unwrap();
        let lost: Vec<_> = recorded.lines().filter(|line| !shapes.has(line)).collect();
        assert!(lost.is_empty(), "{} has {lost:#?}", release.display());
    }
}
