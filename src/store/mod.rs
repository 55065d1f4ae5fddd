//! The daemon's SQLite database: what the user asked for, and the last news from each cluster.

mod allocations;
pub mod contexts;
mod counts;
mod files;
mod filter;
pub mod forwards;
pub mod found;
mod ledger;
mod managed;
pub mod notices;
mod pools;
mod races;
mod records;
mod runs;
pub mod tools;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use files::{Manifest, Receipt};
pub use ledger::LedgerEntry;
pub use managed::removed_job;
pub use pools::{InPool, OF_SWEEP, PoolLink, PoolVersion, WorkerRecord};
pub use races::{Prize, RaceEntry, RaceRecord};
pub use records::{AllocationRecord, Fallback, JobRecord, Phase};
pub use runs::{
    LaunchRecord, LocalSource, PlacedStage, RunRecord, SiteKey, Slot, StageRecord, TargetRecord,
};
use rusqlite::Connection;
use serde::de::DeserializeOwned;

use crate::base::error::{Context, Error, Result};
use crate::base::{locked, off_runtime};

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
", "
    ALTER TABLE runs ADD COLUMN sites_file TEXT NOT NULL DEFAULT '';
    ALTER TABLE runs ADD COLUMN held INTEGER NOT NULL DEFAULT 0;
    UPDATE runs SET held = record ->> 'slot' IS NULL, sites_file = coalesce((
        SELECT value ->> 'sites_file' FROM launches, json_each(launches.record, '$.targets')
        WHERE launches.id = runs.launch AND value ->> 'site' = runs.site), '');
    UPDATE runs SET record = json_set(record, '$.sites_file', sites_file);
    UPDATE runs SET record = json_set(record, '$.found_unsubmitted', json('true'))
        WHERE record ->> 'details' LIKE 'the computer that launched it had not submitted it%';
    UPDATE runs SET record = json_set(record, '$.slot.id', NULL) WHERE record ->> '$.slot.id' = '';
    DROP INDEX unfinished_runs;
    CREATE INDEX unfinished_runs ON runs (site, sites_file, job) WHERE done = 0;
    CREATE INDEX held_runs ON runs (site, sites_file, job) WHERE done = 0 AND held;
    CREATE TABLE gathered_files (path BLOB PRIMARY KEY, here TEXT NOT NULL, there TEXT NOT NULL) WITHOUT ROWID;
", "
    CREATE TABLE races (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    ALTER TABLE last_job ADD COLUMN worker INTEGER NOT NULL DEFAULT 536870912;
    ALTER TABLE runs ADD COLUMN kind INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX unfinished_kinds ON runs (site, sites_file, kind, launch, state, held, cancel) WHERE done = 0;
    CREATE INDEX cancelled_runs ON runs (job) WHERE done = 0 AND cancel;
    CREATE INDEX launches_by_pool ON launches (record ->> '$.pool.home');
", include_str!("counts.sql"), "
    CREATE TABLE ledger (site TEXT, dir TEXT, ended TEXT, until INTEGER NOT NULL, record TEXT NOT NULL, PRIMARY KEY (site, dir));
"];

pub const SCHEMA_VERSION: usize = MIGRATIONS.len();

#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    connection: Arc<Mutex<Connection>>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        crate::base::paths::open_private(path)?;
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
        off_runtime(|| work(&mut locked(&self.connection))).map_err(|cause| {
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
}

fn json(record: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(record)
        .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_keeps_which_runs_were_found_unsubmitted() {
        let sample = include_str!("../../fixtures/store/v2.sql");
        let unsubmitted = "\"details\":\"the computer that launched it had not submitted it; x\"";
        for (details, whole) in [("\"details\":null", 1), (unsubmitted, 0)] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("state.db");
            let old = sample.replace("\"details\":null", details);
            Connection::open(&path).unwrap().execute_batch(&old).unwrap();
            let store = Store::open(&path).unwrap();
            assert_eq!(store.whole_launches().unwrap().len(), whole);
            let runs = store.runs(&Default::default()).unwrap();
            assert_eq!(runs[0].found_unsubmitted, whole == 0);
        }
    }
}
