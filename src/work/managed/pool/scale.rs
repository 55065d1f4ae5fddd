//! Which of a version's workers on one site to start or to cancel. No I/O.
//!
//! A running worker leaves by itself when it is idle or no longer allowed, so that needs no daemon.

use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::pool::SizeFile;
use crate::store::{RunRecord, WorkerRecord};

/// After so many attempts in a row that came to nothing, a worker is given up.
const MOST_SETBACKS: u32 = 3;

#[derive(Debug, Clone, Copy, Default)]
pub struct Demand {
    /// The members that wait, and those that run.
    pub backlog: u32,
    pub running: u32,
    /// Whether the queue has entries, this computer's or another's.
    pub has_queue: bool,
    /// How many workers the backlog may add to those that there are.
    pub may_add: u32,
}

/// By their positions among the workers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub start: Vec<usize>,
    pub cancel: Vec<usize>,
    /// No worker is left or will come. This one's end says why.
    pub halted_by: Option<usize>,
}

impl RunRecord {
    pub(super) fn has_been_ready(&self) -> bool {
        self.started_at.is_some() || self.as_worker().is_some_and(|own| own.was_ready)
    }

    pub(super) fn is_coming(&self) -> bool {
        matches!(
            self.state,
            ManagedState::Pending | ManagedState::Starting | ManagedState::Recovering
        )
    }

    /// Whether it has ended other than for want of work.
    pub(super) fn is_broken(&self) -> bool {
        self.state.is_final()
            && self.state != ManagedState::Succeeded
            && self.as_worker().is_some_and(|own| !own.is_dismissed)
    }

    /// What its next attempt starts with, once this one has ended.
    pub(super) fn next_worker(&self) -> WorkerRecord {
        let mut next = self.as_worker().cloned().unwrap_or_default();
        let is_slurms_doing =
            matches!(self.reason, Some(Reason::Preempted | Reason::NodeFailure | Reason::Timeout));
        let has_served = self.started_at.is_some() && (is_slurms_doing || !self.is_broken());
        // A refusal may be for the nodes that it avoided, and so says nothing of the worker.
        let was_too_choosy =
            self.state == ManagedState::FailedNoResource && !next.avoids.is_empty();
        next.setbacks = match has_served || next.is_dismissed {
            true => 0,
            false => {
                next.setbacks + u32::from(self.reason != Some(Reason::Preempted) && !was_too_choosy)
            }
        };
        if self.state == ManagedState::FailedNoResource {
            next.avoids.clear();
        } else if self.is_broken() && !is_slurms_doing && !self.node_list.is_empty() {
            next.avoids.push(self.node_list.clone());
        }
        WorkerRecord { was_ready: self.has_been_ready(), is_dismissed: false, ..next }
    }

    /// `was_ready` is whether any of its pool's workers ever was, which shows that their `setup` can work.
    fn is_given_up(&self, was_ready: bool) -> bool {
        let avoids = self.as_worker().is_some_and(|own| !own.avoids.is_empty());
        match self.state {
            state if !state.is_final() => false,
            // Whoever cancels it in Slurm wants the nodes back.
            ManagedState::Cancelled if self.is_broken() => true,
            ManagedState::FailedNoResource if self.is_broken() && !avoids => true,
            ManagedState::FailedSetup | ManagedState::FailedPrechecks
                if self.is_broken() && !was_ready =>
            {
                true
            }
            _ => self.next_worker().setbacks >= MOST_SETBACKS,
        }
    }
}

/// `first` is the number of the version's first worker.
pub fn scale(workers: &[RunRecord], first: u32, size: &SizeFile, demand: Demand) -> Verdict {
    let is_in = |list: &[u32], at: &usize| list.contains(&(first + workers[*at].member()));
    let was_ready = workers.iter().any(RunRecord::has_been_ready);
    let (live, ended): (Vec<_>, Vec<_>) =
        (0..workers.len()).partition(|at| !workers[*at].state.is_final());
    let allowed = ended.into_iter().filter(|at| is_in(&size.allowed, at));
    let (given_up, mut spare): (Vec<_>, Vec<_>) =
        allowed.partition(|at| workers[*at].is_given_up(was_ready));
    // What has stopped one would stop a fresh one too.
    if !given_up.is_empty() && (live.is_empty() || !was_ready) {
        spare.retain(|at| workers[*at].is_broken());
    }
    let mut start = Vec::from_iter(spare.extract_if(.., |at| is_in(&size.kept, at)));
    let coming = (live.iter().filter(|at| workers[**at].is_coming()).count() + start.len()) as u32;
    let more = match live.is_empty() && start.is_empty() {
        true => demand.may_add.max(1),
        false if demand.has_queue => demand.may_add,
        false => 0,
    };
    spare.sort_by_key(|at| !workers[*at].is_broken());
    start.extend(spare.into_iter().take(more.min(demand.backlog.saturating_sub(coming)) as usize));

    let is_idle = demand.backlog + demand.running == 0 && !demand.has_queue;
    let is_unwanted = |at: &usize| !is_in(&size.allowed, at) || (is_idle && !is_in(&size.kept, at));
    Verdict {
        halted_by: given_up.first().copied().filter(|_| live.is_empty() && start.is_empty()),
        cancel: live.into_iter().filter(|at| workers[*at].is_coming() && is_unwanted(at)).collect(),
        start,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::InPool;

    /// By a letter: unused, queued, ready, preempted, failed in setup, stopped on a bad node three times, cancelled by hand.
    fn worker((letter, job): (char, u32)) -> RunRecord {
        use ManagedState::*;
        let (state, reason, was_ready, setbacks) = match letter {
            '-' => (Succeeded, None, false, 0),
            'q' => (Pending, None, false, 0),
            'r' => (Running, None, true, 0),
            'p' => (Failed, Some(Reason::Preempted), true, 2),
            's' => (FailedSetup, Some(Reason::Exit), false, 0),
            'b' => (Failed, Some(Reason::BadNode), true, 2),
            _ => (Cancelled, Some(Reason::Cancelled), true, 0),
        };
        let record = WorkerRecord { setbacks, is_dismissed: letter == '-', ..Default::default() };
        let in_pool = Some(InPool::Worker(record));
        RunRecord {
            job,
            state,
            reason,
            started_at: was_ready.then_some(1),
            in_pool,
            ..Default::default()
        }
    }

    #[test]
    fn workers_follow_the_backlog_and_are_not_started_in_vain() {
        // The workers; how many are kept and allowed; the backlog, and how many it may add; what is started, cancelled and at fault.
        for (letters, (kept, allowed), (backlog, may_add), expected) in [
            ("----", (0, 4), (2, 9), "[0, 1] [] None"),
            ("----", (0, 4), (0, 9), "[] [] None"),
            ("----", (2, 4), (0, 0), "[0, 1] [] None"),
            ("----", (0, 4), (9, 0), "[0] [] None"),
            ("r---", (0, 4), (9, 0), "[] [] None"),
            ("r---", (0, 4), (9, 1), "[1] [] None"),
            ("rq--", (0, 4), (1, 9), "[] [] None"),
            ("r-p-", (0, 4), (1, 9), "[2] [] None"),
            ("qqq-", (1, 2), (0, 0), "[] [1, 2] None"),
            ("rq--", (0, 0), (9, 9), "[] [1] None"),
            ("sq--", (0, 4), (9, 9), "[] [] None"),
            ("ss--", (2, 4), (9, 9), "[] [] Some(0)"),
            ("sr--", (2, 2), (0, 0), "[0] [] None"),
            ("b---", (0, 4), (9, 9), "[] [] Some(0)"),
            ("cp--", (0, 4), (9, 9), "[1] [] None"),
            ("c---", (1, 4), (9, 9), "[] [] Some(0)"),
        ] {
            let workers = Vec::from_iter(letters.chars().zip(0..).map(worker));
            let size = SizeFile {
                idle: 0,
                kept: Vec::from_iter(1..=kept),
                allowed: Vec::from_iter(1..=allowed),
            };
            let demand = Demand { backlog, may_add, has_queue: backlog > 0, running: 0 };
            let Verdict { start, cancel, halted_by } = scale(&workers, 1, &size, demand);
            assert_eq!(
                format!("{start:?} {cancel:?} {halted_by:?}"),
                expected,
                "{letters} {backlog}"
            );
        }
    }

    #[test]
    fn a_replacement_keeps_off_the_node_unless_slurm_took_it() {
        for (letter, expected) in [('b', 1), ('s', 1), ('p', 0), ('-', 0)] {
            let run = RunRecord { node_list: "n1".into(), ..worker((letter, 0)) };
            assert_eq!(run.next_worker().avoids.len(), expected, "{letter}");
        }
    }
}
