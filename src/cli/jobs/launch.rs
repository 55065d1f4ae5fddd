use super::sweep::SweepArgs;
use super::wait::wait;
use super::{logs, which};
use crate::api;
use crate::base::error::Result;
use crate::cli::scripting::{Format, SubmitOutput};
use crate::cli::task_args::{TaskArgs, given};
use crate::cli::terminal::{on_interrupt, print, say};
use crate::cli::{Context, completions};

#[derive(clap::Args)]
pub struct Args {
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Return once it is submitted, and print its id
    #[arg(short, long, alias = "async")]
    detach_run: bool,
    #[command(flatten)]
    output: SubmitOutput,
    /// Show the placement, and change nothing
    #[arg(long, alias = "dry-run")]
    dryrun: bool,
    /// Keep asking while every site is out of reach or refuses
    #[arg(short, long)]
    retry_until_up: bool,
    /// Queue on every site that fits, and keep the first to get nodes
    #[arg(long)]
    race: bool,
    /// Tell this address or webhook of a start after a long wait, and of the end
    #[arg(long, value_name = "EMAIL|URL")]
    notify: Option<String>,
    /// Start it again after so many failures
    #[arg(long, value_name = "N")]
    max_restarts_on_errors: Option<String>,
    /// Send TERM before the time limit, and go on in a new slot, so many times
    #[arg(long, value_name = "N")]
    max_restarts_on_timeout: Option<String>,
    /// Take it as hung, which is a failure, once it has printed nothing for so long, such as 20m
    #[arg(long, value_name = "TIME")]
    max_silence: Option<String>,
    #[arg(long, hide = true)]
    job_recovery: Option<String>,
    /// Run it on this pool's workers; see `tow jobs pool`
    #[arg(short, long, value_name = "NAME")]
    pool: Option<String>,
    #[command(flatten)]
    prerequisites: Prerequisites,
    #[command(flatten)]
    sweep: SweepArgs,
    #[command(flatten)]
    pub task: TaskArgs,
}

#[derive(clap::Args)]
pub struct Prerequisites {
    /// Start when these jobs have succeeded, such as 12,20-29; cancel it if one ends otherwise
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = prerequisite, add = completions::words(api::Words::ManagedJobs))]
    pub depends_on: Vec<api::Which>,
}

fn prerequisite(word: &str) -> Result<api::Which, &'static str> {
    match word.trim() {
        "" => Err("give an id, a range or a name"),
        word => Ok(which::parse(word.into())),
    }
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let format = args.output.choose();
    let stated = args.task.stated_names();
    let mut task = args.task.request()?;
    let recovery = [
        ("job_recovery", args.job_recovery),
        ("max_restarts_on_errors", args.max_restarts_on_errors),
        ("max_restarts_on_timeout", args.max_restarts_on_timeout),
        ("max_silence", args.max_silence),
    ];
    task.overrides.fields.extend(given(recovery));
    let sweep = args.sweep.sweep(&stated)?;
    on_interrupt("Interrupted. `tow jobs queue` shows whether it was submitted.".into());
    let request = api::JobsLaunch {
        task,
        name: None,
        num_jobs: sweep.copies.try_into().ok(),
        sweep: sweep.axes,
        env_files: sweep.files,
        max_parallel: args.sweep.max_parallel.and_then(|most| most.try_into().ok()),
        workers: args.sweep.workers.and_then(|count| count.try_into().ok()),
        pool: args.pool,
        dryrun: args.dryrun,
        race: args.race,
        notify: args.notify,
        retry_until_up: args.retry_until_up,
        depends_on: args.prerequisites.depends_on,
    };
    let ids = context.confirmed(args.yes, request)?.job_ids;
    after_submission(&ids, args.detach_run, format, context)
}

/// Says what was submitted, and then prints its ids or follows it. A dry run has no `ids`.
pub fn after_submission(
    ids: &[u32],
    detached: bool,
    format: Option<Format>,
    context: &mut Context,
) -> Result<u8> {
    if let Some(format) = format {
        format.print(&api::JobsLaunched { job_ids: ids.into() }, ids);
    }
    let (Some(&first), Some(&last)) = (ids.first(), ids.last()) else {
        say("Dry run: nothing was submitted.");
        return Ok(0);
    };
    let id = if first == last { first.to_string() } else { format!("{first}-{last}") };
    say(match first == last {
        true => format!(
            "Managed job {id} is submitted. `tow jobs logs {id}` follows it, and `tow jobs cancel {id}` ends it."
        ),
        false => format!(
            "Jobs {id} are submitted. `tow jobs wait {id}` waits for them, and `tow jobs cancel {id}` ends them."
        ),
    });
    let jobs = vec![api::Which::Range(first, last)];
    if format.is_some() {
        Ok(0)
    } else if detached {
        print(id + "\n");
        Ok(0)
    } else if first == last {
        on_interrupt(format!("Detached. Job {first} goes on."));
        logs::follow(jobs, context)
    } else {
        wait(jobs, Default::default(), context)
    }
}
