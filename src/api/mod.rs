//! What the CLI and the daemon say to each other.
//!
//! Each request is a POST on the Unix socket, answered by one JSON `Event` per line and ending in
//! `Done`. Both ends are the same program, so this is private; the `views` are what `-o json`
//! prints, and those are promised, as are the routes of `v1`.

mod allocations;
mod client;
mod managed;
pub mod outcome;
mod sites;
mod task;
pub mod v1;
pub mod views;

pub use allocations::*;
pub use client::{Client, Listener};
pub use managed::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use sites::*;
pub use task::*;

use self::views::{AllocationView, DaemonView, JobView, SiteGpus};
use crate::base::caller::Origin;
use crate::base::error::Result;
use crate::model::state::PortForward;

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
    "/forward": Forward => Vec<PortForward>,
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
