//! Runs an `event_callback` on the login node for what no batch script sees: a submission, and an end in the queue or with a node.

use std::collections::BTreeSet;

use super::Managed;
use super::watch::WatcherCache;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::assign;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;
use crate::site::Site;
use crate::store::{RunRecord, SiteKey};

/// In SkyPilot's words for a callback, which are not those of the queue.
fn status(run: &RunRecord) -> Option<&'static str> {
    match run.state {
        ManagedState::Succeeded => Some("SUCCEEDED"),
        ManagedState::Cancelled => Some("CANCELLED"),
        state if state.is_failed() => Some("FAILED"),
        _ => run.slot.as_ref().and_then(|slot| slot.id.as_ref()).map(|_| "SUBMITTED"),
    }
}

impl Managed {
    /// It does not wait for the calls. One that the job or another daemon has made is not made again; see `script/sh/callback.sh`.
    pub(super) async fn call_back(
        &self,
        site: &Site,
        key: &SiteKey,
        launches: &BTreeSet<u32>,
        cache: &mut WatcherCache,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        // One that has been cleaned meanwhile has no directory.
        for launch in launches.iter().filter_map(|id| store.launch(*id).ok()) {
            let target = launch.target(&key.name);
            for (task, stage) in (0..).zip(&target.stages) {
                let Some(functions) = stage.task.callback() else { continue };
                let (mut calls, mut told) = (String::new(), Vec::new());
                for run in store.each_run(&RunFilter::launch(&launch).on(key))? {
                    let run = run?;
                    let id = (run.job, run.task, run.attempt);
                    let is_new = |status: &&str| {
                        run.task == task && cache.called_back.get(&id) != Some(status)
                    };
                    if let Some(status) = status(&run).filter(is_new) {
                        let before = (status == "CANCELLED").then_some("CANCELLING");
                        for status in before.into_iter().chain([status]) {
                            calls +=
                                &format!("call_back {} {} {status}\n", run.member(), run.attempt);
                        }
                        told.push((id, status));
                    }
                }
                if !calls.is_empty() {
                    let place = assign("launch", &launch.dir(target));
                    let script = format!(
                        "{place}first={}\n{functions}{{\n{calls}}} </dev/null &>/dev/null &",
                        launch.first
                    );
                    site.run(caller, &script).await?;
                    cache.called_back.extend(told);
                }
            }
        }
        Ok(())
    }
}
