//! What is known of one allocation. No I/O.
//!
//! `lifecycle` has the transitions of its Slurm job, and `jobs` those of the jobs inside it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::link::Link;
use super::schedule::Schedule;
use crate::base::error::{Error, Kind};
use crate::base::text;
use crate::base::timing::Now;
use crate::model::autostop::WaitFor;
use crate::model::slurm::job::End;
use crate::model::slurm::reason;
use crate::model::state::Breakpoint;
use crate::site::cluster::{Purpose, Submission};
use crate::store::{AllocationRecord, JobRecord, Phase};
use crate::work::batch::{Job, Wish};
use crate::work::placement::Obstacle;

/// Only `record` and `jobs` are stored. A new daemon learns the rest from the cluster.
#[derive(Clone)]
pub struct State {
    pub record: AllocationRecord,
    pub jobs: BTreeMap<u32, Arc<JobRecord>>,
    /// Why the cluster cannot be heard. What is recorded is then only the last known.
    pub trouble: Option<Error>,
    pub(super) link: LinkState,
    pub(super) schedule: Schedule,
    pub(super) hold: HoldNews,
    /// Open ssh sessions.
    pub(super) sessions: usize,
    /// Paths that `sync` made, which a node may remember as missing.
    pub(super) unnoticed: Vec<String>,
    /// The last paths that were sent, newest first, each with its time. A session is on one node only, so each notices them.
    pub(super) just_sent: Vec<(i64, String)>,
    /// Its launch failed before anything ran, so it is not even kept as released.
    pub(super) is_discarded: bool,
}

#[derive(Clone)]
pub(super) enum LinkState {
    Closed,
    /// Its journal has not been read to the end yet.
    Opening,
    Open(Link),
    /// It gave its SSH session up, and stays closed until a command needs it.
    Parked,
}

/// What has been heard of the present hold.
#[derive(Clone, Default)]
pub(super) struct HoldNews {
    /// The last try at a link failed. The journal and logs are then read from the login node.
    pub cannot_enter: bool,
    /// The last word from a start that is in progress.
    pub progress: Option<String>,
    /// What the runner wants the user to know.
    pub warning: Option<String>,
    /// After how many idle minutes the runner gave the nodes back.
    pub idled: Option<u32>,
    pub busy_at: i64,
    /// By node and thread, each with its job.
    pub breakpoints: BTreeMap<(u32, u32), (u32, Breakpoint)>,
    /// Why it can never start as things stand.
    pub obstacle: Option<Obstacle>,
    /// Slurm has said why each entry of its race waits.
    pub is_race_explained: bool,
    pub suspended: bool,
    /// It has been preempted, and its jobs have until its end to save their state.
    pub in_grace: bool,
    /// Why Slurm last took its nodes, if its log tells.
    pub interrupted_by: Option<End>,
    /// How often it was let go after a node had failed to start it.
    pub relaunches: u32,
    /// The highest number among the allocation's holds on the cluster, when that was last looked at.
    pub newest: u32,
    /// Set where a new daemon has taken over the launch, and must read its job's secrets back.
    pub secrets: Option<Vec<(String, String)>>,
}

impl State {
    /// As a daemon finds it in the database.
    pub(super) fn new(record: AllocationRecord, jobs: Vec<JobRecord>, now: Now) -> Self {
        let secrets = record.fallback.as_ref().map(|_| Vec::new());
        Self {
            record,
            jobs: jobs.into_iter().map(|job| (job.id, Arc::new(job))).collect(),
            trouble: None,
            link: LinkState::Closed,
            schedule: Schedule::new(now),
            hold: HoldNews { secrets, ..HoldNews::default() },
            sessions: 0,
            unnoticed: Vec::new(),
            just_sent: Vec::new(),
            is_discarded: false,
        }
    }

    pub(super) fn link(&self) -> Option<&Link> {
        if let LinkState::Open(link) = &self.link { Some(link) } else { None }
    }

    /// Whether this state is confirmed, and not only the last that was known.
    pub fn is_current(&self) -> bool {
        self.record.has_ended() || self.link().is_some() || self.is_queued() || self.is_suspended()
    }

    pub fn is_suspended(&self) -> bool {
        self.hold.suspended && self.trouble.is_none() && !self.record.has_ended()
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.record.phase, Phase::Queued { .. })
            && self.schedule.answered > 0
            && self.trouble.is_none()
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.record.phase, Phase::Running { ready: true, .. }) && !self.hold.suspended
    }

    /// Its hold has ended without starting, and its launch has yet to find another place or to give up.
    pub fn is_moving(&self) -> bool {
        self.record.has_ended() && self.record.fallback.is_some()
    }

    /// It has nodes, or is waiting for some.
    pub(super) fn is_live(&self) -> bool {
        !self.record.has_ended() || self.is_moving()
    }

    /// Whether a script for its runner can be sent now: through the link, or to wait with it in the queue.
    pub(super) fn takes_requests(&self) -> bool {
        self.is_current() && !self.hold.suspended
    }

    /// Whether its launch has another placement left to try.
    pub(super) fn has_other_places(&self) -> bool {
        self.record.fallback.as_ref().is_some_and(|fallback| fallback.has_others)
    }

    pub(super) fn next_hold(&self) -> u32 {
        self.record.hold.max(self.hold.newest) + 1
    }

    /// When the idle time began, if it has.
    pub fn idle_since(&self) -> Option<i64> {
        let wait_for = self.record.autostop.wait_for;
        let jobs = wait_for != WaitFor::None && self.unfinished_jobs().next().is_some();
        let sessions = matches!(wait_for, WaitFor::JobsAndSsh | WaitFor::Gpus) && self.sessions > 0;
        let since = self.hold.busy_at;
        (self.is_ready() && !jobs && !sessions && since > 0).then_some(since)
    }

    /// Its present Slurm job.
    pub(super) fn batch_job(&self) -> Job {
        let record = &self.record;
        let purpose = Purpose::Hold { leaving: record.is_leaving(), released: record.released };
        let submission =
            Submission { tag: record.tag(), dir: record.hold_dir().to_string(), purpose };
        let wish = match record.withdrawing {
            _ if record.is_leaving() => Wish::End,
            Some(_) => Wish::Withdraw,
            None => Wish::Run,
        };
        Job::new(submission, record.slurm_id.clone(), wish)
    }

    /// What the allocation is doing, unless it is simply up.
    pub fn activity(&self, now: i64) -> Option<String> {
        Some(match &self.record.phase {
            Phase::Ended { why, .. } if self.race().is_some() => why.clone(),
            Phase::Ended { why, .. } if self.is_moving() => {
                format!("{why}; the daemon goes on trying to start it")
            }
            Phase::Ended { why, .. } => why.clone(),
            _ if self.record.is_leaving() && self.trouble.is_some() => {
                "its nodes are released as soon as Slurm can be told".into()
            }
            _ if self.record.is_leaving() => "Slurm is taking the nodes back".into(),
            _ if self.hold.suspended => {
                "Slurm has suspended it; its jobs stand still until Slurm resumes it".into()
            }
            Phase::Running { ends_at: Some(at), .. } if self.hold.in_grace => format!(
                "it was preempted; its jobs have {} of grace left, and no more will start",
                text::duration((at - now).max(0))
            ),
            Phase::Running { .. } if self.hold.in_grace => {
                "it was preempted; its jobs are in their grace period, and no more will start"
                    .into()
            }
            Phase::Submitting => "it is being submitted".into(),
            Phase::Queued { reason, expected_start } => {
                // Behind a job with no limit, Slurm's guess is a year ahead.
                let wait = expected_start
                    .map(|at| at - now)
                    .filter(|wait| (60..300 * 86400).contains(wait));
                let guess = wait.map(|wait| {
                    format!("; Slurm expects a start within {}", text::duration(wait / 60 * 60))
                });
                let again = match (self.record.nodes.is_empty(), self.hold.interrupted_by) {
                    (true, _) => String::new(),
                    (false, Some(cause)) => format!(" again, since {cause}"),
                    (false, None) => " again, since Slurm requeued it".into(),
                };
                match &self.hold.obstacle {
                    Some(own) => {
                        format!("queued{again}, and cannot start as things stand: {}", own.words)
                    }
                    // Slurm gives a requeued job a start time of its own.
                    None if reason == "BeginTime" && !again.is_empty() => format!("queued{again}"),
                    None => format!(
                        "queued{again}: {}{}",
                        reason::waiting(reason),
                        guess.unwrap_or_default()
                    ),
                }
            }
            Phase::Running { ready: true, .. } => return self.hold.warning.clone(),
            Phase::Running { .. } => {
                self.hold.progress.clone().unwrap_or("its nodes are starting".into())
            }
        })
    }

    /// Fails unless the hold with that tag is still the present one, and has nodes or waits for them.
    pub(super) fn check_hold(&self, tag: &str) -> Result<(), Error> {
        let replaced = || {
            Error::new(format!("{} has gone on to other nodes meanwhile", self.record.name))
                .hint("run the command again")
        };
        self.gone().or((self.record.tag() != tag).then(replaced)).map_or(Ok(()), Err)
    }

    /// The error for work that needs nodes, if they are gone.
    pub(super) fn gone(&self) -> Option<Error> {
        let name = &self.record.name;
        match &self.record.phase {
            _ if self.record.released => {
                let how = self.hold.idled.map_or("with `tow down`", |_| "when it was idle");
                Some(Error::new(format!("{name} was released {how}")).hint(format!("`tow launch -c {name}` makes a new one")))
            }
            Phase::Ended { why, .. } if self.race().is_some() => Some(
                Error::new(format!("{name} has no site yet: {why}"))
                    .hint(format!("run the command again once one has won; `tow down {name}` ends its launch")),
            ),
            Phase::Ended { why, .. } if self.is_moving() => Some(
                Error::new(format!("{name} is between two tries: {why}"))
                    .hint(format!("run the command again in a moment; `tow down {name}` ends its launch")),
            ),
            Phase::Ended { why, details } => Some(
                Error::new(format!("{name} holds no nodes: {why}"))
                    .details(details.clone())
                    .hint(format!("`tow start {name}` gets new ones with the same files; `tow down {name}` frees the name")),
            ),
            _ if self.record.stopped => Some(Error::new(format!("{name} is being stopped")).hint(format!("`tow start {name}` gets new nodes"))),
            _ => None,
        }
        .map(|error| error.kind(Kind::NotUp))
    }
}
