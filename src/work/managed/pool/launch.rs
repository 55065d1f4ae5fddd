//! `jobs launch --workers` and `--pool`, and the launch of workers that `jobs pool apply` shares with the first.

use std::sync::Arc;

use super::super::launch::{Plan, Request};
use super::super::prepare::{self, Prepared};
use super::super::{inodes, spread};
use super::Managed;
use super::notices::{warn_of_gpus, warn_of_shared_code};
use crate::api::JobsLaunched;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::{text, timing};
use crate::model::filter::{RunFilter, RunKind};
use crate::model::gpu::GpuName;
use crate::model::plan::{Placement, Room};
use crate::model::settings::Scope;
use crate::model::task::{MOST_WORKERS, PoolSize, Recovery, Resources, Share, Sweep, Task};
use crate::script::{JobSpec, ManagedIdentity, PoolRole, Stage, Stored};
use crate::store::{LaunchRecord, PoolLink, PoolVersion, StageRecord};
use crate::work::placement::PlaceOptions;

/// The seconds before its time limit at which a worker stops its members, unless their task says more.
const GRACE: u32 = 15;

/// What makes a launch one of workers.
pub struct WorkersPlan {
    pub name: Option<String>,
    /// `None` for a new pool.
    pub home: Option<String>,
    /// The number of its first worker.
    pub first: u32,
    pub version: PoolVersion,
    /// The directory of the only launch that they serve, if that is on one site.
    pub sweep: Option<String>,
}

impl WorkersPlan {
    pub(super) fn new(name: Option<String>, size: PoolSize) -> Self {
        let version = PoolVersion {
            number: 1,
            size,
            fingerprint: String::new(),
            is_blue_green: false,
            is_down: false,
            applied_at: timing::now(),
            claimant: random_hex(16),
        };
        Self { name, home: None, first: 1, version, sweep: None }
    }

    /// A worker goes on in a new slot for as long as it is needed, and leaves errors to its members.
    pub fn recovery(of_task: &Recovery) -> Recovery {
        let grace = if of_task.on_timeout > 0 { of_task.grace } else { GRACE };
        Recovery { on_timeout: u32::MAX, grace, ..Recovery::default() }
    }
}

/// Refuses what neither a worker nor a member can be, and takes out what they do without.
pub(super) fn fit_to_pool(request: &mut Request, caller: &Caller) -> Result<()> {
    let refuse = |what: &str, instead: &str| {
        Err(Error::usage(format!("a pool cannot run {what}")).hint(instead.to_string()))
    };
    let [task] = &mut request.tasks[..] else {
        return refuse("a pipeline or a group", "launch each task by itself, with --depends-on");
    };
    if task.nodes() > 1 {
        return refuse(
            "a task of several nodes",
            "launch it without a pool, or with --num-nodes 1",
        );
    } else if !task.per_host.is_empty() {
        return refuse("a task with `per_host`", "start the ranks in `run`, or use no pool");
    }
    let mut ignored = Vec::new();
    ignored.extend(task.callback.take().map(|_| "event_callback"));
    ignored.extend(task.start_within.take().map(|_| "wait_for_scheduling_timeout"));
    ignored.extend(task.policy.take().map(|_| "utilization_policy"));
    for wanted in &mut task.alternatives {
        ignored.extend(
            wanted.recovery.as_mut().and_then(|own| own.signal.take()).map(|_| "timeout_signal"),
        );
        ignored.extend((!std::mem::take(&mut wanted.ports).is_empty()).then_some("ports"));
    }
    let ignored = indexmap::IndexSet::<_>::from_iter(ignored);
    if !ignored.is_empty() {
        caller.warn(format!("ignored in a pool: {}", text::list(ignored)));
    }
    Ok(())
}

fn require_run(task: &Task) -> Result<()> {
    match task.run {
        Some(_) => Ok(()),
        None => {
            Err(Error::usage("a pool's job needs a `run`")
                .hint("give a command, or a task with `run`"))
        }
    }
}

/// The members of one launch.
struct Members {
    plan: Plan,
    id: u32,
    token: String,
    /// By the name of each site that the workers could have: how many go there, and what each asks for.
    sites: Vec<(String, u32, Resources, Share)>,
}

impl Managed {
    pub(in super::super) async fn launch_on_workers(
        self: &Arc<Self>,
        mut request: Request,
        workers: u32,
        options: PlaceOptions,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        if workers > MOST_WORKERS {
            return Err(Error::usage(format!("a pool has at most {MOST_WORKERS} workers"))
                .hint("ask for fewer; each runs many jobs"));
        }
        fit_to_pool(&mut request, caller)?;
        require_run(&request.tasks[0])?;
        let setup = request.tasks[0].setup.as_deref().unwrap_or_default();
        if let Some(name) = request.varying.iter().find(|name| text::uses_variable(setup, name)) {
            return Err(Error::usage(format!(
                "`setup` uses {name}, which differs between the jobs, and a worker runs it once"
            ))
            .hint("move that part to `run`, or leave out --workers"));
        }
        let (jobs, name) = (request.sweep.jobs(), request.name());
        let plan = request.without_placing();
        request.tasks[0].alternatives.iter_mut().for_each(Resources::fill_card);
        let size = PoolSize::of_sweep(workers.min(jobs));
        let mut of_workers =
            self.plan_workers(request, WorkersPlan::new(None, size), options, caller).await?;
        let share = |wanted: &Resources| {
            let part = wanted.gpu.as_ref().and_then(|gpu| gpu.part);
            Share { gpus: part.unwrap_or(0), ..Share::default() }
        };
        warn_of_gpus(&plan.tasks[0], share(&of_workers.sites[0][0].candidate.wanted), caller);
        warn_of_shared_code(&of_workers, caller);
        describe_workers(&of_workers, &format!("{} of {name}", text::count(jobs, "job")), caller);
        caller.warn_all(inodes::pool_warning(jobs, Some((&of_workers, size.most))));
        if !options.will_submit {
            return Ok(JobsLaunched { job_ids: Vec::new() });
        }
        caller
            .confirm(format!(
                "Launch {} on {}?",
                text::count(jobs, "job"),
                text::count(size.most, "worker")
            ))
            .await?;

        let (id, token) = (self.services.store.reserve_ids(jobs)?, random_hex(8));
        let is_on_one_site = of_workers.sites.len() == 1;
        for own in of_workers.workers.iter_mut().filter(|_| is_on_one_site) {
            own.sweep = Some(format!("{id}-{token}"));
        }
        let prepared = self.prepare_workers(&mut of_workers, &name, caller).await?;
        let rooms = Vec::from_iter(
            prepared.counts.iter().map(|count| Room { free: *count, total: *count }),
        );
        let sites =
            of_workers.sites.iter().zip(share_among(jobs, &rooms)).map(|(choices, count)| {
                let wanted = &choices[0].candidate.wanted;
                (choices[0].site.name.clone(), count, wanted.clone(), share(wanted))
            });
        let members = Members { plan, id, token, sites: sites.collect() };
        let store_workers = || self.store_prepared(&prepared, &of_workers);
        self.launch_members(
            members,
            &prepared.launch,
            prepared.commits[0].clone(),
            store_workers,
            caller,
        )
        .await
    }

    pub(in super::super) async fn launch_on_pool(
        self: &Arc<Self>,
        mut request: Request,
        name: &str,
        dry_run: bool,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        let (store, pool) = (&self.services.store, self.pool_named(name, true)?);
        fit_to_pool(&mut request, caller)?;
        let task = &request.tasks[0];
        require_run(task)?;
        let asks_slurm = |own: &Scope| {
            own.time.is_some()
                || own.account.is_some()
                || own.qos.is_some()
                || !own.sbatch_options.is_empty()
        };
        let of_workers = [
            ("setup", task.setup.is_some()),
            ("workdir", task.workdir.is_some()),
            ("file_mounts", !task.mounts.is_empty()),
            ("volumes", !task.volumes.is_empty()),
            ("hooks", !task.hooks.is_empty()),
            ("image_id", task.alternatives.iter().any(|own| own.image.is_some())),
            (
                "infra",
                task.alternatives.iter().any(|own| own.site.is_some() || own.partition.is_some()),
            ),
            (
                "time, account or sbatch options",
                task.settings.iter().any(|layer| asks_slurm(&layer.global)),
            ),
        ];
        let ignored =
            text::list(of_workers.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name));
        if !ignored.is_empty() {
            caller.warn(format!("ignored, since the pool's workers have their own: {ignored}; `tow jobs pool apply` changes those"));
        }
        let (jobs, plan) = (request.sweep.jobs(), request.without_placing());
        let (newest, size) = (pool.newest(), pool.version().size);
        let workers =
            store.runs(&RunFilter { jobs: Some(size.most.max(1)), ..RunFilter::launch(newest) })?;
        let mut rooms = Vec::new();
        for target in &newest.targets {
            let total = workers.iter().filter(|run| run.site == target.site).count() as u32;
            let busy =
                RunFilter::default().on(&target.key()).unfinished().of_kinds(&[RunKind::Member]);
            rooms.push(Room { free: total.saturating_sub(store.count(&busy)?), total });
        }
        let mut sites = Vec::new();
        for (target, count) in newest.targets.iter().zip(share_among(jobs, &rooms)) {
            let placement = &target.stages[0].placement;
            let (wanted, misfit) = choose_for(&plan.tasks[0], placement);
            let share = Share::of(wanted);
            if count > 0 {
                let each = share.describe(gpu_name(placement)).unwrap_or("a whole worker".into());
                caller.note(format!(
                    "{} on the pool {name} ({}), {}with {each}",
                    text::count(jobs.min(count), "job"),
                    target.site,
                    if jobs.min(count) > 1 { "each " } else { "" }
                ));
                caller.warn_all(misfit);
                warn_of_gpus(&plan.tasks[0], share, caller);
            }
            sites.push((target.site.clone(), count, wanted.clone(), share));
        }
        caller.warn_all(inodes::pool_warning(jobs, None));
        if size.most == 0 {
            caller.warn(format!("the pool has no workers, so its jobs wait; `tow jobs pool apply -p {name} --workers 1` adds one"));
        }
        if dry_run {
            return Ok(JobsLaunched { job_ids: Vec::new() });
        }
        caller.confirm(format!("Launch {} on {name}?", text::count(jobs, "job"))).await?;
        // It may have been changed or taken down while the question was open.
        let pool = self.pool_named(name, true)?;
        self.forgive_workers(&pool, false).await?;
        let members = Members { plan, id: store.reserve_ids(jobs)?, token: random_hex(8), sites };
        let commit = workers.first().and_then(|run| run.git_commit.clone());
        self.launch_members(members, newest, commit, || Ok(()), caller).await
    }

    /// Places the task as a pool's workers.
    pub(super) async fn plan_workers(
        self: &Arc<Self>,
        mut request: Request,
        workers: WorkersPlan,
        options: PlaceOptions,
        caller: &Caller,
    ) -> Result<Plan> {
        // It has ids for as many as it may ever be resized to.
        (request.sweep, request.depends_on) = (Sweep::of(MOST_WORKERS), Vec::new());
        let plan = caller.unless_gone(self.place_request(request, options, caller)).await?;
        Ok(Plan { workers: Some(workers), ..plan })
    }

    pub(super) async fn prepare_workers(
        &self,
        plan: &mut Plan,
        name: &str,
        caller: &Caller,
    ) -> Result<Prepared> {
        let id = self.services.store.reserve_worker_ids()?;
        self.prepare_somewhere(plan, id, name, worker_shares, caller).await
    }

    /// `store_workers` is called once nothing else can fail.
    async fn launch_members(
        self: &Arc<Self>,
        Members { plan, id, token, sites }: Members,
        workers: &LaunchRecord,
        commit: Option<String>,
        store_workers: impl FnOnce() -> Result<()>,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        let (mut launch, secrets) = prepare::new_launch(&plan, id, &plan.name());
        launch.token = token;
        launch.pool = workers.pool.clone().map(|link| PoolLink { version: None, ..link });
        let (stem, mut counts) = (prepare::task_id_stem(&launch.name), Vec::new());
        for (site, count, wanted, share) in sites {
            let (mut target, recovery) =
                (workers.target(&site).clone(), wanted.recovery.unwrap_or_default());
            let placed = &mut target.stages[0];
            let Stored::Values(of_worker) = &placed.task else { return Err(Error::bug()) };
            let mut job = JobSpec::new(
                &plan.tasks[0],
                &workers.name,
                &placed.placement,
                &user_name(),
                stem.clone(),
            );
            job.identity.managed =
                Some(ManagedIdentity { jobs: launch.jobs, tasks: 1, index: 0, group: None });
            launch.stages = vec![StageRecord {
                recovery: recovery.clone(),
                points: Vec::new(),
                start_within: None,
                ports: Vec::new(),
            }];
            let (has_secrets, pool) = (!secrets[0].is_empty(), Some(PoolRole::Member(share)));
            placed.task = Stored::Values(
                Stage { job, recovery, has_secrets, pool, ..(**of_worker).clone() }.into(),
            );
            placed.sources.clear();
            target.revisions.clear();
            launch.targets.push(target);
            counts.push(count);
        }
        let claims = vec![self.services.claims.for_use(&launch.dir_name()).await];
        let prepared = Prepared::new(launch, counts, vec![commit], claims);
        let writing = async {
            self.write_prepared(&prepared, &plan, &secrets, caller)
                .await
                .map_err(|(_, error)| error)
        };
        caller.unless_gone(writing).await?;
        store_workers()?;
        self.store_prepared(&prepared, &plan)?;
        self.submit_now(&prepared.launch, caller).await?;
        self.tell_outputs(&RunFilter::launch(&prepared.launch), prepared.launch.jobs == 1, caller)?;
        Ok(JobsLaunched { job_ids: (id..id + prepared.launch.jobs).collect() })
    }
}

/// Like `spread::share`, but a site with no place at all gets nothing.
pub(super) fn share_among(total: u32, rooms: &[Room]) -> Vec<u32> {
    let open = Vec::from_iter(rooms.iter().copied().filter(|room| room.total > 0));
    let mut shares = spread::share(total, &open).into_iter();
    rooms.iter().map(|room| if room.total > 0 { shares.next().unwrap_or(0) } else { 0 }).collect()
}

/// A pool of no workers still has one on record, by which it is found.
fn worker_shares(plan: &Plan) -> Vec<(u32, Option<u32>)> {
    let most = plan.workers.as_ref().map_or(1, |own| own.version.size.most.max(1));
    let rooms = Vec::from_iter(plan.sites.iter().map(|choices| choices[0].candidate.room));
    spread::spread(most, None, &rooms)
}

pub(super) fn describe_workers(plan: &Plan, purpose: &str, caller: &Caller) {
    let may_grow = (plan.workers.as_ref())
        .is_some_and(|own| own.name.is_some() && own.version.size.least < own.version.size.most);
    for (choices, (count, _)) in
        plan.sites.iter().zip(worker_shares(plan)).filter(|(_, (count, _))| *count > 0)
    {
        let workers = text::count(count, "worker");
        let heading = if may_grow { format!("Up to {workers}") } else { workers };
        caller.note(choices[0].describe(&format!("{heading} for {purpose}")));
    }
}

pub(in super::super) fn gpu_name(placement: &Placement) -> &str {
    placement.gpu.as_ref().map_or("GPU", |gpu| &gpu.name)
}

/// The task's alternative that suits such a worker best, and in what it does not.
fn choose_for<'a>(task: &'a Task, worker: &Placement) -> (&'a Resources, Option<String>) {
    let has_model = |wanted: &Resources| {
        wanted.gpu.as_ref().is_none_or(|own| {
            worker.gpu.as_ref().is_some_and(|gpu| own.distance(&GpuName::new(&gpu.model)).is_some())
        })
    };
    let fits = |wanted: &Resources| {
        let share = Share::of(wanted);
        share.gpus <= worker.gpus_per_node() * 1000
            && worker.cpus.is_none_or(|cpus| share.cpus <= cpus)
            && worker.memory.is_none_or(|memory| share.memory <= memory.0)
    };
    let rank = |wanted: &&Resources| (!has_model(wanted), !fits(wanted));
    let best = task.alternatives.iter().min_by_key(rank).unwrap_or(&task.alternatives[0]);
    let has = worker.resources();
    let misfit = match rank(&best) {
        (_, true) => Some(format!(
            "it asks for more than a worker's {has}, so it takes a whole one and gets no more"
        )),
        (true, _) => {
            Some(format!("it asks for another GPU than a worker's {has}, and gets the worker's"))
        }
        _ => None,
    };
    (best, misfit)
}
