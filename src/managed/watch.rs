//! A site's watcher, which runs for as long as the site has unfinished jobs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::future::join_all;
use tokio::sync::{Notify, watch};

use super::Managed;
use crate::caller::Caller;
use crate::error::{Error, Kind, Result};
use crate::store::RunFilter;
use crate::{locked, timing};

pub struct Post {
    pub site: String,
    /// Held by whoever changes the site's runs.
    pub turn: tokio::sync::Mutex<Memory>,
    wake: Notify,
    /// When the last round began, and what went wrong in it.
    last: watch::Sender<Option<(Instant, Option<Error>)>>,
    changed_at: Mutex<Instant>,
}

/// What a watcher has learned, and may forget.
#[derive(Default)]
pub struct Memory {
    /// When the site last refused a job for their number.
    pub full_at: Option<Instant>,
    /// How many to offer it next.
    pub batch: Option<usize>,
    /// By tag: when a job was first seen unable to start, or last found to have nowhere to go.
    pub stuck: HashMap<String, Instant>,
}

impl Post {
    /// Has the watcher look again soon.
    pub fn stir(&self) {
        *locked(&self.changed_at) = Instant::now();
        self.wake.notify_one();
    }
}

impl Managed {
    pub(super) fn post(self: &Arc<Self>, site: &str) -> Arc<Post> {
        let start = || {
            let post = Arc::new(Post {
                site: site.into(),
                turn: Default::default(),
                wake: Notify::new(),
                last: Default::default(),
                changed_at: Mutex::new(Instant::now()),
            });
            tokio::spawn(self.clone().watch(post.clone()));
            post
        };
        locked(&self.posts).entry(site.into()).or_insert_with(start).clone()
    }

    async fn watch(self: Arc<Self>, post: Arc<Post>) {
        loop {
            let began = Instant::now();
            let outcome = self.round(&post).await;
            let rest = match &outcome {
                Ok(busy) => !busy,
                Err(error) => error.kind == Kind::Login,
            };
            post.last.send_replace(Some((began, outcome.err())));
            // However often it is woken, Slurm gets a rest.
            let least = timing::jobs_rest(began.elapsed());
            tokio::time::sleep(least).await;
            let watched = self.changes.receiver_count() > 0;
            let pause = timing::jobs_poll(locked(&post.changed_at).elapsed(), watched);
            tokio::select! {
                () = post.wake.notified() => {}
                () = tokio::time::sleep(pause.saturating_sub(least)), if !rest => {}
            }
        }
    }

    /// Returns whether anything is in flight.
    async fn round(self: &Arc<Self>, post: &Post) -> Result<bool> {
        let mut memory = post.turn.lock().await;
        let filter =
            RunFilter { unfinished: true, site: Some(post.site.clone()), ..RunFilter::default() };
        let mut runs = self.services.store.runs(&filter)?;
        let Some(newest) = runs.last() else { return Ok(false) };
        let caller = self.background();
        let site = self.site_of(newest, &caller).await?;
        let before = runs.clone();
        let waiting = self.poll(&site, &mut runs, &caller).await?;
        let ended = runs.iter().filter(|run| run.state.is_final()).count();
        if ended > 0 && memory.full_at.take().is_some() {
            memory.batch = Some(ended);
        }
        self.relocate(&site, &mut runs, &waiting, &mut memory, &caller).await?;
        self.feed(&site, &mut runs, &mut memory, &caller).await?;
        self.forget_secrets(&site, &runs, &caller).await?;
        if runs
            .iter()
            .zip(&before)
            .any(|(new, old)| (new.state, &new.slot) != (old.state, &old.slot))
        {
            *locked(&post.changed_at) = Instant::now();
        }
        Ok(true)
    }

    /// Waits for news of these runs that is younger than `age`. Returns why some is missing.
    pub async fn freshen(
        self: &Arc<Self>,
        filter: &RunFilter,
        age: std::time::Duration,
        caller: &Caller,
    ) -> Result<Vec<(String, Error)>> {
        let asked_at = Instant::now();
        let limit = if caller.is_background() { timing::LISTING } else { timing::CALL };
        let sites = self.services.store.busy_sites(filter)?;
        let news = async |site: &String| {
            let post = self.post(site);
            let mut rounds = post.last.subscribe();
            let last = rounds.borrow().clone();
            if last.as_ref().is_none_or(|(began, _)| began.elapsed() > age / 4) {
                post.wake.notify_one();
            }
            if last.is_some_and(|(_, trouble)| trouble.is_some()) {
                let own = RunFilter {
                    site: Some(site.clone()),
                    unfinished: true,
                    launches: Some(1),
                    ..RunFilter::default()
                };
                for run in self.services.store.runs_in_brief(&own)?.iter().take(1) {
                    self.site_of(run, caller).await?;
                }
                post.wake.notify_one();
            }
            let fresh = |last: &Option<(Instant, Option<Error>)>| {
                last.as_ref().is_some_and(|(began, trouble)| {
                    *began >= asked_at || (trouble.is_none() && *began + age >= asked_at)
                })
            };
            let last = rounds.wait_for(fresh).await.ok().and_then(|last| last.clone());
            last.and_then(|(_, trouble)| trouble).map_or(Ok(()), Err)
        };
        let late = |_| Err(Error::no_answer("it has not answered yet"));
        let each = sites
            .iter()
            .map(async |site| tokio::time::timeout(limit, news(site)).await.unwrap_or_else(late));
        let outcomes = join_all(each).await;
        Ok(sites
            .into_iter()
            .zip(outcomes)
            .filter_map(|(site, outcome)| Some((site, outcome.err()?)))
            .collect())
    }
}
