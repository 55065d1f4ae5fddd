//! The options on one `#SBATCH` line.

use crate::base::shell::directive_value;

/// Each short option that takes a value.
const SHORT: [(char, &str); 24] = [
    ('A', "account"),
    ('a', "array"),
    ('B', "extra-node-info"),
    ('b', "begin"),
    ('C', "constraint"),
    ('c', "cpus-per-task"),
    ('D', "chdir"),
    ('d', "dependency"),
    ('e', "error"),
    ('F', "nodefile"),
    ('G', "gpus"),
    ('i', "input"),
    ('J', "job-name"),
    ('L', "licenses"),
    ('M', "clusters"),
    ('m', "distribution"),
    ('N', "nodes"),
    ('n', "ntasks"),
    ('o', "output"),
    ('p', "partition"),
    ('q', "qos"),
    ('t', "time"),
    ('w', "nodelist"),
    ('x', "exclude"),
];

const SHORT_FLAGS: [(char, &str); 7] = [
    ('H', "hold"),
    ('k', "no-kill"),
    ('O', "overcommit"),
    ('Q', "quiet"),
    ('s', "oversubscribe"),
    ('v', "verbose"),
    ('W', "wait"),
];

/// The other long options that Towline reads, or that an abbreviation could be taken for.
const LONG: [&str; 15] = [
    "container",
    "container-image",
    "container-mounts",
    "cpus-per-gpu",
    "exclusive",
    "export",
    "gpus-per-node",
    "gpus-per-task",
    "gres",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "ntasks-per-node",
    "open-mode",
    "test-only",
];

const COMPONENT: &str = "hetjob";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Directive {
    /// The long name, without dashes.
    pub name: String,
    pub value: Option<String>,
    /// From 0.
    pub(super) line: usize,
}

impl Directive {
    pub(super) fn starts_component(&self) -> bool {
        self.name == COMPONENT
    }

    fn spelt(&self, value: Option<&str>) -> String {
        match (self.name.len(), value) {
            (1, _) => format!("-{}{}", self.name, value.unwrap_or_default()),
            (_, Some(value)) => format!("--{}={value}", self.name),
            (_, None) => format!("--{}", self.name),
        }
    }

    pub(super) fn as_written(&self) -> String {
        match self.starts_component() {
            true => COMPONENT.into(),
            false => self.spelt(self.value.as_deref().map(directive_value).as_deref()),
        }
    }

    pub(super) fn as_argument(&self) -> String {
        if self.starts_component() { ":".into() } else { self.spelt(self.value.as_deref()) }
    }
}

/// The other ways to ask for the same thing, which Slurm refuses or adds up beside this option.
pub fn rivals(name: &str) -> &'static [&'static str] {
    match name {
        "mem" => &["mem-per-cpu", "mem-per-gpu"],
        "mem-per-cpu" => &["mem", "mem-per-gpu"],
        "mem-per-gpu" => &["mem", "mem-per-cpu"],
        "cpus-per-task" => &["cpus-per-gpu"],
        "cpus-per-gpu" => &["cpus-per-task"],
        "gpus-per-node" => &["gpus", "gpus-per-task", "gpus-per-socket"],
        "gres" => &["gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"],
        _ => &[],
    }
}

/// Splits as sbatch does: quotes and backslashes protect, and a bare `#` ends the line.
fn words(line: &str) -> Vec<String> {
    let (mut all, mut word, mut quote, mut chars) =
        (Vec::new(), None::<String>, None, line.chars());
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', _) => word.get_or_insert_default().extend(chars.next()),
            (_, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => (quote, word) = (Some(c), word.or(Some(String::new()))),
            ('#', None) => break,
            (_, None) if c.is_whitespace() => all.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    all.extend(word);
    all
}

/// sbatch takes any start of a name that fits only one.
fn full_name(given: &str) -> String {
    let known = SHORT.iter().chain(&SHORT_FLAGS).map(|(_, name)| *name).chain(LONG);
    match known.filter(|name| name.starts_with(given)).collect::<Vec<_>>()[..] {
        [only] => only.into(),
        _ => given.into(),
    }
}

pub(super) fn read(text: &str, line: usize) -> Vec<Directive> {
    let (mut found, mut words) = (Vec::new(), words(text).into_iter().peekable());
    let mut add = |name: String, value| found.push(Directive { name, value, line });
    while let Some(word) = words.next() {
        if let Some(long) = word.strip_prefix("--") {
            match long.split_once('=') {
                Some((name, value)) => add(full_name(name), Some(value.into())),
                None => add(full_name(long), words.next_if(|next| !next.starts_with('-'))),
            }
        } else if let Some(letters) = word.strip_prefix('-') {
            for (at, letter) in letters.char_indices() {
                let named = |all: &[(char, &str)]| {
                    all.iter().find(|(own, _)| *own == letter).map(|(_, name)| name.to_string())
                };
                if let Some(flag) = named(&SHORT_FLAGS) {
                    add(flag, None);
                    continue;
                }
                let rest = Some(letters[at + letter.len_utf8()..].to_string());
                let value = rest.filter(|rest| !rest.is_empty()).or_else(|| words.next());
                add(named(&SHORT).unwrap_or(letter.into()), value);
                break;
            }
        } else if word.eq_ignore_ascii_case(COMPONENT) || word.eq_ignore_ascii_case("packjob") {
            add(COMPONENT.into(), None);
        }
    }
    found
}
