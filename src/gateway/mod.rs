//! `ssh NAME`: an SSH server in the daemon, whose channels are streams into an allocation.
//!
//! It listens on a Unix socket that only the user can open, so it asks for no key.

mod channel;
mod server;
mod ssh_config;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use russh::keys::PrivateKey;
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;
use serde::{Deserialize, Serialize};
pub use ssh_config::{Hosts, host_name};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};

use crate::allocation::Allocations;
use crate::error::{Context, Result};
use crate::paths::{self, Paths};

/// The first line of a connection.
#[derive(Serialize, Deserialize)]
pub struct Destination {
    pub name: String,
    pub node: u32,
}

pub fn socket(paths: &Paths) -> Result<PathBuf> {
    Ok(paths.socket()?.with_file_name("ssh.sock"))
}

pub async fn serve(listener: UnixListener, key: PrivateKey, allocations: Arc<Allocations>) {
    let config = Arc::new(server::config(key));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(greet(stream, config.clone(), allocations.clone())))
            }
            Err(_) => tokio::time::sleep(crate::timing::NOTICEABLE).await,
        }
    }
}

async fn greet(
    mut stream: UnixStream,
    config: Arc<russh::server::Config>,
    allocations: Arc<Allocations>,
) -> Option<()> {
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < 1000 {
        line.push(stream.read_u8().await.ok()?);
    }
    let Destination { name, node } = serde_json::from_slice(&line).ok()?;
    let handler = server::Handler::new(allocations.named(&name).ok()?, node);
    russh::server::run_stream(config, stream, handler).await.ok()?.await.ok()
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
