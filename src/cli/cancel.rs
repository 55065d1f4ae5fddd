use super::Context;
use crate::api;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation, or a glob
    name: String,
    /// The jobs; the newest running one if left out
    jobs: Vec<u32>,
    /// Every job that has not ended
    #[arg(short, long, conflicts_with = "jobs")]
    all: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub fn run(Args { name, jobs, all, yes }: Args, context: &mut Context) -> Result<u8> {
    context.call(api::Cancel { name, jobs, all, yes }).map(|()| 0)
}
