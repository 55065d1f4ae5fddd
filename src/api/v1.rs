//! The daemon's public routes, as docs/api.md promises them: a field may be added, never changed.

use std::collections::HashMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::views::SiteGpus;
use super::{Entry, TaskRequest};
use crate::base::caller;
use crate::base::caller::Event;
use crate::base::error::Error;
use crate::base::text::printable;
use crate::model::autostop::WaitFor;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;
use crate::model::task::Overrides;

/// Declares requests, in which a misspelt field is an error.
macro_rules! requests {
    ($($request:item)*) => {$(
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        $request
    )*};
}

requests! {
    /// May stand beside any request's fields.
    pub struct Origin {
        pub cwd: PathBuf,
        pub env: HashMap<String, String>,
    }

    pub struct Parse {
        pub path: Option<String>,
        pub text: Option<String>,
    }

    pub struct Gpus {}

    pub struct Launch {
        pub task: Value,
        pub name: Option<String>,
        #[serde(default)] pub dryrun: bool,
        #[serde(default)] pub no_setup: bool,
        #[serde(default)] pub retry_until_up: bool,
        pub idle_minutes: Option<i32>,
        #[serde(default)] pub down: bool,
        pub wait_for: Option<WaitFor>,
    }

    pub struct Exec {
        pub task: Value,
        pub name: String,
    }

    pub struct Status {
        #[serde(default)] pub names: Vec<String>,
        #[serde(default)] pub refresh: bool,
    }

    pub struct Queue {
        #[serde(default)] pub names: Vec<String>,
        pub limit: Option<usize>,
    }

    pub struct Logs {
        pub name: String,
        pub job_id: Option<u32>,
        #[serde(default)] pub follow: bool,
        #[serde(default)] pub tail: u32,
    }

    pub struct Cancel {
        pub name: String,
        #[serde(default)] pub job_ids: Vec<u32>,
        #[serde(default)] pub all: bool,
    }

    pub struct Down {
        pub name: String,
        #[serde(default)] pub purge: bool,
    }

    pub struct Forward {
        pub name: String,
        pub port: std::num::NonZeroU16,
    }

    pub struct JobsLaunch {
        pub task: Value,
        pub name: Option<String>,
        pub num_jobs: Option<std::num::NonZeroU16>,
        #[serde(default)] pub retry_until_up: bool,
    }

    pub struct JobsQueue {
        #[serde(default)] pub jobs: Vec<Which>,
        pub search: Option<String>,
        #[serde(default)] pub states: Vec<ManagedState>,
        #[serde(default)] pub skip_finished: bool,
        #[serde(default)] pub summarize: bool,
        pub limit: Option<u32>,
        #[serde(default)] pub refresh: bool,
    }

    pub struct JobsLogs {
        pub job: Option<Which>,
        pub task: Option<String>,
        #[serde(default)] pub follow: bool,
        #[serde(default)] pub tail: u32,
    }

    pub struct JobsCancel {
        #[serde(default)] pub jobs: Vec<Which>,
        #[serde(default)] pub all: bool,
        pub task: Option<String>,
    }

    #[serde(untagged, expecting = "an id, a pair of first and last id, or a name")]
    pub enum Which {
        Id(u32),
        Range(u32, u32),
        Name(String),
    }
}

#[derive(Serialize)]
pub struct Submitted {
    pub name: String,
    pub job_id: Option<u32>,
}

#[derive(Serialize)]
pub struct Site {
    pub site: String,
    #[serde(flatten)]
    pub found: Option<SiteGpus>,
    pub error: Option<Error>,
}

/// How a job stood when its log ended.
#[derive(Serialize)]
pub struct Outcome {
    pub status: String,
    /// What `tow logs` would exit with.
    pub code: u8,
}

impl From<Origin> for caller::Origin {
    fn from(Origin { cwd, env }: Origin) -> Self {
        let home = env.get("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        Self { cwd, home: home.unwrap_or_default(), env, terminal: false }
    }
}

/// `task` is a task file's text, or its fields.
pub fn task_request(task: Value, name: Option<String>) -> TaskRequest {
    let entry = match task {
        Value::String(text) => Entry::File { name: "the task".into(), text },
        fields => Entry::Fields(fields),
    };
    let fields = name.map(|name| ("name".into(), name)).into_iter().collect();
    TaskRequest { entry, overrides: Overrides { fields, ..Default::default() }, config: Vec::new() }
}

pub fn filter(jobs: impl IntoIterator<Item = Which>) -> RunFilter {
    let mut filter = RunFilter::default();
    for which in jobs {
        match which {
            Which::Id(id) => filter.ids.push((id, id)),
            Which::Range(first, last) => filter.ids.push((first, last)),
            Which::Name(name) => filter.names.push(name),
        }
    }
    filter
}

/// One line of an answer.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Note(String),
    Warning(String),
    Waiting(String),
    Progress { label: String, done: u64, total: u64 },
    Log(String),
    Submitted(Value),
    Result(Box<RawValue>),
    Error(Error),
}

/// No question is ever asked of a program. It may print the messages, which can hold a cluster's words.
pub fn line(event: Event) -> Line {
    match event {
        Event::Note(text) | Event::Question { text, .. } => Line::Note(printable(&text)),
        Event::Warning(text) => Line::Warning(printable(&text)),
        Event::Waiting(text) => Line::Waiting(printable(&text)),
        Event::Progress { label, done, total } => Line::Progress { label, done, total },
        Event::Log(base64) => Line::Log(base64),
        Event::Part(part) => Line::Submitted(json!({"name": part["name"], "job_id": part["job"]})),
        Event::Done(Ok(result)) => Line::Result(result),
        Event::Done(Err(error)) => Line::Error(Error {
            message: printable(&error.message),
            details: error.details.iter().map(|line| printable(line)).collect(),
            hint: error.hint.as_deref().map(printable),
            ..error
        }),
    }
}
