//! A site's watcher, which runs for as long as the site has unfinished jobs.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::{Notify, watch};

use super::Managed;
use super::feed::Throttle;
use super::hopeless::Finding;
use super::poll::Round;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result, bug_on_request, catching_bugs};
use crate::base::{locked, timing};
use crate::model::filter::RunFilter;
use crate::model::slurm::reason;
use crate::model::state::ManagedState;
use crate::store::SiteKey;
use crate::work::batch::Listing;

pub struct SiteWatcher {
    pub site: SiteKey,
    /// Held by whoever changes the site's runs.
    pub turn: tokio::sync::Mutex<WatcherCache>,
    wake: Notify,
    /// When the last round began, and what went wrong in it.
    last: watch::Sender<Option<(Instant, Option<Error>)>>,
    changed_at: Mutex<Instant>,
    /// Why the last round could not follow some launches.
    doubts: Mutex<Vec<String>>,
    /// Whether a job was about to start when last seen, so that the news is soon out of date.
    is_starting: AtomicBool,
}

/// What a watcher has learned, and may forget.
#[derive(Default)]
pub struct WatcherCache {
    /// By partition, account and QOS, each of which may have a limit of its own.
    pub throttles: HashMap<[Option<String>; 3], Throttle>,
    /// By tag, for the submissions that a limit holds back.
    findings: HashMap<String, Finding>,
    /// By tag: when a job was first seen unable to start, or last found to have nowhere to go.
    pub stuck: HashMap<String, Instant>,
    /// By launch directory: when it was first found missing.
    vanished: HashMap<String, Instant>,
}

impl SiteWatcher {
    /// Has the watcher look again soon.
    pub fn wake_soon(&self) {
        self.is_starting.store(true, Relaxed);
        *locked(&self.changed_at) = Instant::now();
        self.wake.notify_one();
    }
}

impl Managed {
    pub(super) fn watcher(self: &Arc<Self>, site: &SiteKey) -> Arc<SiteWatcher> {
        let start = || {
            let watcher = Arc::new(SiteWatcher {
                site: site.clone(),
                doubts: Default::default(),
                is_starting: Default::default(),
                turn: Default::default(),
                wake: Notify::new(),
                last: Default::default(),
                changed_at: Mutex::new(Instant::now()),
            });
            tokio::spawn(self.clone().watch(watcher.clone()));
            watcher
        };
        locked(&self.watchers).entry(site.clone()).or_insert_with(start).clone()
    }

    async fn watch(self: Arc<Self>, watcher: Arc<SiteWatcher>) {
        loop {
            let began = Instant::now();
            let outcome = catching_bugs(self.round(&watcher)).await;
            let rest = match &outcome {
                Ok(busy) => !busy,
                Err(error) => error.kind == Kind::Login,
            };
            watcher.last.send_replace(Some((began, outcome.err())));
            // However often it is woken, Slurm gets a rest.
            let least = timing::jobs_rest(began.elapsed());
            tokio::time::sleep(least).await;
            let watched = self.changes.receiver_count() > 0;
            let pause = timing::jobs_poll(locked(&watcher.changed_at).elapsed(), watched);
            tokio::select! {
                () = watcher.wake.notified() => {}
                () = tokio::time::sleep(pause.saturating_sub(least)), if !rest => {}
            }
        }
    }

    /// Returns whether anything is in flight.
    async fn round(self: &Arc<Self>, watcher: &SiteWatcher) -> Result<bool> {
        let cache = &mut *watcher.turn.lock().await;
        let (store, unfinished) =
            (&self.services.store, RunFilter::default().on(&watcher.site).unfinished());
        let launches = store.launch_ids(&unfinished)?;
        if launches.is_empty() {
            locked(&watcher.doubts).clear();
            return Ok(false);
        }
        bug_on_request("site-watcher");
        let caller = self.background();
        let site = self.reach(&watcher.site, &caller).await?;
        let mut look = Round {
            site: &site,
            cancel: store.to_cancel()?,
            listing: Listing::of(&site.cluster(&caller), &store.tags(&unfinished)?).await?,
            states: Default::default(),
            vanished: &mut cache.vanished,
            inquiry: None,
        };
        let (mut ended, mut changed, mut is_starting) = (0, false, false);
        for page in store.lively_pages(&unfinished)? {
            let mut runs = store.runs(&page)?;
            let before: Vec<_> = runs.iter().map(|run| (run.state, run.slot.clone())).collect();
            let mut waiting = self.poll(&mut look, &mut runs, &caller).await?;
            let findings = &mut cache.findings;
            if self.resolve_hopeless(&mut look, &mut runs, &mut waiting, findings, &caller).await? {
                changed = true;
                break;
            }
            ended += runs.iter().filter(|run| run.state.is_final()).count();
            self.relocate(&site, &mut runs, &waiting, &mut cache.stuck, &caller).await?;
            changed |= runs
                .iter()
                .zip(&before)
                .any(|(run, (state, slot))| run.state != *state || run.slot != *slot);
            is_starting |= runs.iter().any(|run| {
                run.state == ManagedState::Starting || run.queued_for(&look.listing) == Some("None")
            });
            tokio::task::yield_now().await;
        }
        *locked(&watcher.doubts) = look.states.0.keys().filter_map(|dir| look.doubt(dir)).collect();
        cache.stuck.retain(|tag, _| look.listing.reasons(tag).any(reason::may_be_for_good));
        cache.findings.retain(|tag, _| look.listing.reasons(tag).next().is_some());
        drop(look);
        watcher.is_starting.store(is_starting, Relaxed);
        cache.throttles.values_mut().for_each(|throttle| throttle.note_ends(ended));
        changed |= self.feed(&site, &unfinished, cache, &caller).await?;
        self.forget_secrets(&site, &watcher.site, launches, &caller).await?;
        if changed {
            *locked(&watcher.changed_at) = Instant::now();
        }
        Ok(true)
    }

    /// Gives the sites on which jobs are just starting a moment for one more round.
    pub async fn catch_starts(self: &Arc<Self>, filter: &RunFilter, caller: &Caller) -> Result<()> {
        let just_changed = |key: &&SiteKey| {
            let watcher = self.watcher(key);
            watcher.is_starting.load(Relaxed)
                && locked(&watcher.changed_at).elapsed() < timing::JOBS_FRESH
        };
        let sites = self.services.store.busy_sites(filter)?;
        let each = sites.iter().filter(just_changed).map(async |key| {
            let own = filter.clone().on(key);
            tokio::time::timeout(timing::STARTING_JOBS, self.freshen(&own, Duration::ZERO, caller))
                .await
        });
        join_all(each).await;
        Ok(())
    }

    /// Why some launches' states are only the last known, though their sites answer.
    pub fn doubts(&self) -> Vec<String> {
        locked(&self.watchers)
            .values()
            .flat_map(|watcher| locked(&watcher.doubts).clone())
            .collect()
    }

    /// Waits for news of these runs that is younger than `age`. Returns why some is missing.
    pub async fn freshen(
        self: &Arc<Self>,
        filter: &RunFilter,
        age: Duration,
        caller: &Caller,
    ) -> Result<Vec<(String, Error)>> {
        let asked_at = Instant::now();
        let limit = if caller.is_background() { timing::LISTING } else { timing::CALL };
        let sites = self.services.store.busy_sites(filter)?;
        let news = async |site: &SiteKey| {
            let watcher = self.watcher(site);
            let mut rounds = watcher.last.subscribe();
            let last = rounds.borrow().clone();
            if last.as_ref().is_none_or(|(began, _)| began.elapsed() > age / 4) {
                watcher.wake.notify_one();
            }
            if last.is_some_and(|(_, trouble)| trouble.is_some()) {
                self.reach(site, caller).await?;
                watcher.wake.notify_one();
            }
            let fresh = |last: &Option<(Instant, Option<Error>)>| {
                last.as_ref().is_some_and(|(began, trouble)| {
                    *began >= asked_at || (trouble.is_none() && *began + age >= asked_at)
                })
            };
            let last = rounds.wait_for(fresh).await.ok().and_then(|last| last.clone());
            last.and_then(|(_, trouble)| trouble).map_or(Ok(()), Err)
        };
        let late = |_| Err(Error::no_answer("it has not answered yet"));
        let each = sites
            .iter()
            .map(async |site| tokio::time::timeout(limit, news(site)).await.unwrap_or_else(late));
        let outcomes = join_all(each).await;
        Ok(sites
            .into_iter()
            .zip(outcomes)
            .filter_map(|(site, outcome)| Some((site.name, outcome.err()?)))
            .collect())
    }
}
