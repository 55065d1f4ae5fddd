//! `cancel`: ends jobs, and leaves their allocation.

use super::handle::Outage;
use super::{Allocation, Allocations, State};
use crate::api::Cancel;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::timing::Now;
use crate::base::{text, timing};
use crate::model::state::JobState;
use crate::script::protocol::Request;

impl Allocations {
    pub async fn cancel(&self, request: Cancel, caller: &Caller) -> Result<()> {
        crate::api::exactly_one(
            "jobs to cancel",
            &[request.all, request.newest, !request.job_ids.is_empty()],
        )?;
        for allocation in self.select(std::slice::from_ref(&request.name))? {
            allocation.catch_up(caller).await?;
            let ids = choose(&allocation.state(), &request, caller)?;
            // A job that has ended may have left daemons.
            let ended = request.job_ids.iter().filter(|id| !ids.contains(id));
            let link = allocation.state().link().cloned();
            if let Some(link) = link {
                link.tell(&Vec::from_iter(ended.map(|id| Request::Cancel(*id)))).await;
            }
            if !ids.is_empty() {
                let jobs = if ids.len() == 1 { "job" } else { "jobs" };
                caller
                    .confirm(format!("Cancel {jobs} {} on {}?", text::list(&ids), allocation.name))
                    .await?;
                allocation.cancel(&ids, caller).await?;
            }
        }
        Ok(())
    }
}

fn choose(state: &State, request: &Cancel, caller: &Caller) -> Result<Vec<u32>> {
    let name = &state.record.name;
    let mut ids = Vec::new();
    for id in &request.job_ids {
        let job = state.job(Some(*id))?;
        if !job.state.is_final() {
            ids.push(*id);
            continue;
        }
        let may_have_daemons =
            job.keeps_daemons && job.hold == state.record.hold && state.link().is_some();
        let more = if may_have_daemons { " Any daemons that it left are ended now." } else { "" };
        caller.note(format!("Job {id} on {name} has already ended: {}.{more}", job.state));
    }
    if request.job_ids.is_empty() {
        let unfinished = state.unfinished_jobs().rev();
        match request.all {
            true => ids.extend(unfinished.rev().map(|job| job.id)),
            false => ids.extend(
                unfinished.filter(|job| job.state > JobState::Pending).map(|job| job.id).next(),
            ),
        }
        if ids.is_empty() {
            caller.note(format!("No job is running on {name}. `tow queue {name}` lists them all."));
        }
    }
    Ok(ids)
}

impl Allocation {
    async fn cancel(&self, ids: &[u32], caller: &Caller) -> Result<()> {
        let own = ids.to_vec();
        let mark = move |state: &mut State, now: Now| {
            state.request_cancel(&own, now.epoch);
            Ok(state.record.clone())
        };
        let record = self.intend(mark).await?;
        // The newest go first, so that none starts in the place of an older one.
        let newest_first = || ids.iter().rev();
        let marks: String =
            newest_first().map(|id| format!(": >{id}/cancelled; rm -f {id}/secrets\n")).collect();
        let requests: Vec<_> = newest_first().map(|id| Request::Cancel(*id)).collect();
        let script = format!("cd {} || exit\n{marks}true", quote(&record.hold_dir().jobs()));
        let delivered = self.deliver(&record, &script, &requests, caller).await;
        let ended = |state: &State| {
            let jobs = state.jobs.values().filter(|job| ids.contains(&job.id));
            jobs.map(|job| job.state.is_final().then_some((job.id, job.state)))
                .collect::<Option<Vec<_>>>()
        };
        // They also end with their hold.
        if ended(&self.state()).is_none() {
            delivered?.or(|| Error::new("cannot reach the jobs' directory"))?;
        }
        let own = ids.to_vec();
        let close_if_queued = move |state: &mut State, now: Now| {
            let is_queued = state.is_queued();
            state.close_jobs(|job| is_queued && own.contains(&job.id), now.epoch)
        };
        self.note(close_if_queued).await;
        let Ok(ended) =
            tokio::time::timeout(timing::CANCEL, self.until(caller, Outage::GiveUp, ended)).await
        else {
            return Err(Error::no_answer("the jobs were told to stop, and have not yet").hint(
                format!(
                    "`tow queue {0}` shows when they have; `tow down {0}` ends everything",
                    self.name
                ),
            ));
        };
        for (id, state) in ended? {
            caller.note(match state {
                JobState::Cancelled => format!("Cancelled job {id} on {}.", self.name),
                other => format!("Job {id} on {} had already ended: {other}.", self.name),
            });
        }
        Ok(())
    }
}
