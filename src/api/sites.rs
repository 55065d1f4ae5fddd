//! Requests about sites.

use serde::{Deserialize, Serialize};

/// Each report is also sent as a `Part`, as soon as it is ready.
#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    pub sites: Vec<String>,
    pub fix: bool,
    pub yes: bool,
    pub deep: bool,
    /// A container for `deep` to start.
    pub image: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub site: String,
    pub enabled: bool,
    /// One line on what it has, or on why it cannot be used.
    pub summary: String,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
    /// The fix as a command, where the user may run it.
    #[serde(skip)]
    pub command: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize, Deserialize)]
pub struct Clean {
    /// Names or globs; empty means all. Likewise `sites`.
    pub names: Vec<String>,
    pub sites: Vec<String>,
    pub images: bool,
    pub runs: bool,
    /// In seconds.
    pub older_than: i64,
    pub dry_run: bool,
    pub yes: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Gpus {
    pub site: Option<String>,
    pub partition: Option<String>,
    /// Count only nodes with at least so many.
    pub per_node: u32,
    pub with_partitions: bool,
}
