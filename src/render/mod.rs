//! Turns a task and a placement into shell: the batch script, and the files of each job.
//!
//! The fixed parts live in `sh/`. They are joined in the order of `script`, so each may use the
//! variables and functions of those before it.

mod container;
mod directives;
mod job;
mod standalone;

pub use container::{Container, container, one_off};
pub use directives::sbatch_arguments;
pub use job::{JobSpec, Placed};
pub use standalone::standalone;

use crate::config::settings::Scope;
use crate::plan::Placement;
use crate::shell::{self, assign, heredoc};

/// The version of everything that a hold's directory contains. See docs/architecture.md.
pub const FORMAT: u32 = 1;

/// A command that removes every secret below a hold's directory, when run in it.
pub const FORGET_SECRETS: &str = "rm -rf registry jobs/*/secrets";

pub struct Batch<'a> {
    pub job_name: &'a str,
    pub placement: &'a Placement,
    pub scope: &'a Scope,
    pub container: Option<Container>,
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
    out.extend(batch.container.as_ref().map(Container::variables));
    out += task;
    out += "\n# From here on, nothing depends on the task.\n";

    let (runtime, helper) = match &batch.container {
        Some(container) => (container.scripts().to_vec(), ("keeper", include_str!("sh/keeper.sh"))),
        None => (vec![include_str!("sh/host.sh")], ("python", include_str!("sh/python.sh"))),
    };
    let (driver, start) = match hold {
        true => (include_str!("sh/runner.sh"), "hold_nodes"),
        false => (include_str!("sh/once.sh"), "run_once"),
    };
    let common = [include_str!("sh/job.sh"), driver, include_str!("sh/begin.sh")];
    for part in [&[include_str!("sh/nodes.sh")], &runtime[..], &common].concat() {
        out += part.strip_prefix("# shellcheck shell=bash").unwrap_or(part);
    }
    out += "\n";
    let steps = [("step", include_str!("sh/step.sh")), ("enter", include_str!("sh/enter.sh"))];
    for (name, text) in steps.into_iter().chain([helper]) {
        out += &heredoc(&format!("\"$hold/{name}.sh\""), text);
    }
    out + "\n" + start + "\n"
}
