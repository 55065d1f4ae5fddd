//! Tries a launch's placements in turn, until one has started. Never two at once.
//!
//! A try that failed stays on record, with its files, until the next takes its place. So `status`
//! and `down` see a launch for as long as it goes on, and `resume` can take it up after a crash.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::handle::Outage;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, lifetime};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::autostop::AutostopFlags;
use crate::model::plan::Candidate;
use crate::model::settings::Settings;
use crate::model::task::Task;
use crate::script::{JobOptions, layout};
use crate::site::Site;
use crate::store::{AllocationRecord, Fallback, Phase};
use crate::work::files::{Sources, Target};
use crate::work::placement::{Choice, PlaceOptions};

/// A launch that has no nodes yet.
pub struct PendingLaunch {
    pub name: String,
    pub task: Task,
    pub settings: Settings,
    pub sources: Sources,
    pub autostop: AutostopFlags,
    pub place_options: PlaceOptions,
    /// Those that are left to try, best first.
    pub choices: VecDeque<Choice>,
    /// The allocation that last had this name: a stopped one, or this launch's latest try.
    pub latest: Option<Arc<Allocation>>,
    /// Whether the name had files before this launch. Each try then gets the same directory.
    pub keeps_files: bool,
    /// What each try stores of this launch. `None` if that would hold a secret.
    pub stored: Option<Fallback>,
    /// The choice that was submitted last.
    pub tried: Option<Choice>,
}

type Turn = tokio::sync::OwnedMutexGuard<()>;

pub type Submitted = (Arc<Allocation>, Option<u32>);

impl Allocations {
    /// Shows the best placement, and refuses what could not work there.
    pub(super) async fn preview(&self, launch: &PendingLaunch, caller: &Caller) -> Result<()> {
        let (choice, record) = (&launch.choices[0], self.draft(launch, &launch.choices[0])?);
        caller.note(choice.describe(&launch.name));
        if record.autostop.minutes > 0 {
            caller.note(format!("  autostop    it {}", lifetime::describe(record.autostop)));
        }
        Target::of(&choice.site, &record).check(&launch.sources, caller).await
    }

    fn draft(&self, launch: &PendingLaunch, choice: &Choice) -> Result<AllocationRecord> {
        let PendingLaunch { name, task, .. } = launch;
        let (batch, Candidate { scope, wanted, .. }) = (choice.batch(task)?, &choice.candidate);
        let stopped = launch.latest.as_ref().filter(|_| launch.keeps_files);
        let previous = stopped.map(|allocation| allocation.record());
        let id = previous
            .as_ref()
            .map_or_else(|| format!("{name}-{}", random_hex(8)), |own| own.id.clone());
        let mut record = AllocationRecord {
            dir: previous
                .as_ref()
                .map_or(layout::allocation(&choice.root()?, &id), |own| own.dir.clone()),
            hold: stopped.map_or(1, |own| own.state().next_hold()),
            id,
            name: name.clone(),
            sites_file: choice.site.pool.access.file.clone(),
            placement: batch.placement.clone(),
            volumes: task
                .volumes
                .iter()
                .filter_map(|v| Some((v.path.clone(), v.host.clone()?)))
                .collect(),
            real_home: scope.real_home.unwrap_or(false),
            blueprint: batch.blueprint(name),
            autostop: launch.autostop.over(wanted.autostop.or(scope.autostop)).unwrap_or_default(),
            meshes: task.meshes.clone(),
            user: user_name(),
            ..AllocationRecord::default()
        };
        record.recipe.remember(previous.map(|previous| previous.recipe.trees).unwrap_or_default());
        record.recipe.remember(launch.sources.roots());
        Ok(record)
    }

    /// If no site takes the launch, its record is removed, since the command shows the error.
    pub(super) async fn submit_first(
        &self,
        launch: &mut PendingLaunch,
        turn: Turn,
        caller: &Caller,
    ) -> Result<Submitted> {
        let outcome = self.submit_somewhere(launch, turn, caller).await;
        if outcome.is_err() {
            let _turn = self.lock_name(&launch.name).await;
            if self.is_still_ours(launch) {
                self.discard_latest(launch, caller).await?;
            }
            launch.latest.iter().for_each(|latest| latest.set(State::end_retries));
        }
        outcome
    }

    /// Whether no other command has released, stopped or started the name.
    fn is_still_ours(&self, launch: &PendingLaunch) -> bool {
        match (self.current(&launch.name), &launch.latest) {
            (Some(now), Some(latest)) => Arc::ptr_eq(&now, latest) && now.state().is_retrying,
            (now, latest) => now.is_none() && latest.is_none(),
        }
    }

    /// A site whose answer is unknown ends the search, since it may have the job.
    async fn submit_somewhere(
        &self,
        launch: &mut PendingLaunch,
        mut turn: Turn,
        caller: &Caller,
    ) -> Result<Submitted> {
        let began = Instant::now();
        loop {
            let Some(mut choice) = launch.choices.pop_front() else {
                // Other commands get their turn meanwhile, and `down` ends the wait.
                drop(turn);
                let placing = async {
                    caller.pause(timing::retry_pause(began.elapsed())).await?;
                    self.services
                        .place(&launch.task, &launch.settings, launch.place_options, caller)
                        .await
                };
                let choices = tokio::select! {
                    choices = placing => choices?,
                    () = retry_cancelled(launch.latest.as_deref()) => Vec::new(),
                };
                turn = self.lock_name(&launch.name).await;
                if !self.is_still_ours(launch) {
                    return Err(Error::new(format!(
                        "another command has released, stopped or started {}, so this launch has ended",
                        launch.name
                    )));
                }
                launch.choices = choices.into();
                continue;
            };
            // The submission itself tells of a refusal.
            let _ = choice.ask_if_unasked(caller).await;
            let record = self.draft(launch, &choice)?;
            let _claim = self.services.claims.for_use(&record.id).await;
            let error = match self.submit_to(launch, &choice, record.clone(), caller).await {
                Ok(submitted) => {
                    submitted.0.set(|state| state.has_fallback = !launch.choices.is_empty());
                    launch.tried = Some(choice);
                    return Ok(submitted);
                }
                Err(error) => error,
            };
            match self.with_id(&record.id) {
                Some(tried)
                    if !tried.record().has_ended()
                        || !(launch.keeps_files || tried.state().record.never_ran) =>
                {
                    return Err(error);
                }
                Some(tried) => launch.latest = Some(tried),
                None if launch.keeps_files => {}
                None => self.discard(&record, &choice.site, caller).await?,
            }
            launch.latest.iter().for_each(|latest| latest.set(|state| state.is_retrying = true));
            if caller.is_gone() || (launch.choices.is_empty() && !launch.place_options.retry) {
                return Err(error);
            }
            caller.warn(format!(
                "{} is passed over: {}",
                record.placement.place(),
                error.summary()
            ));
            launch.choices.front().inspect(|next| caller.note(next.describe(&launch.name)));
        }
    }

    async fn submit_to(
        &self,
        launch: &mut PendingLaunch,
        choice: &Choice,
        mut record: AllocationRecord,
        caller: &Caller,
    ) -> Result<Submitted> {
        let (batch, scope) = (choice.batch(&launch.task)?, &choice.candidate.scope);
        choice.prepare_image(&batch, caller).await?;
        let target = Target::of(&choice.site, &record);
        let synced = caller
            .unless_gone(target.sync(&launch.task, launch.sources.clone(), &self.services, caller))
            .await?;
        let options = JobOptions::of(scope);
        record.recipe.learn(&launch.task, options, &synced.placed);
        let patience = scope.provision_timeout.filter(|seconds| *seconds >= 0);
        record.give_up_at =
            patience.map(|seconds| timing::now().saturating_add(seconds).saturating_add(1));
        let job = NewJob::new(
            launch.task.clone(),
            record.placement.gpus_per_node(),
            options,
            synced,
            &record,
        )?;
        if let Some(stored) = &mut launch.stored {
            stored.tried.retain(|place| *place != record.placement.place());
            stored.tried.push(record.placement.place());
            (stored.has_others, stored.has_job) = (!launch.choices.is_empty(), job.is_some());
        }
        record.fallback = launch.stored.clone();
        let login = batch.container.as_ref().and_then(|container| container.login.as_ref());
        self.discard_latest(launch, caller).await?;
        let (allocation, job) = self.acquire(record, &choice.site, login, job, caller).await?;
        self.set_up_access(&allocation, &choice.candidate.wanted.ports, &launch.settings, caller);
        Ok((allocation, job))
    }

    /// Discards this launch's own last try, if it has one.
    async fn discard_latest(&self, launch: &mut PendingLaunch, caller: &Caller) -> Result<()> {
        let keeps_files = launch.keeps_files;
        let Some(tried) = launch.latest.take_if(|_| !keeps_files) else { return Ok(()) };
        self.discard(&tried.record(), &tried.background()?.0, caller).await
    }

    /// Removes every trace of a fresh allocation that never ran anything. That is checked once more
    /// as it is deleted; a directory that stays is left to `clean`.
    async fn discard(&self, record: &AllocationRecord, site: &Site, caller: &Caller) -> Result<()> {
        // A slow sbatch that still brings the job about finds no script's directory, and fails.
        let script = format!(
            "cd {0} || exit\nevents=$(read_optional hold-1/events) && [[ $events != *' up '* && ! -e hold-2 ]] || exit\n\
             ! compgen -G 'hold-1/jobs/*/ranks' && remove_tree {0}",
            quote(&record.dir)
        );
        let _ = site.pool.run(caller, &script, timing::SURVEY).await;
        crate::base::locked(&self.current)
            .extract_if(.., |other| other.state().record.id == record.id)
            .for_each(|gone| gone.retire());
        self.services.store.remove_allocation(&record.id)
    }

    /// Runs `fall_back` in the daemon if the launch has other placements, so that it outlives its command.
    pub(super) async fn spawn_fallback(
        self: &Arc<Self>,
        launch: PendingLaunch,
        first: Submitted,
        detached: bool,
        caller: &Caller,
    ) -> Result<Submitted> {
        let may_retreat = launch.tried.as_ref().is_some_and(|own| own.facts.policy.enforces_limits);
        if launch.choices.is_empty() && !launch.place_options.retry && !may_retreat {
            first.0.set(State::end_retries);
            return Ok(first);
        }
        let (this, own, lasting) = (self.clone(), first.clone(), caller.lasting());
        let following = tokio::spawn(async move { this.fall_back(launch, own, &lasting).await });
        if detached {
            return Ok(first);
        }
        caller.unless_gone(async { following.await.unwrap_or_else(|_| Err(Error::bug())) }).await
    }

    pub(super) async fn fall_back(
        &self,
        launch: PendingLaunch,
        first: Submitted,
        caller: &Caller,
    ) -> Result<Submitted> {
        let last = self.try_in_turn(launch, first, caller).await?;
        last.0.set(State::end_retries);
        Ok(last)
    }

    async fn try_in_turn(
        &self,
        mut launch: PendingLaunch,
        mut submitted: Submitted,
        caller: &Caller,
    ) -> Result<Submitted> {
        loop {
            let allocation = submitted.0.clone();
            let decided =
                |state: &State| (state.is_ready() || state.record.has_ended()).then_some(());
            allocation.until(caller, Outage::SitOut, decided).await?;
            let turn = self.lock_name(&launch.name).await;
            let record = allocation.record();
            let Phase::Ended { why, details } = &record.phase else { return Ok(submitted) };
            let is_latest =
                self.current(&launch.name).is_some_and(|own| Arc::ptr_eq(&own, &allocation));
            let own_jobs =
                allocation.state().jobs.values().filter(|job| job.hold == record.hold).count();
            // A job that was added meanwhile would be lost.
            if !is_latest || !record.may_go_elsewhere() || own_jobs > submitted.1.iter().len() {
                return Ok(submitted);
            }
            let is_cancelled =
                |id: u32| allocation.state().jobs.get(&id).is_some_and(|job| job.cancel_requested);
            if submitted.1.is_some_and(is_cancelled) {
                (launch.task.setup, launch.task.run) = (None, None);
                launch.stored.iter_mut().for_each(|stored| stored.job_was_cancelled = true);
            }
            if record.placement.image.is_some() && !details.is_empty() {
                launch.choices.retain(|choice| choice.site.name != record.placement.site);
            }
            let obstacle = allocation.state().obstacle.clone();
            if let (Some(obstacle), Some(mut choice)) = (&obstacle, launch.tried.take())
                && let Some(modest) = obstacle.retreat(&choice.candidate.placement)
            {
                choice.candidate.placement = modest;
                launch.choices.push_front(choice);
            }
            if launch.choices.is_empty() && (!launch.place_options.retry || obstacle.is_some()) {
                return Ok(submitted);
            }
            let lines = [format!("{} is passed over: {why}", record.placement.place())]
                .into_iter()
                .chain(details.clone());
            caller.warn(lines.collect::<Vec<_>>().join("\n  "));
            allocation.set(|state| state.is_retrying = true);
            launch.latest = Some(allocation);
            launch.choices.front().inspect(|next| caller.note(next.describe(&launch.name)));
            let outcome = self.submit_somewhere(&mut launch, turn, caller).await;
            // If it gets nowhere, the last try stays, and `status` says why it has no nodes.
            launch.latest.iter().for_each(|latest| latest.set(State::end_retries));
            submitted = outcome?;
        }
    }
}

/// Returns when another command, such as `down`, has ended the launch's retries.
async fn retry_cancelled(latest: Option<&Allocation>) {
    match latest {
        Some(latest) => {
            drop(latest.changes().wait_for(|state| !state.is_retrying || state.retired).await)
        }
        None => std::future::pending().await,
    }
}
