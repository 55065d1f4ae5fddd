//! Pools: a few batch jobs, the *workers*, that run `setup` once and then many managed jobs, the *members*.
//!
//! A worker is a run like any other, which listings leave out. The daemon `post`s members to a queue on shared
//! storage, and from then on the workers need nobody; see `script/sh/pool`. While it runs, a site's watcher `tend`s each
//! pool: it takes in the workers' journals, cancels and moves members, and starts workers as `scale` decides.
//!
//! `jobs launch --workers` makes a pool with no name for one sweep.

mod apply;
mod down;
mod launch;
mod look;
mod members;
mod notices;
mod outlook;
mod plan;
mod post;
mod retry;
mod scale;
#[cfg(test)]
mod simulation;
mod sizing;
mod status;
mod stop;
mod tend;
mod workers;

pub use plan::WorkersPlan;
pub use tend::PoolCache;

use super::Managed;
use crate::base::error::{Error, Kind, Result};
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::script::layout;
use crate::script::protocol::pool::SizeFile;
use crate::store::{LaunchRecord, OF_SWEEP, PoolLink, PoolVersion, RunRecord, Store};

pub struct Pool {
    pub name: String,
    pub home: String,
    /// The launches of its workers, oldest first. Never empty.
    versions: Vec<LaunchRecord>,
    /// A copy of what the newest of those stores as its version.
    version: PoolVersion,
}

impl Pool {
    /// `None` if its workers were cleaned, or have not been found on their site yet.
    pub fn load(store: &Store, home: &str) -> Result<Option<Self>> {
        let versions = store.pool_versions(home)?;
        let Some(PoolLink { name, version: Some(version), .. }) =
            versions.last().and_then(|own| own.pool.clone())
        else {
            return Ok(None);
        };
        let name = match name {
            Some(name) => name,
            None => {
                let first = store.pool_launches(home)?.first().map_or(0, |(first, _)| *first);
                format!("{OF_SWEEP}{first}")
            }
        };
        Ok(Some(Self { name, home: home.into(), versions, version }))
    }

    pub fn of(store: &Store, launch: &LaunchRecord) -> Result<Option<Self>> {
        launch.pool.as_ref().map_or(Ok(None), |link| Self::load(store, &link.home))
    }

    fn newest(&self) -> &LaunchRecord {
        &self.versions[self.versions.len() - 1]
    }

    fn version(&self) -> &PoolVersion {
        &self.version
    }

    fn change_version(&mut self, change: impl FnOnce(&mut PoolVersion)) {
        change(&mut self.version);
        let link = self.versions.last_mut().and_then(|newest| newest.pool.as_mut());
        link.into_iter().for_each(|link| link.version = Some(self.version.clone()));
    }

    /// What users and scripts know a worker by. No two of a pool have the same.
    pub fn number_of(&self, worker: &RunRecord) -> u32 {
        let launch = self.versions.iter().find(|launch| launch.id == worker.launch);
        launch.map_or(0, |launch| launch.first + worker.member())
    }

    pub fn worker(&self, store: &Store, number: u32) -> Result<Option<RunRecord>> {
        let Some(version) = self.versions.iter().rfind(|own| own.first <= number) else {
            return Ok(None);
        };
        let run =
            store.runs(&RunFilter::job(version.id.saturating_add(number - version.first)))?.pop();
        Ok(run.filter(|run| run.launch == version.id))
    }

    pub fn is_named(&self) -> bool {
        self.newest().pool.as_ref().is_some_and(|link| link.name.is_some())
    }

    /// Whether more jobs may come.
    pub fn is_open(&self) -> bool {
        self.is_named() && !self.version().is_down
    }

    fn dir(&self, site: &str) -> String {
        layout::pool(&self.newest().target(site).root, &self.home)
    }

    /// The workers of every version.
    pub fn workers(&self) -> RunFilter {
        let ids = self.versions.iter().flat_map(|launch| RunFilter::launch(launch).ids);
        RunFilter { ids: ids.collect(), ..RunFilter::default() }
    }

    /// The jobs that were given to it.
    fn members(&self) -> RunFilter {
        RunFilter { pool: Some(self.home.clone()), ..crate::api::every(&[]) }
    }

    /// The launches that have members which have not ended.
    fn busy_launches(&self, store: &Store, among: RunFilter) -> Result<Vec<u32>> {
        let members = among.unfinished().of_kinds(&[crate::model::filter::RunKind::Member]);
        let mut all = store.pools_of(&members)?;
        all.retain(|(home, _)| *home == self.home);
        Ok(all.into_iter().map(|(_, launch)| launch).collect())
    }

    /// Whether any of its workers or members has not ended.
    pub fn is_busy(&self, store: &Store) -> Result<bool> {
        Ok(store
            .pools_of(&RunFilter::default().unfinished())?
            .iter()
            .any(|(home, _)| *home == self.home))
    }

    /// What the newest version's workers are to go by.
    fn size_file(&self) -> SizeFile {
        let (first, version) = (self.newest().first, self.version());
        let lowest = |count| Vec::from_iter(first..first + if version.is_down { 0 } else { count });
        let size = version.size;
        SizeFile { idle: size.down_delay, kept: lowest(size.least), allowed: lowest(size.most) }
    }
}

impl Managed {
    /// The named pools that are open or still ending, and the pools of the sweeps that have not ended.
    fn current_pools(&self) -> Result<Vec<Pool>> {
        let store = &self.services.store;
        let busy = store.pools_of(&RunFilter::default().unfinished())?;
        let mut homes = indexmap::IndexSet::<_>::from_iter(store.named_pools()?);
        homes.extend(busy.iter().map(|(home, _)| home.clone()));
        let mut pools = Vec::new();
        for home in homes {
            let is_current =
                |pool: &Pool| pool.is_open() || busy.iter().any(|(own, _)| *own == home);
            pools.extend(Pool::load(store, &home)?.filter(is_current));
        }
        Ok(pools)
    }

    /// The newest pool of that name, even if it is over.
    fn find_pool(&self, name: &str) -> Result<Option<Pool>> {
        let store = &self.services.store;
        if let Some(id) = name.strip_prefix(OF_SWEEP).and_then(|id| id.parse().ok()) {
            let Some(run) = store.runs(&RunFilter::job(id))?.pop() else { return Ok(None) };
            return Pool::of(store, &store.launch(run.launch)?);
        }
        let mut pools = Vec::new();
        for home in store.named_pools()? {
            pools.extend(Pool::load(store, &home)?.filter(|pool| pool.name == name));
        }
        Ok(pools.into_iter().max_by_key(Pool::is_open))
    }

    pub fn pool_worker(&self, name: &str, number: u32) -> Result<RunRecord> {
        self.pool_named(name, false)?.worker(&self.services.store, number)?.ok_or_else(|| {
            Error::new(format!("{name} has no worker {number}"))
                .kind(Kind::NoSuchJob)
                .hint("`tow jobs pool status` lists its workers")
        })
    }

    /// The newest pool of that name, or else an error. With `open`, it must take jobs.
    fn pool_named(&self, name: &str, open: bool) -> Result<Pool> {
        if let Some(pool) = self.find_pool(name)?.filter(|pool| !open || pool.is_open()) {
            return Ok(pool);
        }
        let pools = self.current_pools()?;
        let names = pools.iter().filter(|pool| pool.is_open()).map(|pool| pool.name.as_str());
        Err(Error::new(format!("there is no pool `{name}`{}", text::did_you_mean(name, names)))
            .kind(Kind::NoSuchJob)
            .hint("`tow jobs pool status` lists them, and `tow jobs pool apply` makes one"))
    }
}
