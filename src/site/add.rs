//! Adds a site to the sites file, keeping all that is there.

use super::registry::{load, read};
use crate::base::caller::Origin;
use crate::base::error::{Error, Result};
use crate::base::{paths, shell, text};
use crate::ssh::config::Config;

pub struct NewSite<'a> {
    pub name: &'a str,
    pub values: Vec<(&'static str, String)>,
    /// A Host of `~/.ssh/config` whose lines follow the values.
    pub from_ssh: Option<&'a str>,
}

pub(super) fn own_config(origin: &Origin) -> Result<Config> {
    Ok(load(&origin.home.join(".ssh/config"), origin)?.unwrap_or_default())
}

pub fn is_ssh_alias(name: &str, origin: &Origin) -> Result<bool> {
    Ok(own_config(origin)?.aliases().iter().any(|alias| alias == name))
}

impl NewSite<'_> {
    pub fn add(&self, origin: &Origin) -> Result<()> {
        let (name, file) = (self.name, origin.sites_file());
        let plain = name.starts_with(char::is_alphanumeric)
            && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
        if !plain
            || name.eq_ignore_ascii_case("slurm")
            || self.values.iter().any(|(_, value)| value.contains(char::is_control))
        {
            return Err(Error::usage(format!("`{name}` cannot be added"))
                .hint("use letters, digits and - _ . in a name other than `slurm`, and one line for each value"));
        }
        let old = read(&file)?.unwrap_or_default();
        if Config::parse(&file, &old, origin)?.aliases().iter().any(|alias| alias == name) {
            return Err(Error::new(format!("{} already has a Host {name}", file.display()))
                .hint("edit it there, or choose another name"));
        }
        let mut lines: Vec<_> = self
            .values
            .iter()
            .map(|(keyword, value)| format!("{keyword} {}", shell::directive_value(value)))
            .collect();
        if let Some(alias) = self.from_ssh {
            let own = own_config(origin)?;
            let copied = own.lines_for(alias, origin)?;
            if copied.len() < 2 && !is_ssh_alias(alias, origin)? {
                let near = text::did_you_mean(alias, own.aliases().iter().map(String::as_str));
                return Err(Error::new(format!("~/.ssh/config has no Host {alias}{near}"))
                    .hint("give --host and --user instead"));
            }
            lines.extend(copied);
        }
        // The first value wins, so the entry goes before any `Host *`, and the comments on that.
        let mut all: Vec<&str> = old.lines().collect();
        let keyword = |line: &str| {
            line.trim_start().split([' ', '\t', '=']).next().unwrap_or_default().to_lowercase()
        };
        let starts_block = |line: &&str| {
            keyword(line) == "match" || (keyword(line) == "host" && line.contains(['*', '?']))
        };
        // Lines above every Host are for all hosts too, and must stay so below the new entry.
        let first = all
            .iter()
            .position(|line| !keyword(line).is_empty() && !keyword(line).starts_with('#'));
        if let Some(first) =
            first.filter(|first| !matches!(keyword(all[*first]).as_str(), "host" | "match"))
        {
            all.insert(first, "Host *");
        }
        let mut at = all.iter().position(starts_block).unwrap_or(all.len());
        while at > 0 && at < all.len() && all[at - 1].starts_with('#') {
            at -= 1;
        }
        let entry = format!("Host {name}\n    {}\n", lines.join("\n    "));
        all.insert(at, &entry);

        let directory = file.parent().unwrap_or(&origin.home);
        if !directory.exists() {
            paths::private_directory(directory.into())?;
        }
        paths::replace(&file, format!("{}\n", all.join("\n").trim_end()).as_bytes())
    }
}
