//! The notices that are yet to be sent. They have a private file, and not the database, since a webhook's URL is a secret.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result};
use crate::base::paths::{self, Paths};
use crate::base::{locked, timing};
use crate::model::notify::Notify;

const FILE: &str = "notices.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    /// By its token.
    Launch(String),
    /// With the job that its launch has submitted.
    Allocation { name: String, job: Option<u32> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub of: Awaited,
    pub to: Notify,
    pub launched_at: i64,
    pub start: StartNotice,
    /// How often it could not be sent, and when it is next looked at.
    pub failures: u32,
    pub due_at: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartNotice {
    Undecided,
    /// The work was seen to have waited long.
    Earned,
    Due,
    Settled,
}

#[derive(Default)]
pub struct Notices {
    turn: Mutex<()>,
    pub added: tokio::sync::Notify,
}

impl Notices {
    pub fn all(&self, paths: &Paths) -> Result<Vec<Notice>> {
        let path = paths.state(FILE)?;
        match std::fs::read(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
            bytes => {
                let failed = format!("cannot read {}", path.display());
                serde_json::from_slice(&bytes.context(&failed)?).context(&failed)
            }
        }
    }

    pub fn add(&self, paths: &Paths, of: Awaited, to: Notify) -> Result<()> {
        let start = StartNotice::Undecided;
        let notice = Notice {
            of: of.clone(),
            to,
            launched_at: timing::now(),
            start,
            failures: 0,
            due_at: 0,
        };
        self.replace(paths, &of, Some(notice)).map(|()| self.added.notify_one())
    }

    pub fn replace(&self, paths: &Paths, of: &Awaited, new: Option<Notice>) -> Result<()> {
        let _turn = locked(&self.turn);
        let mut all = self.all(paths)?;
        all.retain(|own| own.of != *of);
        all.extend(new);
        paths::replace(
            &paths.state(FILE)?,
            &serde_json::to_vec(&all).context("cannot write the notices")?,
        )
    }
}
