//! `jobs cancel`.

use super::which::WhichArgs;
use crate::api;
use crate::base::error::{Error, Result};
use crate::cli::Context;

#[derive(clap::Args)]
#[command(
    after_help = "SITE:SLURM_ID names any Slurm job of yours. --all and globs take only managed jobs."
)]
pub struct Args {
    #[command(flatten)]
    which: WhichArgs,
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

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let Args { mut which, all, pool, task, yes, .. } = args;
    let slurm_jobs = which.take_slurm_jobs();
    if !slurm_jobs.is_empty() {
        if task.is_some() {
            return Err(Error::usage("only a managed job has tasks")
                .hint("name an array's member as SITE:12_3"));
        }
        context.confirmed(yes, api::SlurmCancel { jobs: slurm_jobs })?;
        if which.is_empty() {
            return Ok(());
        }
    }
    let jobs = if all || pool.is_some() { Vec::new() } else { which.required()? };
    context.confirmed(yes, api::JobsCancel { jobs, all, pool, task })
}
