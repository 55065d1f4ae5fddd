//! `pool`: how many workers a pool has, and what a job needs of one.

use serde::{Deserialize, Serialize};

use super::{MemoryRequest, Resources};
use crate::model::slurm::Memory;
use crate::model::yaml::{Entry, Report};

pub const MOST_WORKERS: u32 = 1000;

const FIELDS: [&str; 6] = [
    "workers",
    "min_workers",
    "max_workers",
    "queue_length_threshold",
    "upscale_delay_seconds",
    "downscale_delay_seconds",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolSize {
    /// So many hold their nodes even when they are idle.
    pub least: u32,
    pub most: u32,
    /// A worker is added when more jobs than this have waited for `up_delay` seconds.
    pub threshold: u32,
    pub up_delay: u32,
    /// The idle seconds after which an added worker leaves.
    pub down_delay: u32,
}

impl PoolSize {
    pub fn fixed(workers: u32) -> Self {
        Self { least: workers, most: workers, threshold: 1, up_delay: 300, down_delay: 1200 }
    }

    /// All start at once, and each leaves when nothing is left for it.
    pub fn of_sweep(workers: u32) -> Self {
        Self { least: 0, most: workers, threshold: 0, up_delay: 0, down_delay: 0 }
    }

    pub(super) fn read(entry: &Entry, report: &mut Report) -> Self {
        let mut values = [None; FIELDS.len()];
        for field in report.map(entry).iter().filter(|field| !field.node.is_null()) {
            let Some(at) = FIELDS.iter().position(|name| *name == field.key) else {
                report.unknown(field, "pool", &FIELDS);
                continue;
            };
            let range = match FIELDS[at] {
                "workers" | "min_workers" => 0..=MOST_WORKERS,
                "max_workers" => 1..=MOST_WORKERS,
                "queue_length_threshold" => 1..=super::MOST_JOBS,
                _ => 0..=30 * 24 * 3600,
            };
            let number = |text: &str| {
                let (low, high) = (range.start(), range.end());
                let value = text.parse::<u32>().ok().filter(|value| range.contains(value));
                value.ok_or(format!("`{text}` is not a whole number from {low} to {high}"))
            };
            // A wrong value still counts as given, so that it is told of once.
            values[at] = report.parsed(field, number).or(Some(*range.end() * u32::from(at == 2)));
        }
        let [workers, least, most, threshold, up_delay, down_delay] = values;
        let Some(most) = most else {
            if let Some(at) = (1..FIELDS.len()).find(|at| values[*at].is_some()) {
                report.invalid(entry, format!("has `{}`, which needs `max_workers`", FIELDS[at]));
            } else if workers.is_none() {
                report.invalid(entry, "needs `workers` or `max_workers`");
            }
            return Self::fixed(workers.unwrap_or(1));
        };
        let usual = Self::fixed(least.or(workers).unwrap_or(1));
        if usual.least > most {
            report.invalid(entry, format!("keeps {} workers, above `max_workers`", usual.least));
        }
        Self {
            most,
            threshold: threshold.unwrap_or(usual.threshold),
            up_delay: up_delay.unwrap_or(usual.up_delay),
            down_delay: down_delay.unwrap_or(usual.down_delay),
            ..usual
        }
    }
}

/// What a job takes of a worker. All zero means the whole worker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// In thousandths of a card. From one card up, they are whole.
    pub gpus: u32,
    pub cpus: u32,
    /// In MiB.
    pub memory: u64,
}

impl Share {
    pub fn of(wanted: &Resources) -> Self {
        let cpus = wanted.cpus.map_or(0, |cpus| cpus.count);
        let memory = match wanted.memory {
            Some(MemoryRequest::Exactly(memory) | MemoryRequest::AtLeast(memory)) => memory.0,
            Some(MemoryRequest::PerCpu(memory)) => memory.0 * u64::from(cpus.max(1)),
            Some(MemoryRequest::SiteDefault) | None => 0,
        };
        let gpus = wanted.gpu.as_ref().map_or(0, |gpu| gpu.part.unwrap_or(gpu.count * 1000));
        Self { gpus, cpus, memory }
    }

    pub fn is_part_of_card(self) -> bool {
        (1..1000).contains(&self.gpus)
    }

    /// "1x(H100:0.25, 2 CPUs)", with the name of the workers' GPUs. `None` for a whole worker.
    pub fn describe(self, gpu: &str) -> Option<String> {
        let parts = [
            (self.gpus > 0).then(|| format!("{gpu}:{}", f64::from(self.gpus) / 1000.0)),
            (self.cpus > 0).then(|| crate::base::text::count(self.cpus, "CPU")),
            (self.memory > 0).then(|| Memory(self.memory).to_string()),
        ];
        let parts = crate::base::text::list(parts.into_iter().flatten());
        (!parts.is_empty()).then(|| format!("1x({parts})"))
    }
}

impl Resources {
    /// Makes what one job asks for into a worker for all the jobs that fit on its card.
    pub fn fill_card(&mut self) {
        let Some(jobs) = self.gpu.as_ref().and_then(|gpu| Some(1000 / gpu.part?)) else { return };
        self.cpus.iter_mut().for_each(|cpus| cpus.count *= jobs);
        if let Some(MemoryRequest::Exactly(memory) | MemoryRequest::AtLeast(memory)) =
            &mut self.memory
        {
            memory.0 *= u64::from(jobs);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::task::parse;

    #[test]
    fn sizes_have_skypilots_defaults_and_rules() {
        for (fields, expected) in [
            ("workers: 3", "3 3 1 300 1200"),
            ("workers: 0", "0 0 1 300 1200"),
            ("max_workers: 4", "1 4 1 300 1200"),
            ("workers: 2, max_workers: 4, queue_length_threshold: 5", "2 4 5 300 1200"),
            ("min_workers: 0, max_workers: 4, upscale_delay_seconds: 0", "0 4 1 0 1200"),
            ("", "needs `workers` or `max_workers`"),
            ("workers: 1, min_workers: 1", "`min_workers`, which needs `max_workers`"),
            ("workers: 1, downscale_delay_seconds: 1", "which needs `max_workers`"),
            ("min_workers: 3, max_workers: 2", "keeps 3 workers, above `max_workers`"),
            ("workers: -1", "from 0 to 1000"),
            ("max_workers: 2, queue_length_threshold: 0", "from 1 to"),
            ("worker: 1", "workers"),
        ] {
            let said = match parse("t", &format!("pool: {{{fields}}}")) {
                Ok(file) => {
                    let PoolSize { least, most, threshold, up_delay, down_delay } =
                        file.tasks[0].pool.unwrap();
                    format!("{least} {most} {threshold} {up_delay} {down_delay}")
                }
                Err(error) => format!("{error:?}"),
            };
            assert!(said.contains(expected), "{fields}: {said}");
        }
    }

    #[test]
    fn a_part_of_a_card_brings_a_worker_for_all_its_parts() {
        let text = "resources: {accelerators: 'H100:0.3', cpus: 2, memory: 4}";
        let mut wanted = parse("t", text).unwrap().tasks[0].alternatives[0].clone();
        assert_eq!(Share::of(&wanted).describe("H100").unwrap(), "1x(H100:0.3, 2 CPUs, 4 GiB)");
        wanted.fill_card();
        assert_eq!(Share::of(&wanted), Share { gpus: 300, cpus: 6, memory: 12 << 10 });
        assert_eq!(wanted.gpu.unwrap().count, 1);
    }
}
