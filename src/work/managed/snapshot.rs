//! The user's files as they were at a launch, sent once for all the jobs and launches that share them.
//!
//! A snapshot's name is a hash of the local files and a random suffix. It is reused only while it is
//! unchanged. Otherwise a new one is made beside it, since running jobs may still read the old.

use super::Managed;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::paths::random_hex;
use crate::base::shell;
use crate::base::shell::quote;
use crate::model::plan::Candidate;
use crate::model::task::{Task, Workdir};
use crate::script::layout;
use crate::site::Site;
use crate::work::files::{Sources, Synced, Target, path_list};
use crate::work::placement::Choice;

const FUNCTIONS: &str = include_str!("snapshot.sh");

/// The hash that a snapshot's name starts with, by which it is claimed.
pub fn family(name: &str) -> &str {
    name.get(..20).unwrap_or(name)
}

/// A name that no site has yet.
pub fn fresh_name(family: &str) -> String {
    format!("{family}{}", random_hex(8))
}

/// Where a snapshot's files go, before it has a name and so a directory.
pub fn target(site: &Site, in_container: bool, real_home: bool) -> Target<'_> {
    Target { site, id: "", dir: "", in_container, real_home, stores: "", is_store: false }
}

pub fn target_of(choice: &Choice) -> Target<'_> {
    let Candidate { placement, scope, .. } = &choice.candidate;
    target(&choice.site, placement.image.is_some(), scope.real_home == Some(true))
}

impl Managed {
    /// Sends the files, unless the site has them. Returns the name of the snapshot, which appears
    /// whole or not at all.
    pub(super) async fn snapshot(
        &self,
        place: Target<'_>,
        root: &str,
        task: &Task,
        sources: Sources,
        caller: &Caller,
    ) -> Result<(String, Synced)> {
        let _turn = self.uploading.lock().await;
        place.check(task, &sources, caller).await?;
        let (site, family) = (place.site, sources.snapshot_name(place.in_container));
        let outside = shell::join(place.cached_paths(&sources));
        let stem = layout::snapshot(root, &family);
        let find = format!("{FUNCTIONS}find_snapshot {} {outside}", quote(&stem));
        let found = site.pool.run(caller, &find, crate::base::timing::TRANSFER).await?.text("");
        let found = found.trim();
        if found.starts_with(&family) && found.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok((found.into(), place.foresee(&sources)));
        }
        let name = fresh_name(&family);
        let done = layout::snapshot(root, &name);
        let fresh = format!("{done}.part");
        let place = Target { id: &fresh, dir: &fresh, ..place };
        let is_empty = sources.is_empty();
        let synced = place.sync(task, sources, &self.services, caller).await;
        let synced = synced.and_then(|synced| Ok((synced, self.services.store.manifest(&fresh)?)));
        self.services.store.remove_allocation(&fresh)?;
        let (from, to) = (quote(&fresh), quote(&done));
        let (synced, sent) = match synced {
            Ok(both) => both,
            Err(error) => {
                let _ = site.run(caller, &format!("remove_tree {from}")).await;
                return Err(error);
            }
        };
        // Only a snapshot of no files has no directory yet.
        let make = if is_empty { place.make_directory() } else { ":".into() };
        let cloned = if matches!(task.workdir, Some(Workdir::Git { .. })) { "cloned" } else { "" };
        let finish = format!(
            "{FUNCTIONS}{{ {make} && seal_snapshot {from} {outside} && is_complete {from} {cloned} && mv -T {from} {to}; }} || {{ remove_tree {from}; exit 1; }}"
        );
        let paths = path_list(sent.keys().map(|path| &path[..]));
        let finished = site.pool.feed_bytes(caller, &finish, paths).await?;
        if finished.has("vanished") {
            return Err(place.vanished());
        }
        finished.or(|| site.unwritable(&done))?;
        Ok((name, synced))
    }
}
