//! Asks Slurm about any of the user's jobs, whoever submitted it.

use super::Site;
use super::jobs::squeue_as;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::shell::quote;
use crate::model::slurm::details::{self, JobDetails, JobId};

impl Site {
    /// The user's jobs that have not ended. An array's queued members share a row.
    pub async fn live_jobs(&self, caller: &Caller) -> Result<Vec<JobDetails>> {
        let script = format!(
            "SLURM_TIME_FORMAT=%s squeue --noheader --all --user=\"$UID\" --Format='{}'",
            details::squeue_format()
        );
        Ok(details::from_squeue(&self.answered(self.run(caller, &script).await?)?.text("")))
    }

    /// The job, or each member of that array, from the accounts if the controller has forgotten it.
    /// There is at least one, and it is the user's own.
    pub async fn job_details(&self, caller: &Caller, id: &JobId) -> Result<Vec<JobDetails>> {
        let jobs = format!("--jobs={}", quote(id.for_query()));
        let ask = async |script: String| {
            self.run(caller, &format!("echo \"$UID\"; section jobs; {script}")).await
        };
        let mut output =
            ask(squeue_as(&format!("--array {jobs}"), &details::squeue_format())).await?;
        let is_forgotten = output.stderr.contains("Invalid job id");
        if !is_forgotten {
            output = self.answered(output)?;
        }
        let (uid, mut found) = (output.text(""), details::from_squeue(&output.text("jobs")));
        if found.is_empty() {
            let sacct = |with_outputs| {
                format!(
                    "SLURM_TIME_FORMAT=%s timeout 20 sacct --noheader --allocations {jobs} {}",
                    details::sacct_options(with_outputs)
                )
            };
            let accounts = ask(format!("{} || {}", sacct(true), sacct(false))).await?;
            found = details::from_sacct(&accounts.text("jobs"));
            found.retain(|job| job.status().is_final());
        }
        found.retain(|job| id.covers(job));
        let wanted = id.to_string();
        let name = format!("{}:{id}", self.name);
        // An empty answer proves nothing, unless it is about one member of an array that Slurm still has.
        match found.iter().find(|job| job.uid.to_string() != uid.trim()) {
            None if found.is_empty() && !is_forgotten && !wanted.contains(['_', '+']) => {
                Err(Error::no_answer(format!("Slurm shows nothing of {name}"))
                    .hint("it may be another user's; `tow status --all` lists yours"))
            }
            None if found.is_empty() => Err(Error::new(format!("Slurm knows no job {name}"))
                .kind(Kind::NoSuchJob)
                .hint("it may be another user's, or have ended long ago; `tow status --all` lists yours")),
            Some(job) => Err(Error::new(format!("{name} is {}'s job, not yours", job.user))
                .hint("`tow status --all` lists yours")),
            None => Ok(found),
        }
    }

    /// srun's options for a step on one of a running job's nodes, with all the GPUs that it has there.
    pub async fn step_in(
        &self,
        caller: &Caller,
        job: &JobDetails,
        node: &str,
    ) -> Result<Vec<String>> {
        let mut step = match job.id.split_once('+') {
            Some((leader, part)) => {
                vec![format!("--jobid={leader}"), format!("--het-group={part}")]
            }
            None => vec![format!("--jobid={}", job.number)],
        };
        step.push(format!("--nodelist={node}"));
        let script = format!("scontrol --details show job {}", quote(&job.id));
        let shown = self.answered(self.run(caller, &script).await?)?.text("");
        // A step inherits such a request, which is for all the nodes together or for one task of many.
        if ["TresPerJob=", "TresPerTask=", "TresPerSocket="].iter().any(|own| shown.contains(own)) {
            step.extend(details::gpus_on(node, &shown).map(|count| format!("--gpus={count}")));
        }
        Ok(step)
    }
}
