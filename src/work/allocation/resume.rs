//! Takes up a launch whose daemon ended before it had nodes, so that it can still go on to another place.
//!
//! Its request is stored, and placed anew without the places that were tried. Secrets are never stored
//! here: they are read back from the queued job's own file, just before that is removed.

use std::sync::Arc;

use super::fallback::PendingLaunch;
use super::launch::pin_to_previous_site;
use super::{Allocation, Allocations, State};
use crate::api::Launch;
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Context, Error, Result};
use crate::base::text::split_credentials;
use crate::model::task::{Assignment, Purpose, Task, Workdir};
use crate::store::{Fallback, Phase};
use crate::work::placement::PlaceOptions;

/// `None` if the task's own text holds a secret.
pub fn storable(
    request: &Launch,
    task: &Task,
    keeps_files: bool,
    caller: &Caller,
) -> Option<Fallback> {
    let has_password = matches!(&task.workdir, Some(Workdir::Git { url, .. }) if split_credentials(url).1.is_some());
    if has_password || request.task.holds_secrets() {
        return None;
    }
    let mut request = request.clone();
    request.task.overrides.variables.retain(|own| !task.variables.is_secret(&own.name));
    let is_place = |name: &str| {
        name == "HOME"
            || (name.ends_with("_CONFIG")
                && ["TOW_", "SKYPILOT_"].iter().any(|own| name.starts_with(own)))
    };
    Some(Fallback {
        request: serde_json::to_value(request).ok()?,
        cwd: caller.origin.cwd.to_str()?.into(),
        env: caller.origin.env.clone().into_iter().filter(|(name, _)| is_place(name)).collect(),
        tried: Vec::new(),
        has_others: false,
        has_job: false,
        job_was_cancelled: false,
        keeps_files,
    })
}

impl Allocations {
    /// Must come before the allocation's watcher starts.
    pub(super) fn resume_launch(self: &Arc<Self>, allocation: &Arc<Allocation>) {
        let Some(stored) = allocation.record().fallback else { return };
        allocation.set(|state| {
            (state.has_fallback, state.secrets) = (stored.has_others, Some(Vec::new()))
        });
        let (this, allocation) = (self.clone(), allocation.clone());
        tokio::spawn(async move {
            let is_decided =
                |state: &State| state.is_ready() || state.record.has_ended() || state.retired;
            drop(allocation.changes().wait_for(is_decided).await);
            let outcome = match allocation.record().may_go_elsewhere() {
                true => this.go_on(&allocation, stored).await,
                false => Ok(()),
            };
            allocation.set(|state| {
                state.end_retries();
                if let (Err(error), Phase::Ended { why, .. }) = (outcome, &mut state.record.phase) {
                    *why += &format!("; it went nowhere else: {}", error.summary());
                }
            });
        });
    }

    async fn go_on(&self, allocation: &Arc<Allocation>, stored: Fallback) -> Result<()> {
        let record = allocation.record();
        let mut request: Launch =
            serde_json::from_value(stored.request.clone()).context("cannot read its launch")?;
        if !stored.has_others && !request.retry_until_up {
            return Ok(());
        }
        let mut env = allocation.background()?.1.origin.env.clone();
        env.retain(|name, _| !name.ends_with("_CONFIG"));
        env.extend(stored.env.clone());
        let caller = &Caller::background(Arc::new(Origin::from(crate::api::Origin {
            cwd: stored.cwd.clone(),
            env,
        })));
        let secrets = allocation.state().secrets.clone().unwrap_or_default();
        if secrets.len() < record.recipe.secrets.len() {
            return Err(Error::new("its secrets were lost with the daemon that launched it"));
        }
        let secrets =
            secrets.into_iter().map(|(name, value)| Assignment { name, value, secret: true });
        request.task.overrides.variables.extend(secrets);
        let (mut task, settings) =
            request.task.load(Purpose::Launch, &self.services.paths, caller)?;
        task.setup.take_if(|_| request.no_setup || stored.job_was_cancelled);
        task.run.take_if(|_| stored.job_was_cancelled);
        if stored.keeps_files {
            pin_to_previous_site(&mut task, &record, caller)?;
        }
        let place_options = PlaceOptions {
            all: true,
            retry: request.retry_until_up,
            managed: false,
            will_submit: true,
        };
        let mut choices = match self
            .services
            .place(&task, &settings, PlaceOptions { retry: false, ..place_options }, caller)
            .await
        {
            Err(_) if request.retry_until_up => Vec::new(),
            placed => placed?,
        };
        choices.retain(|choice| !stored.tried.contains(&choice.candidate.placement.place()));
        let job = stored.has_job.then(|| allocation.state().next_job_id() - 1);
        let launch = PendingLaunch {
            name: record.name,
            sources: self.scan(&task, caller).await?,
            task,
            settings,
            autostop: request.autostop(),
            place_options,
            choices: choices.into(),
            latest: None,
            keeps_files: stored.keeps_files,
            stored: Some(stored),
            tried: None,
        };
        self.fall_back(launch, (allocation.clone(), job), caller).await.map(drop)
    }
}
