//! Launches that are queued on several sites at once. A record lasts until Slurm has let go of all the losers.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{AllocationRecord, JobRecord, SiteKey, Store, json};
use crate::base::error::Result;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RaceRecord {
    pub id: String,
    pub prize: Prize,
    pub entries: Vec<RaceEntry>,
    /// The one entry that may run. It never changes.
    pub chosen: Option<usize>,
    /// Its job belongs to the allocation or the run by now.
    pub is_awarded: bool,
    /// No entry may run any more.
    pub is_called_off: bool,
}

/// What the winner becomes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prize {
    /// Each entry's hold, with its first job.
    Allocation(Vec<(AllocationRecord, Option<JobRecord>)>),
    /// The first task of the launch with this id. The entries are in the order of its targets.
    Managed(u32),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RaceEntry {
    pub site: SiteKey,
    pub tag: String,
    /// Where sbatch runs.
    pub dir: String,
    /// Shell text that runs just before, with no secret in it.
    pub prepare: String,
    pub arguments: Vec<String>,
    /// Seconds in the queue after which it leaves.
    pub patience: Option<i64>,
    /// Stored before sbatch runs.
    pub submitted_at: Option<i64>,
    pub slurm_id: Option<String>,
    /// Its patience has run out, so it may no longer be chosen.
    pub is_overdue: bool,
    /// Why it waits, or why it is out.
    pub news: Option<String>,
    /// The race has nothing more to do for it.
    pub is_done: bool,
}

impl RaceRecord {
    pub fn new(id: String, prize: Prize, entries: Vec<RaceEntry>) -> Self {
        Self { id, prize, entries, chosen: None, is_awarded: false, is_called_off: false }
    }

    pub fn has_lost(&self, entry: usize) -> bool {
        self.is_called_off
            || self.entries[entry].is_overdue
            || self.chosen.is_some_and(|own| own != entry)
    }

    /// Chooses the entry, unless it has lost.
    pub fn choose(&mut self, entry: usize) {
        if !self.has_lost(entry) {
            self.chosen = Some(entry);
        }
    }
}

impl RaceEntry {
    pub fn new(
        site: SiteKey,
        (tag, dir): (String, String),
        prepare: String,
        arguments: Vec<String>,
        patience: Option<i64>,
    ) -> Self {
        Self {
            site,
            tag,
            dir,
            prepare,
            arguments,
            patience,
            submitted_at: None,
            slurm_id: None,
            is_overdue: false,
            news: None,
            is_done: false,
        }
    }
}

impl Store {
    pub fn save_race(&self, race: &RaceRecord) -> Result<()> {
        self.durably(true, |db| {
            db.execute("REPLACE INTO races VALUES (?, ?)", params![race.id, json(race)?]).map(drop)
        })
    }

    pub fn races(&self) -> Result<Vec<RaceRecord>> {
        self.records("SELECT record FROM races", [])
    }

    pub fn race(&self, id: &str) -> Result<Option<RaceRecord>> {
        Ok(self.records("SELECT record FROM races WHERE id = ?", [id])?.pop())
    }

    pub fn remove_race(&self, id: &str) -> Result<()> {
        self.with(|db| db.execute("DELETE FROM races WHERE id = ?", [id]).map(drop))
    }
}
