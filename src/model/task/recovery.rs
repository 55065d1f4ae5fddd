//! `job_recovery`: when a managed job is started again.

use serde::{Deserialize, Serialize};

use crate::model::slurm::TimeLimit;
use crate::model::yaml::{Entry, Report, Value};

const FIELDS: &[&str] = &[
    "strategy",
    "max_restarts_on_errors",
    "recover_on_exit_codes",
    "max_restarts_on_timeout",
    "timeout_grace",
    "timeout_signal",
    "max_silence",
];
/// The ones that Slurm knows by name and a job's steps pass on. See `signals.sh`.
pub const SIGNALS: [&str; 8] = ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "URG", "XCPU"];
/// Slurm takes no more for `--signal`.
const LONGEST_GRACE: u32 = 65_535;
/// The batch script looks every five seconds.
const SHORTEST_SILENCE: u32 = 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub on_errors: u32,
    /// These restart it without limit.
    pub exit_codes: Vec<u8>,
    pub on_timeout: u32,
    /// Seconds before the time limit at which it is told to save its state.
    pub grace: u32,
    /// The signal that tells it so, without `SIG`; TERM if absent.
    #[serde(default)]
    pub signal: Option<String>,
    /// The seconds with no output after which it counts as hung.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_silence: Option<u32>,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            on_errors: 0,
            exit_codes: Vec::new(),
            on_timeout: 0,
            grace: 120,
            signal: None,
            max_silence: None,
        }
    }
}

impl Recovery {
    /// `max_silence` as scripts take it: empty if there is none.
    pub fn silence(&self) -> String {
        self.max_silence.map(|seconds| seconds.to_string()).unwrap_or_default()
    }

    /// Lays the field over what is there.
    pub fn read(mut self, entry: &Entry, report: &mut Report) -> Self {
        let Value::Map(fields) = &entry.node.value else {
            strategy(entry, report);
            return self;
        };
        let count =
            |text: &str| text.parse::<u32>().map_err(|_| format!("`{text}` is not a whole number"));
        for field in fields.iter().filter(|field| !field.node.is_null()) {
            match field.key.as_str() {
                "strategy" => strategy(field, report),
                "max_restarts_on_errors" => {
                    self.on_errors = report.parsed(field, count).unwrap_or(0)
                }
                "max_restarts_on_timeout" => {
                    self.on_timeout = report.parsed(field, count).unwrap_or(0)
                }
                "recover_on_exit_codes" => {
                    let code = |text: &str| {
                        text.parse::<u8>().map_err(|_| format!("`{text}` is not an exit code"))
                    };
                    self.exit_codes = report
                        .items(field)
                        .iter()
                        .filter_map(|item| report.parsed(item, code))
                        .collect();
                }
                "timeout_grace" => {
                    let grace = |text: &str| {
                        seconds(text).and_then(|n| {
                            (1..=LONGEST_GRACE)
                                .contains(&n)
                                .then_some(n)
                                .ok_or("choose from 1 second to 18 hours".into())
                        })
                    };
                    self.grace = report.parsed(field, grace).unwrap_or(self.grace);
                }
                "timeout_signal" => {
                    let signal = |text: &str| {
                        let name = text.to_uppercase().trim_start_matches("SIG").to_string();
                        let known = SIGNALS.contains(&name.as_str());
                        known.then_some(name).ok_or(format!("choose from {}", SIGNALS.join(", ")))
                    };
                    self.signal = report.parsed(field, signal);
                }
                "max_silence" if matches!(&field.node.value, Value::Text(text) if text == "none") => {
                    self.max_silence = None
                }
                "max_silence" => {
                    // Whoever writes 20 may mean minutes, and would lose a job after 20 seconds.
                    let silence = |text: &str| match seconds(text)? {
                        1.. if text.parse::<u32>().is_ok() => {
                            Err(format!("`{text}` needs a unit, as in {text}m"))
                        }
                        ..SHORTEST_SILENCE => {
                            Err(format!("`{text}` is less than 10s, the shortest"))
                        }
                        seconds => Ok(seconds),
                    };
                    self.max_silence = report.parsed(field, silence);
                }
                _ => report.unknown(field, "job_recovery", FIELDS),
            }
        }
        self
    }
}

/// Slurm's requeue stands in for both of SkyPilot's.
fn strategy(entry: &Entry, report: &mut Report) {
    let known = |text: &str| match text.to_uppercase().as_str() {
        "FAILOVER" | "EAGER_NEXT_REGION" | "NONE" => Ok(()),
        _ => Err(format!("`{text}` is not FAILOVER or EAGER_NEXT_REGION")),
    };
    report.parsed(entry, known);
}

/// `30`, `30s` or `5m`.
pub fn seconds(text: &str) -> Result<u32, String> {
    let with_unit = || {
        text.parse()
            .ok()
            .filter(|_| text.ends_with(char::is_alphabetic))
            .map(|limit: TimeLimit| limit.0)
    };
    let zero = text.trim_end_matches(char::is_alphabetic) == "0";
    text.parse()
        .ok()
        .or(zero.then_some(0))
        .or_else(with_unit)
        .ok_or(format!("`{text}` is not a time; write 30s or 5m"))
}
