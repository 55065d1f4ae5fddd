//! What work has used of its nodes, from the samples that their workers have recorded. No I/O.

mod used;

use serde::{Deserialize, Serialize};
pub use used::{Request, Used, amounts};

/// One line of a node's record. All but `at`, `node` and `memory` are totals since its first line.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sample {
    pub at: i64,
    pub node: String,
    /// The seconds that the samples cover.
    pub held: u64,
    /// CPU time, in hundredths of a second.
    pub ticks: u64,
    /// In KiB, as is `peak_memory`.
    pub memory: u64,
    pub peak_memory: u64,
    pub gpus: Vec<GpuSample>,
}

/// Memory is in MiB.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct GpuSample {
    pub memory: Option<u64>,
    pub total_memory: Option<u64>,
    pub peak_memory: u64,
    /// The seconds for which its use is known.
    pub known: u64,
    /// Its use in percent, summed over the known seconds.
    pub busy: u64,
    /// The known seconds in which it was idle.
    pub idle: u64,
}

/// One node, over the time since the reading before. Memory is in GiB.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Reading {
    pub node: String,
    /// When that time ended, and how long it was.
    pub at: i64,
    pub seconds: u64,
    /// How many were busy.
    pub cpus: f64,
    pub memory: f64,
    pub gpus: Vec<GpuReading>,
}

/// What could not be read is null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct GpuReading {
    /// In percent.
    pub utilization: Option<f64>,
    pub memory: Option<f64>,
    pub total_memory: Option<f64>,
}

/// A stretch of time, with its GPU-seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub from: i64,
    pub to: i64,
    /// All its GPU-seconds.
    pub held: u64,
    /// The GPU-seconds whose use is known.
    pub known: u64,
    /// The known GPU-seconds that were idle.
    pub idle: u64,
}

/// Some of one node's samples, in order.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    /// The sample before the first, from which the totals count.
    base: Sample,
    samples: Vec<Sample>,
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

fn gib_of_mib(mib: u64) -> f64 {
    rounded(mib as f64 / 1024.0)
}

fn mean(sum: u64, count: u64) -> Option<f64> {
    (count > 0).then(|| rounded(sum as f64 / count as f64))
}

impl Sample {
    /// With its totals counted from an earlier one's. A peak that has not risen since says nothing of that time.
    fn since(&self, base: &Self) -> Self {
        let peak = |own: u64, old: u64, now: u64| if own > old { own } else { now };
        let gpu = |(at, own): (usize, &GpuSample)| {
            let old = base.gpus.get(at).copied().unwrap_or_default();
            GpuSample {
                peak_memory: peak(own.peak_memory, old.peak_memory, own.memory.unwrap_or(0)),
                known: own.known.saturating_sub(old.known),
                busy: own.busy.saturating_sub(old.busy),
                idle: own.idle.saturating_sub(old.idle),
                ..*own
            }
        };
        Self {
            held: self.held.saturating_sub(base.held),
            ticks: self.ticks.saturating_sub(base.ticks),
            peak_memory: peak(self.peak_memory, base.peak_memory, self.memory),
            gpus: self.gpus.iter().enumerate().map(gpu).collect(),
            ..self.clone()
        }
    }

    fn cpus(&self) -> f64 {
        mean(self.ticks, self.held * 100).unwrap_or(0.0)
    }
}

impl Record {
    pub fn new(samples: Vec<Sample>) -> Self {
        Self { base: Sample::default(), samples }
    }

    /// What lies wholly between the two times.
    pub fn between(&self, from: i64, to: Option<i64>) -> Self {
        let is_within = |own: &&Sample| own.at >= from && to.is_none_or(|to| own.at <= to);
        let mut samples = self.samples.iter().filter(is_within).cloned();
        Self { base: samples.next().unwrap_or_default(), samples: samples.collect() }
    }

    pub fn keep_gpus(&mut self, positions: &[usize]) {
        for sample in self.samples.iter_mut().chain([&mut self.base]) {
            sample.gpus = positions.iter().filter_map(|at| sample.gpus.get(*at).copied()).collect();
        }
    }

    /// Each sample, counted from the one before.
    fn steps(&self) -> impl Iterator<Item = Sample> {
        let before = [&self.base].into_iter().chain(&self.samples);
        self.samples.iter().zip(before).map(|(own, before)| own.since(before))
    }

    pub fn readings(&self) -> Vec<Reading> {
        let gpu = |own: &GpuSample| GpuReading {
            utilization: mean(own.busy, own.known),
            memory: own.memory.map(gib_of_mib),
            total_memory: own.total_memory.map(gib_of_mib),
        };
        let reading = |step: Sample| Reading {
            at: step.at,
            seconds: step.held,
            cpus: step.cpus(),
            memory: gib_of_mib(step.memory / 1024),
            gpus: step.gpus.iter().map(gpu).collect(),
            node: step.node,
        };
        self.steps().map(reading).collect()
    }

    /// The last reading, unless more should have come by now.
    pub fn current(&self, now: i64) -> Option<Reading> {
        self.readings().pop().filter(|own| now - own.at <= 3 * own.seconds.min(300) as i64 + 60)
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.steps().map(|step| Span {
            from: step.at - step.held as i64,
            to: step.at,
            held: step.held * step.gpus.len() as u64,
            known: step.gpus.iter().map(|gpu| gpu.known).sum(),
            idle: step.gpus.iter().map(|gpu| gpu.idle).sum(),
        })
    }

    /// All of it as one sample, with the peaks of the whole.
    fn total(&self) -> Option<Sample> {
        let mut total = self.samples.last()?.since(&self.base);
        for step in self.steps() {
            total.peak_memory = total.peak_memory.max(step.peak_memory);
            for (own, gpu) in total.gpus.iter_mut().zip(step.gpus) {
                own.peak_memory = own.peak_memory.max(gpu.peak_memory);
                own.total_memory = own.total_memory.or(gpu.total_memory);
            }
        }
        Some(total)
    }
}

impl Span {
    /// How much of it, from 0 to 1, lies after that time.
    pub fn share_after(&self, since: i64) -> f64 {
        ((self.to - since) as f64 / (self.to - self.from).max(1) as f64).clamp(0.0, 1.0)
    }
}
