//! Submits the runs that have no place in Slurm yet, in arrays, as far as the site takes them.

use std::sync::Arc;
use std::time::Instant;

use super::depends::Standing;
use super::draft::{Draft, avoids};
use super::watch::WatcherCache;
use super::{Managed, sbatch};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::site::Site;
use crate::site::cluster::{Order, RefusalReason};
use crate::store::{LaunchRecord, RunRecord, Slot};
use crate::work::batch::{self, Submitted, Wish};

const HELD_BACK: &str =
    "the site takes no more of your jobs for now; the daemon submits it when others end";
/// Each member is an argument of the batch script, and Slurm takes 1 MiB of those.
const MOST_IN_ARRAY: usize = 10_000;

/// Paces submissions under one of a site's limits on the number of jobs.
#[derive(Default)]
pub struct Throttle {
    /// When it last refused a single one.
    full_at: Option<Instant>,
    /// How many to offer it next.
    batch: Option<usize>,
}

impl Throttle {
    pub fn note_ends(&mut self, count: usize) {
        if count > 0 && self.full_at.take().is_some() {
            self.batch = Some(count);
        }
    }
}

impl Managed {
    /// Submits what is due among `chosen`, which are all on this site. Returns whether it tried any.
    pub(super) async fn feed(
        self: &Arc<Self>,
        site: &Site,
        chosen: &RunFilter,
        cache: &mut WatcherCache,
        caller: &Caller,
    ) -> Result<bool> {
        let (store, due, mut tried) =
            (&self.services.store, RunFilter { due: true, ..chosen.clone() }, false);
        for id in store.launch_ids(&due)? {
            let launch = store.launch(id)?;
            let target = launch.target(&site.name);
            let most = (target.longest_array as usize).clamp(1, MOST_IN_ARRAY);
            let own = RunFilter { span: Some((id, id + launch.jobs - 1)), ..due.clone() };
            let awaited = self.standing(&launch.depends_on)?;
            if awaited.failure.is_some() || !awaited.lets_submit(&launch, &target.key()) {
                self.hold_for_prerequisites(&launch, &own, &awaited)?;
                continue;
            } else if let Some(pool) = launch.pool.as_ref().filter(|_| launch.has_members()) {
                let known = cache.pools.entry(pool.home.clone()).or_default();
                self.post_members(site, &launch, &own, known, caller).await?;
                tried = true;
                continue;
            }
            while let Some(next) = store.first_run(&own)? {
                let stage = target.stage(&next);
                let script = stage.task.script().map(|own| own.script());
                let key = ["partition", "account", "qos"].map(|name| {
                    let in_script = || script.as_ref()?.option(name);
                    stage.blueprint.option(name).or_else(in_script).map(String::from)
                });
                let throttle = cache.throttles.entry(key).or_default();
                if throttle.full_at.is_some_and(|at| at.elapsed() <= timing::FULL_SITE) {
                    if store.explain(&own, HELD_BACK)? {
                        self.changes.send_replace(());
                    }
                    break;
                }
                let size = most.min(throttle.batch.unwrap_or(most)) as u32;
                let mut batch = store.runs(&RunFilter { jobs: Some(size), ..own.clone() })?;
                batch.retain(|run| {
                    run.task == next.task
                        && run.revision == next.revision
                        && avoids(run) == avoids(&next)
                });
                if batch.is_empty()
                    || !self.submit(site, (&launch, &awaited), &mut batch, throttle, caller).await?
                {
                    break;
                }
                tried = true;
            }
        }
        Ok(tried)
    }

    /// One sbatch. Returns whether it is worth going on.
    async fn submit(
        self: &Arc<Self>,
        site: &Site,
        (launch, awaited): (&LaunchRecord, &Standing),
        runs: &mut [RunRecord],
        throttle: &mut Throttle,
        caller: &Caller,
    ) -> Result<bool> {
        let (store, target, task) = (&self.services.store, launch.target(&site.name), runs[0].task);
        let going = RunFilter::launch(launch).on(&runs[0].site_key()).unfinished();
        let before = match target.at_once {
            _ if launch.in_series && task > 0 => store
                .runs(&going)?
                .into_iter()
                .find(|run| run.task == task - 1)
                .map(|run| (run, "afterok")),
            // Each array has its own throttle, so they go one after another.
            Some(_) => store.last_submitted(&going)?.map(|run| (run, "afterany")),
            None => None,
        };
        let mut conditions = Vec::new();
        if let Some((run, kind)) = &before {
            let Some(id) = run.slot.as_ref().and_then(|slot| slot.id.as_ref()) else {
                return Ok(false);
            };
            conditions.push(format!("{kind}:{id}"));
        }
        let ids = awaited.slurm_ids(&target.key()).unwrap_or_default();
        conditions.extend((!ids.is_empty()).then(|| format!("afterok:{}", ids.join(":"))));
        let has_dependency = !conditions.is_empty();
        if runs[0].is_script
            && let Err(error) = sbatch::fill_workdir(site, launch, &runs[0], caller).await
        {
            runs.iter_mut().for_each(|run| run.details = Some(error.summary()));
            return self.save(&*runs, false).map(|()| false);
        }
        let mut draft = Draft::new(launch, target, runs, conditions);
        if !ids.is_empty() {
            draft.prepare += &still_known(ids);
        }
        for (run, at) in runs.iter_mut().zip(0..) {
            let index = draft.indexes.as_ref().map(|all| all[at]);
            let slot = Slot { tag: draft.tag.clone(), index, id: None, at: timing::now() };
            (run.slot, run.details) = (Some(slot), None);
            run.awaited = awaited.tags.iter().filter(|_| !ids.is_empty()).cloned().collect();
        }
        let mut jobs: Vec<_> = runs.iter().filter_map(|run| run.batch_job(Wish::Run)).collect();
        let submission = jobs[0].submission.clone();
        let workdir = runs[0].is_script.then(|| runs[0].workdir.clone());
        let order = Order {
            submission: &submission,
            prepare: &draft.prepare,
            arguments: &draft.arguments,
            typed_in: workdir.as_deref(),
        };
        let submitted =
            batch::submit(&site.cluster(caller), &order, &mut jobs, |_| self.save(&*runs, true))
                .await?;
        runs.iter_mut().zip(&jobs).for_each(|(run, job)| run.learn_from(job));
        let refusal = match submitted {
            Submitted::Yes(_) => {
                throttle.full_at = None;
                throttle.batch = throttle.batch.map(|size| size.saturating_mul(2));
                return self.save(&*runs, false).map(|()| true);
            }
            Submitted::Perhaps(error) => return Err(error),
            Submitted::No(refusal) => refusal,
        };
        let words = Some(refusal.error.summary());
        match refusal.reason {
            // A full quota or an outage of the file system may pass.
            RefusalReason::Unprepared => {
                runs.iter_mut().for_each(|run| run.details = words.clone())
            }
            // The next poll shows that the job before has ended.
            RefusalReason::Dependency if has_dependency => {}
            RefusalReason::TooMany => {
                throttle.batch = Some((runs.len() / 2).max(1));
                throttle.full_at = (runs.len() == 1).then(Instant::now);
            }
            RefusalReason::Dependency | RefusalReason::Forbidden | RefusalReason::Other => {
                for run in runs.iter_mut() {
                    run.close(ManagedState::FailedNoResource, Reason::Refused, timing::now());
                    run.details = words.clone();
                }
                let all = Vec::from_iter(0..runs.len());
                return self
                    .move_to_next_site(site, launch, runs, &all, caller)
                    .await
                    .map(|()| true);
            }
        }
        self.save(&*runs, false).map(|()| refusal.reason == RefusalReason::TooMany)
    }
}

/// Shell text that fails unless the controller still has these jobs. Slurm 22.05 takes one that it has forgotten for a success.
fn still_known(ids: &[String]) -> String {
    format!(
        "known=$(squeue --noheader --all --states=all --array --user=\"$UID\" --format=' %i %F ') || exit\n\
         for id in {}; do [[ $known == *\" $id \"* ]] || {{ echo \"Slurm has forgotten job $id\" >&2; exit 1; }}; done\n",
        crate::base::shell::join(ids)
    )
}
