//! `launch`: gets nodes for a name, unless it has them, and runs a task there.

use std::sync::Arc;

use super::handle::Outage;
use super::pending::PendingLaunch;
use super::{Allocation, Allocations, State};
use crate::api::{Launch, Submitted, Until};
use crate::base::caller::{Caller, Event};
use crate::base::error::{Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::timing;
use crate::model::name::check_name;
use crate::model::settings::Settings;
use crate::model::state::JobState;
use crate::model::task::Purpose;
use crate::store::Phase;
use crate::store::notices::Awaited;

impl Allocations {
    /// `None` after a dry run. The caller is told the same early, once Slurm has the job.
    pub async fn launch(
        self: &Arc<Self>,
        request: Launch,
        caller: &Caller,
    ) -> Result<Option<Submitted>> {
        let name = request.name.clone().map_or_else(|| Ok(default_name()), check_name)?;
        let mut launch = self.read_launch(name.clone(), request.clone(), caller).await?;
        let notify = launch.settings.notify(request.notify.as_deref())?;
        let announce = |job_id| {
            let (of, services) =
                (Awaited::Allocation { name: name.clone(), job: job_id }, &self.services);
            let failure =
                notify.clone().and_then(|to| services.notices.add(&services.paths, of, to).err());
            caller.warn_all(
                failure.map(|error| format!("nobody will be notified: {}", error.summary())),
            );
            caller
                .send(Event::Submitted(serde_json::json!(Submitted { name: name.clone(), job_id })))
        };
        let turn = loop {
            let turn = caller.unless_gone(async { Ok(self.take_turn(&name).await) }).await?;
            let moving = self.current(&name).filter(|own| own.state().is_moving());
            let Some(moving) = moving.filter(|_| !request.dryrun) else { break turn };
            // The earlier launch needs the turn to get to its next place, where this task then joins it.
            drop(turn);
            caller.note(format!(
                "Waiting for an earlier launch of {name} to find a place; `tow down {name}` ends it."
            ));
            moving
                .until(caller, Outage::SitOut, |state| (!state.is_moving()).then_some(()))
                .await?;
        };
        if let Some(allocation) = self.current(&name) {
            caller.unless_gone(self.settle(allocation, caller)).await?;
        }
        let (allocation, job) = match self.current(&name) {
            Some(live) if live.state().is_live() => {
                let PendingLaunch { task, settings, mut sources, .. } = launch;
                let wanted = live.fitting_resources(&task, caller)?;
                let record = live.record();
                caller.note(format!(
                    "Reusing {name} on {}: {}.",
                    record.placement.place(),
                    record.placement.resources()
                ));

                if request.dryrun {
                    return Ok(None);
                }
                self.add_storage(&live, &task, &mut sources, caller).await?;
                let synced = self.send_files(&live, &task, sources, caller).await?;
                let job =
                    live.job_for(task, &wanted, Purpose::Launch, &settings, synced, caller).await?;
                let job = live.submit(job, &record, caller).await?;
                if let Some(autostop) = request.autostop().over(wanted.autostop) {
                    live.set_autostop(autostop, caller).await?;
                }
                self.set_up_access(&live, &wanted.ports, &settings, caller).await;
                drop(turn);
                announce(job);
                (live, job)
            }
            stopped => {
                if let Some(previous) = stopped {
                    launch.keep_files_of(&previous.record())?;
                    caller.note(format!(
                        "{name} holds no nodes; it gets new ones and keeps its files."
                    ));
                }
                let placed =
                    caller.unless_gone(self.place(&launch, request.dryrun, caller)).await?;
                launch.take_in(placed);
                let races = launch.decide_race(caller);
                self.preview(&launch, races, caller).await?;
                if request.dryrun {
                    return Ok(None);
                }
                caller.confirm(format!("Launch {name}?")).await?;
                let (allocation, job, following) = if races {
                    let (allocation, job) = self.race(&launch, turn, caller).await?;
                    (allocation, job, None)
                } else {
                    let allocation = self.submit_somewhere(&mut launch, turn, caller).await?;
                    let (job, following) =
                        (launch.fallback.job, self.follow(launch, &allocation, caller));
                    (allocation, job, Some(following))
                };
                announce(job);
                if matches!(request.until, Until::Up | Until::Placed) {
                    let is_cancelled = |state: &State| {
                        let own = job.and_then(|id| state.jobs.get(&id));
                        own.is_some_and(|own| own.state == JobState::Cancelled)
                    };
                    let is_placed = |state: &State| match state.record.fallback {
                        None => Some(true),
                        Some(_) => is_cancelled(state).then_some(false),
                    };
                    if allocation.until(caller, Outage::SitOut, is_placed).await? {
                        match following {
                            Some(following) => {
                                following.await.unwrap_or_else(|_| Err(Error::bug()))?
                            }
                            None => allocation.state().gone().map_or(Ok(()), Err)?,
                        }
                    }
                }
                (allocation, job)
            }
        };
        if request.until == Until::Up {
            allocation.wait_until_ready(caller).await?;
        } else if request.until == Until::Explained {
            let is_explained = |state: &State| match &state.record.phase {
                Phase::Queued { reason, .. } => reason != "None",
                _ => state.is_ready() || (state.race().is_some() && state.hold.is_race_explained),
            };
            let waiting = allocation.wait_unless_gone(caller, Outage::SitOut, is_explained);
            let _ = tokio::time::timeout(timing::DETACHED_START, waiting).await;
            let state = allocation.state();
            state
                .gone()
                .filter(|_| state.record.has_ended() && !state.is_moving())
                .map_or(Ok(()), Err)?;
        }
        Ok(Some(Submitted { name, job_id: job }))
    }

    /// Forwards the task's ports, and lets ssh find the nodes. Neither is worth failing a launch for.
    pub(super) async fn set_up_access(
        &self,
        allocation: &Arc<Allocation>,
        ports: &[u16],
        settings: &Settings,
        caller: &Caller,
    ) {
        for port in ports {
            let failure = allocation.add_forward(None, *port, 0, caller).await.err();
            caller.warn_all(failure.map(|error| error.summary()));
        }
        let include = settings.global().ssh_config != Some(false);
        caller.warn_all(self.publish_hosts(caller, include).err().map(|error| error.summary()));
    }
}

fn default_name() -> String {
    let user: String = user_name().chars().filter(char::is_ascii_alphanumeric).take(20).collect();
    format!("sky-{}-{user}", random_hex(4)).trim_end_matches('-').into()
}
