//! Slurm's strings, parsed into types. Only delimited text is read: `--json` varies by version.

pub mod gres;
pub mod job;
pub mod node;
pub mod partition;
pub mod reason;
mod units;

use std::collections::HashMap;

pub use units::{Memory, TimeLimit};

/// The `Key=value` words of one line of `scontrol --oneliner show`.
fn fields(line: &str) -> HashMap<&str, &str> {
    line.split_whitespace().filter_map(|word| word.split_once('=')).collect()
}
