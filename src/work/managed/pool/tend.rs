//! A site watcher's round for one pool.
//!
//! A member that is cancelled or `leaving` is first put on its batch's list of cancelled members. Only if the journals,
//! read after that, do not show it running is it closed or moved; see `script/sh/pool/lane.sh`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::super::watch::WatcherCache;
use super::look::{Line, Offsets, look};
use super::outlook::{Departures, Waits};
use super::{Managed, Pool};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::state::ManagedState;
use crate::script::FORGET_SECRETS;
use crate::script::protocol::pool::Seat;
use crate::site::Site;
use crate::store::{LaunchRecord, RunRecord, SiteKey};

/// By job and attempt, members that must not start, and whether they are to end too.
pub(super) type Stopping = HashMap<(u32, u32), bool>;

/// What a watcher has learned of a pool, and may forget.
#[derive(Default)]
pub struct PoolCache {
    /// By the id of each launch whose batches are known to be in the queue.
    pub offsets: HashMap<u32, Offsets>,
    /// The members that are `leaving`.
    pub(super) leaving: BTreeSet<u32>,
    /// The members that were put on their batches' lists of cancelled members.
    pub(super) listed: Stopping,
    roster: Vec<Seat>,
    pub(super) waits: Waits,
    pub departures: Departures,
    /// The versions whose secrets are gone.
    forgotten: BTreeSet<u32>,
    /// Every worker is ready and shows it, so Slurm has no news.
    pub is_steady: bool,
}

/// What a round works with.
pub(super) struct Tending<'a> {
    pub site: &'a Site,
    pub key: &'a SiteKey,
    pub pool: Pool,
    /// By id, the launches that have members here which have not ended.
    pub launches: BTreeMap<u32, LaunchRecord>,
    pub cache: &'a mut PoolCache,
    pub caller: &'a Caller,
}

impl Tending<'_> {
    pub fn members_of(&self, launch: u32) -> RunFilter {
        RunFilter {
            launch: Some(launch),
            ..RunFilter::default().on(self.key).unfinished().of_kinds(&[RunKind::Member])
        }
    }
}

#[derive(Default)]
pub struct Tended {
    /// Slurm has news, or there is more to do at once.
    pub is_changing: bool,
    /// It needs no more rounds.
    pub is_at_rest: bool,
}

/// How many of the members that are to stop were cancelled, as against only leaving.
pub(super) fn count_cancelled(stopping: &Stopping) -> u32 {
    stopping.values().filter(|is_to_end| **is_to_end).count() as u32
}

/// Whether a worker runs, is wanted, and is on the roster under its present Slurm job.
fn is_serving(worker: &RunRecord, roster: &[Seat]) -> bool {
    let is_own =
        |seat: &Seat| Some(&seat.slurm_id) == worker.slurm_id().as_ref() && !worker.has_left(seat);
    worker.state == ManagedState::Running
        && worker.as_worker().is_some_and(|own| !own.is_dismissed)
        && roster.iter().any(is_own)
}

impl Managed {
    /// For a command, between two rounds: tends the pool, and submits the workers that are due.
    pub(in super::super) async fn serve_pool(
        self: &Arc<Self>,
        site: &Site,
        key: &SiteKey,
        home: &str,
        cache: &mut WatcherCache,
        caller: &Caller,
    ) -> Result<()> {
        let workers = RunFilter {
            pool: Some(home.into()),
            ..RunFilter::default().on(key).of_kinds(&[RunKind::Worker])
        };
        // If Slurm refuses the workers, it takes two more turns to take their members out.
        for _ in 0..3 {
            self.tend_pool((site, key), home, cache.pools.entry(home.into()).or_default(), caller)
                .await?;
            self.feed(site, &workers, cache, caller).await?;
            if self.services.store.count(&workers.clone().unfinished())? > 0 {
                break;
            }
        }
        let held = self.services.store.count(&RunFilter { due: true, ..workers })?;
        if held > 0 {
            caller.warn(format!(
                "held back on this computer: {} for {}. The daemon must be running to submit them.",
                crate::base::text::count(held, "worker"),
                site.name
            ));
        }
        Ok(())
    }

    pub(in super::super) async fn tend_pool(
        self: &Arc<Self>,
        (site, key): (&Site, &SiteKey),
        home: &str,
        cache: &mut PoolCache,
        caller: &Caller,
    ) -> Result<Tended> {
        let store = &self.services.store;
        let Some(pool) = Pool::load(store, home)? else {
            return Ok(Tended { is_at_rest: true, ..Default::default() });
        };
        let mut launches = BTreeMap::new();
        for id in pool.busy_launches(store, RunFilter::default().on(key))? {
            launches.insert(id, store.launch(id)?);
        }
        cache.offsets.retain(|id, _| launches.contains_key(id));
        cache.is_steady = false;
        let mut round = Tending { site, key, pool, launches, cache, caller };
        let mut workers = store.runs(&round.pool.workers().on(key))?;
        // Before anything that needs shared storage, so that the nodes go back even if that has failed.
        if round.pool.version().is_down {
            self.dismiss_all(&mut workers)?;
        }
        self.take_up_launches(&mut round).await?;

        let (stopping, lists) = self.list_stopping(&round)?;
        let Tending { pool, launches, cache, .. } = &round;
        let is_current = |version: &&LaunchRecord| {
            version.id == pool.newest().id
                || workers.iter().any(|run| run.launch == version.id && !run.state.is_final())
        };
        let versions = Vec::from_iter(pool.versions.iter().filter(is_current));
        let offsets = launches.values().map(|launch| (launch, cache.offsets[&launch.id].clone()));
        let look = look(site, pool, &versions, offsets.collect(), &lists, caller).await;
        // Members that cannot be told to end do so with their workers.
        if look.is_err() && self.is_cancelled_sweep(&round, &stopping)? {
            self.dismiss_all(&mut workers)?;
        }
        let mut look = look?;
        round.cache.listed = stopping;
        for (launch, lines, offsets) in std::mem::take(&mut look.news) {
            self.take_lines(key, launch, lines)?;
            round.cache.offsets.insert(launch, offsets);
        }
        if !look.is_complete {
            return Ok(Tended { is_changing: true, is_at_rest: false });
        }

        self.note_lost_members(&mut round, &workers)?;
        let (workers_before, leaving_before) = (workers.clone(), round.cache.leaving.len());
        let outlook = self.size_workers(&mut round, &mut workers, &look).await?;
        let has_stopped = self.stop_members(&mut round, &outlook).await?;
        self.choose_leaving(&mut round, &outlook)?;
        let is_over = !round.pool.is_named() && round.launches.is_empty();
        if is_over && look.has_queue && workers.iter().any(RunRecord::is_coming) {
            self.clear_queue(&round).await?;
        }
        let is_at_rest = self.forget_pool_secrets(&mut round, &workers).await?;

        let cache = round.cache;
        cache.is_steady =
            workers.iter().all(|run| run.state.is_final() || is_serving(run, &look.roster));
        let has_changed = workers_before != workers
            || cache.leaving.len() > leaving_before
            || cache.roster != look.roster;
        cache.roster = look.roster;
        let is_changing = has_stopped || has_changed || cache.departures.needs_poll();
        Ok(Tended { is_changing, is_at_rest })
    }

    /// Whether the pool is a sweep's own, and all that is left of that here is to be cancelled.
    fn is_cancelled_sweep(&self, round: &Tending<'_>, stopping: &Stopping) -> Result<bool> {
        let mut left = 0;
        for id in round.launches.keys() {
            left += self.services.store.count(&round.members_of(*id))?;
        }
        Ok(!round.pool.is_named() && left > 0 && left == count_cancelled(stopping))
    }

    /// For a launch that is new to this watcher: posts any batch that is in doubt, and notes who was leaving.
    async fn take_up_launches(&self, round: &mut Tending<'_>) -> Result<()> {
        let store = &self.services.store;
        for (id, launch) in
            round.launches.iter().filter(|(id, _)| !round.cache.offsets.contains_key(id))
        {
            let members = round.members_of(*id);
            let mut in_doubt = store.runs(&RunFilter { is_in_doubt: true, ..members.clone() })?;
            in_doubt.sort_by(|one, next| one.tag().cmp(&next.tag()));
            for batch in in_doubt.chunk_by_mut(|one, next| one.tag() == next.tag()) {
                self.post_batch(round.site, launch, batch, round.caller).await?;
            }
            round.cache.leaving.extend(store.job_ids(&RunFilter { is_leaving: true, ..members })?);
        }
        for id in round.launches.keys() {
            round.cache.offsets.entry(*id).or_default();
        }
        Ok(())
    }

    fn take_lines(&self, key: &SiteKey, launch: u32, lines: Vec<Line>) -> Result<()> {
        let mut by_job = BTreeMap::<u32, Vec<Line>>::new();
        for line in lines {
            by_job.entry(launch.saturating_add(line.key.0)).or_default().push(line);
        }
        for page in self.services.store.runs_with_ids(by_job.keys().copied()) {
            let mut runs = page?;
            runs.retain_mut(|run| {
                let before = (run.state, run.as_member().map(|own| own.serial));
                if run.launch == launch && run.site_key() == *key {
                    by_job[&run.job].iter().for_each(|line| run.take_line(line));
                }
                before != (run.state, run.as_member().map(|own| own.serial))
            });
            self.save(runs, false)?;
        }
        Ok(())
    }

    /// A worker that died has not said so, and another takes its members over only after a while.
    fn note_lost_members(&self, round: &mut Tending<'_>, workers: &[RunRecord]) -> Result<()> {
        let by_number: HashMap<_, _> =
            workers.iter().map(|run| (round.pool.number_of(run), run)).collect();
        for id in round.launches.keys() {
            let running =
                RunFilter { states: vec![ManagedState::Running], ..round.members_of(*id) };
            let mut runs = self.services.store.runs(&running)?;
            runs.retain(|run| {
                run.seat().is_some_and(|seat| {
                    by_number
                        .get(&seat.worker)
                        .is_some_and(|own| round.cache.departures.is_over(seat, own))
                })
            });
            runs.iter_mut().for_each(|run| run.interrupt(None));
            if !runs.is_empty() {
                self.save(runs, false)?;
            }
        }
        Ok(())
    }

    /// Removes the secrets of each version that will start no more workers. Returns whether the pool is at rest here.
    async fn forget_pool_secrets(
        &self,
        round: &mut Tending<'_>,
        workers: &[RunRecord],
    ) -> Result<bool> {
        let (store, pool) = (&self.services.store, &round.pool);
        let is_quiet = |id: u32| workers.iter().all(|run| run.launch != id || run.state.is_final());
        let has_members = |among| pool.busy_launches(store, among).map(|all| !all.is_empty());
        // Another site's members may yet come here.
        let may_be_needed = pool.is_open() || has_members(RunFilter::default())?;
        for version in
            pool.versions.iter().filter(|own| !own.secrets.is_empty() && is_quiet(own.id))
        {
            if (version.id != pool.newest().id || !may_be_needed)
                && !round.cache.forgotten.contains(&version.id)
            {
                let dir = version.dir(version.target(&round.key.name));
                round
                    .site
                    .run(round.caller, &format!("(cd {} && {FORGET_SECRETS})", quote(&dir)))
                    .await?;
                round.cache.forgotten.insert(version.id);
            }
        }
        let awaits_others = may_be_needed && !pool.is_open() && !pool.newest().secrets.is_empty();
        let is_quiet = pool.versions.iter().all(|version| is_quiet(version.id));
        Ok(is_quiet && !awaits_others && !has_members(RunFilter::default().on(round.key))?)
    }
}
