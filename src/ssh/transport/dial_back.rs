//! More shells than sshd allows sessions, without another login: each dials back through one
//! remote forward, which does not count as a session.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Pipe, process};
use crate::base::paths::random_hex;
use crate::base::{locked, timing};

const TOKEN_BYTES: usize = 32;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The connections that reach a port on the login node's loopback.
pub type Arrivals = mpsc::UnboundedReceiver<Box<dyn Duplex>>;
type Expected = Arc<Mutex<HashMap<Vec<u8>, oneshot::Sender<Box<dyn Duplex>>>>>;

pub struct DialBack {
    port: u32,
    expected: Expected,
    _greeter: AbortOnDropHandle<()>,
}

fn token() -> String {
    random_hex(TOKEN_BYTES / 2) + &random_hex(TOKEN_BYTES / 2)
}

impl DialBack {
    /// Other users of the login node can reach the port, so a caller without a token is dropped.
    pub fn new(port: u32, mut arrivals: Arrivals) -> Self {
        let expected = Expected::default();
        let waiting = expected.clone();
        let greeter = tokio::spawn(async move {
            while let Some(mut stream) = arrivals.recv().await {
                let waiting = waiting.clone();
                tokio::spawn(async move {
                    let mut token = vec![0; TOKEN_BYTES];
                    let _ = timeout(timing::CONNECT, stream.read_exact(&mut token)).await;
                    let found = locked(&waiting).remove(&token);
                    found.map(|asker| asker.send(stream).is_ok())
                });
            }
        });
        Self { port, expected, _greeter: AbortOnDropHandle::new(greeter) }
    }

    /// A script that starts a bash in the background, and that bash once it has dialled.
    pub fn invite(&self) -> (String, impl Future<Output = Option<Pipe>> + use<>) {
        let [data, errors, password] = [(); 3].map(|()| token());
        let [first, second] = [&data, &errors].map(|token| {
            let (sender, arrival) = oneshot::channel();
            let mut expected = locked(&self.expected);
            expected.retain(|_, asker| !asker.is_closed());
            expected.insert(token.clone().into(), sender);
            arrival
        });
        // The password shows that it is still we who listen there.
        let script = format!(
            "exec 3<>/dev/tcp/127.0.0.1/{port} 4<>/dev/tcp/127.0.0.1/{port} || exit\n\
             printf {data} >&3; printf {errors} >&4\n\
             {{ read -r -t 30 word && [[ $word == {password} ]] && exec bash --noprofile --norc -s; }} <&3 >&3 2>&4 3>&- 4>&- &",
            port = self.port
        );
        let arrival = async move {
            let (mut data, errors) = (first.await.ok()?, second.await.ok()?);
            data.write_all(format!("{password}\n").as_bytes()).await.ok()?;
            let (stdout, stdin) = tokio::io::split(data);
            Some(Pipe {
                stdin: Box::new(stdin),
                stdout: process::drain(stdout),
                stderr: process::drain(errors),
            })
        };
        (script, async { timeout(timing::SURVEY, arrival).await.ok().flatten() })
    }
}
