//! Tells how managed jobs stand, from the database.

use std::collections::btree_map::{BTreeMap, Entry};

use serde_json::value::RawValue;

use super::Daemon;
use super::views::managed_view;
use crate::api::outcome::Conclusion;
use crate::api::views::{ManagedRow, ManagedView, SweepView};
use crate::api::{self, JobsListing, JobsLogs, JobsOutcome, JobsQueue, JobsWait};
use crate::base::caller::Caller;
use crate::base::deadline::Deadline;
use crate::base::error::{Context, Result};
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;
use crate::store::RunRecord;

/// How many of a listing's first rows can say what they have used.
const MOST_MEASURED: usize = 2000;

impl Daemon {
    pub async fn jobs_queue(&self, request: JobsQueue, caller: &Caller) -> Result<JobsListing> {
        let (store, filter) = (&self.services().store, &request.filter());
        self.freshen_jobs(filter, request.refresh, caller).await?;
        let mut sweeps = BTreeMap::new();
        let runs: Box<dyn Iterator<Item = Result<RunRecord>> + Send> = if !request.summarize {
            Box::new(store.each_run_by_launch(filter)?)
        } else {
            let mut runs = store.runs_in_brief(filter)?;
            runs.sort_by_key(|run| std::cmp::Reverse(run.launch));
            if runs.iter().any(|run| run.jobs > 1) {
                sweeps = self.sum_up_sweeps(filter)?;
            }
            Box::new(runs.into_iter().map(Ok))
        };
        let mut runs = runs.fuse();
        let newest: Vec<_> = runs
            .by_ref()
            .take(if request.used { MOST_MEASURED } else { 0 })
            .collect::<Result<_>>()?;
        let alone = newest.iter().filter(|run| !request.summarize || run.jobs == 1);
        let mut used = self.used_by(&Vec::from_iter(alone), caller).await?;
        let runs = newest.into_iter().map(Ok).chain(runs);
        let (cancelling, mut rows) = (store.to_cancel()?, String::from("["));
        let (mut waits, mut in_series) = (BTreeMap::new(), BTreeMap::new());
        for run in runs {
            let mut run = run?;
            if run.waits_in_pool() {
                run.details = match waits.entry((run.launch, run.site.clone())) {
                    Entry::Occupied(known) => Option::clone(known.get()),
                    Entry::Vacant(new) => new.insert(self.managed.why_member_waits(&run)?).clone(),
                };
            }
            if cancelling.contains(&(run.job, run.task)) {
                run.state = ManagedState::Cancelling;
            }
            if let (Entry::Vacant(new), true) = (in_series.entry(run.launch), run.tasks > 1) {
                new.insert(store.launch(run.launch)?.in_series);
            }
            let row = ManagedRow {
                job: ManagedView { used: used.remove(&(run.job, run.task)), ..managed_view(&run) },
                in_pipeline: in_series.get(&run.launch) == Some(&true),
                summary: sweeps.remove(&run.launch).filter(|_| run.jobs > 1),
            };
            rows += if rows.len() > 1 { "," } else { "" };
            rows += &serde_json::to_string(&row).context("cannot encode a job")?;
        }
        let jobs = RawValue::from_string(rows + "]").context("cannot encode the jobs")?;
        Ok(JobsListing { jobs, held_back: store.held_back()? })
    }

    /// Asks the sites about the filter's jobs, and warns of those that do not answer. Without `refresh`, a
    /// recent answer will do, and the user is asked nothing.
    async fn freshen_jobs(&self, filter: &RunFilter, refresh: bool, caller: &Caller) -> Result<()> {
        let quiet = Caller::background(caller.origin.clone());
        let (age, asker) =
            if refresh { (Default::default(), caller) } else { (timing::JOBS_FRESH, &quiet) };
        // A site's answer may change which jobs the filter chooses, so a wider one says whom to ask.
        let unfiltered = RunFilter {
            states: Vec::new(),
            launches: None,
            jobs: None,
            search: None,
            ..filter.clone()
        };
        if refresh {
            self.managed.follow_retries(&unfiltered, caller).await?;
        } else {
            self.managed.catch_starts(&unfiltered, asker).await?;
        }
        for (site, error) in self.managed.freshen(&unfiltered, age, asker).await? {
            caller.warn(format!("{site}: showing what was last known: {}", error.summary()));
        }
        if refresh {
            self.managed.look_again_at_unknown(&unfiltered, &quiet).await?;
        }
        caller.warn_all(
            self.managed
                .doubts()
                .into_iter()
                .map(|doubt| format!("showing what was last known: {doubt}")),
        );
        Ok(())
    }

    /// By the id of each launch.
    fn sum_up_sweeps(&self, filter: &RunFilter) -> Result<BTreeMap<u32, SweepView>> {
        let mut sweeps: BTreeMap<u32, SweepView> = BTreeMap::new();
        for tally in self.services().store.tally(filter)? {
            let sweep = sweeps.entry(tally.launch).or_default();
            *sweep.counts.entry(tally.state).or_default() += tally.count;
            sweep.sites.insert(tally.site);
            sweep.recoveries = sweep.recoveries.saturating_add(tally.recoveries);
            sweep.end_at = sweep.end_at.max(tally.ended_at);
        }
        Ok(sweeps)
    }

    pub async fn jobs_logs(&self, request: JobsLogs, caller: &Caller) -> Result<JobsOutcome> {
        let filter = self.managed.logs(&request, caller).await?;
        if request.follow && request.rank.is_none() {
            self.tell_used(&filter, caller).await?;
        }
        self.conclude(&filter, request.task.as_deref())
    }

    pub async fn jobs_wait(&self, request: JobsWait, caller: &Caller) -> Result<JobsOutcome> {
        let (filter, deadline) = (api::named(&request.jobs)?, Deadline::after(request.timeout));
        let filter = self.managed.wait(filter, deadline, caller).await?;
        self.tell_used(&filter, caller).await?;
        self.conclude(&filter, None)
    }

    /// With `task`, only that one counts for each job.
    pub fn conclude(&self, filter: &RunFilter, task: Option<&str>) -> Result<JobsOutcome> {
        let (store, mut conclusion) = (&self.services().store, Conclusion::default());
        for page in store.pages(filter)? {
            for job in store.runs(&page)?.chunk_by(|one, next| one.job == next.job) {
                conclusion
                    .add(job.iter().filter(|run| run.is_task(task)).map(managed_view).collect());
            }
        }
        Ok(conclusion.into())
    }
}
