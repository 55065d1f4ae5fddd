use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An amount of memory in MiB.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Memory(pub u64);

impl Memory {
    pub fn gib(self) -> f64 {
        self.0 as f64 / 1024.0
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            mib @ ..1024 => write!(f, "{mib} MiB"),
            _ => write!(f, "{} GiB", (self.gib() * 10.0).floor() / 10.0),
        }
    }
}

/// A finite time limit, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TimeLimit(pub u32);

impl TimeLimit {
    pub fn minutes(count: u64) -> Self {
        Self(count.min(u64::from(u32::MAX / 60)) as u32 * 60)
    }
}

impl FromStr for TimeLimit {
    type Err = String;

    /// Slurm's six forms, and a number with a unit such as `90m`.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |part: &str| part.parse::<u32>().ok().map(u64::from);
        let slurm = || {
            let (days, clock) = text.split_once('-').map_or((None, text), |(d, c)| (Some(d), c));
            let parts: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
            let units: &[u64] = match (days, parts.len()) {
                (_, 4..) => return None,
                (None, ..=2) => &[60, 1],
                _ => &[3600, 60, 1],
            };
            let clock: u64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
            Some(days.map_or(Some(0), number)? * 86400 + clock)
        };
        let with_unit = || {
            let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86400)];
            let text = text.to_lowercase();
            units.iter().find_map(|(unit, size)| Some(number(text.strip_suffix(*unit)?)? * size))
        };
        match slurm().or_else(with_unit).and_then(|seconds| u32::try_from(seconds).ok()) {
            Some(seconds @ 1..) => Ok(Self(seconds)),
            _ => {
                Err(format!("`{text}` is not a time limit; write 30m, 12h, 12:00:00 or 2-00:00:00"))
            }
        }
    }
}

impl fmt::Display for TimeLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let s = self.0;
        if s >= 86400 {
            write!(f, "{}-", s / 86400)?;
        }
        write!(f, "{:02}:{:02}:{:02}", s / 3600 % 24, s / 60 % 60, s % 60)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_limits_mean_what_they_mean_to_slurm() {
        for (text, meaning) in [
            ("90", "01:30:00"),
            ("30:00", "00:30:00"),
            ("12:00:00", "12:00:00"),
            ("2-3", "2-03:00:00"),
            ("2-3:04", "2-03:04:00"),
            ("365-00:00:00", "365-00:00:00"),
            ("14-00:00:0", "14-00:00:00"),
            ("36H", "1-12:00:00"),
        ] {
            assert_eq!(text.parse::<TimeLimit>().unwrap().to_string(), meaning);
        }
        for text in ["infinite", "UNLIMITED", "NONE", "Partition_Limit", "0", "", "-1", "1:2:3:4"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }
}
