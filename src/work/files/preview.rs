//! `sync --dryrun`: takes the same looks as a sync, and changes nothing.

use std::collections::BTreeMap;

use super::survey::{RemoteFile, survey};
use super::{Sources, Target};
use crate::api::{FileAction, FileChange};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::store::Store;

impl Target<'_> {
    /// In the order of their paths. A directory is listed only if it displaces something.
    pub async fn preview(
        &self,
        sources: Sources,
        delete: bool,
        store: &Store,
        caller: &Caller,
    ) -> Result<Vec<FileChange>> {
        let mut changes = BTreeMap::new();
        if delete {
            changes = self.remove(&self.gone(&sources, store)?, true, caller).await?;
        }
        for file in survey(sources.trees, true, store, self, caller).await? {
            let action = match file.there {
                RemoteFile::Nothing | RemoteFile::Older if file.item.is_dir => continue,
                RemoteFile::Nothing => FileAction::Add,
                RemoteFile::Older | RemoteFile::OwnFile => FileAction::Update,
                RemoteFile::Foreign => {
                    // What is below it is set aside with it.
                    changes.retain(|path, _| !path.starts_with(&file.remote));
                    FileAction::Replace
                }
            };
            changes.insert(file.remote, action);
        }
        let changes = changes.into_iter();
        Ok(changes.map(|(path, action)| FileChange { action, path: self.shown(&path) }).collect())
    }
}
