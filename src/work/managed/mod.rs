//! Managed jobs: tasks that are Slurm batch jobs of their own, and need nobody to watch them.
//!
//! The database is the only state. A command stores new runs, or its wish to cancel some. From then on,
//! only the watcher of a run's site changes it.

mod adopt;
mod advance;
mod as_batch;
mod attempts;
mod callbacks;
mod cancel;
mod current;
mod depends;
mod draft;
mod elsewhere;
mod ends;
mod feed;
mod files;
mod gather;
mod hopeless;
mod inodes;
mod launch;
mod logs;
mod new_values;
mod parameters;
mod plan;
mod poll;
mod pool;
mod prepare;
mod racing;
mod records;
mod relocate;
mod request;
mod results;
mod retry;
mod revision;
mod run;
mod sbatch;
mod snapshot;
mod spread;
mod states;
mod submissions;
mod wait;
mod watch;
mod words;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use adopt::FIND_LAUNCHES;
pub use pool::Pool;
pub use snapshot::family as snapshot_family;

use self::watch::SiteWatcher;
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Kind, Result};
use crate::base::locked;
use crate::base::paths::random_hex;
use crate::model::filter::RunFilter;
use crate::site::Site;
use crate::store::{RunRecord, SiteKey};
use crate::work::services::Services;

pub struct Managed {
    services: Arc<Services>,
    watchers: Mutex<HashMap<SiteKey, SiteWatcher>>,
    /// The latest command's environment, so that the watchers can use its ssh-agent.
    origin: Mutex<Arc<Origin>>,
    /// Held while a snapshot is sent, so that it is sent once.
    uploading: tokio::sync::Mutex<()>,
    /// Held while a pool is changed, so that each change starts from the last.
    applying: tokio::sync::Mutex<()>,
    /// What this daemon signs its claims on a cluster with.
    token: String,
    /// Tells of any change to a run.
    changes: tokio::sync::watch::Sender<()>,
    /// Tells one listener of the same changes. Unlike a subscriber of `changes`, it does not make the watchers poll faster.
    pub saved: tokio::sync::Notify,
}

impl Managed {
    /// Starts a watcher for each site that has unfinished jobs.
    pub fn resume(services: Arc<Services>, origin: Arc<Origin>) -> Result<Arc<Self>> {
        let managed = Arc::new(Self {
            services,
            watchers: Mutex::default(),
            origin: Mutex::new(origin),
            uploading: Default::default(),
            applying: Default::default(),
            token: random_hex(16),
            changes: Default::default(),
            saved: Default::default(),
        });
        for site in managed.services.store.busy_sites(&RunFilter::default())? {
            managed.watcher(&site);
        }
        managed.resume_races()?;
        Ok(managed)
    }

    /// Has the watchers that were refused a login try again.
    pub fn retry_sites(&self) {
        locked(&self.watchers).values().for_each(|watcher| watcher.expect_change());
    }

    pub fn background(&self) -> Caller {
        Caller::background(locked(&self.origin).clone())
    }

    /// Logs in on the caller's behalf if need be, which a watcher may not do by itself.
    pub async fn reach(&self, site: &SiteKey, caller: &Caller) -> Result<Arc<Site>> {
        *locked(&self.origin) = caller.origin.clone();
        let site = self.services.sites.get(caller, &site.file, &site.name)?;
        site.pool.connect(caller).await?;
        Ok(site)
    }

    /// Stores runs, and tells those who wait. With `intent`, the change survives a power cut.
    fn save(
        &self,
        runs: impl IntoIterator<Item = impl Borrow<RunRecord>>,
        intent: bool,
    ) -> Result<()> {
        self.services.store.save_runs(runs, intent)?;
        self.changes.send_replace(());
        self.saved.notify_one();
        Ok(())
    }

    /// Has a site's watcher store those of the chosen runs for which `change` returns true.
    async fn revise(
        self: &Arc<Self>,
        site: &SiteKey,
        chosen: RunFilter,
        change: impl Fn(&mut RunRecord) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        // Mostly there are none, and then no round need be waited for.
        let mut runs = self.services.store.each_run(&chosen)?;
        if !runs.any(|run| run.map_or(true, |mut run| change(&mut run))) {
            return Ok(());
        }
        let watcher = self.watcher(site);
        let revising = watcher.run(move |this, cache| {
            Box::pin(async move {
                cache.forget_journals();
                for page in this.services.store.pages(&chosen)? {
                    let mut runs = this.services.store.runs(&page)?;
                    runs.retain_mut(&change);
                    this.save(runs, false)?;
                }
                Ok(())
            })
        });
        revising.await.inspect(|()| watcher.expect_change())
    }

    /// The ids of the jobs that a command names, which must be some.
    fn chosen(&self, filter: &RunFilter) -> Result<Vec<u32>> {
        let jobs = self.services.store.job_ids(filter)?;
        let missing = filter
            .ids
            .iter()
            .find(|(first, last)| !jobs.iter().any(|job| (first..=last).contains(&job)));
        let what = match (missing, filter.names.first()) {
            (Some((first, last)), _) if first != last => {
                format!("there is no managed job from {first} up to {last}")
            }
            (Some((id, _)), _) => format!("there is no managed job {id}"),
            _ if !jobs.is_empty() => return Ok(jobs),
            (_, Some(name)) => format!("there is no managed job named `{name}`"),
            _ => "there are no managed jobs".into(),
        };
        let hint = match filter.names.iter().any(|name| crate::api::is_slurm_job(name)) {
            true => crate::api::SLURM_JOB_HINT,
            false => "`tow jobs queue` lists them",
        };
        Err(Error::new(what).kind(Kind::NoSuchJob).hint(hint))
    }

    /// The same jobs as a filter that takes in none that are launched later.
    fn pinned(&self, filter: &RunFilter) -> Result<RunFilter> {
        let jobs = self.chosen(filter)?;
        Ok(filter.narrowed_to(&jobs))
    }
}
