//! The files of one job, which the runner reads from the job's directory.

use serde::{Deserialize, Serialize};

use crate::base::shell;
use crate::base::shell::{export, heredoc, quote};
use crate::model::plan::Placement;
use crate::model::settings::Scope;
use crate::model::task::{
    Hook, Process, StorageMount, Task, UtilizationPolicy, is_bucket_variable,
};

/// A managed job's is stored, so it holds no secret.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobSpec {
    /// The allocation's or the launch's name, and where it runs.
    pub(super) owner: String,
    site: String,
    partition: String,
    user: String,
    pub identity: Identity,
    nodes: u32,
    /// Per node; 0 shares the nodes and sees all their GPUs.
    pub gpus: u32,
    setup: Option<String>,
    pub(super) run: Option<String>,
    run_on_head: bool,
    keep_going: bool,
    cwd: Option<String>,
    pub(super) variables: Vec<(String, String)>,
    processes: Vec<Process>,
    pub options: JobOptions,
    pub placed: Vec<Placed>,
    /// Paths that were just made, which a node may remember as missing.
    pub new_paths: Vec<String>,
    /// The stores and buckets that it must find, on the host.
    #[serde(default)]
    pub links: Vec<StorageMount>,
    /// These two are for the hold's own job, number 0.
    #[serde(default)]
    pub hooks: Vec<Hook>,
    #[serde(default)]
    pub has_buckets: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    policy: Option<UtilizationPolicy>,
}

/// What `SKYPILOT_TASK_ID` and its kin are made of.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    /// The job's number follows it.
    pub stem: String,
    pub managed: Option<super::managed::ManagedIdentity>,
}

/// What the settings say of how a job runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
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
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    /// Absolute, or below a managed job's snapshot.
    pub kept_at: String,
    pub shown_at: String,
}

/// Each file's name and text.
type Files = Vec<(String, String)>;

impl JobSpec {
    /// A job with all the placement's GPUs.
    pub fn new(task: &Task, owner: &str, placement: &Placement, user: &str, stem: String) -> Self {
        let links = if placement.image.is_none() { task.storage() } else { Vec::new() };
        Self {
            owner: owner.into(),
            site: placement.site.clone(),
            partition: placement.partition.clone(),
            user: user.into(),
            identity: Identity { stem, managed: None },
            nodes: task.nodes(),
            gpus: placement.gpus_per_node(),
            // Each node makes its links in a setup, even one on which `run` does nothing.
            setup: task.setup.clone().or((!links.is_empty()).then(String::new)),
            links,
            hooks: task.hooks.clone(),
            has_buckets: task.storage().iter().any(|mount| mount.url().is_some()),
            run: task.run.clone(),
            policy: task.policy,
            run_on_head: task.run_on_head,
            keep_going: task.keep_going,
            cwd: task.cwd.clone(),
            variables: task
                .variables
                .plain()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            processes: task.processes.clone(),
            ..Self::default()
        }
    }

    /// Takes the partition and the GPUs of another placement on the same site.
    pub fn refit(&mut self, placement: &Placement) {
        (self.partition, self.gpus) = (placement.partition.clone(), placement.gpus_per_node());
    }

    fn has_setup(&self) -> bool {
        self.setup.is_some() || !self.placed.is_empty()
    }

    /// False for a task that only holds nodes.
    pub fn has_work(&self) -> bool {
        self.has_setup() || self.run.is_some()
    }

    /// The first rank of each node, where there are several.
    fn first_ranks(&self) -> impl Iterator<Item = usize> {
        let all = &self.processes;
        (0..all.len()).filter(|rank| *rank == 0 || all[rank - 1].node != all[*rank].node)
    }

    /// Shell text that ends the ranks with nothing to do. They still hold their GPUs until the others end.
    fn idle_ranks(&self) -> String {
        if self.run_on_head {
            "[ \"$TOW_PHASE\" = setup ] || [ \"$TOW_RANK\" = 0 ] || exit 0\n".into()
        } else if self.has_setup() && !self.processes.is_empty() {
            // The runner of an allocation that is older than `per_host` starts a setup for each rank.
            let firsts: String =
                self.first_ranks().map(|rank| format!(" | setup-{rank}")).collect();
            format!("case $TOW_PHASE-$TOW_RANK in run-*{firsts}) ;; *) exit 0 ;; esac\n")
        } else {
            String::new()
        }
    }

    /// Shell text that sets SkyPilot's variables for the task.
    fn own_variables(&self) -> String {
        let Identity { stem, managed } = &self.identity;
        let ids = match managed {
            Some(managed) => managed.render(stem),
            None => format!("export SKYPILOT_TASK_ID={}_\"${{TOW_JOB##*/}}\"\n", quote(stem)),
        };
        ids + &cluster_variables(&self.owner, &self.site, &self.partition, &self.user)
    }

    /// Shell text that sets those, and then the task's own but for the secrets.
    pub(super) fn variables_text(&self) -> String {
        let own: String = self.variables.iter().map(|(name, value)| export(name, value)).collect();
        self.own_variables() + &own
    }

    /// The same for an `event_callback`.
    pub(super) fn callback_variables(&self, task_name: &str) -> String {
        self.variables_text()
            + &export("TASK_NAME", task_name)
            + &export("CLUSTER_NAME", &self.owner)
    }

    /// The text of `env.sh`. With `has_secrets`, it reads the file `secrets`. It ends with the shell text `closing`.
    fn environment(&self, has_secrets: bool, closing: &str) -> String {
        let mut env: String = (self.placed.iter())
            .map(|mount| {
                let base = if mount.kept_at.starts_with('/') { "" } else { "\"$TOW_SNAPSHOT\"/" };
                format!("tow_place {base}{}\n", shell::join([&mount.kept_at, &mount.shown_at]))
            })
            .collect();
        if !self.new_paths.is_empty() {
            env.insert_str(0, &format!("tow_notice {}\n", shell::join(&self.new_paths)));
        }
        env.insert_str(0, &self.idle_ranks());
        env.extend(self.links.iter().map(super::storage::link));
        env += &self.own_variables();
        if has_secrets {
            // They are gone when a setup is repeated after a requeue.
            env += "[ -n \"${TOW_AGAIN:-}\" ] || . \"$TOW_JOB/secrets\" || exit\n";
        }
        env.extend(self.variables.iter().map(|(name, value)| export(name, value)));
        if !self.processes.is_empty() {
            env += "case $TOW_PHASE-$TOW_RANK in\n";
            for (rank, process) in self.processes.iter().enumerate() {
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
        env.extend(self.cwd.as_deref().map(super::change_directory));
        env + closing
    }

    /// The files of job 0: the variables of the hooks and of the buckets' mounts, and the hooks. Empty if there are neither.
    fn hold_files(&self, has_secrets: bool, closing: &str) -> Files {
        if self.hooks.is_empty() && !self.has_buckets {
            return Vec::new();
        }
        let plain = Self {
            run_on_head: false,
            processes: Vec::new(),
            placed: Vec::new(),
            new_paths: Vec::new(),
            ..self.clone()
        };
        let (mut files, mut list) =
            (vec![("env.sh".into(), plain.environment(has_secrets, closing))], String::new());
        for (number, Hook { run, events, timeout }) in (1..).zip(&self.hooks) {
            files.push((format!("hook-{number}.sh"), run.clone()));
            list += &format!(
                "{number} {timeout} {}\n",
                shell::join(events.iter().map(ToString::to_string))
            );
        }
        files.extend((!list.is_empty()).then(|| ("hooks".into(), list)));
        files
    }

    /// `needs` is the line `NODES GPUS SETUP RUN PATIENCE NODE_OF_EACH_RANK...`, for `load_job` in `job.sh`.
    fn files(&self, has_secrets: bool, closing: &str) -> Files {
        let setup = match (self.has_setup(), self.options.setup_together) {
            (false, _) => "-",
            (true, true) => "together",
            (true, false) => "head-first",
        };
        let run = if self.run.is_some() { "run" } else { "-" };

        let patience = match (self.keep_going, self.processes.is_empty()) {
            (true, _) => "never",
            (false, true) => "0",
            // Long enough for ranks that fail alike to each tell their own code.
            (false, false) => "10",
        };
        let hosts: String =
            self.processes.iter().map(|process| format!(" {}", process.node)).collect();

        let gpus = if hosts.is_empty() { self.gpus } else { 0 };
        let mut files = vec![
            ("needs", format!("{} {gpus} {setup} {run} {patience}{hosts}\n", self.nodes)),
            ("env.sh", self.environment(has_secrets, closing)),
        ];
        files.extend((gpus < self.gpus).then(|| ("whole", "\n".into())));
        files.extend(
            self.policy.map(|own| ("policy", format!("{} {}\n", own.least_use, own.window))),
        );
        files.extend(self.options.keep_daemons.then(|| ("keep-daemons", "\n".into())));
        files
            .extend(self.has_setup().then(|| ("setup.sh", self.setup.clone().unwrap_or_default())));
        files.extend(self.run.clone().map(|script| ("run.sh", script)));
        files.into_iter().map(|(name, text)| (name.into(), text)).collect()
    }

    /// Commands that write the files into `$job`, for people to read. The job inherits any secrets.
    pub(super) fn heredocs(&self, closing: &str) -> String {
        let write = |dir: &str, files: Files| {
            files
                .iter()
                .map(|(name, text)| heredoc(&format!("\"{dir}/{name}\""), text))
                .collect::<String>()
        };
        let own = write("$hold/jobs/0", self.hold_files(false, closing));
        let make = if own.is_empty() { "" } else { "mkdir -p \"$hold/jobs/0\"\n" };
        write("$job", self.files(false, closing)) + make + &own
    }
}

/// Commands that write a job's files into `$job` with builtins alone: quick, and a secret never shows in
/// a process list. The umask must be 077.
pub fn write_job<'a>(job: &JobSpec, secrets: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    write("$job", secrets, |has_secrets| job.files(has_secrets, ""))
}

/// The same for job 0, in a hold's directory. Its secrets stay for as long as the hold, so it gets only those that it needs.
pub fn write_hold_job<'a>(
    job: &JobSpec,
    secrets: impl Iterator<Item = (&'a str, &'a str)>,
) -> String {
    if job.hooks.is_empty() && !job.has_buckets {
        return String::new();
    }
    let secrets = secrets.filter(|(name, _)| !job.hooks.is_empty() || is_bucket_variable(name));
    "mkdir -p jobs/0 || exit\n".to_string()
        + &write("jobs/0", secrets, |has_secrets| job.hold_files(has_secrets, ""))
}

fn write<'a>(
    dir: &str,
    secrets: impl Iterator<Item = (&'a str, &'a str)>,
    files: impl FnOnce(bool) -> Files,
) -> String {
    let secrets: String = secrets.map(|(name, value)| export(name, value)).collect();
    let mut files = files(!secrets.is_empty());
    files.extend((!secrets.is_empty()).then(|| ("secrets".into(), secrets)));
    files
        .iter()
        .map(|(name, text)| format!("printf %s {} >\"{dir}/{name}\" || exit\n", quote(text)))
        .collect()
}

pub fn cluster_variables(owner: &str, site: &str, partition: &str, user: &str) -> String {
    let info = serde_json::json!({"cluster_name": owner, "cloud": "Slurm", "region": site, "zone": partition});
    export("SKYPILOT_CLUSTER_INFO", &info.to_string()) + &export("SKYPILOT_USER", user)
}
