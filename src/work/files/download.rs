//! Brings a directory home, or many at once: one listing, and one tar stream of what differs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::archive::{Folder, Reader, unpack};
use super::listing::{self, FileKind, Listed, Listing};
use super::tree::stamp;
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::shell::quote;
use crate::base::{shell, text};
use crate::site::relay::{Input, Stream};
use crate::store::{Manifest, Receipt, Store};

const NO_SUCH_PATH: u8 = 44;
/// Has this host forget that it missed the path, as `tow_notice` does for a job.
const NOTICE: &str = r#"at=; IFS=/ read -ra parts <<<"${path#/}"
[[ -e $path ]] || for part in "${parts[@]}"; do true <"$at/"; at+=/$part; link / "$at"; done 2>/dev/null
"#;
/// Archives the names on its stdin.
const TAR: &str = "tar -c $follow --null --no-recursion --hard-dereference --warning=no-file-changed --warning=no-file-removed -T - || [[ $? == 1 ]]";

#[derive(Default)]
pub struct Fetched {
    pub files: usize,
    bytes: u64,
    newer_here: Vec<PathBuf>,
    outward_links: Vec<PathBuf>,
}

impl Fetched {
    pub fn tell(&self, local: &str, caller: &Caller) {
        caller.note(format!("Fetched {self} into {local}."));
        let left = [
            ("newer here, so left alone", &self.newer_here),
            ("links that lead out of the directory are not fetched", &self.outward_links),
        ];
        for (why, paths) in left {
            caller.warn_all(
                paths
                    .first()
                    .map(|path| format!("{why}: {}", text::and_more(path.display(), paths.len()))),
            );
        }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.newer_here.extend(other.newer_here);
        self.outward_links.extend(other.outward_links);
        Self {
            files: self.files + other.files,
            bytes: self.bytes.saturating_add(other.bytes),
            ..self
        }
    }
}

impl std::fmt::Display for Fetched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", text::count(self.files, "file"), indicatif::HumanBytes(self.bytes))
    }
}

enum Verdict {
    Fetch,
    Same,
    NewerHere,
}

/// A copy that `gather` wrote, and that nobody has touched since, follows the cluster's file even
/// back in time. Any other file is replaced only by a newer one.
fn judge(file: &Listed, path: &Path, receipt: Option<&Receipt>) -> Verdict {
    let Ok(here) = fs::symlink_metadata(path) else { return Verdict::Fetch };
    let (own, at) = (receipt.filter(|receipt| receipt.here == stamp(&here)), here.modified().ok());
    let is_same = match &file.kind {
        FileKind::Directory => here.is_dir(),
        FileKind::Link(to) => fs::read_link(path).is_ok_and(|own| own == *to),
        FileKind::File => own.map_or(
            here.is_file() && at == Some(file.modified) && here.len() == file.size,
            |own| own.there == file.stamp,
        ),
    };
    match () {
        () if is_same => Verdict::Same,
        () if here.is_dir() || (own.is_none() && here.is_file() && at > Some(file.modified)) => {
            Verdict::NewerHere
        }
        () => Verdict::Fetch,
    }
}

/// Copies the files named like `pattern` into the directory `local`. `find` is shell text that
/// sets `path`, which may also be one file. `None` if there is no such path.
pub async fn download(
    open: impl Fn(String) -> Stream,
    find: &str,
    pattern: &str,
    local: &Path,
    store: &Store,
    caller: &Caller,
) -> Result<Option<Fetched>> {
    let enter = format!(
        "{find}{NOTICE}[[ -e $path ]] || {{ words=$(LC_ALL=C stat -L -- \"$path\" 2>&1); [[ $words == *@('No such file or'|'Not a')' directory' ]] && exit {NO_SUCH_PATH}; echo \"$words\" >&2; exit 1; }}\n\
         if [[ -d $path ]]; then top=. follow=; else top=./${{path##*/}} path=${{path%/*}}/ follow=-h; fi\ncd \"$path\" || exit\n"
    );
    let run = |script: String| open(shell::join(["open_script", &(enter.clone() + &script)]));
    let list = format!(
        "find -H \"$top\" -print0 2>/dev/null | xargs -0r stat --cached=never &>/dev/null\nprintf '%s\\0' \"$PWD\" \"$(pwd -P)\"\n\
         find -H \"$top\" -ignore_readdir_race -name {} \\( -type f -o -type l -o -type d \\) -printf '{}'",
        quote(pattern),
        listing::FORMAT
    );
    let output = run(list).collect().await?;
    if output.status == NO_SUCH_PATH {
        return Ok(None);
    }
    let mut transfer = Transfer::new(local, output.stderr);
    let fetched = transfer.add(listing::parse(&output.stdout), Path::new(""), local, store)?;
    transfer.carry_out(run, store, caller).await.map(|()| Some(fetched))
}

/// A path that `download_many` is to fetch.
pub struct Source {
    /// Below the parent on the cluster, and below another child of that than any other source.
    path: PathBuf,
    into: PathBuf,
}

impl Source {
    /// `None` unless the path is plainly below `parent`.
    pub fn new(parent: &str, path: &str, into: PathBuf) -> Option<Self> {
        Some(Self { path: listing::inside(Path::new(path).strip_prefix(parent).ok()?)?, into })
    }
}

/// Like `download` for each source, at about the cost of one. All their folders are in `local`. It passes over a
/// path that is not plainly a directory or a file, and gives `None` for it. `download` then tells what that is.
pub async fn download_many(
    open: impl Fn(String) -> Stream,
    (parent, sources): (&str, &[Source]),
    pattern: &str,
    local: &Path,
    store: &Store,
    caller: &Caller,
) -> Result<Vec<Option<Fetched>>> {
    let enter = format!("follow=; cd {} 2>/dev/null || exit\n", quote(parent));
    let run = |script: String| open(shell::join(["open_script", &(enter.clone() + &script)]));
    let paths = Vec::from_iter(sources.iter().map(|source| &*source.path));
    let list = format!(
        "{}{} {}",
        include_str!("list_many.sh"),
        shell::join(["list_many", pattern, listing::FORMAT]),
        shell::join(paths.iter().map(|path| path.display().to_string()))
    );
    let output = run(list).collect().await?;
    let (mut transfer, mut all) = (Transfer::new(local, output.stderr), Vec::new());
    for (source, listed) in sources.iter().zip(listing::parse_many(&output.stdout, &paths)) {
        let add = |(prefix, listing)| transfer.add(listing, prefix, &source.into, store);
        all.push(listed.map(add).transpose()?);
    }
    transfer.carry_out(run, store, caller).await.map(|()| all)
}

/// What one tar stream is to bring.
struct Transfer {
    folders: Vec<Folder>,
    /// For each folder, those that it had before.
    receipts: Vec<Manifest>,
    bytes: u64,
    complaints: String,
    /// What an error here starts with.
    failed: String,
}

impl Transfer {
    fn new(local: &Path, complaints: String) -> Self {
        let failed = format!("cannot fetch into {}", local.display());
        Self { folders: Vec::new(), receipts: Vec::new(), bytes: 0, complaints, failed }
    }

    /// Chooses which of the listed files to fetch into `local`. The archive will have them below `prefix`.
    fn add(
        &mut self,
        listing: Listing,
        prefix: &Path,
        local: &Path,
        store: &Store,
    ) -> Result<Fetched> {
        let refusal = |name: &PathBuf| format!("{}: not a file's name or kind\n", name.display());
        self.complaints.extend(listing.refused.iter().map(refusal));
        let mut fetched = Fetched { outward_links: listing.outward_links, ..Fetched::default() };
        if listing.files.is_empty() {
            return Ok(fetched);
        }
        let failed = format!("cannot fetch into {}", local.display());
        let local =
            fs::create_dir_all(local).and_then(|()| local.canonicalize()).context(&failed)?;
        let (receipts, mut wanted, mut done) =
            (store.gathered(&local)?, HashMap::new(), Vec::new());
        for file in listing.files {
            let path = local.join(&file.path);
            let receipt = receipts.get(path.as_os_str().as_bytes());
            let is_own = |here: fs::Metadata| receipt.is_some_and(|own| own.here == stamp(&here));
            // What `gather` wrote makes way for a directory, before anything is looked for below it.
            if file.kind == FileKind::Directory && fs::symlink_metadata(&path).is_ok_and(is_own) {
                fs::remove_file(&path).context(&failed)?;
            }
            match judge(&file, &path, receipt) {
                Verdict::Same => done.push(file),
                Verdict::NewerHere => fetched.newer_here.push(path),
                Verdict::Fetch => {
                    fetched.files += usize::from(file.kind != FileKind::Directory);
                    fetched.bytes = fetched.bytes.saturating_add(if file.kind == FileKind::File {
                        file.size
                    } else {
                        0
                    });
                    wanted.insert(file.path.clone(), file);
                }
            }
        }
        self.bytes = self.bytes.saturating_add(fetched.bytes);
        self.folders.push(Folder { prefix: prefix.into(), local, wanted, done });
        self.receipts.push(receipts);
        Ok(fetched)
    }

    /// `run` starts a script in the directory that the archive's names start from.
    async fn carry_out(
        self,
        run: impl Fn(String) -> Stream,
        store: &Store,
        caller: &Caller,
    ) -> Result<()> {
        let Self { mut folders, receipts, bytes, mut complaints, failed } = self;
        if !folders.is_empty() {
            let names = wanted_names(&folders);
            let mut reader = (!names.is_empty()).then(|| {
                let Stream { input, output } = run(TAR.into());
                let names = names
                    .iter()
                    .flat_map(|path| [b"./", path.as_os_str().as_bytes(), b"\0"].concat());
                let _ = input.send(Input::Data(names.collect()));
                let _ = input.send(Input::Eof);
                (Reader::new(output, bytes, caller), input)
            });
            let store = store.clone();
            let unpacking = tokio::task::spawn_blocking(move || {
                let unpacked =
                    reader.as_mut().map_or(Ok(()), |(reader, _)| unpack(reader, &mut folders));
                for (folder, old) in folders.iter().zip(&receipts) {
                    keep_receipts(&folder.done, old, &folder.local, &store)?;
                }
                unpacked.context(failed)?;
                let complaints = reader.map(|(reader, _)| reader.complaints).unwrap_or_default();
                Ok::<_, Error>((complaints, wanted_names(&folders)))
            });
            let (more, missed) = unpacking.await.context("the download failed")??;
            complaints += &more;
            if complaints.is_empty() {
                let missed = missed
                    .iter()
                    .map(|path| format!("{}: it changed while it was fetched\n", path.display()));
                complaints.extend(missed.take(10));
            }
            caller.waiting("");
        }
        match complaints.is_empty() {
            true => Ok(()),
            false => Err(Error::new("not every file could be read on the cluster")
                .quoting(&complaints)
                .hint("whatever could be read was fetched")),
        }
    }
}

/// As the archive has them.
fn wanted_names(folders: &[Folder]) -> Vec<PathBuf> {
    folders.iter().flat_map(|own| own.wanted.keys().map(|path| own.prefix.join(path))).collect()
}

/// Notes the copies that are now as on the cluster, and forgets those that are no longer here.
fn keep_receipts(done: &[Listed], old: &Manifest, local: &Path, store: &Store) -> Result<()> {
    let receipt = |file: &Listed| {
        let path = local.join(&file.path);
        let new =
            Receipt { here: stamp(&fs::symlink_metadata(&path).ok()?), there: file.stamp.clone() };
        let key = path.into_os_string().into_encoded_bytes();
        (old.get(&key) != Some(&new)).then_some((key, new))
    };
    let new =
        done.iter().filter(|file| file.kind != FileKind::Directory).filter_map(receipt).collect();
    let is_gone =
        |path: &&Vec<u8>| fs::symlink_metadata(std::ffi::OsStr::from_bytes(path)).is_err();
    store.record_gathered(&new, &old.keys().filter(is_gone).cloned().collect::<Vec<_>>())
}
