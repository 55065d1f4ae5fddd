//! A plain sbatch script: its `#SBATCH` lines as sbatch reads them, and what they ask for.

mod convert;
mod options;
mod sizes;
#[cfg(test)]
mod tests;

pub use convert::convert;
pub use options::{Directive, rivals};
pub use sizes::Array;

use crate::base::error::{Error, Result};
use crate::base::{shell, text};

/// The script is stored with its job, and is part of each submission.
const MAX_BYTES: usize = 1 << 20;
const MAGIC: &str = "#SBATCH";

pub struct Script {
    text: String,
    /// The options of the lines before its first command, in order.
    pub directives: Vec<Directive>,
    /// How many lines come before its first command.
    header_lines: usize,
}

/// Whether any line looks like a directive.
pub fn is_script(text: &str) -> bool {
    text.lines().any(|line| !line_directives(line, 0).is_empty())
}

fn line_directives(line: &str, index: usize) -> Vec<Directive> {
    line.strip_prefix(MAGIC).map(|rest| options::read(rest, index)).unwrap_or_default()
}

/// The error for a script that was given where a task belongs.
pub fn misplaced(name: &str, what_goes_wrong: &str) -> Error {
    let word = shell::quote(name);
    Error::new(format!("{name} is an sbatch script, {what_goes_wrong}")).hint(format!(
        "`tow sbatch {word}` submits it as it is, and `tow convert {word}` prints the nearest task file"
    ))
}

impl Script {
    /// Fails for a text that sbatch would not take.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let script = Self::read(&text::unix_lines(text));
        if text.len() > MAX_BYTES {
            Err(Error::usage(format!("{name} is larger than the limit of 1 MiB"))
                .hint("keep its data in files beside it"))
        } else if text.contains('\0') {
            Err(Error::usage(format!("{name} is not text")).hint("give a script that runs it"))
        } else if script.interpreter().is_empty() {
            Err(Error::usage(format!("{name} does not start with #! and an interpreter"))
                .hint("make `#!/bin/bash` its first line; a task file is for `tow jobs launch`"))
        } else {
            Ok(script)
        }
    }

    /// For a text that `parse` has taken before.
    pub fn read(text: &str) -> Self {
        let is_blank = |line: &&str| matches!(line.trim_start().chars().next(), None | Some('#'));
        let header: Vec<_> = text.lines().take_while(is_blank).collect();
        let each = header.iter().enumerate().map(|(index, line)| line_directives(line, index));
        Self { text: text.into(), directives: each.flatten().collect(), header_lines: header.len() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The program of its first line, and that one's argument, which the kernel does not split.
    pub fn interpreter(&self) -> Vec<&str> {
        let line = self.text.lines().next().and_then(|line| line.strip_prefix("#!"));
        let words = line.unwrap_or_default().trim().splitn(2, [' ', '\t']);
        words.map(str::trim).filter(|word| !word.is_empty()).collect()
    }

    /// The directives of its first component, which is all of a job that is not heterogeneous.
    fn first_component(&self) -> impl Iterator<Item = &Directive> {
        self.directives.iter().take_while(|own| !own.starts_component())
    }

    pub fn has(&self, name: &str) -> bool {
        self.first_component().any(|own| own.name == name)
    }

    /// An option's value. If it is given twice, the last counts.
    pub fn option(&self, name: &str) -> Option<&str> {
        self.first_component().filter(|own| own.name == name).last()?.value.as_deref()
    }

    /// The numbers of the lines that look like directives, and that sbatch takes for comments.
    pub fn unread_lines(&self) -> Vec<usize> {
        let is_unread = |(index, line): &(usize, &str)| {
            let is_read = *index < self.header_lines && line.starts_with(MAGIC);
            !is_read && !line_directives(line.trim_start(), 0).is_empty()
        };
        self.text.lines().enumerate().filter(is_unread).map(|(index, _)| index + 1).collect()
    }

    /// The directives that still count when the command line has the options `given`.
    fn kept<'a>(&'a self, given: &'a [&str]) -> impl Iterator<Item = &'a Directive> {
        // Towline needs sbatch's answer, and at once.
        let is_dropped = |name: &str| {
            ["wait", "quiet"].contains(&name) || given.iter().any(|own| rivals(own).contains(&name))
        };
        let in_first = self.first_component().count();
        let kept = self.directives.iter().enumerate();
        kept.filter(move |(index, one)| *index >= in_first || !is_dropped(&one.name))
            .map(|(_, one)| one)
    }

    /// The lines between its first and its first command, less the directives that give way to `given`.
    pub fn header(&self, given: &[&str]) -> String {
        let line = |(index, line): (usize, &str)| {
            let kept: Vec<_> = self.kept(given).filter(|own| own.line == index).collect();
            match kept.len() == line_directives(line, index).len() {
                true => format!("{line}\n"),
                false => kept.iter().map(|own| format!("{MAGIC} {}\n", own.as_written())).collect(),
            }
        };
        self.text.lines().enumerate().take(self.header_lines).skip(1).map(line).collect()
    }

    /// The same directives as arguments of sbatch. `more` goes with the first component, as sbatch's own arguments do.
    pub fn arguments(&self, given: &[&str], more: Vec<String>) -> Vec<String> {
        let kept: Vec<_> = self.kept(given).collect();
        let mut words: Vec<_> = kept.iter().map(|own| own.as_argument()).collect();
        let end = kept.iter().position(|own| own.starts_component()).unwrap_or(kept.len());
        words.splice(end..end, more);
        words
    }

    /// Fails for a directive after which Towline could not follow the job.
    pub fn check_followable(&self, name: &str) -> Result<()> {
        let barred = [
            (
                "clusters",
                "add that cluster as a site, with the setting `cluster`, and remove the line",
            ),
            ("test-only", "remove it; `tow sbatch --dryrun` asks the same"),
            ("wrap", "put that command in the script"),
        ];
        match barred.into_iter().find(|(option, _)| self.has(option)) {
            Some((option, hint)) => Err(Error::usage(format!(
                "{name} has `#SBATCH --{option}`, with which tow would have no job to follow"
            ))
            .hint(hint)),
            None => Ok(()),
        }
    }
}
