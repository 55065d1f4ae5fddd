//! Where each file of an upload is unpacked, and the plan that then moves it into place. No I/O.
//!
//! Files that go into one directory are unpacked in one numbered directory, so one `mv` places them
//! all. A new directory is unpacked and moved whole. `receive.sh` has the plan's commands.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::resume;
use super::survey::{Outgoing, RemoteFile};
use crate::base::shell::quote_bytes;

pub struct Staging {
    /// How each file is packed. `None` for a directory that the cluster already has.
    pub packed: Vec<Option<Packed>>,
    /// Where each numbered directory's files go.
    parents: Vec<PathBuf>,
    /// Shell text for before and after the files are placed.
    opening: Vec<u8>,
    closing: Vec<u8>,
}

pub struct Packed {
    /// The file's name in the archive.
    pub name: PathBuf,
    /// How much of it an earlier upload has left on the cluster.
    pub offset: u64,
    pub is_large: bool,
    /// The numbered directory that it is directly in, if any.
    number: Option<usize>,
}

fn line<'a>(command: &str, paths: impl IntoIterator<Item = &'a Path>) -> Vec<u8> {
    let words =
        paths.into_iter().flat_map(|path| [vec![b' '], quote_bytes(path.as_os_str().as_bytes())]);
    [command.into()].into_iter().chain(words).chain([b" || exit\n".into()]).flatten().collect()
}

impl Staging {
    /// `offsets` are by the key of each large file that can be resumed.
    pub fn of(files: &[Outgoing], offsets: &HashMap<String, u64>) -> Self {
        let is_kept = |file: &Outgoing| file.item.is_dir && file.there == RemoteFile::Older;
        let new_dirs: HashSet<&Path> = files
            .iter()
            .filter(|file| file.item.is_dir && !is_kept(file))
            .map(|file| file.remote.as_path())
            .collect();
        let (mut parents, mut modes) = (IndexSet::new(), BTreeMap::<u32, Vec<&Path>>::new());
        let (mut packed, mut joins, mut clearing) = (Vec::new(), Vec::new(), Vec::new());
        for file in files {
            let path = file.remote.as_path();
            if is_kept(file) {
                modes.entry(file.item.mode | 0o700).or_default().push(path);
                packed.push(None);
                continue;
            }
            match file.there {
                RemoteFile::Foreign => clearing.extend(line("set_aside", [path])),
                RemoteFile::OwnFile => clearing.extend(line("rm -f --", [path])),
                RemoteFile::Nothing | RemoteFile::Older => {}
            }
            let outermost =
                path.ancestors().filter(|above| new_dirs.contains(above)).last().unwrap_or(path);
            let parent = outermost.parent().unwrap_or(Path::new(""));
            let number = parents.insert_full(parent).0;
            let staged =
                Path::new(&number.to_string()).join(path.strip_prefix(parent).unwrap_or(path));
            let number = (outermost == path).then_some(number);
            packed.push(Some(match resume::key(file) {
                None => Packed { name: staged, offset: 0, is_large: false, number },
                Some(key) => {
                    let offset = offsets.get(&key).copied().unwrap_or(0);
                    joins.extend(line(&format!("join_large {key} {offset}"), [staged.as_path()]));
                    let name = format!("large/{key}{}", if offset > 0 { ".rest" } else { "" });
                    Packed { name: name.into(), offset, is_large: true, number }
                }
            }));
        }
        let mut closing = Vec::new();
        for (mode, dirs) in modes {
            closing.extend(
                dirs.chunks(200)
                    .flat_map(|some| line(&format!("chmod {mode:o} --"), some.iter().copied())),
            );
        }
        Self {
            packed,
            parents: parents.into_iter().map(Path::to_path_buf).collect(),
            opening: [joins, b"section placing\n".into(), clearing].concat(),
            closing,
        }
    }

    /// The shell text that moves the unpacked files into place. `sent` says of each file whether it is in the archive.
    pub fn plan(&self, sent: &[bool]) -> Vec<u8> {
        let mut counts = vec![0; self.parents.len()];
        for (packed, _) in self.packed.iter().zip(sent).filter(|(_, sent)| **sent) {
            packed.iter().filter_map(|own| own.number).for_each(|number| counts[number] += 1);
        }
        let mut plan = self.opening.clone();
        for (number, (parent, count)) in self.parents.iter().zip(counts).enumerate() {
            plan.extend(line(&format!("place {number} {count}"), [parent.as_path()]));
        }
        plan.extend(&self.closing);
        plan
    }
}
