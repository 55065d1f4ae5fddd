//! Turns a launch's plan into records, and into files on the sites that get its jobs.

use futures_util::future::try_join_all;

use super::Managed;
use super::files::{put, put_secrets};
use super::launch::Plan;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::paths::{random_hex, user_name};
use crate::place::Choice;
use crate::render::{self, JobSpec, Order, Stage};
use crate::shell::export;
use crate::store::{LaunchRecord, PlacedStage, RunRecord, StageRecord, TargetRecord};
use crate::sync::{Synced, Target};
use crate::task::MASK;
use crate::timing;

impl Managed {
    /// Sends each site what its jobs need. An error comes with the site that failed.
    pub(super) async fn prepare(
        &self,
        plan: &Plan,
        id: u32,
        name: &str,
        shares: &[(u32, Option<u32>)],
        caller: &Caller,
    ) -> Result<(LaunchRecord, Vec<RunRecord>), (String, Error)> {
        let Plan { header, tasks, members, .. } = plan;
        let member_secrets =
            render::member_variables(members.iter().map(|member| &member.variables[..]), true);
        let secrets: Vec<String> = tasks
            .iter()
            .map(|task| {
                task.variables
                    .secrets()
                    .map(|(name, value)| export(name, value))
                    .collect::<String>()
                    + &member_secrets
            })
            .collect();
        let own_names = members
            .iter()
            .flat_map(|member| &member.variables)
            .filter(|own| own.secret)
            .map(|own| own.name.as_str());
        let names: indexmap::IndexSet<&str> = tasks
            .iter()
            .flat_map(|task| task.variables.secrets())
            .map(|(name, _)| name)
            .chain(own_names)
            .collect();
        let mut launch = LaunchRecord {
            id,
            first: id,
            token: random_hex(8),
            name: name.into(),
            jobs: members.len() as u32,
            in_series: !header.parallel,
            stages: plan.sites[0]
                .iter()
                .map(|choice| StageRecord {
                    recovery: choice.candidate.wanted.recovery.clone().unwrap_or_default(),
                })
                .collect(),
            targets: Vec::new(),
            secrets: names.into_iter().map(String::from).collect(),
        };
        let at = |site: &str| {
            let site = site.to_string();
            move |error: Error| (site, error)
        };
        let used = plan.sites.iter().zip(shares).filter(|(_, (count, _))| *count > 0);
        let sending = used.map(async |(choices, _)| {
            self.send_snapshots(plan, choices, caller).await.map_err(at(&choices[0].site.name))
        });
        let synced = try_join_all(sending).await?.swap_remove(0);
        let stem = format!(
            "sky-managed-{}_{name}",
            jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H-%M-%S-%6f")
        );
        for (choices, (_, at_once)) in plan.sites.iter().zip(shares) {
            let stages = (0..tasks.len()).map(|index| {
                placed(
                    plan,
                    &launch,
                    index,
                    &choices[index],
                    &synced[index],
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
            });
        }

        let places = launch
            .targets
            .iter()
            .zip(shares)
            .flat_map(|(target, (count, _))| std::iter::repeat_n(target, *count as usize));
        let mut runs = Vec::new();
        for ((member, target), job) in members.iter().zip(places).zip(id..) {
            let shown = member.variables.iter().map(|own| {
                (own.name.clone(), if own.secret { MASK.into() } else { own.value.clone() })
            });
            let parameters: Vec<(String, String)> = shown.collect();
            let swept =
                parameters.iter().take(member.swept).map(|(name, value)| format!("{name}={value}"));
            let label = member.file.iter().cloned().chain(swept).collect::<Vec<_>>().join(" ");
            for (index, task) in (0..).zip(tasks) {
                let mut run = RunRecord {
                    job,
                    task: index,
                    launch: id,
                    jobs: launch.jobs,
                    tasks: tasks.len() as u32,
                    name: name.into(),
                    task_name: task.name.clone(),
                    label: label.clone(),
                    parameters: parameters.clone(),
                    auxiliary: header.outlasts_by(task).is_some(),
                    git_commit: synced[index as usize].git_commit.clone(),
                    submitted_at: timing::now(),
                    ..RunRecord::default()
                };
                run.assign(&launch, target);
                runs.push(run);
            }
        }
        let mut more = put(
            "members.sh",
            &render::member_variables(members.iter().map(|member| &member.variables[..]), false),
        );
        more.extend(
            (0..)
                .zip(&secrets)
                .filter(|(_, text)| !text.is_empty())
                .map(|(index, text)| put_secrets(index, text)),
        );
        let furnishing = runs.chunk_by(|one, next| one.site == next.site).map(async |own| {
            let site =
                self.reach(launch.target(&own[0].site), caller).await.map_err(at(&own[0].site))?;
            self.furnish(&site, &launch, own, &more, caller).await.map_err(at(&site.name))
        });
        try_join_all(furnishing).await?;
        Ok((launch, runs))
    }

    async fn send_snapshots(
        &self,
        plan: &Plan,
        choices: &[Choice],
        caller: &Caller,
    ) -> Result<Vec<Synced>> {
        let mut all = Vec::new();
        for ((choice, task), sources) in choices.iter().zip(&plan.tasks).zip(&plan.sources) {
            let batch = choice.batch(task)?;
            choice.prepare_image(&batch, caller).await?;
            let name = sources.snapshot_name(batch.container.is_some());
            all.push(
                self.snapshot(
                    snapshot_place(choice),
                    &choices[0].root()?,
                    &name,
                    task,
                    sources.clone(),
                    caller,
                )
                .await?,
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
    }
}

fn placed(
    plan: &Plan,
    launch: &LaunchRecord,
    index: usize,
    choice: &Choice,
    synced: &Synced,
    stem: &str,
    has_secrets: bool,
) -> Result<PlacedStage> {
    let mut task = plan.tasks[index].clone();
    synced.variables.iter().try_for_each(|variable| task.variables.assign(variable))?;
    let (batch, recovery) = (choice.batch(&task)?, &launch.stages[index].recovery);
    let primaries: Vec<_> = (0..plan.tasks.len())
        .filter(|other| plan.header.outlasts_by(&plan.tasks[*other]).is_none())
        .collect();
    let snapshot = plan.sources[index].snapshot_name(batch.container.is_some());
    let stage = Stage {
        job: JobSpec {
            task: &task,
            allocation: &launch.name,
            placement: batch.placement,
            gpus: batch.placement.gpus_per_node(),
            user: &user_name(),
            identity: &render::managed_identity(
                stem,
                plan.tasks.len(),
                index,
                plan.header.parallel.then_some(&launch.name),
            ),
            setup_together: batch.scope.setup_together.unwrap_or(false),
            placed: &snapshot_place(choice).foresee(&plan.sources[index]).placed,
            new_paths: &[],
        },
        index,
        recovery,
        snapshot: &snapshot,
        order: match plan.header.parallel {
            true => {
                Order::Beside { primaries: &primaries, outlasts_by: plan.header.outlasts_by(&task) }
            }
            false => Order::InSeries { alone: plan.tasks.len() == 1 },
        },
        has_secrets,
    };
    Ok(PlacedStage {
        placement: batch.placement.clone(),
        blueprint: batch.blueprint(""),
        text: stage.text(),
        snapshot,
    })
}
