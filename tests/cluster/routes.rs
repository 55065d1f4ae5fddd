//! The `/v1` routes, as a program calls them.

use serde_json::{Value, json};

use crate::world::World;

fn result(w: &World, route: &str, request: Value) -> Value {
    let last = w.v1(route, request).pop().unwrap();
    last.get("result").unwrap_or_else(|| panic!("{route}: {last}")).clone()
}

fn refusal(w: &World, route: &str, request: Value) -> String {
    let error = w.v1(route, request).pop().unwrap()["error"].take();
    assert_eq!(error["kind"], "usage", "{route}: {error}");
    error["message"].as_str().unwrap().into()
}

#[test]
fn a_program_can_do_what_the_commands_do() {
    let w = World::sandbox();
    w.ok("api start");
    let call = |route, request| result(&w, route, request);
    assert_eq!(call("check", json!({}))[0]["enabled"], true);
    assert!(call("render", json!({"task": "run: echo hi"})).as_str().unwrap().contains("#SBATCH"));
    w.write("data", "one");
    let task = json!({
        "entry": {"command": "echo $A $(cat data) >out"},
        "flags": {"workdir": ".", "num_nodes": "2"},
        "variables": [{"name": "A", "value": "a"}],
    });
    assert_eq!(
        call("launch", json!({"name": "dev", "task": task, "until": "submitted"}))["job_id"],
        1
    );
    call("ready", json!({"name": "dev"}));
    assert_eq!(call("logs", json!({"name": "dev", "follow": true}))["job"]["status"], "SUCCEEDED");
    w.write("data", "two");
    call("sync", json!({"name": "dev"}));
    let task = json!({"entry": {"command": "echo $A $(cat data) >>out"}});
    call("exec", json!({"name": "dev", "task": task, "ranks": {"point": [["host", 1]]}}));
    call("logs", json!({"name": "dev", "follow": true}));
    assert_eq!(call("job", json!({"name": "dev"}))["ranks"][0]["point"], "host=1");
    call("gather", json!({"name": "dev", "remote": "out", "local": "got"}));
    assert_eq!(std::fs::read_to_string(w.project("got/out")).unwrap(), "a one\na two\n");
    assert_eq!(
        call("forwards", json!({"name": "dev", "ports": [[null, 8123]]}))[0]["remote"],
        8123
    );
    call("autostop", json!({"all": true, "idle_minutes": 30}));
    call("down", json!({"names": ["d*"], "stop": true}));
    assert_eq!(call("names", json!({})), json!(["dev"]));
    call("start", json!({"name": "dev"}));
    assert_eq!(call("status", json!({}))[0]["autostop"], 30);

    let sweep = json!([[{"name": "CODE", "value": "0"}, {"name": "CODE", "value": "3"}]]);
    let launched = call(
        "jobs/launch",
        json!({"task": {"run": "echo >out; exit $CODE"}, "name": "grid", "sweep": sweep}),
    );
    assert_eq!(launched, json!({"job_ids": [1, 2]}));
    let ended = call("jobs/wait", json!({"jobs": ["grid"]}));
    assert_eq!(
        (&ended["code"], &ended["counts"]),
        (&json!(100), &json!({"SUCCEEDED": 1, "FAILED": 1}))
    );
    call("jobs/retry", json!({"jobs": [2], "variables": [{"name": "CODE", "value": "0"}]}));
    assert_eq!(call("jobs/wait", json!({"jobs": [[1, 2]]}))["status"], "SUCCEEDED");
    call("jobs/gather", json!({"jobs": [1], "remote": "out", "local": "one"}));
    assert!(w.project("one/out").exists());
    call("down", json!({"name": "dev"}));
    assert_eq!(call("clean", json!({"images": true})), json!([]));
    let listed = call("clean", json!({"names": ["dev"], "dryrun": true}));
    assert_eq!((&listed[0]["kind"], &listed[0]["name"]), (&json!("allocation"), &json!("dev")));
    assert!(call("clean", json!({})).as_array().unwrap().contains(&listed[0]));
    assert_eq!(w.ssh("find ~/.towline -type f").stdout, "");
}

#[test]
fn an_empty_choice_or_a_misspelt_field_changes_nothing() {
    let w = World::bare();
    w.ok("api start");
    for (route, request, words) in [
        ("down", json!({"names": []}), "not clear"),
        ("down", json!({"name": "a", "all": true}), "not clear"),
        ("autostop", json!({"idle_minutes": 1}), "not clear"),
        ("cancel", json!({"name": "a", "job_ids": []}), "not clear"),
        ("jobs/cancel", json!({"jobs": []}), "not clear"),
        ("jobs/retry", json!({"jobs": []}), "no job is named"),
        ("jobs/wait", json!({"jobs": []}), "no job is named"),
        ("launch", json!({"task": {"entry": {"command": "true"}, "flag": {}}}), "flag"),
        ("exec", json!({"name": "a", "task": "", "ranks": {"al": true}}), "ranks"),
    ] {
        let message = refusal(&w, route, request);
        assert!(message.contains(words), "{route}: {message}");
    }
}
