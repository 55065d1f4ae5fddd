//! `debug`: the ranks that wait at a Python breakpoint. `script/breakpoint.py` is the other end.

use super::Context;
use super::output::{self, Output};
use super::session::{self, Tty};
use super::terminal::{print, say};
use crate::api::{self, Entry, TaskRequest};
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::state::Breakpoint;
use crate::model::task::Selection;

const FUNCTIONS: &str = include_str!("debug.sh");

#[derive(clap::Args)]
#[command(after_help = "\
It attaches if only one waits, or if the flags choose one, and otherwise lists them.
In pdb, `c` lets the rank go on. Ctrl-D detaches and leaves it waiting.")]
pub struct Args {
    /// The allocation; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    name: Option<String>,
    /// Only this rank
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Only in this job
    #[arg(long, value_name = "ID", add = super::completions::jobs())]
    job: Option<u32>,
    /// Only this process, where a rank has several
    #[arg(long)]
    pid: Option<u32>,
    /// List them, and do not attach
    #[arg(short, long)]
    list: bool,
    /// Let them all go on
    #[arg(short, long = "continue", conflicts_with_all = ["list", "format"])]
    continues: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Waiting {
    job_id: u32,
    #[serde(flatten)]
    at: Breakpoint,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let name = context.name(args.name.clone())?;
    let queues = context.call(api::Queue { names: vec![name.clone()], limit: None })?;
    if queues.len() > 1 {
        return Err(Error::usage(format!("`{name}` matches several allocations")).hint("name one"));
    }
    let Some((name, jobs)) = queues.into_iter().next() else { return Ok(0) };
    // `towline.monarch` gives its workers' job such a name.
    let has_actors = jobs.iter().any(|job| {
        !job.status.is_final()
            && job.job_name.as_ref().is_some_and(|own| own.starts_with("monarch-"))
    });
    let mut all = Vec::from_iter(jobs.into_iter().rev().flat_map(|job| {
        job.breakpoints.into_iter().map(move |at| Waiting { job_id: job.job_id, at })
    }));
    let total = all.len();
    let fits = |wanted: Option<u32>, own| wanted.is_none_or(|wanted| wanted == own);
    all.retain(|Waiting { job_id, at }| {
        fits(args.job, *job_id) && fits(args.rank, at.rank) && fits(args.pid, at.pid)
    });
    match &all[..] {
        _ if args.output.is_json() => output::json(&all),
        [] if args.list => say(format_args!("No rank of {name} waits at a breakpoint.")),
        [] if total > 0 => {
            return Err(Error::new(format!("that rank of {name} does not wait at a breakpoint"))
                .hint(format!("`tow debug {name} --list` shows those that do")));
        }
        [] => {
            let hint = match has_actors {
                true => "a breakpoint in one of Monarch's actors waits for `monarch debug`",
                false => {
                    "call breakpoint() in a job's Python code; `tow queue` shows when it waits"
                }
            };
            return Err(Error::new(format!("no rank of {name} waits at a breakpoint")).hint(hint));
        }
        _ if args.continues => return resume(&name, total - all.len(), all, context),
        [Waiting { job_id, at }] if !args.list => {
            say(format_args!(
                "Rank {} of job {job_id}. `c` lets it go on, Ctrl-D leaves it waiting, and `q` fails it.",
                at.rank
            ));
            return on_node(&name, at.node, &format!("attach {}", at.pid), context);
        }
        _ => list(&name, &all),
    }
    Ok(0)
}

fn list(name: &str, all: &[Waiting]) {
    let row = |Waiting { job_id, at }: &Waiting| {
        let numbers = [*job_id, at.rank, at.node, at.pid].map(|number| number.to_string());
        [&numbers[..], &[text::printable_line(&at.place)]].concat()
    };
    print(output::table(&["JOB", "RANK", "NODE", "PID", "AT"], all.iter().map(row)));
    let first = &all[0].at;
    let choice = match all[1..].iter().any(|other| other.at.rank == first.rank) {
        true => format!("--pid {}", first.pid),
        false => format!("--rank {}", first.rank),
    };
    say(format_args!(
        "`tow debug {name} {choice}` attaches to the first, and --continue lets all go on."
    ));
}

/// `left` counts those that the flags did not choose.
fn resume(name: &str, left: usize, mut all: Vec<Waiting>, context: &mut Context) -> Result<u8> {
    all.sort_by_key(|own| own.at.node);
    let mut worst = 0;
    for own in all.chunk_by(|one, other| one.at.node == other.at.node) {
        let pids: String = own.iter().map(|own| format!(" {}", own.at.pid)).collect();
        worst = worst.max(on_node(name, own[0].at.node, &format!("resume{pids}"), context)?);
    }
    say(match (worst, left) {
        (0, 0) => "All have gone on.".into(),
        (0, _) => format!("Those have gone on. `tow debug {name} --list` shows {left} more."),
        _ => "Any others that were chosen have gone on.".into(),
    });
    Ok(worst)
}

/// Calls one of `FUNCTIONS` in a session on that node.
fn on_node(name: &str, node: u32, call: &str, context: &mut Context) -> Result<u8> {
    let task = TaskRequest::from(Entry::Command(format!("{FUNCTIONS}{call}")));
    let ranks = Selection { point: vec![("host".into(), node)], ..Selection::default() };
    let request = api::Attach { name: name.into(), task, ranks, cwd: None, sync: false };
    session::in_allocation(request, Tty::Never, context)
}
