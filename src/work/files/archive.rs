//! Unpacks a tar stream from a cluster. Only what the listing promised is taken, as the kind of file
//! that it promised, and nothing is written outside the chosen directory.

use std::collections::hash_map::{Entry, HashMap};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use tokio::sync::mpsc::Receiver;

use super::listing::{FileKind, Listed, inside};
use crate::base::caller::{Caller, Event};
use crate::site::relay::Piece;

/// Below this, a download shows no progress.
const QUICK_BYTES: u64 = 8 << 20;

/// A directory here, and the files that the archive is to bring into it.
pub struct Folder {
    /// What their names in the archive start with.
    pub prefix: PathBuf,
    /// It has no links in its path.
    pub local: PathBuf,
    pub wanted: HashMap<PathBuf, Listed>,
    /// A file is moved here from `wanted` once it is in place.
    pub done: Vec<Listed>,
}

pub fn unpack(reader: &mut Reader, folders: &mut [Folder]) -> io::Result<()> {
    let by_prefix: HashMap<_, _> =
        folders.iter().enumerate().map(|(at, folder)| (folder.prefix.clone(), at)).collect();
    let mut stagings = HashMap::new();
    for entry in tar::Archive::new(&mut *reader).entries()? {
        let mut entry = entry?;
        let Some(name) = inside(&entry.path()?) else { continue };
        let in_folder = |prefix| Some((*by_prefix.get(prefix)?, name.strip_prefix(prefix).ok()?));
        let Some((at, path)) = name.ancestors().find_map(in_folder) else { continue };
        let Folder { local, wanted, done, .. } = &mut folders[at];
        let Some(file) = wanted.get(path) else { continue };
        let staging = match stagings.entry(at) {
            Entry::Occupied(made) => made.into_mut(),
            Entry::Vacant(new) => {
                new.insert(tempfile::Builder::new().prefix(".tow-gather-").tempdir_in(&local)?)
            }
        };
        if place(&mut entry, file, local, &staging.path().join("file"))? {
            done.extend(wanted.remove(path));
        }
    }
    io::copy(reader, &mut io::sink()).map(drop)
}

/// The file appears whole, by way of `fresh`, with the time that it had when it was listed. Returns false if
/// the entry is not of the kind that was listed.
fn place(
    entry: &mut tar::Entry<'_, impl Read>,
    file: &Listed,
    local: &Path,
    fresh: &Path,
) -> io::Result<bool> {
    let target = local.join(&file.path);
    let parent =
        if file.kind == FileKind::Directory { &target } else { target.parent().unwrap_or(local) };
    // A link that an earlier gather brought must not lead this one elsewhere.
    if let Some(link) =
        parent.ancestors().take_while(|path| *path != local).find(|path| path.is_symlink())
    {
        return Err(io::Error::other(format!(
            "{} is a link here and a directory there; remove it",
            link.display()
        )));
    }
    fs::create_dir_all(parent)?;
    match &file.kind {
        FileKind::Directory => return Ok(true),
        // The listing's target has been checked, and the archive's has not.
        FileKind::Link(to) => std::os::unix::fs::symlink(to, fresh)?,
        FileKind::File if entry.header().entry_type().is_file() => {
            let mut copy = fs::File::create(fresh)?;
            if io::copy(entry, &mut copy)? < entry.size() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            copy.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(
                entry.header().mode()? & 0o777,
            ))?;
            copy.set_modified(file.modified)?;
        }
        FileKind::File => return Ok(false),
    }
    fs::rename(fresh, target).map(|()| true)
}

pub struct Reader {
    output: Receiver<Piece>,
    chunk: Bytes,
    pub complaints: String,
    exited: bool,
    done: u64,
    total: u64,
    caller: Caller,
}

impl Reader {
    pub fn new(output: Receiver<Piece>, total: u64, caller: &Caller) -> Self {
        Self {
            output,
            chunk: Bytes::new(),
            complaints: String::new(),
            exited: false,
            done: 0,
            total,
            caller: caller.clone(),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() && !self.exited {
            match self.output.blocking_recv().filter(|_| !self.caller.is_gone()) {
                Some(Piece::Out(bytes)) => {
                    let before = self.done >> 20;
                    self.done += bytes.len() as u64;
                    self.chunk = bytes;
                    if self.total > QUICK_BYTES && self.done >> 20 > before {
                        self.caller.send(Event::Progress {
                            label: "Fetching".into(),
                            done: self.done,
                            total: self.total,
                        });
                    }
                }
                Some(Piece::Err(bytes)) => self.complaints += &String::from_utf8_lossy(&bytes),
                Some(Piece::Exit(_)) => self.exited = true,
                Some(Piece::Lost(error)) => return Err(io::Error::other(error.summary())),
                None => return Err(io::Error::other("the stream ended early")),
                Some(Piece::Opened | Piece::Eof) => {}
            }
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
