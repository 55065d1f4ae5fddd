//! `jobs`: managed jobs and sweeps.

mod inside;
pub mod launch;
pub mod pool;
mod queue;
mod results;
mod retry;
mod slurm;
mod sweep;
mod wait;

use super::Context;
use super::logs::Following;
use super::terminal::{on_interrupt, print, say};
use crate::api;
use crate::api::Words;
use crate::api::outcome::{Conclusion, summary};
use crate::base::error::{Error, Result};
use crate::cli::completions;
use crate::model::state::ManagedState;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Submit a task, pipeline, job group or sweep, which needs no open laptop
    Launch(Box<launch::Args>),
    /// List managed jobs, with a line for each sweep
    Queue(queue::Args),
    /// Show a job's output, or that of several in turn
    Logs(LogsArgs),
    /// Cancel jobs or sweeps
    Cancel(CancelArgs),
    /// Wait until jobs or sweeps have ended, and exit with how
    Wait(wait::Args),
    /// Run the failed ones again, with their ids and workdirs
    Retry(retry::Args),
    /// Fetch outputs; several jobs get a folder each
    Gather(GatherArgs),
    /// Compare jobs in one table: their parameters, and the values in a file of each
    Results(results::Args),
    /// Open a shell in a running job, with its container, GPUs, variables and workdir
    Shell(inside::ShellArgs),
    /// Run a command in a running job, and pass on its input, output and status
    Exec(inside::ExecArgs),
    /// Reach a port of a job from this computer, through its requeues
    Forward(inside::ForwardArgs),
    /// Pools: workers that run `setup` once, and then many jobs
    #[command(subcommand)]
    Pool(pool::Command),
}

#[derive(clap::Args, Default)]
pub struct Which {
    /// An id, a sweep's range such as 7-56, or a name or glob
    #[arg(value_name = "JOB", add = completions::words(Words::ManagedJobs))]
    words: Vec<String>,
    /// A name, even if it looks like an id
    #[arg(short, long)]
    name: Vec<String>,
}

#[derive(clap::Args)]
pub struct LogsArgs {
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

#[derive(clap::Args)]
#[command(
    after_help = "SITE:SLURM_ID names any Slurm job of yours. --all and globs take only managed jobs."
)]
pub struct CancelArgs {
    #[command(flatten)]
    which: Which,
    /// Every job that has not ended
    #[arg(short, long, conflicts_with_all = ["words", "name"])]
    all: bool,
    /// Every job of this pool
    #[arg(short, long, value_name = "NAME", conflicts_with_all = ["words", "name", "all"])]
    pool: Option<String>,
    /// Only this task, by number or name
    #[arg(long)]
    task: Option<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Every job gets TERM first.
    #[arg(long, hide = true)]
    graceful: bool,
}

#[derive(clap::Args)]
#[command(override_usage = "tow jobs gather JOB [REMOTE] LOCAL")]
pub struct GatherArgs {
    /// JOB, an id, range or name; REMOTE, a path in each workdir, or else all of it; LOCAL, a directory here
    #[arg(num_args = 2..=3, required = true, value_name = "WORD", add = completions::managed_jobs_or_files())]
    words: Vec<String>,
}

impl Which {
    /// Takes out the words that are SITE:SLURM_ID.
    fn take_slurm_jobs(&mut self) -> Vec<String> {
        self.words.extract_if(.., |word| api::is_slurm_job(word)).collect()
    }

    fn jobs(self) -> Vec<api::Which> {
        let ids = |word: String| {
            let (first, last) = word.split_once('-').unwrap_or((&word, &word));
            let range = first.parse().ok().zip(last.parse().ok());
            range.map_or(api::Which::Name(word), |(first, last)| api::Which::Range(first, last))
        };
        self.name.into_iter().map(api::Which::Name).chain(self.words.into_iter().map(ids)).collect()
    }

    fn required(self) -> Result<Vec<api::Which>> {
        let jobs = self.jobs();
        api::named(&jobs).map(|_| jobs)
    }
}

pub fn run(command: Command, context: &mut Context) -> Result<u8> {
    match command {
        Command::Launch(args) => launch::run(*args, context),
        Command::Queue(args) => queue::run(args, context),
        Command::Logs(args) => logs(args, context),
        Command::Wait(args) => wait::run(args, context),
        Command::Cancel(args) => cancel(args, context).map(|()| 0),
        Command::Shell(args) => inside::shell(args, context),
        Command::Exec(args) => inside::exec(args, context),
        Command::Forward(args) => inside::forward(args, context),
        Command::Pool(command) => pool::run(command, context).map(|()| 0),
        Command::Retry(args) => retry::run(args, context),
        Command::Results(args) => results::run(args, context),
        Command::Gather(GatherArgs { mut words }) => {
            let local = words.pop().unwrap_or_default();
            let remote = Some(words.split_off(1).pop().unwrap_or(".".into()));
            context
                .call(api::JobsGather {
                    jobs: Which { words, name: Vec::new() }.jobs(),
                    remote,
                    local,
                })
                .map(|_| 0)
        }
    }
}

fn cancel(args: CancelArgs, context: &mut Context) -> Result<()> {
    let CancelArgs { mut which, all, pool, task, yes, .. } = args;
    let slurm_jobs = which.take_slurm_jobs();
    if !slurm_jobs.is_empty() {
        if task.is_some() {
            return Err(Error::usage("only a managed job has tasks")
                .hint("name an array's member as SITE:12_3"));
        }
        context.confirmed(yes, api::SlurmCancel { jobs: slurm_jobs })?;
        if which.words.is_empty() && which.name.is_empty() {
            return Ok(());
        }
    }
    let jobs = if all || pool.is_some() { Vec::new() } else { which.required()? };
    context.confirmed(yes, api::JobsCancel { jobs, all, pool, task })
}

fn logs(args: LogsArgs, context: &mut Context) -> Result<u8> {
    if args.controller {
        return Err(Error::usage("there is no controller: Slurm runs the job")
            .hint("`tow jobs queue -v` shows why a job waits or ended"));
    }
    if let Some(job) = args.job.clone().filter(|job| args.name.is_none() && api::is_slurm_job(job))
    {
        return slurm::logs(job, &args, context);
    }
    let (job, task) =
        if args.name.is_some() { (None, args.task.or(args.job)) } else { (args.job, args.task) };
    let which = Which { words: job.into_iter().collect(), name: args.name.into_iter().collect() };
    if args.sync_down {
        let request = api::JobsGather {
            jobs: which.jobs(),
            remote: None,
            local: "~/sky_logs/managed".into(),
        };
        print(format!("{}\n", context.call(request)?.display()));
        return Ok(0);
    } else if args.status {
        let conclusion = context.call(api::JobsStatus { jobs: which.jobs(), task })?.conclusion;
        describe(&conclusion).into_iter().for_each(|line| print(line + "\n"));
        return Ok(conclusion.code());
    }
    on_interrupt("Detached. The job goes on.".into());
    show_rank(which.jobs(), task, args.rank, args.how.follow_and_tail(), context)
}

fn show_logs(
    jobs: Vec<api::Which>,
    task: Option<String>,
    how: (bool, u32),
    context: &mut Context,
) -> Result<u8> {
    show_rank(jobs, task, None, how, context)
}

/// With no `rank`, all of them.
fn show_rank(
    jobs: Vec<api::Which>,
    task: Option<String>,
    rank: Option<u32>,
    (follow, tail): (bool, u32),
    context: &mut Context,
) -> Result<u8> {
    let color = console::colors_enabled();
    let request = api::JobsLogs { job: None, jobs, task, follow, tail, color, rank };
    Ok(conclude(&context.call(request)?.conclusion))
}

/// Says how the jobs stand, and returns SkyPilot's code for the worst.
fn conclude(conclusion: &Conclusion) -> u8 {
    describe(conclusion).into_iter().for_each(say);
    conclusion.code()
}

fn describe(conclusion: &Conclusion) -> Vec<String> {
    let mut lines = Vec::new();
    for job in conclusion.worth_telling() {
        let task = (job.task_count > 1 && job.status != ManagedState::Succeeded)
            .then(|| format!("task {}", job.task_name.clone().unwrap_or(job.task_id.to_string())));
        let about: Vec<_> =
            [Some(job.label.clone()).filter(|label| !label.is_empty()), task, job.details.clone()]
                .into_iter()
                .flatten()
                .collect();
        let about =
            if about.is_empty() { String::new() } else { format!(" ({})", about.join(": ")) };
        lines.push(format!("Job {}: {}{about}", job.job_id, job.status));
    }
    if conclusion.jobs() > 1 {
        lines.push(format!("{} jobs: {}", conclusion.jobs(), summary(&conclusion.counts)));
    }
    lines
}
