//! A model of `script/sh/pool`, which must be changed with it: one start of a worker, with one lane.
//!
//! A step is what the shell does between two moments at which it may be killed or overtaken. Left out are shares, restarts
//! after errors, claims that stay empty, and the excuses of `judge_node`. Storage is never stale.

use std::collections::BTreeMap;

use super::Flaw;
use super::cluster::{Cluster, Entry, Run};
use crate::model::slurm::job::{End, SlurmState};
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::pool::Seat;

/// The seconds of `peers.sh`: without a beat until Slurm is asked, for its answer, and from its word to a takeover.
const SILENCE: u32 = 20;
const ANSWER: u32 = 11;
const TAKEOVER: u32 = 45;
/// Those for which `await_work` waits.
const AWAIT: u32 = 300;
const BAD_STREAK: u32 = 5;
const MOST_LOSSES: u32 = 5;
const MOST_SLOTS: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    /// In `is_wanted`, since that time.
    Asking(u32),
    Setup,
    /// With no lane, since that time.
    Idle(u32),
    Claiming,
    Claimed,
    /// RUNNING is in the journal.
    Recorded,
    /// Until that time.
    Running(u32),
    /// The line that is yet to be written.
    Ended(&'static str),
    /// In `leave_pool`, for that cause. Then it finishes in that state, or else is requeued.
    Leaving(Reason, Option<ManagedState>),
    Left(Reason, Option<ManagedState>),
    Gone,
}

#[derive(Default)]
struct Peer {
    beat: Option<u32>,
    beat_since: u32,
    dead_since: Option<u32>,
}

pub struct Start {
    pub seat: Seat,
    pub job: usize,
    pub phase: Phase,
    /// Its member's place in the ledger.
    pub run: Option<usize>,
    pub hears_slurm: bool,
    pub has_storage: bool,
    pub cut_until: Option<u32>,
    name: String,
    node: usize,
    has_joined: bool,
    lease_since: u32,
    peers: BTreeMap<String, Peer>,
    entry: Entry,
    index: u32,
    /// The list of cancelled members, as last read.
    skipped: String,
    streak: u32,
}

/// Returns whether the line is whole.
fn write_line(
    cluster: &mut Cluster,
    writer: &str,
    (entry, index): (Entry, u32),
    step: u32,
    end: &str,
) -> bool {
    let (member, attempt) = cluster.storage.batches[entry.batch].members[index as usize];
    let ((state, rest), turn) = (end.split_once(' ').unwrap(), entry.turn);
    let serial = turn * 100_000 + step;
    let line = format!("job {member}.0.{attempt}.{serial}.{state}.{turn}.0.0.0.5.9.{rest}\n");
    let stored = cluster.stored(&line);
    *cluster.storage.journals.entry(writer.into()).or_default() += stored;
    stored == line
}

/// Whether the worker's journals have an end of that turn of the member.
fn has_ended(cluster: &Cluster, name: &str, entry: Entry, index: u32) -> bool {
    let (member, attempt) = cluster.storage.batches[entry.batch].members[index as usize];
    let own = format!("{member}.0.{attempt}.");
    let journals = [name, &format!("for-{name}")].map(|name| cluster.storage.journals.get(name));
    let lines = journals.into_iter().flatten().flat_map(|text| text.split_inclusive('\n'));
    lines.filter(|line| line.ends_with('\n')).any(|line| {
        let is_flawed = cluster.has(Flaw::CutLineHidesTheNext) && line.matches("job ").count() > 1;
        let rest = line.rsplit_once("job ").and_then(|(_, line)| line.strip_prefix(&own));
        rest.and_then(|rest| rest.split_once('.')).is_some_and(|(serial, rest)| {
            serial.parse::<u32>().unwrap() / 100_000 == entry.turn
                && !rest.starts_with("RUNNING")
                && !is_flawed
        })
    })
}

impl Start {
    pub fn new(seat: Seat, job: usize, node: usize, now: u32) -> Self {
        Self {
            name: format!("{}.{}.{}.{job}.{}", seat.worker, seat.attempt, seat.requeues, seat.node),
            seat,
            job,
            phase: Phase::Asking(now),
            run: None,
            hears_slurm: true,
            has_storage: true,
            cut_until: None,
            node,
            has_joined: false,
            lease_since: now,
            peers: BTreeMap::new(),
            entry: Entry::default(),
            index: 0,
            skipped: String::new(),
            streak: 0,
        }
    }

    pub fn is_serving(&self) -> bool {
        self.has_joined
            && !matches!(self.phase, Phase::Setup | Phase::Leaving(..) | Phase::Left(..))
    }

    pub fn leave(&mut self, cluster: &mut Cluster, cause: Reason, end: Option<ManagedState>) {
        cluster.end_run(self.run.take());
        self.phase = Phase::Leaving(cause, end);
    }

    /// `keep_lease` and `watch_peers`, which no hanging storage holds up.
    pub fn keep_watch(&mut self, cluster: &mut Cluster) {
        if !self.has_joined {
            return;
        }
        let silence = cluster.now - self.lease_since;
        let is_renewed = match self.has_storage {
            true => Some(
                cluster
                    .storage
                    .roster
                    .get_mut(&self.name)
                    .map(|beat| *beat = cluster.now)
                    .is_some(),
            ),
            false if self.hears_slurm => {
                (silence >= SILENCE).then(|| cluster.is_current(&self.seat))
            }
            false => (silence >= SILENCE + ANSWER).then_some(false),
        };
        match is_renewed {
            Some(true) => self.lease_since = cluster.now,
            Some(false)
                if !matches!(self.phase, Phase::Leaving(..)) && !cluster.has(Flaw::NoFence) =>
            {
                cluster.trace.push("fence");
                self.leave(cluster, Reason::NoWorkers, None);
            }
            _ => {}
        }
        if self.has_storage {
            self.look_at_peers(cluster, SILENCE);
        }
    }

    /// Asks Slurm about those that have been silent for so long. Returns whether it got an answer.
    fn look_at_peers(&mut self, cluster: &mut Cluster, silence: u32) -> bool {
        let (now, mut is_known) = (cluster.now, true);
        let wait = if cluster.has(Flaw::TakeoverDoesNotWait) { 0 } else { TAKEOVER };
        self.peers.retain(|name, _| cluster.storage.roster.contains_key(name));
        let mut due = Vec::new();
        for (name, beat) in cluster.storage.roster.iter().filter(|(name, _)| **name != self.name) {
            let peer = self.peers.entry(name.clone()).or_default();
            if peer.beat != Some(*beat) {
                *peer = Peer { beat: Some(*beat), beat_since: now, dead_since: None };
            }
            match peer.dead_since {
                Some(since) => due.extend((now - since >= wait).then(|| name.clone())),
                None if now - peer.beat_since < silence => {}
                None if self.hears_slurm && cluster.is_current(&self.seat) => {
                    peer.beat_since = now;
                    peer.dead_since =
                        (!cluster.is_current(&Seat::parse(name).unwrap())).then_some(now);
                }
                None => is_known = false,
            }
        }
        for name in due {
            cluster.trace.push("takeover");
            let is_done = self.hand_back(cluster, &name, Reason::NodeFailure);
            self.peers.get_mut(&name).unwrap().dead_since = (!is_done).then_some(now);
        }
        is_known
    }

    /// Returns whether it came as far as striking the worker off.
    fn hand_back(&self, cluster: &mut Cluster, name: &str, cause: Reason) -> bool {
        let (writer, reason) = (format!("for-{}", self.name), serde_json::json!(cause));
        let entry = cluster.storage.lanes.get(name).copied().unwrap_or_default();
        for index in entry.first..entry.first + entry.count {
            let claim = cluster.storage.batches[entry.batch].claims.get(&(index, entry.turn));
            if claim.is_none_or(|owner| owner != name) || has_ended(cluster, name, entry, index) {
                continue;
            }
            let mut next = Entry {
                is_posted_by_daemon: false,
                first: index,
                count: 1,
                turn: entry.turn + 1,
                ..entry
            };
            next.slots += u32::from(cause == Reason::Timeout);
            next.losses += u32::from(matches!(cause, Reason::NodeFailure | Reason::NoWorkers));
            let goes_on = next.slots <= MOST_SLOTS && next.losses < MOST_LOSSES;
            cluster.storage.queue.extend(goes_on.then_some(next));
            let state = if goes_on { "INTERRUPTED" } else { "FAILED" };
            let end = format!("{state} -.{}", reason.as_str().unwrap());
            if !write_line(cluster, &writer, (entry, index), 99_999, &end) {
                return false;
            }
        }
        if cluster.strikes(8, "hand-back cut short") {
            return false;
        }
        cluster.storage.roster.remove(name);
        cluster.storage.lanes.remove(name);
        true
    }

    fn record(&self, cluster: &mut Cluster, state: ManagedState, reason: Option<Reason>) {
        if self.has_storage && cluster.is_current(&self.seat) {
            cluster.record(self.job, Some(state), reason);
        }
    }

    fn read_cancelled(&mut self, cluster: &Cluster) {
        let list = &cluster.storage.batches[self.entry.batch].cancelled;
        self.skipped.clone_from(list);
        if cluster.has(Flaw::CutWordCounts) {
            self.skipped = list.replace('-', " ") + " ";
        }
    }

    fn is_listed(&self, mark: &str) -> bool {
        self.skipped.contains(&format!(" {mark}{} ", self.index))
    }

    pub fn step(&mut self, cluster: &mut Cluster) {
        let (now, size) = (cluster.now, &cluster.storage.size);
        let [is_allowed, is_kept] =
            [&size.allowed, &size.kept].map(|all| all.contains(&self.seat.worker));
        let turn = (self.entry, self.index);
        self.phase = match self.phase {
            Phase::Leaving(cause, end) => {
                if std::mem::take(&mut self.has_joined) && self.has_storage {
                    self.hand_back(cluster, &self.name, cause);
                }
                Phase::Left(cause, end)
            }
            Phase::Left(cause, end) if self.hears_slurm => self.exit(cluster, cause, end),
            _ if !self.has_storage => return,
            Phase::Asking(since) => {
                let is_wanted = is_allowed && (is_kept || !cluster.storage.queue.is_empty());
                if is_wanted && self.has_joined {
                    Phase::Idle(now)
                } else if is_wanted {
                    cluster.storage.roster.insert(self.name.clone(), now);
                    (self.has_joined, self.lease_since) = (true, now);
                    Phase::Setup
                } else if is_allowed && now - since < AWAIT && self.awaits_work(cluster) {
                    return;
                } else {
                    Phase::Leaving(Reason::Exit, Some(ManagedState::Succeeded))
                }
            }
            Phase::Setup if cluster.broken_setup[self.node] => {
                Phase::Leaving(Reason::Exit, Some(ManagedState::FailedSetup))
            }
            Phase::Setup => {
                self.record(cluster, ManagedState::Running, None);
                Phase::Idle(now)
            }
            Phase::Idle(since) => match cluster.storage.queue.first().filter(|_| is_allowed) {
                Some(entry) => {
                    (self.entry, self.index, self.streak) = (*entry, entry.first, 0);
                    cluster.storage.lanes.insert(self.name.clone(), self.entry);
                    self.read_cancelled(cluster);
                    Phase::Claiming
                }
                None if is_allowed && (is_kept || now - since < size.idle) => return,
                None => Phase::Asking(now),
            },
            Phase::Claiming if !is_allowed => Phase::Idle(now),
            Phase::Claiming => self.claim(cluster),
            Phase::Claimed if write_line(cluster, &self.name, turn, 1, "RUNNING -.-") => {
                Phase::Recorded
            }
            Phase::Recorded => self.start_member(cluster),
            Phase::Running(until) => {
                self.read_cancelled(cluster);
                let end = match self.is_listed("k") {
                    true => "CANCELLED -.cancelled",
                    false if cluster.bad_node == Some(self.node) => "FAILED 1.exit",
                    false if now >= until => "SUCCEEDED 0.exit",
                    false => return,
                };
                cluster.end_run(self.run);
                Phase::Ended(end)
            }
            Phase::Ended(end) if write_line(cluster, &self.name, turn, 2, end) => {
                if let Some(run) = self.run.take().filter(|_| end.starts_with("SUCCEEDED")) {
                    cluster.ledger[run].has_succeeded = true;
                    cluster.ledger[run].is_in_slurm &= self.is_held(cluster);
                }
                self.streak += u32::from(end.starts_with("FAILED"));
                self.index += 1;
                match self.streak < BAD_STREAK {
                    true => Phase::Claiming,
                    false => Phase::Leaving(Reason::BadNode, Some(ManagedState::Failed)),
                }
            }
            _ => return,
        };
    }

    /// Whether Slurm has not let go of this start yet.
    fn is_held(&self, cluster: &Cluster) -> bool {
        cluster.jobs[self.job].requeues == self.seat.requeues
    }

    /// With an empty queue: whether a worker may have died with claims.
    fn awaits_work(&mut self, cluster: &mut Cluster) -> bool {
        !self.look_at_peers(cluster, 0)
            || !cluster.storage.queue.is_empty()
            || self.peers.values().any(|peer| peer.dead_since.is_some())
    }

    fn claim(&mut self, cluster: &mut Cluster) -> Phase {
        let end = self.entry.first + self.entry.count;
        while self.index < end {
            let (claims, key) = (
                &mut cluster.storage.batches[self.entry.batch].claims,
                (self.index, self.entry.turn),
            );
            if !claims.contains_key(&key) && !self.is_listed("") {
                claims.insert(key, self.name.clone());
                if self.index + 1 == end {
                    cluster.storage.queue.remove(&self.entry);
                }
                if cluster.has(Flaw::ListIsReadBeforeJournal) {
                    self.read_cancelled(cluster);
                }
                return Phase::Claimed;
            }
            self.index += 1;
        }
        cluster.storage.queue.remove(&self.entry);
        Phase::Idle(cluster.now)
    }

    fn start_member(&mut self, cluster: &mut Cluster) -> Phase {
        if !cluster.has(Flaw::ListIsReadBeforeJournal) {
            self.read_cancelled(cluster);
        }
        if self.is_listed("") {
            return Phase::Ended("INTERRUPTED -.not_started");
        }
        let (member, attempt) =
            cluster.storage.batches[self.entry.batch].members[self.index as usize];
        // A retry takes Slurm's word for the end of an earlier attempt's worker.
        let counts =
            |run: &&Run| run.member == member && (run.attempt == attempt || run.is_in_slurm);
        let earlier = || cluster.ledger.iter().filter(counts);
        let broken = [
            (earlier().any(|run| run.is_running), "it ran in two places at once"),
            (earlier().any(|run| run.has_succeeded), "it ran again after a success"),
            (
                cluster.closed.contains(&(member, attempt)),
                "it started after the daemon had closed it",
            ),
        ];
        cluster.broken = broken.into_iter().find_map(|(is_so, words)| is_so.then_some(words));
        self.run = Some(cluster.ledger.len());
        let (job, is_in_slurm) = (self.job, self.is_held(cluster));
        cluster.ledger.push(Run {
            member,
            attempt,
            job,
            is_running: true,
            is_in_slurm,
            has_succeeded: false,
        });
        Phase::Running(cluster.now + [0, 0, 0, 10, 40, 150][cluster.dice.below(6) as usize])
    }

    /// `finish` or `requeue`, unless Slurm is ending the job already.
    fn exit(&self, cluster: &mut Cluster, cause: Reason, end: Option<ManagedState>) -> Phase {
        if cluster.is_current(&self.seat) {
            if self.has_storage {
                cluster.record(self.job, end, Some(cause));
            }
            let job = &mut cluster.jobs[self.job];
            job.state = SlurmState::Leaving;
            job.fate =
                end.map(
                    |end| if end == ManagedState::Succeeded { End::Completed } else { End::Failed },
                );
        }
        Phase::Gone
    }
}
