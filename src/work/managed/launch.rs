//! `jobs launch`: a job, a pipeline, a group or a sweep, from its file to Slurm's queue.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::feed::HELD_BACK;
use super::pool::WorkersPlan;
use super::{Managed, spread};
use crate::api::{JobsLaunch, JobsLaunched};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::model::notify::Notify;
use crate::model::plan::Candidate;
use crate::model::settings::Settings;
use crate::model::state::ManagedState;
use crate::model::task::{Header, Purpose, Sweep, Task, check_environment};
use crate::script::PlainScript;
use crate::store::LaunchRecord;
use crate::work::files::Sources;
use crate::work::placement::{Choice, PlaceOptions};
use crate::work::race;

/// All that is settled before any site is written to.
pub(super) struct Plan {
    pub header: Header,
    pub tasks: Vec<Task>,
    pub sources: Vec<Sources>,
    pub sweep: Sweep,
    /// For each site that could take it, best first: a choice for each task.
    pub sites: Vec<Vec<Choice>>,
    /// It runs in the place of the one task, which then has only its files and variables.
    pub script: Option<PlainScript>,
    pub depends_on: Vec<(u32, u32)>,
    pub races: bool,
    pub notify: Option<Notify>,
    /// Set if its runs are a pool's workers.
    pub workers: Option<WorkersPlan>,
}

/// What was asked for, checked and not yet placed.
pub(super) struct Request {
    header: Header,
    pub tasks: Vec<Task>,
    settings: Vec<Settings>,
    pub sweep: Sweep,
    /// The variables that differ between its jobs.
    pub varying: Vec<String>,
    pub depends_on: Vec<(u32, u32)>,
    race: bool,
    pub notify: Option<Notify>,
}

fn name_of(header: &Header, tasks: &[Task]) -> String {
    header.name.clone().or(tasks[0].name.clone()).unwrap_or("task".into())
}

impl Plan {
    pub fn name(&self) -> String {
        name_of(&self.header, &self.tasks)
    }
}

impl Request {
    pub fn name(&self) -> String {
        name_of(&self.header, &self.tasks)
    }

    /// Takes out its jobs, for a pool's workers to run.
    pub fn without_placing(&mut self) -> Plan {
        Plan {
            header: self.header.clone(),
            tasks: self.tasks.clone(),
            sources: Vec::new(),
            sweep: std::mem::replace(&mut self.sweep, Sweep::of(1)),
            sites: Vec::new(),
            script: None,
            depends_on: std::mem::take(&mut self.depends_on),
            races: false,
            notify: self.notify.clone(),
            workers: None,
        }
    }
}

pub(super) struct Terms {
    pub dry_run: bool,
    pub at_once: Option<u32>,
}

impl Managed {
    pub async fn launch(
        self: &Arc<Self>,
        request: JobsLaunch,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        let JobsLaunch { dryrun: dry_run, retry_until_up: retry, .. } = request;
        let at_once = request.max_parallel.map(u32::from);
        let (workers, pool) = (request.workers.map(u32::from), request.pool.clone());
        let ways = [
            ("--workers", workers.is_some()),
            ("--pool", pool.is_some()),
            ("--max-parallel", at_once.is_some()),
            ("--race", request.race),
        ];
        if let [(one @ ("--workers" | "--pool"), _), (other, _), ..] =
            Vec::from_iter(ways.into_iter().filter(|(_, is_given)| *is_given))[..]
        {
            return Err(Error::usage(format!("{one} cannot be given with {other}")).hint(
                "keep one; in a pool, the workers decide where jobs run and how many at once",
            ));
        }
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
        self.carry_out(plan, Terms { dry_run, at_once }, caller).await
    }

    pub(super) async fn carry_out(
        self: &Arc<Self>,
        mut plan: Plan,
        Terms { dry_run, at_once }: Terms,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        // Beside the jobs that it depends on, it needs no laptop.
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
        let jobs = plan.sweep.jobs();
        let name = plan.name();
        let shares = |plan: &Plan| {
            if plan.races {
                return vec![(1, None); plan.sites.len()];
            }
            let rooms: Vec<_> =
                plan.sites.iter().map(|choices| choices[0].candidate.room).collect();
            spread::spread(jobs, at_once, &rooms)
        };
        for (choices, (count, _)) in
            plan.sites.iter().zip(shares(&plan)).filter(|(_, (count, _))| *count > 0)
        {
            for (choice, task) in choices.iter().zip(&plan.tasks) {
                let title = task.name.as_ref().filter(|_| choices.len() > 1).unwrap_or(&name);
                caller.note(choice.describe(&if jobs > 1 {
                    format!("{} of {name}", text::count(count, "job"))
                } else {
                    title.clone()
                }));
            }
        }
        caller.warn_all(super::inodes::warning(&plan));
        if dry_run {
            return Ok(JobsLaunched { job_ids: Vec::new() });
        }
        caller
            .confirm(format!(
                "Launch {}?",
                if jobs > 1 { text::count(jobs, "job") } else { name.clone() }
            ))
            .await?;

        let id = self.services.store.reserve_ids(jobs)?;
        let prepared = self.prepare_somewhere(&mut plan, id, &name, shares, caller).await?;
        if plan.races {
            self.store_launch(&prepared.launch, &plan)?;
            self.race(&prepared.launch, prepared.runs(&plan).collect(), caller).await?;
        } else {
            self.store_prepared(&prepared, &plan)?;
            self.submit_now(&prepared.launch, caller).await?;
            self.tell_outputs(
                &RunFilter::launch(&prepared.launch),
                prepared.launch.jobs == 1,
                caller,
            )?;
        }
        Ok(JobsLaunched { job_ids: (id..id + jobs).collect() })
    }

    pub(super) async fn read_request(
        self: &Arc<Self>,
        mut request: JobsLaunch,
        purpose: Purpose,
        caller: &Caller,
    ) -> Result<Request> {
        let copies = request.num_jobs.map_or(1, u32::from);
        let mut sweep = Sweep { files: request.env_files, axes: request.sweep, copies };
        request.task.overrides.fields.extend(request.name.map(|name| ("name".into(), name)));
        sweep.check()?;
        let depends_on = self.prerequisites(&request.depends_on, caller).await?;
        // A value that every job has satisfies the task. The placeholder shows where one would be substituted.
        let placeholder = format!("tow-swept-{}", random_hex(8));
        let shared = sweep.shared(&placeholder);
        let is_shared =
            |name: &str| shared.iter().any(|own| own.name == name && own.value != placeholder);
        let varying = indexmap::IndexSet::<_>::from_iter(
            sweep.values().map(|own| &own.name).filter(|name| !is_shared(name)),
        );
        let varying = varying.into_iter().cloned().collect();
        request.task.overrides.variables.extend(shared);
        let (header, loaded) = request.task.load_all(purpose, &self.services.paths, caller)?;
        let (mut tasks, settings): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();
        if sweep.jobs() > 1 && tasks.len() > 1 {
            return Err(Error::usage("a sweep takes one task, not a pipeline or a group")
                .hint("launch one for each set of values, in a loop"));
        }
        for task in &mut tasks {
            if task.paths().any(|path| path.contains(&placeholder)) {
                return Err(Error::usage("a swept variable is used in `workdir`, `file_mounts`, `volumes` or `image_id`, which a sweep's jobs share")
                    .hint("mount the directory above it and choose in `run`, or launch the jobs in a loop"));
            }
            task.variables.forget_value(&placeholder);
            sweep.keep_secrets_of(&task.variables);
            let common = task.variables.size();
            sweep.members().try_for_each(|member| {
                let own =
                    member.variables.iter().filter(|own| task.variables.get(&own.name).is_none());
                check_environment(common + own.map(|own| own.size()).sum::<usize>())
            })?;
            if task.setup.is_none() && task.run.is_none() && purpose == Purpose::Managed {
                return Err(Error::usage("a managed job needs something to run")
                    .hint("give a command, or a task with `run`"));
            }
        }
        let notify =
            settings[0].notify(request.notify.as_deref())?.filter(|_| purpose != Purpose::Pool);
        Ok(Request {
            header,
            tasks,
            settings,
            sweep,
            varying,
            depends_on,
            race: request.race,
            notify,
        })
    }

    pub(super) async fn place_request(
        self: &Arc<Self>,
        request: Request,
        place_options: PlaceOptions,
        caller: &Caller,
    ) -> Result<Plan> {
        let Request { header, tasks, settings, sweep, depends_on, race, notify, .. } = request;
        let sources = try_join_all(
            tasks.iter().map(|task| Sources::scan(task, caller, &self.services.paths.home)),
        )
        .await?;
        let is_set_to_race = settings[0].global().race;
        let place_options = PlaceOptions {
            all: place_options.all
                || race
                || is_set_to_race == Some(true)
                || sweep.jobs() > 1
                || tasks.len() > 1
                || !depends_on.is_empty(),
            ..place_options
        };
        let placed =
            try_join_all(tasks.iter().zip(&settings).map(|(task, settings)| {
                self.services.place(task, settings, place_options, caller)
            }))
            .await?;
        let mut each: Vec<_> = placed.into_iter().map(|own| own.choices).collect();
        let leading = tasks.iter().position(|task| !task.stores().is_empty()).unwrap_or(0);
        let order: indexmap::IndexSet<String> =
            each[leading].iter().map(|choice| choice.site.name.clone()).collect();
        let mut on = |site: &String| {
            each.iter_mut()
                .map(|choices| {
                    Some(
                        choices
                            .remove(choices.iter().position(|choice| choice.site.name == *site)?),
                    )
                })
                .collect::<Option<Vec<_>>>()
        };
        let mut sites: Vec<_> = order.iter().filter_map(&mut on).collect();
        // On another site, a store of the same name has other files.
        if tasks.iter().any(|task| !task.stores().is_empty()) {
            sites.truncate(1);
        }
        if sites.is_empty() {
            return Err(Error::new("no one site can run all the tasks")
                .hint("they share Slurm's dependencies and a directory; launch them separately"));
        }
        for Candidate { placement, wanted, .. } in
            sites.iter().flatten().map(|choice| &choice.candidate)
        {
            let grace = wanted
                .recovery
                .as_ref()
                .filter(|recovery| recovery.on_timeout > 0)
                .map(|recovery| recovery.grace);
            if let Some(limit) = placement.time.filter(|limit| Some(limit.0) <= grace) {
                return Err(Error::new(format!(
                    "the time limit of {limit} is over before `timeout_grace` begins"
                ))
                .hint("shorten job_recovery's timeout_grace"));
            }
        }
        let is_entry = |choices: &Vec<Choice>| choices.iter().all(race::is_worth_entering);
        let why_not = match sites.iter().filter(|choices| is_entry(choices)).count() {
            _ if sweep.jobs() > 1 => Some("a sweep is shared among the sites"),
            _ if header.parallel => Some("a group's tasks start together"),
            _ if tasks.iter().any(|task| !task.stores().is_empty()) => {
                Some("a store is on one site")
            }
            ..2 => Some("no second site can run it"),
            _ => None,
        };
        let races = race::decide(race, is_set_to_race, why_not, caller);
        sites.retain(|choices| !races || is_entry(choices));
        Ok(Plan {
            header,
            tasks,
            sources,
            sweep,
            sites,
            script: None,
            depends_on,
            races,
            notify,
            workers: None,
        })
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
            let feeding = async {
                let site = self.reach(&key, caller).await?;
                let (watcher, here) = (self.watcher(&key), all.clone().on(&key));
                let (key, id, caller) = (key.clone(), launch.id, caller.clone());
                let pool = launch.pool.clone();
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
            };
            let trouble = feeding.await.err();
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
        let count = |filter: &RunFilter| store.count(filter);
        let first = |filter: RunFilter| {
            store.runs(&RunFilter { jobs: Some(1), ..filter }).map(|runs| runs.into_iter().next())
        };
        let refused = RunFilter { states: vec![ManagedState::FailedNoResource], ..all.clone() };
        if let Some(run) = first(refused.clone())? {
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
        let waiting = first(held.clone())?;
        if waiting.as_ref().is_some_and(|run| !awaited.lets_submit(launch, &run.site_key())) {
            caller.warn(format!(
                "this site's Slurm cannot wait for {}, so the daemon does, and must be running to submit this",
                super::depends::described(&launch.depends_on)
            ));
        } else if let Some(run) = waiting {
            let why = run.details.filter(|why| why != HELD_BACK).map(|why| format!(" ({why})"));
            caller.warn(format!(
                "held back on this computer: {} of {}, as the site takes no more for now{}. The daemon submits them as others end, so it must be running.",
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
            let first = RunFilter { jobs: Some(1), ..jobs.clone().on(&key) };
            let Some(run) = store.runs(&first)?.into_iter().next() else { continue };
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
