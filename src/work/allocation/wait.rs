//! `wait`.

use std::collections::BTreeSet;

use super::handle::Outage;
use super::{Allocation, State};
use crate::base::caller::Caller;
use crate::base::deadline::Deadline;
use crate::base::error::{Kind, Result};

impl Allocation {
    /// Returns which jobs it waited for, once all have ended or the deadline has passed. With no
    /// `ids`, those are the latest and all that have not ended.
    pub async fn wait_for_jobs(
        &self,
        ids: &[u32],
        deadline: Deadline,
        caller: &Caller,
    ) -> Result<BTreeSet<u32>> {
        let have_ended = |state: &State, ids: &BTreeSet<u32>| {
            state.unfinished_jobs().all(|job| !ids.contains(&job.id))
        };
        let mut chosen = BTreeSet::from_iter(ids.iter().copied());
        let is_known = |id: &u32| self.state().job(Some(*id)).is_ok();
        // What has ended needs no site to tell of it.
        if !ids.is_empty() && ids.iter().all(is_known) && have_ended(&self.state(), &chosen) {
            return Ok(chosen);
        }
        let looking =
            self.catch_up_until(caller, |state| state.is_current() || state.hold.cannot_enter);
        // An outage is sat out, unless only the site could tell which jobs are meant.
        let are_known = self.state().job(None).is_ok() && ids.iter().all(is_known);
        match deadline.first_look(looking, caller).await {
            Err(error) if error.kind == Kind::NoAnswer && are_known => {}
            seen => _ = seen?,
        }
        let state = self.state();
        if ids.is_empty() {
            chosen.insert(state.job(None)?.id);
            chosen.extend(state.unfinished_jobs().map(|job| job.id));
        }
        chosen.iter().try_for_each(|id| state.job(Some(*id)).map(drop))?;
        let ended = |state: &State| have_ended(state, &chosen).then_some(());
        deadline.until(self.until(caller, Outage::SitOut, ended)).await?;
        caller.waiting("");
        Ok(chosen)
    }
}
