//! The one error type: what went wrong, the particulars, and the next step.

use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Failed,
    Usage,
    NoSuchJob,
    NoSuchAllocation,
    /// The allocation holds no nodes.
    NotUp,
    /// No site that answered can run the task.
    NoFit,
    /// No such site is set up.
    NoSite,
    /// The site or its controller gave no answer. What was asked may or may not have happened.
    NoAnswer,
    /// The site would not let us in. Never retried unasked, since sites ban for that.
    Login,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    pub details: Vec<String>,
    pub hint: Option<String>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: Kind::Failed, message: message.into(), details: Vec::new(), hint: None }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(message).kind(Kind::Usage)
    }

    pub fn no_answer(message: impl Into<String>) -> Self {
        Self::new(message).kind(Kind::NoAnswer)
    }

    pub fn bug() -> Self {
        Self::new("the daemon hit a bug").hint("`tow api logs` shows where; please report it")
    }

    pub fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn details(mut self, lines: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.details.extend(lines.into_iter().map(Into::into));
        self
    }

    /// Adds another program's own words, a detail per line.
    pub fn quoting(self, output: &str) -> Self {
        self.details(output.lines().map(str::trim_end).filter(|line| !line.is_empty()))
    }

    /// The message and its details on one line, for a table or a warning.
    pub fn summary(&self) -> String {
        match self.details.as_slice() {
            [] => self.message.clone(),
            details => format!("{}: {}", self.message, details.join("; ")),
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            Kind::Usage => 2,
            Kind::NoSuchJob => 102,
            _ => 1,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.message)?;
        self.details.iter().try_for_each(|line| write!(f, "\n  {line}"))?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Makes a panic in `work` an error, so that one bug does not end a watcher for good.
pub async fn catching_bugs<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(Error::bug()))
}

/// Lets a test cause one bug in a debug build: it panics if it can remove the file `$TOW_TEST_BUGS/place`.
pub fn bug_on_request(place: &str) {
    if cfg!(debug_assertions)
        && let Some(dir) = std::env::var_os("TOW_TEST_BUGS")
    {
        let request = std::path::Path::new(&dir).join(place);
        assert!(std::fs::remove_file(request).is_err(), "a test asked for this bug");
    }
}

/// Turns a library's error into ours, saying what was being done.
pub trait Context<T> {
    fn context(self, doing: impl fmt::Display) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn context(self, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(format!("{doing}: {cause}")))
    }
}
