use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::output::{self, Output};
use super::terminal::{print, warn};
use crate::base::error::Result;
use crate::base::paths::Paths;
use crate::base::{paths, text};
use crate::model::task;
use crate::model::task::{Machine, Resources, Task};
use crate::store::tools::{self, SiteTools};

#[derive(clap::Args)]
pub struct Args {
    /// The task file
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args, paths: &Paths) -> Result<u8> {
    let known = tools::read(paths);
    let name = args.file.display().to_string();
    let mut file = task::parse(&name, &paths::require_text(&args.file)?)?;
    let notices: indexmap::IndexSet<_> = file
        .notices
        .drain(..)
        .chain(file.tasks.iter().flat_map(Task::script_notices))
        .chain(file.tasks.iter().flat_map(|task| tool_notices(task, &known)))
        .chain(file.tasks.iter().flat_map(Task::refusals))
        .collect();
    if args.output.is_json() {
        output::json(
            &json!({"tasks": file.tasks.iter().map(task_json).collect::<Vec<_>>(), "notices": notices}),
        );
        return Ok(0);
    }
    notices.iter().for_each(warn);
    for task in &file.tasks {
        let gpus: indexmap::IndexSet<_> = task
            .alternatives
            .iter()
            .map(|r| r.gpu.as_ref().map_or("no GPU".into(), |gpu| gpu.to_string()))
            .collect();
        let title = task.name.as_deref().map(|title| format!("{title}, ")).unwrap_or_default();
        print(format!(
            "{name} is valid: {title}{} with {}\n",
            text::count(task.nodes(), "node"),
            Vec::from_iter(gpus).join(" or ")
        ));
    }
    Ok(0)
}

/// For each site that the task may go to, as `check` last saw it.
fn tool_notices(task: &Task, known: &BTreeMap<String, SiteTools>) -> Vec<String> {
    let mut notices = Vec::new();
    for resources in &task.alternatives {
        let is_named = |name: &str| {
            resources.site.as_ref().is_none_or(|own| own == name || !known.contains_key(own))
        };
        let sites: Vec<_> = known.iter().filter(|(name, _)| is_named(name)).collect();
        match &resources.image {
            Some(image) => notices.extend(
                task.tool_notices(&Machine::Image(image.container("").unwrap_or_default())),
            ),
            None if sites.is_empty() => notices.extend(task.tool_notices(&Machine::Unknown)),
            None => notices.extend(sites.into_iter().flat_map(|(site, own)| {
                let tools = &own.in_jobs(&own.on_login);
                task.tool_notices(&Machine::Host { site, tools, has_runtime: own.has_runtime })
            })),
        }
    }
    notices
}

fn task_json(task: &Task) -> Value {
    json!({
        "name": task.name,
        "num_nodes": task.nodes(),
        "envs": task.variables.listing(false),
        "secrets": task.variables.listing(true),
        "alternatives": task.alternatives.iter().map(alternative_json).collect::<Vec<_>>(),
        "ordered": task.ordered,
        "setup": task.setup,
        "run": task.run,
    })
}

fn alternative_json(r: &Resources) -> Value {
    json!({
        "gpu": r.gpu.as_ref().map(|gpu| &gpu.name),
        "count": r.gpu.as_ref().map_or(0, |gpu| gpu.count),
        "cpus": r.cpus.map(|cpus| cpus.to_string()),
        "memory": r.memory.map(|memory| memory.to_string()),
        "cloud": r.cloud,
        "region": r.site,
        "zone": r.partition,
        "image_id": r.image.as_ref().map(|image| image.0.get("").map_or_else(|| json!(image.0), |only| json!(only))),
    })
}
