//! What listings show. With `-o json` these are printed as they are, so a field may be added,
//! but never removed or changed.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::state::{JobState, ManagedState, PortForward, Reason};

replies! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
    pub enum AllocationStatus {
        Init,
        Up,
        Stopped,
    }

    pub struct AllocationView {
        pub name: String,
        pub status: AllocationStatus,
        pub launched_at: i64,
        /// Idle minutes before it ends itself; -1 is never.
        pub autostop: i64,
        pub to_down: bool,
        pub nodes: u32,
        pub cloud: String,
        /// The site.
        pub region: String,
        /// The partition.
        pub zone: String,
        pub cpus: Option<u32>,
        /// In GiB.
        pub memory: Option<f64>,
        pub accelerators: Option<BTreeMap<String, u32>>,
        pub resources_str: String,
        /// The Slurm job's name.
        pub cluster_name_on_cloud: String,
        pub node_names: Vec<String>,
        pub user_name: String,
        /// Why it is not simply up.
        pub last_event: Option<String>,
        pub slurm_job_id: Option<String>,
        pub head_ip: Option<String>,
        /// The address of each of `node_names`.
        #[serde(default)] pub node_ips: Vec<String>,
        pub image: Option<String>,
        pub workdir: String,
        /// The limit that was asked for, in seconds.
        pub time_limit: Option<u32>,
        pub ends_at: Option<i64>,
        pub idle_since: Option<i64>,
        pub ports: Vec<PortForward>,
        pub meshes: crate::model::task::Meshes,
        /// What to give `ssh`, unless ssh's configuration is left alone.
        pub ssh_host: Option<String>,
        /// Set when the cluster cannot be heard: the rest is then the last that was known.
        pub unconfirmed: Option<String>,
    }

    pub struct JobView {
        pub job_id: u32,
        pub job_name: Option<String>,
        pub username: String,
        pub submitted_at: i64,
        pub start_at: Option<i64>,
        pub end_at: Option<i64>,
        pub resources: String,
        pub status: JobState,
        /// The directory of its logs on the cluster.
        pub log_path: String,
        pub metadata: JobMetadata,
        pub exit_code: Option<i32>,
        /// Set if Slurm, the kernel or the loss of a worker ended it.
        pub end_reason: Option<Reason>,
        /// The first of several ranks to fail.
        pub failed_rank: Option<u32>,
        pub ranks: Vec<RankView>,
        /// Where it waits for `tow debug`.
        #[serde(default)] pub breakpoints: Vec<crate::model::state::Breakpoint>,
    }

    pub struct RankView {
        /// Such as `host=1,gpu=3`, for a job that was given a selection.
        pub point: Option<String>,
        /// Absent until the job ends, and for a rank that was stopped.
        pub exit_code: Option<i32>,
    }

    pub struct JobMetadata {
        pub git_commit: Option<String>,
        /// The workdir had changes, or untracked files.
        #[serde(default)] pub git_dirty: bool,
    }

    /// One task of a managed job.
    pub struct ManagedView {
        pub job_id: u32,
        pub task_id: u32,
        pub job_name: String,
        pub task_name: Option<String>,
        pub task_count: u32,
        /// False for a task that only serves its group's primary ones.
        pub is_primary: bool,
        pub status: ManagedState,
        pub end_reason: Option<Reason>,
        pub exit_code: Option<i32>,
        /// The first of several ranks to fail.
        pub failed_rank: Option<u32>,
        /// Those that it was requeued away from, after a hang, a GPU's fault or repeated failures.
        #[serde(default)] pub avoided_nodes: Vec<String>,
        /// Only in a listing that was asked for it, and once it has been measured.
        #[serde(skip_serializing_if = "Option::is_none")] pub used: Option<crate::model::usage::Used>,
        /// Why it waits or ended, in words.
        pub details: Option<String>,
        pub recovery_count: u32,
        pub resources: String,
        pub cloud: String,
        /// The site.
        pub region: String,
        /// The partition.
        pub zone: String,
        /// In a pool, its worker's.
        pub slurm_job_id: Option<String>,
        /// The pool that it was given to. That of a sweep's own workers is `jobs-` and the sweep's first id.
        pub pool: Option<String>,
        pub worker_id: Option<u32>,
        /// The nodes that it has, or had when it ended.
        #[serde(default)]
        pub node_names: Vec<String>,
        pub submitted_at: i64,
        pub start_at: Option<i64>,
        pub end_at: Option<i64>,
        /// The range of ids of its sweep.
        pub sweep: Option<String>,
        pub label: String,
        pub parameters: indexmap::IndexMap<String, String>,
        pub workdir: String,
        pub log_path: String,
        pub git_commit: Option<String>,
        /// The workdir had changes, or untracked files.
        #[serde(default)] pub git_dirty: bool,
    }

    /// A task, or for a sweep that is not opened, its first job and the sums.
    pub struct ManagedRow {
        #[serde(flatten)]
        pub job: ManagedView,
        pub summary: Option<SweepView>,
        /// Its job has several tasks, each of which waits for the one before.
        #[serde(default)] pub in_pipeline: bool,
    }

    #[derive(Default)]
    pub struct SweepView {
        pub counts: BTreeMap<ManagedState, u32>,
        pub sites: BTreeSet<String>,
        pub recoveries: u32,
        pub end_at: Option<i64>,
    }

    pub struct SiteGpus {
        pub simulated: bool,
        pub gpus: Vec<GpuView>,
        pub partitions: Vec<PartitionGpus>,
    }

    /// One kind of GPU on one site.
    pub struct GpuView {
        pub cloud: String,
        pub instance_type: Option<String>,
        pub accelerator_name: String,
        /// The most on one node; likewise `cpu_count` and `memory`, in GiB.
        pub accelerator_count: u32,
        pub cpu_count: u32,
        pub device_memory: Option<u32>,
        pub memory: Option<f64>,
        pub price: f64,
        pub spot_price: f64,
        /// The partitions, separated by commas.
        pub region: String,
        pub site: String,
        pub free: u32,
        /// Those of the free ones that the account and QOS let the user take now.
        pub usable: u32,
        pub total: u32,
    }

    pub struct PartitionGpus {
        pub name: String,
        pub default: bool,
        pub state: String,
        /// With the limits of the account and QOS.
        pub time_limit: Option<String>,
        /// Why the user may not use it.
        pub closed: Option<String>,
        pub gpus: Vec<GpuView>,
    }

    pub struct DaemonView {
        pub pid: u32,
        pub version: String,
        pub started_at: i64,
        pub socket: String,
        pub database: String,
        pub schema_version: usize,
        pub log: String,
    }
}

impl JobView {
    /// What cut it short, unless that was the job itself or the user.
    pub fn interruption(&self) -> Option<String> {
        self.end_reason.filter(|_| self.status != JobState::Cancelled)?.cutting_short()
    }
}
