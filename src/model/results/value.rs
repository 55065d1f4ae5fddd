//! One value of a job's results.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// A number, a string, a boolean or null, as JSON. So a number keeps the digits that the job wrote.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Value(pub(super) Box<RawValue>);

impl Value {
    pub fn string(text: &str) -> Self {
        Self(serde_json::value::to_raw_value(text).unwrap_or_default())
    }

    /// A field of a CSV file, which does not say what is a number.
    pub(super) fn of_field(field: &str) -> Self {
        match field.parse::<f64>() {
            _ if field.is_empty() => Self(Box::default()),
            Ok(number) if number.is_nan() => Self::string("NaN"),
            Ok(number) => match RawValue::from_string(field.into()) {
                Ok(json) => Self(json),
                Err(_) if number == f64::INFINITY => Self::string("Infinity"),
                Err(_) if number == f64::NEG_INFINITY => Self::string("-Infinity"),
                // Such as 007, whose zeros may matter.
                Err(_) => Self::string(field),
            },
            Err(_) => Self::string(field),
        }
    }

    /// As a table shows it. `None` for null.
    pub fn text(&self) -> Option<String> {
        match self.0.get() {
            "null" => None,
            json if json.starts_with('"') => serde_json::from_str(json).ok(),
            json => Some(json.into()),
        }
    }

    pub(super) fn is_string(&self) -> bool {
        self.0.get().starts_with('"')
    }

    /// The length of its JSON.
    pub fn size(&self) -> usize {
        self.0.get().len()
    }
}
