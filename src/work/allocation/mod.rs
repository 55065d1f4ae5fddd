//! Allocations: named, held sets of nodes, and the jobs inside them.
//!
//! Each has one `owner`, a task that alone changes its `state`, by the pure transitions of `lifecycle`, `step` and
//! `jobs`. Commands send it what they want through a `handle`, and wait for the state to show it.

mod acquire;
mod adopt;
mod attach;
mod calls;
mod cancel;
mod down;
mod fallback;
mod files;
mod forward;
mod gather;
mod handle;
mod hooks;
mod jobs;
mod launch;
mod lifecycle;
mod lifetime;
mod link;
mod logs;
mod owner;
mod pending;
mod profile;
mod racing;
mod remote;
mod reuse;
mod schedule;
#[cfg(test)]
mod simulation;
mod state;
mod step;
mod storage;
mod submit;
mod wait;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use adopt::FIND_ALLOCATIONS;
pub use handle::Allocation;
pub use state::State;
use wildmatch::WildMatch;

use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Kind, Result};
use crate::base::timing::Now;
use crate::base::{locked, text};
use crate::store::{AllocationRecord, Phase};
use crate::work::services::Services;

type Turn = tokio::sync::OwnedMutexGuard<()>;

pub struct Allocations {
    pub services: Arc<Services>,
    /// Oldest first. Those that `down` has finished with are dropped when next seen.
    current: Mutex<Vec<Arc<Allocation>>>,
    names: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Allocations {
    /// Loads the stored allocations and starts their owners.
    pub async fn resume(services: Arc<Services>, origin: &Arc<Origin>) -> Result<Arc<Self>> {
        let records = services.store.current_allocations()?.into_iter();
        let current = records
            .map(|record| Allocation::load(&services, record, origin.clone()))
            .collect::<Result<_>>()?;
        let this =
            Arc::new(Self { services, current: Mutex::new(current), names: Mutex::default() });
        for allocation in this.all() {
            this.resume_launch(&allocation);
            allocation.resume_forwards().await;
        }
        this.resume_races(&Caller::background(origin.clone()))?;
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

    /// Gives the record to its name's owner by `change`, and starts one if the name is free. Needs the name's turn.
    async fn install<T: Send + 'static>(
        &self,
        record: AllocationRecord,
        caller: &Caller,
        change: impl FnOnce(&mut State, AllocationRecord, Now) -> T + Send + 'static,
    ) -> Result<(Arc<Allocation>, T)> {
        let load_blank = || {
            let (id, name) = (record.id.clone(), record.name.clone());
            let phase = Phase::Ended { why: String::new(), details: Vec::new() };
            let blank = AllocationRecord { id, name, phase, ..AllocationRecord::default() };
            Allocation::load(&self.services, blank, Arc::default())
        };
        let allocation = self.current(&record.name).map_or_else(load_blank, Ok)?;
        allocation.take_origin(caller);
        let value = allocation.intend(|state, now| Ok(change(state, record, now))).await?;
        let mut current = locked(&self.current);
        current.retain(|other| !Arc::ptr_eq(other, &allocation));
        current.push(allocation.clone());
        Ok((allocation, value))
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

    /// Commands that give a name nodes or take them away queue here, so that one runs at a time.
    async fn take_turn(&self, name: &str) -> Turn {
        let lock = locked(&self.names).entry(name.into()).or_default().clone();
        lock.lock_owned().await
    }
}
