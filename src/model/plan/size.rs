//! How many CPUs and how much memory to ask for on a node.

use super::limits::Allowance;
use crate::model::settings::{MemoryForm, Scope};
use crate::model::slurm::Memory;
use crate::model::slurm::node::Node;
use crate::model::slurm::partition::Partition;
use crate::model::task::{MemoryRequest, Resources};

/// SkyPilot's defaults for a task without GPUs.
const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MIB_PER_CPU: u64 = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub cpus: u32,
    pub memory: Option<Memory>,
    /// Whether a limit of the account or QOS has made it less than the default.
    pub is_cut: bool,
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

/// How many of the node's threads Slurm holds for each CPU that a job asks for.
pub fn threads_per_cpu(node: &Node, scope: &Scope) -> u32 {
    let by_hint = matches!(scope.option("hint"), Some("nomultithread" | "compute_bound"));
    let stated = scope.option("threads-per-core").and_then(|count| count.parse::<u32>().ok());
    let used = stated.or(by_hint.then_some(1)).unwrap_or(node.threads_per_core);
    node.threads_per_core / used.clamp(1, node.threads_per_core)
}

/// With a value such as `user`, the option `exclusive` only keeps other people off the node.
pub fn holds_whole_nodes(partition: &Partition, scope: &Scope) -> bool {
    partition.is_exclusive || (scope.has_option("exclusive") && scope.option("exclusive").is_none())
}

/// What is stated wins. Otherwise a GPU task gets the site's per-GPU default or its share of the
/// node, and any other task gets a small default; neither is more than the node or the limits allow.
pub fn size(
    wanted: &Resources,
    node: &Node,
    partition: &Partition,
    scope: &Scope,
    [allowed_cpus, allowed_mib]: [Allowance; 2],
) -> Result<Size, TooBig> {
    let held = threads_per_cpu(node, scope);
    let most_cpus = (node.cpus.min(partition.max_cpus_per_node.unwrap_or(u32::MAX)) / held).max(1);
    let most_mib = node.memory.min(partition.max_memory_per_node.unwrap_or(node.memory)).0;
    let mib_per_cpu = partition.max_memory_per_cpu.map(|memory| memory.0);
    let gpus = wanted.gpu.as_ref().map(|gpu| u64::from(gpu.count));
    let gpus_on_node = node.gpus.iter().map(|kind| u64::from(kind.total)).sum::<u64>().max(1);
    let whole_node = holds_whole_nodes(partition, scope);

    // Slurm hands out whole cores, so an odd thread would be taken from a neighbour's share.
    let core = u64::from(node.threads_per_core);
    let threads = match (gpus, partition.cpus_per_gpu) {
        _ if whole_node => node.cpus.into(),
        (Some(gpus), Some(each)) => (gpus * u64::from(each * held) / core).max(1) * core,
        (Some(gpus), None) => (u64::from(node.cpus) * gpus / gpus_on_node / core).max(1) * core,
        (None, _) => (DEFAULT_CPUS * held).into(),
    };
    let allowed = allowed_cpus.nearest(threads, core, core);
    let default_cpus = (allowed / u64::from(held)).min(most_cpus.into()) as u32;
    let mut cpus = match wanted.cpus {
        Some(stated) if stated.count > most_cpus => return Err(TooBig::Cpus(most_cpus)),
        Some(stated) if stated.at_least && (gpus.is_some() || whole_node) => {
            stated.count.max(default_cpus)
        }
        Some(stated) => stated.count,
        None => default_cpus,
    };
    let cpus_are_free = wanted.cpus.is_none_or(|stated| stated.at_least);
    let is_cut = cpus_are_free && allowed < threads;
    if !tracks_memory(node, partition) {
        return Ok(Size { cpus, memory: None, is_cut });
    }
    if scope.request_memory == Some(MemoryForm::None) {
        // Memory then comes with the CPUs.
        if let (Some(MemoryRequest::AtLeast(stated) | MemoryRequest::Exactly(stated)), Some(each)) =
            (wanted.memory, partition.memory_per_cpu.filter(|_| cpus_are_free))
        {
            cpus = cpus.max(stated.0.div_ceil(each.0).min(most_cpus.into()) as u32);
        }
        return Ok(Size { cpus, memory: None, is_cut });
    }

    let share = match (gpus, partition.memory_per_gpu) {
        _ if whole_node => most_mib,
        (Some(gpus), Some(each)) => gpus * each.0,
        (Some(gpus), None) => node.memory.0 * gpus / gpus_on_node,
        (None, _) => u64::from(cpus) * DEFAULT_MIB_PER_CPU,
    };
    let share = share.min(mib_per_cpu.map_or(u64::MAX, |each| each * u64::from(cpus)));
    let allowed = allowed_mib.nearest(share, 1, DEFAULT_MIB_PER_CPU);
    // Asked for in parts, it must not be rounded up past the node or a limit.
    let parts = match scope.request_memory {
        Some(MemoryForm::PerCpu) => cpus.into(),
        Some(MemoryForm::PerGpu) => gpus.unwrap_or(1),
        _ => 1,
    };
    let default_mib = (allowed.min(most_mib) / parts).max(1) * parts;
    let mib = match wanted.memory {
        Some(MemoryRequest::SiteDefault) => return Ok(Size { cpus, memory: None, is_cut }),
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
    if let Some(each) = mib_per_cpu.filter(|_| cpus_are_free) {
        cpus = cpus.max(mib.div_ceil(each) as u32);
    }
    let is_cut = is_cut || (mib == default_mib && allowed < share);
    Ok(Size { cpus, memory: Some(Memory(mib)), is_cut })
}
