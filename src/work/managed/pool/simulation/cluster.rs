//! A model of Slurm, of shared storage, and of what goes wrong with them.

use std::collections::{BTreeMap, BTreeSet};

use super::Flaw;
use super::workers::{Phase, Start};
use crate::model::slurm::job::{End, SlurmState};
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::pool::{Seat, SizeFile};
use crate::script::protocol::state_file::StateFile;
use crate::work::batch::simulation::Dice;

pub const NODES: usize = 3;
/// The seconds of a tick.
const TICK: u32 = 5;

/// An entry of the queue. Those of later turns come first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub is_posted_by_daemon: bool,
    pub batch: usize,
    pub first: u32,
    pub count: u32,
    pub turn: u32,
    pub slots: u32,
    pub losses: u32,
}

#[derive(Default)]
pub struct Batch {
    /// By index: the member and its attempt.
    pub members: Vec<(u32, u32)>,
    pub cancelled: String,
    /// By index and turn: whose it is.
    pub claims: BTreeMap<(u32, u32), String>,
}

#[derive(Default)]
pub struct Storage {
    pub queue: BTreeSet<Entry>,
    pub batches: Vec<Batch>,
    pub journals: BTreeMap<String, String>,
    /// By the name of each start of a worker: the time of its last beat, and its lane's last entry.
    pub roster: BTreeMap<String, u32>,
    pub lanes: BTreeMap<String, Entry>,
    pub size: SizeFile,
}

/// A worker's Slurm job.
pub struct Job {
    pub number: u32,
    pub attempt: u32,
    pub avoids: Vec<String>,
    pub state: SlurmState,
    pub requeues: u32,
    pub file: Option<StateFile>,
    /// How it ends once its processes have, or its node is given up. `None` requeues it.
    pub fate: Option<End>,
}

/// One start of a member, as it really went.
pub struct Run {
    pub member: u32,
    pub attempt: u32,
    pub job: usize,
    pub is_running: bool,
    /// Whether Slurm has not given its worker up, or had not when it ended.
    pub is_in_slurm: bool,
    /// Whether a journal says so.
    pub has_succeeded: bool,
}

#[derive(Default)]
pub struct Cluster {
    pub dice: Dice,
    pub flaw: Option<Flaw>,
    pub trace: Vec<&'static str>,
    /// The first guarantee that the start of a member broke.
    pub broken: Option<&'static str>,
    pub now: u32,
    pub storage: Storage,
    pub jobs: Vec<Job>,
    pub starts: Vec<Start>,
    pub ledger: Vec<Run>,
    /// The members and attempts that the daemon has closed.
    pub closed: BTreeSet<(u32, u32)>,
    /// Every member fails there.
    pub bad_node: Option<usize>,
    pub broken_setup: [bool; NODES],
    /// Whether no job can start.
    pub is_full: bool,
    pub was_purged: bool,
    pub was_cancelled_by_hand: bool,
    /// Of a hundred appends to a file, how many a full disk cuts short.
    cuts: u32,
    is_calm: bool,
}

fn pending() -> SlurmState {
    SlurmState::Pending { reason: "Resources".into(), expected_start: None }
}

impl Cluster {
    pub fn new(mut dice: Dice, flaw: Option<Flaw>) -> Self {
        Self {
            bad_node: (dice.below(6) == 0).then_some(0),
            broken_setup: match dice.below(12) {
                0 => [true; NODES],
                1 => [false, true, false],
                2 => [false, true, true],
                _ => [false; NODES],
            },
            cuts: [0, 0, 25][dice.below(3) as usize],
            dice,
            flaw,
            ..Self::default()
        }
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub fn pick(&mut self, count: usize) -> Option<usize> {
        (count > 0).then(|| self.dice.below(count as u32) as usize)
    }

    /// Whether a fault strikes that does so once in so many times.
    pub fn strikes(&mut self, once_in: u32, name: &'static str) -> bool {
        let strikes = !self.is_calm && self.dice.below(once_in) == 0;
        self.trace.extend(strikes.then_some(name));
        strikes
    }

    /// As much of a text as an append stores.
    pub fn stored<'a>(&mut self, text: &'a str) -> &'a str {
        if self.dice.below(100) >= self.cuts || text.is_empty() {
            return text;
        }
        self.trace.push("full disk");
        &text[..self.dice.below(text.len() as u32) as usize]
    }

    pub fn running(&self) -> impl Iterator<Item = &Run> {
        self.ledger.iter().filter(|run| run.is_running)
    }

    /// The numbers of those that Slurm has, or that have a process.
    pub fn live_workers(&self) -> impl Iterator<Item = u32> {
        let queued = self.jobs.iter().filter(|job| !matches!(job.state, SlurmState::Ended(_)));
        queued.map(|job| job.number).chain(self.starts.iter().map(|start| start.seat.worker))
    }

    pub fn submit(&mut self, number: u32, attempt: u32, avoids: Vec<String>) -> Option<usize> {
        if (0..NODES).all(|node| avoids.contains(&format!("n{node}"))) {
            return None;
        }
        self.trace.push("sbatch");
        let (state, fate) = (pending(), None);
        self.jobs.push(Job { number, attempt, avoids, state, requeues: 0, file: None, fate });
        Some(self.jobs.len() - 1)
    }

    /// Whether Slurm has that very start as running.
    pub fn is_current(&self, seat: &Seat) -> bool {
        let job = &self.jobs[seat.slurm_id.parse::<usize>().unwrap()];
        job.requeues == seat.requeues && matches!(job.state, SlurmState::Running { .. })
    }

    /// Slurm ends the job, or with `None` requeues it. Its processes get TERM, if they can be reached.
    pub fn signal(&mut self, job: usize, fate: Option<End>, cause: Reason) {
        let own = &mut self.jobs[job];
        match (&own.state, fate) {
            (SlurmState::Pending { .. }, Some(End::Cancelled)) => {
                own.state = SlurmState::Ended(End::Cancelled)
            }
            (SlurmState::Leaving, Some(End::Cancelled)) => own.fate = fate,
            (SlurmState::Running { .. }, _) => {
                (own.state, own.fate) = (SlurmState::Leaving, fate);
                if let Some(at) = self.start_of(job).filter(|at| self.starts[*at].hears_slurm) {
                    self.record(job, None, Some(cause));
                    self.starts[at].phase = Phase::Leaving(cause, None);
                    let run = self.starts[at].run.take();
                    self.end_run(run);
                }
            }
            _ => {}
        }
    }

    /// The processes of the job's present start.
    fn start_of(&self, job: usize) -> Option<usize> {
        let requeues = self.jobs[job].requeues;
        self.starts.iter().position(|start| start.job == job && start.seat.requeues == requeues)
    }

    pub fn end_run(&mut self, run: Option<usize>) {
        run.into_iter().for_each(|run| self.ledger[run].is_running = false);
    }

    fn kill(&mut self, at: usize) {
        let run = self.starts.remove(at).run;
        self.end_run(run);
    }

    /// Renames the job's state file.
    pub fn record(&mut self, job: usize, state: Option<ManagedState>, reason: Option<Reason>) {
        let job = &mut self.jobs[job];
        let started_at = job.file.as_ref().and_then(|file| file.started_at);
        let started_at = started_at.or((state == Some(ManagedState::Running)).then_some(1));
        let recoveries = job.requeues;
        job.file = Some(StateFile {
            state,
            recoveries,
            started_at,
            at: 1,
            reason,
            ..StateFile::default()
        });
    }

    /// Slurm starts a job, lets go of one that has no process left, or gives up a node that it does not hear.
    pub fn schedule(&mut self) {
        let is_live = |at: &usize| !matches!(self.jobs[*at].state, SlurmState::Ended(_));
        let live = Vec::from_iter((0..self.jobs.len()).filter(is_live));
        let Some(at) = self.pick(live.len()).map(|at| live[at]) else { return };
        let node = self.dice.below(NODES as u32) as usize;
        let is_heard = self.start_of(at).is_some_and(|start| self.starts[start].hears_slurm);
        let job = &mut self.jobs[at];
        if matches!(job.state, SlurmState::Pending { .. }) {
            let head = format!("n{node}");
            if self.is_full || job.avoids.contains(&head) {
                return;
            }
            let Job { number: worker, attempt, requeues, .. } = *job;
            let seat =
                Seat { worker, attempt, requeues, slurm_id: at.to_string(), node: head.clone() };
            job.state = SlurmState::Running { head, ends_at: None, in_grace: false };
            job.fate = (self.dice.below(3) == 0).then_some(End::NodeFailure);
            self.starts.push(Start::new(seat, at, node, self.now));
            self.record(at, Some(ManagedState::Starting), None);
        } else if !is_heard {
            job.state = job.fate.map_or_else(pending, SlurmState::Ended);
            job.requeues += 1;
            let given_up = self.ledger.iter_mut().filter(|run| run.job == at && run.is_running);
            given_up.for_each(|run| run.is_in_slurm = false);
        }
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        for at in (0..self.starts.len()).rev() {
            let start = &mut self.starts[at];
            if start.cut_until.take_if(|until| *until <= self.now).is_some() {
                (start.hears_slurm, start.has_storage) = (true, true);
                // A node that comes back is cleared of what Slurm has ended meanwhile.
                if !self.is_current(&self.starts[at].seat) {
                    self.kill(at);
                    continue;
                }
            }
            self.as_worker(at, Start::keep_watch);
        }
    }

    pub fn work(&mut self) {
        if let Some(at) = self.pick(self.starts.len()) {
            self.as_worker(at, Start::step);
        }
    }

    fn as_worker(&mut self, at: usize, act: fn(&mut Start, &mut Self)) {
        let mut start = self.starts.remove(at);
        act(&mut start, self);
        if start.phase != Phase::Gone {
            self.starts.insert(at, start);
        }
    }

    pub fn fault(&mut self) {
        let Some(at) = self.pick(self.starts.len()) else { return };
        let (job, is_current) = (self.starts[at].job, self.is_current(&self.starts[at].seat));
        let name = match self.dice.below(31) {
            0..5 if is_current => {
                let fate = (self.dice.below(3) == 0).then_some(End::Preempted);
                self.signal(job, fate, Reason::Preempted);
                "preemption"
            }
            5..9 if is_current && self.starts[at].is_serving() => {
                self.as_worker(at, |start, cluster| start.leave(cluster, Reason::Timeout, None));
                "time limit"
            }
            // Also Slurm's KILL, which may cut a hand-back short.
            9..16 => {
                self.kill(at);
                if is_current { "node lost" } else { "kill" }
            }
            16..28 if self.starts[at].cut_until.is_none() => {
                let start = &mut self.starts[at];
                (start.hears_slurm, start.has_storage) =
                    [(false, false), (false, false), (false, true), (true, false)]
                        [self.dice.below(4) as usize];
                start.cut_until = Some(self.now + self.dice.below(200));
                "partition"
            }
            28 => {
                self.was_cancelled_by_hand = true;
                self.signal(job, Some(End::Cancelled), Reason::Cancelled);
                "scancel by hand"
            }
            29 => {
                self.was_purged = true;
                self.storage.queue.clear();
                "queue purged"
            }
            30 => {
                self.broken_setup = [true; NODES];
                "setup breaks"
            }
            _ => return,
        };
        self.trace.push(name);
    }

    pub fn calm_down(&mut self) {
        (self.is_calm, self.cuts) = (true, 0);
        self.trace.push("calm");
    }
}
