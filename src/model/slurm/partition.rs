//! Partitions, their limits and defaults, and planned maintenance, from `scontrol show`.

use std::collections::HashMap;

use super::{Memory, TimeLimit, fields};

#[derive(Debug, Clone, Default)]
pub struct Partition {
    pub name: String,
    pub default: bool,
    /// UP, DOWN, DRAIN or INACTIVE.
    pub state: String,
    pub max_time: Option<TimeLimit>,
    pub default_time: Option<TimeLimit>,
    pub max_nodes: Option<u32>,
    pub max_cpus_per_node: Option<u32>,
    pub max_memory_per_node: Option<Memory>,
    pub max_memory_per_cpu: Option<Memory>,
    pub cpus_per_gpu: Option<u32>,
    pub memory_per_gpu: Option<Memory>,
    /// Whether Slurm schedules memory here. Where it does not, `--mem` can only be refused.
    pub tracks_memory: bool,
    /// A job is given, and counted as having, every thread of its cores.
    pub counts_cores: bool,
    /// Each job has its nodes to itself.
    pub is_exclusive: bool,
    pub memory_per_cpu: Option<Memory>,
    pub min_nodes: u32,
    /// It is used only when it is named.
    pub hidden: bool,
    /// A QOS whose limits hold for all its jobs.
    pub qos: Option<String>,
    /// By their groups.
    pub admits_user: bool,
    pub accounts: Admission,
    pub qoses: Admission,
    pub needs_reservation: bool,
    /// It takes jobs from some hosts only.
    pub limits_submit_hosts: bool,
    /// By resource, for one CPU, MiB or GPU. Empty bills a job by its CPUs.
    pub billing_weights: Vec<(String, f64)>,
    /// The dearest resource counts, and not the sum.
    pub bills_largest: bool,
}

/// Which accounts or QOSes a partition takes.
#[derive(Debug, Clone, Default)]
pub enum Admission {
    #[default]
    All,
    Only(Vec<String>),
    AllBut(Vec<String>),
}

impl Admission {
    fn read(allow: Option<&&str>, deny: Option<&&str>) -> Self {
        let names = |list: Option<&&str>| {
            let list = list.filter(|list| !matches!(**list, "ALL" | "(null)" | ""))?;
            Some(list.split(',').map(str::to_lowercase).collect())
        };
        names(allow).map(Self::Only).or(names(deny).map(Self::AllBut)).unwrap_or_default()
    }

    pub fn is_set(&self) -> bool {
        !matches!(self, Self::All)
    }

    /// Whether it turns away a job that goes by these names. With none, that is not known.
    pub fn refuses(&self, names: &[String]) -> bool {
        match self {
            Self::All => false,
            Self::Only(listed) => {
                !names.is_empty() && names.iter().all(|own| !listed.contains(own))
            }
            Self::AllBut(listed) => names.iter().any(|own| listed.contains(own)),
        }
    }
}

impl Partition {
    /// Whether plain `sinfo` shows it to the user.
    pub fn is_listed(&self) -> bool {
        self.admits_user && (!self.hidden || self.default)
    }

    /// What a node of a job is billed.
    pub fn billing(&self, cpus: u64, mib: u64, gpus: u64, gres_type: Option<&str>) -> u64 {
        let cost = |(resource, weight): &(String, f64)| {
            let amount = match resource.as_str() {
                "cpu" => cpus,
                "mem" => mib,
                "node" => 1,
                "gres/gpu" => gpus,
                other if gres_type.is_some() && other.strip_prefix("gres/gpu:") == gres_type => {
                    gpus
                }
                _ => 0,
            };
            amount as f64 * weight
        };
        let costs = self.billing_weights.iter().map(cost);
        let total = costs.reduce(if self.bills_largest { f64::max } else { std::ops::Add::add });
        total.map_or(cpus, |total| total as u64)
    }
}

/// `CPU=1.0,Mem=0.25G`, where a unit says how much memory the weight is for.
fn billing_weights(text: &str) -> Vec<(String, f64)> {
    let read = |item: &str| {
        let (resource, weight) = item.split_once('=')?;
        let number = weight.trim_end_matches(char::is_alphabetic);
        let unit = super::limit::amount(&format!("1{}", weight[number.len()..].to_uppercase()))?;
        Some((resource.to_lowercase(), number.parse::<f64>().ok()? / unit.max(1) as f64))
    };
    text.split(',').filter_map(read).collect()
}

/// The `Key = value` lines of `scontrol show config`.
pub fn config(text: &str) -> HashMap<&str, &str> {
    text.lines()
        .filter_map(|line| line.split_once('='))
        .map(|(k, v)| (k.trim(), v.trim()))
        .collect()
}

/// Each partition, with the cluster's settings wherever it has none of its own. `groups` are the
/// user's, or `None` for root, whom no rule on users concerns.
pub fn parse(partitions: &str, cluster_config: &str, groups: Option<&[String]>) -> Vec<Partition> {
    let cluster = config(cluster_config);
    let partition = |own: HashMap<&str, &str>| {
        let values = |key: &'static str| [own.get(key), cluster.get(key)].into_iter().flatten();
        let limit = |key| values(key).find_map(|v| v.parse::<u32>().ok().filter(|n| *n > 0));
        let per_gpu = |key: &str| {
            let mut pairs = values("JobDefaults").flat_map(|defaults| defaults.split(','));
            pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse::<u32>().ok())
        };
        let time = |key| own.get(key).and_then(|value| value.parse().ok());
        let memory = |mib: u32| Memory(mib.into());
        let is_set = |key| own.get(key) == Some(&"YES");
        let selects = |word| {
            let parameters = values("SelectTypeParameters").find(|value| **value != "NONE");
            parameters.is_some_and(|value| value.to_uppercase().contains(word))
        };
        let allowed_groups = Admission::read(own.get("AllowGroups"), None);
        Some(Partition {
            memory_per_cpu: limit("DefMemPerCPU").map(memory),
            min_nodes: limit("MinNodes").unwrap_or(0),
            hidden: is_set("Hidden"),
            qos: own.get("QoS").filter(|name| **name != "N/A").map(|name| name.to_lowercase()),
            admits_user: groups
                .is_none_or(|groups| !is_set("RootOnly") && !allowed_groups.refuses(groups)),
            accounts: Admission::read(own.get("AllowAccounts"), own.get("DenyAccounts")),
            qoses: Admission::read(own.get("AllowQos"), own.get("DenyQos")),
            needs_reservation: is_set("ReqResv"),
            limits_submit_hosts: Admission::read(own.get("AllocNodes"), None).is_set(),
            billing_weights: billing_weights(own.get("TRESBillingWeights").unwrap_or(&"")),
            bills_largest: cluster.get("PriorityFlags").is_some_and(|all| all.contains("MAX_TRES")),
            name: own.get("PartitionName")?.to_string(),
            default: is_set("Default"),
            state: own.get("State").unwrap_or(&"UP").to_string(),
            max_time: time("MaxTime"),
            default_time: time("DefaultTime"),
            max_nodes: limit("MaxNodes"),
            max_cpus_per_node: limit("MaxCPUsPerNode"),
            max_memory_per_node: limit("MaxMemPerNode").map(memory),
            max_memory_per_cpu: limit("MaxMemPerCPU").map(memory),
            cpus_per_gpu: per_gpu("DefCpuPerGPU"),
            memory_per_gpu: per_gpu("DefMemPerGPU").map(memory),
            tracks_memory: selects("MEMORY"),
            counts_cores: selects("CR_CORE") || selects("CR_SOCKET"),
            is_exclusive: own.get("OverSubscribe") == Some(&"EXCLUSIVE"),
        })
    };
    partitions.lines().map(fields).filter_map(partition).collect()
}

#[derive(Debug, Clone)]
pub struct Maintenance {
    pub name: String,
    pub starts_at: i64,
}

/// The reservations that close nodes to everyone. Times must be printed as epoch seconds.
pub fn maintenance(reservations: &str) -> Vec<Maintenance> {
    let window = |fields: HashMap<&str, &str>| {
        fields.get("Flags")?.split(',').find(|flag| *flag == "MAINT")?;
        Some(Maintenance {
            name: fields.get("ReservationName")?.to_string(),
            starts_at: fields.get("StartTime")?.parse().ok()?,
        })
    };
    reservations.lines().map(fields).filter_map(window).collect()
}

/// The most members that one job array may have, from `scontrol show config`.
pub fn longest_array(config: &str) -> u32 {
    let number = |key: &str| {
        let rest = config.split_once(key)?.1.trim_start_matches([' ', '=']);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok()
    };
    // Each member is an argument of sbatch.
    ["MaxArraySize", "max_array_tasks", "MaxJobCount"]
        .into_iter()
        .filter_map(number)
        .fold(5000, u32::min)
}
