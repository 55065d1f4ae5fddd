//! Splits a configuration into keywords and arguments, following `Include`.

use std::path::Path;

use super::{Local, keywords, matches_list};
use crate::base::error::{Error, Result};
use crate::base::text;

/// OpenSSH's own limit.
const MAX_INCLUDE_DEPTH: usize = 16;

#[derive(Debug)]
pub struct Line {
    /// `file:line`.
    pub place: String,
    /// In lower case.
    pub keyword: String,
    pub args: Vec<String>,
    /// Everything after the keyword, untouched, for commands.
    pub rest: String,
    pub included: Vec<Vec<Line>>,
}

impl Line {
    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::new(format!("{}: {message}", self.place))
            .hint("mend that line; the syntax is that of `man ssh_config`")
    }
}

pub fn parse(
    path: &Path,
    text: &str,
    local: &dyn Local,
    depth: usize,
    warnings: &mut Vec<String>,
) -> Result<Vec<Line>> {
    let mut lines: Vec<Line> = Vec::new();
    for (index, raw) in text.lines().map(str::trim).enumerate() {
        if raw.is_empty() || raw.starts_with('#') {
            continue;
        }
        let (keyword, rest) = raw.split_at(raw.find([' ', '\t', '=']).unwrap_or(raw.len()));
        let rest = rest.trim_start();
        let rest = rest.strip_prefix('=').unwrap_or(rest).trim_start();
        let mut line = Line {
            place: format!("{}:{}", path.display(), index + 1),
            keyword: keyword.to_lowercase(),
            args: Vec::new(),
            rest: rest.into(),
            included: Vec::new(),
        };
        if !keywords::all().any(|known| known.eq_ignore_ascii_case(keyword)) {
            let mut ignored = lines.iter().filter(|earlier| earlier.keyword == "ignoreunknown");
            if !ignored.any(|patterns| matches_list(&patterns.rest.to_lowercase(), &line.keyword)) {
                let near = text::did_you_mean(keyword, keywords::all());
                warnings.push(format!(
                    "{}: the unknown keyword `{keyword}` is ignored{near}",
                    line.place
                ));
            }
            continue;
        }
        line.args = split(rest).ok_or_else(|| line.error("a quote is not closed"))?;
        if line.args.is_empty() {
            return Err(line.error(format!("`{keyword}` needs a value")));
        }
        if line.keyword == "include" {
            if depth >= MAX_INCLUDE_DEPTH {
                return Err(line.error("files include each other without end"));
            }
            for pattern in &line.args {
                let pattern = match pattern.strip_prefix("~/") {
                    Some(below) => local.home().join(below),
                    None => local.home().join(".ssh").join(pattern),
                };
                for (path, text) in local.include(&pattern)? {
                    line.included.push(parse(&path, &text, local, depth + 1, warnings)?);
                }
            }
        }
        lines.push(line);
    }
    Ok(lines)
}

/// Words as OpenSSH splits them: `#` starts a comment only at the start of a word.
fn split(text: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut chars = text.chars().peekable();
    loop {
        while chars.next_if(|c| matches!(c, ' ' | '\t')).is_some() {}
        if matches!(chars.peek(), None | Some('#')) {
            return Some(words);
        }
        let (mut word, mut quote) = (String::new(), None);
        while let Some(c) = chars.next() {
            match (c, quote) {
                ('\\', _) => {
                    let escapable =
                        |c: &char| "'\"\\".contains(*c) || (*c == ' ' && quote.is_none());
                    word.push(chars.next_if(escapable).unwrap_or('\\'));
                }
                (' ' | '\t', None) => break,
                ('"' | '\'', None) => quote = Some(c),
                _ if quote == Some(c) => quote = None,
                _ => word.push(c),
            }
        }
        if quote.is_some() {
            return None;
        }
        words.push(word);
    }
}
