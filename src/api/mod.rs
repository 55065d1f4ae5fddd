//! The daemon's routes, which the CLI, Python and the dashboard all call. docs/api.md explains them.
//!
//! Each request is a POST on the Unix socket, answered by one JSON `Event` per line. What is below `/v1`
//! is promised, as are the `views` that `-o json` prints: a field may be added, never changed.

/// Declares what is sent to the daemon, in which a misspelt field is an error.
macro_rules! requests {
    ($($request:item)*) => {$(
        #[derive(serde::Serialize, serde::Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[serde(deny_unknown_fields)]
        $request
    )*};
}

/// Declares what comes back.
macro_rules! replies {
    ($($reply:item)*) => {$(
        #[derive(Debug, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        $reply
    )*};
}

mod allocations;
mod client;
mod dashboard;
mod inside;
mod managed;
#[cfg(test)]
mod openapi;
pub mod outcome;
mod pool;
mod sites;
mod slurm;
mod storage;
mod task;
mod usage;
pub mod views;

use std::collections::HashMap;
use std::path::PathBuf;

pub use allocations::*;
pub use client::{Client, Listener};
pub use dashboard::*;
pub use inside::*;
pub use managed::*;
pub use pool::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use sites::*;
pub use slurm::*;
pub use storage::*;
pub use task::*;
pub use usage::*;

use self::views::{AllocationView, DaemonView, JobView};
use crate::model::state::PortForward;

/// Carries the client's `Build`. A daemon that is older makes way.
pub const BUILD_HEADER: &str = "tow-build";
/// Carries the CLI's `Prompts`. Without it, nothing is asked back.
pub const PROMPTS_HEADER: &str = "tow-prompts";
pub const MAX_REQUEST_BYTES: usize = 32 << 20;
pub const ANSWER_ROUTE: &str = "/answer";

pub trait Request: Serialize + DeserializeOwned + Send + 'static {
    const ROUTE: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;
}

requests! {
    /// Whose files, settings and SSH agent a request works with. It may stand beside any request's fields.
    pub struct Origin {
        pub cwd: PathBuf,
        pub env: HashMap<String, String>,
    }

    pub struct Answer {
        pub id: String,
        pub text: String,
    }

    pub struct OpenDashboard {
        pub port: Option<u16>,
    }

    pub struct CloseDashboard {}

    /// The words that a Tab can offer, each with a remark. No site is asked.
    pub struct Complete {
        pub kind: Words,
    }

    #[derive(Clone)]
    pub enum Words {
        Sites,
        /// Sites and their partitions, as `--infra` takes them.
        Infras,
        Gpus,
        /// Those of an allocation.
        Jobs(String),
        ManagedJobs,
    }

    pub struct Info {}

    pub struct Stop {}
}

impl From<Origin> for crate::base::caller::Origin {
    fn from(Origin { cwd, env }: Origin) -> Self {
        let home = env.get("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        Self { cwd, home: home.unwrap_or_default(), env, ..Self::default() }
    }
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

macro_rules! routes {
    ($($route:literal: $request:ty => $reply:ty,)*) => {
        $(impl Request for $request {
            const ROUTE: &'static str = $route;
            type Reply = $reply;
        })*

        #[cfg(test)]
        fn describe_routes(document: &mut openapi::Document) {
            $(document.add::<$request, $reply>($route);)*
        }
    };
}

routes! {
    "/v1/check": Check => Vec<Report>,
    "/v1/gpus": Gpus => Vec<Site>,
    "/v1/parse": Parse => Vec<serde_json::Value>,
    "/v1/render": Render => String,
    "/v1/launch": Launch => Option<Submitted>,
    "/v1/ready": Ready => (),
    "/v1/exec": Exec => Submitted,
    "/v1/status": Status => Vec<AllocationView>,
    "/v1/names": Names => Vec<String>,
    "/v1/queue": Queue => indexmap::IndexMap<String, Vec<JobView>>,
    "/v1/job": Job => JobView,
    "/v1/wait": Wait => Waited,
    "/v1/logs": Logs => Logged,
    "/v1/logs/gather": GatherLogs => PathBuf,
    "/v1/logs/hooks": HookLogs => (),
    "/v1/cancel": Cancel => (),
    "/v1/down": Down => (),
    "/v1/start": Start => Submitted,
    "/v1/autostop": SetAutostop => (),
    "/v1/forward": Forward => Option<PortForward>,
    "/v1/forwards": Forwards => Vec<PortForward>,
    "/v1/sync": Push => Option<Vec<FileChange>>,
    "/v1/gather": Gather => (),
    "/v1/jobs/launch": JobsLaunch => JobsLaunched,
    "/v1/sbatch": Sbatch => JobsLaunched,
    "/v1/jobs/queue": JobsQueue => JobsListing,
    "/v1/jobs/logs": JobsLogs => JobsOutcome,
    "/v1/jobs/wait": JobsWait => JobsOutcome,
    "/v1/jobs/cancel": JobsCancel => (),
    "/v1/jobs/retry": JobsRetry => (),
    "/v1/jobs/gather": JobsGather => PathBuf,
    "/v1/jobs/results": JobsResults => Vec<crate::model::results::Row>,
    "/v1/jobs/status": JobsStatus => JobsOutcome,
    "/v1/jobs/forward": JobsForward => Vec<JobForwardView>,
    "/v1/jobs/pool/apply": PoolApply => String,
    "/v1/jobs/pool/status": PoolStatus => Vec<PoolView>,
    "/v1/jobs/pool/logs": PoolLogs => Option<PathBuf>,
    "/v1/jobs/pool/down": PoolDown => (),
    "/v1/top": Top => Vec<Activity>,
    "/v1/metrics": Metrics => MetricsView,
    "/v1/profile": Profile => PathBuf,
    "/v1/usage": Usage => Vec<UsageRow>,
    "/v1/slurm/queue": SlurmQueue => SlurmListing,
    "/v1/slurm/status": SlurmStatus => Vec<SlurmJobView>,
    "/v1/slurm/logs": SlurmLogs => SlurmJobView,
    "/v1/slurm/cancel": SlurmCancel => (),
    "/v1/storage/ls": StorageList => Vec<StoreView>,
    "/v1/storage/delete": StorageDelete => Vec<StoreView>,
    "/v1/storage/gather": StorageGather => PathBuf,
    "/v1/clean": Clean => Vec<Cleaned>,
    "/connect": Connect => (),
    "/attach": Attach => Attached,
    "/jobs/attach": JobsAttach => String,
    "/site/attach": SiteAttach => String,
    "/dashboard/open": OpenDashboard => String,
    "/dashboard/close": CloseDashboard => (),
    "/dashboard/log": ReadLog => LogView,
    "/dashboard/released": Released => Vec<ReleasedView>,
    "/complete": Complete => Vec<(String, String)>,
    "/info": Info => DaemonView,
    "/stop": Stop => (),
}
