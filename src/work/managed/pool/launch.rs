//! `jobs launch --workers` and `--pool`: launches of members.

use std::sync::Arc;

use super::super::inodes;
use super::super::plan::Plan;
use super::super::prepare::Prepared;
use super::super::records::{new_launch, task_id_stem};
use super::super::request::Request;
use super::super::run::gpu_name;
use super::super::spread::share_among;
use super::Managed;
use super::notices::{warn_of_gpus, warn_of_ignored_fields, warn_of_shared_code};
use super::plan::{WorkersPlan, describe_workers, fit_to_pool};
use crate::api::JobsLaunched;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::text;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::gpu::GpuName;
use crate::model::plan::{Placement, Room};
use crate::model::task::{MOST_WORKERS, PoolSize, Resources, Share, Task};
use crate::script::{JobSpec, ManagedIdentity, PoolRole, Stage, Stored};
use crate::store::{LaunchRecord, PoolLink, StageRecord};
use crate::work::placement::PlaceOptions;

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
    /// One for each site that the workers could have.
    sites: Vec<MembersOnSite>,
}

struct MembersOnSite {
    site: String,
    count: u32,
    /// The task's alternative that they use there.
    wanted: Resources,
    /// What each takes of a worker.
    share: Share,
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
        let plan = Plan::of_members(&mut request);
        let (jobs, name) = (plan.sweep.jobs(), plan.name());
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
                let site = choices[0].site.name.clone();
                MembersOnSite { site, count, wanted: wanted.clone(), share: share(wanted) }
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
        warn_of_ignored_fields(task, caller);
        let (jobs, plan) = (request.sweep.jobs(), Plan::of_members(&mut request));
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
            sites.push(MembersOnSite {
                site: target.site.clone(),
                count,
                wanted: wanted.clone(),
                share,
            });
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
        let now = self.pool_named(name, true)?;
        if now.versions[0].id != pool.versions[0].id {
            let error = Error::new(format!("{name} was taken down and made anew meanwhile"));
            return Err(error.hint("launch again"));
        }
        self.forgive_workers(&now, false).await?;
        let members = Members { plan, id: store.reserve_ids(jobs)?, token: random_hex(8), sites };
        let commit = workers.first().and_then(|run| run.git_commit.clone());
        self.launch_members(members, newest, commit, || Ok(()), caller).await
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
        let (mut launch, secrets) = new_launch(&plan, id, &plan.name());
        launch.token = token;
        launch.pool = workers.pool.clone().map(|link| PoolLink { version: None, ..link });
        let (stem, mut counts) = (task_id_stem(&launch.name), Vec::new());
        for MembersOnSite { site, count, wanted, share } in sites {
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
                .map_err(|failed| failed.error)
        };
        caller.unless_gone(writing).await?;
        store_workers()?;
        self.store_and_submit(&prepared, &plan, caller).await?;
        Ok(JobsLaunched { job_ids: (id..id + prepared.launch.jobs).collect() })
    }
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
