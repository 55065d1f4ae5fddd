use super::conclusion::conclude;
use super::which::WhichArgs;
use crate::api;
use crate::base::error::Result;
use crate::cli::Context;
use crate::cli::terminal::on_interrupt;
use crate::cli::wait::Timeout;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: WhichArgs,
    #[command(flatten)]
    timeout: Timeout,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    wait(args.which.required()?, args.timeout, context)
}

pub fn wait(jobs: Vec<api::Which>, timeout: Timeout, context: &mut Context) -> Result<u8> {
    on_interrupt("Detached. The jobs go on.".into());
    let outcome = context.call(api::JobsWait { jobs, timeout: timeout.seconds })?;
    Ok(timeout.explain(conclude(&outcome.conclusion)))
}
