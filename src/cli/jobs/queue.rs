use super::which::WhichArgs;
use crate::api;
use crate::api::Words;
use crate::api::outcome::summary;
use crate::api::views::{ManagedRow, ManagedView, SweepView};
use crate::base::error::{Context as _, Error, Kind, Result};
use crate::base::{text, timing};
use crate::cli::completions;
use crate::cli::output::{Output, node_cell, or_dash};
use crate::cli::terminal::{print, say, warn};
use crate::cli::{Context, output};
use crate::model::slurm::TimeLimit;
use crate::model::state::ManagedState;

const COLUMNS: [&str; 17] = [
    "ID",
    "TASK",
    "NAME",
    "REQUESTED",
    "SUBMITTED",
    "TOT. DURATION",
    "JOB DURATION",
    "#RECOVERIES",
    "STATUS",
    "PROGRESS",
    "NODES",
    "STARTED",
    "INFRA",
    "SLURM_JOB",
    "DETAILS",
    "GIT_COMMIT",
    "USED",
];
const BRIEF_COLUMNS: usize = 11;
/// A sweep has the first of these states that any of its jobs has. It is ending only when all are.
const SWEEP_STATES: [ManagedState; 6] = {
    use ManagedState::*;
    [Running, Starting, Recovering, Pending, Cancelling, WindingDown]
};

#[derive(clap::Args)]
#[command(after_help = "Naming a sweep, or a state, lists its jobs one by one.")]
pub struct Args {
    #[command(flatten)]
    which: WhichArgs,
    /// Add the site, Slurm's id, why a job waits, and what it has used
    #[arg(short, long)]
    verbose: bool,
    /// Only the newest so many launches
    #[arg(short, long, default_value_t = 50, value_name = "N")]
    limit: u32,
    /// No limit
    #[arg(short, long)]
    all: bool,
    /// Ask Slurm now, and wait for its answer
    #[arg(short, long)]
    refresh: bool,
    /// Leave out the jobs that have ended
    #[arg(long)]
    skip_finished: bool,
    /// Only in these states
    #[arg(short, long, value_delimiter = ',', value_name = "STATE")]
    status: Vec<ManagedState>,
    /// Only those submitted within this time, such as 12h or 7d
    #[arg(long, value_name = "TIME", conflicts_with = "after")]
    since: Option<TimeLimit>,
    /// Only those submitted from then on, such as 2026-03-01 or "2026-03-01 14:30"
    #[arg(long, value_name = "DATE", value_parser = moment)]
    after: Option<i64>,
    /// Only those submitted before then
    #[arg(long, value_name = "DATE", value_parser = moment)]
    before: Option<i64>,
    /// Only on this site: slurm/SITE
    #[arg(long, add = completions::words(Words::Infras))]
    infra: Option<String>,
    #[arg(short = 'u', long, hide = true)]
    all_users: bool,
    #[command(flatten)]
    output: Output,
}

fn moment(text: &str) -> Result<i64, String> {
    let local = || {
        text.parse::<jiff::civil::DateTime>()
            .ok()?
            .to_zoned_datetime(jiff::tz::TimeZone::system())
            .ok()
            .map(|at| at.timestamp())
    };
    let at = text.parse::<jiff::Timestamp>().ok().or_else(local);
    at.map(|at| at.as_second()).ok_or("write 2026-03-01, or \"2026-03-01 14:30\"".into())
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let parts = args.infra.iter().flat_map(|infra| infra.split('/'));
    let mut place = parts.skip_while(|part| part.eq_ignore_ascii_case("slurm"));
    let site = place.next();
    if place.next().is_some_and(|partition| !["", "*"].contains(&partition)) {
        warn("--infra lists the jobs of the whole site, whatever their partition");
    }
    let slurm_job = args.which.first_slurm_job();
    let jobs = args.which.jobs();
    let listing = context.call(api::JobsQueue {
        summarize: !args.output.is_json() && jobs.is_empty() && args.status.is_empty(),
        jobs,
        states: args.status,
        skip_finished: args.skip_finished,
        site: site.filter(|site| *site != "*").map(String::from),
        after: args.after.or(args.since.map(|time| timing::now() - i64::from(time.0))),
        before: args.before,
        launches: (!args.all).then_some(args.limit),
        refresh: args.refresh,
        used: args.verbose,
        ..Default::default()
    })?;
    let rows: Vec<ManagedRow> =
        serde_json::from_str(listing.jobs.get()).context("cannot read the daemon's answer")?;
    if let Some(word) = slurm_job.filter(|_| rows.is_empty()) {
        let error = Error::new(format!("there is no managed job named `{word}`"));
        return Err(error.kind(Kind::NoSuchJob).hint(api::SLURM_JOB_HINT));
    }
    if args.output.is_json() {
        output::json(&rows.iter().map(|row| &row.job).collect::<Vec<_>>());
    } else if rows.is_empty() {
        say("There are no such managed jobs. `tow jobs launch` submits one.");
    } else {
        print(table(&rows, args.verbose));
    }
    if listing.held_back > 0 {
        warn(format_args!(
            "{} held back on this computer; the daemon must be running to submit them",
            text::count(listing.held_back, "job")
        ));
    }
    Ok(0)
}

fn table(rows: &[ManagedRow], verbose: bool) -> String {
    let shown = if verbose { COLUMNS.len() } else { BRIEF_COLUMNS };
    let has_pools = rows.iter().any(|row| row.job.pool.is_some());
    let rows = rows.iter().map(|ManagedRow { job: view, summary, .. }| {
        let cells = summary.as_ref().map_or_else(|| row(view), |sweep| sweep_row(view, sweep));
        let pool =
            view.pool.clone().map(|pool| match view.worker_id.filter(|_| summary.is_none()) {
                Some(worker) => format!("{pool} (worker={worker})"),
                None => pool,
            });
        cells.into_iter().take(shown).chain(has_pools.then(|| or_dash(pool))).collect()
    });
    let columns = COLUMNS.into_iter().take(shown).chain(has_pools.then_some("POOL"));
    output::table(&Vec::from_iter(columns), rows)
}

fn lasted(from: i64, to: Option<i64>) -> String {
    text::duration((to.unwrap_or_else(timing::now) - from).max(0))
}

fn row(view: &ManagedView) -> Vec<String> {
    let name = match (&view.task_name, view.task_count) {
        (Some(task), 2..) => format!("{}/{task}", view.job_name),
        _ => format!("{} {}", view.job_name, view.label).trim_end().into(),
    };
    vec![
        view.job_id.to_string(),
        or_dash((view.task_count > 1).then_some(view.task_id)),
        name,
        view.resources.clone(),
        output::ago(view.submitted_at),
        lasted(view.submitted_at, view.end_at),
        or_dash(view.start_at.map(|start| lasted(start, view.end_at))),
        view.recovery_count.to_string(),
        view.status.to_string(),
        or_dash(view.details.as_ref().filter(|words| view.status.is_failed() && words.len() < 60)),
        node_cell(&view.node_names),
        or_dash(view.start_at.map(output::ago)),
        output::infra(&[&view.region, &view.zone]),
        or_dash(view.slurm_job_id.as_ref()),
        or_dash(view.details.as_ref()),
        or_dash(crate::model::git::short(view.git_commit.as_deref(), view.git_dirty)),
        or_dash(view.used.as_ref()),
    ]
}

fn sweep_row(first: &ManagedView, sweep: &SweepView) -> Vec<String> {
    let states = || sweep.counts.keys().copied();
    let going = SWEEP_STATES.into_iter().find(|state| sweep.counts.contains_key(state));
    let mut cells = vec![
        or_dash(first.sweep.as_ref()),
        "-".into(),
        first.job_name.clone(),
        if sweep.sites.len() > 1 { "by site".into() } else { first.resources.clone() },
        output::ago(first.submitted_at),
        lasted(first.submitted_at, sweep.end_at.filter(|_| going.is_none())),
        "-".into(),
        sweep.recoveries.to_string(),
        or_dash(going.or(states().max())),
        summary(&sweep.counts),
    ];
    cells.resize(COLUMNS.len(), "-".into());
    cells
}
