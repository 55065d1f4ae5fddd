//! What passes between the daemon and a pool's workers, all through shared storage.
//!
//! An *entry* of the queue is the name of an empty file. It stands for COUNT members of a batch, from the index FIRST:
//!
//! ```text
//! ORDER.LAUNCH.TAG.FIRST.COUNT.TURN.GPUS.CPUS.MEMORY.RESTARTS.ERRORS.SLOTS.STARTED.LOSSES
//! ```
//!
//! The daemon posts turn 0. A worker posts the next turn of one member that was interrupted, with the ORDER 0 and
//! the member's counts. A *journal* has a line for each change: `job`, and then the name of a state file.

use std::fmt;

use super::state_file::{RunKey, StateFile, run_name};
use crate::model::name::is_name;
use crate::model::state::{ManagedState, Reason};
use crate::model::task::Share;

/// Above that of any line that a worker writes.
const LAST_SERIAL: u32 = 4_000_000_000;

/// `order` is when it was posted, and its first job.
pub fn entry(order: (i64, u32), launch: &str, tag: &str, count: usize, share: Share) -> String {
    let ((at, job), Share { gpus, cpus, memory }) = (order, share);
    format!("{at:011}{job:010}.{launch}.{tag}.0.{count}.0.{gpus}.{cpus}.{memory}.0.0.0.0.0")
}

/// A glob for the entries of every turn of a batch.
pub fn entries_of(launch: &str, tag: &str) -> String {
    format!("*.{launch}.{tag}.*")
}

/// Words for the end of a batch's file `cancelled`. The member does not start, and with `end` it is stopped if it has.
/// A word counts only between two spaces, so that one which a full disk has cut short is never another member's.
pub fn cancellation(index: u32, end: bool) -> String {
    if end { format!("- {index} k{index} ") } else { format!("- {index} ") }
}

pub fn journal(text: &str) -> impl Iterator<Item = (RunKey, StateFile)> {
    // A full disk may have cut the line before it short.
    text.lines().filter_map(|line| StateFile::parse(line.rsplit_once("job ")?.1))
}

/// The line for an end that the daemon has decided, by which other computers learn of it.
pub fn closing_line(
    key: RunKey,
    (state, reason): (ManagedState, Reason),
    recoveries: u32,
    (started, ended): (i64, i64),
) -> String {
    let reason = serde_json::json!(reason);
    format!(
        "job {}.{LAST_SERIAL}.{state}.{recoveries}.0.0.0.{started}.{ended}.-.{}\n",
        run_name(key),
        reason.as_str().unwrap_or("-")
    )
}

/// One start of a worker, which names its journals: `WORKER.ATTEMPT.REQUEUES.SLURM_ID.NODE`.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Seat {
    pub worker: u32,
    pub attempt: u32,
    pub requeues: u32,
    pub slurm_id: String,
    pub node: String,
}

impl Seat {
    pub fn parse(name: &str) -> Option<Self> {
        let [worker, attempt, requeues, slurm_id, node] =
            name.splitn(5, '.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let is_plain = slurm_id.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_')
            && is_name(&format!("n{node}"));
        is_plain.then_some(Self {
            worker: worker.parse().ok()?,
            attempt: attempt.parse().ok()?,
            requeues: requeues.parse().ok()?,
            slurm_id: slurm_id.into(),
            node: node.into(),
        })
    }
}

/// The file `size` beside the workers' batch script, with a line for each field. It names workers by their numbers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SizeFile {
    /// The seconds after which an idle worker leaves, unless it is kept.
    pub idle: u32,
    pub kept: Vec<u32>,
    /// Any other finishes what it runs, and leaves.
    pub allowed: Vec<u32>,
}

impl SizeFile {
    pub fn parse(text: &str) -> Option<Self> {
        let numbers = |line: &str| -> Option<Vec<u32>> {
            line.split_whitespace().map(|word| word.parse().ok()).collect()
        };
        let [idle, kept, allowed] = text.lines().collect::<Vec<_>>()[..] else { return None };
        Some(Self { idle: idle.parse().ok()?, kept: numbers(kept)?, allowed: numbers(allowed)? })
    }
}

impl fmt::Display for SizeFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |all: &[u32]| Vec::from_iter(all.iter().map(u32::to_string)).join(" ");
        write!(f, "{}\n{}\n{}\n", self.idle, words(&self.kept), words(&self.allowed))
    }
}
