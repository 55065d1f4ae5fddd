//! `jobs cancel`.

use std::sync::Arc;

use super::Managed;
use super::words::{name_jobs, no_such_task};
use crate::api::{self, JobsCancel};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::Reason;
use crate::store::RunRecord;

impl Managed {
    /// Has the next round cancel the runs that are still queued after their `wait_for_scheduling_timeout`, and gives
    /// those that it has cancelled their reason. Returns whether there is any.
    pub(super) fn cancel_overdue(&self, runs: &mut [RunRecord]) -> Result<bool> {
        let (store, mut overdue) = (&self.services.store, Vec::new());
        let waits = |run: &RunRecord| !run.has_begun && run.attempt == 0;
        for own in runs
            .chunk_by_mut(|one, next| one.launch == next.launch)
            .filter(|own| own.iter().any(waits))
        {
            let stages = store.launch(own[0].launch)?.stages;
            for run in own.iter_mut().filter(|run| waits(run)) {
                let limit = stages[run.task as usize].start_within;
                if limit
                    .is_none_or(|seconds| timing::now() <= run.submitted_at + i64::from(seconds))
                {
                    continue;
                } else if run.reason == Some(Reason::Cancelled) {
                    run.reason = Some(Reason::NotStarted);
                    self.save([&*run], false)?;
                } else if !run.state.is_final() {
                    overdue.push((run.job, run.task));
                }
            }
        }
        if !overdue.is_empty() {
            store.ask_to_cancel(&overdue)?;
        }
        Ok(!overdue.is_empty())
    }

    pub async fn cancel(self: &Arc<Self>, request: JobsCancel, caller: &Caller) -> Result<()> {
        api::exactly_one(
            "jobs to cancel",
            &[request.all, request.pool.is_some(), !request.jobs.is_empty()],
        )?;
        let store = &self.services.store;
        let filter = &match &request.pool {
            Some(name) => self.jobs_of_pool(name)?.unfinished(),
            None => RunFilter { unfinished: request.all, ..api::every(&request.jobs) },
        };
        if !filter.unfinished {
            self.chosen(filter)?;
        }
        self.follow_retries(filter, caller).await?;
        let (mut runs, mut racing, mut has_task) = (Vec::new(), Vec::new(), false);
        let mut takes_later = false;
        for run in store.each_run(filter)? {
            let run = run?;
            if run.is_task(request.task.as_deref()) {
                has_task = true;
                let has_later = request.task.is_some() && run.task + 1 < run.tasks;
                takes_later = takes_later || (has_later && store.launch(run.launch)?.in_series);
                racing.extend((run.is_racing() && run.task == 0).then_some(run.launch));
                runs.extend((!run.state.is_final()).then_some((run.job, run.task)));
            }
        }
        if let Some(task) = request.task.as_ref().filter(|_| !has_task) {
            return Err(no_such_task(task));
        }
        if runs.is_empty() {
            caller.note("There is nothing to cancel: no such job is still going.");
            return Ok(());
        }
        let part = request.task.as_ref().map(|task| format!("task {task} of ")).unwrap_or_default();
        let what = part + &name_jobs(runs.iter().map(|(job, _)| *job));
        let later = if takes_later { ", and the tasks after it" } else { "" };
        caller.confirm(format!("Cancel {what}{later}?")).await?;
        let pools = store.pools_of(&filter.clone().unfinished())?;
        store.ask_to_cancel(&runs)?;
        let is_left = || store.to_cancel().map(|asked| runs.iter().any(|run| asked.contains(run)));
        self.await_release(filter, "jobs", is_left, caller).await.map_err(|error| {
            error.hint("the daemon cancels them as soon as it can; `tow jobs queue` shows when")
        })?;
        for (home, _) in pools {
            self.await_sweep_workers(&home, caller).await?;
        }
        for launch in racing {
            self.services.await_end_of_race(&store.launch(launch)?.token, caller).await?;
        }
        caller.note(format!("Cancelled {what}."));
        if takes_later {
            caller.note("The later tasks of its pipeline are cancelled with it.");
        }
        Ok(())
    }
}
