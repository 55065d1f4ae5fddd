//! A task's `envs` and `secrets`.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::base::{shell, text};
use crate::model::yaml::{Entry, Report, Value};

pub const MASK: &str = "********";
/// Linux starts no program with a longer argument or `NAME=VALUE`, counting its closing NUL.
pub const MAX_VARIABLE_BYTES: usize = 128 << 10;
/// Half of what Linux allows by default for all of a program's variables and arguments.
pub const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;

/// A value from a flag or an env file.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Assignment {
    pub name: String,
    pub value: String,
    #[serde(default)]
    pub secret: bool,
}

impl Assignment {
    pub fn check(&self) -> Result<()> {
        check_name(&self.name).and(check_length(&self.name, &self.value)).map_err(Error::usage)
    }

    pub fn size(&self) -> usize {
        size(&self.name, &self.value)
    }
}

#[derive(Clone, Default)]
pub struct Variables(IndexMap<String, Variable>);

#[derive(Clone, Default)]
struct Variable {
    /// `None` must be given at launch.
    value: Option<String>,
    secret: bool,
    /// Whether the task lists it under `secrets`.
    declared_secret: bool,
}

impl Variables {
    /// Later values replace earlier ones, and a name that was ever secret stays so.
    fn set(&mut self, name: &str, value: Option<String>, secret: bool) -> &mut Variable {
        let variable = self.0.entry(name.into()).or_default();
        variable.value = value;
        variable.secret |= secret || looks_secret(name);
        variable
    }

    pub fn assign(&mut self, assignment: &Assignment) -> Result<()> {
        assignment.check()?;
        self.set(&assignment.name, Some(assignment.value.clone()), assignment.secret);
        Ok(())
    }

    pub(super) fn read_envs(&mut self, envs: &Entry, report: &mut Report) {
        for entry in report.map(envs) {
            let value = value(entry, report);
            self.set(&entry.key, value, false);
        }
    }

    /// A map like `envs`, or a list of names.
    pub(super) fn read_secrets(&mut self, secrets: &Entry, report: &mut Report) {
        let mut declare = |name: &str, value| self.set(name, value, true).declared_secret = true;
        for item in report.items(secrets) {
            let entries = match &item.node.value {
                Value::Text(name) => &[Entry { key: name.clone(), ..Entry::flag("", Value::Null) }],
                _ => report.map(&item),
            };
            for entry in entries {
                let key = entry.key.trim_start_matches("secrets:").to_string();
                let entry =
                    Entry { key, line: entry.line.max(item.line), node: entry.node.clone() };
                // These forms point into a secret store, which only the command line can stand in for.
                let stored =
                    matches!(entry.node.value, Value::Map(_)) && secrets.key == "managed_secrets";
                let value = if stored { None } else { value(&entry, report) };
                declare(&entry.key, value.filter(|value| !value.starts_with("secrets:")));
            }
        }
    }

    pub fn is_secret(&self, name: &str) -> bool {
        self.0.get(name).map_or(looks_secret(name), |variable| variable.secret)
    }

    /// Leaves the variables that have this value unset.
    pub fn forget_value(&mut self, value: &str) {
        self.0.values_mut().for_each(|variable| drop(variable.value.take_if(|own| own == value)));
    }

    /// Makes `name` a secret that must have a value.
    pub fn require(&mut self, name: &str) {
        self.0.entry(name.into()).or_default().secret = true;
    }

    /// What they take of a program's room for variables.
    pub fn size(&self) -> usize {
        self.plain().chain(self.secrets()).map(|(name, value)| size(name, value)).sum()
    }

    /// Whether a job can start with them: each has a value, and together they fit.
    pub fn require_all(&self) -> Result<()> {
        check_environment(self.size())?;
        let missing: Vec<_> = self.0.iter().filter(|(_, v)| v.value.is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let flag = |(name, variable): &(&String, &Variable)| match variable.secret {
            true => format!("--secret {name}"),
            false => format!("--env {name}=VALUE"),
        };
        let flags: Vec<_> = missing.iter().map(flag).collect();
        Err(Error::new(format!(
            "the task needs a value for {}",
            text::list(missing.iter().map(|m| m.0))
        ))
        .hint(format!("pass {}, or an --env-file", flags.join(" "))))
    }

    /// Lets secrets go without a value, for a script that is to hold none.
    pub fn forget_secrets(&mut self) {
        for (name, variable) in self.0.iter_mut().filter(|(_, variable)| variable.secret) {
            // The registry is part of the image's name.
            let server = name == super::LOGIN_VARIABLES[2];
            variable.value = if server {
                variable.value.take().or(Some(String::new()))
            } else {
                Some(MASK.into())
            };
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.value.as_deref()
    }

    /// Fills the variables into each of these paths or URLs.
    pub fn substitute<'a>(&self, paths: impl Iterator<Item = &'a mut String>) -> Result<()> {
        let mut total = 0;
        for path in paths {
            let filled = text::substitute(path, text::MAX_PATH_BYTES, |name, _| {
                self.get(name).map(String::from)
            });
            total += filled.as_ref().map_or(0, String::len);
            *path = filled.filter(|_| total <= MAX_ENVIRONMENT_BYTES).ok_or_else(|| {
                Error::usage("with their variables filled in, the paths of `workdir`, `file_mounts` and `volumes` pass the limit of 16 KiB each, or 1 MiB in all")
                    .hint("check the values of the variables that they use")
            })?;
        }
        Ok(())
    }

    /// `text` with each secret's value hidden.
    pub fn mask(&self, text: &str) -> String {
        let values = self.secrets().map(|(_, value)| value).filter(|value| !value.is_empty());
        values.fold(text.into(), |text, value| text.replace(value, MASK))
    }

    pub fn plain(&self) -> impl Iterator<Item = (&str, &str)> {
        self.valued(false)
    }

    pub fn secrets(&self) -> impl Iterator<Item = (&str, &str)> {
        self.valued(true)
    }

    fn valued(&self, secret: bool) -> impl Iterator<Item = (&str, &str)> {
        let chosen = self.0.iter().filter(move |(_, variable)| variable.secret == secret);
        chosen.filter_map(|(name, variable)| Some((name.as_str(), variable.value.as_deref()?)))
    }

    /// The `secrets` or the `envs`, fit to be shown.
    pub fn listing(&self, secrets: bool) -> IndexMap<&str, Option<&str>> {
        let section = self.0.iter().filter(|(_, variable)| variable.declared_secret == secrets);
        section
            .map(|(name, v)| {
                let shown = v
                    .value
                    .as_deref()
                    .map(|text| if v.secret && !text.is_empty() { MASK } else { text });
                (name.as_str(), shown)
            })
            .collect()
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.listing(false)).entries(self.listing(true)).finish()
    }
}

fn looks_secret(name: &str) -> bool {
    let upper = name.to_uppercase();
    ["_KEY", "_TOKEN"].iter().any(|end| upper.ends_with(end))
        || ["SECRET", "PASSWORD"].iter().any(|part| upper.contains(part))
        || super::LOGIN_VARIABLES.contains(&name)
}

fn value(entry: &Entry, report: &mut Report) -> Option<String> {
    if let Err(message) = check_name(&entry.key) {
        report.problem(entry.line, message);
    }
    let value = report.string(entry)?;
    if let Err(message) = check_length(&entry.key, &value) {
        report.problem(entry.line, message);
    }
    Some(value)
}

/// With the `=`, the closing NUL and the pointer to it.
pub(super) fn size(name: &str, value: &str) -> usize {
    name.len() + value.len() + 10
}

pub(super) fn too_long(name: &str) -> String {
    format!(
        "{name} is longer than the limit of 128 KiB for a variable; send it as a file in the workdir"
    )
}

pub(super) fn check_length(name: &str, value: &str) -> Result<(), String> {
    if name.len() + value.len() + 2 > MAX_VARIABLE_BYTES { Err(too_long(name)) } else { Ok(()) }
}

pub fn check_environment(bytes: usize) -> Result<()> {
    if bytes > MAX_ENVIRONMENT_BYTES {
        return Err(Error::usage("a job's variables pass the limit of 1 MiB in all")
            .hint("send the long ones as files in the workdir"));
    }
    Ok(())
}

pub fn check_name(name: &str) -> Result<(), String> {
    match name {
        "UID" | "EUID" | "PPID" | "SHELLOPTS" | "BASHOPTS" | "BASH_VERSINFO" => {
            Err(format!("bash does not let `{name}` be set; choose another name"))
        }
        _ if shell::is_identifier(name) => Ok(()),
        _ => Err(format!("`{name}` is not a variable name; use letters, digits and _")),
    }
}
