//! Two real Slurm clusters, `one` and `two`.

use std::fs;

use crate::managed::column;
use crate::world::{World, eventually, put};

pub struct Pair {
    pub w: World,
    pub one: World,
    pub two: World,
}

pub fn pair(conf: &str) -> Pair {
    pair_of([conf; 2])
}

fn pair_of(confs: [&str; 2]) -> Pair {
    let [one, two] = confs.map(|conf| World::sandbox_with(&[("TOW_TEST_SLURM_CONF", conf)]));
    let entry = |site: &World, name| {
        fs::read_to_string(site.local("ssh_config"))
            .unwrap()
            .replace("Host local", &format!("Host {name}"))
    };
    let w = World::bare();
    put(&w.home.join(".slurm/config"), entry(&one, "one") + &entry(&two, "two"));
    Pair { w, one, two }
}

fn fill(site: &World, minutes: u32) {
    site.ssh(&format!(
        "sbatch -N2 --gres gpu:8 -t {minutes} -J other -o /dev/null --wrap 'sleep 600'"
    ))
    .exits(0);
    eventually(|| site.squeue("%j %T").contains("other RUNNING"));
}

fn untouched(site: &World) -> bool {
    let dirs = fs::read_dir(site.local("home/.towline/allocations")).into_iter().flatten().count();
    dirs == 0 && site.squeue("%j").lines().all(|name| name == "other")
}

/// Keeps jobs from leaving the site until the result is called, since a withdrawal begins with a hold.
/// A test then need not be quicker than their `provision_timeout`.
fn bar_moves(site: &World) -> impl FnOnce() {
    site.wrap("scontrol", "[[ $1 != hold ]] || exit 1; exec $real \"$@\"");
    || site.wrap("scontrol", "exec $real \"$@\"")
}

const WHERE: &str = "echo $SKYPILOT_CLUSTER_INFO";

#[test]
fn the_soonest_start_wins_unless_the_task_has_an_order() {
    let Pair { w, one, two } = pair("");
    let chosen = |flags: &str| {
        let plan = w.ok(&format!("launch --dryrun {flags}")).stderr;
        plan.lines()
            .find(|line| line.starts_with('*'))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .to_string()
    };
    w.write(
        "ordered.yaml",
        "resources: {accelerators: H100, ordered: [{infra: slurm/one}, {infra: slurm/two}]}",
    );
    assert_eq!([chosen("--gpus H100"), chosen("ordered.yaml")], ["one/gpu"; 2]);
    fill(&one, 120);
    assert_eq!([chosen("--gpus H100"), chosen("ordered.yaml")], ["two/gpu"; 2]);
    w.run("launch -y --down --gpus H100", WHERE).says("\"two\"").says("expects a start within 2h");
    w.ok("down -ay");
    fill(&two, 30);
    assert_eq!([chosen("--gpus H100"), chosen("ordered.yaml")], ["two/gpu", "one/gpu"]);
    w.write("either.yaml", "resources: {accelerators: {H200: 8, H100: 1}}");
    w.ok("launch --dryrun either.yaml").says("out: has H100, not H200");
}

#[test]
fn a_site_that_refuses_fails_or_is_down_gives_way() {
    let Pair { w, one, two } = pair("");
    w.write("data", "sent");
    let lands_on_two = |words: &str| {
        w.run("launch -y -c dev --workdir .", WHERE).says("\"two\"").says(words);
        assert!(untouched(&one));
        w.ok("down -y dev");
        w.run("jobs launch -y --workdir .", &format!("cat data; {WHERE}"))
            .says("sent{")
            .says("\"two\"");
        eventually(|| untouched(&one));
    };
    one.wrap("sbatch", "echo 'sbatch: error: Invalid account' >&2; exit 1");
    lands_on_two("Invalid account");
    one.wrap(
        "sbatch",
        "[[ $* != *test-only* ]] || exec $real \"$@\"; echo 'sbatch: error: filtered' >&2; exit 1",
    );
    lands_on_two("filtered");
    one.wrap(
        "sbatch",
        "[[ $* == *test-only* ]] || set -- --comment=x --begin=now+600 \"$@\"; exec $real \"$@\"",
    );
    w.run("launch -y -c late --config slurm.provision_timeout=2", WHERE)
        .says("\"two\"")
        .says("provision_timeout");
    assert!(untouched(&one));
    w.ok("down -y late");
    fs::remove_file(one.local("home/bin/sbatch")).unwrap();

    w.settings("slurm: {cluster_configs: {one: {tmpdir: /proc/absent}}}");
    w.ok("launch -y --async -c dev true");
    eventually(|| w.json("status")[0]["region"] == "two" && w.states("dev") == ["SUCCEEDED"]);
    assert!(untouched(&one));
    w.ok("down -y dev");
    lands_on_two("/proc/absent");
    w.settings("");

    // The answer is lost, but the job exists: no other site may get it too.
    one.wrap("sbatch", "[[ $* != *test-only* ]] || exec $real \"$@\"; $real \"$@\" >/dev/null; echo 'Socket timed out' >&2; exit 1");
    w.run("launch -y -c dev", WHERE).says("\"one\"");
    assert_eq!(w.run("jobs launch -y", WHERE).says("\"one\"").lines().len(), 1);
    assert_eq!(two.squeue("%i"), "");
    w.ok("down -y dev");

    one.ok("local down");
    w.run("launch -y -c dev", WHERE).says("\"two\"").says("one is passed over");
    // Only a repeat of the first request is taken.
    two.wrap("sbatch", "[[ -e ~/refused && $* == *--mem=* && $* != *--time=* ]] && exec $real \"$@\"; touch ~/refused; echo 'sbatch: error: not now' >&2; exit 1");
    w.run("launch -y --retry-until-up", WHERE).says("Trying again").says("\"two\"");
}

#[test]
fn work_that_uses_a_store_prefers_the_site_that_has_it() {
    let Pair { w, one: _one, two } = pair("");
    w.write(
        "task.yaml",
        format!("file_mounts: {{out: {{name: results}}}}\nrun: {WHERE} >>out/where; cat out/where"),
    );
    w.ok("jobs launch -y task.yaml --infra slurm/two");
    w.ok("launch -y --down task.yaml").says("\"two\"");
    w.ok("jobs launch -y --num-jobs 3 task.yaml");
    assert_eq!(column(&w, "2-4", "region"), ["two"; 3]);
    fill(&two, 30);
    w.ok("launch --dryrun task.yaml --gpus H100").says("on two/gpu");
    two.ssh("scontrol update partition=gpu state=down").exits(0);
    w.ok("launch -y task.yaml --gpus H100").says("it is empty here, and its files are on two");
    w.tow("storage gather results here", &[]).exits(1).says("results on one, results on two");
    w.ok("storage gather results here --site two");
    assert_eq!(fs::read_to_string(w.project("here/where")).unwrap().lines().count(), 5);
}

/// A wrapper makes the second site answer later than a launch waits for it.
#[test]
fn a_site_that_answers_late_is_still_fallen_back_on() {
    let Pair { w, one, two } = pair("");
    two.wrap("sbatch", "[[ $* != *test-only* ]] || sleep 1.5; exec $real \"$@\"");
    w.settings("slurm: {cluster_configs: {one: {tmpdir: /proc/absent}}}");
    w.run("launch -y -c failed", WHERE).says("/proc/absent").says("\"two\"");
    w.settings("");
    one.wrap("sbatch", "[[ $* != *test-only* ]] || exec $real \"$@\"; echo filtered >&2; exit 1");
    w.run("launch -y -c refused", WHERE).says("filtered").says("\"two\"");

    fs::remove_file(one.local("home/bin/sbatch")).unwrap();
    two.wrap("sbatch", "sleep 30");
    w.run("jobs launch -y", WHERE).says("two is passed over: it has not answered yet");
}

#[test]
fn a_job_that_cannot_start_moves_with_its_snapshot() {
    let Pair { w, one, two } = pair("");
    fill(&one, 30);
    fill(&two, 120);
    w.write("data", "as launched\n");
    w.run("jobs launch -y -d --gpus H100 --workdir . --env A_KEY=abc", "cat data; echo $A_KEY");
    assert_eq!(column(&w, "1", "region"), ["one"]);
    w.write("data", "edited\n");
    one.ssh("scontrol update partition=gpu state=down; scancel -n other").exits(0);
    two.ssh("scancel -n other").exits(0);
    assert_eq!(w.ok("jobs logs 1").lines(), ["as launched", "abc"]);
    assert_eq!(column(&w, "1", "region"), ["two"]);
    assert_eq!(one.ssh("squeue -h; find ~/.towline -name 'secrets*' -o -name 'task-0'").stdout, "");
}

#[test]
fn each_of_200_jobs_runs_once_in_arrays_of_51() {
    let Pair { w, one, two } = pair("MaxArraySize=51");
    let out = w.home.join("out");
    let values = |count: u32| (0..count).map(|n| n.to_string()).collect::<Vec<_>>().join(",");
    let line = format!(
        "jobs launch -y -d -n grid --gpus H100:4 --sweep A={} --sweep B={}",
        values(20),
        values(10)
    );
    w.run(
        &line,
        &format!(
            "echo $((A * 10 + B)) >n; echo $A $B $SKYPILOT_MANAGED_JOB_ID >>{}",
            out.display()
        ),
    )
    .says("100 jobs of grid on two");
    w.kill_daemon();
    for site in [&one, &two] {
        for ran in [50, 100, 150] {
            eventually(|| fs::read_to_string(&out).unwrap_or_default().lines().count() >= ran);
        }
        eventually(|| site.squeue("%i").is_empty());
    }
    w.ok("jobs wait grid").says("200 succeeded");
    let mut seen: Vec<_> = fs::read_to_string(out).unwrap().lines().map(String::from).collect();
    let mut expected: Vec<_> =
        (0..200).map(|n| format!("{} {} {}", n / 10, n % 10, n + 1)).collect();
    seen.sort();
    expected.sort();
    assert_eq!(seen, expected);
    let arrays: std::collections::BTreeSet<_> = column(&w, "1-100", "slurm_job_id")
        .iter()
        .map(|id| id.split('_').next().unwrap().to_string())
        .collect();
    assert_eq!(arrays.len(), 2);

    let results = || {
        let rows = w.json("jobs results grid n");
        Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["values"]["value"].as_u64()))
    };
    assert_eq!(results(), Vec::from_iter((0..200).map(Some)));
    two.ok("local down");
    let read = results();
    assert_eq!((read.len(), read.iter().flatten().count()), (200, 100));
}

#[test]
fn a_launch_whose_journal_cannot_be_read_does_not_run_again_elsewhere() {
    let Pair { w, one, two } = pair("");
    // With no link, only the journal can tell that the task ran.
    one.wrap("srun", "[[ $* != *tow-link* ]] || exit 1; exec $real \"$@\"");
    one.wrap("cat", "[[ -e ~/unreadable && $* == *events ]] || exec $real \"$@\"; echo >>~/tries; echo 'cat: Input/output error' >&2; exit 1");
    put(&one.local("home/unreadable"), "");
    w.run("launch -y --async -c dev", "echo precious >result");
    eventually(|| one.ssh("grep -q SUCCEEDED ~/.towline/allocations/*/hold-1/events").code == 0);
    // The batch script fails when its runner stops.
    one.ssh(&format!("kill {}", crate::workers::runner(&one, "dev"))).exits(0);
    eventually(|| {
        fs::read(one.local("home/tries")).unwrap_or_default().len() >= 2 || !untouched(&two)
    });
    fs::remove_file(one.local("home/unreadable")).unwrap();
    eventually(|| w.json("status")[0]["status"] == "STOPPED" || !untouched(&two));
    assert!(untouched(&two) && w.workdir("dev").join("result").exists());
    assert_eq!(w.states("dev"), ["SUCCEEDED"]);
}

#[test]
fn a_job_that_is_refused_in_the_background_runs_on_the_next_site_unprompted() {
    let Pair { w, one, two: _two } = pair("");
    let answer = "[[ -e ~/closed ]] && echo 'sbatch: error: filtered' || echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit'";
    one.wrap("sbatch", &format!("[[ $* == *test-only* ]] || {{ [[ $* == *--array=0-0* ]] && mkdir ~/first 2>/dev/null; }} && exec $real \"$@\"; {{ {answer}; }} >&2; exit 1"));
    let (go, ran) = (w.home.join("go"), w.home.join("ran"));
    let script = format!(
        "until [ -e {} ]; do sleep 0.1; done; [ $SKYPILOT_JOB_RANK = 0 ] || touch {}",
        go.display(),
        ran.display()
    );
    w.run("jobs launch -y -d --num-jobs 2", &script)
        .says("2 jobs of sky-cmd on one")
        .says("held back");
    put(&one.local("home/closed"), "");
    put(&go, "");
    // Any command would wake the other site's watcher.
    eventually(|| ran.exists());
    assert_eq!(column(&w, "2", "region"), ["two"]);
}

#[test]
fn a_launch_goes_on_to_the_next_site_under_a_new_daemon() {
    let Pair { w, one, two } = pair("");
    one.wrap(
        "sbatch",
        "[[ $* == *test-only* ]] || set -- --begin=now+600 \"$@\"; exec $real \"$@\"",
    );
    w.write("data", "sent\n");
    let script = format!("cat data; echo $A ${{#S}}; {WHERE}");
    let flags = "-y --async --workdir . --env A=a --config slurm.provision_timeout=5";
    let allow_moves = bar_moves(&one);
    w.run(&format!("launch -c dev {flags} --secret S=hunter2"), &script);
    w.write("literal.yaml", "secrets: {S: hunter2}\nrun: 'true'");
    w.ok(&format!("launch -c literal {flags} literal.yaml"));
    w.kill_daemon();
    assert!(untouched(&two));
    let search = format!("grep -rlsa 'hunte[r]2' {}/.towline", w.home.display());
    assert_eq!(one.ssh(&search).stdout, "");
    allow_moves();

    let log = w.ok("logs dev").says("\"two\"");
    assert_eq!(log.lines()[..2], ["sent", "a 7"]);
    // Its task holds a secret, so it was not stored.
    eventually(|| w.json("status literal")[0]["status"] == "STOPPED");
    w.ok("status literal").says("its secrets were lost");
    assert_eq!((one.squeue("%j"), two.squeue("%T")), (String::new(), "RUNNING".into()));
}

#[test]
fn a_job_that_was_cancelled_or_added_in_the_queue_does_not_move() {
    let Pair { w, one, two } = pair("");
    one.wrap(
        "sbatch",
        "[[ $* == *test-only* ]] || set -- --begin=now+600 \"$@\"; exec $real \"$@\"",
    );
    let flags = "-y --async --config slurm.provision_timeout=8";
    w.run(&format!("launch -c dev {flags}"), ": >ran");
    w.ok("cancel -y dev 1");
    w.ok(&format!("launch -c added {flags} true"));
    w.ok("exec added -d true").says("will not go on to another place");
    eventually(|| w.json("status dev")[0]["region"] == "two");
    assert_eq!(w.ok("exec dev ls").stdout, "");
    assert_eq!(w.states("dev"), ["CANCELLED", "SUCCEEDED"]);
    w.tow("logs added 2", &[]).exits(100).says("provision_timeout");
    assert_eq!(two.squeue("%T"), "RUNNING");
}

#[test]
fn a_job_moves_if_slurm_cannot_start_its_batch_script_or_refuses_it() {
    let Pair { w, one, two: _two } = pair_of(["TaskProlog=/bin/false", ""]);
    w.ok("gpus list");
    let script = format!("echo >>{}/runs; {WHERE}", w.home.display());
    w.run("jobs launch -y", &script).says("\"two\"");
    w.ok("api logs").says("one is passed over for two: Slurm could not start its batch script");
    w.run("jobs launch -y --race", &script).says("\"two\"");
    one.wrap("sbatch", "[[ $* != *test-only* ]] || exec $real \"$@\"; echo filtered >&2; exit 1");
    w.run("jobs launch -y", &script).says("one is passed over for two").says("filtered");
    assert_eq!(fs::read(w.home.join("runs")).unwrap().len(), 3);
}

#[test]
fn a_retried_job_may_go_back_to_a_site_that_it_had_left() {
    let Pair { w, one, two } = pair("");
    let refuse =
        "[[ $* != *test-only* ]] || exec $real \"$@\"; echo 'sbatch: error: filtered' >&2; exit 1";
    one.wrap("sbatch", refuse);
    two.wrap("sbatch", refuse);
    w.tow("jobs launch -y", &[WHERE]).exits(1).says("filtered");
    assert_eq!(column(&w, "1", "region"), ["two"]);
    fs::remove_file(one.local("home/bin/sbatch")).unwrap();
    w.ok("jobs retry -y 1");
    w.ok("jobs logs 1").says("\"one\"");

    // What it has left on the other site is neither taken for a job nor forgotten.
    w.ok("clean -y --site one");
    w.ok("status --refresh");
    assert_eq!(w.json("jobs queue"), serde_json::json!([]));
    w.ok("clean -y");
    assert_eq!(two.ssh("find ~/.towline -type f").stdout, "");
}

#[test]
fn only_the_computer_that_submitted_a_job_moves_it() {
    let Pair { w, one, two } = pair("");
    fill(&one, 30);
    fill(&two, 120);
    let flags = "-y -d --gpus H100 --secret S=abc --config slurm.provision_timeout=5";
    let allow_moves = bar_moves(&one);
    w.run(&format!("jobs launch {flags}"), "echo ${#S}");
    let launched = std::time::Instant::now();
    w.ok("api stop");
    allow_moves();
    let other = one.second_computer();
    other.ok("status --refresh");
    eventually(|| other.ok("jobs queue -r").code == 0 && launched.elapsed().as_secs() > 8);
    assert_eq!(column(&other, "1", "status"), ["PENDING"]);
    two.ssh("scancel -n other").exits(0);
    assert_eq!(w.ok("jobs logs 1").lines(), ["3"]);
    assert_eq!(column(&w, "1", "region"), ["two"]);
    let secrets = || one.ssh("find ~/.towline -name 'secrets-*'").stdout;
    eventually(|| secrets().is_empty());

    // A cancellation that it did not ask for may be a withdrawal, after which the secrets are still to be copied.
    w.run("jobs launch -y -d --infra slurm/one --gpus H100 --secret S=abc", "true");
    w.ok("api stop");
    other.ok("status --refresh");
    one.ssh("scancel --me --state=pending").exits(0);
    other.tow("jobs wait 2", &[]).exits(103);
    other.ok("jobs queue -r");
    assert_ne!(secrets(), "");
    w.tow("jobs wait 2", &[]).exits(103);
    eventually(|| secrets().is_empty());
}

fn second_computer(w: &World) -> World {
    let other = World::bare();
    put(&other.home.join(".slurm/config"), fs::read(w.home.join(".slurm/config")).unwrap());
    other
}

#[test]
fn a_move_heeds_another_computer_and_is_followed_by_it() {
    let Pair { w, one, two } = pair("");
    fill(&one, 30);
    fill(&two, 120);
    // With no time limit, each would make Slurm's estimate for the next one worse than the other site's.
    let flags = "-y --gpus H100 --time 10 --config slurm.provision_timeout=8";
    let allow_moves = bar_moves(&one);
    w.ok(&format!("jobs launch -d {flags} true"));
    w.run(&format!("launch -c dev --async {flags}"), ": >ran");
    w.ok(&format!("launch -c added --async {flags} true"));
    assert!(untouched(&two));
    assert_eq!(column(&w, "1", "region"), ["one"]);
    w.ok("api stop");
    allow_moves();
    let other = second_computer(&w);
    other.ok("status --refresh");
    other.ok("cancel -y dev 1");
    other.ok("exec added -d true");
    two.ssh("scancel -n other").exits(0);

    eventually(|| w.json("status dev")[0]["region"] == "two");
    assert_eq!(w.ok("exec dev ls").stdout, "");
    assert_eq!(w.states("dev"), ["CANCELLED", "SUCCEEDED"]);
    eventually(|| w.states("added") == ["FAILED_DRIVER"; 2]);
    w.ok("jobs wait 1");
    other.tow("jobs wait 1", &[]).exits(103);
    other.tow("jobs retry -y --cancelled 1", &[]).exits(1).says("has moved job 1 from one");
    other.ok("status --refresh");
    other.ok("jobs wait 1");
    assert_eq!(column(&other, "1", "region"), ["two"]);
    assert_eq!([one.squeue("%j"), two.squeue("%T")], ["other", "RUNNING"]);
}
