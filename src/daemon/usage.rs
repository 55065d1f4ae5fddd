//! Answers what work uses of its nodes.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::Daemon;
use crate::api::{self, Activity, MetricsView, UsageRow};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::timing;
use crate::model::filter::{RunFilter, RunKind};
use crate::model::state::{JobState, ManagedState};
use crate::model::usage::Used;
use crate::store::{AllocationRecord, JobRecord, RunRecord};
use crate::work::usage::Subject;

impl Daemon {
    pub async fn top(&self, request: api::Top, caller: &Caller) -> Result<Vec<Activity>> {
        let quiet = Caller::background(caller.origin.clone());
        self.catch_up(timing::JOBS_FRESH, &quiet).await?;
        self.services().top(&request.names, &quiet).await
    }

    pub async fn usage(&self, request: api::Usage, caller: &Caller) -> Result<Vec<UsageRow>> {
        self.catch_up(Duration::ZERO, &Caller::background(caller.origin.clone())).await?;
        self.services().usage(request.since, caller).await
    }

    /// Brings the stored states up to date, as far as the sites answer soon. Reading the records then tells of any that does not.
    async fn catch_up(&self, age: Duration, quiet: &Caller) -> Result<()> {
        let (allocations, all) = (self.allocations.all(), RunFilter::default());
        let of_allocations = super::allocations::freshen(&allocations, false, quiet);
        tokio::join!(of_allocations, self.managed.freshen(&all, age, quiet)).1.map(drop)
    }

    pub async fn metrics(&self, request: api::Metrics, caller: &Caller) -> Result<MetricsView> {
        let api::Metrics { name, job_id, job, task, pool, worker_id } = request;
        let services = self.services();
        let subject = match (name, job, pool.zip(worker_id)) {
            (Some(name), None, None) => {
                let state = self.allocations.named(&name)?.state();
                match job_id {
                    Some(_) => Subject::of_job(&state.record, state.job(job_id)?),
                    None => Some(Subject::of_allocation(&state.record)),
                }
            }
            (None, Some(job), None) => {
                let mut runs = services.store.runs(&RunFilter::job(job).of_kinds(RunKind::JOBS))?;
                runs.retain(|run| run.is_task(task.as_deref()));
                let run =
                    runs.iter().rfind(|run| run.has_begun).or(runs.first()).ok_or_else(|| {
                        Error::new(format!("there is no such task or managed job {job}"))
                            .kind(Kind::NoSuchJob)
                            .hint("`tow jobs queue` lists them")
                    })?;
                services.subjects_of([run])?.pop().flatten()
            }
            (None, None, Some((pool, number))) => {
                services.subjects_of([&self.managed.pool_worker(&pool, number)?])?.pop().flatten()
            }
            _ => {
                return Err(Error::usage("the request does not name one thing to measure")
                    .hint("give `name`, or `job`, or `pool` and `worker_id`"));
            }
        };
        services.metrics(subject, caller).await
    }

    /// By job and task, for those that have been measured.
    pub(super) async fn used_by(
        &self,
        runs: &[&RunRecord],
        caller: &Caller,
    ) -> Result<HashMap<(u32, u32), Used>> {
        let subjects = self.services().subjects_of(runs.iter().copied())?;
        let with_subject = runs.iter().zip(subjects).filter_map(|(run, own)| Some((run, own?)));
        let (runs, subjects): (Vec<&&RunRecord>, Vec<_>) = with_subject.unzip();
        let (mut all, mut failures) = (HashMap::new(), BTreeMap::new());
        for (run, used) in runs.into_iter().zip(self.services().used(&subjects, caller).await) {
            match used {
                Ok(used) => all.extend(used.map(|used| ((run.job, run.task), used))),
                Err(error) => drop(failures.insert(&run.site, error)),
            }
        }
        let warning = |(site, error): (_, Error)| {
            format!("{site}: cannot tell what jobs have used: {}", error.summary())
        };
        caller.warn_all(failures.into_iter().map(warning));
        Ok(all)
    }

    /// Says what a job in an allocation has used, if it has ended.
    pub(super) async fn tell_job_used(
        &self,
        record: &AllocationRecord,
        job: &JobRecord,
        caller: &Caller,
    ) {
        let (subject, times) = (Subject::of_job(record, job), (job.started_at, job.ended_at));
        self.services()
            .tell_used(subject, None, times, job.state == JobState::Succeeded, caller)
            .await;
    }

    /// Says what each task has used, if the filter has one job and that has ended.
    pub(super) async fn tell_used(&self, filter: &RunFilter, caller: &Caller) -> Result<()> {
        let services = self.services();
        let runs = services.store.runs(&RunFilter { jobs: Some(2), ..filter.clone() })?;
        if runs.iter().all(|run| run.job == runs[0].job && run.state.is_final()) {
            for (run, subject) in runs.iter().zip(services.subjects_of(&runs)?) {
                let (times, has_succeeded) =
                    ((run.started_at, run.ended_at), run.state == ManagedState::Succeeded);
                let task = (run.tasks > 1).then_some(run.task);
                services.tell_used(subject, task, times, has_succeeded, caller).await;
            }
        }
        Ok(())
    }
}
