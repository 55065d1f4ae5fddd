//! Submits the runs that have no place in Slurm yet, in arrays, as far as the site takes them.

use std::sync::Arc;
use std::time::Instant;

use super::Managed;
use super::files::put;
use super::listing::Listing;
use super::submissions::resolve_doubts;
use super::watch::WatcherCache;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::paths::random_hex;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::site::{Site, Submission};
use crate::store::{LaunchRecord, RunRecord, Slot};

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
            while let Some(task) = first(1)?.first().map(|run| run.task) {
                let blueprint = &target.stages[task as usize].blueprint;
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
                batch.retain(|run| run.task == task);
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
        batch: &mut [RunRecord],
        throttle: &mut Throttle,
        caller: &Caller,
    ) -> Result<bool> {
        let (store, target, task) =
            (&self.services.store, launch.target(&site.name), batch[0].task);
        let going = RunFilter::launch(launch).on(&batch[0].site_key()).unfinished();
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
        let mut options = target.stages[task as usize].blueprint.arguments(&tag);
        if options.iter().all(|option| option != "--no-requeue") {
            options.push("--requeue".into());
        }
        options.push(format!("--output=slurm/{tag}{}.log", if is_array { "_%a" } else { "" }));
        let at_once = target.at_once.map(|most| format!("%{most}")).unwrap_or_default();
        options.extend(is_array.then(|| format!("--array=0-{}{at_once}", batch.len() - 1)));
        let recovery = &launch.stages[task as usize].recovery;
        options.extend(
            (recovery.on_timeout > 0).then(|| format!("--signal=B:USR2@{}", recovery.grace)),
        );
        if let Some((run, kind)) = before {
            let Some(id) =
                run.slot.as_ref().and_then(|slot| slot.id.clone()).filter(|id| !id.is_empty())
            else {
                return Ok(false);
            };
            options
                .extend([format!("--dependency={kind}:{id}"), "--kill-on-invalid-dep=yes".into()]);
        }
        options.push(format!("batch-{task}.sh"));
        let members: Vec<_> =
            batch.iter().map(|run| format!("{}.{}", run.member(), run.attempt)).collect();
        // So that another computer can tell which job is which.
        let list =
            format!("{task} {} {}", if is_array { "array" } else { "single" }, members.join(" "));
        let prepare = put(&format!("{}/slurm/{tag}.members", launch.dir(target)), &list);
        options.extend(members);

        let slot = |position, id| {
            Some(Slot {
                tag: tag.clone(),
                index: is_array.then_some(position),
                id,
                at: timing::now(),
            })
        };
        let change = |batch: &mut [RunRecord], intent, change: &dyn Fn(u32, &mut RunRecord)| {
            batch.iter_mut().zip(0..).for_each(|(run, position)| change(position, run));
            self.save(&*batch, intent)
        };
        change(batch, true, &|position, run| {
            (run.slot, run.details) = (slot(position, None), None)
        })?;
        match site
            .submit(caller, &prepare, &launch.dir(target), &options, &format!("slurm/{tag}.id"))
            .await
        {
            Submission::Accepted(id) => {
                change(batch, false, &|position, run| run.slot = slot(position, Some(id.clone())))?;
                throttle.full_at = None;
                throttle.batch = throttle.batch.map(|size| size.saturating_mul(2));
            }
            Submission::Unknown(error) => return Err(error),
            // A full quota or an outage of the file system may pass.
            Submission::Unprepared(error) => {
                change(batch, false, &|_, run| {
                    (run.slot, run.details) = (None, Some(error.summary()))
                })?;
                return Ok(false);
            }
            Submission::TooMany(_) => {
                change(batch, false, &|_, run| run.slot = None)?;
                throttle.batch = Some((batch.len() / 2).max(1));
                throttle.full_at = (batch.len() == 1).then(Instant::now);
            }
            Submission::Refused(error) => {
                let listing = Listing::of_runs(site, batch, caller).await?;
                resolve_doubts(site, batch, &listing, caller).await?;
                let (words, was_queued) =
                    (error.summary(), batch.iter().any(|run| run.slot.is_some()));
                // After a complaint about a dependency, the next poll shows that the job before has ended.
                if was_queued || words.contains("dependency") {
                    return self.save(&*batch, false).map(|()| was_queued);
                }
                for run in batch.iter_mut() {
                    run.close(ManagedState::FailedNoResource, Reason::Refused, timing::now());
                    run.details = Some(words.clone());
                }
                self.move_to_next_site(
                    site,
                    launch,
                    batch,
                    &Vec::from_iter(0..batch.len()),
                    caller,
                )
                .await?;
            }
        }
        Ok(true)
    }
}
