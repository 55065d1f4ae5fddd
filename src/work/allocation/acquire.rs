//! Submits an allocation's batch job, at most once.

use std::sync::Arc;

use super::handle::Outage;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, hooks};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result, catching_bugs};
use crate::base::paths::random_hex;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::task::{Login, Task};
use crate::script;
use crate::site::Site;
use crate::site::cluster::{Order, Refusal, RefusalReason};
use crate::store::AllocationRecord;
use crate::work::batch::{self, Submitted};

impl Allocations {
    /// Stores the intent, then submits, with the first job already in place. Needs the name's turn.
    pub(super) async fn acquire(
        &self,
        mut record: AllocationRecord,
        site: &Site,
        task: &Task,
        job: Option<NewJob>,
        caller: &Caller,
    ) -> Result<Arc<Allocation>> {
        (record.launched_at, record.has_workers) = (timing::now(), true);
        let before = self.current(&record.name).map(|own| own.state());
        let first = job.as_ref().map(|job| job.record.clone());
        let begin = |state: &mut State, record, now| state.begin(record, first, now);
        let (allocation, has_job) = self.install(record, caller, begin).await?;
        let (record, job) = (allocation.record(), job.filter(|_| has_job));

        let hold = record.hold_dir().to_string();
        let prepare = write_hold(&record, task, job.as_ref(), "");
        let mut arguments = record.blueprint.arguments(&record.tag());
        arguments.extend(["--output=slurm.log".into(), "batch.sh".into()]);
        let mut jobs = [allocation.state().batch_job()];
        let submission = jobs[0].submission.clone();
        let order = Order {
            submission: &submission,
            prepare: &prepare,
            arguments: &arguments,
            typed_in: None,
        };
        // `install` has stored the intent.
        let cluster = site.cluster(caller);
        let submitted = catching_bugs(batch::submit(&cluster, &order, &mut jobs, |_| Ok(()))).await;
        match submitted.unwrap_or_else(Submitted::Perhaps) {
            Submitted::Yes(complaint) => {
                let said = complaint.map(|own| own.error.details.join("; "));
                caller.warn_all(
                    said.map(|said| format!("sbatch queued the job, though it said: {said}")),
                );
                let slurm_id = jobs[0].id.take();
                allocation.note(|state, _| state.submitted(slurm_id)).await;
            }
            Submitted::No(Refusal { reason: RefusalReason::Unprepared, error }) => {
                let (before, cause) =
                    (before.filter(|own| own.record.id == record.id), error.clone());
                let undo = move |state: &mut State, now| match before {
                    Some(before) => state.take_back(&before),
                    None => state.refused("its files could not be written", &cause, now),
                };
                allocation.note(undo).await;
                return Err(error);
            }
            Submitted::No(Refusal { error, .. }) => {
                let cause = error.clone();
                allocation
                    .note(move |state, now| state.refused("Slurm refused it", &cause, now))
                    .await;
                let tidy = format!(
                    "cd {} && {} && echo stop >released",
                    quote(&hold),
                    script::FORGET_SECRETS
                );
                let _ = site.run(caller, &tidy).await;
                return Err(error);
            }
            Submitted::Perhaps(error) => allocation.find_submission(error, caller).await?,
        }
        allocation.resume_forwards().await;
        let slurm_id = allocation.record().slurm_id.unwrap_or_default();
        tracing::info!(allocation = record.name, site = site.name, slurm_id, "submitted");
        caller.note(format!("Submitted {} as Slurm job {slurm_id}.", record.name));
        Ok(allocation)
    }
}

/// Shell text that makes the directory of the record's hold, with its first job. `suffix` is added to the name of its record.
pub(super) fn write_hold(
    record: &AllocationRecord,
    task: &Task,
    job: Option<&NewJob>,
    suffix: &str,
) -> String {
    let login = Login::of(&task.variables).ok().flatten().filter(|_| record.blueprint.logs_in);
    let hold = record.hold_dir().to_string();
    let shared = AllocationRecord { fallback: None, ..record.clone() };
    let about = serde_json::json!({"format": script::FORMAT, "allocation": shared});
    let draft = format!("{}/.new-{}", record.dir, random_hex(8));
    // The journal starts with a line because another host's cache hides the growth of an empty file.
    // The rename shows other computers a whole hold, and fails if one of them was first.
    format!(
        "umask 077 && draft={} job=jobs/{} && mkdir -p {} \"$draft/$job\" && cd \"$draft\" || exit\n\
             trap '[[ ! -e $draft ]] || remove_tree \"$draft\"' EXIT\n\
             echo '{} format {}' >events && echo {} >autostop &&\n\
             printf '%s\\n' {} >record.json{suffix} && printf %s {} >batch.sh || exit\n{}{}\n\
             mv -T \"$draft\" {hold} 2>/dev/null || {{ [[ ! -e {hold} ]] || section taken; exit 1; }}",
        quote(&draft),
        job.map(|job| job.record.id.to_string()).unwrap_or_default(),
        quote(&record.workdir()),
        record.launched_at,
        script::FORMAT,
        record.autostop.line(),
        quote(&about.to_string()),
        quote(&record.blueprint.allocation(&record.tag(), &record.dir, &hold)),
        login.as_ref().map(script::write_login).unwrap_or_default()
            + &hooks::list_mounts(record)
            + &hooks::write_hold_job(record, task),
        job.map(NewJob::write).unwrap_or_default(),
        hold = quote(&hold),
    )
}

impl Allocation {
    /// Has the owner find a job whose sbatch ended in `error`, or rule it out for good.
    async fn find_submission(&self, error: Error, caller: &Caller) -> Result<()> {
        caller
            .warn(format!("{}; looking for the job before anything else is done", error.summary()));
        self.note(|state, _| state.in_doubt()).await;
        let known = |state: &State| match state.record.slurm_id {
            Some(_) => Some(Ok(())),
            None => state.record.has_ended().then(|| state.gone().map_or(Ok(()), Err)),
        };
        self.until(caller, Outage::GiveUp, known).await.map_err(|error| {
            error.hint(format!(
                "the job may exist; `tow status` will tell, and `tow down {}` releases it",
                self.name
            ))
        })?
    }
}
