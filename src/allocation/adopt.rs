//! Takes on an allocation that was found on a cluster.

use super::{Allocation, Allocations, journal, watch};
use crate::caller::Caller;
use crate::error::Result;
use crate::site::Site;
use crate::store::{AllocationRecord, JobRecord, JobState};
use crate::task::Autostop;
use crate::{locked, timing};

/// The contents of its files.
pub struct FoundAllocation<'a> {
    pub record: AllocationRecord,
    pub jobs: Vec<JobRecord>,
    pub autostop: &'a str,
    /// Of all its holds.
    pub events: &'a str,
}

impl Allocations {
    pub async fn adopt(
        &self,
        found: FoundAllocation<'_>,
        site: &Site,
        caller: &Caller,
    ) -> Result<()> {
        let (mut record, store) = (found.record, &self.services.store);
        let _turn = self.lock_name(&record.name).await;
        let own = store.all_allocations()?.into_iter().find(|own| own.id == record.id);
        match own {
            Some(own) if own.hold >= record.hold || !own.has_ended() => return Ok(()),
            // Another computer has started it again.
            Some(own) if !own.released => {
                (record.name, record.recipe.trees) = (own.name, own.recipe.trees)
            }
            _ => {
                // Those are paths on some other computer.
                record.recipe.trees.clear();
                if self.current(&record.name).is_some() {
                    record.name = record.id.clone();
                }
            }
        }
        (record.sites_file, record.placement.site) =
            (site.pool.access.file.clone(), site.name.clone());
        record.autostop = Autostop::from_line(found.autostop).unwrap_or(record.autostop);
        record.give_up_at = None;
        store.save_allocation(&record)?;
        let allocation = Allocation::load(&self.services, record.clone(), caller.origin.clone())?;
        allocation.update(|state| {
            for job in found.jobs {
                state.jobs.entry(job.id).or_insert(JobRecord { state: JobState::Pending, ..job });
            }
            let lines = found.events.lines().filter_map(journal::parse);
            lines
                .filter(|line| matches!(line, journal::Line::Job { .. }))
                .for_each(|line| _ = state.hear(line));
            for job in state
                .jobs
                .values_mut()
                .filter(|job| job.hold < record.hold && !job.state.is_final())
            {
                (job.state, job.ended_at) = (JobState::FailedDriver, Some(timing::now()));
            }
            state.jobs.keys().copied().collect::<Vec<_>>()
        })?;
        {
            let mut current = locked(&self.current);
            current.retain(|other| other.state().record.id != record.id);
            current.push(allocation.clone());
        }
        watch::start(&allocation);
        caller.note(format!("Found {} on {}.", record.name, site.name));
        self.publish_hosts(caller, false)
    }
}
