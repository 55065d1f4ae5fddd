//! `down`, `stop` and `kill`.

use super::Context;
use crate::api;
use crate::base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: StopArgs,
    /// Forget an allocation even if its cluster cannot be reached
    #[arg(short, long)]
    purge: bool,
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// Names or globs; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    names: Vec<String>,
    /// Every allocation
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl StopArgs {
    fn end(self, how: api::Down, context: &mut Context) -> Result<u8> {
        let request =
            api::Down { names: context.names(self.names, self.all)?, all: self.all, ..how };
        context.confirmed(self.yes, request).map(|()| 0)
    }
}

pub fn run(Args { which, purge }: Args, context: &mut Context) -> Result<u8> {
    which.end(api::Down { purge, ..Default::default() }, context)
}

pub fn stop(args: StopArgs, context: &mut Context) -> Result<u8> {
    args.end(api::Down { stop: true, ..Default::default() }, context)
}

pub fn kill(name: Option<String>, context: &mut Context) -> Result<u8> {
    context.call(api::Down { name: Some(context.name(name)?), ..Default::default() }).map(|()| 0)
}
