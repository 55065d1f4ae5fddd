use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::managed::column;
use crate::world::{TOW, World, finish, put};

#[test]
fn ten_racing_commands_start_one_private_daemon() {
    let w = World::bare();
    w.tow("api info", &[]).exits(1);
    std::thread::scope(|scope| (0..10).for_each(|_| drop(scope.spawn(|| w.ok("status")))));
    assert_eq!(w.ok("api logs").stdout.matches("started").count(), 1);
    let info = w.json("api info");
    for key in ["socket", "database", "log"] {
        assert_eq!(
            fs::metadata(info[key].as_str().unwrap()).unwrap().permissions().mode() & 0o077,
            0,
            "{key}"
        );
    }
    w.ok("api stop");
    w.tow("api info", &[]).exits(1);
    w.ok("api start");
    assert_ne!(w.json("api info")["pid"], info["pid"]);
}

#[test]
fn a_newer_or_damaged_database_is_left_alone() {
    let w = World::bare();
    let path = w.home.join(".towline/state/state.db");
    put(&path, "");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    w.tow("status", &[]).exits(1).says("schema version 99");
    let junk = "not a database ".repeat(100);
    put(&path, &junk);
    w.tow("status", &[]).exits(1).says("move it away");
    assert_eq!(fs::read_to_string(path).unwrap(), junk);
}

fn with_database(dump: &str) -> World {
    let w = World::bare();
    let path = w.home.join(".towline/state/state.db");
    put(&path, "");
    rusqlite::Connection::open(&path).unwrap().execute_batch(dump).unwrap();
    w
}

#[test]
fn a_database_of_version_2_opens_whole() {
    let w = with_database(include_str!("../../fixtures/store/v2.sql"));
    assert_eq!(w.json("status")[0]["autostop"], 30);
    assert_eq!(w.states("dev"), ["SUCCEEDED"]);
    assert_eq!(column(&w, "grid", "label"), ["CODE=0", "CODE=3"]);
    assert_eq!(column(&w, "grid", "status"), ["SUCCEEDED", "FAILED"]);
}

#[test]
fn a_database_of_version_1_opens_whole() {
    let w = with_database(include_str!("../../fixtures/store/v1.sql"));
    let status = w.json("status");
    assert_eq!(
        (status[0]["name"].as_str(), status[0]["resources_str"].as_str()),
        (Some("dev"), Some("2x(H100:2, 8 CPUs, 32 GiB)"))
    );
    assert_eq!(w.states("dev"), ["SUCCEEDED", "FAILED"]);
}

#[test]
fn a_long_home_with_spaces_works() {
    let w = World::bare();
    let home = w.home.join("it's a $long path ".repeat(7));
    let tow = |words: &[&str]| finish(w.command(TOW).env("TOW_HOME", &home).args(words), "");
    tow(&["local", "up"]).exits(0);
    w.write("a file", "here\n");
    let ran = tow(&["launch", "-y", "--workdir", ".", "cat 'a file'; python -c 'print(1)'"]);
    tow(&["local", "down"]).exits(0);
    assert_eq!(ran.exits(0).lines(), ["here", "1"]);
}
