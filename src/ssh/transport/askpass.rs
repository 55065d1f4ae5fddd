//! Carries the questions of the system's ssh to the user. ssh runs `tow` itself as its
//! SSH_ASKPASS, which asks the daemon through a private socket.

use std::io::{Read, Write};
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::base::caller::{Caller, Question};

/// Names the socket, and tells `tow` that it is being run by ssh.
pub const VARIABLE: &str = "TOW_ASKPASS";

/// ssh's side: the answer to `prompt`, if one is given.
pub fn ask(socket: &Path, prompt: &str) -> Option<String> {
    let mut stream = std::os::unix::net::UnixStream::connect(socket).ok()?;
    let kind = std::env::var("SSH_ASKPASS_PROMPT").unwrap_or_default();
    write!(stream, "{kind}\n{prompt}")
        .and_then(|()| stream.shutdown(std::net::Shutdown::Write))
        .ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    Some(answer).filter(|answer| answer.ends_with('\n'))
}

/// The daemon's side. Returns whether the question was one that each login would ask.
pub(super) async fn relay(mut stream: UnixStream, caller: &Caller) -> bool {
    let mut request = String::new();
    let _ = stream.read_to_string(&mut request).await;
    let (kind, prompt) = request.split_once('\n').unwrap_or_default();
    let host_key = prompt.contains("(yes/no");
    let answer = match kind {
        // Such as "touch your security key".
        "none" => {
            caller.note(prompt);
            Ok(String::new())
        }
        _ if host_key => caller
            .agrees(Question::Trust, prompt.trim_end())
            .await
            .map(|yes| if yes { "yes" } else { "no" }.into()),
        _ => caller.ask(Question::Secret, prompt).await,
    };
    if let Ok(answer) = answer {
        let _ = stream.write_all(format!("{answer}\n").as_bytes()).await;
    }
    !host_key
}
