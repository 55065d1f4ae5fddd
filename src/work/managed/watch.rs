//! A site's watcher: the one task that changes the site's runs.
//!
//! While any is unfinished, it makes *rounds*: it polls Slurm, cancels, moves and submits. Between two rounds
//! it carries out commands, one at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, OptionFuture, join_all};
use tokio::sync::{mpsc, watch};

use super::Managed;
use super::feed::Throttle;
use super::hopeless::Finding;
use super::poll::Round;
use super::pool::PoolCache;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result, bug_on_request, catching_bugs};
use crate::base::{inbox, locked, timing};
use crate::model::filter::{RunFilter, RunKind};
use crate::model::slurm::reason;
use crate::model::state::ManagedState;
use crate::site::{Site, within};
use crate::store::SiteKey;
use crate::work::batch::Listing;

#[derive(Clone)]
pub struct SiteWatcher {
    commands: mpsc::UnboundedSender<Command>,
    report: watch::Sender<Report>,
}

type Work =
    Box<dyn for<'a> FnOnce(&'a Arc<Managed>, &'a mut WatcherCache) -> BoxFuture<'a, ()> + Send>;

enum Command {
    Wake,
    Run(Work),
}

struct Report {
    /// When the last round began, and what went wrong in it.
    last: Option<(Instant, Option<Error>)>,
    /// Why the last round could not follow some launches.
    doubts: Vec<String>,
    changed_at: Instant,
    /// Whether a job was about to start when last seen, so that the news is soon out of date.
    is_starting: bool,
    /// Most of its rounds then ask nothing of Slurm, and so may come often.
    has_only_pools: bool,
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
    /// By job, task and attempt: the last status for which an `event_callback` was asked for.
    pub called_back: HashMap<(u32, u32, u32), &'static str>,
    /// By launch directory: when it was first found missing.
    vanished: HashMap<String, Instant>,
    /// By its `home`, each pool that needs rounds here.
    pub pools: HashMap<String, PoolCache>,
    /// When Slurm was last asked, and why it could not follow some launches then.
    polled: Option<(Instant, Vec<String>)>,
}

impl WatcherCache {
    /// Whether to ask Slurm about the pools' workers. Their members' progress is no reason to.
    fn has_workers_due(&self, changed_at: Instant) -> bool {
        let Some((at, _)) = self.polled.as_ref().filter(|(at, _)| *at > changed_at) else {
            return true;
        };
        let is_steady = self.pools.values().all(|pool| pool.is_steady);
        at.elapsed()
            >= if is_steady {
                timing::STEADY_WORKERS
            } else {
                timing::slurm_poll(changed_at.elapsed())
            }
    }

    /// For runs that are new or have changed their attempt, whose lines may have been passed over.
    pub fn forget_journals(&mut self) {
        self.pools.values_mut().for_each(|pool| pool.offsets.clear());
    }
}

impl SiteWatcher {
    fn wake(&self) {
        let _ = self.commands.send(Command::Wake);
    }

    /// Has it look again soon, and often for a while.
    pub fn expect_change(&self) {
        self.report.send_modify(|own| (own.changed_at, own.is_starting) = (Instant::now(), true));
        self.wake();
    }

    /// Has it do `work` between two rounds. That goes on even if nobody waits for it any more.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a Arc<Managed>, &'a mut WatcherCache) -> BoxFuture<'a, Result<T>>
        + Send
        + 'static,
    ) -> Result<T> {
        let result = inbox::ask(&self.commands, |reply| {
            Command::Run(Box::new(|managed, cache| {
                Box::pin(async { drop(reply.send(catching_bugs(work(managed, cache)).await)) })
            }))
        });
        result.await.unwrap_or_else(|| Err(Error::bug()))
    }
}

impl Managed {
    pub(super) fn watcher(self: &Arc<Self>, site: &SiteKey) -> SiteWatcher {
        let start = || {
            let report = Report {
                last: None,
                doubts: Vec::new(),
                changed_at: Instant::now(),
                is_starting: false,
                has_only_pools: false,
            };
            let ((commands, taken), report) =
                (mpsc::unbounded_channel(), watch::Sender::new(report));
            tokio::spawn(self.clone().watch(site.clone(), taken, report.clone()));
            SiteWatcher { commands, report }
        };
        locked(&self.watchers).entry(site.clone()).or_insert_with(start).clone()
    }

    async fn watch(
        self: Arc<Self>,
        site: SiteKey,
        mut commands: mpsc::UnboundedReceiver<Command>,
        report: watch::Sender<Report>,
    ) {
        let mut cache = WatcherCache::default();
        loop {
            let began = Instant::now();
            let outcome = catching_bugs(self.round(&site, &mut cache, &report)).await;
            let polls =
                outcome.as_ref().map_or_else(|error| error.kind != Kind::Login, |is_busy| *is_busy);
            report.send_modify(|own| own.last = Some((began, outcome.err())));
            // However often it is woken, Slurm gets a rest.
            let (now, rest) = (tokio::time::Instant::now(), timing::jobs_rest(began.elapsed()));
            let is_watched = self.changes.receiver_count() > 0;
            let pause = timing::jobs_poll(report.borrow().changed_at.elapsed(), is_watched);
            let pause = if is_watched && report.borrow().has_only_pools {
                pause.min(timing::JOURNAL_POLL)
            } else {
                pause
            };
            let mut due = polls.then_some(now + pause.max(rest));
            loop {
                tokio::select! {
                    Some(command) = commands.recv() => match command {
                        Command::Wake => due = Some(now + rest),
                        Command::Run(work) => work(&self, &mut cache).await,
                    },
                    Some(()) = OptionFuture::from(due.map(tokio::time::sleep_until)) => break,
                }
            }
        }
    }

    /// Returns whether anything is in flight.
    async fn round(
        self: &Arc<Self>,
        key: &SiteKey,
        cache: &mut WatcherCache,
        report: &watch::Sender<Report>,
    ) -> Result<bool> {
        let (store, unfinished) = (&self.services.store, RunFilter::default().on(key).unfinished());
        let launches = store.launch_ids(&unfinished)?;
        for (home, _) in store.pools_of(&unfinished)? {
            cache.pools.entry(home).or_default();
        }
        if launches.is_empty() && cache.pools.is_empty() {
            report.send_modify(|own| own.doubts.clear());
            return Ok(false);
        }
        bug_on_request("site-watcher");
        let (caller, mut changed, mut doubts) = (self.background(), false, Vec::new());
        let site = self.reach(key, &caller).await?;
        let has_only_pools = store.count(&unfinished.clone().of_kinds(&[RunKind::Own]))? == 0;
        if !has_only_pools || cache.has_workers_due(report.borrow().changed_at) {
            let in_slurm = unfinished.clone().of_kinds(RunKind::IN_SLURM);
            changed = self.poll_slurm(&site, &in_slurm, cache, report, &caller).await?;
        }
        // Before the workers are sized, so that none leaves for want of members that are about to come.
        changed |= self
            .feed(&site, &unfinished.clone().of_kinds(&[RunKind::Member]), cache, &caller)
            .await?;
        for home in Vec::from_iter(cache.pools.keys().cloned()) {
            match self
                .tend_pool(
                    (&site, key),
                    &home,
                    cache.pools.entry(home.clone()).or_default(),
                    &caller,
                )
                .await
            {
                Ok(tended) if tended.is_at_rest => drop(cache.pools.remove(&home)),
                Ok(tended) => changed |= tended.is_changing,
                // A pool whose files cannot be read holds up no other work.
                Err(error) if error.kind != Kind::Login => doubts.push(error.summary()),
                Err(error) => return Err(error),
            }
        }
        doubts.extend(cache.polled.iter().flat_map(|(_, doubts)| doubts.clone()));
        report.send_modify(|own| (own.doubts, own.has_only_pools) = (doubts, has_only_pools));
        changed |=
            self.feed(&site, &unfinished.of_kinds(RunKind::IN_SLURM), cache, &caller).await?;
        self.call_back(&site, key, &launches, cache, &caller).await?;
        self.forget_secrets(&site, key, launches, &caller).await?;
        if changed {
            report.send_modify(|own| own.changed_at = Instant::now());
        }
        Ok(true)
    }

    /// Brings the runs that are Slurm jobs up to date, and cancels and moves them. Returns whether any has changed.
    async fn poll_slurm(
        self: &Arc<Self>,
        site: &Site,
        unfinished: &RunFilter,
        cache: &mut WatcherCache,
        report: &watch::Sender<Report>,
        caller: &Caller,
    ) -> Result<bool> {
        let (store, began) = (&self.services.store, Instant::now());
        let mut round = Round {
            site,
            cancel: store.to_cancel()?,
            listing: Listing::of(&site.cluster(caller), &store.tags(unfinished)?).await?,
            states: Default::default(),
            vanished: &mut cache.vanished,
            inquiry: None,
        };
        let (mut ended, mut changed, mut is_starting) = (0, false, false);
        for page in store.lively_pages(unfinished)? {
            let mut runs = store.runs(&page)?;
            let before: Vec<_> = runs.iter().map(|run| (run.state, run.slot.clone())).collect();
            let mut waiting = self.poll(&mut round, &mut runs, caller).await?;
            changed |= self.cancel_overdue(&mut runs)?;
            let findings = &mut cache.findings;
            if self.resolve_hopeless(&mut round, &mut runs, &mut waiting, findings, caller).await? {
                changed = true;
                break;
            }
            ended += runs.iter().filter(|run| run.state.is_final()).count();
            self.relocate(site, &mut runs, &waiting, &mut cache.stuck, caller).await?;
            changed |= runs
                .iter()
                .zip(&before)
                .any(|(run, (state, slot))| run.state != *state || run.slot != *slot);
            is_starting |= runs.iter().any(|run| {
                run.state == ManagedState::Starting
                    || run.queued_for(&round.listing) == Some("None")
            });
            tokio::task::yield_now().await;
        }
        let doubts = round.states.0.keys().filter_map(|dir| round.doubt(dir)).collect();
        cache.stuck.retain(|tag, _| round.listing.reasons(tag).any(reason::may_be_for_good));
        cache.findings.retain(|tag, _| round.listing.reasons(tag).next().is_some());
        drop(round);
        cache.polled = Some((began, doubts));
        cache.pools.values_mut().for_each(|pool| pool.departures.note_poll());
        report.send_modify(|own| own.is_starting = is_starting);
        cache.throttles.values_mut().for_each(|throttle| throttle.note_ends(ended));
        Ok(changed)
    }

    /// Gives the sites on which jobs are just starting a moment for one more round.
    pub async fn catch_starts(self: &Arc<Self>, filter: &RunFilter, caller: &Caller) -> Result<()> {
        let just_changed = |key: &&SiteKey| {
            let watcher = self.watcher(key);
            let report = watcher.report.borrow();
            report.is_starting && report.changed_at.elapsed() < timing::JOBS_FRESH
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
            .flat_map(|watcher| watcher.report.borrow().doubts.clone())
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
            let mut rounds = watcher.report.subscribe();
            let last = rounds.borrow().last.clone();
            if last.as_ref().is_none_or(|(began, _)| began.elapsed() > age / 4) {
                watcher.wake();
            }
            if last.is_some_and(|(_, trouble)| trouble.is_some()) {
                self.reach(site, caller).await?;
                watcher.wake();
            }
            let fresh = |report: &Report| {
                report.last.as_ref().is_some_and(|(began, trouble)| {
                    *began >= asked_at || (trouble.is_none() && *began + age >= asked_at)
                })
            };
            let last = rounds.wait_for(fresh).await.ok().and_then(|report| report.last.clone());
            last.and_then(|(_, trouble)| trouble).map_or(Ok(()), Err)
        };
        let outcomes = join_all(sites.iter().map(|site| within(limit, news(site)))).await;
        Ok(sites
            .into_iter()
            .zip(outcomes)
            .filter_map(|(site, outcome)| Some((site.name, outcome.err()?)))
            .collect())
    }
}
