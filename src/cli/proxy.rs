//! `ssh-proxy`: ssh's ProxyCommand, which joins its input and output to the daemon's gateway.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::Context;
use crate::api;
use crate::base::error::{Context as _, Result};
use crate::base::paths::Paths;
use crate::daemon::gateway;
use crate::ssh::hosts::TICKET_PREFIX;

#[derive(clap::Args)]
pub struct Args {
    home: PathBuf,
    name: String,
    node: u32,
    host: String,
}

pub fn run(Args { home, name, node, host }: Args) -> Result<u8> {
    let mut context = Context::new(Paths { home })?;
    if !name.starts_with(TICKET_PREFIX) {
        context.call(api::Connect { name: name.clone(), host })?;
    }
    let failed = "cannot reach the daemon's gateway";
    let mut socket =
        UnixStream::connect(gateway::socket(&context.client.paths)?).context(failed)?;
    let header = serde_json::to_string(&gateway::Destination { name, node }).context(failed)?;
    writeln!(socket, "{header}").context(failed)?;
    let mut sender = socket.try_clone().context(failed)?;
    std::thread::spawn(move || {
        copy(std::io::stdin().lock(), &mut sender);
        sender.shutdown(std::net::Shutdown::Both)
    });
    copy(socket, std::io::stdout().lock());
    Ok(0)
}

fn copy(mut from: impl Read, mut to: impl Write) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if to.write_all(&buffer[..length]).and_then(|()| to.flush()).is_err() {
            return;
        }
    }
}
