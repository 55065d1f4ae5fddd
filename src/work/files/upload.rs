//! Sends local files as one tar stream. Each appears whole or not at all.

use std::collections::HashSet;
use std::path::Path;

use indicatif::HumanBytes;
use tokio::sync::mpsc;

use super::pack::{Progress, pack};
use super::staging::Staging;
use super::survey::{Outgoing, RemoteFile, STAT, receipt, survey};
use super::tree::Tree;
use super::{Target, git_refs, resume};
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::{assign, quote};
use crate::base::text;
use crate::work::services::Services;

/// The most new paths that a job is told of. Every node looks each one up as the job starts.
pub const MAX_NEW_PATHS: usize = 200;
const WORTH_A_WARNING: u64 = 256 << 20;

/// Returns the outermost of the paths that it made, and those that it changed.
pub async fn upload(
    trees: Vec<Tree>,
    target: &Target<'_>,
    services: &Services,
    caller: &Caller,
) -> Result<Vec<String>> {
    let store = &services.store;
    if trees.is_empty() {
        return Ok(Vec::new());
    }
    let files = survey(trees, false, store, target, caller).await?;
    if files.is_empty() {
        return store.set_sending(target.id, false).map(|()| Vec::new());
    }
    git_refs::keep_commits(&files, target, caller).await?;
    store.set_sending(target.id, true)?;
    let name = random_hex(8);
    let _claim = services.claims.for_use(&name).await;
    let stage = format!("{}/uploads/{name}", target.root());
    let offsets = resume::offsets(&files, &stage, &services.claims.names(), target, caller).await?;
    let resumed: u64 = offsets.values().sum();
    if resumed > 0 {
        caller.note(format!("Resuming: {} arrived earlier.", HumanBytes(resumed)));
    }
    let total = files.iter().map(|file| file.item.size).sum::<u64>().saturating_sub(resumed);
    let count = text::count(files.iter().filter(|file| !file.item.is_dir).count(), "file");
    if total > WORTH_A_WARNING {
        caller.warn(format!(
            "sending {}; list what the job does not need in .skyignore",
            HumanBytes(total)
        ));
    }

    let kept =
        format!("{}/replaced/{}", target.dir, jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3f"));
    let script = format!(
        "{}{}{}cd {} && receive && share_with_nodes || exit\nsection sent\nexec <\"$stage/paths\"\n{STAT}",
        assign("stage", &stage),
        assign("kept", &kept),
        include_str!("receive.sh"),
        quote(target.dir),
    );
    let displaced: Vec<_> = files.iter().filter(|file| file.there == RemoteFile::Foreign).collect();
    let displaced =
        displaced.first().map(|first| text::and_more(first.local.display(), displaced.len()));
    let (progress, (chunks, input)) =
        (Progress::new(format!("Sending {count}"), total, caller), mpsc::channel(4));
    let packing = tokio::task::spawn_blocking(move || {
        pack(&files, &Staging::of(&files, &offsets), chunks, progress).map(|sent| (files, sent))
    });
    let unpacked = target.site.pool.feed(caller, &script, input).await?;
    let (files, sent) = packing.await.context("packing the files failed")??;
    if let Some(which) = displaced.filter(|_| unpacked.has("placing")) {
        caller.warn(format!("the cluster had another version of {which}; that is kept in {kept}"));
    }
    if ["No space left", "quota exceeded"].iter().any(|words| unpacked.stderr.contains(words)) {
        // The parts of large files that have arrived are removed, since they would keep the disk full.
        let _ = target.site.run(caller, &format!("remove_tree {}", quote(&stage))).await;
    }
    if unpacked.has("vanished") {
        return Err(target.vanished());
    }
    let unpacked = unpacked.or(|| {
        Error::new(format!("cannot write the files to {} on {}", target.dir, target.site.name))
            .hint("check its permissions and your quota; the setting `workdir` chooses another shared directory")
    })?;
    let arrived = receipt(&files, &unpacked);
    store.record_sent(target.id, &arrived)?;
    if files.iter().zip(sent).any(|(file, sent)| sent && !arrived.contains_key(file.key())) {
        return Err(target.vanished());
    }
    store.set_sending(target.id, false)?;
    caller.waiting("");
    caller.note(format!("Sent {count} ({}).", HumanBytes(total)));
    Ok(new_paths(&files, target))
}

fn new_paths(files: &[Outgoing], target: &Target<'_>) -> Vec<String> {
    let paths = |older: bool| {
        files
            .iter()
            .filter(move |file| (file.there == RemoteFile::Older) == older)
            .map(|file| file.remote.as_path())
    };
    let new: HashSet<&Path> = paths(false).collect();
    let outermost =
        paths(false).filter(|path| path.parent().is_none_or(|parent| !new.contains(parent)));
    outermost
        .chain(paths(true))
        .take(MAX_NEW_PATHS)
        .map(|path| format!("{}/{}", target.dir, path.display()))
        .collect()
}
