//! The files of one job, which the runner reads from the job's directory.

use crate::base::shell;
use crate::base::shell::{export, heredoc, quote};
use crate::model::plan::Placement;
use crate::model::settings::Scope;
use crate::model::task::Task;

pub struct JobSpec<'a> {
    pub task: &'a Task,
    pub allocation: &'a str,
    pub placement: &'a Placement,
    /// Per node; 0 shares the nodes and sees all their GPUs.
    pub gpus: u32,
    pub user: &'a str,
    /// Shell text that sets `SKYPILOT_TASK_ID` and its kin.
    pub identity: &'a str,
    pub options: JobOptions,
    pub placed: &'a [Placed],
    /// Paths that were just made, which a node may remember as missing.
    pub new_paths: &'a [String],
}

/// What the settings say of how a job runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct JobOptions {
    pub setup_together: bool,
    /// What the job leaves running outlasts it.
    #[serde(default)]
    pub keep_daemons: bool,
}

impl JobOptions {
    pub fn of(scope: &Scope) -> Self {
        Self {
            setup_together: scope.setup_together.unwrap_or(false),
            keep_daemons: scope.keep_daemons.unwrap_or(false),
        }
    }
}

/// A file mount that is kept in the shared directory, and shown on each node at another path.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Placed {
    /// Absolute, or below a managed job's snapshot.
    pub kept_at: String,
    pub shown_at: String,
}

pub struct JobFiles {
    files: Vec<(&'static str, String)>,
    secrets: String,
}

impl JobSpec<'_> {
    fn has_setup(&self) -> bool {
        self.task.setup.is_some() || !self.placed.is_empty()
    }

    /// False for a task that only holds nodes.
    pub fn has_work(&self) -> bool {
        self.has_setup() || self.task.run.is_some()
    }

    /// The first rank of each node, where there are several.
    fn first_ranks(&self) -> impl Iterator<Item = usize> {
        let all = &self.task.processes;
        (0..all.len()).filter(|rank| *rank == 0 || all[rank - 1].node != all[*rank].node)
    }

    /// Shell text that ends the ranks with nothing to do. They still hold their GPUs until the others end.
    fn idle_ranks(&self) -> String {
        if self.task.run_on_head {
            "[ \"$TOW_PHASE\" = setup ] || [ \"$TOW_RANK\" = 0 ] || exit 0\n".into()
        } else if self.has_setup() && !self.task.processes.is_empty() {
            // The runner of an allocation that is older than `per_host` starts a setup for each rank.
            let firsts: String =
                self.first_ranks().map(|rank| format!(" | setup-{rank}")).collect();
            format!("case $TOW_PHASE-$TOW_RANK in run-*{firsts}) ;; *) exit 0 ;; esac\n")
        } else {
            String::new()
        }
    }

    /// `with_secrets` keeps them in a file of their own; otherwise the job inherits them.
    pub fn files(&self, with_secrets: bool) -> JobFiles {
        let task = self.task;
        let setup = match (self.has_setup(), self.options.setup_together) {
            (false, _) => "-",
            (true, true) => "together",
            (true, false) => "head-first",
        };
        let run = if task.run.is_some() { "run" } else { "-" };

        let mut env: String = (self.placed.iter())
            .map(|mount| {
                let base = if mount.kept_at.starts_with('/') { "" } else { "\"$TOW_SNAPSHOT\"/" };
                format!("tow_place {base}{}\n", shell::join([&mount.kept_at, &mount.shown_at]))
            })
            .collect();
        if !self.new_paths.is_empty() {
            env.insert_str(0, &format!("tow_notice {}\n", shell::join(self.new_paths)));
        }
        env.insert_str(0, &self.idle_ranks());
        env += self.identity;
        env += &cluster_variables(self.allocation, self.placement, self.user);
        let secrets = task.variables.secrets().filter(|_| with_secrets);
        let secrets: String = secrets.map(|(name, value)| export(name, value)).collect();
        if !secrets.is_empty() {
            // They are gone when a setup is repeated after a requeue.
            env += "[ -n \"${TOW_AGAIN:-}\" ] || . \"$TOW_JOB/secrets\" || exit\n";
        }
        env.extend(task.variables.plain().map(|(name, value)| export(name, value)));
        if !task.processes.is_empty() {
            env += "case $TOW_PHASE-$TOW_RANK in\n";
            for (rank, process) in task.processes.iter().enumerate() {
                let own: String = process
                    .variables
                    .iter()
                    .map(|(name, value)| format!(" {name}={value}"))
                    .collect();
                env += &format!("  run-{rank}) export{own} ;;\n");
            }
            for (node, rank) in self.first_ranks().enumerate().filter(|_| self.has_setup()) {
                env += &format!(
                    "  setup-{rank}) export SKYPILOT_SETUP_NODE_RANK={node} SLURM_NODEID={node} ;;\n"
                );
            }
            env += "esac\n";
        }
        env.extend(task.cwd.as_deref().map(super::change_directory));
        let patience = match (task.keep_going, task.processes.is_empty()) {
            (true, _) => "never",
            (false, true) => "0",
            // Long enough for ranks that fail alike to each tell their own code.
            (false, false) => "10",
        };
        let hosts: String =
            task.processes.iter().map(|process| format!(" {}", process.node)).collect();

        let gpus = if hosts.is_empty() { self.gpus } else { 0 };
        let mut files = vec![
            ("needs", format!("{} {gpus} {setup} {run} {patience}{hosts}\n", task.nodes())),
            ("env.sh", env),
        ];
        files.extend((gpus < self.gpus).then(|| ("whole", "\n".into())));
        files.extend(self.options.keep_daemons.then(|| ("keep-daemons", "\n".into())));
        files
            .extend(self.has_setup().then(|| ("setup.sh", task.setup.clone().unwrap_or_default())));
        files.extend(task.run.clone().map(|script| ("run.sh", script)));
        JobFiles { files, secrets }
    }
}

/// For a job in an allocation, whose number follows `stem`.
pub fn job_identity(stem: &str) -> String {
    format!("export SKYPILOT_TASK_ID={}_\"${{TOW_JOB##*/}}\"\n", quote(stem))
}

pub fn cluster_variables(allocation: &str, placement: &Placement, user: &str) -> String {
    let info = serde_json::json!({
        "cluster_name": allocation,
        "cloud": "Slurm",
        "region": placement.site,
        "zone": placement.partition,
    });
    export("SKYPILOT_CLUSTER_INFO", &info.to_string()) + &export("SKYPILOT_USER", user)
}

impl JobFiles {
    /// With more shell text after the variables.
    pub(super) fn and(mut self, text: &str) -> Self {
        self.files
            .iter_mut()
            .filter(|(name, _)| *name == "env.sh")
            .for_each(|(_, env)| *env += text);
        self
    }

    /// Commands that write the files into `$job` with builtins alone: quick, and a secret never
    /// shows in a process list. The umask must be 077.
    pub fn write(&self) -> String {
        let secrets = Some(("secrets", &self.secrets)).filter(|(_, text)| !text.is_empty());
        let files = self.files.iter().map(|(name, text)| (*name, text)).chain(secrets);
        files
            .map(|(name, text)| format!("printf %s {} >\"$job/{name}\" || exit\n", quote(text)))
            .collect()
    }

    /// The same without secrets, for people to read.
    pub(super) fn heredocs(&self) -> String {
        self.files.iter().map(|(name, text)| heredoc(&format!("\"$job/{name}\""), text)).collect()
    }
}
