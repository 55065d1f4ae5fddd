//! A node's record of what its Slurm job uses: the file `usage-ATTEMPT-NODE_INDEX`, which `sh/sampler.sh` writes.
//!
//! ```text
//! TIME NODE SECONDS CPU_TICKS MEMORY PEAK GPU... .
//! GPU: USE,MEMORY,TOTAL_MEMORY,PEAK,KNOWN_SECONDS,USE_SECONDS,IDLE_SECONDS    one that is unknown is `-`
//! ```
//!
//! `model::usage::Sample` has their meanings. The dot shows that a line is whole.

use super::journal::is_host;
use crate::base::timing::is_time;
use crate::model::usage::{GpuSample, Record, Sample};

/// More than any total, and little enough to be multiplied and summed.
const LARGEST: u64 = 1 << 42;
const MOST_GPUS: usize = 1024;

/// The attempt and the node's index.
pub fn parse_name(name: &str) -> Option<(u32, u32)> {
    let (attempt, node) = name.strip_prefix("usage-")?.split_once('-')?;
    attempt.parse().ok().zip(node.parse().ok())
}

pub fn parse(text: &str) -> Record {
    Record::new(text.lines().filter_map(sample).collect())
}

fn number(word: &str) -> Option<u64> {
    word.parse().ok().filter(|number| *number < LARGEST)
}

fn sample(line: &str) -> Option<Sample> {
    let words = Vec::from_iter(line.split(' '));
    let [at, node, held, ticks, memory, peak, ref gpus @ .., "."] = words[..] else { return None };
    Some(Sample {
        at: at.parse().ok().filter(|at| is_time(*at))?,
        node: (is_host(node) && gpus.len() <= MOST_GPUS).then(|| node.into())?,
        held: number(held)?,
        ticks: number(ticks)?,
        memory: number(memory)?,
        peak_memory: number(peak)?,
        gpus: gpus.iter().map(|word| gpu(word)).collect::<Option<_>>()?,
    })
}

fn gpu(word: &str) -> Option<GpuSample> {
    let fields = Vec::from_iter(word.split(',').map(number));
    let [_, memory, total_memory, peak, known, busy, idle] = fields[..] else { return None };
    Some(GpuSample {
        memory,
        total_memory,
        peak_memory: peak?,
        known: known?,
        busy: busy?,
        idle: idle?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::usage::{Request, Used};

    /// A busy GPU, an idle one, and one that cannot be read. The second line was cut short by a full disk.
    const RECORD: &str = "\
1100 n1 100 20000 2097152 11534336 90,61440,81920,61440,100,9000,0 0,0,81920,0,100,0,100 -,-,-,0,0,0,0 .
1150 n1 150 300001200 n1 200 1 1 1 .
1200 n1 200 40000 1048576 11534336 50,10240,81920,61440,200,14000,0 0,0,81920,0,200,0,200 -,-,-,0,0,0,0 .
1300 n1 300 45000 3145728 11534336 -,-,-,61440,200,14000,0 0,0,81920,0,300,0,300 -,-,-,0,0,0,0 .
1310 n1 310 46000 31";

    #[test]
    fn a_record_gives_what_was_used_and_never_takes_unknown_for_idle() {
        let (record, asked) =
            (parse(RECORD), Request { gpus: 3, cpus: Some(16), memory: Some(500.0) });
        let used = Used::of(std::slice::from_ref(&record), asked).unwrap();
        assert_eq!(
            used.to_string(),
            "GPUs 28% busy (1 unknown), peak GPU memory 60 of 80 GiB, 1.5 of 16 CPUs, peak memory 11 of 500 GiB"
        );
        assert_eq!(
            used.advice(),
            [
                "1 of 3 GPUs were never seen to do any work; ask for fewer, or start a process for each",
                "--memory 22 is twice its peak or more, and may start sooner"
            ]
        );
        let uses = |at: usize| {
            Vec::from_iter(record.readings()[at].gpus.iter().map(|gpu| gpu.utilization))
        };
        assert_eq!([uses(1), uses(2)], [[Some(50.0), Some(0.0), None], [None, Some(0.0), None]]);
        assert_eq!(
            [1310, 9000].map(|now| record.current(now).map(|own| own.cpus)),
            [Some(0.5), None]
        );
        let after = |since| {
            record.spans().fold([0.0; 3], |[held, known, idle], span| {
                let part = |seconds: u64| seconds as f64 * span.share_after(since);
                [held + part(span.held), known + part(span.known), idle + part(span.idle)]
            })
        };
        assert_eq!([after(0), after(1250)], [[900.0, 500.0, 300.0], [150.0, 50.0, 50.0]]);
    }

    #[test]
    fn a_job_among_others_has_its_own_time_and_gpus() {
        let mut part = parse(RECORD).between(1050, Some(1250));
        part.keep_gpus(&[0]);
        let used = Used::of(&[part], Request { memory: Some(5.0), ..Request::default() }).unwrap();
        assert_eq!(
            used.to_string(),
            "GPUs 50% busy, peak GPU memory 10 of 80 GiB, 2 CPUs, peak memory 1 of 5 GiB"
        );
        assert!(used.advice().is_empty());
        assert_eq!(Used::of(&[parse(RECORD).between(1110, Some(1210))], Request::default()), None);
    }
}
