//! The transitions that commands make in an allocation's life. No I/O.
//!
//! `begin` records a new hold, which is then `submitted`, `refused` or left `in_doubt`. From there `step`
//! follows it to its `end`. A hold that ends with nothing run leaves the allocation *moving* if its launch has
//! a fallback, until that launch calls `begin` again or gives up with `stop_moving`.

use std::sync::Arc;

use super::State;
use super::schedule::Stage;
use super::state::{HoldNews, LinkState};
use crate::base::error::Error;
use crate::base::text;
use crate::base::timing::Now;
use crate::model::autostop::Autostop;
use crate::model::state::JobState;
use crate::script::protocol::journal::{self, Line};
use crate::store::{AllocationRecord, JobRecord, Phase};

impl State {
    fn replace_hold(&mut self, record: AllocationRecord, stage: Stage, now: Now) {
        (self.record, self.hold) = (record, HoldNews::default());
        (self.link, self.trouble) = (LinkState::Closed, None);
        self.schedule.start_over(stage, now);
    }

    /// The intent to submit a hold, with its first job. Returns false if that job is moving from the last hold,
    /// and was cancelled meanwhile.
    pub(super) fn begin(
        &mut self,
        mut record: AllocationRecord,
        job: Option<JobRecord>,
        now: Now,
    ) -> bool {
        // What the user has asked for in the queue goes along to the next place.
        if let (Some(last), Some(next)) = (&self.record.fallback, &mut record.fallback) {
            (next.autostop, next.closed_ports) = (last.autostop, last.closed_ports.clone());
            record.autostop = last.autostop.unwrap_or(record.autostop);
            record.forwards.clone_from(&self.record.forwards);
        }
        let earlier = job.as_ref().and_then(|job| self.jobs.get(&job.id)).cloned();
        self.close_jobs(|_| true, now.epoch);
        self.replace_hold(record, Stage::Submitting, now);
        let is_wanted = earlier.as_ref().is_none_or(|own| !own.cancel_requested);
        let Some(job) = job.filter(|_| is_wanted) else { return false };
        let submitted_at = earlier.map_or(job.submitted_at, |own| own.submitted_at);
        self.jobs
            .insert(job.id, Arc::new(JobRecord { state: JobState::Pending, submitted_at, ..job }));
        true
    }

    /// Has a launch that may still move take this autostop along.
    pub(super) fn carry_autostop(&mut self, autostop: Autostop) {
        self.record.fallback.iter_mut().for_each(|own| own.autostop = Some(autostop));
    }

    pub(super) fn submitted(&mut self, slurm_id: Option<String>) {
        self.record.slurm_id = slurm_id;
        self.record.phase = Phase::Queued { reason: "None".into(), expected_start: None };
        self.schedule.stage = Stage::Submitted;
    }

    /// The next look finds the job, or rules it out for good.
    pub(super) fn in_doubt(&mut self) {
        self.schedule.stage = Stage::Resting;
    }

    pub(super) fn refused(&mut self, why: &str, error: &Error, now: Now) {
        self.end(why.into(), error.details.clone(), true, now);
    }

    /// Undoes `begin`. The hold was never written, so its number may be another computer's.
    pub(super) fn take_back(&mut self, before: &State) {
        (self.record, self.jobs) = (before.record.clone(), before.jobs.clone());
    }

    /// Takes on a hold that another computer submitted, with the jobs and journals of all its holds.
    pub(super) fn adopt(
        &mut self,
        record: AllocationRecord,
        mut jobs: Vec<JobRecord>,
        journals: &str,
        now: Now,
    ) {
        let hold = record.hold;
        self.replace_hold(record, Stage::Resting, now);
        // A job that moved is in several holds, and can only have run in the last.
        jobs.sort_by_key(|job| job.hold);
        for job in jobs {
            if self.jobs.get(&job.id).is_none_or(|own| own.hold < job.hold) {
                self.jobs.insert(job.id, Arc::new(JobRecord { state: JobState::Pending, ..job }));
            }
        }
        let lines = journals.lines().filter_map(journal::parse);
        lines
            .filter(|line| matches!(line, Line::Job { .. }))
            .for_each(|line| self.apply_journal_line(line));
        self.close_jobs(|job| job.hold < hold, now.epoch);
    }

    /// The wish to give the nodes back, which the next look carries out. Without `stop`, the name is freed too.
    pub(super) fn release(&mut self, stop: bool, now: Now) {
        self.record.stopped |= stop;
        self.record.released |= !stop;
        if self.is_moving() {
            self.end("it was released".into(), Vec::new(), false, now);
        }
        self.stop_moving(None, now);
        self.schedule.note_change(now);
        self.ask(now);
    }

    /// Its launch goes on to no other place, perhaps because of an `error`.
    pub(super) fn stop_moving(&mut self, error: Option<&Error>, now: Now) {
        let was_moving = self.is_moving();
        self.record.fallback = None;
        if let (Phase::Ended { why, .. }, true) = (&mut self.record.phase, was_moving) {
            why.extend(error.map(|error| format!("; it went nowhere else: {}", error.summary())));
            self.close_jobs(|_| true, now.epoch);
        }
    }

    pub(super) fn discard(&mut self, now: Now) {
        self.release(false, now);
        self.is_discarded = true;
    }

    /// Records that the Slurm job has ended. With `may_move`, nothing of it has run, and nobody cancelled it.
    pub(super) fn end(&mut self, why: String, details: Vec<String>, may_move: bool, now: Now) {
        let why = match self.hold.idled {
            Some(minutes) => format!("it was idle for {}", text::count(minutes, "minute")),
            None if self.record.stopped => "it was stopped".into(),
            None => why,
        };
        self.record.idled_at = self.hold.idled.map(|_| now.epoch);
        self.record.phase = Phase::Ended { why, details };
        (self.link, self.trouble) = (LinkState::Closed, None);
        let fallback = self.record.fallback.take().filter(|fallback| {
            // Only the launch's own job can be submitted again. One that was added would be lost.
            let is_alone = self.unfinished_jobs().all(|job| Some(job.id) == fallback.job);
            may_move && is_alone && !self.record.is_leaving()
        });
        self.close_jobs(|job| fallback.is_none() || job.cancel_requested, now.epoch);
        self.record.fallback = fallback;
    }

    /// Requests a fresh look at Slurm, and returns the number of that request.
    pub(super) fn ask(&mut self, now: Now) -> u64 {
        if matches!(self.link, LinkState::Parked) {
            self.link = LinkState::Closed;
        }
        self.schedule.ask(now)
    }

    /// Forgets its trouble, and tries again now.
    pub(super) fn retry(&mut self, now: Now) {
        (self.trouble, self.schedule.answered, self.hold.cannot_enter) = (None, 0, false);
        self.ask(now);
    }
}
