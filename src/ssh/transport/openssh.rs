//! The system's `ssh` with a master connection, for what only it can do: Kerberos, hardware
//! keys, and a master that the user already has.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use super::dial_back::Arrivals;
use super::{Access, BASH, Connection, Pipe, advice, askpass, process, ssh};
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::{shell, timing};
use crate::ssh::config::HostKeyChecking;

/// What must not follow an entry into our sessions.
const PLAIN: &str =
    "-T -x -a -oClearAllForwardings=yes -oRemoteCommand=none -oForkAfterAuthentication=no";
/// If the master is gone or full, ssh would log in again by itself.
const ONLY_THROUGH_MASTER: &str =
    "-oControlMaster=no -oProxyCommand=false -oBatchMode=yes -oPermitLocalCommand=no";
const REVOKED: &str = "REVOKED HOST KEY";
const READY: &str = "tow-ready";

pub struct Master {
    /// `ssh` and the options that lead to the master.
    ssh: Vec<String>,
    alias: String,
    origin: Arc<Origin>,
    /// `None` where the master is the user's own.
    process: Option<AbortOnDropHandle<()>>,
    lost: AtomicBool,
    needed_a_person: bool,
    directory: tempfile::TempDir,
}

pub async fn connect(access: &Access, caller: &Caller, greeted: &AtomicBool) -> Result<Master> {
    // Under /tmp, because a socket's path must be short.
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let directory =
        tempfile::Builder::new().prefix("towline-ssh-").permissions(private).tempdir_in("/tmp");
    let directory = directory.context("cannot make a directory for ssh")?;
    let path = |name: &str| directory.path().join(name).display().to_string();
    let (config, socket, questions) = (path("config"), path("master"), path("questions"));
    // ssh hands -F on to its jump hosts, which may be defined in the user's own file.
    let files = [
        access.file.as_path(),
        &caller.origin.home.join(".ssh/config"),
        Path::new("/etc/ssh/ssh_config"),
    ]
    .map(|file| format!("Include {}\n", shell::directive_value(&file.display().to_string())));
    std::fs::write(&config, "IgnoreUnknown *\n".to_string() + &files.concat())
        .context("cannot write ssh's configuration")?;
    let mut master = Master {
        ssh: ["ssh", "-F", &config].into_iter().chain(PLAIN.split(' ')).map(String::from).collect(),
        alias: access.entry.alias.clone(),
        origin: caller.origin.clone(),
        process: None,
        lost: AtomicBool::new(false),
        needed_a_person: true,
        directory,
    };
    let check = format!("{} && echo {READY}", shell::join(master.words(&["-O", "check"])));
    if process::pipe(process::shell_command(&check, &master.origin))?.expect(is_ready).await.is_ok()
    {
        return Ok(master);
    }

    master.ssh.extend(["-S".into(), socket]);
    let entry = &access.entry;
    let options = [
        format!("-oConnectTimeout={}", entry.connect_timeout.unwrap_or(timing::CONNECT).as_secs()),
        format!(
            "-oServerAliveInterval={}",
            entry.alive_interval.unwrap_or(timing::KEEPALIVE).as_secs()
        ),
        format!("-oLocalCommand=echo {READY}"),
    ];
    let mut options: Vec<&str> = options.iter().map(String::as_str).collect();
    options.extend("-N -oControlMaster=yes -oControlPersist=no -oPermitLocalCommand=yes -oNumberOfPasswordPrompts=1".split(' '));
    options.extend((!caller.at_terminal()).then_some("-oBatchMode=yes"));
    let mut command = process::tethered(&master.words(&options), &master.origin);
    command.env("SSH_ASKPASS", std::env::current_exe().context("cannot find tow itself")?);
    command
        .env("SSH_ASKPASS_REQUIRE", if caller.at_terminal() { "force" } else { "never" })
        .env(askpass::VARIABLE, &questions);
    let questions = UnixListener::bind(questions).context("cannot listen for ssh's questions")?;
    let mut pipe = process::pipe(command)?;
    master.needed_a_person = false;
    let outcome = {
        let mut ready = std::pin::pin!(pipe.expect(is_ready));
        loop {
            tokio::select! {
                outcome = &mut ready => break outcome,
                Ok((stream, _)) = questions.accept() => {
                    greeted.store(true, Ordering::Relaxed);
                    master.needed_a_person |= askpass::relay(stream, caller).await;
                }
                () = tokio::time::sleep(timing::LOGIN_STEP) => break Err("ssh: timed out".into()),
            }
        }
    };
    // Under `StrictHostKeyChecking no`, ssh only warns of a revoked key.
    let warnings: Vec<u8> = std::iter::from_fn(|| pipe.stderr.try_recv().ok()).flatten().collect();
    let warnings = String::from_utf8_lossy(&warnings).into_owned();
    let outcome = if warnings.contains(REVOKED) { Err(warnings) } else { outcome };
    outcome.map_err(|complaints| failure(access, &complaints, caller.at_terminal()))?;
    master.process = Some(pipe.keep_running());
    Ok(master)
}

fn is_ready(output: &str) -> Option<()> {
    output.contains(&format!("{READY}\n")).then_some(())
}

/// Only a failure that is clearly the network's may be retried unasked.
fn failure(access: &Access, complaints: &str, at_terminal: bool) -> Error {
    let (entry, alias) = (&access.entry, &access.entry.alias);
    let has = |signs: &[&str]| signs.iter().any(|sign| complaints.contains(sign));
    let by_hand = format!(
        "see what this says: ssh -v -F {}",
        shell::join([&access.file.display().to_string(), alias])
    );
    let host_key = |is: &str| format!("the host key of {alias} {is}");
    let asks = has(&["password", "keyboard-interactive"])
        || entry.identity_files.iter().any(|file| ssh::is_encrypted(file));
    let (message, hint) = if has(&[REVOKED]) {
        (host_key("is revoked"), advice::REVOKED.into())
    } else if has(&["IDENTIFICATION HAS CHANGED"]) {
        (host_key("has changed"), "someone may be in the middle; remove the old key only if the admins confirm the new one".into())
    } else if has(&["Host key verification"]) {
        let may_ask = entry.host_key_checking != HostKeyChecking::Strict;
        (
            host_key("is not known"),
            if may_ask { advice::in_terminal(entry) } else { advice::UNKNOWN_HOST.into() },
        )
    } else if has(&["authentication failures"]) {
        (format!("{alias} hung up before all keys were tried"), advice::TOO_MANY_KEYS.into())
    } else if has(&["Permission denied ("]) {
        match (asks, at_terminal) {
            (true, false) => (
                format!("login needed: {alias} takes a password, passphrase or code"),
                advice::in_terminal(entry),
            ),
            (true, true) => (
                format!("the login to {alias} failed"),
                format!("run `tow check {alias}` to try again"),
            ),
            _ if has(&["gssapi"]) => (
                format!("{alias} accepted no ticket or key"),
                format!("for Kerberos, run `kinit`. Otherwise {}", advice::rejected_key(entry)),
            ),
            _ => (
                format!("no key was accepted for {}@{alias}", entry.user),
                advice::rejected_key(entry),
            ),
        }
    } else if has(&["connect to host", "resolve hostname", "timed out", "exchange_identification"])
    {
        let here = has(&["host 127.", "host localhost", "host ::1"]) && has(&["refused"]);
        let error = Error::no_answer(format!("ssh cannot reach {alias}")).quoting(complaints);
        return error.hint(if here { advice::TUNNEL_DOWN.into() } else { by_hand });
    } else {
        (format!("ssh could not log in to {alias}"), by_hand)
    };
    Error::new(message).kind(Kind::Login).quoting(complaints).hint(hint)
}

impl Master {
    fn words<'a>(&'a self, options: &[&'a str]) -> Vec<&'a str> {
        self.ssh
            .iter()
            .map(String::as_str)
            .chain(options.iter().copied())
            .chain(["--", &self.alias])
            .collect()
    }
}

impl Connection for Master {
    fn start_bash(&self) -> BoxFuture<'_, Result<Option<Pipe>>> {
        Box::pin(async {
            let mut words = self.words(&ONLY_THROUGH_MASTER.split(' ').collect::<Vec<_>>());
            words.push(BASH);
            let mut pipe = process::pipe(process::shell_command(
                &format!("exec {}", shell::join(words)),
                &self.origin,
            ))?;
            let _ = pipe.stdin.write_all(format!("echo {READY}\n").as_bytes()).await;
            match tokio::time::timeout(timing::SURVEY, pipe.expect(is_ready)).await {
                Ok(Ok(())) => Ok(Some(pipe)),
                Ok(Err(complaints)) if complaints.contains("refused by peer") => Ok(None),
                outcome => {
                    self.lost.store(true, Ordering::Relaxed);
                    let complaints = outcome.ok().and_then(Result::err).unwrap_or_default();
                    Err(Error::no_answer(format!("ssh could not start bash on {}", self.alias))
                        .quoting(&complaints))
                }
            }
        })
    }

    fn listen(&self) -> BoxFuture<'_, Option<(u32, Arrivals)>> {
        Box::pin(async {
            let socket = self.directory.path().join("arrivals");
            let listener = UnixListener::bind(&socket).ok()?;
            // With no configuration, so that the entry's own forwards are not asked for too.
            let ask = format!(
                "path=$({} | sed -n 's/^controlpath //p') && ssh -F none -S \"$path\" -O forward -R {} master",
                shell::join(self.words(&["-G"])),
                shell::quote(&format!("127.0.0.1:0:{}", socket.display()))
            );
            let mut asking = process::pipe(process::shell_command(&ask, &self.origin)).ok()?;
            let port =
                asking.expect(|output| output.strip_suffix('\n')?.parse().ok()).await.ok()?;
            let (arrived, arrivals): (_, Arrivals) = tokio::sync::mpsc::unbounded_channel();
            tokio::spawn(async move {
                loop {
                    tokio::select! {
                        Ok((stream, _)) = listener.accept() => drop(arrived.send(Box::new(stream))),
                        () = arrived.closed() => return,
                    }
                }
            });
            Some((port, arrivals))
        })
    }

    fn is_closed(&self) -> bool {
        self.lost.load(Ordering::Relaxed)
            || self.process.as_ref().is_some_and(AbortOnDropHandle::is_finished)
    }

    fn needed_a_person(&self) -> bool {
        self.needed_a_person
    }
}
