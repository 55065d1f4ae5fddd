//! What is asked of sbatch.

use std::collections::BTreeMap;

use crate::config::settings::{Scope, SlurmOption};
use crate::plan::Placement;

/// Each option once, with its value if it takes one.
pub fn directives(placement: &Placement, scope: &Scope) -> Vec<(String, Option<String>)> {
    let mut options = scope.sbatch_options.clone();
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
    let generated = [
        ("partition", Some(placement.partition.clone()).filter(|name| !name.is_empty())),
        ("nodes", Some(placement.nodes.to_string())),
        ("gres", gpu.map(|gpu| format!("{}:{}", gpu.gres(), gpu.count))),
        ("constraint", constraint),
        ("cpus-per-task", placement.cpus.map(|cpus| cpus.to_string())),
        ("mem", placement.memory.map(|memory| format!("{}M", memory.0))),
        ("time", placement.time.map(|limit| limit.to_string())),
        ("account", scope.account.clone().or(take("account"))),
        ("qos", scope.qos.clone().or(take("qos"))),
        ("wait-all-nodes", Some("1".into())),
    ];
    let generated = generated.into_iter().filter_map(|(name, value)| Some((name, Some(value?))));
    let generated = generated.filter(|(name, _)| !scope.omits(name));
    generated.map(|(name, value)| (name.to_string(), value)).chain(switched_on(&options)).collect()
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

fn switched_on(
    options: &BTreeMap<String, SlurmOption>,
) -> impl Iterator<Item = (String, Option<String>)> {
    options.iter().filter_map(|(name, option)| match option {
        SlurmOption::Off => None,
        SlurmOption::Flag => Some((name.clone(), None)),
        SlurmOption::Value(value) => Some((name.clone(), Some(value.clone()))),
    })
}
