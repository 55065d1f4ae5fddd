//! Requests about allocations and their jobs.

use serde::{Deserialize, Serialize};

use super::TaskRequest;
use crate::model::autostop::{Autostop, AutostopFlags};
use crate::model::task::{Assignment, Selection};

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub name: Option<String>,
    pub task: TaskRequest,
    pub yes: bool,
    pub dry_run: bool,
    pub skip_setup: bool,
    /// Keep trying until some site starts it.
    pub retry: bool,
    pub detached: bool,
    pub autostop: AutostopFlags,
    /// Stay a moment, to learn whether the nodes come at once.
    pub see_start: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Launched {
    pub name: String,
    pub job: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub name: String,
    pub yes: bool,
    pub autostop: AutostopFlags,
    /// For the secrets, which are not kept.
    pub variables: Vec<Assignment>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Down {
    /// Names or globs. Empty means all.
    pub names: Vec<String>,
    pub only_sandbox: bool,
    pub yes: bool,
    /// Keep the name, for `start`.
    pub stop: bool,
    /// Forget an allocation even if Slurm cannot be heard.
    pub purge: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SetAutostop {
    /// Names or globs. Empty means all.
    pub names: Vec<String>,
    pub autostop: Autostop,
}

#[derive(Serialize, Deserialize)]
pub struct Exec {
    pub name: String,
    pub task: TaskRequest,
    pub selection: Selection,
    pub cwd: Option<String>,
    pub keep_going: bool,
    /// First send what `tow sync` would.
    pub sync: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Cancel {
    /// A name or a glob.
    pub name: String,
    /// Empty means the newest running job, or with `all` every unfinished one.
    pub jobs: Vec<u32>,
    pub all: bool,
    pub yes: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Logs {
    pub name: String,
    /// The latest if absent.
    pub job: Option<u32>,
    pub follow: bool,
    /// Start at each node's last so many lines.
    pub tail: Option<u32>,
    pub color: bool,
    /// Only this rank, with no labels.
    pub rank: Option<u32>,
}

/// Prepares a terminal for `tow shell` or `tow exec --tty`.
#[derive(Serialize, Deserialize)]
pub struct Attach {
    pub name: String,
    /// With no `run`, the session is a shell.
    pub task: TaskRequest,
    pub selection: Selection,
    pub cwd: Option<String>,
    /// First send what `tow sync` would.
    pub sync: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Attached {
    pub node: u32,
    /// The command to give ssh. It stands for the session, whose variables may be secret.
    pub ticket: String,
}

#[derive(Serialize, Deserialize)]
pub struct Forward {
    pub name: String,
    /// Each is the local port, if it matters, and the node's.
    pub ports: Vec<(Option<u16>, u16)>,
    pub selection: Selection,
    pub remove: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Push {
    pub name: String,
    pub workdir: Option<String>,
    pub watch: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Gather {
    pub name: String,
    pub remote: String,
    pub local: String,
    pub watch: bool,
}

#[derive(Serialize, Deserialize)]
pub struct GatherLogs {
    pub name: String,
    pub job: Option<u32>,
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
