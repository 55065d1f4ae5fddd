//! The records that a launch's plan becomes. No I/O.

use super::plan::Plan;
use super::pool::WorkersPlan;
use super::snapshot;
use crate::base::error::Result;
use crate::base::paths::{random_hex, user_name};
use crate::base::shell::export;
use crate::model::task::Assignment;
use crate::script::{
    self, Blueprint, Callback, JobOptions, JobSpec, ManagedIdentity, Order, PoolRole, Stage, Stored,
};
use crate::store::{LaunchRecord, PlacedStage, PoolLink, StageRecord};
use crate::work::files::Synced;
use crate::work::placement::Choice;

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

/// Each job's position in the sweep, and its own variables.
pub(super) fn member_variables(plan: &Plan) -> impl Iterator<Item = (u32, Vec<Assignment>)> {
    (0..).zip(plan.sweep.members().map(|member| member.variables))
}

/// What `SKYPILOT_TASK_ID` starts with.
pub(super) fn task_id_stem(name: &str) -> String {
    format!("sky-managed-{}_{name}", jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H-%M-%S-%6f"))
}

/// Gives a new launch a stage for each task and, if its runs are workers, their pool.
pub(super) fn add_stages(launch: &mut LaunchRecord, plan: &Plan) {
    for (index, (choice, task)) in plan.sites[0].iter().zip(&plan.tasks).enumerate() {
        launch.stages.push(StageRecord {
            // A pipeline has started once its first task has.
            start_within: task.start_within.filter(|_| index == 0 || plan.header.parallel),
            points: task.points(),
            ports: choice.candidate.wanted.ports.clone(),
            recovery: choice.candidate.wanted.recovery.clone().unwrap_or_default(),
        });
    }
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
}

/// The task `index` as one site is to run it. `stem` is from `task_id_stem`.
pub(super) fn placed_stage(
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
    job.placed = snapshot::target_of(choice).foresee(&plan.sources[index]).placed;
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
