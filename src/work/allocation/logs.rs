//! `logs`: follows a job's output, through the link while it is being written.

use std::time::Instant;

use super::handle::Outage;
use super::link::Link;
use super::{Allocation, State};
use crate::api::Logs;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::timing;
use crate::model::state::JobState;
use crate::ssh::transport::Output;
use crate::store::JobRecord;
use crate::work::logs::{Read, Reader, Style};

impl State {
    fn waiting_for(&self, job: &JobRecord) -> &'static str {
        let others = || self.unfinished_jobs().filter(|other| other.id != job.id);
        if self.hold.in_grace {
            "new nodes, since these were preempted"
        } else if others().any(|other| other.state == JobState::SettingUp) {
            "a setup to end"
        } else if job.gpus > 0 && others().any(|other| other.gpus > 0 && other.id < job.id) {
            "earlier jobs to free their GPUs"
        } else {
            "the runner to start it"
        }
    }
}

impl Allocation {
    /// Sends the job's output to the caller, and returns the job as it stood at the last read.
    pub async fn logs(&self, request: &Logs, caller: &Caller) -> Result<JobRecord> {
        self.catch_up_until(caller, |state| state.is_current() || state.hold.cannot_enter).await?;
        let id = self.state().job(request.job_id)?.id;
        // Until then, the job's directory may yet be another.
        let is_placed = |state: &State| {
            let moves = state.record.fallback.as_ref().is_some_and(|own| own.job == Some(id));
            !moves || !request.follow || state.job(Some(id)).is_ok_and(|job| job.state.is_final())
        };
        self.until(caller, Outage::SitOut, |state| is_placed(state).then_some(())).await?;
        let (record, mut job) = (self.record(), self.state().job(Some(id))?.clone());
        let style = Style {
            name: job.name.clone().unwrap_or("task".into()),
            alone: record.placement.nodes == 1,
            color: request.color,
            points: job.points.clone(),
            bare: request.rank.is_some(),
        };
        let ranks = match request.rank {
            Some(rank) if rank >= job.ranks() => {
                return Err(Error::usage(format!("job {} has no rank {rank}", job.id))
                    .hint(format!("its ranks are 0 to {}", job.ranks() - 1)));
            }
            Some(rank) => rank..rank + 1,
            None => 0..job.ranks(),
        };
        let dir = record.job_dir(&job);
        let mut reader = Reader::new(&dir, ranks, style, request.tail);
        let outage = if request.follow { Outage::SitOut } else { Outage::GiveUp };
        let mut grew_at = Instant::now();
        let (mut failed_link, mut told_pending, mut is_unread) = (None::<Link>, false, true);
        loop {
            // Once nothing writes to it any more, a log is read from the login node.
            let source = |state: &State| {
                let job = JobRecord::clone(state.jobs.get(&id)?);
                let link = state.link().cloned().filter(|link| {
                    !failed_link.as_ref().is_some_and(|failed| failed.is_same(link))
                });
                let written = state.record.has_ended()
                    || (state.hold.cannot_enter && job.state > JobState::Pending)
                    || job.hold != state.record.hold
                    || (job.state.is_final() && state.is_queued())
                    || (state.hold.suspended && (job.state.is_final() || !request.follow));
                if job.state <= JobState::Pending && !request.follow {
                    return Some((job, None));
                }
                (written || (link.is_some() && (state.is_ready() || job.state.is_final())))
                    .then(|| (job, Some(link.filter(|_| !written))))
            };
            let was_ready = self.state().is_ready();
            let (now, source) = self.until(caller, outage, source).await?;
            job = now;
            if !was_ready {
                grew_at = Instant::now();
            }
            let Some(link) = source else { return Ok(job) };
            let is_fresh = std::mem::replace(&mut is_unread, job.state <= JobState::Pending);
            if is_fresh && request.follow && job.state > JobState::Pending && !job.state.is_final()
            {
                let has_ended =
                    self.wait_for(|state| state.unfinished_jobs().all(|own| own.id != id));
                let _ = tokio::time::timeout(timing::QUICK_JOB, has_ended).await;
                continue;
            }
            let last = job.state.is_final() || !request.follow;
            if job.state > JobState::Pending {
                let script = reader.script(link.is_some() && record.placement.nodes == 1);
                let output = match self.read(link.as_ref(), script, caller).await {
                    Err(error) if error.kind == Kind::NoAnswer && link.is_some() => {
                        failed_link = link;
                        continue;
                    }
                    output => output?,
                };
                // A job that was cancelled before its launch moved is not written to the new place.
                let never_ran = job.state == JobState::Cancelled && job.started_at.is_none();
                if never_ran && output.has("absent") {
                    return Ok(job);
                }
                match reader.take(output, last, caller).await? {
                    Read::Complete => return Ok(job),
                    Read::More => continue,
                    Read::Some => grew_at = Instant::now(),
                    Read::Nothing => {}
                }
            } else if !told_pending && grew_at.elapsed() > timing::NOTICEABLE {
                told_pending = true;
                let awaited = self.state().waiting_for(&job);
                caller.note(format!("Job {id} is waiting for {awaited}."));
            }
            let moved_on =
                self.wait_for(|state| state.jobs.get(&id).is_none_or(|now| now.state != job.state));
            caller
                .unless_gone(async {
                    Ok(tokio::time::timeout(timing::log_poll(grew_at.elapsed()), moved_on)
                        .await
                        .is_ok())
                })
                .await?;
        }
    }

    async fn read(&self, link: Option<&Link>, script: String, caller: &Caller) -> Result<Output> {
        match link {
            Some(link) => link.call(script).await,
            None => self.reach(caller).await?.run(caller, &script).await,
        }
    }
}
