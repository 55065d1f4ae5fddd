//! A port on this computer that, on Linux, only its own user can connect to.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::{TcpListener, TcpStream};

use crate::base::error::{Context, Result};
use crate::base::timing;

pub struct Loopback {
    listener: TcpListener,
    pub port: u16,
}

impl Loopback {
    /// For a forward, which unlike the dashboard has no token of its own.
    pub fn warning() -> Option<String> {
        let words = "every user of this computer can connect to a forwarded port, so give its server a token";
        (!cfg!(target_os = "linux")).then(|| words.into())
    }

    /// Port 0 takes any that is free.
    pub fn bind(port: u16) -> Result<Self> {
        let bind = || {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
            listener.set_nonblocking(true)?;
            let port = listener.local_addr()?.port();
            io::Result::Ok(Self { listener: TcpListener::from_std(listener)?, port })
        };
        bind()
            .context(format_args!("cannot listen on port {port}"))
            .map_err(|error| error.hint("name another local port, or leave it out"))
    }

    pub async fn next(&self) -> (TcpStream, SocketAddr) {
        loop {
            let Ok((socket, peer)) = self.listener.accept().await else {
                tokio::time::sleep(timing::NOTICEABLE).await;
                continue;
            };
            let port = self.port;
            let foreign = tokio::task::spawn_blocking(move || is_another_users(peer.port(), port));
            if foreign.await.is_ok_and(|foreign| !foreign) {
                let _ = socket.set_nodelay(true);
                return (socket, peer);
            }
        }
    }
}

impl axum::serve::Listener for Loopback {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        self.next().await
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

/// Linux tells who owns the other end of a loopback connection. Root may be a relay, as under WSL.
fn is_another_users(from: u16, to: u16) -> bool {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let (from, to, own) =
        (format!(":{from:04X}"), format!(":{to:04X}"), nix::unistd::geteuid().to_string());
    tables.concat().lines().any(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        // A socket that has been closed has no inode, and passes for root's.
        [_, local, remote, _, _, _, _, uid, _, inode, ..]
            if local.ends_with(&from) && remote.ends_with(&to) =>
        {
            inode == "0" || (uid != own && uid != "0")
        }
        _ => false,
    })
}
