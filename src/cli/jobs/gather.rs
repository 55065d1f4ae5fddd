//! `jobs gather`.

use super::which;
use crate::api;
use crate::base::error::Result;
use crate::cli::{Context, completions};

#[derive(clap::Args)]
#[command(override_usage = "tow jobs gather JOB [REMOTE] LOCAL")]
pub struct Args {
    /// JOB, an id, range or name; REMOTE, a path in each workdir, or else all of it; LOCAL, a directory here
    #[arg(num_args = 2..=3, required = true, value_name = "WORD", add = completions::managed_jobs_or_files())]
    words: Vec<String>,
}

pub fn run(Args { mut words }: Args, context: &mut Context) -> Result<u8> {
    let local = words.pop().unwrap_or_default();
    let remote = Some(words.split_off(1).pop().unwrap_or(".".into()));
    let jobs = words.into_iter().map(which::parse).collect();
    context.call(api::JobsGather { jobs, remote, local }).map(|_| 0)
}
