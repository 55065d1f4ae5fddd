//! From what a command was given to a task and its settings.

use crate::api::{Entry, Parse, TaskRequest};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths;
use crate::base::paths::Paths;
use crate::model::settings::Settings;
use crate::model::task::{Header, Purpose, Task};
use crate::model::{sbatch, settings, task};
use crate::site::read_settings;

/// Flags that cannot mean the same for several tasks.
const SINGLE_TASK_FLAGS: [&str; 6] =
    ["cpus", "memory", "num_nodes", "instance_type", "image_id", "ports"];

/// Each task of a file gets its own copy of the command line's variables.
const MAX_VARIABLES_OF_ALL_TASKS: usize = 8 << 20;

impl Entry {
    /// A task from a program has the same limit as one from a file.
    fn check_size(&self) -> Result<()> {
        match self {
            Self::File { text, .. } | Self::Command(text) => task::check_size(text.len()),
            Self::Fields(fields) => task::check_size(fields.to_string().len()),
        }
    }
}

impl Parse {
    pub fn documents(self, caller: &Caller) -> Result<Vec<serde_json::Value>> {
        match (self.path, self.text) {
            (Some(path), None) => {
                task::documents(&path, &paths::require_text(&caller.origin.resolve(&path))?)
            }
            (None, Some(text)) => {
                task::check_size(text.len()).and_then(|()| task::documents("the task", &text))
            }
            _ => Err(Error::usage("no one task is given").hint("give either `path` or `text`")),
        }
    }
}

impl TaskRequest {
    /// Whether the task itself gives a secret its value, and not only a flag.
    pub fn holds_secrets(&self) -> bool {
        let file = match &self.entry {
            Entry::Command(_) => return false,
            Entry::Fields(fields) => task::from_fields(fields),
            Entry::File { name, text } => task::parse(name, text),
        };
        !file.is_ok_and(|file| {
            file.tasks.iter().all(|task| task.variables.secrets().next().is_none())
        })
    }

    /// The local sbatch script that a command such as `bash train.sbatch` would run.
    fn script_run_by(&self, command: &str, caller: &Caller) -> Option<String> {
        let mut words = command.split_whitespace().skip_while(|word| {
            let name = word.rsplit('/').next().unwrap_or_default();
            ["bash", "sh", "zsh", "source", "."].contains(&name) || word.starts_with('-')
        });
        let name = words
            .next()
            .filter(|_| !command.contains(['\n', ';', '&', '|']))?
            .trim_matches(['\'', '"']);
        let workdir = self.overrides.fields.iter().find(|(key, _)| key == "workdir");
        let path = caller.origin.resolve(workdir.map_or(".", |(_, path)| path)).join(name);
        let text = path.is_file().then(|| paths::read_text(&path).ok().flatten())??;
        (!sbatch::Script::read(&text).directives.is_empty()).then(|| name.into())
    }

    /// The tasks as they are written, without the flags.
    fn read_tasks(&self, purpose: Purpose, caller: &Caller) -> Result<(Header, Vec<Task>)> {
        self.entry.check_size()?;
        Ok(match &self.entry {
            Entry::Command(text) => {
                match self
                    .script_run_by(text, caller)
                    .map(|name| sbatch::misplaced(&name, "and bash would ignore its #SBATCH lines"))
                {
                    Some(error) if purpose == Purpose::Managed => return Err(error),
                    Some(error) if purpose == Purpose::Launch => caller.warn(format!(
                        "{}; {}",
                        error.message,
                        error.hint.unwrap_or_default()
                    )),
                    _ => {}
                }
                (Header::default(), vec![Task::command(text)])
            }
            Entry::Fields(fields) => {
                let file = task::from_fields(fields)?;
                caller.warn_all(file.notices);
                (file.header, file.tasks)
            }
            Entry::File { name, text } => {
                let file = task::parse(name, text)?;
                if file.tasks.len() > 1 && purpose != Purpose::Managed {
                    return Err(Error::new(format!(
                        "{name} holds {} tasks, and this command runs one",
                        file.tasks.len()
                    ))
                    .hint("`tow jobs launch` runs pipelines and job groups"));
                }
                caller.warn_all(file.notices);
                (file.header, file.tasks)
            }
        })
    }

    pub fn load(
        &self,
        purpose: Purpose,
        paths: &Paths,
        caller: &Caller,
    ) -> Result<(Task, Settings)> {
        Ok(self.load_all(purpose, paths, caller)?.1.swap_remove(0))
    }

    /// Only a managed job may have several tasks.
    pub fn load_all(
        &self,
        purpose: Purpose,
        paths: &Paths,
        caller: &Caller,
    ) -> Result<(Header, Vec<(Task, Settings)>)> {
        let (mut header, tasks) = self.read_tasks(purpose, caller)?;
        let (files, mut notices, mut layers) =
            (read_settings(paths, caller)?, Vec::new(), Vec::new());
        for given in &self.config {
            layers.push(match paths::read_text(&caller.origin.resolve(given)).ok().flatten() {
                Some(text) => settings::from_file(given, &text, &mut notices)?,
                None => settings::from_assignment(given, &mut notices)?,
            });
        }
        let mut overrides = self.overrides.clone();
        if let Some((_, name)) = overrides.fields.iter().find(|(key, _)| key == "name") {
            header.name = settings::one_line(name).ok();
        }
        // In a file of several tasks, `--image-id default` goes only to those that have no image.
        let is_default = |(key, value): &mut (String, String)| {
            tasks.len() > 1 && key == "image_id" && value == "default"
        };
        let default_image: Vec<_> = overrides.fields.extract_if(.., is_default).collect();
        for (key, _) in overrides.fields.extract_if(.., |(key, _)| {
            tasks.len() > 1 && (key == "name" || SINGLE_TASK_FLAGS.contains(&key.as_str()))
        }) {
            notices.extend((key != "name").then(|| {
                format!("--{} is ignored for a file of several tasks", key.replace('_', "-"))
            }));
        }
        let (mut loaded, mut variables) = (Vec::new(), 0);
        for mut task in tasks {
            task.settings.extend(layers.clone());
            let mut own = overrides.clone();
            if task.alternatives.iter().all(|resources| resources.image.is_none()) {
                own.fields.extend(default_image.clone());
            }
            notices.extend(own.apply(&mut task)?);
            caller.warn_all(notices.drain(..));
            let settings = Settings { files: files.files.clone(), task: task.settings.clone() };
            caller.warn_all(task.prepare(purpose, &settings)?);
            variables += task.variables.size();
            if variables > MAX_VARIABLES_OF_ALL_TASKS {
                return Err(Error::usage("the tasks' variables pass the limit of 8 MiB in all")
                    .hint("send the long ones as files in the workdir"));
            }
            loaded.push((task, settings));
        }
        Ok((header, loaded))
    }
}
