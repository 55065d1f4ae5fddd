//! `jobs shell`, `jobs exec` and `jobs forward`.

use std::io::IsTerminal;

use super::which;
use crate::api::Words;
use crate::api::{self, JobForwardView};
use crate::base::error::Result;
use crate::cli::completions;
use crate::cli::output::{self, Output, or_dash};
use crate::cli::terminal::{print, say};
use crate::cli::{self, Context};

#[derive(clap::Args)]
pub struct Part {
    /// This task, by number or name, and not the one that is running
    #[arg(long)]
    task: Option<String>,
    /// This one of the job's nodes, counted from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    node: u32,
}

#[derive(clap::Args)]
pub struct ShellArgs {
    /// An id or a name, or SITE:SLURM_ID for any Slurm job of yours
    #[arg(add = completions::words(Words::ManagedJobs))]
    job: String,
    #[command(flatten)]
    part: Part,
    /// On the node itself, without the job's container and variables
    #[arg(long)]
    host: bool,
}

#[derive(clap::Args)]
pub struct ExecArgs {
    #[command(flatten)]
    place: ShellArgs,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// A program and its arguments, or shell text in quotes
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(clap::Args)]
pub struct ForwardArgs {
    /// An id or a name, or SITE:SLURM_ID for any Slurm job of yours; if left out, lists all forwards
    #[arg(add = completions::words(Words::ManagedJobs))]
    job: Option<String>,
    /// With none, lists the job's forwards
    #[arg(value_name = "[LOCAL:]PORT")]
    ports: Vec<String>,
    #[command(flatten)]
    part: Part,
    /// Close these forwards instead
    #[arg(long, requires = "ports")]
    remove: bool,
    #[command(flatten)]
    output: Output,
}

/// A managed job, or else a Slurm job.
fn job(word: Option<String>) -> (Option<api::Which>, Option<String>) {
    match word {
        Some(word) if api::is_slurm_job(&word) => (None, Some(word)),
        word => (word.map(which::parse), None),
    }
}

fn attach(
    args: ShellArgs,
    command: Option<String>,
    tty: bool,
    context: &mut Context,
) -> Result<u8> {
    let ((job, slurm_job), Part { task, node }) = (job(Some(args.job)), args.part);
    let request = api::JobsAttach { job, slurm_job, task, node, host: args.host, command };
    cli::session::with_ticket(&context.call(request)?, tty, context)
}

pub fn shell(args: ShellArgs, context: &mut Context) -> Result<u8> {
    attach(args, None, std::io::stdin().is_terminal(), context)
}

pub fn exec(args: ExecArgs, context: &mut Context) -> Result<u8> {
    let command = cli::task_args::shell_command(&args.command)?;
    attach(args.place, Some(command), args.tty, context)
}

pub fn forward(args: ForwardArgs, context: &mut Context) -> Result<u8> {
    let ((job, slurm_job), Part { task, node }) = (job(args.job), args.part);
    let (ports, remove) = (cli::forward::ports(&args.ports)?, args.remove);
    let all = context.call(api::JobsForward { job, slurm_job, task, node, ports, remove })?;
    if args.output.is_json() {
        output::json(&all);
    } else if args.ports.is_empty() && all.is_empty() {
        say("Nothing is forwarded. `tow jobs forward JOB 8888` adds a port.");
    } else if args.ports.is_empty() {
        let row = |own: &JobForwardView| {
            vec![
                format!("localhost:{}", own.local),
                own.job.clone(),
                or_dash(own.task_id),
                own.node.to_string(),
                own.remote.to_string(),
            ]
        };
        print(output::table(&["LOCAL", "JOB", "TASK", "NODE", "PORT"], all.iter().map(row)));
    }
    Ok(0)
}
