use super::Context;
use super::terminal::{on_interrupt, print, say};
use crate::api::views::{JobState, JobView};
use crate::api::{self};
use crate::error::Result;

/// Where following starts, as in SkyPilot.
const DEFAULT_TAIL: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation
    name: String,
    /// The job; the latest if left out
    job: Option<u32>,
    /// Print what there is, and do not wait for more
    #[arg(long, overrides_with = "follow")]
    no_follow: bool,
    #[arg(long, hide = true)]
    follow: bool,
    /// Start at each node's last N lines; 0 is all [default: 1000, or all with --no-follow]
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
    /// Print only the job's state, and exit with its code
    #[arg(long)]
    status: bool,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let Args { name, job, .. } = args;
    if args.status {
        let job = context.call(api::Job { name, id: job })?;
        print(format!("Job {}: {}\n", job.job_id, job.status));
        return Ok(exit_code(job.status));
    }
    let follow = !args.no_follow;
    let tail = args.tail.or(follow.then_some(DEFAULT_TAIL)).filter(|lines| *lines > 0);
    on_interrupt("Detached. The job goes on.".into());
    show(api::Logs { name, job, follow, tail, color: console::colors_enabled() }, context)
}

/// Follows a job that was just submitted, or with `detached` says how to.
pub fn after_submission(
    name: &str,
    job: u32,
    detached: bool,
    more: &str,
    context: &mut Context,
) -> Result<u8> {
    let how = format!("`tow logs {name} {job}` follows it, and `tow cancel {name} {job}` ends it.");
    if detached {
        say(format_args!("Job {job} is submitted. {how}"));
        return Ok(0);
    }
    on_interrupt(format!("Detached. Job {job} goes on: {how}\n{more}"));
    show(
        api::Logs {
            name: name.into(),
            job: Some(job),
            follow: true,
            tail: None,
            color: console::colors_enabled(),
        },
        context,
    )
}

fn show(request: api::Logs, context: &mut Context) -> Result<u8> {
    let job = context.call(request)?;
    say(format_args!("Job {}: {}{}", job.job_id, job.status, cause(&job).unwrap_or_default()));
    Ok(exit_code(job.status))
}

fn cause(job: &JobView) -> Option<String> {
    let code =
        job.exit_code.filter(|_| matches!(job.status, JobState::Failed | JobState::FailedSetup))?;
    let rank = job.failed_rank.map(|rank| format!(" on rank {rank}"));
    Some(format!(" (exit code {code}{})", rank.unwrap_or_default()))
}

/// SkyPilot's codes.
fn exit_code(state: JobState) -> u8 {
    match state {
        JobState::Succeeded => 0,
        JobState::Failed | JobState::FailedSetup | JobState::FailedDriver => 100,
        JobState::Init | JobState::Pending | JobState::SettingUp | JobState::Running => 101,
        JobState::Cancelled => 103,
    }
}
