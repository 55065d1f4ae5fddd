//! Asks a site what it has.

use std::collections::HashMap;
use std::time::Instant;

use super::Site;
use crate::caller::Caller;
use crate::catalog::Catalog;
use crate::config::settings::Runtime;
use crate::error::Result;
use crate::plan::SiteFacts;
use crate::slurm::{node, partition};
use crate::{locked, timing};

const SETUP: &str = "section environment; env -0
section pyxis; [[ $(srun --help 2>&1) != *--container-image* ]] || echo yes
section apptainer; command -v apptainer singularity
section config; scontrol show config || exit
section specialised; scontrol --oneliner show node | grep -E 'CoreSpecCount|CPUSpecList|MemSpecLimit'
";

const LIMITS: &str = "section partitions; scontrol --all --oneliner show partition || exit
section reservations; SLURM_TIME_FORMAT=%s scontrol --oneliner show reservation
section now; printf '%(%s)T' -1
";

/// What seldom changes, and is slow to ask for on a large site.
#[derive(Clone)]
pub struct Setup {
    read_at: Instant,
    environment: HashMap<String, String>,
    runtimes: Vec<Runtime>,
    config: String,
    specialised: String,
}

fn sinfo() -> String {
    format!("section nodes; sinfo --noheader --Node --Format='{}' || exit\n", node::FORMAT)
}

impl Site {
    /// The nodes alone, in one Slurm call.
    pub async fn catalog(&self, caller: &Caller) -> Result<Catalog> {
        let output = self.answered(self.pool.run(caller, &sinfo(), timing::SURVEY).await?)?;
        Ok(Catalog { nodes: node::parse(&output.text("nodes")), partitions: Vec::new() })
    }

    /// All that planning needs, in one round trip.
    pub async fn facts(&self, caller: &Caller) -> Result<SiteFacts> {
        let known = locked(&self.setup)
            .clone()
            .filter(|setup| setup.read_at.elapsed() < timing::SITE_SETUP_CACHE);
        let script = sinfo() + if known.is_some() { "" } else { SETUP } + LIMITS;
        let output = self.answered(self.pool.run(caller, &script, timing::SURVEY).await?)?;
        let setup = known.unwrap_or_else(|| {
            let environment = output.text("environment");
            let variables = environment.split('\0').filter_map(|variable| variable.split_once('='));
            let setup = Setup {
                read_at: Instant::now(),
                environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
                runtimes: [("pyxis", Runtime::Pyxis), ("apptainer", Runtime::Apptainer)]
                    .into_iter()
                    .filter_map(|(section, runtime)| {
                        (!output.text(section).is_empty()).then_some(runtime)
                    })
                    .collect(),
                config: output.text("config"),
                specialised: output.text("specialised"),
            };
            locked(&self.setup).insert(setup).clone()
        });
        let mut nodes = node::parse(&output.text("nodes"));
        node::keep_allocatable(&mut nodes, &setup.specialised);
        Ok(SiteFacts {
            name: self.name.clone(),
            catalog: Catalog {
                nodes,
                partitions: partition::parse(&output.text("partitions"), &setup.config),
            },
            maintenance: partition::maintenance(&output.text("reservations")),
            runtimes: setup.runtimes,
            longest_array: partition::longest_array(&setup.config),
            environment: setup.environment,
            now: output.text("now").parse().unwrap_or_else(|_| timing::now()),
        })
    }

    /// Makes the next `facts` read everything again.
    pub fn forget_setup(&self) {
        *locked(&self.setup) = None;
    }
}
