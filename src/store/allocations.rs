//! Allocations and their jobs in the database.

use rusqlite::{Connection, params};

use super::{AllocationRecord, JobRecord, Phase, Store, json};
use crate::base::error::Result;

impl Store {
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

    pub fn allocation(&self, id: &str) -> Result<Option<AllocationRecord>> {
        Ok(self.records("SELECT record FROM allocations WHERE id = ?", [id])?.pop())
    }

    pub fn latest_allocation(&self, name: &str) -> Result<Option<AllocationRecord>> {
        Ok(self
            .records(
                "SELECT record FROM allocations WHERE name = ? ORDER BY rowid DESC LIMIT 1",
                [name],
            )?
            .pop())
    }

    /// Changes an allocation from `old` to `new`, which may have another id, in one transaction. A job that
    /// is `None` is removed.
    pub fn save_allocation(
        &self,
        old: &AllocationRecord,
        new: &AllocationRecord,
        jobs: &[(u32, Option<&JobRecord>)],
    ) -> Result<()> {
        let has_changed = old != new;
        if !has_changed && jobs.is_empty() {
            return Ok(());
        }
        let upsert = "INSERT INTO allocations VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE SET name = ?2, done = ?3, record = ?4";
        let intent =
            new.phase == Phase::Submitting || new.is_leaving() || new.withdrawing.is_some();
        self.durably(intent && has_changed, |db| {
            let db = db.transaction()?;
            if old.id != new.id {
                remove_allocation(&db, &old.id)?;
            }
            if has_changed {
                db.execute(upsert, params![new.id, new.name, new.is_done(), json(new)?])?;
            }
            for (id, job) in jobs {
                match job {
                    Some(job) => db
                        .prepare_cached("REPLACE INTO jobs VALUES (?, ?, ?)")?
                        .execute(params![new.id, id, json(job)?])?,
                    None => db.execute(
                        "DELETE FROM jobs WHERE allocation = ? AND id = ?",
                        params![new.id, id],
                    )?,
                };
            }
            db.commit()
        })
    }

    pub fn remove_allocation(&self, id: &str) -> Result<()> {
        self.with(|db| remove_allocation(db, id))
    }

    pub fn jobs(&self, allocation: &str) -> Result<Vec<JobRecord>> {
        self.records("SELECT record FROM jobs WHERE allocation = ? ORDER BY id", [allocation])
    }
}

fn remove_allocation(db: &Connection, id: &str) -> rusqlite::Result<()> {
    let deletes = ["jobs WHERE allocation", "sent_files WHERE allocation", "allocations WHERE id"];
    deletes
        .iter()
        .try_for_each(|rows| db.execute(&format!("DELETE FROM {rows} = ?"), [id]).map(drop))
}
