//! From what a command was given to a task and its settings.

use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::config::settings::{self, Settings};
use crate::error::{Error, Result};
use crate::paths::{self, Paths};
use crate::site::read_settings;
use crate::task::{self, Overrides, Purpose, Task};

#[derive(Serialize, Deserialize)]
pub struct TaskRequest {
    pub entry: Entry,
    pub overrides: Overrides,
    /// Each is `dotted.key=value` or a file.
    pub config: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Entry {
    File { name: String, text: String },
    Command(String),
}

impl TaskRequest {
    pub(super) fn load(
        &self,
        purpose: Purpose,
        paths: &Paths,
        caller: &Caller,
    ) -> Result<(Task, Settings)> {
        let mut task = match &self.entry {
            Entry::Command(text) => Task::command(text),
            Entry::File { name, text } => {
                let mut file = task::parse(name, text)?;
                if file.tasks.len() > 1 {
                    return Err(Error::new(format!(
                        "{name} holds {} tasks, and this command runs one",
                        file.tasks.len()
                    ))
                    .hint(
                        "put each in a file of its own, and launch them in turn on one allocation",
                    ));
                }
                caller.warn_all(file.notices);
                file.tasks.remove(0)
            }
        };
        let mut settings = read_settings(paths, caller)?;
        let mut notices = Vec::new();
        for given in &self.config {
            let path = caller.origin.resolve(given);
            task.settings.push(match paths::read_text(&path).ok().flatten() {
                Some(text) => settings::from_file(given, &text, &mut notices)?,
                None => settings::from_assignment(given, &mut notices)?,
            });
        }
        notices.extend(self.overrides.apply(&mut task)?);
        caller.warn_all(notices);
        caller.warn_all(task.prepare(purpose)?);
        settings.task = task.settings.clone();
        Ok((task, settings))
    }
}
