//! SkyPilot's exit codes for how jobs stand.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::views::{JobView, ManagedView};
use crate::base::text;
use crate::model::state::{JobState, ManagedState};

pub const FAILED: u8 = 100;
pub const UNFINISHED: u8 = 101;
const CANCELLED: u8 = 103;
/// Failures that a conclusion lists one by one.
const FAILURES_SHOWN: usize = 10;

/// With `own`, a failed job gives the code of its first rank to fail.
pub fn of_job(job: &JobView, own: bool) -> u8 {
    match job.status {
        JobState::Failed if own => {
            job.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(FAILED)
        }
        JobState::Succeeded => 0,
        JobState::Failed | JobState::FailedSetup | JobState::FailedDriver => FAILED,
        JobState::Init | JobState::Pending | JobState::SettingUp | JobState::Running => UNFINISHED,
        JobState::Cancelled => CANCELLED,
    }
}

/// A job that goes on decides; then one that failed; then one that was cancelled.
pub fn of_jobs(jobs: &[JobView]) -> u8 {
    let is_met = |code: &u8| jobs.iter().any(|job| of_job(job, false) == *code);
    [UNFINISHED, FAILED, CANCELLED].into_iter().find(is_met).unwrap_or(0)
}

/// How some managed jobs stand.
#[derive(Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Conclusion {
    pub counts: BTreeMap<ManagedState, u32>,
    /// The deciding task of the first job, and of the first few others that failed.
    examples: Vec<ManagedView>,
}

impl Conclusion {
    /// Counts one job by its tasks.
    pub fn add(&mut self, mut tasks: Vec<ManagedView>) {
        let Some(job) = deciding(&tasks).map(|index| tasks.swap_remove(index)) else { return };
        *self.counts.entry(job.status).or_default() += 1;
        if self.examples.is_empty()
            || (job.status.is_failed() && self.examples.len() <= FAILURES_SHOWN)
        {
            self.examples.push(job);
        }
    }

    pub fn jobs(&self) -> u32 {
        self.counts.values().sum()
    }

    /// A lone job, or the first failures of several.
    pub fn worth_telling(&self) -> impl Iterator<Item = &ManagedView> {
        self.examples
            .iter()
            .filter(|job| self.jobs() == 1 || job.status.is_failed())
            .take(FAILURES_SHOWN)
    }

    /// A state that is not final, or else the worst.
    pub fn state(&self) -> ManagedState {
        let states = || self.counts.keys().copied();
        states()
            .find(|state| !state.is_final())
            .or(states().max())
            .unwrap_or(ManagedState::Succeeded)
    }

    pub fn code(&self) -> u8 {
        match self.state() {
            ManagedState::Succeeded => 0,
            ManagedState::Cancelled => CANCELLED,
            state if state.is_failed() => FAILED,
            _ => UNFINISHED,
        }
    }
}

/// The code for jobs that are in these states.
pub fn of_states(states: impl IntoIterator<Item = ManagedState>) -> u8 {
    let counts = states.into_iter().map(|state| (state, 1)).collect();
    Conclusion { counts, ..Default::default() }.code()
}

/// Which task speaks for a job: one that is still going, a primary one if any is, or else the first that went wrong.
fn deciding(tasks: &[ManagedView]) -> Option<usize> {
    deciding_by(tasks, |task| task.is_primary, |task| task.status)
}

/// The same for tasks in any form.
pub fn deciding_by<T>(
    tasks: &[T],
    is_primary: impl Fn(&T) -> bool,
    status: impl Fn(&T) -> ManagedState,
) -> Option<usize> {
    let counts = |task: &T| is_primary(task) || tasks.iter().all(|other| !is_primary(other));
    let first = |is: &dyn Fn(&T) -> bool| tasks.iter().position(is);
    first(&|task| counts(task) && !status(task).is_final())
        .or(first(&|task| !status(task).is_final()))
        .or(first(&|task| counts(task) && status(task).is_failed()))
        .or(first(&|task| counts(task) && status(task) == ManagedState::Cancelled))
        .or(tasks.iter().rposition(counts))
}

/// "3 running, 196 succeeded, 1 failed".
pub fn summary(counts: &BTreeMap<ManagedState, u32>) -> String {
    text::list(counts.iter().map(|(state, count)| format!("{count} {}", state.in_words())))
}
