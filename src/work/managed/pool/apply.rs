//! `jobs pool apply`: makes a pool, resizes it, or gives it a new version.

use std::sync::Arc;

use super::super::plan::Plan;
use super::super::spread::share_among;
use super::plan::{WorkersPlan, describe_workers, fit_to_pool};
use super::workers::put_size;
use super::{Managed, OF_SWEEP, Pool};
use crate::api::{JobsLaunch, PoolApply, PoolMode, TaskRequest};
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::paths::random_hex;
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::model::name::check_name;
use crate::model::plan::Room;
use crate::model::task::{MOST_WORKERS, PoolSize, Purpose, Task};
use crate::store::{LaunchRecord, RunRecord};
use crate::work::placement::PlaceOptions;

fn describe(size: PoolSize) -> String {
    match size.least == size.most {
        true => text::count(size.most, "worker"),
        false => format!("{} to {} workers", size.least, size.most),
    }
}

/// All that a worker is made of. With files or secrets, which may have changed unseen, it is empty.
fn fingerprint(request: &TaskRequest, task: &Task) -> Result<String> {
    if task.workdir.is_some()
        || !task.mounts.is_empty()
        || task.variables.secrets().next().is_some()
    {
        return Ok(String::new());
    }
    let config = serde_json::to_string(&request.config).context("cannot encode the settings")?;
    let whole = format!("{config}{:?}", Task { pool: None, name: None, ..task.clone() });
    Ok(blake3::hash(whole.as_bytes()).to_hex().to_string())
}

fn check_pool_name(name: String) -> Result<String> {
    let name = check_name(name.clone())
        .map_err(|error| Error { message: format!("`{name}` cannot be a pool's name"), ..error })?;
    if name.strip_prefix(OF_SWEEP).is_some_and(|id| id.parse::<u32>().is_ok()) {
        return Err(Error::usage(format!("`{name}` is the name of a sweep's workers"))
            .hint("choose another"));
    }
    Ok(name)
}

/// Returns the size that the task asks for, unless it has what no pool can.
fn check_pool_task(task: &Task) -> Result<PoolSize> {
    let size = task
        .pool
        .ok_or_else(|| Error::usage("the file has no `pool`").hint("add `pool: {workers: 2}`"))?;
    let refused = [
        (
            "`ports`",
            task.alternatives.iter().any(|own| !own.ports.is_empty()),
            "`tow jobs forward` reaches a job's worker",
        ),
        (
            "`job_recovery`",
            task.alternatives.iter().any(|own| own.recovery.is_some()),
            "give it to the pool's jobs",
        ),
        ("ordered resources", task.ordered && task.alternatives.len() > 1, "use `any_of`"),
    ];
    if let Some((what, _, instead)) = refused.into_iter().find(|(_, is_set, _)| *is_set) {
        return Err(Error::usage(format!("a pool cannot have {what}")).hint(instead));
    }
    Ok(size)
}

impl Managed {
    /// Returns the pool's name.
    pub async fn apply_pool(
        self: &Arc<Self>,
        request: PoolApply,
        caller: &Caller,
    ) -> Result<String> {
        let PoolApply { task, name, workers, mode, dryrun } = request;
        let task = match (task, workers, &name) {
            (Some(task), None, _) => task,
            (None, Some(workers @ 0..=MOST_WORKERS), Some(name)) => {
                self.resize_pool(
                    self.pool_named(name, true)?,
                    PoolSize::fixed(workers),
                    dryrun,
                    caller,
                )
                .await?;
                return Ok(name.clone());
            }
            (None, Some(_), Some(_)) => {
                return Err(Error::usage(format!("a pool has at most {MOST_WORKERS} workers")));
            }
            (Some(_), Some(_), _) => {
                return Err(Error::usage("--workers resizes a pool, and takes no file")
                    .hint("set `pool.workers` in the file instead"));
            }
            (None, ..) => {
                return Err(Error::usage("there is no pool file").hint(
                    "give a task file with `pool:`, or resize one with -p NAME --workers N",
                ));
            }
        };
        let name = name.unwrap_or_else(|| format!("pool-{}", random_hex(4)));
        let name = check_pool_name(name)?;
        let mut request =
            self.read_request(JobsLaunch::of(task.clone()), Purpose::Pool, caller).await?;
        let first = &request.tasks[0];
        let size = check_pool_task(first)?;
        let fingerprint = fingerprint(&task, first)?;
        fit_to_pool(&mut request, caller)?;

        let old = self.find_pool(&name)?.filter(Pool::is_open);
        let mut workers = WorkersPlan::new(Some(name.clone()), size);
        if let Some(old) = &old {
            if !fingerprint.is_empty() && fingerprint == old.version().fingerprint {
                self.resize_pool(self.pool_named(&name, true)?, size, dryrun, caller).await?;
                return Ok(name);
            }
            workers.first =
                old.newest().first + self.services.store.count(&RunFilter::launch(old.newest()))?;
            (workers.home, workers.version.number) =
                (Some(old.home.clone()), old.version().number + 1);
        }
        (workers.version.fingerprint, workers.version.is_blue_green) =
            (fingerprint, mode == PoolMode::BlueGreen);
        let options = PlaceOptions { all: true, retry: false, managed: true, will_submit: !dryrun };
        let mut plan = self.plan_workers(request, workers, options, caller).await?;
        if let Some(old) = &old {
            self.keep_to_sites_of(old, &mut plan)?;
        }
        describe_workers(&plan, &format!("the pool {name}"), caller);
        if dryrun {
            return Ok(name);
        }
        let verb = if old.is_some() { "Update" } else { "Make" };
        caller.confirm(format!("{verb} the pool {name}, with {}?", describe(size))).await?;
        let _turn = self.turn_to_change(&name, old.as_ref()).await?;
        let prepared = self.prepare_workers(&mut plan, &name, caller).await?;
        self.store_prepared(&prepared, &plan)?;
        self.tend_now(&self.pool_named(&name, true)?, caller).await?;
        caller.note(format!(
            "The pool {name} has {}, at version {}.",
            describe(size),
            old.map_or(1, |old| old.version().number + 1)
        ));
        Ok(name)
    }

    /// Leaves a new version only the sites that the pool has, and fails unless all those that are in use remain.
    fn keep_to_sites_of(&self, old: &Pool, plan: &mut Plan) -> Result<()> {
        let name = &old.name;
        let is_same = |site: &str, root: Result<String>| {
            root.is_ok_and(|root| {
                old.newest().targets.iter().any(|own| own.site == site && own.root == root)
            })
        };
        plan.sites.retain(|choices| is_same(&choices[0].site.name, choices[0].root()));
        let used = self.services.store.sites(&old.workers().unfinished())?;
        let is_kept = |name: &str| plan.sites.iter().any(|choices| choices[0].site.name == name);
        if plan.sites.is_empty() || !used.iter().all(|key| is_kept(&key.name)) {
            return Err(Error::new(format!("a pool keeps its sites and its directories there, and the new workers do not fit those of {name}"))
                    .hint(format!("give it another name, or run `tow jobs pool down {name}` first")));
        }
        Ok(())
    }

    /// Fails unless the pool of that name is still `known`, since a question may have been open for long.
    async fn turn_to_change(
        &self,
        name: &str,
        known: Option<&Pool>,
    ) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        let turn = self.applying.lock().await;
        let now = self.find_pool(name)?.filter(Pool::is_open);
        if now.as_ref().map(Pool::version) != known.map(Pool::version) {
            return Err(Error::new(format!(
                "another command has changed the pool {name} meanwhile"
            ))
            .hint("look at `tow jobs pool status`, and run this again"));
        }
        Ok(turn)
    }

    /// The workers that it has stay, as far as the new size allows.
    async fn resize_pool(
        self: &Arc<Self>,
        mut pool: Pool,
        size: PoolSize,
        dry_run: bool,
        caller: &Caller,
    ) -> Result<()> {
        let (store, name) = (&self.services.store, pool.name.clone());
        let change = format!("{name} from {} to {}", describe(pool.version().size), describe(size));
        if dry_run {
            caller.note(format!("This would resize the pool {change}."));
            return Ok(());
        }
        caller.confirm(format!("Resize the pool {change}?")).await?;
        let _turn = self.turn_to_change(&name, Some(&pool)).await?;
        pool.change_version(|version| version.size = size);
        let newest = pool.newest();
        let mut workers = store.runs(&RunFilter::launch(newest))?;
        let added = more_workers(newest, &workers, size.most);
        workers.extend(added.iter().cloned());
        for key in store.sites(&RunFilter::launch(newest))? {
            let here = workers.iter().filter(|run| run.site_key() == key).cloned().map(Ok);
            let size = put_size(newest, &key.name, &pool.size_file());
            self.write_launch_dir(&*self.reach(&key, caller).await?, newest, here, &size, caller)
                .await?;
        }
        store.save_launch(newest)?;
        self.save(added, true)?;
        self.forgive_workers(&pool, true).await?;
        self.tend_now(&pool, caller).await?;
        caller.note(format!("The pool {name} has {}.", describe(size)));
        Ok(())
    }

    /// Has each of the pool's sites start what is due, and fails if Slurm takes none of its workers.
    async fn tend_now(self: &Arc<Self>, pool: &Pool, caller: &Caller) -> Result<()> {
        let store = &self.services.store;
        for key in store.sites(&pool.workers())? {
            let (site, watcher) = (self.reach(&key, caller).await?, self.watcher(&key));
            let (home, caller) = (pool.home.clone(), caller.clone());
            let tending = watcher.run(move |this, cache| {
                Box::pin(async move { this.serve_pool(&site, &key, &home, cache, &caller).await })
            });
            tending.await.inspect(|()| watcher.expect_change())?;
        }
        let workers = store.runs(&RunFilter::launch(pool.newest()))?;
        let is_refused = |run: &&RunRecord| {
            run.is_broken() && run.reason == Some(crate::model::state::Reason::Refused)
        };
        match workers
            .iter()
            .find(is_refused)
            .filter(|_| workers.iter().all(|run| run.state.is_final()))
        {
            Some(run) => {
                let words = run.details.clone().unwrap_or_default();
                Err(Error::new(format!("Slurm takes none of the workers of {}", pool.name))
                    .hint(crate::model::slurm::reason::refusal_hint(&words))
                    .details([words]))
            }
            None => Ok(()),
        }
    }
}

/// Unused workers, to bring a version up to `total`. Each site keeps its part of them.
fn more_workers(version: &LaunchRecord, workers: &[RunRecord], total: u32) -> Vec<RunRecord> {
    let room = |site: &str| Room {
        free: 0,
        total: workers.iter().filter(|run| run.site == site).count() as u32,
    };
    let rooms = Vec::from_iter(version.targets.iter().map(|target| room(&target.site)));
    let counts = share_among(total.saturating_sub(workers.len() as u32), &rooms);
    let places = version
        .targets
        .iter()
        .zip(counts)
        .flat_map(|(target, count)| std::iter::repeat_n(target, count as usize));
    let each = places.zip(version.id + workers.len() as u32..).map(|(target, job)| {
        let like = &workers[0];
        let mut run = RunRecord {
            job,
            launch: version.id,
            jobs: like.jobs,
            tasks: 1,
            name: like.name.clone(),
            git_commit: like.git_commit.clone(),
            submitted_at: like.submitted_at,
            ..RunRecord::default()
        };
        run.join_pool(version);
        run.assign(version, target);
        run
    });
    each.collect()
}
