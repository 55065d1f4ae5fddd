use super::Context;
use super::task_args::TaskArgs;
use super::terminal::print_raw;
use crate::api;
use crate::base::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Keep the nodes with `sleep infinity` after the task, as `launch` does
    #[arg(long)]
    hold: bool,
    #[command(flatten)]
    pub task: TaskArgs,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    if args.task.entry.is_empty() {
        return Err(Error::usage("render needs a task file or a command")
            .hint("for example: tow render task.yaml > task.sbatch"));
    }
    print_raw(context.call(api::Render { task: args.task.request()?, hold: args.hold })?);
    Ok(0)
}
