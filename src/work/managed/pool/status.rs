//! `jobs pool status` and `jobs pool logs`, and what a member's listing says of its pool.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::super::words::warn_of_stale;
use super::{Managed, Pool};
use crate::api::{JobsLogs, PoolLogs, PoolState, PoolStatus, PoolView, WorkerState, WorkerView};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::shell::assign;
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::site::relay::Relays;
use crate::store::RunRecord;
use crate::work::files;

impl Pool {
    /// `None` for one that is not needed.
    fn state_of(&self, worker: &RunRecord) -> Option<WorkerState> {
        let version = self.version();
        let is_wanted = match worker.launch == self.newest().id {
            true => worker.member() < version.size.most,
            false => version.is_blue_green,
        };
        let is_dismissed = worker.as_worker().is_some_and(|own| own.is_dismissed);
        Some(match worker.state {
            state if state.is_final() => {
                return (worker.is_broken() && worker.launch == self.newest().id && is_wanted)
                    .then_some(WorkerState::Failed);
            }
            _ if !is_wanted || is_dismissed => WorkerState::ShuttingDown,
            ManagedState::Pending if worker.slot.is_none() => WorkerState::Pending,
            ManagedState::Pending => WorkerState::Provisioning,
            ManagedState::Recovering if worker.node_list.is_empty() => WorkerState::Preempted,
            ManagedState::Starting | ManagedState::Recovering => WorkerState::Starting,
            ManagedState::Running => WorkerState::Ready,
            _ => WorkerState::ShuttingDown,
        })
    }
}

impl Managed {
    pub async fn pool_status(
        self: &Arc<Self>,
        request: PoolStatus,
        caller: &Caller,
    ) -> Result<Vec<PoolView>> {
        let store = &self.services.store;
        for pool in self.pools_named(&request.names)?.iter().filter(|_| request.refresh) {
            for key in store.busy_sites(&pool.workers())? {
                self.watcher(&key).expect_change();
            }
            let quiet = Caller::background(caller.origin.clone());
            warn_of_stale(self.freshen(&pool.workers(), Duration::ZERO, &quiet).await?, caller);
        }
        self.pools_named(&request.names)?.iter().map(|pool| self.pool_view(pool)).collect()
    }

    fn pool_view(&self, pool: &Pool) -> Result<PoolView> {
        let (store, version) = (&self.services.store, pool.version());
        let members = pool.members().unfinished();
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for run in
            store.runs(&RunFilter { states: vec![ManagedState::Running], ..members.clone() })?
        {
            jobs.entry(run.seat().map(|seat| seat.worker)).or_default().push(run.job);
        }
        let running_jobs = jobs.values().map(Vec::len).sum::<usize>() as u32;
        let view = |run: RunRecord| {
            let launch = pool.versions.iter().find(|launch| launch.id == run.launch)?;
            let worker_id = pool.number_of(&run);
            Some(WorkerView {
                worker_id,
                version: launch.version()?.number,
                status: pool.state_of(&run)?,
                details: run.explanation().map(|why| match run.state {
                    ManagedState::FailedSetup => format!("its setup failed: {why}"),
                    _ => why,
                }),
                job_ids: jobs.remove(&Some(worker_id)).unwrap_or_default(),
                slurm_job_id: run.slurm_id(),
                node_name: Some(run.node_list).filter(|name| !name.is_empty()),
                start_at: run.started_at,
                recovery_count: run.recoveries,
                resources: run.resources,
                region: run.site,
                zone: run.partition,
            })
        };
        let workers = Vec::from_iter(store.runs(&pool.workers())?.into_iter().filter_map(view));
        let has =
            |states: &[WorkerState]| workers.iter().any(|worker| states.contains(&worker.status));
        let status = match () {
            () if version.is_down => PoolState::ShuttingDown,
            () if has(&[WorkerState::Ready]) => PoolState::Ready,
            () if workers.iter().any(|own| {
                !matches!(own.status, WorkerState::Failed | WorkerState::ShuttingDown)
            }) =>
            {
                PoolState::ReplicaInit
            }
            () if has(&[WorkerState::Failed]) => PoolState::Failed,
            () => PoolState::NoReplica,
        };
        Ok(PoolView {
            name: pool.name.clone(),
            version: version.number,
            status,
            created_at: pool.versions[0].version().map_or(0, |first| first.applied_at),
            min_workers: version.size.least,
            max_workers: version.size.most,
            pending_jobs: store.count(&members)?.saturating_sub(running_jobs),
            running_jobs,
            workers,
        })
    }

    /// Why the members of this run's launch wait, if it is one that does.
    pub fn why_member_waits(&self, run: &RunRecord) -> Result<Option<String>> {
        let store = &self.services.store;
        if !run.waits_in_pool() {
            return Ok(None);
        }
        let Some(pool) = Pool::of(store, &store.launch(run.launch)?)? else { return Ok(None) };
        let workers = store.runs(&pool.workers().on(&run.site_key()).unfinished())?;
        let best =
            workers.iter().filter(|own| own.state <= ManagedState::Recovering).min_by_key(|own| {
                match own.state {
                    ManagedState::Running => 0,
                    ManagedState::Starting => 1,
                    _ => 2,
                }
            });
        Ok(Some(match best {
            None => format!("{} has no worker yet", pool.name),
            Some(worker) if worker.state == ManagedState::Running => {
                "it waits for a free worker".into()
            }
            Some(worker) => match worker.explanation() {
                Some(why) => format!("its workers are queued: {why}"),
                None => format!(
                    "its workers are starting; `tow jobs pool logs {}` shows their setup",
                    pool.name
                ),
            },
        }))
    }

    /// The run of the worker that has a member, if that runs.
    pub fn worker_of(&self, member: &RunRecord) -> Result<Option<RunRecord>> {
        let store = &self.services.store;
        let Some(seat) = member.seat().filter(|_| member.state == ManagedState::Running) else {
            return Ok(None);
        };
        let Some(pool) = Pool::of(store, &store.launch(member.launch)?)? else { return Ok(None) };
        Ok(store
            .runs(&pool.workers())?
            .into_iter()
            .find(|run| pool.number_of(run) == seat.worker && !run.has_left(seat)))
    }

    /// A member that has failed for its workers' `setup` or container has no log, so one of theirs is shown.
    pub(in super::super) async fn show_broken_worker(
        self: &Arc<Self>,
        job: u32,
        request: &JobsLogs,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        let run = store.runs(&RunFilter::job(job))?.pop();
        let Some(run) = run.filter(|run| run.reason == Some(Reason::NoPool)) else { return Ok(()) };
        let Some(pool) = Pool::of(store, &store.launch(run.launch)?)? else { return Ok(()) };
        let alike = RunFilter { states: vec![run.state], ..pool.workers().on(&run.site_key()) };
        let is_telling = |own: &RunRecord| own.has_begun || own.has_ended_in_silence();
        let Some(worker) = store.runs(&alike)?.into_iter().rfind(is_telling) else {
            return Ok(());
        };
        caller.note(format!("The log of worker {}:", pool.number_of(&worker)));
        self.show_log((worker.job, 0), false, request, caller).await
    }

    /// Returns the local directory, if it has one.
    pub async fn pool_logs(
        self: &Arc<Self>,
        request: PoolLogs,
        caller: &Caller,
    ) -> Result<Option<PathBuf>> {
        let (store, pool) = (&self.services.store, self.pool_named(&request.name, false)?);
        self.freshen(&pool.workers(), Duration::ZERO, caller).await?;
        let mut workers = store.runs(&pool.workers())?;
        workers.retain(|run| run.attempt > 0);
        let numbers = text::list(workers.iter().map(|run| pool.number_of(run)));
        let is_known = |number: &&u32| workers.iter().any(|run| pool.number_of(run) == **number);
        let unknown = request.workers.iter().find(|number| !is_known(number));
        if workers.is_empty() || unknown.is_some() {
            let which = unknown.map(|number| format!(" {number}")).unwrap_or_default();
            let hint = if workers.is_empty() {
                "a job starts one".into()
            } else {
                format!("its workers are {numbers}")
            };
            return Err(Error::new(format!("{} has not started a worker{which}", pool.name))
                .kind(Kind::NoSuchJob)
                .hint(hint));
        }
        workers.retain(|run| {
            request.workers.is_empty() || request.workers.contains(&pool.number_of(run))
        });
        if let Some(local) = &request.local {
            let (local, relays) =
                (caller.origin.resolve(local).join(&pool.name), Arc::new(Relays::default()));
            for run in workers.iter().filter(|run| run.has_begun || run.attempt > 1) {
                let site = self.reach(&run.site_key(), caller).await?;
                let open = |script| relays.open_on_login_node(&site, caller, script);
                let into = local.join(pool.number_of(run).to_string());
                files::download(open, &assign("path", &run.logs()), "*.log", &into, store, caller)
                    .await?;
            }
            return Ok(Some(local));
        } else if request.workers.len() > 1 {
            return Err(Error::usage("only one worker's log can be shown")
                .hint("name one, or fetch several with --sync-down"));
        }
        // One that has failed says the most, and then the newest version's first.
        let rank =
            |run: &&RunRecord| (std::cmp::Reverse(run.launch), !run.is_broken(), !run.has_begun);
        let Some(run) = workers.iter().min_by_key(rank) else { return Ok(None) };
        if workers.len() > 1 {
            caller.note(format!("Showing worker {}, of {numbers}.", pool.number_of(run)));
        }
        let PoolLogs { follow, tail, color, .. } = request;
        let request =
            JobsLogs { job: None, jobs: Vec::new(), task: None, follow, tail, color, rank: None };
        self.show_log((run.job, 0), false, &request, caller).await.map(|()| None)
    }
}
