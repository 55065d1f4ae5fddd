use serde::{Deserialize, Serialize};

use crate::config::settings::Runtime;
use crate::slurm::{Memory, TimeLimit};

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
}

impl PlacedGpu {
    /// `--gres` without its count.
    pub fn gres(&self) -> String {
        self.gres_type.as_ref().map_or("gpu".into(), |name| format!("gpu:{name}"))
    }
}

impl Placement {
    pub fn place(&self) -> String {
        format!("{}/{}", self.site, self.partition)
    }

    pub fn gpus_per_node(&self) -> u32 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.count)
    }

    /// "2x(H100:2, 16 CPUs, 125 GiB)".
    pub fn resources(&self) -> String {
        let parts = [
            self.gpu.as_ref().map(|gpu| format!("{}:{}", gpu.name, gpu.count)),
            self.cpus.map(|cpus| crate::text::count(cpus, "CPU")),
            self.memory.map(|memory| memory.to_string()),
        ];
        format!("{}x({})", self.nodes, crate::text::list(parts.into_iter().flatten()))
    }

    pub fn time_limit(&self) -> String {
        let limit = self.time.map_or("none requested".into(), |limit| limit.to_string());
        format!("{limit} ({})", self.time_origin)
    }
}
