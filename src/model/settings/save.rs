//! Adds one setting to the text of a settings file, keeping its layout and comments.

use serde_json::{Value as Json, json};

use crate::model::yaml;
use crate::model::yaml::{Entry, Report, Value};

/// `None` if the file is written in a way that this cannot add to.
pub fn with_site_setting(text: &str, site: &str, key: &str, value: &str) -> Option<String> {
    let is_plain = site.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let quoted = json!(site).to_string();
    let path = ["slurm", "cluster_configs", site, key];
    let written = ["slurm", "cluster_configs", if is_plain { site } else { &quoted }, key];
    let root = parse(text)?;
    let mut found: Vec<&Entry> = Vec::new();
    for name in path {
        let Value::Map(entries) = &found.last().map_or(&root, |own| &own.node).value else { break };
        let Some(entry) = entries.iter().find(|entry| entry.key == name) else { break };
        found.push(entry);
    }
    let mut lines: Vec<String> = text.lines().map(String::from).collect();
    let missing = &written[found.len()..];
    let indent_of = |line: &str| line.len() - line.trim_start().len();
    match found.last() {
        None => lines.extend(block(missing, value, 0)),
        Some(entry) => {
            let line = lines.get(entry.line.checked_sub(1)?)?.clone();
            let name = line.find(&entry.key)?;
            let (head, rest) = line.split_at(name + line[name..].find(':')? + 1);
            if let (Value::Text(old), []) = (&entry.node.value, missing) {
                lines[entry.line - 1] = format!("{head}{}", rest.replacen(old, value, 1));
            } else if let Some(inner) = rest.trim_start().strip_prefix('{') {
                let (opened, closed) =
                    (missing.join(": {"), "}".repeat(missing.len().checked_sub(1)?));
                let comma = if inner.trim_start().starts_with('}') { "" } else { ", " };
                lines[entry.line - 1] = format!("{head} {{{opened}: {value}{closed}{comma}{inner}");
            } else {
                let indent = match &entry.node.value {
                    Value::Map(entries) => {
                        indent_of(lines.get(entries.first()?.line.checked_sub(1)?)?)
                    }
                    _ => indent_of(&line) + 2,
                };
                lines.splice(entry.line..entry.line, block(missing, value, indent));
            }
        }
    }
    // The result must say what the file said, and this one thing more.
    let (changed, mut expected) = (lines.join("\n") + "\n", root.to_json());
    let slot = path.iter().try_fold(&mut expected, |at, name| {
        matches!(at, Json::Null | Json::Object(_)).then(|| &mut at[*name])
    });
    *slot? = json!(value);
    (parse(&changed)?.to_json() == expected).then_some(changed)
}

fn parse(text: &str) -> Option<yaml::Node> {
    let mut documents = yaml::parse(text, &mut Report::new("")).ok()?;
    let last = documents.pop().unwrap_or(yaml::Node { line: 1, value: Value::Null });
    documents.is_empty().then_some(last)
}

fn block(keys: &[&str], value: &str, indent: usize) -> Vec<String> {
    let line = |(depth, key): (usize, &&str)| format!("{}{key}:", " ".repeat(indent + 2 * depth));
    let mut lines: Vec<_> = keys.iter().enumerate().map(line).collect();
    lines.last_mut().into_iter().for_each(|last| *last += &format!(" {value}"));
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_rest_of_the_file_stays_as_it_was() {
        for (before, after) in [
            ("# mine\n", "# mine\nslurm:\n  cluster_configs:\n    a:\n      k: v\n"),
            (
                "slurm: # ours\n    time: 1h\n",
                "slurm: # ours\n    cluster_configs:\n      a:\n        k: v\n    time: 1h\n",
            ),
            ("slurm: {time: 1h}", "slurm: {cluster_configs: {a: {k: v}}, time: 1h}\n"),
            ("slurm: {cluster_configs: {'a': {}}}", "slurm: {cluster_configs: {'a': {k: v}}}\n"),
            (
                "slurm:\n  cluster_configs:\n    a:\n      k: old # why\n    b: {k: old}\n",
                "slurm:\n  cluster_configs:\n    a:\n      k: v # why\n    b: {k: old}\n",
            ),
        ] {
            assert_eq!(super::with_site_setting(before, "a", "k", "v").as_deref(), Some(after));
        }
        let shared = "slurm:\n  cluster_configs:\n    a: &both\n      qos: q\n    b: *both\n";
        assert_eq!(super::with_site_setting(shared, "a", "k", "v"), None);
    }
}
