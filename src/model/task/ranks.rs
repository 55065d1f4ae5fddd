//! Which processes a command becomes: Monarch's meshes, points and per-host dimensions.

use std::ops::Range;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::base::{shell, text};
use crate::model::yaml::{Entry, Report};

const MAX_PROCESSES: usize = 4096;

/// Named groups of nodes and their sizes. They take the nodes in order.
pub type Meshes = IndexMap<String, u32>;

pub(super) fn read_meshes(entry: &Entry, report: &mut Report) -> Meshes {
    let meshes = report.map(entry).iter();
    meshes
        .filter_map(|mesh| Some((mesh.key.clone(), report.parsed(mesh, super::parse::node_count)?)))
        .collect()
}

pub(super) fn read_per_host(entry: &Entry, report: &mut Report) -> Vec<(String, u32)> {
    let fields = report.map(entry);
    let read = |own: &Entry| {
        if !shell::is_identifier(&own.key) || same(&own.key, "host") {
            report.invalid(own, "cannot name a dimension; write `per_host: {gpu: 8}`");
        }
        Some((own.key.clone(), report.parsed(own, super::parse::node_count)?))
    };
    fields.iter().filter_map(read).collect()
}

/// Which nodes, and how many processes on each. `point` and `per_host` are pairs of a dimension and a number.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    pub all: bool,
    pub mesh: Option<String>,
    pub point: Vec<(String, u32)>,
    pub per_host: Vec<(String, u32)>,
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Process {
    /// Its index among the allocation's nodes.
    pub node: u32,
    /// Such as `host=1,gpu=3`.
    pub point: String,
    pub variables: Vec<(String, u32)>,
}

/// Reads `host=1,gpu=3`.
pub fn dimensions(text: &str) -> Result<Vec<(String, u32)>, String> {
    let pair = |pair: &str| {
        let (name, number) =
            pair.trim().split_once('=').filter(|(name, _)| shell::is_identifier(name))?;
        Some((name.into(), number.parse().ok()?))
    };
    text.split(',')
        .map(pair)
        .collect::<Option<_>>()
        .ok_or("write NAME=NUMBER, such as host=1,gpu=3".into())
}

fn same(one: &str, other: &str) -> bool {
    one.trim_end_matches('s') == other.trim_end_matches('s')
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        !self.all && self.mesh.is_none() && self.point.is_empty() && self.per_host.is_empty()
    }

    fn hosts(&self, nodes: u32, meshes: &Meshes) -> Result<Range<u32>> {
        let Some(name) = &self.mesh else { return Ok(0..nodes) };
        let Some((index, _, size)) = meshes.get_full(name) else {
            return Err(Error::usage(format!("there is no mesh `{name}`")).hint(
                match meshes.is_empty() {
                    true => {
                        "name groups of nodes in the task, as in `meshes: {trainers: 2, eval: 1}`"
                            .into()
                    }
                    false => format!("the meshes are {}", text::list(meshes.keys())),
                },
            ));
        };
        let first: u32 = meshes.values().take(index).sum();
        Ok(first..first + size)
    }

    /// In the order of their ranks. Without `--all` or `--mesh`, only the first host takes part.
    pub fn processes(&self, nodes: u32, gpus: u32, meshes: &Meshes) -> Result<Vec<Process>> {
        let hosts = self.hosts(nodes, meshes)?;
        let mut sizes = vec![("host".to_string(), hosts.len() as u32)];
        for (name, size) in &self.per_host {
            if *size == 0 || sizes.iter().any(|(known, _)| same(known, name)) {
                return Err(Error::usage(format!("--per-host cannot have {name}={size}"))
                    .hint("write --per-host gpu=4, or `per_host: {gpu: 4}` in a task"));
            }
            sizes.push((name.clone(), *size));
        }
        let mut ranges: Vec<_> = sizes.iter().map(|(_, size)| 0..*size).collect();
        if !self.all && self.mesh.is_none() {
            ranges[0] = 0..1;
        }
        for (name, index) in &self.point {
            if same(name, "gpu") && sizes.iter().all(|(known, _)| !same(known, name)) {
                sizes.push((name.clone(), gpus));
                ranges.push(0..0);
            }
            let found = sizes.iter().position(|(known, size)| same(known, name) && index < size);
            let shape =
                || text::list(sizes.iter().map(|(name, size)| format!("{name} below {size}")));
            let at = found.ok_or_else(|| {
                Error::usage(format!("there is no point {name}={index}"))
                    .hint(format!("choose {}", shape()))
            })?;
            ranges[at] = *index..index + 1;
        }
        let count = ranges.iter().fold(1, |count: usize, range| count.saturating_mul(range.len()));
        if count > MAX_PROCESSES {
            return Err(Error::usage(format!("that makes more than {MAX_PROCESSES} processes"))
                .hint("start one per host, and let it start the others"));
        }
        let each = count / ranges[0].len();
        let process = |rank: usize| {
            let mut rest = rank;
            let mut at = vec![0; ranges.len()];
            for (index, range) in at.iter_mut().zip(&ranges).rev() {
                *index = range.start + (rest % range.len()) as u32;
                rest /= range.len();
            }
            let of_node = ["SKYPILOT_NODE_RANK", "NODE_RANK", "SLURM_NODEID"];
            let mut variables =
                Vec::from(of_node.map(|name| (name.to_string(), (rank / each) as u32)));
            for ((name, size), index) in sizes.iter().zip(&at) {
                // Monarch's own name for the dimension is `hosts`, and its help says `host`.
                for name in [name.as_str()].into_iter().chain((name == "host").then_some("hosts")) {
                    variables.extend([
                        (format!("MONARCH_RANK_{name}"), *index),
                        (format!("MONARCH_SIZE_{name}"), *size),
                    ]);
                }
            }
            if sizes.len() > 1 {
                let local =
                    sizes.iter().zip(&at).skip(1).fold(0, |local: u32, ((_, size), index)| {
                        local.saturating_mul(*size).saturating_add(*index)
                    });
                let torch = [
                    ("RANK", rank as u32),
                    ("WORLD_SIZE", count as u32),
                    ("LOCAL_RANK", local),
                    ("LOCAL_WORLD_SIZE", each as u32),
                    ("SLURM_LOCALID", local),
                ];
                variables.extend(torch.map(|(name, value)| (name.into(), value)));
            }
            let point: Vec<_> =
                sizes.iter().zip(&at).map(|((name, _), index)| format!("{name}={index}")).collect();
            Process { node: hosts.start + at[0], point: point.join(","), variables }
        };
        Ok((0..count).map(process).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_become_processes() {
        let meshes = Meshes::from([("train".into(), 2), ("eval".into(), 1)]);
        let points = |all, mesh: Option<&str>, point: &str, per_host: &str| {
            let [point, per_host] =
                [point, per_host].map(|text| dimensions(text).unwrap_or_default());
            let selection = Selection { all, mesh: mesh.map(String::from), point, per_host };
            let processes = selection.processes(3, 8, &meshes).map_err(|error| error.message)?;
            Ok::<_, String>(text::list(processes.iter().map(|p| format!("{}:{}", p.node, p.point))))
        };
        assert_eq!(points(true, None, "", "").unwrap(), "0:host=0, 1:host=1, 2:host=2");
        assert_eq!(
            points(false, Some("eval"), "", "gpu=2").unwrap(),
            "2:host=0,gpu=0, 2:host=0,gpu=1"
        );
        assert_eq!(points(false, None, "hosts=1,gpu=3", "").unwrap(), "1:host=1,gpu=3");
        assert_eq!(
            points(false, Some("train"), "gpus=1", "gpu=2").unwrap(),
            "0:host=0,gpu=1, 1:host=1,gpu=1"
        );
        assert_eq!(
            points(false, Some("train"), "host=2", "").unwrap_err(),
            "there is no point host=2"
        );
        assert_eq!(points(false, None, "gpu=8", "").unwrap_err(), "there is no point gpu=8");
        assert!(points(true, None, "", "a=9999,b=9999").is_err());
    }
}
