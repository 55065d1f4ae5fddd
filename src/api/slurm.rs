//! Requests about Slurm jobs that Towline did not submit, which are named as `SITE:SLURM_ID`.

use crate::base::error::{Error, Result};
use crate::model::slurm::details::JobId;
use crate::model::state::ManagedState;

requests! {
    /// Lists the user's Slurm jobs that Towline did not submit, and that have not ended.
    pub struct SlurmQueue {
        /// Empty means all.
        #[serde(default)] pub sites: Vec<String>,
    }

    /// Shows one of the user's Slurm jobs, or each member of an array.
    pub struct SlurmStatus {
        /// `SITE:SLURM_ID`.
        pub job: String,
    }

    /// Sends what one of the user's Slurm jobs has written to its output files.
    pub struct SlurmLogs {
        /// `SITE:SLURM_ID`.
        pub job: String,
        #[serde(default)] pub follow: bool,
        #[serde(default)] pub tail: u32,
    }

    /// Cancels Slurm jobs of the user's, or whole arrays.
    pub struct SlurmCancel {
        /// Each is `SITE:SLURM_ID`.
        pub jobs: Vec<String>,
    }
}

replies! {
    pub struct SlurmListing {
        pub slurm_jobs: Vec<SlurmJobView>,
        /// The sites whose jobs are missing, since they could not be asked.
        pub unanswered: Vec<String>,
    }

    pub struct SlurmJobView {
        /// `SITE:SLURM_ID`. An array's queued members may share a row, as `SITE:12_[3-9]`.
        pub id: String,
        pub slurm_job_id: String,
        pub job_name: String,
        /// The site.
        pub region: String,
        /// The partition.
        pub zone: String,
        /// The nearest of a managed job's states.
        pub status: ManagedState,
        pub slurm_state: String,
        /// Why it waits, in words.
        pub details: Option<String>,
        pub nodes: u32,
        pub node_names: Vec<String>,
        /// On all its nodes together, if Slurm counts them.
        pub gpus: Option<u32>,
        pub submitted_at: i64,
        pub start_at: Option<i64>,
        pub end_at: Option<i64>,
        pub workdir: String,
    }
}

/// Whether a word on the command line is meant as `SITE:SLURM_ID`, and not as a managed job's name.
pub fn is_slurm_job(word: &str) -> bool {
    split_site(word).is_some_and(|(_, id)| id.starts_with(|c: char| c.is_ascii_digit()))
}

/// The id may have a colon of its own, as `12_[1-9:2]` does.
fn split_site(word: &str) -> Option<(&str, &str)> {
    let colon = word.split("_[").next()?.rfind(':')?;
    Some((&word[..colon], &word[colon + 1..]))
}

/// Why a command that takes only managed jobs finds none for `SITE:SLURM_ID`.
pub const SLURM_JOB_HINT: &str = "SITE:SLURM_ID is for `jobs logs`, `cancel`, `shell`, `exec` and `forward`; `tow status --all` lists such jobs";

/// Splits `SITE:SLURM_ID`.
pub fn slurm_job(word: &str) -> Result<(&str, JobId)> {
    let (site, id) = split_site(word).filter(|(site, _)| !site.is_empty()).ok_or_else(|| {
        Error::usage(format!("`{word}` names no site"))
            .hint("write SITE:SLURM_ID, as `tow status --all` does")
    })?;
    Ok((site, id.to_string().try_into()?))
}
