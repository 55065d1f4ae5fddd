//! Compares local files with what the cluster has, to find what to send and what to keep safe.
//!
//! A file is sent if it changed here since it was last sent, or is missing there. So what a job
//! did to a file stands until the user edits that file, and is then set aside, not written over.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::future::join_all;

use super::tree::{Item, Tree, is_in_git_dir};
use super::{Target, remarks};
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::shell::quote;
use crate::base::text;
use crate::ssh::transport::Output;
use crate::store::{Manifest, Receipt, Store};

/// The login node's cache may not know yet what a job did a moment ago. That a file is missing is
/// an answer, and makes xargs exit with 123; any other complaint or failure is none.
pub const STAT: &str = r#"fresh=--cached=never; stat $fresh / &>/dev/null || fresh=
exec 3>&1
LC_ALL=C xargs -0r stat $fresh --printf '%A %s %.9Y|%n\0' -- 2>&1 >&3 | LC_ALL=C grep -avE ': (No such file or|Not a) directory$' >&2
[[ ${PIPESTATUS[*]} == @(0|123)' 1' ]]"#;

pub struct Outgoing {
    pub local: PathBuf,
    /// Below the allocation's directory.
    pub remote: PathBuf,
    pub item: Item,
    pub there: RemoteFile,
}

/// What is in an outgoing file's place on the cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RemoteFile {
    Nothing,
    /// An earlier version of the same file, or the same directory.
    Older,
    /// A file or link that Towline sent, where a directory is now to be.
    OwnFile,
    /// Something that Towline did not put there, which is set aside.
    Foreign,
}

impl Outgoing {
    pub fn key(&self) -> &[u8] {
        self.remote.as_os_str().as_bytes()
    }
}

/// What must be sent, parents first. Unless it is a `dry_run`, the target is made ready for that.
pub async fn survey(
    trees: Vec<Tree>,
    dry_run: bool,
    store: &Store,
    target: &Target<'_>,
    caller: &Caller,
) -> Result<Vec<Outgoing>> {
    let mut files = indexmap::IndexMap::with_capacity(trees.iter().map(|t| t.items.len()).sum());
    let mut first_remarks = Vec::new();
    for tree in trees {
        let base = PathBuf::from(target.locate(&tree.destination).0);
        first_remarks.push((base.clone(), remarks::about(&tree)));
        let Tree { root, items, .. } = tree;
        for item in items {
            let below = |top: &Path| {
                if item.path.as_os_str().is_empty() { top.into() } else { top.join(&item.path) }
            };
            // Where a mount covers a file of the workdir, the mount wins.
            let remote: PathBuf = below(&base);
            files.insert(
                remote.clone().into_os_string(),
                Outgoing { local: below(&root), remote, item, there: RemoteFile::Nothing },
            );
        }
    }
    let make = if dry_run { ":".into() } else { target.make_directory() };
    let mut script = format!("{make} && cd {} || exit\n", quote(target.dir));
    let files: Vec<_> = files.into_values().collect();
    // Two looks side by side halve the wait for a large tree.
    let mut share = files.len().div_ceil(2).max(2000);
    let in_cache =
        |file: &Outgoing| matches!(file.key().strip_prefix(b"home/.cache"), Some([] | [b'/', ..]));
    if !dry_run && files.iter().any(in_cache) {
        share = files.len();
        // The batch script would make this link, but a directory in its place would stop it.
        script += "[[ -e home/.cache ]] || { mkdir -p ~/.cache && ln -s ~/.cache home/.cache; }\n";
    }
    // The database is read while the cluster looks.
    let (store, id) = (store.clone(), target.id.to_owned());
    let known = tokio::task::spawn_blocking(move || store.manifest(&id));
    script += STAT;
    let looks = files.chunks(share).map(async |part| {
        let paths = path_list(part.iter().map(Outgoing::key));
        target.site.pool.feed_bytes(caller, &script, paths).await?.or(|| {
            Error::new(format!("cannot look at the files in {}", target.dir))
                .hint("`tow check` tests that directory, and the tools that a sync needs")
        })
    });
    let outputs: Vec<_> = join_all(looks).await.into_iter().collect::<Result<_>>()?;
    let (found, known) = (stamps(&outputs), known.await.context("cannot read the database")??);

    first_remarks.retain(|(base, _)| !known.contains_key(base.as_os_str().as_bytes()));
    first_remarks.into_iter().flat_map(|(_, all)| all).for_each(|remark| remark.tell(caller));

    let (outgoing, left) = compare(files, &found, &known);
    if let Some(first) = left.first() {
        let which = text::and_more(first.display(), left.len());
        caller.note(format!(
            "The cluster keeps its own changes to {which}; `touch` a file here to send yours."
        ));
    }
    Ok(outgoing)
}

/// Gives the files to send, and the local paths of those that changed only on the cluster. `found` is what
/// the cluster has now, and `known` what was sent before.
fn compare(
    files: Vec<Outgoing>,
    found: &HashMap<&[u8], &str>,
    known: &Manifest,
) -> (Vec<Outgoing>, Vec<PathBuf>) {
    let mut outgoing: Vec<Outgoing> = Vec::new();
    let (mut displaced, mut left) = (None::<PathBuf>, Vec::new());
    for mut file in files {
        let sent = known.get(file.key());
        let there = found
            .get(file.key())
            .filter(|_| displaced.as_ref().is_none_or(|above| !file.remote.starts_with(above)));
        let as_sent = there.zip(sent).is_some_and(|(there, sent)| **there == *sent.there);
        file.there = match there.and_then(|stamp| stamp.bytes().next()) {
            None => RemoteFile::Nothing,
            Some(_) if sent.is_some_and(|sent| sent.here == file.item.stamp) => {
                // git rewrites its own files whenever a job so much as asks for the status.
                if !file.item.is_dir && !as_sent && !is_in_git_dir(&file.remote) {
                    left.push(file.local);
                }
                continue;
            }
            // A link that a job put in a directory's place is followed.
            Some(b'l') if file.item.is_dir && !as_sent => continue,
            Some(b'd') if file.item.is_dir => RemoteFile::Older,
            Some(b'd') => RemoteFile::Foreign,
            Some(_) if as_sent && file.item.is_dir => RemoteFile::OwnFile,
            Some(_) => {
                // A sync whose answer was lost left copies, and no receipt for them.
                let copy = format!(" {} {}.000000000", file.item.size, file.item.modified);
                let is_copy =
                    !file.item.is_dir && there.is_some_and(|there| there.ends_with(&copy));
                if as_sent || is_copy { RemoteFile::Older } else { RemoteFile::Foreign }
            }
        };
        if matches!(file.there, RemoteFile::Foreign | RemoteFile::OwnFile) {
            displaced = Some(file.remote.clone());
        }
        outgoing.push(file);
    }
    (outgoing, left)
}

/// How these files look on both sides, given what `STAT` printed once they were sent.
pub fn receipt(files: &[Outgoing], output: &Output) -> Manifest {
    let found = stamps(std::slice::from_ref(output));
    let sent = |file: &Outgoing| {
        let there = found.get(file.key())?.to_string();
        Some((file.key().into(), Receipt { here: file.item.stamp.clone(), there }))
    };
    files.iter().filter_map(sent).collect()
}

/// The mode, size and time of each path that `STAT` found.
fn stamps(outputs: &[Output]) -> HashMap<&[u8], &str> {
    let records = outputs
        .iter()
        .flat_map(Output::sections)
        .flat_map(|(_, bytes)| bytes.split(|byte| *byte == 0));
    records
        .filter_map(|record| {
            let (stamp, path) = record.split_at(memchr::memchr(b'|', record)?);
            Some((&path[1..], str::from_utf8(stamp).ok()?))
        })
        .collect()
}

/// The paths, each ended by a NUL.
pub fn path_list<'a>(paths: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    paths.flat_map(|path| [path, b"\0"]).collect::<Vec<_>>().concat()
}
