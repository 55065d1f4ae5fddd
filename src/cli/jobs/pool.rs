//! `jobs pool`.

use crate::api::{self, PoolView, WorkerState, WorkerView};
use crate::base::error::{Error, Result};
use crate::base::{text, timing};
use crate::cli::Context;
use crate::cli::logs::Following;
use crate::cli::output::{self, Output, or_dash};
use crate::cli::task_args::TaskArgs;
use crate::cli::terminal::{on_interrupt, print, say};

/// Of one pool, without --all.
const WORKERS_SHOWN: usize = 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a pool from a task file with `pool:`, or update or resize one
    Apply(Box<ApplyArgs>),
    /// List pools and their workers
    Status(StatusArgs),
    /// Show a worker's setup, and what became of it
    Logs(LogsArgs),
    /// End pools, and fail the jobs that they still have
    Down(DownArgs),
}

#[derive(clap::Args)]
pub struct ApplyArgs {
    /// The pool's name; made up if left out
    #[arg(short, long, alias = "pool-name", value_name = "NAME")]
    pool: Option<String>,
    /// Resize the pool to so many workers; takes no file
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// How an update replaces the workers
    #[arg(long, default_value = "rolling", ignore_case = true)]
    mode: api::PoolMode,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Show the placement, and change nothing
    #[arg(long, alias = "dry-run")]
    dryrun: bool,
    #[command(flatten)]
    pub task: TaskArgs,
}

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Names or globs; all pools if left out
    #[arg(value_name = "POOL")]
    names: Vec<String>,
    /// Add each worker's Slurm id, and why it waits
    #[arg(short, long)]
    verbose: bool,
    /// Every worker, and not only the first ten of each pool
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct LogsArgs {
    /// Its name; a sweep's own is jobs-ID
    #[arg(value_name = "POOL")]
    name: String,
    /// A worker's id; several only with --sync-down
    #[arg(value_name = "WORKER")]
    workers: Vec<u32>,
    #[command(flatten)]
    how: Following,
    /// Copy the workers' logs into ~/sky_logs, and print where
    #[arg(short, long)]
    sync_down: bool,
    #[arg(long, hide = true)]
    controller: bool,
}

#[derive(clap::Args)]
pub struct DownArgs {
    /// Names or globs
    #[arg(value_name = "POOL", required_unless_present = "all")]
    names: Vec<String>,
    /// Every pool
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Succeed even if a site does not answer
    #[arg(short, long)]
    purge: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub fn run(command: Command, context: &mut Context) -> Result<()> {
    match command {
        Command::Apply(args) => apply(*args, context),
        Command::Status(args) => status(args, context),
        Command::Logs(args) => logs(args, context),
        Command::Down(DownArgs { names, all, purge, yes }) => {
            context.confirmed(yes, api::PoolDown { names, all, purge })
        }
    }
}

fn apply(args: ApplyArgs, context: &mut Context) -> Result<()> {
    let ApplyArgs { pool: name, workers, mode, yes, dryrun, task } = args;
    if !task.entry.is_empty() && !task.names_file() {
        return Err(Error::usage(format!("`{}` is not a task file", task.entry[0]))
            .hint("give a file with `pool:`; the pool's name goes after -p"));
    }
    let (has_file, task) = (task.names_file(), task.request()?);
    let flags = task.overrides.fields.len() + task.overrides.variables.len() + task.config.len();
    if !has_file && flags > 0 {
        return Err(Error::usage("the workers can be changed only with a pool file")
            .hint("give the file again, with these flags"));
    }
    let name = context.confirmed(
        yes,
        api::PoolApply { task: has_file.then_some(task), name, workers, mode, dryrun },
    )?;
    say(match dryrun {
        true => "Dry run: nothing was changed.".into(),
        false => format!(
            "`tow jobs launch --pool {name}` gives it jobs, and `tow jobs pool down {name}` ends it."
        ),
    });
    Ok(())
}

fn logs(args: LogsArgs, context: &mut Context) -> Result<()> {
    if args.controller {
        return Err(Error::usage(
            "there is no controller: the workers take their jobs from shared storage",
        )
        .hint("`tow jobs pool status -v` shows why a worker waits or failed"));
    }
    let ((follow, tail), color) = (args.how.follow_and_tail(), console::colors_enabled());
    on_interrupt("Detached. The worker goes on.".into());
    let local = args.sync_down.then(|| "~/sky_logs/pools".into());
    let path = context.call(api::PoolLogs {
        name: args.name,
        workers: args.workers,
        follow,
        tail,
        color,
        local,
    })?;
    path.as_deref().into_iter().for_each(output::path);
    Ok(())
}

fn status(args: StatusArgs, context: &mut Context) -> Result<()> {
    let pools = context.call(api::PoolStatus { names: args.names, refresh: true })?;
    if args.output.is_json() {
        output::json(&pools);
        return Ok(());
    } else if pools.is_empty() {
        say("There are no such pools. `tow jobs pool apply` makes one.");
        return Ok(());
    }
    let columns = ["NAME", "VERSION", "UPTIME", "STATUS", "WORKERS", "SIZE", "RUNNING", "PENDING"];
    print(output::table(&columns, pools.iter().map(pool_row)));
    let columns = [
        "POOL",
        "ID",
        "VERSION",
        "READY",
        "INFRA",
        "RESOURCES",
        "STATUS",
        "NODE",
        "JOBS",
        "DETAILS",
        "SLURM_JOB",
    ];
    let most = if args.all { usize::MAX } else { WORKERS_SHOWN };
    let is_in_trouble =
        |pool: &PoolView| pool.workers.iter().any(|own| own.status == WorkerState::Failed);
    let shown = if args.verbose { 11 } else { 9 + usize::from(pools.iter().any(is_in_trouble)) };
    let rows = pools
        .iter()
        .flat_map(|pool| pool.workers.iter().take(most).map(|worker| worker_row(pool, worker)));
    if pools.iter().any(|pool| !pool.workers.is_empty()) {
        print(format!("\n{}", output::first_columns(shown, &columns, rows)));
    }
    if pools.iter().any(|pool| pool.workers.len() > most) {
        say("--all shows every worker.");
    }
    Ok(())
}

fn pool_row(pool: &PoolView) -> Vec<String> {
    let ready = pool.workers.iter().filter(|worker| worker.status == WorkerState::Ready).count();
    let (least, most) = (pool.min_workers, pool.max_workers);
    vec![
        pool.name.clone(),
        pool.version.to_string(),
        text::duration(timing::now() - pool.created_at),
        pool.status.to_string(),
        format!("{ready}/{}", pool.workers.len()),
        if least == most { most.to_string() } else { format!("{least}-{most}") },
        pool.running_jobs.to_string(),
        pool.pending_jobs.to_string(),
    ]
}

fn worker_row(pool: &PoolView, worker: &WorkerView) -> Vec<String> {
    vec![
        pool.name.clone(),
        worker.worker_id.to_string(),
        worker.version.to_string(),
        or_dash(worker.start_at.map(output::ago)),
        output::infra(&[&worker.region, &worker.zone]),
        worker.resources.clone(),
        worker.status.to_string(),
        or_dash(worker.node_name.as_ref()),
        or_dash(worker.job_ids.first().map(|first| text::and_more(first, worker.job_ids.len()))),
        or_dash(worker.details.as_ref()),
        or_dash(worker.slurm_job_id.as_ref()),
    ]
}
