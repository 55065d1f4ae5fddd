//! A launch that has no nodes yet: read from a command's request, or from what an earlier daemon stored.
//!
//! Secrets are never stored with it. A new daemon reads them back from the queued job's own file, just before
//! that is removed.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Allocation, Allocations, lifetime};
use crate::api::{self, Launch};
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::text::split_credentials;
use crate::model::plan::Candidate;
use crate::model::settings::Settings;
use crate::model::task::{Assignment, Purpose, Task, Workdir};
use crate::script::layout;
use crate::store::{AllocationRecord, Fallback};
use crate::work::files::{Sources, Target};
use crate::work::placement::{Choice, PlaceOptions, Placed};

pub(super) struct PendingLaunch {
    pub name: String,
    pub request: Launch,
    pub task: Task,
    pub settings: Settings,
    pub sources: Sources,
    /// Those that are left to try, best first.
    pub choices: VecDeque<Choice>,
    /// The sites that had not answered when the choices were made.
    pub late: Vec<String>,
    /// The one that Slurm took last, if this daemon submitted it.
    pub taken: Option<Choice>,
    /// The tag of its latest try.
    pub tag: String,
    /// What each of its holds stores of it.
    pub fallback: Fallback,
}

impl PendingLaunch {
    pub fn take_in(&mut self, placed: Placed) {
        (self.choices, self.late) = (placed.choices.into(), placed.late);
    }

    pub fn has_others(&self) -> bool {
        !self.choices.is_empty() || !self.late.is_empty()
    }

    /// Each try then gets the directory that the name already has.
    pub fn keep_files_of(&mut self, previous: &AllocationRecord) -> Result<()> {
        let (name, site) = (&previous.name, &previous.placement.site);
        let alternatives = &mut self.task.alternatives;
        alternatives.retain(|own| own.site.as_ref().is_none_or(|named| named == site));
        alternatives.iter_mut().for_each(|own| own.site = Some(site.clone()));
        if alternatives.is_empty() {
            return Err(Error::new(format!(
                "{name} has its files on {site}, and the task names another site"
            ))
            .hint(format!("choose another name, or free this one with `tow down {name}`")));
        }
        self.fallback.keeps_files = true;
        Ok(())
    }
}

/// Whether a variable says where the user's settings or sites are.
fn locates_settings(name: &str) -> bool {
    let is_ours = ["TOW_", "SKYPILOT_"].iter().any(|own| name.starts_with(own));
    name == "HOME" || (is_ours && name.ends_with("_CONFIG"))
}

/// The request without its secrets. `None` if the task's own text holds one.
fn storable(mut request: Launch, task: &Task) -> Option<serde_json::Value> {
    let has_password = matches!(&task.workdir, Some(Workdir::Git { url, .. }) if split_credentials(url).1.is_some());
    request.notify = None;
    request.task.overrides.variables.retain(|own| !task.variables.is_secret(&own.name));
    serde_json::to_value(&request).ok().filter(|_| !has_password && !request.task.holds_secrets())
}

impl Allocations {
    pub(super) async fn read_launch(
        &self,
        name: String,
        request: Launch,
        caller: &Caller,
    ) -> Result<PendingLaunch> {
        let (mut task, settings) =
            request.task.load(Purpose::Launch, &self.services.paths, caller)?;
        task.setup.take_if(|_| request.no_setup);
        let env = caller.origin.env.clone().into_iter();
        let fallback = Fallback {
            request: storable(request.clone(), &task),
            cwd: caller.origin.cwd.to_string_lossy().into_owned().into(),
            env: env.filter(|(name, _)| locates_settings(name)).collect(),
            retries: request.retry_until_up,
            ..Fallback::default()
        };
        let (sources, choices) = (self.scan(&task, caller).await?, VecDeque::new());
        Ok(PendingLaunch {
            name,
            request,
            task,
            settings,
            sources,
            choices,
            late: Vec::new(),
            taken: None,
            tag: String::new(),
            fallback,
        })
    }

    /// The launch of an allocation that is moving, with the places that it has not tried, and a caller like its own.
    pub(super) async fn read_stored_launch(
        &self,
        allocation: &Allocation,
        stored: Fallback,
    ) -> Result<(PendingLaunch, Caller)> {
        let state = allocation.state();
        let secrets = state.hold.secrets.clone().unwrap_or_default();
        let has_secrets = secrets.len() == state.record.recipe.secrets.len();
        let Some(request) = stored.request.clone().filter(|_| has_secrets) else {
            return Err(Error::new("its secrets were lost with the daemon that launched it"));
        };
        let mut request: Launch =
            serde_json::from_value(request).context("cannot read its launch")?;
        let secrets =
            secrets.into_iter().map(|(name, value)| Assignment { name, value, secret: true });
        request.task.overrides.variables.extend(secrets);
        let mut env = allocation.remote(allocation.record())?.caller.origin.env.clone();
        env.retain(|name, _| !locates_settings(name));
        env.extend(stored.env.clone());
        let caller =
            Caller::background(Arc::new(api::Origin { cwd: stored.cwd.clone(), env }.into()));
        let mut launch = self.read_launch(allocation.name.clone(), request, &caller).await?;
        if stored.keeps_files {
            launch.keep_files_of(&state.record)?;
        }
        let options = PlaceOptions { all: true, will_submit: true, ..PlaceOptions::default() };
        launch.choices =
            match self.services.place(&launch.task, &launch.settings, options, &caller).await {
                Err(_) if launch.request.retry_until_up => VecDeque::new(),
                placed => placed?.choices.into(),
            };
        launch.choices.retain(|choice| !stored.tried.contains(&choice.candidate.placement.place()));
        Ok((PendingLaunch { fallback: stored, tag: state.record.tag(), ..launch }, caller))
    }

    pub(super) async fn place(
        &self,
        launch: &PendingLaunch,
        is_dry_run: bool,
        caller: &Caller,
    ) -> Result<Placed> {
        let retry = launch.request.retry_until_up;
        let all = is_dry_run || launch.request.race || launch.settings.global().race == Some(true);
        let options = PlaceOptions { all, retry, managed: false, will_submit: !is_dry_run };
        self.services.place(&launch.task, &launch.settings, options, caller).await
    }

    /// Adds the choices of the sites that the launch did not wait for at first.
    pub(super) async fn ask_late_sites(&self, launch: &mut PendingLaunch, caller: &Caller) {
        let late = std::mem::take(&mut launch.late);
        if late.is_empty() {
            return;
        }
        let options = PlaceOptions { all: true, will_submit: true, ..PlaceOptions::default() };
        let placing = self.services.place(&launch.task, &launch.settings, options, caller);
        let choices = caller.unless_gone(placing).await.map(|own| own.choices).unwrap_or_default();
        launch.choices.extend(choices.into_iter().filter(|own| late.contains(&own.site.name)));
    }

    /// Shows the best placement, or all of a race's, and refuses what could not work there.
    pub(super) async fn preview(
        &self,
        launch: &PendingLaunch,
        races: bool,
        caller: &Caller,
    ) -> Result<()> {
        let (choice, record) = (&launch.choices[0], self.draft(launch, &launch.choices[0])?);
        let shown = launch.choices.iter().take(if races { usize::MAX } else { 1 });
        shown.for_each(|choice| caller.note(choice.describe(&launch.name)));
        if record.autostop.minutes > 0 {
            caller.note(format!("  autostop    it {}", lifetime::describe(record.autostop)));
        }
        Target::of(&choice.site, &record).check(&launch.task, &launch.sources, caller).await
    }

    /// Before a later try, takes in the user's files as they are now, and whatever `sync` has sent meanwhile.
    pub(super) async fn scan_again(
        &self,
        launch: &mut PendingLaunch,
        caller: &Caller,
    ) -> Result<()> {
        let Some(last) = self.current(&launch.name).filter(|own| own.state().is_moving()) else {
            return Ok(());
        };
        let sync = !launch.fallback.keeps_files && !last.record().recipe.trees.is_empty();
        // The first scan has given its notices.
        let quiet = Caller::background(caller.origin.clone());
        launch.sources = self.scan_for(&last, &launch.task, sync, &quiet).await?;
        Ok(())
    }

    /// The record of a try at `choice`.
    pub(super) fn draft(
        &self,
        launch: &PendingLaunch,
        choice: &Choice,
    ) -> Result<AllocationRecord> {
        let PendingLaunch { name, task, .. } = launch;
        let (batch, Candidate { scope, wanted, .. }) = (choice.batch(task)?, &choice.candidate);
        let id = format!("{name}-{}", random_hex(8));
        let autostop = launch.request.autostop().over(wanted.autostop.or(scope.autostop));
        let mut record = AllocationRecord {
            dir: layout::allocation(&choice.root()?, &id),
            hold: 1,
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
            autostop: autostop.unwrap_or_default(),
            meshes: task.meshes.clone(),
            user: user_name(),
            ..AllocationRecord::default()
        };
        if let Some(previous) = self.current(name).filter(|_| launch.fallback.keeps_files) {
            let (hold, previous) = (previous.state().next_hold(), previous.record());
            (record.id, record.dir, record.hold) = (previous.id, previous.dir, hold);
            record.recipe.trees = previous.recipe.trees;
        }
        record.recipe.remember(launch.sources.roots());
        Ok(record)
    }
}
