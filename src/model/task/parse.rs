//! Reads a task file: its documents and their top-level fields.

use super::{Header, Hook, Mount, Resources, Task, Volume, Workdir, header, resources};
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::sbatch;
use crate::model::yaml::{Entry, Node, Report, Value};
use crate::model::{settings, yaml};

pub const MAX_NODES: u32 = 100_000;

const START_WITHIN: &str = "wait_for_scheduling_timeout";
const FIELDS: &[&str] = &[
    "name",
    "num_nodes",
    "meshes",
    "resources",
    "envs",
    "secrets",
    "managed_secrets",
    "workdir",
    "file_mounts",
    "volumes",
    "setup",
    "run",
    "run_on",
    "per_host",
    "config",
    "event_callback",
    "utilization_policy",
    "job",
    "pool",
    "experimental",
];

const IGNORED: &[(&str, &str)] = &[
    ("service", "is ignored: Towline runs the task once and does not serve it"),
    ("api_server_access", "has no meaning on Slurm and is ignored"),
    ("inputs", "is a cost hint, and is ignored"),
    ("outputs", "is a cost hint, and is ignored"),
    ("file_mounts_mapping", "is SkyPilot's own bookkeeping, and is ignored"),
    ("volume_mounts", "is SkyPilot's own bookkeeping, and is ignored"),
    ("_metadata", "is SkyPilot's own bookkeeping, and is ignored"),
];

#[derive(Debug)]
pub struct TaskFile {
    pub header: Header,
    /// Never empty.
    pub tasks: Vec<Task>,
    pub notices: Vec<String>,
}

/// Whether a file with no telling name is meant as a task, and not as a program to run.
pub fn is_task_file(text: &str) -> bool {
    has_task_fields(text) || sbatch::is_script(text)
}

fn has_task_fields(text: &str) -> bool {
    let starts_field =
        |line: &str| line.split_once(':').is_some_and(|(key, _)| FIELDS.contains(&key));
    let parsed = || yaml::parse(text, &mut Report::new("")).unwrap_or_default();
    !text.starts_with("#!")
        && (text
            .lines()
            .find(|line| !line.trim().is_empty() && !line.starts_with(['#', '-']))
            .is_some_and(starts_field)
            || parsed()
                .first()
                .is_some_and(|node| FIELDS.iter().any(|key| node.get(key).is_some())))
}

/// The limit of a task file, for a task that came as text or fields.
pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > 1 << 20 {
        return Err(Error::usage("the task is larger than the limit of 1 MiB")
            .hint("keep data and long scripts in the workdir instead"));
    }
    Ok(())
}

pub fn parse(name: &str, text: &str) -> Result<TaskFile> {
    let is_script = sbatch::is_script(text);
    if is_script && !has_task_fields(text) {
        return Err(sbatch::misplaced(name, "not a task file"));
    }
    let mut report = Report::new(name);
    if is_script {
        report.notice("#SBATCH lines are comments in a task file; use config.slurm.sbatch_options");
    }
    read(name, yaml::parse(text, &mut report)?, report)
}

/// A valid file's documents, for a program to change and hand to `from_fields`.
pub fn documents(name: &str, text: &str) -> Result<Vec<serde_json::Value>> {
    parse(name, text)?;
    Ok(yaml::parse(text, &mut Report::new(name))?.iter().map(Node::to_json).collect())
}

pub fn from_fields(fields: &serde_json::Value) -> Result<TaskFile> {
    read("the task", vec![Node::from_json(fields)], Report::new("the task"))
}

fn read(name: &str, documents: Vec<Node>, mut report: Report) -> Result<TaskFile> {
    let mut documents: Vec<_> = (documents.into_iter())
        .map(|node| Entry { key: "a task".into(), line: node.line, node })
        .collect();
    if documents.is_empty() {
        return Err(Error::new(format!("{name} holds no task"))
            .hint("the smallest is one line: `run: nvidia-smi`"));
    }
    let first =
        (documents.len() > 1 && header::is_header(&documents[0].node)).then(|| documents.remove(0));
    let tasks: Vec<_> = documents.iter().map(|document| task(document, &mut report)).collect();
    let header = first.map(|first| Header::read(&first, &tasks, &mut report)).unwrap_or_default();
    let notices =
        report.finish().map_err(|error| error.hint("docs/reference/tasks.md lists every field"))?;
    Ok(TaskFile { header, tasks, notices })
}

fn task(document: &Entry, report: &mut Report) -> Task {
    let mut task = Task { alternatives: vec![Resources::default()], ..Task::default() };
    let fields = report.map(document);
    for entry in fields.iter().filter(|entry| !entry.node.is_null() || !is_field(&entry.key)) {
        match entry.key.as_str() {
            "name" => task.name = report.parsed(entry, name),
            "num_nodes" => task.num_nodes = report.parsed(entry, node_count),
            "resources" => (task.alternatives, task.ordered) = resources::read(entry, report),
            "meshes" => task.meshes = super::ranks::read_meshes(entry, report),
            "envs" => task.variables.read_envs(entry, report),
            "secrets" | "managed_secrets" => {}
            "workdir" => task.workdir = Workdir::read(entry, report),
            "file_mounts" => {
                task.mounts =
                    report.map(entry).iter().filter_map(|e| Mount::read(e, report)).collect()
            }
            "volumes" => {
                task.volumes = report.map(entry).iter().map(|e| Volume::read(e, report)).collect()
            }
            "setup" => task.setup = script(entry, report),
            "run" => task.run = script(entry, report),
            "run_on" => {
                task.run_on_head =
                    report.choice(entry, &[("all", false), ("head", true)]).unwrap_or_default()
            }
            "per_host" => task.per_host = super::ranks::read_per_host(entry, report),
            "event_callback" => task.callback = script(entry, report),
            "utilization_policy" => task.policy = super::UtilizationPolicy::read(entry, report),
            "pool" if document.node.get("service").is_some() => {
                report.invalid(entry, "cannot stand beside `service`; keep one of them")
            }
            "pool" => task.pool = Some(super::PoolSize::read(entry, report)),
            "job" => {
                for field in report.map(entry) {
                    match field.key.as_str() {
                        START_WITHIN => {
                            task.start_within = report.parsed(field, super::recovery::seconds)
                        }
                        _ => report.unknown(field, "job", &[START_WITHIN]),
                    }
                }
            }
            "config" => {
                let (hooks, rest): (Vec<_>, _) =
                    report.map(entry).iter().cloned().partition(|own| own.key == "hooks");
                task.hooks = hooks.iter().flat_map(|own| Hook::read_all(own, report)).collect();
                let node = Node { line: entry.line, value: Value::Map(rest) };
                task.settings.push(settings::task_config(
                    &Entry { node, ..entry.clone() },
                    "the task",
                    report,
                ));
            }
            "experimental" => {
                for field in report.map(entry) {
                    match field.key.as_str() {
                        "config_overrides" => task
                            .settings
                            .insert(0, settings::task_config(field, "the task", report)),
                        _ => report.unknown(field, "experimental", &["config_overrides"]),
                    }
                }
            }
            key => match IGNORED.iter().find(|(name, _)| *name == key) {
                Some((_, why)) => report.notice(format!("{key} {why}")),
                None if resources::is_field(key) => {
                    report.invalid(entry, "belongs under `resources`")
                }
                None => report.unknown(entry, "the task", FIELDS),
            },
        }
    }
    let is_both = task.run_on_head && !task.per_host.is_empty();
    if let Some(entry) = fields.iter().find(|entry| is_both && entry.key == "per_host") {
        report.invalid(entry, "starts `run` many times, and `run_on: head` once; keep one of them");
    }
    // Last, because a secret beats an env of the same name wherever it stands.
    for entry in
        fields.iter().filter(|entry| matches!(entry.key.as_str(), "secrets" | "managed_secrets"))
    {
        task.variables.read_secrets(entry, report);
    }
    task
}

fn is_field(key: &str) -> bool {
    FIELDS.contains(&key) || IGNORED.iter().any(|(name, _)| *name == key)
}

const MAX_NAME_BYTES: usize = 1024;

pub(super) fn name(text: &str) -> Result<String, String> {
    if text.len() > MAX_NAME_BYTES {
        return Err(format!("may take at most {MAX_NAME_BYTES} bytes"));
    }
    settings::one_line(text)
}

pub fn node_count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_NODES).contains(count));
    count.ok_or(format!("`{text}` is not a whole number from 1 to {MAX_NODES}"))
}

fn script(entry: &Entry, report: &mut Report) -> Option<String> {
    report.text(entry).filter(|script| !script.trim().is_empty()).map(text::unix_lines)
}
