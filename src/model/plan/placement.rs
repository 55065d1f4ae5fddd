use serde::{Deserialize, Serialize};

use crate::model::settings::{MemoryForm, Runtime};
use crate::model::slurm::reason::Figure;
use crate::model::slurm::{Memory, TimeLimit};

/// A site, a partition, and what is asked of each node there.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub site: String,
    /// Empty leaves the choice to Slurm.
    pub partition: String,
    pub nodes: u32,
    pub gpu: Option<PlacedGpu>,
    pub cpus: Option<u32>,
    pub memory: Option<Memory>,
    pub time: Option<TimeLimit>,
    /// Where the limit came from, or why there is none.
    pub time_origin: String,
    pub image: Option<String>,
    #[serde(default)]
    pub runtime: Option<Runtime>,
    #[serde(default)]
    pub memory_form: MemoryForm,
    /// How many of `cpus` make a core, and how many threads Slurm holds for each. 0 is unknown.
    #[serde(default)]
    pub cpus_per_core: u32,
    #[serde(default)]
    pub threads_per_cpu: u32,
    /// What the smallest node has, if the job holds whole nodes whatever it asks for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub whole_node: Option<NodeSize>,
    /// The rest of `cpus`, `memory` and `time` is Towline's choice.
    #[serde(default)]
    pub stated: Option<Stated>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeSize {
    pub gpus: u32,
    pub threads: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Stated {
    pub cpus: Option<u32>,
    pub memory: Option<Memory>,
    pub time: Option<TimeLimit>,
    #[serde(default)]
    pub names_partition: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PlacedGpu {
    /// As listings show it.
    pub name: String,
    /// As the site spells it, or the site's alias for it; later requests are matched against this.
    pub model: String,
    pub gres_type: Option<String>,
    pub constraint: Option<String>,
    pub count: u32,
    /// Nodes with other models, which a request that names no type must keep off.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_nodes: Vec<String>,
}

impl PlacedGpu {
    /// `--gres` without its count.
    pub fn gres(&self) -> String {
        self.gres_type.as_ref().map_or("gpu".into(), |name| format!("gpu:{name}"))
    }
}

impl Placement {
    pub fn place(&self) -> String {
        self.place_in(&self.partition)
    }

    /// A plain script's partition is empty until Slurm has accepted a trial.
    pub fn place_in(&self, partition: &str) -> String {
        if partition.is_empty() { self.site.clone() } else { format!("{}/{partition}", self.site) }
    }

    pub fn gpus_per_node(&self) -> u32 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.count)
    }

    /// "2x(H100:2, 16 CPUs, 125 GiB)".
    pub fn resources(&self) -> String {
        let parts = [
            self.gpu.as_ref().map(|gpu| format!("{}:{}", gpu.name, gpu.count)),
            self.cpus.map(|cpus| crate::base::text::count(cpus, "CPU")),
            self.memory.map(|memory| memory.to_string()),
        ];
        format!("{}x({})", self.nodes, crate::base::text::list(parts.into_iter().flatten()))
    }

    /// Takes back Towline's choice of a figure, for a site that will not have it. Returns whether
    /// there was one.
    pub fn leave_to_site(&mut self, figure: Figure) -> bool {
        let (Some(stated), before) = (self.stated, (self.time, self.cpus, self.memory)) else {
            return false;
        };
        match (figure, self.time) {
            (Figure::Time, Some(limit)) if stated.time.is_none() => {
                self.time = None;
                self.time_origin = format!("Slurm refused {limit}, so the site's default applies");
            }
            (Figure::Time, _) => {}
            (Figure::Cpus, _) => self.cpus = self.cpus.and(stated.cpus),
            (Figure::Memory, _) => self.memory = self.memory.and(stated.memory),
        }
        before != (self.time, self.cpus, self.memory)
    }

    /// Halves the CPUs and memory that Towline chose. Returns whether that changed anything.
    pub(super) fn halve(&mut self) -> bool {
        let (stated, before) = (self.stated.unwrap_or_default(), (self.cpus, self.memory));
        let core = self.cpus_per_core.max(1);
        self.cpus =
            self.cpus.map(|all| (all / 2 / core * core).max(stated.cpus.unwrap_or(core)).min(all));
        self.memory = self
            .memory
            .map(|all| Memory(all.0 / 2).max(stated.memory.unwrap_or(Memory(1024))).min(all));
        before != (self.cpus, self.memory)
    }

    pub fn time_limit(&self) -> String {
        let limit = self.time.map_or("none requested".into(), |limit| limit.to_string());
        format!("{limit} ({})", self.time_origin)
    }
}
