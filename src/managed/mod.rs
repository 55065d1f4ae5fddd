//! Managed jobs: tasks that are Slurm batch jobs of their own, and need nobody to watch them.
//!
//! The database is the only state. Each site has one watcher, which polls Slurm, submits what was
//! held back, cancels, and moves jobs away. Commands store what they want and wake it.

mod adopt;
mod advance;
mod cancel;
mod feed;
mod files;
mod launch;
mod outputs;
mod poll;
mod prepare;
mod relocate;
mod retry;
mod spread;
mod wait;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use adopt::FoundLaunch;
pub use cancel::CancelJobs;
pub use launch::{JobsLaunch, JobsLaunched, Member};
pub use outputs::{GatherJobs, JobLogs};
pub use retry::RetryJobs;
pub use wait::{WaitJobs, summary};

use self::watch::Post;
use crate::caller::{Caller, Origin};
use crate::error::{Error, Kind, Result};
use crate::locked;
use crate::services::Services;
use crate::site::Site;
use crate::store::{RunFilter, RunRecord, TargetRecord};

pub struct Managed {
    services: Arc<Services>,
    /// By site.
    posts: Mutex<HashMap<String, Arc<Post>>>,
    /// The latest command's surroundings, so that the watchers can use its agent.
    origin: Mutex<Arc<Origin>>,
    /// Held while a snapshot is sent, so that it is sent once.
    uploading: tokio::sync::Mutex<()>,
    /// Tells of any change to a run.
    changes: tokio::sync::watch::Sender<()>,
}

impl Managed {
    /// Takes up where the last daemon stopped.
    pub fn resume(services: Arc<Services>, origin: Arc<Origin>) -> Result<Arc<Self>> {
        let managed = Arc::new(Self {
            services,
            posts: Mutex::default(),
            origin: Mutex::new(origin),
            uploading: Default::default(),
            changes: Default::default(),
        });
        for site in managed.services.store.busy_sites(&RunFilter::default())? {
            managed.post(&site);
        }
        Ok(managed)
    }

    /// Has the watchers that were refused a login try again.
    pub fn retry_sites(&self) {
        locked(&self.posts).values().for_each(|post| post.stir());
    }

    fn background(&self) -> Caller {
        Caller::background(locked(&self.origin).clone())
    }

    /// Logs in on the caller's behalf if need be, which a watcher may not do by itself.
    async fn reach(&self, target: &TargetRecord, caller: &Caller) -> Result<Arc<Site>> {
        *locked(&self.origin) = caller.origin.clone();
        let site = self.services.sites.get(caller, &target.sites_file, &target.site)?;
        site.pool.connect(caller).await?;
        Ok(site)
    }

    async fn site_of(&self, run: &RunRecord, caller: &Caller) -> Result<Arc<Site>> {
        self.reach(self.services.store.launch(run.launch)?.target(&run.site), caller).await
    }

    fn save<'a>(&self, runs: impl IntoIterator<Item = &'a RunRecord>, intent: bool) -> Result<()> {
        self.services.store.save_runs(runs, intent).inspect(|()| self.changes.send_replace(()))
    }

    /// The runs that a command names, which must be some.
    fn chosen(&self, filter: &RunFilter) -> Result<Vec<RunRecord>> {
        let runs = self.services.store.runs(filter)?;
        let missing = filter
            .ids
            .iter()
            .find(|(first, last)| !runs.iter().any(|run| (*first..=*last).contains(&run.job)));
        let what = match (missing, filter.names.first()) {
            (Some((id, _)), _) => format!("there is no managed job {id}"),
            _ if !runs.is_empty() => return Ok(runs),
            (_, Some(name)) => format!("there is no managed job named `{name}`"),
            _ => "there are no managed jobs".into(),
        };
        Err(Error::new(what).kind(Kind::NoSuchJob).hint("`tow jobs queue` lists them"))
    }
}
