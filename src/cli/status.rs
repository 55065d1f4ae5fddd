use super::Context;
use super::output::{self, Output, or_dash};
use super::terminal::{print, say, warn};
use crate::api;
use crate::api::views::{AllocationStatus, AllocationView};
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
    /// Add the partition, the nodes and the directory
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let all = args.names.is_empty();
    let views = context.call(api::Status { names: args.names, refresh: args.refresh })?;
    if args.output.is_json() {
        output::json(&views);
    } else if !views.is_empty() {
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
        let shown = if args.verbose { header.len() } else { header.len() - 3 };
        print(output::table(
            &header[..shown],
            views.iter().map(|view| row(view).into_iter().take(shown).collect()),
        ));
        views
            .iter()
            .filter_map(|view| Some(format!("{}: {}", view.name, view.last_event.as_ref()?)))
            .for_each(say);
        for (name, port) in
            views.iter().flat_map(|view| view.ports.iter().map(|port| (&view.name, port)))
        {
            let host = crate::ssh::hosts::host_name(name, port.node);
            print(format!("{host}: port {} is at http://localhost:{}\n", port.remote, port.local));
        }
    } else if all {
        say(
            "There are no allocations. `tow launch -c NAME` makes one, and `tow status -r` looks on the sites for any.",
        );
    }
    for view in &views {
        view.unconfirmed.iter().for_each(|why| {
            warn(format_args!("{}: showing what was last known: {why}", view.name))
        });
    }
    Ok(0)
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
        format!("Slurm ({})", view.region),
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
