//! `launch`: gets nodes for a name, unless it has them, and runs a task there.

use serde::{Deserialize, Serialize};

use super::handle::Outage;
use super::place::Choice;
use super::submit::NewJob;
use super::{Allocations, State, TaskRequest, lifetime};
use crate::caller::Caller;
use crate::config::settings::Settings;
use crate::error::{Error, Result};
use crate::paths::{random_hex, user_name};
use crate::plan::{Candidate, Readiness};
use crate::render::Batch;
use crate::store::{AllocationRecord, Phase};
use crate::sync::Target;
use crate::task::{AutostopFlags, Purpose, Task};
use crate::timing;

const MAX_NAME_LENGTH: usize = 63;

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub name: Option<String>,
    pub task: TaskRequest,
    pub yes: bool,
    pub dry_run: bool,
    pub skip_setup: bool,
    pub autostop: AutostopFlags,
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
        let sources = self.scan(&task, caller).await?;

        let turn = caller.unless_gone(async { Ok(self.lock_name(&name).await) }).await?;
        if let Some(allocation) = self.current(&name) {
            allocation.settle(caller).await?;
        }
        let (allocation, job, ports) = match self.current(&name) {
            Some(live) if !live.record().has_ended() => {
                let wanted = live.admit(&task, caller)?;
                let placement = live.record().placement;
                caller.note(format!(
                    "Reusing {name} on {}: {}.",
                    placement.place(),
                    placement.resources()
                ));
                if request.dry_run {
                    return Ok(None);
                }
                let autostop = request.autostop.over(wanted.autostop);
                let job =
                    live.run(task, &wanted, Purpose::Launch, &settings, sources, caller).await?;
                if let Some(autostop) = autostop {
                    live.set_autostop(autostop, caller).await?;
                }
                (live, job, wanted.ports)
            }
            stopped => {
                let previous = stopped.map(|allocation| allocation.record());
                let choice = caller
                    .unless_gone(self.offer(&name, &mut task, &settings, previous.as_ref(), caller))
                    .await?;
                let Candidate { scope, ports, autostop, .. } = &choice.candidate;
                let batch = choice.batch(&task)?;
                let mut record = new_record(&name, &task, &choice, &batch, previous)?;
                record.autostop =
                    request.autostop.over(autostop.or(scope.autostop)).unwrap_or_default();
                if record.autostop.minutes > 0 {
                    caller.note(format!("  autostop    {}", lifetime::describe(record.autostop)));
                }
                record.recipe.remember(sources.roots());
                Target::of(&choice.site, &record).check(&sources, caller).await?;
                if request.dry_run {
                    return Ok(None);
                }
                caller.confirm(request.yes, format!("Launch {name}?")).await?;
                choice.prepare_image(&batch, caller).await?;
                let target = Target::of(&choice.site, &record);
                let synced = caller
                    .unless_gone(target.sync(&task, sources, &self.services.store, caller))
                    .await?;
                let together = scope.setup_together.unwrap_or(false);
                record.recipe.learn(&task, together, &synced.placed);
                let patience = scope.provision_timeout.filter(|seconds| *seconds >= 0);
                record.give_up_at =
                    patience.map(|seconds| timing::now().saturating_add(seconds).saturating_add(1));
                let job =
                    NewJob::new(task, record.placement.gpus_per_node(), together, synced, &record)?;
                let login = batch.container.as_ref().and_then(|container| container.login.as_ref());
                let (allocation, job) =
                    self.acquire(record, &choice.site, login, job, caller).await?;
                (allocation, job, ports.clone())
            }
        };
        drop(turn);
        let extras = ports.iter().map(|port| allocation.add_forward(None, *port, 0, caller));
        let include = settings.global().ssh_config != Some(false);
        let failures = extras.chain([self.publish_hosts(caller, include)]).filter_map(Result::err);
        caller.warn_all(failures.map(|error| error.summary()));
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
}

fn new_record(
    name: &str,
    task: &Task,
    choice: &Choice,
    batch: &Batch<'_>,
    previous: Option<AllocationRecord>,
) -> Result<AllocationRecord> {
    let (id, dir, hold) = match &previous {
        Some(previous) => (previous.id.clone(), previous.dir.clone(), previous.hold + 1),
        None => {
            let id = format!("{name}-{}", random_hex(8));
            (
                id.clone(),
                format!("{}/.towline/allocations/{id}", choice.facts.base(batch.scope)?),
                1,
            )
        }
    };
    let mut record = AllocationRecord {
        id,
        name: name.into(),
        sites_file: choice.site.pool.access.file.clone(),
        dir,
        hold,
        placement: batch.placement.clone(),
        volumes: task
            .volumes
            .iter()
            .filter_map(|v| Some((v.path.clone(), v.host.clone()?)))
            .collect(),
        real_home: batch.scope.real_home.unwrap_or(false),
        blueprint: batch.blueprint(name),
        meshes: task.meshes.clone(),
        user: user_name(),
        ..AllocationRecord::default()
    };
    record.recipe.remember(previous.map(|previous| previous.recipe.trees).unwrap_or_default());
    Ok(record)
}

fn default_name() -> String {
    let user: String = user_name().chars().filter(char::is_ascii_alphanumeric).take(20).collect();
    format!("sky-{}-{user}", random_hex(4)).trim_end_matches('-').into()
}

pub fn check_name(name: String) -> Result<String> {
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
