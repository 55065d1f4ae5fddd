//! Requests about sites.

use super::views::SiteGpus;
use crate::base::error::Error;

requests! {
    /// Checks sites. Each report also comes as a `report` line, as soon as it is ready.
    #[derive(Clone)]
    pub struct Check {
        /// Empty means all.
        #[serde(default)] pub sites: Vec<String>,
        /// Make the fixes that the user may make.
        #[serde(default)] pub fix: bool,
        /// Also run a small job.
        #[serde(default)] pub deep: bool,
        /// A container for `deep` to start.
        pub image_id: Option<String>,
    }

    /// Deletes cached images, and the files of work that has ended.
    pub struct Clean {
        /// Names or globs; empty means all. Likewise `sites`.
        #[serde(default)] pub names: Vec<String>,
        #[serde(default)] pub sites: Vec<String>,
        /// Only cached images. With neither this nor `runs`, both kinds go.
        #[serde(default)] pub images: bool,
        /// Only the files of allocations and managed jobs.
        #[serde(default)] pub runs: bool,
        /// Only what has not been used for so many seconds.
        #[serde(default)] pub older_than: u32,
        #[serde(default)] pub dryrun: bool,
    }

    /// Each site's GPUs, or its error.
    pub struct Gpus {
        pub site: Option<String>,
        pub partition: Option<String>,
        /// Count only nodes with at least so many.
        #[serde(default)] pub per_node: u32,
        #[serde(default)] pub with_partitions: bool,
    }
}

replies! {
    pub struct Site {
        pub site: String,
        #[serde(flatten)]
        pub found: Option<SiteGpus>,
        pub error: Option<Error>,
    }

    /// What `clean` has deleted, or would in a dry run.
    pub struct Cleaned {
        /// `allocation`, `job`, `snapshot`, `upload` or `image`.
        pub kind: String,
        pub name: String,
        pub site: String,
        pub path: String,
        pub bytes: u64,
    }

    pub struct Report {
        pub site: String,
        pub enabled: bool,
        /// One line on what it has, or on why it cannot be used.
        pub summary: String,
        pub findings: Vec<Finding>,
    }

    pub struct Finding {
        pub check: String,
        pub level: Level,
        pub message: String,
        pub fix: Option<String>,
        /// The fix as a command, where the user may run it.
        #[serde(skip)]
        pub command: Option<String>,
    }

    #[derive(Clone, Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum Level {
        Ok,
        Warning,
        Error,
    }
}
