//! Answers the commands that wait for jobs to end.

use super::Daemon;
use crate::api;
use crate::base::caller::Caller;
use crate::base::error::Result;

impl Daemon {
    pub async fn wait(&self, _request: api::Wait, _caller: &Caller) -> Result<api::Waited> {
        Err(crate::base::error::Error::bug())
    }

    pub async fn jobs_wait(
        &self,
        request: api::JobsWait,
        caller: &Caller,
    ) -> Result<api::JobsOutcome> {
        self.conclude(&self.managed.wait(api::named(&request.jobs)?, caller).await?, None)
    }
}
