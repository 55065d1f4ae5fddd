//! The local ports that lead to jobs. Only the daemon uses the file, and they concern only this computer.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result};
use crate::base::paths::{self, Paths};
use crate::model::slurm::details::JobId;
use crate::model::state::PortForward;

const FILE: &str = "forwards.json";

/// A job that can be entered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKey {
    /// Its launch's `token` tells it from a job that has its id in a new database.
    Managed {
        id: u32,
        token: String,
    },
    Slurm {
        site: String,
        sites_file: PathBuf,
        id: JobId,
    },
}

impl std::fmt::Display for JobKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Managed { id, .. } => write!(f, "{id}"),
            Self::Slurm { site, id, .. } => write!(f, "{site}:{id}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobForward {
    pub job: JobKey,
    /// `None` is the task that runs at the time.
    pub task: Option<u32>,
    #[serde(flatten)]
    pub port: PortForward,
}

pub fn read(paths: &Paths) -> Result<Vec<JobForward>> {
    let Some(bytes) = paths::read_small(&paths.state(FILE)?)? else { return Ok(Vec::new()) };
    serde_json::from_slice(&bytes).context(format_args!("cannot read {FILE}"))
}

pub fn write(paths: &Paths, forwards: &[&JobForward]) -> Result<()> {
    let json = serde_json::to_vec(forwards).context("cannot write the list of forwards")?;
    paths::replace(&paths.state(FILE)?, &json)
}
