//! `known_hosts` files, as OpenSSH reads and writes them.
//!
//! russh's own check is not used: it ignores wildcards and authorities, and accepts a revoked key
//! that is also listed plainly.

use std::io::Write;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use russh::keys::ssh_key::certificate::CertType;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, parse_public_key_base64};

use crate::base::error::{Context, Result};
use crate::base::paths;
use crate::ssh::config::{Entry, matches_list};

/// The lines that speak of one host.
pub struct KnownHosts {
    /// The host as such files write it.
    pub name: String,
    /// The name that a host certificate must carry.
    principal: String,
    lines: Vec<Line>,
}

struct Line {
    place: String,
    /// Whether it names the port too.
    exact: bool,
    marker: String,
    key: KeyData,
}

pub enum Verdict<'a> {
    Known,
    Unknown,
    /// The place of the key that was expected.
    Changed(&'a str),
    Revoked(&'a str),
}

impl KnownHosts {
    pub fn load(entry: &Entry) -> Self {
        let principal = entry.host_key_alias.clone().unwrap_or_else(|| entry.hostname.clone());
        let plain = entry.port == 22 || entry.host_key_alias.is_some();
        let name = if plain { principal.clone() } else { format!("[{principal}]:{}", entry.port) };
        let mut lines = Vec::new();
        for path in entry.user_known_hosts.iter().chain(&entry.global_known_hosts) {
            let bytes = std::fs::read(path).unwrap_or_default();
            for (number, text) in (1..).zip(String::from_utf8_lossy(&bytes).lines()) {
                let mut words = text.split_whitespace().peekable();
                let marker = words.next_if(|word| word.starts_with('@')).unwrap_or_default();
                let (Some(hosts), Some(key)) = (words.next(), words.nth(1)) else { continue };
                let applies = |name: &str| !hosts.starts_with('#') && names(hosts, name);
                // What is known of a host also holds on its other ports, where it cannot contradict.
                let exact = applies(&name);
                if (exact || applies(&principal))
                    && let Ok(key) = parse_public_key_base64(key)
                {
                    let place = format!("{}:{number}", path.display());
                    lines.push(Line {
                        place,
                        exact,
                        marker: marker.into(),
                        key: key.key_data().clone(),
                    });
                }
            }
        }
        Self { name, principal, lines }
    }

    fn marked<'a>(&'a self, marker: &'a str) -> impl Iterator<Item = &'a Line> {
        self.lines.iter().filter(move |line| line.marker == marker)
    }

    pub fn has_kind(&self, algorithm: &Algorithm) -> bool {
        self.marked("").any(|line| {
            line.key.algorithm() == *algorithm || (line.key.is_rsa() && algorithm.clone().is_rsa())
        })
    }

    pub fn has_authority(&self) -> bool {
        self.marked("@cert-authority").next().is_some()
    }

    pub fn verdict(&self, key: &KeyData, certificate: Option<&Certificate>) -> Verdict<'_> {
        let signer = certificate.map(Certificate::signature_key);
        if let Some(line) =
            self.marked("@revoked").find(|line| line.key == *key || Some(&line.key) == signer)
        {
            return Verdict::Revoked(&line.place);
        }
        let expected = self.marked("").filter(|line| line.exact).last();
        let listed =
            self.marked("").any(|line| line.key == *key && (line.exact || expected.is_none()));
        if listed || certificate.is_some_and(|c| self.vouches_for(c)) {
            return Verdict::Known;
        }
        expected.map_or(Verdict::Unknown, |line| Verdict::Changed(&line.place))
    }

    fn vouches_for(&self, certificate: &Certificate) -> bool {
        let authorities: Vec<_> =
            self.marked("@cert-authority").map(|l| l.key.fingerprint(HashAlg::Sha256)).collect();
        let principals = certificate.valid_principals();
        certificate.cert_type() == CertType::Host
            && certificate.critical_options().is_empty()
            && certificate
                .validate_at(crate::base::timing::now().unsigned_abs(), &authorities)
                .is_ok()
            && (principals.is_empty()
                || principals.iter().any(|name| matches_list(name, &self.principal)))
    }

    pub fn record(&self, path: &Path, key: &KeyData, hashed: bool) -> Result<()> {
        let failed = format!("cannot record the host key in {}", path.display());
        if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
            paths::private_directory(parent.into())?;
        }
        let mut name = self.name.clone();
        if hashed {
            let mut salt = [0; 20];
            getrandom::fill(&mut salt)
                .map_err(|cause| crate::base::error::Error::new(format!("{failed}: {cause}")))?;
            name = format!(
                "|1|{}|{}",
                BASE64_STANDARD.encode(salt),
                hash(&salt, &name).unwrap_or_default()
            );
        }
        let unfinished =
            std::fs::read(path).is_ok_and(|old| old.last().is_some_and(|last| *last != b'\n'));
        let key = PublicKey::from(key.clone()).to_openssh().context(&failed)?;
        let line = format!("{}{name} {key}\n", if unfinished { "\n" } else { "" });
        paths::open_private(path)?.write_all(line.as_bytes()).context(&failed)
    }
}

fn names(hosts: &str, name: &str) -> bool {
    match hosts.strip_prefix("|1|").and_then(|hashed| hashed.split_once('|')) {
        Some((salt, expected)) => BASE64_STANDARD
            .decode(salt)
            .is_ok_and(|salt| hash(&salt, name).as_deref() == Some(expected)),
        None => matches_list(&hosts.to_lowercase(), name),
    }
}

fn hash(salt: &[u8], name: &str) -> Option<String> {
    let mac = Hmac::<sha1::Sha1>::new_from_slice(salt).ok()?.chain_update(name);
    Some(BASE64_STANDARD.encode(mac.finalize().into_bytes()))
}
