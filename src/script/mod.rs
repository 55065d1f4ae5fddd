//! Turns a task and a placement into shell: the batch script, and the files of each job.
//!
//! The fixed parts live in `sh/`. They are joined in the order of `script`, so each may use the
//! variables and functions of those before it.

/// The text of a file in `sh/`.
macro_rules! part {
    ($name:literal) => {
        include_str!(concat!("sh/", $name, ".sh"))
    };
}

mod container;
mod directives;
mod job;
mod managed;
mod session;
mod standalone;

pub use container::{Container, container, one_off, write_login};
pub use directives::sbatch_arguments;
pub use job::{JobOptions, JobSpec, Placed, cluster_variables, job_identity};
pub use managed::{Order, Stage, managed_identity, member_variables, read_secrets};
use serde::{Deserialize, Serialize};
pub use session::{Program, Session, Terminal, change_directory};
pub use standalone::standalone;

use crate::base::shell;
use crate::base::shell::{assign, heredoc};
use crate::model::plan::Placement;
use crate::model::settings::{Runtime, Scope};

/// The version of everything that a hold's directory contains. See docs/architecture.md.
pub const FORMAT: u32 = 1;

/// A command that removes every secret below a hold's directory, when run in it.
pub const FORGET_SECRETS: &str = "rm -rf --one-file-system registry jobs/*/secrets*";

pub struct Batch<'a> {
    pub placement: &'a Placement,
    pub scope: &'a Scope,
    pub container: Option<Container>,
}

/// All of a batch script that depends on the task and the settings. It is stored, so that the
/// same nodes can be asked for again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Blueprint {
    /// Each option with its value, but for the job's name.
    options: Vec<(String, Option<String>)>,
    /// Shell text.
    variables: String,
    runtime: Option<Runtime>,
    /// Whether the image takes a password.
    pub logs_in: bool,
}

impl Batch<'_> {
    /// `allocation` is its name, if it has one.
    pub fn blueprint(&self, allocation: &str) -> Blueprint {
        let Self { placement, scope, container, .. } = self;
        let home = if scope.real_home == Some(true) { "" } else { "$dir/home" };
        let gres = placement.gpu.as_ref().filter(|_| !scope.omits("gres")).map(|gpu| gpu.gres());
        let chose_memory =
            placement.memory.is_some() && placement.stated.is_some_and(|own| own.memory.is_none());
        let variables = [
            format!("TOW_PRIVATE_HOME={home}\n"),
            if allocation.is_empty() { String::new() } else { assign("allocation", allocation) },
            assign("tmp", scope.tmpdir.as_deref().unwrap_or_default()),
            assign("gres", &gres.unwrap_or_default()),
            format!("gpus_per_node={}\n", placement.gpus_per_node()),
            format!("cpus_per_core={}\n", placement.cpus_per_core.max(1)),
            assign("chose_memory", if chose_memory { "1" } else { "" }),
            format!("warned_at={}\n", warning_lead(scope).unwrap_or(0)),
            format!("step_options=({})\n", shell::join(directives::arguments(&scope.srun_options))),
            container.as_ref().map(Container::variables).unwrap_or_default(),
        ];
        Blueprint {
            options: directives::directives(placement, scope),
            variables: variables.concat(),
            runtime: container.as_ref().map(|container| container.runtime),
            logs_in: container.as_ref().is_some_and(|container| container.login.is_some()),
        }
    }
}

/// How many seconds before the time limit the sbatch option `signal` may strike. Slurm looks only
/// once a minute, and errs on the early side.
fn warning_lead(scope: &Scope) -> Option<u32> {
    let stated = scope.option("signal")?.split_once('@').and_then(|(_, lead)| lead.parse().ok());
    Some(u32::from(stated.unwrap_or(60_u16)) + 60)
}

/// A part without the line that only the linter needs.
fn body(part: &str) -> &str {
    part.strip_prefix("# shellcheck shell=bash").unwrap_or(part)
}

/// Shell text that makes `$run` below this `tmpdir`, as a batch script does.
pub fn scratch_trial(tmpdir: Option<&str>) -> String {
    let functions = part!("scratch");
    format!("{}{functions}make_scratch", assign("tmp", tmpdir.unwrap_or_default()))
}

const WORKER: &str = concat!(part!("processes"), part!("gpus"), part!("ranks"), part!("worker"));

/// What the script does once its nodes are ready: its parts, and the function to call.
struct Driver(&'static [&'static str], &'static str);

const HOLD: Driver =
    Driver(&[part!("queue"), part!("runner"), part!("lifetime"), part!("restore")], "hold_nodes");
const ONCE: Driver = Driver(&[part!("once")], "run_once");

impl Blueprint {
    /// The options as a command line, where they beat any `SBATCH_*` variable of the login shell.
    pub fn arguments(&self, job_name: &str) -> Vec<String> {
        directives::named(job_name, &self.options).map(directives::argument).collect()
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.iter().find(|(own, _)| own == name)?.1.as_deref()
    }

    /// What a one-node step that needs no GPU must add to srun's options. Such a step would
    /// otherwise inherit the job's total, which no one node has.
    pub fn step_options(&self) -> Option<String> {
        self.option("gpus").map(|_| "--gres=gpu:1".into())
    }

    /// Asks for the CPUs, memory and time of `new`, where it was made for `old`.
    pub fn resize(&mut self, old: &Placement, new: &Placement) {
        let old = directives::size_directives(old);
        self.options.retain(|option| !old.contains(option));
        self.options.extend(directives::size_directives(new));
    }

    /// The script that holds an allocation's nodes and serves its jobs. `dir` is the allocation's
    /// directory, and `hold` the one below it that belongs to this Slurm job.
    pub fn allocation(&self, job_name: &str, dir: &str, hold: &str) -> String {
        let places =
            assign("dir", dir) + &assign("hold", hold) + "TOW_WORKDIR=$dir/home/sky_workdir\n";
        self.script(job_name, &places, "", &HOLD)
    }

    fn script(&self, job_name: &str, places: &str, task: &str, driver: &Driver) -> String {
        let mut out = String::from("#!/bin/bash\n");
        for (name, value) in directives::named(job_name, &self.options) {
            let value = value.map(|value| format!("={}", shell::directive_value(&value)));
            out += &format!("#SBATCH --{name}{}\n", value.unwrap_or_default());
        }
        out += &format!("\n# Written by Towline, format {FORMAT}.\n{}", body(part!("profile")));
        out += &format!(
            "take_variables in-job < <(/usr/bin/env -0)\n\n{places}{}{task}",
            self.variables
        );
        out += "\n# From here on, nothing depends on the task.\n";
        // Hooks and traps call functions by name, which shellcheck cannot follow.
        out.insert_str("#!/bin/bash\n".len(), "# shellcheck disable=SC2317\n");
        let runtime = match self.runtime {
            Some(runtime) => [&container::scripts(runtime)[..], &[part!("session_tools")]].concat(),
            None => vec![part!("home"), part!("host")],
        };
        let first =
            [part!("files"), part!("scratch"), part!("logins"), part!("nodes"), part!("signals")];
        for part in
            [&first[..], &runtime, &[part!("workers"), part!("job")], driver.0, &[part!("begin")]]
                .concat()
        {
            out += body(part);
        }
        out += "\n";
        let mut scripts =
            vec![("worker", WORKER), ("enter", concat!(part!("inherit"), part!("enter")))];
        scripts.extend((driver.1 == HOLD.1).then_some(("sessions", part!("sessions"))));
        if self.runtime.is_some() {
            scripts.push(("prepare_container", part!("prepare_container")));
        } else {
            scripts.extend([("python", part!("python")), ("mounts", part!("mounts"))]);
            let tools = concat!("#!/bin/bash -p\n", part!("gpus"), part!("slurm_tools"));
            out += &format!("write_tools() {{\n{}}}\n\n", heredoc("\"$1\"", tools));
        }
        out += "# write_scripts [missing]: all of them, or only those that are not there.\n# shellcheck disable=SC2120\nwrite_scripts() {\n";
        for (name, text) in scripts {
            let file = format!("\"$hold/{name}.sh\"");
            out += &format!(
                "{{ [[ -n ${{1:-}} ]] && read -r _ <{file}; }} 2>/dev/null || {}",
                heredoc(&file, text)
            );
        }
        out + &format!("}}\n\ndrive() {{ {}; }}\nsupervise\n", driver.1)
    }
}
