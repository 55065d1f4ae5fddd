//! `profile`.

use super::terminal::on_interrupt;
use super::{Context, output};
use crate::api;
use crate::base::error::Result;
use crate::model::task::seconds;

#[derive(clap::Args)]
#[command(after_help = "It needs py-spy in the job's environment, and prints the trace's path.")]
pub struct Args {
    /// The allocation; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    name: Option<String>,
    /// How long to sample, up to 5m
    #[arg(short, long, value_name = "TIME", default_value = "10s", value_parser = seconds)]
    duration: u32,
    /// Only this job, and not all that are running
    #[arg(long, value_name = "ID", add = super::completions::jobs())]
    job: Option<u32>,
    /// Where to write the trace; NAME-TIME.trace.json if left out
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::FilePath)]
    file: Option<String>,
}

pub fn run(Args { name, duration, job, file }: Args, context: &mut Context) -> Result<u8> {
    on_interrupt("Interrupted. No trace was written, and the job goes on.".into());
    let request = api::Profile { name: context.name(name)?, job_id: job, seconds: duration, file };
    output::path(&context.call(request)?);
    Ok(0)
}
