//! `start` and `autostop`, and the flags that `launch` shares with them.

use super::task_args::VariableArgs;
use super::{Context, launch};
use crate::api;
use crate::base::error::Result;
use crate::model::autostop::{WaitFor, idle_minutes};

/// As in SkyPilot.
const DEFAULT_MINUTES: i32 = 5;
const NEVER: i32 = -1;

#[derive(clap::Args)]
#[command(next_help_heading = "Autostop")]
pub struct IdleArgs {
    /// Give the nodes back after so many idle minutes, or 2h; -1 is never
    #[arg(short = 'i', long = "idle-minutes-to-autostop", alias = "idle-minutes", value_name = "MINUTES", value_parser = idle_minutes, allow_negative_numbers = true)]
    minutes: Option<u32>,
    /// Then also free the name, as `down` does
    #[arg(long)]
    pub down: bool,
    /// What counts as activity: jobs_and_ssh (the default), gpus (those and any use of a GPU), jobs or none
    #[arg(long, value_name = "WHAT")]
    pub wait_for: Option<WaitFor>,
}

impl IdleArgs {
    /// As the daemon's routes count them.
    pub fn minutes(&self) -> Option<i32> {
        self.minutes.map(|minutes| if minutes == 0 { NEVER } else { minutes.cast_signed() })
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
    /// How long to hold the nodes from now on, such as 90m or 12:00:00
    #[arg(long)]
    time: Option<String>,
    #[arg(short, long, hide = true)]
    retry_until_up: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    idle: IdleArgs,
}

pub fn autostop(args: AutostopArgs, context: &mut Context) -> Result<u8> {
    let request = api::SetAutostop {
        names: context.names(args.names, args.all)?,
        all: args.all,
        idle_minutes: if args.cancel {
            NEVER
        } else {
            args.idle.minutes().unwrap_or(DEFAULT_MINUTES)
        },
        down: args.idle.down,
        wait_for: args.idle.wait_for,
    };
    context.call(request).map(|()| 0)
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
            name,
            idle_minutes: args.idle.minutes(),
            down: args.idle.down,
            wait_for: args.idle.wait_for,
            variables: variables.clone(),
            time: args.time.clone(),
        };
        let submitted = context.confirmed(args.yes, request)?;
        worst = worst.max(launch::follow_launch(submitted, args.detach_run, context));
    }
    Ok(worst)
}
