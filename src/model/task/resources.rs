//! The `resources` field, flattened into alternatives.

use super::{Cpus, GpuRequest, Hook, Image, MemoryRequest, accelerators};
use crate::base::text;
use crate::model::autostop::Autostop;
use crate::model::settings::one_line;
use crate::model::yaml::{Entry, Node, Report, Value};

const MAX_ALTERNATIVES: usize = 1000;

const MAX_PORTS: usize = 100;

const USED: &[&str] = &[
    "infra",
    "cloud",
    "region",
    "zone",
    "accelerators",
    "gpus",
    "cpus",
    "memory",
    "instance_type",
    "image_id",
    "ports",
    "job_recovery",
    "spot_recovery",
    "autostop",
    "use_spot",
    "local_disk",
    "any_of",
    "ordered",
];

const NO_MEANING: &str = "has no meaning on Slurm and is ignored";

const IGNORED: &[(&str, &str)] = &[
    ("disk_size", NO_MEANING),
    ("ephemeral_storage", NO_MEANING),
    ("disk_tier", NO_MEANING),
    ("network_tier", NO_MEANING),
    ("max_hourly_cost", NO_MEANING),
    ("labels", NO_MEANING),
    ("priority", NO_MEANING),
    ("priority_class", NO_MEANING),
    ("accelerator_args", NO_MEANING),
    ("volumes", NO_MEANING),
];

const CLOUDS: &[&str] = &[
    "slurm",
    "aws",
    "gcp",
    "azure",
    "kubernetes",
    "k8s",
    "ssh",
    "lambda",
    "runpod",
    "nebius",
    "oci",
    "ibm",
    "scp",
    "cudo",
    "fluidstack",
    "paperspace",
    "vast",
    "vsphere",
    "do",
    "hyperbolic",
    "primeintellect",
    "seeweb",
    "shadeform",
    "verda",
    "mithril",
    "yotta",
    "modal",
    "coreweave",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Resources {
    /// In lower case.
    pub cloud: Option<String>,
    pub site: Option<String>,
    pub partition: Option<String>,
    pub gpu: Option<GpuRequest>,
    pub cpus: Option<Cpus>,
    pub memory: Option<MemoryRequest>,
    pub image: Option<Image>,
    /// A cloud's machine type. Slurm's own `4CPU--16GB` form is taken apart instead.
    pub instance_type: Option<String>,
    pub ports: Vec<u16>,
    pub autostop: Option<Autostop>,
    /// The one in `autostop`.
    pub hook: Option<Hook>,
    pub recovery: Option<super::Recovery>,
    pub use_spot: bool,
    pub local_disk: bool,
}

/// The alternatives, and whether their order is a preference.
pub fn read(resources: &Entry, report: &mut Report) -> (Vec<Resources>, bool) {
    let is_list = |entry: &&Entry| matches!(entry.key.as_str(), "any_of" | "ordered");
    let (mut lists, outer): (Vec<_>, Vec<_>) = report.map(resources).iter().partition(is_list);
    lists.retain(|list| !list.node.is_null());
    let gpu_list = |node: &Node| matches!(node.value, Value::List(_));
    let gpus_ordered =
        ["accelerators", "gpus"].iter().filter_map(|k| resources.node.get(k)).any(gpu_list);
    let base = apply(&Resources::default(), &outer, report);
    let Some(list) = lists.first() else { return (base, gpus_ordered) };

    let ordered = list.key == "ordered";
    if lists.len() > 1 {
        report.problem(lists[1].line, "give `any_of` or `ordered`, not both");
    } else if base.len() > 1 && (ordered || gpus_ordered) {
        report
            .invalid(list, "cannot be combined with several accelerators; move them into the list");
    }
    let mut alternatives = Vec::new();
    for item in report.items(list) {
        let fields: Vec<_> = report.map(&item).iter().collect();
        for outer in &base {
            for resources in apply(outer, &fields, report) {
                if !alternatives.contains(&resources) {
                    alternatives.push(resources);
                }
            }
            if alternatives.len() > MAX_ALTERNATIVES {
                report.invalid(list, format!("makes more than {MAX_ALTERNATIVES} alternatives"));
                return (alternatives, ordered);
            }
        }
    }
    (if alternatives.is_empty() { base } else { alternatives }, ordered)
}

/// `base` overlaid by `fields`, once for each GPU that they offer. A null clears a field.
pub fn apply(base: &Resources, fields: &[&Entry], report: &mut Report) -> Vec<Resources> {
    let mut r = base.clone();
    let mut gpus = Vec::new();
    let given = |key: &str| fields.iter().find(|field| field.key == key && !field.node.is_null());
    for (one, others) in [("infra", &["cloud", "region", "zone"][..]), ("gpus", &["accelerators"])]
    {
        if let Some((one, other)) = given(one).zip(others.iter().find_map(|key| given(key))) {
            report.invalid(one, format!("cannot be combined with `{}`; keep one", other.key));
        }
    }
    // First, so that a stated `cpus` or `memory` beats it wherever it stands.
    if let Some(entry) = fields.iter().find(|field| field.key == "instance_type") {
        r.instance_type = report.string(entry).filter(|name| take_apart(name, &mut r).is_none());
    }
    for entry in fields {
        match entry.key.as_str() {
            "infra" if entry.node.is_null() && entry.line > 0 => {}
            "infra" => {
                [r.cloud, r.site, r.partition] = report.parsed(entry, infra).unwrap_or_default()
            }
            "cloud" => r.cloud = report.parsed(entry, cloud).flatten(),
            "region" => r.site = report.parsed(entry, part).flatten(),
            "zone" => r.partition = report.parsed(entry, part).flatten(),
            "accelerators" | "gpus" => (r.gpu, gpus) = (None, accelerators::read(entry, report)),
            "cpus" => r.cpus = report.parsed(entry, str::parse),
            "memory" => r.memory = report.parsed(entry, str::parse),
            "image_id" => r.image = Image::read(entry, report),
            "ports" => {
                let items = report.items(entry);
                r.ports =
                    items.iter().filter_map(|item| report.parsed(item, ports)).flatten().collect();
            }
            "autostop" => {
                r.autostop = Autostop::read(entry, report);
                r.hook = Hook::of_autostop(entry, r.autostop.is_some_and(|own| own.down), report);
            }
            "job_recovery" | "spot_recovery" => {
                let own = r.recovery.take().unwrap_or_default();
                r.recovery = (!entry.node.is_null()).then(|| own.read(entry, report));
            }
            "use_spot" => r.use_spot = report.flag(entry).unwrap_or(false),
            "local_disk" => r.local_disk = !entry.node.is_null(),
            "instance_type" => {}
            "any_of" | "ordered" => report.invalid(entry, "cannot stand inside another list"),
            key => match IGNORED.iter().find(|(name, _)| *name == key) {
                Some(_) if entry.node.is_null() => {}
                Some((_, why)) => report.notice(format!("resources.{key} {why}")),
                None => unknown(entry, report),
            },
        }
    }
    if gpus.len() > MAX_ALTERNATIVES {
        report.problem(
            fields[0].line,
            format!("there are more than {MAX_ALTERNATIVES} accelerators"),
        );
        gpus.clear();
    }
    if gpus.is_empty() {
        return vec![r];
    }
    gpus.into_iter().map(|gpu| Resources { gpu: Some(gpu), ..r.clone() }).collect()
}

pub fn is_field(key: &str) -> bool {
    USED.contains(&key) || IGNORED.iter().any(|(name, _)| *name == key)
}

fn unknown(entry: &Entry, report: &mut Report) {
    match entry.key.as_str() {
        "time" | "account" | "qos" | "partition" => {
            report.invalid(entry, "is a setting; move it under `config: slurm:`");
        }
        "num_nodes" | "utilization_policy" => {
            report.invalid(entry, "belongs at the top level, beside `resources`")
        }
        _ => {
            let known: Vec<_> =
                USED.iter().copied().chain(IGNORED.iter().map(|(n, _)| *n)).collect();
            report.unknown(entry, "resources", &known);
        }
    }
}

/// Reads `4CPU--16GB--H100:1` into `r`.
fn take_apart(instance_type: &str, r: &mut Resources) -> Option<()> {
    let mut parts = instance_type.splitn(3, "--");
    let cpus = parts.next()?.to_lowercase().strip_suffix("cpu")?.parse().ok()?;
    let memory = parts.next()?.parse().ok()?;
    let gpu = parts.next().map(str::parse).transpose().ok()?;
    (r.cpus, r.memory, r.gpu) = (Some(cpus), Some(memory), gpu.or(r.gpu.take()));
    Some(())
}

/// `8080`, `8000-8010`, or several of these with commas.
fn ports(text: &str) -> Result<Vec<u16>, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = first.trim().parse::<u16>().ok()?..=last.trim().parse().ok()?;
        (*range.start() > 0 && (1..=MAX_PORTS).contains(&range.len())).then_some(range)
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    let why = || format!("`{text}` is not a port, or a range of at most {MAX_PORTS}");
    Ok(ranges.ok_or_else(why)?.into_iter().flatten().collect())
}

fn part(text: &str) -> Result<Option<String>, String> {
    Ok(Some(one_line(text.trim())?).filter(|text| text != "*"))
}

fn cloud(text: &str) -> Result<Option<String>, String> {
    let name = part(&text.to_lowercase())?;
    match name.as_deref() {
        Some(name) if !CLOUDS.contains(&name) && text::closest(name, ["slurm"]).is_some() => {
            Err(format!("`{text}` is not a cloud; did you mean `slurm`?"))
        }
        _ => Ok(name),
    }
}

fn infra(text: &str) -> Result<[Option<String>; 3], String> {
    let parts: Vec<&str> = text.split('/').collect();
    let cloud = cloud(parts[0])?;
    // A Kubernetes context may hold slashes of its own.
    let ours = cloud.as_deref().is_none_or(|name| name == "slurm");
    if parts.iter().any(|part| part.trim().is_empty()) || (ours && parts.len() > 3) {
        return Err(format!("`{text}` is not slurm, slurm/SITE or slurm/SITE/PARTITION"));
    }
    let at = |index: usize| parts.get(index).map_or(Ok(None), |text| part(text));
    Ok([cloud, at(1)?, at(2)?])
}
