//! Programs that transports run on this computer.

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use bytes::Bytes;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio_util::task::AbortOnDropHandle;

use super::Pipe;
use crate::base::caller::Origin;
use crate::base::error::{Context, Error, Result};
use crate::base::{shell, timing};

/// `text` as a shell command in the caller's surroundings, not the daemon's.
#[expect(clippy::disallowed_methods, reason = "transports start processes here")]
pub(super) fn shell_command(text: &str, origin: &Origin) -> std::process::Command {
    let mut command = std::process::Command::new("/bin/sh");
    command.args(["-c", text]).env_clear().envs(&origin.env).current_dir(&origin.home);
    command
}

/// Runs a `Match exec` command. One that hangs is ended with all that it started, and is an error:
/// to take it for false would choose another host.
pub fn succeeds(text: &str, origin: &Origin) -> Result<bool> {
    let mut command = shell_command(text, origin);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let mut child = command.spawn().context("cannot start /bin/sh")?;
    let (group, (sender, ended)) = (Pid::from_raw(child.id() as i32), std::sync::mpsc::channel());
    std::thread::spawn(move || sender.send(child.wait()));
    match crate::base::off_runtime(|| ended.recv_timeout(timing::MATCH_EXEC)) {
        Ok(status) => Ok(status.context("cannot wait for `Match exec`")?.success()),
        Err(_) => {
            let _ = killpg(group, Signal::SIGKILL);
            let limit = timing::MATCH_EXEC.as_secs();
            Err(Error::new(format!("the `Match exec` command did not end within {limit} s"))
                .hint("run it by hand to see what it waits for"))
        }
    }
}

/// A command that ends when its input closes, as it does even if the daemon is killed.
pub(super) fn tethered(words: &[&str], origin: &Origin) -> std::process::Command {
    let watch = "exec 3<&0; { read -r _ <&3; kill $$; } >/dev/null 2>&1 &";
    shell_command(&format!("{watch} exec {} </dev/null 3<&-", shell::join(words)), origin)
}

/// Starts `command`. Its input closes when the pipe is dropped.
pub(super) fn pipe(command: std::process::Command) -> Result<Pipe> {
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start /bin/sh")?;
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((stdin, stdout), stderr) =
        pipes.ok_or_else(|| Error::new("a child process has no pipes"))?;
    tokio::spawn(async move { child.wait().await });
    Ok(Pipe { stdin: Box::new(stdin), stdout: drain(stdout), stderr: drain(stderr) })
}

pub(super) fn drain(
    mut reader: impl AsyncRead + Unpin + Send + 'static,
) -> UnboundedReceiver<Bytes> {
    let (sender, chunks) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut buffer = vec![0; 64 << 10];
        loop {
            tokio::select! {
                read = reader.read(&mut buffer) => match read {
                    Ok(length @ 1..) => drop(sender.send(Bytes::copy_from_slice(&buffer[..length]))),
                    _ => return,
                },
                () = sender.closed() => return,
            }
        }
    });
    chunks
}

impl Pipe {
    /// Reads the output until `found` sees what it wants. If it ends first, gives the complaints.
    pub(super) async fn expect<T>(
        &mut self,
        found: impl Fn(&str) -> Option<T>,
    ) -> Result<T, String> {
        let mut seen = String::new();
        while let Some(chunk) = self.stdout.recv().await {
            seen += &String::from_utf8_lossy(&chunk);
            if let Some(value) = found(&seen) {
                return Ok(value);
            }
        }
        while let Ok(Some(chunk)) =
            tokio::time::timeout(timing::NOTICEABLE, self.stderr.recv()).await
        {
            seen += &String::from_utf8_lossy(&chunk);
        }
        Err(seen)
    }

    /// Keeps a helper running until the result is dropped, discarding what it prints.
    pub(super) fn keep_running(mut self) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            let _input = self.stdin;
            loop {
                tokio::select! {
                    Some(_) = self.stdout.recv() => {}
                    Some(_) = self.stderr.recv() => {}
                    else => return,
                }
            }
        }))
    }
}
