use indexmap::IndexMap;

use super::Context;
use super::output::{self, Output, or_dash};
use super::terminal::{print, say};
use crate::api;
use crate::api::views::JobView;
use crate::base::error::Result;
use crate::base::{text, timing};

#[derive(clap::Args)]
pub struct Args {
    /// Names or globs; all if left out
    #[arg(add = super::completions::allocations())]
    names: Vec<String>,
    /// Leave out the jobs that have ended
    #[arg(short, long)]
    skip_finished: bool,
    /// Add the git commit and the directory of the logs
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let mut queues: IndexMap<_, _> = context.call(api::Queue { names: args.names, limit: None })?;
    queues
        .values_mut()
        .for_each(|jobs| jobs.retain(|job| !(args.skip_finished && job.status.is_final())));
    if args.output.is_json() {
        output::json(&queues);
        return Ok(0);
    }
    if queues.is_empty() {
        say("There are no allocations. `tow launch -c NAME` makes one.");
    }
    let header = [
        "ID",
        "NAME",
        "USER",
        "SUBMITTED",
        "STARTED",
        "DURATION",
        "RESOURCES",
        "STATUS",
        "GIT COMMIT",
        "LOG",
    ];
    let shown = if args.verbose { header.len() } else { header.len() - 2 };
    let tables = queues.iter().map(|(name, jobs)| {
        let table = output::first_columns(shown, &header, jobs.iter().map(row));
        format!("Jobs on {name}\n{table}")
    });
    print(tables.collect::<Vec<_>>().join("\n"));
    Ok(0)
}

fn row(job: &JobView) -> Vec<String> {
    vec![
        job.job_id.to_string(),
        or_dash(job.job_name.as_ref()),
        job.username.clone(),
        output::ago(job.submitted_at),
        or_dash(job.start_at.map(output::ago)),
        or_dash(
            job.start_at
                .map(|start| text::duration(job.end_at.unwrap_or_else(timing::now) - start)),
        ),
        job.resources.clone(),
        (job.interruption().or(at_breakpoint(job)))
            .map_or(job.status.to_string(), |words| format!("{} ({words})", job.status)),
        or_dash(crate::model::git::short(
            job.metadata.git_commit.as_deref(),
            job.metadata.git_dirty,
        )),
        job.log_path.clone(),
    ]
}

fn at_breakpoint(job: &JobView) -> Option<String> {
    let mut ranks = Vec::from_iter(job.breakpoints.iter().map(|at| at.rank));
    ranks.dedup();
    match ranks[..] {
        [] => None,
        [rank] => Some(format!("rank {rank} is at a breakpoint")),
        _ => Some(format!("{} ranks are at a breakpoint", ranks.len())),
    }
}
