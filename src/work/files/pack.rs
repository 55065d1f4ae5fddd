//! Writes an upload's tar stream.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};
use tokio::sync::mpsc;

use super::staging::{Packed, Staging};
use super::survey::{Outgoing, path_list};
use crate::base::caller::{Caller, Event};
use crate::base::error::{Context, Error, Result};

const CHUNK_BYTES: usize = 512 << 10;

/// The plan comes last, and nothing is moved into place without it. So an archive that ends early,
/// for whatever reason, changes no file. Returns, for each file, whether it was sent.
pub fn pack(
    files: &[Outgoing],
    staging: &Staging,
    chunks: mpsc::Sender<Bytes>,
    mut progress: Progress,
) -> Result<Vec<bool>> {
    let stream =
        GzEncoder::new(BufWriter::with_capacity(CHUNK_BYTES, Chunks(chunks)), Compression::fast());
    let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, stream));
    let mut sent = vec![false; files.len()];
    for ((file, packed), sent) in files.iter().zip(&staging.packed).zip(&mut sent) {
        let Some(packed) = packed else { continue };
        match append(&mut archive, &file.local, packed, &mut progress) {
            Ok(()) => *sent = true,
            // It was deleted after the scan, as editors' and builds' temporary files are.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !packed.is_large => {}
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(Error::new(format!(
                    "{} changed while it was being sent",
                    file.local.display()
                ))
                .hint("send the files again, or list it in .skyignore"));
            }
            result => result
                .context(format_args!("cannot send {}", file.local.display()))
                .map_err(|error| error.hint("make it readable, or list it in .skyignore"))?,
        }
    }
    let finish = || {
        let paths = path_list(files.iter().map(Outgoing::key));
        for (name, bytes) in [("paths", paths), ("plan", staging.plan(&sent))] {
            archive.append_data(&mut header(0o600, bytes.len() as u64), name, &bytes[..])?;
        }
        archive.into_inner()?.into_inner().map_err(|failed| failed.into_error())?.finish()?.flush()
    };
    finish().context("cannot send the files").map(|()| sent)
}

fn header(mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    local: &Path,
    packed: &Packed,
    progress: &mut Progress,
) -> io::Result<()> {
    let metadata = fs::symlink_metadata(local)?;
    let mut header = header(metadata.mode() & 0o777, 0);
    header.set_mtime(metadata.mtime().max(0).unsigned_abs());
    if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        return archive.append_link(&mut header, &packed.name, fs::read_link(local)?);
    }
    if metadata.is_dir() {
        // Jobs and later syncs must be able to write into it.
        header.set_mode(metadata.mode() & 0o777 | 0o700);
        header.set_entry_type(EntryType::Directory);
        return archive.append_data(&mut header, &packed.name, io::empty());
    }
    let mut opened = File::open(local)?;
    if is_windows_script(&opened, local) {
        progress.caller.warn(format!(
            "{} has Windows line ends (CRLF), on which a shell script fails; save it with LF",
            local.display()
        ));
    }
    // A file that grows meanwhile is sent as far as it went, and the next sync sees the change.
    let left = metadata.len().checked_sub(packed.offset).ok_or(io::ErrorKind::UnexpectedEof)?;
    opened.seek(SeekFrom::Start(packed.offset))?;
    header.set_size(left);
    archive.append_data(&mut header, &packed.name, Counted(opened.take(left), progress))
}

fn is_windows_script(file: &File, path: &Path) -> bool {
    let named = path.extension().is_some_and(|extension| extension == "sh" || extension == "bash");
    let executable = || file.metadata().is_ok_and(|metadata| metadata.mode() & 0o100 != 0);
    let mut start = [0; 256];
    (named || executable())
        && file.read_at(&mut start, 0).is_ok()
        && (named || start.starts_with(b"#!"))
        && start.split(|byte| *byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r"))
}

struct Chunks(mpsc::Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.is_empty() {
            self.0
                .blocking_send(Bytes::copy_from_slice(bytes))
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Progress {
    caller: Caller,
    label: String,
    done: u64,
    shown: u64,
    total: u64,
}

impl Progress {
    pub fn new(label: String, total: u64, caller: &Caller) -> Self {
        Self { caller: caller.clone(), label, done: 0, shown: 0, total }
    }
}

/// Reports progress, and fails if the file ends before the size that its header promised.
struct Counted<'a>(io::Take<File>, &'a mut Progress);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        if length == 0 && self.0.limit() > 0 && !buffer.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let progress = &mut *self.1;
        progress.done += length as u64;
        if progress.done - progress.shown >= (progress.total / 200).max(CHUNK_BYTES as u64) {
            progress.shown = progress.done;
            progress.caller.send(Event::Progress {
                label: progress.label.clone(),
                done: progress.done,
                total: progress.total,
            });
        }
        Ok(length)
    }
}
