use super::Context;
use crate::api;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Names or globs
    #[arg(required_unless_present = "all")]
    names: Vec<String>,
    /// Every allocation
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Forget an allocation even if its cluster cannot be reached
    #[arg(short, long)]
    purge: bool,
}

pub fn run(Args { names, yes, purge, .. }: Args, context: &mut Context) -> Result<u8> {
    context.call(api::Down { names, only_sandbox: false, yes, purge }).map(|()| 0)
}
