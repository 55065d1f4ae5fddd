//! Lists what a task would send. It needs no cluster, so a wrong path is found first.

use std::path::{Path, PathBuf};

use super::tree::Tree;
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::{paths, spawn, text};
use crate::model::git;
use crate::model::task::{Destination, Mode, Mount, Source, StorageMount, Task, Workdir};
use crate::store::LocalSource;

#[derive(Clone, Default)]
pub struct Sources {
    /// Stands for the contents of a repository or bucket, which may be other ones next time.
    nonce: String,
    pub(super) trees: Vec<Tree>,
    pub(super) buckets: Vec<(Destination, String)>,
    /// Each destination that gets a copy of a store, with the store's name.
    pub(super) store_copies: Vec<(Destination, String)>,
    /// The local files that go into each named store. Their destinations are below `Destination::Home`.
    pub(super) store_files: Vec<(String, Tree)>,
    pub(super) git: Option<Git>,
    pub(super) git_commit: Option<String>,
}

#[derive(Clone)]
pub struct Git {
    pub url: String,
    pub reference: Option<String>,
}

impl Sources {
    /// `own_home` is Towline's directory, which holds keys and is never sent as part of another.
    pub async fn scan(task: &Task, caller: &Caller, own_home: &Path) -> Result<Self> {
        if task.workdir.is_none() && task.mounts.is_empty() {
            return Ok(Self::default());
        }
        let (task, caller, own_home) = (task.clone(), caller.clone(), own_home.to_owned());
        let scanning =
            tokio::task::spawn_blocking(move || Self::scan_blocking(&task, &caller, &own_home));
        scanning.await.context("the scan of local files failed")?
    }

    fn scan_blocking(task: &Task, caller: &Caller, own_home: &Path) -> Result<Self> {
        let mut sources = Self::default();
        match &task.workdir {
            Some(Workdir::Git { url, reference }) => {
                sources.git = Some(Git { url: url.clone(), reference: reference.clone() })
            }
            Some(Workdir::Local(path)) => {
                let top = Destination::Workdir(String::new());
                let tree = Tree::scan("workdir", path, top, caller, own_home)?;
                if !tree.root.is_dir() {
                    return Err(Error::new(format!("workdir {path} is not a directory"))
                        .hint("send one file with file_mounts"));
                }
                sources.git_commit = head_commit(&tree.root, caller)
                    .map(|hash| git::describe(&hash, has_changes(&tree.root, caller)));
                sources.trees.push(tree);
            }
            None => {}
        }
        for mount in &task.mounts {
            sources.add_mount(mount, caller, own_home)?;
        }
        sources.leave_out(&task.storage(), caller);
        if sources.git.is_some() || !sources.buckets.is_empty() || !sources.store_copies.is_empty()
        {
            sources.nonce = paths::random_hex(16);
        }
        Ok(sources)
    }

    fn add_mount(&mut self, mount: &Mount, caller: &Caller, own_home: &Path) -> Result<()> {
        let tree =
            |path: &str, to| Tree::scan("the file_mounts source", path, to, caller, own_home);
        let parse = |path: &str| Destination::parse(path).map_err(Error::new);
        let local = |below: &str| -> Result<Vec<Tree>> {
            match &mount.source {
                Source::None => Ok(Vec::new()),
                Source::One(path) => Ok(vec![tree(path, parse(below)?)?]),
                Source::Several(all) => {
                    let name = |path| Path::new(path).file_name().unwrap_or_default().display();
                    all.iter()
                        .map(|path| tree(path, parse(&format!("{below}/{}", name(path)))?))
                        .collect()
                }
            }
        };
        let (destination, is_copy) = (parse(&mount.destination)?, mount.mode == Mode::Copy);
        if let Some(url) = mount.url() {
            self.buckets.extend(is_copy.then(|| (destination, url.into())));
            return Ok(());
        } else if is_copy {
            self.trees.extend(local(&mount.destination)?);
        }
        let is_file =
            matches!(&mount.source, Source::One(path) if caller.origin.resolve(path).is_file());
        match (mount.store(), &mount.source) {
            (Some(name), Source::One(path)) if is_file => {
                let file = Path::new(path).file_name().unwrap_or_default().display();
                self.store_files
                    .extend(local(&format!("~/{file}"))?.into_iter().map(|own| (name.into(), own)));
            }
            (Some(name), _) => {
                self.store_files.extend(local("~")?.into_iter().map(|own| (name.into(), own)));
                self.store_copies.extend(is_copy.then(|| (destination, name.into())));
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// The local files that were sent before, as they are now.
    pub async fn again(
        roots: Vec<(Destination, PathBuf)>,
        caller: &Caller,
        own_home: &Path,
    ) -> Result<Self> {
        let (caller, own_home) = (caller.clone(), own_home.to_owned());
        let scanning = tokio::task::spawn_blocking(move || {
            let tree = |(to, root): (Destination, PathBuf)| {
                Tree::scan("the source", &root.to_string_lossy(), to, &caller, &own_home)
            };
            Ok(Self {
                trees: roots.into_iter().map(tree).collect::<Result<_>>()?,
                ..Self::default()
            })
        });
        scanning.await.context("the scan of local files failed")?
    }

    /// Adds the local files of `mounts`. Where both have a file, the one of `mounts` is sent.
    pub fn under(mut self, mounts: Self) -> Self {
        self.trees.extend(mounts.trees);
        self
    }

    pub fn goes_to(&self, destination: &Destination) -> bool {
        let is_workdir = *destination == Destination::Workdir(String::new());
        (is_workdir && self.git.is_some()) || self.destinations().any(|own| own == destination)
    }

    /// Leaves out what would be sent to where a store or a bucket is mounted. It would be hidden, or be written into that.
    pub fn leave_out(&mut self, storage: &[StorageMount], caller: &Caller) {
        for mount in storage {
            let (path, mut has_files) = (PathBuf::from(mount.destination.in_container()), false);
            for tree in &mut self.trees {
                let top = PathBuf::from(tree.destination.in_container());
                let covered =
                    tree.items.extract_if(.., |item| top.join(&item.path).starts_with(&path));
                has_files |= covered.filter(|item| !item.is_dir).count() > 0;
            }
            if has_files {
                caller.warn(format!(
                    "local files for {} are not sent, since a store or bucket is mounted there",
                    mount.destination
                ));
            }
        }
    }

    pub fn forget_stores(&mut self) {
        (self.store_copies, self.store_files) = (Vec::new(), Vec::new());
    }

    pub fn roots(&self) -> Vec<(Destination, PathBuf)> {
        let storable = self.trees.iter().filter(|tree| tree.root.to_str().is_some());
        storable.map(|tree| (tree.destination.clone(), tree.root.clone())).collect()
    }

    /// Where the local files come from, and how each source stands now.
    pub fn local(&self) -> Vec<LocalSource> {
        let storable = self.trees.iter().filter(|tree| tree.root.to_str().is_some());
        let describe = |tree: &Tree| LocalSource {
            destination: tree.destination.clone(),
            root: tree.root.clone(),
            fingerprint: tree.fingerprint(),
        };
        storable.map(describe).collect()
    }

    /// Leaves out the files that these file mounts would cover.
    pub fn leave_to_mounts(&mut self, mounts: &[LocalSource]) {
        for mount in mounts {
            let path = PathBuf::from(mount.destination.in_container());
            for tree in &mut self.trees {
                let top = PathBuf::from(tree.destination.in_container());
                tree.items.retain(|item| match top.join(&item.path).strip_prefix(&path) {
                    Ok(_) if item.is_dir => true,
                    Ok(below) if below.as_os_str().is_empty() => false,
                    Ok(below) => mount.root.join(below).symlink_metadata().is_err(),
                    Err(_) => true,
                });
            }
        }
    }

    /// Changes whenever a file does.
    pub fn fingerprint(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for item in self.trees.iter().flat_map(|tree| &tree.items) {
            hasher.update(item.path.as_os_str().as_encoded_bytes()).update(item.stamp.as_bytes());
        }
        hasher.finalize()
    }

    /// A hash of the files and their layout, so that equal uploads share one snapshot.
    pub fn snapshot_name(&self, in_container: bool) -> String {
        let roots = serde_json::json!(self.roots());
        let about = format!("{} {in_container} {} {roots}", self.fingerprint(), self.nonce);
        blake3::hash(about.as_bytes()).to_hex()[..20].into()
    }

    /// How many local files and directories go below a job's home, of which each job gets a copy.
    pub fn files_in_home(&self, in_container: bool) -> u64 {
        let count = |tree: &Tree| match &tree.destination {
            // A job has the workdir itself anyway.
            Destination::Workdir(path) if path.is_empty() => tree.items.len().saturating_sub(1),
            Destination::Workdir(_) => tree.items.len(),
            Destination::Home(_) if !in_container => tree.items.len(),
            Destination::Home(_) | Destination::Root(_) => 0,
        };
        self.trees.iter().map(count).sum::<usize>() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.git.is_none() && self.destinations().next().is_none()
    }

    pub(super) fn destinations(&self) -> impl Iterator<Item = &Destination> {
        let copies = self.buckets.iter().chain(&self.store_copies).map(|(to, _)| to);
        self.trees.iter().map(|tree| &tree.destination).chain(copies)
    }
}

fn head_commit(workdir: &Path, caller: &Caller) -> Option<String> {
    let hash = spawn::git(&["rev-parse", "--verify", "HEAD"], workdir, &caller.origin)?;
    Some(text::decode_lossy(&hash).trim().into())
}

/// Untracked files count, since they are sent too. False where git cannot tell.
fn has_changes(workdir: &Path, caller: &Caller) -> bool {
    let status = [
        "--no-optional-locks",
        "status",
        "--porcelain",
        "--untracked-files=normal",
        "--ignore-submodules=none",
        "--",
        ".",
    ];
    spawn::git(&status, workdir, &caller.origin).is_some_and(|changes| !changes.is_empty())
}
