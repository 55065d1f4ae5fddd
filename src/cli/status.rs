use super::Context;
use super::output::{self, Output, node_cell, or_dash};
use super::terminal::{print, say, warn};
use crate::api::views::{AllocationStatus, AllocationView};
use crate::api::{self, SlurmJobView, SlurmListing};
use crate::base::error::Result;
use crate::base::{text, timing};

#[derive(clap::Args)]
pub struct Args {
    /// Names or globs; all if left out
    #[arg(add = super::completions::allocations())]
    names: Vec<String>,
    /// Ask Slurm again, and find what was launched from another computer
    #[arg(short, long)]
    refresh: bool,
    /// Add your Slurm jobs that Towline did not submit
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Add the partition, the nodes and the directory
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Everything<'a> {
    allocations: &'a [AllocationView],
    #[serde(flatten)]
    others: &'a SlurmListing,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let names_none = args.names.is_empty();
    let views = context.call(api::Status { names: args.names, refresh: args.refresh })?;
    let others =
        args.all.then(|| context.call(api::SlurmQueue { sites: Vec::new() })).transpose()?;
    if args.output.is_json() {
        match &others {
            Some(others) => output::json(&Everything { allocations: &views, others }),
            None => output::json(&views),
        }
    } else {
        if !views.is_empty() {
            show_allocations(&views, args.verbose);
        } else if names_none {
            say(
                "There are no allocations. `tow launch -c NAME` makes one, and `tow status -r` looks on the sites for any.",
            );
        }
        if names_none {
            mention_pools(context)?;
        }
        if let Some(others) = others {
            show_slurm_jobs(&others, !views.is_empty(), args.verbose);
        }
    }
    for view in &views {
        if let Some(why) = &view.unconfirmed {
            warn(format_args!("{}: showing what was last known: {why}", view.name));
        }
    }
    Ok(0)
}

fn show_allocations(views: &[AllocationView], verbose: bool) {
    let header = [
        "NAME",
        "INFRA",
        "SLURM_JOB",
        "RESOURCES",
        "STATUS",
        "TIME_LEFT",
        "IDLE",
        "AUTOSTOP",
        "LAUNCHED",
        "PARTITION",
        "NODES",
        "WORKDIR",
    ];
    let shown = if verbose { header.len() } else { header.len() - 3 };
    print(output::first_columns(shown, &header, views.iter().map(row)));
    for view in views {
        if let Some(event) = &view.last_event {
            say(format_args!("{}: {event}", view.name));
        }
    }
    for view in views {
        for port in &view.ports {
            let host = crate::ssh::hosts::host_name(&view.name, port.node);
            print(format!("{host}: port {} is at http://localhost:{}\n", port.remote, port.local));
        }
    }
}

/// Like an allocation, a pool with `min_workers` holds nodes until it is taken down.
fn mention_pools(context: &mut Context) -> Result<()> {
    let pools = context.call(api::PoolStatus { names: Vec::new(), refresh: false })?;
    for pool in pools.iter().filter(|pool| pool.min_workers > 0) {
        let workers = text::count(pool.min_workers, "worker");
        say(format_args!(
            "The pool {0} keeps {workers}, until `tow jobs pool down {0}`.",
            pool.name
        ));
    }
    Ok(())
}

fn row(view: &AllocationView) -> Vec<String> {
    let status = match view.status {
        AllocationStatus::Init => "INIT",
        AllocationStatus::Up => "UP",
        AllocationStatus::Stopped => "STOPPED",
    };
    let left = view.ends_at.map(|at| text::duration(at - timing::now()));
    vec![
        view.name.clone(),
        output::infra(&[&view.region]),
        or_dash(view.slurm_job_id.as_ref()),
        view.resources_str.clone(),
        status.into(),
        or_dash(left.or((view.status == AllocationStatus::Up).then(|| "no limit".into()))),
        or_dash(view.idle_since.map(|at| text::duration((timing::now() - at).max(0)))),
        or_dash(
            (view.autostop > 0).then(|| {
                format!("{}m{}", view.autostop, if view.to_down { " (down)" } else { "" })
            }),
        ),
        output::ago(view.launched_at),
        view.zone.clone(),
        or_dash(Some(view.node_names.join(",")).filter(|nodes| !nodes.is_empty())),
        view.workdir.clone(),
    ]
}

fn show_slurm_jobs(listing: &SlurmListing, follows_table: bool, verbose: bool) {
    if listing.slurm_jobs.is_empty() {
        if listing.unanswered.is_empty() {
            say("You have no Slurm jobs that Towline did not submit.");
        }
        return;
    }
    let header = [
        "JOB",
        "NAME",
        "PARTITION",
        "RESOURCES",
        "STATUS",
        "DURATION",
        "SUBMITTED",
        "NODES",
        "DETAILS",
        "WORKDIR",
    ];
    let shown = header.len() - usize::from(!verbose);
    let row = |job: &SlurmJobView| {
        let gpus = job.gpus.map(|count| format!(", {}", text::count(count, "GPU")));
        vec![
            job.id.clone(),
            job.job_name.clone(),
            job.zone.clone(),
            text::count(job.nodes, "node") + &gpus.unwrap_or_default(),
            job.slurm_state.clone(),
            or_dash(job.start_at.map(|at| text::duration(timing::now() - at))),
            output::ago(job.submitted_at),
            node_cell(&job.node_names),
            or_dash(job.details.as_ref()),
            job.workdir.clone(),
        ]
    };
    let gap = if follows_table { "\n" } else { "" };
    let table = output::first_columns(shown, &header, listing.slurm_jobs.iter().map(row));
    print(format!("{gap}{table}"));
}
