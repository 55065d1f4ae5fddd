//! A command's end of an allocation: reading its state, sending changes to its owner, and waiting on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::link::Link;
use super::owner::{Change, Command, Owner};
use super::remote::Remote;
use super::state::LinkState;
use super::{Services, State};
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Kind, Result};
use crate::base::timing::Now;
use crate::base::{inbox, locked, timing};
use crate::script::Program;
use crate::site::Site;
use crate::site::relay::Relays;
use crate::store::{AllocationRecord, Phase};

/// It lasts from a name's launch until the name is free, through every hold and every move to another place.
pub struct Allocation {
    pub name: String,
    pub(super) services: Arc<Services>,
    state: watch::Sender<Arc<State>>,
    owner: mpsc::UnboundedSender<Command>,
    /// The latest command's environment, for its ssh-agent, and the site that it found.
    route: Mutex<(Arc<Origin>, Option<Arc<Site>>)>,
    /// Commands queue here, so that jobs arrive in the order of their numbers.
    pub(super) job_turn: tokio::sync::Mutex<()>,
    /// Commands queue here, so that one upload runs at a time.
    pub(super) upload_turn: tokio::sync::Mutex<()>,
    pub(super) relays: Arc<Relays>,
    /// Sessions that were prepared, each with its variables.
    pub(super) tickets: Mutex<HashMap<String, (Program, String)>>,
}

/// Whether a waiting command fails or goes on waiting when the cluster cannot be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outage {
    GiveUp,
    SitOut,
}

impl Allocation {
    /// Reads its jobs from the database, and starts its owner.
    pub(super) fn load(
        services: &Arc<Services>,
        record: AllocationRecord,
        origin: Arc<Origin>,
    ) -> Result<Arc<Self>> {
        let (name, jobs) = (record.name.clone(), services.store.jobs(&record.id)?);
        let state = watch::Sender::new(Arc::new(State::new(record, jobs, Now::read())));
        let (owner, commands) = mpsc::unbounded_channel();
        let this = Arc::new(Self {
            name,
            services: services.clone(),
            state: state.clone(),
            owner,
            route: Mutex::new((origin, None)),
            job_turn: Default::default(),
            upload_turn: Default::default(),
            relays: Default::default(),
            tickets: Default::default(),
        });
        tokio::spawn(
            Owner::new(Arc::downgrade(&this), services.store.clone(), state).run(commands),
        );
        Ok(this)
    }

    /// As it is now. It does not follow later changes.
    pub fn state(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    pub fn record(&self) -> AllocationRecord {
        self.state().record.clone()
    }

    /// Sends `work` at once, whether or not its result is waited for. There is none once the name is free.
    pub(super) fn on_owner<T: Send + 'static, F: FnOnce(&mut Owner) -> T + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> {
        inbox::ask(&self.owner, |reply| Box::new(move |owner| drop(reply.send(work(owner)))))
    }

    /// Makes a change that counts only once it is stored.
    pub(super) async fn intend<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State, Now) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.on_owner(|owner| owner.apply(Change::Intent, change)).await;
        result.unwrap_or_else(|| Err(self.state().gone().unwrap_or_else(Error::bug)))
    }

    /// Makes a change that stands even if it cannot be stored. `None` if the name is free.
    pub(super) async fn note<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State, Now) -> T + Send + 'static,
    ) -> Option<T> {
        let apply =
            |owner: &mut Owner| owner.apply(Change::News, |state, now| Ok(change(state, now)));
        self.on_owner(apply).await?.ok()
    }

    /// One of its holds, for work that no command is waiting on.
    pub(super) fn remote(&self, record: AllocationRecord) -> Result<Remote> {
        let (origin, known) = locked(&self.route).clone();
        let caller = Caller::background(origin);
        let known = known.filter(|site| {
            site.name == record.placement.site && site.pool.access.file == record.sites_file
        });
        Ok(Remote {
            site: known.map_or_else(|| self.find_site(&record, &caller), Ok)?,
            caller,
            record,
        })
    }

    fn find_site(&self, record: &AllocationRecord, caller: &Caller) -> Result<Arc<Site>> {
        let site = self.services.sites.get(caller, &record.sites_file, &record.placement.site)?;
        Ok(locked(&self.route).1.insert(site).clone())
    }

    pub(super) fn background(&self) -> Caller {
        Caller::background(locked(&self.route).0.clone())
    }

    pub(super) fn take_origin(&self, caller: &Caller) {
        locked(&self.route).0 = caller.origin.clone();
    }

    /// Logs in on the caller's behalf if need be, which the owner may not do by itself.
    pub(super) async fn reach(&self, caller: &Caller) -> Result<Arc<Site>> {
        self.take_origin(caller);
        let site = self.find_site(&self.state().record, caller)?;
        site.pool.connect(caller).await?;
        self.retry().await;
        Ok(site)
    }

    /// Has an owner that is in trouble try again now.
    pub async fn retry(&self) {
        let state = self.state();
        if state.trouble.is_some() || matches!(state.link, LinkState::Parked) {
            self.note(State::retry).await;
        }
    }

    /// Waits for an answer from Slurm that was asked for after this call.
    pub async fn refresh(&self, caller: &Caller) -> Result<()> {
        if self.state().record.has_ended() {
            return Ok(());
        }
        self.reach(caller).await?;
        let number = self.note(State::ask).await.unwrap_or_default();
        let is_fresh = |state: &State| state.schedule.answered >= number && state.is_current();
        let found = |state: &State| (state.record.has_ended() || is_fresh(state)).then_some(());
        self.until(caller, Outage::GiveUp, found).await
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

    /// The link of the hold with that tag, or `None` while it is in the queue.
    pub(super) async fn link_unless_queued(
        &self,
        tag: &str,
        caller: &Caller,
    ) -> Result<Option<Link>> {
        self.catch_up(caller).await?;
        let found = |state: &State| match state.check_hold(tag) {
            Ok(()) => state.takes_requests().then(|| Ok(state.link().cloned())),
            Err(error) => Some(Err(error)),
        };
        self.until(caller, Outage::GiveUp, found).await?
    }

    /// Waits until jobs can be written to it, wherever its launch goes.
    pub(super) async fn wait_until_placed(&self, caller: &Caller) -> Result<()> {
        self.wait_unless_gone(caller, Outage::GiveUp, State::takes_requests).await
    }

    /// Waits until the nodes take jobs, wherever its launch goes.
    pub async fn wait_until_ready(&self, caller: &Caller) -> Result<()> {
        self.wait_unless_gone(caller, Outage::SitOut, State::is_ready).await
    }

    pub(super) async fn wait_unless_gone(
        &self,
        caller: &Caller,
        outage: Outage,
        is_there: fn(&State) -> bool,
    ) -> Result<()> {
        self.catch_up(caller).await?;
        let found = |state: &State| match state.gone() {
            Some(error) => (!state.is_moving()).then_some(Err(error)),
            None => is_there(state).then_some(Ok(())),
        };
        self.until(caller, outage, found).await?
    }

    /// Waits in silence, through any trouble.
    pub(super) async fn wait_for(&self, holds: impl Fn(&State) -> bool) {
        drop(self.state.subscribe().wait_for(|state| holds(state)).await);
    }

    /// Waits for `found` to give a value, telling the caller meanwhile what holds it up.
    pub(super) async fn until<T>(
        &self,
        caller: &Caller,
        outage: Outage,
        mut found: impl FnMut(&State) -> Option<T>,
    ) -> Result<T> {
        let mut changes = self.state.subscribe();
        let (mut told, mut trouble_since) = (String::new(), None);
        let result = loop {
            let state = changes.borrow_and_update().clone();
            if let Some(value) = found(&state) {
                break Ok(value);
            } else if matches!(state.link, LinkState::Parked) {
                self.note(State::ask).await;
            }
            // Being queued for less than Slurm's next round is no news.
            let unseen =
                matches!(&state.record.phase, Phase::Queued { reason, .. } if reason == "None");
            let brief = unseen
                || outage == Outage::GiveUp
                || state.record.has_ended()
                || (state.record.placement.image.is_none() && !state.is_queued());
            let activity = state
                .activity(timing::now())
                .filter(|_| !brief || state.hold.suspended || state.hold.is_race_explained);
            trouble_since =
                state.trouble.as_ref().map(|_| trouble_since.unwrap_or_else(Instant::now));
            let deadline = trouble_since
                .filter(|_| outage == Outage::GiveUp)
                .map(|since| since + timing::PATIENCE);
            let text = match &state.trouble {
                Some(error)
                    if error.kind != Kind::NoAnswer
                        || deadline.is_some_and(|at| at <= Instant::now()) =>
                {
                    break Err(error.clone());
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
