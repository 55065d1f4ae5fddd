//! Amounts of CPU and memory, in every spelling.

use std::fmt;
use std::str::FromStr;

use crate::model::slurm::Memory;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cpus {
    pub count: u32,
    /// `4+`: more will do.
    pub at_least: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MemoryRequest {
    Exactly(Memory),
    AtLeast(Memory),
    PerCpu(Memory),
    /// `memory: 0`: leave it to the site.
    SiteDefault,
}

/// A number above zero, rounded up to a whole one.
pub fn whole(text: &str) -> Option<u32> {
    text.trim().parse::<f64>().ok().filter(|n| *n > 0.0 && *n < 1e6).map(|n| n.ceil() as u32)
}

fn plus(text: &str) -> (&str, bool) {
    text.strip_suffix('+').map_or((text, false), |rest| (rest.trim_end(), true))
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, at_least) = plus(text);
        let count =
            whole(number).ok_or(format!("`{text}` is not a number of CPUs, such as 4 or 4+"))?;
        Ok(Self { count, at_least })
    }
}

/// A size such as `16`, `0.5`, `512MB` or `16Gi`. Every unit is a power of 1024; none means GiB.
pub fn size(text: &str) -> Option<Memory> {
    let lower = text.to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let prefix = ["ib", "i", "b"].iter().find_map(|tail| unit.strip_suffix(tail)).unwrap_or(unit);
    let power = match prefix {
        "k" => -1,
        "m" => 0,
        "g" => 1,
        "" if unit.is_empty() => 1,
        "t" => 2,
        "p" => 3,
        _ => return None,
    };
    let mib = number.trim().parse::<f64>().ok()? * 1024_f64.powi(power);
    (0.0..1e12).contains(&mib).then(|| Memory(mib.ceil() as u64))
}

impl FromStr for MemoryRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (amount, at_least) = plus(text);
        let per_cpu = amount.strip_suffix(['x', 'X']);
        match size(per_cpu.unwrap_or(amount)) {
            None => Err(format!(
                "`{text}` is not an amount of memory, such as 16, 0.5, 512MB, 16GB+ or 4x"
            )),
            Some(Memory(0)) => Ok(Self::SiteDefault),
            Some(memory) if per_cpu.is_some() => Ok(Self::PerCpu(memory)),
            Some(memory) if at_least => Ok(Self::AtLeast(memory)),
            Some(memory) => Ok(Self::Exactly(memory)),
        }
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.count, if self.at_least { "+" } else { "" })
    }
}

/// As a task file would write it, in GiB.
impl fmt::Display for MemoryRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(memory) => write!(f, "{}", memory.gib()),
            Self::AtLeast(memory) => write!(f, "{}+", memory.gib()),
            Self::PerCpu(memory) => write!(f, "{}x", memory.gib()),
            Self::SiteDefault => write!(f, "0"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_has_many_spellings() {
        for text in ["16", "16G", "16GB", "16gb", "16Gi", "16GiB", "16 GB", "16384MB", "16.0"] {
            assert_eq!(text.parse(), Ok(MemoryRequest::Exactly(Memory(16384))), "{text}");
        }
        assert_eq!("0.5".parse(), Ok(MemoryRequest::Exactly(Memory(512))));
        assert_eq!("1KB".parse(), Ok(MemoryRequest::Exactly(Memory(1))));
        assert_eq!("2TB+".parse(), Ok(MemoryRequest::AtLeast(Memory(2 << 20))));
        assert_eq!("4x".parse(), Ok(MemoryRequest::PerCpu(Memory(4096))));
        assert_eq!("0".parse(), Ok(MemoryRequest::SiteDefault));
        for text in ["lots", "-1", "16B", "0,5", "nan", "inf", "", "..4GB"] {
            assert!(text.parse::<MemoryRequest>().is_err(), "{text}");
        }
    }

    #[test]
    fn cpus_round_up() {
        assert_eq!("0.5+".parse(), Ok(Cpus { count: 1, at_least: true }));
        assert!("0".parse::<Cpus>().is_err());
    }
}
