//! `utilization_policy`, with dstack's fields: when a job is ended for leaving a GPU idle.

use serde::{Deserialize, Serialize};

use super::seconds;
use crate::model::yaml::{Entry, Report};

const FIELDS: &[&str] = &["min_gpu_utilization", "time_window"];
const SHORTEST_WINDOW: u32 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UtilizationPolicy {
    /// In percent.
    pub least_use: u8,
    /// In seconds.
    pub window: u32,
}

impl UtilizationPolicy {
    pub(super) fn read(entry: &Entry, report: &mut Report) -> Option<Self> {
        let percent = |text: &str| {
            let number = text.trim_end_matches('%').parse().ok().filter(|number| *number <= 100);
            number.ok_or(format!("`{text}` is not a whole number from 0 to 100"))
        };
        let window = |text: &str| match seconds(text)? {
            ..SHORTEST_WINDOW => Err(format!("`{text}` is less than 5m, the shortest")),
            window => Ok(window),
        };
        let (mut least_use, mut length) = (None, None);
        for field in report.map(entry).iter().filter(|field| !field.node.is_null()) {
            match field.key.as_str() {
                "min_gpu_utilization" => least_use = Some(report.parsed(field, percent)),
                "time_window" => length = Some(report.parsed(field, window)),
                _ => report.unknown(field, "utilization_policy", FIELDS),
            }
        }
        if least_use.is_none() || length.is_none() {
            report.invalid(
                entry,
                "needs both fields, as in {min_gpu_utilization: 10, time_window: 30m}",
            );
        }
        Some(Self { least_use: least_use??, window: length?? })
    }
}
