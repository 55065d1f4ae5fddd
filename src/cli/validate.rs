use std::path::PathBuf;

use serde_json::{Value, json};

use super::output::{self, Output};
use super::terminal::{print, warn};
use crate::base::error::Result;
use crate::base::{paths, text};
use crate::model::task;
use crate::model::task::{Resources, Task};

#[derive(clap::Args)]
pub struct Args {
    /// The task file
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<u8> {
    let name = args.file.display().to_string();
    let mut file = task::parse(&name, &paths::require_text(&args.file)?)?;
    let notices: indexmap::IndexSet<_> = file
        .notices
        .drain(..)
        .chain(file.tasks.iter().flat_map(Task::script_notices))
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
