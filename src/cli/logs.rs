use super::terminal::{on_interrupt, print, say, warn};
use super::{Context, output};
use crate::api;
use crate::api::outcome;
use crate::api::views::JobView;
use crate::base::error::{Error, Result};
use crate::model::state::JobState;
use crate::model::task::HookEvent;

/// Where following starts, as in SkyPilot.
const DEFAULT_TAIL: u32 = 1000;

#[derive(clap::Args)]
#[command(override_usage = "tow logs [OPTIONS] [NAME] [JOB]")]
pub struct Args {
    /// The allocation, unless it is this directory's context; then the job, or else the latest
    #[arg(value_name = "NAME|JOB", add = super::completions::allocations_or_jobs())]
    words: Vec<String>,
    /// Only this rank's output, without labels
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Copy the logs of the jobs into ~/sky_logs, and print where
    #[arg(short, long, conflicts_with_all = ["status", "rank"])]
    sync_down: bool,
    #[command(flatten)]
    how: Following,
    /// Print only the job's state, and exit with its code
    #[arg(long)]
    status: bool,
    /// Show the output of its hooks instead: for the last event, or the last of that kind
    #[arg(long, value_name = "stop|down|preemption", num_args = 0..=1, value_parser = event, conflicts_with_all = ["status", "rank", "sync_down"])]
    hook: Option<Option<HookEvent>>,
}

fn event(word: &str) -> Result<HookEvent, &'static str> {
    let found = HookEvent::NAMED.iter().find(|(name, _)| *name == word);
    found
        .map(|(_, event)| *event)
        .ok_or("choose stop, down or preemption; the allocation's name goes before --hook")
}

#[derive(clap::Args)]
pub struct Following {
    /// Print what there is, and do not wait for more
    #[arg(long, overrides_with = "follow")]
    no_follow: bool,
    #[arg(long, hide = true)]
    follow: bool,
    /// Start at each node's last N lines; 0 is all [default: 1000, or all with --no-follow]
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
}

impl Following {
    pub fn follow_and_tail(&self) -> (bool, u32) {
        let follow = !self.no_follow;
        (follow, self.tail.or(follow.then_some(DEFAULT_TAIL)).unwrap_or(0))
    }
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let (name, jobs) = context.name_and_jobs(args.words)?;
    let job = jobs.first().copied();
    if let Some(event) = args.hook {
        if job.is_some() {
            warn("hooks belong to the allocation, so the job's number is ignored");
        }
        return context.call(api::HookLogs { name, event }).map(|()| 0);
    } else if args.sync_down {
        for job in [job].into_iter().chain(jobs.into_iter().skip(1).map(Some)) {
            output::path(&context.call(api::GatherLogs { name: name.clone(), job_id: job })?);
        }
        return Ok(0);
    } else if jobs.len() > 1 {
        return Err(Error::usage("logs shows one job").hint("--sync-down takes several"));
    }
    if args.status {
        let job = context.call(api::Job { name, job_id: job })?;
        print(format!("Job {}: {}\n", job.job_id, job.status));
        return Ok(outcome::of_job(&job, false));
    }
    let (follow, tail) = args.how.follow_and_tail();
    on_interrupt("Detached. The job goes on.".into());
    let request = api::Logs {
        name,
        job_id: job,
        follow,
        tail,
        rank: args.rank,
        color: console::colors_enabled(),
    };
    show(request, context).map(|job| outcome::of_job(&job, false))
}

/// Follows a job that was just submitted, or with `detached` says how to. `on_detach` is added to what Ctrl-C prints.
pub fn after_submission(
    name: &str,
    job: u32,
    detached: bool,
    on_detach: &str,
    context: &mut Context,
) -> Result<Option<JobView>> {
    let how = format!("`tow logs {name} {job}` follows it, and `tow cancel {name} {job}` ends it.");
    if detached {
        say(format_args!("Job {job} is submitted. {how}"));
        return Ok(None);
    }
    on_interrupt(format!("Detached. Job {job} goes on: {how}\n{on_detach}"));
    show(
        api::Logs {
            name: name.into(),
            job_id: Some(job),
            follow: true,
            tail: 0,
            rank: None,
            color: console::colors_enabled(),
        },
        context,
    )
    .map(Some)
}

fn show(request: api::Logs, context: &mut Context) -> Result<JobView> {
    let (name, one_rank) = (request.name.clone(), request.rank.is_some());
    let job = context.call(request)?.job;
    say_state(&job);
    if !one_rank
        && job.status == JobState::Failed
        && job.ranks.len() > 1
        && job.ranks[0].point.is_some()
    {
        for (rank, own) in job.ranks.iter().enumerate().filter(|(_, own)| own.exit_code != Some(0))
        {
            let end = own
                .exit_code
                .map_or("stopped after another failed".into(), |code| format!("exit code {code}"));
            say(format_args!(
                "  rank {rank} ({}): {end}",
                own.point.as_deref().unwrap_or_default()
            ));
        }
        say(format_args!("`tow logs {name} {} --rank N` shows one rank's output.", job.job_id));
    }
    Ok(job)
}

pub fn say_state(job: &JobView) {
    say(format_args!("Job {}: {}{}", job.job_id, job.status, cause(job).unwrap_or_default()));
}

fn cause(job: &JobView) -> Option<String> {
    if let Some(words) = job.interruption() {
        return Some(format!(" ({words})"));
    }
    let code =
        job.exit_code.filter(|_| matches!(job.status, JobState::Failed | JobState::FailedSetup))?;
    let rank = job.failed_rank.map(|rank| format!(" on rank {rank}"));
    Some(format!(" (exit code {code}{})", rank.unwrap_or_default()))
}
