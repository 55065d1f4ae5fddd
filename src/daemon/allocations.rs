//! Tells how allocations and their jobs stand.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Daemon;
use super::views::{allocation_view, job_view, live_job_view};
use crate::api;
use crate::api::views::{AllocationView, JobView};
use crate::base::caller::Caller;
use crate::base::deadline::Deadline;
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::model::state::JobState;
use crate::ssh::hosts::Hosts;
use crate::store::Phase;
use crate::work::allocation::Allocation;

impl Daemon {
    pub async fn status(
        &self,
        request: api::Status,
        caller: &Caller,
    ) -> Result<Vec<AllocationView>> {
        if request.refresh {
            caller
                .unless_gone(crate::work::discover::discover(
                    &self.allocations,
                    &self.managed,
                    caller,
                ))
                .await?;
        }
        let mut chosen = self.allocations.all();
        let matches = |pattern: &str, allocation: &Allocation| {
            wildmatch::WildMatch::new(pattern).matches(&allocation.name)
        };
        for name in request
            .names
            .iter()
            .filter(|name| !chosen.iter().any(|allocation| matches(name, allocation)))
        {
            caller.warn(format!("there is no allocation named `{name}`"));
        }
        chosen.retain(|allocation| {
            request.names.is_empty() || request.names.iter().any(|name| matches(name, allocation))
        });
        let doubts = freshen(&chosen, request.refresh, caller).await;
        for record in self.services().store.idled_since(timing::now() - timing::RECENT)? {
            let shown = request.names.is_empty()
                && chosen.iter().all(|own| own.name != record.name || own.record().is_done());
            if let (Phase::Ended { why, .. }, true) = (record.phase, shown) {
                caller.note(format!("{} was released: {why}.", record.name));
            }
        }
        let hosts = Hosts { paths: &self.services().paths, origin: &caller.origin };
        let views = chosen
            .iter()
            .zip(doubts)
            .filter(|(allocation, _)| !allocation.state().record.is_done());
        Ok(views
            .rev()
            .map(|(allocation, doubt)| {
                allocation_view(&allocation.state(), doubt, hosts.shortest(&allocation.name))
            })
            .collect())
    }

    /// The allocations that have lately released themselves. One whose name was used again is left out,
    /// since its logs are asked for by name.
    pub fn released(&self, request: api::Released) -> Result<Vec<api::ReleasedView>> {
        let (store, mut views) = (&self.services().store, Vec::new());
        for record in store.idled_since(timing::now() - timing::RECENT)? {
            let is_latest =
                store.latest_allocation(&record.name)?.is_some_and(|own| own.id == record.id);
            if let (Phase::Ended { why, .. }, Some(released_at), true) =
                (&record.phase, record.idled_at, is_latest)
            {
                let newest = store.jobs(&record.id)?.into_iter().rev().take(request.limit);
                let jobs = newest.map(|job| job_view(&job, &record)).collect();
                let (name, why) = (record.name.clone(), why.clone());
                views.push(api::ReleasedView { name, released_at, why, jobs });
            }
        }
        Ok(views)
    }

    pub async fn queue(
        &self,
        request: api::Queue,
        caller: &Caller,
    ) -> Result<indexmap::IndexMap<String, Vec<JobView>>> {
        let chosen = self.allocations.select_or_all(&request.names)?;
        let doubts = freshen(&chosen, false, caller).await;
        let listing = |(allocation, doubt): (&Arc<Allocation>, Option<Error>)| {
            caller.warn_all(doubt.map(|error| {
                format!("{}: showing what was last known: {}", allocation.name, error.summary())
            }));
            let state = allocation.state();
            let newest = state.jobs.values().rev().take(request.limit.unwrap_or(usize::MAX));
            (allocation.name.clone(), newest.map(|job| live_job_view(job, &state)).collect())
        };
        Ok(chosen.iter().zip(doubts).map(listing).collect())
    }

    pub async fn job(&self, request: api::Job, caller: &Caller) -> Result<JobView> {
        let allocation = self.allocations.named(&request.name)?;
        if !allocation.state().job(request.job_id).is_ok_and(|job| job.state.is_final()) {
            allocation.catch_up(caller).await?;
        }
        let state = allocation.state();
        Ok(live_job_view(state.job(request.job_id)?, &state))
    }

    pub async fn wait(&self, request: api::Wait, caller: &Caller) -> Result<api::Waited> {
        let deadline = Deadline::after(request.timeout);
        let allocation = self.allocations.named(&request.name)?;
        let ids = allocation.wait_for_jobs(&request.job_ids, deadline, caller).await?;
        let state = allocation.state();
        let view = |id| Ok(live_job_view(state.job(Some(id))?, &state));
        let jobs: Vec<_> = ids.into_iter().map(view).collect::<Result<_>>()?;
        Ok(api::Waited { code: api::outcome::of_jobs(&jobs), jobs })
    }

    pub async fn logs(&self, request: api::Logs, caller: &Caller) -> Result<api::Logged> {
        let allocation = self.allocations.named(&request.name)?;
        let job = allocation.logs(&request, caller).await?;
        let record = allocation.record();
        if let (Phase::Ended { why, details }, JobState::FailedDriver) = (&record.phase, job.state)
            && job.exit_code.is_none()
            && job.hold == record.hold
        {
            let (name, id) = (&record.name, job.id);
            let mut lines = vec![format!("{name} ended before job {id} did: {why}")];
            lines.extend(details.clone());
            if record.nodes.is_empty() && !record.released {
                lines.push(format!(
                    "It never came up. To launch it on any site again, first free the name with `tow down {name}`."
                ));
            }
            caller.warn(lines.join("\n  "));
        }
        if request.follow && request.rank.is_none() {
            self.tell_job_used(&record, &job, caller).await;
        }
        let job = job_view(&job, &record);
        Ok(api::Logged {
            status: job.status.to_string(),
            code: api::outcome::of_job(&job, false),
            job,
        })
    }
}

/// For each allocation, why its state could not be confirmed. A plain listing asks no questions,
/// repeats no refused login, and waits only a moment.
pub(super) async fn freshen(
    allocations: &[Arc<Allocation>],
    ask_slurm: bool,
    caller: &Caller,
) -> Vec<Option<Error>> {
    let quiet = Caller::background(caller.origin.clone());
    let freshen = async |allocation: &Arc<Allocation>| {
        let news = async {
            if ask_slurm {
                allocation.refresh(caller).await
            } else {
                allocation.catch_up(&quiet).await
            }
        };
        let limit = if ask_slurm { timing::CALL } else { timing::LISTING };
        let late = || {
            allocation
                .state()
                .trouble
                .clone()
                .unwrap_or_else(|| Error::no_answer("the cluster has not answered yet"))
        };
        tokio::time::timeout(limit, news).await.unwrap_or_else(|_| Err(late())).err()
    };
    join_all(allocations.iter().map(freshen)).await
}
