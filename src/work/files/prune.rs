//! `sync --delete`: removes the files that this computer sent and no longer has.
//!
//! Only a file with a receipt can go, and only while it looks as it did on arrival. Any other is a job's own.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::survey::{STAT, path_list};
use super::tree::is_in_git_dir;
use super::{Sources, Target};
use crate::api::FileAction;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::{assign, quote};
use crate::base::text;
use crate::store::Store;

/// By path below the target's directory, how each looked on arrival.
type Gone = BTreeMap<Vec<u8>, String>;

impl Target<'_> {
    pub async fn prune(&self, sources: &Sources, store: &Store, caller: &Caller) -> Result<()> {
        let gone = self.gone(sources, store)?;
        let outcomes = self.remove(&gone, false, caller).await?;
        // What stays is a job's own from now on.
        store.forget_sent(self.id, &Vec::from_iter(gone.into_keys()))?;
        let which = |action: FileAction| {
            let mut paths = outcomes.iter().filter(|(_, own)| **own == action);
            let first = self.shown(paths.next()?.0);
            Some(text::and_more(first, 1 + paths.count()))
        };
        which(FileAction::Delete).inspect(|which| caller.note(format!("Deleted {which}.")));
        caller.warn_all(
            which(FileAction::Keep)
                .map(|which| format!("not deleted, since a job has changed or moved it: {which}")),
        );
        Ok(())
    }

    /// What was sent from these sources and is not in them any more. A file that is only ignored is still there.
    pub(super) fn gone(&self, sources: &Sources, store: &Store) -> Result<Gone> {
        let (mut tops, mut present) = (Vec::new(), HashSet::new());
        for tree in &sources.trees {
            let top = PathBuf::from(self.locate(&tree.destination).0);
            present.extend(tree.items.iter().map(|item| top.join(&item.path)));
            tops.push((top, &tree.root));
        }
        let is_missing = |local: PathBuf| {
            local
                .symlink_metadata()
                .is_err_and(|own| matches!(own.kind(), NotFound | NotADirectory))
        };
        let is_gone = |path: &Path| {
            let locals =
                tops.iter().filter_map(|(top, root)| Some(root.join(path.strip_prefix(top).ok()?)));
            let mut locals = locals.peekable();
            // A job's commits may need objects that git has dropped here.
            !present.contains(path)
                && !is_in_git_dir(path)
                && locals.peek().is_some()
                && locals.all(is_missing)
        };
        let sent = store.manifest(self.id)?.into_iter();
        let gone = sent.filter(|(path, _)| is_gone(Path::new(OsStr::from_bytes(path))));
        Ok(gone.map(|(path, receipt)| (path, receipt.there)).collect())
    }

    /// Says of each file that the cluster has whether it is deleted, or kept on some node.
    pub(super) async fn remove(
        &self,
        gone: &Gone,
        dry_run: bool,
        caller: &Caller,
    ) -> Result<BTreeMap<PathBuf, FileAction>> {
        let mut outcomes = BTreeMap::new();
        if gone.is_empty() {
            return Ok(outcomes);
        }
        let script = format!(
            "{}look() (\n{STAT}\n)\n{}cd {} && prune",
            assign("dry_run", if dry_run { "1" } else { "" }),
            include_str!("prune.sh"),
            quote(self.dir)
        );
        let input = path_list(gone.iter().rev().flat_map(|(path, stamp)| [stamp.as_bytes(), path]));
        let output = self.site.pool.feed_bytes(caller, &script, input).await?.or(|| {
            Error::new(format!("cannot delete files in {} on {}", self.dir, self.site.name))
                .hint("check their permissions, and sync again")
        })?;
        for record in output.bytes("").split(|byte| *byte == 0) {
            let known = |prefix: &[u8]| {
                let path = record.strip_prefix(prefix).filter(|path| gone.contains_key(*path))?;
                Some(PathBuf::from(OsStr::from_bytes(path)))
            };
            if let Some(path) = known(b"keep ") {
                outcomes.insert(path, FileAction::Keep);
            } else if let Some(path) = known(b"delete ") {
                outcomes.entry(path).or_insert(FileAction::Delete);
            }
        }
        Ok(outcomes)
    }
}
