//! The daemon's half of `listen.pl`: a port or a socket on a node, whose connections become streams.

use super::{Piece, Stream};
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::quote;

const NO_PERL: &str = "command -v perl >/dev/null || { echo 'the node has no perl' >&2; exit 1; }";

#[derive(Clone, Copy)]
pub enum Address {
    /// On the loopback. 0 takes any that is free.
    Port(u16),
    /// The Unix socket `agent` in the listener's directory.
    Agent,
}

/// It listens until it is dropped.
pub struct Listener {
    /// Its directory, below the relay's `session_dir`.
    pub dir: String,
    pub port: u16,
    stream: Stream,
    unread: Vec<u8>,
}

impl Listener {
    /// `open` runs a script on a relay of the node.
    pub async fn start(address: Address, open: impl FnOnce(String) -> Stream) -> Result<Self> {
        let dir = format!("listen-{}", random_hex(8));
        let address = match address {
            Address::Port(port) => port.to_string(),
            Address::Agent => "agent".into(),
        };
        let program = quote(include_str!("listen.pl"));
        let script = format!(
            "{NO_PERL}\nunset PERL5OPT PERL_UNICODE PERLIO\nexec perl -e {program} \"$session_dir/{dir}\" {address}"
        );
        let stream = open(format!("open_script {}", quote(&script)));
        let mut listener = Self { dir, port: 0, stream, unread: Vec::new() };
        listener.port = listener.next_number().await?.try_into().unwrap_or_default();
        Ok(listener)
    }

    /// Waits for a connection, and returns the script with which a relay of the same node takes it up.
    pub async fn accept(&mut self) -> Result<String> {
        let number = self.next_number().await?;
        Ok(format!("open_accepted {}/{number}", self.dir))
    }

    async fn next_number(&mut self) -> Result<u64> {
        let mut complaints = String::new();
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                let number = String::from_utf8_lossy(&line).trim().parse();
                return number.map_err(|_| Error::new("the node's listener gave no number"));
            }
            match self.stream.output.recv().await {
                Some(Piece::Out(bytes)) => self.unread.extend(bytes),
                Some(Piece::Err(bytes)) => complaints += &String::from_utf8_lossy(&bytes),
                Some(Piece::Opened | Piece::Eof) => {}
                Some(Piece::Lost(error)) => return Err(error),
                Some(Piece::Exit(_)) | None => {
                    return Err(Error::new("cannot listen on the node").quoting(&complaints));
                }
            }
        }
    }
}
