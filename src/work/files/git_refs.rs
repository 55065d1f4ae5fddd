//! Keeps the commits that were made on the cluster when a sync writes over the refs that lead to them.
//!
//! Only git's plain files are read, so neither side needs git itself.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;

use super::Target;
use super::survey::{Outgoing, RemoteFile};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;

/// Prints `COMMIT NAME` for the packed refs, the log of the stash, and `NAME:COMMIT` for the loose refs.
const LIST_REFS: &str = "read_optional packed-refs && \
    section stashes && read_optional logs/refs/stash && section loose && \
    find . -type f \\( -path ./HEAD -o -path './refs/*' \\) -exec grep -H '' {} + -o -path ./objects -prune";

const STASH: &str = "refs/stash";

/// The git directory of which this file holds a ref, and the file's path in it.
fn split(path: &Path) -> Option<(&str, &str)> {
    let path = path.to_str()?;
    let inside = path.find("/.git/")? + "/.git".len();
    let start = path[inside..].find("/refs/").or_else(|| path[inside..].find("/reftable/"));
    let at = start.map(|at| inside + at).or_else(|| path.rfind('/'))?;
    let (dir, name) = (&path[..at], &path[at + 1..]);
    let holds_ref = start.is_some() || name == "HEAD" || name == "packed-refs";
    (holds_ref && !dir.ends_with("/logs")).then_some((dir, name))
}

/// Before anything is sent, gives a branch of its own to each commit that the sync would leave without a ref.
pub async fn keep_commits(files: &[Outgoing], target: &Target<'_>, caller: &Caller) -> Result<()> {
    let mut repositories = BTreeMap::<&str, Vec<(&str, &Outgoing)>>::new();
    for file in files.iter().filter(|file| !file.item.is_dir) {
        split(&file.remote)
            .into_iter()
            .for_each(|(dir, name)| repositories.entry(dir).or_default().push((name, file)));
    }
    let new_dirs: HashSet<_> = files
        .iter()
        .filter(|file| file.item.is_dir && file.there != RemoteFile::Older)
        .map(|file| &*file.remote)
        .collect();
    for (dir, outgoing) in
        repositories.into_iter().filter(|(dir, _)| !new_dirs.contains(Path::new(dir)))
    {
        let (name, file) = outgoing[0];
        let local = file.local.ancestors().nth(name.split('/').count()).unwrap_or(&file.local);
        if outgoing.iter().any(|(name, file)| {
            *name == "reftable/tables.list" && file.there == RemoteFile::Foreign
        }) {
            return Err(Error::new(format!("the refs of {} have changed both here and on the cluster, so nothing was sent", local.display()))
                .hint("push or fetch the cluster's commits and remove its .git there, or list .git in .skyignore"));
        }
        let path = format!("{}/{dir}", target.dir);
        let script = format!("is_absent {0} || {{ cd {0} && {LIST_REFS}; }}", quote(&path));
        let output =
            target.site.run(caller, &script).await?.or(|| target.site.unreadable(&path))?;
        let (packed, loose) = (output.text(""), output.text("loose"));
        let packed = packed
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(commit, name)| (name, (commit, "packed-refs")));
        let loose = loose.lines().filter_map(|line| line.strip_prefix("./")?.split_once(':'));
        let refs: BTreeMap<_, _> =
            packed.chain(loose.map(|(name, commit)| (name, (commit, name)))).collect();
        let stashes = output.text("stashes");
        let top = refs.get(STASH).map(|(commit, _)| *commit);
        let earlier = (stashes.lines().filter_map(|line| line.split(' ').nth(1)))
            .filter(|commit| Some(*commit) != top)
            .map(|commit| (STASH, (commit, STASH)));
        let at_risk = refs.into_iter().chain(earlier).filter(|(name, (commit, stored_in))| {
            let is_commit =
                commit.len() >= 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
            let is_overwritten = outgoing.iter().any(|(own, _)| own == name || own == stored_in);
            is_commit
                && is_overwritten
                && !name.starts_with("refs/remotes/")
                && !was_here(local, name, commit)
        });
        for (name, (commit, _)) in at_risk {
            keep_commit(name, commit, (&path, local), target, caller).await?;
        }
    }
    Ok(())
}

/// Writes a ref for the commit in the cluster's git directory `path`, whose counterpart here is `local`.
async fn keep_commit(
    name: &str,
    commit: &str,
    (path, local): (&str, &Path),
    target: &Target<'_>,
    caller: &Caller,
) -> Result<()> {
    let branch = branch_for(name, commit);
    let keeps_name = is_free(local, name);
    let file = if keeps_name { name.into() } else { format!("refs/heads/{branch}") };
    let script = format!(
        "cd {} && file={} && mkdir -p \"${{file%/*}}\" && echo {commit} >\"$file\"",
        quote(path),
        quote(&file)
    );
    target
        .site
        .run(caller, &script)
        .await?
        .or(|| Error::new("cannot keep the cluster's commit, so nothing was sent"))?;
    if keeps_name {
        return Ok(());
    }
    caller.warn(format!(
        "the cluster's {} has commit {} of its own; it is kept there as the branch {branch}",
        name.trim_start_matches("refs/heads/"),
        &commit[..10]
    ));
    Ok(())
}

/// Whether the local repository has or had the commit, so that it was sent and not made there.
fn was_here(git: &Path, name: &str, commit: &str) -> bool {
    let own = is_below(name).then(|| [name.into(), format!("logs/{name}")]);
    let mut files = own.into_iter().flatten().chain(["packed-refs".into(), "logs/HEAD".into()]);
    files.any(|file: String| {
        fs::read(git.join(file))
            .is_ok_and(|text| memchr::memmem::find(&text, commit.as_bytes()).is_some())
    })
}

/// A ref's name comes from the cluster, and is used as a path.
fn is_below(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Whether it names a branch that only the cluster has, which can then stay as a file of its own.
fn is_free(git: &Path, name: &str) -> bool {
    let packed = fs::read(git.join("packed-refs")).unwrap_or_default();
    let meets =
        |other: &str| Path::new(name).starts_with(other) || Path::new(other).starts_with(name);
    name.starts_with("refs/heads/")
        && is_below(name)
        && fs::symlink_metadata(git.join(name))
            .is_err_and(|e| e.kind() == std::io::ErrorKind::NotFound)
        && !String::from_utf8_lossy(&packed).split_whitespace().any(meets)
}

fn branch_for(name: &str, commit: &str) -> String {
    let short = name.trim_start_matches("refs/").trim_start_matches("heads/");
    let plain = short.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
    let suffix = format!("-{}", &commit[..7]);
    format!("cluster-{}{suffix}", plain.trim_start_matches("cluster-").trim_end_matches(&suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_files_that_hold_refs() {
        for (path, expected) in [
            ("w/.git/HEAD", Some(("w/.git", "HEAD"))),
            ("w/.git/refs/heads/a/b", Some(("w/.git", "refs/heads/a/b"))),
            ("w/.git/modules/m/packed-refs", Some(("w/.git/modules/m", "packed-refs"))),
            ("w/.git/logs/refs/heads/a", None),
            ("w/.git/logs/HEAD", None),
            ("w/.git/index", None),
            ("w/refs/HEAD", None),
        ] {
            assert_eq!(split(Path::new(path)), expected);
        }
        assert_eq!(branch_for("refs/heads/cluster-a-b-1234567", "12345678"), "cluster-a-b-1234567");
    }
}
