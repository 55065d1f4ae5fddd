//! `autostop` and `start`. `stop` is a `down` that keeps the name.

use super::submit::NewJob;
use super::{Allocation, Allocations, State};
use crate::api::{self, SetAutostop, Start, Submitted};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::text;
use crate::model::autostop::{Autostop, WaitFor};
use crate::model::task::{Assignment, Login, Task, is_bucket_variable};
use crate::script::protocol::Request;
use crate::work::files::Synced;
use crate::work::placement::Resize;

impl Allocations {
    pub async fn autostop(&self, request: SetAutostop, caller: &Caller) -> Result<()> {
        api::exactly_one("allocations are meant", &[request.all, !request.names.is_empty()])?;
        let SetAutostop { down, wait_for, .. } = request;
        let autostop = Autostop {
            minutes: api::minutes_of(request.idle_minutes),
            down,
            wait_for: wait_for.unwrap_or_default(),
        };
        let mut chosen = self.select_or_all(&request.names)?;
        chosen.retain(|allocation| !request.names.is_empty() || allocation.state().is_live());
        for allocation in chosen {
            allocation.set_autostop(autostop, caller).await?;
        }
        Ok(())
    }

    pub async fn start(&self, request: Start, caller: &Caller) -> Result<Submitted> {
        let submitted = |job_id| Submitted { name: request.name.clone(), job_id };
        let resize = Resize::new(&[("time", &request.time)], false)?;
        let _turn = caller.unless_gone(async { Ok(self.take_turn(&request.name).await) }).await?;
        let allocation = self.settle(self.named(&request.name)?, caller).await?;
        let previous = allocation.record();
        let autostop = api::autostop(request.idle_minutes, request.down, request.wait_for)
            .over(Some(previous.autostop));
        if previous.released {
            return allocation.state().gone().map_or(Ok(submitted(None)), Err);
        } else if allocation.state().is_live() && !resize.is_empty() {
            let name = &previous.name;
            return Err(Error::new(format!(
                "{name} already has its nodes, or is queued for them, so its time limit is set"
            ))
            .hint(format!("`tow stop {name}` first; that ends its jobs and keeps its files")));
        } else if allocation.state().is_live() {
            caller.note(format!("{} already has its nodes, or is queued for them.", previous.name));
            if let Some(autostop) = autostop.filter(|new| *new != previous.autostop) {
                allocation.set_autostop(autostop, caller).await?;
            }
            return Ok(submitted(None));
        }
        let recipe = &previous.recipe;
        // On the host, what setup made is still there.
        let in_container = previous.placement.image.is_some();
        let mut task = Task {
            name: Some("setup".into()),
            num_nodes: Some(previous.placement.nodes),
            setup: recipe.setup.clone().filter(|_| in_container),
            ..Task::default()
        };
        let plain = recipe.variables.iter().cloned().map(|(name, value)| Assignment {
            name,
            value,
            secret: false,
        });
        plain.chain(request.variables).try_for_each(|given| task.variables.assign(&given))?;
        let needs_all =
            task.setup.is_some() || previous.blueprint.logs_in || !recipe.hooks.is_empty();
        let is_needed = |name: &&String| {
            needs_all || (previous.blueprint.mounts.has_buckets() && is_bucket_variable(name))
        };
        recipe.secrets.iter().filter(is_needed).for_each(|name| task.variables.require(name));
        task.variables.require_all()?;
        Login::of(&task.variables)?;
        if !previous.links().is_empty() {
            task.setup.get_or_insert_default();
        }
        let site = allocation.reach(caller).await?;
        let (mut placement, mut blueprint) =
            (previous.placement.clone(), previous.blueprint.clone());
        if !resize.is_empty() {
            let name = &previous.name;
            self.services
                .refit(&site, name, &mut placement, &mut blueprint, &resize, caller)
                .await?;
        }
        caller
            .confirm(format!(
                "Start {} on {} with {}?",
                previous.name,
                placement.place(),
                placement.resources()
            ))
            .await?;
        // A sync may have changed it while the question was open.
        let mut record = allocation.record().for_hold(allocation.state().next_hold());
        record.autostop = autostop.unwrap_or_default();
        (record.placement, record.blueprint) = (placement, blueprint);
        let synced = Synced { placed: recipe.placed.clone(), ..Synced::default() };
        let job = NewJob::new(task.clone(), 0, recipe.options, synced, &record)?;
        let job = job.map(|job| job.numbered(allocation.state().next_job_id()));
        let id = job.as_ref().map(|job| job.record.id);
        self.acquire(record, &site, &task, job, caller).await?;
        self.publish_hosts(caller, false).map(|()| submitted(id))
    }
}

impl Allocation {
    pub(super) async fn set_autostop(&self, autostop: Autostop, caller: &Caller) -> Result<()> {
        if autostop.wait_for == WaitFor::Gpus
            && self.state().is_live()
            && !self.record().has_workers
        {
            return Err(Error::new(format!(
                "an older tow launched {}, and nothing there watches its GPUs",
                self.name
            ))
            .hint(format!(
                "`tow stop {0}` and `tow start {0} --wait-for gpus` give it new nodes",
                self.name
            )));
        }
        let carry = move |state: &mut State, _| {
            state.carry_autostop(autostop);
            state.record.clone()
        };
        let record = self.note(carry).await.unwrap_or_else(|| self.record());
        let script = format!("echo {} >{}", autostop.line(), quote(&record.hold_dir().autostop()));
        let delivered = self.deliver(&record, &script, &[Request::Autostop], caller).await;
        let state = self.state();
        let has_moved_on = state.is_moving() || state.record.tag() != record.tag();
        if !(has_moved_on && record.fallback.is_some()) {
            delivered?.or(|| Error::new("cannot set the autostop"))?;
        }
        self.note(move |state, _| state.record.autostop = autostop).await;
        caller.note(format!("{} {}.", self.name, describe(autostop)));
        Ok(())
    }
}

pub(super) fn describe(autostop: Autostop) -> String {
    let idle = match autostop.wait_for {
        WaitFor::JobsAndSsh => " with no job or shell",
        WaitFor::Gpus => " with no job, shell or use of a GPU",
        WaitFor::Jobs => " with no job",
        WaitFor::None => ", whatever runs",
    };
    match (autostop.minutes, autostop.down) {
        (0, _) => "does not end when idle".into(),
        (minutes, down) => format!(
            "{} after {}{idle}",
            if down { "is released" } else { "stops" },
            text::count(minutes, "minute")
        ),
    }
}
