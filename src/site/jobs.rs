//! Asks Slurm what it would take, and for one job at a time with a poll that the site's allocations share.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Site;
use super::cluster::{Refusal, RefusalReason};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::{locked, shell};
use crate::model::slurm::job::{OwnJob, SlurmJob, Verdict, is_silence};
use crate::model::slurm::{job, reason};

/// How long a name stays in the site's poll after it was last asked about.
const WATCHED_FOR: Duration = Duration::from_secs(60);

/// Lets all of a site's allocations share one squeue.
#[derive(Default)]
pub struct Polls {
    watched: Mutex<HashMap<String, Instant>>,
    latest: tokio::sync::Mutex<Option<Poll>>,
    waiting: tokio::sync::Mutex<()>,
}

struct Poll {
    began: Instant,
    names: BTreeSet<String>,
    jobs: Result<Vec<SlurmJob>>,
}

impl Site {
    /// What sbatch's complaint means.
    pub(super) fn refusal(&self, stderr: &str) -> Refusal {
        let error = Error::new(format!("Slurm on {} refused the job", self.name))
            .quoting(stderr)
            .hint(reason::refusal_hint(stderr));
        let reason = if reason::is_submit_limit(stderr) {
            RefusalReason::TooMany
        } else if reason::is_dependency_problem(stderr) {
            RefusalReason::Dependency
        } else if reason::is_access_denied(stderr) {
            RefusalReason::Forbidden
        } else {
            RefusalReason::Other
        };
        Refusal { reason, error }
    }

    /// Asks whether sbatch would take these arguments, queueing nothing.
    pub async fn would_accept(
        &self,
        caller: &Caller,
        directory: &str,
        arguments: &[String],
    ) -> Result<Verdict, Refusal> {
        self.try_sbatch(caller, "", directory, arguments).await
    }

    /// The same with the profile's own `SBATCH_*` variables, as a plain script gets them.
    pub async fn would_accept_as_typed(
        &self,
        caller: &Caller,
        directory: &str,
        arguments: &[String],
    ) -> Result<Verdict, Refusal> {
        self.try_sbatch(caller, crate::script::AS_TYPED, directory, arguments).await
    }

    async fn try_sbatch(
        &self,
        caller: &Caller,
        first: &str,
        directory: &str,
        arguments: &[String],
    ) -> Result<Verdict, Refusal> {
        let script = format!(
            "cd {} 2>/dev/null; {first}SLURM_TIME_FORMAT=%s command sbatch --test-only {} --wrap=true",
            quote(directory),
            shell::join(arguments)
        );
        let output = self.run(caller, &script).await?;
        // These only mean "not now": a real submission is queued until the nodes are back.
        let later = ["Required node not available", "Requested nodes are busy"];
        match output.status {
            0 => Ok(Verdict::read(&output.stderr)),
            _ if is_silence(&output.stderr) => {
                Ok(self.answered(output).map(|_| Verdict::default())?)
            }
            _ if later.iter().any(|words| output.stderr.contains(words)) => Ok(Verdict::default()),
            _ => Err(self.refusal(&output.stderr)),
        }
    }

    /// Starts reading the user's profile for a submission that may follow.
    pub fn expect_submission(self: &Arc<Self>, caller: &Caller) {
        let (site, caller) = (self.clone(), Caller::background(caller.origin.clone()));
        tokio::spawn(async move { site.pool.prepare_fresh(&caller).await });
    }

    /// The job as squeue showed it at some time after `since`. `None` does not prove it gone.
    pub async fn job(
        &self,
        caller: &Caller,
        name: &str,
        since: Instant,
    ) -> Result<Option<SlurmJob>> {
        locked(&self.polls.watched).insert(name.into(), Instant::now());
        let mut latest = self.polls.latest.lock().await;
        let poll =
            match latest.take().filter(|poll| poll.began >= since && poll.names.contains(name)) {
                Some(poll) => poll,
                None => self.poll(caller).await,
            };
        let jobs = latest.insert(poll).jobs.as_ref().map_err(Clone::clone)?;
        Ok(jobs.iter().find(|job| job.name == name).cloned())
    }

    /// The job as it is after `wait`, a script that only saves time. One such wait runs at once, so
    /// that none crowds real work out.
    pub async fn job_after(&self, caller: &Caller, name: &str, wait: &str) -> Option<SlurmJob> {
        let _turn = self.polls.waiting.try_lock().ok()?;
        // Not asking about a federation saves the controller a request.
        let script = format!("{wait}\n{} --local", squeue_named(name));
        let output = self.run(caller, &script).await.ok()?;
        job::parse(&self.answered(output).ok()?.text("")).into_iter().find(|job| job.name == name)
    }

    async fn poll(&self, caller: &Caller) -> Poll {
        let began = Instant::now();
        let names: BTreeSet<String> = {
            let mut watched = locked(&self.polls.watched);
            watched.retain(|_, asked| asked.elapsed() < WATCHED_FOR);
            watched.keys().cloned().collect()
        };
        let list = Vec::from_iter(names.iter().cloned()).join(",");
        let script = squeue_named(&list);
        let output = self.run(caller, &script).await.and_then(|output| self.answered(output));
        Poll { began, names, jobs: output.map(|output| job::parse(&output.text(""))) }
    }

    /// All the user's jobs that the controller still has.
    pub async fn own_jobs(&self, caller: &Caller) -> Result<Vec<OwnJob>> {
        let script = format!(
            "SLURM_TIME_FORMAT=%s squeue --noheader --all --states=all --user=\"$UID\" --format='{}'",
            job::OWN_FORMAT
        );
        let output = self.answered(self.run(caller, &script).await?)?;
        Ok(output.text("").lines().filter_map(OwnJob::parse).collect())
    }
}

fn squeue_named(names: &str) -> String {
    squeue(&format!("--user=\"$UID\" --name={}", quote(names)))
}

pub(super) fn squeue(selection: &str) -> String {
    squeue_as(selection, job::FORMAT)
}

pub(super) fn squeue_as(selection: &str, format: &str) -> String {
    format!(
        "SLURM_TIME_FORMAT=%s squeue --noheader --all --states=all {selection} --Format='{format}'"
    )
}
