use super::{Which, conclude};
use crate::api;
use crate::base::error::Result;
use crate::cli::Context;
use crate::cli::terminal::on_interrupt;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    wait(args.which.required()?, context)
}

pub fn wait(jobs: Vec<api::Which>, context: &mut Context) -> Result<u8> {
    on_interrupt("Detached. The jobs go on.".into());
    Ok(conclude(&context.call(api::JobsWait { jobs })?.conclusion))
}
