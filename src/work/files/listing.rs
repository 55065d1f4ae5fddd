//! A cluster's listing of the files to gather, checked before any name or link in it is used. No I/O.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// For `find -printf`: three fields for each file. They follow two with the directory's own path, as
/// it was entered and with its links resolved.
pub const FORMAT: &str = r"%y %s %T@ %C@\0%p\0%l\0";

#[derive(Debug, PartialEq)]
pub enum FileKind {
    File,
    Directory,
    /// With a target that stays inside the gathered directory.
    Link(PathBuf),
}

pub struct Listed {
    /// Below the gathered directory.
    pub path: PathBuf,
    pub kind: FileKind,
    pub size: u64,
    pub modified: SystemTime,
    /// Changes whenever the file does, or another takes its place.
    pub stamp: String,
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<Listed>,
    /// Links that lead out of the directory. Here they would lead to some other file.
    pub outward_links: Vec<PathBuf>,
    /// Names that could not be trusted.
    pub refused: Vec<PathBuf>,
}

impl Listing {
    /// `tops` are the gathered directory's own two paths.
    fn add(&mut self, [about, name, target]: [&Path; 3], tops: &[&Path]) {
        match file(about, name) {
            Some(file) if file.kind != FileKind::Link(PathBuf::new()) => self.files.push(file),
            Some(link) => match inward(&link.path, target, tops) {
                Some(to) => self.files.push(Listed { kind: FileKind::Link(to), ..link }),
                None => self.outward_links.push(link.path),
            },
            None => self.refused.push(name.into()),
        }
    }
}

fn fields(bytes: &[u8]) -> Vec<&Path> {
    bytes.split(|byte| *byte == 0).map(|field| Path::new(OsStr::from_bytes(field))).collect()
}

pub fn parse(bytes: &[u8]) -> Listing {
    let fields = fields(bytes);
    let (tops, rest) = fields.split_at(fields.len().min(2));
    let mut listing = Listing::default();
    rest.as_chunks().0.iter().for_each(|row| listing.add(*row, tops));
    listing
}

/// Reads what `list_many.sh` prints for these paths. Each that it has listed comes with the directory that its
/// files' names start from: the path itself, or a file's parent. A link must stay inside that one directory.
pub fn parse_many<'a>(bytes: &[u8], paths: &[&'a Path]) -> Vec<Option<(&'a Path, Listing)>> {
    let fields = fields(bytes);
    let (heads, rest) = fields.split_at(fields.len().min(paths.len() * 3));
    let heads = heads.as_chunks::<3>().0;
    let start = |(at, path): (usize, &&'a Path)| match heads.get(at)?[0].to_str()? {
        "d" => Some((*path, Listing::default())),
        "f" => Some((path.parent()?, Listing::default())),
        _ => None,
    };
    let mut all = Vec::from_iter(paths.iter().enumerate().map(start));
    let positions: HashMap<_, _> = paths.iter().copied().zip(0_usize..).collect();
    for [path, about, name, target] in rest.as_chunks().0 {
        let Some(&at) = inside(path).and_then(|path| positions.get(&*path)) else { continue };
        let Some((directory, listing)) = &mut all[at] else { continue };
        match name.strip_prefix(Path::new(".").join(directory)) {
            Ok(name) => listing.add([about, name, target], &heads[at][1..]),
            Err(_) => listing.refused.push(name.into()),
        }
    }
    all
}

fn file(about: &Path, name: &Path) -> Option<Listed> {
    let stamp = about.to_str()?;
    let [kind, size, modified, _] = stamp.split(' ').collect::<Vec<_>>()[..] else { return None };
    let kind = match kind {
        "f" => FileKind::File,
        "d" => FileKind::Directory,
        "l" => FileKind::Link(PathBuf::new()),
        _ => return None,
    };
    let (seconds, fraction) = modified.split_once('.')?;
    let age =
        Duration::new(seconds.parse::<i64>().ok()?.max(0) as u64, fraction.get(..9)?.parse().ok()?);
    let path =
        inside(name).filter(|path| kind == FileKind::Directory || path.file_name().is_some())?;
    Some(Listed {
        path,
        kind,
        size: size.parse::<i64>().ok()?.try_into().ok()?,
        modified: UNIX_EPOCH.checked_add(age)?,
        stamp: stamp.into(),
    })
}

/// The path without its `.`, unless it could lead out of a directory.
pub fn inside(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// A relative target for the link, if it stays inside. `..` may only come first: after a name, which
/// may be another link, there is no telling where it leads.
fn inward(link: &Path, target: &Path, tops: &[&Path]) -> Option<PathBuf> {
    let depth = link.components().count() - 1;
    if target.is_absolute() {
        let below = inside(
            tops.iter()
                .filter(|top| top.is_absolute())
                .find_map(|top| target.strip_prefix(top).ok())?,
        )?;
        let shared =
            link.iter().take(depth).zip(&below).take_while(|(one, other)| one == other).count();
        let to: PathBuf = std::iter::repeat_n(OsStr::new(".."), depth - shared)
            .chain(below.iter().skip(shared))
            .collect();
        return Some(if to.as_os_str().is_empty() { ".".into() } else { to });
    }
    let parts: Vec<_> = target.components().filter(|part| *part != Component::CurDir).collect();
    let ups = parts.iter().take_while(|part| **part == Component::ParentDir).count();
    let stays = ups <= depth && !parts[ups..].contains(&Component::ParentDir);
    (stays && !target.as_os_str().is_empty()).then(|| target.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_comes_only_if_it_stays_inside() {
        for (link, target, expected) in [
            ("latest", "ckpt-1", Some("ckpt-1")),
            ("a/b", "../c", Some("../c")),
            ("a/b", "/w/out/a/c", Some("c")),
            ("a/b", "/w/out", Some("..")),
            ("a/b", "../../c", None),
            ("a", "dot/../x", None),
            ("a", "/etc/passwd", None),
            ("a", "/w/out/../x", None),
        ] {
            let found = inward(Path::new(link), Path::new(target), &[Path::new("/w/out")]);
            assert_eq!(found, expected.map(PathBuf::from), "{link} -> {target}");
        }
    }

    #[test]
    fn of_many_directories_each_keeps_to_itself() {
        let row = |top: &str, kind: &str, name: &str, target: &str| {
            format!("{top}\0{kind} 1 5.0000000000 1.0000000000\0{name}\0{target}\0")
        };
        let rows = [
            "d\0/l/1\0/real/1\0f\0/l/2\0/real/2\0\0\0\0".into(),
            row("./1/.", "f", "./1/./a", ""),
            row("./1/.", "l", "./1/./own", "/real/1/a"),
            row("./1/.", "l", "./1/./up", "../2/a"),
            row("./1/.", "l", "./1/./other", "/l/2/a"),
            row("./1/.", "f", "./1/../2/b", ""),
            row("./1/.", "f", "./2/c", ""),
            row("./2/a", "f", "./2/a", ""),
            row("./3/.", "f", "./3/./a", ""),
        ];
        let all = parse_many(rows.concat().as_bytes(), &["1", "2/a", "3"].map(Path::new));
        let describe = |(directory, own): (&Path, Listing)| {
            let files = Vec::from_iter(own.files.iter().map(|file| &file.path));
            format!("{directory:?} {files:?} {:?} {:?}", own.outward_links, own.refused)
        };
        assert_eq!(
            Vec::from_iter(all.into_iter().map(|own| own.map(describe).unwrap_or_default())),
            [r#""1" ["a", "own"] ["up", "other"] ["../2/b", "./2/c"]"#, r#""2" ["a"] [] []"#, ""]
        );
    }

    #[test]
    fn names_and_numbers_are_checked() {
        let row = |about: &str, name: &str| format!("{about} 1.0000000000\0{name}\0\0");
        let ordinary = "f 1 5.0000000000";
        let rows = [
            row(ordinary, "./a"),
            row(ordinary, "../a"),
            row(ordinary, "/a"),
            row(ordinary, "."),
            row("f 1 99999999999999999999.0000000000", "b"),
            row("p 1 5.0000000000", "c"),
        ];
        let listing = parse(format!("/w\0/w\0{}", rows.concat()).as_bytes());
        assert_eq!(
            (listing.files.len(), &*listing.files[0].path, listing.refused.len()),
            (1, Path::new("a"), 5)
        );
    }
}
