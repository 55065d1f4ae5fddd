//! Follows the attempts that another computer's `jobs retry` has submitted.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Managed;
use super::submissions::{Slots, slots};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::state::ManagedState;
use crate::site::within;
use crate::store::{RunRecord, SiteKey};

/// A launch with a single submission has not been retried, and seeing that takes no process.
const SHOW_RETRIED: &str = r#"show_retried() {
  local all=("$2"/slurm/*.members)
  [[ ${#all[@]} == 1 && -e ${all[0]} ]] || is_absent "$2/slurm" || { section "launch-$1" && list_submissions "$2"; }
}
"#;

impl RunRecord {
    /// Becomes the attempt that another computer has submitted since, if there is one.
    pub(super) fn follow_later_attempt(&mut self, submitted: &Slots) -> bool {
        let first_unknown = self.attempt + u32::from(!self.found_unsubmitted);
        let latest = submitted.get(&(self.member(), self.task));
        let Some((attempt, slot)) = latest.filter(|(attempt, _)| *attempt >= first_unknown) else {
            return false;
        };
        self.renew();
        (self.attempt, self.slot, self.is_foreign) = (*attempt, Some(slot.clone()), true);
        true
    }
}

impl Managed {
    /// A site that does not answer soon gets a notice.
    pub async fn follow_retries(
        self: &Arc<Self>,
        filter: &RunFilter,
        caller: &Caller,
    ) -> Result<()> {
        use ManagedState::*;
        let states = vec![
            Failed,
            FailedSetup,
            FailedPrechecks,
            FailedNoResource,
            FailedController,
            Cancelled,
        ];
        let failed =
            RunFilter { states, unfinished: false, ..filter.clone() }.of_kinds(RunKind::JOBS);
        let sites = self.services.store.sites(&failed)?;
        let quiet = Caller::background(caller.origin.clone());
        let each = sites.iter().map(async |key| {
            let asking = self.follow_retries_on(key, &failed, &quiet);
            if let Err(error) = within(timing::LISTING, asking).await {
                let (site, why) = (&key.name, error.summary());
                caller.warn(format!("{site} was not asked for retries from elsewhere: {why}"));
            }
        });
        join_all(each).await;
        Ok(())
    }

    async fn follow_retries_on(
        self: &Arc<Self>,
        key: &SiteKey,
        failed: &RunFilter,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        let mut script = format!("{}{SHOW_RETRIED}", include_str!("submissions.sh"));
        let mut launches = Vec::new();
        for id in store.launch_ids(&failed.clone().on(key))? {
            let launch = store.launch(id)?;
            let dir = launch.dir(launch.target(&key.name));
            script += &format!(
                "show_retried {id} {0} || {{ section unreadable; echo {0}; }}\n",
                quote(&dir)
            );
            launches.push((id, RunFilter::launch(&launch).on(key)));
        }
        let site = self.reach(key, caller).await?;
        let output = site.answered(site.run(caller, &script).await?)?;
        for (id, here) in launches {
            let submitted = slots(&output.text(&format!("launch-{id}")));
            if submitted.values().all(|(attempt, _)| *attempt == 0) {
                continue;
            }
            let follow = move |run: &mut RunRecord| {
                run.state.is_final() && run.follow_later_attempt(&submitted)
            };
            self.revise(key, here, follow).await?;
        }
        output.text("unreadable").lines().next().map_or(Ok(()), |dir| Err(site.unreadable(dir)))
    }
}
