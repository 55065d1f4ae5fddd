//! A lost computer, an upgrade, a crowd of commands, and more output than fits in memory.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use crate::managed::column;
use crate::world::{TOW, World, eventually, finish};

#[test]
fn a_second_computer_finds_everything_again() {
    let w = World::sandbox();
    let elsewhere = format!("--config slurm.workdir={}/elsewhere", w.home.display());
    w.run(&format!("launch -y -c dev -n first --gpus H100:2 -i 90 {elsewhere}"), "echo hello");
    w.ok("exec dev -d sleep 600");
    for (name, ending) in [("paused", "stop"), ("gone", "down"), ("both", "stop")] {
        w.run(&format!("launch -y -c {name}"), "echo kept");
        w.ok(&format!("{ending} -y {name}"));
    }
    w.ok("down -y both");
    w.tow("jobs launch -y -n grid --sweep CODE=0,3", &["echo $CODE; exit $CODE"]).exits(100);
    w.ok("jobs launch -y -d -n long sleep 600");

    let other = w.second_computer();
    other.ok("jobs launch -y -n mine true");
    other.ok("status --refresh").says("Found dev on far").says("Found 2 managed jobs");
    assert_eq!(column(&other, "grid", "status"), ["SUCCEEDED", "FAILED"]);
    assert!(!other.ok("status --refresh").stderr.contains("Found"));
    let status = other.json("status");
    let mut seen: Vec<_> = status
        .as_array()
        .unwrap()
        .iter()
        .map(|own| format!("{} {} {}", own["name"], own["status"], own["autostop"]))
        .collect();
    seen.sort();
    assert_eq!(seen, [r#""dev" "UP" 90"#, r#""paused" "STOPPED" -1"#]);
    assert_eq!(other.states("dev"), ["SUCCEEDED", "RUNNING"]);
    assert_eq!(other.ok("logs dev 1").stdout.split_once(',').unwrap().0, "(first");
    assert_eq!(other.ok("logs paused").lines(), ["kept"]);
    assert_eq!(other.run("exec dev", "echo $CUDA_VISIBLE_DEVICES").lines(), ["0,1"]);
    other.ok("exec dev -n theirs --gpus H100:1 -d true");
    eventually(|| w.json("queue dev")["dev"][0]["job_name"] == "theirs");
    other.tow("jobs wait grid", &[]).exits(100).says("CODE=3: exit code 3");
    assert_eq!(other.tow("jobs logs 3", &[]).lines(), ["3"]);
    assert_eq!(column(&other, "long", "status"), ["RUNNING"]);

    other.ok("start -y paused");
    w.ok("status -r");
    w.ok("exec paused true");
    other.ok("jobs cancel -y long");
    other.ok("down -ay");
    assert_eq!(w.squeue("%i"), "");
    eventually(|| w.json("status") == serde_json::json!([]));
}

#[test]
fn a_newer_tow_takes_over_the_daemon_and_its_allocations() {
    let w = World::sandbox();
    w.run("launch -y -d -c dev", "until [ -e go ]; do sleep 0.1; done; echo went");
    let (old, newer) = (w.json("api info")["pid"].clone(), w.home.join("tow"));
    finish(w.command("cp").arg(TOW).arg(&newer), "").exits(0);
    fs::File::open(&newer)
        .unwrap()
        .set_modified(std::time::SystemTime::now() + std::time::Duration::from_secs(5))
        .unwrap();
    finish(w.command(newer.to_str().unwrap()).args(["exec", "dev", "touch go"]), "").exits(0);
    assert_ne!(w.json("api info")["pid"], old);
    assert_eq!(w.ok("logs dev 1").lines(), ["went"]);
}

#[test]
fn fifty_commands_at_once_each_get_their_own_answer() {
    let w = &World::sandbox();
    w.ok("launch -y -c dev");
    w.kill_daemon();
    std::thread::scope(|threads| {
        for n in 0..50 {
            threads.spawn(move || match n % 5 {
                0 => assert_eq!(w.ok(&format!("jobs launch -y echo {n}")).lines(), [n.to_string()]),
                1 => drop(w.ok("gpus list").says("H100")),
                _ => assert_eq!(w.ok(&format!("exec dev echo {n}")).lines(), [n.to_string()]),
            });
        }
    });
    assert_eq!(w.states("dev"), ["SUCCEEDED"; 30]);
}

/// TOW_TEST_LOG_MB sets the size. The first 100 MB, or half, are one line.
#[test]
fn a_huge_binary_log_reaches_a_slow_reader_whole_in_flat_memory() {
    let size: usize = std::env::var("TOW_TEST_LOG_MB").map_or(200, |text| text.parse().unwrap());
    let line = (size / 2).min(100);
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    let script = format!(
        "{{ head -c {line}M /dev/zero; head -c {}M /dev/urandom; echo; }} | tee copy",
        size - line
    );
    w.run("exec dev -d", &script);
    let mut logs = w
        .command_within(150 + size as u32, TOW)
        .args("logs dev --rank 0 --tail 0".split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually(|| w.states("dev") == ["SUCCEEDED"]);
    let (mut output, mut copy) =
        (logs.stdout.take().unwrap(), fs::File::open(w.workdir("dev").join("copy")).unwrap());
    let (mut got, mut expected) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    while let Ok(length @ 1..) = output.read(&mut got) {
        copy.read_exact(&mut expected[..length]).unwrap();
        assert!(got[..length] == expected[..length]);
    }
    assert!(logs.wait().unwrap().success() && copy.read(&mut expected).unwrap() == 0);
    let peak = w.daemon_peak_kib();
    assert!(peak < 80 << 10, "{peak} KiB");
}

#[test]
fn a_secret_is_only_in_its_file_and_another_user_finds_nothing() {
    let w = World::sandbox();
    let tow = |line: &str| {
        finish(w.command(TOW).env("A_TOKEN", "hunter3").args(line.split(' ')), "").exits(0)
    };
    w.ok("launch -y -c dev");
    w.write("task.yaml", "run: touch began; sleep 600");
    tow("exec dev -d task.yaml --env A_TOKEN");
    tow("jobs launch -y -d task.yaml --env A_TOKEN --num-jobs 2");
    eventually(|| {
        column(&w, "", "status") == ["RUNNING"; 2] && w.workdir("dev").join("began").exists()
    });
    crate::gateway::sh(&w, "ssh dev true").exits(0);
    let search = format!(
        "grep -rlsa --devices=skip 'hunte[r]3' {} /tmp/towline-* /proc/[0-9]*/cmdline | xargs -r stat -c '%a %n' | sed 's, .*/, ,; s/-.*//'\n\
         scontrol -d show job | grep 'hunte[r]3'; for id in $(squeue -ho %A); do scontrol write batch_script $id - | grep 'hunte[r]3'; done",
        w.home.display()
    );
    assert_eq!(w.ssh(&search).stdout, "600 secrets\n600 secrets\n");

    // Whatever Towline made, on either side, is closed to others at its top.
    let scratch = crate::gateway::sh(&w, "ssh dev 'echo ${TOW_DOOR%/*/*}'").stdout;
    let tops = format!(
        "stat -c %a {}/.towline/state ~/.towline/allocations/* ~/.towline/jobs/* ~/.towline/snapshots/* {}",
        w.home.display(),
        scratch.trim()
    );
    assert_eq!(w.ssh(&tops).stdout, "700\n".repeat(5));
    w.ok("jobs cancel -ay");
    w.ok("cancel -ay dev");
    eventually(|| w.ssh(&search).stdout.is_empty());
}
