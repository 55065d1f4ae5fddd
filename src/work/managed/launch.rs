//! `jobs launch`: a job, a pipeline, a group or a sweep, from its file to Slurm's queue.

use std::sync::Arc;

use super::Managed;
use super::plan::Plan;
use super::prepare::Prepared;
use super::words::name_ranges;
use crate::api::{JobsLaunch, JobsLaunched};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;
use crate::model::task::Purpose;
use crate::store::{LaunchRecord, SiteKey};
use crate::work::placement::{Choice, PlaceOptions};

impl Managed {
    pub async fn launch(
        self: &Arc<Self>,
        request: JobsLaunch,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        let JobsLaunch { dryrun: dry_run, retry_until_up: retry, .. } = request;
        let at_once = request.max_parallel.map(u32::from);
        let (workers, pool) = (request.workers.map(u32::from), request.pool.clone());
        check_flags(&request)?;
        let options = PlaceOptions { all: dry_run, retry, managed: true, will_submit: !dry_run };
        let request =
            caller.unless_gone(self.read_request(request, Purpose::Managed, caller)).await?;
        if let Some(name) = pool {
            return self.launch_on_pool(request, &name, dry_run, caller).await;
        } else if let Some(workers) = workers {
            return self.launch_on_workers(request, workers, options, caller).await;
        }
        let wanted = request.tasks.iter().flat_map(|task| &task.alternatives);
        if wanted.filter_map(|own| own.gpu.as_ref()).any(|gpu| gpu.part.is_some()) {
            caller.warn("each job gets a whole card; with --workers or --pool, jobs can share one");
        }
        let plan = caller.unless_gone(self.place_request(request, options, caller)).await?;
        self.carry_out(plan, at_once, dry_run, caller).await
    }

    /// Shows the plan, asks, and launches it. `at_once` limits how many of its jobs run at a time.
    pub(super) async fn carry_out(
        self: &Arc<Self>,
        mut plan: Plan,
        at_once: Option<u32>,
        dry_run: bool,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        self.keep_beside_prerequisites(&mut plan, caller)?;
        let (jobs, name) = (plan.sweep.jobs(), plan.name());
        describe(&plan, at_once, caller);
        caller.warn_all(super::inodes::warning(&plan));
        if dry_run {
            return Ok(JobsLaunched { job_ids: Vec::new() });
        }
        let what = if jobs > 1 { text::count(jobs, "job") } else { name.clone() };
        caller.confirm(format!("Launch {what}?")).await?;

        let id = self.services.store.reserve_ids(jobs)?;
        let shares = |plan: &Plan| plan.shares(at_once);
        let prepared = self.prepare_somewhere(&mut plan, id, &name, shares, caller).await?;
        if plan.races {
            self.store_launch(&prepared.launch, &plan)?;
            self.race(&prepared.launch, prepared.runs(&plan).collect(), caller).await?;
        } else {
            self.store_and_submit(&prepared, &plan, caller).await?;
        }
        Ok(JobsLaunched { job_ids: (id..id + jobs).collect() })
    }

    /// Prefers the site of the jobs that the launch depends on, where Slurm can wait for them with no daemon.
    fn keep_beside_prerequisites(&self, plan: &mut Plan, caller: &Caller) -> Result<()> {
        let awaited = self.standing(&plan.depends_on)?.sites;
        let is_beside = |choices: &Vec<Choice>| {
            awaited.len() == 1 && awaited.iter().all(|key| key.name == choices[0].site.name)
        };
        if !plan.races && plan.sites.iter().any(is_beside) {
            if !is_beside(&plan.sites[0]) {
                caller.note("It goes to the site of the jobs that it depends on.");
            }
            plan.sites.retain(is_beside);
        }
        Ok(())
    }

    pub(super) async fn store_and_submit(
        self: &Arc<Self>,
        prepared: &Prepared,
        plan: &Plan,
        caller: &Caller,
    ) -> Result<()> {
        let launch = &prepared.launch;
        self.store_prepared(prepared, plan)?;
        self.submit_now(launch, caller).await?;
        self.tell_outputs(&RunFilter::launch(launch), launch.jobs == 1, caller)
    }

    /// Submits what the sites take now, and says what is left to the daemon.
    pub(super) async fn submit_now(
        self: &Arc<Self>,
        launch: &LaunchRecord,
        caller: &Caller,
    ) -> Result<()> {
        let (store, all) = (&self.services.store, RunFilter::launch(launch));
        let mut fed = Vec::new();
        // A refusal sends jobs on to a site that had none.
        while let Some(key) = store.busy_sites(&all)?.into_iter().find(|key| !fed.contains(key)) {
            let trouble = self.submit_on(&key, launch, caller).await.err();
            self.watcher(&key).expect_change();
            caller.warn_all(trouble.map(|error| {
                format!(
                    "{}; the daemon finds out what {} has taken, and submits the rest",
                    error.summary(),
                    key.name
                )
            }));
            fed.push(key);
        }
        self.tell_of_unsubmitted(launch, caller)
    }

    /// Has the site's watcher do for one launch what its next round would.
    async fn submit_on(
        self: &Arc<Self>,
        key: &SiteKey,
        launch: &LaunchRecord,
        caller: &Caller,
    ) -> Result<()> {
        let site = self.reach(key, caller).await?;
        let (watcher, here) = (self.watcher(key), RunFilter::launch(launch).on(key));
        let (key, id, pool, caller) = (key.clone(), launch.id, launch.pool.clone(), caller.clone());
        let feeding = watcher.run(move |this, cache| {
            Box::pin(async move {
                this.feed(&site, &here, cache, &caller).await?;
                if let Some(pool) = pool {
                    this.serve_pool(&site, &key, &pool.home, cache, &caller).await?;
                }
                this.call_back(&site, &key, &[id].into(), cache, &caller).await?;
                this.forget_secrets(&site, &key, [id].into(), &caller).await
            })
        });
        feeding.await
    }

    /// Fails if Slurm has refused any of the launch's runs, and warns of those that the daemon holds back.
    fn tell_of_unsubmitted(&self, launch: &LaunchRecord, caller: &Caller) -> Result<()> {
        let (store, all) = (&self.services.store, RunFilter::launch(launch));
        let count = |filter: &RunFilter| store.count(filter);
        let refused = RunFilter { states: vec![ManagedState::FailedNoResource], ..all.clone() };
        if let Some(run) = store.first_run(&refused)? {
            let words = run.details.unwrap_or_default();
            let error = Error::new(format!(
                "{} of {} could not be submitted",
                count(&refused)?,
                text::count(count(&all)?, "task")
            ));
            return Err(error
                .hint(crate::model::slurm::reason::refusal_hint(&words))
                .details([words]));
        }
        let held = RunFilter { due: true, ..all.clone() };
        let awaited = self.standing(&launch.depends_on)?;
        let waiting = store.first_run(&held)?;
        if waiting.as_ref().is_some_and(|run| !awaited.lets_submit(launch, &run.site_key())) {
            caller.warn(format!(
                "this site's Slurm cannot wait for {}, so the daemon does, and must be running to submit this",
                name_ranges(&launch.depends_on)
            ));
        } else if let Some(run) = waiting {
            let why = run.details.map(|why| format!("\n  job {}: {why}", run.job));
            caller.warn(format!(
                "held back on this computer: {} of {}. The daemon must be running to submit them.{}",
                count(&held)?,
                text::count(count(&all)?, if launch.stages.len() > 1 { "task" } else { "job" }),
                why.unwrap_or_default()
            ));
        }
        Ok(())
    }

    /// Says where the outputs of these jobs of one launch go.
    pub(super) fn tell_outputs(
        &self,
        jobs: &RunFilter,
        is_one: bool,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        for key in store.sites(jobs)? {
            let Some(run) = store.first_run(&jobs.clone().on(&key))? else { continue };
            caller.note(match is_one || run.is_script {
                true => format!("Outputs are kept in {}:{}", run.site, run.workdir),
                false if run.in_pool.is_some() => {
                    format!("Outputs are kept in {}:{}/ID/work", run.site, run.launch_dir)
                }
                false => format!(
                    "Outputs are kept in {}:{}/ID/home/sky_workdir",
                    run.site, run.launch_dir
                ),
            });
        }
        Ok(())
    }
}

/// A pool decides where its jobs run and how many at once, so its flags go with no other that does.
fn check_flags(request: &JobsLaunch) -> Result<()> {
    let flags = [
        ("--workers", request.workers.is_some()),
        ("--pool", request.pool.is_some()),
        ("--max-parallel", request.max_parallel.is_some()),
        ("--race", request.race),
    ];
    let is_for_pool = request.workers.is_some() || request.pool.is_some();
    match Vec::from_iter(flags.into_iter().filter(|(_, is_given)| *is_given))[..] {
        [(one, _), (other, _), ..] if is_for_pool => Err(Error::usage(format!(
            "{one} cannot be given with {other}"
        ))
        .hint("keep one; in a pool, the workers decide where jobs run and how many at once")),
        _ => Ok(()),
    }
}

/// Says what each site gets.
fn describe(plan: &Plan, at_once: Option<u32>, caller: &Caller) {
    let name = plan.name();
    let used = plan.sites.iter().zip(plan.shares(at_once)).filter(|(_, (count, _))| *count > 0);
    for (choices, (count, _)) in used {
        for (choice, task) in choices.iter().zip(&plan.tasks) {
            let title = match &task.name {
                _ if plan.sweep.jobs() > 1 => format!("{} of {name}", text::count(count, "job")),
                Some(own) if choices.len() > 1 => own.clone(),
                _ => name.clone(),
            };
            caller.note(choice.describe(&title));
        }
    }
}
