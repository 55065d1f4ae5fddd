//! When an allocation's owner next asks Slurm about it. No I/O.
//!
//! A *look* is a few calls in a row, and one look runs at a time. While the link is open Slurm is not
//! polled, because the link closes when the job ends.

use std::time::Instant;

use crate::base::timing::{self, Now};

#[derive(Clone)]
pub(super) struct Schedule {
    pub stage: Stage,
    /// When the next look is due, if one is.
    due: Option<Instant>,
    /// Polls slow down with the time since then.
    pub changed_at: Instant,
    /// A poll that the site made for another allocation since then will do for the next look.
    rested_at: Instant,
    /// Counts the requests for a fresh look, and how many of them have had one.
    asked: u64,
    pub answered: u64,
    /// Slurm is known to be acting on our scancel.
    pub is_cancelled: bool,
    /// The reason for waiting that was last looked into, and when.
    pub inquired: Option<(String, Instant)>,
    /// When the journal was first found missing.
    pub vanished_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// A command is running sbatch. Until that is over, a look would take the job for lost.
    Submitting,
    /// sbatch has just taken it. The first look waits a moment for its start, unless a command wants news.
    Submitted,
    Resting,
    /// `asked` counts the requests that this look answers. One that `awaits_start` may be cut short.
    Looking {
        asked: u64,
        awaits_start: bool,
    },
}

impl Schedule {
    pub fn new(now: Now) -> Self {
        Self {
            stage: Stage::Resting,
            due: Some(now.instant),
            changed_at: now.instant,
            rested_at: now.instant,
            asked: 1,
            answered: 0,
            is_cancelled: false,
            inquired: None,
            vanished_at: None,
        }
    }

    /// For another hold. Requests that are still open get their answer from that one.
    pub fn start_over(&mut self, stage: Stage, now: Now) {
        *self = Self { stage, asked: self.asked, ..Self::new(now) };
    }

    pub fn next_look(&self) -> Option<Instant> {
        match self.stage {
            Stage::Submitting | Stage::Looking { awaits_start: false, .. } => None,
            _ => self.due,
        }
    }

    pub fn look_by(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    /// Looks again after a pause that grows while nothing changes.
    pub fn look_later(&mut self, now: Now) {
        self.look_by(now.instant + timing::slurm_poll(now.instant - self.changed_at));
    }

    /// Looks now, with a poll of its own.
    pub fn note_change(&mut self, now: Now) {
        (self.changed_at, self.rested_at) = (now.instant, now.instant);
        self.look_by(now.instant);
    }

    /// Requests a fresh look, and returns the number of that request.
    pub fn ask(&mut self, now: Now) -> u64 {
        if self.stage == Stage::Submitted {
            self.stage = Stage::Resting;
        }
        self.look_by(now.instant);
        self.asked += 1;
        self.asked
    }

    /// Returns how old a poll may be for this look, and whether it should wait for the job's start.
    pub fn begin_look(&mut self, now: Now) -> (Instant, bool) {
        let awaits_start = self.stage == Stage::Submitted;
        (self.stage, self.due) = (Stage::Looking { asked: self.asked, awaits_start }, None);
        (if self.asked > self.answered { now.instant } else { self.rested_at }, awaits_start)
    }

    /// Whether an answer from the cluster is expected. What follows it is no longer cut short.
    pub fn take_answer(&mut self) -> bool {
        let Stage::Looking { awaits_start, .. } = &mut self.stage else { return false };
        *awaits_start = false;
        true
    }

    pub fn end_look(&mut self, now: Now) {
        if let Stage::Looking { asked, .. } = self.stage {
            self.answered = asked;
        }
        (self.stage, self.rested_at) = (Stage::Resting, now.instant);
    }
}
