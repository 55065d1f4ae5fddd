//! `wait`, and the flag that `jobs wait` shares with it.

use super::terminal::{on_interrupt, say};
use super::{Context, logs};
use crate::api::{self, outcome};
use crate::base::error::Result;
use crate::base::text;
use crate::model::task::seconds;

#[derive(clap::Args)]
#[command(override_usage = "tow wait [OPTIONS] [NAME] [JOB]...")]
pub struct Args {
    /// The allocation, unless it is this directory's context; then the jobs, or else the latest and all that have not ended
    #[arg(value_name = "NAME|JOB", add = super::completions::allocations_or_jobs())]
    words: Vec<String>,
    #[command(flatten)]
    timeout: Timeout,
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Timeout {
    /// Exit with 101 after so many seconds, or 10m or 2h; the jobs go on
    #[arg(long = "timeout", value_name = "SECONDS", value_parser = seconds)]
    pub seconds: Option<u32>,
}

impl Timeout {
    /// Says so if a wait that gave this exit code ran out of time.
    pub fn explain(self, code: u8) -> u8 {
        if let Some(seconds) = self.seconds.filter(|_| code == outcome::UNFINISHED) {
            let waited = text::duration(seconds.into());
            say(format_args!("Timed out after {waited}. Nothing was cancelled."));
        }
        code
    }
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let (name, job_ids) = context.name_and_jobs(args.words)?;
    on_interrupt("Detached. The jobs go on.".into());
    let waited = context.call(api::Wait { name, job_ids, timeout: args.timeout.seconds })?;
    waited.jobs.iter().for_each(logs::say_state);
    Ok(args.timeout.explain(waited.code))
}
