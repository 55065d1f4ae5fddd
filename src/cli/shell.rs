//! `shell`.

use super::session::{self, Tty};
use super::task_args::VariableArgs;
use super::{Context, down, selectors};
use crate::api::{self, Entry, TaskRequest};
use crate::base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    name: Option<String>,
    /// The directory on the node to start in; the workdir if left out
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Release the allocation when the shell ends
    #[arg(long)]
    kill: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    place: selectors::One,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let name = context.name(args.name)?;
    let mut task = TaskRequest::from(Entry::Command(String::new()));
    task.overrides.variables = args.variables.read()?;
    let (ranks, cwd) = (args.place.into(), args.cwd);
    let request = api::Attach { name: name.clone(), task, ranks, cwd, sync: false };
    let code = session::in_allocation(request, Tty::IfLocal, context)?;
    if args.kill {
        down::kill(Some(name), context)?;
    }
    Ok(code)
}
