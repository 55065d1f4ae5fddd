//! Requests about allocations and their jobs.

use std::num::NonZeroU16;

use super::TaskRequest;
use super::views::JobView;
use crate::base::error::{Error, Result};
use crate::model::autostop::{AutostopFlags, WaitFor};
use crate::model::task::{Assignment, Selection};

requests! {
    /// Gets nodes for a name, unless it has them, and submits a task there. The result is null after a dry run.
    #[derive(Clone)]
    pub struct Launch {
        pub task: TaskRequest,
        pub name: Option<String>,
        #[serde(default)] pub dryrun: bool,
        #[serde(default)] pub no_setup: bool,
        /// Keep trying until some site starts it.
        #[serde(default)] pub retry_until_up: bool,
        /// The autostop. 0 is one minute, and a negative number is never.
        pub idle_minutes: Option<i32>,
        /// The autostop also frees the name.
        #[serde(default)] pub down: bool,
        pub wait_for: Option<WaitFor>,
        #[serde(default)] pub until: Until,
        /// Queue on every site that fits, and keep the first to get nodes.
        #[serde(default)] pub race: bool,
        /// An address or a webhook's URL, to be told of a start after a long wait and of the end; or `none`.
        pub notify: Option<String>,
    }

    /// When a launch answers.
    #[derive(Clone, Copy, Default, PartialEq)]
    #[serde(rename_all = "snake_case")]
    pub enum Until {
        /// Its nodes take jobs.
        #[default]
        Up,
        /// It will not go to another place any more.
        Placed,
        /// It is up, or Slurm has said why it waits, or ten seconds have passed.
        Explained,
        /// Slurm has it.
        Submitted,
    }

    /// Asks for a stopped allocation's nodes again. The job, if any, repeats its setup.
    pub struct Start {
        pub name: String,
        pub idle_minutes: Option<i32>,
        #[serde(default)] pub down: bool,
        pub wait_for: Option<WaitFor>,
        /// For the secrets, which are not kept.
        #[serde(default)] pub variables: Vec<Assignment>,
        /// A new time limit, such as `12h`.
        pub time: Option<String>,
    }

    /// Gives the nodes back, and frees the name. Takes `name`, `names` or `all`.
    #[derive(Default)]
    pub struct Down {
        pub name: Option<String>,
        /// Names or globs.
        #[serde(default)] pub names: Vec<String>,
        #[serde(default)] pub all: bool,
        /// Only those on the sandbox.
        #[serde(default)] pub sandbox: bool,
        /// Keep the name, for `start`.
        #[serde(default)] pub stop: bool,
        /// Forget an allocation even if Slurm cannot be heard.
        #[serde(default)] pub purge: bool,
    }

    /// Sets when allocations end themselves. Takes `names` or `all`.
    pub struct SetAutostop {
        #[serde(default)] pub names: Vec<String>,
        #[serde(default)] pub all: bool,
        /// 0 is one minute, and a negative number is never.
        pub idle_minutes: i32,
        #[serde(default)] pub down: bool,
        pub wait_for: Option<WaitFor>,
    }

    /// Submits a task to an allocation. It has no `job_id` if it only had files to send.
    pub struct Exec {
        pub task: TaskRequest,
        pub name: String,
        #[serde(default)] pub ranks: Selection,
        pub cwd: Option<String>,
        /// Let the other ranks finish when one fails.
        #[serde(default)] pub keep_going: bool,
        /// First send what `sync` would.
        #[serde(default)] pub sync: bool,
    }

    /// Ends jobs. Takes `job_ids`, `all` or `newest`.
    pub struct Cancel {
        /// A name or a glob.
        pub name: String,
        #[serde(default)] pub job_ids: Vec<u32>,
        #[serde(default)] pub all: bool,
        /// The newest that is running.
        #[serde(default)] pub newest: bool,
    }

    /// Sends a job's output as `log` lines.
    pub struct Logs {
        pub name: String,
        /// The latest if absent.
        pub job_id: Option<u32>,
        #[serde(default)] pub follow: bool,
        /// Start at each rank's last so many lines; 0 is all.
        #[serde(default)] pub tail: u32,
        #[serde(default)] pub color: bool,
        /// Only this rank, with no labels.
        pub rank: Option<u32>,
    }

    /// Forwards a port of the first node, from a free local one.
    pub struct Forward {
        pub name: String,
        pub port: NonZeroU16,
    }

    /// Adds or removes forwards, and lists them all.
    pub struct Forwards {
        pub name: String,
        /// Each is the local port or null, and the node's.
        #[serde(default)] pub ports: Vec<(Option<NonZeroU16>, NonZeroU16)>,
        #[serde(default)] pub ranks: Selection,
        #[serde(default)] pub remove: bool,
    }

    /// Sends the local files that have changed. The result is null, but for a dry run.
    pub struct Push {
        pub name: String,
        /// In place of the one that was sent last.
        pub workdir: Option<String>,
        /// Go on until the connection is closed.
        #[serde(default)] pub watch: bool,
        /// Also remove the files that were sent, are unchanged there, and are gone here.
        #[serde(default)] pub delete: bool,
        #[serde(default)] pub dryrun: bool,
    }

    /// Fetches a path, as jobs see it, into a local directory.
    pub struct Gather {
        pub name: String,
        pub remote: String,
        pub local: String,
        #[serde(default)] pub watch: bool,
    }

    /// Sends the output of an allocation's hooks as `log` lines.
    pub struct HookLogs {
        pub name: String,
        /// The last that fired, if left out.
        pub event: Option<crate::model::task::HookEvent>,
    }

    /// Copies a job's logs into `~/sky_logs`, and gives their path.
    pub struct GatherLogs {
        pub name: String,
        pub job_id: Option<u32>,
    }

    /// Lists allocations.
    pub struct Status {
        #[serde(default)] pub names: Vec<String>,
        /// Also search the sites for work that this computer does not know.
        #[serde(default)] pub refresh: bool,
    }

    /// Waits until an allocation's nodes take jobs.
    pub struct Ready {
        pub name: String,
    }

    /// The allocations' names, without asking any cluster.
    pub struct Names {}

    /// Each allocation's jobs, newest first.
    pub struct Queue {
        #[serde(default)] pub names: Vec<String>,
        /// For each allocation.
        pub limit: Option<usize>,
    }

    /// One job, or the latest.
    pub struct Job {
        pub name: String,
        pub job_id: Option<u32>,
    }

    /// Waits until an allocation's jobs have ended.
    pub struct Wait {
        pub name: String,
        /// With none, the latest and all that have not ended.
        #[serde(default)] pub job_ids: Vec<u32>,
        /// Answer after so many seconds at the latest. The `code` is then 101, and the jobs go on.
        pub timeout: Option<u32>,
    }

    /// Prepares a terminal for `tow shell` or `tow exec --tty`.
    pub struct Attach {
        pub name: String,
        /// With no `run`, the session is a shell.
        pub task: TaskRequest,
        pub ranks: Selection,
        pub cwd: Option<String>,
        pub sync: bool,
    }

    /// Gets ready for an ssh that was given `host`.
    pub struct Connect {
        pub name: String,
        pub host: String,
    }
}

replies! {
    pub struct Submitted {
        pub name: String,
        pub job_id: Option<u32>,
    }

    /// How a job stood when its log ended.
    pub struct Logged {
        pub status: String,
        /// What `tow logs` would exit with.
        pub code: u8,
        pub job: JobView,
    }

    pub struct Waited {
        /// What `tow wait` would exit with.
        pub code: u8,
        pub jobs: Vec<JobView>,
    }

    /// What a sync would do to one file.
    pub struct FileChange {
        pub action: FileAction,
        /// As a file mount's destination is written: below the workdir, unless it starts with `~/` or `/`.
        pub path: String,
    }

    #[derive(Clone, Copy, PartialEq)]
    #[serde(rename_all = "snake_case")]
    pub enum FileAction {
        Add,
        Update,
        /// The cluster has another version, such as a job's, which is set aside.
        Replace,
        Delete,
        /// It is gone here, and stays there because a job has changed it.
        Keep,
    }

    pub struct Attached {
        pub node: u32,
        /// The command to give ssh. It stands for the session, whose variables may be secret.
        pub ticket: String,
    }
}

/// A list that came out empty must not mean all, so exactly one of the ways to choose must be taken.
pub fn exactly_one(what: &str, ways: &[bool]) -> Result<()> {
    if ways.iter().filter(|taken| **taken).count() != 1 {
        return Err(Error::usage(format!("it is not clear which {what}"))
            .hint("either name some, or ask for all"));
    }
    Ok(())
}

/// SkyPilot's number for an autostop, in minutes; 0 is never.
pub fn minutes_of(idle_minutes: i32) -> u32 {
    u32::try_from(idle_minutes).map_or(0, |minutes| minutes.max(1))
}

/// What a request's three fields say of the autostop.
pub fn autostop(idle_minutes: Option<i32>, down: bool, wait_for: Option<WaitFor>) -> AutostopFlags {
    AutostopFlags { minutes: idle_minutes.map(minutes_of), down, wait_for }
}

impl Launch {
    pub fn autostop(&self) -> AutostopFlags {
        autostop(self.idle_minutes, self.down, self.wait_for)
    }
}
