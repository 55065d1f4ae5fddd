//! What must not be deleted now. It is asked when listing, and again at the moment of deleting.

use std::collections::HashSet;

use tokio::sync::OwnedRwLockWriteGuard;

use super::list::{Item, Kind};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::model::filter::RunFilter;
use crate::model::task::Reference;
use crate::site::Site;
use crate::store::Store;
use crate::work::managed::{Pool, snapshot_family};
use crate::work::services::Services;

pub struct InUse {
    /// The parts of the directory of each of the user's jobs in Slurm.
    live: HashSet<String>,
    /// The keys of the images that allocations are starting with.
    images: Vec<String>,
    /// The snapshots of unfinished launches. A purge may have removed a launch's own list of them.
    snapshots: HashSet<String>,
}

impl InUse {
    pub async fn now(site: &Site, store: &Store, caller: &Caller) -> Result<Self> {
        let queue = site
            .answered(
                site.run(caller, "squeue --noheader --all --user=\"$UID\" --format=%Z").await?,
            )?
            .text("");
        let starting = store
            .current_allocations()?
            .into_iter()
            .filter(|record| !record.has_ended() && record.nodes.is_empty());
        let mut snapshots = HashSet::new();
        for id in store.launch_ids(&RunFilter::default().unfinished())? {
            let targets = store.launch(id)?.targets;
            snapshots.extend(targets.iter().flat_map(|target| target.snapshots()).cloned());
        }
        Ok(Self {
            live: queue.lines().flat_map(|dir| dir.split('/')).map(String::from).collect(),
            images: starting
                .filter_map(|record| {
                    Some(Reference::parse(record.placement.image.as_ref()?)?.key())
                })
                .collect(),
            snapshots,
        })
    }

    /// `None` if the item is in use. Otherwise no command of this daemon can use it while the result is held.
    pub fn claim(
        &self,
        item: &Item,
        services: &Services,
    ) -> Result<Option<OwnedRwLockWriteGuard<()>>> {
        if item.kind == Kind::Snapshot {
            return Ok(self.claim_snapshot(&item.file, services));
        }
        let (store, claim) = (&services.store, services.claims.for_deleting(&item.file));
        let is_busy = match item.kind {
            Kind::Image => self.images.iter().any(|key| item.file.starts_with(key)),
            Kind::Launch(id) => match store.launch(id) {
                Ok(launch) => !store.busy_sites(&RunFilter::launch(&launch))?.is_empty(),
                Err(_) => true,
            },
            Kind::Workers(id, _) => {
                match store.launch(id).and_then(|launch| Pool::of(store, &launch)) {
                    Ok(Some(pool)) => pool.is_open() || pool.is_busy(store)?,
                    _ => true,
                }
            }
            _ => store.allocation(&item.file)?.is_some_and(|record| !record.is_done()),
        };
        Ok(claim.filter(|_| !is_busy && !self.live.contains(&item.file)))
    }

    pub fn claim_snapshot(
        &self,
        name: &str,
        services: &Services,
    ) -> Option<OwnedRwLockWriteGuard<()>> {
        services
            .claims
            .for_deleting(snapshot_family(name))
            .filter(|_| !self.snapshots.contains(name))
    }
}
