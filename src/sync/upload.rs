//! Sends local files as one tar stream.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use indicatif::HumanBytes;
use tar::{EntryType, Header};
use tokio::sync::mpsc;

use super::Target;
use super::survey::{Outgoing, STAT, path_list, receipt, survey, with_paths};
use super::tree::Tree;
use crate::caller::{Caller, Event};
use crate::error::{Context, Error, Result};
use crate::shell::quote;
use crate::store::Store;
use crate::text;

const CHUNK_BYTES: usize = 512 << 10;
/// Each costs every node a look at the start of the job.
const MAX_NEW_PATHS: usize = 200;
const LARGE_BYTES: u64 = 256 << 20;

/// Returns the outermost of the paths that it made, and those that it changed.
pub async fn upload(
    trees: Vec<Tree>,
    target: &Target<'_>,
    store: &Store,
    caller: &Caller,
) -> Result<Vec<String>> {
    if trees.is_empty() {
        return Ok(Vec::new());
    }
    let files = survey(trees, store, target, caller).await?;
    if files.is_empty() {
        return store.set_sending(target.id, false).map(|()| Vec::new());
    }
    let new: HashSet<&Path> = files
        .iter()
        .filter(|file| file.is_new || file.displaces)
        .map(|file| file.remote.as_path())
        .collect();
    let outermost =
        new.iter().filter(|path| path.parent().is_none_or(|parent| !new.contains(parent)));
    let changed = files.iter().map(|file| file.remote.as_path()).filter(|path| !new.contains(path));
    let new_paths = outermost
        .copied()
        .chain(changed)
        .take(MAX_NEW_PATHS)
        .map(|path| format!("{}/{}", target.dir, path.display()))
        .collect();
    let total: u64 = files.iter().map(|file| file.item.size).sum();
    let count = text::count(files.iter().filter(|file| !file.item.is_dir).count(), "file");
    if total > LARGE_BYTES {
        caller.warn(format!(
            "sending {}; list what the job does not need in .skyignore",
            HumanBytes(total)
        ));
    }

    store.set_sending(target.id, true)?;
    set_aside(&files, target, caller).await?;
    let (chunks, input) = mpsc::channel(4);
    // The list goes ahead of the archive, so that the same call can look at the result.
    let list = path_list(files.iter());
    let script = format!(
        "{} && cd {} && list=$(mktemp .sent.XXXXXX) || exit\ntrap 'rm \"$list\"' EXIT\n\
         head -c {} >\"$list\" && tar -xzpf - --no-same-owner --warning=no-timestamp || exit\nexec <\"$list\"\n{STAT}",
        Target::make_directory(target.dir),
        quote(target.dir),
        list.len()
    );
    let _ = chunks.try_send(list.into());
    let progress = Progress {
        caller: caller.clone(),
        label: format!("Sending {count}"),
        done: 0,
        shown: 0,
        total,
    };
    let packing =
        tokio::task::spawn_blocking(move || pack(&files, chunks, progress).map(|()| files));
    let unpacked = target.site.pool.feed(caller, &script, input).await?;
    let files = packing.await.context("packing the files failed")??;
    let unpacked = unpacked.or(|| {
        Error::new(format!("cannot write the files to {} on {}", target.dir, target.site.name))
            .hint("check your quota there; the setting `workdir` chooses another shared directory")
    })?;
    store.record_sent(target.id, &receipt(&files, &unpacked))?;
    store.set_sending(target.id, false)?;
    caller.waiting("");
    caller.note(format!("Sent {count} ({}).", HumanBytes(total)));
    Ok(new_paths)
}

/// Moves what a job wrote out of the way of the files that are about to take its place.
async fn set_aside(files: &[Outgoing], target: &Target<'_>, caller: &Caller) -> Result<()> {
    let displacing = || files.iter().filter(|file| file.displaces);
    let Some(first) = displacing().next() else { return Ok(()) };
    let kept =
        format!("{}/replaced/{}", target.dir, jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3f"));
    let script = format!(
        "cd {} && kept={} && while IFS= read -r -d '' path; do mkdir -p \"$kept/${{path%/*}}\" && mv -T \"$path\" \"$kept/$path\" || exit; done",
        quote(target.dir),
        quote(&kept)
    );
    with_paths(&script, displacing(), target, caller).await?.or(|| {
        Error::new("cannot set aside what a job wrote, so nothing was sent")
            .hint("move it away with `tow exec`, or rename the local file")
    })?;
    let which = text::and_more(first.local.display(), displacing().count());
    caller.warn(format!("the cluster had another version of {which}; that is kept in {kept}"));
    Ok(())
}

fn pack(files: &[Outgoing], chunks: mpsc::Sender<Bytes>, mut progress: Progress) -> Result<()> {
    let stream =
        GzEncoder::new(BufWriter::with_capacity(CHUNK_BYTES, Chunks(chunks)), Compression::fast());
    let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, stream));
    for file in files {
        match append(&mut archive, file, &mut progress) {
            // It was deleted after the scan, as editors' and builds' temporary files are.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            result => result
                .context(format_args!("cannot send {}", file.local.display()))
                .map_err(|error| error.hint("make it readable, or list it in .skyignore"))?,
        }
    }
    let finish = || {
        archive.into_inner()?.into_inner().map_err(|failed| failed.into_error())?.finish()?.flush()
    };
    finish().context("cannot send the files")
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    file: &Outgoing,
    progress: &mut Progress,
) -> io::Result<()> {
    let metadata = fs::symlink_metadata(&file.local)?;
    let mut header = Header::new_gnu();
    header.set_mtime(metadata.mtime().max(0).unsigned_abs());
    header.set_mode(metadata.mode() & 0o777);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        return archive.append_link(&mut header, &file.remote, fs::read_link(&file.local)?);
    }
    if metadata.is_dir() {
        // Jobs and later syncs must be able to write into it.
        header.set_mode(metadata.mode() & 0o777 | 0o700);
        header.set_entry_type(EntryType::Directory);
        return archive.append_data(&mut header, &file.remote, io::empty());
    }
    let opened = File::open(&file.local)?;
    if is_windows_script(&opened, &file.local) {
        progress.caller.warn(format!(
            "{} has Windows line ends (CRLF), on which a shell script fails; save it with LF",
            file.local.display()
        ));
    }
    header.set_size(metadata.len());
    // The header promised this size, even if the file changes now. The next sync will see that.
    let contents = opened.chain(io::repeat(0)).take(metadata.len());
    archive.append_data(&mut header, &file.remote, Counted(contents, progress))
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

struct Progress {
    caller: Caller,
    label: String,
    done: u64,
    shown: u64,
    total: u64,
}

struct Counted<'a, R>(R, &'a mut Progress);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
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
