//! Requests about managed jobs.

use std::num::NonZeroU32;

use super::TaskRequest;
use super::outcome::Conclusion;
use crate::base::error::{Error, Result};
use crate::model::filter::{RunFilter, RunKind};
use crate::model::state::ManagedState;
use crate::model::task::{Assignment, Member};

requests! {
    /// Submits a managed job, a pipeline, a group or a sweep. After a dry run there are no `job_ids`.
    pub struct JobsLaunch {
        pub task: TaskRequest,
        pub name: Option<String>,
        /// Copies of each combination.
        pub num_jobs: Option<NonZeroU32>,
        /// The values of each swept variable. The last varies fastest.
        #[serde(default)] pub sweep: Vec<Vec<Assignment>>,
        /// The variables of each env file, which varies slowest.
        #[serde(default)] pub env_files: Vec<Member>,
        pub max_parallel: Option<NonZeroU32>,
        #[serde(default)] pub dryrun: bool,
        #[serde(default)] pub retry_until_up: bool,
        /// It starts when these have succeeded, and is cancelled if one ends otherwise.
        #[serde(default)] pub depends_on: Vec<Which>,
        /// Queue on every site that fits, and keep the first to get nodes.
        #[serde(default)] pub race: bool,
        /// Run the jobs on so many batch jobs, each of which runs `setup` once.
        pub workers: Option<NonZeroU32>,
        /// Run them on the workers of this pool.
        pub pool: Option<String>,
        /// An address or a webhook's URL, to be told of a start after a long wait and of the end; or `none`.
        pub notify: Option<String>,
    }

    /// Submits a plain sbatch script as a managed job, or its array as a sweep.
    pub struct Sbatch {
        /// Its path here, for messages and for the job's name.
        pub name: String,
        pub text: String,
        #[serde(default)] pub arguments: Vec<String>,
        /// Those of `tow sbatch`, by their names with underscores, such as `{"time": "4h"}`. `workdir` is `.` unless given.
        #[serde(default)] pub flags: indexmap::IndexMap<String, String>,
        #[serde(default)] pub variables: Vec<Assignment>,
        /// Settings: each is `dotted.key=value` or a file.
        #[serde(default)] pub config: Vec<String>,
        #[serde(default)] pub depends_on: Vec<Which>,
        #[serde(default)] pub dryrun: bool,
        /// An address or a webhook's URL, to be told of a start after a long wait and of the end; or `none`.
        pub notify: Option<String>,
    }

    /// Lists managed jobs, newest launch first.
    #[derive(Default)]
    pub struct JobsQueue {
        #[serde(default)] pub jobs: Vec<Which>,
        /// Words that must all match. Each is part of a name or label, a parameter's whole `NAME=VALUE`, or ids.
        pub search: Option<String>,
        #[serde(default)] pub states: Vec<ManagedState>,
        #[serde(default)] pub skip_finished: bool,
        pub site: Option<String>,
        /// Submitted from this time on, in seconds since the epoch.
        pub after: Option<i64>,
        pub before: Option<i64>,
        /// A sweep is one row: its first job, with a `summary`.
        #[serde(default)] pub summarize: bool,
        /// With `summarize`, the newest so many launches; without, the lowest so many ids.
        pub limit: Option<u32>,
        /// Only the newest so many launches.
        pub launches: Option<u32>,
        #[serde(default)] pub refresh: bool,
        /// Reads from the sites what the first 2,000 have used.
        #[serde(default)] pub used: bool,
    }

    /// Sends the output of a job, or of several in turn. With no `job` or `jobs`, it is the newest launch.
    pub struct JobsLogs {
        /// A name or glob means its newest launch.
        pub job: Option<Which>,
        #[serde(default)] pub jobs: Vec<Which>,
        /// Only this task of each job, by number or name.
        pub task: Option<String>,
        #[serde(default)] pub follow: bool,
        #[serde(default)] pub tail: u32,
        #[serde(default)] pub color: bool,
        /// Only this rank's output, without labels.
        pub rank: Option<u32>,
    }

    /// Tells how managed jobs stand, without waiting. With no `jobs`, it is the newest launch.
    pub struct JobsStatus {
        #[serde(default)] pub jobs: Vec<Which>,
        /// Only this task of each job, by number or name.
        pub task: Option<String>,
    }

    /// Waits until the jobs have ended.
    pub struct JobsWait {
        pub jobs: Vec<Which>,
        /// Answer after so many seconds at the latest. The `code` is then 101, and the jobs go on.
        pub timeout: Option<u32>,
    }

    /// Cancels managed jobs. Takes `jobs`, `pool` or `all`.
    pub struct JobsCancel {
        #[serde(default)] pub jobs: Vec<Which>,
        #[serde(default)] pub all: bool,
        pub pool: Option<String>,
        pub task: Option<String>,
    }

    /// Runs the failed ones again.
    pub struct JobsRetry {
        pub jobs: Vec<Which>,
        /// Cancelled ones too.
        #[serde(default)] pub cancelled: bool,
        /// New values, and the secrets, which are not kept: those of all jobs, and each env file's.
        #[serde(default)] pub variables: Vec<Assignment>,
        #[serde(default)] pub env_files: Vec<Member>,
        /// A local directory to lay over each job's workdir.
        pub workdir: Option<String>,
        /// New resources, each written as its flag is.
        pub gpus: Option<String>,
        pub memory: Option<String>,
        pub time: Option<String>,
    }

    /// Fetches outputs, and gives the local path. With no `jobs`, it is the newest launch.
    pub struct JobsGather {
        #[serde(default)] pub jobs: Vec<Which>,
        /// Below each job's workdir. Without it, the logs are fetched.
        pub remote: Option<String>,
        pub local: String,
    }

    /// Reads one JSON or CSV file of each job, and gives a row for each job.
    pub struct JobsResults {
        pub jobs: Vec<Which>,
        /// Below each job's workdir. `$NAME` stands for the job's parameter of that name.
        pub file: String,
        /// A column of `tow jobs results`. With `-` before it, the highest comes first.
        pub sort: Option<String>,
    }

    /// An id, a pair of first and last id, or a name or glob.
    #[derive(Clone)]
    #[serde(untagged, expecting = "an id, a pair of first and last id, or a name")]
    pub enum Which {
        Id(u32),
        Range(u32, u32),
        Name(String),
    }
}

replies! {
    pub struct JobsLaunched {
        pub job_ids: Vec<u32>,
    }

    pub struct JobsListing {
        // It is written row by row, since there may be 100,000.
        #[cfg_attr(test, schemars(with = "Vec<super::views::ManagedRow>"))]
        pub jobs: Box<serde_json::value::RawValue>,
        /// Jobs that only the daemon has so far.
        pub held_back: u32,
    }

    /// How some managed jobs stand.
    pub struct JobsOutcome {
        /// A state that is not final, or else the worst.
        pub status: ManagedState,
        /// What `tow jobs wait` would exit with.
        pub code: u8,
        #[serde(flatten)]
        pub conclusion: Conclusion,
    }
}

impl From<Conclusion> for JobsOutcome {
    fn from(conclusion: Conclusion) -> Self {
        Self { status: conclusion.state(), code: conclusion.code(), conclusion }
    }
}

/// Every launch that has one of the names.
pub fn every(jobs: &[Which]) -> RunFilter {
    let mut filter = RunFilter { kinds: RunKind::JOBS, ..RunFilter::default() };
    for which in jobs {
        match which {
            Which::Id(id) => filter.ids.push((*id, *id)),
            Which::Range(first, last) => filter.ids.push((*first, *last)),
            Which::Name(name) => filter.names.push(name.clone()),
        }
    }
    filter
}

/// One plain name stands for its newest launch, and nothing for the newest of all.
pub fn newest(jobs: &[Which]) -> RunFilter {
    let is_one =
        matches!(jobs, [Which::Name(name)] if !name.contains(['*', '?'])) || jobs.is_empty();
    RunFilter { launches: is_one.then_some(1), ..every(jobs) }
}

/// Like `newest`, for a request that must name some.
pub fn named(jobs: &[Which]) -> Result<RunFilter> {
    if jobs.is_empty() {
        return Err(Error::usage("no job is named")
            .hint("give an id, a sweep's range or a name from `tow jobs queue`"));
    }
    Ok(newest(jobs))
}

impl JobsLaunch {
    /// One job, with no option.
    pub fn of(task: TaskRequest) -> Self {
        Self {
            task,
            name: None,
            num_jobs: None,
            sweep: Vec::new(),
            env_files: Vec::new(),
            max_parallel: None,
            dryrun: false,
            retry_until_up: false,
            depends_on: Vec::new(),
            race: false,
            workers: None,
            notify: None,
            pool: None,
        }
    }
}

impl JobsQueue {
    pub fn filter(&self) -> RunFilter {
        RunFilter {
            search: self.search.clone(),
            states: self.states.clone(),
            unfinished: self.skip_finished,
            site: self.site.clone(),
            after: self.after,
            before: self.before,
            launches: self.launches.or(self.limit.filter(|_| self.summarize)),
            jobs: self.limit.filter(|_| !self.summarize),
            ..every(&self.jobs)
        }
    }
}

impl JobsLogs {
    pub fn filter(&self) -> Result<RunFilter> {
        match &self.job {
            None => Ok(newest(&self.jobs)),
            Some(_) if !self.jobs.is_empty() => {
                Err(Error::usage("both `job` and `jobs` are given").hint("keep one"))
            }
            Some(job) => Ok(RunFilter {
                launches: (!matches!(job, Which::Range(..))).then_some(1),
                ..every(std::slice::from_ref(job))
            }),
        }
    }
}
