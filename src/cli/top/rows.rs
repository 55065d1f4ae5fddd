//! The rows of `top`: one for each piece of work, and perhaps for its nodes and their GPUs.

use crate::api::Activity;
use crate::base::text::printable_line;
use crate::model::usage::{GpuReading, Reading, amounts};

pub const TITLES: [&str; 9] =
    ["ID", "NAME", "SITE", "GPUS", "GPU USE", "GPU MEMORY", "CPUS", "MEMORY", "DETAILS"];
/// Where `TITLES` has the GPUs' use.
pub const USE: usize = 4;
/// In percent, as in `script/sh/sampler.sh`.
pub const IDLE_BELOW: f64 = 5.0;
const UNKNOWN: &str = "unknown";
const BAR_CELLS: usize = 10;

pub struct Row {
    pub cells: [String; 9],
    /// In percent.
    pub utilization: Option<f64>,
    pub is_detail: bool,
}

pub fn of(all: &[Activity], in_detail: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    for work in all {
        let gpus = work.gpu.as_ref().map(|model| match work.num_nodes {
            1 => format!("{model}:{}", work.requested.gpus),
            nodes => format!("{nodes}x {model}:{}", work.requested.gpus),
        });
        let names = [&work.id, &work.name, &work.site, &gpus.unwrap_or("-".into())]
            .map(|own| printable_line(own));
        let mut row = of_nodes(names, work, &work.nodes);
        row.cells[8] = printable_line(work.details.as_ref().unwrap_or(&row.cells[8]));
        rows.push(Row { is_detail: false, ..row });
        for node in work.nodes.iter().filter(|_| in_detail) {
            rows.push(of_nodes(
                indented(format!("  {}", node.node)),
                work,
                std::slice::from_ref(node),
            ));
            rows.extend(
                (0..)
                    .zip(&node.gpus)
                    .map(|(at, gpu)| of_gpus(indented(format!("    GPU {at}")), &[gpu])),
            );
        }
    }
    rows
}

fn indented(name: String) -> [String; 4] {
    [String::new(), name, String::new(), String::new()]
}

/// CPUs and memory are sums over the nodes.
fn of_nodes(names: [String; 4], work: &Activity, nodes: &[Reading]) -> Row {
    let gpus = Vec::from_iter(nodes.iter().flat_map(|node| &node.gpus));
    let mut row = of_gpus(names, &gpus);
    let against = |part: fn(&Reading) -> f64, each: Option<f64>, unit: &str| match nodes.len() {
        0 => UNKNOWN.into(),
        count => amounts(nodes.iter().map(part).sum(), each.map(|each| each * count as f64)) + unit,
    };
    row.cells[6] = against(|node| node.cpus, work.requested.cpus.map(f64::from), "");
    row.cells[7] = against(|node| node.memory, work.requested.memory, " GiB");
    if work.requested.gpus == 0 {
        row.cells[USE..USE + 2].fill("-".into());
    }
    row
}

fn of_gpus([id, name, site, model]: [String; 4], gpus: &[&GpuReading]) -> Row {
    let uses = Vec::from_iter(gpus.iter().filter_map(|gpu| gpu.utilization));
    let utilization = (!uses.is_empty()).then(|| uses.iter().sum::<f64>() / uses.len() as f64);
    let bar = utilization.map(|percent| {
        let full = ((percent / 100.0 * BAR_CELLS as f64).round() as usize).min(BAR_CELLS);
        format!("{percent:>3.0}% {}{}", "█".repeat(full), "░".repeat(BAR_CELLS - full))
    });
    let memories = gpus.iter().filter_map(|gpu| gpu.memory.zip(gpu.total_memory));
    let memory = memories.reduce(|one, next| (one.0 + next.0, one.1 + next.1));
    let memory = memory.map(|(used, total)| amounts(used, Some(total)) + " GiB");
    let (idle, unread) =
        (uses.iter().filter(|own| **own < IDLE_BELOW).count(), gpus.len() - uses.len());
    let counts = [(idle, "idle"), (unread, UNKNOWN)].into_iter().filter(|(count, _)| *count > 0);
    let details = counts
        .filter(|_| gpus.len() > 1 && !uses.is_empty())
        .map(|(count, state)| format!("{count} {state}"));
    let [bar, memory] = [bar, memory].map(|cell| cell.unwrap_or(UNKNOWN.into()));
    let details = crate::base::text::list(details);
    Row {
        cells: [id, name, site, model, bar, memory, String::new(), String::new(), details],
        utilization,
        is_detail: true,
    }
}
