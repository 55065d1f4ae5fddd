//! One look at a site's jobs: one squeue, and one listing for each launch that was submitted.
//!
//! A run ends only on evidence: its script's final state, or Slurm's word together with a `states`
//! directory that could be read. Without that it keeps its last state, and says why.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Instant;

use super::Managed;
use super::advance::Observation;
use super::ends::read_leftover_logs;
use super::states::AllStates;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::slurm::job::{End, SlurmState};
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::state_file::StateFile;
use crate::site::{Site, States};
use crate::store::RunRecord;
use crate::work::batch::{self, Cause, Job, Listing, State, Wish};
use crate::work::placement::Inquiry;

/// Logs that are read in one call, to learn how jobs ended.
const LOGS_AT_ONCE: usize = 300;
/// Among more runs than this, a lone job that is queued and has never started is not worth a listing.
const FEW_RUNS: usize = 200;

/// By job and task: Slurm's reason for each run that is queued, has never started, and is this computer's to move.
pub type Waiting = HashMap<(u32, u32), String>;

/// What a round has learned of its site. Runs are brought up to it page by page.
pub struct Round<'a> {
    pub site: &'a Site,
    pub listing: Listing,
    pub states: AllStates,
    /// The job and task of each run that is to be cancelled.
    pub cancel: HashSet<(u32, u32)>,
    /// When each launch's directory was first found missing.
    pub vanished: &'a mut HashMap<String, Instant>,
    /// Opened when a limit is first found to hold a job back.
    pub inquiry: Option<Inquiry>,
}

impl Round<'_> {
    fn is_to_end(&self, run: &RunRecord) -> bool {
        self.cancel.contains(&(run.job, run.task))
    }

    /// Why a launch's runs cannot be followed now.
    pub fn doubt(&self, dir: &str) -> Option<String> {
        match self.states.0.get(dir)? {
            States::Listed(_) => None,
            States::Absent => Some(format!("{dir} has vanished from {}", self.site.name)),
            States::Unreadable(error) => Some(error.summary()),
        }
    }

    async fn read_states(&mut self, runs: &[RunRecord], caller: &Caller) -> Result<()> {
        // A job that waits may have run since the last look, and been requeued.
        let may_have_run = |run: &&RunRecord| match run.queued_for(&self.listing) {
            Some(_) if runs.len() > FEW_RUNS => run.started_at.is_some() || run.jobs > 1,
            _ => run.slot.is_some(),
        };
        let dirs: BTreeSet<_> =
            runs.iter().filter(may_have_run).map(|run| run.launch_dir.as_str()).collect();
        self.states.read(self.site, dirs, caller).await?;
        for (dir, states) in &mut self.states.0 {
            match states {
                States::Absent => {
                    if self.vanished.entry(dir.clone()).or_insert_with(Instant::now).elapsed()
                        > timing::VANISHED
                    {
                        *states = States::Listed(HashMap::new());
                    }
                }
                States::Listed(state_files) if state_files.is_empty() => {}
                _ => drop(self.vanished.remove(dir)),
            }
        }
        Ok(())
    }

    /// Asks where the run's batch job stands. A launch whose directory cannot be read holds up no other.
    async fn locate(&mut self, run: &mut RunRecord, caller: &Caller) -> Result<Option<Job>> {
        let wish = if self.is_to_end(run) { Wish::End } else { Wish::Run };
        let Some(mut job) = run.batch_job(wish) else { return Ok(None) };
        let state_file = self.states.state_file(run);
        job.has_said_end = state_file.is_some_and(StateFile::is_final);
        match self.listing.locate(&self.site.cluster(caller), &mut job).await {
            Err(error) if job.state == State::InDoubt => {
                self.states.0.insert(run.launch_dir.clone(), States::Unreadable(error));
            }
            located => located?,
        }
        run.learn_from(&job);
        Ok(Some(job).filter(|job| job.state != State::Intended))
    }

    /// Takes in the listing and the state files. Returns false if the run has ended and its log must say how.
    fn advance(&self, run: &mut RunRecord, job: &Job, now: i64) -> bool {
        let (found, state_file, to_end) =
            (run.listed_in(&self.listing), self.states.state_file(run), self.is_to_end(run));
        let (listed, doubt) = (found.map(|found| &found.state), self.doubt(&run.launch_dir));
        found.into_iter().for_each(|found| run.note_place(found));
        let needs_log = match job.state {
            _ if job.has_said_end => false,
            State::Ended(Cause::Slurm(end)) => end == End::Failed || doubt.is_some(),
            State::Ended(_) => true,
            _ => false,
        };
        match doubt {
            Some(doubt) => run.details = Some(format!("unconfirmed: {doubt}")),
            None if needs_log => {}
            None => run.advance(
                listed.map_or(Observation::Missing, Observation::Listed),
                state_file,
                to_end,
                now,
            ),
        }
        !needs_log
    }

    async fn close_by_logs(
        &self,
        runs: &mut [&mut RunRecord],
        now: i64,
        caller: &Caller,
    ) -> Result<()> {
        let found = read_leftover_logs(
            self.site,
            &runs.iter().map(|run| &**run).collect::<Vec<_>>(),
            caller,
        )
        .await?;
        for (run, log) in runs.iter_mut().zip(found) {
            let end = match run.listed_in(&self.listing).map(|found| &found.state) {
                Some(SlurmState::Ended(end)) => Some(*end),
                _ => log.end,
            };
            let all_was_read = log.complete && self.states.are_known(run);
            if log.state_file.is_some()
                || end == Some(End::Completed)
                || all_was_read
                || self.is_to_end(run)
            {
                let state_file = log.state_file.as_ref().or(self.states.state_file(run));
                run.advance(Observation::Gone(end), state_file, self.is_to_end(run), now);
                // A batch script records its state before it starts any step.
                if log.has_failed_start && !run.has_begun && run.reason == Some(Reason::Unknown) {
                    run.close_unstarted(now);
                }
            } else if !log.complete {
                run.details =
                    Some("unconfirmed: Slurm has let go of it, and its log cannot be read".into());
            }
        }
        Ok(())
    }
}

impl Managed {
    /// Brings the runs up to date, and cancels those that are to end. All are stored but for
    /// those that may yet go to another site.
    pub(super) async fn poll(
        &self,
        round: &mut Round<'_>,
        runs: &mut [RunRecord],
        caller: &Caller,
    ) -> Result<Waiting> {
        let (before, site) = (runs.to_vec(), round.site);
        round.read_states(runs, caller).await?;
        let mut jobs = Vec::new();
        for run in runs.iter_mut() {
            // Once it is cancelled from here, its own computer will not move it.
            run.is_foreign &= !round.is_to_end(run);
            jobs.push(round.locate(run, caller).await?);
        }
        let (round, now, mut unexplained) = (&*round, timing::now(), Vec::new());
        for (run, job) in runs.iter_mut().zip(&jobs).filter(|(run, _)| !run.leaving) {
            match job {
                None if round.is_to_end(run) => {
                    run.close(ManagedState::Cancelled, Reason::Cancelled, now)
                }
                Some(job) if !round.advance(run, job, now) => unexplained.push(run),
                _ => {}
            }
        }
        for some in unexplained.chunks_mut(LOGS_AT_ONCE) {
            round.close_by_logs(some, now, caller).await?;
        }
        let mut doomed = self.follow_prerequisites(runs, |run| round.is_to_end(run))?;
        doomed.extend(self.follow_other_tasks(runs, now)?);
        // Tending may take seconds, which the news need not wait for.
        let changed =
            runs.iter().zip(&before).filter(|(new, old)| new != old && !new.failed_to_start());
        self.save(changed.map(|(new, _)| new), false)?;
        let (mut tended, mut jobs): (Vec<_>, Vec<_>) = runs
            .iter_mut()
            .zip(jobs)
            .filter(|(run, _)| run.slot.is_some())
            .filter_map(|(run, job)| Some((run, job?)))
            .unzip();
        for (run, job) in tended.iter().zip(&mut jobs) {
            if doomed.contains(&(run.job, run.task)) {
                job.wish = Wish::End;
            }
        }
        batch::tend(&site.cluster(caller), &mut jobs).await?;
        for (run, job) in
            tended.iter_mut().zip(&jobs).filter(|(run, job)| run.releases != job.relaunches)
        {
            run.learn_from(job);
            self.save([&**run], false)?;
        }

        let fresh = runs.iter().filter(|run| {
            !round.is_to_end(run)
                && !run.is_foreign
                && round.states.state_file(run).is_none()
                && round.doubt(&run.launch_dir).is_none()
        });
        Ok(fresh
            .filter_map(|run| Some(((run.job, run.task), run.queued_for(&round.listing)?.into())))
            .collect())
    }

    /// Ends the tasks that wait for a task that failed, or serve one that has ended. Returns those that Slurm may still have queued.
    fn follow_other_tasks(&self, runs: &mut [RunRecord], now: i64) -> Result<BTreeSet<(u32, u32)>> {
        let mut doomed = BTreeSet::new();
        for own in runs.chunk_by_mut(|one, next| one.job == next.job).filter(|own| own[0].tasks > 1)
        {
            let (job, in_series) =
                (own[0].job, self.services.store.launch(own[0].launch)?.in_series);
            let mut all = self.services.store.runs(&RunFilter::job(job))?;
            own.iter().for_each(|run| all[run.task as usize] = run.clone());
            for run in own.iter_mut().filter(|run| {
                run.started_at.is_none()
                    && matches!(run.reason, None | Some(Reason::Cancelled | Reason::Unknown))
            }) {
                let earlier = &all[..run.task as usize];
                let have_primaries_ended =
                    all.iter().all(|own| own.auxiliary || own.state.is_final());
                let reason = match in_series {
                    true if earlier.iter().any(|own| own.state.is_failed()) => Reason::EarlierTask,
                    true if earlier.iter().any(|own| own.state == ManagedState::Cancelled) => {
                        Reason::Cancelled
                    }
                    false if run.auxiliary && have_primaries_ended => Reason::PrimaryEnded,
                    _ => continue,
                };
                // One that Slurm still has is closed once it has let go.
                if run.slot.is_none() || run.state.is_final() {
                    run.close(ManagedState::Cancelled, reason, now);
                } else {
                    doomed.insert((run.job, run.task));
                }
            }
        }
        Ok(doomed)
    }
}
