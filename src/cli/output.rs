//! Tables, JSON and times, as listings print them.

use std::path::Path;

use serde::Serialize;

use super::terminal;
pub use crate::base::text::table;
use crate::base::{text, timing};

#[derive(clap::Args, Default)]
pub struct Output {
    /// How to print the listing
    #[arg(
        short = 'o',
        long = "output",
        value_name = "FORMAT",
        default_value = "table",
        ignore_case = true
    )]
    format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
}

impl Output {
    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }
}

pub fn json(value: &impl Serialize) {
    terminal::print_raw(json_text(value));
}

pub fn json_text(value: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(value).unwrap_or_default() + "\n";
    // JSON lets these control characters stand bare, and some terminals obey them.
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\u{7f}'..='\u{9f}' => safe += &format!("\\u{:04x}", c as u32),
            _ => safe.push(c),
        }
    }
    safe
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn ago(at: i64) -> String {
    format!("{} ago", text::duration(timing::now() - at))
}

/// "2026-03-01 14:30 CET (in 1h 59m)".
pub fn moment(at: i64) -> String {
    let local = jiff::Timestamp::from_second(at)
        .unwrap_or_default()
        .to_zoned_datetime(jiff::tz::TimeZone::system());
    format!("{} (in {})", local.strftime("%Y-%m-%d %H:%M %Z"), text::duration(at - timing::now()))
}

/// A site, and perhaps its partition. Work that races has none yet.
pub fn infra(parts: &[&str]) -> String {
    if parts[0].is_empty() {
        "Slurm (racing)".into()
    } else {
        format!("Slurm ({})", parts.join("/"))
    }
}

/// The first few of a job's nodes. `-o json` has them all.
pub fn node_cell(names: &[String]) -> String {
    match names {
        [] => "-".into(),
        [first, _, _, _, _, ..] => text::and_more(first, names.len()),
        _ => names.join(","),
    }
}

/// A table of only the first `count` columns, as a listing has without `--verbose`.
pub fn first_columns(
    count: usize,
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    table(&header[..count], rows.into_iter().map(|row| row.into_iter().take(count).collect()))
}

/// Prints where a command has put its files, on a line of its own.
pub fn path(path: &Path) {
    terminal::print(format!("{}\n", path.display()));
}
