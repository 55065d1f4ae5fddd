//! Whether a Slurm job is Towline's own.

use std::collections::HashMap;

use crate::base::error::Result;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::slurm::details::JobDetails;
use crate::site::Site;
use crate::store::{SiteKey, Store};
use crate::work::managed::Pool;

#[derive(Clone, PartialEq, Eq)]
pub enum Owner {
    Allocation(String),
    /// By its first job's id.
    Launch(u32),
    Pool(String),
    /// It has the name and directory of Towline's work, and this computer has no record of it.
    AnotherComputer,
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Allocation(name) => write!(f, "the allocation {name}"),
            Self::Launch(id) => write!(f, "the launch of managed job {id}"),
            Self::Pool(name) => write!(f, "the pool {name}"),
            Self::AnotherComputer => f.write_str("work that `tow status -r` would find"),
        }
    }
}

/// What the records say of one site's jobs.
pub struct Owners {
    /// Only of work that has not ended, since Slurm uses its ids again.
    by_id: HashMap<String, Owner>,
    /// By the name of an allocation's or a launch's directory, which has a random part.
    by_directory: HashMap<String, Owner>,
}

impl Owners {
    pub fn on(site: &Site, store: &Store) -> Result<Self> {
        let (mut by_id, mut by_directory) = (HashMap::new(), HashMap::new());
        for record in store.all_allocations()? {
            let owner = Owner::Allocation(record.name.clone());
            if record.placement.site == site.name && !record.has_ended() {
                by_id.extend(record.slurm_id.map(|id| (id, owner.clone())));
            }
            by_directory.insert(record.id, owner);
        }
        let key = SiteKey { name: site.name.clone(), file: site.pool.access.file.clone() };
        let in_slurm = RunFilter::default().on(&key).unfinished().of_kinds(RunKind::IN_SLURM);
        for run in store.first_of_each_submission(&in_slurm)? {
            let pool = run.in_pool.as_ref().map(|_| Pool::of(store, &store.launch(run.launch)?));
            let owner = pool
                .transpose()?
                .flatten()
                .map_or(Owner::Launch(run.launch), |pool| Owner::Pool(pool.name));
            by_id.extend(run.slot.and_then(|slot| slot.id).map(|id| (id, owner)));
        }
        let launches = store.launch_directories()?.into_iter();
        by_directory.extend(launches.map(|(id, name)| (name, Owner::Launch(id))));
        Ok(Self { by_id, by_directory })
    }

    /// A job that a task submits for itself is not Towline's: it starts in a workdir, further down.
    pub fn of(&self, job: &JobDetails) -> Option<Owner> {
        if let Some(owner) = self.by_id.get(job.whole_id()) {
            return Some(owner.clone());
        }
        // Slurm has the directory with its links resolved, so only the last parts count.
        let directory = match job.workdir.rsplit('/').take(3).collect::<Vec<_>>()[..] {
            [hold, directory, "allocations"] => {
                let number = hold.strip_prefix("hold-")?;
                (job.name == format!("{directory}-{number}")).then_some(directory)?
            }
            [directory, "jobs", _] => {
                let (first, token) = directory.split_once('-')?;
                let is_token = token.len() == 8 && token.chars().all(|c| c.is_ascii_hexdigit());
                let has_token = job.name.contains(&format!("-{token}-"));
                (first.parse::<u32>().is_ok() && is_token && has_token).then_some(directory)?
            }
            _ => return None,
        };
        Some(self.by_directory.get(directory).cloned().unwrap_or(Owner::AnotherComputer))
    }
}
