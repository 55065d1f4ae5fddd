use super::{Context, logs};
use crate::api;
use crate::base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    words: Vec<String>,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let (name, job_ids) = logs::name_and_jobs(args.words, context)?;
    Ok(context.call(api::Wait { name, job_ids })?.code)
}
