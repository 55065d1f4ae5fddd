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
        let others =
            || self.jobs.values().filter(|other| other.id != job.id && !other.state.is_final());
        if self.in_grace {
            "new nodes, since these were preempted"
        } else if others().any(|other| other.state == JobState::SettingUp) {
            "a setup to end"
        } else if job.gpus > 0 && others().any(|other| other.gpus > 0 && other.id < job.id) {
            "earlier jobs to free their GPUs"
        } else {
            "the runner to start it"
        }
    }

    /// The job with that number, or the latest.
    pub fn job(&self, id: Option<u32>) -> Result<&JobRecord> {
        let name = &self.record.name;
        let found = id.map_or(self.jobs.values().next_back(), |id| self.jobs.get(&id));
        found.ok_or_else(|| {
            let error = match id {
                Some(id) => Error::new(format!("{name} has no job {id}"))
                    .hint(format!("`tow queue {name}` lists its jobs")),
                None => Error::new(format!("{name} has no jobs"))
                    .hint(format!("`tow exec {name} COMMAND` runs one")),
            };
            error.kind(Kind::NoSuchJob)
        })
    }
}

impl Allocation {
    /// Sends the job's output to the caller, and returns the job as it stood at the last read.
    pub async fn logs(&self, request: &Logs, caller: &Caller) -> Result<JobRecord> {
        self.catch_up_until(caller, |state| state.is_current() || state.cannot_enter).await?;
        let mut job = self.state().job(request.job_id)?.clone();
        let record = self.record();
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
        let (mut failed_link, mut told_pending) = (None::<Link>, false);
        let id = job.id;
        loop {
            // Once nothing writes to it any more, a log is read from the login node.
            let source = |state: &State| {
                let job = state.jobs.get(&id)?.clone();
                let link = state.link.clone().filter(|link| {
                    !failed_link.as_ref().is_some_and(|failed| failed.is_same(link))
                });
                let written = state.record.has_ended()
                    || (state.cannot_enter && job.state > JobState::Pending)
                    || job.hold != state.record.hold
                    || (job.state.is_final() && state.is_queued())
                    || (state.suspended && (job.state.is_final() || !request.follow));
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
            let mut changes = self.changes();
            let moved_on = changes
                .wait_for(|state| state.jobs.get(&id).is_none_or(|now| now.state != job.state));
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
