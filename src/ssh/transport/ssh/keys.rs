//! The keys to offer a server, in OpenSSH's order, and the signing with them.

use std::path::{Path, PathBuf};

use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::signature::Signer as _;
use russh::keys::ssh_encoding::Encode;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{self, HashAlg, PrivateKey, PublicKey};
use tokio::net::UnixStream;

use crate::base::caller::{Caller, Question};
use crate::base::error::{Context, Error, Result};
use crate::base::timing;
use crate::ssh::config::Entry;

const PASSPHRASE_TRIES: usize = 3;

#[derive(Clone)]
pub struct Identity {
    pub public: AgentIdentity,
    /// `None` is a key that the agent holds.
    pub file: Option<PathBuf>,
}

impl Identity {
    pub fn key(&self) -> &KeyData {
        key_of(&self.public)
    }
}

fn key_of(identity: &AgentIdentity) -> &KeyData {
    match identity {
        AgentIdentity::PublicKey { key, .. } => key.key_data(),
        AgentIdentity::Certificate { certificate, .. } => certificate.public_key(),
    }
}

pub struct Keyring<'a> {
    caller: &'a Caller,
    agent: Option<AgentClient<UnixStream>>,
    pub identities: Vec<Identity>,
    /// Why a key could not be used, for the error if none works.
    pub troubles: Vec<String>,
    /// Whether a passphrase was needed, given or not.
    pub needed_a_person: bool,
    /// The file of the key being offered.
    pub signing_with: Option<PathBuf>,
}

impl<'a> Keyring<'a> {
    pub async fn gather(entry: &Entry, caller: &'a Caller) -> Self {
        let mut ring = Self {
            caller,
            agent: None,
            identities: Vec::new(),
            troubles: Vec::new(),
            needed_a_person: false,
            signing_with: None,
        };
        let held = ring.ask_agent(entry).await;
        let mut from_files = Vec::new();
        for path in
            entry.identity_files.iter().filter(|path| entry.identities_stated || path.exists())
        {
            match ring.public_half(path).await {
                Ok(key) => {
                    from_files.push(Identity { public: key.into(), file: Some(path.clone()) })
                }
                Err(error) => ring.troubles.push(error.message),
            }
        }
        let beside_keys = entry.identity_files.iter().map(|path| with_suffix(path, "-cert.pub"));
        let certificates = entry.certificate_files.iter().cloned().chain(beside_keys);
        let certificates: Vec<_> =
            certificates.filter_map(|path| keys::load_openssh_certificate(path).ok()).collect();

        for certificate in
            certificates.iter().filter(|own| own.valid_before() < timing::now().unsigned_abs())
        {
            ring.troubles.push(format!(
                "the certificate `{}` has expired; get a new one",
                certificate.key_id()
            ));
        }

        // The agent's copy of a named key comes first: it needs no passphrase.
        let is_named =
            |identity: &Identity| from_files.iter().any(|named| named.key() == identity.key());
        let held = held.into_iter().map(|public| Identity { public, file: None });
        let (mut all, others): (Vec<_>, Vec<_>) = held.partition(is_named);
        all.extend(others.into_iter().filter(|_| !entry.identities_only));
        from_files.retain(|named| all.iter().all(|held| held.key() != named.key()));
        // A key that the entry names goes before the agent's others: servers allow few tries.
        let at = if entry.identities_stated { 0 } else { all.len() };
        all.splice(at..at, from_files);
        for identity in all {
            for certificate in certificates.iter().filter(|c| c.public_key() == identity.key()) {
                let public = AgentIdentity::Certificate {
                    certificate: certificate.clone(),
                    comment: String::new(),
                };
                ring.identities.push(Identity { public, file: identity.file.clone() });
            }
            ring.identities.push(identity);
        }
        ring
    }

    async fn ask_agent(&mut self, entry: &Entry) -> Vec<AgentIdentity> {
        let socket =
            entry.agent.clone().or(self.caller.origin.var("SSH_AUTH_SOCK").map(PathBuf::from));
        let Some(socket) = socket.filter(|socket| !socket.as_os_str().is_empty()) else {
            return Vec::new();
        };
        let listing = async {
            self.agent.insert(AgentClient::connect_uds(&socket).await?).request_identities().await
        };
        match tokio::time::timeout(timing::CONNECT, listing).await {
            Ok(Ok(identities)) => identities,
            _ => {
                self.troubles
                    .push(format!("the ssh-agent at {} does not answer", socket.display()));
                Vec::new()
            }
        }
    }

    /// Found without a passphrase wherever the format allows.
    async fn public_half(&mut self, path: &Path) -> Result<PublicKey> {
        let text = key_text(path)?;
        let plain = PrivateKey::from_openssh(&text)
            .ok()
            .or_else(|| keys::decode_secret_key(&text, None).ok());
        let found = (plain.map(|key| key.public_key().clone()))
            .or_else(|| PublicKey::from_openssh(text.trim()).ok())
            .or_else(|| keys::load_public_key(with_suffix(path, ".pub")).ok());
        match found {
            Some(key) => Ok(key),
            None => Ok(self.unlock(path).await?.public_key().clone()),
        }
    }

    async fn unlock(&mut self, path: &Path) -> Result<PrivateKey> {
        let text = key_text(path)?;
        let shown = path.display();
        match keys::decode_secret_key(&text, None) {
            Err(cause)
                if matches!(cause, keys::Error::KeyIsEncrypted) || text.contains("ENCRYPTED") => {}
            result => return result.context(format_args!("{shown} is not a private key")),
        }
        self.needed_a_person = true;
        if !self.caller.at_terminal() {
            return Err(Error::new(format!(
                "{shown} needs its passphrase; `ssh-add` lets the agent hold it"
            )));
        }
        for _ in 0..PASSPHRASE_TRIES {
            let passphrase =
                self.caller.ask(Question::Secret, format!("Passphrase for {shown}: ")).await?;
            if let Ok(key) = keys::decode_secret_key(&text, Some(&passphrase)) {
                return Ok(key);
            }
        }
        Err(Error::new(format!("the passphrase for {shown} was wrong")))
    }

    async fn sign_with_file(
        &mut self,
        path: &Path,
        hash: Option<HashAlg>,
        mut data: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let key = self.unlock(path).await?;
        let signature = match key.key_data().rsa() {
            Some(rsa) => (rsa, hash).try_sign(&data),
            None => key.try_sign(&data),
        };
        let signature =
            signature.map_err(|_| Error::new(format!("cannot sign with {}", path.display())))?;
        signature.encode_prefixed(&mut data).context("cannot encode a signature")?;
        Ok(data)
    }
}

/// Signs only once the server has said that it would take the key, so that nobody is asked for
/// the passphrase of a key that is of no use.
impl russh::Signer for Keyring<'_> {
    type Error = Error;

    async fn auth_sign(
        &mut self,
        identity: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Vec<u8>> {
        if let Some(path) = self.signing_with.clone() {
            return self.sign_with_file(&path, hash, data).await;
        }
        let agent = self.agent.as_mut().ok_or_else(|| Error::new("the ssh-agent is gone"))?;
        let held = self.identities.iter().any(|i| {
            matches!(i.public, AgentIdentity::PublicKey { .. }) && i.key() == key_of(identity)
        });
        let identity =
            if held { PublicKey::from(key_of(identity).clone()).into() } else { identity.clone() };
        agent.sign_request(&identity, hash, data).await.context("the ssh-agent would not sign")
    }
}

impl From<russh::SendError> for Error {
    fn from(_: russh::SendError) -> Self {
        Self::new("the server closed the connection")
    }
}

pub fn is_encrypted(path: &Path) -> bool {
    key_text(path).is_ok_and(|text| {
        matches!(keys::decode_secret_key(&text, None), Err(keys::Error::KeyIsEncrypted))
    })
}

fn key_text(path: &Path) -> Result<String> {
    let text = crate::base::paths::read_text(path)?;
    text.ok_or_else(|| Error::new(format!("the IdentityFile {} does not exist", path.display())))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
