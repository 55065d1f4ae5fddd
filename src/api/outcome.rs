//! SkyPilot's exit codes for how jobs stand.

use super::views::{JobState, JobView, ManagedState, ManagedView};

pub const FAILED: u8 = 100;
const UNFINISHED: u8 = 101;
const CANCELLED: u8 = 103;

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

/// The task that speaks for a job: one that is still going, or else the first that went wrong.
pub fn deciding(tasks: &[ManagedView]) -> &ManagedView {
    let counted = || {
        tasks.iter().filter(|task| task.is_primary || tasks.iter().all(|other| !other.is_primary))
    };
    let going = tasks.iter().find(|task| !task.status.is_final());
    let wrong = counted()
        .find(|task| task.status.is_failed())
        .or(counted().find(|task| task.status == ManagedState::Cancelled));
    going.or(wrong).or(counted().next_back()).unwrap_or(&tasks[0])
}

/// The code of the worst.
pub fn of_managed(states: &[ManagedState]) -> u8 {
    match () {
        () if states.iter().any(|state| !state.is_final()) => UNFINISHED,
        () if states.iter().any(|state| state.is_failed()) => FAILED,
        () if states.contains(&ManagedState::Cancelled) => CANCELLED,
        () => 0,
    }
}
