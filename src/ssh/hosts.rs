//! The Hosts through which OpenSSH finds allocations, and the one line that includes them.

use std::path::{Path, PathBuf};

use russh::keys::PrivateKey;
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;

use crate::base::caller::Origin;
use crate::base::error::{Context, Result};
use crate::base::paths;
use crate::base::paths::Paths;
use crate::base::shell::{directive_value, quote};
use crate::model::name::is_name;
use crate::model::task::MAX_NODES;
use crate::ssh::config::Config;

const KEY_ALIAS: &str = "towline-gateway";
/// What a ticket for one session starts with. No allocation's name can.
pub const TICKET_PREFIX: &str = "ticket:";

pub struct Hosts<'a> {
    pub paths: &'a Paths,
    pub origin: &'a Origin,
}

/// Without `.tow`, which every one also has.
pub fn host_name(allocation: &str, node: u32) -> String {
    if node == 0 { allocation.into() } else { format!("{allocation}-worker{node}") }
}

/// The gateway's own key, which is made on first use.
pub fn host_key(path: &Path) -> Result<PrivateKey> {
    if let Some(key) = std::fs::read(path).ok().and_then(|text| PrivateKey::from_openssh(text).ok())
    {
        return Ok(key);
    }
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).context("cannot make a key")?;
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&seed));
    paths::replace(path, key.to_openssh(LineEnding::LF).context("cannot write a key")?.as_bytes())?;
    Ok(key)
}

/// ssh expands `%` in most values.
fn path_value(path: &Path) -> String {
    path.display().to_string().replace('%', "%%")
}

impl Hosts<'_> {
    pub fn file(&self) -> PathBuf {
        self.paths.home.join("ssh_config")
    }

    fn own_file(&self) -> PathBuf {
        self.origin.home.join(".ssh/config")
    }

    fn include_line(&self) -> String {
        let literal = self
            .file()
            .display()
            .to_string()
            .replace('[', "[[]")
            .replace('*', "[*]")
            .replace('?', "[?]");
        format!("Include {}", directive_value(&literal))
    }

    /// The user's own configuration, without what it includes of ours.
    fn own(&self) -> Result<Config> {
        let bytes = paths::read_small(&self.own_file())?.unwrap_or_default();
        let config =
            Config::parse(&self.own_file(), &String::from_utf8_lossy(&bytes), self.origin)?;
        Ok(config.without(&self.file()))
    }

    /// Whether `name` would hide something: a Host of the user's, or a name in the DNS.
    pub fn is_taken(&self, name: &str) -> bool {
        taken(&self.own(), name)
    }

    /// What to give ssh for an allocation, if the user's configuration includes ours.
    pub fn shortest(&self, name: &str) -> Option<String> {
        let own = paths::read_small(&self.own_file()).ok()??;
        memchr::memmem::find(&own, self.include_line().as_bytes())?;
        Some(if self.is_taken(name) { format!("{name}.tow") } else { name.into() })
    }

    /// The start of a ProxyCommand, and the other lines of a Host that leads to the gateway.
    fn gateway(&self) -> Result<(String, [String; 6])> {
        let key = host_key(&self.paths.state("gateway_key")?)?;
        let known_hosts = self.paths.state("known_hosts")?;
        let public = key.public_key().to_openssh().context("cannot write a key")?;
        paths::replace(&known_hosts, format!("{KEY_ALIAS} {public}\n").as_bytes())?;
        let program = std::env::current_exe().context("cannot find tow itself")?;
        let program = path_value(&program).trim_end_matches(" (deleted)").to_string();
        let proxy =
            format!("{} ssh-proxy {}", quote(&program), quote(&path_value(&self.paths.home)));
        let lines = [
            format!("HostKeyAlias {KEY_ALIAS}"),
            format!("UserKnownHostsFile {}", directive_value(&path_value(&known_hosts))),
            "StrictHostKeyChecking yes".into(),
            "UpdateHostKeys no".into(),
            "CanonicalizeHostname no".into(),
            "CheckHostIP no".into(),
        ];
        Ok((proxy, lines))
    }

    /// The options with which ssh shows a ticket to the gateway, whatever host it is given.
    pub fn ticket_options(&self, ticket: &str) -> Result<Vec<String>> {
        let (proxy, lines) = self.gateway()?;
        let proxy = format!("ProxyCommand {proxy} {} 0 %n", quote(ticket));
        let options = lines.into_iter().chain([proxy]).map(|line| format!("-o{line}"));
        Ok(["-F/dev/null".into()].into_iter().chain(options).collect())
    }

    /// Writes a Host for each node of the allocations, which come with their sizes.
    pub fn write(&self, allocations: &[(String, u32)]) -> Result<()> {
        let (proxy, lines) = self.gateway()?;
        let shared: String = lines.iter().map(|line| format!("  {line}\n")).collect();
        let (own, mut text) =
            (self.own(), String::from("# Written by Towline, which overwrites any change.\n"));
        // An older tow may have stored a name that it had not checked.
        let allocations: Vec<_> = allocations
            .iter()
            .filter(|(name, nodes)| is_name(name) && *nodes <= MAX_NODES)
            .collect();
        // A head comes before another allocation's worker of the same name.
        let heads = allocations.iter().map(|(name, _)| (name, 0));
        let workers =
            allocations.iter().flat_map(|(name, nodes)| (1..*nodes).map(move |node| (name, node)));
        for (name, node) in heads.chain(workers) {
            let host = host_name(name, node);
            let short = if taken(&own, &host) { String::new() } else { format!("{host} ") };
            text += &format!(
                "\nHost {short}{host}.tow\n  ProxyCommand {proxy} {name} {node} %n\n{shared}"
            );
        }
        paths::replace(&self.file(), text.as_bytes())
    }

    /// Adds the Include unless it is there. Returns what was done, for the user.
    pub fn include(&self) -> Result<Option<String>> {
        let (file, line) = (self.own_file(), self.include_line());
        let old = paths::read_small(&file)?.unwrap_or_default();
        if memchr::memmem::find(&old, line.as_bytes()).is_some() {
            return Ok(None);
        }
        if let Some(directory) = file.parent().filter(|directory| !directory.exists()) {
            paths::private_directory(directory.into())?;
        }
        // It must come before the first Host.
        paths::replace(&file, &[line.as_bytes(), b"\n", &old].concat())?;
        Ok(Some(format!(
            "Added `{line}` to ~/.ssh/config, for `ssh NAME`; the setting `ssh_config: false` keeps it out."
        )))
    }
}

fn taken(own: &Result<Config>, name: &str) -> bool {
    name.contains('.') || name == "localhost" || !own.as_ref().is_ok_and(|own| !own.names(name))
}
