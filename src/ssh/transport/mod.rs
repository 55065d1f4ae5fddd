//! Gets scripts run on a login node.
//!
//! A `Connection` starts bash there. A `Shell` is such a bash, kept open to run one script after
//! another at a round trip each. A `Pool` shares one site's connections and shells.

mod access;
mod advice;
pub mod askpass;
mod dial_back;
mod kubernetes;
mod local;
mod openssh;
mod pool;
mod process;
mod shell;
mod ssh;

pub use access::Access;
use bytes::Bytes;
use futures_util::future::BoxFuture;
pub use pool::Pool;
pub use process::succeeds;
pub use shell::{Lines, Output, Shell};
use tokio::io::AsyncWrite;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::base::error::Result;

/// The only command that a login shell ever sees. It means the same to bash, tcsh, zsh and fish.
const BASH: &str = "exec bash --noprofile --norc -s";

trait Connection: Send + Sync {
    /// Starts bash. `None` means that the server allows no more sessions on this connection.
    fn start_bash(&self) -> BoxFuture<'_, Result<Option<Pipe>>>;
    /// Opens a port on the login node's loopback, if the server allows that.
    fn listen(&self) -> BoxFuture<'_, Option<(u32, dial_back::Arrivals)>> {
        Box::pin(async { None })
    }
    fn is_closed(&self) -> bool;
    /// Whether logging in took a person, so that a second connection would bother them again.
    fn needed_a_person(&self) -> bool;
}

/// A running bash. Dropping it ends the session.
///
/// Output is always drained, since one unread SSH channel stalls all the others. Each script
/// bounds how much it prints.
pub struct Pipe {
    pub stdin: Box<dyn AsyncWrite + Send + Unpin>,
    pub stdout: UnboundedReceiver<Bytes>,
    stderr: UnboundedReceiver<Bytes>,
}
