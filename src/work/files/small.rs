//! Reads one small file from each of thousands of workdirs into memory: one call looks at them all, and
//! another packs the plain files among them.

use std::collections::HashMap;
use std::io::{self, Read};

use crate::base::caller::Caller;
use crate::base::error::{Context, Result};
use crate::base::{shell, timing};
use crate::site::Site;

const FUNCTIONS: &str = include_str!("small.sh");
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The most that one call brings, which bounds the daemon's memory.
const BYTES_AT_ONCE: u64 = 16 << 20;
const KIND_BITS: u32 = 0o170000;
const PLAIN_FILE: u32 = 0o100000;
const DIRECTORY: u32 = 0o040000;

/// A file that must be inside `workdir`. Both paths are absolute.
pub struct SmallFile {
    pub workdir: String,
    pub path: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Unread {
    Missing,
    /// With the reason.
    Refused(String),
}

/// A plain file of a size that can be read, by its path without links.
#[derive(Debug, PartialEq)]
struct Found {
    path: String,
    size: u64,
}

/// Gives `take` the position and the contents of each of `files`, once.
pub async fn read_small(
    site: &Site,
    files: &[SmallFile],
    caller: &Caller,
    mut take: impl FnMut(usize, Result<&[u8], Unread>),
) -> Result<()> {
    let run = async |call: String| {
        let output = site.pool.run(caller, &format!("{FUNCTIONS}{call}"), timing::TRANSFER).await?;
        output.or(|| site.unreadable("the jobs' files"))
    };
    let pairs = files.iter().flat_map(|file| [&file.workdir, &file.path]);
    let look = run(format!("look_at {}", shell::join(pairs))).await?;
    let (kinds, resolved) = (look.text("kinds"), look.text("resolved"));
    let (kinds, resolved) =
        (Vec::from_iter(kinds.lines()), Vec::from_iter(resolved.split_terminator('\0')));
    if kinds.len() != files.len() || resolved.len() != 2 * files.len() {
        return Err(site.unreadable("the jobs' files").quoting(&look.stderr));
    }
    // By path, since the jobs of an array may all want the same file.
    let (mut batches, mut room) = (Vec::<HashMap<String, Vec<usize>>>::new(), None);
    for (at, (kind, [workdir, path])) in kinds.iter().zip(resolved.as_chunks().0).enumerate() {
        match judge(kind, workdir, path) {
            Err(why) => take(at, Err(why)),
            Ok(Found { path, size }) => {
                let is_new = batches.last().is_none_or(|batch| !batch.contains_key(&path));
                room = room.and_then(|room: u64| room.checked_sub(if is_new { size } else { 0 }));
                if room.is_none() {
                    batches.push(HashMap::new());
                    room = Some(BYTES_AT_ONCE - size);
                }
                let last = batches.len() - 1;
                batches[last].entry(path).or_default().push(at);
            }
        }
    }
    for mut batch in batches {
        let packed = run(format!("pack {}", shell::join(batch.keys()))).await?;
        let each = |path: &str, contents: Result<&[u8], Unread>| {
            batch.remove(path).into_iter().flatten().for_each(|at| take(at, contents.clone()));
        };
        unpack(packed.bytes(""), each)
            .context(format_args!("{} sent a damaged archive", site.name))?;
        for at in batch.into_values().flatten() {
            take(at, Err(refused("it may not be read, or was replaced meanwhile")));
        }
    }
    Ok(())
}

fn refused(why: &str) -> Unread {
    Unread::Refused(why.into())
}

fn too_large() -> Unread {
    refused(&format!("it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20))
}

/// Takes what `look_at` said of one file.
fn judge(kind: &str, workdir: &str, path: &str) -> Result<Found, Unread> {
    let numbers = |(mode, size): (&str, &str)| {
        u32::from_str_radix(mode, 16).ok().zip(size.parse::<u64>().ok())
    };
    let Some((mode, size)) = kind.split_once(' ').and_then(numbers) else {
        return Err(match kind.rsplit(": ").next().unwrap_or(kind) {
            "No such file or directory" | "Not a directory" => Unread::Missing,
            cause => refused(&format!("it cannot be read: {cause}")),
        });
    };
    let is_inside = path.strip_prefix(workdir).is_some_and(|below| below.starts_with('/'));
    match mode & KIND_BITS {
        DIRECTORY => Err(refused("it is a directory")),
        // It came between the two looks.
        PLAIN_FILE if path == "/" => Err(Unread::Missing),
        PLAIN_FILE if !is_inside => Err(refused("a link leads out of the workdir")),
        PLAIN_FILE if size > MAX_FILE_BYTES => Err(too_large()),
        PLAIN_FILE => Ok(Found { path: path.into(), size }),
        _ => Err(refused("it is not a plain file")),
    }
}

fn unpack(packed: &[u8], mut each: impl FnMut(&str, Result<&[u8], Unread>)) -> io::Result<()> {
    let mut contents = Vec::new();
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(packed)).entries()? {
        let mut entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if entry.size() > MAX_FILE_BYTES {
            each(&path, Err(too_large()));
        } else if entry.header().entry_type().is_file() {
            contents.clear();
            entry.read_to_end(&mut contents)?;
            each(&path, Ok(&contents));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_small_plain_file_inside_the_workdir_is_read() {
        let failed = |cause: &str| format!("stat: cannot statx '/w/a: b': {cause}");
        assert_eq!(
            judge("81a4 1048576", "/w", "/w/m"),
            Ok(Found { path: "/w/m".into(), size: 1 << 20 })
        );
        for (kind, path, expected) in [
            ("81a4 1048577", "/w/m", refused("it is larger than the limit of 1 MiB")),
            ("81a4 1", "/w2/m", refused("a link leads out of the workdir")),
            ("41ed 4096", "/", refused("it is a directory")),
            ("11a4 0", "/", refused("it is not a plain file")),
            (&failed("No such file or directory"), "/", Unread::Missing),
            (&failed("Stale file handle"), "/", refused("it cannot be read: Stale file handle")),
        ] {
            assert_eq!(judge(kind, "/w", path), Err(expected), "{kind}");
        }
    }
}
