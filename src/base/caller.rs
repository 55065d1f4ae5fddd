//! The command that the daemon is working for: where it runs, and how to speak to its user.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::base::error::{Error, Result};
use crate::base::locked;

/// Log chunks that may wait for a slow reader, which bounds the daemon's memory.
const LOG_CHUNKS_IN_FLIGHT: usize = 2;

/// A command's surroundings. It may hold secrets, so it is never stored or logged.
#[derive(Clone, Default)]
pub struct Origin {
    pub cwd: PathBuf,
    pub home: PathBuf,
    pub env: HashMap<String, String>,
    pub prompts: Prompts,
}

/// What may be asked back.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Prompts {
    /// Someone is there to judge a host key or type a password.
    pub terminal: bool,
    /// Something costly waits for a yes.
    pub confirm: bool,
}

impl Origin {
    pub fn of_this_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self {
            cwd: std::env::current_dir().unwrap_or_default(),
            home: std::env::home_dir().unwrap_or_default(),
            env: std::env::vars_os().filter_map(text).collect(),
            prompts: Prompts::default(),
        }
    }

    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn sites_file(&self) -> PathBuf {
        self.resolve(self.var("TOW_SLURM_CONFIG").unwrap_or("~/.slurm/config"))
    }

    /// A path as its user meant it.
    pub fn resolve(&self, path: &str) -> PathBuf {
        match Path::new(path).strip_prefix("~") {
            Ok(below) => self.home.join(below),
            Err(_) => self.cwd.join(path),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Note(String),
    Warning(String),
    /// What is being waited for. It replaces the last one; empty ends the wait.
    Waiting(String),
    Progress {
        label: String,
        done: u64,
        total: u64,
    },
    Question {
        id: String,
        text: String,
        kind: Question,
    },
    /// Bytes of a job's output, in base64.
    Log(String),
    /// Output for a caller that has terminals. It stays in the daemon.
    #[serde(skip)]
    Piece(Piece),
    /// A launch's name and job, once it needs no client any more.
    Submitted(serde_json::Value),
    /// One site's check, which is ready before the others.
    Report(serde_json::Value),
    /// The last event of a success. It is kept as text, which takes a tenth of the memory of a tree.
    Result(Box<serde_json::value::RawValue>),
    /// The last of a failure.
    Error(Error),
}

/// Part of one rank's output, as it was written.
#[derive(Debug, Default)]
pub struct Piece {
    /// The directory of the job's logs.
    pub dir: String,
    pub rank: u32,
    pub title: String,
    /// Reading began after the log's start.
    pub starts_late: bool,
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Enter means yes.
    Proceed,
    /// Only a typed yes means yes.
    Trust,
    Text,
    Secret,
}

/// The questions that wait for an answer, by id.
pub type Questions = Arc<Mutex<HashMap<String, oneshot::Sender<String>>>>;
pub type Events = mpsc::UnboundedReceiver<(Event, Option<OwnedSemaphorePermit>)>;

#[derive(Clone)]
pub struct Caller {
    pub origin: Arc<Origin>,
    line: Option<Line>,
    /// Its work goes on when the command has gone.
    lasting: bool,
    /// It asks by the clock, so it repeats no refused login.
    unattended: bool,
}

#[derive(Clone)]
struct Line {
    events: mpsc::UnboundedSender<(Event, Option<OwnedSemaphorePermit>)>,
    log_credit: Arc<Semaphore>,
    questions: Questions,
    /// It takes each rank's output apart, as `Piece`s.
    has_terminals: bool,
}

impl Caller {
    pub fn attached(origin: Origin, questions: Questions) -> (Self, Events) {
        let (events, receiver) = mpsc::unbounded_channel();
        let line = Line {
            events,
            log_credit: Arc::new(Semaphore::new(LOG_CHUNKS_IN_FLIGHT)),
            questions,
            has_terminals: false,
        };
        (
            Self { origin: Arc::new(origin), line: Some(line), lasting: false, unattended: false },
            receiver,
        )
    }

    /// A page that refreshes itself, with the surroundings of the command that opened it.
    pub fn unattended(origin: Arc<Origin>) -> (Self, Events) {
        let (caller, events) = Self::attached(Origin::default(), Questions::default());
        (Self { origin, unattended: true, ..caller }, events)
    }

    /// Such a page's log, with a terminal for each rank.
    pub fn with_terminals(origin: Arc<Origin>) -> (Self, Events) {
        let (mut caller, events) = Self::unattended(origin);
        caller.line.iter_mut().for_each(|line| line.has_terminals = true);
        (caller, events)
    }

    pub fn has_terminals(&self) -> bool {
        self.line.as_ref().is_some_and(|line| line.has_terminals)
    }

    /// The daemon on its own, with the surroundings of some earlier command.
    pub fn background(origin: Arc<Origin>) -> Self {
        Self { origin, line: None, lasting: true, unattended: true }
    }

    /// Speaks to the command for as long as that is there, and then works on alone.
    pub fn lasting(&self) -> Self {
        Self { lasting: true, ..self.clone() }
    }

    pub fn is_background(&self) -> bool {
        self.unattended || self.has_left()
    }

    fn has_left(&self) -> bool {
        self.line.as_ref().is_none_or(|line| line.events.is_closed())
    }

    pub fn at_terminal(&self) -> bool {
        self.origin.prompts.terminal && !self.is_background()
    }

    pub fn send(&self, event: Event) {
        if let Some(line) = &self.line {
            let _ = line.events.send((event, None));
        }
    }

    pub fn note(&self, text: impl Into<String>) {
        self.send(Event::Note(text.into()));
    }

    pub fn warn(&self, text: impl Into<String>) {
        self.send(Event::Warning(text.into()));
    }

    pub fn warn_all(&self, texts: impl IntoIterator<Item = String>) {
        texts.into_iter().for_each(|text| self.warn(text));
    }

    pub fn waiting(&self, text: impl Into<String>) {
        self.send(Event::Waiting(text.into()));
    }

    /// Shows `text` while `work` takes longer than `quiet`.
    pub async fn explain_wait<T>(
        &self,
        quiet: Duration,
        text: String,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(outcome) = tokio::time::timeout(quiet, &mut work).await {
            return outcome;
        }
        self.waiting(text);
        let outcome = work.await;
        self.waiting("");
        outcome
    }

    pub async fn log(&self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.send_output(Event::Log(base64::prelude::BASE64_STANDARD.encode(bytes))).await
    }

    /// Sends job output, waiting while the reader is behind.
    pub async fn send_output(&self, event: Event) -> Result<()> {
        let Some(line) = &self.line else { return Ok(()) };
        let credit = self
            .unless_gone(async { Ok(line.log_credit.clone().acquire_owned().await.ok()) })
            .await?;
        let _ = line.events.send((event, credit));
        Ok(())
    }

    pub async fn ask(&self, kind: Question, text: impl Into<String>) -> Result<String> {
        let Some(line) = &self.line else { return Err(Error::new("nobody is there to ask")) };
        let id = crate::base::paths::random_hex(16);
        let (reply, answer) = oneshot::channel();
        locked(&line.questions).insert(id.clone(), reply);
        self.send(Event::Question { id: id.clone(), text: text.into(), kind });
        let answer = Self { lasting: false, ..self.clone() }
            .unless_gone(async { Ok(answer.await.unwrap_or_default()) })
            .await;
        locked(&line.questions).remove(&id);
        answer
    }

    pub async fn agrees(&self, kind: Question, text: impl Into<String>) -> Result<bool> {
        Ok(self.ask(kind, text).await? == "yes")
    }

    /// Asks before something costly, if the command wants that.
    pub async fn permits(&self, kind: Question, text: impl Into<String>) -> Result<bool> {
        Ok(!self.origin.prompts.confirm || self.agrees(kind, text).await?)
    }

    pub async fn confirm(&self, text: impl Into<String>) -> Result<()> {
        if self.permits(Question::Proceed, text).await? {
            return Ok(());
        }
        Err(Error::new("not confirmed, so nothing was changed"))
    }

    pub fn is_gone(&self) -> bool {
        !self.lasting && self.has_left()
    }

    /// For long work on a thread, which `unless_gone` cannot drop.
    pub fn check_present(&self) -> Result<()> {
        if self.is_gone() { Err(interrupted()) } else { Ok(()) }
    }

    /// Sleeps, unless the command goes.
    pub async fn pause(&self, time: std::time::Duration) -> Result<()> {
        self.unless_gone(async {
            tokio::time::sleep(time).await;
            Ok(())
        })
        .await
    }

    /// Runs work that is of no use once the command has gone, and drops it then.
    pub async fn unless_gone<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(line) = self.line.as_ref().filter(|_| !self.lasting) else { return work.await };
        tokio::select! {
            biased;
            () = line.events.closed() => Err(interrupted()),
            result = work => result,
        }
    }
}

fn interrupted() -> Error {
    Error::new("the command was interrupted")
}
