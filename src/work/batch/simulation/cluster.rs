//! A simulated Slurm and its shared storage. Time passes, and any fault may strike, at each call.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use super::Dice;
use crate::base::error::{Error, Result};
use crate::base::locked;
use crate::model::slurm::job::{End, SlurmJob, SlurmState};
use crate::script::protocol::state_file::RunKey;
use crate::site::cluster::*;

/// A safeguard that can be taken out, to show that the simulation would miss it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    SilenceIsTakenForAnEnd,
    NoVoidFile,
    UnreadableIsTakenForEmpty,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// sbatch has timed out, and the controller has yet to get to it.
    OnItsWay,
    Queued(&'static str),
    Running,
    Completing {
        requeues: bool,
    },
    Ended(End),
    Forgotten,
}

#[derive(Debug)]
pub struct Member {
    pub tag: String,
    pub key: RunKey,
    pub stage: Stage,
    pub has_begun: bool,
    /// It was cancelled by id after it had begun. One in doubt may also begin just as it is voided.
    pub was_killed: bool,
    id: u32,
    index: Option<u32>,
    is_held: bool,
    holds_itself: bool,
    is_renamed: bool,
}

impl Member {
    pub fn is_live(&self) -> bool {
        matches!(
            self.stage,
            Stage::OnItsWay
                | Stage::Queued(_)
                | Stage::Running
                | Stage::Completing { requeues: true }
        )
    }

    fn listed(&self) -> Option<SlurmJob> {
        let state = match self.stage {
            Stage::OnItsWay | Stage::Forgotten => return None,
            Stage::Queued(why) => SlurmState::Pending {
                reason: match (self.is_held, self.holds_itself) {
                    (true, true) => "job requeued in held state",
                    (true, false) => "JobHeldUser",
                    (false, _) => why,
                }
                .into(),
                expected_start: None,
            },
            Stage::Running => {
                SlurmState::Running { head: String::new(), ends_at: None, in_grace: false }
            }
            Stage::Completing { .. } => SlurmState::Leaving,
            Stage::Ended(end) => SlurmState::Ended(end),
        };
        let id = self.index.map_or(self.id.to_string(), |index| format!("{}_{index}", self.id));
        Some(SlurmJob {
            name: self.tag.clone(),
            id,
            state,
            partition: String::new(),
            node_list: String::new(),
        })
    }

    fn is_named_by(&self, word: &str) -> bool {
        let (id, indexes) = word.split_once('_').unwrap_or((word, ""));
        let has = |index: u32| {
            indexes.trim_matches(['[', ']']).split(',').any(|own| own.parse() == Ok(index))
        };
        id.parse() == Ok(self.id) && self.index.is_none_or(has)
    }

    fn cancel(&mut self) {
        self.stage = match self.stage {
            Stage::Queued(_) => Stage::Ended(End::Cancelled),
            Stage::Running | Stage::Completing { .. } => Stage::Completing { requeues: false },
            other => other,
        }
    }
}

#[derive(Default)]
pub struct World {
    pub dice: Dice,
    /// Of a hundred calls, how many meet a fault.
    pub faults: u32,
    pub flaw: Option<Flaw>,
    /// The daemon has been killed: its calls go nowhere, and it stores nothing more.
    pub is_dead: bool,
    pub members: Vec<Member>,
    pub voided: BTreeSet<String>,
    /// Each job waits for a grant before it begins.
    pub is_race: bool,
    granted: BTreeSet<String>,
    pub trace: Vec<&'static str>,
    receipts: BTreeMap<String, u32>,
}

impl World {
    /// Whether a job may yet hold nodes and run something.
    pub fn can_work(&self, job: &Member) -> bool {
        job.is_live() && (job.has_begun || !self.voided.contains(&job.tag))
    }

    /// Each job may move on.
    pub fn tick(&mut self) {
        let (is_calm, late_ones_arrive) = (self.faults == 0, self.dice.below(8) == 0);
        for job in &mut self.members {
            let luck = self.dice.below(if is_calm { 12 } else { 40 });
            job.stage = match (job.stage, luck) {
                (Stage::OnItsWay, _) if late_ones_arrive => Stage::Queued("Priority"),
                (Stage::Queued("Priority"), 0..4)
                    if !job.is_held && self.voided.contains(&job.tag) =>
                {
                    Stage::Ended(End::Failed)
                }
                (Stage::Queued("Priority"), 0..4) if !job.is_held && self.is_race => Stage::Running,
                (Stage::Running, 0..20) if !job.has_begun && self.granted.contains(&job.tag) => {
                    job.has_begun = true;
                    self.receipts.insert(job.tag.clone(), job.id);
                    Stage::Running
                }
                // Its minute is over, and it may just have missed its grant.
                (Stage::Running, 0 | 20..24) if !job.has_begun => {
                    (job.is_held, job.holds_itself) = (true, true);
                    Stage::Completing { requeues: true }
                }
                (Stage::Running, _) if !job.has_begun => Stage::Running,
                (Stage::Queued("Priority"), 0..4) if !job.is_held => {
                    job.has_begun = true;
                    self.receipts.insert(job.tag.clone(), job.id);
                    Stage::Running
                }
                (Stage::Queued("Priority"), 38) if !job.is_held && !job.has_begun => {
                    Stage::Ended(End::Failed)
                }
                (Stage::Running, 0..3) => Stage::Ended(End::Completed),
                (Stage::Running, 20) => Stage::Completing { requeues: true },
                (Stage::Completing { requeues: true }, 0..10) => Stage::Queued("BeginTime"),
                (Stage::Completing { requeues: false }, 0..10) => Stage::Ended(End::Cancelled),
                (Stage::Ended(_), 0..5) => Stage::Forgotten,
                (stage, _) => stage,
            };
            job.is_renamed |= luck == 39 && job.stage != Stage::OnItsWay;
        }
    }

    pub fn is_unlucky(&mut self, fault: &'static str) -> bool {
        let strikes = self.dice.below(300) < self.faults;
        self.trace.extend(strikes.then_some(fault));
        strikes
    }

    /// `act` is told whether to lie: to say that all is well, and do or show nothing.
    fn call<T>(&mut self, name: &'static str, act: impl FnOnce(&mut Self, bool) -> T) -> Result<T> {
        self.trace.push(name);
        self.tick();
        if self.is_dead || self.is_unlucky("it does not arrive") {
            return Err(Error::no_answer(name));
        }
        let lies = self.is_unlucky("it lies");
        let answer = act(self, lies);
        if self.is_unlucky("its answer is lost") {
            self.is_dead = self.dice.below(2) == 0;
            return Err(Error::no_answer(name));
        }
        Ok(answer)
    }

    /// Storage does not lie, but may be unreadable.
    pub fn read<T: Default>(
        &mut self,
        name: &'static str,
        look: impl FnOnce(&Self) -> T,
    ) -> Result<T> {
        match self.call(name, |world, _| look(world)) {
            Err(_) if self.flaw == Some(Flaw::UnreadableIsTakenForEmpty) && !self.is_dead => {
                Ok(T::default())
            }
            answer => answer,
        }
    }
}

/// An order's arguments are the numbers of its members.
#[derive(Clone)]
pub struct Simulated(Arc<Mutex<World>>);

impl Simulated {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let faults = [10, 30, 60][seed as usize % 3];
        Self(Arc::new(Mutex::new(World { dice: Dice(seed), flaw, faults, ..World::default() })))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        locked(&self.0)
    }
}

impl Cluster for Simulated {
    async fn submit(&self, order: &Order<'_>) -> Answer {
        let refusal = |reason| Refusal { reason, error: Error::new("no") };
        let answer = self.world().call("sbatch", |world, lies| {
            let (id, luck) =
                (world.members.len() as u32 + 1, if lies { world.dice.below(5) } else { 9 });
            for (member, index) in order.arguments.iter().zip(0..).filter(|_| luck > 1) {
                world.members.push(Member {
                    tag: order.submission.tag.clone(),
                    key: (member.parse().unwrap(), 0, 0),
                    stage: if luck == 2 { Stage::OnItsWay } else { Stage::Queued("Priority") },
                    has_begun: false,
                    was_killed: false,
                    id,
                    index: (order.arguments.len() > 1).then_some(index),
                    is_held: false,
                    holds_itself: false,
                    is_renamed: false,
                });
            }
            match luck {
                0 => Answer::Refused(refusal(RefusalReason::TooMany)),
                1 | 3 => Answer::Complaint(refusal(RefusalReason::Other)),
                2 | 4 => Answer::Lost(Error::no_answer("timed out")),
                _ => {
                    world.receipts.insert(order.submission.tag.clone(), id);
                    Answer::Accepted(id.to_string())
                }
            }
        });
        answer.unwrap_or_else(Answer::Lost)
    }

    async fn list(&self, tags: &BTreeSet<String>) -> Result<Vec<SlurmJob>> {
        self.world().call("squeue", |world, lies| {
            let named = world
                .members
                .iter()
                .filter(|job| !lies && !job.is_renamed && tags.contains(&job.tag));
            named.filter_map(Member::listed).collect()
        })
    }

    async fn look_up(&self, _: &Submission, id: &str) -> Result<Lookup> {
        self.world().call("squeue by id", |world, lies| {
            let own = world.members.iter().filter(|job| id.parse() == Ok(job.id));
            match Vec::from_iter(own.filter_map(Member::listed)) {
                _ if lies && world.flaw == Some(Flaw::SilenceIsTakenForAnEnd) => Lookup::Forgotten,
                _ if lies => Lookup::Silent,
                jobs if jobs.is_empty() => Lookup::Forgotten,
                jobs => Lookup::Found(jobs),
            }
        })
    }

    async fn read_receipt(&self, of: &Submission) -> Result<Option<String>> {
        self.world().read("read receipt", |world| world.receipts.get(&of.tag).map(u32::to_string))
    }

    async fn write_receipt(&self, of: &Submission, id: &str) -> Result<()> {
        self.world().call("write receipt", |world, _| {
            _ = world.receipts.insert(of.tag.clone(), id.parse().unwrap())
        })
    }

    async fn void(&self, of: &Submission) -> Result<()> {
        self.world().call("void", |world, lies| {
            world.voided.extend((world.flaw != Some(Flaw::NoVoidFile)).then(|| of.tag.clone()));
            let named = world
                .members
                .iter_mut()
                .filter(|job| !lies && !job.is_renamed && job.tag == of.tag);
            named.for_each(Member::cancel);
        })
    }

    async fn begun(&self, of: &Submission) -> Result<Option<HashSet<RunKey>>> {
        let is_in_dir = |job: &Member| of.purpose == Purpose::Managed || job.tag == of.tag;
        let begun = |world: &World| {
            world
                .members
                .iter()
                .filter(|job| job.has_begun && is_in_dir(job))
                .map(|job| job.key)
                .collect()
        };
        self.world().read("read states", begun).map(Some)
    }

    async fn grant(&self, of: &Submission, _: &str) -> Result<bool> {
        self.world().call("grant", |world, _| {
            world.granted.insert(of.tag.clone());
            world.members.iter().any(|job| job.tag == of.tag && job.has_begun)
        })
    }

    async fn control(&self, control: Control, ids: &[String]) -> Result<()> {
        self.world().call("scontrol or scancel", |world, lies| {
            for job in
                world.members.iter_mut().filter(|job| ids.iter().any(|word| job.is_named_by(word)))
            {
                match control {
                    Control::Release | Control::Relaunch => job.is_held = false,
                    _ if lies => {}
                    Control::Hold => job.is_held = true,
                    Control::Hasten if job.stage == Stage::Queued("BeginTime") => {
                        job.stage = Stage::Queued("Priority")
                    }
                    Control::Hasten => {}
                    Control::Cancel => {
                        job.was_killed |= job.has_begun && job.is_live();
                        job.cancel()
                    }
                }
            }
        })
    }
}
