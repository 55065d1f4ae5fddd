use super::{Which, sweep};
use crate::api;
use crate::base::error::Result;
use crate::cli::Context;
use crate::cli::task_args::VariableArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Cancelled ones too
    #[arg(long)]
    cancelled: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// The sweep's env files again, for their secrets or with changed values
    #[arg(long, value_name = "GLOB", help_heading = "New values, and secrets, which are not kept")]
    env_files: Vec<String>,
    #[command(flatten, next_help_heading = "New values, and secrets, which are not kept")]
    variables: VariableArgs,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let (variables, env_files) = (args.variables.read()?, sweep::files(&args.env_files)?);
    let jobs = args.which.required()?;
    let request = api::JobsRetry { jobs, cancelled: args.cancelled, variables, env_files };
    context.confirmed(args.yes, request).map(|()| 0)
}
