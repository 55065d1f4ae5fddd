//! `sync` and `gather`.

use super::Context;
use super::terminal::on_interrupt;
use crate::api;
use crate::base::error::Result;

#[derive(clap::Args)]
pub struct SyncArgs {
    /// The allocation; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    name: Option<String>,
    /// Send this directory as the workdir, instead of the one that was sent last
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// Go on sending each change, until Ctrl-C
    #[arg(short, long)]
    watch: bool,
}

#[derive(clap::Args)]
#[command(override_usage = "tow gather [OPTIONS] [NAME] REMOTE LOCAL")]
pub struct GatherArgs {
    /// NAME, unless it is this directory's context; REMOTE, a path as its jobs see it; LOCAL, a directory here
    #[arg(num_args = 2..=3, required = true, value_name = "WORD", add = super::completions::allocations_or_files())]
    words: Vec<String>,
    /// Go on fetching what changes, until Ctrl-C
    #[arg(short, long)]
    watch: bool,
}

pub fn sync(SyncArgs { name, workdir, watch }: SyncArgs, context: &mut Context) -> Result<u8> {
    on_interrupt(String::new());
    context.call(api::Push { name: context.name(name)?, workdir, watch }).map(|()| 0)
}

pub fn gather(GatherArgs { mut words, watch }: GatherArgs, context: &mut Context) -> Result<u8> {
    on_interrupt(String::new());
    let (local, remote) = (words.pop().unwrap_or_default(), words.pop().unwrap_or_default());
    context.call(api::Gather { name: context.name(words.pop())?, remote, local, watch }).map(|()| 0)
}
