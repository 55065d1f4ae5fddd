//! Walks one local source, leaving out what its ignore files name.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::{paths, text};
use crate::model::task::Destination;

/// A local file or directory, and where it goes.
#[derive(Clone)]
pub struct Tree {
    pub destination: Destination,
    pub root: PathBuf,
    /// Parents before their children.
    pub items: Vec<Item>,
    /// The directories at its top that ignore rules keep back.
    pub left_out: Vec<String>,
}

#[derive(Clone)]
pub struct Item {
    /// Below the tree's root; empty for the root itself.
    pub path: PathBuf,
    pub is_dir: bool,
    pub size: u64,
    pub mode: u32,
    /// In whole seconds, as its copy gets it.
    pub modified: i64,
    /// Changes whenever the item does.
    pub stamp: String,
}

impl Tree {
    pub(super) fn scan(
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
        let mut tree = Self {
            destination,
            items: vec![Item::new(PathBuf::new(), &metadata)],
            root,
            left_out: Vec::new(),
        };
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
        Self {
            path,
            is_dir: m.is_dir(),
            size: if m.is_file() { m.len() } else { 0 },
            modified: m.mtime(),
            mode: m.mode() & 0o777,
            stamp: stamp(m),
        }
    }
}

/// Changes whenever the file does.
pub fn stamp(m: &Metadata) -> String {
    match m.is_dir() {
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
            self.caller.check_present()?;
            let entry = entry.map_err(unreadable)?;
            let (path, kind) = (entry.path(), entry.file_type().map_err(unreadable)?);
            let verdict = self
                .rules
                .iter()
                .rev()
                .map(|rules| rules.matched(&path, kind.is_dir()))
                .find(|m| !m.is_none());
            let is_ignored = verdict.is_some_and(|verdict| verdict.is_ignore());
            if is_ignored && below.as_os_str().is_empty() && path.is_dir() {
                self.tree.left_out.push(entry.file_name().to_string_lossy().into_owned());
            }
            if is_ignored || (!kind.is_file() && path == self.own_home) {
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
    for line in text::decode_lossy(&bytes).lines() {
        // Like git, pass over a pattern that is not one.
        let _ = builder.add_line(
            None,
            line.strip_prefix("./").map_or(line.into(), |rest| format!("/{rest}")).as_str(),
        );
    }
    builder.build().map(Some).context(format_args!("cannot use {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_stops_when_its_command_has_gone() {
        let (caller, events) = Caller::attached(Default::default(), Default::default());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
        let scan = || {
            Tree::scan(
                "workdir",
                source,
                Destination::Workdir(String::new()),
                &caller,
                Path::new("/"),
            )
        };
        assert!(scan().is_ok());
        drop(events);
        assert_eq!(scan().err().unwrap().message, "the command was interrupted");
    }
}
