//! Input past a limit is refused by name, and large work stays small in memory.

use std::fs;

use serde_json::json;

use crate::world::{HELD, TOW, World, eventually, finish};

/// The command, and the daemon that it starts, may each allocate 400 MB.
fn capped(w: &World, line: &str) -> crate::world::Ran {
    finish(w.command("sh").args(["-c", &format!("ulimit -d 400000; exec {TOW} {line}")]), "")
}

#[test]
fn input_past_a_limit_is_refused_under_a_memory_cap() {
    let w = World::sandbox();
    let doubling: String =
        (1..12).map(|n| format!("V{n}={}\n", format!("${{V{}}}", n - 1).repeat(10))).collect();
    w.write("bomb.env", format!("V0=0123456789\n{doubling}"));
    let long = "x".repeat(100_000);
    w.write("wide.env", format!("A={long}\n{}", "B=${A}\n".repeat(100_000)));
    w.write("one.env", format!("A={long}\n"));
    w.write(
        "value.yaml",
        format!("envs: {{A: {}}}\nworkdir: {}", "x".repeat(400_000), "$A".repeat(100_000)),
    );
    w.write("path.yaml", format!("envs: {{A: {long}}}\nworkdir: {}", "$A".repeat(100_000)));
    let mounts: String = (0..40_000).map(|n| format!("  m{n}: $A\n")).collect();
    w.write("paths.yaml", format!("envs: {{A: {}}}\nfile_mounts:\n{mounts}", &long[..16_000]));
    w.write("documents.yaml", "run: 'true'\n---\n".repeat(60_000));
    w.write("tasks.yaml", "run: 'true'\n---\n".repeat(200));
    let aliases: String = (0..20).map(|n| format!(", B{n}: *a")).collect();
    w.write("all.yaml", format!("envs: {{A: &a {long}{aliases}}}\nrun: 'true'"));
    w.write("name.yaml", format!("name: {long}\nrun: 'true'"));
    w.write("script", format!("#{long}\n#{long}\n"));
    capped(&w, "launch -y -c dev").exits(0);
    let daemon = w.json("api info")["pid"].clone();
    for (line, words) in [
        (
            "launch -y --env-file bomb.env true",
            "bomb.env:6: V5 is longer than the limit of 128 KiB",
        ),
        ("jobs launch -y --env-files wide.env true", "limit of 1 MiB in all"),
        ("validate value.yaml", "value.yaml:1: A is longer than the limit of 128 KiB"),
        ("launch -y value.yaml", "limit of 128 KiB"),
        ("launch -y path.yaml", "limit of 16 KiB each"),
        ("jobs launch -y name.yaml", "at most 1024 bytes"),
        ("render paths.yaml", "1 MiB in all"),
        ("jobs launch -y documents.yaml", "limit of 200 documents"),
        ("jobs launch -y tasks.yaml --env-file one.env", "limit of 8 MiB in all"),
        ("exec dev all.yaml", "limit of 1 MiB in all"),
        ("jobs launch -y --env-files one.env --num-jobs 100000 true", "limit of 32 MiB in all"),
        ("jobs launch -y --num-jobs 100001 true", "more than 100000 jobs"),
        ("exec dev --tty --script script", "limit of 127 KiB"),
    ] {
        assert!(matches!(capped(&w, line).says(words).code, 1 | 2), "{line}");
    }
    let answer = w.v1("launch", json!({"task": {"run": long.repeat(20)}}));
    assert_eq!(answer[0]["error"]["message"], "the task is larger than the limit of 1 MiB");

    // The longest value that Linux passes on does arrive.
    let longest = |bytes: usize| w.write("edge.env", format!("A={}", "x".repeat(bytes)));
    longest((128 << 10) - 3);
    assert_eq!(w.run("exec dev --env-file edge.env", "printenv A | wc -c").lines(), ["131070"]);
    longest((128 << 10) - 2);
    w.tow("exec dev --env-file edge.env true", &[]).exits(1).says("limit of 128 KiB");
    assert_eq!((w.json("api info")["pid"].clone(), w.squeue("%T")), (daemon, "RUNNING".into()));
}

/// The site takes one array, as under a submit limit, and starts nothing.
#[test]
fn a_sweep_of_100_000_keeps_the_daemon_under_200_mb() {
    let w = World::sandbox();
    let limit = "[[ $* == *test-only* ]] || mkdir ~/full 2>/dev/null || { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }";
    w.wrap("sbatch", &format!("{limit}\nexec $real \"$@\""));
    let axis = |name: &str, count: u32| {
        format!(
            "--sweep {name}={}",
            Vec::from_iter((0..count).map(|n| format!("0.00{n}"))).join(",")
        )
    };
    let axes = [axis("LEARNING_RATE", 100), axis("WEIGHT_DECAY", 100), axis("SEED", 10)].join(" ");
    w.ok(&format!("jobs launch -y -d {HELD} {axes} true")).says("of 100000 jobs");
    w.ok("jobs queue -r").says("100000 pending");
    w.ok("jobs cancel -ay");
    w.tow("jobs wait 1-100000", &[]).exits(103).says("100000 cancelled");
    eventually(|| w.squeue("%i").is_empty());
    assert!(w.daemon_peak_kib() < 200_000, "{} KiB", w.daemon_peak_kib());
    assert!(fs::exists(w.local("home/full")).unwrap());
}

/// Only the jobs that are released from Slurm's hold run.
#[test]
fn a_member_of_a_large_sweep_reads_only_its_own_thousand() {
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", "MaxArraySize=4000")]);
    let values = |count: u32| Vec::from_iter((0..count).map(|n| n.to_string())).join(",");
    let script =
        "echo $A $B $S $(sed -n 's/^rchar: //p' /proc/$$/io); [ -e $TOW_REAL_HOME/mended ]";
    let bytes_read = |count: u32, member: u32, first: u32| {
        let sweep = format!("--sweep A={} --sweep B={}", values(count), values(1000));
        w.run(&format!("jobs launch -y -d {sweep} --secret S=s {}", crate::world::HELD), script);
        let id = first + member;
        let slurm_id = crate::managed::column(&w, &id.to_string(), "slurm_job_id").remove(0);
        w.ssh(&format!("scontrol release {slurm_id}")).exits(0);
        let line = w.tow(&format!("jobs logs {id}"), &[]).exits(100).lines().concat();
        let (variables, bytes) = line.rsplit_once(' ').unwrap();
        assert_eq!(variables, format!("{} {} s", member / 1000, member % 1000));
        bytes.parse::<u32>().unwrap()
    };
    let (small, large) = (bytes_read(1, 7, 1), bytes_read(3, 2007, 1001));
    assert!(large < small + 5000, "{small} and {large}");

    w.ssh("rm ~/.towline/jobs/1001-*/members-2.sh; touch ~/mended").exits(0);
    w.ok("jobs retry -y 3008 --secret S=t");
    let slurm_id = crate::managed::column(&w, "3008", "slurm_job_id").remove(0);
    w.ssh(&format!("scontrol release {slurm_id}")).exits(0);
    assert!(w.ok("jobs logs 3008").lines()[1].starts_with("2 7 t "));
    w.ok("jobs cancel -ay");
}
