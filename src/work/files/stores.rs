//! Readies a task's named stores and buckets, before its nodes are asked for.

use super::{Sources, Target, fetch, upload};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::task::{Destination, Storage, Task};
use crate::script::layout;
use crate::work::services::Services;

/// The key of a store's sent files in the database.
pub fn store_id(site: &str, stores: &str, name: &str) -> String {
    format!("{site}:{stores}/{name}")
}

impl Target<'_> {
    /// Makes each store and sends it its local files. With `probes`, also refuses a bucket that rclone cannot list.
    pub async fn prepare_storage(
        &self,
        task: &Task,
        sources: &Sources,
        probes: bool,
        services: &Services,
        caller: &Caller,
    ) -> Result<()> {
        let storage = task.storage();
        let parts = |store: &str| -> String {
            let below = storage.iter().filter_map(|mount| match &mount.storage {
                Storage::Store { name, below } if name == store => {
                    Some(layout::in_store(self.stores, name, below))
                }
                _ => None,
            });
            below.map(|path| format!(" && mkdir -p {}", quote(&path))).collect()
        };
        for name in task.stores() {
            let dir = format!("{}/{name}", self.stores);
            let id = store_id(&self.site.name, self.stores, name);
            let store = Target { id: &id, dir: &dir, is_store: true, ..*self };
            self.site
                .run(caller, &(store.make_directory() + &parts(name)))
                .await?
                .or(|| self.site.unwritable(&dir))?;
            let trees = sources.store_files.iter().filter(|(own, _)| own == name);
            upload::upload(trees.map(|(_, tree)| tree.clone()).collect(), &store, services, caller)
                .await?;
        }
        for url in storage.iter().filter_map(|mount| mount.url()).filter(|_| probes) {
            fetch::probe(url, task, self.site, caller).await?;
        }
        Ok(())
    }

    /// A file that is newer at the destination stays.
    pub(super) async fn copy_store(
        &self,
        name: &str,
        destination: &Destination,
        caller: &Caller,
    ) -> Result<()> {
        let copy = format!(
            "mkdir -p \"$to\" && cp -Rpu --reflink=auto {}/. \"$to\"",
            quote(&layout::in_store(self.stores, name, ""))
        );
        let script = fetch::for_each_copy(self, destination, &copy);
        let failed = || {
            Error::new(format!("cannot copy the store {name}"))
                .hint("check your quota, or mount it with `mode: MOUNT`")
        };
        self.site.pool.run(caller, &script, timing::TRANSFER).await?.or(failed).map(drop)
    }
}
