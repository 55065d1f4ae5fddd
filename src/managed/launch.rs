//! `jobs launch`: a job, a pipeline, a group or a sweep, from its file to Slurm's queue.

use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Managed, spread};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::paths::random_hex;
use crate::place::{Choice, TaskRequest, Wish};
use crate::plan::Candidate;
use crate::store::{LaunchRecord, Reason, RunFilter};
use crate::sync::Sources;
use crate::task::{Assignment, Header, Purpose, Task};
use crate::text;

#[derive(Serialize, Deserialize)]
pub struct JobsLaunch {
    pub task: TaskRequest,
    /// One for each job. A lone job has one with no variables.
    pub members: Vec<Member>,
    pub at_once: Option<u32>,
    pub yes: bool,
    pub dry_run: bool,
    pub retry: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    /// The env file that it came from, if any.
    pub file: Option<String>,
    /// The first `swept` of these are shown in listings.
    pub variables: Vec<Assignment>,
    pub swept: usize,
}

#[derive(Serialize, Deserialize)]
pub struct JobsLaunched {
    pub first: u32,
    pub last: u32,
}

/// All that is settled before any site is written to.
pub(super) struct Plan {
    pub header: Header,
    pub tasks: Vec<Task>,
    pub sources: Vec<Sources>,
    pub members: Vec<Member>,
    /// For each site that could take it, best first: a choice for each task.
    pub sites: Vec<Vec<Choice>>,
}

impl Managed {
    /// `None` after a dry run.
    pub async fn launch(
        self: &Arc<Self>,
        request: JobsLaunch,
        caller: &Caller,
    ) -> Result<Option<JobsLaunched>> {
        let JobsLaunch { at_once, yes, dry_run, retry, .. } = request;
        let mut plan = caller
            .unless_gone(self.plan(request, Wish { all: dry_run, retry, managed: true }, caller))
            .await?;
        let jobs = plan.members.len() as u32;
        let name = plan.header.name.clone().or(plan.tasks[0].name.clone()).unwrap_or("task".into());
        let shares = |plan: &Plan| {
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
        if dry_run {
            return Ok(None);
        }
        caller
            .confirm(
                yes,
                format!(
                    "Launch {}?",
                    if jobs > 1 { text::count(jobs, "job") } else { name.clone() }
                ),
            )
            .await?;

        let id = self.services.store.reserve_ids(jobs)?;
        let (launch, runs) = loop {
            let shares = shares(&plan);
            match caller
                .unless_gone(async { Ok(self.prepare(&plan, id, &name, &shares, caller).await) })
                .await
            {
                Ok(Ok(prepared)) => break prepared,
                Ok(Err((site, error))) if plan.sites.len() > 1 => {
                    caller.warn(format!("{site} is passed over: {}", error.summary()));
                    plan.sites.retain(|choices| choices[0].site.name != site);
                }
                Ok(Err((_, error))) | Err(error) => return Err(error),
            }
        };
        self.services.store.save_launch(&launch)?;
        self.save(&runs, true)?;
        self.submit_now(&launch, caller).await?;
        Ok(Some(JobsLaunched { first: id, last: id + jobs - 1 }))
    }

    async fn plan(&self, mut request: JobsLaunch, wish: Wish, caller: &Caller) -> Result<Plan> {
        let members = &mut request.members;
        if members.is_empty() {
            return Err(Error::usage("the sweep has no jobs"));
        }
        // A value that every job has satisfies the task. The mark shows where one would be substituted.
        let mark = format!("tow-swept-{}", random_hex(8));
        let shared = members[0].variables.iter().filter(|own| {
            members.iter().all(|member| member.variables.iter().any(|other| other.name == own.name))
        });
        let common =
            shared.map(|own| match members.iter().all(|member| member.variables.contains(own)) {
                true => own.clone(),
                false => Assignment { value: mark.clone(), ..own.clone() },
            });
        request.task.overrides.variables.extend(common.collect::<Vec<_>>());
        let (header, loaded) =
            request.task.load_all(Purpose::Managed, &self.services.paths, caller)?;
        let (mut tasks, settings): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();
        if members.len() > 1 && tasks.len() > 1 {
            return Err(Error::usage("a sweep takes one task, not a pipeline or a group")
                .hint("launch one for each set of values, in a loop"));
        }
        for task in &mut tasks {
            if format!("{:?}", (&task.workdir, &task.mounts, &task.volumes)).contains(&mark) {
                return Err(Error::usage("a swept variable is used in `workdir`, `file_mounts` or `volumes`, which a sweep's jobs share")
                    .hint("mount the directory above it and choose in `run`, or launch the jobs in a loop"));
            }
            task.variables.forget_value(&mark);
            for own in members.iter_mut().flat_map(|member| &mut member.variables) {
                crate::task::check_variable(&own.name).map_err(Error::usage)?;
                own.secret |= task.variables.is_secret(&own.name);
            }
            if task.setup.is_none() && task.run.is_none() {
                return Err(Error::usage("a managed job needs something to run")
                    .hint("give a command, or a task with `run`"));
            }
        }
        let sources = try_join_all(
            tasks.iter().map(|task| Sources::scan(task, caller, &self.services.paths.home)),
        )
        .await?;
        let wish = Wish { all: wish.all || members.len() > 1 || tasks.len() > 1, ..wish };
        let mut each = try_join_all(
            tasks
                .iter()
                .zip(&settings)
                .map(|(task, settings)| self.services.place(task, settings, wish, caller)),
        )
        .await?;
        let order: indexmap::IndexSet<String> =
            each[0].iter().map(|choice| choice.site.name.clone()).collect();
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
        let sites: Vec<_> = order.iter().filter_map(&mut on).collect();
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
        Ok(Plan { header, tasks, sources, members: request.members, sites })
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
        while let Some(name) = store.busy_sites(&all)?.into_iter().find(|name| !fed.contains(name))
        {
            let post = self.post(&name);
            let feeding = async {
                let site = self.reach(launch.target(&name), caller).await?;
                let mut memory = post.turn.lock().await;
                let mut runs = store.runs(&RunFilter {
                    site: Some(name.clone()),
                    unfinished: true,
                    ..all.clone()
                })?;
                self.feed(&site, &mut runs, &mut memory, caller).await?;
                self.forget_secrets(&site, &runs, caller).await
            };
            let trouble = feeding.await.err();
            post.stir();
            caller.warn_all(trouble.map(|error| {
                format!(
                    "{}; the daemon finds out what {name} has taken, and submits the rest",
                    error.summary()
                )
            }));
            fed.push(name);
        }
        let runs = store.runs(&all)?;
        if let Some(refused) = runs.iter().find(|run| run.reason == Some(Reason::Refused)) {
            let words = refused.details.clone().unwrap_or_default();
            let count = runs.iter().filter(|run| run.reason == Some(Reason::Refused)).count();
            let error = Error::new(format!(
                "{} of {} could not be submitted",
                count,
                text::count(runs.len(), "task")
            ));
            return Err(error.hint(crate::slurm::reason::refusal_hint(&words)).details([words]));
        }
        let held = runs.iter().filter(|run| run.slot.is_none() && !run.state.is_final()).count();
        if held > 0 {
            caller.warn(format!(
                "held back on this computer: {} of {}, as the site takes no more for now. The daemon submits them as others end, so it must be running.",
                held,
                text::count(runs.len(), if launch.stages.len() > 1 { "task" } else { "job" })
            ));
        }
        for own in runs.chunk_by(|one, next| one.site == next.site) {
            let first = &own[0];
            caller.note(match launch.jobs {
                1 => format!("Outputs are kept in {}:{}", first.site, first.workdir),
                _ => format!(
                    "Outputs are kept in {}:{}/ID/home/sky_workdir",
                    first.site, first.launch_dir
                ),
            });
        }
        Ok(())
    }
}
