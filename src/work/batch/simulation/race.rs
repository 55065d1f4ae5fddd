//! Histories of a race. The entries' turns, the stored record and its choice are the real ones.

use std::sync::Mutex;

use futures_util::FutureExt;

use super::{Flaw, History, STEPS, Simulated, Stage};
use crate::base::error::{Error, Result};
use crate::base::locked;
use crate::site::cluster::{Order, Purpose, Submission};
use crate::store::{Prize, RaceEntry, RaceRecord, SiteKey};
use crate::work::batch::race::{Judge, Progress, turn};
use crate::work::batch::{Job, State, Wish};

const ENTRIES: usize = 3;

struct Daemon {
    cluster: Simulated,
    stored: Mutex<RaceRecord>,
    /// Its choice is lost when it is killed.
    is_forgetful: bool,
}

struct Lane<'a>(&'a Daemon, usize);

impl Daemon {
    fn change(&self, change: impl FnOnce(&mut RaceRecord)) -> Result<()> {
        if self.cluster.world().is_dead {
            return Err(Error::new("killed"));
        }
        change(&mut locked(&self.stored));
        Ok(())
    }

    fn take_turn(&self, index: usize) {
        let entry = locked(&self.stored).entries[index].clone();
        let submission =
            Submission { tag: entry.tag, dir: String::new(), purpose: Purpose::Managed };
        let mut job = Job::new(submission.clone(), entry.slurm_id, Wish::Run);
        if entry.submitted_at.is_none() {
            job.state = State::Intended;
        }
        let order = Order {
            submission: &submission,
            prepare: "",
            arguments: &entry.arguments,
            typed_in: None,
        };
        let progress = turn(&self.cluster, job, &order, &Lane(self, index))
            .now_or_never()
            .expect("nothing simulated waits");
        if let Ok(Progress::Won | Progress::Out(_)) = progress {
            let _ = self.change(|race| race.entries[index].is_done = true);
        }
    }

    /// A turn of an entry, a cancellation, or some time in which no daemon runs.
    fn step(&self, takes_commands: bool) {
        let mut world = self.cluster.world();
        let (command, entry) = (world.dice.below(40), world.dice.below(ENTRIES as u32) as usize);
        if std::mem::take(&mut world.is_dead) && self.is_forgetful {
            locked(&self.stored).chosen = None;
        }
        let ticks = if takes_commands && command < 6 { 12 } else { 1 };
        (0..ticks).for_each(|_| world.tick());
        drop(world);
        let mut race = locked(&self.stored);
        match command {
            6 if takes_commands => race.is_called_off |= race.chosen.is_none(),
            7 if takes_commands => race.entries[entry].is_overdue |= race.chosen.is_none(),
            _ if race.entries[entry].is_done => {}
            _ => {
                drop(race);
                self.take_turn(entry);
            }
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        let (world, race) = (self.cluster.world(), locked(&self.stored));
        let winner = race.chosen.filter(|_| race.is_awarded).map(|entry| &race.entries[entry].tag);
        if world.members.iter().filter(|job| job.has_begun).count() > 1 {
            return Err("it ran twice");
        }
        for job in &world.members {
            let entry =
                race.entries.iter().find(|entry| entry.tag == job.tag).expect("it is an entry");
            if job.has_begun && winner != Some(&job.tag) {
                return Err("it ran where its owner does not look");
            } else if job.was_killed {
                return Err("work that had begun was cancelled unasked");
            } else if entry.is_done && winner != Some(&job.tag) && world.can_work(job) {
                return Err("Slurm has a job that nobody follows");
            } else if entry.is_done
                && winner == Some(&job.tag)
                && matches!(job.stage, Stage::Queued(_))
                && !job.has_begun
            {
                return Err("the winner was left on hold");
            }
        }
        Ok(())
    }
}

impl Judge for Lane<'_> {
    fn has_lost(&self) -> bool {
        locked(&self.0.stored).has_lost(self.1)
    }

    fn is_chosen(&self) -> bool {
        !self.has_lost() && locked(&self.0.stored).chosen.is_some()
    }

    fn choose(&self) -> Result<()> {
        self.0.change(|race| race.choose(self.1))
    }

    fn store(&self, job: &Job) -> Result<()> {
        self.0.change(|race| {
            (race.entries[self.1].submitted_at, race.entries[self.1].slurm_id) =
                (Some(0), job.id.clone())
        })
    }

    async fn award(&self) -> Result<Option<String>> {
        self.0.change(|race| race.is_awarded = true).map(|()| Some(String::new()))
    }
}

fn history(seed: u64, flaw: Option<Flaw>, is_forgetful: bool) -> History {
    let entry = |index| {
        let site = SiteKey { name: String::new(), file: Default::default() };
        RaceEntry::new(
            site,
            (format!("entry-{index}"), String::new()),
            String::new(),
            vec![format!("{index}")],
            None,
        )
    };
    let race = RaceRecord::new(String::new(), Prize::Managed(0), (0..ENTRIES).map(entry).collect());
    let daemon = Daemon { cluster: Simulated::new(seed, flaw), stored: race.into(), is_forgetful };
    daemon.cluster.world().is_race = true;
    let mut outcome = (0..STEPS).try_for_each(|_| {
        daemon.step(true);
        daemon.check()
    });
    // Once the faults stop, every entry must be done with.
    daemon.cluster.world().faults = 0;
    for patience in (0..500).rev() {
        if outcome.is_err() || locked(&daemon.stored).entries.iter().all(|entry| entry.is_done) {
            break;
        }
        daemon.step(false);
        outcome = if patience == 0 { Err("it never ended") } else { daemon.check() };
    }
    (outcome, std::mem::take(&mut daemon.cluster.world().trace))
}

#[test]
fn a_race_runs_its_task_once_in_every_history_and_each_safeguard_is_missed() {
    super::holds_with(
        |seed, flaw| history(seed, flaw, false),
        &[Flaw::SilenceIsTakenForAnEnd, Flaw::NoVoidFile],
    );
    assert!((0..super::HISTORIES).any(|seed| history(seed, None, true).0.is_err()));
}
