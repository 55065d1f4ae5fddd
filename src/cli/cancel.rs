use super::Context;
use crate::api;
use crate::base::error::{Error, Result};

#[derive(clap::Args)]
#[command(override_usage = "tow cancel [OPTIONS] [NAME] [JOB]...")]
pub struct Args {
    /// A name or glob, unless it is this directory's context; then jobs, or else the newest running
    #[arg(value_name = "NAME|JOB", add = super::completions::allocations_or_jobs())]
    words: Vec<String>,
    /// Every job that has not ended
    #[arg(short, long)]
    all: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub fn run(Args { words, all, yes }: Args, context: &mut Context) -> Result<u8> {
    let (name, jobs) = context.name_and_jobs(words)?;
    if all && !jobs.is_empty() {
        return Err(
            Error::usage("--all cannot go with jobs' numbers").hint("give one or the other")
        );
    }
    let newest = !all && jobs.is_empty();
    context.confirmed(yes, api::Cancel { name, job_ids: jobs, all, newest }).map(|()| 0)
}
