//! What is stored of pools. A pool is the launches of its workers, one for each version, and has no record of its own.

use rusqlite::params_from_iter;
use serde::{Deserialize, Serialize};

use super::{LaunchRecord, RunRecord, Store};
use crate::base::error::Result;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::state::ManagedState;
use crate::model::task::{MOST_WORKERS, PoolSize};
use crate::script::protocol::pool::Seat;

/// What the name of a sweep's own pool starts with. Its first job's id follows.
pub const OF_SWEEP: &str = "jobs-";

/// The pool of a launch, whether of its workers or of its members.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolLink {
    /// `None` for the workers of one sweep.
    pub name: Option<String>,
    /// The `dir_name` of its first version, which tells it from every other pool.
    pub home: String,
    /// Set if the launch's runs are the workers.
    pub version: Option<PoolVersion>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolVersion {
    pub number: u32,
    pub size: PoolSize,
    /// A hash of all but the size. Empty if it has files, which may have changed.
    pub fingerprint: String,
    /// The workers of earlier versions go on until one of this is ready.
    pub is_blue_green: bool,
    pub is_down: bool,
    pub applied_at: i64,
    /// What this computer signs its claims on the workers' attempts with. It outlasts a daemon.
    pub claimant: String,
}

/// A run's part in a pool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InPool {
    Member(MemberRecord),
    Worker(WorkerRecord),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MemberRecord {
    pub pool: Option<String>,
    /// The worker that has it, or had it last.
    pub seat: Option<Seat>,
    /// That of the newest line of a journal that it has taken in.
    pub serial: u32,
}

/// A worker that is not needed has ended, and its next attempt is its replacement. Attempt 0 never runs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerRecord {
    /// How many attempts in a row have come to nothing, before the present one.
    pub setbacks: u32,
    /// Whether an earlier attempt got past `setup`.
    pub was_ready: bool,
    /// The daemon cancelled it, or a command has forgiven its end.
    pub is_dismissed: bool,
    /// Nodes on which its earlier attempts failed.
    pub avoids: Vec<String>,
    /// A file that members have written into the code that they share.
    pub shared_write: Option<String>,
}

impl LaunchRecord {
    pub fn version(&self) -> Option<&PoolVersion> {
        self.pool.as_ref()?.version.as_ref()
    }

    pub fn has_members(&self) -> bool {
        self.pool.is_some() && self.version().is_none()
    }
}

impl RunRecord {
    /// Gives a new run its part in the launch's pool, if that has one.
    pub fn join_pool(&mut self, launch: &LaunchRecord) {
        let Some(link) = &launch.pool else { return };
        self.in_pool = Some(match link.version {
            None => InPool::Member(MemberRecord { pool: link.name.clone(), ..Default::default() }),
            Some(_) => {
                self.state = ManagedState::Succeeded;
                InPool::Worker(WorkerRecord { is_dismissed: true, ..Default::default() })
            }
        });
    }

    pub fn kind(&self) -> RunKind {
        match self.in_pool {
            None => RunKind::Own,
            Some(InPool::Member(_)) => RunKind::Member,
            Some(InPool::Worker(_)) => RunKind::Worker,
        }
    }

    pub fn as_member(&self) -> Option<&MemberRecord> {
        if let Some(InPool::Member(own)) = &self.in_pool { Some(own) } else { None }
    }

    pub fn as_member_mut(&mut self) -> Option<&mut MemberRecord> {
        if let Some(InPool::Member(own)) = &mut self.in_pool { Some(own) } else { None }
    }

    pub fn as_worker(&self) -> Option<&WorkerRecord> {
        if let Some(InPool::Worker(own)) = &self.in_pool { Some(own) } else { None }
    }

    pub fn as_worker_mut(&mut self) -> Option<&mut WorkerRecord> {
        if let Some(InPool::Worker(own)) = &mut self.in_pool { Some(own) } else { None }
    }

    pub fn pool_name(&self) -> Option<String> {
        Some(self.as_member()?.pool.clone().unwrap_or_else(|| format!("{OF_SWEEP}{}", self.launch)))
    }

    pub fn waits_in_pool(&self) -> bool {
        self.as_member().is_some() && self.state == ManagedState::Pending && self.slot.is_some()
    }

    pub fn seat(&self) -> Option<&Seat> {
        self.as_member()?.seat.as_ref()
    }
}

impl Store {
    /// The first id of a launch of workers. These lie far above those of jobs, which so stay without gaps.
    pub fn reserve_worker_ids(&self) -> Result<u32> {
        let reserve = "UPDATE last_job SET worker = worker + ?1 RETURNING worker - ?1";
        self.with(|db| db.query_row(reserve, [MOST_WORKERS], |row| row.get(0)))
    }

    /// The launches of a pool's workers, oldest first.
    pub fn pool_versions(&self, home: &str) -> Result<Vec<LaunchRecord>> {
        self.records(
            "SELECT record FROM launches WHERE record ->> '$.pool.home' = ? AND record ->> '$.pool.version' IS NOT NULL \
             ORDER BY record ->> '$.pool.version.number', id",
            [home],
        )
    }

    /// The `home` of each pool that has a name, oldest first.
    pub fn named_pools(&self) -> Result<Vec<String>> {
        let query = "SELECT record ->> '$.pool.home' FROM launches WHERE record ->> '$.pool.home' IS NOT NULL \
            AND record ->> '$.pool.name' IS NOT NULL GROUP BY 1 ORDER BY min(record ->> '$.pool.version.applied_at'), max(id)";
        self.with(|db| db.prepare(query)?.query_map([], |row| row.get(0))?.collect())
    }

    /// The launches of a pool's members.
    pub fn pool_launches(&self, home: &str) -> Result<Vec<(u32, u32)>> {
        let query = "SELECT id, id + (record ->> 'jobs') - 1 FROM launches \
            WHERE record ->> '$.pool.home' = ? AND record ->> '$.pool.version' IS NULL ORDER BY id";
        self.with(|db| {
            db.prepare_cached(query)?
                .query_map([home], |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect()
        })
    }

    /// The `home` of each pool that has any of these runs, with those runs' launches.
    pub fn pools_of(&self, filter: &RunFilter) -> Result<Vec<(String, u32)>> {
        let ((condition, values), table) = (filter.sql(), self.table_for(filter)?.name);
        let query = format!(
            "SELECT record ->> '$.pool.home', id FROM launches WHERE id IN (SELECT launch FROM {table} WHERE kind > 0 AND {condition})"
        );
        self.with(|db| {
            let mut query = db.prepare_cached(&query)?;
            query
                .query_map(params_from_iter(values), |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect()
        })
    }
}
