//! `jobs logs` for SITE:SLURM_ID.

use super::LogsArgs;
use crate::api::{self, SlurmJobView, outcome};
use crate::base::error::{Error, Result};
use crate::cli::Context;
use crate::cli::terminal::{on_interrupt, print, say};

pub fn logs(job: String, args: &LogsArgs, context: &mut Context) -> Result<u8> {
    let for_managed = [
        ("a task", args.task.is_some()),
        ("--rank", args.rank.is_some()),
        ("--sync-down", args.sync_down),
    ];
    if let Some((what, _)) = for_managed.iter().find(|(_, is_given)| *is_given) {
        return Err(Error::usage(format!("{what} is only for managed jobs")).hint(format!(
            "`tow jobs logs {job}` prints its output; an array's member is SITE:12_3"
        )));
    }
    let state = |job: &SlurmJobView| format!("Job {}: {}", job.id, job.slurm_state);
    if args.status {
        let members = context.call(api::SlurmStatus { job })?;
        members.iter().for_each(|job| print(state(job) + "\n"));
        return Ok(outcome::of_states(members.iter().map(|job| job.status)));
    }
    on_interrupt("Detached. The job goes on.".into());
    let (follow, tail) = args.how.follow_and_tail();
    let job = context.call(api::SlurmLogs { job, follow, tail })?;
    say(state(&job));
    Ok(outcome::of_states([job.status]))
}
