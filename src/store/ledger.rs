//! The GPU time of each allocation and batch job. It stays when `clean` takes their records and files.

use std::collections::HashMap;

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Store, json};
use crate::base::error::Result;
use crate::model::usage::Span;

#[derive(Debug, Serialize, Deserialize)]
pub struct LedgerEntry {
    pub site: String,
    pub dir: String,
    pub gpu: String,
    pub name: String,
    /// Set if the work had ended, to what tells that end from a later one.
    pub end: Option<String>,
    pub spans: Vec<Span>,
}

impl Store {
    pub fn save_ledger(&self, entries: &[LedgerEntry]) -> Result<()> {
        self.with(|db| {
            let db = db.transaction()?;
            for entry in entries {
                let until = entry.spans.iter().map(|span| span.to).max().unwrap_or(0);
                db.prepare_cached("REPLACE INTO ledger VALUES (?, ?, ?, ?, ?)")?
                    .execute(params![entry.site, entry.dir, entry.end, until, json(entry)?])?;
            }
            db.commit()
        })
    }

    /// The `end` of each entry, by its site and directory.
    pub fn ledger_ends(&self) -> Result<HashMap<(String, String), Option<String>>> {
        self.with(|db| {
            let mut query = db.prepare("SELECT site, dir, ended FROM ledger")?;
            query.query_map([], |row| Ok(((row.get(0)?, row.get(1)?), row.get(2)?)))?.collect()
        })
    }

    pub fn ledger_since(&self, since: i64) -> Result<Vec<LedgerEntry>> {
        self.records("SELECT record FROM ledger WHERE until > ?", [since])
    }
}
