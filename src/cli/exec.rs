use super::task_args::TaskArgs;
use super::terminal::{on_interrupt, say};
use super::{Context, logs};
use crate::api;
use crate::error::{Error, Result};

#[derive(clap::Args)]
#[command(override_usage = "tow exec NAME [OPTIONS] FILE|COMMAND...")]
pub struct Args {
    /// The allocation, if it is not the first argument
    #[arg(short, long, value_name = "NAME")]
    pub cluster: Option<String>,
    /// Return once the job is submitted, without its output
    #[arg(short, long, alias = "async")]
    detach_run: bool,
    #[command(flatten)]
    pub task: TaskArgs,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let Some(name) = args.cluster.filter(|_| !args.task.entry.is_empty()) else {
        return Err(Error::usage("exec needs an allocation and something to run")
            .hint("for example: tow exec dev nvidia-smi"));
    };
    on_interrupt(format!("Interrupted. `tow queue {name}` shows whether the job was submitted."));
    match context.call(api::Exec { name: name.clone(), task: args.task.request()? })? {
        Some(job) => logs::after_submission(&name, job, args.detach_run, "", context),
        None => {
            say("The task has no `run`, so no job was made.");
            Ok(0)
        }
    }
}
