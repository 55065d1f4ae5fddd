//! Answers `jobs queue`, from the database.

use std::collections::BTreeMap;

use super::Daemon;
use crate::api::views::{ManagedView, SweepView};
use crate::api::{JobsListing, JobsQueue};
use crate::caller::Caller;
use crate::error::Result;
use crate::store::{ManagedState, RunRecord};
use crate::timing;

impl Daemon {
    pub async fn jobs_queue(&self, request: JobsQueue, caller: &Caller) -> Result<JobsListing> {
        let (store, filter) = (&self.services().store, &request.filter);
        let quiet = Caller::background(caller.origin.clone());
        let (age, asker) = if request.refresh {
            (Default::default(), caller)
        } else {
            (timing::JOBS_FRESH, &quiet)
        };
        let unfiltered = crate::store::RunFilter {
            states: Vec::new(),
            launches: None,
            jobs: None,
            search: None,
            ..filter.clone()
        };
        for (site, error) in self.managed.freshen(&unfiltered, age, asker).await? {
            caller.warn(format!("{site}: showing what was last known: {}", error.summary()));
        }
        let mut runs =
            if request.open_sweeps { store.runs(filter)? } else { store.runs_in_brief(filter)? };
        runs.sort_by_key(|run| std::cmp::Reverse(run.launch));
        let mut sweeps: BTreeMap<u32, SweepView> = BTreeMap::new();
        if !request.open_sweeps && runs.iter().any(|run| run.jobs > 1) {
            for tally in store.tally(filter)? {
                let sweep = sweeps.entry(tally.launch).or_default();
                *sweep.counts.entry(tally.state).or_default() += tally.count;
                sweep.sites.insert(tally.site);
                sweep.recoveries += tally.recoveries;
                sweep.end_at = sweep.end_at.max(tally.ended_at);
            }
        }
        let cancelling = store.to_cancel()?;
        let held_back = store.held_back()?;
        let row = |mut run: RunRecord| {
            if cancelling.contains(&(run.job, run.task)) {
                run.state = ManagedState::Cancelling;
            }
            (view(&run), sweeps.remove(&run.launch).filter(|_| run.jobs > 1))
        };
        Ok(JobsListing { rows: runs.into_iter().map(row).collect(), held_back })
    }
}

pub fn view(run: &RunRecord) -> ManagedView {
    ManagedView {
        job_id: run.job,
        task_id: run.task,
        job_name: run.name.clone(),
        task_name: run.task_name.clone(),
        task_count: run.tasks,
        is_primary: !run.auxiliary,
        status: run.state,
        end_reason: run.reason,
        exit_code: run.exit_code,
        details: run.explanation(),
        recovery_count: run.recoveries,
        resources: run.resources.clone(),
        cloud: "Slurm".into(),
        region: run.site.clone(),
        zone: run.partition.clone(),
        slurm_job_id: run.slot.as_ref().and_then(|slot| slot.slurm_id()),
        submitted_at: run.submitted_at,
        start_at: run.started_at,
        end_at: run.ended_at,
        sweep: (run.jobs > 1).then(|| format!("{}-{}", run.launch, run.launch + run.jobs - 1)),
        label: run.label.clone(),
        parameters: run.parameters.iter().cloned().collect(),
        workdir: run.workdir.clone(),
        log_path: run.logs(),
        git_commit: run.git_commit.clone(),
    }
}

pub fn views(runs: Vec<RunRecord>) -> Vec<ManagedView> {
    runs.iter().map(view).collect()
}
