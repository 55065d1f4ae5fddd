//! What a job has used, against what it asked for.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Record, Sample, gib_of_mib, mean, rounded};
use crate::base::text;
use crate::model::plan::Placement;

/// A shorter job may have done nothing but start.
const LONG_ENOUGH: u64 = 60;
/// Less spare memory than this, in GiB, keeps nobody waiting. Nor is less than this advised.
const SPARE_MEMORY: f64 = 4.0;

/// For each node. Null where Slurm chose.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Requested"))]
pub struct Request {
    pub gpus: u32,
    pub cpus: Option<u32>,
    /// In GiB.
    pub memory: Option<f64>,
}

/// Memory is in GiB. What could not be read is null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Used {
    pub requested: Request,
    /// The time that was measured.
    pub seconds: u64,
    /// How many were busy on a node, on average.
    pub cpus: f64,
    /// The most on any node.
    pub peak_memory: f64,
    /// In percent, on average over the GPUs that could be read.
    pub gpu_utilization: Option<f64>,
    /// The most on any GPU, and what that one has.
    pub peak_gpu_memory: Option<f64>,
    pub total_gpu_memory: Option<f64>,
    /// On all nodes: the GPUs, those that never did any work, and those that could never be read.
    pub gpus: u32,
    pub unused_gpus: u32,
    pub unread_gpus: u32,
}

impl From<&Placement> for Request {
    fn from(placement: &Placement) -> Self {
        let memory = placement.memory.map(|memory| gib_of_mib(memory.0));
        Self { gpus: placement.gpus_per_node(), cpus: placement.cpus, memory }
    }
}

impl Used {
    /// `None` if nothing was measured.
    pub fn of(records: &[Record], requested: Request) -> Option<Self> {
        let nodes = Vec::from_iter(records.iter().filter_map(Record::total));
        let gpus = || nodes.iter().flat_map(|node| &node.gpus);
        let fullest =
            gpus().filter(|gpu| gpu.total_memory.is_some()).max_by_key(|gpu| gpu.peak_memory);
        Some(Self {
            requested,
            seconds: nodes.iter().map(|node| node.held).max().filter(|seconds| *seconds > 0)?,
            cpus: rounded(nodes.iter().map(Sample::cpus).sum::<f64>() / nodes.len() as f64),
            peak_memory: gib_of_mib(nodes.iter().map(|node| node.peak_memory).max()? / 1024),
            gpu_utilization: mean(
                gpus().map(|gpu| gpu.busy).sum(),
                gpus().map(|gpu| gpu.known).sum(),
            ),
            peak_gpu_memory: fullest.map(|gpu| gib_of_mib(gpu.peak_memory)),
            total_gpu_memory: fullest.and_then(|gpu| gpu.total_memory).map(gib_of_mib),
            gpus: gpus().count() as u32,
            unused_gpus: nodes.iter().map(Sample::unused_gpus).sum(),
            unread_gpus: gpus().filter(|gpu| gpu.known == 0).count() as u32,
        })
    }

    /// For a job that has run to its end, and so has shown what it needs.
    pub fn advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        if self.seconds < LONG_ENOUGH {
            return advice;
        }
        match (self.unused_gpus, self.gpus) {
            (0, _) => {}
            (unused, all) if unused == all => {
                advice.push("no GPU was seen to do any work; see that the program uses one, or ask for none".into())
            }
            (unused, all) => advice.push(format!(
                "{unused} of {all} GPUs were never seen to do any work; ask for fewer, or start a process for each"
            )),
        }
        let enough = (self.peak_memory * 2.0).ceil().max(SPARE_MEMORY);
        let is_far_more = |asked: f64| asked >= enough * 2.0 && asked - enough >= SPARE_MEMORY;
        if self.requested.memory.is_some_and(is_far_more) {
            advice
                .push(format!("--memory {enough} is twice its peak or more, and may start sooner"));
        }
        advice
    }
}

impl Sample {
    /// One that was unreadable for long may have worked then.
    fn unused_gpus(&self) -> u32 {
        self.gpus.iter().filter(|gpu| gpu.busy == 0 && gpu.known * 10 > self.held * 9).count()
            as u32
    }
}

/// "0.4 of 16", or with no whole, "0.4".
pub fn amounts(part: f64, whole: Option<f64>) -> String {
    let short = |amount: f64| match amount {
        ..0.095 => (amount * 100.0).round() / 100.0,
        ..9.95 => (amount * 10.0).round() / 10.0,
        _ => amount.round(),
    };
    format!("{}{}", short(part), whole.map(|all| format!(" of {}", short(all))).unwrap_or_default())
}

impl fmt::Display for Used {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gpus = match (self.gpu_utilization, self.unread_gpus) {
            (None, 0) => None,
            (None, _) => Some("GPU use unknown".into()),
            (Some(percent), 0) => Some(format!("GPUs {percent:.0}% busy")),
            (Some(percent), unread) => Some(format!("GPUs {percent:.0}% busy ({unread} unknown)")),
        };
        let gpu_memory = (self.peak_gpu_memory)
            .map(|peak| format!("peak GPU memory {} GiB", amounts(peak, self.total_gpu_memory)));
        let cpus = format!("{} CPUs", amounts(self.cpus, self.requested.cpus.map(f64::from)));
        let memory =
            format!("peak memory {} GiB", amounts(self.peak_memory, self.requested.memory));
        f.write_str(&text::list(gpus.into_iter().chain(gpu_memory).chain([cpus, memory])))
    }
}
