//! How the work stands that a notice waits for, by the store.

use std::collections::BTreeMap;

use crate::api::outcome::summary;
use crate::base::error::Result;
use crate::model::filter::RunFilter;
use crate::model::state::{JobState, ManagedState, Reason};
use crate::store::notices::Awaited;
use crate::store::{AllocationRecord, JobRecord, LaunchRecord, Phase, RunRecord, SiteKey, Store};
use crate::work::managed::Pool;

pub struct News {
    pub title: String,
    pub standing: Standing,
    /// Where its batch scripts may have left marks.
    pub dirs: Vec<(SiteKey, String)>,
    /// A site that can mail of it, and options with which sbatch takes a job there.
    pub mail_site: (SiteKey, Vec<String>),
}

pub enum Standing {
    Waiting,
    Running,
    Ended(End),
}

pub struct End {
    pub status: String,
    /// The status with its cause.
    pub words: String,
    pub is_cancelled: bool,
}

fn ended(status: impl ToString, is_cancelled: bool, cause: Option<String>) -> Standing {
    let status = status.to_string();
    let words = cause.map_or(status.clone(), |cause| format!("{status}: {cause}"));
    Standing::Ended(End { status, words, is_cancelled })
}

impl News {
    /// `None` if there is nothing to tell any more.
    pub fn of(work: &Awaited, store: &Store) -> Result<Option<Self>> {
        match work {
            Awaited::Launch(token) => {
                store.launch_with_token(token)?.map(|own| Self::of_launch(&own, store)).transpose()
            }
            Awaited::Allocation { name, job } => {
                let Some(record) = store.latest_allocation(name)? else { return Ok(None) };
                let job = store.jobs(&record.id)?.into_iter().find(|own| Some(own.id) == *job);
                Ok(Self::of_allocation(&record, job))
            }
        }
    }

    fn of_launch(launch: &LaunchRecord, store: &Store) -> Result<Self> {
        let all = RunFilter::launch(launch);
        let counts = store.count_by_state(&all)?;
        let own_workers = Pool::of(store, launch)?.filter(|pool| !pool.is_named());
        let is_over = !counts.is_empty()
            && counts.keys().all(|state| state.is_final())
            && !own_workers.map_or(Ok(false), |pool| pool.is_busy(store))?;
        let standing = if is_over {
            Self::end_of(launch, &counts, store)?
        } else if counts.keys().all(|state| *state == ManagedState::Pending) {
            Standing::Waiting
        } else {
            Standing::Running
        };
        let sites = store.sites(&all)?;
        let first = sites.first().map_or(&launch.targets[0], |key| launch.target(&key.name));
        let dir_on = |key: &SiteKey| (key.clone(), launch.dir(launch.target(&key.name)));
        Ok(Self {
            title: launch.notified().title(),
            standing,
            dirs: sites.iter().map(dir_on).collect(),
            mail_site: (first.key(), first.stages[0].trial()),
        })
    }

    fn end_of(
        launch: &LaunchRecord,
        counts: &BTreeMap<ManagedState, u32>,
        store: &Store,
    ) -> Result<Standing> {
        let all = RunFilter::launch(launch);
        let bad = Vec::from_iter(
            counts.keys().copied().filter(|state| *state != ManagedState::Succeeded),
        );
        let failed = Vec::from_iter(bad.iter().copied().filter(|state| state.is_failed()));
        let states = if failed.is_empty() { bad } else { failed };
        let mut runs = store.runs(&RunFilter { states: states.clone(), jobs: Some(1), ..all })?;
        // These only follow another task's end.
        runs.retain(|run| {
            states.contains(&run.state)
                && !matches!(run.reason, Some(Reason::PrimaryEnded | Reason::EarlierTask))
        });
        let status = match runs.first() {
            None => ManagedState::Succeeded,
            Some(run) if run.state.is_failed() => ManagedState::Failed,
            Some(_) => ManagedState::Cancelled,
        };
        let cause = |run: &RunRecord| {
            let job = match (run.jobs, run.tasks) {
                (2.., _) => format!("job {}: ", run.job),
                (_, 2..) => format!("task {}: ", run.task),
                _ => String::new(),
            };
            let phase = if run.state == ManagedState::FailedSetup { "setup: " } else { "" };
            Some(format!("{job}{phase}{}", run.explanation()?))
        };
        let cause = runs.first().filter(|run| run.state.is_failed()).and_then(cause);
        let parts = (launch.jobs > 1).then(|| summary(counts)).into_iter().chain(cause);
        let cause = parts.reduce(|counts, cause| format!("{counts}; {cause}"));
        Ok(ended(status, status == ManagedState::Cancelled, cause))
    }

    /// It ends with its launch's job. One with no job ends with its nodes, unless the user gave those back.
    fn of_allocation(record: &AllocationRecord, job: Option<JobRecord>) -> Option<Self> {
        let title = job
            .as_ref()
            .map_or(record.name.clone(), |job| format!("{} (job {})", record.name, job.id));
        let standing = match (job, &record.phase) {
            (Some(job), _) if job.state.is_final() => {
                let code =
                    job.exit_code.filter(|code| *code != 0).map(|code| format!("exit code {code}"));
                let cause = job.reason.and_then(Reason::cutting_short).or(code);
                ended(job.state, job.state == JobState::Cancelled, cause)
            }
            (None, Phase::Ended { .. }) if record.is_leaving() && record.idled_at.is_none() => {
                return None;
            }
            (None, Phase::Ended { why, .. }) if record.fallback.is_none() => {
                ended("STOPPED", false, Some(why.clone()))
            }
            (_, Phase::Running { ready: true, .. }) => Standing::Running,
            _ => Standing::Waiting,
        };
        Some(Self {
            title,
            standing,
            dirs: Vec::new(),
            mail_site: (record.site_key(), record.blueprint.own_arguments()),
        })
    }
}
