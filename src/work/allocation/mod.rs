//! Allocations: named, held sets of nodes, and the jobs inside them.
//!
//! Each has one watcher, which alone asks Slurm about it and keeps its link. Commands record what
//! they want, wake the watcher, and wait for the state to show it.

mod acquire;
mod adopt;
mod attach;
mod cancel;
mod down;
mod ending;
mod fallback;
mod files;
mod forward;
mod gather;
mod handle;
mod launch;
mod lifetime;
mod link;
mod logs;
mod resume;
mod reuse;
mod state;
mod submit;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use adopt::FIND_ALLOCATIONS;
pub use handle::Allocation;
pub use state::State;
use wildmatch::WildMatch;

use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Kind, Result};
use crate::base::{locked, text};
use crate::store::AllocationRecord;
use crate::work::services::Services;

pub struct Allocations {
    pub services: Arc<Services>,
    /// Oldest first. Those that `down` has finished with are dropped when next seen.
    current: Mutex<Vec<Arc<Allocation>>>,
    names: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Allocations {
    /// Loads the stored allocations and starts their watchers.
    pub fn resume(services: Arc<Services>, origin: &Arc<Origin>) -> Result<Arc<Self>> {
        let records = services.store.current_allocations()?.into_iter();
        let current = records
            .map(|record| Allocation::load(&services, record, origin.clone()))
            .collect::<Result<_>>()?;
        let this =
            Arc::new(Self { services, current: Mutex::new(current), names: Mutex::default() });
        for allocation in this.all() {
            this.resume_launch(&allocation);
            watch::start(&allocation);
            if !allocation.record().has_ended() {
                allocation.resume_forwards();
            }
        }
        Ok(this)
    }

    pub fn all(&self) -> Vec<Arc<Allocation>> {
        let mut current = locked(&self.current);
        current.retain(|allocation| !allocation.state().record.is_done());
        current.clone()
    }

    fn current(&self, name: &str) -> Option<Arc<Allocation>> {
        self.all().into_iter().find(|allocation| allocation.name == name)
    }

    fn with_id(&self, id: &str) -> Option<Arc<Allocation>> {
        self.all().into_iter().find(|allocation| allocation.state().record.id == id)
    }

    /// Stores the record, and makes a handle for it in place of any with the same id. Needs the name's lock.
    fn install(&self, record: AllocationRecord, caller: &Caller) -> Result<Arc<Allocation>> {
        let mut current = locked(&self.current);
        let old = current.iter().position(|other| other.state().record.id == record.id);
        old.into_iter().for_each(|index| current[index].retire());
        let installed = self
            .services
            .store
            .save_allocation(&record)
            .and_then(|()| Allocation::load(&self.services, record, caller.origin.clone()));
        match &installed {
            Ok(allocation) => {
                old.map(|index| current.remove(index));
                current.push(allocation.clone());
            }
            Err(_) => {
                old.into_iter().for_each(|index| current[index].set(|state| state.retired = false))
            }
        }
        installed
    }

    /// The allocation of that name; after `down`, the last one that had it.
    pub fn named(&self, name: &str) -> Result<Arc<Allocation>> {
        if let Some(allocation) = self.current(name) {
            return Ok(allocation);
        }
        match self.services.store.latest_allocation(name)? {
            Some(record) => Allocation::load(&self.services, record, Arc::default()),
            None => {
                let all = self.all();
                let near =
                    text::did_you_mean(name, all.iter().map(|allocation| allocation.name.as_str()));
                Err(Error::new(format!("there is no allocation named `{name}`{near}"))
                    .kind(Kind::NoSuchAllocation)
                    .hint("`tow status` lists yours, and `tow launch -c NAME` makes one"))
            }
        }
    }

    /// Does `work` with the allocation of that name. If its launch goes on to another place meanwhile, nothing
    /// has run, and the work is done again there.
    pub async fn across_moves<T, F: Future<Output = Result<T>>>(
        &self,
        name: &str,
        caller: &Caller,
        work: impl Fn(Arc<Allocation>) -> F,
    ) -> Result<(Arc<Allocation>, T)> {
        loop {
            let allocation = self.named(name)?;
            let outcome = work(allocation.clone()).await;
            if allocation.state().is_moving() {
                let has_settled =
                    |state: &State| (state.retired || !state.is_moving()).then_some(());
                allocation.until(caller, handle::Outage::SitOut, has_settled).await?;
                drop(self.lock_name(name).await);
                if self.current(name).is_some_and(|now| !Arc::ptr_eq(&now, &allocation)) {
                    continue;
                }
            }
            return outcome.map(|value| (allocation, value));
        }
    }

    /// Waits until its nodes take jobs.
    pub async fn ready(&self, name: &str, caller: &Caller) -> Result<Arc<Allocation>> {
        let waiting = self
            .across_moves(name, caller, |own| async move { own.wait_until_ready(caller).await });
        waiting.await.map(|(allocation, ())| allocation)
    }

    /// Those that the names or globs match, each once.
    pub fn select(&self, patterns: &[String]) -> Result<Vec<Arc<Allocation>>> {
        let mut chosen = indexmap::IndexMap::new();
        for pattern in patterns {
            let mut found = self.all();
            found.retain(|allocation| WildMatch::new(pattern).matches(&allocation.name));
            if found.is_empty() {
                found.push(self.named(pattern)?);
            }
            chosen
                .extend(found.into_iter().map(|allocation| (allocation.name.clone(), allocation)));
        }
        Ok(chosen.into_values().collect())
    }

    /// With no names, all.
    pub fn select_or_all(&self, patterns: &[String]) -> Result<Vec<Arc<Allocation>>> {
        if patterns.is_empty() { Ok(self.all()) } else { self.select(patterns) }
    }

    /// Brings the Hosts for ssh up to date. `include` also has the user's own file read them.
    pub fn publish_hosts(&self, caller: &Caller, include: bool) -> Result<()> {
        let hosts =
            crate::ssh::hosts::Hosts { paths: &self.services.paths, origin: &caller.origin };
        let _turn = locked(&self.names);
        let sized = |allocation: &Arc<Allocation>| {
            (allocation.name.clone(), allocation.state().record.placement.nodes)
        };
        hosts.write(&self.all().iter().map(sized).collect::<Vec<_>>())?;
        if include {
            hosts.include()?.into_iter().for_each(|done| caller.note(done));
        }
        Ok(())
    }

    /// Keeps two commands from launching or releasing one name at once.
    async fn lock_name(&self, name: &str) -> tokio::sync::OwnedMutexGuard<()> {
        let lock = locked(&self.names).entry(name.into()).or_default().clone();
        lock.lock_owned().await
    }
}
