//! `gather`: files from an allocation, once or for as long as the user watches.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;

use super::files::retry_delay;
use super::{Allocation, Allocations};
use crate::api::{Gather, GatherLogs};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::{assign, quote};
use crate::base::{shell, timing};
use crate::model::name::is_name;
use crate::script::layout::{self, WORKDIR};
use crate::work::files::Fetched;
use crate::work::{files, storage};

/// Where a job's path is found.
enum Source {
    Shared(String),
    Nodes(String),
    /// Below each node's own directory, with `node_workdirs`.
    NodeDirs(String),
}

const NETWORK_FILE_SYSTEMS: &str =
    "nfs*|lustre|gpfs|beegfs|fhgfs|ceph|panfs|wekafs|smb*|cifs|fuse*";

impl Allocations {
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
                Err(error) => retry_delay(error, !first, caller)?,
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
        let (record, job) = (allocation.record(), allocation.state().job(request.job_id)?.clone());
        // An older tow may have stored an id that it had not checked.
        let folder = if is_name(&record.id) { &record.id } else { "found" };
        let local = caller.origin.home.join(format!("sky_logs/{folder}/{}", job.id));
        let path = assign("path", &record.job_dir(&job));
        // The head writes them, so only it is sure to have the last lines.
        let node = (allocation.state().is_ready() && !record.is_leaving()).then_some(0);
        let open = |script| allocation.open(node, false, script);
        match files::download(open, &path, "*.log", &local, &self.services.store, caller).await? {
            Some(_) if local.exists() => Ok(local),
            _ => Err(Error::new(format!("job {} has no log yet", job.id))
                .hint(format!("`tow queue {}` shows its state", record.name))),
        }
    }
}

impl Allocation {
    fn source(&self, path: &str) -> Result<Source> {
        let record = self.record();
        if let Some(kept) = storage::locate(&record.blueprint.mounts, path, &record.dir)? {
            return Ok(Source::Shared(assign("path", &kept)));
        }
        let in_home = |rest: String| match record.blueprint.node_workdirs {
            true => Source::NodeDirs(rest),
            false => Source::Shared(assign("path", &format!("{}/{rest}", record.dir))),
        };
        let below = |prefix: &str| {
            path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let in_container = record.placement.image.is_some();
        let in_volume = record.volumes.iter().find_map(|(inside, host)| {
            Some(format!("{}{}", host.host_path, below(inside)?)).filter(|path| !path.contains('$'))
        });
        Ok(match (below("~/sky_workdir").or(below("/root/sky_workdir")), below("~")) {
            (Some(rest), _) => in_home(format!("{WORKDIR}{rest}")),
            (_, Some(rest)) if in_container => Source::Nodes(format!("/root{rest}")),
            (_, Some(rest)) if record.real_home => {
                Source::Shared(format!("path=$HOME{}\n", quote(rest)))
            }
            (_, Some(rest)) => in_home(format!("home{rest}")),
            _ if !path.starts_with('/') => in_home(format!("{WORKDIR}/{path}")),
            _ if in_volume.is_some() || below(&record.dir).is_some() => {
                Source::Shared(assign("path", in_volume.as_deref().unwrap_or(path)))
            }
            _ => Source::Nodes(path.into()),
        })
    }

    /// `None` if there is no such path.
    async fn gather(
        self: &Arc<Self>,
        path: &str,
        local: &Path,
        caller: &Caller,
    ) -> Result<Option<Fetched>> {
        self.reach(caller).await?;
        let from_login = async |find: &str, local: &Path| {
            files::download(
                |script| self.open(None, false, script),
                find,
                "*",
                local,
                &self.services.store,
                caller,
            )
            .await
        };
        let path = match self.source(path)? {
            Source::Shared(find) => return from_login(&find, local).await,
            Source::NodeDirs(rest) => {
                let (record, mut all) = (self.record(), Vec::new());
                for node in 0..record.placement.nodes {
                    let find =
                        assign("path", &format!("{}/{rest}", layout::node_dir(&record.dir, node)));
                    all.extend(from_login(&find, &local.join(format!("hosts_{node}"))).await?);
                }
                return Ok(all.into_iter().reduce(Fetched::and));
            }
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
            let found = from_login(&assign("path", &path), local).await?;
            return found.ok_or_else(gone).map(Some);
        }
        let boxed = record.placement.image.is_some();
        let view = if boxed {
            "await_sessions || exit\npath=/proc/$(<\"$session_dir/pid\")/root$path\n"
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
            return files::download(on(0), &find, "*", local, &self.services.store, caller).await;
        }
        let each = (0..record.placement.nodes).map(async |node| {
            files::download(
                on(node),
                &find,
                "*",
                &local.join(format!("hosts_{node}")),
                &self.services.store,
                caller,
            )
            .await
        });
        let all: Vec<_> = join_all(each).await.into_iter().collect::<Result<_>>()?;
        Ok(all.into_iter().flatten().reduce(Fetched::and))
    }
}
