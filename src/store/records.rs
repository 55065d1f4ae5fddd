//! What is stored, as JSON. A field may be added with a default; none may change its meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::SiteKey;
use crate::base::error::Result;
use crate::model::autostop::Autostop;
use crate::model::plan::Placement;
use crate::model::settings::HostMount;
use crate::model::state::{JobState, PortForward, Reason};
use crate::model::task::{Destination, Hook, Meshes, Process, Selection, StorageMount, Task};
use crate::script::{Blueprint, JobOptions, Placed, layout};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AllocationRecord {
    /// The name and a random suffix; also the last part of `dir`.
    pub id: String,
    pub name: String,
    pub sites_file: PathBuf,
    pub dir: String,
    /// Counts the Slurm jobs that have served this directory.
    pub hold: u32,
    pub placement: Placement,
    /// The task's volumes by container path, which are fixed while the nodes are held.
    pub volumes: BTreeMap<String, HostMount>,
    pub real_home: bool,
    #[serde(default)]
    pub blueprint: Blueprint,
    #[serde(default)]
    pub recipe: Recipe,
    #[serde(default)]
    pub autostop: Autostop,
    #[serde(default)]
    pub forwards: Vec<PortForward>,
    #[serde(default)]
    pub meshes: Meshes,
    /// The runner's directory on the nodes' own disks.
    #[serde(default)]
    pub scratch: String,
    pub user: String,
    pub launched_at: i64,
    /// When to stop waiting in the queue.
    pub give_up_at: Option<i64>,
    pub slurm_id: Option<String>,
    pub phase: Phase,
    pub nodes: Vec<String>,
    pub addresses: Vec<String>,
    /// The user has asked for the nodes to be given back, and the name to be freed.
    pub released: bool,
    /// When it was found to have ended for being idle.
    #[serde(default)]
    pub idled_at: Option<i64>,
    /// The nodes are to be given back, and the name kept.
    #[serde(default)]
    pub stopped: bool,
    /// Where Slurm has it, which a submit filter may have chosen.
    #[serde(default)]
    pub partition: Option<String>,
    /// False for a hold of the first release, in which each job is a step that ends with all it started.
    #[serde(default)]
    pub has_workers: bool,
    /// Why it is being taken out of the queue, if it is.
    #[serde(default)]
    pub withdrawing: Option<String>,
    /// Set for as long as its launch may still go on to another place.
    #[serde(default)]
    pub fallback: Option<Fallback>,
}

/// What a daemon needs to go on with a launch that another began.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    /// As for `/v1/launch`, but for its secrets. `None` if its task's text holds one.
    pub request: Option<serde_json::Value>,
    pub cwd: PathBuf,
    /// The command's variables that say where its settings and sites are.
    pub env: BTreeMap<String, String>,
    /// Each is `SITE/PARTITION`.
    pub tried: BTreeSet<String>,
    pub has_others: bool,
    /// It starts over when no place is left.
    #[serde(default)]
    pub retries: bool,
    /// What the user has set since the launch. It beats each place's own.
    #[serde(default)]
    pub autostop: Option<Autostop>,
    /// The ports whose forwards the user has removed since the launch.
    #[serde(default)]
    pub closed_ports: BTreeSet<u16>,
    /// The number of the launch's own job, which it keeps from place to place.
    pub job: Option<u32>,
    /// The name had files before this launch.
    pub keeps_files: bool,
    /// The id of its race, if it is queued on several sites at once. Of the rest, only `job` counts then.
    #[serde(default)]
    pub race: Option<String>,
}

/// What the last launch asked for, as far as `start`, `sync` and sessions need it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub setup: Option<String>,
    #[serde(flatten)]
    pub options: JobOptions,
    pub placed: Vec<Placed>,
    #[serde(default)]
    pub hooks: Vec<Hook>,
    pub variables: Vec<(String, String)>,
    /// Only their names.
    pub secrets: Vec<String>,
    /// Where local files went, and where they came from.
    pub trees: Vec<(Destination, PathBuf)>,
}

impl Recipe {
    pub fn remember(&mut self, trees: Vec<(Destination, PathBuf)>) {
        self.trees.retain(|(old, _)| trees.iter().all(|(new, _)| new != old));
        self.trees.extend(trees);
    }

    /// A task with no setup leaves the last one standing, since that made the container what it is. So with hooks.
    pub fn learn(&mut self, task: &Task, options: JobOptions, placed: &[Placed]) {
        if task.setup.is_some() {
            (self.setup, self.options.setup_together) =
                (task.setup.clone(), options.setup_together);
        }
        if !task.hooks.is_empty() {
            self.hooks.clone_from(&task.hooks);
        }
        self.options.keep_daemons = options.keep_daemons;
        self.placed.retain(|old| placed.iter().all(|new| new.shown_at != old.shown_at));
        self.placed.extend_from_slice(placed);
        self.variables.retain(|(name, _)| task.variables.get(name).is_none());
        self.variables
            .extend(task.variables.plain().map(|(name, value)| (name.into(), value.into())));
        self.secrets.retain(|name| task.variables.get(name).is_none());
        self.secrets.extend(task.variables.secrets().map(|(name, _)| name.into()));
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Phase {
    /// Stored before sbatch runs. The job may or may not exist.
    #[default]
    Submitting,
    Queued {
        reason: String,
        expected_start: Option<i64>,
    },
    /// Slurm has given the nodes. `ready` follows once the runner takes jobs.
    Running {
        head: String,
        ends_at: Option<i64>,
        ready: bool,
    },
    Ended {
        why: String,
        details: Vec<String>,
    },
}

impl AllocationRecord {
    /// The Slurm job's name, by which it can always be found again.
    pub fn tag(&self) -> String {
        format!("{}-{}", self.id, self.hold)
    }

    pub fn site_key(&self) -> SiteKey {
        SiteKey { name: self.placement.site.clone(), file: self.sites_file.clone() }
    }

    /// The directory of its present hold.
    pub fn hold_dir(&self) -> layout::Hold {
        layout::Hold::new(&self.dir, self.hold)
    }

    pub fn job_dir(&self, job: &JobRecord) -> String {
        layout::Hold::new(&self.dir, job.hold).job(job.id)
    }

    pub fn workdir(&self) -> String {
        layout::workdir(&self.dir)
    }

    /// The stores and buckets that its jobs must make links to. A container has them mounted.
    pub fn links(&self) -> Vec<StorageMount> {
        if self.placement.image.is_some() { Vec::new() } else { self.blueprint.mounts.all.clone() }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. })
    }

    pub fn is_leaving(&self) -> bool {
        self.released || self.stopped
    }

    /// The same allocation, about to be submitted again.
    pub fn for_hold(self, hold: u32) -> Self {
        Self {
            hold,
            give_up_at: None,
            slurm_id: None,
            phase: Phase::Submitting,
            nodes: Vec::new(),
            addresses: Vec::new(),
            stopped: false,
            partition: None,
            withdrawing: None,
            fallback: None,
            ..self
        }
    }

    /// With `one_host`, a mesh stands for its first node.
    pub fn processes(&self, selection: &Selection, one_host: bool) -> Result<Vec<Process>> {
        let mut processes = selection.processes(
            self.placement.nodes,
            self.placement.gpus_per_node(),
            &self.meshes,
        )?;
        let first = processes[0].node;
        processes.retain(|process| !one_host || selection.all || process.node == first);
        Ok(processes)
    }

    /// Whether the name is free for a fresh directory.
    pub fn is_done(&self) -> bool {
        self.released && self.has_ended()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: u32,
    pub hold: u32,
    pub name: Option<String>,
    pub user: String,
    pub nodes: u32,
    /// Per node; 0 if the job names none.
    pub gpus: u32,
    pub git_commit: Option<String>,
    pub state: JobState,
    pub submitted_at: i64,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
    pub exit_code: Option<i32>,
    pub failed_rank: Option<u32>,
    pub cancel_requested: bool,
    /// Each rank's coordinates, for a job that was given a selection.
    #[serde(default)]
    pub points: Vec<String>,
    /// `None` for a rank that was stopped, or never started.
    #[serde(default)]
    pub rank_codes: Vec<Option<i32>>,
    /// Set if Slurm, the kernel or the loss of a worker ended it.
    #[serde(default)]
    pub reason: Option<Reason>,
    /// What it leaves running outlives it.
    #[serde(default)]
    pub keeps_daemons: bool,
}

impl JobRecord {
    pub fn ranks(&self) -> u32 {
        self.nodes.max(self.points.len() as u32)
    }
}
