//! Walks one local source, leaving out what its ignore files name.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::GitignoreBuilder;
use ignore::{Walk, WalkBuilder};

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
            tree.walk(caller, own_home)?;
        } else if !metadata.is_file() {
            return Err(Error::new(format!("{field} `{path}` is neither a file nor a directory"))
                .hint("copy it into one"));
        } else if matches!(&tree.destination, Destination::Workdir(to) | Destination::Home(to) if to.is_empty())
        {
            return Err(Error::new(format!(
                "{field} `{path}` is not a directory, and cannot take the place of one"
            ))
            .hint("send one file with file_mounts, and end the destination with its name"));
        }
        Ok(tree)
    }

    /// Changes when the user changes a file. git rewrites its own at a mere look, so those do not count.
    pub(super) fn fingerprint(&self) -> String {
        let files = self.items.iter().filter(|item| !item.is_dir && !is_in_git_dir(&item.path));
        let mut files: Vec<_> = files.collect();
        files.sort_unstable_by_key(|item| item.path.as_os_str());
        let mut hasher = blake3::Hasher::new();
        for item in files {
            hasher.update(item.path.as_os_str().as_encoded_bytes()).update(item.stamp.as_bytes());
        }
        hasher.finalize().to_hex()[..20].into()
    }

    fn walk(&mut self, caller: &Caller, own_home: &Path) -> Result<()> {
        let unreadable = |cause: ignore::Error| {
            Error::new(format!("cannot read {cause}"))
                .hint("make it readable, or list it in .skyignore")
        };
        let listed =
            fs::read_dir(&self.root).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut left_out: BTreeSet<_> =
            listed.filter(|path| path.is_dir() && path != own_home).collect();
        for entry in walker(&self.root, own_home)?.skip(1) {
            caller.check_present()?;
            let entry = entry.map_err(unreadable)?;
            let metadata = match entry.metadata() {
                Err(cause) if cause.io_error().is_some_and(|cause| cause.kind() == NotFound) => {
                    continue;
                }
                found => found.map_err(unreadable)?,
            };
            let path = entry.path();
            left_out.remove(path);
            if metadata.is_dir() || metadata.is_file() || metadata.is_symlink() {
                self.items.push(Item::new(
                    path.strip_prefix(&self.root).unwrap_or(path).into(),
                    &metadata,
                ));
            } else {
                caller.warn(format!(
                    "{} is a socket, pipe or device, and is not sent",
                    path.display()
                ));
            }
        }
        self.left_out = left_out
            .iter()
            .filter_map(|path| Some(path.file_name()?.display().to_string()))
            .collect();
        Ok(())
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

/// Whether it is part of a repository's `.git`.
pub fn is_in_git_dir(path: &Path) -> bool {
    path.iter().any(|part| part == ".git")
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

/// With a `.skyignore` at its top, a source goes by those files, and otherwise by git's.
fn walker(root: &Path, own_home: &Path) -> Result<Walk> {
    let mut walker = WalkBuilder::new(root);
    walker.standard_filters(false).require_git(false);
    // The walker would take only git's syntax and encoding, where SkyPilot's file may have `./name`.
    let mut top = GitignoreBuilder::new(root);
    match paths::read_small(&root.join(".skyignore"))? {
        Some(bytes) => {
            walker.add_custom_ignore_filename(".skyignore");
            for line in text::decode_lossy(&bytes).lines() {
                // Like git, pass over a pattern that is not one.
                let _ = top.add_line(
                    None,
                    line.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(line),
                );
            }
        }
        None => _ = walker.git_ignore(true).git_exclude(true),
    }
    let (top, own_home) = (top.build().context("cannot use .skyignore")?, own_home.to_owned());
    walker.filter_entry(move |entry| {
        let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
        entry.path() != own_home && !top.matched(entry.path(), is_dir).is_ignore()
    });
    Ok(walker.build())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(files: &[(&str, &[u8])]) -> String {
        let root = tempfile::tempdir().unwrap();
        let plain = ["a", "b", "sub/a", "sub/b"].map(|name| (name, &b""[..]));
        for (name, bytes) in plain.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, bytes))
                .unwrap();
        }
        let (caller, _events) = Caller::attached(Default::default(), Default::default());
        let (source, to) = (root.path().to_str().unwrap(), Destination::Workdir(String::new()));
        let tree = Tree::scan("workdir", source, to, &caller, Path::new("/")).unwrap();
        let names = tree
            .items
            .iter()
            .filter(|item| !item.is_dir)
            .map(|item| item.path.display().to_string());
        let names: BTreeSet<_> = names.filter(|name| !name.contains('.')).collect();
        format!("{} | {}", text::list(names), text::list(tree.left_out))
    }

    #[test]
    fn ignore_files_keep_back_what_they_name() {
        let utf16: Vec<u8> = "\u{feff}./a\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(
            sent(&[(".gitignore", b"# caf\xe9\na\n"), ("sub/.gitignore", b"!a")]),
            "b, sub/a, sub/b | "
        );
        assert_eq!(sent(&[(".git/info/exclude", b"sub/")]), "a, b | sub");
        assert_eq!(sent(&[(".skyignore", &utf16), (".gitignore", b"b")]), "b, sub/a, sub/b | ");
        assert_eq!(sent(&[(".skyignore", b"*\n!sub\n!a"), ("sub/.skyignore", b"a")]), "a | ");
    }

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
