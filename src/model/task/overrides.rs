//! Flags laid over a task.

use super::{Assignment, Resources, Task, Workdir, parse, resources};
use crate::base::error::{Error, Kind, Result};
use crate::base::text;
use crate::model::settings::{Layer, Time, one_line};
use crate::model::yaml::{Entry, Report, Value};

#[derive(Clone, Default)]
pub struct Overrides {
    /// Fields by their names in a task file, as typed. `none` clears a resource.
    pub fields: Vec<(String, String)>,
    /// Weakest first.
    pub variables: Vec<Assignment>,
}

impl Overrides {
    /// Applies the flags, then substitutes variables. Returns the notices.
    pub fn apply(&self, task: &mut Task) -> Result<Vec<String>> {
        let mut report = Report::new("the command line");
        let mut layer = Layer::default();
        let (mut fields, mut git_ref) = (Vec::new(), None);
        for (key, value) in &self.fields {
            let entry = Entry::flag(key, Value::Text(value.clone()));
            match key.as_str() {
                "name" => task.name = report.parsed(&entry, parse::name),
                "num_nodes" => task.num_nodes = report.parsed(&entry, parse::node_count),
                "workdir" => task.workdir = Some(Workdir::Local(value.clone())),
                "git_url" => {
                    task.workdir = Some(Workdir::Git { url: value.clone(), reference: None })
                }
                "max_restarts_on_errors" | "max_restarts_on_timeout" | "max_silence" => {
                    fields.push(Entry::flag("job_recovery", Value::Map(vec![entry])))
                }
                "pull" => task.pull = true,
                "git_ref" => git_ref = Some(entry),
                "account" => layer.global.account = report.parsed(&entry, one_line),
                "qos" => layer.global.qos = report.parsed(&entry, one_line),
                "time" => {
                    let limit =
                        (value != "none").then(|| report.parsed(&entry, str::parse)).flatten();
                    layer.global.time = Some(Time { limit, origin: "--time".into() });
                }
                "partition" => fields.push(Entry { key: "zone".into(), ..entry }),
                _ if value.eq_ignore_ascii_case("none") => {
                    fields.push(Entry::flag(key, Value::Null))
                }
                _ => fields.push(entry),
            }
        }
        match (&git_ref, &mut task.workdir) {
            (Some(entry), Some(Workdir::Git { reference, .. })) => {
                *reference = report.string(entry)
            }
            (Some(entry), _) => report.invalid(entry, "needs a git workdir; add --git-url"),
            (None, _) => {}
        }
        task.settings.push(layer);
        override_resources(task, &fields, &mut report);
        self.variables.iter().try_for_each(|assignment| task.variables.assign(assignment))?;

        task.fill_in_paths()?;
        report.finish().map_err(|error: Error| error.kind(Kind::Usage))
    }
}

fn override_resources(task: &mut Task, fields: &[Entry], report: &mut Report) {
    let (place, rest): (Vec<_>, Vec<_>) =
        fields.iter().partition(|f| matches!(f.key.as_str(), "infra" | "cloud"));
    let asked = resources::apply(&Resources::default(), &place, report).remove(0);
    let mut alternatives = Vec::new();
    let had_machine = task.alternatives.iter().any(|r| r.instance_type.is_some());
    for mut own in std::mem::take(&mut task.alternatives) {
        if !place.is_empty() && asked.cloud.as_deref().is_none_or(|cloud| cloud == "slurm") {
            set_aside_cloud(&mut own, report);
        }
        let placed = resources::apply(&own, &place, report).remove(0);
        for resources in resources::apply(&placed, &rest, report) {
            if !alternatives.contains(&resources) {
                alternatives.push(resources);
            }
        }
    }
    if had_machine
        && alternatives.iter().any(|r: &Resources| r.instance_type.is_none() && r.gpu.is_none())
    {
        report.notice(
            "without its instance type the task asks for no GPUs; pass --gpus if it needs them",
        );
    }
    task.alternatives = alternatives;
}

/// Drops what only another cloud could give, and says what went.
fn set_aside_cloud(r: &mut Resources, report: &mut Report) {
    let mut aside = Vec::new();
    if r.cloud.as_deref() != Some("slurm") {
        aside.extend(r.cloud.iter().map(|cloud| format!("cloud {cloud}")));
        aside.extend(r.site.take().map(|region| format!("region {region}")));
        aside.extend(r.partition.take().map(|zone| format!("zone {zone}")));
    }
    aside.extend(r.instance_type.take().map(|name| format!("instance type {name}")));
    aside.extend(std::mem::take(&mut r.use_spot).then(|| "spot".into()));
    aside.extend(std::mem::take(&mut r.local_disk).then(|| "local disk".into()));
    // These clouds run only containers, so their images need no `docker:`.
    let containers = matches!(r.cloud.as_deref(), Some("kubernetes" | "k8s" | "runpod" | "vast"));
    if let Some(image) = &mut r.image {
        while let Some(id) = image.machine_image().map(String::from) {
            if containers
                && !id.is_empty()
                && !id.starts_with("skypilot:")
                && !id.starts_with("docker:")
            {
                report.notice(format!("image_id {id} is taken as a container image"));
                image
                    .0
                    .values_mut()
                    .filter(|own| **own == id)
                    .for_each(|own| own.insert_str(0, "docker:"));
            } else {
                image.0.retain(|_, own| *own != id);
                aside.push(format!("machine image {id}"));
            }
        }
    }
    r.image.take_if(|image| image.0.is_empty());
    if !aside.is_empty() {
        report.notice(format!("set aside to run on Slurm: {}", text::list(aside)));
    }
}
