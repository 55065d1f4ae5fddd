//! Turns a task and a placement into shell: the batch script, and the files of each job.
//!
//! The fixed parts live in `sh/`. They are joined in the order of `script`, so each may use the
//! variables and functions of those before it.

mod container;
mod directives;
mod job;
mod standalone;

pub use container::{container, reference as image_reference};
pub use directives::sbatch_arguments;
pub use job::{JobSpec, Placed};
pub use standalone::standalone;

use crate::config::settings::Scope;
use crate::plan::Placement;
use crate::shell::{self, assign, heredoc};

/// The version of everything that a hold's directory contains. See docs/architecture.md.
pub const FORMAT: u32 = 1;

pub struct Batch<'a> {
    pub job_name: &'a str,
    pub placement: &'a Placement,
    pub scope: &'a Scope,
    pub container: Option<container::Container>,
    /// A directory on each node's own disk.
    pub tmp: String,
}

/// The script that holds an allocation's nodes and serves its jobs. `dir` is the allocation's
/// directory, and `hold` the one below it that belongs to this Slurm job.
pub fn allocation(batch: &Batch<'_>, dir: &str, hold: &str) -> String {
    let places = assign("dir", dir) + &assign("hold", hold) + "TOW_WORKDIR=$dir/home/sky_workdir\n";
    script(batch, &places, "", true)
}

fn script(batch: &Batch<'_>, places: &str, task: &str, hold: bool) -> String {
    let Batch { placement, scope, .. } = batch;
    let mut out = String::from("#!/bin/bash\n");
    for (name, value) in directives::directives(batch.job_name, placement, scope) {
        let value = value.map(|value| format!("={}", shell::directive_value(&value)));
        out += &format!("#SBATCH --{name}{}\n", value.unwrap_or_default());
    }
    out += &format!("\n# Written by Towline, format {FORMAT}.\n{places}");
    out += if scope.real_home == Some(true) {
        "TOW_PRIVATE_HOME=\n"
    } else {
        "TOW_PRIVATE_HOME=$dir/home\n"
    };
    out += &assign("tmp", &batch.tmp);
    let gres = placement.gpu.as_ref().filter(|_| !scope.omits("gres")).map(|gpu| gpu.gres());
    out += &assign("gres", &gres.unwrap_or_default());
    out += &format!("gpus_per_node={}\n", placement.gpus_per_node());
    out += &format!("step_options=({})\n", shell::join(directives::arguments(&scope.srun_options)));
    if let Some(container) = &batch.container {
        out +=
            &(assign("image", &container.image) + &assign("container_mounts", &container.mounts));
    }
    out += task;
    out += "\n# From here on, nothing depends on the task.\n";

    let runtime = if batch.container.is_some() {
        include_str!("sh/pyxis.sh")
    } else {
        include_str!("sh/host.sh")
    };
    let (driver, start) = match hold {
        true => (include_str!("sh/runner.sh"), "hold_nodes"),
        false => (include_str!("sh/once.sh"), "run_once"),
    };
    for part in [
        include_str!("sh/nodes.sh"),
        runtime,
        include_str!("sh/job.sh"),
        driver,
        include_str!("sh/begin.sh"),
    ] {
        out += part.strip_prefix("# shellcheck shell=bash").unwrap_or(part);
    }
    out += "\n";
    out += &heredoc("\"$hold/step.sh\"", include_str!("sh/step.sh"));
    out += &heredoc("\"$hold/enter.sh\"", include_str!("sh/enter.sh"));
    if batch.container.is_none() {
        out += &heredoc("\"$hold/python.sh\"", include_str!("sh/python.sh"));
    }
    out + "\n" + start + "\n"
}
