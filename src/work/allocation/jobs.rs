//! The transitions of the jobs inside an allocation. No I/O.

use std::sync::Arc;

use super::State;
use crate::base::error::{Error, Kind, Result};
use crate::model::state::{Breakpoint, JobState, Reason};
use crate::script::protocol::journal::{self, Line};
use crate::store::{JobRecord, Phase};

/// The exit codes of a script that got KILL or TERM.
const SIGNALLED: [i32; 2] = [137, 143];

impl State {
    /// The job with that number, or the latest.
    pub fn job(&self, id: Option<u32>) -> Result<&JobRecord> {
        let name = &self.record.name;
        let found = id.map_or(self.jobs.values().next_back(), |id| self.jobs.get(&id));
        found.map(Arc::as_ref).ok_or_else(|| {
            let error = match id {
                Some(id) => Error::new(format!("{name} has no job {id}"))
                    .hint(format!("`tow queue {name}` lists its jobs")),
                None => Error::new(format!("{name} has no jobs"))
                    .hint(format!("`tow exec {name} COMMAND` runs one")),
            };
            error.kind(Kind::NoSuchJob)
        })
    }

    /// Where that job waits in pdb, by rank.
    pub fn breakpoints(&self, job: &JobRecord) -> Vec<Breakpoint> {
        let own = (self.hold.breakpoints.values())
            .filter(|(id, _)| *id == job.id && !job.state.is_final());
        let mut all = Vec::from_iter(own.map(|(_, at)| at.clone()));
        all.sort_by_key(|at| at.rank);
        all
    }

    /// Oldest first.
    pub(super) fn unfinished_jobs(&self) -> impl DoubleEndedIterator<Item = &JobRecord> {
        self.jobs.values().map(Arc::as_ref).filter(|job| !job.state.is_final())
    }

    pub(super) fn job_mut(&mut self, id: u32) -> Option<&mut JobRecord> {
        self.jobs.get_mut(&id).map(Arc::make_mut)
    }

    /// One that is not on record came from another computer, and is added.
    pub(super) fn known_job(&mut self, id: u32, submitted_at: i64) -> &mut Arc<JobRecord> {
        let hold = self.record.hold;
        let foreign = || JobRecord { id, hold, nodes: 1, submitted_at, ..JobRecord::default() };
        self.jobs.entry(id).or_insert_with(|| Arc::new(foreign()))
    }

    pub(super) fn next_job_id(&self) -> u32 {
        self.jobs.keys().next_back().map_or(1, |last| last + 1)
    }

    /// Gives it the next free number above the one that it has, and returns that.
    pub(super) fn add_job(&mut self, job: JobRecord) -> u32 {
        let id = self.next_job_id().max(job.id + 1);
        self.jobs.insert(id, Arc::new(JobRecord { id, ..job }));
        id
    }

    pub(super) fn mark_sent(&mut self, id: u32) {
        if let Some(job) = self.job_mut(id) {
            job.state = job.state.max(JobState::Pending);
        }
    }

    pub(super) fn request_cancel(&mut self, ids: &[u32], now: i64) {
        for id in ids {
            self.job_mut(*id).into_iter().for_each(|job| job.cancel_requested = true);
        }
        if self.is_moving() {
            self.close_jobs(|job| job.cancel_requested, now);
        }
    }

    /// Ends the chosen jobs, which no runner will report on, unless they have ended.
    pub(super) fn close_jobs(&mut self, chosen: impl Fn(&JobRecord) -> bool, now: i64) {
        for job in self.jobs.values_mut().filter(|job| !job.state.is_final() && chosen(job)) {
            let job = Arc::make_mut(job);
            if self.record.is_leaving() || job.cancel_requested {
                job.state = JobState::Cancelled;
            } else {
                job.state = JobState::FailedDriver;
                job.reason = job.reason.or(self.hold.interrupted_by.map(Reason::from));
            }
            job.ended_at = Some(now);
        }
    }

    pub(super) fn apply_journal(&mut self, journal: &str) {
        journal.lines().filter_map(journal::parse).for_each(|line| self.apply_journal_line(line));
    }

    /// Takes in a line of the journal, which may have been seen before.
    pub(super) fn apply_journal_line(&mut self, line: Line) {
        match line {
            Line::Up { nodes, addresses } => {
                (self.record.nodes, self.record.addresses) = (nodes, addresses);
                self.record.fallback = None;
                if let Phase::Running { ready, .. } = &mut self.record.phase {
                    *ready = true;
                }
            }
            Line::Job { at, id, mut state, exit_code, rank, codes } => {
                let is_leaving = self.record.is_leaving();
                let job = self.known_job(id, at);
                if job.state.is_final() || state <= job.state {
                    return;
                }
                let job = Arc::make_mut(job);
                let stopped = state == JobState::FailedDriver
                    || job.reason == Some(Reason::Cancelled)
                    || exit_code.is_some_and(|code| SIGNALLED.contains(&code));
                if is_leaving && stopped {
                    state = JobState::Cancelled;
                }
                if state.is_final() {
                    (job.ended_at, job.exit_code, job.failed_rank) = (Some(at), exit_code, rank);
                    job.rank_codes = codes;
                } else if state > JobState::Pending {
                    job.started_at.get_or_insert(at);
                }
                job.state = state;
            }
            Line::Cause { id, reason } => {
                if let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.state.is_final()) {
                    Arc::make_mut(job).reason = Some(reason);
                }
            }
            Line::Paused(id, at) => drop(self.hold.breakpoints.insert((at.node, at.pid), (id, at))),
            Line::Resumed { node, thread } => drop(self.hold.breakpoints.remove(&(node, thread))),
            Line::Progress(words) => self.hold.progress = Some(words),
            Line::Runner(scratch) => {
                if let Phase::Running { ready, .. } = &mut self.record.phase {
                    *ready &= scratch == self.record.scratch;
                }
                (self.record.scratch, self.hold.warning) = (scratch, None);
            }
            Line::Busy(at) => self.hold.busy_at = at,
            Line::Ending { down, minutes } => {
                self.hold.idled = Some(minutes).filter(|minutes| *minutes > 0);
                self.record.stopped |= !down || minutes > 0;
                self.record.released |= down;
            }
            Line::Warning(words) => self.hold.warning = Some(words),
            Line::Other => {}
        }
    }
}
