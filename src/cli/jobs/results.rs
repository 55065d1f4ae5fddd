//! `jobs results`.

use super::which;
use crate::api;
use crate::api::Words;
use crate::base::error::Result;
use crate::cli::completions;
use crate::cli::terminal::{print, print_raw};
use crate::cli::{Context, output};
use crate::model::results::Table;

/// A longer cell would push the other columns off the screen.
const CELL_CHARACTERS: usize = 60;

#[derive(clap::Args)]
#[command(after_help = "Of JSON lines or a CSV file with many rows, the last row counts.")]
pub struct Args {
    /// An id, a sweep's range such as 7-56, or a name or glob
    #[arg(add = completions::words(Words::ManagedJobs))]
    job: String,
    /// A JSON or CSV file in each workdir, of at most 1 MiB. $NAME stands for a job's parameter
    file: String,
    /// Order by this column, lowest first; -KEY is highest first
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    sort: Option<String>,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
}

pub fn run(Args { job, file, sort, output }: Args, context: &mut Context) -> Result<u8> {
    let jobs = vec![which::parse(job)];
    let rows = context.call(api::JobsResults { jobs, file, sort })?;
    let table = Table::of(&rows);
    match output {
        Format::Json => output::json(&rows),
        Format::Csv => print_raw(table.csv(&rows)?),
        Format::Table => {
            let titles = Vec::from_iter(table.titles().map(crate::base::text::printable_line));
            let cells = rows.iter().map(|row| table.cells(row).map(shorten).collect());
            print(output::table(&Vec::from_iter(titles.iter().map(String::as_str)), cells));
        }
    }
    Ok(0)
}

fn shorten(cell: Option<String>) -> String {
    let cell = output::or_dash(cell);
    match cell.char_indices().nth(CELL_CHARACTERS) {
        Some((end, _)) => format!("{}...", &cell[..end]),
        None => cell,
    }
}
