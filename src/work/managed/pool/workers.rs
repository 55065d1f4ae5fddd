//! Starts and cancels a pool's workers, and tells them their size. The watcher's `feed` and `poll` do the rest.

use std::sync::Arc;

use super::super::files::put;
use super::super::submissions::read_submissions;
use super::{Managed, Pool};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::model::filter::RunFilter;
use crate::script::protocol::pool::SizeFile;
use crate::site::Site;
use crate::store::{InPool, LaunchRecord, RunRecord, SiteKey};

impl Managed {
    /// Makes the ended ones among a version's workers into the attempts that another computer has started since.
    /// Returns whether there was any.
    pub(super) async fn follow_workers(
        &self,
        site: &Site,
        version: &LaunchRecord,
        workers: &mut [RunRecord],
        caller: &Caller,
    ) -> Result<bool> {
        let (submitted, _) =
            read_submissions(site, &version.dir(version.target(&site.name)), caller).await?;
        let mut followed = Vec::new();
        for run in workers.iter_mut().filter(|run| run.state.is_final()) {
            let next = run.next_worker();
            if run.follow_later_attempt(&submitted) {
                run.in_pool = Some(InPool::Worker(next));
                followed.push(&*run);
            }
        }
        self.save(followed.iter().copied(), false).map(|()| !followed.is_empty())
    }

    /// The same for every version, before a pool is taken down.
    pub(super) async fn follow_all_workers(
        &self,
        site: &Site,
        key: &SiteKey,
        pool: &Pool,
        caller: &Caller,
    ) -> Result<()> {
        for version in &pool.versions {
            let mut workers = self.services.store.runs(&RunFilter::launch(version).on(key))?;
            if !workers.is_empty() {
                self.follow_workers(site, version, &mut workers, caller).await?;
            }
        }
        Ok(())
    }

    /// Gives each of the chosen its next attempt, unless another computer has that.
    pub(super) async fn start_workers(
        &self,
        site: &Site,
        version: &LaunchRecord,
        workers: &mut [RunRecord],
        chosen: &[usize],
    ) -> Result<()> {
        let (caller, claimant) =
            (self.background(), version.version().map_or("", |own| &own.claimant));
        let wanted = Vec::from_iter(
            chosen.iter().map(|at| (workers[*at].member(), 0, workers[*at].attempt + 1)),
        );
        let claimed = self.claim_attempts(site, version, &wanted, claimant, &caller).await?;
        let mut started = Vec::new();
        for at in chosen {
            let run = &mut workers[*at];
            let Some(attempt) = claimed.get(&(run.member(), 0)) else { continue };
            replace(run, *attempt);
            started.push(run.clone());
        }
        self.save(started, true)
    }

    /// Has these workers cancelled, and notes that their end is the daemon's wish and so no failure.
    pub(super) fn dismiss_workers<'a>(
        &self,
        workers: impl Iterator<Item = &'a mut RunRecord>,
    ) -> Result<()> {
        let mut ids = Vec::new();
        for run in workers {
            if run
                .as_worker_mut()
                .is_some_and(|own| !std::mem::replace(&mut own.is_dismissed, true))
            {
                self.save([&*run], false)?;
            }
            ids.push((run.job, run.task));
        }
        if ids.is_empty() { Ok(()) } else { self.services.store.ask_to_cancel(&ids) }
    }

    /// Dismisses each of these workers that has not ended.
    pub(super) fn dismiss_all(&self, workers: &mut [RunRecord]) -> Result<()> {
        self.dismiss_workers(workers.iter_mut().filter(|run| !run.state.is_final()))
    }

    /// Lets the workers that were given up be started again. Unless `all`, only if none of them is left.
    pub(super) async fn forgive_workers(self: &Arc<Self>, pool: &Pool, all: bool) -> Result<()> {
        let (store, newest) = (&self.services.store, RunFilter::launch(pool.newest()));
        for key in store.sites(&newest)? {
            let here = newest.clone().on(&key);
            if all || store.count(&here.clone().unfinished())? == 0 {
                self.revise(&key, here, forgive).await?;
            }
        }
        Ok(())
    }
}

/// Makes a worker that has ended into that attempt, which is yet to be submitted.
pub(super) fn replace(run: &mut RunRecord, attempt: u32) {
    run.in_pool = Some(InPool::Worker(run.next_worker()));
    run.renew();
    (run.attempt, run.has_begun, run.releases) = (attempt, false, 0);
}

/// Makes an ended worker's failure count no more, so that it may be started again. Returns whether that changed it.
pub(super) fn forgive(run: &mut RunRecord) -> bool {
    let has_ended = run.state.is_final();
    let Some(own) = run.as_worker_mut().filter(|own| has_ended && !own.is_dismissed) else {
        return false;
    };
    (own.is_dismissed, own.avoids) = (true, Vec::new());
    true
}

/// A command that writes a version's size in place, where a worker's NFS client sees the change at once.
pub(super) fn put_size(version: &LaunchRecord, site: &str, size: &SizeFile) -> String {
    put(&format!("{}/size", version.dir(version.target(site))), &size.to_string())
}
