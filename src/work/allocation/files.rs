//! `sync`: files to an allocation, once or for as long as the user watches.

use std::time::Instant;

use super::{Allocation, Allocations};
use crate::api::{FileChange, Push};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::timing;
use crate::model::task::{Destination, Task};
use crate::work::files::{MAX_NEW_PATHS, Sources, Synced, Target};

impl Allocations {
    pub(super) async fn scan(&self, task: &Task, caller: &Caller) -> Result<Sources> {
        Sources::scan(task, caller, &self.services.paths.home).await
    }

    /// The task's own files. With `sync`, also those that were sent before, as `tow sync` sends them.
    pub(super) async fn scan_for(
        &self,
        allocation: &Allocation,
        task: &Task,
        sync: bool,
        caller: &Caller,
    ) -> Result<Sources> {
        let own = self.scan(task, caller).await?;
        if !sync {
            return Ok(own);
        }
        let mut trees = allocation.record().recipe.trees;
        trees.retain(|(destination, _)| !own.goes_to(destination));
        let all = own.under(Sources::again(trees, caller, &self.services.paths.home).await?);
        if all.is_empty() { Err(nothing_to_sync(&allocation.name)) } else { Ok(all) }
    }

    /// Only a dry run returns the changes.
    pub async fn push(&self, request: Push, caller: &Caller) -> Result<Option<Vec<FileChange>>> {
        if request.dryrun && request.watch {
            return Err(Error::usage("a dry run looks once, and does not watch").hint("keep one"));
        }
        let allocation = self.named(&request.name)?;
        if allocation.record().released {
            return allocation.state().gone().map_or(Ok(None), Err);
        }
        let mut trees = allocation.record().recipe.trees;
        if let Some(path) = &request.workdir {
            let top = Destination::Workdir(String::new());
            trees.retain(|(destination, _)| *destination != top);
            trees.insert(0, (top, caller.origin.resolve(path)));
        }
        if trees.is_empty() {
            return Err(nothing_to_sync(&request.name));
        }
        if request.dryrun {
            let mut sources = Sources::again(trees, caller, &self.services.paths.home).await?;
            let (site, record) = (allocation.reach(caller).await?, allocation.record());
            sources.leave_out(&record.blueprint.mounts.all, caller);
            let (target, store) = (Target::of(&site, &record), &self.services.store);
            return target.preview(sources, request.delete, store, caller).await.map(Some);
        }
        let (mut sent, mut speaker) = (None, caller.clone());
        loop {
            let began = Instant::now();
            let round = async {
                let sources =
                    Sources::again(trees.clone(), &speaker, &self.services.paths.home).await?;
                let (pause, fingerprint) =
                    (timing::watch_poll(began.elapsed()), Some(sources.fingerprint()));
                if fingerprint != sent {
                    let present = request.delete.then(|| sources.clone());
                    let synced =
                        self.send_files(&allocation, &Task::default(), sources, caller).await?;
                    allocation.note(|state, _| state.unnoticed.extend(synced.new_paths)).await;
                    if let Some(present) = present {
                        let (site, record) = (allocation.reach(caller).await?, allocation.record());
                        let _turn = allocation.upload_turn.lock().await;
                        Target::of(&site, &record)
                            .prune(&present, &self.services.store, caller)
                            .await?;
                    }
                }
                Ok((pause, fingerprint))
            };
            let pause = match round.await {
                Ok((pause, fingerprint)) => {
                    if sent.is_none() {
                        caller.note(format!(
                            "{} is up to date.{}",
                            request.name,
                            if request.watch { " Watching for changes." } else { "" }
                        ));
                    }
                    sent = fingerprint;
                    pause
                }
                Err(error) => retry_delay(error, sent.is_some(), caller)?,
            };
            if !request.watch {
                return Ok(None);
            }
            // A scan's notices would be the same each time.
            speaker = Caller::background(caller.origin.clone());
            caller.pause(pause).await?;
            allocation.state().gone().map_or(Ok(()), Err)?;
        }
    }
}

fn nothing_to_sync(name: &str) -> Error {
    Error::new(format!("no local files were ever sent to {name}"))
        .hint("name a directory with --workdir")
}

/// How long `--watch` waits after an error, such as an outage or a moved file. Without it, the error stands.
pub(super) fn retry_delay(
    error: Error,
    watching: bool,
    caller: &Caller,
) -> Result<std::time::Duration> {
    if !watching || error.kind == Kind::Login || caller.is_gone() {
        return Err(error);
    }
    caller.warn(format!("{}; trying again", error.summary()));
    Ok(timing::PATIENCE / 4)
}

impl Allocations {
    pub(super) async fn send_files(
        &self,
        to: &Allocation,
        task: &Task,
        mut sources: Sources,
        caller: &Caller,
    ) -> Result<Synced> {
        if to.state().race().is_some() {
            to.wait_until_placed(caller).await?;
        }
        let record = to.record();
        sources.leave_out(&record.blueprint.mounts.all, caller);
        if sources.is_empty() {
            if self.services.store.is_sending(&record.id)? {
                caller.warn(format!(
                    "an upload to {} has not finished, so some files may be old; `tow sync` sends them",
                    to.name
                ));
            }
            return Ok(Synced::default());
        }
        let (site, roots) = (to.reach(caller).await?, sources.roots());
        let target = Target::of(&site, &record);
        target.check(task, &sources, caller).await?;
        let _turn = to.upload_turn.lock().await;
        let synced = caller.unless_gone(target.sync(task, sources, &self.services, caller)).await?;
        let paths = synced.new_paths.clone();
        to.note(|state, now| {
            state.record.recipe.remember(roots);
            state.just_sent.splice(..0, paths.into_iter().map(|path| (now.epoch, path)));
            state.just_sent.truncate(MAX_NEW_PATHS);
        })
        .await;
        Ok(synced)
    }
}
