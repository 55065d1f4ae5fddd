//! `launch`: gets nodes for a name, unless it has them, and runs a task there.

use std::sync::Arc;

use super::fallback::PendingLaunch;
use super::handle::Outage;
use super::{Allocation, Allocations, State};
use crate::api::{Launch, Submitted, Until};
use crate::base::caller::{Caller, Event};
use crate::base::error::{Error, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::timing;
use crate::model::name::check_name;
use crate::model::settings::Settings;
use crate::model::task::{Purpose, Task};
use crate::store::{AllocationRecord, Phase};
use crate::work::placement::PlaceOptions;

impl Allocations {
    /// `None` after a dry run. The caller is told the same early, once Slurm has the job.
    pub async fn launch(
        self: &Arc<Self>,
        request: Launch,
        caller: &Caller,
    ) -> Result<Option<Submitted>> {
        let name = request.name.clone().map_or_else(|| Ok(default_name()), check_name)?;
        let (mut task, settings) =
            request.task.load(Purpose::Launch, &self.services.paths, caller)?;
        task.setup.take_if(|_| request.no_setup);
        let sources = self.scan(&task, caller).await?;

        let announce = |job_id| {
            caller
                .send(Event::Submitted(serde_json::json!(Submitted { name: name.clone(), job_id })))
        };
        let turn = caller.unless_gone(async { Ok(self.lock_name(&name).await) }).await?;
        if let Some(allocation) = self.current(&name) {
            caller.unless_gone(self.settle(allocation, caller)).await?;
        }
        let (allocation, job) = match self.current(&name) {
            Some(live) if !live.record().has_ended() => {
                let wanted = live.fitting_resources(&task, caller)?;
                let placement = live.record().placement;
                caller.note(format!(
                    "Reusing {name} on {}: {}.",
                    placement.place(),
                    placement.resources()
                ));
                if request.dryrun {
                    return Ok(None);
                }
                let synced = self.send_files(&live, &task, sources, caller).await?;
                let job =
                    live.run(task, &wanted, Purpose::Launch, &settings, synced, caller).await?;
                if let Some(autostop) = request.autostop().over(wanted.autostop) {
                    live.set_autostop(autostop, caller).await?;
                }
                self.set_up_access(&live, &wanted.ports, &settings, caller);
                drop(turn);
                announce(job);
                (live, job)
            }
            stopped => {
                if let Some(previous) = &stopped {
                    pin_to_previous_site(&mut task, &previous.record(), caller)?;
                }
                let place_options = PlaceOptions {
                    all: request.dryrun,
                    retry: request.retry_until_up,
                    managed: false,
                    will_submit: !request.dryrun,
                };
                let choices = caller
                    .unless_gone(self.services.place(&task, &settings, place_options, caller))
                    .await?;
                let stored = super::resume::storable(&request, &task, stopped.is_some(), caller);
                let mut launch = PendingLaunch {
                    name: name.clone(),
                    task,
                    settings,
                    sources,
                    autostop: request.autostop(),
                    stored,
                    place_options,
                    choices: choices.into(),
                    keeps_files: stopped.is_some(),
                    latest: stopped,
                    tried: None,
                };
                self.preview(&launch, caller).await?;
                if request.dryrun {
                    return Ok(None);
                }
                caller.confirm(format!("Launch {name}?")).await?;
                let first = self.submit_first(&mut launch, turn, caller).await?;
                announce(first.1);
                let detached = matches!(request.until, Until::Explained | Until::Submitted);
                self.spawn_fallback(launch, first, detached, caller).await?
            }
        };
        if request.until == Until::Up {
            allocation.wait_until_ready(caller).await?;
        } else if request.until == Until::Explained {
            let known = |state: &State| match &state.record.phase {
                Phase::Ended { .. } => state.gone().map(Err),
                Phase::Queued { reason, .. } => (reason != "None").then_some(Ok(())),
                _ => state.is_ready().then_some(Ok(())),
            };
            let waiting = allocation.until(caller, Outage::SitOut, known);
            if let Ok(Ok(outcome)) = tokio::time::timeout(timing::DETACHED_START, waiting).await {
                outcome?;
            }
        }
        Ok(Some(Submitted { name, job_id: job }))
    }

    /// Forwards the task's ports, and lets ssh find the nodes. Neither is worth failing a launch for.
    pub(super) fn set_up_access(
        &self,
        allocation: &Arc<Allocation>,
        ports: &[u16],
        settings: &Settings,
        caller: &Caller,
    ) {
        let forwards = ports.iter().map(|port| allocation.add_forward(None, *port, 0, caller));
        let include = settings.global().ssh_config != Some(false);
        let failures =
            forwards.chain([self.publish_hosts(caller, include)]).filter_map(Result::err);
        caller.warn_all(failures.map(|error| error.summary()));
    }
}

pub(super) fn pin_to_previous_site(
    task: &mut Task,
    previous: &AllocationRecord,
    caller: &Caller,
) -> Result<()> {
    let (name, site) = (&previous.name, &previous.placement.site);
    task.alternatives.retain(|r| r.site.as_ref().is_none_or(|named| named == site));
    task.alternatives.iter_mut().for_each(|r| r.site = Some(site.clone()));
    if task.alternatives.is_empty() {
        return Err(Error::new(format!(
            "{name} has its files on {site}, and the task names another site"
        ))
        .hint(format!("choose another name, or free this one with `tow down {name}`")));
    }
    caller.note(format!("{name} holds no nodes; it gets new ones and keeps its files."));
    Ok(())
}

fn default_name() -> String {
    let user: String = user_name().chars().filter(char::is_ascii_alphanumeric).take(20).collect();
    format!("sky-{}-{user}", random_hex(4)).trim_end_matches('-').into()
}
