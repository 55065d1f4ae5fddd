//! Picks the lines that apply to one destination: `Host`, `Match`, and first value wins.

use sha1::{Digest, Sha1};
use wildmatch::WildMatch;

use super::Local;
use super::syntax::Line;
use crate::base::error::{Error, Result};

/// Whether `name` matches a comma-separated list of patterns and none of its negated ones.
pub fn matches_list(patterns: &str, name: &str) -> bool {
    matches_any(patterns.split(','), name)
}

fn matches_any<'a>(patterns: impl Iterator<Item = &'a str>, name: &str) -> bool {
    let mut matched = false;
    for pattern in patterns {
        match pattern.strip_prefix('!') {
            Some(negated) if WildMatch::new(negated).matches(name) => return false,
            Some(_) => {}
            None => matched |= WildMatch::new(pattern).matches(name),
        }
    }
    matched
}

/// A destination as a command line or a `ProxyJump` gives it.
#[derive(Debug, Clone, Default)]
pub struct Destination {
    pub alias: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

pub struct Selection<'a> {
    destination: &'a Destination,
    local: &'a dyn Local,
    lines: Vec<&'a Line>,
    wants_final_pass: bool,
    /// Set during the final pass, in which `Host` sees the real host name.
    final_hostname: Option<String>,
}

impl<'a> Selection<'a> {
    pub fn new(
        files: &[&'a [Line]],
        destination: &'a Destination,
        local: &'a dyn Local,
    ) -> Result<Self> {
        let mut selection = Self {
            destination,
            local,
            lines: Vec::new(),
            wants_final_pass: false,
            final_hostname: None,
        };
        files.iter().try_for_each(|file| selection.read(file))?;
        if selection.wants_final_pass {
            selection.final_hostname = Some(selection.hostname());
            files.iter().try_for_each(|file| selection.read(file))?;
        }
        Ok(selection)
    }

    pub fn lines(&self) -> &[&'a Line] {
        &self.lines
    }

    pub fn all(&self, keyword: &'a str) -> impl Iterator<Item = &'a Line> {
        self.lines.iter().copied().filter(move |line| line.keyword == keyword)
    }

    /// The first line with any of these keywords.
    pub fn first_of(&self, keywords: &[&str]) -> Option<&'a Line> {
        self.lines.iter().copied().find(|line| keywords.contains(&line.keyword.as_str()))
    }

    pub fn value(&self, keyword: &str) -> Option<&'a str> {
        self.first_of(&[keyword]).map(|line| line.args[0].as_str())
    }

    pub fn hostname(&self) -> String {
        let alias = &self.destination.alias;
        let stated = || {
            let parts = self.value("hostname").unwrap_or("%h").split("%%");
            parts.map(|part| part.replace("%h", alias)).collect::<Vec<_>>().join("%").to_lowercase()
        };
        self.final_hostname.clone().unwrap_or_else(stated)
    }

    pub fn user(&self) -> String {
        let stated = self.destination.user.as_deref().or(self.value("user"));
        stated.map_or_else(|| self.local.user(), String::from)
    }

    pub fn port(&self) -> Result<u16> {
        match (self.destination.port, self.first_of(&["port"])) {
            (Some(port), _) => Ok(port),
            (None, None) => Ok(22),
            (None, Some(line)) => (line.args[0].parse().ok().filter(|port| *port > 0))
                .ok_or_else(|| line.error(format!("`{}` is not a port number", line.args[0]))),
        }
    }

    /// Replaces `%h` and its kin.
    pub fn tokens(&self, line: &Line, text: &str) -> Result<String> {
        let mut out = String::new();
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            if c != '%' {
                out.push(c);
                continue;
            }
            out += &match chars.next() {
                Some('%') => "%".into(),
                Some('h') => self.hostname(),
                Some('n') => self.destination.alias.clone(),
                Some('k') => self.value("hostkeyalias").unwrap_or(&self.destination.alias).into(),
                Some('p') => self.port()?.to_string(),
                Some('r') => self.user(),
                Some('u') => self.local.user(),
                Some('i') => self.local.uid().to_string(),
                Some('d') => self.local.home().display().to_string(),
                Some('j') => self.value("proxyjump").unwrap_or_default().into(),
                Some('l') => self.local.hostname(),
                Some('L') => self.local.hostname().split('.').take(1).collect(),
                Some('C') => {
                    let digest = Sha1::digest(self.tokens(line, "%l%h%p%r")?);
                    digest.iter().map(|byte| format!("{byte:02x}")).collect()
                }
                other => {
                    let token = other.map(String::from).unwrap_or_default();
                    return Err(line.error(format!("`%{token}` is not a token; write %% for %")));
                }
            };
        }
        Ok(out)
    }

    fn read(&mut self, file: &'a [Line]) -> Result<()> {
        let mut active = true;
        for line in file {
            match line.keyword.as_str() {
                "host" => {
                    let name = self.final_hostname.as_ref().unwrap_or(&self.destination.alias);
                    active = matches_any(line.args.iter().map(String::as_str), name);
                }
                "match" => active = self.holds(line)?,
                "include" if active => line.included.iter().try_for_each(|file| self.read(file))?,
                _ if active && !self.lines.iter().any(|seen| std::ptr::eq(*seen, line)) => {
                    self.lines.push(line);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn holds(&mut self, line: &Line) -> Result<bool> {
        let mut holds = true;
        let mut args = line.args.iter();
        while let Some(arg) = args.next() {
            let (word, joined) =
                arg.split_once('=').map_or((&arg[..], None), |(w, v)| (w, Some(v)));
            let criterion = word.trim_start_matches('!').to_lowercase();
            let mut value = || {
                let value = joined.or_else(|| args.next().map(String::as_str));
                value.ok_or_else(|| line.error(format!("`Match {criterion}` needs a value")))
            };
            let result = match criterion.as_str() {
                "all" => true,
                "final" | "canonical" => {
                    self.wants_final_pass |= criterion == "final";
                    self.final_hostname.is_some()
                }
                "host" => matches_list(&value()?.to_lowercase(), &self.hostname()),
                "originalhost" => {
                    matches_list(&value()?.to_lowercase(), &self.destination.alias.to_lowercase())
                }
                "user" => matches_list(value()?, &self.user()),
                "localuser" => matches_list(value()?, &self.local.user()),
                "tagged" => matches_list(value()?, self.value("tag").unwrap_or_default()),
                "exec" => {
                    let command = self.tokens(line, value()?)?;
                    let located =
                        |error: Error| Error { hint: error.hint, ..line.error(error.message) };
                    holds && self.local.succeeds(&command).map_err(located)?
                }
                _ => return Err(line.error(format!("Towline cannot evaluate `Match {criterion}`"))),
            };
            holds &= result != word.starts_with('!');
        }
        Ok(holds)
    }
}
