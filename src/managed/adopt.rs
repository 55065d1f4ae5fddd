//! Takes on a launch that was found on a cluster.

use std::collections::HashMap;
use std::sync::Arc;

use super::Managed;
use crate::caller::Caller;
use crate::error::Result;
use crate::site::Site;
use crate::store::{LaunchRecord, ManagedState, Reason, RunFilter, RunRecord, Slot};
use crate::{text, timing};

const NEVER_SUBMITTED: &str =
    "the computer that launched it had not submitted it; `tow jobs retry` does";

pub struct FoundLaunch<'a> {
    pub launch: LaunchRecord,
    /// The site's own, as they were before they were submitted.
    pub runs: Vec<RunRecord>,
    /// A line for each submission, oldest first: `TAG.id SLURM_ID TASK array|single MEMBER.ATTEMPT...`
    pub slots: &'a str,
}

fn slots(listing: &str) -> HashMap<(u32, u32, u32), Slot> {
    let submission = |line: &str| {
        let [receipt, id, task, kind, ref members @ ..] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (tag, id) = (receipt.strip_suffix(".id")?, crate::slurm::job::submitted_id(id)?);
        let slot = |(word, index): (&&str, u32)| {
            let (member, attempt) = word.split_once('.')?;
            let slot = Slot {
                tag: tag.into(),
                index: (kind == "array").then_some(index),
                id: Some(id.clone()),
                at: timing::now(),
            };
            Some(((member.parse().ok()?, task.parse().ok()?, attempt.parse().ok()?), slot))
        };
        members.iter().zip(0..).map(slot).collect::<Option<Vec<_>>>()
    };
    listing.lines().filter_map(submission).flatten().collect()
}

impl Managed {
    /// The launches of which a search could tell nothing new.
    pub fn settled_tokens(&self) -> Result<Vec<String>> {
        self.services.store.whole_launches(NEVER_SUBMITTED)
    }

    pub async fn adopt(
        self: &Arc<Self>,
        found: FoundLaunch<'_>,
        site: &Site,
        caller: &Caller,
    ) -> Result<()> {
        let FoundLaunch { mut launch, mut runs, .. } = found;
        let (store, post) = (&self.services.store, self.post(&site.name));
        let _turn = post.turn.lock().await;
        let Some(their_name) = runs.first().map(|run| run.site.clone()) else { return Ok(()) };
        let own = store.launch_with_token(&launch.token)?;
        let is_new = own.is_none();
        launch = own.map_or_else(
            || store.reserve_ids(launch.jobs).map(|id| LaunchRecord { id, ..launch }),
            Ok,
        )?;
        for target in launch.targets.iter_mut().filter(|target| target.site == their_name) {
            (target.site, target.sites_file) = (site.name.clone(), site.pool.access.file.clone());
        }
        let (slots, stored) = (slots(found.slots), store.runs(&RunFilter::launch(&launch))?);
        let stored: HashMap<_, _> = stored.iter().map(|run| ((run.job, run.task), run)).collect();
        runs.retain_mut(|run| {
            (run.job, run.launch, run.site) =
                (launch.id + run.member(), launch.id, site.name.clone());
            if !run.state.is_final() {
                run.slot = slots.get(&run.key()).cloned();
            }
            // Its own computer may still submit it, so this one must not.
            if run.slot.is_none() && !run.state.is_final() {
                run.close(ManagedState::FailedNoResource, Reason::Refused, timing::now());
                run.details = Some(NEVER_SUBMITTED.into());
            }
            // A job that moved is on record at both sites.
            stored.get(&(run.job, run.task)).is_none_or(|own| {
                own.tried.len() < run.tried.len()
                    || (own.details.as_deref() == Some(NEVER_SUBMITTED) && run.slot.is_some())
            })
        });
        store.save_launch(&launch)?;
        self.save(&runs, false)?;
        post.stir();
        if is_new {
            caller.note(format!(
                "Found {} named {} on {}, from id {}.",
                text::count(launch.jobs, "managed job"),
                launch.name,
                site.name,
                launch.id
            ));
        }
        Ok(())
    }
}
