//! Deals with queued jobs that their site's limits will never let start: they ask for less where
//! Towline chose the figure, or go to another site, or fail with the cause.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::Managed;
use super::poll::{Round, Waiting};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::slurm::reason;
use crate::site::Site;
use crate::store::{LaunchRecord, RunRecord};
use crate::work::placement::{Inquiry, Obstacle};

/// What was found when a submission's reason was last looked into.
pub struct Finding {
    at: Instant,
    reason: String,
    obstacle: Option<Obstacle>,
}

enum Outcome {
    /// The runs keep their place in the queue.
    Kept,
    /// They have failed, or gone to another site.
    Gone,
    /// They are to be submitted again, with a more modest request.
    Resized,
}

impl Managed {
    /// Returns true if stored runs were changed behind `runs`, which are then out of date.
    pub(super) async fn resolve_hopeless(
        self: &Arc<Self>,
        round: &mut Round<'_>,
        runs: &mut [RunRecord],
        waiting: &mut Waiting,
        findings: &mut HashMap<String, Finding>,
        caller: &Caller,
    ) -> Result<bool> {
        for own in runs.chunk_by_mut(|one, next| one.tag() == next.tag()) {
            let is_limited = |run: &RunRecord| {
                run.queued_for(&round.listing)
                    .filter(|why| reason::outlook(why).is_some())
                    .map(String::from)
            };
            let (Some(tag), Some(why)) =
                (own[0].tag().map(String::from), own.iter().find_map(is_limited))
            else {
                continue;
            };
            let is_due = findings.get(&tag).is_none_or(|last| {
                last.reason != why || last.at.elapsed() > timing::SITE_SETUP_CACHE
            });
            if !is_due {
                self.tell_obstacle(own, findings[&tag].obstacle.as_ref())?;
                continue;
            }
            let launch = self.services.store.launch(own[0].launch)?;
            let placement = &launch.target(&round.site.name).stage(&own[0]).placement;
            let inquiry = match &round.inquiry {
                Some(inquiry) => inquiry,
                None => round.inquiry.insert(Inquiry::open(round.site, caller).await?),
            };
            let id = round.listing.id_of(&tag).unwrap_or_default();
            let obstacle = inquiry.obstacle(id, &why, placement);
            if let Some(obstacle) = &obstacle {
                let unstarted =
                    |index: &usize| waiting.remove(&(own[*index].job, own[*index].task)).is_some();
                let unstarted: Vec<_> = (0..own.len()).filter(unstarted).collect();
                match self
                    .remove_from_queue(round.site, launch, own, &unstarted, obstacle, caller)
                    .await?
                {
                    Outcome::Kept => {}
                    Outcome::Gone => continue,
                    Outcome::Resized => return Ok(true),
                }
            }
            self.tell_obstacle(own, obstacle.as_ref())?;
            findings.insert(tag, Finding { at: Instant::now(), reason: why, obstacle });
        }
        Ok(false)
    }

    fn tell_obstacle(&self, runs: &mut [RunRecord], obstacle: Option<&Obstacle>) -> Result<()> {
        let Some(obstacle) = obstacle else { return Ok(()) };
        let mut queued: Vec<_> =
            runs.iter_mut().filter(|run| !run.state.is_final() && run.details.is_some()).collect();
        for run in &mut queued {
            run.details = Some(format!("it cannot start as things stand: {}", obstacle.words));
        }
        self.save(queued.into_iter().map(|run| &*run), false)
    }

    async fn remove_from_queue(
        self: &Arc<Self>,
        site: &Site,
        mut launch: LaunchRecord,
        runs: &mut [RunRecord],
        chosen: &[usize],
        obstacle: &Obstacle,
        caller: &Caller,
    ) -> Result<Outcome> {
        let (store, task) = (&self.services.store, runs[0].task as usize);
        let modest = obstacle.retreat(&launch.target(&site.name).stage(&runs[0]).placement);
        let may_leave = obstacle.is_new
            || modest.is_some()
            || self.next_site(&launch, &runs[0], caller).await.is_some();
        if chosen.is_empty() || !may_leave {
            return Ok(Outcome::Kept);
        }
        let Some(modest) = modest else {
            let free = self.withdraw(site, runs, chosen, caller).await?;
            for index in &free {
                runs[*index].details =
                    Some(format!("it can never start on {}: {}", site.name, obstacle.words));
            }
            return self
                .move_to_next_site(site, &launch, runs, &free, caller)
                .await
                .map(|()| Outcome::Gone);
        };
        let here = RunFilter::launch(&launch).on(&runs[0].site_key());
        for target in launch.targets.iter_mut().filter(|target| target.site == site.name) {
            let stage = target.stage_mut(&runs[0]);
            stage.blueprint.resize(&stage.placement, &modest);
            stage.placement = modest.clone();
        }
        self.write_launch_dir(site, &launch, store.each_run(&here)?, "", caller).await?;
        store.save_launch(&launch)?;
        // Its other arrays hold the old figure too, and a pipeline's later tasks depend on this one.
        for page in store.pages(&here.unfinished())? {
            let mut all = store.runs(&page)?;
            let is_concerned = |run: &RunRecord| {
                let is_later = launch.in_series && run.task as usize > task;
                !run.has_begun && run.slot.is_some() && (run.task as usize == task || is_later)
            };
            let chosen: Vec<_> =
                (0..all.len()).filter(|index| is_concerned(&all[*index])).collect();
            let free = self.withdraw(site, &mut all, &chosen, caller).await?;
            for index in &free {
                all[*index].renew();
                all[*index].assign(&launch, launch.target(&site.name));
            }
            self.save(free.iter().map(|index| &all[*index]), true)?;
        }
        Ok(Outcome::Resized)
    }
}
