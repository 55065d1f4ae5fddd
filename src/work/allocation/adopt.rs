//! Takes on an allocation that was found on a cluster, or that another computer has started again.

use std::sync::Arc;

use super::handle::Outage;
use super::{Allocation, Allocations, State};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::assign;
use crate::model::autostop::Autostop;
use crate::site::Site;
use crate::ssh::transport::Output;
use crate::store::{AllocationRecord, found};

/// Defines `newest_hold` and `show_allocation`, whose sections `adopt` takes.
pub const FIND_ALLOCATIONS: &str = include_str!("find.sh");

fn read_record(shown: &Output) -> Result<AllocationRecord> {
    if !shown.has("whole") {
        return Err(Error::no_answer("not all its files could be read"));
    }
    found::allocation(shown.bytes("record"), &shown.text("allocation"))
}

impl Allocations {
    pub async fn adopt(&self, shown: &Output, site: &Site, caller: &Caller) -> Result<()> {
        let mut record = read_record(shown)?;
        let own = self.services.store.allocation(&record.id)?.filter(|own| !own.is_done());
        if let Some(own) = &own {
            record.name = own.name.clone();
        }
        let _turn = self.take_turn(&record.name).await;
        if self.services.store.allocation(&record.id)?.is_none_or(|own| own.hold < record.hold) {
            let name = self.adopt_record(record, shown, site, caller).await?.name.clone();
            caller.note(format!("Found {name} on {}.", site.name));
        }
        Ok(())
    }

    /// Needs the name's turn.
    async fn adopt_record(
        &self,
        mut record: AllocationRecord,
        shown: &Output,
        site: &Site,
        caller: &Caller,
    ) -> Result<Arc<Allocation>> {
        if let Some(own) = self.services.store.allocation(&record.id)? {
            (record.name, record.recipe.trees, record.forwards) =
                (own.name, own.recipe.trees, own.forwards);
        }
        if self.current(&record.name).is_some_and(|other| other.state().record.id != record.id) {
            record.name = record.id.clone();
        }
        (record.sites_file, record.placement.site) =
            (site.pool.access.file.clone(), site.name.clone());
        record.autostop = Autostop::from_line(&shown.text("autostop")).unwrap_or(record.autostop);
        let mut jobs = Vec::new();
        for line in shown.text("jobs").lines() {
            match found::job(line.as_bytes(), &record) {
                Ok(job) => jobs.push(job),
                Err(error) => caller
                    .warn(format!("a job of {} is passed over: {}", record.name, error.message)),
            }
        }
        let journals = shown.text("events");
        let adopt = move |state: &mut State, record, now| state.adopt(record, jobs, &journals, now);
        let (allocation, ()) = self.install(record, caller, adopt).await?;
        allocation.resume_forwards().await;
        self.publish_hosts(caller, false).map(|()| allocation)
    }

    /// Adopts and returns an ended allocation's new Slurm job, if another computer has started one.
    /// If none has, `mark_down` records on the cluster that the allocation is released. Needs the name's turn.
    pub(super) async fn started_elsewhere(
        &self,
        allocation: &Allocation,
        mark_down: bool,
        caller: &Caller,
    ) -> Result<Option<Arc<Allocation>>> {
        let (record, site) = (allocation.record(), allocation.reach(caller).await?);
        let script = format!(
            "{FIND_ALLOCATIONS}{}if newest_hold \"$dir\" && [[ -n $hold ]]; then\n\
               if ((${{hold##*-}} > {})) && ! is_absent \"$hold/record.json\"; then show_allocation \"$dir\"; exit 0; fi\n\
               section newest; echo \"${{hold##*-}}\"; {}; exit 0\nfi\n\
             section queue; squeue --noheader --all --user=\"$UID\" --format=%Z",
            assign("dir", &record.dir),
            record.hold,
            if mark_down { "(umask 077; echo down >\"$hold/released\")" } else { ":" },
        );
        let output = site.answered(site.run(caller, &script).await?)?;
        // Without its directory, only Slurm can say that nothing holds nodes for it.
        let holds = |workdir: &str| workdir.rsplit('/').nth(1) == Some(&record.id);
        if output.text("queue").lines().any(holds) {
            return Err(site
                .unreadable(&record.dir)
                .details(["Slurm has a job for it, which another computer started"]));
        }
        if output.has("queue") && !mark_down {
            caller.warn(format!(
                "the files of {0} are not on {1}: they were cleaned or purged, or the storage is away. `tow sync {0}` sends yours again",
                record.name, site.name
            ));
        }
        if !output.has("allocation") {
            // A hold whose record is gone keeps its number, so the next must come after it.
            let newest = output.text("newest").trim().parse().unwrap_or(0);
            allocation.note(move |state, _| state.hold.newest = newest).await;
            return Ok(None);
        }
        let later = read_record(&output).map_err(|error| {
            Error {
                message: format!(
                    "another computer has started {} again, but {}",
                    record.name, error.message
                ),
                ..error
            }
            .hint(format!(
                "try again, or end it on {} with `scancel`; its Slurm name starts with {}",
                site.name, record.id
            ))
        })?;
        caller.note(format!("Another computer has started {} since.", record.name));
        self.adopt_record(later, &output, &site, caller).await.map(Some)
    }

    /// The allocation as the cluster has it, once any release in progress has finished. Needs the name's turn.
    pub(super) async fn settle(
        &self,
        mut allocation: Arc<Allocation>,
        caller: &Caller,
    ) -> Result<Arc<Allocation>> {
        loop {
            allocation.catch_up(caller).await?;
            let is_settled = |state: &State| state.record.has_ended() || !state.record.is_leaving();
            allocation
                .until(caller, Outage::GiveUp, |state| is_settled(state).then_some(()))
                .await?;
            if !allocation.record().has_ended() || allocation.record().released {
                return Ok(allocation);
            }
            match self.started_elsewhere(&allocation, false, caller).await? {
                Some(later) => allocation = later,
                None => return Ok(allocation),
            }
        }
    }
}
