//! Answers the commands that wait for jobs to end.

use super::Daemon;
use super::listings::live_job_view;
use crate::api;
use crate::base::caller::Caller;
use crate::base::deadline::Deadline;
use crate::base::error::Result;

impl Daemon {
    pub async fn wait(&self, request: api::Wait, caller: &Caller) -> Result<api::Waited> {
        let deadline = Deadline::after(request.timeout);
        let allocation = self.allocations.named(&request.name)?;
        let ids = allocation.wait_for_jobs(&request.job_ids, deadline, caller).await?;
        let state = allocation.state();
        let view = |id| Ok(live_job_view(state.job(Some(id))?, &state));
        let jobs: Vec<_> = ids.into_iter().map(view).collect::<Result<_>>()?;
        Ok(api::Waited { code: api::outcome::of_jobs(&jobs), jobs })
    }

    pub async fn jobs_wait(
        &self,
        request: api::JobsWait,
        caller: &Caller,
    ) -> Result<api::JobsOutcome> {
        let (filter, deadline) = (api::named(&request.jobs)?, Deadline::after(request.timeout));
        let filter = self.managed.wait(filter, deadline, caller).await?;
        self.tell_used(&filter, caller).await?;
        self.conclude(&filter, None)
    }
}
