//! How managed jobs stand at this moment, for the commands that do not wait for their end.

use std::sync::Arc;

use super::Managed;
use super::words::{no_such_task, warn_of_stale};
use crate::api::{self, JobsStatus, Which};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::store::{RunRecord, removed_job};

impl Managed {
    /// Brings the jobs up to date, and returns which those are.
    pub async fn status(
        self: &Arc<Self>,
        request: &JobsStatus,
        caller: &Caller,
    ) -> Result<RunFilter> {
        let filter = self.pinned(&api::newest(&request.jobs))?;
        self.follow_retries(&filter, caller).await?;
        warn_of_stale(self.freshen(&filter, Default::default(), caller).await?, caller);
        self.find_task(&filter, request.task.as_deref()).map(|_| filter)
    }

    /// The first run, or the named task, of the one job that `which` must stand for.
    pub async fn one_job(
        self: &Arc<Self>,
        which: Which,
        task: Option<&str>,
        caller: &Caller,
    ) -> Result<RunRecord> {
        let filter = api::newest(&[which]);
        if let [first, .., last] = self.chosen(&filter)?[..] {
            return Err(Error::usage(format!("that is several jobs, from {first} to {last}"))
                .hint(format!("name one by its id, such as {first}")));
        }
        self.follow_retries(&filter, caller).await?;
        self.find_task(&filter, task)
    }

    fn find_task(&self, filter: &RunFilter, task: Option<&str>) -> Result<RunRecord> {
        let mut runs = self.services.store.each_run(filter)?;
        runs.find(|run| run.as_ref().map_or(true, |run| run.is_task(task)))
            .unwrap_or_else(|| Err(no_such_task(task.unwrap_or_default())))
    }

    /// With no `task`, it is the first that has not ended, and a primary one if there is any.
    pub async fn current_run(
        self: &Arc<Self>,
        job: u32,
        task: Option<u32>,
        caller: &Caller,
    ) -> Result<RunRecord> {
        let filter = RunFilter::job(job);
        if let Some((_, error)) = self.freshen(&filter, timing::NOTICEABLE, caller).await?.pop() {
            return Err(error);
        }
        let runs = self.services.store.runs(&filter)?.into_iter();
        runs.filter(|run| task.is_none_or(|task| task == run.task))
            .min_by_key(|run| (run.state.is_final(), run.auxiliary, !run.state.is_failed()))
            .ok_or_else(|| removed_job(job))
    }
}
