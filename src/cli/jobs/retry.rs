use super::sweep;
use super::which::WhichArgs;
use crate::api;
use crate::api::Words;
use crate::base::error::Result;
use crate::cli::Context;
use crate::cli::completions;
use crate::cli::task_args::VariableArgs;

const NEW: &str = "New files and resources";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: WhichArgs,
    /// Cancelled ones too
    #[arg(long)]
    cancelled: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Lay this local directory over each job's workdir, which keeps its outputs
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath, help_heading = NEW)]
    workdir: Option<String>,
    /// GPUs per node, such as H100:8
    #[arg(long, value_name = "NAME[:COUNT]", help_heading = NEW, add = completions::words(Words::Gpus))]
    gpus: Option<String>,
    /// Memory per node, such as 64, 64+ or 512MB
    #[arg(long, help_heading = NEW)]
    memory: Option<String>,
    /// The time limit, such as 90m or 12:00:00
    #[arg(long, help_heading = NEW)]
    time: Option<String>,
    /// The sweep's env files again, for their secrets or with changed values
    #[arg(long, value_name = "GLOB", help_heading = "New values, and secrets, which are not kept")]
    env_files: Vec<String>,
    #[command(flatten, next_help_heading = "New values, and secrets, which are not kept")]
    variables: VariableArgs,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let (variables, env_files) = (args.variables.read()?, sweep::files(&args.env_files)?);
    let jobs = args.which.required()?;
    let Args { cancelled, workdir, gpus, memory, time, .. } = args;
    let request =
        api::JobsRetry { jobs, cancelled, variables, env_files, workdir, gpus, memory, time };
    context.confirmed(args.yes, request).map(|()| 0)
}
