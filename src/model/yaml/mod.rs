//! YAML as a tree that keeps each value's line and the text as it was typed.
//!
//! Typed deserialisers stop at the first problem and turn `1.10` into `1.1`; task files need
//! neither, so the tree is built here from the parser's events.

mod report;

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle};
pub use report::Report;
use serde_json::Value as Json;

use crate::base::error::{Error, Result};

/// The line of a value that came from a program.
pub const NO_LINE: usize = usize::MAX;
const MAX_DEPTH: usize = 64;
/// Each may be a task, for which every site is asked.
const MAX_DOCUMENTS: usize = 200;
/// How much the anchored values may hold in all. One inside another is kept twice.
const MAX_ANCHORED: usize = 32 << 20;
/// How much aliases may add to a file, counted as a byte per character and 32 per value.
const MAX_ALIAS_GROWTH: usize = 4 << 20;

#[derive(Debug, Clone)]
pub struct Node {
    /// Counted from 1; 0 for a value that came from a flag.
    pub line: usize,
    pub value: Value,
}

#[derive(Debug, Clone)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub node: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &self.value else { return None };
        entries.iter().find(|entry| entry.key == key).map(|entry| &entry.node)
    }

    /// Every scalar becomes the text that was typed.
    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(entries) => entries.iter().map(|e| (&e.key, e.node.to_json())).collect(),
        }
    }

    pub fn from_json(json: &Json) -> Self {
        let entry = |(key, value): (&String, _)| Entry {
            key: key.clone(),
            line: NO_LINE,
            node: Self::from_json(value),
        };
        let value = match json {
            Json::Null => Value::Null,
            Json::String(text) => Value::Text(text.clone()),
            Json::Bool(_) | Json::Number(_) => Value::Text(json.to_string()),
            Json::Array(items) => Value::List(items.iter().map(Self::from_json).collect()),
            Json::Object(fields) => Value::Map(fields.iter().map(entry).collect()),
        };
        Self { line: NO_LINE, value }
    }

    /// The size and depth of the tree below this node.
    fn extent(&self) -> (usize, usize) {
        let add = |(size, depth): (usize, usize), (key, child): (usize, &Node)| {
            let (more, below) = child.extent();
            (size + key + more, depth.max(below + 1))
        };
        match &self.value {
            Value::Null => (32, 0),
            Value::Text(text) => (32 + text.len(), 0),
            Value::List(items) => items.iter().map(|item| (0, item)).fold((32, 0), add),
            Value::Map(entries) => {
                entries.iter().map(|e| (e.key.len(), &e.node)).fold((32, 0), add)
            }
        }
    }
}

impl Entry {
    /// A field given on the command line.
    pub fn flag(key: &str, value: Value) -> Self {
        Self { key: key.into(), line: 0, node: Node { line: 0, value } }
    }
}

/// Parses every document that is not empty. Duplicate keys go to `report`.
pub fn parse(text: &str, report: &mut Report) -> Result<Vec<Node>> {
    let mut builder =
        Builder { report, open: Vec::new(), anchors: HashMap::new(), growth: 0, anchored: 0 };
    let mut documents = Vec::new();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let line = error.marker().line();
            builder
                .fail(line, &format!("this is not valid YAML: {}", error.info()))
                .hint(syntax_hint(text, line))
        })?;
        documents.extend(builder.take(event, span.start.line())?.filter(|node| !node.is_null()));
        if documents.len() > MAX_DOCUMENTS {
            let message = format!("this passes the limit of {MAX_DOCUMENTS} documents in a file");
            return Err(builder
                .fail(span.start.line(), &message)
                .hint("run one task many times with a sweep, or split the file"));
        }
    }
    Ok(documents)
}

fn syntax_hint(text: &str, line: usize) -> String {
    let find = |odd: fn(&str) -> bool| text.lines().take(line).position(odd).map(|index| index + 1);
    if let Some(at) = find(|line| line.starts_with("```")) {
        format!("remove the Markdown fence on line {at}")
    } else if let Some(at) = find(|line| line.contains('\u{a0}')) {
        format!(
            "line {at} has a no-break space, as text from web pages often does; type a plain one"
        )
    } else if let Some(at) = find(|line| line.starts_with('\t')) {
        format!("indent line {at} with spaces, not tabs")
    } else {
        "check the indentation there, and quote any value that holds `: ` or starts with a symbol"
            .into()
    }
}

struct Open {
    line: usize,
    anchor: usize,
    is_map: bool,
    children: Vec<Node>,
}

struct Builder<'a> {
    report: &'a mut Report,
    open: Vec<Open>,
    anchors: HashMap<usize, Node>,
    growth: usize,
    anchored: usize,
}

impl Builder<'_> {
    /// Takes one event, and returns the document that it completes, if any.
    fn take(&mut self, event: Event<'_>, line: usize) -> Result<Option<Node>> {
        let (node, anchor) = match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let null = matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                let null = null && matches!(style, ScalarStyle::Plain { .. }) && tag.is_none();
                let value = if null { Value::Null } else { Value::Text(value.into_owned()) };
                (Node { line, value }, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => return self.begin(line, anchor_id, false),
            Event::MappingStart { anchor_id, .. } => return self.begin(line, anchor_id, true),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(open) = self.open.pop() else { return Ok(None) };
                let value =
                    if open.is_map { self.map(open.children) } else { Value::List(open.children) };
                (Node { line: open.line, value }, open.anchor)
            }
            Event::Alias { anchor_id, .. } => (self.alias(anchor_id, line)?, 0),
            _ => return Ok(None),
        };
        if anchor != 0 {
            self.anchored += node.extent().0;
            if self.anchored > MAX_ANCHORED {
                let message = format!("anchors hold more than {} MiB", MAX_ANCHORED >> 20);
                return Err(self.fail(line, &message).hint("use fewer anchors inside anchors"));
            }
            self.anchors.insert(anchor, node.clone());
        }
        let Some(parent) = self.open.last_mut() else { return Ok(Some(node)) };
        parent.children.push(node);
        Ok(None)
    }

    fn begin(&mut self, line: usize, anchor: usize, is_map: bool) -> Result<Option<Node>> {
        self.check_depth(1, line)?;
        self.open.push(Open { line, anchor, is_map, children: Vec::new() });
        Ok(None)
    }

    fn check_depth(&self, more: usize, line: usize) -> Result<()> {
        if self.open.len() + more > MAX_DEPTH {
            let message = format!("values are nested more than {MAX_DEPTH} deep");
            return Err(self.fail(line, &message).hint("flatten them"));
        }
        Ok(())
    }

    fn alias(&mut self, anchor: usize, line: usize) -> Result<Node> {
        let Some(node) = self.anchors.get(&anchor) else {
            return Err(self.fail(line, "this alias refers to the value that holds it"));
        };
        let (size, depth) = node.extent();
        self.growth += size;
        if self.growth > MAX_ALIAS_GROWTH {
            let message = format!("aliases expand to more than {} MiB", MAX_ALIAS_GROWTH >> 20);
            return Err(self.fail(line, &message).hint("use fewer aliases of aliases"));
        }
        self.check_depth(depth, line)?;
        Ok(node.clone())
    }

    fn map(&mut self, children: Vec<Node>) -> Value {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut seen = HashMap::new();
        let mut children = children.into_iter();
        while let (Some(key), Some(node)) = (children.next(), children.next()) {
            let line = key.line;
            let Value::Text(key) = key.value else {
                self.report
                    .problem(line, "a key must be plain text; quote `~` or a `{{template}}`");
                continue;
            };
            if key == "<<" {
                merged.extend(if let Value::List(maps) = node.value { maps } else { vec![node] });
            } else if let Some(first) = seen.insert(key.clone(), line) {
                self.report.problem(line, format!("`{key}` is given twice; also on line {first}"));
            } else {
                entries.push(Entry { key, line, node });
            }
        }
        for node in merged {
            let Value::Map(more) = node.value else {
                self.report.problem(node.line, "`<<` merges only mappings");
                continue;
            };
            entries
                .extend(more.into_iter().filter(|e| seen.insert(e.key.clone(), e.line).is_none()));
        }
        Value::Map(entries)
    }

    fn fail(&self, line: usize, message: &str) -> Error {
        Error::new(self.report.locate(line, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<Node>> {
        let mut report = Report::new("f");
        let documents = parse(text, &mut report)?;
        report.finish().map(|_| documents)
    }

    #[test]
    fn own_keys_beat_merged_ones() {
        let documents = read("a: &x {p: 1, q: 2}\nb:\n  q: 1.10\n  <<: *x").unwrap();
        let b = documents[0].get("b").unwrap();
        assert!(matches!(&b.get("p").unwrap().value, Value::Text(text) if text == "1"));
        assert!(matches!(&b.get("q").unwrap().value, Value::Text(text) if text == "1.10"));
    }

    #[test]
    fn limits_are_enforced() {
        let mut bomb = String::from("a0: &a0 [x, x]\n");
        for i in 1..40 {
            bomb += &format!("a{i}: &a{i} [*a{0}, *a{0}]\n", i - 1);
        }
        assert!(read(&bomb).unwrap_err().message.contains("aliases expand to more than 4 MiB"));
        let deep = "[".repeat(100) + &"]".repeat(100);
        assert!(read(&deep).unwrap_err().message.contains("nested more than 64 deep"));
        let nested = "&a [".repeat(60) + &"x,".repeat(100_000) + &"]".repeat(60);
        assert!(read(&nested).unwrap_err().message.contains("anchors hold more than 32 MiB"));
        assert!(read("a: &a [*a]").unwrap_err().message.contains("the value that holds it"));
    }
}
