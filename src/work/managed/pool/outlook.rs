//! What a pool's members can expect on a site, by the state of its workers and its queue. No I/O.

use std::time::{Duration, Instant};

use super::scale::{Demand, Verdict};
use crate::base::timing;
use crate::model::state::ManagedState;
use crate::script::protocol::pool::{Seat, SizeFile};
use crate::store::RunRecord;

/// What a pool's members can expect on a site.
pub(super) enum Outlook {
    Fine,
    /// No worker has been ready for a while.
    Unserved,
    /// None will come. This one's end says why, unless the site has no workers at all.
    Halted(Option<Box<RunRecord>>),
    /// The queue has vanished.
    Lost,
    Down,
}

impl Outlook {
    /// How a member ends that can go nowhere else.
    pub fn end(&self, pool: &str) -> Option<(ManagedState, String)> {
        use ManagedState::*;
        let worker = match self {
            Self::Fine | Self::Unserved => return None,
            Self::Down => return Some((FailedNoResource, "its pool was taken down".into())),
            Self::Lost => {
                return Some((
                    FailedController,
                    "its pool's queue has vanished from the cluster".into(),
                ));
            }
            Self::Halted(None) => {
                return Some((FailedNoResource, "its pool has no worker on its site".into()));
            }
            Self::Halted(Some(worker)) => worker,
        };
        let (why, logs) = (
            worker.explanation().unwrap_or("it left at once".into()),
            format!("see `tow jobs pool logs {pool}`"),
        );
        Some(match worker.state {
            Cancelled => (Cancelled, "its workers were cancelled in Slurm".into()),
            FailedSetup => (FailedSetup, format!("its workers' setup failed: {why}; {logs}")),
            FailedNoResource => (FailedNoResource, why),
            FailedPrechecks => {
                (FailedPrechecks, format!("its workers could not start: {why}; {logs}"))
            }
            _ => (FailedController, format!("its workers kept failing: {why}; {logs}")),
        })
    }
}

/// What a round has found, before it starts or cancels any worker.
pub(super) struct Survey<'a> {
    /// The newest version's workers, the number of its first, and its size.
    pub own: &'a [RunRecord],
    pub first: u32,
    pub size: &'a SizeFile,
    /// The workers of earlier versions.
    pub earlier: &'a [RunRecord],
    pub demand: Demand,
    /// Whether the roster has a worker that is silent or not known to run, whose claims may yet come to light.
    pub has_orphans: bool,
}

/// Since when each of the conditions has held that count only once they have lasted.
#[derive(Default)]
pub(super) struct Waits {
    crowded: Option<Instant>,
    unserved: Option<Instant>,
    stranded: Option<Instant>,
}

fn has_lasted(since: &mut Option<Instant>, holds: bool, limit: Duration, now: Instant) -> bool {
    *since = holds.then(|| since.unwrap_or(now));
    since.is_some_and(|at| now - at >= limit)
}

impl Waits {
    /// Whether the backlog has been above its threshold for so long that it may add workers. Then the wait begins anew.
    pub fn may_grow(&mut self, is_crowded: bool, delay: Duration, now: Instant) -> bool {
        has_lasted(&mut self.crowded, is_crowded, delay, now) && self.crowded.take().is_some()
    }

    pub fn outlook(&mut self, survey: &Survey<'_>, verdict: &Verdict, now: Instant) -> Outlook {
        let Survey { own, first, size, earlier, demand, has_orphans } = *survey;
        let all = || own.iter().chain(earlier);
        let is_deserted = all().all(|run| run.state.is_final());
        let has_place = size.allowed.is_empty()
            || own.iter().any(|run| size.allowed.contains(&(first + run.member())));
        // Members that are in no queue and with no worker: a purge has taken the pool's files. While any worker is
        // left, it may only be about to record its claim.
        let is_stranded =
            demand.backlog > 0 && demand.running == 0 && !demand.has_queue && !has_orphans;
        let is_lost = has_lasted(&mut self.stranded, is_stranded, timing::VANISHED, now)
            || (is_stranded && is_deserted);
        let is_served = demand.backlog == 0 || all().any(|run| run.state == ManagedState::Running);
        let is_unserved = has_lasted(&mut self.unserved, !is_served, timing::UNSERVED, now);
        match verdict.halted_by {
            Some(at) if is_deserted => Outlook::Halted(Some(own[at].clone().into())),
            _ if is_lost && !size.allowed.is_empty() => Outlook::Lost,
            _ if is_deserted && !has_place => Outlook::Halted(None),
            _ if is_unserved => Outlook::Unserved,
            _ => Outlook::Fine,
        }
    }
}

/// Tells which starts of workers are over.
///
/// A poll reads Slurm's queue before the state files, so a worker that starts between the two looks as if it had been
/// requeued. That counts only if the poll began after the start was first seen.
#[derive(Default)]
pub struct Departures {
    doubted: Vec<Seat>,
    doubted_before_poll: Vec<Seat>,
}

impl Departures {
    pub fn note_poll(&mut self) {
        self.doubted_before_poll = std::mem::take(&mut self.doubted);
    }

    pub(super) fn is_over(&mut self, seat: &Seat, worker: &RunRecord) -> bool {
        if !worker.has_left(seat) || worker.state != ManagedState::Recovering {
            return worker.has_left(seat);
        }
        if !self.doubted.contains(seat) {
            self.doubted.push(seat.clone());
        }
        self.doubted_before_poll.contains(seat)
    }

    pub(super) fn needs_poll(&self) -> bool {
        self.doubted.iter().any(|seat| !self.doubted_before_poll.contains(seat))
    }
}
