//! Tries a launch's placements in turn, until one has started. Never two at once.
//!
//! A try that failed stays on record, with its files, until the next takes its place. So `status`
//! and `down` see a launch for as long as it goes on, and a new daemon can take it up.

use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinHandle;

use super::pending::PendingLaunch;
use super::remote::Remote;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, Turn};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::timing;
use crate::script::JobOptions;
use crate::site::Site;
use crate::store::{AllocationRecord, Phase};
use crate::work::files::Target;
use crate::work::placement::Choice;

/// What a launch leaves its name as between two tries: the hold's tag, and whether it is moving. If that is
/// different later, another command has released or stopped the name.
type Standing = (String, bool);

fn standing(state: &State) -> Standing {
    (state.record.tag(), state.is_moving())
}

impl Allocations {
    fn standing(&self, name: &str) -> Option<Standing> {
        self.current(name).map(|own| standing(&own.state()))
    }

    /// Goes through the choices until Slurm takes one. A site whose answer is unknown ends the search, since it
    /// may have the job.
    pub(super) async fn submit_somewhere(
        &self,
        launch: &mut PendingLaunch,
        mut turn: Turn,
        caller: &Caller,
    ) -> Result<Arc<Allocation>> {
        let (began, is_first) = (Instant::now(), launch.fallback.tried.is_empty());
        let error = loop {
            let Some(mut choice) = launch.choices.pop_front() else {
                let placed;
                (turn, placed) = self.place_again(launch, turn, began, caller).await?;
                match placed {
                    Ok(()) => continue,
                    Err(error) => break error,
                }
            };
            // The submission itself tells of a refusal.
            let _ = choice.ask_if_unasked(caller).await;
            match self.scan_again(launch, caller).await {
                Ok(()) => {}
                Err(error) if launch.request.retry_until_up => {
                    caller.warn(format!("{}; trying again", error.summary()));
                    launch.choices.clear();
                    continue;
                }
                Err(error) => break error,
            }
            let record = match self.draft(launch, &choice) {
                Ok(record) => record,
                Err(error) => break error,
            };
            let _claim = self.services.claims.for_use(&record.id).await;
            let error = match self.submit_to(launch, &choice, record.clone(), caller).await {
                Ok(allocation) => {
                    launch.taken = Some(choice);
                    return Ok(allocation);
                }
                Err(error) => error,
            };
            match self.current(&launch.name).map(|own| own.state()) {
                Some(own) if standing(&own) == (record.tag(), false) => break error,
                Some(own) if own.record.id == record.id => {}
                _ => {
                    remove_unused(&record, &choice.site, caller).await;
                    let _ = self.services.store.remove_allocation(&record.id);
                }
            }
            if launch.choices.is_empty() {
                self.ask_late_sites(launch, caller).await;
            }
            if caller.is_gone() || (launch.choices.is_empty() && !launch.request.retry_until_up) {
                break error;
            }
            caller.warn(format!(
                "{} is passed over: {}",
                record.placement.place(),
                error.summary()
            ));
            launch.choices.front().inspect(|next| caller.note(next.describe(&launch.name)));
        };
        let Some(allocation) = self.current(&launch.name) else { return Err(error) };
        // The command shows the error of a launch that no site ever took. Otherwise `status` must.
        if is_first && !launch.fallback.keeps_files && allocation.state().is_moving() {
            allocation.remove_unused().await;
            allocation.note(State::discard).await;
        } else {
            allocation
                .stop_moving(&allocation.record().tag(), Some(error.clone()).filter(|_| !is_first))
                .await;
        }
        Err(error)
    }

    /// Waits, and asks the sites again. Other commands get their turn meanwhile, and `down` ends the wait.
    async fn place_again(
        &self,
        launch: &mut PendingLaunch,
        turn: Turn,
        began: Instant,
        caller: &Caller,
    ) -> Result<(Turn, Result<()>)> {
        let (allocation, ours) = (self.current(&launch.name), self.standing(&launch.name));
        drop(turn);
        let placing = async {
            caller.pause(timing::retry_pause(began.elapsed())).await?;
            self.place(launch, false, caller).await
        };
        let overtaken = async {
            let is_overtaken =
                |state: &State| state.record.is_done() || Some(standing(state)) != ours;
            allocation?.wait_for(is_overtaken).await;
            Some(())
        };
        let placed = tokio::select! {
            placed = placing => Some(placed),
            Some(()) = overtaken => None,
        };
        let turn = self.take_turn(&launch.name).await;
        let Some(placed) = placed.filter(|_| self.standing(&launch.name) == ours) else {
            return Err(Error::new(format!(
                "another command has released or stopped {}, so this launch has ended",
                launch.name
            )));
        };
        Ok((turn, placed.map(|placed| launch.take_in(placed))))
    }

    async fn submit_to(
        &self,
        launch: &mut PendingLaunch,
        choice: &Choice,
        mut record: AllocationRecord,
        caller: &Caller,
    ) -> Result<Arc<Allocation>> {
        launch.fallback.has_others = launch.has_others();
        let job = self.send_launch(launch, choice, &mut record, caller).await?;
        let (task, fallback) = (&launch.task, &mut launch.fallback);
        let last = self.current(&launch.name);
        let next_id = last.as_ref().map_or(1, |own| own.state().next_job_id());
        let job = job.map(|job| job.numbered(*fallback.job.get_or_insert(next_id)));
        fallback.tried.insert(record.placement.place());
        record.fallback = Some(fallback.clone());
        if let Some(last) = last.filter(|_| !fallback.keeps_files) {
            last.remove_unused().await;
        }
        launch.tag = record.tag();
        let allocation = self.acquire(record, &choice.site, task, job, caller).await?;
        let (mut ports, stored) =
            (choice.candidate.wanted.ports.clone(), allocation.record().fallback);
        ports.retain(|port| !stored.as_ref().is_some_and(|own| own.closed_ports.contains(port)));
        self.set_up_access(&allocation, &ports, &launch.settings, caller).await;
        Ok(allocation)
    }

    /// Sends the launch's files to the record's directory, and gives its first job.
    pub(super) async fn send_launch(
        &self,
        launch: &PendingLaunch,
        choice: &Choice,
        record: &mut AllocationRecord,
        caller: &Caller,
    ) -> Result<Option<NewJob>> {
        let (task, fallback) = (&launch.task, &launch.fallback);
        let (batch, scope) = (choice.batch(task)?, &choice.candidate.scope);
        choice.prepare_image(&batch, caller).await?;
        let target = Target::of(&choice.site, record);
        if fallback.keeps_files {
            // A hold that was killed outright has left them.
            let script =
                format!("for hold in {}/hold-*; do drop_links \"$hold\"; done", quote(&record.dir));
            choice.site.run(caller, &script).await?;
        }
        let probes = !batch.mounts.copies_buckets;
        caller
            .unless_gone(target.prepare_storage(
                task,
                &launch.sources,
                probes,
                &self.services,
                caller,
            ))
            .await?;
        let syncing = target.sync(task, launch.sources.clone(), &self.services, caller);
        let (synced, options) = (caller.unless_gone(syncing).await?, JobOptions::of(scope));
        record.recipe.learn(task, options, &synced.placed);
        let patience = scope.provision_timeout.filter(|seconds| *seconds >= 0);
        record.give_up_at =
            patience.map(|seconds| timing::now().saturating_add(seconds).saturating_add(1));
        NewJob::new(task.clone(), record.placement.gpus_per_node(), options, synced, record)
    }

    /// Has the daemon follow a launch that Slurm has taken, so that it outlives its command.
    pub(super) fn follow(
        self: &Arc<Self>,
        launch: PendingLaunch,
        allocation: &Arc<Allocation>,
        caller: &Caller,
    ) -> JoinHandle<Result<()>> {
        let (this, allocation, caller) = (self.clone(), allocation.clone(), caller.lasting());
        tokio::spawn(async move { this.fall_back(launch, &allocation, &caller).await })
    }

    /// Takes up a launch whose daemon ended before it had nodes.
    pub(super) fn resume_launch(self: &Arc<Self>, allocation: &Arc<Allocation>) {
        let (this, allocation, record) = (self.clone(), allocation.clone(), allocation.record());
        let Some(stored) = record.fallback.clone().filter(|own| own.race.is_none()) else { return };
        tokio::spawn(async move {
            let tag = record.tag();
            if !allocation.has_to_move(&tag).await {
                return;
            }
            match this.read_stored_launch(&allocation, stored).await {
                Ok((launch, caller)) => drop(this.fall_back(launch, &allocation, &caller).await),
                Err(error) => allocation.stop_moving(&tag, Some(error)).await,
            }
        });
    }

    /// Each time that the launch's hold ends without starting, submits it to the next place.
    async fn fall_back(
        &self,
        mut launch: PendingLaunch,
        allocation: &Allocation,
        caller: &Caller,
    ) -> Result<()> {
        loop {
            let retries = launch.request.retry_until_up;
            let may_retreat =
                launch.taken.as_ref().is_some_and(|own| own.facts.policy.enforces_limits);
            if !launch.has_others() && !retries && !may_retreat {
                break;
            } else if !allocation.has_to_move(&launch.tag).await {
                return Ok(());
            }
            self.ask_late_sites(&mut launch, caller).await;
            let (turn, state) = (self.take_turn(&launch.name).await, allocation.state());
            let (Phase::Ended { why, details }, true) =
                (&state.record.phase, standing(&state) == (launch.tag.clone(), true))
            else {
                return Ok(());
            };
            let (placement, obstacle) = (&state.record.placement, &state.hold.obstacle);
            if placement.image.is_some() && !details.is_empty() {
                launch.choices.retain(|choice| choice.site.name != placement.site);
            }
            if let (Some(obstacle), Some(mut choice)) = (obstacle, launch.taken.take())
                && let Some(modest) = obstacle.retreat(&choice.candidate.placement)
            {
                choice.candidate.placement = modest;
                launch.choices.push_front(choice);
            }
            if launch.choices.is_empty() && (!retries || obstacle.is_some()) {
                break;
            }
            let details: String = details.iter().map(|line| format!("\n  {line}")).collect();
            caller.warn(format!("{} is passed over: {why}{details}", placement.place()));
            launch.choices.front().inspect(|next| caller.note(next.describe(&launch.name)));
            self.submit_somewhere(&mut launch, turn, caller).await?;
        }
        allocation.stop_moving(&launch.tag, None).await;
        Ok(())
    }
}

impl Allocation {
    /// Waits until the hold with that tag has started or ended.
    async fn has_to_move(&self, tag: &str) -> bool {
        let is_waiting =
            |own: &AllocationRecord| own.tag() == tag && own.fallback.is_some() && !own.has_ended();
        self.wait_for(|state| !is_waiting(&state.record)).await;
        standing(&self.state()) == (tag.into(), true)
    }

    /// Ends the launch of the hold with that tag, unless another has taken its place.
    async fn stop_moving(&self, tag: &str, error: Option<Error>) {
        let tag = tag.to_owned();
        self.note(move |state, now| {
            (state.record.tag() == tag).then(|| state.stop_moving(error.as_ref(), now))
        })
        .await;
    }

    async fn remove_unused(&self) {
        if let Ok(Remote { site, caller, record }) = self.remote(self.record()) {
            remove_unused(&record, &site, &caller).await;
        }
    }
}

/// Removes the directory of a fresh allocation that never ran anything. That is checked once more as it is
/// deleted; a directory that stays is left to `clean`.
pub(super) async fn remove_unused(record: &AllocationRecord, site: &Site, caller: &Caller) {
    let _ = site.pool.run(caller, &removing_unused(record), timing::SURVEY).await;
}

/// A slow sbatch that still brings the job about finds no script's directory, and fails.
pub(super) fn removing_unused(record: &AllocationRecord) -> String {
    format!(
        "cd {0} || exit\nevents=$(read_optional hold-1/events) && [[ $events != *' up '* && ! -e hold-2 ]] || exit\n\
         ! compgen -G 'hold-1/jobs/*/ranks' && remove_tree {0}",
        quote(&record.dir)
    )
}
