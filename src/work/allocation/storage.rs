//! A launch's stores and buckets, on nodes that are already held.

use super::{Allocation, Allocations, State};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::model::task::{Mode, StorageMount, Task};
use crate::store::AllocationRecord;
use crate::work::files::{Sources, Target};
use crate::work::placement::STORE_IS;

/// Refuses what only new nodes could mount.
pub(super) fn check_mounts(record: &AllocationRecord, task: &Task) -> Result<()> {
    let (mounts, name) = (&record.blueprint.mounts, &record.name);
    // A store on the host is only a link. An allocation of the first release does not know where stores are.
    let takes_links = record.placement.image.is_none() && !mounts.stores.is_empty();
    let can_add = |own: &StorageMount| {
        let in_bucket = mounts
            .find(&own.destination.to_string(), "")
            .is_some_and(|(old, _)| old.url().is_some());
        takes_links && own.store().is_some() && !in_bucket
    };
    let new = task.storage().into_iter().find(|own| !mounts.all.contains(own) && !can_add(own));
    let mut copies =
        task.mounts.iter().filter(|own| own.mode == Mode::Copy).map(|own| &own.destination);
    let hidden = copies.find(|path| mounts.find(path, "").is_some()).cloned();
    match new.map(|own| own.destination.to_string()).or(hidden) {
        Some(path) => Err(Error::new(format!(
            "{path} cannot be mounted on nodes that {name} already holds"
        ))
        .hint(format!(
            "run `tow stop {name}` and launch again, which keeps its files; or use another name"
        ))),
        None => Ok(()),
    }
}

impl Allocations {
    /// Readies the task's stores, and has every later job on the host find them.
    pub(super) async fn add_storage(
        &self,
        to: &Allocation,
        task: &Task,
        sources: &mut Sources,
        caller: &Caller,
    ) -> Result<()> {
        let (record, new) = (to.record(), task.storage());
        if task.stores().is_empty() {
            return Ok(());
        } else if record.blueprint.mounts.stores.is_empty() {
            caller
                .warn(format!("an older tow launched {}, so a copy's `name` is ignored", to.name));
            sources.forget_stores();
            return Ok(());
        }
        task.stores()
            .iter()
            .for_each(|name| caller.note(format!("The store {name} is {STORE_IS}.")));
        let site = to.reach(caller).await?;
        let target = Target::of(&site, &record);
        target.check(task, sources, caller).await?;
        caller
            .unless_gone(target.prepare_storage(task, sources, false, &self.services, caller))
            .await?;
        let add = move |state: &mut State, _| {
            let all = &mut state.record.blueprint.mounts.all;
            all.retain(|old| new.iter().all(|own| own.destination != old.destination));
            all.extend(new);
        };
        to.note(add).await;
        Ok(())
    }
}
