//! Submits an allocation's batch job, at most once.

use std::sync::Arc;

use super::handle::Outage;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, watch};
use crate::caller::Caller;
use crate::error::Result;
use crate::shell::quote;
use crate::site::{Site, Submission};
use crate::store::{AllocationRecord, Phase};
use crate::sync::Target;
use crate::task::Login;
use crate::{locked, render, timing};

impl Allocations {
    /// Stores the intent, then submits, with the first job already in place.
    pub(super) async fn acquire(
        &self,
        mut record: AllocationRecord,
        site: &Site,
        login: Option<&Login>,
        mut job: Option<NewJob>,
        caller: &Caller,
    ) -> Result<(Arc<Allocation>, Option<u32>)> {
        let store = &self.services.store;
        record.launched_at = timing::now();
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
        {
            let mut current = locked(&self.current);
            current.retain(|other| other.state().record.id != record.id);
            current.push(allocation.clone());
        }

        let hold = record.hold_dir(record.hold);
        let about = serde_json::json!({"format": render::FORMAT, "allocation": record});
        // The journal starts with a line because another host's cache hides the growth of an empty file.
        let prepare = format!(
            "{} && umask 077 && mkdir {hold} {hold}/jobs && cd {hold} && echo '{} format {}' >events && echo {} >autostop &&\n\
             printf '%s\\n' {} >record.json && printf %s {} >batch.sh || exit\n{}{}",
            Target::make_directory(&record.dir),
            record.launched_at,
            render::FORMAT,
            record.autostop.line(),
            quote(&about.to_string()),
            quote(&record.blueprint.allocation(&record.tag(), &record.dir, &hold)),
            login.map(render::write_login).unwrap_or_default(),
            job.map(|job| job.script(&hold)).unwrap_or_default(),
            hold = quote(&hold),
        );

        let mut arguments = record.blueprint.arguments(&record.tag());
        arguments.extend(["--output=slurm.log".into(), "batch.sh".into()]);
        match site.submit(caller, &prepare, &hold, &arguments, "slurm-job-id").await {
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
                let _ = site
                    .run(caller, &format!("cd {} && {}", quote(&hold), render::FORGET_SECRETS))
                    .await;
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
        allocation.resume_forwards();
        let slurm_id = allocation.record().slurm_id.unwrap_or_default();
        tracing::info!(allocation = record.name, site = site.name, slurm_id, "submitted");
        caller.note(format!("Submitted {} as Slurm job {slurm_id}.", record.name));
        Ok((allocation, id))
    }
}
