//! A site's watcher with one pool. Vectors stand for the database, and the cluster moves on between any two calls to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::super::super::advance::Observation;
use super::super::look::{Offsets, take_journal};
use super::super::outlook::{Departures, Outlook, Survey, Waits};
use super::super::scale::{Demand, scale};
use super::super::workers::{forgive, replace};
use super::Flaw;
use super::cluster::{Batch, Cluster, Entry};
use crate::model::slurm::job::{End, SlurmState};
use crate::model::state::{ManagedState, Reason};
use crate::model::task::PoolSize;
use crate::script::protocol::pool::{Seat, SizeFile, cancellation};
use crate::store::{InPool, RunRecord, Slot, WorkerRecord};

/// The call that comes next in a round.
#[derive(Default)]
enum Call {
    #[default]
    Squeue,
    /// With what squeue said of each job.
    ReadStates(Vec<SlurmState>),
    Look,
    /// With those that are yet to be read.
    ReadJournals(Look, Vec<String>),
    /// With the daemon's lines, and the batches whose entries are to go.
    Tidy(String, BTreeSet<usize>),
}

/// What was seen before the journals.
struct Look {
    roster: Vec<Seat>,
    has_queue: bool,
    has_silent: bool,
}

/// What dies with the daemon.
#[derive(Default)]
struct Cache {
    next: Call,
    offsets: Offsets,
    /// By job and attempt, as in `PoolCache`.
    listed: BTreeMap<(u32, u32), bool>,
    waits: Waits,
    departures: Departures,
}

pub struct Daemon {
    pub is_named: bool,
    pub is_down: bool,
    pub size: PoolSize,
    /// Each by its job's id.
    pub members: Vec<RunRecord>,
    pub workers: Vec<RunRecord>,
    members_to_cancel: BTreeSet<u32>,
    workers_to_cancel: BTreeSet<u32>,
    cache: Cache,
    epoch: Instant,
    /// What may rightly have ended a member.
    pub ever_cancelled: BTreeSet<u32>,
    pub was_refused: bool,
    pub has_given_up: bool,
}

/// A slot's tag is the number of its batch or its Slurm job.
fn slot(tag: usize, index: Option<u32>) -> Option<Slot> {
    Some(Slot { tag: tag.to_string(), index, id: None, at: 0 })
}

fn tag(run: &RunRecord) -> Option<usize> {
    run.slot.as_ref().map(|slot| slot.tag.parse().unwrap())
}

impl Daemon {
    pub fn new(is_named: bool, size: PoolSize) -> Self {
        let unused = |job| RunRecord {
            job,
            state: ManagedState::Succeeded,
            in_pool: Some(InPool::Worker(WorkerRecord {
                is_dismissed: true,
                ..Default::default()
            })),
            ..Default::default()
        };
        Self {
            is_named,
            is_down: false,
            size,
            members: Vec::new(),
            workers: (0..size.most).map(unused).collect(),
            members_to_cancel: BTreeSet::new(),
            workers_to_cancel: BTreeSet::new(),
            cache: Cache::default(),
            epoch: Instant::now(),
            ever_cancelled: BTreeSet::new(),
            was_refused: false,
            has_given_up: false,
        }
    }

    pub fn launch(&mut self, count: u32) {
        for _ in 0..count {
            let (job, in_pool) =
                (self.members.len() as u32, Some(InPool::Member(Default::default())));
            self.members.push(RunRecord { job, in_pool, ..Default::default() });
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = &RunRecord> {
        self.members.iter().filter(|run| !run.state.is_final())
    }

    fn forgive_workers(&mut self) {
        if !self.is_named || self.workers.iter().all(|run| run.state.is_final()) {
            self.workers.iter_mut().for_each(|run| _ = forgive(run));
        }
    }

    /// A user's command, or the daemon's death.
    pub fn command(&mut self, cluster: &mut Cluster) {
        let chosen = cluster.dice.below(self.members.len() as u32);
        let name = match cluster.dice.below(40) {
            roll @ 0..14 => {
                // One, those from some id on, or the one that runs.
                let is_chosen = |run: &&RunRecord| match roll {
                    0..7 => run.job == chosen,
                    7..9 => run.job >= chosen,
                    _ => cluster.running().next().is_some_and(|own| own.member == run.job),
                };
                let jobs = Vec::from_iter(self.unfinished().filter(is_chosen).map(|run| run.job));
                self.members_to_cancel.extend(&jobs);
                self.ever_cancelled.extend(jobs);
                "cancel"
            }
            // It has the watcher do that between two rounds, which this one may cut short.
            14..24 if !self.is_down && !matches!(self.cache.next, Call::Tidy(..)) => {
                self.cache.next = Call::Squeue;
                let is_due = |run: &&mut RunRecord| {
                    run.state.is_final() && run.state != ManagedState::Succeeded
                };
                if self.members.iter_mut().any(|run| is_due(&run)) {
                    self.forgive_workers();
                }
                for run in self.members.iter_mut().filter(is_due) {
                    self.members_to_cancel.remove(&run.job);
                    run.renew();
                    run.attempt += 1;
                }
                "retry"
            }
            24..28 if self.is_named && !self.is_down => {
                self.forgive_workers();
                self.launch(1 + cluster.dice.below(3));
                "launch"
            }
            28 if self.is_named => {
                self.is_down = true;
                "down"
            }
            29.. => {
                self.cache = Cache::default();
                "daemon killed"
            }
            _ => return,
        };
        cluster.trace.push(name);
    }

    pub fn step(&mut self, cluster: &mut Cluster) {
        self.cache.next = match std::mem::take(&mut self.cache.next) {
            // Most rounds ask nothing of Slurm.
            Call::Squeue if cluster.dice.below(3) == 0 => Call::Look,
            Call::Squeue => {
                Call::ReadStates(cluster.jobs.iter().map(|job| job.state.clone()).collect())
            }
            Call::ReadStates(listing) => self.poll(cluster, &listing),
            Call::Look => self.look(cluster),
            Call::ReadJournals(look, mut names) => {
                let some =
                    names.split_off(if cluster.dice.below(3) == 0 { names.len() / 2 } else { 0 });
                match self.read_journals(cluster, &some) {
                    false => Call::Squeue,
                    true if names.is_empty() => self.tend(cluster, &look),
                    true => Call::ReadJournals(look, names),
                }
            }
            Call::Tidy(lines, batches) => {
                let stored = cluster.stored(&lines);
                *cluster.storage.journals.entry("daemon".into()).or_default() += stored;
                cluster.storage.queue.retain(|entry| !batches.contains(&entry.batch));
                Call::Squeue
            }
        };
    }

    fn poll(&mut self, cluster: &mut Cluster, listing: &[SlurmState]) -> Call {
        for run in self.workers.iter_mut().filter(|run| !run.state.is_final()) {
            let (job, is_to_end) = (tag(run).unwrap(), self.workers_to_cancel.contains(&run.job));
            if let SlurmState::Running { head, .. } = &listing[job] {
                run.node_list.clone_from(head);
            }
            run.advance(
                Observation::Listed(&listing[job]),
                cluster.jobs[job].file.as_ref(),
                is_to_end,
                1,
            );
            if is_to_end {
                cluster.signal(job, Some(End::Cancelled), Reason::Cancelled);
            }
        }
        self.cache.departures.note_poll();
        Call::Look
    }

    /// Posts the members that are due, lists those that are to stop, and begins to look.
    fn look(&mut self, cluster: &mut Cluster) -> Call {
        let (mut batch, number) =
            (Batch { cancelled: "-".into(), ..Batch::default() }, cluster.storage.batches.len());
        let is_due = |run: &&mut RunRecord| run.slot.is_none() && !run.state.is_final();
        for (run, index) in self.members.iter_mut().filter(is_due).zip(0..) {
            run.slot = slot(number, Some(index));
            batch.members.push((run.job, run.attempt));
        }
        if let count @ 1.. = batch.members.len() as u32 {
            cluster.storage.batches.push(batch);
            cluster.storage.queue.insert(Entry {
                is_posted_by_daemon: true,
                batch: number,
                count,
                ..Entry::default()
            });
        }
        let mut stopping = BTreeMap::new();
        for run in self.unfinished() {
            let (id, is_to_end) =
                ((run.job, run.attempt), self.members_to_cancel.contains(&run.job));
            if !is_to_end && !run.leaving {
                continue;
            }
            stopping.insert(id, is_to_end);
            if self.cache.listed.get(&id) != Some(&is_to_end) {
                let words = cancellation(run.slot.as_ref().unwrap().index.unwrap(), is_to_end);
                let stored = cluster.stored(&words);
                cluster.storage.batches[tag(run).unwrap()].cancelled += stored;
                if stored != words {
                    return Call::Squeue;
                }
            }
        }
        self.cache.listed = stopping;
        let storage = &cluster.storage;
        let look = Look {
            roster: storage.roster.keys().filter_map(|name| Seat::parse(name)).collect(),
            has_queue: !storage.queue.is_empty(),
            has_silent: storage.roster.values().any(|beat| cluster.now - beat > 60),
        };
        Call::ReadJournals(look, storage.journals.keys().cloned().collect())
    }

    /// Returns whether each was read to its end.
    fn read_journals(&mut self, cluster: &mut Cluster, names: &[String]) -> bool {
        for name in names {
            let offset = self.cache.offsets.get(name).copied().unwrap_or(0);
            let left = cluster.storage.journals[name].len() - offset;
            let is_late = left > 0 && cluster.strikes(10, "lines are late");
            let length = if is_late { cluster.dice.below(left as u32) as usize } else { left };
            if length > 0 {
                let bytes = &cluster.storage.journals[name].as_bytes()[offset..][..length];
                for line in take_journal(name, bytes, &mut self.cache.offsets) {
                    self.members[line.key.0 as usize].take_line(&line);
                }
            }
            if is_late {
                return false;
            }
        }
        true
    }

    /// The rest of `tend_pool`.
    fn tend(&mut self, cluster: &mut Cluster, look: &Look) -> Call {
        for run in self.members.iter_mut().filter(|run| run.state == ManagedState::Running) {
            let is_over = |seat: &Seat| match &self.workers[seat.worker as usize - 1] {
                worker if cluster.has(Flaw::OnePollIsTrusted) => worker.has_left(seat),
                worker => self.cache.departures.is_over(seat, worker),
            };
            if run.seat().is_some_and(is_over) {
                run.interrupt(None);
            }
        }
        let outlook = self.size_workers(cluster, look);
        let (end, mut lines, mut batches) = (outlook.end(""), String::new(), BTreeSet::new());
        for ((job, attempt), is_cancelled) in &self.cache.listed {
            let run = &mut self.members[*job as usize];
            if run.is_waiting() {
                batches.extend(tag(run));
                lines.extend(run.stop(*is_cancelled, end.as_ref(), 1));
                let is_closed = run.state.is_final() || run.attempt > *attempt;
                cluster.closed.extend(is_closed.then_some((*job, *attempt)));
            }
        }
        for run in self.members.iter_mut().filter(|run| end.is_some() && !run.state.is_final()) {
            run.leaving = true;
        }
        let is_over = !self.is_named && self.unfinished().next().is_none();
        if is_over
            && look.has_queue
            && self.workers.iter().any(RunRecord::is_coming)
            && !cluster.has(Flaw::QueueIsNotCleared)
        {
            batches.extend(0..cluster.storage.batches.len());
        }
        self.unfinished().filter_map(tag).for_each(|batch| _ = batches.remove(&batch));
        if batches.is_empty() && lines.is_empty() {
            Call::Squeue
        } else {
            Call::Tidy(lines, batches)
        }
    }

    fn size_workers(&mut self, cluster: &mut Cluster, look: &Look) -> Outlook {
        let lowest = |count| Vec::from_iter(1..=if self.is_down { 0 } else { count });
        let size = SizeFile {
            idle: self.size.down_delay,
            kept: lowest(self.size.least),
            allowed: lowest(self.size.most),
        };
        cluster.storage.size = size.clone();
        if self.is_down {
            (0..self.workers.len()).for_each(|at| self.dismiss(at));
            return Outlook::Down;
        }
        let now = self.epoch + Duration::from_secs(cluster.now.into());
        let running = self.unfinished().filter(|run| !run.is_waiting()).count() as u32;
        let left_out =
            running + self.cache.listed.values().filter(|is_to_end| **is_to_end).count() as u32;
        let backlog = (self.unfinished().filter(|run| run.slot.is_some()).count() as u32)
            .saturating_sub(left_out);
        let delay = Duration::from_secs(self.size.up_delay.into());
        let may_grow = self.cache.waits.may_grow(backlog > self.size.threshold, delay, now);
        let may_add = u32::from(may_grow) * if self.is_named { 1 } else { self.size.most };
        let demand = Demand { backlog, running, has_queue: look.has_queue, may_add };
        let verdict = scale(&self.workers, 1, &size, demand);
        let has_orphans = look.has_silent
            || !look.roster.iter().all(|seat| self.workers[seat.worker as usize - 1].holds(seat));
        let survey =
            Survey { own: &self.workers, first: 1, size: &size, earlier: &[], demand, has_orphans };
        let outlook = self.cache.waits.outlook(&survey, &verdict, now);
        self.has_given_up |= matches!(outlook, Outlook::Halted(_));
        if !matches!(outlook, Outlook::Lost) {
            verdict.start.iter().for_each(|at| self.start(cluster, *at));
            verdict.cancel.iter().for_each(|at| self.dismiss(*at));
        }
        outlook
    }

    fn start(&mut self, cluster: &mut Cluster, at: usize) {
        let run = &mut self.workers[at];
        self.workers_to_cancel.remove(&run.job);
        replace(run, run.attempt + 1);
        let own = run.as_worker_mut().unwrap();
        if cluster.has(Flaw::SetbacksAreForgotten) {
            own.setbacks = 0;
        }
        let avoids = own.avoids.clone();
        match cluster.submit(run.job + 1, run.attempt, avoids) {
            Some(job) => run.slot = slot(job, None),
            None => {
                run.close(ManagedState::FailedNoResource, Reason::Refused, 1);
                self.was_refused = true;
            }
        }
    }

    fn dismiss(&mut self, at: usize) {
        let run = &mut self.workers[at];
        if !run.state.is_final() {
            self.workers_to_cancel.insert(run.job);
            run.as_worker_mut().unwrap().is_dismissed = true;
        }
    }
}
