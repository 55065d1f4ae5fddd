//! Byte streams to a process or a port on the cluster.
//!
//! A relay is a bash on a node or the login node that carries one stream at a time. It is kept
//! for the next, so that a browser's many connections do not each spend a job step.

mod backlog;
mod carry;
mod listener;

use std::sync::{Arc, Mutex};

pub use backlog::Backlog;
use bytes::{Bytes, BytesMut};
pub use listener::{Address, Listener};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::{locked, shell, timing};
use crate::site::Site;
use crate::ssh::transport::{Lines, Pipe};

pub enum Input {
    Data(Bytes),
    Eof,
    Resize { columns: u32, rows: u32 },
}

#[derive(Debug)]
pub enum Piece {
    Opened,
    Out(Bytes),
    Err(Bytes),
    /// No more `Out` follows.
    Eof,
    /// A process's last piece.
    Exit(u8),
    Lost(Error),
}

/// Dropping both halves hangs up.
pub struct Stream {
    /// Unbounded; a `Backlog` tells the sender when to slow down.
    pub input: mpsc::UnboundedSender<Input>,
    pub output: mpsc::Receiver<Piece>,
}

#[derive(Default)]
pub struct Collected {
    pub stdout: Vec<u8>,
    pub stderr: String,
    pub status: u8,
}

impl Stream {
    pub async fn opened(&mut self) -> bool {
        matches!(self.output.recv().await, Some(Piece::Opened))
    }

    /// Carries a local connection's bytes both ways, until both have ended.
    pub async fn join(self, socket: TcpStream) -> std::io::Result<()> {
        let Self { input, mut output } = self;
        let (mut reader, mut writer) = socket.into_split();
        let send = async {
            let (backlog, mut buffer) = (Backlog::default(), BytesMut::with_capacity(1 << 16));
            while reader.read_buf(&mut buffer).await? > 0 {
                let _ = input.send(Input::Data(backlog.count(buffer.split().freeze())));
                backlog.room().await;
                buffer.reserve(1 << 16);
            }
            let _ = input.send(Input::Eof);
            Ok::<_, std::io::Error>(())
        };
        let receive = async {
            loop {
                match output.recv().await {
                    Some(Piece::Out(bytes)) => writer.write_all(&bytes).await?,
                    Some(Piece::Eof) => return writer.shutdown().await,
                    Some(Piece::Lost(_)) | None => {
                        return Err(std::io::ErrorKind::ConnectionAborted.into());
                    }
                    Some(_) => {}
                }
            }
        };
        tokio::try_join!(send, receive).map(drop)
    }

    /// Pipes this process into another, and returns what that one prints.
    pub async fn pour_into(mut self, other: Self) -> Result<Collected> {
        let (backlog, mut complaints) = (Backlog::default(), String::new());
        loop {
            match self.output.recv().await {
                Some(Piece::Out(bytes)) => {
                    let _ = other.input.send(Input::Data(backlog.count(bytes)));
                    backlog.room().await;
                }
                Some(Piece::Err(bytes)) => complaints += &String::from_utf8_lossy(&bytes),
                Some(Piece::Exit(0)) => return other.collect().await,
                Some(Piece::Lost(error)) => return Err(error),
                Some(Piece::Exit(_)) | None => {
                    return Err(Error::new("cannot read the files").quoting(&complaints));
                }
                Some(Piece::Opened | Piece::Eof) => {}
            }
        }
    }

    /// All that a process prints, given no input.
    pub async fn collect(mut self) -> Result<Collected> {
        let _ = self.input.send(Input::Eof);
        let mut all = Collected::default();
        loop {
            match self.output.recv().await {
                Some(Piece::Out(bytes)) => all.stdout.extend(bytes),
                Some(Piece::Err(bytes)) => all.stderr += &String::from_utf8_lossy(&bytes),
                Some(Piece::Exit(status)) => return Ok(Collected { status, ..all }),
                Some(Piece::Lost(error)) => return Err(error),
                None => return Err(Error::no_answer("a stream from the cluster ended early")),
                Some(Piece::Opened | Piece::Eof) => {}
            }
        }
    }
}

/// Where a relay runs.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Place {
    /// srun's options; empty for the login node.
    pub step: Vec<String>,
    /// A directory on that host's own disk; empty for a temporary one.
    pub session_dir: String,
}

struct Relay {
    pipe: Pipe,
    reports: Lines,
}

struct Idle {
    site: String,
    place: Place,
    relay: Relay,
    token: Arc<()>,
}

/// The relays that carry nothing now.
#[derive(Default)]
pub struct Relays {
    idle: Mutex<Vec<Idle>>,
}

impl Relays {
    pub fn open_on_login_node(
        self: &Arc<Self>,
        site: &Arc<Site>,
        caller: &Caller,
        script: String,
    ) -> Stream {
        self.open(std::future::ready(Ok((site.clone(), caller.clone(), Place::default()))), script)
    }

    /// Returns at once. `script` opens the stream with one of `relay.sh`'s functions, once `target`
    /// has said where.
    pub fn open(
        self: &Arc<Self>,
        target: impl Future<Output = Result<(Arc<Site>, Caller, Place)>> + Send + 'static,
        script: String,
    ) -> Stream {
        let ((input, mut inputs), (pieces, output)) = (mpsc::unbounded_channel(), mpsc::channel(4));
        let relays = self.clone();
        tokio::spawn(async move {
            let carried = async {
                let (site, caller, place) = target.await?;
                let mut relay = relays.take(&site, &caller, &place).await?;
                carry::carry(&mut relay, &script, &mut inputs, &pieces).await?;
                Ok((site, place, relay))
            };
            match carried.await {
                Ok((site, place, relay)) => {
                    drop((inputs, pieces));
                    relays.keep(&site, place, relay).await;
                }
                Err(error) => drop(pieces.send(Piece::Lost(error)).await),
            }
        });
        Stream { input, output }
    }

    async fn take(&self, site: &Site, caller: &Caller, place: &Place) -> Result<Relay> {
        {
            let mut idle = locked(&self.idle);
            idle.retain(|own| !own.relay.pipe.stdout.is_closed());
            if let Some(index) =
                idle.iter().rposition(|own| own.site == site.name && own.place == *place)
            {
                return Ok(idle.remove(index).relay);
            }
        }
        let silence = timing::link_silence().as_secs();
        let code =
            format!("{}relay {} {silence}", include_str!("relay.sh"), quote(&place.session_dir));
        let srun = match place.step.is_empty() {
            true => String::new(),
            false => format!(
                "srun --overlap --mpi=none --nodes=1 --ntasks=1 --ntasks-per-node=1 --unbuffered --quiet --chdir=/ --job-name=tow-relay {}",
                shell::join(&place.step)
            ),
        };
        let mut pipe =
            site.pool.start(caller, &format!("exec {srun} bash -c {}", quote(&code))).await?;
        Ok(Relay { reports: pipe.take_lines(), pipe })
    }

    async fn keep(&self, site: &Site, place: Place, relay: Relay) {
        let token = Arc::new(());
        locked(&self.idle).push(Idle {
            site: site.name.clone(),
            place,
            relay,
            token: token.clone(),
        });
        let _ = tokio::time::timeout(timing::IDLE_RELAY, site.pool.crowded.notified()).await;
        locked(&self.idle).retain(|own| !Arc::ptr_eq(&own.token, &token));
    }
}
