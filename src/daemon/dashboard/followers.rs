//! Follows logs for the page. A browser has only six connections to a host for all its tabs, so the
//! page holds none open: a follower reads the log into terminals, and the page asks what is new. A
//! follower ends when nobody has asked for a while, or when the dashboard closes.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::terminal::Terminal;
use crate::api::{self, LogEnd, LogSource, LogView, ReadLog};
use crate::base::caller::{Caller, Event, Events, Piece};
use crate::base::error::{Error, Result};
use crate::base::{locked, off_runtime, timing};
use crate::daemon::Daemon;

const TAIL_LINES: u32 = 1000;
const MOST_TERMINALS: usize = 16;
/// With one more, the one that was asked longest ago ends.
const MOST_FOLLOWERS: usize = 32;

#[derive(Default)]
pub struct Followers {
    all: Mutex<BTreeMap<u64, Arc<Mutex<Follower>>>>,
    last_id: AtomicU64,
}

struct Follower {
    /// By the log's directory and the rank.
    terminals: IndexMap<(String, u32), Terminal>,
    left_out: HashSet<(String, u32)>,
    waiting: String,
    /// The last note or warning, until more output comes.
    remark: String,
    end: Option<LogEnd>,
    asked_at: Instant,
}

impl Followers {
    pub fn clear(&self) {
        locked(&self.all).clear();
    }

    fn add(&self, follower: Arc<Mutex<Follower>>) -> u64 {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let mut all = locked(&self.all);
        let oldest = all.iter().min_by_key(|(_, own)| locked(own).asked_at).map(|(id, _)| *id);
        if let Some(oldest) = oldest.filter(|_| all.len() >= MOST_FOLLOWERS) {
            all.remove(&oldest);
        }
        all.insert(id, follower);
        id
    }
}

impl Daemon {
    pub(in crate::daemon) fn read_log(
        self: Arc<Self>,
        request: ReadLog,
        caller: &Caller,
    ) -> LogView {
        let followers = &self.dashboard.followers;
        let known =
            request.follower.and_then(|id| Some((id, locked(&followers.all).get(&id)?.clone())));
        if let Some((id, follower)) = known {
            return off_runtime(|| locked(&follower).view(id, &request.seen));
        }
        let follower = Arc::new(Mutex::new(Follower::new()));
        let id = followers.add(follower.clone());
        let view = locked(&follower).view(id, &[]);
        let (caller, events) = Caller::with_terminals(caller.origin.clone());
        let (daemon, weak) = (self.clone(), Arc::downgrade(&follower));
        tokio::spawn(async move {
            let end = match daemon.follow(request.source, request.rank, &caller).await {
                Ok(job) => serde_json::value::to_raw_value(&job).map(Event::Result).ok(),
                Err(error) => Some(Event::Error(error)),
            };
            end.into_iter().for_each(|end| caller.send(end));
        });
        tokio::spawn(async move {
            listen(weak, events).await;
            locked(&self.dashboard.followers.all).remove(&id);
        });
        view
    }

    /// Gives the job as it stood at the end.
    async fn follow(&self, source: LogSource, rank: Option<u32>, caller: &Caller) -> Result<Value> {
        let (follow, tail, color) = (true, TAIL_LINES, false);
        match source {
            LogSource::Job { name, job_id } => {
                let request = api::Logs { name, job_id: Some(job_id), follow, tail, color, rank };
                Ok(json!(self.logs(request, caller).await?.job))
            }
            LogSource::Managed { job, task } => {
                let (job, jobs) = (Some(api::Which::Id(job)), Vec::new());
                let request = api::JobsLogs { job, jobs, task, follow, tail, color, rank };
                let runs =
                    self.services().store.runs(&self.managed.logs(&request, caller).await?)?;
                let run = runs.iter().rfind(|run| run.is_task(request.task.as_deref()));
                Ok(json!(run.map(crate::daemon::views::managed_view)))
            }
            LogSource::Worker { pool: name, worker_id } => {
                let workers = vec![worker_id];
                let request = api::PoolLogs { name, workers, follow, tail, color, local: None };
                self.managed.pool_logs(request, caller).await.map(|_| Value::Null)
            }
        }
    }
}

/// Returns once the follower is not wanted. That drops `events`, which ends the reading.
async fn listen(follower: Weak<Mutex<Follower>>, mut events: Events) {
    loop {
        let heard = tokio::time::timeout(timing::NOTICEABLE, events.recv()).await;
        if matches!(heard, Ok(None)) {
            // The reading is over, but the page may not have all of it.
            tokio::time::sleep(timing::NOTICEABLE).await;
        }
        let Some(follower) = follower.upgrade() else { return };
        let mut follower = locked(&follower);
        if follower.asked_at.elapsed() > timing::UNREAD_LOG {
            return;
        }
        match heard {
            Ok(Some((event, _credit))) => off_runtime(|| follower.hear(event)),
            Ok(None) if follower.end.is_none() => follower.end = Some(LogEnd::Error(Error::bug())),
            _ => {}
        }
    }
}

impl Follower {
    fn new() -> Self {
        Self {
            terminals: IndexMap::new(),
            left_out: HashSet::new(),
            waiting: String::new(),
            remark: String::new(),
            end: None,
            asked_at: Instant::now(),
        }
    }

    fn hear(&mut self, event: Event) {
        match event {
            Event::Piece(piece) => self.play(piece),
            Event::Waiting(text) => self.waiting = text,
            Event::Note(text) | Event::Warning(text) => self.remark = text,
            Event::Result(job) => self.end = serde_json::from_str(job.get()).map(LogEnd::Job).ok(),
            Event::Error(error) => self.end = Some(LogEnd::Error(error)),
            _ => {}
        }
    }

    fn play(&mut self, piece: Piece) {
        self.remark.clear();
        let key = (piece.dir.clone(), piece.rank);
        // The head's output may come last, and is wanted most.
        let has_room = self.terminals.len() < MOST_TERMINALS || piece.rank == 0;
        if has_room || self.terminals.contains_key(&key) {
            self.terminals.entry(key).or_default().play(piece);
        } else {
            self.left_out.insert(key);
        }
    }

    fn view(&mut self, id: u64, seen: &[usize]) -> LogView {
        self.asked_at = Instant::now();
        let seen = seen.iter().copied().chain(std::iter::repeat(0));
        let is_waiting = !self.waiting.is_empty() && self.end.is_none();
        LogView {
            follower: id,
            terminals: self
                .terminals
                .values()
                .zip(seen)
                .map(|(own, seen)| own.view(seen))
                .collect(),
            ranks_left_out: self.left_out.len(),
            notice: if is_waiting { &self.waiting } else { &self.remark }.clone(),
            end: self.end.clone(),
        }
    }
}
