//! `jobs logs` and `jobs gather`, which read shared storage from the login node.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Managed;
use crate::api::{JobsGather, JobsLogs};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::shell::{assign, quote};
use crate::base::{locked, timing};
use crate::model::filter::{RunFilter, RunKind};
use crate::model::slurm::container;
use crate::model::state::{ManagedState, Reason};
use crate::script::layout::{self, WORKDIR};
use crate::site::relay::Relays;
use crate::store::RunRecord;
use crate::work::files::{Fetched, Source};
use crate::work::logs::{Read, Reader, Style};
use crate::work::{files, storage};

const DOWNLOADS_AT_ONCE: usize = 3;
/// How many of a pool's members one download fetches.
const MEMBERS_IN_DOWNLOAD: usize = 100;

impl Managed {
    /// Shows each job's tasks in turn, and returns which jobs those were.
    pub async fn logs(self: &Arc<Self>, request: &JobsLogs, caller: &Caller) -> Result<RunFilter> {
        let mut filter = request.filter()?;
        let mut jobs = self.chosen(&filter)?;
        if filter.ids.is_empty() && filter.names.is_empty() && jobs.len() > 1 {
            let (first, last) = (jobs[0], jobs.split_off(jobs.len() - 1)[0]);
            caller.note(format!("Showing job {last}, the last of its sweep; `tow jobs logs {first}-{last}` shows all."));
            jobs = vec![last];
        }
        filter = filter.narrowed_to(&jobs);
        self.follow_retries(&filter, caller).await?;
        let mut shown = false;
        for job in &jobs {
            let mut runs = self.services.store.runs(&RunFilter::job(*job))?;
            runs.retain(|run| run.is_task(request.task.as_deref()));
            runs.sort_by_key(|run| run.auxiliary);
            if let Some(rank) = request.rank {
                self.keep_those_with_rank(&mut runs, rank)?;
            }
            if let Some(run) = runs.first().filter(|_| jobs.len() > 1) {
                caller.note(format!("Job {job}: {} {}", run.name, run.label).trim_end());
            }
            for run in &runs {
                self.show((*job, run.task as usize), jobs.len() > 1, request, caller).await?;
                shown = true;
                if jobs.len() == 1 {
                    self.show_broken_worker(*job, request, caller).await?;
                }
            }
        }
        if !shown {
            let (which, task) = (
                super::cancel::named(jobs.iter().copied()),
                request.task.as_deref().unwrap_or_default(),
            );
            return Err(Error::new(format!("there is no task {task} in {which}"))
                .kind(Kind::NoSuchJob)
                .hint(format!("`tow jobs queue {}` lists its tasks", jobs[0])));
        }
        Ok(filter)
    }

    /// Of one job's runs. It is an error if none has that rank.
    fn keep_those_with_rank(&self, runs: &mut Vec<RunRecord>, rank: u32) -> Result<()> {
        let Some(RunRecord { job, launch, .. }) = runs.first().cloned() else { return Ok(()) };
        if runs[0].is_script {
            return Err(Error::usage(format!("job {job} is an sbatch script, which has one log"))
                .hint("leave out --rank; `srun --label` in the script marks each task's lines"));
        }
        let launch = self.services.store.launch(launch)?;
        let ranks = |run: &RunRecord| {
            let task = run.task as usize;
            let nodes = launch.target(&run.site).stages[task].placement.nodes;
            nodes.max(launch.stages[task].points.len() as u32)
        };
        let most = runs.iter().map(ranks).max().unwrap_or(1);
        if rank >= most {
            return Err(Error::usage(format!("job {job} has no rank {rank}"))
                .hint(format!("its ranks are 0 to {}", most - 1)));
        }
        runs.retain(|run| rank < ranks(run));
        Ok(())
    }

    /// With `numbered`, each line's label has the job's id.
    pub(super) async fn show(
        self: &Arc<Self>,
        (job, task): (u32, usize),
        numbered: bool,
        request: &JobsLogs,
        caller: &Caller,
    ) -> Result<()> {
        let filter = &RunFilter::job(job);
        let mut changes = self.changes.subscribe();
        let (mut reader, mut grew_at, began) =
            (None::<(String, Reader)>, Instant::now(), Instant::now());
        loop {
            let trouble = self.news(filter, caller).await?;
            let run = self.services.store.runs(filter)?.into_iter().nth(task);
            let run =
                run.ok_or_else(|| Error::new(format!("job {job} was removed with `tow clean`")))?;
            let last = run.state.is_final() || !request.follow;
            let waits = matches!(run.state, ManagedState::Pending | ManagedState::Recovering)
                && began.elapsed() > timing::NOTICEABLE;
            let subject =
                if run.as_worker().is_some() { "The worker".into() } else { format!("Job {job}") };
            let why = self
                .why_member_waits(&run)?
                .or(run.explanation())
                .filter(|_| waits && !last)
                .map(|why| format!("{subject} waits: {why}"));
            caller.waiting(trouble.or(why).unwrap_or_default());
            // A directory that is looked for too early may stay hidden.
            let has_log = run.has_begun || (run.as_worker().is_some() && run.attempt > 1);
            if has_log && !(run.is_script && run.started_at.is_none()) {
                let launch = self.services.store.launch(run.launch)?;
                let nodes = launch.target(&run.site).stages[task].placement.nodes;
                let name = run.task_name.as_ref().unwrap_or(&run.name);
                let name = if numbered { format!("{name} #{job}") } else { name.clone() };
                let points = launch.stages[task].points.clone();
                // A script's two are its stdout and its stderr.
                let ranks = if run.is_script { 2 } else { nodes.max(points.len() as u32) };
                let ranks = request.rank.map_or(0..ranks, |rank| rank..rank + 1);
                let style = Style {
                    name,
                    alone: nodes == 1,
                    color: request.color,
                    points,
                    bare: run.is_script || run.in_pool.is_some() || request.rank.is_some(),
                };
                // Slurm empties a script's log when it starts again after a requeue.
                let script = launch.target(&run.site).stage(&run).task.script();
                let is_emptied =
                    script.is_some_and(|own| own.script().option("open-mode") != Some("append"));
                // While it waits, the log is still that of the run before.
                let to_come = u32::from(run.state == ManagedState::Recovering);
                let starts = if is_emptied { run.recoveries.saturating_sub(to_come) } else { 0 };
                let source = format!("{} {starts}", run.logs());
                reader.take_if(|(own, _)| {
                    *own != source && (!is_emptied || run.state != ManagedState::Recovering)
                });
                let (_, reader) = reader.get_or_insert_with(|| {
                    (source, Reader::new(&run.logs(), ranks, style, request.tail))
                });
                let output = async {
                    self.reach(&run.site_key(), caller)
                        .await?
                        .run(caller, &reader.script(false))
                        .await
                }
                .await;
                match output {
                    Err(error) if error.kind == Kind::NoAnswer && request.follow => {}
                    output => match reader.take(output?, last, caller).await? {
                        Read::Complete => return self.advise(&run, caller).await,
                        Read::More => continue,
                        Read::Some => grew_at = Instant::now(),
                        Read::Nothing => {}
                    },
                }
            } else if last {
                return Ok(());
            }
            let change =
                tokio::time::timeout(timing::log_poll(grew_at.elapsed()) * 4, changes.changed());
            caller.unless_gone(async { Ok(change.await.is_ok()) }).await?;
        }
    }

    async fn advise(&self, run: &RunRecord, caller: &Caller) -> Result<()> {
        if run.reason == Some(Reason::NoContainer) {
            let log = self
                .reach(&run.site_key(), caller)
                .await?
                .run(caller, &format!("tail -c 3000 {}/setup-0.log", quote(&run.logs())))
                .await?;
            caller.note(format!("hint: {}", container::hint(&log.text(""))));
        }
        Ok(())
    }

    /// Several jobs get a folder each, named by id. Returns the local directory.
    pub async fn gather(self: &Arc<Self>, request: JobsGather, caller: &Caller) -> Result<PathBuf> {
        let filter = crate::api::newest(&request.jobs);
        self.freshen(&filter, timing::JOBS_FRESH, caller).await?;
        let jobs = self.chosen(&filter)?;
        self.warn_of_pools(&filter, caller)?;
        let first = self.services.store.runs(&RunFilter::job(jobs[0]))?;
        // The members of a script's array share a workdir.
        let is_one_array =
            first.iter().any(|run| run.is_script && jobs[jobs.len() - 1] < run.launch + run.jobs);
        let several = (jobs.len() > 1 && !is_one_array) || request.remote.is_none();
        // Jobs that share a store would each fetch the same files.
        let in_stores = std::sync::Mutex::new(HashSet::new());
        // A pipeline's tasks share a workdir.
        let mut last_workdir = String::new();
        let runs = self.services.store.each_run(&filter)?.filter(|run| {
            run.as_ref().map_or(true, |run| {
                run.has_begun
                    && (std::mem::replace(&mut last_workdir, run.workdir.clone()) != run.workdir
                        || request.remote.is_none())
            })
        });
        let (local, relays) = (caller.origin.resolve(&request.local), Arc::new(Relays::default()));
        let mut of_members = HashMap::new();
        if several {
            let remote = request.remote.as_deref();
            let fetching = self.gather_members(&filter, remote, &local, &relays, caller);
            of_members = caller.unless_gone(fetching).await?;
        }
        let runs =
            runs.filter(|run| !run.as_ref().is_ok_and(|run| of_members.contains_key(&run.job)));
        let fetch = async |run: Result<RunRecord>| {
            let run = run?;
            let site = self.reach(&run.site_key(), caller).await?;
            let mut into = if several { local.join(run.job.to_string()) } else { local.clone() };
            if run.tasks > 1 && (request.remote.is_none() || run.workdir.starts_with(&run.dir)) {
                into.push(format!("task-{}", run.task));
            }
            let open = |script| relays.open_on_login_node(&site, caller, script);
            let download = async |path: &str, pattern, into: &Path| {
                files::download(
                    open,
                    &assign("path", path),
                    pattern,
                    into,
                    &self.services.store,
                    caller,
                )
                .await
            };
            let Some(remote) = &request.remote else {
                return download(&run.logs(), "*.log", &into).await;
            };
            let launch = self.services.store.launch(run.launch)?;
            let (stages, dir) = (
                &launch.target(&run.site).stages,
                run.workdir.trim_end_matches(WORKDIR).trim_end_matches('/'),
            );
            for stage in stages {
                match storage::locate(&stage.blueprint.mounts, remote, dir)? {
                    Some(path) if path.starts_with(dir) => {
                        return download(&path, "*", &into).await;
                    }
                    Some(path) if locked(&in_stores).insert(path.clone()) => {
                        return download(&path, "*", &local).await;
                    }
                    Some(_) => return Ok(Some(Fetched::default())),
                    None => {}
                }
            }
            let path = |node| {
                let workdir = if node == 0 {
                    run.workdir.clone()
                } else {
                    layout::workdir(&layout::node_dir(dir, node))
                };
                in_workdir(&workdir, remote)
            };
            let apart = stages
                .iter()
                .filter(|own| own.blueprint.node_workdirs)
                .map(|own| own.placement.nodes)
                .max();
            let Some(nodes) = apart else { return download(&path(0), "*", &into).await };
            let mut all = Vec::new();
            for node in 0..nodes {
                all.extend(download(&path(node), "*", &into.join(format!("hosts_{node}"))).await?);
            }
            Ok(all.into_iter().reduce(Fetched::and))
        };
        let fetching = stream::iter(runs)
            .map(fetch)
            .buffer_unordered(DOWNLOADS_AT_ONCE)
            .try_collect::<Vec<_>>();
        let mut all = caller.unless_gone(fetching).await?;
        all.extend(of_members.into_values().map(Some));
        let (asked, found) = (all.len(), all.iter().flatten().count());
        let what = request.remote.as_deref().unwrap_or("log");
        let Some(fetched) = all.into_iter().flatten().reduce(Fetched::and) else {
            return Err(Error::new(format!("none of these jobs has `{what}` yet")).hint("a path starts in the job's workdir; `tow jobs queue` shows which jobs have started"));
        };
        if request.remote.is_some() && (several || jobs.len() == 1) {
            self.write_parameters(filter.narrowed_to(&jobs), &local, several).await?;
        }
        fetched.tell(&request.local, caller);
        if found < asked {
            caller.warn(format!("{} of {asked} jobs have no {what}", asked - found));
        }
        Ok(local)
    }

    /// Fetches the logs of pools' members, or a path in their workdirs, many in one download. Returns what has come
    /// of each job. Any other is still to be fetched by itself.
    async fn gather_members(
        &self,
        jobs: &RunFilter,
        remote: Option<&str>,
        local: &Path,
        relays: &Arc<Relays>,
        caller: &Caller,
    ) -> Result<HashMap<u32, Fetched>> {
        let (store, mut all) = (&self.services.store, HashMap::new());
        let pattern = if remote.is_some() { "*" } else { "*.log" };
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
                let site = self.reach(&first.site_key(), caller).await?;
                let open = |script| relays.open_on_login_node(&site, caller, script);
                let from = (&*first.launch_dir, &*sources);
                let fetched =
                    files::download_many(open, from, pattern, local, store, caller).await?;
                all.extend(runs.iter().zip(fetched).filter_map(|(run, own)| Some((run.job, own?))));
            }
        }
        Ok(all)
    }
}

fn in_workdir(workdir: &str, remote: &str) -> String {
    format!("{workdir}/{}", remote.trim_start_matches("~/sky_workdir"))
}
