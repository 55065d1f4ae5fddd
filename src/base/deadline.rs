//! The end of a wait that the user has limited with `--timeout`.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// With `None`, it never comes.
    pub fn after(seconds: Option<u32>) -> Self {
        Self(seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into())))
    }

    /// `None` if the deadline came first.
    pub async fn until<T>(self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        match self.0 {
            Some(at) => timeout_at(at, work).await.ok().transpose(),
            None => work.await.map(Some),
        }
    }

    /// Like `until`, but long enough for a site to answer, so that a timeout of 0 still tells how things stand.
    pub async fn first_look<T>(
        self,
        look: impl Future<Output = Result<T>>,
        caller: &Caller,
    ) -> Result<Option<T>> {
        let soonest = Instant::now() + timing::LISTING;
        let seen = Self(self.0.map(|at| at.max(soonest))).until(look).await?;
        if seen.is_none() {
            caller.warn("the site has not answered in time; showing what was last known");
        }
        Ok(seen)
    }
}
