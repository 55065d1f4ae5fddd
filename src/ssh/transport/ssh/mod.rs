//! SSH through russh.

mod dial;
mod host_key;
mod keys;
mod known_hosts;
mod login;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use russh::client::{self, Handle};
use russh::keys::PublicKeyOrCertificate;
use russh::{ChannelMsg, Preferred};
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::host_key::Shown;
pub use self::keys::is_encrypted;
use self::known_hosts::KnownHosts;
use super::dial_back::{Arrivals, Duplex};
use super::{BASH, Connection, Pipe};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::ssh::config::{Entry, Route};

/// Large enough to fill a fast line at 50 ms of delay.
const WINDOW: u32 = 16 << 20;

pub struct Session {
    handle: Handle<Handler>,
    needed_a_person: bool,
    arrivals: std::sync::Mutex<Option<Arrivals>>,
    /// What carries this session, and must live as long.
    _carrier: dial::Carrier,
}

/// Notes the host's key, which is judged after the handshake and before anything else is sent.
pub struct Handler {
    seen: Arc<OnceLock<Shown>>,
    arrived: mpsc::UnboundedSender<Box<dyn Duplex>>,
}

impl client::Handler for Handler {
    type Error = russh::Error;

    async fn check_server_key(
        &mut self,
        key: &PublicKeyOrCertificate,
    ) -> Result<bool, russh::Error> {
        let shown = match key {
            PublicKeyOrCertificate::PublicKey { key, .. } => {
                Shown { key: key.key_data().clone(), certificate: None }
            }
            PublicKeyOrCertificate::Certificate(own) => {
                Shown { key: own.public_key().clone(), certificate: Some(own.clone()) }
            }
        };
        let key = shown.key.clone();
        Ok(self.seen.get_or_init(|| shown).key == key)
    }

    async fn server_channel_open_forwarded_tcpip(
        &mut self,
        channel: russh::Channel<client::Msg>,
        _: &str,
        _: u32,
        _: &str,
        _: u32,
        reply: client::ChannelOpenHandle,
        _: &mut client::Session,
    ) -> Result<(), russh::Error> {
        reply.accept().await;
        let _ = self.arrived.send(Box::new(channel.into_stream()));
        Ok(())
    }
}

/// Logs in to `entry`, through its jump hosts. Sets `greeted` once a server has answered.
pub fn connect<'a>(
    entry: &'a Entry,
    caller: &'a Caller,
    greeted: &'a AtomicBool,
) -> BoxFuture<'a, Result<Session>> {
    Box::pin(async move {
        let jump = match &entry.route {
            Route::Jump(jump) => Some(connect(jump, caller, greeted).await?),
            Route::Direct | Route::Command(_) | Route::Kubernetes(_) => None,
        };
        let jump_needed_a_person = jump.as_ref().is_some_and(|jump| jump.needed_a_person);
        let known = KnownHosts::load(entry);
        let seen = Arc::new(OnceLock::new());
        let limit = entry.connect_timeout.unwrap_or(timing::CONNECT);
        let (stream, mut carrier) =
            timeout(limit, dial::dial(entry, jump, caller)).await.map_err(|_| {
                dial::unreachable(entry, &format!("no answer within {} s", limit.as_secs()))
            })??;
        let (arrived, arrivals) = mpsc::unbounded_channel();
        let handshake = client::connect_stream(
            config(entry, &known),
            stream,
            Handler { seen: seen.clone(), arrived },
        );
        let mut handle = match timeout(limit, handshake).await {
            Ok(Ok(handle)) => handle,
            Ok(Err(cause)) => {
                return Err(dial::no_handshake(entry, Some(cause), &mut carrier).await);
            }
            Err(_) => return Err(dial::no_handshake(entry, None, &mut carrier).await),
        };
        greeted.store(true, Ordering::Relaxed);
        let key = seen.get().ok_or_else(|| dial::unreachable(entry, "it showed no host key"))?;
        let trusted = host_key::judge(entry, &known, key, caller).await?;
        let asked = login::log_in(&mut handle, entry, caller, trusted).await?;
        Ok(Session {
            handle,
            needed_a_person: asked || jump_needed_a_person,
            arrivals: Some(arrivals).into(),
            _carrier: carrier,
        })
    })
}

fn config(entry: &Entry, known: &KnownHosts) -> Arc<client::Config> {
    let mut algorithms = Preferred::default().key.into_owned();
    // Asking for a kind of key that we know keeps a host with several from looking new.
    algorithms.sort_by_key(|algorithm| !known.has_kind(algorithm));
    let certificates = if known.has_authority() { algorithms.clone() } else { Vec::new() };
    Arc::new(client::Config {
        preferred: Preferred {
            key: algorithms.into(),
            host_key_certificates: certificates.into(),
            ..Preferred::default()
        },
        window_size: WINDOW,
        keepalive_interval: Some(entry.alive_interval.unwrap_or(timing::KEEPALIVE)),
        keepalive_max: entry.alive_count.unwrap_or(timing::KEEPALIVES_MISSED),
        ..Default::default()
    })
}

impl Connection for Session {
    fn start_bash(&self) -> BoxFuture<'_, Result<Option<Pipe>>> {
        Box::pin(async {
            let lost = |cause: russh::Error| {
                Error::no_answer(format!("the SSH connection was lost: {cause}"))
            };
            let channel = match timeout(timing::SURVEY, self.handle.channel_open_session()).await {
                Ok(Err(russh::Error::ChannelOpenFailure(_))) => return Ok(None),
                Ok(opened) => opened.map_err(lost)?,
                Err(_) => return Err(lost(russh::Error::ConnectionTimeout)),
            };
            channel.exec(false, BASH).await.map_err(lost)?;
            let (mut reader, writer) = channel.split();
            let stdin = Box::new(Box::pin(writer.make_writer()));
            let ((to_stdout, stdout), (to_stderr, stderr)) =
                (mpsc::unbounded_channel(), mpsc::unbounded_channel());
            tokio::spawn(async move {
                loop {
                    tokio::select! {
                        message = reader.wait() => match message {
                            Some(ChannelMsg::Data { data }) => drop(to_stdout.send(data)),
                            Some(ChannelMsg::ExtendedData { data, .. }) => drop(to_stderr.send(data)),
                            Some(ChannelMsg::Close) | None => return,
                            Some(_) => {}
                        },
                        () = to_stdout.closed() => break,
                    }
                }
                // A channel that is only dropped keeps its slot on the server.
                drop(reader);
                let _ = writer.eof().await;
                let _ = writer.close().await;
            });
            Ok(Some(Pipe { stdin, stdout, stderr }))
        })
    }

    fn listen(&self) -> BoxFuture<'_, Option<(u32, Arrivals)>> {
        Box::pin(async {
            let port = self.handle.tcpip_forward("127.0.0.1", 0).await.ok()?;
            Some((port, crate::base::locked(&self.arrivals).take()?))
        })
    }

    fn is_closed(&self) -> bool {
        self.handle.is_closed()
    }

    fn needed_a_person(&self) -> bool {
        self.needed_a_person
    }
}
