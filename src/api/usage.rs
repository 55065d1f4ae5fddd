//! What work uses of its nodes: now, over one job's life, and in all.

use crate::model::usage::{Reading, Request, Used};

requests! {
    /// The newest reading of all running work.
    #[derive(Default)]
    #[serde(default)]
    pub struct Top {
        /// Globs for its names or ids; all if empty.
        pub names: Vec<String>,
    }

    /// The readings of one allocation (`name`), a job in that (also `job_id`), a managed job (`job`), or a pool's
    /// worker (`pool` and `worker_id`).
    #[derive(Default)]
    #[serde(default)]
    pub struct Metrics {
        pub name: Option<String>,
        pub job_id: Option<u32>,
        pub job: Option<u32>,
        /// Its number or name; the last that has begun if left out.
        pub task: Option<String>,
        pub pool: Option<String>,
        pub worker_id: Option<u32>,
    }

    /// Samples the Python processes of an allocation's running jobs with py-spy. The reply is the path of one trace of them all.
    pub struct Profile {
        pub name: String,
        /// Only this job.
        pub job_id: Option<u32>,
        pub seconds: u32,
        /// Where the trace goes; a new name in the current directory if left out.
        pub file: Option<String>,
    }

    /// GPU-hours by site, model and name.
    pub struct Usage {
        /// How many seconds back to count.
        pub since: u32,
    }
}

replies! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum WorkKind {
        Allocation,
        /// A managed one.
        Job,
        /// One of a pool's.
        Worker,
    }

    pub struct Activity {
        pub kind: WorkKind,
        /// An allocation's name; a job's id, with `.TASK` if it has several; or `POOL/WORKER`.
        pub id: String,
        pub name: String,
        pub site: String,
        pub gpu: Option<String>,
        pub num_nodes: u32,
        pub requested: Request,
        /// Those that have a current reading.
        pub nodes: Vec<Reading>,
        /// Why some have none.
        pub details: Option<String>,
    }

    pub struct MetricsView {
        pub requested: Request,
        /// For each node, oldest first. A long record has fewer of its older ones.
        pub nodes: Vec<Vec<Reading>>,
        pub used: Option<Used>,
        /// Other jobs may have run on its nodes, and their use counts too.
        pub is_shared: bool,
    }

    #[derive(Default)]
    pub struct UsageRow {
        pub site: String,
        pub gpu: String,
        pub name: String,
        pub gpu_hours: f64,
        /// Below 5% of use. Null if none was measured.
        pub idle_gpu_hours: Option<f64>,
        /// Those whose use was not measured, and which may have been idle too.
        pub unknown_gpu_hours: f64,
    }
}
