//! `ssh NAME`: an SSH server in the daemon, whose channels are streams into an allocation. A
//! connection that shows a ticket gets that one session instead, in a job or on a login node.
//!
//! It listens on a Unix socket that only the user can open, so it asks for no key.

mod channel;
mod reverse;
mod server;

use std::path::PathBuf;
use std::sync::Arc;

use russh::keys::PrivateKey;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};

use crate::base::error::Result;
use crate::base::paths::Paths;
use crate::work::allocation::Allocations;
use crate::work::inside::Inside;

/// The first line of a connection.
#[derive(Serialize, Deserialize)]
pub struct Destination {
    /// An allocation's name, or a ticket.
    pub name: String,
    pub node: u32,
}

pub fn socket(paths: &Paths) -> Result<PathBuf> {
    Ok(paths.socket()?.with_file_name("ssh.sock"))
}

pub async fn serve(
    listener: UnixListener,
    key: PrivateKey,
    allocations: Arc<Allocations>,
    inside: Arc<Inside>,
) {
    let config = Arc::new(server::config(key));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve_connection(
                stream,
                config.clone(),
                allocations.clone(),
                inside.clone(),
            ))),
            Err(_) => tokio::time::sleep(crate::base::timing::NOTICEABLE).await,
        }
    }
}

async fn serve_connection(
    mut stream: UnixStream,
    config: Arc<russh::server::Config>,
    allocations: Arc<Allocations>,
    inside: Arc<Inside>,
) -> Option<()> {
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < 1000 {
        line.push(stream.read_u8().await.ok()?);
    }
    let Destination { name, node } = serde_json::from_slice(&line).ok()?;
    let handler = match inside.take_ticket(&name) {
        Some(ticket) => server::Handler::for_ticket(ticket),
        None => server::Handler::for_node(allocations.named(&name).ok()?, node),
    };
    russh::server::run_stream(config, stream, handler).await.ok()?.await.ok()
}
