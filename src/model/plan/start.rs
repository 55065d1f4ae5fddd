//! When a placement would start, from the free nodes and from Slurm's own guess.

use super::{Candidate, Readiness};
use crate::base::text;
use crate::model::slurm::job::Verdict;

/// Slurm's guess for a job that fits now may be a scheduling round away.
const SOON: i64 = 60;
/// Behind a job with no limit, Slurm's guess is a year ahead.
const NO_GUESS: i64 = 300 * 86400;

/// Ordered from the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Start {
    Now,
    /// Now, as the partition that one would use anyway preempts other jobs.
    Preempting,
    /// In seconds.
    In(i64),
    /// When jobs end that fill a limit of its account or QOS.
    AtLimit,
    /// Slurm was not asked, since a better partition of the site can start it now.
    Unasked,
    Queued,
    /// Now, but only by evicting jobs through a partition that nobody named.
    Intruding,
    Doubtful,
}

impl Start {
    /// `now` is the site's clock.
    pub fn judge(readiness: Readiness, is_usual: bool, verdict: &Verdict, now: i64) -> Self {
        match (readiness, verdict.start.map(|at| at - now)) {
            (Readiness::Doubtful, _) => Self::Doubtful,
            (Readiness::Now, Some(..=SOON)) => Self::Now,
            (Readiness::Now, None) if verdict.possible => Self::Now,
            (_, Some(..=SOON)) if verdict.preempts && is_usual => Self::Preempting,
            (_, Some(..=SOON)) if verdict.preempts => Self::Intruding,
            (_, Some(wait @ ..NO_GUESS)) => Self::In(wait.max(1)),
            _ => Self::Queued,
        }
    }

    /// Lower is better. Where the task has an order, that decides among those that must wait too.
    pub fn rank(self, candidate: &Candidate) -> impl Ord + use<> {
        let waits = (self > Self::Preempting, self > Self::Queued);
        (candidate.is_last_resort, waits, candidate.preference, self)
    }
}

impl std::fmt::Display for Start {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Now => write!(f, "enough is free now"),
            Self::In(wait) => write!(
                f,
                "it will queue; Slurm expects a start within {}",
                text::duration((wait + 59) / 60 * 60)
            ),
            Self::AtLimit => write!(f, "it will queue until jobs under the same limit end"),
            Self::Unasked => write!(f, "not asked, since a better one is free"),
            Self::Queued => write!(f, "it will queue, for a time that Slurm cannot tell"),
            Self::Preempting | Self::Intruding => write!(f, "now, by preempting other jobs"),
            Self::Doubtful => write!(f, "not known"),
        }
    }
}
