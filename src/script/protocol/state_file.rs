//! A managed job's state, which is the name of an empty file:
//!
//! ```text
//! MEMBER.TASK.ATTEMPT.SERIAL.STATE.RECOVERIES.RESTARTS.ERRORS.SLOTS.STARTED.CHANGED.CODE.REASON[.FAILED_RANK.AVOIDED_NODES]
//! ```
//!
//! RESTARTS, ERRORS and SLOTS are counts that the script keeps for itself across a requeue.

use std::collections::HashMap;

use super::MAX_COUNT;
use super::journal::is_host;
use crate::base::timing::is_time;
use crate::model::state::{ManagedState, Reason};

/// What the batch script last said of a run, in the name of a file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StateFile {
    /// Orders those of one attempt.
    pub serial: u32,
    /// `None` if Slurm interrupted it.
    pub state: Option<ManagedState>,
    pub recoveries: u32,
    pub started_at: Option<i64>,
    pub at: i64,
    pub code: Option<i32>,
    pub reason: Option<Reason>,
    pub failed_rank: Option<u32>,
    /// Those that it has had itself requeued away from, the latest first.
    pub avoided: Vec<String>,
}

impl StateFile {
    pub fn parse(name: &str) -> Option<(RunKey, Self)> {
        let [
            member,
            task,
            attempt,
            serial,
            state,
            recoveries,
            _,
            _,
            _,
            started,
            at,
            code,
            reason,
            ref more @ ..,
        ] = name.splitn(15, '.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let state_file = Self {
            serial: serial.parse().ok()?,
            state: state.parse().ok(),
            recoveries: recoveries.parse().ok().filter(|count| *count < MAX_COUNT)?,
            started_at: started.parse().ok().filter(|at| *at > 0 && is_time(*at)),
            at: at.parse().ok().filter(|at| is_time(*at))?,
            code: code.parse().ok(),
            reason: Reason::parse(reason),
            failed_rank: more.first().and_then(|rank| rank.parse().ok()),
            avoided: more.get(1).map_or(Vec::new(), |names| {
                names.split(',').filter(|name| is_host(name)).map(String::from).collect()
            }),
        };
        Some(((member.parse().ok()?, task.parse().ok()?, attempt.parse().ok()?), state_file))
    }

    pub fn is_final(&self) -> bool {
        self.state.is_some_and(ManagedState::is_final)
    }
}

/// A run's member, task and attempt.
pub type RunKey = (u32, u32, u32);

pub type StateFiles = HashMap<RunKey, StateFile>;

/// What scripts know a run by, and its state file's name starts with.
pub fn run_name((member, task, attempt): RunKey) -> String {
    format!("{member}.{task}.{attempt}")
}

pub fn state_files(listing: &str) -> StateFiles {
    let mut all: Vec<_> = listing.lines().filter_map(StateFile::parse).collect();
    all.sort_by_key(|(_, state_file)| state_file.serial);
    all.into_iter().collect()
}
