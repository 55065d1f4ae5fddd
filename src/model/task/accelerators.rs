//! The `accelerators` field.

use std::fmt;
use std::str::FromStr;

use super::quantity;
use crate::model::gpu::{GpuName, MAKERS, UNTYPED};
use crate::model::yaml::{Entry, Report, Value};

#[derive(Debug, Clone, PartialEq)]
pub struct GpuRequest {
    /// As typed.
    pub name: String,
    pub choice: GpuChoice,
    pub count: u32,
    /// The thousandths of a card, if less than one was asked for. Only a pool can share one.
    pub part: Option<u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum GpuChoice {
    Any,
    Named(GpuName),
    /// `80GB+` or `nvidia:80GB`.
    ByMemory {
        maker: Option<&'static str>,
        gb: u32,
        at_least: bool,
    },
}

impl GpuRequest {
    /// How well `offered` serves this request: lower is closer, `None` is not at all.
    pub fn distance(&self, offered: &GpuName) -> Option<u8> {
        match &self.choice {
            GpuChoice::Named(wanted) => offered.distance(wanted),
            _ if offered.is_slice() => None,
            GpuChoice::Any => Some(u8::from(offered.shown() != UNTYPED)),
            GpuChoice::ByMemory { maker, gb, at_least } => {
                let enough =
                    offered.memory_gb().is_some_and(|own| own == *gb || (*at_least && own > *gb));
                (enough && (maker.is_none() || *maker == offered.maker())).then_some(0)
            }
        }
    }
}

impl FromStr for GpuRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts: Vec<&str> = text.split(':').map(str::trim).collect();
        let maker =
            MAKERS.into_iter().find(|m| parts.len() > 1 && m.eq_ignore_ascii_case(parts[0]));
        if maker.is_some() {
            parts.remove(0);
        }
        let (name, count) = match parts[..] {
            [name] => (name, Some(1)),
            [name, count] => (name, quantity::whole(count)),
            _ => ("", None),
        };
        if text.contains(['$', '<']) {
            return Err(format!(
                "`{text}` is an unfilled placeholder; write a GPU's name, such as H100:8"
            ));
        }
        let amount = name.trim_end_matches('+');
        let sized = amount.ends_with(['b', 'B']).then(|| quantity::size(amount)).flatten();
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-.+ ".contains(c);
        let choice = match sized {
            Some(size) => GpuChoice::ByMemory {
                maker,
                gb: size.gib().round() as u32,
                at_least: amount != name,
            },
            None if name.eq_ignore_ascii_case(UNTYPED) => GpuChoice::Any,
            None if matches!(name.parse::<u32>(), Ok(..=64)) => {
                return Err(format!(
                    "`{text}` names no GPU; write H100:{name}, or GPU:{name} for any model"
                ));
            }
            None if name.contains(char::is_alphanumeric) && name.chars().all(plain) => {
                GpuChoice::Named(GpuName::new(name))
            }
            None => return Err(format!("`{text}` is not NAME or NAME:COUNT, such as H100:8")),
        };
        let count = count.ok_or(format!("the count in `{text}` must be a number above 0"))?;
        let name = maker.map_or_else(|| name.into(), |maker| format!("{maker}:{name}"));
        let exact = parts.get(1).and_then(|count| count.parse::<f64>().ok());
        let part = exact
            .filter(|count| *count < 1.0)
            .map(|count| ((count * 1000.0 + 1e-6) as u32).clamp(1, 999));
        Ok(Self { name, choice, count, part })
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.count)
    }
}

/// Every GPU that the field offers as a choice.
pub fn read(entry: &Entry, report: &mut Report) -> Vec<GpuRequest> {
    let mut specs = Vec::new();
    for item in report.items(entry) {
        let Value::Map(pairs) = &item.node.value else {
            specs.extend(report.string(&item));
            continue;
        };
        // `{H100:8}` without a space is a key that has no value.
        specs.extend(pairs.iter().map(|pair| match report.text(pair) {
            Some(count) => format!("{}:{count}", pair.key),
            None => pair.key.clone(),
        }));
    }
    let parse = |spec: String| spec.parse().map_err(|why| report.invalid(entry, why)).ok();
    specs.into_iter().filter_map(parse).collect()
}
