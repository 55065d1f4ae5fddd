//! Requests about pools, and what their listing shows.

use super::TaskRequest;

requests! {
    /// Makes or updates a pool, and gives its name. Takes `task`, or `name` and `workers`.
    pub struct PoolApply {
        /// A task with `pool`, which describes one worker.
        pub task: Option<TaskRequest>,
        pub name: Option<String>,
        /// Resize it to so many.
        pub workers: Option<u32>,
        #[serde(default)] pub mode: PoolMode,
        #[serde(default)] pub dryrun: bool,
    }

    /// How an update replaces the workers.
    #[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
    #[serde(rename_all = "snake_case")]
    #[value(rename_all = "snake_case")]
    pub enum PoolMode {
        /// Each old worker leaves when its running jobs have ended
        #[default]
        Rolling,
        /// The old ones take jobs until a new one is ready
        BlueGreen,
    }

    /// Lists pools by names or globs, or with none, all that have not ended.
    pub struct PoolStatus {
        #[serde(default)] pub names: Vec<String>,
        /// Ask their sites first.
        #[serde(default)] pub refresh: bool,
    }

    /// Sends a worker's output. With `local`, it fetches the logs instead, and gives their path.
    pub struct PoolLogs {
        pub name: String,
        #[serde(default)] pub workers: Vec<u32>,
        #[serde(default)] pub follow: bool,
        #[serde(default)] pub tail: u32,
        #[serde(default)] pub color: bool,
        pub local: Option<String>,
    }

    /// Ends pools, and fails their jobs. Takes `names`, which may be globs, or `all`.
    pub struct PoolDown {
        #[serde(default)] pub names: Vec<String>,
        #[serde(default)] pub all: bool,
        /// Succeed even if a site does not answer.
        #[serde(default)] pub purge: bool,
    }
}

replies! {
    pub struct PoolView {
        pub name: String,
        pub version: u32,
        pub status: PoolState,
        pub created_at: i64,
        pub min_workers: u32,
        pub max_workers: u32,
        pub pending_jobs: u32,
        pub running_jobs: u32,
        /// Those that have not ended, and those that have failed.
        pub workers: Vec<WorkerView>,
    }

    pub struct WorkerView {
        pub worker_id: u32,
        pub version: u32,
        pub status: WorkerState,
        /// Why it waits or failed, in words.
        pub details: Option<String>,
        /// The managed jobs that it runs.
        pub job_ids: Vec<u32>,
        pub resources: String,
        /// The site.
        pub region: String,
        /// The partition.
        pub zone: String,
        pub slurm_job_id: Option<String>,
        pub node_name: Option<String>,
        /// When it was first ready.
        pub start_at: Option<i64>,
        pub recovery_count: u32,
    }

    #[derive(Clone, Copy, PartialEq, Eq)]
    #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
    pub enum PoolState {
        ReplicaInit,
        Ready,
        NoReplica,
        Failed,
        ShuttingDown,
    }

    #[derive(Clone, Copy, PartialEq, Eq)]
    #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
    pub enum WorkerState {
        Pending,
        Provisioning,
        Starting,
        Ready,
        ShuttingDown,
        Preempted,
        Failed,
    }
}

impl std::fmt::Display for PoolState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl std::fmt::Display for WorkerState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}
