//! Submits, watches and cancels batch jobs. A job is known by its name, which is unique, and by its
//! id and directory once someone has renamed it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Site;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::{locked, shell, timing};
use crate::model::slurm::job::{OwnJob, SlurmJob, Verdict, is_silence};
use crate::model::slurm::{job, reason};

/// How long a name stays in the site's poll after it was last asked about.
const WATCHED_FOR: Duration = Duration::from_secs(60);

/// Beyond this, all the user's jobs are listed.
const MOST_NAMES: usize = 200;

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

pub enum Submission {
    Accepted(String),
    /// Its files could not be written, so sbatch was not run.
    Unprepared(Error),
    /// Not queued, because the user has as many jobs as the site takes.
    TooMany(Error),
    /// sbatch complained. A wrapper may do that after queueing, so the job must be looked for.
    Refused(Error),
    /// The answer was lost, so the job may exist.
    Unknown(Error),
}

/// What the controller says when it is asked for a job by id.
pub enum Lookup {
    /// The job, or those of an array's members that it still has. They have no name.
    Found(Vec<SlurmJob>),
    Forgotten,
    /// An empty answer, which proves nothing.
    Silent,
}

impl Site {
    fn refusal(&self, stderr: &str) -> Error {
        Error::new(format!("Slurm on {} refused the job", self.name))
            .quoting(stderr)
            .hint(reason::refusal_hint(stderr))
    }

    /// Asks whether sbatch would take these arguments, queueing nothing.
    pub async fn would_accept(
        &self,
        caller: &Caller,
        directory: &str,
        arguments: &[String],
    ) -> Result<Verdict> {
        let script = format!(
            "cd {} 2>/dev/null; SLURM_TIME_FORMAT=%s sbatch --test-only {} --wrap=true",
            quote(directory),
            shell::join(arguments)
        );
        let output = self.run(caller, &script).await?;
        // These only mean "not now": a real submission is queued until the nodes are back.
        let later = ["Required node not available", "Requested nodes are busy"];
        match output.status {
            0 => Ok(Verdict::read(&output.stderr)),
            _ if is_silence(&output.stderr) => self.answered(output).map(|_| Verdict::default()),
            _ if later.iter().any(|words| output.stderr.contains(words)) => Ok(Verdict::default()),
            _ => Err(self.refusal(&output.stderr)),
        }
    }

    /// Starts reading the user's profile for a submission that may follow.
    pub fn expect_submission(self: &Arc<Self>, caller: &Caller) {
        let (site, caller) = (self.clone(), Caller::background(caller.origin.clone()));
        tokio::spawn(async move { site.pool.prepare_fresh(&caller).await });
    }

    /// Runs `prepare`, and then sbatch in `directory`, once. The answer is also left in `receipt`.
    pub async fn submit(
        &self,
        caller: &Caller,
        prepare: &str,
        directory: &str,
        arguments: &[String],
        receipt: &str,
    ) -> Submission {
        let script = format!(
            "({prepare}) && cd {} || exit\n[[ -n $tow_interactive ]] || section plain-profile\nsection sbatch\n{}submit {}",
            quote(directory),
            include_str!("submit.sh"),
            shell::join([receipt].into_iter().chain(arguments.iter().map(String::as_str)))
        );
        // The job gets the profile as it is now.
        let output = match self.pool.run_fresh(caller, &script, timing::CALL).await {
            Ok(output) => output,
            Err(error) => return Submission::Unknown(error),
        };
        if let Some(id) = job::submitted_id(&output.text("sbatch")) {
            if output.has("plain-profile") {
                caller.warn(format!(
                    "an interactive login on {} failed or took over 15 s, so the job has only what your profile sets for scripts",
                    self.name
                ));
            }
            return Submission::Accepted(id);
        }
        if !output.has("sbatch") {
            if output.has("taken") {
                let error = Error::new("another computer has just started it");
                return Submission::Unprepared(
                    error.hint("run the command again to use its nodes"),
                );
            }
            let error = Error::new(format!("cannot write to {directory} on {}", self.name))
                .quoting(&output.stderr);
            return Submission::Unprepared(error.hint(
                "check its permissions and your quota, or choose another directory with the setting `workdir`",
            ));
        }
        if output.status != 0 && !output.stderr.is_empty() && !is_silence(&output.stderr) {
            let refusal = self.refusal(&output.stderr);
            return match reason::is_about_their_number(&output.stderr) {
                true => Submission::TooMany(refusal),
                false => Submission::Refused(refusal),
            };
        }
        Submission::Unknown(
            Error::no_answer(format!("sbatch on {} gave no clear answer", self.name))
                .quoting(&output.stderr),
        )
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

    /// Finds a job whose name may have been changed. Ids are used again after a controller loses
    /// its state, so the job must also have been submitted in `dir`.
    pub async fn look_up(&self, caller: &Caller, id: &str, dir: &str) -> Result<Lookup> {
        let format = format!("{}\t,WorkDir:0", job::FORMAT.trim_start_matches("Name:0|,"));
        let script = squeue_as(&format!("--array --jobs={}", quote(id)), &format);
        let output = self.run(caller, &script).await?;
        if output.stderr.contains("Invalid job id") {
            return Ok(Lookup::Forgotten);
        }
        let text = self.answered(output)?.text("");
        let rows: Vec<_> = text.lines().filter_map(|line| line.split_once('\t')).collect();
        let ours = rows.iter().filter(|(_, workdir)| job::is_same_dir(workdir, dir));
        Ok(match ours.flat_map(|(line, _)| job::parse(&format!("|{line}"))).collect::<Vec<_>>() {
            _ if rows.is_empty() => Lookup::Silent,
            jobs if jobs.is_empty() => Lookup::Forgotten,
            jobs => Lookup::Found(jobs),
        })
    }

    /// Every member of the jobs that have these names, and perhaps other jobs.
    pub async fn jobs_named(
        &self,
        caller: &Caller,
        names: &BTreeSet<String>,
    ) -> Result<Vec<SlurmJob>> {
        let list = Vec::from_iter(names.iter().cloned()).join(",");
        let by_name = if names.len() <= MOST_NAMES {
            format!("--name={}", quote(&list))
        } else {
            String::new()
        };
        let output =
            self.run(caller, &squeue(&format!("--array --user=\"$UID\" {by_name}"))).await?;
        Ok(job::parse(&self.answered(output)?.text("")))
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

    /// Lets jobs that a poll has shown to be requeued start without Slurm's usual wait.
    ///
    /// Before 23.02, slurmd skips the prolog of a job that returns to its node within that wait and
    /// just after another job has ended, as a `preempted` one would. With PrologFlags, that ends it.
    pub async fn hasten(&self, caller: &Caller, ids: &[String], preempted: bool) -> Result<()> {
        if ids.is_empty() || (preempted && self.may_skip_prolog(caller).await?) {
            return Ok(());
        }
        tokio::time::sleep(timing::REVOKED).await;
        self.control(caller, "update JobId=\"$id\" StartTime=now", ids).await
    }

    pub async fn hold(&self, caller: &Caller, ids: &[String]) -> Result<()> {
        self.control(caller, "hold \"$id\"", ids).await
    }

    pub async fn release(&self, caller: &Caller, ids: &[String]) -> Result<()> {
        self.control(caller, "release \"$id\"", ids).await
    }

    /// The next poll shows whether it worked.
    async fn control(&self, caller: &Caller, words: &str, ids: &[String]) -> Result<()> {
        if !ids.is_empty() {
            self.run(caller, &format!("for id in {}; do scontrol {words}; done", shell::join(ids)))
                .await?;
        }
        Ok(())
    }

    /// For jobs that a poll has just shown to be ours.
    pub async fn cancel_ids(&self, caller: &Caller, ids: &[String]) -> Result<()> {
        if !ids.is_empty() {
            self.answered(
                self.run(caller, &format!("scancel --quiet {}", shell::join(ids))).await?,
            )?;
        }
        Ok(())
    }

    /// Cancels by name, which can never hit another job, after running `first`.
    pub async fn cancel(&self, caller: &Caller, name: &str, first: &str) -> Result<()> {
        let script = format!("{first}\nscancel --quiet --user=\"$UID\" --name={}", quote(name));
        self.answered(self.run(caller, &script).await?).map(drop)
    }
}

fn squeue_named(names: &str) -> String {
    squeue(&format!("--user=\"$UID\" --name={}", quote(names)))
}

fn squeue(selection: &str) -> String {
    squeue_as(selection, job::FORMAT)
}

fn squeue_as(selection: &str, format: &str) -> String {
    format!(
        "SLURM_TIME_FORMAT=%s squeue --noheader --all --states=all {selection} --Format='{format}'"
    )
}
