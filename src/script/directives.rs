//! What is asked of sbatch.

use std::collections::BTreeMap;

use crate::model::plan::Placement;
use crate::model::settings::{GpuForm, MemoryForm, Scope, SlurmOption};
use crate::model::task::SIGNALS;

/// Each option once, with its value if it takes one.
pub fn directives(placement: &Placement, scope: &Scope) -> Vec<(String, Option<String>)> {
    let mut options = scope.sbatch_options.clone();
    if let Some(SlurmOption::Value(warning)) = options.get_mut("signal") {
        *warning = through_batch_script(warning);
    }
    let mut take = |name: &str| match options.remove(name) {
        Some(SlurmOption::Value(value)) => Some(value),
        _ => None,
    };
    let gpu = placement.gpu.as_ref();
    let constraint = match (gpu.and_then(|gpu| gpu.constraint.clone()), take("constraint")) {
        (Some(ours), Some(theirs)) if theirs.contains('|') => Some(format!("{ours}&({theirs})")),
        (Some(ours), Some(theirs)) => Some(format!("{ours}&{theirs}")),
        (ours, theirs) => ours.or(theirs),
    };
    let (mut gres, mut gpu_options) = (Vec::new(), Vec::new());
    if let Some(gpu) = gpu.filter(|_| !scope.omits("gres")) {
        let kind = gpu.gres_type.as_ref().map(|name| format!("{name}:")).unwrap_or_default();
        let each = format!("{kind}{}", gpu.count);
        match scope.request_gpus.unwrap_or_default() {
            GpuForm::Gres | GpuForm::UntypedGres => gres.push(format!("gpu:{each}")),
            GpuForm::PerNode => gpu_options.push(("gpus-per-node", Some(each))),
            GpuForm::Total => gpu_options.extend([
                ("gpus", Some(format!("{kind}{}", gpu.count * placement.nodes))),
                // A total alone may be shared unevenly among the nodes.
                ("gpus-per-task", (placement.nodes > 1).then_some(each)),
                ("ntasks-per-node", (placement.nodes > 1).then(|| "1".into())),
            ]),
        }
    }
    if let Some(each) =
        even_share(placement, scope).filter(|_| gres.is_empty() && gpu_options.is_empty())
    {
        gpu_options.extend([("gpus-per-task", Some(each)), ("ntasks-per-node", Some("1".into()))]);
    }
    gres.extend(take("gres").filter(|list| !list.is_empty()));
    let mut excluded = gpu.map(|gpu| gpu.other_nodes.clone()).unwrap_or_default();
    excluded.extend(take("exclude"));
    let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(","));
    let mut first = vec![
        ("partition", Some(placement.partition.clone()).filter(|name| !name.is_empty())),
        ("nodes", Some(placement.nodes.to_string())),
        ("gres", list(gres)),
    ];
    first.extend(gpu_options);
    first.extend([("constraint", constraint), ("exclude", list(excluded))]);
    let last = [
        ("account", scope.account.clone().or(take("account"))),
        ("qos", scope.qos.clone().or(take("qos"))),
        ("wait-all-nodes", Some("1".into())),
    ];
    // Omitting `gres` leaves out only the GPUs.
    let is_wanted = |(name, _): &(&str, _)| *name == "gres" || !scope.omits(name);
    let mut all = with_values(first.into_iter().filter(is_wanted));
    all.extend(size_directives(placement));
    all.extend(with_values(last.into_iter().filter(is_wanted)));
    options.retain(|name, _| all.iter().all(|(generated, _)| generated != name));
    all.into_iter().chain(switched_on(&options)).collect()
}

/// Has a warning sent to the batch script, which passes it on. Sent to the steps, it would also end
/// Slurm's own `extern` step, and with that the job's private /tmp.
fn through_batch_script(warning: &str) -> String {
    let (flags, rest) = warning.split_once(':').unwrap_or(("", warning));
    let name = rest.split('@').next().unwrap_or_default().to_uppercase();
    let is_passed_on =
        SIGNALS.iter().chain(&["10", "12"]).any(|own| *own == name.trim_start_matches("SIG"));
    match is_passed_on && !flags.contains(['B', 'b']) {
        true => format!("{flags}B:{rest}"),
        false => warning.into(),
    }
}

/// Each node's part of the sbatch option `gpus`, unless other options say how it is shared.
fn even_share(placement: &Placement, scope: &Scope) -> Option<String> {
    let others = ["gpus-per-node", "gpus-per-task", "ntasks", "ntasks-per-node", "ntasks-per-gpu"];
    let is_open = placement.nodes > 1 && !others.iter().any(|name| scope.has_option(name));
    let total = scope.option("gpus").filter(|_| is_open && placement.gpu.is_some())?;
    let (kind, count) = total.split_at(total.rfind(':').map_or(0, |colon| colon + 1));
    Some(format!("{kind}{}", (count.parse::<u32>().ok()? / placement.nodes).max(1)))
}

/// Those for CPUs, memory and time.
pub fn size_directives(placement: &Placement) -> Vec<(String, Option<String>)> {
    let (memory, parts) = match (placement.memory_form, placement.gpus_per_node()) {
        (MemoryForm::PerCpu, _) => ("mem-per-cpu", placement.cpus.unwrap_or(1)),
        (MemoryForm::PerGpu, gpus @ 1..) => ("mem-per-gpu", gpus),
        _ => ("mem", 1),
    };
    with_values([
        ("cpus-per-task", placement.cpus.map(|cpus| cpus.to_string())),
        (memory, placement.memory.map(|all| format!("{}M", all.0.div_ceil(parts.max(1).into())))),
        ("time", placement.time.map(|limit| limit.to_string())),
    ])
}

fn with_values<'a>(
    options: impl IntoIterator<Item = (&'a str, Option<String>)>,
) -> Vec<(String, Option<String>)> {
    let set = options.into_iter().filter(|(_, value)| value.is_some());
    set.map(|(name, value)| (name.into(), value)).collect()
}

pub fn named<'a>(
    job_name: &str,
    options: &'a [(String, Option<String>)],
) -> impl Iterator<Item = (String, Option<String>)> + use<'a> {
    [("job-name".into(), Some(job_name.into()))].into_iter().chain(options.iter().cloned())
}

/// The directives as a command line.
pub fn sbatch_arguments(job_name: &str, placement: &Placement, scope: &Scope) -> Vec<String> {
    named(job_name, &directives(placement, scope)).map(argument).collect()
}

pub fn arguments(options: &BTreeMap<String, SlurmOption>) -> impl Iterator<Item = String> {
    switched_on(options).map(argument)
}

pub fn argument((name, value): (String, Option<String>)) -> String {
    value.map_or_else(|| format!("--{name}"), |value| format!("--{name}={value}"))
}

pub fn switched_on(
    options: &BTreeMap<String, SlurmOption>,
) -> impl Iterator<Item = (String, Option<String>)> {
    options.iter().filter_map(|(name, option)| match option {
        SlurmOption::Off => None,
        SlurmOption::Flag => Some((name.clone(), None)),
        SlurmOption::Value(value) => Some((name.clone(), Some(value.clone()))),
    })
}
