//! Lists what a task would send. It needs no cluster, so a wrong path is found first.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::caller::Caller;
use crate::error::{Context, Error, Result};
use crate::task::{Destination, Source, Task, Workdir};
use crate::{paths, text};

#[derive(Clone, Default)]
pub struct Sources {
    /// Stands for the contents of a repository or bucket, which may be other ones next time.
    nonce: String,
    pub(super) trees: Vec<Tree>,
    pub(super) buckets: Vec<(Destination, String)>,
    pub(super) git: Option<Git>,
    pub(super) git_commit: Option<String>,
}

#[derive(Clone)]
pub struct Git {
    pub url: String,
    pub reference: Option<String>,
}

/// A local file or directory, and where it goes.
#[derive(Clone)]
pub struct Tree {
    pub destination: Destination,
    pub root: PathBuf,
    /// Parents before their children.
    pub items: Vec<Item>,
}

#[derive(Clone)]
pub struct Item {
    /// Below the tree's root; empty for the root itself.
    pub path: PathBuf,
    pub is_dir: bool,
    pub size: u64,
    /// Changes whenever the item does.
    pub stamp: String,
}

impl Sources {
    /// `own_home` is Towline's directory, which holds keys and is never sent as part of another.
    pub async fn scan(task: &Task, caller: &Caller, own_home: &Path) -> Result<Self> {
        if task.workdir.is_none() && task.mounts.is_empty() {
            return Ok(Self::default());
        }
        let (task, caller, own_home) = (task.clone(), caller.clone(), own_home.to_owned());
        let scanning = tokio::task::spawn_blocking(move || Self::gather(&task, &caller, &own_home));
        scanning.await.context("the scan of local files failed")?
    }

    fn gather(task: &Task, caller: &Caller, own_home: &Path) -> Result<Self> {
        let mut sources = Self::default();
        let tree = |field: &str, path: &str, destination| {
            Tree::scan(field, path, destination, caller, own_home)
        };
        match &task.workdir {
            Some(Workdir::Git { url, reference }) => {
                sources.git = Some(Git { url: url.clone(), reference: reference.clone() })
            }
            Some(Workdir::Local(path)) => {
                let tree = tree("workdir", path, Destination::Workdir(String::new()))?;
                if !tree.root.is_dir() {
                    return Err(Error::new(format!("workdir {path} is not a directory"))
                        .hint("send one file with file_mounts"));
                }
                sources.git_commit = head_commit(&tree.root);
                sources.trees.push(tree);
            }
            None => {}
        }
        for mount in &task.mounts {
            let destination = |path: &str| Destination::parse(path).map_err(Error::new);
            match &mount.source {
                Source::Copy(url) if url.contains("://") => {
                    sources.buckets.push((destination(&mount.destination)?, url.clone()))
                }
                Source::Copy(path) => sources.trees.push(tree(
                    "the file_mounts source",
                    path,
                    destination(&mount.destination)?,
                )?),
                Source::Several(all) => {
                    for path in all {
                        let name = Path::new(path).file_name().unwrap_or_default().display();
                        let inside = destination(&format!("{}/{name}", mount.destination))?;
                        sources.trees.push(tree("the file_mounts source", path, inside)?);
                    }
                }
                Source::Mounted(_) | Source::NewBucket => {}
            }
        }
        if sources.git.is_some() || !sources.buckets.is_empty() {
            sources.nonce = paths::random_hex(16);
        }
        Ok(sources)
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

    pub fn roots(&self) -> Vec<(Destination, PathBuf)> {
        let storable = self.trees.iter().filter(|tree| tree.root.to_str().is_some());
        storable.map(|tree| (tree.destination.clone(), tree.root.clone())).collect()
    }

    /// Changes whenever a file does.
    pub fn fingerprint(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for item in self.trees.iter().flat_map(|tree| &tree.items) {
            hasher.update(item.path.as_os_str().as_encoded_bytes()).update(item.stamp.as_bytes());
        }
        hasher.finalize()
    }

    /// The same only for the same files, laid out the same way.
    pub fn snapshot_name(&self, in_container: bool) -> String {
        let about =
            format!("{} {in_container} {} {:?}", self.fingerprint(), self.nonce, self.roots());
        blake3::hash(about.as_bytes()).to_hex()[..20].into()
    }

    pub fn is_empty(&self) -> bool {
        self.git.is_none() && self.destinations().next().is_none()
    }

    pub(super) fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.trees.iter().map(|tree| &tree.destination).chain(self.buckets.iter().map(|(to, _)| to))
    }
}

impl Tree {
    fn scan(
        field: &str,
        path: &str,
        destination: Destination,
        caller: &Caller,
        own_home: &Path,
    ) -> Result<Self> {
        let meant = caller.origin.resolve(path);
        let root = fs::canonicalize(&meant).ok().filter(|_| !path.is_empty()).ok_or_else(|| {
            Error::new(format!("{field} `{path}` does not exist"))
                .details([format!("looked for {}", meant.display())])
                .hint(if path.contains('$') {
                    "a variable in a path is filled in only from `envs`, `secrets` and --env"
                } else {
                    "relative paths start from the current directory, not from the task file's"
                })
        })?;
        let metadata =
            fs::metadata(&root).context(format_args!("cannot read {}", root.display()))?;
        let mut tree =
            Self { destination, items: vec![Item::new(PathBuf::new(), &metadata)], root };
        if metadata.is_dir() {
            let mut rules = Vec::new();
            let mut ignore_file = ".skyignore";
            if !tree.root.join(ignore_file).exists() {
                ignore_file = ".gitignore";
                rules.extend(read_rules(&tree.root, ".git/info/exclude")?);
            }
            let mut walk = Walk { ignore_file, rules, caller, own_home, tree: &mut tree };
            walk.directory(Path::new(""))?;
        } else if !metadata.is_file() {
            return Err(Error::new(format!("{field} `{path}` is neither a file nor a directory"))
                .hint("copy it into one"));
        } else if matches!(&tree.destination, Destination::Workdir(to) | Destination::Home(to) if to.is_empty())
        {
            return Err(Error::new(format!(
                "the file {path} cannot take the place of a directory"
            ))
            .hint("add its name to the destination"));
        }
        Ok(tree)
    }
}

impl Item {
    fn new(path: PathBuf, m: &Metadata) -> Self {
        let stamp = match m.is_dir() {
            true => format!("{:o}", m.mode()),
            false => format!(
                "{:o} {} {}.{} {}.{}",
                m.mode(),
                m.len(),
                m.mtime(),
                m.mtime_nsec(),
                m.ctime(),
                m.ctime_nsec()
            ),
        };
        Self { path, is_dir: m.is_dir(), size: if m.is_file() { m.len() } else { 0 }, stamp }
    }
}

struct Walk<'a> {
    ignore_file: &'a str,
    /// Those of the directories that lead here, outermost first.
    rules: Vec<Gitignore>,
    caller: &'a Caller,
    own_home: &'a Path,
    tree: &'a mut Tree,
}

impl Walk<'_> {
    fn directory(&mut self, below: &Path) -> Result<()> {
        let directory = self.tree.root.join(below);
        let unreadable = |cause| {
            Error::new(format!("cannot read {}: {cause}", directory.display()))
                .hint("make it readable, or list it in .skyignore")
        };
        let inherited = self.rules.len();
        self.rules.extend(read_rules(&directory, self.ignore_file)?);
        for entry in fs::read_dir(&directory).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let (path, kind) = (entry.path(), entry.file_type().map_err(unreadable)?);
            let verdict = self
                .rules
                .iter()
                .rev()
                .map(|rules| rules.matched(&path, kind.is_dir()))
                .find(|m| !m.is_none());
            if verdict.is_some_and(|verdict| verdict.is_ignore())
                || (!kind.is_file() && path == self.own_home)
            {
                continue;
            }
            if !kind.is_dir() && !kind.is_file() && !kind.is_symlink() {
                self.caller.warn(format!(
                    "{} is a socket, pipe or device, and is not sent",
                    path.display()
                ));
                continue;
            }
            let metadata = match entry.metadata() {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => continue,
                found => found.map_err(unreadable)?,
            };
            let below = below.join(entry.file_name());
            self.tree.items.push(Item::new(below.clone(), &metadata));
            if kind.is_dir() {
                self.directory(&below)?;
            }
        }
        self.rules.truncate(inherited);
        Ok(())
    }
}

/// Decoded here and not by the crate's own walker, which would pass over a UTF-16 file in silence
/// and send all that it was meant to keep back.
fn read_rules(directory: &Path, name: &str) -> Result<Option<Gitignore>> {
    let path = directory.join(name);
    let Some(bytes) = path.is_file().then(|| paths::read_small(&path)).transpose()?.flatten()
    else {
        return Ok(None);
    };
    let mut builder = GitignoreBuilder::new(directory);
    for line in text::unix_lines(&encoding_rs::UTF_8.decode(&bytes).0).lines() {
        // Like git, pass over a pattern that is not one.
        let _ = builder.add_line(
            None,
            line.strip_prefix("./").map_or(line.into(), |rest| format!("/{rest}")).as_str(),
        );
    }
    builder.build().map(Some).context(format_args!("cannot use {}", path.display()))
}

fn head_commit(workdir: &Path) -> Option<String> {
    let git = workdir.ancestors().map(|parent| parent.join(".git")).find(|git| git.is_dir())?;
    let read =
        |name: &str| fs::read_to_string(git.join(name)).ok().map(|text| text.trim().to_string());
    let head = read("HEAD")?;
    let Some(branch) = head.strip_prefix("ref: ") else { return Some(head) };
    let packed = || {
        Some(
            read("packed-refs")?
                .lines()
                .find_map(|line| line.strip_suffix(branch)?.strip_suffix(' '))?
                .into(),
        )
    };
    read(branch).or_else(packed)
}
