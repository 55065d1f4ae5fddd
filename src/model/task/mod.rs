//! SkyPilot's task language: what a user asks to run, and on what.

mod accelerators;
pub mod envfile;
mod files;
mod header;
mod hooks;
mod image;
mod launchable;
mod launchers;
mod overrides;
mod parse;
mod policy;
mod pool;
mod quantity;
mod ranks;
mod recovery;
mod reference;
mod resources;
mod storage;
mod sweep;
mod tools;
mod variables;

pub use accelerators::{GpuChoice, GpuRequest};
pub use files::{Destination, Mount, Source, Volume, Workdir};
pub use header::Header;
pub use hooks::{Hook, HookEvent};
pub use image::Image;
pub use launchable::Purpose;
pub use overrides::Overrides;
pub use parse::{MAX_NODES, check_size, documents, from_fields, is_task_file, parse};
pub use policy::UtilizationPolicy;
pub use pool::{MOST_WORKERS, PoolSize, Share};
pub use quantity::{Cpus, MemoryRequest};
pub use ranks::{Meshes, Process, Selection, dimensions};
pub use recovery::{Recovery, SIGNALS, seconds};
pub use reference::{LOGIN_VARIABLES, Login, Reference, is_image_file};
pub use resources::Resources;
pub use storage::{Mode, Storage, StorageMount, is_bucket_variable, is_store_name};
pub use sweep::{MOST_JOBS, Member, Sweep};
pub use tools::{Machine, Tools};
pub use variables::{Assignment, MASK, MAX_VARIABLE_BYTES, Variables, check_environment};

use crate::model::settings::Layer;

#[derive(Debug, Clone, Default)]
pub struct Task {
    pub name: Option<String>,
    pub num_nodes: Option<u32>,
    /// Any one of these will do. Never empty once parsed.
    pub alternatives: Vec<Resources>,
    /// Whether earlier alternatives are preferred.
    pub ordered: bool,
    pub variables: Variables,
    pub workdir: Option<Workdir>,
    pub mounts: Vec<Mount>,
    pub volumes: Vec<Volume>,
    pub setup: Option<String>,
    pub run: Option<String>,
    pub hooks: Vec<Hook>,
    /// A managed job's `event_callback`.
    pub callback: Option<String>,
    /// The seconds after which a managed job that has not started is cancelled.
    pub start_within: Option<u32>,
    pub policy: Option<UtilizationPolicy>,
    pub meshes: Meshes,
    /// It describes the workers of a pool of this size.
    pub pool: Option<PoolSize>,
    /// `run` starts on the first node alone, as an sbatch script does.
    pub run_on_head: bool,
    /// The dimensions of the processes on each node, from which `processes` is made.
    pub per_host: Vec<(String, u32)>,
    /// Empty means one on each of its nodes.
    pub processes: Vec<Process>,
    /// Where `run` starts, if not in the workdir.
    pub cwd: Option<String>,
    /// Let the other ranks finish when one fails.
    pub keep_going: bool,
    /// Import the image anew, though the site has a copy.
    pub pull: bool,
    /// Weakest first: the task's `config:`, then flags.
    pub settings: Vec<Layer>,
}

impl Task {
    /// The task that a bare command stands for.
    pub fn command(text: &str) -> Self {
        Self {
            name: Some("sky-cmd".into()),
            run: Some(text.to_string()).filter(|text| !text.trim().is_empty()),
            alternatives: vec![Resources::default()],
            ..Self::default()
        }
    }

    /// Each rank's coordinates, if it has them.
    pub fn points(&self) -> Vec<String> {
        self.processes.iter().map(|process| process.point.clone()).collect()
    }

    pub fn nodes(&self) -> u32 {
        self.num_nodes.unwrap_or(self.meshes.values().sum::<u32>().max(1))
    }
}

#[cfg(test)]
mod tests;
