//! The changes to a run that every part of `managed` makes: giving it a site, ending it, and starting it over. No I/O.

use crate::model::plan::Placement;
use crate::model::state::{ManagedState, Reason};
use crate::script::layout;
use crate::store::{LaunchRecord, RunRecord, TargetRecord};

/// What a share of the placement's GPUs is called.
pub(super) fn gpu_name(placement: &Placement) -> &str {
    placement.gpu.as_ref().map_or("GPU", |gpu| &gpu.name)
}

impl RunRecord {
    /// Whether `word` is its number or name. No word means every task.
    pub fn is_task(&self, word: Option<&str>) -> bool {
        word.is_none_or(|word| {
            self.task.to_string() == word || self.task_name.as_deref() == Some(word)
        })
    }

    pub(super) fn key(&self) -> (u32, u32, u32) {
        (self.member(), self.task, self.attempt)
    }

    pub(super) fn close(&mut self, state: ManagedState, reason: Reason, at: i64) {
        (self.state, self.reason, self.ended_at) = (state, Some(reason), Some(at));
        (self.details, self.leaving) = (None, false);
    }

    /// Gives a run that has no place in Slurm to a site.
    pub(super) fn assign(&mut self, launch: &LaunchRecord, target: &TargetRecord) {
        let (placement, options) = (&target.stage(self).placement, target.stage(self).trial());
        self.begins_later = options.iter().any(|option| option.starts_with("--begin"));
        (self.launch_dir, self.sites_file) = (launch.dir(target), target.sites_file.clone());
        let job_dir = format!("{}/{}", self.launch_dir, launch.first + self.member());
        self.dir = format!("{job_dir}/task-{}", self.task);
        self.workdir = match (launch.in_series, self.is_script) {
            (false, _) => layout::workdir(&self.dir),
            // The members of a script's array share the first one's.
            (true, true) => layout::workdir(&format!("{}/{}", self.launch_dir, launch.first)),
            (true, false) => layout::workdir(&job_dir),
        };
        (self.site, self.partition, self.resources) =
            (target.site.clone(), placement.partition.clone(), placement.resources());
        if let Some((share, _)) = target.stage(self).task.as_member() {
            self.dir = job_dir;
            self.workdir = format!("{}/work", self.dir);
            self.resources = share.describe(gpu_name(placement)).unwrap_or(placement.resources());
        }
    }

    /// Resets the run to how it was before it was submitted.
    pub(super) fn renew(&mut self) {
        (self.slot, self.leaving, self.state) = (None, false, Default::default());
        (self.started_at, self.ended_at, self.recoveries) = (None, None, 0);
        (self.exit_code, self.reason, self.details) = (None, None, None);
        (self.found_unsubmitted, self.is_foreign) = (false, false);
        (self.failed_rank, self.avoided) = (None, Vec::new());
        self.awaited.clear();
        self.node_list.clear();
        self.as_member_mut().into_iter().for_each(|own| (own.seat, own.serial) = (None, 0));
    }
}
