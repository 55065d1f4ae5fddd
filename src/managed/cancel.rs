//! `jobs cancel`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Managed;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::store::{RunFilter, RunRecord};
use crate::{text, timing};

#[derive(Serialize, Deserialize)]
pub struct CancelJobs {
    pub filter: RunFilter,
    /// Only this task of each job, by number or name.
    pub task: Option<String>,
    pub yes: bool,
}

impl RunRecord {
    pub(super) fn is_task(&self, word: &str) -> bool {
        self.task.to_string() == word || self.task_name.as_deref() == Some(word)
    }
}

/// "job 7" or "12 jobs".
pub fn named(runs: &[RunRecord]) -> String {
    match runs.iter().map(|run| run.job).collect::<BTreeSet<_>>() {
        jobs if jobs.len() == 1 => format!("job {}", runs[0].job),
        jobs => text::count(jobs.len(), "job"),
    }
}

impl Managed {
    pub async fn cancel(self: &Arc<Self>, request: CancelJobs, caller: &Caller) -> Result<()> {
        let (store, filter) = (&self.services.store, &request.filter);
        let mut runs = if filter.unfinished { store.runs(filter)? } else { self.chosen(filter)? };
        if let Some(task) =
            request.task.as_ref().filter(|task| !runs.iter().any(|run| run.is_task(task)))
        {
            return Err(Error::new(format!("there is no task {task}"))
                .kind(crate::error::Kind::NoSuchJob)
                .hint("`tow jobs queue` lists each job's tasks"));
        }
        let part = request.task.as_ref().map(|task| format!("task {task} of ")).unwrap_or_default();
        runs.retain(|run| {
            !run.state.is_final() && request.task.as_ref().is_none_or(|task| run.is_task(task))
        });
        if runs.is_empty() {
            caller.note("There is nothing to cancel: no such job is still going.");
            return Ok(());
        }
        caller.confirm(request.yes, format!("Cancel {part}{}?", named(&runs))).await?;
        store.ask_to_cancel(&runs)?;
        let mut changes = self.changes.subscribe();
        let ended = async {
            while runs.iter().any({
                let asked = store.to_cancel()?;
                move |run| asked.contains(&(run.job, run.task))
            }) {
                if let Some((site, error)) =
                    self.freshen(filter, Duration::ZERO, caller).await?.pop()
                {
                    return Err(error.details([format!("so its jobs may still run on {site}")]));
                }
                let _ = tokio::time::timeout(timing::NOTICEABLE / 4, changes.changed()).await;
            }
            Ok(())
        };
        let late = |_| Err(Error::no_answer("Slurm has not let go yet"));
        let outcome = caller
            .unless_gone(async {
                tokio::time::timeout(timing::RELEASE, ended).await.unwrap_or_else(late)
            })
            .await;
        outcome.map_err(|error| {
            error.hint("the daemon cancels them as soon as it can; `tow jobs queue` shows when")
        })?;
        caller.note(format!("Cancelled {part}{}.", named(&runs)));
        Ok(())
    }
}
