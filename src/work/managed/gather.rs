//! `jobs gather`, which fetches logs or outputs from shared storage through the login node.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Managed;
use crate::api::JobsGather;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::assign;
use crate::base::{locked, timing};
use crate::model::filter::{RunFilter, RunKind};
use crate::script::layout::{self, WORKDIR};
use crate::site::Site;
use crate::site::relay::Relays;
use crate::store::RunRecord;
use crate::work::files::{Fetched, Source};
use crate::work::{files, storage};

const DOWNLOADS_AT_ONCE: usize = 3;
/// How many of a pool's members one download fetches.
const MEMBERS_IN_DOWNLOAD: usize = 100;

/// What the downloads of one command share.
struct Gathering<'a> {
    managed: &'a Managed,
    /// The path in each job's workdir. `None` stands for the logs.
    remote: Option<&'a str>,
    local: &'a Path,
    /// Whether each job gets a folder below `local`.
    in_folders: bool,
    relays: Arc<Relays>,
    /// The paths in stores that were asked for. Jobs that share a store would each fetch the same files.
    in_stores: Mutex<HashSet<String>>,
    caller: &'a Caller,
}

impl Managed {
    /// Several jobs get a folder each, named by id. Returns the local directory.
    pub async fn gather(self: &Arc<Self>, request: JobsGather, caller: &Caller) -> Result<PathBuf> {
        let (filter, remote) = (crate::api::newest(&request.jobs), request.remote.as_deref());
        self.freshen(&filter, timing::JOBS_FRESH, caller).await?;
        let jobs = self.chosen(&filter)?;
        self.warn_of_pools(&filter, caller)?;
        let first = self.services.store.runs(&RunFilter::job(jobs[0]))?;
        // The members of a script's array share a workdir.
        let is_one_array =
            first.iter().any(|run| run.is_script && jobs[jobs.len() - 1] < run.launch + run.jobs);
        let in_folders = (jobs.len() > 1 && !is_one_array) || remote.is_none();
        let local = caller.origin.resolve(&request.local);
        let gathering = Gathering {
            managed: self,
            remote,
            local: &local,
            in_folders,
            relays: Arc::default(),
            in_stores: Mutex::default(),
            caller,
        };
        let all = gathering.fetch_all(&filter).await?;
        let (asked, found) = (all.len(), all.iter().flatten().count());
        let what = remote.unwrap_or("log");
        let Some(fetched) = all.into_iter().flatten().reduce(Fetched::and) else {
            return Err(Error::new(format!("none of these jobs has `{what}` yet")).hint("a path starts in the job's workdir; `tow jobs queue` shows which jobs have started"));
        };
        if remote.is_some() && (in_folders || jobs.len() == 1) {
            self.write_parameters(filter.narrowed_to(&jobs), &local, in_folders).await?;
        }
        fetched.tell(&request.local, caller);
        if found < asked {
            caller.warn(format!("{} of {asked} jobs have no {what}", asked - found));
        }
        Ok(local)
    }
}

impl Gathering<'_> {
    /// Returns what has come of each run that was asked. `None` for one that has no such path.
    async fn fetch_all(&self, jobs: &RunFilter) -> Result<Vec<Option<Fetched>>> {
        // A pipeline's tasks share a workdir.
        let mut last_workdir = String::new();
        let runs = self.managed.services.store.each_run(jobs)?.filter(|run| {
            run.as_ref().map_or(true, |run| {
                run.has_begun
                    && (std::mem::replace(&mut last_workdir, run.workdir.clone()) != run.workdir
                        || self.remote.is_none())
            })
        });
        let mut of_members = HashMap::new();
        if self.in_folders {
            of_members = self.caller.unless_gone(self.fetch_members(jobs)).await?;
        }
        let runs =
            runs.filter(|run| !run.as_ref().is_ok_and(|run| of_members.contains_key(&run.job)));
        let fetching = stream::iter(runs)
            .map(async |run: Result<RunRecord>| self.fetch_run(run?).await)
            .buffer_unordered(DOWNLOADS_AT_ONCE)
            .try_collect::<Vec<_>>();
        let mut all = self.caller.unless_gone(fetching).await?;
        all.extend(of_members.into_values().map(Some));
        Ok(all)
    }

    async fn fetch_run(&self, run: RunRecord) -> Result<Option<Fetched>> {
        let site = self.managed.reach(&run.site_key(), self.caller).await?;
        let mut into = self.local.to_owned();
        if self.in_folders {
            into.push(run.job.to_string());
        }
        if run.tasks > 1 && (self.remote.is_none() || run.workdir.starts_with(&run.dir)) {
            into.push(format!("task-{}", run.task));
        }
        let Some(remote) = self.remote else {
            return self.download(&site, &run.logs(), &into).await;
        };
        let launch = self.managed.services.store.launch(run.launch)?;
        let stages = &launch.target(&run.site).stages;
        let dir = run.workdir.trim_end_matches(WORKDIR).trim_end_matches('/');
        for stage in stages {
            match storage::locate(&stage.blueprint.mounts, remote, dir)? {
                Some(path) if path.starts_with(dir) => {
                    return self.download(&site, &path, &into).await;
                }
                Some(path) if locked(&self.in_stores).insert(path.clone()) => {
                    return self.download(&site, &path, self.local).await;
                }
                Some(_) => return Ok(Some(Fetched::default())),
                None => {}
            }
        }
        let path = |node| match node {
            0 => in_workdir(&run.workdir, remote),
            _ => in_workdir(&layout::workdir(&layout::node_dir(dir, node)), remote),
        };
        let with_node_workdirs = stages.iter().filter(|own| own.blueprint.node_workdirs);
        let Some(nodes) = with_node_workdirs.map(|own| own.placement.nodes).max() else {
            return self.download(&site, &path(0), &into).await;
        };
        let mut all = Vec::new();
        for node in 0..nodes {
            all.extend(
                self.download(&site, &path(node), &into.join(format!("hosts_{node}"))).await?,
            );
        }
        Ok(all.into_iter().reduce(Fetched::and))
    }

    /// The names of the files that are wanted.
    fn pattern(&self) -> &'static str {
        if self.remote.is_some() { "*" } else { "*.log" }
    }

    async fn download(&self, site: &Arc<Site>, path: &str, into: &Path) -> Result<Option<Fetched>> {
        let open = |script| self.relays.open_on_login_node(site, self.caller, script);
        let store = &self.managed.services.store;
        files::download(open, &assign("path", path), self.pattern(), into, store, self.caller).await
    }

    /// Fetches the logs of pools' members, or a path in their workdirs, many in one download. Returns what has come
    /// of each job. Any other is still to be fetched by itself.
    async fn fetch_members(&self, jobs: &RunFilter) -> Result<HashMap<u32, Fetched>> {
        let Self { managed, remote, local, caller, .. } = *self;
        let (store, mut all) = (&managed.services.store, HashMap::new());
        for page in store.pages(&jobs.clone().of_kinds(&[RunKind::Member]))? {
            let mut runs = store.runs(&page)?;
            runs.retain(|run| run.has_begun);
            let together = |one: &RunRecord, next: &RunRecord| {
                (one.launch, &one.site) == (next.launch, &next.site)
            };
            for runs in runs.chunk_by(together).flat_map(|own| own.chunks(MEMBERS_IN_DOWNLOAD)) {
                let (first, launch) = (&runs[0], store.launch(runs[0].launch)?);
                let blueprint = &launch.target(&first.site).stages[0].blueprint;
                let is_mounted = |path| blueprint.mounts.find(path, &first.workdir).is_some();
                if blueprint.node_workdirs || remote.is_some_and(is_mounted) {
                    continue;
                }
                let source = |run: &RunRecord| {
                    let path = remote.map_or(run.logs(), |path| in_workdir(&run.workdir, path));
                    Source::new(&run.launch_dir, &path, local.join(run.job.to_string()))
                };
                let Some(sources) = runs.iter().map(source).collect::<Option<Vec<_>>>() else {
                    continue;
                };
                let site = managed.reach(&first.site_key(), caller).await?;
                let open = |script| self.relays.open_on_login_node(&site, caller, script);
                let from = (&*first.launch_dir, &*sources);
                let fetched =
                    files::download_many(open, from, self.pattern(), local, store, caller).await?;
                all.extend(runs.iter().zip(fetched).filter_map(|(run, own)| Some((run.job, own?))));
            }
        }
        Ok(all)
    }
}

fn in_workdir(workdir: &str, remote: &str) -> String {
    format!("{workdir}/{}", remote.trim_start_matches("~/sky_workdir"))
}
