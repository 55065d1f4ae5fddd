//! The daemon's SQLite database: what the user asked for, and the last news from each cluster.

pub mod contexts;
mod managed;
mod records;
mod runs;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use managed::RunFilter;
pub use records::{AllocationRecord, JobRecord, JobState, Phase, PortForward};
pub use runs::{
    LaunchRecord, ManagedState, PlacedStage, Reason, RunRecord, Slot, StageRecord, TargetRecord,
};
use rusqlite::{Connection, params};
use serde::de::DeserializeOwned;

use crate::error::{Context, Error, Result};
use crate::locked;

/// Each entry takes the schema one version further. Released ones are never edited.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE allocations (id TEXT PRIMARY KEY, name TEXT NOT NULL, done INTEGER NOT NULL, record TEXT NOT NULL);
    CREATE INDEX allocations_by_name ON allocations (name);
    CREATE TABLE jobs (allocation TEXT, id INTEGER, record TEXT NOT NULL, PRIMARY KEY (allocation, id));
    CREATE TABLE sent_files (allocation TEXT, path BLOB, here TEXT NOT NULL, there TEXT NOT NULL, PRIMARY KEY (allocation, path)) WITHOUT ROWID;
", "
    CREATE TABLE last_job (id INTEGER NOT NULL);
    INSERT INTO last_job VALUES (0);
    CREATE TABLE launches (id INTEGER PRIMARY KEY, token TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX launches_by_token ON launches (token);
    CREATE TABLE runs (job INTEGER, task INTEGER, launch INTEGER NOT NULL, name TEXT NOT NULL, site TEXT NOT NULL,
        state TEXT NOT NULL, done INTEGER NOT NULL, submitted INTEGER NOT NULL, ended INTEGER, recoveries INTEGER NOT NULL,
        cancel INTEGER NOT NULL, record TEXT NOT NULL, PRIMARY KEY (job, task));
    CREATE INDEX runs_by_launch ON runs (launch);
    CREATE INDEX unfinished_runs ON runs (site) WHERE done = 0;
"];

pub const SCHEMA_VERSION: usize = MIGRATIONS.len();

/// The files that were sent, by their paths on the cluster.
pub type Manifest = HashMap<Vec<u8>, Sent>;

/// How a file looked on each side just after it was sent.
pub struct Sent {
    pub here: String,
    pub there: String,
}

#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    connection: Arc<Mutex<Connection>>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        crate::paths::open_private(path)?;
        let connection =
            Connection::open(path).context(format_args!("cannot open {}", path.display()))?;
        let store = Self { path: path.into(), connection: Arc::new(Mutex::new(connection)) };
        let version = store
            .with(|db| db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)))?
            as usize;
        if version > SCHEMA_VERSION {
            return Err(Error::new(format!(
                "{} has schema version {version}, and this tow knows only up to {SCHEMA_VERSION}",
                path.display()
            ))
            .hint("a newer tow wrote it; use that one"));
        }
        store.with(|db| {
            db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
            for (done, migration) in MIGRATIONS.iter().enumerate().skip(version) {
                db.execute_batch(&format!(
                    "BEGIN; {migration} PRAGMA user_version = {}; COMMIT;",
                    done + 1
                ))?;
            }
            Ok(())
        })?;
        Ok(store)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&mut locked(&self.connection)).map_err(|cause| {
            Error::new(format!("cannot use the database {}: {cause}", self.path.display()))
                .hint("check the disk's free space; if the file is damaged, move it away, and `tow status --refresh` finds your work again")
        })
    }

    /// An intent to hold or release nodes must survive a power cut; news can be fetched again.
    fn durably(
        &self,
        intent: bool,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<()>,
    ) -> Result<()> {
        self.with(|db| {
            db.pragma_update(None, "synchronous", if intent { "FULL" } else { "NORMAL" })?;
            work(db).and(db.pragma_update(None, "synchronous", "NORMAL"))
        })
    }

    fn records<T: DeserializeOwned>(
        &self,
        query: &str,
        parameters: impl rusqlite::Params,
    ) -> Result<Vec<T>> {
        let rows: Vec<String> = self.with(|db| {
            db.prepare_cached(query)?.query_map(parameters, |row| row.get(0))?.collect()
        })?;
        let failed = format!("{} holds a damaged record", self.path.display());
        rows.iter().map(|row| serde_json::from_str(row).context(&failed)).collect()
    }

    /// The allocations that `down` has not finished with, oldest first.
    pub fn current_allocations(&self) -> Result<Vec<AllocationRecord>> {
        self.records("SELECT record FROM allocations WHERE NOT done ORDER BY rowid", [])
    }

    /// Those that an autostop has released since then.
    pub fn idled_since(&self, since: i64) -> Result<Vec<AllocationRecord>> {
        self.records("SELECT record FROM (SELECT done, record FROM allocations ORDER BY rowid DESC LIMIT 20) WHERE done AND record ->> 'idled_at' > ?", [since])
    }

    pub fn all_allocations(&self) -> Result<Vec<AllocationRecord>> {
        self.records("SELECT record FROM allocations ORDER BY rowid", [])
    }

    pub fn latest_allocation(&self, name: &str) -> Result<Option<AllocationRecord>> {
        Ok(self
            .records(
                "SELECT record FROM allocations WHERE name = ? ORDER BY rowid DESC LIMIT 1",
                [name],
            )?
            .pop())
    }

    pub fn save_allocation(&self, record: &AllocationRecord) -> Result<()> {
        let json = serde_json::to_string(record).context("cannot encode an allocation")?;
        let upsert = "INSERT INTO allocations VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE SET done = ?3, record = ?4";
        let intent = record.phase == Phase::Submitting || record.is_leaving();
        self.durably(intent, |db| {
            db.execute(upsert, params![record.id, record.name, record.is_done(), json]).map(drop)
        })
    }

    pub fn remove_allocation(&self, id: &str) -> Result<()> {
        let deletes =
            ["jobs WHERE allocation", "sent_files WHERE allocation", "allocations WHERE id"];
        self.with(|db| {
            deletes
                .iter()
                .try_for_each(|rows| db.execute(&format!("DELETE FROM {rows} = ?"), [id]).map(drop))
        })
    }

    pub fn jobs(&self, allocation: &str) -> Result<Vec<JobRecord>> {
        self.records("SELECT record FROM jobs WHERE allocation = ? ORDER BY id", [allocation])
    }

    pub fn save_job(&self, allocation: &str, job: &JobRecord) -> Result<()> {
        let json = serde_json::to_string(job).context("cannot encode a job")?;
        self.with(|db| {
            db.prepare_cached("REPLACE INTO jobs VALUES (?, ?, ?)")?
                .execute(params![allocation, job.id, json])
                .map(drop)
        })
    }

    pub fn remove_job(&self, allocation: &str, id: u32) -> Result<()> {
        self.with(|db| {
            db.execute("DELETE FROM jobs WHERE allocation = ? AND id = ?", params![allocation, id])
                .map(drop)
        })
    }

    pub fn manifest(&self, allocation: &str) -> Result<Manifest> {
        self.with(|db| {
            let mut query =
                db.prepare_cached("SELECT path, here, there FROM sent_files WHERE allocation = ?")?;
            query
                .query_map([allocation], |row| {
                    Ok((row.get(0)?, Sent { here: row.get(1)?, there: row.get(2)? }))
                })?
                .collect()
        })
    }

    /// A row with no path stands for an upload that has begun and not ended.
    pub fn set_sending(&self, allocation: &str, sending: bool) -> Result<()> {
        let change = match sending {
            true => "REPLACE INTO sent_files VALUES (?, x'', '', '')",
            false => "DELETE FROM sent_files WHERE allocation = ? AND path = x''",
        };
        self.with(|db| db.prepare_cached(change)?.execute([allocation]).map(drop))
    }

    pub fn is_sending(&self, allocation: &str) -> Result<bool> {
        let query = "SELECT 1 FROM sent_files WHERE allocation = ? AND path = x''";
        self.with(|db| db.prepare_cached(query)?.exists([allocation]))
    }

    pub fn record_sent(&self, allocation: &str, sent: &Manifest) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction()?;
            for (path, file) in sent {
                transaction
                    .prepare_cached("REPLACE INTO sent_files VALUES (?, ?, ?, ?)")?
                    .execute(params![allocation, path, file.here, file.there])?;
            }
            transaction.commit()
        })
    }
}
