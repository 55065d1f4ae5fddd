//! Submits an allocation's batch job, at most once.

use std::sync::Arc;

use super::handle::Outage;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, watch};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::paths::random_hex;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::task::Login;
use crate::script;
use crate::site::Site;
use crate::site::cluster::{Order, RefusalReason};
use crate::store::{AllocationRecord, Phase};
use crate::work::batch::{self, Submitted};
use crate::work::files::Target;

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
        (record.launched_at, record.has_workers) = (timing::now(), true);
        let before = self.with_id(&record.id).map(|stopped| stopped.record());
        let allocation = self.install(record.clone(), caller)?;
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

        let hold = record.hold_dir().to_string();
        let shared = AllocationRecord { fallback: None, ..record.clone() };
        let about = serde_json::json!({"format": script::FORMAT, "allocation": shared});
        let draft = format!("{}/.new-{}", record.dir, random_hex(8));
        // The journal starts with a line because another host's cache hides the growth of an empty file.
        // The rename shows other computers a whole hold, and fails if one of them was first.
        let prepare = format!(
            "{} && umask 077 && draft={} && mkdir \"$draft\" \"$draft/jobs\" && cd \"$draft\" || exit\n\
             trap '[[ ! -e $draft ]] || remove_tree \"$draft\"' EXIT\n\
             echo '{} format {}' >events && echo {} >autostop &&\n\
             printf '%s\\n' {} >record.json && printf %s {} >batch.sh || exit\n{}{}\n\
             mv -T \"$draft\" {hold} 2>/dev/null || {{ [[ ! -e {hold} ]] || section taken; exit 1; }}",
            Target::make_directory(&record.dir),
            quote(&draft),
            record.launched_at,
            script::FORMAT,
            record.autostop.line(),
            quote(&about.to_string()),
            quote(&record.blueprint.allocation(&record.tag(), &record.dir, &hold)),
            login.map(script::write_login).unwrap_or_default(),
            job.map(|job| job.script(&draft)).unwrap_or_default(),
            hold = quote(&hold),
        );

        let mut arguments = record.blueprint.arguments(&record.tag());
        arguments.extend(["--output=slurm.log".into(), "batch.sh".into()]);
        let mut jobs = [allocation.state().batch_job()];
        let submission = jobs[0].submission.clone();
        let order = Order { submission: &submission, prepare: &prepare, arguments: &arguments };
        // `install` has stored the intent.
        match batch::submit(&site.cluster(caller), &order, &mut jobs, |_| Ok(())).await? {
            Submitted::Yes(complaint) => {
                caller.warn_all(complaint.map(|own| {
                    format!(
                        "sbatch queued the job, though it said: {}",
                        own.error.details.join("; ")
                    )
                }));
                allocation.set(|state| {
                    state.record.slurm_id = jobs[0].id.take();
                    state.record.phase =
                        Phase::Queued { reason: "None".into(), expected_start: None };
                });
                watch::start(&allocation);
            }
            Submitted::No(refusal) if refusal.reason == RefusalReason::Unprepared => {
                allocation.note(|state| {
                    state.record.never_ran = true;
                    state.jobs.retain(|own, _| Some(*own) != id);
                    state.end(
                        "its files could not be written".into(),
                        refusal.error.details.clone(),
                        timing::now(),
                    );
                    id
                });
                // The hold's number may be another computer's, and so must not stay on record here.
                before.map(|stopped| self.install(stopped, caller)).transpose()?;
                return Err(refusal.error);
            }
            Submitted::No(refusal) => {
                allocation.note(|state| {
                    state.record.never_ran = true;
                    state.end(
                        "Slurm refused it".into(),
                        refusal.error.details.clone(),
                        timing::now(),
                    )
                });
                let tidy = format!(
                    "cd {} && {} && echo stop >released",
                    quote(&hold),
                    script::FORGET_SECRETS
                );
                let _ = site.run(caller, &tidy).await;
                return Err(refusal.error);
            }
            Submitted::Perhaps(error) => {
                caller.warn(format!(
                    "{}; looking for the job before anything else is done",
                    error.summary()
                ));
                if !allocation.was_submitted(caller).await? {
                    return Err(allocation.state().gone().unwrap_or(error));
                }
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

impl Allocation {
    /// Has the watcher find the job, or rule it out for good.
    async fn was_submitted(self: &Arc<Self>, caller: &Caller) -> Result<bool> {
        watch::start(self);
        let known = |state: &State| {
            (state.record.slurm_id.is_some() || state.record.has_ended())
                .then_some(state.record.slurm_id.is_some())
        };
        self.until(caller, Outage::GiveUp, known).await.map_err(|error| {
            error.hint(format!(
                "the job may exist; `tow status` will tell, and `tow down {}` releases it",
                self.name
            ))
        })
    }
}
