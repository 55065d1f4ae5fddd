//! Decides whether to trust the key that a host showed.

use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, HashAlg};

use super::known_hosts::{KnownHosts, Verdict};
use crate::base::caller::{Caller, Question};
use crate::base::error::{Error, Kind, Result};
use crate::base::shell;
use crate::ssh::config::{Entry, HostKeyChecking};
use crate::ssh::transport::advice;

pub struct Shown {
    pub key: KeyData,
    pub certificate: Option<Certificate>,
}

/// `Ok(false)` lets the login go on with keys only, as OpenSSH does for a changed key under
/// `StrictHostKeyChecking no`: no password may go to a host in doubt.
pub async fn judge(
    entry: &Entry,
    known: &KnownHosts,
    shown: &Shown,
    caller: &Caller,
) -> Result<bool> {
    let (key, certificate) = (&shown.key, shown.certificate.as_ref());
    let name = &known.name;
    let print = format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256));
    let refuse = |message: String| {
        Error::new(message).kind(Kind::Login).details([format!("it shows {print}")])
    };
    match (known.verdict(key, certificate), entry.host_key_checking) {
        (Verdict::Known, _) => return Ok(true),
        (Verdict::Revoked(place), _) => {
            return Err(refuse(format!("the host key of {name} is revoked at {place}"))
                .hint(advice::REVOKED));
        }
        (Verdict::Changed(place), HostKeyChecking::Off) => {
            caller.warn(format!("the host key of {name} differs from the one at {place}"));
            return Ok(false);
        }
        (Verdict::Changed(place), _) => {
            let file = place.rsplit_once(':').map_or(place, |(file, _)| file);
            return Err(refuse(format!(
                "the host key of {name} has changed; the old one is at {place}"
            ))
            .hint(format!(
                "someone may be in the middle. If the admins confirm the new key: {}",
                shell::join(["ssh-keygen", "-f", file, "-R", name])
            )));
        }
        (Verdict::Unknown, HostKeyChecking::Strict) => {
            return Err(refuse(format!(
                "the host key of {name} is not known, and StrictHostKeyChecking is on"
            ))
            .hint(advice::UNKNOWN_HOST));
        }
        (Verdict::Unknown, HostKeyChecking::Ask) => {
            let again = format!(
                "run `tow check {}` in a terminal, and answer yes if the key is right",
                entry.alias
            );
            if !caller.at_terminal() {
                return Err(refuse(format!("the host key of {name} is not known")).hint(again));
            }
            let question = format!(
                "The host {name} ({}) is new. Its key is\n  {print}\nTrust it?",
                entry.alias
            );
            if !caller.agrees(Question::Trust, question).await? {
                return Err(refuse(format!("the host key of {name} was not accepted")).hint(again));
            }
        }
        (Verdict::Unknown, HostKeyChecking::AcceptNew | HostKeyChecking::Off) => {}
    }
    if let Some(file) =
        entry.user_known_hosts.first().filter(|file| *file != std::path::Path::new("/dev/null"))
    {
        match known.record(file, key, entry.hash_known_hosts) {
            Ok(()) => {
                caller.note(format!("Recorded the host key of {name} in {}.", file.display()))
            }
            Err(error) => caller.warn(error.message),
        }
    }
    Ok(true)
}
