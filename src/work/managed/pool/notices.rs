//! What a user is told of a pool's jobs: what they cannot ask for, and how they can harm each other.

use std::collections::BTreeSet;

use super::super::plan::Plan;
use super::{Managed, Pool};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::model::settings::Scope;
use crate::model::state::{ManagedState, Reason};
use crate::model::task::{Share, Task};

/// Each job has a copy of a workdir with no more files than this, unless they are large. See `script/sh/pool/code.sh`.
const ALWAYS_COPIED: u64 = 32;

pub(super) fn warn_of_gpus(task: &Task, share: Share, caller: &Caller) {
    if share.is_part_of_card() {
        let jobs = text::count(1000 / share.gpus, "job");
        caller.warn(format!(
            "a card takes {jobs} at once, and its memory is not fenced: each must keep to its part"
        ));
    }
    let is_set = |name: &&str| share.gpus > 0 && task.variables.get(name).is_some();
    if let Some(name) = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().find(is_set) {
        caller.warn(format!(
            "the task sets {name}, so its jobs may take each other's GPUs; leave it out, and each gets its own"
        ));
    }
}

/// Names the fields of a member's task that only the pool itself can set.
pub(super) fn warn_of_ignored_fields(task: &Task, caller: &Caller) {
    let asks_slurm = |own: &Scope| {
        own.time.is_some()
            || own.account.is_some()
            || own.qos.is_some()
            || !own.sbatch_options.is_empty()
    };
    let of_workers = [
        ("setup", task.setup.is_some()),
        ("workdir", task.workdir.is_some()),
        ("file_mounts", !task.mounts.is_empty()),
        ("volumes", !task.volumes.is_empty()),
        ("hooks", !task.hooks.is_empty()),
        ("image_id", task.alternatives.iter().any(|own| own.image.is_some())),
        (
            "infra",
            task.alternatives.iter().any(|own| own.site.is_some() || own.partition.is_some()),
        ),
        (
            "time, account or sbatch options",
            task.settings.iter().any(|layer| asks_slurm(&layer.global)),
        ),
    ];
    let ignored = text::list(of_workers.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name));
    if !ignored.is_empty() {
        caller.warn(format!("ignored, since the pool's workers have their own: {ignored}; `tow jobs pool apply` changes those"));
    }
}

pub(super) fn warn_of_shared_code(workers: &Plan, caller: &Caller) {
    if workers.sources[0].files_in_home(true) > ALWAYS_COPIED {
        caller.note("A worker's jobs share the workdir's large files and directories. Write outputs to the current directory, or below a new one.");
    }
}

impl Managed {
    /// Tells of what may have spoilt the results of those of these jobs that were given to pools.
    pub(in super::super) fn warn_of_pools(&self, jobs: &RunFilter, caller: &Caller) -> Result<()> {
        let store = &self.services.store;
        for home in BTreeSet::from_iter(store.pools_of(jobs)?.into_iter().map(|(home, _)| home)) {
            let Some(pool) = Pool::load(store, &home)? else { continue };
            let workers = store.runs(&RunFilter::launch(pool.newest()))?;
            if let Some(path) =
                workers.iter().find_map(|run| run.as_worker()?.shared_write.as_ref())
            {
                caller.warn(format!(
                    "{} was written into the code that a worker's jobs share. What a job writes there is not gathered, and later jobs may read it; write below a directory that is new or empty",
                    text::printable_line(path)
                ));
            }
            let stopped = workers.iter().filter(|run| run.reason == Some(Reason::BadNode));
            let avoided = workers.iter().filter_map(|run| run.as_worker());
            let given_up = BTreeSet::from_iter(
                stopped.map(|run| &run.node_list).chain(avoided.flat_map(|own| &own.avoids)),
            );
            if !given_up.is_empty() {
                self.warn_of_failures_on(&given_up, jobs, caller)?;
            }
        }
        Ok(())
    }

    fn warn_of_failures_on(
        &self,
        nodes: &BTreeSet<&String>,
        jobs: &RunFilter,
        caller: &Caller,
    ) -> Result<()> {
        let failed = RunFilter { states: vec![ManagedState::Failed], ..jobs.clone() };
        let (mut count, mut blamed) = (0_u32, BTreeSet::new());
        for run in self.services.store.each_run(&failed)? {
            if let Some(node) = nodes.get(&run?.node_list) {
                count += 1;
                blamed.insert(*node);
            }
        }
        caller.warn_all((count > 0).then(|| {
            format!(
                "{} failed on {}, which the pool has since given up; `tow jobs retry` runs failed jobs again",
                text::count(count, "job"),
                text::list(blamed)
            )
        }));
        Ok(())
    }
}
