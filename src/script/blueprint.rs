//! What a batch script takes from the task and the settings, and the script that is made of it.

use serde::{Deserialize, Serialize};

use super::container::{self, Container, Image};
use super::{FORMAT, Mounts, directives};
use crate::base::shell::{self, assign};
use crate::model::plan::Placement;
use crate::model::settings::{Runtime, Scope};

pub struct Batch<'a> {
    pub placement: &'a Placement,
    pub scope: &'a Scope,
    pub container: Option<Container>,
    pub mounts: Mounts,
}

/// It is stored, so that the same nodes can be asked for again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Blueprint {
    /// Each option with its value, but for the job's name.
    options: Vec<(String, Option<String>)>,
    variables: Stored<Variables>,
    runtime: Option<Runtime>,
    /// Whether the image takes a password.
    pub logs_in: bool,
    #[serde(default)]
    pub mounts: Mounts,
    /// Each node has a home and a workdir of its own.
    #[serde(default)]
    pub node_workdirs: bool,
}

/// A part of a script, as it is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Stored<T> {
    /// Format 1 kept the shell text itself. The parts in `sh/` go on reading its variables.
    Rendered(String),
    Values(Box<T>),
}

impl<T> Default for Stored<T> {
    fn default() -> Self {
        Self::Rendered(String::new())
    }
}

impl<T> Stored<T> {
    pub(super) fn render(&self, render: impl FnOnce(&T) -> String) -> String {
        match self {
            Self::Rendered(text) => text.clone(),
            Self::Values(values) => render(values),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Variables {
    /// Its name, unless it is a managed job.
    allocation: String,
    private_home: bool,
    tmpdir: String,
    /// Empty if Slurm hands out no devices.
    gres: String,
    gpus_per_node: u32,
    cpus_per_core: u32,
    /// The user stated no amount.
    chose_memory: bool,
    /// How many seconds before the time limit a warning may come.
    warned_at: u32,
    step_options: Vec<String>,
    image: Option<Image>,
}

impl Variables {
    fn render(&self) -> String {
        let Self { gpus_per_node, cpus_per_core, warned_at, .. } = self;
        [
            format!("TOW_PRIVATE_HOME={}\n", if self.private_home { "$dir/home" } else { "" }),
            if self.allocation.is_empty() {
                String::new()
            } else {
                assign("allocation", &self.allocation)
            },
            assign("tmp", &self.tmpdir),
            assign("gres", &self.gres),
            format!("gpus_per_node={gpus_per_node}\ncpus_per_core={cpus_per_core}\n"),
            assign("chose_memory", if self.chose_memory { "1" } else { "" }),
            format!("warned_at={warned_at}\nstep_options=({})\n", shell::join(&self.step_options)),
            self.image.as_ref().map(Image::render).unwrap_or_default(),
        ]
        .concat()
    }
}

impl Batch<'_> {
    /// `allocation` is its name, if it has one.
    pub fn blueprint(&self, allocation: &str) -> Blueprint {
        let Self { placement, scope, container, mounts } = self;
        let gpu = placement.gpu.as_ref().filter(|_| !scope.omits("gres"));
        let variables = Variables {
            allocation: allocation.into(),
            private_home: scope.real_home != Some(true),
            tmpdir: scope.tmpdir.clone().unwrap_or_default(),
            gres: gpu.map(|gpu| gpu.gres()).unwrap_or_default(),
            gpus_per_node: placement.gpus_per_node(),
            cpus_per_core: placement.cpus_per_core.max(1),
            chose_memory: placement.memory.is_some()
                && placement.stated.is_some_and(|own| own.memory.is_none()),
            warned_at: warning_lead(scope).unwrap_or(0),
            step_options: directives::arguments(&scope.srun_options).collect(),
            image: container.as_ref().map(|container| container.image.clone()),
        };
        Blueprint {
            options: directives::directives(placement, scope),
            variables: Stored::Values(variables.into()),
            runtime: container.as_ref().map(|container| container.runtime),
            logs_in: container.as_ref().is_some_and(|container| container.login.is_some()),
            mounts: mounts.clone(),
            node_workdirs: scope.node_workdirs == Some(true) && placement.nodes > 1,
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
pub(super) fn body(part: &str) -> &str {
    part.strip_prefix("# shellcheck shell=bash")
        .or(part.strip_prefix("#!/bin/bash"))
        .unwrap_or(part)
}

// The scripts that a batch script writes out, where they have several parts.
pub(super) const WORKER: &str = concat!(
    part!("processes"),
    part!("share_scratch"),
    part!("gpus"),
    part!("ranks"),
    part!("node_hooks"),
    part!("gpu_readings"),
    part!("memory"),
    part!("sampler"),
    part!("stacks"),
    part!("examine"),
    part!("breakpoints"),
    part!("worker")
);
pub(super) const ENTER: &str = concat!(part!("inherit"), part!("enter"));
pub(super) const TOOLS: &str = concat!("#!/bin/bash -p\n", part!("gpus"), part!("slurm_tools"));

pub(super) const MOUNTER: &str = concat!(part!("bucket_tools"), part!("fuse"), part!("mounter"));
pub(super) const COPIER: &str =
    concat!(part!("bucket_tools"), part!("bucket_copies"), part!("mounter"));

/// What the script does once its nodes are ready: its groups of parts, and the function to call.
pub(super) struct Driver(pub &'static [&'static [&'static str]], pub &'static str);

pub(super) const HOLD: Driver = Driver(
    &[&[part!("queue"), part!("runner"), part!("lifetime"), part!("restore")]],
    "hold_nodes",
);
pub(super) const ONCE: Driver = Driver(&[&[part!("once")]], "run_once");

impl Blueprint {
    /// The options as a command line, where they beat any `SBATCH_*` variable of the login shell.
    pub fn arguments(&self, job_name: &str) -> Vec<String> {
        directives::named(job_name, &self.options).map(directives::argument).collect()
    }

    /// For a plain script, whose own lines say the rest.
    pub fn of_script(scope: &Scope) -> Self {
        Self {
            options: directives::switched_on(&scope.sbatch_options).collect(),
            ..Self::default()
        }
    }

    /// Like `arguments`, with no name but one among its options.
    pub fn own_arguments(&self) -> Vec<String> {
        self.options.iter().cloned().map(directives::argument).collect()
    }

    pub(super) fn option_names(&self) -> Vec<&str> {
        self.options.iter().map(|(name, _)| name.as_str()).collect()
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

    pub fn options(&self) -> &[(String, Option<String>)] {
        &self.options
    }

    /// Asks for the nodes that `other` asks for, and keeps its own image, mounts and home.
    pub fn refit(&mut self, other: Self) {
        self.options = other.options;
        if let (Stored::Values(own), Stored::Values(new)) = (&mut self.variables, other.variables) {
            (own.gres, own.gpus_per_node) = (new.gres, new.gpus_per_node);
            (own.cpus_per_core, own.chose_memory) = (new.cpus_per_core, new.chose_memory);
        }
    }

    /// The script that holds an allocation's nodes and serves its jobs. `dir` is the allocation's
    /// directory, and `hold` the one below it that belongs to this Slurm job.
    pub fn allocation(&self, job_name: &str, dir: &str, hold: &str) -> String {
        let places =
            assign("dir", dir) + &assign("hold", hold) + "TOW_WORKDIR=$dir/home/sky_workdir\n";
        self.script(job_name, &places, "", &HOLD)
    }

    pub(super) fn script(
        &self,
        job_name: &str,
        places: &str,
        task: &str,
        driver: &Driver,
    ) -> String {
        // Hooks and traps call functions by name, which shellcheck cannot follow.
        let mut out = String::from("#!/bin/bash\n# shellcheck disable=SC2317\n");
        for (name, value) in directives::named(job_name, &self.options) {
            let value = value.map(|value| format!("={}", shell::directive_value(&value)));
            out += &format!("#SBATCH --{name}{}\n", value.unwrap_or_default());
        }
        out += &format!("\n# Written by Towline, format {FORMAT}.\n{}", body(part!("profile")));
        out += &format!(
            "take_variables in-job < <(/usr/bin/env -0)\n\n{places}{}{task}",
            self.variables.render(Variables::render)
        );
        out += &self.mounts.render(self.runtime.is_some());
        // A job that a task submits inherits its variables.
        out += if self.node_workdirs {
            "export TOW_NODE_DIRS=$dir/nodes\n"
        } else {
            "unset TOW_NODE_DIRS\n"
        };
        out += "\n# From here on, nothing depends on the task.\n";
        let runtime = match self.runtime {
            Some(runtime) => [&container::scripts(runtime)[..], &[part!("session_tools")]].concat(),
            None => vec![part!("home"), part!("host")],
        };
        let first = [
            part!("files"),
            part!("scratch"),
            part!("share_scratch"),
            part!("logins"),
            part!("nodes"),
            part!("signals"),
            part!("node_dirs"),
        ];
        let mut jobs = vec![part!("workers"), part!("job"), part!("idle_gpus"), part!("hooks")];
        jobs.extend((!self.mounts.all.is_empty()).then_some(part!("storage")));
        jobs.extend(self.mounts.has_buckets().then_some(part!("buckets")));
        for part in [&first[..], &runtime, &jobs, &driver.0.concat(), &[part!("begin")]].concat() {
            out += body(part);
        }
        out += "\n";
        let mut scripts = vec![("worker.sh", WORKER), ("enter.sh", ENTER)];
        if driver.1 == HOLD.1 {
            scripts.push(("sessions.sh", part!("sessions")));
            scripts.push(("breakpoint.py", include_str!("breakpoint.py")));
        }
        if self.runtime.is_some() {
            scripts.push(("prepare_container.sh", part!("prepare_container")));
            scripts.extend([("uv.sh", part!("uv")), ("ray.sh", part!("ray"))]);
        } else {
            scripts.extend([("python.sh", part!("python")), ("mounts.sh", part!("mounts"))]);
            for (name, text) in [("tools", TOOLS), ("uv", part!("uv")), ("ray", part!("ray"))] {
                let copy = shell::with_input("tee \"$@\" >/dev/null", text);
                out += &format!("write_{name}() {{\n{copy}}}\n\n");
            }
        }
        if self.mounts.has_buckets() {
            scripts.push(("mounter.sh", if self.mounts.copies_buckets { COPIER } else { MOUNTER }));
        }
        out += "# write_scripts [missing]: all of them, or only those that are not there.\n# shellcheck disable=SC2120\nwrite_scripts() {\n";
        for (name, text) in scripts {
            let file = format!("\"$hold/{name}\"");
            out += &format!(
                "{{ [[ -n ${{1:-}} ]] && read -r _ <{file}; }} 2>/dev/null || {}",
                shell::with_input(&format!("copy_text >{file}"), text)
            );
        }
        out + &format!("}}\n\ndrive() {{ {}; }}\nsupervise\n", driver.1)
    }
}
