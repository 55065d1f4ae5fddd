//! Fits stored work to its site again, with other GPUs, memory or time.
//!
//! Neither the task nor its settings are stored. So the request is worked back from the placement and
//! the sbatch options, the flags are laid over it, and it is planned and tried as a launch's is.

use std::sync::Arc;

use super::{PlaceOptions, ask_site};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::text;
use crate::model::gpu::{GpuName, UNTYPED};
use crate::model::plan::{self, Misfit, Placement};
use crate::model::settings::{GpuForm, Layer, Scope, Settings, SlurmOption, Time};
use crate::model::task::{Cpus, GpuChoice, GpuRequest, MemoryRequest, Overrides, Resources, Task};
use crate::script::{Batch, Blueprint, Mounts};
use crate::site::{Site, read_settings};
use crate::work::services::Services;

/// The flags that give new resources.
pub struct Resize {
    pub(super) overrides: Overrides,
    /// All such flags that the command has.
    offered: String,
    managed: bool,
}

impl Resize {
    /// Takes each flag's name and value, and refuses what a launch would.
    pub fn new(flags: &[(&str, &Option<String>)], managed: bool) -> Result<Self> {
        let given = flags.iter().filter_map(|&(key, value)| Some((key.into(), value.clone()?)));
        let overrides = Overrides { fields: given.collect(), variables: Vec::new() };
        let offered = text::list(flags.iter().map(|(key, _)| format!("--{key}")));
        overrides.apply(&mut Task::command("")).map(|_| Self { overrides, offered, managed })
    }

    pub fn is_empty(&self) -> bool {
        self.overrides.fields.is_empty()
    }

    fn flags(&self) -> String {
        let given = self.overrides.fields.iter().map(|(key, value)| format!("--{key} {value}"));
        Vec::from_iter(given).join(" ")
    }

    /// A launch's error, whose hint may name a flag that this command lacks.
    fn refusal(&self, site: &str, title: &str, error: Error) -> Error {
        let (flags, offered) = (self.flags(), &self.offered);
        let hint =
            error.hint.map(|hint| format!("{hint}\nAny flag but {offered} needs a new launch."));
        let message = format!("{site} cannot run {title} with {flags}, so nothing was changed");
        Error { kind: Kind::NoFit, message, details: error.details, hint }
    }
}

impl Services {
    /// Changes `placement` and `blueprint` only if Slurm would take the result, and describes that. A managed
    /// job goes to another partition if its own will not do and nobody named that.
    pub async fn refit(
        &self,
        site: &Arc<Site>,
        title: &str,
        placement: &mut Placement,
        blueprint: &mut Blueprint,
        resize: &Resize,
        caller: &Caller,
    ) -> Result<()> {
        let managed = resize.managed;
        let files = read_settings(&self.paths, caller)?;
        let usual = files.resolve(&site.name, Some(&placement.partition));
        let mut task = Task {
            num_nodes: Some(placement.nodes),
            alternatives: vec![resources(placement)],
            settings: vec![own_settings(placement, blueprint, &usual)],
            ..Task::default()
        };
        caller.warn_all(resize.overrides.apply(&mut task)?);
        let settings = Settings { files: files.files, task: task.settings.clone() };
        let options = PlaceOptions { managed, will_submit: true, ..PlaceOptions::default() };
        let mut offers = ask_site(site.clone(), &task, &settings, None, options, caller).await?;
        let was_named = placement.stated.is_none_or(|stated| stated.names_partition);
        // A partition that the settings files name is found there again.
        let is_bound = was_named && usual.partition.as_ref() != Some(&placement.partition);
        if offers.choices.is_empty() && managed && !is_bound {
            task.alternatives.iter_mut().for_each(|own| own.partition = None);
            offers = ask_site(site.clone(), &task, &settings, None, options, caller).await?;
        }
        let best = offers.choices.into_iter().min_by_key(|own| own.start.rank(&own.candidate));
        let Some(mut choice) = best else {
            let refused =
                offers.refusals.iter().map(|(place, error)| Misfit::refused(place, error));
            let misfits: Vec<_> = offers.misfits.into_iter().chain(refused).collect();
            return Err(resize.refusal(&site.name, title, plan::nothing_fits(&task, &misfits)));
        };
        caller.warn_all(choice.candidate.notices.clone());
        let new = &mut choice.candidate.placement;
        if new.partition != placement.partition {
            let (from, to) = (placement.place(), new.place());
            caller.warn(format!("{from} does not take {}, so it goes to {to}", resize.flags()));
        }
        (new.image, new.runtime) = (placement.image.clone(), placement.runtime);
        new.stated.iter_mut().for_each(|stated| stated.names_partition = was_named);
        *placement = new.clone();
        let scope = &choice.candidate.scope;
        let batch = Batch { placement, scope, container: None, mounts: Mounts::default() };
        blueprint.refit(batch.blueprint(""));
        caller.note(choice.describe(title));
        Ok(())
    }
}

/// What the task must have asked for. What Towline chose is left open, so that it grows with the GPUs.
fn resources(placement: &Placement) -> Resources {
    let (cpus, memory) = (placement.stated)
        .map_or((placement.cpus, placement.memory), |stated| (stated.cpus, stated.memory));
    let gpu = placement.gpu.as_ref().map(|gpu| GpuRequest {
        part: None,
        name: gpu.name.clone(),
        choice: match gpu.model.eq_ignore_ascii_case(UNTYPED) {
            true => GpuChoice::Any,
            false => GpuChoice::Named(GpuName::new(&gpu.model)),
        },
        count: gpu.count,
    });
    Resources {
        partition: Some(placement.partition.clone()).filter(|name| !name.is_empty()),
        gpu,
        cpus: cpus.map(|count| Cpus { count, at_least: placement.cpus > cpus }),
        memory: match memory {
            Some(least) if placement.memory > memory => Some(MemoryRequest::AtLeast(least)),
            Some(memory) => Some(MemoryRequest::Exactly(memory)),
            None => placement.memory.is_none().then_some(MemoryRequest::SiteDefault),
        },
        ..Resources::default()
    }
}

/// Where the work's own settings differ from the `usual` ones of the settings files.
fn own_settings(placement: &Placement, blueprint: &Blueprint, usual: &Scope) -> Layer {
    let mut layer = Layer::default();
    let own = &mut layer.global;
    for (name, value) in blueprint.options() {
        let option = match value {
            Some(value) => users_part(name, value, placement).map(SlurmOption::Value),
            None => Some(SlurmOption::Flag),
        };
        let differs = |option: &SlurmOption| usual.sbatch_options.get(name) != Some(option);
        own.sbatch_options.extend(option.filter(differs).map(|option| (name.clone(), option)));
    }
    let is_unused = |name: &&String| blueprint.options().iter().all(|(used, _)| used != *name);
    let unused = usual.sbatch_options.keys().filter(is_unused);
    own.sbatch_options.extend(unused.map(|name| (name.clone(), SlurmOption::Off)));

    let differing = |name: &str, usual: &Option<String>| {
        blueprint.option(name).map(String::from).filter(|own| usual.as_ref() != Some(own))
    };
    (own.account, own.qos) = (differing("account", &usual.account), differing("qos", &usual.qos));
    let forms = [("gpus-per-node", GpuForm::PerNode), ("gpus", GpuForm::Total)];
    let form = forms.into_iter().find(|(name, _)| blueprint.option(name).is_some());
    own.request_gpus = form.filter(|_| placement.gpu.is_some()).map(|(_, form)| form);
    own.request_memory = placement.memory.map(|_| placement.memory_form);
    let is_chosen =
        placement.stated.is_some_and(|own| own.time.is_none()) && placement.time.is_some();
    own.time = (!is_chosen).then(|| Time { limit: placement.time, origin: "its launch".into() });
    layer
}

/// What remains of an sbatch option without that which the placement put there.
fn users_part(name: &str, value: &str, placement: &Placement) -> Option<String> {
    let without = |is_ours: &dyn Fn(&str) -> bool| {
        let rest: Vec<_> = value.split(',').filter(|item| !is_ours(item)).collect();
        (!rest.is_empty()).then(|| rest.join(","))
    };
    match (name, &placement.gpu) {
        ("partition" | "nodes" | "time" | "account" | "qos" | "wait-all-nodes", _) => None,
        ("cpus-per-task", _) if placement.cpus.is_some() => None,
        ("mem" | "mem-per-cpu" | "mem-per-gpu", _) if placement.memory.is_some() => None,
        ("gpus" | "gpus-per-node" | "gpus-per-task", Some(_)) => None,
        ("ntasks-per-node", Some(_)) if value == "1" => None,
        ("gres", Some(_)) => without(&|item| item.starts_with("gpu:")),
        ("exclude", Some(gpu)) => without(&|item| gpu.other_nodes.iter().any(|own| own == item)),
        ("constraint", Some(plan::PlacedGpu { constraint: Some(ours), .. })) => {
            let theirs = value.strip_prefix(ours.as_str())?.strip_prefix('&')?;
            let inner = theirs.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
            Some(inner.filter(|own| own.contains('|')).unwrap_or(theirs).into())
        }
        _ => Some(value.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_part_of_an_option_outlasts_the_gpus() {
        let gpu = plan::PlacedGpu {
            name: "H100".into(),
            model: "h100".into(),
            gres_type: None,
            constraint: Some("h100".into()),
            count: 2,
            other_nodes: vec!["n1".into()],
        };
        let placement = Placement { gpu: Some(gpu), ..Placement::default() };
        for (name, value, rest) in [
            ("gres", "gpu:2", None),
            ("gres", "gpu:2,nvme:1", Some("nvme:1")),
            ("exclude", "n1,bad[1,3]", Some("bad[1,3]")),
            ("constraint", "h100", None),
            ("constraint", "h100&ib", Some("ib")),
            ("constraint", "h100&(ib|roce)", Some("ib|roce")),
            ("mem-per-cpu", "4G", Some("4G")),
            ("time", "1:00:00", None),
        ] {
            assert_eq!(users_part(name, value, &placement).as_deref(), rest, "{name}={value}");
        }
    }
}
