//! A task as a client hands it over.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::task::{Assignment, Overrides};

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "WithFlags")]
pub struct TaskRequest {
    pub entry: Entry,
    pub overrides: Overrides,
    pub config: Vec<String>,
}

requests! {
    /// A task with what the command line can lay over it.
    pub struct WithFlags {
        entry: Entry,
        /// Flags by their names with underscores, such as `{"gpus": "H100:2", "time": "4h"}`.
        #[serde(default)] flags: IndexMap<String, String>,
        /// Weakest first.
        #[serde(default)] variables: Vec<Assignment>,
        /// Settings: each is `dotted.key=value` or a file.
        #[serde(default)] config: Vec<String>,
    }

    #[derive(Clone)]
    #[serde(rename_all = "snake_case")]
    pub enum Entry {
        /// A task file's text, and its name for messages.
        File { name: String, text: String },
        /// One task's fields.
        Fields(Value),
        /// Shell text. In `exec`, it also gets the launch's variables.
        Command(String),
    }

    /// Gives the sbatch script for a task.
    pub struct Render {
        pub task: TaskRequest,
        /// Keep the nodes after the task, as `launch` does.
        #[serde(default)] pub hold: bool,
    }

    /// Checks a task file, and gives its documents with each scalar as text. Takes `path` or `text`.
    pub struct Parse {
        pub path: Option<String>,
        pub text: Option<String>,
    }
}

/// A task with no flags.
impl From<Entry> for TaskRequest {
    fn from(entry: Entry) -> Self {
        Self { entry, overrides: Overrides::default(), config: Vec::new() }
    }
}

/// A task has no field `entry`, so that tells the two kinds of object apart.
impl TryFrom<Value> for TaskRequest {
    type Error = serde_path_to_error::Error<serde_json::Error>;

    fn try_from(task: Value) -> Result<Self, Self::Error> {
        Ok(match task {
            Value::String(text) => Self::from(Entry::File { name: "the task".into(), text }),
            fields if fields.get("entry").is_none() => Self::from(Entry::Fields(fields)),
            whole => {
                let WithFlags { entry, flags, variables, config } =
                    serde_path_to_error::deserialize(whole)?;
                Self {
                    entry,
                    overrides: Overrides { fields: Vec::from_iter(flags), variables },
                    config,
                }
            }
        })
    }
}

impl From<TaskRequest> for WithFlags {
    fn from(TaskRequest { entry, overrides, config }: TaskRequest) -> Self {
        Self {
            entry,
            flags: IndexMap::from_iter(overrides.fields),
            variables: overrides.variables,
            config,
        }
    }
}

#[cfg(test)]
impl schemars::JsonSchema for TaskRequest {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Task".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [
            {"type": "string", "description": "A task file's text."},
            {"type": "object", "description": "A task's fields.", "not": {"required": ["entry"]}},
            generator.subschema_for::<WithFlags>(),
        ]})
    }
}
