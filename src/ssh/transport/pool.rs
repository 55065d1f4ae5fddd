//! One site's connections and idle shells.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore, mpsc};

use super::dial_back::DialBack;
use super::{Access, Connection, Output, Pipe, Shell};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::{locked, timing};

/// Short scripts that run on a login node at once. More wait their turn.
const CALLS_AT_ONCE: usize = 4;
const IDLE_SHELLS: usize = 2;
const MAX_CONNECTIONS: usize = 16;

pub struct Pool {
    pub access: Access,
    /// Asks the holders of long-lived shells to give them up.
    pub crowded: Notify,
    /// Run once in each new shell.
    prelude: String,
    /// Held during a login, so that ten commands make one attempt.
    logins: tokio::sync::Mutex<Logins>,
    idle: Mutex<Vec<Shell>>,
    /// The shell of `prepare_fresh`, with when it started. Held while it starts.
    fresh: tokio::sync::Mutex<Option<(Instant, Shell)>>,
    calls: Semaphore,
    greeted: AtomicBool,
}

#[derive(Default)]
struct Logins {
    open: Vec<Arc<dyn Connection>>,
    failure: Option<Failure>,
    /// Tried once for each login that took a person.
    dial_back: Option<Option<Arc<DialBack>>>,
}

struct Failure {
    at: Instant,
    error: Error,
    had_terminal: bool,
}

impl Pool {
    pub fn new(access: Access, prelude: String) -> Self {
        Self {
            access,
            crowded: Notify::new(),
            prelude,
            logins: Default::default(),
            idle: Mutex::default(),
            fresh: Default::default(),
            calls: Semaphore::new(CALLS_AT_ONCE),
            greeted: AtomicBool::new(false),
        }
    }

    /// Whether the server answered the latest attempt to reach it.
    pub fn has_greeted(&self) -> bool {
        self.greeted.load(Ordering::Relaxed)
    }

    /// Runs a script that is safe to repeat: a kept shell may turn out to have died.
    pub async fn run(&self, caller: &Caller, script: &str, limit: Duration) -> Result<Output> {
        let _turn = self.calls.acquire().await;
        while let Some(mut shell) = self.kept() {
            match shell.call(script, limit).await {
                Err(_) if shell.is_closed() => {}
                result => return self.keep(shell, result),
            }
        }
        self.run_once(caller, script, limit).await
    }

    /// Runs a script at most once.
    pub async fn run_once(&self, caller: &Caller, script: &str, limit: Duration) -> Result<Output> {
        let mut shell = self.take(caller).await?;
        let result = shell.call(script, limit).await;
        self.keep(shell, result)
    }

    /// Starts the shell for the next `run_fresh`, while other work goes on. It never logs in first.
    pub async fn prepare_fresh(&self, caller: &Caller) {
        let mut fresh = self.fresh.lock().await;
        *fresh = None;
        let is_logged_in =
            self.logins.try_lock().is_ok_and(|own| own.open.iter().any(|c| !c.is_closed()));
        if is_logged_in && let Ok(Some(mut shell)) = self.new_shell(caller).await {
            let started_at = Instant::now();
            *fresh = shell.call(":", timing::CALL).await.ok().map(|_| (started_at, shell));
        }
    }

    /// Like `run_once`, in a shell that has just read the user's start-up files.
    pub async fn run_fresh(
        &self,
        caller: &Caller,
        script: &str,
        limit: Duration,
    ) -> Result<Output> {
        let ready = self.fresh.lock().await.take();
        let ready =
            ready.filter(|(at, shell)| at.elapsed() < timing::FRESH_PROFILE && !shell.is_closed());
        let ready = ready.map(|(_, shell)| shell);
        let shell = if ready.is_some() { ready } else { self.new_shell(caller).await? };
        let Some(mut shell) = shell else {
            locked(&self.idle).clear();
            return self.run_once(caller, script, limit).await;
        };
        let result = shell.call(script, limit).await;
        self.keep(shell, result)
    }

    pub async fn feed(
        &self,
        caller: &Caller,
        script: &str,
        input: mpsc::Receiver<Bytes>,
    ) -> Result<Output> {
        let mut shell = self.take(caller).await?;
        let result = shell.feed(script, input, timing::TRANSFER).await;
        self.keep(shell, result)
    }

    /// The same, for input that is all at hand.
    pub async fn feed_bytes(
        &self,
        caller: &Caller,
        script: &str,
        bytes: Vec<u8>,
    ) -> Result<Output> {
        let (sender, input) = mpsc::channel(1);
        if !bytes.is_empty() {
            let _ = sender.try_send(Bytes::from(bytes));
        }
        drop(sender);
        self.feed(caller, script, input).await
    }

    /// Starts a lasting program that speaks for itself. Where another login would bother someone,
    /// it leaves the few sessions to others.
    pub async fn start(&self, caller: &Caller, script: &str) -> Result<Pipe> {
        if let Some(dial_back) = self.dial_back(caller).await? {
            let (dial, arrival) = dial_back.invite();
            let dialled = async {
                self.run(caller, &dial, timing::CALL)
                    .await
                    .ok()
                    .filter(|output| output.status == 0)
                    .ok_or(())
            };
            if let Ok((_, pipe)) = tokio::try_join!(dialled, async { arrival.await.ok_or(()) }) {
                return Ok(Shell::new(pipe, &self.access.entry.alias).hand_over(script).await);
            }
        }
        Ok(self.take(caller).await?.hand_over(script).await)
    }

    async fn dial_back(&self, caller: &Caller) -> Result<Option<Arc<DialBack>>> {
        self.connect(caller).await?;
        let mut logins = self.logins.lock().await;
        let Some(precious) = logins.open.iter().find(|open| open.needed_a_person()).cloned() else {
            return Ok(None);
        };
        if logins.dial_back.is_none() {
            let port = tokio::time::timeout(timing::SURVEY, precious.listen()).await.ok().flatten();
            logins.dial_back =
                Some(port.map(|(port, arrivals)| Arc::new(DialBack::new(port, arrivals))));
        }
        Ok(logins.dial_back.clone().flatten())
    }

    /// A shell that is the caller's to keep.
    pub async fn take(&self, caller: &Caller) -> Result<Shell> {
        let (asked_at, alias) = (Instant::now(), &self.access.entry.alias);
        while asked_at.elapsed() < timing::CALL {
            if let Some(shell) = self.kept() {
                return Ok(shell);
            }
            if let Some(shell) = self.new_shell(caller).await? {
                return Ok(shell);
            }
            if let Some((_, shell)) = self.fresh.try_lock().ok().and_then(|mut own| own.take()) {
                return Ok(shell);
            }
            // A short script may end first, and sshd frees a slot a moment after it is closed.
            tokio::time::sleep(timing::slurm_poll(asked_at.elapsed())).await;
            if locked(&self.idle).is_empty() {
                self.crowded.notify_waiters();
            }
        }
        Err(Error::no_answer(format!("{alias} allows no more SSH sessions")).hint(
            "try again when other commands have finished, or ask the admins to raise MaxSessions",
        ))
    }

    /// Logs in now, while there is a caller who can be asked things.
    pub async fn connect(&self, caller: &Caller) -> Result<()> {
        let asked_at = Instant::now();
        let mut logins = self.logins.lock().await;
        logins.open.retain(|connection| !connection.is_closed());
        if logins.open.is_empty() {
            self.log_in(&mut logins, caller, asked_at).await?;
        }
        Ok(())
    }

    fn kept(&self) -> Option<Shell> {
        let mut idle = locked(&self.idle);
        idle.retain(|shell| !shell.is_closed());
        idle.pop()
    }

    fn keep(&self, shell: Shell, result: Result<Output>) -> Result<Output> {
        let mut idle = locked(&self.idle);
        idle.extend(result.is_ok().then_some(shell));
        if idle.len() > IDLE_SHELLS {
            idle.remove(0);
        }
        result
    }

    async fn new_shell(&self, caller: &Caller) -> Result<Option<Shell>> {
        Ok(self.start_bash(caller).await?.map(|pipe| {
            let mut shell = Shell::new(pipe, &self.access.entry.alias);
            shell.prepare(&self.prelude);
            shell
        }))
    }

    /// `None` if every session is taken, and another login would bother someone.
    async fn start_bash(&self, caller: &Caller) -> Result<Option<Pipe>> {
        let asked_at = Instant::now();
        let mut logins = self.logins.lock().await;
        for connection in logins.open.clone() {
            match connection.start_bash().await {
                Ok(Some(pipe)) => return Ok(Some(pipe)),
                Ok(None) => {}
                Err(_) => logins.open.retain(|other| !Arc::ptr_eq(other, &connection)),
            }
        }
        if logins.open.len() >= MAX_CONNECTIONS || logins.open.iter().any(|c| c.needed_a_person()) {
            return Ok(None);
        }
        self.log_in(&mut logins, caller, asked_at).await?.start_bash().await
    }

    async fn log_in(
        &self,
        logins: &mut Logins,
        caller: &Caller,
        asked_at: Instant,
    ) -> Result<Arc<dyn Connection>> {
        if let Some(failure) = &logins.failure {
            let refused = failure.error.kind == Kind::Login;
            let can_do_better = refused && caller.at_terminal() && !failure.had_terminal;
            if (refused && caller.is_background()) || (failure.at > asked_at && !can_do_better) {
                return Err(failure.error.clone());
            }
        }
        self.greeted.store(!logins.open.is_empty(), Ordering::Relaxed);
        let result = self.access.connect(caller, &self.greeted).await;
        logins.failure = result.as_ref().err().map(|error| {
            tracing::warn!(site = self.access.entry.alias, "login failed: {}", error.message);
            Failure { at: Instant::now(), error: error.clone(), had_terminal: caller.at_terminal() }
        });
        let connection = result?;
        tracing::info!(site = self.access.entry.alias, "logged in");
        logins.dial_back = None;
        logins.open.push(connection.clone());
        Ok(connection)
    }
}
