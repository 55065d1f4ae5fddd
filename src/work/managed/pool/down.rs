//! `jobs pool down`, and `jobs cancel` as far as pools go.

use std::sync::Arc;

use wildmatch::WildMatch;

use super::{Managed, Pool};
use crate::api::{self, PoolDown};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::filter::RunFilter;

impl Managed {
    /// The pools that these names and globs stand for. None means all that are current.
    pub(super) fn pools_named(&self, names: &[String]) -> Result<Vec<Pool>> {
        let mut pools = self.current_pools()?;
        pools.retain(|pool| {
            names.is_empty() || names.iter().any(|name| WildMatch::new(name).matches(&pool.name))
        });
        for name in names.iter().filter(|name| !name.contains(['*', '?'])) {
            if pools.iter().all(|pool| pool.name != *name) {
                let pool = self.pool_named(name, false)?;
                pools.push(if pool.is_named() { self.pool_named(name, true)? } else { pool });
            }
        }
        Ok(pools)
    }

    pub async fn pool_down(self: &Arc<Self>, request: PoolDown, caller: &Caller) -> Result<()> {
        api::exactly_one("pools to take down", &[request.all, !request.names.is_empty()])?;
        let (store, mut pools) = (&self.services.store, self.pools_named(&request.names)?);
        if let Some(pool) =
            pools.iter().find(|pool| !pool.is_named() && request.names.contains(&pool.name))
        {
            let id = pool.name.trim_start_matches(super::OF_SWEEP);
            return Err(Error::usage(format!("{} is a sweep's own, and ends with it", pool.name))
                .hint(format!(
                    "`tow jobs queue {id}` shows the sweep, and `tow jobs cancel` ends it"
                )));
        }
        pools.retain(Pool::is_named);
        if pools.is_empty() {
            caller.note("There is no such pool.");
            return Ok(());
        }
        let mut jobs = 0;
        for pool in &pools {
            jobs += store.count(&pool.members().unfinished())?;
        }
        let names = text::list(pools.iter().map(|pool| &pool.name));
        let failing = if jobs > 0 {
            format!(", and fail {}", text::count(jobs, "job"))
        } else {
            String::new()
        };
        caller.confirm(format!("Take down {names}{failing}?")).await?;
        for pool in &mut pools {
            *pool = Pool::load(store, &pool.home)?.ok_or_else(Error::bug)?;
            self.mark_down(pool)?;
        }
        for pool in &pools {
            match self.await_rest(pool, caller).await {
                Err(error) if request.purge => {
                    caller.warn(format!("{}; the daemon goes on trying", error.summary()))
                }
                ended => ended.map_err(|error| {
                    error.hint(
                        "the daemon goes on trying; `tow jobs pool status` shows when it is done",
                    )
                })?,
            }
        }
        caller.note(format!("Took down {names}."));
        Ok(())
    }

    pub(super) fn mark_down(&self, pool: &mut Pool) -> Result<()> {
        pool.change_version(|version| version.is_down = true);
        self.services.store.save_launch(pool.newest())
    }

    /// Waits until none of the pool's workers or members is left.
    async fn await_rest(self: &Arc<Self>, pool: &Pool, caller: &Caller) -> Result<()> {
        let store = &self.services.store;
        for key in store.sites(&pool.workers())? {
            let (site, watcher) = (self.reach(&key, caller).await?, self.watcher(&key));
            let (pool, caller) =
                (Pool::load(store, &pool.home)?.ok_or_else(Error::bug)?, caller.clone());
            let ending = watcher.run(move |this, cache| {
                Box::pin(async move {
                    this.follow_all_workers(&site, &key, &pool, &caller).await?;
                    this.serve_pool(&site, &key, &pool.home, cache, &caller).await
                })
            });
            ending.await.inspect(|()| watcher.expect_change())?;
        }
        self.await_release(&pool.workers(), "workers", || pool.is_busy(store), caller).await
    }

    pub(in super::super) fn jobs_of_pool(&self, name: &str) -> Result<RunFilter> {
        Ok(self.pool_named(name, false)?.members())
    }

    /// Waits for the pool's workers to end, if it is a sweep's own and has no job left.
    pub(in super::super) async fn await_sweep_workers(
        self: &Arc<Self>,
        home: &str,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        if let Some(pool) = Pool::load(store, home)?.filter(|pool| !pool.is_named())
            && pool.busy_launches(store, RunFilter::default())?.is_empty()
        {
            self.await_rest(&pool, caller).await?;
        }
        Ok(())
    }
}
