//! When an allocation ends itself.

use serde::{Deserialize, Serialize};

use crate::model::yaml::{Entry, Report, Value};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Autostop {
    /// 0 is never.
    pub minutes: u32,
    /// Free the name too, as `down` does.
    pub down: bool,
    pub wait_for: WaitFor,
}

/// What counts as activity.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum WaitFor {
    #[default]
    JobsAndSsh,
    Jobs,
    None,
    /// Beside jobs and sessions, a GPU that works or cannot be read.
    Gpus,
}

const WAIT_FOR: [(&str, WaitFor); 4] = [
    ("jobs_and_ssh", WaitFor::JobsAndSsh),
    ("gpus", WaitFor::Gpus),
    ("jobs", WaitFor::Jobs),
    ("none", WaitFor::None),
];

impl std::str::FromStr for WaitFor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = WAIT_FOR.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|(_, value)| *value).ok_or("choose jobs_and_ssh, gpus, jobs or none".into())
    }
}

impl std::fmt::Display for WaitFor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// As in SkyPilot, 0 and `true` are one minute, and `false` or a negative number is never.
pub fn idle_minutes(text: &str) -> Result<u32, String> {
    let text = text.trim().to_lowercase();
    let units = [("m", 1), ("h", 60), ("d", 1440), ("w", 10080), ("", 1)];
    let minutes = units
        .iter()
        .find_map(|(unit, size)| text.strip_suffix(unit)?.parse::<i32>().ok()?.checked_mul(*size));
    match (text.as_str(), minutes) {
        ("true" | "yes" | "on", _) | (_, Some(0)) => Ok(1),
        ("false" | "no" | "off" | "none", _) | (_, Some(..0)) => Ok(0),
        (_, Some(minutes)) => Ok(minutes.unsigned_abs()),
        _ => Err(format!("`{text}` is not an idle time; write minutes, or 10m, 2h, 1d")),
    }
}

impl Autostop {
    pub fn read(entry: &Entry, report: &mut Report) -> Option<Self> {
        let Value::Map(fields) = &entry.node.value else {
            return Some(Self { minutes: report.parsed(entry, idle_minutes)?, ..Self::default() });
        };
        let mut autostop = Self { minutes: 5, ..Self::default() };
        for field in fields.iter().filter(|field| !field.node.is_null()) {
            match field.key.as_str() {
                "idle_minutes" => autostop.minutes = report.parsed(field, idle_minutes)?,
                "down" => autostop.down = report.flag(field)?,
                "wait_for" => autostop.wait_for = report.choice(field, &WAIT_FOR)?,
                // These are a hook, which is read beside this.
                "hook" | "hook_timeout" => {}
                _ => report.unknown(field, "autostop", &["idle_minutes", "down", "wait_for"]),
            }
        }
        Some(autostop)
    }

    pub fn from_line(line: &str) -> Option<Self> {
        let [minutes, ending, wait_for] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            minutes: minutes.parse().ok()?,
            down: ending == "down",
            wait_for: wait_for.parse().ok()?,
        })
    }

    /// The contents of a hold's `autostop` file.
    pub fn line(self) -> String {
        format!("{} {} {}", self.minutes, if self.down { "down" } else { "stop" }, self.wait_for)
    }
}

/// The flags `-i`, `--down` and `--wait-for`.
#[derive(Debug, Clone, Copy, Default)]
pub struct AutostopFlags {
    pub minutes: Option<u32>,
    pub down: bool,
    pub wait_for: Option<WaitFor>,
}

impl AutostopFlags {
    /// What they make of a task's own. `None` leaves the matter to the settings.
    pub fn over(self, own: Option<Autostop>) -> Option<Autostop> {
        let own = own.filter(|own| own.minutes > 0 || !self.down);
        let minutes = self.minutes.or(own.map(|own| own.minutes)).or(self.down.then_some(1))?;
        let own = own.unwrap_or_default();
        Some(Autostop {
            minutes,
            down: self.down || own.down,
            wait_for: self.wait_for.unwrap_or(own.wait_for),
        })
    }
}
