//! `sync` and `gather`: files to and from an allocation, once or for as long as the user watches.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Allocation, Allocations};
use crate::caller::Caller;
use crate::error::{Error, Kind, Result};
use crate::shell::{self, assign, quote};
use crate::sync::{self, Fetched, Sources, Synced, Target};
use crate::task::{Destination, Task};
use crate::{locked, timing};

#[derive(Serialize, Deserialize)]
pub struct Push {
    pub name: String,
    pub workdir: Option<String>,
    pub watch: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Gather {
    pub name: String,
    pub remote: String,
    pub local: String,
    pub watch: bool,
}

#[derive(Serialize, Deserialize)]
pub struct GatherLogs {
    pub name: String,
    pub job: Option<u32>,
}

/// Where a job's path is found.
enum Source {
    Shared(String),
    Nodes(String),
}

const NETWORK_FILE_SYSTEMS: &str =
    "nfs*|lustre|gpfs|beegfs|fhgfs|ceph|panfs|wekafs|smb*|cifs|fuse*";

impl Allocations {
    pub(super) async fn scan(&self, task: &Task, caller: &Caller) -> Result<Sources> {
        Sources::scan(task, caller, &self.services.paths.home).await
    }

    pub async fn push(&self, request: Push, caller: &Caller) -> Result<()> {
        let allocation = self.named(&request.name)?;
        if allocation.record().released {
            return allocation.state().gone().map_or(Ok(()), Err);
        }
        let mut trees = allocation.record().recipe.trees;
        if let Some(path) = &request.workdir {
            let top = Destination::Workdir(String::new());
            trees.retain(|(destination, _)| *destination != top);
            trees.insert(0, (top, caller.origin.resolve(path)));
        }
        if trees.is_empty() {
            return Err(Error::new(format!("no local files were ever sent to {}", request.name))
                .hint("name a directory with --workdir"));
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
                    let synced = allocation.send_files(&Task::default(), sources, caller).await?;
                    locked(&allocation.unnoticed).extend(synced.new_paths);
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
                Err(error) => bear(error, sent.is_some(), caller)?,
            };
            if !request.watch {
                return Ok(());
            }
            // A scan's notices would be the same each time.
            speaker = Caller::background(caller.origin.clone());
            caller.pause(pause).await?;
            allocation.state().gone().map_or(Ok(()), Err)?;
        }
    }

    pub async fn gather(&self, request: Gather, caller: &Caller) -> Result<()> {
        let allocation = self.named(&request.name)?;
        let local = caller.origin.resolve(&request.local);
        let mut first = true;
        loop {
            let began = Instant::now();
            let pause = match caller
                .unless_gone(allocation.gather(&request.remote, &local, caller))
                .await
            {
                Ok(None) if !request.watch => {
                    return Err(Error::new(format!("{} has no {}", request.name, request.remote))
                        .hint("a relative path starts in the workdir"));
                }
                Ok(fetched) => {
                    let fetched = fetched.unwrap_or_default();
                    if first || fetched.files > 0 {
                        fetched.tell(&request.local, caller);
                    }
                    timing::gather_poll(began.elapsed())
                }
                Err(error) => bear(error, !first, caller)?,
            };
            if !request.watch {
                return Ok(());
            }
            first = false;
            caller.pause(pause).await?;
        }
    }

    /// Returns the directory that they went to.
    pub async fn gather_logs(&self, request: GatherLogs, caller: &Caller) -> Result<PathBuf> {
        let allocation = self.named(&request.name)?;
        allocation.catch_up(caller).await?;
        allocation.reach(caller).await?;
        let (record, job) = (allocation.record(), allocation.state().job(request.job)?.clone());
        let local = caller.origin.home.join(format!("sky_logs/{}/{}", record.id, job.id));
        let path = assign("path", &format!("{}/jobs/{}", record.hold_dir(job.hold), job.id));
        // The head writes them, so only it is sure to have the last lines.
        let node = (allocation.state().is_ready() && !record.is_leaving()).then_some(0);
        let open = |script| allocation.open(node, false, script);
        match sync::download(open, &path, "*.log", &local, caller).await? {
            Some(_) if local.exists() => Ok(local),
            _ => Err(Error::new(format!("job {} has no log yet", job.id))
                .hint(format!("`tow queue {}` shows its state", record.name))),
        }
    }
}

/// A watch goes on through an outage, or a file that an editor has just moved.
fn bear(error: Error, watching: bool, caller: &Caller) -> Result<std::time::Duration> {
    if !watching || error.kind == Kind::Login || caller.is_gone() {
        return Err(error);
    }
    caller.warn(format!("{}; trying again", error.summary()));
    Ok(timing::PATIENCE / 4)
}

impl Allocation {
    pub(super) async fn send_files(
        &self,
        task: &Task,
        sources: Sources,
        caller: &Caller,
    ) -> Result<Synced> {
        if sources.is_empty() {
            return Ok(Synced::default());
        }
        let (site, record, roots) = (self.reach(caller).await?, self.record(), sources.roots());
        let target = Target::of(&site, &record);
        target.check(&sources, caller).await?;
        let _turn = self.syncing.lock().await;
        let synced =
            caller.unless_gone(target.sync(task, sources, &self.services.store, caller)).await?;
        self.set(|state| state.record.recipe.remember(roots));
        Ok(synced)
    }

    fn source(&self, path: &str) -> Source {
        let record = self.record();
        let below = |prefix: &str| {
            path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let in_container = record.placement.image.is_some();
        let in_volume = record.volumes.iter().find_map(|(inside, host)| {
            Some(format!("{}{}", host.host_path, below(inside)?)).filter(|path| !path.contains('$'))
        });
        match (below("~/sky_workdir").or(below("/root/sky_workdir")), below("~")) {
            (Some(rest), _) => Source::Shared(assign("path", &(record.workdir() + rest))),
            (_, Some(rest)) if in_container => Source::Nodes(format!("/root{rest}")),
            (_, Some(rest)) if record.real_home => {
                Source::Shared(format!("path=$HOME{}\n", quote(rest)))
            }
            (_, Some(rest)) => {
                Source::Shared(assign("path", &format!("{}/home{rest}", record.dir)))
            }
            _ if !path.starts_with('/') => {
                Source::Shared(assign("path", &format!("{}/{path}", record.workdir())))
            }
            _ if in_volume.is_some() || below(&record.dir).is_some() => {
                Source::Shared(assign("path", in_volume.as_deref().unwrap_or(path)))
            }
            _ => Source::Nodes(path.into()),
        }
    }

    /// `None` if there is no such path.
    async fn gather(
        self: &Arc<Self>,
        path: &str,
        local: &Path,
        caller: &Caller,
    ) -> Result<Option<Fetched>> {
        self.reach(caller).await?;
        let from_login = async |find: &str| {
            sync::download(|script| self.open(None, false, script), find, "*", local, caller).await
        };
        let path = match self.source(path) {
            Source::Shared(find) => return from_login(&find).await,
            Source::Nodes(path) => path,
        };
        self.catch_up(caller).await?;
        let record = self.record();
        if record.has_ended() {
            let gone = || {
                Error::new(format!(
                    "{path} is not on shared storage, and {} holds no nodes",
                    self.name
                ))
                .hint("keep outputs in the workdir")
            };
            let found = from_login(&assign("path", &path)).await?;
            return found.ok_or_else(gone).map(Some);
        }
        let boxed = record.placement.image.is_some();
        let view = if boxed {
            "await_sessions || exit\npath=/proc/$(<\"$door/pid\")/root$path\n"
        } else {
            ""
        };
        let find = assign("path", &path) + view;
        let shared = format!(
            "[[ {} != \"$HOME\"/* ]] || exit 0\n{find}case $(stat -f -c %T \"$path\") in {NETWORK_FILE_SYSTEMS}) ;; *) exit 1 ;; esac",
            quote(&path)
        );
        let on = |node| move |script| self.open(Some(node), boxed, script);
        if on(0)(shell::join(["open_script", &shared])).collect().await?.status == 0 {
            return sync::download(on(0), &find, "*", local, caller).await;
        }
        let each = (0..record.placement.nodes).map(async |node| {
            sync::download(on(node), &find, "*", &local.join(format!("hosts_{node}")), caller).await
        });
        let all: Vec<_> = join_all(each).await.into_iter().collect::<Result<_>>()?;
        Ok(all.into_iter().flatten().reduce(Fetched::and))
    }
}
