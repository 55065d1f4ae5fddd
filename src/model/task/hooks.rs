//! `config.hooks`: scripts that run just before a task's nodes are given back or taken away.

use serde::{Deserialize, Serialize};

use crate::base::text;
use crate::model::yaml::{Entry, Report};

const MAX_HOOKS: usize = 32;
const MAX_CHARACTERS: usize = 16_384;
const USUAL_TIMEOUT: u32 = 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum HookEvent {
    Stop,
    Preemption,
    Down,
}

impl HookEvent {
    pub const NAMED: [(&str, Self); 3] =
        [("stop", Self::Stop), ("preemption", Self::Preemption), ("down", Self::Down)];
}

impl std::fmt::Display for HookEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hook {
    pub run: String,
    pub events: Vec<HookEvent>,
    /// In seconds.
    pub timeout: u32,
}

impl Hook {
    pub(super) fn read_all(hooks: &Entry, report: &mut Report) -> Vec<Self> {
        let items = report.items(hooks);
        if items.len() > MAX_HOOKS {
            report.invalid(hooks, format!("may have at most {MAX_HOOKS} entries"));
            return Vec::new();
        }
        items.iter().map(|item| Self::read(item, report)).collect()
    }

    fn read(item: &Entry, report: &mut Report) -> Self {
        let mut hook = Self::on(HookEvent::NAMED.map(|(_, event)| event).into());
        for field in report.map(item).iter().filter(|field| !field.node.is_null()) {
            match field.key.as_str() {
                "run" => hook.read_script(field, report),
                "timeout" => hook.read_timeout(field, report),
                "events" => {
                    let items = report.items(field);
                    if items.is_empty() {
                        report.invalid(field, "needs one of stop, preemption and down");
                    }
                    let events = items.iter().map(|own| report.choice(own, &HookEvent::NAMED));
                    hook.events = events.flatten().collect();
                }
                _ => report.unknown(field, "a hook", &["run", "events", "timeout"]),
            }
        }
        if hook.run.trim().is_empty() {
            report.invalid(item, "each needs a script as `run`");
        }
        hook
    }

    /// The older form, `hook` and `hook_timeout` in `autostop`.
    pub(super) fn of_autostop(autostop: &Entry, down: bool, report: &mut Report) -> Option<Self> {
        autostop.node.get("hook")?;
        let mut hook = Self::on(vec![if down { HookEvent::Down } else { HookEvent::Stop }]);
        for field in report.map(autostop) {
            match field.key.as_str() {
                "hook" => hook.read_script(field, report),
                "hook_timeout" => hook.read_timeout(field, report),
                _ => {}
            }
        }
        Some(hook).filter(|hook| !hook.run.trim().is_empty())
    }

    fn on(events: Vec<HookEvent>) -> Self {
        Self { run: String::new(), events, timeout: USUAL_TIMEOUT }
    }

    fn read_script(&mut self, field: &Entry, report: &mut Report) {
        self.run = report.text(field).map(text::unix_lines).unwrap_or_default();
        if self.run.chars().count() > MAX_CHARACTERS {
            report.invalid(
                field,
                format!(
                    "may have at most {MAX_CHARACTERS} characters; call a script in the workdir"
                ),
            );
        }
    }

    fn read_timeout(&mut self, field: &Entry, report: &mut Report) {
        let seconds = |text: &str| {
            let number = text.parse().ok().filter(|seconds| *seconds > 0);
            number.ok_or(format!("`{text}` is not a number of seconds above 0"))
        };
        self.timeout = report.parsed(field, seconds).unwrap_or(self.timeout);
    }
}
