//! Submits the runs that have no place in Slurm yet, in arrays, as far as the site takes them.

use std::time::Instant;

use super::Managed;
use super::files::put;
use super::watch::Memory;
use crate::caller::Caller;
use crate::error::Result;
use crate::paths::random_hex;
use crate::site::{Site, Submission};
use crate::slurm::reason;
use crate::store::{LaunchRecord, ManagedState, Reason, RunRecord, Slot};
use crate::timing;

pub const HELD_BACK: &str =
    "the site takes no more of your jobs for now; the daemon submits it when others end";

impl Managed {
    /// `runs` are all the site's unfinished ones of their launches, in order.
    pub(super) async fn feed(
        &self,
        site: &Site,
        runs: &mut [RunRecord],
        memory: &mut Memory,
        caller: &Caller,
    ) -> Result<()> {
        let cancel = self.services.store.to_cancel()?;
        let is_due = |run: &RunRecord| {
            run.slot.is_none()
                && !run.state.is_final()
                && run.site == site.name
                && !cancel.contains(&(run.job, run.task))
        };
        for own in runs
            .chunk_by_mut(|one, next| one.launch == next.launch)
            .filter(|own| own.iter().any(is_due))
        {
            let launch = self.services.store.launch(own[0].launch)?;
            while memory.full_at.is_none_or(|at| at.elapsed() > timing::FULL_SITE) {
                let due: Vec<usize> = (0..own.len()).filter(|index| is_due(&own[*index])).collect();
                let Some(first) = due.first() else { break };
                let most = launch.target(&site.name).longest_array.max(1) as usize;
                let alike = due.iter().take_while(|index| own[**index].task == own[*first].task);
                let batch: Vec<_> =
                    alike.take(most.min(memory.batch.unwrap_or(most))).copied().collect();
                if !self.submit(site, &launch, own, &batch, memory, caller).await? {
                    break;
                }
            }
            if memory.full_at.is_some() {
                let mut held: Vec<_> =
                    own.iter_mut().filter(|run| is_due(run) && run.details.is_none()).collect();
                held.iter_mut().for_each(|run| run.details = Some(HELD_BACK.into()));
                self.save(held.into_iter().map(|run| &*run), false)?;
            }
        }
        Ok(())
    }

    /// One sbatch, for the runs at `batch`. Returns whether it is worth going on.
    async fn submit(
        &self,
        site: &Site,
        launch: &LaunchRecord,
        runs: &mut [RunRecord],
        batch: &[usize],
        memory: &mut Memory,
        caller: &Caller,
    ) -> Result<bool> {
        let (target, task) = (launch.target(&site.name), runs[batch[0]].task);
        let in_slurm =
            |run: &&RunRecord| run.slot.is_some() && !run.state.is_final() && run.site == site.name;
        let before = match target.at_once {
            _ if launch.in_series && task > 0 => runs
                .iter()
                .find(|run| run.task == task - 1 && !run.state.is_final())
                .map(|run| (run, "afterok")),
            // Each array has its own throttle, so they go one after another.
            Some(_) => runs
                .iter()
                .filter(in_slurm)
                .max_by_key(|run| {
                    run.slot
                        .as_ref()
                        .map(|slot| slot.id.as_ref().map_or(u64::MAX, |id| id.parse().unwrap_or(0)))
                })
                .map(|run| (run, "afterany")),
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
        let throttle = target.at_once.map(|most| format!("%{most}")).unwrap_or_default();
        options.extend(is_array.then(|| format!("--array=0-{}{throttle}", batch.len() - 1)));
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
        let members: Vec<_> = batch
            .iter()
            .map(|index| format!("{}.{}", runs[*index].member(), runs[*index].attempt))
            .collect();
        // So that another computer can tell which job is which.
        let list =
            format!("{task} {} {}", if is_array { "array" } else { "single" }, members.join(" "));
        let prepare = put(&format!("{}/slurm/{tag}.members", launch.dir(target)), &list);
        options.extend(members);

        let change = |runs: &mut [RunRecord], intent, change: &dyn Fn(u32, &mut RunRecord)| {
            batch.iter().zip(0..).for_each(|(index, position)| change(position, &mut runs[*index]));
            self.save(batch.iter().map(|index| &runs[*index]), intent)
        };
        let slot = |position, id| {
            Some(Slot {
                tag: tag.clone(),
                index: is_array.then_some(position),
                id,
                at: timing::now(),
            })
        };
        change(runs, true, &|position, run| {
            (run.slot, run.details) = (slot(position, None), None)
        })?;
        match site
            .submit(caller, &prepare, &launch.dir(target), &options, &format!("slurm/{tag}.id"))
            .await
        {
            Submission::Accepted(id) => {
                change(runs, false, &|position, run| run.slot = slot(position, Some(id.clone())))?;
                memory.full_at = None;
                memory.batch = memory.batch.map(|size| size.saturating_mul(2));
            }
            Submission::Unknown(error) => return Err(error),
            Submission::Refused(error) => {
                let words = error.summary();
                change(runs, false, &|_, run| run.slot = None)?;
                if reason::is_about_their_number(&words) {
                    memory.batch = Some((batch.len() / 2).max(1));
                    memory.full_at = (batch.len() == 1).then(Instant::now);
                } else if words.contains("dependency") {
                    // The job before has just ended, which the next poll will show.
                    return Ok(false);
                } else {
                    for index in batch {
                        runs[*index].close(
                            ManagedState::FailedNoResource,
                            Reason::Refused,
                            timing::now(),
                        );
                        runs[*index].details = Some(words.clone());
                    }
                    self.send_on(site, launch, runs, batch, caller).await?;
                }
            }
        }
        Ok(true)
    }
}
