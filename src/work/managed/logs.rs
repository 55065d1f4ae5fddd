//! `jobs logs`, which reads shared storage from the login node.

use std::sync::Arc;
use std::time::Instant;

use super::Managed;
use super::words::name_jobs;
use crate::api::JobsLogs;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::slurm::container;
use crate::model::state::{ManagedState, Reason};
use crate::script::layout;
use crate::store::{LaunchRecord, RunRecord, removed_job};
use crate::work::logs::{Read, Reader, Style};

impl Managed {
    /// Shows each job's tasks in turn, and returns which jobs those were.
    pub async fn logs(self: &Arc<Self>, request: &JobsLogs, caller: &Caller) -> Result<RunFilter> {
        let mut filter = request.filter()?;
        let mut jobs = self.chosen(&filter)?;
        if filter.ids.is_empty() && filter.names.is_empty() && jobs.len() > 1 {
            let (first, last) = (jobs[0], jobs.split_off(jobs.len() - 1)[0]);
            caller.note(format!("Showing job {last}, the last of its sweep; `tow jobs logs {first}-{last}` shows all."));
            jobs = vec![last];
        }
        filter = filter.narrowed_to(&jobs);
        self.follow_retries(&filter, caller).await?;
        let mut shown = false;
        for job in &jobs {
            let mut runs = self.services.store.runs(&RunFilter::job(*job))?;
            runs.retain(|run| run.is_task(request.task.as_deref()));
            runs.sort_by_key(|run| run.auxiliary);
            if let Some(rank) = request.rank {
                self.keep_those_with_rank(&mut runs, rank)?;
            }
            if let Some(run) = runs.first().filter(|_| jobs.len() > 1) {
                caller.note(format!("Job {job}: {} {}", run.name, run.label).trim_end());
            }
            for run in &runs {
                self.show_log((*job, run.task as usize), jobs.len() > 1, request, caller).await?;
                shown = true;
                if jobs.len() == 1 {
                    self.show_broken_worker(*job, request, caller).await?;
                }
            }
        }
        if !shown {
            let (which, task) =
                (name_jobs(jobs.iter().copied()), request.task.as_deref().unwrap_or_default());
            return Err(Error::new(format!("there is no task {task} in {which}"))
                .kind(Kind::NoSuchJob)
                .hint(format!("`tow jobs queue {}` lists its tasks", jobs[0])));
        }
        Ok(filter)
    }

    /// Keeps those of one job's runs that have this rank, and fails if none has.
    fn keep_those_with_rank(&self, runs: &mut Vec<RunRecord>, rank: u32) -> Result<()> {
        let Some(RunRecord { job, launch, .. }) = runs.first().cloned() else { return Ok(()) };
        if runs[0].is_script {
            return Err(Error::usage(format!("job {job} is an sbatch script, which has one log"))
                .hint("leave out --rank; `srun --label` in the script marks each task's lines"));
        }
        let launch = self.services.store.launch(launch)?;
        let ranks = |run: &RunRecord| count_ranks(&launch, run);
        let most = runs.iter().map(ranks).max().unwrap_or(1);
        if rank >= most {
            return Err(Error::usage(format!("job {job} has no rank {rank}"))
                .hint(format!("its ranks are 0 to {}", most - 1)));
        }
        runs.retain(|run| rank < ranks(run));
        Ok(())
    }

    /// Shows the log of one run, and follows it if that is asked for.
    pub(super) async fn show_log(
        self: &Arc<Self>,
        (job, task): (u32, usize),
        numbered: bool,
        request: &JobsLogs,
        caller: &Caller,
    ) -> Result<()> {
        let filter = &RunFilter::job(job);
        let (mut changes, mut site) = (self.changes.subscribe(), None);
        let (mut reader, mut grew_at, began) =
            (None::<(LogId, Reader)>, Instant::now(), Instant::now());
        loop {
            let trouble = self.news(filter, caller).await?;
            let run = self.services.store.runs(filter)?.into_iter().nth(task);
            let run = run.ok_or_else(|| removed_job(job))?;
            if site.replace(run.site.clone()).is_some_and(|before| before != run.site) {
                caller.note(format!("Job {job} is now on {}.", run.site));
            }
            let last = run.state.is_final() || !request.follow;
            let waits = matches!(run.state, ManagedState::Pending | ManagedState::Recovering)
                && began.elapsed() > timing::NOTICEABLE;
            let subject =
                if run.as_worker().is_some() { "The worker".into() } else { format!("Job {job}") };
            let why = self
                .why_member_waits(&run)?
                .or(run.explanation())
                .filter(|_| waits && !last)
                .map(|why| format!("{subject} waits: {why}"));
            caller.waiting(trouble.or(why).unwrap_or_default());
            // A directory that is looked for too early may stay hidden.
            let has_earlier_log = run.as_worker().is_some() && run.attempt > 1;
            let has_log = run.has_begun || (has_earlier_log && !run.has_ended_in_silence());
            if has_log && !(run.is_script && run.started_at.is_none()) {
                let launch = self.services.store.launch(run.launch)?;
                let is_emptied = is_emptied_on_requeue(&launch, &run);
                // While a requeued script waits, its log is still that of the start before.
                let is_stale = is_emptied && run.state == ManagedState::Recovering;
                let starts = run.recoveries.saturating_sub(is_stale.into());
                let log =
                    LogId { dir: run.logs(), times_emptied: if is_emptied { starts } else { 0 } };
                reader.take_if(|(own, _)| *own != log && !is_stale);
                let (_, reader) = reader
                    .get_or_insert_with(|| (log, new_reader(&launch, &run, numbered, request)));
                let output = async {
                    self.reach(&run.site_key(), caller)
                        .await?
                        .run(caller, &reader.script(false))
                        .await
                }
                .await;
                match output {
                    Err(error) if error.kind == Kind::NoAnswer && request.follow => {}
                    output => match reader.take(output?, last, caller).await? {
                        Read::Complete => return self.explain_end(&run, caller).await,
                        Read::More => continue,
                        Read::Some => grew_at = Instant::now(),
                        Read::Nothing => {}
                    },
                }
            } else if last {
                return self.explain_end(&run, caller).await;
            }
            let change =
                tokio::time::timeout(timing::log_poll(grew_at.elapsed()) * 4, changes.changed());
            caller.unless_gone(async { Ok(change.await.is_ok()) }).await?;
        }
    }

    /// Says what to do about a container that did not start, or what Slurm said of a batch script that recorded no end.
    async fn explain_end(&self, run: &RunRecord, caller: &Caller) -> Result<()> {
        let end_of = async |path: String| {
            let script = format!("tail -c 3000 {}", quote(&path));
            let site = self.reach(&run.site_key(), caller).await?;
            Ok::<_, Error>(site.run(caller, &script).await?.text(""))
        };
        match (run.reason, &run.slot) {
            (Some(Reason::NoContainer), _) if run.has_begun => {
                let log = end_of(format!("{}/setup-0.log", run.logs())).await?;
                caller.note(format!("hint: {}", container::hint(&log)));
            }
            (_, Some(slot)) if run.has_ended_in_silence() => {
                let path = layout::Launch(&run.launch_dir).log(&slot.tag, slot.index);
                // The job's own log is whole without it.
                let log = end_of(path).await.unwrap_or_default();
                let lines: String = log.lines().map(|line| format!("\n  {line}")).collect();
                if !lines.is_empty() {
                    caller.note(format!("Slurm's own log of it ends with:{lines}"));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// How many ranks a task's run has.
fn count_ranks(launch: &LaunchRecord, run: &RunRecord) -> u32 {
    let task = run.task as usize;
    let nodes = launch.target(&run.site).stages[task].placement.nodes;
    nodes.max(launch.stages[task].points.len() as u32)
}

/// With `numbered`, each line's label has the job's id.
fn new_reader(
    launch: &LaunchRecord,
    run: &RunRecord,
    numbered: bool,
    request: &JobsLogs,
) -> Reader {
    let task = run.task as usize;
    let name = run.task_name.as_ref().unwrap_or(&run.name);
    // A script's two are its stdout and its stderr.
    let ranks = if run.is_script { 2 } else { count_ranks(launch, run) };
    let ranks = request.rank.map_or(0..ranks, |rank| rank..rank + 1);
    let style = Style {
        name: if numbered { format!("{name} #{}", run.job) } else { name.clone() },
        alone: launch.target(&run.site).stages[task].placement.nodes == 1,
        color: request.color,
        points: launch.stages[task].points.clone(),
        bare: run.is_script || run.in_pool.is_some() || request.rank.is_some(),
    };
    Reader::new(&run.logs(), ranks, style, request.tail)
}

/// Tells a run's log from those that it had before, each of which needs a reader of its own.
#[derive(PartialEq)]
struct LogId {
    dir: String,
    times_emptied: u32,
}

/// Slurm empties a plain script's log when it starts again after a requeue.
fn is_emptied_on_requeue(launch: &LaunchRecord, run: &RunRecord) -> bool {
    let script = launch.target(&run.site).stage(run).task.script();
    script.is_some_and(|own| own.script().option("open-mode") != Some("append"))
}
