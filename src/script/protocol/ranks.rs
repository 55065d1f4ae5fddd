//! What a managed job's file `ranks` says of its workers. Beside a line for each rank, it gets one whenever they are up on new nodes:
//!
//! ```text
//! workers SLURM_ID RESTARTS SCRATCH_DIRECTORY
//! ```
//!
//! That of a job in an allocation starts with the line `places NODE:GPU_POSITIONS...`.

use std::collections::HashMap;

#[derive(Debug, PartialEq, Eq)]
pub enum Workers<'a> {
    /// With the job's directory on each node's own disk.
    Up(&'a str),
    NotYet,
    /// Ranks have started with no such line, as they do in an older batch script.
    Unannounced,
}

pub fn workers<'a>(ranks: &'a str, slurm_id: &str, restarts: u32) -> Workers<'a> {
    let start = format!("workers {slurm_id} {restarts} ");
    let is_scratch = |path: &&str| path.starts_with('/') && !path.contains(char::is_control);
    match ranks.lines().rev().find_map(|line| line.strip_prefix(&start)).filter(is_scratch) {
        Some(scratch) => Workers::Up(scratch),
        None if ranks.is_empty() || ranks.lines().any(|line| line.starts_with("workers ")) => {
            Workers::NotYet
        }
        None => Workers::Unannounced,
    }
}

/// The script's process in a rank's latest run, from a line `run-RANK PID ADDRESS`. It may have ended.
pub fn pid(ranks: &str, rank: u32) -> Option<u32> {
    let start = format!("run-{rank} ");
    ranks.lines().rev().find_map(|line| line.strip_prefix(&start))?.split(' ').next()?.parse().ok()
}

/// By the index of each node that the job has: the positions of its GPUs there, or none if it names none.
pub fn places(ranks: &str) -> HashMap<u32, Vec<usize>> {
    let line = ranks.lines().find_map(|line| line.strip_prefix("places ")).unwrap_or_default();
    let place = |word: &str| {
        let (node, positions) = word.split_once(':')?;
        Some((node.parse().ok()?, positions.split(',').filter_map(|at| at.parse().ok()).collect()))
    };
    line.split(' ').filter_map(place).collect()
}

#[test]
fn only_the_workers_of_this_start_count() {
    let ranks = "workers 7_1 0 /tmp/a\nrun-0 5 10.0.0.1\nworkers 7_1 1 /tmp/b c\n";
    assert_eq!(workers(ranks, "7_1", 1), Workers::Up("/tmp/b c"));
    assert_eq!(workers(ranks, "7_1", 2), Workers::NotYet);
    assert_eq!([pid(ranks, 0), pid(ranks, 1)], [Some(5), None]);
    assert_eq!(workers("", "7", 0), Workers::NotYet);
    assert_eq!(workers("run-0 5 10.0.0.1\n", "7", 0), Workers::Unannounced);
}
