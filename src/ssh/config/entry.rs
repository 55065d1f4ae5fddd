//! Everything needed to log in to one host, with OpenSSH's defaults filled in.

use std::path::PathBuf;
use std::time::Duration;

use super::select::{Destination, Selection};
use super::syntax::Line;
use super::{Config, Local};
use crate::base::error::Result;
use crate::base::text;
use crate::model::settings::Kubernetes;

const MAX_JUMPS: usize = 8;
const DEFAULT_KEYS: [&str; 3] = ["id_rsa", "id_ecdsa", "id_ed25519"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub alias: String,
    pub hostname: String,
    pub port: u16,
    pub user: String,
    pub route: Route,
    /// The login methods to try, in order, by their protocol names.
    pub methods: Vec<String>,
    pub identity_files: Vec<PathBuf>,
    /// False when `identity_files` are only OpenSSH's defaults, which need not exist.
    pub identities_stated: bool,
    pub identities_only: bool,
    pub certificate_files: Vec<PathBuf>,
    /// `None` leaves the choice to the caller's SSH_AUTH_SOCK.
    pub agent: Option<PathBuf>,
    pub host_key_checking: HostKeyChecking,
    pub host_key_alias: Option<String>,
    pub user_known_hosts: Vec<PathBuf>,
    pub global_known_hosts: Vec<PathBuf>,
    pub hash_known_hosts: bool,
    pub connect_timeout: Option<Duration>,
    pub alive_interval: Option<Duration>,
    pub alive_count: Option<usize>,
    /// What in the entry, or in a jump host's, only the system's ssh can do.
    pub needs_openssh: Option<&'static str>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Route {
    Direct,
    Command(String),
    Jump(Box<Entry>),
    Kubernetes(Kubernetes),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostKeyChecking {
    Ask,
    AcceptNew,
    Off,
    Strict,
}

pub struct Resolver<'a> {
    pub sites: &'a Config,
    pub own: &'a dyn Fn() -> Result<Config>,
    pub local: &'a dyn Local,
}

impl Resolver<'_> {
    pub fn site(&self, alias: &str) -> Result<Entry> {
        let destination = Destination { alias: alias.into(), ..Default::default() };
        self.entry(&[&self.sites.lines], &destination, None, 0)
    }

    fn entry(
        &self,
        files: &[&[Line]],
        destination: &Destination,
        through: Option<Entry>,
        depth: usize,
    ) -> Result<Entry> {
        let chosen = Selection::new(files, destination, self.local)?;
        let paths = |line: &Line| -> Result<Vec<PathBuf>> {
            let args = line.args.iter().filter(|arg| !arg.eq_ignore_ascii_case("none"));
            args.map(|arg| self.path(&chosen, line, arg)).collect()
        };
        let every = |keyword| -> Result<Vec<PathBuf>> {
            Ok(chosen.all(keyword).map(paths).collect::<Result<Vec<_>>>()?.concat())
        };
        let first_or = |keyword, defaults: Vec<PathBuf>| {
            chosen.first_of(&[keyword]).map_or(Ok(defaults), paths)
        };
        let dot_ssh =
            |names: &[&str]| names.iter().map(|n| self.local.home().join(".ssh").join(n)).collect();
        let identities_stated = chosen.value("identityfile").is_some();
        let route = match through {
            Some(jump) => Route::Jump(Box::new(jump)),
            None => self.route(&chosen, depth)?,
        };
        Ok(Entry {
            alias: destination.alias.clone(),
            hostname: chosen.hostname(),
            port: chosen.port()?,
            user: chosen.user(),
            needs_openssh: needs_openssh(&chosen, &route),
            route,
            methods: methods(&chosen)?,
            identity_files: if identities_stated {
                every("identityfile")?
            } else {
                dot_ssh(&DEFAULT_KEYS)
            },
            identities_stated,
            identities_only: switch(&chosen, &["identitiesonly"])?.unwrap_or(false),
            certificate_files: every("certificatefile")?,
            agent: self.agent(&chosen)?,
            host_key_checking: host_key_checking(&chosen)?,
            host_key_alias: chosen.value("hostkeyalias").map(str::to_lowercase),
            user_known_hosts: first_or(
                "userknownhostsfile",
                dot_ssh(&["known_hosts", "known_hosts2"]),
            )?,
            global_known_hosts: first_or(
                "globalknownhostsfile",
                vec!["/etc/ssh/ssh_known_hosts".into()],
            )?,
            hash_known_hosts: switch(&chosen, &["hashknownhosts"])?.unwrap_or(false),
            connect_timeout: span(&chosen, "connecttimeout")?,
            alive_interval: span(&chosen, "serveraliveinterval")?,
            alive_count: chosen.value("serveralivecountmax").and_then(|count| count.parse().ok()),
        })
    }

    fn route(&self, chosen: &Selection<'_>, depth: usize) -> Result<Route> {
        let line = chosen.first_of(&["proxycommand", "proxyjump"]);
        let Some(line) = line.filter(|line| !line.args[0].eq_ignore_ascii_case("none")) else {
            return Ok(Route::Direct);
        };
        if line.keyword == "proxycommand" {
            return Ok(Route::Command(chosen.tokens(line, &line.rest)?));
        }
        if depth >= MAX_JUMPS {
            return Err(line.error("these jump hosts lead in a circle"));
        }
        let own = (self.own)()?;
        let mut through = None;
        for hop in chosen.tokens(line, &line.args[0])?.split(',') {
            let hop = destination(hop).ok_or_else(|| line.error("expected [USER@]HOST[:PORT]"))?;
            let mut files = [&own.lines[..], &self.sites.lines[..]];
            if self.sites.aliases().contains(&hop.alias) {
                files.reverse();
            }
            through = Some(self.entry(&files, &hop, through, depth + 1)?);
        }
        Ok(through.map_or(Route::Direct, |jump| Route::Jump(Box::new(jump))))
    }

    fn agent(&self, chosen: &Selection<'_>) -> Result<Option<PathBuf>> {
        let Some(line) = chosen.first_of(&["identityagent"]) else { return Ok(None) };
        Ok(match line.args[0].as_str() {
            "SSH_AUTH_SOCK" | "$SSH_AUTH_SOCK" => None,
            "none" => Some(PathBuf::new()),
            path => Some(match path.strip_prefix('$').filter(|name| !name.starts_with('{')) {
                Some(name) => self.local.var(name).unwrap_or_default().into(),
                None => self.path(chosen, line, path)?,
            }),
        })
    }

    fn path(&self, chosen: &Selection<'_>, line: &Line, text: &str) -> Result<PathBuf> {
        let text =
            text::substitute(&chosen.tokens(line, text)?, text::MAX_PATH_BYTES, |name, braced| {
                self.local.var(name).filter(|_| braced)
            });
        let text = text.ok_or_else(|| line.error("the path passes the limit of 16 KiB"))?;
        Ok(text
            .strip_prefix("~/")
            .map_or_else(|| (&text).into(), |below| self.local.home().join(below)))
    }
}

fn needs_openssh(chosen: &Selection<'_>, route: &Route) -> Option<&'static str> {
    let keywords = [
        "GSSAPIAuthentication",
        "ControlPath",
        "PKCS11Provider",
        "SecurityKeyProvider",
        "HostbasedAuthentication",
        "ProxyUseFdpass",
        "KnownHostsCommand",
        "RevokedHostKeys",
        "CanonicalizeHostname",
        "BindAddress",
        "BindInterface",
    ];
    let is_on = |keyword: &&str| {
        chosen
            .value(&keyword.to_lowercase())
            .is_some_and(|value| !matches!(value.to_lowercase().as_str(), "no" | "false" | "none"))
    };
    let hardware = chosen
        .all("identityfile")
        .any(|line| line.args[0].contains("_sk"))
        .then_some("a hardware key");
    let on_the_way = if let Route::Jump(jump) = route { jump.needs_openssh } else { None };
    keywords.into_iter().find(is_on).or(hardware).or(on_the_way)
}

fn destination(hop: &str) -> Option<Destination> {
    let hop = hop.trim_start_matches("ssh://");
    let (user, address) = hop.rsplit_once('@').map_or((None, hop), |(u, a)| (Some(u.into()), a));
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().ok()?)),
        None => (address, None),
    };
    (!host.is_empty()).then(|| Destination {
        alias: host.trim_matches(['[', ']']).into(),
        user,
        port,
    })
}

fn switch(chosen: &Selection<'_>, keywords: &[&str]) -> Result<Option<bool>> {
    let read = |line: &Line| match line.args[0].to_lowercase().as_str() {
        "yes" | "true" | "unbound" | "host-bound" => Ok(true),
        "no" | "false" => Ok(false),
        other => Err(line.error(format!("`{other}` is neither yes nor no"))),
    };
    chosen.first_of(keywords).map(read).transpose()
}

fn methods(chosen: &Selection<'_>) -> Result<Vec<String>> {
    let asks = switch(chosen, &["batchmode"])? != Some(true);
    let order = chosen.value("preferredauthentications");
    let mut methods = Vec::new();
    for method in order.unwrap_or("publickey,keyboard-interactive,password").split(',') {
        let keywords: &[&str] = match method {
            "publickey" => &["pubkeyauthentication"],
            "keyboard-interactive" if asks => {
                &["kbdinteractiveauthentication", "challengeresponseauthentication"]
            }
            "password" if asks => &["passwordauthentication"],
            _ => continue,
        };
        if switch(chosen, keywords)? != Some(false) {
            methods.push(method.into());
        }
    }
    Ok(methods)
}

fn host_key_checking(chosen: &Selection<'_>) -> Result<HostKeyChecking> {
    let Some(line) = chosen.first_of(&["stricthostkeychecking"]) else {
        return Ok(HostKeyChecking::Ask);
    };
    match line.args[0].to_lowercase().as_str() {
        "ask" => Ok(HostKeyChecking::Ask),
        "accept-new" => Ok(HostKeyChecking::AcceptNew),
        "no" | "off" | "false" => Ok(HostKeyChecking::Off),
        "yes" | "true" => Ok(HostKeyChecking::Strict),
        other => Err(line.error(format!("`{other}` is not yes, no, ask or accept-new"))),
    }
}

/// A time such as `30` or `1m30s`. Zero and `none` leave the default.
fn span(chosen: &Selection<'_>, keyword: &str) -> Result<Option<Duration>> {
    let Some(line) = chosen.first_of(&[keyword]).filter(|line| line.args[0] != "none") else {
        return Ok(None);
    };
    let units = [("", 1), ("s", 1), ("m", 60), ("h", 3600), ("d", 86400), ("w", 604_800)];
    let text = line.args[0].to_lowercase();
    let parts = text.split_inclusive(|c: char| c.is_ascii_alphabetic()).map(|part| {
        let sized = |(unit, size): &(&str, u64)| {
            Some(u64::from(part.strip_suffix(unit)?.parse::<u32>().ok()?) * size)
        };
        units.iter().find_map(sized)
    });
    let seconds: u64 =
        parts.sum::<Option<_>>().ok_or_else(|| line.error(format!("`{text}` is not a time")))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
}
