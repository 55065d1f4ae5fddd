//! A choice of managed jobs.

use std::path::PathBuf;

use crate::model::state::ManagedState;

/// Which runs are meant. Each part that is set narrows the choice.
#[derive(Debug, Clone, Default)]
pub struct RunFilter {
    /// Ranges of ids.
    pub ids: Vec<(u32, u32)>,
    /// Globs.
    pub names: Vec<String>,
    /// Words in any letter case, each part of a name or label, a whole `NAME=VALUE`, an id, or a range of ids.
    pub search: Option<String>,
    pub states: Vec<ManagedState>,
    pub unfinished: bool,
    pub site: Option<String>,
    pub after: Option<i64>,
    pub before: Option<i64>,
    /// Only the newest so many launches.
    pub launches: Option<u32>,
    /// Only the first so many jobs.
    pub jobs: Option<u32>,
    pub sites_file: Option<PathBuf>,
    /// Only ids from the first to the last.
    pub span: Option<(u32, u32)>,
    /// Only those that wait to be submitted, and are not to be cancelled.
    pub due: bool,
    /// By its first job's id.
    pub launch: Option<u32>,
    /// Only the members and workers of the pool with this `home`.
    pub pool: Option<String>,
    /// Only those that have a slot, but no answer to it.
    pub is_in_doubt: bool,
    pub is_leaving: bool,
    /// Only runs of these kinds, or with none named, all.
    pub kinds: &'static [RunKind],
}

/// The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunKind {
    /// A job that is a batch job of its own.
    Own = 0,
    /// A job that a pool's worker runs.
    Member = 1,
    /// Such a worker.
    Worker = 2,
}

impl RunKind {
    /// Those that users know as managed jobs.
    pub const JOBS: &[Self] = &[Self::Own, Self::Member];
    pub const IN_SLURM: &[Self] = &[Self::Own, Self::Worker];
}
