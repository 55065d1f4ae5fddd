//! `jobs logs`.

use super::conclusion::{conclude, describe};
use super::which;
use crate::api::{self, SlurmJobView, Words, outcome};
use crate::base::error::{Error, Result};
use crate::cli::logs::Following;
use crate::cli::terminal::{on_interrupt, print, say, warn};
use crate::cli::{Context, completions, output};

#[derive(clap::Args)]
pub struct Args {
    /// An id, a range such as 7-56, a name, or SITE:SLURM_ID; the newest job if left out
    #[arg(add = completions::words(Words::ManagedJobs))]
    job: Option<String>,
    /// Only this task, by number or name
    task: Option<String>,
    /// The newest launch of this name
    #[arg(short, long)]
    name: Option<String>,
    #[command(flatten)]
    how: Following,
    /// Only this rank's output, without labels
    #[arg(long, value_name = "N", conflicts_with_all = ["status", "sync_down"])]
    rank: Option<u32>,
    /// Print only the job's state, and exit with its code
    #[arg(long, conflicts_with_all = ["sync_down", "tail"])]
    status: bool,
    /// Copy the logs of a job or sweep into ~/sky_logs, and print where
    #[arg(short, long)]
    sync_down: bool,
    #[arg(short, long, hide = true)]
    refresh: bool,
    #[arg(long, hide = true)]
    controller: bool,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    if args.controller {
        return Err(Error::usage("there is no controller: Slurm runs the job")
            .hint("`tow jobs queue -v` shows why a job waits or ended"));
    }
    if let Some(job) = args.job.clone().filter(|job| args.name.is_none() && api::is_slurm_job(job))
    {
        return of_slurm_job(job, &args, context);
    }
    let (job, task) =
        if args.name.is_some() { (None, args.task.or(args.job)) } else { (args.job, args.task) };
    let jobs = Vec::from_iter(args.name.map(api::Which::Name).or(job.map(which::parse)));
    if args.sync_down {
        if task.is_some() {
            warn("--sync-down copies the logs of every task");
        }
        let request = api::JobsGather { jobs, remote: None, local: "~/sky_logs/managed".into() };
        output::path(&context.call(request)?);
        return Ok(0);
    } else if args.status {
        let conclusion = context.call(api::JobsStatus { jobs, task })?.conclusion;
        describe(&conclusion).into_iter().for_each(|line| print(line + "\n"));
        return Ok(conclusion.code());
    }
    on_interrupt("Detached. The job goes on.".into());
    let (follow, tail) = args.how.follow_and_tail();
    show(api::JobsLogs { task, follow, tail, rank: args.rank, ..whole_log(jobs) }, context)
}

/// Follows a job that was just submitted, from its first line.
pub fn follow(jobs: Vec<api::Which>, context: &mut Context) -> Result<u8> {
    show(whole_log(jobs), context)
}

/// Asks for every line of every task and rank, until the jobs end.
fn whole_log(jobs: Vec<api::Which>) -> api::JobsLogs {
    let color = console::colors_enabled();
    api::JobsLogs { job: None, jobs, task: None, follow: true, tail: 0, color, rank: None }
}

fn show(request: api::JobsLogs, context: &mut Context) -> Result<u8> {
    Ok(conclude(&context.call(request)?.conclusion))
}

/// `job` is SITE:SLURM_ID.
fn of_slurm_job(job: String, args: &Args, context: &mut Context) -> Result<u8> {
    let for_managed = [
        ("a task", args.task.is_some()),
        ("--rank", args.rank.is_some()),
        ("--sync-down", args.sync_down),
    ];
    if let Some((what, _)) = for_managed.iter().find(|(_, is_given)| *is_given) {
        return Err(Error::usage(format!("{what} is only for managed jobs")).hint(format!(
            "`tow jobs logs {job}` prints its output; an array's member is SITE:12_3"
        )));
    }
    let state = |job: &SlurmJobView| format!("Job {}: {}", job.id, job.slurm_state);
    if args.status {
        let members = context.call(api::SlurmStatus { job })?;
        members.iter().for_each(|job| print(state(job) + "\n"));
        return Ok(outcome::of_states(members.iter().map(|job| job.status)));
    }
    on_interrupt("Detached. The job goes on.".into());
    let (follow, tail) = args.how.follow_and_tail();
    let job = context.call(api::SlurmLogs { job, follow, tail })?;
    say(state(&job));
    Ok(outcome::of_states([job.status]))
}
