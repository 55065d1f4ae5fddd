//! Asks all sites at once, so that a dead one holds up no other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use super::{Listed, Site};
use crate::base::error::{Error, Result};
use crate::base::timing;

const LATE: &str = "it has not answered yet";

pub struct Answer<T> {
    pub name: String,
    /// `None` while the site is still being waited for.
    pub result: Option<Result<T>>,
}

impl<T> Answer<T> {
    /// With the site's name. One that was not waited for has an error.
    pub fn outcome(self) -> (String, Result<T>) {
        let hint = format!("`tow check {}` waits for it, and says why", self.name);
        (self.name, self.result.unwrap_or_else(|| Err(Error::no_answer(LATE).hint(hint))))
    }
}

/// Gives one site only so long to answer.
pub async fn within<T>(limit: Duration, asking: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, asking).await.unwrap_or_else(|_| Err(Error::no_answer(LATE)))
}

/// Asks every site at once, and returns the answers in the sites' order.
///
/// `enough` sees the answers so far each time one arrives, and may say how much longer the rest
/// are worth waiting for. A site that has not even greeted us never holds up those that answered.
pub async fn ask_all<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    sites: &[Listed],
    ask: impl Fn(Arc<Site>) -> F,
    mut enough: impl FnMut(&[Answer<T>]) -> Option<Duration>,
) -> Vec<Answer<T>> {
    let mut answers: Vec<_> =
        sites.iter().map(|l| Answer { name: l.name.clone(), result: None }).collect();
    // Spawned, so that a slow login goes on and serves the next command.
    let mut pending: FuturesUnordered<_> = (sites.iter().enumerate())
        .map(|(index, listed)| {
            let asking = listed.site.clone().map(&ask);
            tokio::spawn(async move { (index, async { asking?.await }.await) })
        })
        .collect();
    let (mut stop_at, mut give_up_on_silent_at) = (None::<Instant>, None::<Instant>);
    let until = |at: Option<Instant>| async move {
        match at {
            Some(at) => tokio::time::sleep_until(at).await,
            None => std::future::pending().await,
        }
    };
    loop {
        let all_silent = answers
            .iter()
            .zip(sites)
            .filter(|(answer, _)| answer.result.is_none())
            .all(|(_, listed)| listed.site.as_ref().is_ok_and(|site| !site.pool.has_greeted()));
        let grace_over = give_up_on_silent_at.is_some_and(|at| at <= Instant::now());
        if all_silent && grace_over {
            break;
        }
        tokio::select! {
            biased;
            next = pending.next() => {
                let Some(next) = next else { break };
                let Ok((index, result)) = next else { continue };
                // The sandbox always answers at once, and is no reason to give up on a real site.
                if result.is_ok() && sites[index].site.as_ref().is_ok_and(|site| !site.is_sandbox) {
                    give_up_on_silent_at.get_or_insert(Instant::now() + timing::SILENT_SITE_GRACE);
                }
                answers[index].result = Some(result);
                let soon = enough(&answers).map(|more| Instant::now() + more);
                stop_at = stop_at.into_iter().chain(soon).min();
            }
            () = until(stop_at) => break,
            () = until(give_up_on_silent_at), if !grace_over => {}
        }
    }
    answers
}

pub fn none_answered(mut failures: Vec<(String, Error)>) -> Error {
    if failures.len() == 1 {
        let (name, error) = failures.remove(0);
        return Error { message: format!("{name}: {}", error.message), ..error };
    }
    Error::no_answer("no site can be used")
        .details(failures.iter().map(|(name, error)| format!("{name}: {}", error.summary())))
        .hint("`tow check` gives the fix for each")
}
