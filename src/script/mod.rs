//! Turns a task and a placement into shell: the batch script, and the files of each job.
//!
//! The fixed parts live in `sh/`. They are joined by `blueprint`, so each may use the
//! variables and functions of those before it.

/// The text of a file in `sh/`.
macro_rules! part {
    ($name:literal) => {
        include_str!(concat!("sh/", $name, ".sh"))
    };
}

mod blueprint;
mod container;
mod directives;
mod job;
pub mod layout;
mod managed;
pub mod notify;
mod plain;
mod pool;
pub mod protocol;
mod race;
mod session;
mod standalone;
mod storage;
#[cfg(test)]
mod tests;

pub use blueprint::{Batch, Blueprint, Stored};
pub use container::{container, one_off, write_login};
pub use directives::{arguments as sbatch_options, sbatch_arguments};
pub use job::{JobOptions, JobSpec, Placed, cluster_variables, write_hold_job, write_job};
pub use managed::{
    Callback, ManagedIdentity, Order, Stage, member_file_names, member_files, member_variables,
    read_secrets,
};
pub use plain::{AS_TYPED, PlainScript};
pub use pool::{PoolRole, batch_variables};
pub use race::{RACE_SCRIPT, RACING, enter_race, grant_race};
pub use session::{
    Program, Session, Terminal, as_managed_task, beside_job, change_directory, notice,
};
pub use standalone::standalone;
pub use storage::Mounts;

use crate::base::shell::assign;

/// The version of what Towline's directories on a cluster contain. See docs/architecture.md.
/// `rewrite_journal` in `sh/restore.sh` has it too.
pub const FORMAT: u32 = 2;

/// A command that removes every secret below a hold's directory, when run in it.
pub const FORGET_SECRETS: &str = "rm -rf --one-file-system registry jobs/*/secrets*";

/// Defines `lay_over`, which brings a workdir up to a newer snapshot.
pub const OVERLAY: &str = part!("overlay");

/// Functions that find and name a node's processes.
pub const PROCESSES: &str = concat!(part!("processes"), part!("stacks"));

/// Functions that reach a bucket from the host that runs them.
pub const BUCKET_TOOLS: &str = part!("bucket_tools");

/// Shell text that makes `$run` below this `tmpdir`, as a batch script does.
pub fn scratch_trial(tmpdir: Option<&str>) -> String {
    let functions = part!("scratch");
    format!("{}{functions}make_scratch", assign("tmp", tmpdir.unwrap_or_default()))
}
