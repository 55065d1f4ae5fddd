//! `sync` and `gather`.

use super::Context;
use super::terminal::{on_interrupt, print, say};
use crate::api::{self, FileAction, FileChange};
use crate::base::error::Result;
use crate::base::text;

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
    /// Also remove the files that were sent and are gone here, unless a job has changed them
    #[arg(long)]
    delete: bool,
    /// List what would change, and change nothing
    #[arg(long, alias = "dry-run", conflicts_with = "watch")]
    dryrun: bool,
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

pub fn sync(args: SyncArgs, context: &mut Context) -> Result<u8> {
    on_interrupt(String::new());
    let SyncArgs { name, workdir, watch, delete, dryrun } = args;
    let request = api::Push { name: context.name(name)?, workdir, watch, delete, dryrun };
    let Some(changes) = context.call(request)? else { return Ok(0) };
    print(changes.iter().map(line).collect::<String>());
    say(match changes.iter().filter(|change| change.action != FileAction::Keep).count() {
        0 => "Dry run: nothing would change.".into(),
        count => format!("Dry run: {} would change.", text::count(count, "file")),
    });
    Ok(0)
}

fn line(FileChange { action, path }: &FileChange) -> String {
    let (word, remark) = match action {
        FileAction::Add => ("add", ""),
        FileAction::Update => ("update", ""),
        FileAction::Replace => ("replace", "  (the cluster's version is set aside)"),
        FileAction::Delete => ("delete", ""),
        FileAction::Keep => ("keep", "  (gone here, but a job has changed it)"),
    };
    format!("{word:8}{}{remark}\n", text::printable_line(path))
}

pub fn gather(GatherArgs { mut words, watch }: GatherArgs, context: &mut Context) -> Result<u8> {
    on_interrupt(String::new());
    let (local, remote) = (words.pop().unwrap_or_default(), words.pop().unwrap_or_default());
    context.call(api::Gather { name: context.name(words.pop())?, remote, local, watch }).map(|()| 0)
}
