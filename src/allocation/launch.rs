//! `launch`: gets nodes for a name, unless it has them, and runs a task there.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::handle::Outage;
use super::place::Choice;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, TaskRequest, watch};
use crate::caller::Caller;
use crate::config::settings::Settings;
use crate::error::{Error, Result};
use crate::paths::{random_hex, user_name};
use crate::plan::Readiness;
use crate::render::Batch;
use crate::shell::quote;
use crate::site::Submission;
use crate::store::{AllocationRecord, Phase};
use crate::sync::{Sources, Target};
use crate::task::{Purpose, Task};
use crate::{locked, render, timing};

const MAX_NAME_LENGTH: usize = 63;

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub name: Option<String>,
    pub task: TaskRequest,
    pub yes: bool,
    pub dry_run: bool,
    pub skip_setup: bool,
    /// Stay a moment, to learn whether the nodes come at once.
    pub see_start: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Launched {
    pub name: String,
    pub job: Option<u32>,
}

impl Allocations {
    /// `None` after a dry run.
    pub async fn launch(&self, request: Launch, caller: &Caller) -> Result<Option<Launched>> {
        let name = request.name.clone().map_or_else(|| Ok(default_name()), check_name)?;
        let (mut task, settings) =
            request.task.load(Purpose::Launch, &self.services.paths, caller)?;
        task.setup.take_if(|_| request.skip_setup);
        let sources = Sources::scan(&task, caller, &self.services.paths.home).await?;

        let turn = caller.unless_gone(async { Ok(self.lock_name(&name).await) }).await?;
        if let Some(allocation) = self.current(&name) {
            allocation.catch_up(caller).await?;
            if allocation.record().released {
                allocation
                    .until(caller, Outage::GiveUp, |state| state.record.has_ended().then_some(()))
                    .await?;
            }
        }
        let (allocation, job) = match self.current(&name) {
            Some(live) if !live.record().has_ended() => {
                let gpus = live.admit(&task, caller)?;
                let placement = live.record().placement;
                caller.note(format!(
                    "Reusing {name} on {}: {}.",
                    placement.place(),
                    placement.resources()
                ));
                if request.dry_run {
                    return Ok(None);
                }
                let job = live.run(task, gpus, &settings, sources, caller).await?;
                (live, job)
            }
            stopped => {
                let previous = stopped.map(|allocation| allocation.record());
                let choice = caller
                    .unless_gone(self.offer(&name, &mut task, &settings, previous.as_ref(), caller))
                    .await?;
                let record = new_record(&name, &task, &choice, previous.as_ref())?;
                let tag = record.tag();
                let batch = choice.batch(&task, &tag)?;
                let target = Target::of(&choice.site, &record);
                target.check(&sources, caller).await?;
                if request.dry_run {
                    return Ok(None);
                }
                caller.confirm(request.yes, format!("Launch {name}?")).await?;
                choice.import_early(&batch, caller).await?;
                let synced = caller
                    .unless_gone(target.sync(&task, sources, &self.services.store, caller))
                    .await?;
                let together = choice.candidate.scope.setup_together.unwrap_or(false);
                let job =
                    NewJob::new(task, record.placement.gpus_per_node(), together, synced, &record)?;
                self.acquire(record, previous, &choice, &batch, job, caller).await?
            }
        };
        drop(turn);
        if request.see_start {
            let known = |state: &State| match &state.record.phase {
                Phase::Ended { .. } => state.gone().map(Err),
                Phase::Queued { reason, .. } => (reason != "None").then_some(Ok(())),
                _ => state.is_ready().then_some(Ok(())),
            };
            let waiting = allocation.until(caller, Outage::SitOut, known);
            if let Ok(Ok(outcome)) = tokio::time::timeout(timing::DETACHED_START, waiting).await {
                outcome?;
            }
        }
        Ok(Some(Launched { name, job }))
    }

    /// Chooses a placement and shows it. A name that has files stays on their site.
    async fn offer(
        &self,
        name: &str,
        task: &mut Task,
        settings: &Settings,
        previous: Option<&AllocationRecord>,
        caller: &Caller,
    ) -> Result<Choice> {
        if let Some(site) = previous.map(|record| &record.placement.site) {
            task.alternatives.retain(|r| r.site.as_ref().is_none_or(|named| named == site));
            task.alternatives.iter_mut().for_each(|r| r.site = Some(site.clone()));
            if task.alternatives.is_empty() {
                return Err(Error::new(format!(
                    "{name} has its files on {site}, and the task names another site"
                ))
                .hint(format!("choose another name, or free this one with `tow down {name}`")));
            }
            caller.note(format!("{name} holds no nodes; it gets new ones and keeps its files."));
        }
        let choice = self.place(task, settings, caller).await?;
        let placement = &choice.candidate.placement;
        let image = placement
            .image
            .as_ref()
            .zip(placement.runtime)
            .map(|(image, runtime)| format!("\n  image       {image}, with {runtime}"))
            .unwrap_or_default();
        let start = match choice.candidate.readiness {
            Readiness::Now => "enough is free now",
            Readiness::Queue => "not enough is free now, so it will queue",
            Readiness::Doubtful => "not known",
        };
        caller.note(format!(
            "{name} on {}\n  resources   {}{image}\n  time limit  {}\n  start       {start}",
            placement.place(),
            placement.resources(),
            placement.time_limit()
        ));
        Ok(choice)
    }

    /// Stores the intent, then submits, with the first job already in place.
    async fn acquire(
        &self,
        mut record: AllocationRecord,
        previous: Option<AllocationRecord>,
        choice: &Choice,
        batch: &Batch<'_>,
        mut job: Option<NewJob>,
        caller: &Caller,
    ) -> Result<(Arc<Allocation>, Option<u32>)> {
        let store = &self.services.store;
        record.launched_at = timing::now();
        let patience = choice.candidate.scope.provision_timeout.filter(|seconds| *seconds >= 0);
        record.give_up_at =
            patience.map(|seconds| record.launched_at.saturating_add(seconds).saturating_add(1));
        let allocation = Allocation::load(&self.services, record.clone(), caller.origin.clone())?;
        store.save_allocation(&record)?;
        let id = job.as_mut().map(|job| {
            job.record.id = allocation.state().next_job_id();
            allocation.note(|state| {
                state
                    .jobs
                    .insert(job.record.id, job.record.clone())
                    .map_or(Some(job.record.id), |_| None)
            });
            job.record.id
        });
        let replace = |new: Option<Arc<Allocation>>| {
            let mut current = locked(&self.current);
            current.retain(|other| other.state().record.id != record.id);
            current.extend(new);
        };
        replace(Some(allocation.clone()));

        let hold = record.hold_dir(record.hold);
        let about = serde_json::json!({"format": render::FORMAT, "allocation": record});
        // The journal starts with a line because another host's cache hides the growth of an empty file.
        let prepare = format!(
            "{} && umask 077 && mkdir {hold} {hold}/jobs && cd {hold} && echo '{} format {}' >events &&\n\
             printf '%s\\n' {} >record.json && printf %s {} >batch.sh || exit\n{}{}",
            Target::make_directory(&record.dir),
            record.launched_at,
            render::FORMAT,
            quote(&about.to_string()),
            quote(&render::allocation(batch, &record.dir, &hold)),
            batch.container.as_ref().map(|container| container.write_login()).unwrap_or_default(),
            job.map(|job| job.script(&hold)).unwrap_or_default(),
            hold = quote(&hold),
        );

        match choice.site.submit(caller, &prepare, &hold, &record.arguments).await {
            Submission::Accepted(slurm_id) => {
                allocation.set(|state| {
                    state.record.slurm_id = Some(slurm_id);
                    state.record.phase =
                        Phase::Queued { reason: "None".into(), expected_start: None };
                });
                watch::start(&allocation);
            }
            Submission::Refused(error) => {
                allocation.note(|state| {
                    state.end("Slurm refused it".into(), error.details.clone(), timing::now())
                });
                let _ = choice
                    .site
                    .run(caller, &format!("cd {} && {}", quote(&hold), render::FORGET_SECRETS))
                    .await;
                if previous.is_none() {
                    replace(None);
                    store.remove_allocation(&record.id)?;
                }
                return Err(error);
            }
            Submission::Unknown(error) => {
                caller.warn(format!(
                    "{}; looking for the job before anything else is done",
                    error.summary()
                ));
                watch::start(&allocation);
                let known = |state: &State| {
                    state.gone().map(Err).or(state.record.slurm_id.is_some().then_some(Ok(())))
                };
                allocation.until(caller, Outage::GiveUp, known).await.map_err(|error| {
                    error.hint(format!(
                        "the job may exist; `tow status` will tell, and `tow down {}` releases it",
                        record.name
                    ))
                })??;
            }
        }
        id.into_iter().for_each(|id| allocation.mark_sent(id));
        let slurm_id = allocation.record().slurm_id.unwrap_or_default();
        tracing::info!(allocation = record.name, site = choice.site.name, slurm_id, "submitted");
        caller.note(format!("Submitted {} as Slurm job {slurm_id}.", record.name));
        Ok((allocation, id))
    }
}

fn new_record(
    name: &str,
    task: &Task,
    choice: &Choice,
    previous: Option<&AllocationRecord>,
) -> Result<AllocationRecord> {
    let scope = &choice.candidate.scope;
    let (id, dir, hold) = match previous {
        Some(previous) => (previous.id.clone(), previous.dir.clone(), previous.hold + 1),
        None => {
            let id = format!("{name}-{}", random_hex(8));
            (id.clone(), format!("{}/.towline/allocations/{id}", choice.facts.base(scope)?), 1)
        }
    };
    let mut record = AllocationRecord {
        id,
        arguments: Vec::new(),
        name: name.into(),
        sites_file: choice.site.pool.access.file.clone(),
        dir,
        hold,
        placement: choice.candidate.placement.clone(),
        volumes: task
            .volumes
            .iter()
            .filter_map(|v| Some((v.path.clone(), v.host.clone()?)))
            .collect(),
        real_home: scope.real_home.unwrap_or(false),
        user: user_name(),
        launched_at: 0,
        give_up_at: None,
        slurm_id: None,
        phase: Phase::Submitting,
        nodes: Vec::new(),
        addresses: Vec::new(),
        released: false,
    };
    record.arguments = render::sbatch_arguments(&record.tag(), &record.placement, scope);
    Ok(record)
}

fn default_name() -> String {
    let user: String = user_name().chars().filter(char::is_ascii_alphanumeric).take(20).collect();
    format!("sky-{}-{user}", random_hex(4)).trim_end_matches('-').into()
}

fn check_name(name: String) -> Result<String> {
    let valid = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && name.len() <= MAX_NAME_LENGTH;
    if valid {
        return Ok(name);
    }
    Err(Error::usage(format!("`{name}` cannot be an allocation's name")).hint(format!(
        "start with a letter, end with a letter or digit, and use - _ . between; at most {MAX_NAME_LENGTH} characters"
    )))
}
