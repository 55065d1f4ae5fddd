//! `jobs`: managed jobs and sweeps.

mod cancel;
mod conclusion;
mod gather;
mod inside;
pub mod launch;
mod logs;
pub mod pool;
mod queue;
mod results;
mod retry;
mod sweep;
mod wait;
mod which;

use super::Context;
use crate::base::error::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Submit a task, pipeline, job group or sweep, which needs no open laptop
    Launch(Box<launch::Args>),
    /// List managed jobs, with a line for each sweep
    Queue(queue::Args),
    /// Show a job's output, or that of several in turn
    Logs(logs::Args),
    /// Cancel jobs or sweeps
    Cancel(cancel::Args),
    /// Wait until jobs or sweeps have ended, and exit with how
    Wait(wait::Args),
    /// Run the failed ones again, with their ids and workdirs
    Retry(retry::Args),
    /// Fetch outputs; several jobs get a folder each
    Gather(gather::Args),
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

pub fn run(command: Command, context: &mut Context) -> Result<u8> {
    match command {
        Command::Launch(args) => launch::run(*args, context),
        Command::Queue(args) => queue::run(args, context),
        Command::Logs(args) => logs::run(args, context),
        Command::Wait(args) => wait::run(args, context),
        Command::Cancel(args) => cancel::run(args, context).map(|()| 0),
        Command::Shell(args) => inside::shell(args, context),
        Command::Exec(args) => inside::exec(args, context),
        Command::Forward(args) => inside::forward(args, context),
        Command::Pool(command) => pool::run(command, context).map(|()| 0),
        Command::Retry(args) => retry::run(args, context),
        Command::Results(args) => results::run(args, context),
        Command::Gather(args) => gather::run(args, context),
    }
}
