//! Runs a task on nodes that are already held or queued for: `exec`, and `launch` on a live name.

use super::submit::NewJob;
use super::{Allocation, Allocations, State, storage};
use crate::api::{Entry, Exec, Submitted};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::gpu::GpuName;
use crate::model::plan::Placement;
use crate::model::settings::Settings;
use crate::model::task::{Assignment, GpuChoice, Purpose, Resources, Task};
use crate::script::JobOptions;
use crate::work::files::Synced;

impl Allocations {
    pub async fn exec(&self, mut request: Exec, caller: &Caller) -> Result<Submitted> {
        let allocation = self.named(&request.name)?;
        let (mut task, settings) =
            request.task.load(Purpose::Exec, &self.services.paths, caller)?;
        (task.cwd, task.keep_going) = (request.cwd, request.keep_going);
        if matches!(request.task.entry, Entry::Command(_)) {
            // A task file says what it needs. A command is like one typed in a session.
            for (name, value) in allocation.record().recipe.variables {
                if task.variables.get(&name).is_none() {
                    task.variables.assign(&Assignment { name, value, secret: false })?;
                }
            }
        }
        if !request.ranks.is_empty() {
            let said = task.script_notices();
            if request.ranks.per_host.is_empty() {
                request.ranks.per_host = task.per_host.clone();
            }
            if task.alternatives.iter().any(|resources| resources.gpu.is_some()) {
                caller
                    .warn("chosen ranks see all their nodes' GPUs, so `accelerators` is not used");
            }
            task.alternatives.iter_mut().for_each(|resources| resources.gpu = None);
            task.processes = allocation.record().processes(&request.ranks, false)?;
            task.num_nodes =
                Some(task.processes.chunk_by(|one, next| one.node == next.node).count() as u32);
            caller.warn_all(task.script_notices().into_iter().filter(|own| !said.contains(own)));
        }
        let sources = self.scan_for(&allocation, &task, request.sync, caller).await?;
        allocation.wait_until_placed(caller).await?;
        let record = allocation.record();
        let wanted = allocation.fitting_resources(&task, caller)?;
        let synced = self.send_files(&allocation, &task, sources, caller).await?;
        // The launch has put its mounts in place, and exec has no setup in which to do so.
        let synced = Synced { placed: Vec::new(), ..synced };
        let job =
            allocation.job_for(task, &wanted, Purpose::Exec, &settings, synced, caller).await?;
        let job_id = allocation.submit(job, &record, caller).await?;
        Ok(Submitted { name: request.name, job_id })
    }
}

impl Allocation {
    /// The task's first alternative that fits what is held.
    pub(super) fn fitting_resources(&self, task: &Task, caller: &Caller) -> Result<Resources> {
        let record = self.record();
        let held = &record.placement;
        let refuse = |why: String| {
            Error::new(format!("the task does not fit {}: {why}", self.name))
                .details([format!("{} holds {} on {}", self.name, held.resources(), held.place())])
                .hint(format!("ask for no more than that, use another name, or start afresh after `tow down {}`", self.name))
        };
        if task.nodes() > held.nodes {
            return Err(refuse(format!("it asks for {}", text::count(task.nodes(), "node"))));
        }
        if let Some(volume) = task.volumes.iter().find(|volume| {
            volume.host.is_some() && record.volumes.get(&volume.path) != volume.host.as_ref()
        }) {
            return Err(refuse(format!(
                "the volume {} cannot be added to a running container",
                volume.path
            )));
        }
        storage::check_mounts(&record, task)?;
        let fitting = task.alternatives.iter().find(|wanted| mismatch(wanted, held).is_none());
        let Some(wanted) = fitting else {
            return Err(refuse(text::list(
                task.alternatives.iter().filter_map(|wanted| mismatch(wanted, held)),
            )));
        };
        let own = Settings { files: Vec::new(), task: task.settings.clone() }
            .resolve(&held.site, Some(&held.partition));
        let mut unmet = crate::script::sbatch_arguments(&record.tag(), held, &own);
        let always = crate::script::sbatch_arguments(&record.tag(), held, &Default::default());
        let given = record.blueprint.arguments(&record.tag());
        unmet.retain(|argument| !given.contains(argument) && !always.contains(argument));
        unmet.extend(
            own.real_home.filter(|real| *real != record.real_home).map(|_| "`home`".into()),
        );
        let is_other = |each: &bool| held.nodes > 1 && *each != record.blueprint.node_workdirs;
        unmet.extend(own.node_workdirs.filter(is_other).map(|_| "`node_workdirs`".into()));
        if !unmet.is_empty() {
            caller.warn(format!(
                "{} already has its nodes, so this does not apply: {}",
                self.name,
                text::list(unmet)
            ));
        }
        if task.pull && held.image.is_some() {
            caller.warn(format!(
                "{} keeps its running container; --pull applies to new nodes",
                self.name
            ));
        }
        if own.time.is_some_and(|time| time.limit != held.time) {
            caller.warn(format!(
                "{} keeps the time limit that it was launched with: {}",
                self.name,
                held.time_limit()
            ));
        }
        if wanted.cpus.is_some_and(|cpus| held.cpus.is_some_and(|most| cpus.count > most)) {
            caller.warn(format!(
                "{} has fewer CPUs than the task asks for: {}",
                self.name,
                held.resources()
            ));
        }
        Ok(wanted.clone())
    }

    /// `None` if the task has nothing to run.
    pub(super) async fn job_for(
        &self,
        task: Task,
        wanted: &Resources,
        purpose: Purpose,
        settings: &Settings,
        mut synced: Synced,
        caller: &Caller,
    ) -> Result<Option<NewJob>> {
        if !self.state().unnoticed.is_empty() {
            let paths = self.note(|state, _| std::mem::take(&mut state.unnoticed)).await;
            synced.new_paths.extend(paths.unwrap_or_default());
        }
        let record = self.record();
        let scope = settings.resolve(&record.placement.site, Some(&record.placement.partition));
        let keep_daemons = scope.keep_daemons.unwrap_or(record.recipe.options.keep_daemons);
        let asked = [(keep_daemons, "keep_daemons"), (task.policy.is_some(), "utilization_policy")];
        for (_, name) in asked.iter().filter(|(is_set, _)| *is_set && !record.has_workers) {
            caller.warn(format!(
                "an older tow launched {0}, so `{name}` applies only after `tow stop {0}` and `tow start {0}`",
                self.name
            ));
        }
        let options = JobOptions { keep_daemons, ..JobOptions::of(&scope) };
        if purpose == Purpose::Launch {
            let (own, placed) = (task.clone(), synced.placed.clone());
            let learn = move |state: &mut State, _| {
                state.record.recipe.learn(&own, options, &placed);
                if !own.meshes.is_empty() {
                    state.record.meshes = own.meshes;
                }
            };
            self.note(learn).await;
            self.write_hold_files(&task, caller).await?;
        }
        if record.fallback.as_ref().is_some_and(|own| own.has_others || own.retries) {
            caller.warn(format!(
                "with this job added, {} will not go on to another place or try again if it cannot start on {}",
                self.name,
                record.placement.place()
            ));
        }
        let gpus = wanted.gpu.as_ref().map_or(0, |gpu| gpu.count);
        NewJob::new(task, gpus, options, synced, &record)
    }
}

fn mismatch(wanted: &Resources, held: &Placement) -> Option<String> {
    if let Some(site) = wanted.site.as_ref().filter(|site| **site != held.site) {
        return Some(format!("it names the site {site}"));
    }
    if let Some(partition) =
        wanted.partition.as_ref().filter(|partition| **partition != held.partition)
    {
        return Some(format!("it names the partition {partition}"));
    }
    let image = wanted.image.as_ref().and_then(|image| image.container(&held.site));
    if let Some(image) = image.filter(|image| Some(*image) != held.image.as_deref()) {
        return Some(format!("it names the image {image}"));
    }
    let gpu = wanted.gpu.as_ref()?;
    let serves = held.gpu.as_ref().is_some_and(|own| {
        let any = gpu.choice == GpuChoice::Any;
        gpu.count <= own.count && (any || gpu.distance(&GpuName::new(&own.model)).is_some())
    });
    (!serves).then(|| format!("it asks for {gpu}"))
}
