//! Starts programs for a command: another `tow` that outlives this one, `ssh`, `git`, `curl`, and a browser.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use crate::base::caller::Origin;
use crate::base::error::{Context, Error, Result};
use crate::base::paths::Paths;
use crate::base::{locked, paths};

const INSTALL_SSH: &str = "install OpenSSH's client";

/// Returns once the child has called `announce`.
pub fn detached(paths: &Paths, arguments: &[&str], log: &Path, limit: Duration) -> Result<()> {
    let program = std::env::current_exe().context("cannot find tow itself")?;
    #[expect(clippy::disallowed_methods, reason = "this module's one job")]
    let mut command = Command::new(program);
    command.args(arguments).env("TOW_HOME", &paths.home);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(paths::open_private(log)?);
    let mut child = command.spawn().context("cannot start tow in the background")?;
    let (sender, answer) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let line =
            child.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()?.ok());
        let _ = sender.send(line.and_then(|line| serde_json::from_str::<Result<()>>(&line).ok()));
        let _ = child.wait();
    });
    answer.recv_timeout(limit).ok().flatten().unwrap_or_else(|| {
        Err(Error::new(format!("`tow {}` did not start", arguments.join(" ")))
            .hint(format!("see {}", log.display())))
    })
}

/// What git prints in that directory, with a command's own variables. `None` if it is missing or fails.
pub fn git(arguments: &[&str], directory: &Path, origin: &Origin) -> Option<Vec<u8>> {
    #[expect(clippy::disallowed_methods, reason = "this module's one job")]
    let mut command = Command::new("git");
    command.args(arguments).current_dir(directory).env_clear().envs(&origin.env);
    command.output().ok().filter(|output| output.status.success()).map(|output| output.stdout)
}

/// Makes the request that `config` describes, with a command's own variables, which may name a proxy. curl's own
/// complaint is left out, since it may repeat a secret URL.
pub async fn curl(config: &str, origin: &Origin) -> Result<()> {
    #[expect(clippy::disallowed_methods, reason = "this module's one job")]
    let mut command = tokio::process::Command::new("curl");
    command.args([
        "--disable",
        "--silent",
        "--output",
        "/dev/null",
        "--write-out",
        "%{http_code}",
        "--globoff",
        "--max-time",
        "20",
        "--config",
        "-",
    ]);
    command
        .env_clear()
        .envs(&origin.env)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().context("cannot run curl")?;
    if let Some(mut input) = child.stdin.take() {
        tokio::io::AsyncWriteExt::write_all(&mut input, config.as_bytes())
            .await
            .context("cannot write to curl")?;
    }
    let output = child.wait_with_output().await.context("cannot wait for curl")?;
    match (&*String::from_utf8_lossy(&output.stdout), exit_code(output.status)) {
        (status, _) if status.starts_with('2') => Ok(()),
        (status, 0) => Err(Error::new(format!("the server answered with the status {status}"))),
        (_, code) => Err(Error::new(format!("curl failed with exit code {code}"))),
    }
}

/// Makes this process that program. Returns `Ok` only if there is none.
pub fn replace_self(program: &Path, arguments: &[&str]) -> Result<()> {
    #[expect(clippy::disallowed_methods, reason = "this module's one job")]
    match Command::new(program).args(arguments).exec() {
        cause if cause.kind() == ErrorKind::NotFound => Ok(()),
        cause => Err(cause).context(format_args!("cannot run {}", program.display())),
    }
}

/// Runs OpenSSH on this terminal, and returns its status.
pub fn ssh(arguments: &[&str]) -> Result<u8> {
    #[expect(clippy::disallowed_methods, reason = "this module's one job")]
    let status = Command::new("ssh").args(arguments).status().context("cannot run ssh");
    status.map(exit_code).map_err(|error| error.hint(INSTALL_SSH))
}

/// Like `ssh`, as one stage of a pipeline: it ends when its reader does, or when this process is told to.
///
/// By itself, ssh would drop the output for ever, since it tells only an OpenSSH server that the reader has left.
pub fn ssh_in_pipeline(arguments: &[&str]) -> Result<u8> {
    #[expect(clippy::disallowed_methods, reason = "this module's one job")]
    let child = Command::new("ssh").args(arguments).stdout(Stdio::piped()).spawn();
    let mut child = child.context("cannot run ssh").map_err(|error| error.hint(INSTALL_SSH))?;
    let running = Arc::new(Mutex::new(Some(Pid::from_raw(child.id().cast_signed()))));
    let stop = |running: Option<Pid>| running.map(|pid| kill(pid, Signal::SIGTERM));
    let (ending, own) = (SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]), running.clone());
    let _ = ending.thread_block();
    std::thread::spawn(move || {
        let signal = ending.wait().unwrap_or(Signal::SIGTERM);
        // Held to the end, or the main thread might first return the status of the stopped ssh.
        let running = locked(&own);
        stop(*running);
        std::process::exit(128 + signal as i32);
    });
    let copied = child.stdout.take().map_or(Ok(()), |output| pass_on(output, std::io::stdout()));
    if copied.is_err() {
        stop(*locked(&running));
    }
    let status = child.wait().context("cannot wait for ssh")?;
    locked(&running).take();
    match copied {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(128 + Signal::SIGPIPE as u8),
        copied => copied.context("cannot write the output").map(|()| exit_code(status)),
    }
}

/// Holds nothing back, not even half a line.
fn pass_on(mut from: impl Read, mut to: impl Write) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length]).and_then(|()| to.flush())?;
    }
    Ok(())
}

fn exit_code(status: ExitStatus) -> u8 {
    status.code().map_or(u8::MAX, |code| code as u8)
}

/// Returns whether a browser was started. With no desktop, one would take over the terminal.
pub fn browser(url: &str) -> bool {
    let set = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let usual = match cfg!(target_os = "macos") {
        true => Some("open"),
        false => (set("WSL_DISTRO_NAME").map(|_| "wslview"))
            .or(set("DISPLAY").or(set("WAYLAND_DISPLAY")).map(|_| "xdg-open")),
    };
    set("BROWSER").as_deref().or(usual).is_some_and(|program| {
        #[expect(clippy::disallowed_methods, reason = "this module's one job")]
        let mut command = Command::new(program);
        command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().is_ok()
    })
}

/// Leaves the parent's terminal and directory, and the pipes that its own caller may be waiting on.
pub fn leave_parent() {
    let _ = nix::unistd::setsid();
    let _ = std::env::set_current_dir("/");
    let open = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let inherited: Vec<i32> =
        open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in inherited.into_iter().filter(|descriptor| *descriptor > 2) {
        let _ = nix::unistd::close(descriptor);
    }
}

/// Tells the parent how the start went.
pub fn announce(outcome: &Result<()>) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string(outcome).unwrap_or_default());
}
