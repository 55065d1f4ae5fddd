//! Brings a directory home: one listing, and one tar stream of what differs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, Bytes};
use tokio::sync::mpsc::Receiver;

use crate::caller::{Caller, Event};
use crate::error::{Context, Error, Result};
use crate::relay::{Input, Piece, Stream};
use crate::shell::{self, quote};
use crate::text;

const NO_SUCH_PATH: u8 = 44;
/// Has this host forget that it missed the path, as `tow_notice` does for a job.
const NOTICE: &str = r#"at=; IFS=/ read -ra parts <<<"${path#/}"
[[ -e $path ]] || for part in "${parts[@]}"; do true <"$at/"; at+=/$part; link / "$at"; done 2>/dev/null
"#;
/// Below this, a download shows no progress.
const QUICK_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct Fetched {
    pub files: usize,
    bytes: u64,
    newer_here: Vec<PathBuf>,
}

impl Fetched {
    pub fn tell(&self, local: &str, caller: &Caller) {
        caller.note(format!("Fetched {self} into {local}."));
        if let Some(path) = self.newer_here.first() {
            caller.warn(format!(
                "newer here, so left alone: {}",
                text::and_more(path.display(), self.newer_here.len())
            ));
        }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.newer_here.extend(other.newer_here);
        Self { files: self.files + other.files, bytes: self.bytes + other.bytes, ..self }
    }
}

impl std::fmt::Display for Fetched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", text::count(self.files, "file"), indicatif::HumanBytes(self.bytes))
    }
}

struct Listed {
    path: PathBuf,
    kind: u8,
    size: u64,
    modified: SystemTime,
}

/// Copies the files named like `pattern` into the directory `local`. `find` is shell text that
/// sets `path`, which may also be one file. `None` if there is no such path.
pub async fn download(
    open: impl Fn(String) -> Stream,
    find: &str,
    pattern: &str,
    local: &Path,
    caller: &Caller,
) -> Result<Option<Fetched>> {
    let enter = format!(
        "{find}{NOTICE}[[ -e $path ]] || exit {NO_SUCH_PATH}\n\
         if [[ -d $path ]]; then top=. follow=; else top=./${{path##*/}} path=${{path%/*}}/ follow=-h; fi\ncd \"$path\" || exit\n"
    );
    let run = |script: String| open(shell::join(["open_script", &(enter.clone() + &script)]));
    let list = format!(
        "find -H \"$top\" -print0 2>/dev/null | xargs -0r stat --cached=never &>/dev/null\n\
find -H \"$top\" -ignore_readdir_race -name {} \\( -type f -o -type l -o -type d \\) -printf '%y %s %T@ %p\\0'",
        quote(pattern)
    );
    let listing = run(list).collect().await?;
    if listing.status == NO_SUCH_PATH {
        return Ok(None);
    }
    let mut fetched = Fetched::default();
    let mut wanted = HashMap::new();
    for file in listing.stdout.split(|byte| *byte == 0).filter_map(parse) {
        let here = fs::symlink_metadata(local.join(&file.path)).ok();
        match here.and_then(|here| Some((here.modified().ok()?, here))) {
            Some((_, here)) if file.kind == b'd' && here.is_dir() => {}
            Some((_, here))
                if file.kind == b'l' && here.is_symlink() && here.len() == file.size => {}
            Some((at, here)) if at == file.modified && here.len() == file.size => {}
            Some((at, here)) if (at > file.modified && !here.is_symlink()) || here.is_dir() => {
                fetched.newer_here.push(local.join(file.path))
            }
            _ => {
                fetched.files += usize::from(file.kind != b'd');
                fetched.bytes += if file.kind == b'f' { file.size } else { 0 };
                wanted.insert(file.path.clone(), file);
            }
        }
    }
    let mut complaints = listing.stderr;
    if !wanted.is_empty() {
        let Stream { input, output } = run("tar -c $follow --null --no-recursion --hard-dereference --warning=no-file-changed --warning=no-file-removed -T - || [[ $? == 1 ]]".into());
        let names =
            wanted.keys().flat_map(|path| [b"./", path.as_os_str().as_bytes(), b"\0"].concat());
        let _ = input.send(Input::Data(names.collect()));
        let _ = input.send(Input::Eof);
        let mut reader = Reader {
            output,
            chunk: Bytes::new(),
            complaints: String::new(),
            exited: false,
            done: 0,
            total: fetched.bytes,
            caller: caller.clone(),
        };
        let local = local.to_owned();
        let unpacking = tokio::task::spawn_blocking(move || {
            unpack(&mut reader, &wanted, &local)
                .context(format_args!("cannot fetch into {}", local.display()))?;
            Ok::<_, Error>(reader.complaints)
        });
        complaints += &unpacking.await.context("the download failed")??;
        caller.waiting("");
    }
    match complaints.is_empty() {
        true => Ok(Some(fetched)),
        false => Err(Error::new("not every file could be read on the cluster")
            .quoting(&complaints)
            .hint("the others were fetched")),
    }
}

fn parse(line: &[u8]) -> Option<Listed> {
    let mut words = line.splitn(4, |byte| *byte == b' ');
    let mut word = || str::from_utf8(words.next()?).ok();
    let (kind, size, (seconds, fraction)) =
        (word()?.bytes().next()?, word()?.parse().ok()?, word()?.split_once('.')?);
    let modified =
        UNIX_EPOCH + Duration::new(seconds.parse().unwrap_or(0), fraction.get(..9)?.parse().ok()?);
    let path = inside(Path::new(OsStr::from_bytes(words.next()?)))?;
    Some(Listed { path, kind, size, modified })
}

fn inside(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Each file appears whole, with the time that it had when it was listed.
fn unpack(reader: &mut Reader, wanted: &HashMap<PathBuf, Listed>, local: &Path) -> io::Result<()> {
    fs::create_dir_all(local)?;
    let (local, staging) =
        (local.canonicalize()?, tempfile::Builder::new().prefix(".tow-gather-").tempdir_in(local)?);
    let fresh = staging.path().join("file");
    for entry in tar::Archive::new(&mut *reader).entries()? {
        let mut entry = entry?;
        let Some(file) = inside(&entry.path()?).and_then(|path| wanted.get(&path)) else {
            continue;
        };
        let target = local.join(&file.path);
        let parent = if file.kind == b'd' { &target } else { target.parent().unwrap_or(&local) };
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
        if file.kind != b'd' {
            entry.unpack(&fresh)?;
            if entry.header().entry_type().is_file() {
                fs::File::open(&fresh)?.set_modified(file.modified)?;
            }
            fs::rename(&fresh, target)?;
        }
    }
    io::copy(reader, &mut io::sink()).map(drop)
}

struct Reader {
    output: Receiver<Piece>,
    chunk: Bytes,
    complaints: String,
    exited: bool,
    done: u64,
    total: u64,
    caller: Caller,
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
