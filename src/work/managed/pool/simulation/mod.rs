//! Seeded histories of a pool on one site, with the guarantees checked after each step.
//!
//! The daemon's decisions are the real ones, which `daemon` calls in the order of `tend.rs` and `sizing.rs`. The workers are not: `workers`
//! is a model of their shell, on the Slurm and the storage of `cluster`. Only the fault suite runs the shell itself.
//! `TOW_TEST_SEED=N cargo test --lib pool::simulation` replays one history, and `TOW_TEST_HISTORIES=N` runs that many.

mod cluster;
mod daemon;
mod workers;

use self::cluster::{Cluster, NODES};
use self::daemon::Daemon;
use crate::model::state::{ManagedState, Reason};
use crate::model::task::PoolSize;
use crate::store::RunRecord;
use crate::work::batch::simulation::{Dice, History};

const HISTORIES: u64 = 600;
/// The steps with commands and faults, and the most that it may then take to come to rest.
const STEPS: usize = 400;
const PATIENCE: usize = 20_000;
/// Those for which it must then stay at rest.
const REST: usize = 60;

/// A safeguard that is taken out.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Flaw {
    NoFence,
    TakeoverDoesNotWait,
    ListIsReadBeforeJournal,
    CutLineHidesTheNext,
    CutWordCounts,
    OnePollIsTrusted,
    SetbacksAreForgotten,
    QueueIsNotCleared,
}

struct World {
    cluster: Cluster,
    daemon: Daemon,
    /// Of a hundred steps, how many are commands or faults.
    trouble: u32,
}

impl World {
    fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let mut dice = Dice::new(seed);
        let (is_named, most) = (dice.below(2) == 0, 1 + dice.below(3));
        let size = match is_named {
            true => PoolSize {
                least: dice.below(most + 1),
                most,
                threshold: 0,
                up_delay: 10,
                down_delay: 20,
            },
            false => PoolSize::of_sweep(most),
        };
        let mut daemon = Daemon::new(is_named, size);
        daemon.launch(2 + dice.below(14));
        let trouble = [2, 5, 12][dice.below(3) as usize];
        Self { cluster: Cluster::new(dice, flaw), daemon, trouble }
    }

    fn step(&mut self) {
        let Self { cluster, daemon, trouble } = self;
        match cluster.dice.below(100) {
            roll if roll < *trouble => match cluster.dice.below(2) {
                0 => daemon.command(cluster),
                _ => cluster.fault(),
            },
            ..20 => cluster.schedule(),
            20..32 => cluster.tick(),
            32..60 => daemon.step(cluster),
            _ => cluster.work(),
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        self.cluster.broken.map_or(Ok(()), Err)?;
        let is_closed = |member: u32, attempt| {
            let run = &self.daemon.members[member as usize];
            run.attempt > attempt || run.state.is_final()
        };
        // Of a node that Slurm has given up, the daemon takes Slurm's word, as it does for any managed job.
        match self
            .cluster
            .running()
            .any(|own| own.is_in_slurm && is_closed(own.member, own.attempt))
        {
            true => Err("it was said to have ended, and runs"),
            false => Ok(()),
        }
    }

    fn is_at_rest(&self) -> bool {
        let Self { cluster, daemon, .. } = self;
        let is_kept = |run: &RunRecord| !daemon.is_down && run.job < daemon.size.least;
        let is_settled = |run: &RunRecord| match is_kept(run) {
            true => run.state == ManagedState::Running || run.is_broken(),
            false => run.state.is_final(),
        };
        daemon.members.iter().all(|run| run.state.is_final())
            && daemon.workers.iter().all(is_settled)
            && cluster.live_workers().all(|number| is_kept(&daemon.workers[number as usize - 1]))
    }

    /// Whether a member's end is what happened, and had a cause.
    fn check_end(&self, run: &RunRecord) -> Result<(), &'static str> {
        use ManagedState::*;
        let Self { cluster, daemon, .. } = self;
        let own = || {
            cluster.ledger.iter().filter(|own| (own.member, own.attempt) == (run.job, run.attempt))
        };
        if own().count() as u32 > 1 + run.recoveries {
            return Err("a recovery was not counted");
        }
        let is_right = match run.state {
            Succeeded => own().any(|own| own.has_succeeded),
            _ if own().any(|own| own.has_succeeded && own.is_in_slurm) => false,
            Cancelled => daemon.ever_cancelled.contains(&run.job) || cluster.was_cancelled_by_hand,
            Failed if run.reason == Some(Reason::Exit) => cluster.bad_node.is_some(),
            Failed => cluster
                .trace
                .iter()
                .any(|word| ["time limit", "node lost", "partition", "kill"].contains(word)),
            FailedSetup => cluster.broken_setup.contains(&true),
            FailedNoResource => daemon.is_down || daemon.was_refused,
            _ => cluster.was_purged || daemon.has_given_up,
        };
        if is_right { Ok(()) } else { Err("it was lost or misreported") }
    }

    fn live(&mut self) -> Result<(), &'static str> {
        for _ in 0..STEPS {
            self.step();
            self.check()?;
        }
        // A bad node and a broken setup stay as they are.
        self.trouble = 0;
        self.cluster.calm_down();
        let (submitted, mut rested) = (self.cluster.jobs.len(), 0);
        for _ in 0..PATIENCE {
            rested = if self.is_at_rest() { rested + 1 } else { 0 };
            if rested == REST {
                return self.daemon.members.iter().try_for_each(|run| self.check_end(run));
            }
            // A sweep's worker that is no longer needed must not have to start to find that out.
            self.cluster.is_full =
                !self.daemon.is_named && self.daemon.members.iter().all(|run| run.state.is_final());
            self.step();
            self.check()?;
            if self.cluster.jobs.len() > submitted + 5 * NODES * self.daemon.workers.len() {
                return Err("workers are started for ever");
            }
        }
        match self.daemon.members.iter().all(|run| run.state.is_final()) {
            true => Err("a worker is left without work"),
            false => Err("a member never ended"),
        }
    }
}

fn live(seed: u64, flaw: Option<Flaw>) -> History {
    let mut world = World::new(seed, flaw);
    (world.live(), world.cluster.trace)
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

#[test]
fn the_guarantees_hold_in_every_history() {
    let all = 0..setting("TOW_TEST_HISTORIES").unwrap_or(HISTORIES);
    for seed in setting("TOW_TEST_SEED").map_or(all, |seed| seed..seed + 1) {
        let (outcome, trace) = live(seed, None);
        assert_eq!(outcome, Ok(()), "seed {seed}: {}", trace.join(", "));
    }
    for seed in 0..10 {
        assert_eq!(live(seed, None), live(seed, None));
    }
    assert_ne!(live(1, None), live(4, None));
}

#[test]
fn each_safeguard_is_missed() {
    use Flaw::*;
    // Some are rare, so the search begins at a seed that has shown it. After a change to the model, it prints new ones.
    for (flaw, first, harm) in [
        (NoFence, 0, "it ran in two places at once"),
        (TakeoverDoesNotWait, 0, "it ran in two places at once"),
        (ListIsReadBeforeJournal, 0, "it started after the daemon had closed it"),
        (CutLineHidesTheNext, 0, "it ran again after a success"),
        (CutWordCounts, 0, "it was lost or misreported"),
        (OnePollIsTrusted, 297, "it was said to have ended, and runs"),
        (SetbacksAreForgotten, 11, "workers are started for ever"),
        (QueueIsNotCleared, 3860, "a worker is left without work"),
    ] {
        let shows =
            |seed: &u64| live(*seed, Some(flaw)).0 == Err(harm) && live(*seed, None).0.is_ok();
        let seed = (first..first + 20_000).find(shows);
        println!("{flaw:?}: {seed:?}");
        assert!(seed.is_some(), "{flaw:?} does no harm");
    }
}
