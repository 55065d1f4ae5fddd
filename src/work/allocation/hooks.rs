//! What an allocation does before it gives its nodes back: its hooks, and the last uploads to its buckets.

use super::handle::Outage;
use super::{Allocation, Allocations, State};
use crate::api::HookLogs;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::task::{HookEvent, Task};
use crate::script::protocol::Request;
use crate::script::{self, JobSpec};
use crate::store::AllocationRecord;

/// Commands for a hold's directory that write what its hooks and mounts need. `task` gives their variables.
pub(super) fn write_hold_job(record: &AllocationRecord, task: &Task) -> String {
    let mut job = JobSpec::new(
        task,
        &record.name,
        &record.placement,
        &record.user,
        format!("sky-{}", record.name),
    );
    (job.hooks, job.links) = (record.recipe.hooks.clone(), record.links());
    job.has_buckets = record.blueprint.mounts.has_buckets();
    script::write_hold_job(&job, task.variables.secrets())
}

/// The same for the file that tells other work of its mounts.
pub(super) fn list_mounts(record: &AllocationRecord) -> String {
    let lines = record.blueprint.mounts.listing(record.placement.image.is_some());
    if lines.is_empty() { lines } else { format!("printf %s {} >mounted || exit\n", quote(&lines)) }
}

impl Allocation {
    /// After a launch on its nodes that has hooks or storage.
    pub(super) async fn write_hold_files(&self, task: &Task, caller: &Caller) -> Result<()> {
        let record = self.record();
        if task.hooks.is_empty() && task.storage().is_empty() {
            return Ok(());
        } else if !record.has_workers {
            caller.warn(format!("an older tow launched {0}, so hooks apply only after `tow stop {0}` and `tow start {0}`", self.name));
        }
        // Earlier hooks that stand keep their own variables.
        let new_hooks =
            if task.hooks.is_empty() { String::new() } else { write_hold_job(&record, task) };
        let (hold, files) = (record.hold_dir(), list_mounts(&record) + &new_hooks);
        let script = format!("umask 077 && cd {} || exit\n{files}", quote(hold.dir()));
        let failed =
            || Error::new(format!("cannot write to {hold}")).hint("check your quota there");
        self.deliver(&record, &script, &[Request::Active], caller).await?.or(failed).map(drop)
    }

    /// Has the runner do it, and waits. The runner then gives the nodes back itself, even if the command has gone.
    pub(super) async fn wind_up(&self, stop: bool, caller: &Caller) -> Result<()> {
        let (record, event) = (self.record(), if stop { HookEvent::Stop } else { HookEvent::Down });
        // Without one for this event, the runner must still be kept from taking the end for another.
        let has_work = !record.recipe.hooks.is_empty() || record.blueprint.mounts.has_buckets();
        if !has_work || !record.has_workers || record.is_leaving() || record.has_ended() {
            return Ok(());
        }
        let known = self.state().hold.warning.clone();
        let asking = async {
            self.catch_up(caller).await?;
            while self.state().is_ready() && !self.record().is_leaving() {
                let Some(link) = self.link_unless_queued(&record.tag(), caller).await? else {
                    break;
                };
                link.tell(&[Request::Leave { down: !stop }]).await;
                let is_over = |state: &State| {
                    let is_linked = state.link().is_some_and(|own| own.is_same(&link));
                    (state.record.is_leaving() || !state.is_ready() || !is_linked).then_some(())
                };
                self.until(caller, Outage::GiveUp, is_over).await?;
            }
            Ok::<_, Error>(())
        };
        let slow = format!(
            "{0}: running its hooks and finishing its uploads; `tow down --purge {0}` does not wait",
            self.name
        );
        let outcome = caller.explain_wait(timing::NOTICEABLE, slow, asking).await;
        caller.check_present()?;
        let state = self.state();
        let unreached =
            outcome.err().filter(|_| !state.record.is_leaving() && !state.record.has_ended());
        caller.warn_all(unreached.map(|error| {
            format!(
                "its hooks for {event} and its uploads get only the time that Slurm gives: {}",
                error.summary()
            )
        }));
        caller.warn_all(state.hold.warning.clone().filter(|words| known.as_ref() != Some(words)));
        Ok(())
    }
}

impl Allocations {
    /// Shows the output of the last event, or of the last of that kind.
    pub async fn hook_logs(&self, request: HookLogs, caller: &Caller) -> Result<()> {
        let allocation = self.named(&request.name)?;
        let (site, record) = (allocation.reach(caller).await?, allocation.record());
        let event = request.event.map_or("*".into(), |event| event.to_string());
        let script = format!(
            "cd {} && first=$(ls -t hold-*/jobs/0/{event}-0.log 2>/dev/null | head -n 1) || exit\n[[ -n $first ]] || {{ section none; exit; }}\n\
             stat --cached=never \"${{first%-*}}\"-*.log &>/dev/null; tail -c 1M \"${{first%-*}}\"-*.log",
            quote(&record.dir)
        );
        let output = site.run(caller, &script).await?.or(|| site.unreadable(&record.dir))?;
        if output.has("none") {
            return Err(Error::new(format!("no such hook has run on {}", record.name))
                .hint("hooks run just before its nodes are stopped, released or preempted"));
        }
        caller.log(output.bytes("")).await
    }
}
