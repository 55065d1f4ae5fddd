//! A task as a client hands it over.

use serde::{Deserialize, Serialize};

use crate::model::task::Overrides;

#[derive(Serialize, Deserialize)]
pub struct TaskRequest {
    pub entry: Entry,
    pub overrides: Overrides,
    /// Each is `dotted.key=value` or a file.
    pub config: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Entry {
    File {
        name: String,
        text: String,
    },
    /// One task, as a program built it.
    Fields(serde_json::Value),
    Command(String),
}

#[derive(Serialize, Deserialize)]
pub struct Render {
    pub task: TaskRequest,
    pub hold: bool,
}
