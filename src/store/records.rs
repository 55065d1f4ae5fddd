//! What is stored, as JSON. A field may be added with a default; none may change its meaning.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::settings::HostMount;
use crate::plan::Placement;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocationRecord {
    /// The name and a random suffix; also the last part of `dir`.
    pub id: String,
    pub name: String,
    pub sites_file: PathBuf,
    pub dir: String,
    /// Counts the Slurm jobs that have served this directory.
    pub hold: u32,
    pub placement: Placement,
    /// The task's volumes by container path, which are fixed while the nodes are held.
    pub volumes: BTreeMap<String, HostMount>,
    pub real_home: bool,
    /// What sbatch was given.
    #[serde(default)]
    pub arguments: Vec<String>,
    pub user: String,
    pub launched_at: i64,
    /// When to stop waiting in the queue.
    pub give_up_at: Option<i64>,
    pub slurm_id: Option<String>,
    pub phase: Phase,
    pub nodes: Vec<String>,
    pub addresses: Vec<String>,
    /// The user has asked for the nodes to be given back.
    pub released: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Phase {
    /// Stored before sbatch runs. The job may or may not exist.
    Submitting,
    Queued {
        reason: String,
        expected_start: Option<i64>,
    },
    /// Slurm has given the nodes. `ready` follows once the runner takes jobs.
    Running {
        head: String,
        ends_at: Option<i64>,
        ready: bool,
    },
    Ended {
        why: String,
        details: Vec<String>,
    },
}

impl AllocationRecord {
    /// The Slurm job's name, by which it can always be found again.
    pub fn tag(&self) -> String {
        format!("{}-{}", self.id, self.hold)
    }

    pub fn hold_dir(&self, hold: u32) -> String {
        format!("{}/hold-{hold}", self.dir)
    }

    pub fn workdir(&self) -> String {
        format!("{}/home/sky_workdir", self.dir)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. })
    }

    /// Whether the name is free for a fresh directory.
    pub fn is_done(&self) -> bool {
        self.released && self.has_ended()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: u32,
    pub hold: u32,
    pub name: Option<String>,
    pub user: String,
    pub nodes: u32,
    /// Per node; 0 if the job names none.
    pub gpus: u32,
    pub git_commit: Option<String>,
    pub state: JobState,
    pub submitted_at: i64,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
    pub exit_code: Option<i32>,
    pub failed_rank: Option<u32>,
    pub cancel_requested: bool,
}

/// SkyPilot's states, in the order that a job passes through them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
