//! `start` and `autostop`, and the flags that `launch` shares with them.

use super::task_args::VariableArgs;
use super::{Context, launch};
use crate::api;
use crate::api::Launched;
use crate::base::error::Result;
use crate::model::autostop::{Autostop, AutostopFlags, WaitFor, idle_minutes};

/// As in SkyPilot.
const DEFAULT_MINUTES: u32 = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "Autostop")]
pub struct IdleArgs {
    /// Give the nodes back after so many idle minutes, or 2h; -1 is never
    #[arg(short = 'i', long = "idle-minutes-to-autostop", alias = "idle-minutes", value_name = "MINUTES", value_parser = idle_minutes, allow_negative_numbers = true)]
    minutes: Option<u32>,
    /// Then also free the name, as `down` does
    #[arg(long)]
    down: bool,
    /// What counts as activity: jobs_and_ssh (the default), jobs or none
    #[arg(long, value_name = "WHAT")]
    wait_for: Option<WaitFor>,
}

impl From<&IdleArgs> for AutostopFlags {
    fn from(args: &IdleArgs) -> Self {
        Self { minutes: args.minutes, down: args.down, wait_for: args.wait_for }
    }
}

#[derive(clap::Args)]
pub struct AutostopArgs {
    /// Names or globs; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    names: Vec<String>,
    /// Every allocation
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Turn it off
    #[arg(long, conflicts_with_all = ["minutes", "down", "wait_for"])]
    cancel: bool,
    #[arg(short, long, hide = true)]
    yes: bool,
    #[command(flatten)]
    idle: IdleArgs,
}

#[derive(clap::Args)]
pub struct StartArgs {
    /// Stopped allocations; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    names: Vec<String>,
    /// Every stopped allocation
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Return once it is submitted
    #[arg(short, long, alias = "async")]
    detach_run: bool,
    #[arg(short, long, hide = true)]
    retry_until_up: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    idle: IdleArgs,
}

pub fn autostop(args: AutostopArgs, context: &mut Context) -> Result<u8> {
    let minutes = if args.cancel { 0 } else { args.idle.minutes.unwrap_or(DEFAULT_MINUTES) };
    let autostop = Autostop {
        minutes,
        down: args.idle.down,
        wait_for: args.idle.wait_for.unwrap_or_default(),
    };
    context
        .call(api::SetAutostop { names: context.names(args.names, args.all)?, autostop })
        .map(|()| 0)
}

pub fn start(args: StartArgs, context: &mut Context) -> Result<u8> {
    if args.retry_until_up {
        super::terminal::warn("--retry-until-up changes nothing: `start` waits in the queue");
    }
    let mut names = context.names(args.names, args.all)?;
    if args.all {
        let views = context.call(api::Status { names: Vec::new(), refresh: false })?.into_iter();
        names.extend(
            views
                .filter(|view| view.status == api::views::AllocationStatus::Stopped)
                .map(|view| view.name),
        );
    }
    let (variables, mut worst) = (args.variables.read()?, 0);
    for name in names {
        let request = api::Start {
            name: name.clone(),
            yes: args.yes,
            autostop: (&args.idle).into(),
            variables: variables.clone(),
        };
        let job = context.call(request)?;
        worst = worst.max(launch::see_through(Launched { name, job }, args.detach_run, context));
    }
    Ok(worst)
}
