//! One allocation's shared state: changing it, storing it, and waiting on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::link::Link;
use super::{Services, State};
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Kind, Result};
use crate::base::{locked, timing};
use crate::script::Program;
use crate::site::Site;
use crate::site::relay::Relays;
use crate::store::AllocationRecord;

pub struct Allocation {
    pub name: String,
    pub(super) services: Arc<Services>,
    state: watch::Sender<State>,
    /// The latest command's environment, so that the watcher can use its ssh-agent.
    origin: Mutex<Arc<Origin>>,
    site: Mutex<Option<Arc<Site>>>,
    /// Tells the watcher that something is wanted of it.
    pub(super) wake: Notify,
    /// Held while a job is sent, so that jobs arrive in the order of their numbers.
    pub(super) sending: tokio::sync::Mutex<()>,
    /// Held while files are sent.
    pub(super) syncing: tokio::sync::Mutex<()>,
    /// Paths that `sync` made, which a node may remember as missing.
    pub(super) unnoticed: Mutex<Vec<String>>,
    pub(super) relays: Arc<Relays>,
    /// Sessions that were prepared, each with its variables.
    pub(super) tickets: Mutex<HashMap<String, (Program, String)>>,
    /// By local port.
    pub(super) listeners: Mutex<HashMap<u16, AbortOnDropHandle<()>>>,
}

/// Whether a waiting command fails or goes on waiting when the cluster cannot be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outage {
    GiveUp,
    SitOut,
}

impl Allocation {
    pub(super) fn load(
        services: &Arc<Services>,
        record: AllocationRecord,
        origin: Arc<Origin>,
    ) -> Result<Arc<Self>> {
        let jobs = services.store.jobs(&record.id)?;
        Ok(Arc::new(Self {
            name: record.name.clone(),
            services: services.clone(),
            state: watch::Sender::new(State::new(record, jobs)),
            origin: Mutex::new(origin),
            site: Mutex::default(),
            wake: Notify::new(),
            sending: Default::default(),
            syncing: Default::default(),
            unnoticed: Default::default(),
            relays: Default::default(),
            tickets: Default::default(),
            listeners: Default::default(),
        }))
    }

    /// Must not be held across an await.
    pub fn state(&self) -> watch::Ref<'_, State> {
        self.state.borrow()
    }

    pub fn record(&self) -> AllocationRecord {
        self.state().record.clone()
    }

    pub(super) fn changes(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Changes the state and stores the result. `change` returns the jobs that it touched.
    pub(super) fn update<J: IntoIterator<Item = u32>>(
        &self,
        change: impl FnOnce(&mut State) -> J,
    ) -> Result<()> {
        let mut stored = Ok(());
        self.state.send_modify(|state| {
            let before = state.record.clone();
            let store = &self.services.store;
            let touched = change(state);
            if state.retired {
                return;
            }
            stored = touched.into_iter().try_for_each(|id| match state.jobs.get(&id) {
                Some(job) => store.save_job(&before.id, job),
                None => store.remove_job(&before.id, id),
            });
            if state.record != before {
                stored = store.save_allocation(&state.record).and(stored.clone());
            }
        });
        stored
    }

    /// Like `update`, for news that the cluster can tell again if it cannot be stored.
    pub(super) fn note<J: IntoIterator<Item = u32>>(&self, change: impl FnOnce(&mut State) -> J) {
        if let Err(error) = self.update(change) {
            tracing::error!(allocation = self.name, "{}", error.message);
        }
    }

    pub(super) fn set(&self, change: impl FnOnce(&mut State)) {
        self.note(|state| {
            change(state);
            None
        });
    }

    /// Keeps a command or watcher that still holds this handle from storing it over its successor.
    pub(super) fn retire(&self) {
        self.set(|state| state.retired = true);
        locked(&self.listeners).clear();
        self.wake.notify_one();
    }

    /// The site, and a caller for work that no command is waiting on.
    pub(super) fn background(&self) -> Result<(Arc<Site>, Caller)> {
        let caller = Caller::background(locked(&self.origin).clone());
        let known = locked(&self.site).clone();
        Ok((known.map_or_else(|| self.find_site(&caller), Ok)?, caller))
    }

    fn find_site(&self, caller: &Caller) -> Result<Arc<Site>> {
        let record = self.record();
        let site = self.services.sites.get(caller, &record.sites_file, &record.placement.site)?;
        Ok(locked(&self.site).insert(site).clone())
    }

    /// Logs in on the caller's behalf if need be, which the watcher may not do by itself.
    pub(super) async fn reach(&self, caller: &Caller) -> Result<Arc<Site>> {
        *locked(&self.origin) = caller.origin.clone();
        let site = self.find_site(caller)?;
        site.pool.connect(caller).await?;
        self.retry();
        Ok(site)
    }

    pub(super) async fn wait_while_parked(&self) {
        if self.state().parked && self.state.receiver_count() == 0 {
            self.wake.notified().await;
        }
        self.set(|state| state.parked = false);
    }

    /// Has a watcher that is in trouble try again now.
    pub fn retry(&self) {
        if self.state().trouble.is_some() || self.state().parked {
            self.set(|state| {
                (state.trouble, state.answered, state.cannot_enter) = (None, 0, false)
            });
            self.ask_again();
        }
    }

    /// Has the watcher look at Slurm now, and returns the number of that request.
    pub(super) fn ask_again(&self) -> u64 {
        let mut number = 0;
        self.set(|state| {
            state.asked += 1;
            number = state.asked;
        });
        self.wake.notify_one();
        number
    }

    /// Waits for an answer from Slurm that was asked for after this call.
    pub async fn refresh(&self, caller: &Caller) -> Result<()> {
        if self.state().record.has_ended() {
            return Ok(());
        }
        self.reach(caller).await?;
        let number = self.ask_again();
        self.until(caller, Outage::GiveUp, |s| {
            (s.record.has_ended() || (s.answered >= number && s.is_current())).then_some(())
        })
        .await
    }

    /// Waits until the state is as the cluster has it.
    pub async fn catch_up(&self, caller: &Caller) -> Result<()> {
        self.catch_up_until(caller, State::is_current).await
    }

    pub(super) async fn catch_up_until(
        &self,
        caller: &Caller,
        is_enough: fn(&State) -> bool,
    ) -> Result<()> {
        if self.state().is_current() {
            return Ok(());
        }
        self.reach(caller).await?;
        self.until(caller, Outage::GiveUp, |state| is_enough(state).then_some(())).await
    }

    /// Like `catch_up`, and also waits for a release in progress to finish.
    pub(super) async fn settle(&self, caller: &Caller) -> Result<()> {
        self.catch_up(caller).await?;
        let settled =
            |state: &State| (state.record.has_ended() || !state.record.is_leaving()).then_some(());
        self.until(caller, Outage::GiveUp, settled).await
    }

    /// The link, or `None` while the allocation is in the queue.
    pub(super) async fn link_unless_queued(&self, caller: &Caller) -> Result<Option<Link>> {
        self.catch_up(caller).await?;
        let found = |state: &State| match state.gone() {
            Some(error) => Some(Err(error)),
            None => (state.is_current() && !state.suspended).then(|| Ok(state.link.clone())),
        };
        self.until(caller, Outage::GiveUp, found).await?
    }

    /// Waits until the nodes take jobs.
    pub async fn wait_until_ready(&self, caller: &Caller) -> Result<()> {
        self.catch_up(caller).await?;
        let found = |state: &State| state.gone().map(Err).or(state.is_ready().then_some(Ok(())));
        self.until(caller, Outage::SitOut, found).await?
    }

    /// Waits for `found` to give a value, telling the caller meanwhile what holds it up.
    pub(super) async fn until<T>(
        &self,
        caller: &Caller,
        outage: Outage,
        mut found: impl FnMut(&State) -> Option<T>,
    ) -> Result<T> {
        let mut changes = self.changes();
        if self.state().parked {
            self.wake.notify_one();
        }
        let (mut told, mut trouble_since) = (String::new(), None);
        let result = loop {
            let (trouble, activity) = {
                let state = changes.borrow_and_update();
                if let Some(value) = found(&state) {
                    break Ok(value);
                }
                // Being queued for less than Slurm's next round is no news.
                let unseen = matches!(&state.record.phase, crate::store::Phase::Queued { reason, .. } if reason == "None");
                let brief = unseen
                    || outage == Outage::GiveUp
                    || (state.record.placement.image.is_none() && !state.is_queued());
                (
                    state.trouble.clone(),
                    state.activity(timing::now()).filter(|_| !brief || state.suspended),
                )
            };
            trouble_since = trouble.as_ref().map(|_| trouble_since.unwrap_or_else(Instant::now));
            let deadline = trouble_since
                .filter(|_| outage == Outage::GiveUp)
                .map(|since| since + timing::PATIENCE);
            let text = match trouble {
                Some(error)
                    if error.kind != Kind::NoAnswer
                        || deadline.is_some_and(|at| at <= Instant::now()) =>
                {
                    break Err(error);
                }
                Some(error) => format!("{}: trying again: {}", self.name, error.summary()),
                None => activity
                    .map(|activity| format!("{}: {activity}", self.name))
                    .unwrap_or_default(),
            };
            if text != told {
                caller.waiting(&text);
                told = text;
            }
            let change = async {
                match deadline {
                    Some(at) => drop(tokio::time::timeout_at(at, changes.changed()).await),
                    None => drop(changes.changed().await),
                }
                Ok::<_, Error>(())
            };
            caller.unless_gone(change).await?;
        };
        if !told.is_empty() {
            caller.waiting("");
        }
        result
    }
}
