//! Partitions, their limits and defaults, and planned maintenance, from `scontrol show`.

use std::collections::HashMap;

use super::{Memory, TimeLimit, fields};

#[derive(Debug, Clone, Default)]
pub struct Partition {
    pub name: String,
    pub default: bool,
    /// UP, DOWN, DRAIN or INACTIVE.
    pub state: String,
    pub max_time: Option<TimeLimit>,
    pub default_time: Option<TimeLimit>,
    pub max_nodes: Option<u32>,
    pub max_cpus_per_node: Option<u32>,
    pub max_memory_per_node: Option<Memory>,
    pub max_memory_per_cpu: Option<Memory>,
    pub cpus_per_gpu: Option<u32>,
    pub memory_per_gpu: Option<Memory>,
    /// Whether Slurm schedules memory here. Where it does not, `--mem` can only be refused.
    pub tracks_memory: bool,
}

/// The `Key = value` lines of `scontrol show config`.
pub fn config(text: &str) -> HashMap<&str, &str> {
    text.lines()
        .filter_map(|line| line.split_once('='))
        .map(|(k, v)| (k.trim(), v.trim()))
        .collect()
}

/// Each partition, with the cluster's settings wherever it has none of its own.
pub fn parse(partitions: &str, cluster_config: &str) -> Vec<Partition> {
    let cluster = config(cluster_config);
    let partition = |own: HashMap<&str, &str>| {
        let values = |key: &'static str| [own.get(key), cluster.get(key)].into_iter().flatten();
        let limit = |key| values(key).find_map(|v| v.parse::<u32>().ok().filter(|n| *n > 0));
        let per_gpu = |key: &str| {
            let mut pairs = values("JobDefaults").flat_map(|defaults| defaults.split(','));
            pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse::<u32>().ok())
        };
        let time = |key| own.get(key).and_then(|value| value.parse().ok());
        let memory = |mib: u32| Memory(mib.into());
        Some(Partition {
            name: own.get("PartitionName")?.to_string(),
            default: own.get("Default") == Some(&"YES"),
            state: own.get("State").unwrap_or(&"UP").to_string(),
            max_time: time("MaxTime"),
            default_time: time("DefaultTime"),
            max_nodes: limit("MaxNodes"),
            max_cpus_per_node: limit("MaxCPUsPerNode"),
            max_memory_per_node: limit("MaxMemPerNode").map(memory),
            max_memory_per_cpu: limit("MaxMemPerCPU").map(memory),
            cpus_per_gpu: per_gpu("DefCpuPerGPU"),
            memory_per_gpu: per_gpu("DefMemPerGPU").map(memory),
            tracks_memory: values("SelectTypeParameters")
                .find(|value| **value != "NONE")
                .is_some_and(|value| value.to_uppercase().contains("MEMORY")),
        })
    };
    partitions.lines().map(fields).filter_map(partition).collect()
}

#[derive(Debug, Clone)]
pub struct Maintenance {
    pub name: String,
    pub starts_at: i64,
}

/// The reservations that close nodes to everyone. Times must be printed as epoch seconds.
pub fn maintenance(reservations: &str) -> Vec<Maintenance> {
    let window = |fields: HashMap<&str, &str>| {
        fields.get("Flags")?.split(',').find(|flag| *flag == "MAINT")?;
        Some(Maintenance {
            name: fields.get("ReservationName")?.to_string(),
            starts_at: fields.get("StartTime")?.parse().ok()?,
        })
    };
    reservations.lines().map(fields).filter_map(window).collect()
}

/// The most members that one job array may have, from `scontrol show config`.
pub fn longest_array(config: &str) -> u32 {
    let number = |key: &str| {
        let rest = config.split_once(key)?.1.trim_start_matches([' ', '=']);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok()
    };
    // Each member is an argument of sbatch.
    ["MaxArraySize", "max_array_tasks", "MaxJobCount"]
        .into_iter()
        .filter_map(number)
        .fold(5000, u32::min)
}
