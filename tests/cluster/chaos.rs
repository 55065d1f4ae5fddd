//! A seeded run of commands on real Slurm, each struck by a fault at a random step.
//!
//! TOW_TEST_FAULTS sets how many must strike, TOW_TEST_SEED the seed, TOW_TEST_FAULT the kinds of fault whose
//! names have that word, and TOW_TEST_WORK likewise the kinds of work. Without it, the pools' slower
//! rounds are left out.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use crate::managed::jobs;
use crate::mishap::{Bench, FAULTS, Fault};
use crate::pool_faults::with_short_minute;
use crate::world::{Ran, eventually, put};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Launch,
    Exec,
    Sync,
    Sweep,
    Cancel,
    Down,
    /// A sweep on workers of its own, until it has ended.
    SweepPool,
    /// A pool's life: apply, launch, cancel and down.
    NamedPool,
}

const WORK: [Work; 8] = {
    use Work::*;
    [Launch, Exec, Sync, Sweep, Cancel, Down, SweepPool, NamedPool]
};
/// More than a pool's two workers run at once.
const MEMBERS: usize = 4;
const LINES: usize = 3000;
/// These may keep a job from starting, but change nothing for one that runs to its end.
const STORAGE_FAULTS: [Fault; 3] = [Fault::Unreadable, Fault::NoInodes, Fault::Purge];

struct Round<'a> {
    bench: &'a Arc<Bench>,
    name: String,
    fault: Option<(Fault, usize)>,
    struck: bool,
    /// Those that its commands have taken so far.
    steps: usize,
    /// Chooses between the two forms that some kinds of work have.
    is_even: bool,
}

impl Round<'_> {
    /// Runs the command under the fault, unless that has struck an earlier one of the round.
    fn suffer(&mut self, line: &str, more: &[&str]) -> Ran {
        let before = self.bench.proxy.passed.load(SeqCst);
        let due = self.fault.filter(|_| !self.struck);
        due.iter()
            .for_each(|(fault, steps)| self.bench.arm(*fault, steps.saturating_sub(self.steps)));
        let ran = self.bench.w.tow(line, more);
        self.steps += self.bench.proxy.passed.load(SeqCst) - before;
        self.struck |= due.is_some_and(|(fault, _)| self.bench.mend(fault));
        println!(
            "  exit {}: {}",
            ran.code,
            ran.stderr.lines().rev().take(3).collect::<Vec<_>>().join(" < ")
        );
        assert!(self.struck || ran.code == 0, "{ran:?}");
        assert!([0, 1, 100].contains(&ran.code) && !ran.stderr.contains("hit a bug"), "{ran:?}");
        ran
    }

    /// Whether the fault may rightly end a job.
    fn is_deadly(&self) -> bool {
        self.is(&[Fault::LoseNode, Fault::FullDiskThere]) || self.is(&STORAGE_FAULTS)
    }

    fn is(&self, faults: &[Fault]) -> bool {
        self.struck && self.fault.is_some_and(|(fault, _)| faults.contains(&fault))
    }

    /// Leaves a line in a ledger outside Towline's directories as it begins, and one as it ends.
    fn script(&self) -> String {
        let ledger = self.bench.site.home.join(&self.name).display().to_string();
        format!(
            "echo began$SKYPILOT_JOB_RANK >>{ledger}; seq {LINES} && echo ended$SKYPILOT_JOB_RANK >>{ledger}"
        )
    }

    fn count(&self, word: &str) -> usize {
        let ledger = fs::read_to_string(self.bench.site.home.join(&self.name)).unwrap_or_default();
        ledger.lines().filter(|line| *line == word).count()
    }

    fn is_whole(&self, log: &Ran, complete: bool) {
        if self.is(&[Fault::FullDiskThere, Fault::Unreadable, Fault::NoInodes])
            && log.stdout.contains("output was lost here")
        {
            return;
        }
        let numbers: Vec<_> =
            log.lines().into_iter().filter_map(|line| line.parse::<usize>().ok()).collect();
        let sound = &numbers[..numbers.len().saturating_sub(usize::from(!complete))];
        assert!(
            sound.iter().copied().eq(1..=if complete { LINES } else { sound.len() }),
            "{} lines: {}",
            numbers.len(),
            log.stderr
        );
    }

    /// The round's job on `allocation` ran at most once, and is recorded as it went.
    fn check_job(&self, allocation: &str, ran: &Ran) {
        let w = &self.bench.w;
        self.is_whole(ran, ran.code == 0);
        let own = || {
            let queue = w.tow(&format!("queue {allocation} -o json"), &[]).stdout;
            let all = serde_json::from_str::<serde_json::Value>(&queue).unwrap_or_default()
                [allocation]
                .clone();
            all.as_array().into_iter().flatten().find(|job| job["job_name"] == self.name).cloned()
        };
        eventually(|| own().is_none_or(|job| job["end_at"].is_i64()));
        let (began, ended) = (self.count("began"), self.count("ended"));
        assert!(began <= 1, "it ran twice");
        let succeeded = own().is_some_and(|job| job["status"] == "SUCCEEDED");
        assert!(
            succeeded || ended == 0 || !self.is(&STORAGE_FAULTS),
            "it was misreported: {:?}",
            own()
        );
        match own().filter(|job| job["status"] == "SUCCEEDED") {
            Some(job) => {
                assert_eq!(ended, 1);
                self.is_whole(
                    &w.ok(&format!("logs {allocation} {} --tail 0", job["job_id"])),
                    true,
                );
            }
            None => assert!(
                ran.code != 0 && (began == 0 || self.is_deadly()),
                "a job was lost: {:?}",
                own()
            ),
        }
    }

    /// With a lock that shows a second start, and slow enough for faults to meet it. Its files are links, which
    /// lead nowhere while storage cannot be read; so only the word that one is absent counts.
    fn member_script(&self) -> String {
        let ledger = self.bench.site.home.join(&self.name).display().to_string();
        format!(
            "exec 9>{ledger}-$SKYPILOT_JOB_RANK; flock -n 9 || echo overlap >>{ledger}
            ! LC_ALL=C cat data 2>&1 | grep -q 'No such file' || echo no code >>{ledger}; sleep 0.3; {}",
            self.script()
        )
    }

    /// Each job of the round's sweep ran once but for its counted recoveries, and is recorded as it went.
    fn check_sweep(&self, size: usize, ran: &Ran) {
        let (w, name) = (&self.bench.w, &self.name);
        eventually(|| jobs(w, name).iter().all(|job| job["end_at"].is_i64()));
        let all = jobs(w, name);
        assert!(all.len() == size || (all.is_empty() && ran.code != 0));
        assert_eq!(self.count("no data"), 0, "it ran on the wrong files");
        for rank in 0..size {
            let (began, job) = (self.count(&format!("began{rank}")), all.get(rank));
            let recoveries =
                job.and_then(|job| job["recovery_count"].as_u64()).unwrap_or(0) as usize;
            assert!(
                began <= 1 + recoveries && (recoveries == 0 || self.is_deadly()),
                "it ran twice"
            );
            match job.filter(|job| job["status"] == "SUCCEEDED") {
                Some(job) if began == 1 => {
                    self.is_whole(&w.ok(&format!("jobs logs {} --tail 0", job["job_id"])), true)
                }
                Some(_) => assert!(self.count(&format!("ended{rank}")) > 0),
                None if self.is(&STORAGE_FAULTS) => assert_eq!(
                    self.count(&format!("ended{rank}")),
                    0,
                    "it was misreported: {job:?}"
                ),
                None => assert!(
                    self.is_deadly() || (ran.code != 0 && began == 0),
                    "a job was lost: {job:?}"
                ),
            }
        }
    }

    /// Launches the round's members, and follows them to their end.
    fn run_members(&mut self, flags: &str) {
        let line = format!("jobs launch -y -d -n {} --num-jobs {MEMBERS} {flags}", self.name);
        let ran = self.suffer(&line, &[&self.member_script()]);
        if ran.code == 0 {
            self.suffer(&format!("jobs wait {}", ran.stdout.trim()), &[]);
        }
        self.check_sweep(MEMBERS, &ran);
        assert_eq!(self.count("overlap"), 0, "it ran in two places at once");
        // A worker checks its copy of the files only as it starts.
        assert!(
            self.count("no code") == 0 || self.is(&[Fault::Purge]),
            "it ran on the wrong files"
        );
    }

    /// Gives a pool members that wait for the test, and cancels them while one runs and one is queued.
    fn cancel_members(&mut self, flags: &str) {
        let (w, name) = (&self.bench.w, format!("held{}", self.name));
        let lock = self.bench.site.home.join(&name).display().to_string();
        let script = format!("exec flock -s {lock} sleep 600");
        if self
            .suffer(&format!("jobs launch -y -d -n {name} --num-jobs 3 {flags}"), &[&script])
            .code
            != 0
            && jobs(w, &name).is_empty()
        {
            return;
        }
        let is_free = || {
            fs::File::open(&lock).is_ok_and(|file| file.try_lock().is_ok())
                || !fs::exists(&lock).unwrap()
        };
        let have_ended = || jobs(w, &name).iter().all(|job| job["end_at"].is_i64());
        eventually(|| !is_free() || have_ended());
        let line = format!("jobs cancel -y {name}");
        if self.suffer(&line, &[]).code == 0 {
            assert!(have_ended() && is_free(), "it was said to be cancelled");
        }
        eventually(|| w.tow(&line, &[]).code == 0 && have_ended() && is_free());
    }

    fn run_named_pool(&mut self) {
        let (w, site, name) = (&self.bench.w, &self.bench.site, self.name.clone());
        let is_listed = || w.json("jobs pool status").to_string().contains(&format!("\"{name}\""));
        w.write("pool.yaml", "pool: {workers: 2}\nworkdir: .");
        let apply = format!("jobs pool apply -y -p {name} pool.yaml");
        if self.suffer(&apply, &[]).code != 0 {
            assert!(!site.squeue("%j").contains(&name) || is_listed(), "it was forgotten");
            eventually(|| w.tow(&apply, &[]).code == 0);
        }
        self.run_members(&format!("-p {name}"));
        self.cancel_members(&format!("-p {name}"));
        let down = format!("jobs pool down -y {name}");
        if self.suffer(&down, &[]).code == 0 {
            assert!(!site.squeue("%j").contains(&name), "it was said to be taken down");
        }
        eventually(|| !is_listed() || w.tow(&down, &[]).code == 0);
    }

    fn run(&mut self, work: Work) {
        let (w, site, name) = (&self.bench.w, &self.bench.site, self.name.clone());
        if matches!(work, Work::Exec | Work::Sync | Work::Cancel) {
            eventually(|| {
                w.tow("launch -y -c dev", &[]).code == 0 && w.tow("exec dev true", &[]).code == 0
            });
        }
        match work {
            Work::Launch => {
                let ran = self.suffer(
                    &format!("launch -y -c {name} -n {name} --workdir ."),
                    &[&self.script()],
                );
                self.check_job(&name, &ran);
            }
            Work::Exec => {
                let ran = self.suffer(&format!("exec dev -n {name}"), &[&self.script()]);
                self.check_job("dev", &ran);
            }
            Work::Sync => {
                (0..20).for_each(|file| w.write(&format!("files/{file}"), name.repeat(file * 100)));
                let code = self.suffer("sync dev --workdir .", &[]).code;
                let there = w.workdir("dev").join("files");
                // A purge may take what has just arrived, but must leave no older version for it.
                let is_stale = |file: usize| {
                    fs::read_to_string(there.join(file.to_string()))
                        .is_ok_and(|text| text != name.repeat(file * 100))
                };
                assert!(code != 0 || !(0..20).any(is_stale));
                if code != 0 || self.is(&[Fault::Purge]) {
                    w.ok("sync dev --workdir .");
                }
                assert!(
                    (0..20).all(|file| fs::read_to_string(there.join(file.to_string())).unwrap()
                        == name.repeat(file * 100))
                );
            }
            Work::Sweep => {
                let ran = self.suffer(
                    &format!("jobs launch -y -d -n {name} --num-jobs 3 --workdir ."),
                    &[&format!(
                        "[ -e data ] || echo no data >>{}; {}",
                        site.home.join(&name).display(),
                        self.script()
                    )],
                );
                self.check_sweep(3, &ran);
            }
            Work::Cancel => {
                w.ok("exec dev -d sleep 600");
                w.ok(&format!("jobs launch -y -d -n {name} sleep 600"));
                let managed = self.is_even;
                let lines = ["cancel -ay dev".to_string(), format!("jobs cancel -y {name}")];
                let has_ended = [
                    &(|| !["PENDING", "RUNNING"].contains(&w.states("dev").pop().unwrap().as_str()))
                        as &dyn Fn() -> bool,
                    &|| !site.squeue("%j").contains(&name),
                ];
                if self.suffer(&lines[usize::from(managed)], &[]).code == 0 {
                    assert!(has_ended[usize::from(managed)](), "it was said to be cancelled");
                }
                eventually(|| {
                    lines.iter().all(|line| w.tow(line, &[]).code == 0)
                        && has_ended.iter().all(|ended| ended())
                });
            }
            Work::Down => {
                eventually(|| w.tow(&format!("launch -y -c {name}"), &[]).code == 0);
                if self.suffer(&format!("down -y {name}"), &[]).code == 0 {
                    assert!(!site.squeue("%j").contains(&name), "it was said to be released");
                }
            }
            Work::SweepPool => with_short_minute(site, || {
                match self.is_even {
                    true => self.run_members("--workers 2 --workdir ."),
                    false => self.cancel_members("--workers 2"),
                }
                // Nobody has to take these workers down.
                eventually(|| !site.squeue("%j").contains(&name));
            }),
            Work::NamedPool => with_short_minute(site, || self.run_named_pool()),
        }
        // Whatever Slurm holds for us is known, and can be given back.
        eventually(|| {
            let (status, managed) =
                (w.json("status").to_string(), w.ok("jobs queue --skip-finished").stdout);
            site.squeue("%j").lines().all(|job| {
                status.contains(job) || (job.starts_with(&name) && managed.contains(&name))
            })
        });
        if w.json("status").to_string().contains(&format!("\"{name}\"")) {
            w.ok(&format!("down -y {name}"));
        }
        eventually(|| !site.squeue("%j").contains(&name));
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn nothing_is_lost_leaked_or_run_twice() {
    let (wanted, mut seed) = (setting("TOW_TEST_FAULTS", 30), setting("TOW_TEST_SEED", 1));
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % below
    };
    let only = std::env::var("TOW_TEST_FAULT").unwrap_or_default();
    let only_work = std::env::var("TOW_TEST_WORK").ok();
    let is_chosen = |work: &Work| match &only_work {
        Some(word) => format!("{work:?}").contains(word),
        None => !matches!(work, Work::SweepPool | Work::NamedPool),
    };
    let kinds = Vec::from_iter(WORK.into_iter().filter(is_chosen));
    let submitting = [Work::Launch, Work::Sweep, Work::SweepPool, Work::NamedPool];
    let submitting = Vec::from_iter(submitting.into_iter().filter(|work| kinds.contains(work)));
    let bench = Arc::new(Bench::new());
    bench.w.write("data", "sent");
    let mut number = 0;
    let mut play = |work: Work, fault, parity| {
        number += 1;
        println!("round {number}: {work:?} under {fault:?}");
        put(&bench.site.local("home/round"), "");
        let mut round = Round {
            bench: &bench,
            name: format!("r{number}x"),
            fault,
            struck: false,
            steps: 0,
            is_even: parity == 0,
        };
        let began = Instant::now();
        round.run(work);
        println!("  {} steps in {:.1?}", round.steps, began.elapsed());
        (round.steps, round.struck)
    };
    // The first round also connects, which takes steps that the others do not.
    play(Work::Exec, None, 0);
    let steps: BTreeMap<_, _> = kinds.iter().map(|work| (*work, play(*work, None, 0).0)).collect();
    let (mut struck, offset) = (BTreeMap::<String, u64>::new(), random(FAULTS.len()));
    for fault in FAULTS
        .into_iter()
        .cycle()
        .skip(offset)
        .filter(|fault| bench.can_inflict(*fault) && format!("{fault:?}").contains(&only))
    {
        let work = match fault {
            Fault::CutAfterSbatch if submitting.is_empty() => continue,
            Fault::CutAfterSbatch => submitting[random(submitting.len())],
            _ => kinds[random(kinds.len())],
        };
        let step = if fault == Fault::CutAfterSbatch { 0 } else { random(steps[&work]) };
        *struck.entry(format!("{fault:?}")).or_default() +=
            u64::from(play(work, Some((fault, step)), random(2)).1);
        if struck.values().sum::<u64>() >= wanted {
            break;
        }
    }
    println!("struck: {struck:?}");
    bench.w.ok("down -ay");
    assert_eq!(bench.site.squeue("%j"), "");
}
