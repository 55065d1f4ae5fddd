//! Seeded histories of one allocation: commands, faults, crashes of the daemon, and a clock that jumps.
//!
//! The transitions and the calls are the real ones. `Daemon` stands for the owner's loop and for the commands,
//! and `Disk` for the holds' directories and their runners.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::State;
use super::calls::{self, Answer, Call, Hold, HoldFiles};
use super::link::Link;
use super::step::{Effect, Observation};
use crate::base::error::{Error, Result};
use crate::base::locked;
use crate::base::timing::Now;
use crate::model::slurm::job::SlurmJob;
use crate::model::state::JobState;
use crate::script::protocol::journal;
use crate::site::cluster::{Cluster, Order};
use crate::store::{AllocationRecord, Fallback, JobRecord, Phase};
use crate::work::batch::simulation::{Flaw, History, Member, Simulated, Stage, holds_always};
use crate::work::batch::{self, Submitted};
use crate::work::placement::Obstacle;

const STEPS: usize = 120;
/// Slurm's reasons for jobs that never start. Only the first shows that.
const STUCK: [&str; 2] = ["PartitionTimeLimit", "Resources"];

#[derive(Default)]
struct Disk {
    /// By tag, the jobs that wait for the runner.
    queued: BTreeMap<String, BTreeSet<u32>>,
    journals: BTreeMap<String, String>,
    ran: Vec<u32>,
}

impl Disk {
    /// Lets the runners catch up with Slurm.
    fn run(&mut self, members: &[Member]) {
        for hold in members.iter().filter(|hold| hold.has_begun) {
            let is_new = !self.journals.contains_key(&hold.tag);
            let journal = self.journals.entry(hold.tag.clone()).or_insert("1 up n / a\n".into());
            if is_new || hold.stage == Stage::Running {
                for id in self.queued.remove(&hold.tag).unwrap_or_default() {
                    *journal += &format!("1 job {id} RUNNING\n1 job {id} SUCCEEDED 0\n");
                    self.ran.push(id);
                }
            }
        }
    }
}

struct SimulatedHold<'a>(&'a Simulated, &'a Mutex<Disk>, String);

impl Hold for SimulatedHold<'_> {
    fn cluster(&self) -> impl Cluster {
        self.0.clone()
    }

    async fn find(&self, _: Instant, _: bool) -> Result<Option<SlurmJob>> {
        Ok(self.0.list(&[self.2.clone()].into()).await?.pop())
    }

    async fn obstacle(&self, _: &str, why: &str) -> Result<Option<Obstacle>> {
        let obstacle = Obstacle { words: why.into(), figures: &[], is_new: true };
        self.0.world().read("read limits", |_| Some(obstacle))
    }

    async fn files(&self, _: Option<&[String]>) -> Result<HoldFiles> {
        let read = self.0.world().read("read journal", |world| {
            let mut disk = locked(self.1);
            disk.run(&world.members);
            disk.journals.get(&self.2).cloned().unwrap_or_default()
        });
        Ok(HoldFiles {
            unreadable: read.clone().err(),
            journal: read.unwrap_or_default(),
            ..HoldFiles::default()
        })
    }
}

struct Daemon {
    cluster: Simulated,
    disk: Mutex<Disk>,
    now: Now,
    /// Every change is stored at once, so a crash keeps its record and jobs.
    state: State,
    call: Option<Call>,
    answer: Option<Result<Answer>>,
    /// The holds that a command has asked to end.
    released: BTreeSet<String>,
    /// The jobs that the user was told will never run.
    cancelled: BTreeSet<u32>,
}

impl Daemon {
    fn roll(&self, limit: u32) -> u32 {
        self.cluster.world().dice.below(limit)
    }

    fn observe(&mut self, observation: Observation) {
        if let Some(Effect::Call(call)) = self.state.step(observation, self.now) {
            (self.call, self.answer) = (Some(*call), None);
        }
    }

    fn crash(&mut self) {
        let jobs = self.state.jobs.values().map(|job| JobRecord::clone(job)).collect();
        self.state = State::new(self.state.record.clone(), jobs, self.now);
        (self.call, self.answer) = (None, None);
        let mut world = self.cluster.world();
        world.trace.push("the daemon starts again");
        world.is_dead = false;
    }

    /// A launch's first try, or its next. As on a real site, a wait with no end needs a provision_timeout.
    fn submit(&mut self, fallback: Fallback) {
        let (stuck, is_patient) = (STUCK.get(self.roll(5) as usize), self.roll(2) == 0);
        let (hold, id) = (self.state.next_hold(), fallback.job.unwrap_or_default());
        let record = AllocationRecord {
            hold,
            give_up_at: (!is_patient || stuck == STUCK.last()).then_some(self.now.epoch + 30),
            fallback: Some(fallback),
            ..AllocationRecord::default()
        };
        if self.state.begin(record, Some(JobRecord { id, hold, ..JobRecord::default() }), self.now)
        {
            locked(&self.disk).queued.insert(self.state.record.tag(), [id].into());
        }
        let mut jobs = [self.state.batch_job()];
        let submission = jobs[0].submission.clone();
        let order = Order {
            submission: &submission,
            prepare: "",
            arguments: &["0".into()],
            typed_in: None,
        };
        let submitted = batch::submit(&self.cluster, &order, &mut jobs, |_| Ok(())).now_or_never();
        let mut world = self.cluster.world();
        let is_waiting =
            |own: &&mut Member| own.tag == submission.tag && own.stage == Stage::Queued("Priority");
        if let (Some(own), Some(why)) = (world.members.iter_mut().find(is_waiting), stuck) {
            own.stage = Stage::Queued(why);
        }
        match submitted.unwrap().unwrap() {
            _ if world.is_dead => {}
            Submitted::Yes(_) => self.state.submitted(jobs[0].id.take()),
            Submitted::No(refusal) => self.state.refused("refused", &refusal.error, self.now),
            Submitted::Perhaps(_) => self.state.in_doubt(),
        }
    }

    fn command(&mut self) {
        let (choice, tag, now) = (self.roll(12), self.state.record.tag(), self.now);
        let (state, mut disk) = (&mut self.state, locked(&self.disk));
        let last_job = state.next_job_id() - 1;
        match choice {
            0..5 if state.record.has_ended()
                && !state.record.released
                && (choice == 0 || !state.is_moving()) =>
            {
                drop(disk);
                self.submit(Fallback {
                    has_others: true,
                    job: Some(last_job + 1),
                    ..Fallback::default()
                })
            }
            5 | 6 if state.takes_requests() && state.check_hold(&tag).is_ok() => {
                let id =
                    state.add_job(JobRecord { hold: state.record.hold, ..JobRecord::default() });
                disk.queued.entry(tag).or_default().insert(id);
                state.mark_sent(id);
            }
            7 if state.unfinished_jobs().next().is_some() => {
                state.request_cancel(&[last_job], now.epoch);
                let was_waiting =
                    disk.queued.get_mut(&tag).is_some_and(|ids| ids.remove(&last_job));
                self.cancelled.extend(was_waiting.then_some(last_job));
            }
            8 => {
                drop(disk);
                self.release(true)
            }
            9 => _ = state.ask(now),
            _ => {}
        }
    }

    fn release(&mut self, stop: bool) {
        self.released.insert(self.state.record.tag());
        self.state.release(stop, self.now);
    }

    fn hear_link(&mut self) {
        let (tag, is_cut) =
            (self.state.record.tag(), self.cluster.world().is_unlucky("the link is cut"));
        let is_own = |own: &Member| own.tag == tag && own.stage == Stage::Running;
        if is_cut || !self.cluster.world().members.iter().any(is_own) {
            return self.observe(match self.state.link() {
                Some(_) => Observation::LinkClosed,
                None => Observation::LinkFailed(Error::no_answer("no step"), None),
            });
        }
        let text = locked(&self.disk).journals[&tag].clone();
        text.lines()
            .filter_map(journal::parse)
            .for_each(|line| self.observe(Observation::Journal(line)));
        self.observe(Observation::LinkOpened(Link::new().0));
    }

    /// One thing happens. A call is made in one step and answered in a later one, with anything between.
    fn step(&mut self, takes_commands: bool) {
        match self.roll(if takes_commands { 13 } else { 10 }) {
            0 => {
                let mut world = self.cluster.world();
                // Slurm's own wait after a requeue is over.
                let requeued =
                    world.members.iter_mut().filter(|own| own.stage == Stage::Queued("BeginTime"));
                requeued.for_each(|own| own.stage = Stage::Queued("Priority"));
                world.tick()
            }
            1 if self.state.wants_link() => self.hear_link(),
            2 if self.state.is_moving() => match self.state.record.fallback.clone() {
                Some(fallback) if self.roll(4) > 0 => self.submit(fallback),
                _ => self.state.stop_moving(None, self.now),
            },
            10.. => self.command(),
            _ => match (self.call.take(), self.answer.take(), self.state.next_look()) {
                (Some(call), ..) => {
                    let hold = SimulatedHold(&self.cluster, &self.disk, self.state.record.tag());
                    self.answer = calls::perform(call, &hold).now_or_never();
                }
                (_, Some(answer), _) => self.observe(Observation::Answered(Box::new(answer))),
                (.., Some(due)) => {
                    let pause = due.saturating_duration_since(self.now.instant)
                        + Duration::from_secs(self.roll(20).into());
                    self.now = Now {
                        instant: self.now.instant + pause,
                        epoch: self.now.epoch + pause.as_secs() as i64,
                    };
                    self.observe(Observation::Due)
                }
                _ => {}
            },
        }
        locked(&self.disk).run(&self.cluster.world().members);
        let mut world = self.cluster.world();
        if world.is_dead || world.is_unlucky("the daemon is killed") {
            drop(world);
            self.crash();
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        let (world, disk, record) = (self.cluster.world(), locked(&self.disk), &self.state.record);
        let is_followed = |own: &Member| !record.has_ended() && own.tag == record.tag();
        let is_misreported = |job: &Arc<JobRecord>| match (job.state, disk.ran.contains(&job.id)) {
            (JobState::Succeeded, has_run) => !has_run,
            (JobState::FailedDriver, has_run) => has_run,
            _ => false,
        };
        let broken = [
            (
                world.members.iter().any(|own| world.can_work(own) && !is_followed(own)),
                "Slurm has a hold that nobody follows",
            ),
            (disk.ran.len() > BTreeSet::from_iter(&disk.ran).len(), "a job ran twice"),
            (disk.ran.iter().any(|id| self.cancelled.contains(id)), "a cancelled job ran"),
            (
                world.members.iter().any(|own| own.was_killed && !self.released.contains(&own.tag)),
                "a hold that had begun was cancelled unasked",
            ),
            (self.state.jobs.values().any(is_misreported), "a job's end is misreported"),
        ];
        broken.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, words)| Err(words))
    }

    /// With no more faults or commands, every wait must come to an end.
    fn settle(&mut self, is_over: fn(&State) -> bool) -> Result<(), &'static str> {
        for _ in 0..3000 {
            if is_over(&self.state) {
                return Ok(());
            }
            self.step(false);
            self.check()?;
        }
        Err("it waits for ever")
    }
}

fn live(seed: u64, flaw: Option<Flaw>) -> History {
    let now = Now { instant: Instant::now(), epoch: 0 };
    let phase = Phase::Ended { why: String::new(), details: Vec::new() };
    let mut daemon = Daemon {
        cluster: Simulated::new(seed, flaw),
        disk: Mutex::default(),
        now,
        state: State::new(
            AllocationRecord { phase, ..AllocationRecord::default() },
            Vec::new(),
            now,
        ),
        call: None,
        answer: None,
        released: BTreeSet::new(),
        cancelled: BTreeSet::new(),
    };
    let mut run = || {
        for _ in 0..STEPS {
            daemon.step(true);
            daemon.check()?;
        }
        daemon.cluster.world().faults = 0;
        daemon.settle(|state| !state.is_moving() && state.unfinished_jobs().next().is_none())?;
        daemon.release(false);
        daemon.settle(|state| state.record.is_done())
    };
    (run(), std::mem::take(&mut daemon.cluster.world().trace))
}

#[test]
fn the_guarantees_hold_in_every_history_and_each_safeguard_is_missed() {
    holds_always(live);
}
