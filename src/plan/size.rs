//! How many CPUs and how much memory to ask for on a node.

use crate::config::settings::Scope;
use crate::slurm::Memory;
use crate::slurm::node::Node;
use crate::slurm::partition::Partition;
use crate::task::{MemoryRequest, Resources};

/// SkyPilot's defaults for a task without GPUs.
const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MIB_PER_CPU: u64 = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub cpus: u32,
    pub memory: Option<Memory>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TooBig {
    /// The most that the node gives one job.
    Cpus(u32),
    Memory(Memory),
}

pub fn tracks_memory(node: &Node, partition: &Partition) -> bool {
    // RealMemory is 1 where nobody has set it.
    partition.tracks_memory && node.memory.0 > 1
}

/// What is stated wins. Otherwise a GPU task gets the site's per-GPU default or its share of the
/// node, and any other task gets a small default; neither is ever more than the node has.
pub fn size(
    wanted: &Resources,
    node: &Node,
    partition: &Partition,
    scope: &Scope,
) -> Result<Size, TooBig> {
    let most_cpus = node.cpus.min(partition.max_cpus_per_node.unwrap_or(u32::MAX)).max(1);
    let most_mib = node.memory.min(partition.max_memory_per_node.unwrap_or(node.memory)).0;
    let mib_per_cpu = partition.max_memory_per_cpu.map(|memory| memory.0);
    let gpus = wanted.gpu.as_ref().map(|gpu| u64::from(gpu.count));
    let gpus_on_node = node.gpus.iter().map(|kind| u64::from(kind.total)).sum::<u64>().max(1);
    let whole_node = scope.has_option("exclusive");

    let default_cpus = match (gpus, partition.cpus_per_gpu) {
        _ if whole_node => most_cpus.into(),
        (Some(gpus), Some(each)) => gpus * u64::from(each),
        (Some(gpus), None) => {
            // Slurm hands out whole cores, so an odd thread would be taken from a neighbour's share.
            let threads = u64::from(node.threads_per_core);
            (u64::from(node.cpus) * gpus / gpus_on_node / threads).max(1) * threads
        }
        (None, _) => DEFAULT_CPUS.into(),
    };
    let default_cpus = default_cpus.min(most_cpus.into()) as u32;
    let mut cpus = match wanted.cpus {
        Some(stated) if stated.count > most_cpus => return Err(TooBig::Cpus(most_cpus)),
        Some(stated) if stated.at_least && (gpus.is_some() || whole_node) => {
            stated.count.max(default_cpus)
        }
        Some(stated) => stated.count,
        None => default_cpus,
    };
    if !tracks_memory(node, partition) {
        return Ok(Size { cpus, memory: None });
    }

    let default_mib = match (gpus, partition.memory_per_gpu) {
        _ if whole_node => most_mib,
        (Some(gpus), Some(each)) => gpus * each.0,
        (Some(gpus), None) => node.memory.0 * gpus / gpus_on_node,
        (None, _) => u64::from(cpus) * DEFAULT_MIB_PER_CPU,
    };
    let default_mib = default_mib.min(mib_per_cpu.map_or(u64::MAX, |each| each * u64::from(cpus)));
    let default_mib = default_mib.clamp(1, most_mib.max(1));
    let mib = match wanted.memory {
        Some(MemoryRequest::SiteDefault) => return Ok(Size { cpus, memory: None }),
        Some(MemoryRequest::AtLeast(least)) if gpus.is_some() || whole_node => {
            least.0.max(default_mib)
        }
        Some(MemoryRequest::AtLeast(stated) | MemoryRequest::Exactly(stated)) => stated.0,
        Some(MemoryRequest::PerCpu(each)) => each.0 * u64::from(cpus),
        None => default_mib,
    };
    let most_mib = most_mib.min(mib_per_cpu.map_or(u64::MAX, |each| each * u64::from(most_cpus)));
    if mib > most_mib {
        return Err(TooBig::Memory(Memory(most_mib)));
    }
    if let Some(each) = mib_per_cpu.filter(|_| wanted.cpus.is_none_or(|stated| stated.at_least)) {
        cpus = cpus.max(mib.div_ceil(each) as u32);
    }
    Ok(Size { cpus, memory: Some(Memory(mib)) })
}
