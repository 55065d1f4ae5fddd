//! Seeded histories of commands and faults, with the guarantees checked after each step.
//!
//! The batch layer is the real one. Here `Daemon` stands for a site's watcher with its arrays: it stores what
//! that stores, and calls what that calls. `allocation/simulation` has the other owner.
//! `TOW_TEST_SEED=N cargo test --lib simulation` replays one history of each.

mod cluster;
mod race;

use futures_util::FutureExt;

pub use self::cluster::{Flaw, Member, Simulated, Stage};
use super::{Job, Listing, State, Submitted, Wish};
use crate::base::error::{Error, Result};
use crate::site::cluster::{Order, Purpose, Submission};

const HISTORIES: u64 = 10_000;
const STEPS: usize = 30;

/// SplitMix64, so that a seed means the same in every build.
#[derive(Default)]
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn below(&mut self, limit: u32) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % u64::from(limit)) as u32
    }
}

/// What the database has of one piece of work.
#[derive(Debug, Clone, Default)]
struct Work {
    /// Its submission's tag, its index there, and Slurm's id.
    slot: Option<(String, Option<u32>, Option<String>)>,
    is_cancelled: bool,
    is_leaving: bool,
    is_done: bool,
}

struct Daemon {
    cluster: Simulated,
    works: Vec<Work>,
    submissions: u32,
}

impl Work {
    fn job(&self, member: usize, wish: Wish) -> Option<Job> {
        let (tag, index, id) = self.slot.clone().filter(|_| !self.is_done)?;
        let submission = Submission { tag, dir: String::new(), purpose: Purpose::Managed };
        Some(Job { index, key: (member as u32, 0, 0), ..Job::new(submission, id, wish) })
    }
}

/// Stores what the jobs say, unless the daemon has been killed.
fn store(cluster: &Simulated, works: &mut [Work], jobs: &[Job]) -> Result<()> {
    if cluster.world().is_dead {
        return Err(Error::new("killed"));
    }
    for job in jobs {
        let work = &mut works[job.key.0 as usize];
        work.slot = (!job.may_start_anew())
            .then(|| (job.submission.tag.clone(), job.index, job.id.clone()));
        work.is_done = matches!(job.state, State::Ended(_)) && !job.may_start_anew();
        work.is_leaving &= work.slot.is_some() && job.wish != Wish::Run;
    }
    Ok(())
}

impl Daemon {
    fn jobs(&self, wish: impl Fn(&Work) -> Option<Wish>) -> Vec<Job> {
        self.works
            .iter()
            .enumerate()
            .filter_map(|(member, work)| work.job(member, wish(work)?))
            .collect()
    }

    async fn round(&mut self) -> Result<()> {
        let mut jobs = self.jobs(|work| match work {
            Work { is_cancelled: true, .. } => Some(Wish::End),
            _ => (!work.is_leaving).then_some(Wish::Run),
        });
        let mut listing = Listing::of(
            &self.cluster,
            &jobs.iter().map(|job| job.submission.tag.clone()).collect(),
        )
        .await?;
        for job in &mut jobs {
            let _ = listing.locate(&self.cluster, job).await;
        }
        store(&self.cluster, &mut self.works, &jobs)?;
        super::tend(&self.cluster, &mut jobs).await?;

        let mut jobs =
            self.jobs(|work| (work.is_leaving && !work.is_cancelled).then_some(Wish::Withdraw));
        let _ = super::withdraw(&self.cluster, &mut jobs).await;
        store(&self.cluster, &mut self.works, &jobs)?;
        self.submit().await
    }

    /// Submits all that is due as one array.
    async fn submit(&mut self) -> Result<()> {
        let unplaced = |work: &Work| work.slot.is_none() && !work.is_done;
        self.works
            .iter_mut()
            .filter(|work| unplaced(work))
            .for_each(|work| work.is_done = work.is_cancelled);
        let due: Vec<_> =
            (0..self.works.len()).filter(|member| unplaced(&self.works[*member])).collect();
        self.submissions += 1;
        let slot =
            |index| Some((self.submissions.to_string(), (due.len() > 1).then_some(index), None));
        let each = due.iter().zip(0..).map(|(member, index)| {
            Work { slot: slot(index), ..Work::default() }.job(*member, Wish::Run)
        });
        let mut jobs: Vec<_> = each.flatten().collect();
        let Some(submission) = jobs.first().map(|job| job.submission.clone()) else {
            return Ok(());
        };
        let arguments: Vec<_> = due.iter().map(usize::to_string).collect();
        let order =
            Order { submission: &submission, prepare: "", arguments: &arguments, typed_in: None };
        match super::submit(&self.cluster, &order, &mut jobs, |jobs| {
            store(&self.cluster, &mut self.works, jobs)
        })
        .await?
        {
            Submitted::Perhaps(error) => Err(error),
            _ => store(&self.cluster, &mut self.works, &jobs),
        }
    }

    /// A command, or a round of a daemon that may just have been started again.
    fn step(&mut self, takes_commands: bool) {
        let mut world = self.cluster.world();
        let (command, chosen) = (world.dice.below(10), world.dice.below(4) as usize);
        world.is_dead = false;
        world.tick();
        drop(world);
        match (command, self.works.get_mut(chosen)) {
            (0..4, None) if takes_commands => self.works.push(Work::default()),
            (0, Some(work)) if takes_commands && chosen % 2 == 0 => work.is_cancelled = true,
            (1..3, Some(work)) if takes_commands => work.is_leaving = work.slot.is_some(),
            _ => drop(self.round().now_or_never().expect("nothing simulated waits")),
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        let world = self.cluster.world();
        for (work, member) in self.works.iter().zip(0..) {
            let own = || world.members.iter().filter(move |job| job.key.0 == member);
            if own().filter(|job| job.has_begun).count() > 1 {
                return Err("it ran twice");
            }
            let is_followed = |tag: &String| {
                !work.is_done && work.slot.as_ref().is_some_and(|slot| slot.0 == *tag)
            };
            if own().any(|job| world.can_work(job) && !is_followed(&job.tag)) {
                return Err("Slurm has a job that nobody follows");
            }
            if !work.is_cancelled && own().any(|job| job.was_killed) {
                return Err("work that had begun was cancelled unasked");
            }
        }
        Ok(())
    }
}

fn live(seed: u64, flaw: Option<Flaw>) -> History {
    let mut daemon =
        Daemon { cluster: Simulated::new(seed, flaw), works: Vec::new(), submissions: 0 };
    let mut outcome = (0..STEPS).try_for_each(|_| {
        daemon.step(true);
        daemon.check()
    });
    // Once the faults stop, everything must come to an end.
    daemon.cluster.world().faults = 0;
    for patience in (0..200).rev() {
        if outcome.is_err() || daemon.works.iter().all(|work| work.is_done) {
            break;
        }
        daemon.step(false);
        outcome = if patience == 0 { Err("it never ended") } else { daemon.check() };
    }
    (outcome, std::mem::take(&mut daemon.cluster.world().trace))
}

/// The first guarantee that a history broke, and its calls and faults.
pub type History = (Result<(), &'static str>, Vec<&'static str>);

/// Checks that no history breaks a guarantee, that a seed replays exactly, and that each flaw would be found.
pub fn holds_always(live: fn(u64, Option<Flaw>) -> History) {
    holds_with(
        live,
        &[Flaw::SilenceIsTakenForAnEnd, Flaw::NoVoidFile, Flaw::UnreadableIsTakenForEmpty],
    );
}

fn holds_with(live: fn(u64, Option<Flaw>) -> History, flaws: &[Flaw]) {
    let only = std::env::var("TOW_TEST_SEED").ok().map(|seed| seed.parse().unwrap());
    for seed in only.map_or(0..HISTORIES, |seed| seed..seed + 1) {
        let (outcome, trace) = live(seed, None);
        assert_eq!(outcome, Ok(()), "seed {seed}: {}", trace.join(", "));
    }
    for seed in 0..100 {
        assert_eq!(live(seed, None), live(seed, None));
    }
    assert_ne!(live(1, None), live(4, None));
    for flaw in flaws.iter().copied() {
        assert!((0..HISTORIES).any(|seed| live(seed, Some(flaw)).0.is_err()), "{flaw:?}");
    }
}

#[test]
fn the_guarantees_hold_in_every_history_and_each_safeguard_is_missed() {
    holds_always(live);
}
