use super::lifetime::IdleArgs;
use super::scripting::SubmitOutput;
use super::task_args::TaskArgs;
use super::terminal::{on_interrupt, say};
use super::{Context, contexts, logs, monarch, output};
use crate::api;
use crate::api::views::{AllocationStatus, AllocationView};
use crate::api::{Submitted, Until};
use crate::base::error::{Error, Result};
use crate::base::text;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation's name; one that is live or queued is reused
    #[arg(short, long, value_name = "NAME", add = super::completions::allocations())]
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
    #[command(flatten)]
    output: SubmitOutput,
    /// Show the placement, and change nothing
    #[arg(long, alias = "dry-run")]
    dryrun: bool,
    /// Queue on every site that fits, and keep the first to get nodes
    #[arg(long)]
    race: bool,
    /// Tell this address or webhook of a start after a long wait, and of the end
    #[arg(long, value_name = "EMAIL|URL")]
    notify: Option<String>,
    /// Skip the task's setup
    #[arg(long)]
    no_setup: bool,
    /// Keep trying while every site is out of reach, refuses it or fails to start it
    #[arg(short, long)]
    retry_until_up: bool,
    #[arg(long, hide = true)]
    fast: bool,
    #[arg(long, hide = true)]
    resize: bool,
    #[arg(short, long, hide = true)]
    workspace: Option<String>,
    #[command(flatten)]
    idle: IdleArgs,
    #[command(flatten)]
    pub task: TaskArgs,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    launch(args, context, |_| Ok(()))
}

/// A launch that asks nothing, and makes its allocation this directory's context.
pub fn apply(mut args: Args, context: &mut Context) -> Result<u8> {
    let paths = context.client.paths.clone();
    if !args.task.names_file() {
        return match &args.task.entry[..] {
            [job, ..] if monarch::is_job(job) => monarch::apply(job),
            _ => Err(Error::usage("apply needs a task file, or a Monarch job as module.attribute")
                .hint("for example: tow apply task.yaml")),
        };
    }
    args.yes = true;
    if args.cluster.is_none() {
        args.cluster = crate::store::contexts::current(&paths)?;
    }
    launch(args, context, |name| contexts::choose(&paths, name))
}

fn launch(
    args: Args,
    context: &mut Context,
    on_submitted: impl FnOnce(&str) -> Result<()>,
) -> Result<u8> {
    let format = args.output.choose();
    if args.resize || args.workspace.is_some() {
        return Err(Error::usage("Towline does not have --resize or --workspace")
            .hint("launch under another name instead"));
    }
    if args.fast {
        super::terminal::warn("--fast changes nothing; --no-setup skips the setup");
    }
    let detached = args.detach_run || args.asynchronous || format.is_some();
    on_interrupt("Interrupted. If Slurm had taken it, the launch goes on: `tow status` shows that, and `tow down` ends it.".into());
    let request = api::Launch {
        name: args.cluster,
        task: args.task.request()?,
        dryrun: args.dryrun,
        race: args.race,
        notify: args.notify,
        no_setup: args.no_setup,
        retry_until_up: args.retry_until_up,
        idle_minutes: args.idle.minutes(),
        down: args.idle.down,
        wait_for: args.idle.wait_for,
        until: match (args.asynchronous, detached) {
            (true, _) => Until::Submitted,
            (_, true) => Until::Explained,
            _ => Until::Placed,
        },
    };
    let Some(launched) = context.confirmed(args.yes, request)? else {
        say("Dry run: nothing was submitted.");
        format.inspect(|format| {
            format.print(&serde_json::json!({"name": null, "job_id": null}), &[])
        });
        return Ok(0);
    };
    on_submitted(&launched.name)?;
    format.inspect(|format| format.print(&launched, launched.job_id.as_slice()));
    Ok(follow_launch(launched, detached, context))
}

/// Follows the job, or waits for the nodes, and then says what is held.
pub fn follow_launch(
    Submitted { name, job_id: job }: Submitted,
    detached: bool,
    context: &mut Context,
) -> u8 {
    let release = format!("{name} stays until `tow down {name}`, its autostop or its time limit.");
    let outcome = match job {
        Some(job) => logs::after_submission(&name, job, detached, &release, context)
            .map(|job| job.map_or(0, |job| api::outcome::of_job(&job, false))),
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
    if context.call(api::Names {}).is_ok_and(|names| names.contains(&name)) {
        let views = context.call(api::Status { names: vec![name], refresh: false });
        views.iter().flatten().filter_map(describe_hold).for_each(say);
    }
    code
}

/// What is held, until when, and how to release it.
fn describe_hold(view: &AllocationView) -> Option<String> {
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
        _ if site.is_empty() => "will hold the nodes of the first site to start it".into(),
        (_, Some(at), _) => format!("holds {what} at {site} until {}", output::moment(at)),
        (AllocationStatus::Up, ..) => format!("holds {what} at {site}, with no time limit"),
        (_, _, Some(limit)) => {
            format!("will hold {what} at {site} for {}", text::duration(limit.into()))
        }
        _ => format!("will hold {what} at {site} for as long as the site allows"),
    };
    let waiting =
        view.last_event.iter().map(|event| format!("{name}: {event}\n")).collect::<String>();
    let idle = match view.autostop {
        ..0 => String::new(),
        minutes => format!(", unless it is idle for {}", text::count(minutes, "minute")),
    };
    let enter =
        view.ssh_host.iter().map(|host| format!("Enter with: ssh {host}\n")).collect::<String>();
    Some(format!("{waiting}{enter}{name} {state}{idle}. Release with: tow down {name}"))
}
