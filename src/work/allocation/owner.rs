//! The one task that changes an allocation's state.
//!
//! It takes changes from commands, answers from the cluster and lines from the link. Each is applied to a copy of
//! the state, which is stored and only then published. All that waits on SSH runs in other tasks, so a command
//! is taken in at once. The task ends when the allocation's name is free.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::calls::{self, Answer};
use super::link::{self, Link};
use super::step::{Effect, Observation};
use super::{Allocation, State, submit};
use crate::base::error::{Error, Result, bug_on_request};
use crate::base::timing::Now;
use crate::store::Store;

/// Lines of the journal that are taken in as one change.
const LINES_AT_ONCE: usize = 1000;

pub(super) type Command = Box<dyn FnOnce(&mut Owner) + Send>;

/// What a change is worth if the database cannot take it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    /// It is dropped, since nothing may be done that a new daemon would not know of.
    Intent,
    /// It stands, and is stored with a later change.
    News,
}

pub(super) struct Owner {
    allocation: Weak<Allocation>,
    store: Store,
    published: watch::Sender<Arc<State>>,
    stored: Arc<State>,
    /// One that is replaced runs to its end, since a shell cannot be reused after a dropped call.
    call: Option<JoinHandle<Result<Answer>>>,
    link: Option<OpenLink>,
    /// The tasks behind the record's forwards, by local port.
    pub listeners: HashMap<u16, AbortOnDropHandle<()>>,
}

struct OpenLink {
    link: Link,
    news: mpsc::Receiver<Observation>,
    _task: AbortOnDropHandle<()>,
}

impl Owner {
    pub fn new(
        allocation: Weak<Allocation>,
        store: Store,
        published: watch::Sender<Arc<State>>,
    ) -> Self {
        let stored = published.borrow().clone();
        Self {
            allocation,
            store,
            published,
            stored,
            call: None,
            link: None,
            listeners: HashMap::new(),
        }
    }

    fn state(&self) -> Arc<State> {
        self.published.borrow().clone()
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        while !self.state().record.is_done() {
            let due = self.state().next_look().map(|at| async move {
                // The timer would round up to its next millisecond.
                if at > std::time::Instant::now() {
                    tokio::time::sleep_until(at.into()).await;
                }
            });
            let mut news = Vec::new();
            let hearing =
                self.link.as_mut().map(|own| own.news.recv_many(&mut news, LINES_AT_ONCE));
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => command(&mut self),
                    None => return,
                },
                Some(()) = OptionFuture::from(due) => self.observe(vec![Observation::Due]),
                Some(answer) = OptionFuture::from(self.call.as_mut()) => {
                    self.call = None;
                    let answer = answer.unwrap_or_else(|_| Err(Error::bug()));
                    self.observe(vec![Observation::Answered(Box::new(answer))]);
                }
                Some(count) = OptionFuture::from(hearing) => {
                    news.extend((count == 0).then_some(Observation::LinkClosed));
                    self.observe(news);
                }
            }
        }
    }

    /// A bug in `change` loses that change alone: without its owner, `down` could not release the nodes.
    pub fn apply<T>(
        &mut self,
        worth: Change,
        change: impl FnOnce(&mut State, Now) -> Result<T>,
    ) -> Result<T> {
        let before = self.state();
        let mut next = State::clone(&before);
        let value = catch_unwind(AssertUnwindSafe(|| change(&mut next, Now::read())))
            .unwrap_or_else(|_| Err(Error::bug()))?;
        let (next, name) = (Arc::new(next), &before.record.name);
        let withdraws = next.record.withdrawing.is_some() && before.record.withdrawing.is_none();
        match self.save(&next) {
            Ok(()) => self.stored = next.clone(),
            Err(error) if worth == Change::Intent || withdraws => return Err(error),
            Err(error) => tracing::error!(allocation = name, "{}", error.message),
        }
        if next.record.has_ended() && !before.record.has_ended() {
            tracing::info!(allocation = name, "ended: {}", next.activity(0).unwrap_or_default());
        }
        self.link.take_if(|_| !next.wants_link());
        let forwards = if next.record.has_ended() { &[] } else { &next.record.forwards[..] };
        self.listeners.retain(|port, _| forwards.iter().any(|own| own.local == *port));
        self.published.send_replace(next);
        Ok(value)
    }

    /// Writes what differs from the database. A launch that moves gets a new id, and its jobs go with it.
    fn save(&self, next: &State) -> Result<()> {
        let (old, record) = (&self.stored, &next.record);
        if next.is_discarded {
            return self.store.remove_allocation(&old.record.id);
        }
        let has_moved = old.record.id != record.id;
        let is_stored = |job| {
            !has_moved && old.jobs.get(job).is_some_and(|own| Arc::ptr_eq(own, &next.jobs[job]))
        };
        let changed =
            next.jobs.keys().filter(|id| !is_stored(id)).map(|id| (*id, Some(&*next.jobs[id])));
        let removed =
            old.jobs.keys().filter(|id| !next.jobs.contains_key(id)).map(|id| (*id, None));
        self.store.save_allocation(&old.record, record, &Vec::from_iter(changed.chain(removed)))
    }

    fn observe(&mut self, news: Vec<Observation>) {
        let step = |state: &mut State, now| {
            Ok(Vec::from_iter(news.into_iter().filter_map(|own| state.step(own, now))))
        };
        match self.apply(Change::News, step) {
            Ok(effects) => effects.into_iter().for_each(|effect| self.perform(effect)),
            Err(error) => drop(self.apply(Change::News, |state, now| {
                state.fail(error, now);
                Ok(())
            })),
        }
    }

    fn perform(&mut self, effect: Effect) {
        let Some(allocation) = self.allocation.upgrade() else { return };
        match effect {
            Effect::Call(call) => {
                let record = allocation.record();
                self.call = Some(tokio::spawn(async move {
                    bug_on_request("allocation-watcher");
                    calls::perform(*call, &allocation.remote(record)?).await
                }));
            }
            Effect::OpenLink { slurm_id, head } => {
                let ((link, calls), (sender, news)) = (Link::new(), mpsc::channel(LINES_AT_ONCE));
                let keeping = link::keep(allocation, slurm_id, head, link.clone(), calls, sender);
                let _task = AbortOnDropHandle::new(tokio::spawn(keeping));
                self.link = Some(OpenLink { link, news, _task });
            }
            Effect::Resend(link) => drop(tokio::spawn(submit::resend_requests(allocation, link))),
            Effect::Describe(id) => {
                if let Some(own) = &self.link {
                    tokio::spawn(submit::describe(allocation, own.link.clone(), id));
                }
            }
        }
    }
}
