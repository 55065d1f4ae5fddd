//! The states of jobs, which are both stored and shown.

use serde::{Deserialize, Serialize};

use crate::model::slurm::details::JobDetails;
use crate::model::slurm::job::End;

/// SkyPilot's states, in the order that a job passes through them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum JobState {
    /// Stored before it is sent. It may or may not have arrived.
    #[default]
    Init,
    Pending,
    SettingUp,
    Running,
    Succeeded,
    Failed,
    FailedSetup,
    FailedDriver,
    Cancelled,
}

impl JobState {
    pub fn is_final(self) -> bool {
        self > Self::Running
    }

    pub fn parse(word: &str) -> Option<Self> {
        serde_json::from_value(word.into()).ok()
    }
}

impl std::fmt::Display for JobState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// SkyPilot's states.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ManagedState {
    #[default]
    Pending,
    Starting,
    Running,
    WindingDown,
    Recovering,
    Cancelling,
    Succeeded,
    Cancelled,
    Failed,
    FailedSetup,
    FailedPrechecks,
    FailedNoResource,
    FailedController,
}

impl ManagedState {
    pub fn is_final(self) -> bool {
        self >= Self::Succeeded
    }

    pub fn is_failed(self) -> bool {
        self >= Self::Failed
    }

    /// As a sentence has it, such as "winding down".
    pub fn in_words(self) -> String {
        self.to_string().to_lowercase().replace('_', " ")
    }
}

impl JobDetails {
    /// The nearest state of a managed job. One that is not known is not an end.
    pub fn status(&self) -> ManagedState {
        match (self.state.as_str(), End::named(&self.state)) {
            (_, Some(End::Completed)) => ManagedState::Succeeded,
            (_, Some(End::Cancelled)) => ManagedState::Cancelled,
            (_, Some(_)) => ManagedState::Failed,
            ("RUNNING", _) => ManagedState::Running,
            ("COMPLETING" | "STAGE_OUT", _) => ManagedState::WindingDown,
            _ => ManagedState::Pending,
        }
    }
}

impl std::str::FromStr for ManagedState {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        serde_json::from_value(word.to_uppercase().into()).map_err(|cause| cause.to_string())
    }
}

impl std::fmt::Display for ManagedState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exit,
    Timeout,
    OutOfMemory,
    Preempted,
    NodeFailure,
    Cancelled,
    EarlierTask,
    Dependency,
    PrimaryEnded,
    NoContainer,
    NoFiles,
    NoWorkers,
    NoRequeue,
    BadNode,
    Hang,
    GpuFault,
    IdleGpus,
    NoPool,
    Bucket,
    NotStarted,
    Refused,
    Unknown,
}

impl Reason {
    pub fn parse(word: &str) -> Option<Self> {
        serde_json::from_value(word.into()).ok()
    }

    /// In words, if it is what cut a job in an allocation short.
    pub fn cutting_short(self) -> Option<String> {
        match self {
            Self::Bucket => Some("a bucket's mount or upload failed".into()),
            Self::IdleGpus => Some("a GPU stayed below its utilization_policy".into()),
            Self::NoWorkers => Some("a node's worker was lost".into()),
            reason => reason.interruption().map(|end| end.to_string()),
        }
    }

    /// The same cause, if it lies with Slurm or the kernel.
    pub fn interruption(self) -> Option<End> {
        let ends =
            [End::Timeout, End::OutOfMemory, End::Preempted, End::NodeFailure, End::Cancelled];
        ends.into_iter().find(|end| Self::from(*end) == self)
    }
}

impl From<End> for Reason {
    fn from(end: End) -> Self {
        match end {
            End::Completed => Self::Exit,
            End::Cancelled => Self::Cancelled,
            End::Timeout => Self::Timeout,
            End::Preempted => Self::Preempted,
            End::NodeFailure => Self::NodeFailure,
            End::OutOfMemory => Self::OutOfMemory,
            End::Failed => Self::Unknown,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct PortForward {
    pub local: u16,
    pub remote: u16,
    /// Its index in the allocation.
    pub node: u32,
}

/// A Python thread that waits in pdb.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Breakpoint {
    /// As torchrun, mpirun or srun counts it, or else the job's own rank.
    pub rank: u32,
    /// Its index in the allocation.
    pub node: u32,
    /// The thread's id, which for a main thread is the process's.
    pub pid: u32,
    /// Such as `train.py:12 in step`.
    pub place: String,
}
