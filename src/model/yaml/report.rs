//! Reads typed values out of a tree, gathering every problem instead of stopping at the first.

use std::fmt::Display;

use super::{Entry, Node, Value};
use crate::base::error::{Error, Result};
use crate::base::text;

const MAX_PROBLEMS_SHOWN: usize = 40;

pub struct Report {
    source: String,
    problems: Vec<(usize, String)>,
    notices: Vec<String>,
}

impl Report {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), problems: Vec::new(), notices: Vec::new() }
    }

    pub fn locate(&self, line: usize, message: &str) -> String {
        match line {
            0 | super::NO_LINE => message.into(),
            _ => format!("{}:{line}: {message}", self.source),
        }
    }

    pub fn problem(&mut self, line: usize, message: impl Into<String>) {
        let problem = (line, message.into());
        if self.problems.len() < 1000 && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    /// A problem with a field's value, named as the user gave it: a key or a flag.
    pub fn invalid(&mut self, entry: &Entry, message: impl Display) {
        let name = match entry.line {
            0 => format!("--{}", entry.key.replace('_', "-")),
            _ => entry.key.clone(),
        };
        self.problem(entry.line, format!("{name}: {message}"));
    }

    pub fn unknown(&mut self, entry: &Entry, place: &str, known: &[&str]) {
        let near = text::did_you_mean(&entry.key, known.iter().copied());
        self.problem(entry.line, format!("unknown field `{}` in {place}{near}", entry.key));
    }

    pub fn notice(&mut self, message: impl Into<String>) {
        let message = message.into();
        if !self.notices.contains(&message) {
            self.notices.push(message);
        }
    }

    /// The notices, or all the problems as one error.
    pub fn finish(mut self) -> Result<Vec<String>> {
        self.problems.sort_by_key(|(line, _)| *line);
        let mut lines: Vec<_> = self.problems.iter().map(|(l, m)| self.locate(*l, m)).collect();
        match lines.len() {
            0 => Ok(self.notices),
            1 => Err(Error::new(lines.remove(0))),
            n => Err(Error::new(format!("{} has {n} problems", self.source))
                .details(lines.into_iter().take(MAX_PROBLEMS_SHOWN))),
        }
    }

    pub fn text<'a>(&mut self, entry: &'a Entry) -> Option<&'a str> {
        match &entry.node.value {
            Value::Null => return None,
            Value::Text(text) if text.contains('\0') => {
                self.invalid(entry, "holds a NUL character")
            }
            Value::Text(text) => return Some(text),
            other => self.mistyped(entry, "text", other),
        }
        None
    }

    pub fn string(&mut self, entry: &Entry) -> Option<String> {
        self.text(entry).map(String::from)
    }

    pub fn parsed<T>(
        &mut self,
        entry: &Entry,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        parse(self.text(entry)?.trim()).map_err(|message| self.invalid(entry, message)).ok()
    }

    pub fn flag(&mut self, entry: &Entry) -> Option<bool> {
        self.parsed(entry, |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(format!("`{text}` is neither true nor false")),
        })
    }

    /// One of a fixed set of words, in any letter case.
    pub fn choice<T: Copy>(&mut self, entry: &Entry, options: &[(&str, T)]) -> Option<T> {
        self.parsed(entry, |text| {
            let found = options.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            found.map(|(_, value)| *value).ok_or_else(|| {
                format!("`{text}` is not one of {}", text::list(options.iter().map(|(w, _)| w)))
            })
        })
    }

    pub fn map<'a>(&mut self, entry: &'a Entry) -> &'a [Entry] {
        match &entry.node.value {
            Value::Map(entries) => return entries,
            Value::Null => {}
            other => self.mistyped(entry, "`key: value` lines", other),
        }
        &[]
    }

    /// A list's items, each under the list's key. A lone value counts as a list of one.
    pub fn items(&mut self, entry: &Entry) -> Vec<Entry> {
        let item =
            |node: &Node| Entry { key: entry.key.clone(), line: node.line, node: node.clone() };
        match &entry.node.value {
            Value::List(nodes) => nodes.iter().map(item).collect(),
            Value::Null => Vec::new(),
            _ => vec![entry.clone()],
        }
    }

    pub fn strings(&mut self, entry: &Entry) -> Vec<String> {
        self.items(entry).iter().filter_map(|item| self.string(item)).collect()
    }

    fn mistyped(&mut self, entry: &Entry, wanted: &str, found: &Value) {
        let found = match found {
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
            Value::Text(_) | Value::Null => "text",
        };
        self.invalid(entry, format!("expected {wanted}, found {found}"));
    }
}
