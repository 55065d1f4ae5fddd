//! Turns a launch's plan into records, and into files on the sites that get its jobs.

use futures_util::future::try_join_all;

use super::files::{put, put_secrets, stage_script};
use super::launch::Plan;
use super::pool::WorkersPlan;
use super::{Managed, snapshot};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::shell::export;
use crate::base::timing;
use crate::model::task::{Assignment, MASK};
use crate::script;
use crate::script::{
    Blueprint, Callback, JobOptions, JobSpec, ManagedIdentity, Order, PoolRole, Stage, Stored,
};
use crate::store::notices::Awaited;
use crate::store::{LaunchRecord, PlacedStage, PoolLink, RunRecord, StageRecord, TargetRecord};
use crate::work::claims::Claim;
use crate::work::files::{Synced, Target};
use crate::work::placement::Choice;
use crate::work::services::Services;

/// A launch whose files are on its sites, and that is not stored yet.
pub struct Prepared {
    pub launch: LaunchRecord,
    /// How many jobs each of its targets gets.
    pub counts: Vec<u32>,
    /// The git commit of each task's workdir.
    pub commits: Vec<Option<String>>,
    at: i64,
    _claims: Vec<Claim>,
}

impl Prepared {
    pub fn new(
        launch: LaunchRecord,
        counts: Vec<u32>,
        commits: Vec<Option<String>>,
        claims: Vec<Claim>,
    ) -> Self {
        Self { launch, counts, commits, at: timing::now(), _claims: claims }
    }

    /// Its runs, made one at a time, since there may be 100,000.
    pub fn runs<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = RunRecord> + Send + 'a {
        let launch = &self.launch;
        let targets = launch.targets.iter().zip(&self.counts);
        let places =
            targets.flat_map(|(target, count)| std::iter::repeat_n(target, *count as usize));
        plan.sweep.members().zip(places).zip(launch.id..).flat_map(
            move |((member, target), job)| {
                let shown = member
                    .variables
                    .into_iter()
                    .map(|own| (own.name, if own.secret { MASK.into() } else { own.value }));
                let parameters: Vec<(String, String)> = shown.collect();
                let swept = parameters
                    .iter()
                    .take(member.swept)
                    .map(|(name, value)| format!("{name}={value}"));
                let label = member.file.into_iter().chain(swept).collect::<Vec<_>>().join(" ");
                (0..).zip(&plan.tasks).map(move |(index, task)| {
                    let mut run = RunRecord {
                        job,
                        task: index,
                        launch: launch.id,
                        jobs: launch.jobs,
                        tasks: plan.tasks.len() as u32,
                        name: launch.name.clone(),
                        task_name: task.name.clone(),
                        label: label.clone(),
                        parameters: parameters.clone(),
                        auxiliary: plan.header.outlasts_by(task).is_some(),
                        git_commit: self.commits[index as usize].clone(),
                        submitted_at: self.at,
                        is_script: plan.script.is_some(),
                        has_prerequisites: !plan.depends_on.is_empty(),
                        ..RunRecord::default()
                    };
                    run.join_pool(launch);
                    run.assign(launch, target);
                    run
                })
            },
        )
    }
}

/// The record of a launch, with no stages or targets yet, and the text of each task's file of secrets.
pub(super) fn new_launch(plan: &Plan, id: u32, name: &str) -> (LaunchRecord, Vec<String>) {
    let Plan { header, tasks, sweep, .. } = plan;
    let member_secrets = script::member_variables(member_variables(plan), true);
    let secrets: Vec<String> = tasks
        .iter()
        .map(|task| {
            task.variables.secrets().map(|(name, value)| export(name, value)).collect::<String>()
                + &member_secrets
        })
        .collect();
    let own_names = sweep.values().filter(|own| own.secret).map(|own| own.name.as_str());
    let names: indexmap::IndexSet<&str> = tasks
        .iter()
        .flat_map(|task| task.variables.secrets())
        .map(|(name, _)| name)
        .chain(own_names)
        .collect();
    let launch = LaunchRecord {
        id,
        first: id,
        token: random_hex(8),
        name: name.into(),
        jobs: sweep.jobs(),
        in_series: !header.parallel,
        cleaned: Default::default(),
        depends_on: plan.depends_on.clone(),
        stages: Vec::new(),
        pool: None,
        targets: Vec::new(),
        secrets: names.into_iter().map(String::from).collect(),
    };
    (launch, secrets)
}

fn member_variables(plan: &Plan) -> impl Iterator<Item = (u32, Vec<Assignment>)> {
    (0..).zip(plan.sweep.members().map(|member| member.variables))
}

/// What `SKYPILOT_TASK_ID` starts with.
pub(super) fn task_id_stem(name: &str) -> String {
    format!("sky-managed-{}_{name}", jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H-%M-%S-%6f"))
}

/// Adds the site's name to an error.
fn at(site: &str) -> impl FnOnce(Error) -> (String, Error) + use<> {
    let site = site.to_string();
    move |error| (site, error)
}

impl Managed {
    /// Sends each site what its jobs need, and passes over one that fails. `shares` gives each site's jobs, and how
    /// many may run at once.
    pub(super) async fn prepare_somewhere(
        &self,
        plan: &mut Plan,
        id: u32,
        name: &str,
        shares: impl Fn(&Plan) -> Vec<(u32, Option<u32>)>,
        caller: &Caller,
    ) -> Result<Prepared> {
        loop {
            let shares = shares(plan);
            match caller
                .unless_gone(async { Ok(self.prepare(plan, id, name, &shares, caller).await) })
                .await?
            {
                Ok(prepared) => return Ok(prepared),
                Err((site, error)) if plan.sites.len() > 1 => {
                    caller.warn(format!("{site} is passed over: {}", error.summary()));
                    plan.sites.retain(|choices| choices[0].site.name != site);
                }
                Err((_, error)) => return Err(error),
            }
        }
    }

    /// An error comes with the site that failed.
    async fn prepare(
        &self,
        plan: &Plan,
        id: u32,
        name: &str,
        shares: &[(u32, Option<u32>)],
        caller: &Caller,
    ) -> Result<Prepared, (String, Error)> {
        let Plan { header, tasks, .. } = plan;
        let (mut launch, secrets) = new_launch(plan, id, name);
        launch.stages = plan.sites[0]
            .iter()
            .zip(tasks)
            .zip(0..)
            .map(|((choice, task), index)| StageRecord {
                // A pipeline has started once its first task has.
                start_within: task.start_within.filter(|_| index == 0 || header.parallel),
                points: task.points(),
                ports: choice.candidate.wanted.ports.clone(),
                recovery: choice.candidate.wanted.recovery.clone().unwrap_or_default(),
            })
            .collect();
        if let Some(workers) = &plan.workers {
            launch.first = workers.first;
            let home = workers.home.clone().unwrap_or(launch.dir_name());
            launch.pool = Some(PoolLink {
                name: workers.name.clone(),
                home,
                version: Some(workers.version.clone()),
            });
            launch.stages[0].recovery = WorkersPlan::recovery(&launch.stages[0].recovery);
        }
        let family = |choice: &Choice, index: usize| {
            plan.sources[index].snapshot_name(snapshot_place(choice).in_container)
        };
        let mut claims = vec![self.services.claims.for_use(&launch.dir_name()).await];
        let families: indexmap::IndexSet<_> = plan
            .sites
            .iter()
            .flat_map(|choices| {
                choices.iter().zip(0..).map(|(choice, index)| family(choice, index))
            })
            .collect();
        for family in families {
            claims.push(self.services.claims.for_use(&family).await);
        }
        let sending =
            plan.sites.iter().zip(shares).map(async |(choices, (count, _))| match count {
                0 => Ok(None),
                _ => self
                    .send_snapshots(plan, choices, caller)
                    .await
                    .map(Some)
                    .map_err(at(&choices[0].site.name)),
            });
        let sent = try_join_all(sending).await?;
        let synced: Vec<_> =
            sent.iter().flatten().take(1).flatten().map(|(_, synced)| synced).collect();
        let stem = task_id_stem(name);
        for ((choices, (_, at_once)), sent) in plan.sites.iter().zip(shares).zip(&sent) {
            let stages = (0..tasks.len()).map(|index| {
                // A site that has no jobs yet gets the snapshot from another, should one move there.
                let snapshot = sent.as_ref().map_or_else(
                    || snapshot::fresh_name(&family(&choices[index], index)),
                    |sent| sent[index].0.clone(),
                );
                placed(
                    plan,
                    &launch,
                    index,
                    &choices[index],
                    (snapshot, synced[index]),
                    &stem,
                    !secrets[index].is_empty(),
                )
            });
            let Choice { site, facts, candidate, .. } = &choices[0];
            launch.targets.push(TargetRecord {
                site: site.name.clone(),
                sites_file: site.pool.access.file.clone(),
                root: choices[0].root().map_err(at(&site.name))?,
                longest_array: facts.longest_array,
                at_once: *at_once,
                patience: candidate.scope.provision_timeout.filter(|seconds| *seconds >= 0),
                stages: stages.collect::<Result<_>>().map_err(at(&site.name))?,
                revisions: Default::default(),
            });
        }

        let counts = shares.iter().map(|(count, _)| *count).collect();
        let commits = synced.iter().map(|own| own.git_commit.clone()).collect();
        let prepared = Prepared::new(launch, counts, commits, claims);
        self.write_prepared(&prepared, plan, &secrets, caller).await.map(|()| prepared)
    }

    /// Makes the launch's directory on each site that gets some of its jobs.
    pub(super) async fn write_prepared(
        &self,
        prepared: &Prepared,
        plan: &Plan,
        secrets: &[String],
        caller: &Caller,
    ) -> Result<(), (String, Error)> {
        let launch = &prepared.launch;
        let secrets = (0..).zip(secrets).filter(|(_, text)| !text.is_empty());
        let secrets: String = secrets.map(|(index, text)| put_secrets(index, text)).collect();
        let used = launch.targets.iter().zip(&prepared.counts).filter(|(_, count)| **count > 0);
        let writing = used.map(async |(target, count)| {
            let own = async {
                let site = self.reach(&target.key(), caller).await?;
                // A pool's members get theirs with their batches.
                let members = member_variables(plan).take_while(|_| launch.pool.is_none());
                let files = script::member_files(launch.jobs, members);
                let commands = files.map(|(name, text)| put(&name, &text));
                let mut more =
                    stage_script(&site, &launch.dir(target), commands, caller).await? + &secrets;
                more.extend(
                    plan.races.then(|| format!("mv launch.json launch.json{}\n", script::RACING)),
                );
                // No batch script of a launch that is spread over sites knows of its end.
                if let Some(to) =
                    plan.notify.as_ref().filter(|_| *count == launch.jobs && plan.workers.is_none())
                {
                    more += &launch.notified().write(to, &target.stages[0].trial());
                }
                let here = prepared.runs(plan).filter(|run| plan.races || run.site == target.site);
                let runs = here.map(|mut run| {
                    if plan.races {
                        run.assign(launch, target);
                    }
                    Ok(run)
                });
                self.write_launch_dir(&site, launch, runs, &more, caller).await
            };
            own.await.map_err(at(&target.site))
        });
        try_join_all(writing).await.map(drop)
    }

    pub(super) fn store_prepared(&self, prepared: &Prepared, plan: &Plan) -> Result<()> {
        self.store_launch(&prepared.launch, plan)?;
        self.save(prepared.runs(plan), true)
    }

    pub(super) fn store_launch(&self, launch: &LaunchRecord, plan: &Plan) -> Result<()> {
        let Services { store, notices, paths, .. } = &*self.services;
        store.save_launch(launch)?;
        let to = plan.notify.clone().filter(|_| plan.workers.is_none());
        to.map_or(Ok(()), |to| notices.add(paths, Awaited::Launch(launch.token.clone()), to))
    }

    /// For each task, the name of its snapshot and what is known of its files.
    async fn send_snapshots(
        &self,
        plan: &Plan,
        choices: &[Choice],
        caller: &Caller,
    ) -> Result<Vec<(String, Synced)>> {
        let mut all = Vec::new();
        for ((choice, task), sources) in choices.iter().zip(&plan.tasks).zip(&plan.sources) {
            let batch = choice.batch(task)?;
            choice.prepare_image(&batch, caller).await?;
            let place = Target { stores: &batch.mounts.stores, ..snapshot_place(choice) };
            place
                .prepare_storage(
                    task,
                    sources,
                    !batch.mounts.copies_buckets,
                    &self.services,
                    caller,
                )
                .await?;
            all.push(
                self.snapshot(place, &choices[0].root()?, task, sources.clone(), caller).await?,
            );
        }
        Ok(all)
    }
}

fn snapshot_place(choice: &Choice) -> Target<'_> {
    let (placement, scope) = (&choice.candidate.placement, &choice.candidate.scope);
    Target {
        site: &choice.site,
        id: "",
        dir: "",
        in_container: placement.image.is_some(),
        real_home: scope.real_home == Some(true),
        stores: "",
        is_store: false,
    }
}

fn placed(
    plan: &Plan,
    launch: &LaunchRecord,
    index: usize,
    choice: &Choice,
    (snapshot, synced): (String, &Synced),
    stem: &str,
    has_secrets: bool,
) -> Result<PlacedStage> {
    let mut task = plan.tasks[index].clone();
    synced.variables.iter().try_for_each(|variable| task.variables.assign(variable))?;
    let (batch, recovery) = (choice.batch(&task)?, &launch.stages[index].recovery);
    let primaries: Vec<_> = (0..plan.tasks.len())
        .filter(|other| plan.header.outlasts_by(&plan.tasks[*other]).is_none())
        .collect();
    let mut job = JobSpec::new(&task, &launch.name, batch.placement, &user_name(), stem.into());
    job.options = JobOptions::of(batch.scope);
    job.placed = snapshot_place(choice).foresee(&plan.sources[index]).placed;
    job.identity.managed = Some(ManagedIdentity {
        jobs: if plan.workers.is_some() { 1 } else { launch.jobs },
        tasks: plan.tasks.len() as u16,
        index,
        group: plan.header.parallel.then(|| launch.name.clone()),
    });
    let stage = Stage {
        job,
        index,
        recovery: recovery.clone(),
        snapshot: snapshot.clone(),
        overlay: None,
        order: match plan.header.parallel {
            true => Order::Beside { primaries, outlasts_by: plan.header.outlasts_by(&task) },
            false => Order::InSeries { alone: plan.tasks.len() == 1 },
        },
        has_secrets,
        callback: task.callback.clone().map(|script| Callback {
            script,
            task_name: task.name.clone().unwrap_or(launch.name.clone()),
        }),
        start_by: launch.stages[index]
            .start_within
            .map(|seconds| choice.facts.now + i64::from(seconds)),
        script: plan.script.clone(),
        pool: plan.workers.as_ref().zip(launch.pool.as_ref()).map(|(workers, link)| {
            PoolRole::Worker { home: link.home.clone(), sweep: workers.sweep.clone() }
        }),
    };
    Ok(PlacedStage {
        placement: batch.placement.clone(),
        blueprint: if plan.script.is_some() {
            Blueprint::of_script(batch.scope)
        } else {
            batch.blueprint("")
        },
        task: Stored::Values(stage.into()),
        snapshot,
        sources: plan.sources[index].local(),
    })
}
