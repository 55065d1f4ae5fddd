//! Opens the byte stream that SSH runs over: TCP, a jump host's channel, or a ProxyCommand.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::Session;
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::ssh::config::{Entry, Route};
use crate::ssh::transport::{advice, kubernetes, process};

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

#[derive(Default)]
pub struct Carrier {
    _jump: Option<Box<Session>>,
    _forward: Option<AbortOnDropHandle<()>>,
    /// A ProxyCommand, and the task that gathers its complaints.
    proxy: Option<(Child, JoinHandle<String>)>,
}

pub async fn dial(
    entry: &Entry,
    jump: Option<Session>,
    caller: &Caller,
) -> Result<(Box<dyn Stream>, Carrier)> {
    if let Some(jump) = jump {
        let channel = jump.handle.channel_open_direct_tcpip(
            &entry.hostname,
            entry.port.into(),
            "127.0.0.1",
            0,
        );
        let channel = channel.await.map_err(|cause| {
            unreachable(entry, &format!("its jump host could not connect to it ({cause})"))
                .hint("check HostName and Port as seen from the jump host, and that it allows TCP forwarding")
        })?;
        return Ok((
            Box::new(channel.into_stream()),
            Carrier { _jump: Some(Box::new(jump)), ..Carrier::default() },
        ));
    }
    if let Route::Command(text) = &entry.route {
        return proxy(text, caller);
    }
    let (mut address, mut carrier) = ((entry.hostname.as_str(), entry.port), Carrier::default());
    if let Route::Kubernetes(cluster) = &entry.route {
        let (port, forward) = kubernetes::forward(cluster, entry.port, &caller.origin).await?;
        (address, carrier._forward) = (("127.0.0.1", port), Some(forward));
    }
    let addresses = tokio::net::lookup_host(address).await;
    let addresses: Vec<_> = addresses
        .map_err(|_| {
            unreachable(entry, "that name is not known")
                .hint("check HostName, and your network or VPN")
        })?
        .collect();
    let stream = TcpStream::connect(&addresses[..]).await.map_err(|cause| {
        let here = addresses.iter().all(|address| address.ip().is_loopback());
        match cause.kind() {
            ErrorKind::ConnectionRefused if here => {
                unreachable(entry, "connection refused").hint(advice::TUNNEL_DOWN)
            }
            ErrorKind::ConnectionRefused => unreachable(entry, "connection refused")
                .hint("check Port; if it is right, sshd is not running there"),
            _ => unreachable(entry, &cause.to_string()),
        }
    })?;
    // Without this, each call waits 40 ms for a delayed acknowledgement.
    let _ = stream.set_nodelay(true);
    Ok((Box::new(stream), carrier))
}

fn proxy(text: &str, caller: &Caller) -> Result<(Box<dyn Stream>, Carrier)> {
    let mut command =
        Command::from(process::shell_command(&format!("exec {text}"), &caller.origin));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().context("cannot start the ProxyCommand")?;
    let pipes = child.stdout.take().zip(child.stdin.take()).zip(child.stderr.take());
    let ((stdout, stdin), mut stderr) =
        pipes.ok_or_else(|| Error::new("the ProxyCommand has no pipes"))?;
    let complaints = tokio::spawn(async move {
        let mut words = Vec::new();
        let _ = (&mut stderr).take(2000).read_to_end(&mut words).await;
        let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
        String::from_utf8_lossy(&words).into_owned()
    });
    Ok((
        Box::new(tokio::io::join(stdout, stdin)),
        Carrier { proxy: Some((child, complaints)), ..Carrier::default() },
    ))
}

pub fn unreachable(entry: &Entry, cause: &str) -> Error {
    Error::no_answer(format!("cannot reach {} port {}: {cause}", entry.hostname, entry.port))
        .hint("check HostName and Port in the sites file, and your network or VPN")
}

/// Why SSH did not start on an open stream. No `cause` means that time ran out.
pub async fn no_handshake(
    entry: &Entry,
    cause: Option<russh::Error>,
    carrier: &mut Carrier,
) -> Error {
    if let Some((mut child, complaints)) = carrier.proxy.take() {
        let _ = child.start_kill();
        let words = tokio::time::timeout(Duration::from_secs(1), complaints).await;
        return unreachable(entry, "its ProxyCommand did not lead to an SSH server")
            .quoting(&words.ok().and_then(Result::ok).unwrap_or_default())
            .hint("run the ProxyCommand by hand: it must print a line that starts with SSH-2.0");
    }
    match cause {
        None => unreachable(entry, "it accepts the connection and then says nothing")
            .hint("the login node or a tunnel to it hangs; restart the tunnel, or tell the site's admins"),
        Some(cause) => unreachable(entry, &format!("SSH did not start ({cause})"))
            .hint("check that Port is an SSH server's; a site may also turn away an address after failed logins"),
    }
}
