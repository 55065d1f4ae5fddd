//! Proves who we are: keys first, then whatever the server asks a person.

use russh::client::{AuthResult, Handle, KeyboardInteractiveAuthResponse as Challenge};
use russh::keys::HashAlg;
use russh::keys::agent::AgentIdentity;
use russh::{MethodKind, MethodSet};

use super::Handler;
use super::keys::{Identity, Keyring};
use crate::base::caller::{Caller, Question};
use crate::base::error::{Error, Kind, Result};
use crate::base::timing;
use crate::ssh::config::Entry;
use crate::ssh::transport::advice;

/// Returns whether a person had to type something. Each method that asks is tried once.
pub async fn log_in(
    handle: &mut Handle<Handler>,
    entry: &Entry,
    caller: &Caller,
    host_trusted: bool,
) -> Result<bool> {
    let keyring = Keyring::gather(entry, caller).await;
    let mut login = Login {
        handle,
        entry,
        caller,
        keyring,
        refused: Vec::new(),
        asked: false,
        needs_terminal: false,
    };
    match login.run(host_trusted).await {
        Ok(true) => Ok(login.asked || login.keyring.needed_a_person),
        Ok(false) => Err(login.refusal()),
        Err(cause) if cause.kind == Kind::NoAnswer && login.refused.is_empty() && !login.asked => {
            Err(cause)
        }
        Err(cause) => Err(login.refusal().details([cause.message])),
    }
}

struct Login<'a> {
    handle: &'a mut Handle<Handler>,
    entry: &'a Entry,
    caller: &'a Caller,
    keyring: Keyring<'a>,
    /// What was offered and turned down.
    refused: Vec<String>,
    asked: bool,
    needs_terminal: bool,
}

async fn step<T>(attempt: impl Future<Output = Result<T, russh::Error>>) -> Result<T> {
    match tokio::time::timeout(timing::LOGIN_STEP, attempt).await {
        Ok(result) => result.map_err(|cause| {
            Error::no_answer(format!("the connection broke during login: {cause}"))
        }),
        Err(_) => Err(Error::no_answer("the server stopped answering during login")),
    }
}

impl Login<'_> {
    async fn run(&mut self, host_trusted: bool) -> Result<bool> {
        let mut keys = self.keyring.identities.clone().into_iter();
        let mut untried = vec![MethodKind::KeyboardInteractive, MethodKind::Password];
        untried.retain(|_| host_trusted);
        let mut result = step(self.handle.authenticate_none(&self.entry.user)).await?;
        loop {
            let AuthResult::Failure { remaining_methods: open, .. } = &result else {
                return Ok(true);
            };
            let usable = |method: &MethodKind| {
                open.contains(method)
                    && (untried.contains(method)
                        || (*method == MethodKind::PublicKey && keys.len() > 0))
            };
            let Some(method) =
                self.entry.methods.iter().filter_map(|name| name.parse().ok()).find(usable)
            else {
                return Ok(false);
            };
            untried.retain(|other| *other != method);
            let (what, outcome) =
                match (method, (method == MethodKind::PublicKey).then(|| keys.next()).flatten()) {
                    (_, Some(identity)) => (describe(&identity), self.offer(identity).await?),
                    _ if !self.caller.at_terminal() => {
                        self.needs_terminal = true;
                        return Ok(false);
                    }
                    (MethodKind::Password, _) => ("the password".into(), self.password().await?),
                    _ => ("what was typed".into(), self.converse(open.clone()).await?),
                };
            if let AuthResult::Failure { partial_success: false, .. } = outcome {
                self.refused.push(what);
                // After one wrong answer, asking again in another way only brings a ban nearer.
                if self.asked && method != MethodKind::PublicKey {
                    return Ok(false);
                }
            }
            result = outcome;
        }
    }

    async fn offer(&mut self, identity: Identity) -> Result<AuthResult> {
        let hash = match identity.key().is_rsa() {
            true => {
                step(self.handle.best_supported_rsa_hash()).await?.unwrap_or(Some(HashAlg::Sha512))
            }
            false => None,
        };
        self.keyring.signing_with = identity.file;
        let (user, signer) = (&self.entry.user, &mut self.keyring);
        let attempt = async {
            Ok(match identity.public {
                AgentIdentity::PublicKey { key, .. } => {
                    self.handle.authenticate_publickey_with(user, key, hash, signer).await
                }
                AgentIdentity::Certificate { certificate, .. } => {
                    self.handle.authenticate_certificate_with(user, certificate, hash, signer).await
                }
            })
        };
        step(attempt).await?
    }

    async fn password(&mut self) -> Result<AuthResult> {
        self.asked = true;
        let password =
            self.caller.ask(Question::Secret, format!("Password for {}: ", self.who())).await?;
        step(self.handle.authenticate_password(&self.entry.user, password)).await
    }

    async fn converse(&mut self, open: MethodSet) -> Result<AuthResult> {
        let mut challenge =
            step(self.handle.authenticate_keyboard_interactive_start(&self.entry.user, None))
                .await?;
        loop {
            let (name, instructions, prompts) = match challenge {
                Challenge::Success => return Ok(AuthResult::Success),
                Challenge::Failure { remaining_methods, partial_success } => {
                    let remaining_methods = if partial_success { remaining_methods } else { open };
                    return Ok(AuthResult::Failure { remaining_methods, partial_success });
                }
                Challenge::InfoRequest { name, instructions, prompts } => {
                    (name, instructions, prompts)
                }
            };
            [name, instructions]
                .iter()
                .filter(|text| !text.trim().is_empty())
                .for_each(|text| self.caller.note(text.trim_end()));
            let mut answers = Vec::new();
            for prompt in prompts {
                self.asked = true;
                let kind = if prompt.echo { Question::Text } else { Question::Secret };
                answers.push(
                    self.caller.ask(kind, format!("({}) {}", self.who(), prompt.prompt)).await?,
                );
            }
            challenge =
                step(self.handle.authenticate_keyboard_interactive_respond(answers)).await?;
        }
    }

    fn who(&self) -> String {
        format!("{}@{}", self.entry.user, self.entry.alias)
    }

    fn refusal(&self) -> Error {
        let details = self
            .refused
            .iter()
            .map(|what| format!("it refused {what}"))
            .chain(self.keyring.troubles.clone());
        let needs_terminal =
            self.needs_terminal || (self.keyring.needed_a_person && !self.caller.at_terminal());
        let error = if needs_terminal {
            Error::new(format!("login needed: {} takes a password, passphrase or code", self.who()))
                .hint(advice::in_terminal(self.entry))
        } else if self.asked {
            Error::new(format!("the login as {} failed", self.who()))
                .hint(format!("run `tow check {}` to try again", self.entry.alias))
        } else if self.refused.is_empty() {
            Error::new(format!("there is no key to log in as {}", self.who())).hint(
                "set IdentityFile in the sites file, or add a key to your agent with `ssh-add`",
            )
        } else if self.refused.len() < self.keyring.identities.len()
            && !self.keyring.needed_a_person
        {
            Error::new(format!("{} hung up before all keys were tried", self.entry.alias))
                .hint(advice::TOO_MANY_KEYS)
        } else {
            Error::new(format!("no key was accepted for {}", self.who()))
                .hint(advice::rejected_key(self.entry))
        };
        error.kind(Kind::Login).details(details)
    }
}

fn describe(identity: &Identity) -> String {
    let kind = if matches!(identity.public, AgentIdentity::Certificate { .. }) {
        "certificate"
    } else {
        "key"
    };
    let print = identity.key().fingerprint(HashAlg::Sha256);
    match &identity.file {
        Some(path) => format!("the {kind} {} ({print})", path.display()),
        None => format!("the agent's {kind} {print}"),
    }
}
