//! Runs a stored race, for an allocation or a managed job. `batch::race` decides each step.
//!
//! Each entry has a loop of its own, so that a silent site holds up no other. One more loop follows the `Owner`, which
//! may call the race off, and tells it the news.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::sync::watch;

use crate::base::caller::Caller;
use crate::base::error::{Result, catching_bugs};
use crate::base::{text, timing};
use crate::model::plan::Start;
use crate::model::slurm::reason;
use crate::site::cluster::{Order, Purpose, Submission};
use crate::store::{Prize, RaceRecord};
use crate::work::batch::race::{self, Judge, Progress};
use crate::work::batch::{Job, State, Wish};
use crate::work::placement::Choice;
use crate::work::services::Services;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Run,
    /// Nothing is to be submitted yet.
    Wait,
    End,
}

/// What the race is run for. Each call is safe to repeat.
pub trait Owner: Send + Sync + 'static {
    /// With the surroundings of the latest command.
    fn caller(&self) -> Caller;

    fn intent(&self) -> Result<Intent>;

    /// Where it is queued, and why. `is_explained` once Slurm has looked at every entry.
    fn tell(&self, news: &str, is_explained: bool) -> impl Future<Output = Result<()>> + Send;

    /// Takes the entry's job over. False if it no longer wants one.
    fn award(&self, race: &RaceRecord, entry: usize) -> impl Future<Output = Result<bool>> + Send;

    /// Shell text that runs in the winner's directory before it may start.
    fn before_grant(&self) -> String;

    /// No entry will run. There is a `cause` unless that was its own wish.
    fn give_up(&self, cause: Option<&str>) -> impl Future<Output = Result<()>> + Send;

    /// Shell text that removes what a loser has on its site.
    fn tidy(&self, race: &RaceRecord, entry: usize) -> Result<String>;
}

/// Whether a choice is sure enough of a start to be worth a place in a queue.
pub fn is_worth_entering(choice: &Choice) -> bool {
    choice.start <= Start::Queued && !choice.candidate.is_last_resort
}

/// Whether a launch races. If it was asked to and cannot, `why_not` is told.
pub fn decide(
    is_asked: bool,
    is_set: Option<bool>,
    why_not: Option<&str>,
    caller: &Caller,
) -> bool {
    caller.warn_all(
        why_not.filter(|_| is_asked).map(|why| format!("--race changes nothing, since {why}")),
    );
    why_not.is_none() && (is_asked || is_set == Some(true))
}

struct Race<O> {
    services: Arc<Services>,
    record: watch::Sender<RaceRecord>,
    owner: O,
}

/// The race as one of its entries sees it.
struct EntryJudge<'a, O> {
    race: &'a Race<O>,
    entry: usize,
}

impl Services {
    /// Runs a stored race to its end, in the background.
    pub fn run_race(self: &Arc<Self>, record: RaceRecord, owner: impl Owner) {
        let race = Race { services: self.clone(), record: watch::Sender::new(record), owner };
        tokio::spawn(async move {
            let record = race.record.borrow().clone();
            let mut claims = Vec::new();
            for name in record.entries.iter().flat_map(|entry| entry.dir.rsplit('/').take(2)) {
                claims.push(race.services.claims.for_use(name).await);
            }
            let entries = join_all((0..record.entries.len()).map(|entry| race.follow_entry(entry)));
            tokio::join!(entries, race.follow_owner());
            let _ = race.services.store.remove_race(&record.id);
        });
    }

    /// Waits until Slurm has each entry or has refused it, and says so.
    pub async fn announce_race(&self, name: &str, id: &str, caller: &Caller) -> Result<()> {
        let is_known = |race: &RaceRecord| {
            race.entries
                .iter()
                .all(|own| own.slurm_id.is_some() || own.news.is_some() || own.is_done)
        };
        let Some(race) = self.await_race(id, is_known, caller).await? else { return Ok(()) };
        let mut queued = Vec::new();
        for entry in &race.entries {
            match (&entry.slurm_id, &entry.news) {
                (Some(id), _) => queued.push(format!("{} as Slurm job {id}", entry.site.name)),
                (None, news) => {
                    caller.warn_all(news.iter().map(|why| format!("{}: {why}", entry.site.name)))
                }
            }
        }
        if !queued.is_empty() {
            caller.note(format!(
                "{name} is queued on {}. The daemon lets the first to get nodes run, so it must be running then.",
                text::list(queued)
            ));
        }
        Ok(())
    }

    /// Waits a little for the entries of a race that was called off to leave their queues.
    pub async fn await_end_of_race(&self, id: &str, caller: &Caller) -> Result<()> {
        let left = self.await_race(id, |_| false, caller).await?;
        let going = left.iter().flat_map(|race| &race.entries).filter(|entry| !entry.is_done);
        caller.warn_all(going.map(|entry| {
            format!("{} may still have it queued; it cannot run there, and the daemon cancels it as soon as it can", entry.site.name)
        }));
        Ok(())
    }

    /// `None` once the race is over.
    async fn await_race(
        &self,
        id: &str,
        holds: impl Fn(&RaceRecord) -> bool,
        caller: &Caller,
    ) -> Result<Option<RaceRecord>> {
        let began = Instant::now();
        loop {
            match self.store.race(id)? {
                Some(race) if !holds(&race) && began.elapsed() < timing::PATIENCE => {
                    caller.pause(timing::log_poll(began.elapsed())).await?
                }
                race => return Ok(race),
            }
        }
    }
}

impl<O: Owner> Race<O> {
    /// A change counts only once it is stored.
    fn change(&self, change: impl FnOnce(&mut RaceRecord)) -> Result<()> {
        let mut outcome = Ok(());
        self.record.send_if_modified(|record| {
            let mut next = record.clone();
            change(&mut next);
            if next == *record {
                return false;
            }
            outcome = self.services.store.save_race(&next).map(|()| *record = next);
            outcome.is_ok()
        });
        outcome
    }

    async fn follow_owner(&self) {
        let mut changes = self.record.subscribe();
        while !catching_bugs(self.consult_owner()).await.unwrap_or(false) {
            let _ = tokio::time::timeout(timing::RACE_OWNER_POLL, changes.changed()).await;
        }
    }

    /// Returns whether the owner has the outcome.
    async fn consult_owner(&self) -> Result<bool> {
        if self.record.borrow().chosen.is_none() && self.owner.intent()? == Intent::End {
            self.change(|race| race.is_called_off |= race.chosen.is_none())?;
        }
        let race = self.record.borrow().clone();
        let about = |entry: &crate::store::RaceEntry| {
            Some(format!("{}: {}", entry.site.name, entry.news.as_ref()?))
        };
        let news = Vec::from_iter(race.entries.iter().filter_map(about)).join("; ");
        if race.is_awarded {
            return Ok(true);
        } else if race.is_called_off {
            return self.owner.give_up(None).await.map(|()| true);
        } else if race.entries.iter().all(|entry| entry.is_done) {
            return self
                .owner
                .give_up(Some(&format!("it got nodes on no site ({news})")))
                .await
                .map(|()| true);
        }
        let going = race.entries.iter().filter(|entry| !entry.is_done);
        if race.chosen.is_none() && race.entries.iter().any(|entry| entry.submitted_at.is_some()) {
            let sites = text::list(going.clone().map(|entry| &entry.site.name));
            let why = if news.is_empty() { news } else { format!(" ({news})") };
            let is_explained = going.clone().all(|entry| entry.news.is_some());
            self.owner.tell(&format!("it races on {sites}{why}"), is_explained).await?;
        }
        Ok(false)
    }

    async fn follow_entry(&self, entry: usize) {
        let (mut changes, mut changed_at) = (self.record.subscribe(), Instant::now());
        let standing = |race: &RaceRecord| {
            (race.has_lost(entry), race.chosen, race.entries[entry].slurm_id.clone())
        };
        while !self.record.borrow().entries[entry].is_done {
            let before = standing(&self.record.borrow());
            if let Err(error) = catching_bugs(self.take_turn(entry)).await {
                let _ = self.change(|race| race.entries[entry].news = Some(error.summary()));
            }
            let pause = timing::slurm_poll(changed_at.elapsed()).min(timing::RACE_POLL);
            let change =
                changes.wait_for(|race| standing(race) != before || race.entries[entry].is_done);
            if tokio::time::timeout(pause, change).await.is_ok() {
                changed_at = Instant::now();
            }
        }
    }

    async fn take_turn(&self, index: usize) -> Result<()> {
        self.change(|race| {
            let entry = &mut race.entries[index];
            let limit =
                entry.submitted_at.zip(entry.patience).map(|(at, most)| at.saturating_add(most));
            entry.is_overdue |= race.chosen.is_none()
                && entry.news.is_some()
                && limit.is_some_and(|at| at < timing::now());
        })?;
        let (race, caller) = (self.record.borrow().clone(), self.owner.caller());
        let entry = &race.entries[index];
        if entry.submitted_at.is_none()
            && !race.has_lost(index)
            && self.owner.intent()? != Intent::Run
        {
            return Ok(());
        }
        let site = self.services.sites.get(&caller, &entry.site.file, &entry.site.name)?;
        let purpose = match race.prize {
            Prize::Allocation(_) => Purpose::Hold { leaving: true, released: false },
            Prize::Managed(_) => Purpose::Managed,
        };
        let submission = Submission { tag: entry.tag.clone(), dir: entry.dir.clone(), purpose };
        let mut job = Job::new(submission.clone(), entry.slurm_id.clone(), Wish::Run);
        job.begins_later = entry.arguments.iter().any(|word| word.starts_with("--begin"));
        if entry.submitted_at.is_none() {
            job.state = State::Intended;
        }
        let order = Order {
            submission: &submission,
            prepare: &entry.prepare,
            arguments: &entry.arguments,
            typed_in: None,
        };
        site.pool.connect(&caller).await?;
        let judge = EntryJudge { race: self, entry: index };
        let (news, is_done) = match race::turn(&site.cluster(&caller), job, &order, &judge).await? {
            Progress::Going(why) => {
                (why.filter(|why| why != "None").map(|why| reason::waiting(&why)), false)
            }
            Progress::Won => (None, true),
            Progress::Out(cause) => {
                // A directory that stays is left to `clean`.
                site.run(&caller, &self.owner.tidy(&race, index)?).await?;
                (
                    cause.or(entry
                        .is_overdue
                        .then(|| "no nodes came within provision_timeout".into())),
                    true,
                )
            }
        };
        self.change(|race| {
            (race.entries[index].news, race.entries[index].is_done) = (news, is_done)
        })
    }
}

impl<O: Owner> Judge for EntryJudge<'_, O> {
    fn has_lost(&self) -> bool {
        self.race.record.borrow().has_lost(self.entry)
    }

    fn is_chosen(&self) -> bool {
        !self.has_lost() && self.race.record.borrow().chosen.is_some()
    }

    fn choose(&self) -> Result<()> {
        self.race.change(|race| race.choose(self.entry))
    }

    fn store(&self, job: &Job) -> Result<()> {
        self.race.change(|race| {
            let entry = &mut race.entries[self.entry];
            entry.submitted_at.get_or_insert_with(timing::now);
            entry.slurm_id.clone_from(&job.id);
        })
    }

    async fn award(&self) -> Result<Option<String>> {
        let (Race { record, owner, .. }, race) = (self.race, self.race.record.borrow().clone());
        if !race.is_awarded {
            let is_taken = owner.award(&race, self.entry).await?;
            self.race
                .change(|race| (race.is_awarded, race.is_called_off) = (is_taken, !is_taken))?;
        }
        let is_awarded = record.borrow().is_awarded;
        Ok(is_awarded.then(|| owner.before_grant()))
    }
}
