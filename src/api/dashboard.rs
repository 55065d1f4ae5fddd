//! What only the dashboard's page asks. It comes from the same binary, so none of this is promised.

use super::views::JobView;
use crate::base::error::Error;

requests! {
    /// What is new in a log that the daemon follows for the page. It is answered at once.
    pub struct ReadLog {
        pub source: LogSource,
        pub rank: Option<u32>,
        /// From the last answer. Without one that is still known, the log is read anew.
        pub follower: Option<u64>,
        /// For each terminal, how many settled rows the page has.
        #[serde(default)] pub seen: Vec<usize>,
    }

    #[serde(rename_all = "snake_case")]
    pub enum LogSource {
        Job { name: String, job_id: u32 },
        Managed { job: u32, task: Option<String> },
        Worker { pool: String, worker_id: u32 },
    }

    /// The allocations that have lately released themselves.
    pub struct Released {
        /// How many jobs of each.
        pub limit: usize,
    }
}

replies! {
    pub struct LogView {
        pub follower: u64,
        pub terminals: Vec<TerminalView>,
        /// How many more ranks have written something.
        pub ranks_left_out: usize,
        /// What holds the log up, or is amiss with it.
        pub notice: String,
        /// Set once nothing more will come.
        pub end: Option<LogEnd>,
    }

    #[derive(Clone)]
    #[serde(rename_all = "snake_case")]
    pub enum LogEnd {
        /// A `JobView` or a `ManagedView`, or null for a pool's worker.
        Job(serde_json::Value),
        Error(Error),
    }

    /// One rank's output, as a terminal would show it.
    pub struct TerminalView {
        pub rank: u32,
        pub title: String,
        /// Reading began after the log's start.
        pub starts_late: bool,
        /// The number of the first of `settled`.
        pub first: usize,
        /// Rows that have scrolled off the screen, and so cannot change.
        pub settled: Vec<Vec<Span>>,
        pub screen: Vec<Vec<Span>>,
    }

    /// Text of one look. A row's last ends in a newline, unless the line goes on in the next row.
    #[derive(Clone, Default)]
    pub struct Span {
        pub text: String,
        #[serde(default, skip_serializing_if = "Option::is_none")] pub color: Option<Color>,
        #[serde(default, skip_serializing_if = "Option::is_none")] pub background: Option<Color>,
        /// Such as `bold`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")] pub effects: Vec<String>,
    }

    #[derive(Clone, Copy)]
    #[serde(untagged)]
    pub enum Color {
        /// One of a terminal's 256.
        Indexed(u8),
        Rgb([u8; 3]),
    }

    pub struct ReleasedView {
        pub name: String,
        pub released_at: i64,
        pub why: String,
        /// Newest first.
        pub jobs: Vec<JobView>,
    }
}
