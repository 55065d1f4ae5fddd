//! `jobs wait`, and the waits of the commands that follow or cancel jobs.

use std::sync::Arc;
use std::time::Duration;

use super::Managed;
use crate::api::outcome::summary;
use crate::base::caller::Caller;
use crate::base::deadline::Deadline;
use crate::base::error::{Error, Kind, Result};
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;

impl Managed {
    /// Returns which jobs it waited for, once all have ended or the deadline has passed.
    pub async fn wait(
        self: &Arc<Self>,
        filter: RunFilter,
        deadline: Deadline,
        caller: &Caller,
    ) -> Result<RunFilter> {
        let filter = self.pinned(&filter)?;
        let looking = async {
            self.follow_retries(&filter, caller).await?;
            self.news(&filter, caller).await
        };
        if deadline.first_look(looking, caller).await?.is_some() {
            deadline.until(self.until_ended(&filter, caller)).await?;
        }
        caller.waiting("");
        self.warn_of_pools(&filter, caller)?;
        Ok(filter)
    }

    async fn until_ended(self: &Arc<Self>, filter: &RunFilter, caller: &Caller) -> Result<()> {
        let mut changes = self.changes.subscribe();
        loop {
            let trouble = self.news(filter, caller).await?;
            let counts = self.services.store.count_by_state(filter)?;
            if counts.keys().all(|state| state.is_final()) {
                return Ok(());
            }
            let doubt = match self.doubts().pop() {
                None if counts.keys().all(|state| *state != ManagedState::Running) => {
                    let waiting = RunFilter {
                        states: vec![ManagedState::Pending],
                        jobs: Some(1),
                        ..filter.clone()
                    };
                    let first = self.services.store.runs(&waiting)?.pop();
                    first.map_or(Ok(None), |run| self.why_member_waits(&run))?
                }
                doubt => doubt,
            };
            let doubt = doubt.map(|doubt| format!(" ({doubt})")).unwrap_or_default();
            caller.waiting(trouble.unwrap_or(summary(&counts) + &doubt));
            let change = tokio::time::timeout(timing::PATIENCE, changes.changed());
            caller.unless_gone(async { Ok(change.await.is_ok()) }).await?;
        }
    }

    /// Polls the sites of `runs` until `is_left` is false, for runs that are being cancelled. `what` names those in an error.
    pub(super) async fn await_release(
        self: &Arc<Self>,
        runs: &RunFilter,
        what: &str,
        is_left: impl Fn() -> Result<bool>,
        caller: &Caller,
    ) -> Result<()> {
        let mut changes = self.changes.subscribe();
        let ended = async {
            while is_left()? {
                if let Some((site, error)) = self.freshen(runs, Duration::ZERO, caller).await?.pop()
                {
                    return Err(error.details([format!("so its {what} may still run on {site}")]));
                }
                let _ = tokio::time::timeout(timing::NOTICEABLE / 4, changes.changed()).await;
            }
            Ok(())
        };
        let late = |_| Err(Error::no_answer("Slurm has not let go yet"));
        let in_time =
            async { tokio::time::timeout(timing::RELEASE, ended).await.unwrap_or_else(late) };
        caller.unless_gone(in_time).await
    }

    /// Sits out an outage, and returns what to say of it.
    pub(super) async fn news(
        self: &Arc<Self>,
        filter: &RunFilter,
        caller: &Caller,
    ) -> Result<Option<String>> {
        match caller.unless_gone(self.freshen(filter, timing::JOBS_FRESH, caller)).await?.pop() {
            Some((_, error @ Error { kind: Kind::Login | Kind::Failed, .. })) => Err(error),
            trouble => {
                Ok(trouble
                    .map(|(site, error)| format!("{site}: trying again: {}", error.summary())))
            }
        }
    }
}
