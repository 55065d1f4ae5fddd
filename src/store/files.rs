//! Receipts for the files that were sent to a cluster, and for those fetched from one.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rusqlite::params;

use super::Store;
use crate::base::error::Result;

/// Receipts by path: on the cluster for sent files, and on this computer for gathered ones.
pub type Manifest = HashMap<Vec<u8>, Receipt>;

/// How a file looked on each side just after it was copied.
#[derive(PartialEq)]
pub struct Receipt {
    pub here: String,
    pub there: String,
}

fn receipt(row: &rusqlite::Row<'_>) -> rusqlite::Result<(Vec<u8>, Receipt)> {
    Ok((row.get(0)?, Receipt { here: row.get(1)?, there: row.get(2)? }))
}

impl Store {
    pub fn manifest(&self, allocation: &str) -> Result<Manifest> {
        let query = "SELECT path, here, there FROM sent_files WHERE allocation = ?";
        self.with(|db| db.prepare_cached(query)?.query_map([allocation], receipt)?.collect())
    }

    /// Whether this computer has begun to send files there.
    pub fn has_sent(&self, allocation: &str) -> Result<bool> {
        let query = "SELECT 1 FROM sent_files WHERE allocation = ?";
        self.with(|db| db.prepare_cached(query)?.exists([allocation]))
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

    pub fn forget_sent(&self, allocation: &str, paths: &[Vec<u8>]) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction()?;
            for path in paths {
                transaction
                    .prepare_cached("DELETE FROM sent_files WHERE allocation = ? AND path = ?")?
                    .execute(params![allocation, path])?;
            }
            transaction.commit()
        })
    }

    /// The files below a local directory that `gather` wrote.
    pub fn gathered(&self, directory: &Path) -> Result<Manifest> {
        // `0` is the byte after `/`.
        let top = directory.as_os_str().as_bytes();
        let top = top.strip_suffix(b"/").unwrap_or(top);
        let bounds = [[top, b"/"].concat(), [top, b"0"].concat()];
        let query = "SELECT path, here, there FROM gathered_files WHERE path >= ? AND path < ?";
        self.with(|db| db.prepare_cached(query)?.query_map(bounds, receipt)?.collect())
    }

    pub fn record_gathered(&self, new: &Manifest, outdated: &[Vec<u8>]) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction()?;
            for path in outdated {
                transaction
                    .prepare_cached("DELETE FROM gathered_files WHERE path = ?")?
                    .execute([path])?;
            }
            for (path, file) in new {
                transaction
                    .prepare_cached("REPLACE INTO gathered_files VALUES (?, ?, ?)")?
                    .execute(params![path, file.here, file.there])?;
            }
            transaction.commit()
        })
    }
}
