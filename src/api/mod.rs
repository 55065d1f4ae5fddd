//! What the CLI and the daemon say to each other.
//!
//! Each request is a POST on the Unix socket, answered by one JSON `Event` per line and ending in
//! `Done`. Both ends are the same program, so this is private; the `views` are what `-o json`
//! prints, and those are promised, as are the routes of `v1`.

mod client;
pub mod outcome;
pub mod v1;
pub mod views;

pub use client::{Client, Listener};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::views::{AllocationView, DaemonView, JobView, SiteGpus};
pub use crate::allocation::{
    Attach, Attached, Cancel, Down, Exec, Forward, Gather, GatherLogs, Launch, Launched, Logs,
    Push, SetAutostop, Start, check_name,
};
use crate::caller::Origin;
pub use crate::check::{Check, Level, Report};
pub use crate::clean::Clean;
use crate::error::Result;
pub use crate::managed::{
    CancelJobs, GatherJobs, JobLogs, JobsLaunch, JobsLaunched, RetryJobs, WaitJobs, summary,
};
pub use crate::place::{Entry, Render, TaskRequest};
pub use crate::store::RunFilter;

/// Carries the client's `Build`. A daemon that is older makes way.
pub const BUILD_HEADER: &str = "tow-build";
pub const MAX_REQUEST_BYTES: usize = 32 << 20;
pub const ANSWER_ROUTE: &str = "/answer";

pub trait Request: Serialize + DeserializeOwned + Send + 'static {
    const ROUTE: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<R> {
    pub origin: Origin,
    pub request: R,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub id: String,
    pub text: String,
}

/// Orders two copies of `tow`: by version, then by when the file was written.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Build(Vec<u64>, u64);

impl Build {
    pub fn own() -> Self {
        let written = std::env::current_exe().and_then(|path| path.metadata()?.modified()).ok();
        let written = written.and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
        Self(
            env!("CARGO_PKG_VERSION").split('.').filter_map(|n| n.parse().ok()).collect(),
            written.unwrap_or_default().as_secs(),
        )
    }
}

#[derive(Serialize, Deserialize)]
pub struct Gpus {
    pub site: Option<String>,
    pub partition: Option<String>,
    /// Count only nodes with at least so many.
    pub per_node: u32,
    pub with_partitions: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub names: Vec<String>,
    pub refresh: bool,
}

/// Waits until an allocation's nodes take jobs.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub name: String,
}

/// The same for ssh, which was given `host`.
#[derive(Serialize, Deserialize)]
pub struct Connect {
    pub name: String,
    pub host: String,
}

/// The allocations' names, without asking any cluster.
#[derive(Serialize, Deserialize)]
pub struct Names;

#[derive(Serialize, Deserialize)]
pub struct Queue {
    pub names: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub id: Option<u32>,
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

#[derive(Serialize, Deserialize)]
pub struct OpenDashboard {
    pub port: Option<u16>,
}

#[derive(Serialize, Deserialize)]
pub struct CloseDashboard;

#[derive(Serialize, Deserialize)]
pub struct Info;

#[derive(Serialize, Deserialize)]
pub struct Stop;

macro_rules! requests {
    ($($route:literal: $request:ty => $reply:ty,)*) => {$(
        impl Request for $request {
            const ROUTE: &'static str = $route;
            type Reply = $reply;
        }
    )*};
}

requests! {
    "/check": Check => Vec<Report>,
    "/gpus": Gpus => Vec<(String, Result<SiteGpus>)>,
    "/render": Render => String,
    "/launch": Launch => Option<Launched>,
    "/ready": Ready => (),
    "/exec": Exec => Option<u32>,
    "/status": Status => Vec<AllocationView>,
    "/queue": Queue => Vec<(String, Vec<JobView>)>,
    "/job": Job => JobView,
    "/logs": Logs => JobView,
    "/cancel": Cancel => (),
    "/down": Down => (),
    "/names": Names => Vec<String>,
    "/connect": Connect => (),
    "/attach": Attach => Attached,
    "/forward": Forward => Vec<views::PortForward>,
    "/push": Push => (),
    "/gather": Gather => (),
    "/gather-logs": GatherLogs => std::path::PathBuf,
    "/autostop": SetAutostop => (),
    "/start": Start => Option<u32>,
    "/jobs/launch": JobsLaunch => Option<JobsLaunched>,
    "/jobs/queue": JobsQueue => JobsListing,
    "/jobs/logs": JobLogs => outcome::Conclusion,
    "/jobs/wait": WaitJobs => outcome::Conclusion,
    "/jobs/cancel": CancelJobs => (),
    "/jobs/retry": RetryJobs => (),
    "/jobs/gather": GatherJobs => std::path::PathBuf,
    "/clean": Clean => (),
    "/dashboard/open": OpenDashboard => String,
    "/dashboard/close": CloseDashboard => (),
    "/info": Info => DaemonView,
    "/stop": Stop => (),
}
