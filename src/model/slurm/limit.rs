//! One limit of a QOS or an association.

use std::fmt;

use super::{Memory, TimeLimit};
use crate::base::text;

/// A resource of which each job is one, so that limits on jobs and on time read like the others.
pub const JOBS: &str = "jobs";
pub const GPUS: &str = "gres/gpu";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rule {
    PerJob,
    PerNode,
    Minimum,
    /// The amount times the job's time limit.
    MinutesPerJob,
    /// What a user's running jobs may hold together.
    PerUser,
    PerAccount,
    /// The same for all jobs under the QOS or the account.
    PerGroup,
    /// The minutes that those jobs may have left together.
    RunningMinutes,
    /// The minutes that they may use up.
    Budget,
    /// How many jobs a user may have in the queue.
    Submitted,
}

impl Rule {
    /// Whether running jobs take up room under it, and give that back.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::PerUser | Self::PerAccount | Self::PerGroup)
    }

    pub fn needs_usage(self) -> bool {
        self.is_shared() || matches!(self, Self::RunningMinutes | Self::Budget)
    }

    pub fn counts_minutes(self) -> bool {
        matches!(self, Self::MinutesPerJob | Self::RunningMinutes | Self::Budget)
    }
}

/// The record that sets a limit.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Holder {
    Qos(String),
    Account(String),
    /// The user's own association. `partition` is empty if it is for all.
    User {
        account: String,
        partition: String,
    },
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qos(name) => write!(f, "the QOS {name}"),
            Self::Account(name) | Self::User { account: name, .. } => {
                write!(f, "the account {name}")
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Limit {
    pub holder: Holder,
    pub rule: Rule,
    /// Slurm's name for it, such as `cpu` or `gres/gpu:h100`, or else `JOBS`.
    pub resource: String,
    /// Memory is in MiB, and time in minutes.
    pub value: u64,
    /// 0 where the site does not tell.
    pub used: u64,
}

impl Limit {
    /// Reads one column of sacctmgr: a count, a time, or a list such as `cpu=8,mem=1.50T`.
    pub fn read(holder: &Holder, rule: Rule, text: &str) -> Vec<Self> {
        let read = |item: &str| {
            let (resource, value) = match item.split_once('=') {
                Some((resource, value)) => (resource, amount(value)?),
                None if rule.counts_minutes() => (JOBS, minutes(item)?),
                None => (JOBS, item.parse().ok()?),
            };
            Some(Self { holder: holder.clone(), rule, resource: resource.into(), value, used: 0 })
        };
        text.split(',').filter_map(read).collect()
    }

    pub fn left(&self) -> u64 {
        self.value.saturating_sub(self.used)
    }

    /// So much of its resource, in words.
    pub fn figure(&self, amount: u64) -> String {
        let noun = match self.resource.as_str() {
            JOBS if self.rule.counts_minutes() => return TimeLimit::minutes(amount).to_string(),
            "mem" if !self.rule.counts_minutes() => return Memory(amount).to_string(),
            JOBS if self.rule == Rule::Submitted => "submitted job".into(),
            JOBS => "running job".into(),
            "mem" => "MiB".into(),
            "cpu" => "CPU".into(),
            "billing" => "billing unit".into(),
            GPUS => "GPU".into(),
            other => {
                other.strip_prefix("gres/gpu:").map_or(other.into(), |own| format!("{own} GPU"))
            }
        };
        text::count(amount, &if self.rule.counts_minutes() { noun + "-minute" } else { noun })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figure = self.figure(self.value);
        match self.rule {
            Rule::PerJob | Rule::MinutesPerJob => write!(f, "{figure} a job"),
            Rule::PerNode => write!(f, "{figure} a node"),
            Rule::Minimum => write!(f, "no less than {figure} a job"),
            Rule::PerUser | Rule::Submitted => write!(f, "{figure} a user"),
            Rule::PerAccount => write!(f, "{figure} an account"),
            Rule::PerGroup => write!(f, "{figure} at once"),
            Rule::RunningMinutes => write!(f, "{figure} among running jobs"),
            Rule::Budget => write!(f, "{figure} in all"),
        }
    }
}

fn minutes(text: &str) -> Option<u64> {
    let zero = (text == "00:00:00").then_some(0);
    zero.or(text.parse().ok().map(|limit: TimeLimit| limit.0.div_ceil(60).into()))
}

/// A number, or for memory a size with its unit, in MiB.
pub(super) fn amount(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let power = match &text[digits.len()..] {
        "K" => -1,
        "" | "M" => 0,
        "G" => 1,
        "T" => 2,
        "P" => 3,
        _ => return None,
    };
    let number = digits.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some((number * 1024_f64.powi(power)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_read_as_sacctmgr_prints_them() {
        for (rule, column, expected) in [
            (Rule::PerUser, "cpu=8,gres/gpu:a100=1", "8 CPUs a user, 1 a100 GPU a user"),
            (Rule::PerJob, "mem=1.50T", "1536 GiB a job"),
            (Rule::MinutesPerJob, "2-00:00:00", "2-00:00:00 a job"),
            (Rule::Budget, "gres/gpu=600", "600 GPU-minutes in all"),
            (Rule::PerUser, "0", "0 running jobs a user"),
            (Rule::PerJob, "", ""),
        ] {
            let limits = Limit::read(&Holder::Qos("q".into()), rule, column);
            assert_eq!(text::list(limits), expected);
        }
    }
}
