//! `~/.slurm/config`, read as OpenSSH reads a client configuration.

mod entry;
mod keywords;
mod select;
mod syntax;

use std::path::{Path, PathBuf};

pub use entry::{Entry, HostKeyChecking, Route};
pub use select::matches_list;
use syntax::Line;

use crate::base::error::Result;

/// What a configuration can ask of the computer that reads it.
pub trait Local {
    fn home(&self) -> &Path;
    fn user(&self) -> String;
    fn uid(&self) -> u32;
    fn hostname(&self) -> String;
    fn var(&self, name: &str) -> Option<String>;
    /// The path and text of each file that a glob matches, in order.
    fn include(&self, pattern: &Path) -> Result<Vec<(PathBuf, String)>>;
    /// Whether a `Match exec` command succeeds.
    fn succeeds(&self, command: &str) -> Result<bool>;
}

#[derive(Debug, Default)]
pub struct Config {
    lines: Vec<Line>,
    pub warnings: Vec<String>,
}

impl Config {
    pub fn parse(path: &Path, text: &str, local: &dyn Local) -> Result<Self> {
        let mut warnings = Vec::new();
        let lines = syntax::parse(path, text, local, 0, &mut warnings)?;
        Ok(Self { lines, warnings })
    }

    /// Every alias that is a name rather than a pattern, in the order written.
    pub fn aliases(&self) -> Vec<String> {
        fn collect(lines: &[Line], into: &mut indexmap::IndexSet<String>) {
            for line in lines {
                if line.keyword == "host" {
                    into.extend(line.args.iter().filter(|a| !a.contains(['*', '?', '!'])).cloned());
                }
                line.included.iter().for_each(|file| collect(file, into));
            }
        }
        let mut aliases = indexmap::IndexSet::new();
        collect(&self.lines, &mut aliases);
        aliases.into_iter().collect()
    }

    /// The same, as if `file` were not included.
    pub fn without(mut self, file: &Path) -> Self {
        fn prune(lines: &mut Vec<Line>, place: &str) {
            lines.retain(|line| !line.place.starts_with(place));
            lines
                .iter_mut()
                .flat_map(|line| &mut line.included)
                .for_each(|lines| prune(lines, place));
        }
        prune(&mut self.lines, &format!("{}:", file.display()));
        self
    }

    /// Whether a Host or Match line singles this name out, as a lone `*` does not.
    pub fn names(&self, name: &str) -> bool {
        fn any(lines: &[Line], name: &str) -> bool {
            lines.iter().any(|line| {
                let patterns: Vec<&String> = match line.keyword.as_str() {
                    "host" => line.args.iter().collect(),
                    "match" => line
                        .args
                        .windows(2)
                        .filter(|pair| pair[0].to_lowercase().ends_with("host"))
                        .map(|pair| &pair[1])
                        .collect(),
                    _ => Vec::new(),
                };
                patterns.iter().any(|list| *list != "*" && matches_list(&list.to_lowercase(), name))
                    || line.included.iter().any(|lines| any(lines, name))
            })
        }
        any(&self.lines, &name.to_lowercase())
    }

    /// The lines that apply to `alias`, fit to stand under a Host of another name.
    pub fn lines_for(&self, alias: &str, local: &dyn Local) -> Result<Vec<String>> {
        let destination = select::Destination { alias: alias.into(), ..Default::default() };
        let chosen = select::Selection::new(&[&self.lines], &destination, local)?;
        let spelled = |line: &&Line| {
            let keyword =
                keywords::all().find(|known| known.eq_ignore_ascii_case(&line.keyword))?;
            (keyword != "HostName").then(|| format!("{keyword} {}", line.rest))
        };
        Ok([format!("HostName {}", chosen.hostname())]
            .into_iter()
            .chain(chosen.lines().iter().filter_map(spelled))
            .collect())
    }

    /// How to reach `alias`. `own` is `~/.ssh/config`, read only if a jump host needs it.
    pub fn entry(
        &self,
        alias: &str,
        own: &dyn Fn() -> Result<Config>,
        local: &dyn Local,
    ) -> Result<Entry> {
        entry::Resolver { sites: self, own, local }.site(alias)
    }
}

#[cfg(test)]
mod tests;
