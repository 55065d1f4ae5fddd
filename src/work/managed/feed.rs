//! Submits the runs that have no place in Slurm yet, in arrays, as far as the site takes them.

use std::sync::Arc;
use std::time::Instant;

use super::Managed;
use super::files::put;
use super::watch::WatcherCache;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::paths::random_hex;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::script::layout;
use crate::site::Site;
use crate::site::cluster::{Order, RefusalReason};
use crate::store::{LaunchRecord, RunRecord, Slot};
use crate::work::batch::{self, Submitted, Wish};

pub const HELD_BACK: &str =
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
            let first =
                |count: usize| store.runs(&RunFilter { jobs: Some(count as u32), ..own.clone() });
            while let Some(next) = first(1)?.into_iter().next() {
                let blueprint = &target.stage(&next).blueprint;
                let key = ["partition", "account", "qos"]
                    .map(|name| blueprint.option(name).map(String::from));
                let throttle = cache.throttles.entry(key).or_default();
                if throttle.full_at.is_some_and(|at| at.elapsed() <= timing::FULL_SITE) {
                    if store.explain(&own, HELD_BACK)? {
                        self.changes.send_replace(());
                    }
                    break;
                }
                let mut batch = first(most.min(throttle.batch.unwrap_or(most)))?;
                batch.retain(|run| run.task == next.task && run.revision == next.revision);
                if batch.is_empty()
                    || !self.submit(site, &launch, &mut batch, throttle, caller).await?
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
        launch: &LaunchRecord,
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
        let name: String = launch
            .name
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
            .take(40)
            .collect();
        let tag = format!("{name}-{}-{task}-{}", launch.token, random_hex(4));
        let is_array = launch.jobs > 1 && target.longest_array > 0;
        let mut options = target.stage(&runs[0]).blueprint.arguments(&tag);
        if options.iter().all(|option| option != "--no-requeue") {
            options.push("--requeue".into());
        }
        options
            .push(format!("--output={}", layout::Launch(".").log(&tag, is_array.then_some("%a"))));
        let at_once = target.at_once.map(|most| format!("%{most}")).unwrap_or_default();
        options.extend(is_array.then(|| format!("--array=0-{}{at_once}", runs.len() - 1)));
        let recovery = &launch.stages[task as usize].recovery;
        options.extend(
            (recovery.on_timeout > 0).then(|| format!("--signal=B:USR2@{}", recovery.grace)),
        );
        let has_dependency = before.is_some();
        if let Some((run, kind)) = before {
            let Some(id) = run.slot.as_ref().and_then(|slot| slot.id.clone()) else {
                return Ok(false);
            };
            options
                .extend([format!("--dependency={kind}:{id}"), "--kill-on-invalid-dep=yes".into()]);
        }
        options.push(target.script_name(&runs[0]));
        let members: Vec<_> =
            runs.iter().map(|run| format!("{}.{}", run.member(), run.attempt)).collect();
        // So that another computer can tell which job is which.
        let list =
            format!("{task} {} {}", if is_array { "array" } else { "single" }, members.join(" "));
        let prepare = put(&layout::Launch(&launch.dir(target)).members(&tag), &list);
        options.extend(members);

        for (run, index) in runs.iter_mut().zip(0..) {
            let slot = Slot {
                tag: tag.clone(),
                index: is_array.then_some(index),
                id: None,
                at: timing::now(),
            };
            (run.slot, run.details) = (Some(slot), None);
        }
        let mut jobs: Vec<_> = runs.iter().filter_map(|run| run.batch_job(Wish::Run)).collect();
        let submission = jobs[0].submission.clone();
        let order = Order { submission: &submission, prepare: &prepare, arguments: &options };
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
            RefusalReason::Dependency | RefusalReason::Other => {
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
