//! Sends a launch's files to the sites that get its jobs, and stores it.

use futures_util::future::try_join_all;

use super::files::{put, put_secrets, stage_script};
use super::plan::Plan;
use super::records::{add_stages, member_variables, new_launch, placed_stage, task_id_stem};
use super::{Managed, snapshot};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::model::task::MASK;
use crate::script;
use crate::store::notices::Awaited;
use crate::store::{LaunchRecord, RunRecord, TargetRecord};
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
    submitted_at: i64,
    _claims: Vec<Claim>,
}

impl Prepared {
    pub fn new(
        launch: LaunchRecord,
        counts: Vec<u32>,
        commits: Vec<Option<String>>,
        claims: Vec<Claim>,
    ) -> Self {
        Self { launch, counts, commits, submitted_at: timing::now(), _claims: claims }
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
                        submitted_at: self.submitted_at,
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

/// Says on which site a launch's files could not be prepared, so that the others can be tried without it.
pub(super) struct SiteError {
    site: String,
    pub error: Error,
}

fn on_site(site: &str) -> impl FnOnce(Error) -> SiteError + use<> {
    let site = site.to_string();
    move |error| SiteError { site, error }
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
                Err(SiteError { site, error }) if plan.sites.len() > 1 => {
                    caller.warn(format!("{site} is passed over: {}", error.summary()));
                    plan.sites.retain(|choices| choices[0].site.name != site);
                }
                Err(SiteError { error, .. }) => return Err(error),
            }
        }
    }

    async fn prepare(
        &self,
        plan: &Plan,
        id: u32,
        name: &str,
        shares: &[(u32, Option<u32>)],
        caller: &Caller,
    ) -> Result<Prepared, SiteError> {
        let (mut launch, secrets) = new_launch(plan, id, name);
        add_stages(&mut launch, plan);
        let family = |choice: &Choice, index: usize| {
            plan.sources[index].snapshot_name(snapshot::target_of(choice).in_container)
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
                    .map_err(on_site(&choices[0].site.name)),
            });
        let sent = try_join_all(sending).await?;
        // What is known of the local files is the same for every site.
        let synced: Vec<_> =
            sent.iter().flatten().take(1).flatten().map(|(_, synced)| synced).collect();
        let stem = task_id_stem(name);
        for ((choices, (_, at_once)), sent) in plan.sites.iter().zip(shares).zip(&sent) {
            let stages = (0..plan.tasks.len()).map(|index| {
                // A site that has no jobs yet gets the snapshot from another, should one move there.
                let snapshot = sent.as_ref().map_or_else(
                    || snapshot::fresh_name(&family(&choices[index], index)),
                    |sent| sent[index].0.clone(),
                );
                placed_stage(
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
                root: choices[0].root().map_err(on_site(&site.name))?,
                longest_array: facts.longest_array,
                at_once: *at_once,
                patience: candidate.scope.provision_timeout.filter(|seconds| *seconds >= 0),
                stages: stages.collect::<Result<_>>().map_err(on_site(&site.name))?,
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
    ) -> Result<(), SiteError> {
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
            own.await.map_err(on_site(&target.site))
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
            let place = Target { stores: &batch.mounts.stores, ..snapshot::target_of(choice) };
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
