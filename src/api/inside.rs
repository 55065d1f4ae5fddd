//! Requests that enter a job or a login node, or forward a job's ports.

use std::num::NonZeroU16;

use super::Which;

requests! {
    /// Adds or removes forwards to a job's ports, and lists its forwards. With no job, it lists all.
    #[derive(Default)]
    pub struct JobsForward {
        /// A managed job. A name means its newest launch.
        pub job: Option<Which>,
        /// Or any Slurm job of the user's, as `SITE:SLURM_ID`.
        pub slurm_job: Option<String>,
        /// By number or name. Without it, a forward leads to the task that runs at the time.
        pub task: Option<String>,
        /// Counted from 0.
        #[serde(default)] pub node: u32,
        /// Each is the local port or null, and the node's.
        #[serde(default)] pub ports: Vec<(Option<NonZeroU16>, NonZeroU16)>,
        #[serde(default)] pub remove: bool,
    }

    /// Gets ready for a session in a job. The reply is a ticket for the gateway.
    pub struct JobsAttach {
        pub job: Option<Which>,
        pub slurm_job: Option<String>,
        pub task: Option<String>,
        pub node: u32,
        /// Outside the job's container and variables.
        pub host: bool,
        /// Shell text. Without it, a shell.
        pub command: Option<String>,
    }

    /// The same on a login node.
    pub struct SiteAttach {
        pub site: String,
        pub command: Option<String>,
    }
}

replies! {
    pub struct JobForwardView {
        /// A managed job's id, or `SITE:SLURM_ID`.
        pub job: String,
        pub task_id: Option<u32>,
        pub node: u32,
        pub local: u16,
        pub remote: u16,
    }
}
