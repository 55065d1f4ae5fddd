//! What the life of a batch job needs of a cluster. `Slurm` is the real one, and the simulation has another.

use std::collections::{BTreeSet, HashSet};

use crate::base::error::{Error, Result};
use crate::model::slurm::job::SlurmJob;
use crate::script::protocol::state_file::RunKey;

/// Any call may fail after it has taken effect. All but `submit` are safe to repeat.
pub trait Cluster: Sync {
    /// Runs sbatch, once. Its answer is also left in the submission's receipt.
    fn submit(&self, order: &Order<'_>) -> impl Future<Output = Answer> + Send;

    /// Every member of the jobs that have these names, and perhaps other jobs. One that is missing may
    /// still exist.
    fn list(&self, tags: &BTreeSet<String>) -> impl Future<Output = Result<Vec<SlurmJob>>> + Send;

    /// Finds a job whose name may have been changed.
    fn look_up(&self, of: &Submission, id: &str) -> impl Future<Output = Result<Lookup>> + Send;

    fn read_receipt(&self, of: &Submission) -> impl Future<Output = Result<Option<String>>> + Send;

    fn write_receipt(&self, of: &Submission, id: &str) -> impl Future<Output = Result<()>> + Send;

    /// Cancels it by name, and leaves a file that ends its script, should a slow sbatch still queue it.
    fn void(&self, of: &Submission) -> impl Future<Output = Result<()>> + Send;

    /// The runs in its directory that have begun. `None` if the files that would tell are gone.
    fn begun(
        &self,
        of: &Submission,
    ) -> impl Future<Output = Result<Option<HashSet<RunKey>>>> + Send;

    /// Lets an entry of a race go on, after the shell text `first`. Returns whether its script has seen that.
    fn grant(&self, of: &Submission, first: &str) -> impl Future<Output = Result<bool>> + Send;

    /// Only the next listing shows whether it worked.
    fn control(&self, control: Control, ids: &[String]) -> impl Future<Output = Result<()>> + Send;
}

/// Ends the tag of a user's own script, which keeps its own name in Slurm.
pub const SCRIPT_SUFFIX: &str = ".sh";

/// One call of sbatch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Submission {
    /// Its name in Slurm, which is unique. With `SCRIPT_SUFFIX`, it ends the path of its batch script instead.
    pub tag: String,
    /// Its directory, where sbatch runs unless the order names another.
    pub dir: String,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Nodes for an allocation. If it is `leaving`, they are given back even when no file can be written;
    /// `released` tells other computers that its name is free.
    Hold {
        leaving: bool,
        released: bool,
    },
    Managed,
}

pub struct Order<'a> {
    pub submission: &'a Submission,
    /// Shell text that writes its files.
    pub prepare: &'a str,
    pub arguments: &'a [String],
    /// For a user's own script: sbatch runs in this directory, and with the profile as it is.
    pub typed_in: Option<&'a str>,
}

pub enum Answer {
    Accepted(String),
    /// sbatch complained. A wrapper may do that after queueing, so the job must be looked for.
    Complaint(Refusal),
    /// It is surely not queued.
    Refused(Refusal),
    /// The job may exist.
    Lost(Error),
}

pub struct Refusal {
    pub reason: RefusalReason,
    pub error: Error,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { reason: RefusalReason::Other, error }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefusalReason {
    /// Its files could not be written, so sbatch was not run.
    Unprepared,
    /// The user has as many jobs as the site takes.
    TooMany,
    /// A job that it depends on has ended.
    Dependency,
    /// Its partition takes no job from this user or this login node.
    Forbidden,
    Other,
}

/// What the controller says when it is asked for a job by id.
pub enum Lookup {
    /// The job, or those of an array's members that it still has. They have no name.
    Found(Vec<SlurmJob>),
    Forgotten,
    /// An empty answer, which proves nothing.
    Silent,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Control {
    Cancel,
    Hold,
    Release,
    /// Releases a job that Slurm has put on hold because a node could not start it.
    Relaunch,
    /// Lets a requeued job start without Slurm's usual two minutes of waiting.
    Hasten,
}
