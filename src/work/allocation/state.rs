//! What is known of one allocation, and how news changes it. No I/O.

use std::collections::BTreeMap;

use super::link::Link;
use crate::base::error::{Error, Kind};
use crate::base::text;
use crate::model::slurm::job::{End, SlurmJob, SlurmState};
use crate::model::slurm::reason;
use crate::model::state::{JobState, Reason};
use crate::script::protocol::journal::{self, Line};
use crate::site::cluster::{Purpose, Submission};
use crate::store::{AllocationRecord, JobRecord, Phase};
use crate::work::batch::{Job, Wish};
use crate::work::placement::Obstacle;

/// The exit codes of a script that got KILL or TERM.
const SIGNALLED: [i32; 2] = [137, 143];

pub struct State {
    pub record: AllocationRecord,
    pub jobs: BTreeMap<u32, JobRecord>,
    /// Set while the link is open and the journal has been read to its end.
    pub(super) link: Option<Link>,
    /// The link gave its SSH session up, and stays closed until a command needs it.
    pub(super) parked: bool,
    /// The last try at a link failed. The journal and logs are then read from the login node.
    pub(super) cannot_enter: bool,
    /// Why the cluster cannot be heard. What is recorded is then only the last known.
    pub trouble: Option<Error>,
    /// The last word from a start that is in progress.
    progress: Option<String>,
    /// What the runner wants the user to know.
    warning: Option<String>,
    /// After how many idle minutes the runner gave the nodes back.
    idled: Option<u32>,
    pub(super) busy_at: i64,
    pub(super) sessions: usize,
    /// Counts the requests for a fresh look at Slurm, and how many of them have had one.
    pub(super) asked: u64,
    pub(super) answered: u64,
    /// The highest number among its holds on the cluster, when that was last looked at.
    pub(super) last_hold: u32,
    /// It has ended without starting, and its launch is still looking for a place.
    pub(super) is_retrying: bool,
    /// Another handle has taken its place, or it was discarded. Nothing of it is stored any more.
    pub(super) retired: bool,
    /// Its launch has another placement to try.
    pub(super) has_fallback: bool,
    /// The secrets of its job, by name, where a daemon that took over its launch has read them back.
    pub(super) secrets: Option<Vec<(String, String)>>,
    /// Why it can never start as things stand.
    pub(super) obstacle: Option<Obstacle>,
    pub(super) suspended: bool,
    /// It has been preempted, and its jobs have until its end to save their state.
    pub(super) in_grace: bool,
    /// Why Slurm last took its nodes, if its log tells.
    pub(super) interrupted_by: Option<End>,
}

impl State {
    pub(super) fn new(record: AllocationRecord, jobs: Vec<JobRecord>) -> Self {
        let jobs = jobs.into_iter().map(|job| (job.id, job)).collect();
        Self {
            record,
            jobs,
            link: None,
            parked: false,
            cannot_enter: false,
            trouble: None,
            progress: None,
            warning: None,
            idled: None,
            busy_at: 0,
            sessions: 0,
            asked: 1,
            answered: 0,
            last_hold: 0,
            is_retrying: false,
            retired: false,
            has_fallback: false,
            secrets: None,
            obstacle: None,
            suspended: false,
            in_grace: false,
            interrupted_by: None,
        }
    }

    /// Whether this state is confirmed, and not only the last that was known.
    pub fn is_current(&self) -> bool {
        self.record.has_ended() || self.link.is_some() || self.is_queued() || self.is_suspended()
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended && self.trouble.is_none() && !self.record.has_ended()
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.record.phase, Phase::Queued { .. })
            && self.answered > 0
            && self.trouble.is_none()
    }

    /// Its present Slurm job, as far as that is stored.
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

    /// Its launch goes on to no other place.
    pub(super) fn end_retries(&mut self) {
        (self.is_retrying, self.has_fallback) = (false, false);
        (self.record.fallback, self.secrets) = (None, None);
    }

    /// It has ended without starting, and its launch has yet to find another place or to give up.
    pub fn is_moving(&self) -> bool {
        let may_move = self.has_fallback || self.record.fallback.is_some();
        self.is_retrying || (may_move && self.record.may_go_elsewhere())
    }

    pub(super) fn next_hold(&self) -> u32 {
        self.record.hold.max(self.last_hold) + 1
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.record.phase, Phase::Running { ready: true, .. }) && !self.suspended
    }

    /// Takes in what squeue said. An end is taken in by `end`, once the journal has been read.
    pub(super) fn observe(&mut self, job: &SlurmJob) {
        self.record.partition = Some(job.partition.clone());
        self.cannot_enter &= matches!(job.state, SlurmState::Running { .. });
        self.suspended = job.state == SlurmState::Suspended;
        self.in_grace = matches!(job.state, SlurmState::Running { in_grace: true, .. });
        self.record.phase = match job.state.clone() {
            SlurmState::Pending { reason, expected_start } => {
                Phase::Queued { reason, expected_start }
            }
            SlurmState::Running { head, ends_at, .. } => {
                (self.obstacle, self.interrupted_by) = (None, None);
                Phase::Running { head, ends_at, ready: self.is_ready() }
            }
            SlurmState::Suspended | SlurmState::Leaving | SlurmState::Ended(_) => return,
        };
    }

    /// Takes in a line of the journal, which may have been seen before. Returns the job it changed.
    pub(super) fn apply_journal_line(&mut self, line: Line) -> Option<u32> {
        match line {
            Line::Up { nodes, addresses } => {
                (self.record.nodes, self.record.addresses) = (nodes, addresses);
                if let Phase::Running { ready, .. } = &mut self.record.phase {
                    *ready = true;
                }
                None
            }
            Line::Job { at, id, mut state, exit_code, rank, codes } => {
                // One that we do not know came from another computer.
                let foreign = || JobRecord {
                    id,
                    hold: self.record.hold,
                    nodes: 1,
                    submitted_at: at,
                    ..JobRecord::default()
                };
                let job = self.jobs.entry(id).or_insert_with(foreign);
                if job.state.is_final() || state <= job.state {
                    return None;
                }
                let stopped = state == JobState::FailedDriver
                    || job.reason == Some(Reason::Cancelled)
                    || exit_code.is_some_and(|code| SIGNALLED.contains(&code));
                if self.record.is_leaving() && stopped {
                    state = JobState::Cancelled;
                }
                if state.is_final() {
                    (job.ended_at, job.exit_code, job.failed_rank) = (Some(at), exit_code, rank);
                    job.rank_codes = codes;
                } else if state > JobState::Pending {
                    job.started_at.get_or_insert(at);
                }
                job.state = state;
                Some(id)
            }
            Line::Cause { id, reason } => {
                self.jobs.get_mut(&id).filter(|job| !job.state.is_final())?.reason = Some(reason);
                Some(id)
            }
            Line::Progress(words) => {
                self.progress = Some(words);
                None
            }
            Line::Runner(scratch) => {
                if let Phase::Running { ready, .. } = &mut self.record.phase {
                    *ready &= scratch == self.record.scratch;
                }
                (self.record.scratch, self.warning) = (scratch, None);
                None
            }
            Line::Busy(at) => {
                self.busy_at = at;
                None
            }
            Line::Ending { down, minutes } => {
                self.idled = Some(minutes);
                self.record.stopped = true;
                self.record.released |= down;
                None
            }
            Line::Warning(words) => {
                self.warning = Some(words);
                None
            }
            Line::Other => None,
        }
    }

    pub(super) fn apply_journal(&mut self, journal: &str) -> Vec<u32> {
        journal.lines().filter_map(|line| self.apply_journal_line(journal::parse(line)?)).collect()
    }

    pub(super) fn begun_jobs(&self) -> Vec<u32> {
        let begun = |job: &&JobRecord| job.state > JobState::Pending && !job.state.is_final();
        self.jobs.values().filter(begun).map(|job| job.id).collect()
    }

    /// Records that the Slurm job has ended. Returns the jobs that ended with it.
    pub(super) fn end(&mut self, why: String, details: Vec<String>, now: i64) -> Vec<u32> {
        let why = match self.idled {
            Some(minutes) => format!("it was idle for {}", text::count(minutes, "minute")),
            None if self.record.stopped => "it was stopped".into(),
            None => why,
        };
        self.record.idled_at = self.idled.map(|_| now);
        self.record.phase = Phase::Ended { why, details };
        (self.link, self.trouble) = (None, None);
        self.close_jobs(|_| true, now)
    }

    /// Ends the chosen jobs, whose nodes have gone, unless they have ended. Returns them.
    pub(super) fn close_jobs(&mut self, chosen: impl Fn(u32) -> bool, now: i64) -> Vec<u32> {
        let unfinished =
            self.jobs.values_mut().filter(|job| chosen(job.id) && !job.state.is_final());
        let close = |job: &mut JobRecord| {
            job.state = if self.record.is_leaving() || job.cancel_requested {
                JobState::Cancelled
            } else {
                JobState::FailedDriver
            };
            if job.state == JobState::FailedDriver {
                job.reason = job.reason.or(self.interrupted_by.map(Reason::from));
            }
            job.ended_at = Some(now);
            job.id
        };
        unfinished.map(close).collect()
    }

    /// What the allocation is doing, unless it is simply up.
    pub fn activity(&self, now: i64) -> Option<String> {
        Some(match &self.record.phase {
            Phase::Ended { why, .. } if self.is_moving() => {
                format!("{why}; the daemon goes on trying to start it")
            }
            Phase::Ended { why, .. } => why.clone(),
            _ if self.record.is_leaving() && self.trouble.is_some() => {
                "its nodes are released as soon as Slurm can be told".into()
            }
            _ if self.record.is_leaving() => "Slurm is taking the nodes back".into(),
            _ if self.suspended => {
                "Slurm has suspended it; its jobs stand still until Slurm resumes it".into()
            }
            Phase::Running { ends_at: Some(at), .. } if self.in_grace => format!(
                "it was preempted; its jobs have {} of grace left, and no more will start",
                text::duration((at - now).max(0))
            ),
            Phase::Running { .. } if self.in_grace => {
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
                let again = match (self.record.nodes.is_empty(), self.interrupted_by) {
                    (true, _) => String::new(),
                    (false, Some(cause)) => format!(" again, since {cause}"),
                    (false, None) => " again, since Slurm requeued it".into(),
                };
                match &self.obstacle {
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
            Phase::Running { ready: true, .. } => return self.warning.clone(),
            Phase::Running { .. } => {
                self.progress.clone().unwrap_or("its nodes are starting".into())
            }
        })
    }

    /// The error for work that needs nodes, if they are gone.
    pub(super) fn gone(&self) -> Option<Error> {
        let name = &self.record.name;
        match &self.record.phase {
            _ if self.record.released => {
                let how = self.idled.map_or("with `tow down`", |_| "when it was idle");
                Some(Error::new(format!("{name} was released {how}")).hint(format!("`tow launch -c {name}` makes a new one")))
            }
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
