use console::style;

use super::Context;
use super::completions;
use super::output::{self, Output};
use super::terminal::print_raw;
use crate::api;
use crate::api::Words;
use crate::api::{Level, Report};
use crate::base::error::{Error, Result};
use crate::base::text::printable;

#[derive(clap::Args, Default)]
pub struct Args {
    /// The sites; all if left out. A first word `slurm` is allowed, as in SkyPilot
    #[arg(add = completions::words(Words::Sites))]
    sites: Vec<String>,
    /// Also show what is in order
    #[arg(short, long)]
    verbose: bool,
    /// Mend the modes of your home and SSH files there, and save the form of request that Slurm takes
    #[arg(long)]
    fix: bool,
    /// Do not ask before mending
    #[arg(short, long, requires = "fix")]
    yes: bool,
    /// Run a tiny job, to try the shared directory and a GPU from a compute node
    #[arg(long)]
    deep: bool,
    /// With --deep, also start this container
    #[arg(long, value_name = "IMAGE", requires = "deep")]
    image_id: Option<String>,
    #[command(flatten)]
    output: Output,
}

impl Args {
    pub fn of(site: String) -> Self {
        Self { sites: vec!["slurm".into(), site], ..Self::default() }
    }
}

pub fn run(mut args: Args, context: &mut Context) -> Result<u8> {
    if args.sites.first().is_some_and(|first| first.eq_ignore_ascii_case("slurm")) {
        args.sites.remove(0);
    }
    if !args.output.is_json() {
        let show = move |part| {
            serde_json::from_value(part)
                .into_iter()
                .for_each(|report| print_raw(describe(&report, args.verbose || args.deep)))
        };
        context.terminal.on_report = Some(Box::new(show));
    }
    let reports = context.confirmed(
        args.yes,
        api::Check { sites: args.sites, fix: args.fix, deep: args.deep, image_id: args.image_id },
    )?;
    if args.output.is_json() {
        output::json(&reports);
    }
    if reports.iter().any(|report| report.enabled) {
        Ok(0)
    } else {
        Err(Error::new("no site can be used"))
    }
}

fn describe(report: &Report, verbose: bool) -> String {
    let summary = printable(&report.summary);
    let state = if report.enabled { style("enabled").green() } else { style("disabled").red() };
    let mut text = format!("{}: {state}: {}\n", style(printable(&report.site)).bold(), summary);
    for finding in &report.findings {
        let label = match finding.level {
            Level::Ok if ["accounts", "limits"].contains(&finding.check.as_str()) => {
                text += &format!("  {}: {}\n", finding.check, printable(&finding.message));
                continue;
            }
            Level::Ok if !verbose => continue,
            Level::Ok => style("ok").green(),
            Level::Warning => style("warning").yellow(),
            Level::Error => style("error").red(),
        };
        // The first error's first line is the summary.
        let message = printable(&finding.message);
        match message.strip_prefix(&summary).filter(|_| !report.enabled) {
            Some(rest) => text.extend(rest.lines().skip(1).map(|line| format!("  {line}\n"))),
            None => {
                text +=
                    &format!("  {label}: {}: {}\n", finding.check, message.replace('\n', "\n    "))
            }
        }
        text.extend(
            finding
                .fix
                .iter()
                .map(|fix| format!("  fix: {}\n", printable(fix).replace('\n', "\n    "))),
        );
    }
    text
}
