//! What work uses of its nodes. Each node's worker keeps a record on shared storage, and this reads those on demand.
//!
//! A record is a Slurm job's. A job in an allocation, or a pool's member, has the part of it in which it ran.

mod ledger;
mod records;
mod top;

use self::records::Detail;
use crate::api::MetricsView;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::plan::Placement;
use crate::model::usage::{Record, Request, Used};
use crate::script::layout::Hold;
use crate::store::{AllocationRecord, JobRecord, RunRecord, SiteKey};
use crate::work::managed::Pool;
use crate::work::services::Services;

/// Some work, and where its records are.
#[derive(Clone)]
pub struct Subject {
    site: SiteKey,
    dir: String,
    /// The directory is an allocation's, and the records are those of all its holds.
    has_holds: bool,
    /// `None` is all.
    attempt: Option<u32>,
    /// From when to when it shared that Slurm job.
    window: Option<(i64, Option<i64>)>,
    /// Says which of the nodes and GPUs were its own.
    ranks_file: Option<String>,
    request: Request,
    nodes: u32,
    gpu: Option<String>,
}

impl Subject {
    fn new(site: SiteKey, dir: String, attempt: u32, placement: &Placement) -> Self {
        Self {
            site,
            dir,
            has_holds: false,
            attempt: Some(attempt),
            window: None,
            ranks_file: None,
            request: placement.into(),
            nodes: placement.nodes,
            gpu: placement.gpu.as_ref().map(|gpu| gpu.name.clone()),
        }
    }

    /// Its present hold.
    pub fn of_allocation(record: &AllocationRecord) -> Self {
        Self::new(record.site_key(), record.hold_dir().to_string(), 0, &record.placement)
    }

    /// `None` until it has started.
    pub fn of_job(record: &AllocationRecord, job: &JobRecord) -> Option<Self> {
        let whole = Self::of_allocation(record);
        let gpus = if job.gpus > 0 { job.gpus } else { whole.request.gpus };
        Some(Self {
            dir: Hold::new(&record.dir, job.hold).to_string(),
            window: Some((job.started_at?, job.ended_at)),
            ranks_file: Some(format!("{}/ranks", record.job_dir(job))),
            request: Request { gpus, ..whole.request },
            ..whole
        })
    }

    pub fn is_shared(&self) -> bool {
        self.window.is_some()
    }
}

impl Services {
    /// For each run, in order. `None` for one that has not begun.
    pub fn subjects_of<'a>(
        &self,
        runs: impl IntoIterator<Item = &'a RunRecord>,
    ) -> Result<Vec<Option<Subject>>> {
        let (store, mut all) = (&self.store, Vec::new());
        let (mut last_launch, mut pool) = (None::<crate::store::LaunchRecord>, None);
        for run in runs {
            let launch = match last_launch.take().filter(|launch| launch.id == run.launch) {
                Some(launch) => launch,
                None => {
                    let launch = store.launch(run.launch)?;
                    pool = Pool::of(store, &launch)?;
                    launch
                }
            };
            let placement = &launch.target(&run.site).stage(run).placement;
            let own = Subject::new(run.site_key(), run.dir.clone(), run.attempt, placement);
            all.push(match (run.seat().zip(run.started_at).zip(pool.as_ref()), run.as_member()) {
                (Some(((seat, from), pool)), _) => pool.worker(store, seat.worker)?.map(|worker| {
                    let window = Some((from, run.ended_at));
                    Subject { dir: worker.dir, attempt: Some(seat.attempt), window, ..own }
                }),
                (None, None) if run.has_begun || run.attempt > 0 => Some(own),
                _ => None,
            });
            last_launch = Some(launch);
        }
        Ok(all)
    }

    pub async fn metrics(&self, subject: Option<Subject>, caller: &Caller) -> Result<MetricsView> {
        let subjects = Vec::from_iter(subject);
        let found = self.read_records(&subjects, Detail::All, timing::CALL, caller).await.pop();
        let records = found.transpose()?.unwrap_or_default().records;
        let requested = subjects.first().map(|own| own.request).unwrap_or_default();
        Ok(MetricsView {
            requested,
            nodes: records.iter().map(Record::readings).collect(),
            used: Used::of(&records, requested),
            is_shared: subjects.iter().any(Subject::is_shared),
        })
    }

    /// For each subject, in order, as far as its site answers soon.
    pub async fn used(&self, subjects: &[Subject], caller: &Caller) -> Vec<Result<Option<Used>>> {
        let quiet = Caller::background(caller.origin.clone());
        let found = self.read_records(subjects, Detail::Last, timing::LISTING, &quiet).await;
        let used = |(own, found): (&Subject, Result<records::Found>)| {
            Ok(Used::of(&found?.records, own.request))
        };
        subjects.iter().zip(found).map(used).collect()
    }

    /// Says what a job that has ended has used, if it lasted long enough to be measured.
    pub async fn tell_used(
        &self,
        subject: Option<Subject>,
        task: Option<u32>,
        (started_at, ended_at): (Option<i64>, Option<i64>),
        has_succeeded: bool,
        caller: &Caller,
    ) {
        let is_long = |(from, to): (i64, i64)| to - from >= timing::MEASURED_JOB;
        let Some(subject) = subject.filter(|_| started_at.zip(ended_at).is_some_and(is_long))
        else {
            return;
        };
        let is_shared = subject.is_shared();
        let Some(Ok(Some(used))) = self.used(&[subject], caller).await.pop() else { return };
        caller.note(match task {
            Some(task) => format!("Task {task} used: {used}."),
            None if is_shared => format!("Used while it ran: {used}."),
            None => format!("Used: {used}."),
        });
        for advice in used.advice().into_iter().filter(|_| has_succeeded && !is_shared) {
            caller.note(format!("hint: {advice}"));
        }
    }
}
