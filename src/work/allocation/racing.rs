//! A launch that races. Its name is *moving* meanwhile, with the record of the first entry, until the winner's takes its place.

use std::sync::Arc;

use futures_util::future::join_all;

use super::fallback::{remove_unused, removing_unused};
use super::pending::PendingLaunch;
use super::{Allocation, Allocations, State, Turn, acquire};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::model::state::JobState;
use crate::script::{self, RACE_SCRIPT, RACING};
use crate::store::{AllocationRecord, Fallback, JobRecord, Phase, Prize, RaceEntry, RaceRecord};
use crate::work::placement::Choice;
use crate::work::race::{self, Intent, Owner};
use crate::work::services::Services;

struct RacingLaunch {
    services: Arc<Services>,
    /// `None` if its name has been freed.
    allocation: Option<Arc<Allocation>>,
    race: String,
    /// Its tries' surroundings, where no later command has given the allocation others.
    caller: Caller,
}

impl State {
    /// The id of the race that is to give it nodes.
    pub fn race(&self) -> Option<&str> {
        self.record.fallback.as_ref()?.race.as_deref()
    }
}

impl PendingLaunch {
    /// Decides whether it races, and then keeps only each site's best choice.
    pub(super) fn decide_race(&mut self, caller: &Caller) -> bool {
        let mut entries: Vec<&Choice> = Vec::new();
        for choice in self.choices.iter().filter(|choice| race::is_worth_entering(choice)) {
            if entries.iter().all(|own| own.site.name != choice.site.name) {
                entries.push(choice);
            }
        }
        let why_not = match entries.len() {
            _ if self.fallback.keeps_files => Some("the name has its files on one site"),
            _ if !self.task.stores().is_empty() => Some("a store is on one site"),
            ..2 => Some("no second site can run it"),
            _ => None,
        };
        let races = race::decide(self.request.race, self.settings.global().race, why_not, caller);
        if races {
            self.choices = entries.into_iter().cloned().collect();
        }
        races
    }
}

impl Allocations {
    pub(super) fn resume_races(&self, caller: &Caller) -> Result<()> {
        for race in self.services.store.races()? {
            if let Prize::Allocation(holds) = &race.prize {
                let allocation = self.current(&holds[0].0.name);
                self.run_race(race, allocation, caller);
            }
        }
        Ok(())
    }

    fn run_race(&self, race: RaceRecord, allocation: Option<Arc<Allocation>>, caller: &Caller) {
        let (services, caller) = (self.services.clone(), Caller::background(caller.origin.clone()));
        let owner = RacingLaunch { services, allocation, race: race.id.clone(), caller };
        self.services.run_race(race, owner);
    }

    /// Sends the files to each choice's site, and queues a hold on all of them. Returns the number of its first job too.
    pub(super) async fn race(
        &self,
        launch: &PendingLaunch,
        turn: Turn,
        caller: &Caller,
    ) -> Result<(Arc<Allocation>, Option<u32>)> {
        let writing = launch.choices.iter().map(async |choice| {
            let record = self.draft(launch, choice)?;
            let claim = self.services.claims.for_use(&record.id).await;
            let written = self.write_entry(launch, choice, record.clone(), caller).await;
            if written.is_err() {
                remove_unused(&record, &choice.site, caller).await;
                let _ = self.services.store.remove_allocation(&record.id);
            }
            Ok::<_, Error>((written?, claim))
        });
        let (mut holds, mut entries, mut claims, mut failure) =
            (Vec::new(), Vec::new(), Vec::new(), None);
        for (outcome, choice) in join_all(writing).await.into_iter().zip(&launch.choices) {
            match outcome {
                Ok(((entry, hold), claim)) => {
                    entries.push(entry);
                    holds.push(hold);
                    claims.push(claim);
                }
                Err(error) => {
                    caller.warn(format!(
                        "{} is passed over: {}",
                        choice.site.name,
                        error.summary()
                    ));
                    failure = Some(error);
                }
            }
        }
        let Some((mut record, job)) = holds.first().cloned() else {
            return Err(failure.unwrap_or_else(Error::bug));
        };
        let (id, job_id) = (record.id.clone(), job.as_ref().map(|job| job.id));
        let race = RaceRecord::new(id.clone(), Prize::Allocation(holds), entries);
        // A race that finds no allocation ends, while an allocation with no race would wait for ever.
        self.services.store.save_race(&race)?;
        record.fallback =
            Some(Fallback { race: Some(id.clone()), job: job_id, ..Fallback::default() });
        let begin = |state: &mut State, record, now| {
            state.begin(record, job, now);
            state.record.phase = Phase::Ended {
                why: "it is being submitted to several sites".into(),
                details: Vec::new(),
            };
        };
        let installed =
            self.install(record, caller, begin).await.map(|(allocation, ())| allocation);
        self.run_race(race, installed.clone().ok(), caller);
        let allocation = installed?;
        self.set_up_access(
            &allocation,
            &launch.choices[0].candidate.wanted.ports,
            &launch.settings,
            caller,
        )
        .await;
        drop(turn);
        self.services.announce_race(&launch.name, &id, caller).await?;
        Ok((allocation, job_id))
    }

    async fn write_entry(
        &self,
        launch: &PendingLaunch,
        choice: &Choice,
        mut record: AllocationRecord,
        caller: &Caller,
    ) -> Result<(RaceEntry, (AllocationRecord, Option<JobRecord>))> {
        let job =
            self.send_launch(launch, choice, &mut record, caller).await?.map(|job| job.numbered(1));
        // To try again would only lose its places in the queues.
        let give_up_at = record.give_up_at.take().filter(|_| !launch.request.retry_until_up);
        let patience = give_up_at.map(|at| at - timing::now());
        (record.launched_at, record.has_workers) = (timing::now(), true);
        let (hold, site) = (record.hold_dir(), &choice.site);
        let write = acquire::write_hold(&record, &launch.task, job.as_ref(), RACING);
        site.run(caller, &write).await?.or(|| site.unwritable(&record.dir))?;
        let mut arguments = record.blueprint.arguments(&record.tag());
        // It gives its nodes back by a requeue.
        arguments
            .extend(arguments.iter().all(|own| own != "--no-requeue").then(|| "--requeue".into()));
        arguments.extend(["--output=slurm.log".into(), RACE_SCRIPT.into()]);
        let gate = script::enter_race(hold.dir(), "batch.sh", &hold.released());
        let key = record.site_key();
        let entry =
            RaceEntry::new(key, (record.tag(), hold.to_string()), gate, arguments, patience);
        Ok((entry, (record, job.map(|job| job.record))))
    }
}

impl RacingLaunch {
    /// Makes a change, unless the name has stopped waiting for this race.
    async fn change(
        &self,
        change: impl FnOnce(&mut State, timing::Now) + Send + 'static,
    ) -> Result<()> {
        let Some(allocation) = self.allocation.as_ref().filter(|_| self.is_awaited()) else {
            return Ok(());
        };
        let race = self.race.clone();
        let checked = move |state: &mut State, now| {
            if state.race() == Some(&race) {
                change(state, now);
            }
            Ok(())
        };
        allocation.intend(checked).await
    }

    fn is_awaited(&self) -> bool {
        self.allocation.as_ref().is_some_and(|own| own.state().race() == Some(&self.race))
    }
}

impl Owner for RacingLaunch {
    fn caller(&self) -> Caller {
        let latest = self.allocation.as_ref().map(|own| own.background());
        latest.unwrap_or(self.caller.clone())
    }

    fn intent(&self) -> Result<Intent> {
        Ok(if self.is_awaited() { Intent::Run } else { Intent::End })
    }

    async fn tell(&self, news: &str, is_explained: bool) -> Result<()> {
        let (phase, Some(allocation)) =
            (Phase::Ended { why: news.into(), details: Vec::new() }, &self.allocation)
        else {
            return Ok(());
        };
        let state = allocation.state();
        if (&state.record.phase, state.hold.is_race_explained) == (&phase, is_explained) {
            return Ok(());
        }
        self.change(move |state, _| {
            (state.record.phase, state.hold.is_race_explained) = (phase, is_explained)
        })
        .await
    }

    async fn award(&self, race: &RaceRecord, entry: usize) -> Result<bool> {
        let (Prize::Allocation(holds), Some(allocation)) = (&race.prize, &self.allocation) else {
            return Ok(false);
        };
        let ((mut record, job), slurm_id) =
            (holds[entry].clone(), race.entries[entry].slurm_id.clone());
        let (tag, id) = (record.tag(), slurm_id.clone());
        let take_over = move |state: &mut State, now| {
            // What the user has asked for meanwhile goes along.
            (record.autostop, record.forwards) =
                (state.record.autostop, state.record.forwards.clone());
            state.begin(record, job, now);
            state.submitted(id);
        };
        self.change(take_over).await?;
        let record = allocation.record();
        let is_taken = (record.tag(), &record.slurm_id) == (tag, &slurm_id);
        if is_taken {
            allocation.resume_forwards().await;
        }
        Ok(is_taken)
    }

    fn before_grant(&self) -> String {
        let Some(state) = self.allocation.as_ref().map(|own| own.state()) else {
            return String::new();
        };
        let cancelled = state.jobs.values().filter(|job| job.state == JobState::Cancelled);
        let marks: String = cancelled
            .map(|job| format!(": >jobs/{0}/cancelled; rm -f jobs/{0}/secrets\n", job.id))
            .collect();
        format!("{marks}echo {} >autostop || exit", state.record.autostop.line())
    }

    async fn give_up(&self, cause: Option<&str>) -> Result<()> {
        let why = cause.unwrap_or("its race was called off").to_string();
        self.change(|state, now| state.end(why, Vec::new(), false, now)).await
    }

    /// A name that is kept has its files where the first entry was.
    fn tidy(&self, race: &RaceRecord, entry: usize) -> Result<String> {
        let Prize::Allocation(holds) = &race.prize else { return Err(Error::bug()) };
        let (record, store) = (&holds[entry].0, &self.services.store);
        match store.allocation(&record.id)? {
            Some(own) if !own.released && (race.chosen.is_none() || race.is_called_off) => {
                return Ok(format!(
                    "cd {} && {}",
                    crate::base::shell::quote(record.hold_dir().dir()),
                    script::FORGET_SECRETS
                ));
            }
            Some(_) => {}
            None => store.remove_allocation(&record.id)?,
        }
        Ok(removing_unused(record))
    }
}
