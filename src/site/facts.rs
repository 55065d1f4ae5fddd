//! Asks a site what it has.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Site;
use super::accounts::usage_script;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::{locked, timing};
use crate::model::catalog::Catalog;
use crate::model::plan::SiteFacts;
use crate::model::settings::Runtime;
use crate::model::slurm::partition::Partition;
use crate::model::slurm::usage::Usage;
use crate::model::slurm::{node, partition};
use crate::model::task::Tools;
use crate::ssh::transport::Output;

/// Defines `list_tools`, which prints what a job on this host could use.
pub const LIST_TOOLS: &str = include_str!("tools.sh");
const SETUP: &str = "section environment; env -0
section tools; list_tools
section user; echo $UID; id -Gnz 2>/dev/null
section pyxis; [[ $(srun --help 2>&1) != *--container-image* ]] || echo yes
section apptainer; command -v apptainer singularity
section config; scontrol show config || exit
section specialised; scontrol --oneliner show node | grep -E 'CoreSpecCount|CPUSpecList|MemSpecLimit'
";

const LIMITS: &str = "section partitions; scontrol --all --oneliner show partition || exit
section reservations; SLURM_TIME_FORMAT=%s scontrol --oneliner show reservation
";

/// What seldom changes, and is slow to ask for on a large site.
#[derive(Clone)]
pub struct Setup {
    read_at: Instant,
    environment: HashMap<String, String>,
    runtimes: Vec<Runtime>,
    tools: Tools,
    config: String,
    specialised: String,
    uid: String,
    groups: Vec<String>,
    /// As last read.
    partitions: Vec<Partition>,
}

impl Setup {
    fn read(output: &Output) -> Self {
        let (environment, user) = (output.text("environment"), output.text("user"));
        let variables = environment.split('\0').filter_map(|variable| variable.split_once('='));
        let variables =
            variables.map(|(name, value)| (name.trim_start_matches("TOW_KEPT_"), value));
        let (uid, groups) = user.split_once('\n').unwrap_or_default();
        let runtimes = [("pyxis", Runtime::Pyxis), ("apptainer", Runtime::Apptainer)];
        let runtimes = runtimes.into_iter().filter(|(section, _)| !output.text(section).is_empty());
        Self {
            read_at: Instant::now(),
            environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            runtimes: runtimes.map(|(_, runtime)| runtime).collect(),
            tools: output.text("tools").lines().map(String::from).collect(),
            config: output.text("config"),
            specialised: output.text("specialised"),
            uid: uid.into(),
            groups: groups.split_terminator('\0').map(str::to_lowercase).collect(),
            partitions: Vec::new(),
        }
    }
}

fn sinfo() -> String {
    format!(
        "section now; printf '%(%s)T' -1\nsection nodes; sinfo --noheader --all --Node --Format='{}' || exit\n",
        node::FORMAT
    )
}

impl Site {
    /// All that planning needs. That is one round trip, unless the accounts must be read too.
    pub async fn facts(&self, caller: &Caller) -> Result<SiteFacts> {
        self.read_facts(true, caller).await
    }

    /// The same with the partitions as last read and no maintenance, which saves two Slurm calls.
    pub async fn brief_facts(&self, caller: &Caller) -> Result<SiteFacts> {
        self.read_facts(false, caller).await
    }

    /// Asks nothing. `None` until this daemon has read the site.
    pub fn last_catalog(&self) -> Option<Catalog> {
        locked(&self.catalog).clone()
    }

    async fn read_facts(&self, is_full: bool, caller: &Caller) -> Result<SiteFacts> {
        let known = locked(&self.setup)
            .clone()
            .filter(|setup| setup.read_at.elapsed() < timing::SITE_SETUP_CACHE);
        let policy = self.known_policy().filter(|_| known.is_some());
        let mut script = sinfo();
        script.extend([LIST_TOOLS, SETUP].into_iter().filter(|_| known.is_none()));
        script += if is_full || known.is_none() { LIMITS } else { "" };
        script.extend(
            policy.iter().zip(&known).map(|(own, setup)| usage_script(own, &setup.partitions)),
        );
        let output = self.answered(self.pool.run(caller, &script, timing::SURVEY).await?)?;
        let mut setup = known.unwrap_or_else(|| Setup::read(&output));
        if output.has("partitions") {
            let groups = (setup.uid != "0").then_some(&setup.groups[..]);
            setup.partitions = partition::parse(&output.text("partitions"), &setup.config, groups);
            *locked(&self.setup) = Some(setup.clone());
        }
        let (mut policy, usage) = match policy {
            Some(policy) => (policy, output.text("usage")),
            None => {
                let policy = self.read_policy(&setup.config, caller).await?;
                match usage_script(&policy, &setup.partitions).as_str() {
                    "" => (policy, String::new()),
                    script => {
                        (policy, self.pool.run(caller, script, timing::SURVEY).await?.text("usage"))
                    }
                }
            }
        };
        policy.usage = Usage::parse(&usage, &setup.uid);
        let mut nodes = node::parse(&output.text("nodes"));
        node::keep_allocatable(&mut nodes, &setup.specialised);
        let catalog = Catalog { nodes, partitions: setup.partitions };
        *locked(&self.catalog) = Some(catalog.clone());
        Ok(SiteFacts {
            name: self.name.clone(),
            catalog,
            policy,
            maintenance: partition::maintenance(&output.text("reservations")),
            runtimes: setup.runtimes,
            tools: setup.tools,
            longest_array: partition::longest_array(&setup.config),
            environment: setup.environment,
            now: output.text("now").parse().unwrap_or_else(|_| timing::now()),
        })
    }

    pub(super) async fn may_skip_prolog(&self, caller: &Caller) -> Result<bool> {
        let known = locked(&self.setup).as_ref().map(|setup| setup.config.clone());
        let text = match known {
            Some(text) => text,
            None => self.answered(self.run(caller, "scontrol show config").await?)?.text(""),
        };
        let config = partition::config(&text);
        let is_set = |key: &&str| config.get(key).is_some_and(|value| *value != "(null)");
        let version =
            config.get("SLURM_VERSION").and_then(|text| crate::model::slurm::version(text));
        Ok(version < Some((23, 2)) && ["Prolog", "PrologFlags"].iter().any(is_set))
    }

    /// Makes the next `facts` read everything again.
    pub fn forget_setup(&self) {
        *locked(&self.setup) = None;
        self.forget_policy(Duration::ZERO);
    }
}
