//! Slurm's strings, parsed into types. Only delimited text is read: `--json` varies by version.

pub mod container;
pub mod details;
pub mod gres;
pub mod hostlist;
pub mod job;
pub mod limit;
pub mod node;
pub mod partition;
pub mod policy;
pub mod reason;
mod units;
pub mod usage;

use std::collections::HashMap;

pub use units::{Memory, TimeLimit};

/// The `Key=value` words of one line of `scontrol --oneliner show`.
fn fields(line: &str) -> HashMap<&str, &str> {
    line.split_whitespace().filter_map(|word| word.split_once('=')).collect()
}

/// The year and month in `slurm-wlm 22.05.8` or `slurm 25.11.8-coreweave.2`.
pub fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split([' ', '.']).filter_map(|part| part.parse().ok());
    numbers.next().zip(numbers.next())
}

#[cfg(test)]
mod tests;
