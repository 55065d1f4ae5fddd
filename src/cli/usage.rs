//! `usage`.

use super::Context;
use super::output::{self, Output};
use super::terminal::{print, say};
use crate::api::{self, UsageRow};
use crate::base::error::Result;
use crate::base::text;
use crate::model::slurm::TimeLimit;

#[derive(clap::Args)]
#[command(
    after_help = "A GPU is idle below 5% of use. Time in which it could not be read is unknown."
)]
pub struct Args {
    /// How far back to count, such as 12h or 30d
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = period)]
    since: TimeLimit,
    #[command(flatten)]
    output: Output,
}

fn period(text: &str) -> Result<TimeLimit, &'static str> {
    let days = text.strip_suffix('w').and_then(|weeks| weeks.parse::<u32>().ok()?.checked_mul(7));
    let text = days.map_or(text.into(), |days| format!("{days}d"));
    let period = text.parse().ok().filter(|_| text.ends_with(char::is_alphabetic));
    period.ok_or("write a number and a unit, such as 12h, 7d or 4w")
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let rows = context.call(api::Usage { since: args.since.0 })?;
    if args.output.is_json() {
        output::json(&rows);
    } else if rows.is_empty() {
        say(format_args!("No GPUs were held in the last {}.", text::duration(args.since.0.into())));
    } else {
        let mut lines = Vec::new();
        let models = Vec::from_iter(rows.chunk_by(|a, b| (&a.site, &a.gpu) == (&b.site, &b.gpu)));
        for own in &models {
            lines.extend(own.iter().map(cells));
            let is_worth_summing = own.len() > 1 && models.len() > 1;
            lines.extend(is_worth_summing.then(|| cells(&sum(own, &own[0].site, &own[0].gpu))));
        }
        lines.extend((rows.len() > 1).then(|| cells(&sum(&rows, "(all)", "(all)"))));
        print(output::table(&["SITE", "GPU", "NAME", "GPU-HOURS", "IDLE", "UNKNOWN"], lines));
    }
    Ok(0)
}

fn sum(rows: &[UsageRow], site: &str, gpu: &str) -> UsageRow {
    UsageRow {
        site: site.into(),
        gpu: gpu.into(),
        name: "(all)".into(),
        gpu_hours: rows.iter().map(|row| row.gpu_hours).sum(),
        idle_gpu_hours: rows.iter().filter_map(|row| row.idle_gpu_hours).reduce(|a, b| a + b),
        unknown_gpu_hours: rows.iter().map(|row| row.unknown_gpu_hours).sum(),
    }
}

fn cells(row: &UsageRow) -> Vec<String> {
    let hours = |hours: f64| match hours {
        0.0 => "0".into(),
        ..0.01 => "<0.01".into(),
        ..10.0 => format!("{hours:.2}"),
        _ => format!("{hours:.0}"),
    };
    let idle = row.idle_gpu_hours.map(|idle| {
        format!("{} ({:.0}%)", hours(idle), 100.0 * idle / row.gpu_hours.max(f64::MIN_POSITIVE))
    });
    let (all, unknown) = (hours(row.gpu_hours), hours(row.unknown_gpu_hours));
    vec![row.site.clone(), row.gpu.clone(), row.name.clone(), all, output::or_dash(idle), unknown]
}
