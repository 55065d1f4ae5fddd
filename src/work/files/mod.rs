//! Brings a task's files to the cluster: once, through the login node, and only what changed.

mod archive;
mod beside;
mod download;
mod fetch;
mod git_refs;
mod listing;
mod pack;
mod preview;
mod prune;
mod remarks;
mod resume;
mod scan;
mod small;
mod staging;
mod stores;
mod survey;
mod tree;
mod upload;

use std::path::Path;

pub use beside::write_beside;
pub use download::{Fetched, Source, download, download_many};
pub use fetch::bucket_tools;
pub use scan::Sources;
pub use small::{SmallFile, Unread, read_small};
pub use stores::store_id;
pub use survey::path_list;
pub use upload::MAX_NEW_PATHS;

use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::model::task::{Assignment, Destination, StorageMount, Task};
use crate::script::Placed;
use crate::script::layout;
use crate::site::Site;
use crate::store::AllocationRecord;
use crate::work::services::Services;

/// The allocation or snapshot that files go to.
pub struct Target<'a> {
    pub site: &'a Site,
    /// The key of the target's sent files in the database.
    pub id: &'a str,
    /// The target's directory on the cluster. If it is empty, paths are relative.
    pub dir: &'a str,
    pub in_container: bool,
    pub real_home: bool,
    /// The site's directory of stores.
    pub stores: &'a str,
    /// Whether `dir` is a store's, which has only a home.
    pub is_store: bool,
}

/// What a job needs to know of its files.
#[derive(Default)]
pub struct Synced {
    pub placed: Vec<Placed>,
    pub new_paths: Vec<String>,
    pub git_commit: Option<String>,
    pub variables: Vec<Assignment>,
}

/// A script that prints each of these paths that a job on the host could not fill or mount. Empty if none is absolute.
pub fn find_unwritable<'a>(
    copies: impl Iterator<Item = &'a Destination>,
    storage: &'a [StorageMount],
) -> String {
    let all = copies
        .map(|path| ("copy", path))
        .chain(storage.iter().map(|own| ("link", &own.destination)));
    let outside = all.filter(|(_, path)| matches!(path, Destination::Root(_)));
    let calls: String = outside
        .map(|(how, path)| format!("check_path {how} {}\n", quote(&path.to_string())))
        .collect();
    if calls.is_empty() { calls } else { include_str!("paths.sh").to_string() + &calls }
}

impl<'a> Target<'a> {
    pub fn of(site: &'a Site, record: &'a AllocationRecord) -> Self {
        Self {
            site,
            id: &record.id,
            dir: &record.dir,
            in_container: record.placement.image.is_some(),
            real_home: record.real_home,
            stores: &record.blueprint.mounts.stores,
            is_store: false,
        }
    }

    /// Where a destination's files are kept, below `dir`; and the path at which each node must
    /// show them, if that is another.
    fn locate(&self, destination: &Destination) -> (String, Option<String>) {
        let join =
            |base: &str, path: &str| format!("{base}/{path}").trim_end_matches('/').to_string();
        match destination {
            Destination::Workdir(path) | Destination::Home(path) if self.is_store => {
                (join(layout::STORE_FILES, path), None)
            }
            Destination::Workdir(path) => (join(layout::WORKDIR, path), None),
            Destination::Home(path) if self.in_container => {
                (join("mounts/root", path), Some(join("/root", path)))
            }
            Destination::Home(path) => (join("home", path), None),
            Destination::Root(path) => (join("mounts", path), Some(format!("/{path}"))),
        }
    }

    /// A path below `dir` as a job names it.
    fn shown(&self, kept: &Path) -> String {
        let tops = [(layout::WORKDIR, ""), ("home", "~/"), ("mounts", "/")];
        let shown = |(top, name)| Some(format!("{name}{}", kept.strip_prefix(top).ok()?.display()));
        tops.into_iter().find_map(shown).unwrap_or_else(|| kept.display().to_string())
    }

    /// The destinations that lead out of `dir`, through its link to the user's real cache.
    pub fn cached_paths(&self, sources: &Sources) -> Vec<String> {
        let kept = sources.destinations().map(|destination| self.locate(destination).0);
        kept.filter(|path| Path::new(path).starts_with("home/.cache")).collect()
    }

    /// Towline's directory on the site, of which `dir` is two levels down.
    fn root(&self) -> &str {
        self.dir.rsplitn(3, '/').last().unwrap_or_default()
    }

    /// A command that makes its directory, for the user alone.
    pub fn make_directory(&self) -> String {
        let top = self.locate(&Destination::Workdir(String::new())).0;
        format!("(umask 077 && mkdir -p {}/{top})", quote(self.dir))
    }

    pub fn vanished(&self) -> Error {
        Error::new(format!("files vanished from {} as they arrived", self.site.name))
            .hint("a purge may be running there; run the command again")
    }

    /// Refuses destinations that cannot work here, and sources that the site has no tool for.
    pub async fn check(&self, task: &Task, sources: &Sources, caller: &Caller) -> Result<()> {
        let storage = task.storage();
        let mut all = sources.destinations().chain(storage.iter().map(|own| &own.destination));
        let in_real_home = |path: &&Destination| {
            self.real_home && !self.in_container && matches!(path, Destination::Home(_))
        };
        if let Some(path) = all.find(in_real_home) {
            return Err(Error::new(format!(
                "file_mounts {path} would write over files in your real home"
            ))
            .hint(
                "use a relative destination, which lands in the workdir, or set `home: private`",
            ));
        }
        let script = find_unwritable(sources.destinations(), &storage);
        if !self.in_container && !script.is_empty() {
            let paths = self.site.run(caller, &script).await?.text("");
            if !paths.is_empty() {
                return Err(Error::new(format!("file_mounts cannot be written on {} without root", self.site.name))
                    .details(paths.lines())
                    .hint("use a path under ~/ or /tmp/, or a relative one. On new nodes, it would run in a container, where any path works"));
            }
        }
        fetch::check_tools(sources, self.site, caller).await
    }

    /// What is known of the files without sending them.
    pub fn foresee(&self, sources: &Sources) -> Synced {
        let placed = sources.destinations().filter_map(|destination| {
            let (kept, shown_at) = self.locate(destination);
            Some(Placed {
                kept_at: Path::new(self.dir).join(kept).display().to_string(),
                shown_at: shown_at?,
            })
        });
        let mut synced = Synced {
            placed: placed.collect(),
            git_commit: sources.git_commit.clone(),
            ..Synced::default()
        };
        // A mount inside another must find the outer one in place.
        synced.placed.sort_by_key(|mount| mount.shown_at.len());
        synced.placed.dedup();
        synced
    }

    pub async fn sync(
        &self,
        task: &Task,
        sources: Sources,
        services: &Services,
        caller: &Caller,
    ) -> Result<Synced> {
        let mut synced = self.foresee(&sources);
        if let Some(git) = &sources.git {
            fetch::clone(git, self, caller, &mut synced).await?;
        }
        for (destination, url) in &sources.buckets {
            fetch::copy(url, destination, task, self, caller).await?;
        }
        synced.new_paths = upload::upload(sources.trees, self, services, caller).await?;
        for (destination, name) in &sources.store_copies {
            self.copy_store(name, destination, caller).await?;
        }
        Ok(synced)
    }
}
