//! Unpacks a tar stream from a cluster. Only what the listing promised is taken, as the kind of file
//! that it promised, and nothing is written outside the chosen directory.

use std::collections::HashMap;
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

/// Each file appears whole, with the time that it had when it was listed. `local` has no links in
/// its path. A file is moved from `wanted` to `done` once it is in place.
pub fn unpack(
    reader: &mut Reader,
    wanted: &mut HashMap<PathBuf, Listed>,
    done: &mut Vec<Listed>,
    local: &Path,
) -> io::Result<()> {
    let staging = tempfile::Builder::new().prefix(".tow-gather-").tempdir_in(local)?;
    let fresh = staging.path().join("file");
    for entry in tar::Archive::new(&mut *reader).entries()? {
        let mut entry = entry?;
        let Some(file) = inside(&entry.path()?).and_then(|path| wanted.get(&path)) else {
            continue;
        };
        let target = local.join(&file.path);
        let parent = if file.kind == FileKind::Directory {
            &target
        } else {
            target.parent().unwrap_or(local)
        };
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
            FileKind::Directory => {}
            // The listing's target has been checked, and the archive's has not.
            FileKind::Link(to) => std::os::unix::fs::symlink(to, &fresh)?,
            FileKind::File if entry.header().entry_type().is_file() => {
                let mut copy = fs::File::create(&fresh)?;
                if io::copy(&mut entry, &mut copy)? < entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                copy.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(
                    entry.header().mode()? & 0o777,
                ))?;
                copy.set_modified(file.modified)?;
            }
            FileKind::File => continue,
        }
        if file.kind != FileKind::Directory {
            fs::rename(&fresh, target)?;
        }
        done.extend(wanted.remove(&file.path.clone()));
    }
    io::copy(reader, &mut io::sink()).map(drop)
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
