//! Requests about managed jobs.

use serde::{Deserialize, Serialize};

use super::TaskRequest;
use crate::model::filter::RunFilter;
use crate::model::task::{Assignment, Member, Sweep};

#[derive(Serialize, Deserialize)]
pub struct JobsLaunch {
    pub task: TaskRequest,
    pub sweep: Sweep,
    pub at_once: Option<u32>,
    pub yes: bool,
    pub dry_run: bool,
    pub retry: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobsLaunched {
    pub first: u32,
    pub last: u32,
}

#[derive(Serialize, Deserialize)]
pub struct JobLogs {
    pub filter: RunFilter,
    pub task: Option<String>,
    pub follow: bool,
    pub tail: Option<u32>,
    pub color: bool,
}

#[derive(Serialize, Deserialize)]
pub struct WaitJobs(pub RunFilter);

#[derive(Serialize, Deserialize)]
pub struct CancelJobs {
    pub filter: RunFilter,
    /// Only this task of each job, by number or name.
    pub task: Option<String>,
    pub yes: bool,
}

#[derive(Serialize, Deserialize)]
pub struct RetryJobs {
    pub filter: RunFilter,
    pub with_cancelled: bool,
    /// New values, and the secrets, which are not kept: those of all jobs, and each env file's.
    pub variables: Vec<Assignment>,
    pub files: Vec<Member>,
    pub yes: bool,
}

#[derive(Serialize, Deserialize)]
pub struct GatherJobs {
    pub filter: RunFilter,
    /// Below each job's workdir. `None` fetches the logs.
    pub remote: Option<String>,
    pub local: String,
}

#[derive(Serialize, Deserialize)]
pub struct JobsQueue {
    pub filter: RunFilter,
    /// List a sweep's jobs one by one.
    pub open_sweeps: bool,
    pub refresh: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobsListing {
    /// An array of `ManagedRow`. It is written row by row, since there may be 100,000.
    pub jobs: Box<serde_json::value::RawValue>,
    /// Jobs that only the daemon has so far.
    pub held_back: u32,
}
