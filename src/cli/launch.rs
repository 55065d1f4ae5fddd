use super::task_args::TaskArgs;
use super::terminal::{on_interrupt, say};
use super::{Context, logs, output};
use crate::api::views::{AllocationStatus, AllocationView};
use crate::api::{self, Launched};
use crate::error::{Error, Result};
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation's name; one that is live or queued is reused
    #[arg(short, long, value_name = "NAME")]
    cluster: Option<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Return once the job is submitted, without its output
    #[arg(short, long)]
    detach_run: bool,
    /// Like -d, without waiting to see whether the nodes start at once
    #[arg(long = "async")]
    asynchronous: bool,
    /// Show the placement, and change nothing
    #[arg(long, alias = "dry-run")]
    dryrun: bool,
    /// Skip the task's setup
    #[arg(long)]
    no_setup: bool,
    /// A launch waits in the queue in any case.
    #[arg(short, long, hide = true)]
    retry_until_up: bool,
    #[arg(long, hide = true)]
    fast: bool,
    #[arg(long, hide = true)]
    down: bool,
    #[arg(short, long, hide = true)]
    idle_minutes_to_autostop: Option<String>,
    #[arg(long, hide = true)]
    resize: bool,
    #[arg(short, long, hide = true)]
    workspace: Option<String>,
    #[command(flatten)]
    pub task: TaskArgs,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    if args.down || args.idle_minutes_to_autostop.is_some() {
        return Err(Error::usage("Towline does not release idle nodes by itself (--down, -i)")
            .hint("bound the allocation with --time, and release it with `tow down`"));
    }
    if args.resize || args.workspace.is_some() {
        return Err(Error::usage("Towline does not have --resize or --workspace")
            .hint("launch under another name instead"));
    }
    if args.fast {
        super::terminal::warn("--fast changes nothing; --no-setup skips the setup");
    }
    let detached = args.detach_run || args.asynchronous;
    on_interrupt("Interrupted. `tow status` shows whether nodes were asked for.".into());
    let request = api::Launch {
        name: args.cluster,
        task: args.task.request()?,
        yes: args.yes,
        dry_run: args.dryrun,
        skip_setup: args.no_setup,
        see_start: args.detach_run && !args.asynchronous,
    };
    let Some(Launched { name, job }) = context.call(request)? else {
        say("Dry run: nothing was submitted.");
        return Ok(0);
    };
    let holding = |context: &mut Context| {
        let views = context.call(api::Status { names: vec![name.clone()], refresh: false }).ok()?;
        held(views.first()?)
    };
    let release = format!("{name} stays until `tow down {name}`, or its time limit.");
    let outcome = match job {
        Some(job) => logs::after_submission(&name, job, detached, &release, context),
        None if detached => Ok(0),
        None => {
            on_interrupt(format!("Detached. {release}"));
            context.call(api::Ready { name: name.clone() }).map(|()| 0)
        }
    };
    let code = outcome.unwrap_or_else(|error| {
        super::terminal::error(&error);
        error.exit_code()
    });
    holding(context).inspect(|words| say(words));
    Ok(code)
}

/// What is held, until when, and how to release it.
fn held(view: &AllocationView) -> Option<String> {
    let nodes = text::count(view.nodes, "node");
    let what = match view.accelerators.iter().flatten().next() {
        Some((gpu, each)) => {
            format!("{} on {nodes}", text::count(each * view.nodes, &format!("{gpu} GPU")))
        }
        None => format!("{nodes} and no GPUs"),
    };
    let (name, site) = (&view.name, &view.region);
    let state = match (view.status, view.ends_at, view.time_limit) {
        (AllocationStatus::Stopped, ..) => return None,
        (_, Some(at), _) => format!("holds {what} at {site} until {}", output::moment(at)),
        (AllocationStatus::Up, ..) => format!("holds {what} at {site}, with no time limit"),
        (_, _, Some(limit)) => {
            format!("will hold {what} at {site} for {}", text::duration(limit.into()))
        }
        _ => format!("will hold {what} at {site} for as long as the site allows"),
    };
    let waiting =
        view.last_event.iter().map(|event| format!("{name}: {event}\n")).collect::<String>();
    Some(format!("{waiting}{name} {state}. Release with: tow down {name}"))
}
