//! Holds a placement against the limits of its account and QOS.

use super::{Misfit, Placement, Room, SiteFacts, access};
use crate::model::catalog::Offer;
use crate::model::settings::Scope;
use crate::model::slurm::TimeLimit;
use crate::model::slurm::limit::{GPUS, JOBS, Limit, Rule};
use crate::model::slurm::partition::Partition;
use crate::model::slurm::policy::Terms;

/// The most other accounts and QOSes that a hint names.
const MOST_SUGGESTED: usize = 3;

/// A job as Slurm's accounting counts it.
pub struct Demand<'a> {
    pub site: &'a SiteFacts,
    pub partition: &'a Partition,
    pub placement: &'a Placement,
    pub terms: &'a Terms,
}

impl Demand<'_> {
    /// How much of the limit's resource the job takes, if that is known.
    fn amount(&self, limit: &Limit) -> Option<u64> {
        let placement = self.placement;
        let asked = placement.cpus.map(|cpus| u64::from(cpus) * self.threads_per_cpu());
        // A minimum is held against the request, and the others against what Slurm then gives.
        let (gpus, cpus) = match placement.whole_node {
            _ if limit.rule == Rule::Minimum => (placement.gpus_per_node(), asked),
            Some(node) => (node.gpus, Some(node.threads.into())),
            None => {
                let needed = asked.max(self.threads_for_memory());
                (placement.gpus_per_node(), needed.map(|all| all.next_multiple_of(self.core())))
            }
        };
        let gpus = u64::from(gpus);
        let mib = placement.memory.map(|memory| memory.0);
        let kind = placement.gpu.as_ref().and_then(|gpu| gpu.gres_type.as_deref());
        let per_node = match limit.resource.as_str() {
            JOBS => return Some(1),
            "node" => 1,
            "cpu" => cpus?,
            "mem" => mib?,
            "billing" => self.partition.billing(cpus.unwrap_or(1), mib.unwrap_or(0), gpus, kind),
            GPUS => gpus,
            other => gpus * u64::from(Some(other.strip_prefix("gres/gpu:")?) == kind),
        };
        Some(per_node * if limit.rule == Rule::PerNode { 1 } else { placement.nodes.into() })
    }

    fn threads_per_cpu(&self) -> u64 {
        self.placement.threads_per_cpu.max(1).into()
    }

    /// The fewest threads that Slurm hands out.
    fn core(&self) -> u64 {
        let cpus = self.placement.cpus_per_core.max(1);
        self.threads_per_cpu() * if self.partition.counts_cores { cpus.into() } else { 1 }
    }

    /// Slurm adds CPUs to a job that asks for more memory than its own may have.
    fn threads_for_memory(&self) -> Option<u64> {
        Some(self.placement.memory?.0.div_ceil(self.partition.max_memory_per_cpu?.0))
    }

    fn amounts(&self) -> impl Iterator<Item = (&Limit, u64)> {
        self.terms.limits.iter().filter_map(|limit| Some((limit, self.amount(limit)?)))
    }

    /// The most minutes with which a job of this amount can start under the limit.
    fn most_minutes(&self, limit: &Limit, amount: u64) -> Option<u64> {
        match limit.rule {
            Rule::MinutesPerJob | Rule::RunningMinutes => limit.value.checked_div(amount),
            Rule::Budget if self.site.policy.checks_budget_ahead => {
                limit.left().checked_div(amount)
            }
            _ => None,
        }
    }

    /// The time to ask for when none is stated, and whose limit it is.
    pub fn longest(&self) -> Option<(TimeLimit, String)> {
        let bound = |(limit, amount): (&Limit, u64)| {
            let minutes = match limit.rule {
                // What is left is shared with the jobs that come next.
                Rule::RunningMinutes => limit.left().checked_div(amount * 2),
                Rule::Budget => match self.most_minutes(limit, amount) {
                    Some(most) => Some((most / 2).max(1)),
                    None => limit.value.checked_div(amount),
                },
                _ => self.most_minutes(limit, amount),
            };
            let minutes =
                minutes.filter(|minutes| *minutes > 0).or(self.most_minutes(limit, amount))?;
            let whose = match (limit.rule, limit.resource.as_str()) {
                (Rule::MinutesPerJob, JOBS) => format!("the limit of {}", limit.holder),
                _ => format!("{} allows {limit}", limit.holder),
            };
            Some((TimeLimit::minutes(minutes.max(1)), whose))
        };
        let own: Vec<_> = self.amounts().filter_map(bound).collect();
        let is_lifted = self.terms.qos_has("PartitionTimeLimit") && !own.is_empty();
        let partition = self.partition.max_time.filter(|_| !is_lifted);
        let partition = partition.map(|most| (most, "the partition's limit".into()));
        // It only guides Towline's own choice, since the user's hidden QOS may override it.
        let of_qos = self.partition.qos.as_ref().and_then(|name| {
            Some((*self.site.policy.known_times.get(name)?, format!("the limit of the QOS {name}")))
        });
        partition.into_iter().chain(own).chain(of_qos).min_by_key(|(most, _)| *most)
    }

    /// Why the job could never start, with what would do instead.
    pub fn obstacle(&self) -> Option<Misfit> {
        let (why, instead) = self.breach()?;
        let others = self.site.other_terms(self.partition, self.terms);
        let open = others.iter().filter(|(_, terms)| Demand { terms, ..*self }.breach().is_none());
        // Several are named, since they differ in ways that are not read, such as preemption.
        let open: Vec<_> = open.map(|(flags, _)| flags.as_str()).take(MOST_SUGGESTED).collect();
        let other = (!open.is_empty()).then(|| open.join(", or "));
        let misfit = Misfit::new(&self.placement.place(), why);
        Some(match (instead, other) {
            (Some(instead), Some(flags)) => misfit.nearly(format!("{instead}, or pass {flags}")),
            (Some(instead), None) => misfit.nearly(instead),
            (None, Some(flags)) => misfit.perhaps(format!("pass {flags}")),
            (None, None) => misfit.perhaps("`tow check` lists your accounts and their limits"),
        })
    }

    fn breach(&self) -> Option<(String, Option<String>)> {
        if let Some(why) = access::refusal(self.partition, self.terms) {
            return Some((format!("the partition {why}"), None));
        }
        let time = self.placement.time.or(self.partition.default_time);
        let minutes = time.map_or(1, |limit| u64::from(limit.0.div_ceil(60)));
        self.amounts().find_map(|(limit, amount)| {
            let instead = match (limit.rule, self.most_minutes(limit, amount)) {
                (Rule::Budget, _) if amount > 0 && limit.left() == 0 => {
                    let budget = limit.figure(limit.value);
                    return Some((
                        format!("{} has spent its budget of {budget}", limit.holder),
                        None,
                    ));
                }
                (_, Some(most)) if minutes > most => {
                    (most > 0).then(|| format!("ask for --time {}", TimeLimit::minutes(most)))
                }
                (Rule::Minimum, _) if amount < limit.value => self.flags_for(limit),
                (Rule::Submitted, _) if limit.value == 0 => None,
                (Rule::Minimum | Rule::Submitted, _) => return None,
                (rule, _) if !rule.counts_minutes() && amount > limit.value => {
                    self.flags_for(limit)
                }
                _ => return None,
            };
            let more = match limit.rule {
                Rule::Budget => format!(", and has {} left", limit.figure(limit.left())),
                _ if self.is_about_whole_nodes(limit) => {
                    ", and the job would hold whole nodes".into()
                }
                _ => String::new(),
            };
            Some((format!("{} allows {limit}{more}", limit.holder), instead))
        })
    }

    /// Whether asking for less of the limit's resource would change nothing.
    fn is_about_whole_nodes(&self, limit: &Limit) -> bool {
        let is_held = limit.resource == "cpu" || limit.resource.starts_with(GPUS);
        let is_cap = limit.rule != Rule::Minimum && !limit.rule.counts_minutes();
        self.placement.whole_node.is_some() && is_held && is_cap
    }

    /// The request that takes no more than this many threads on a node.
    fn flags_for_threads(&self, most: u64) -> Option<String> {
        let most = Some(most / self.core() * self.core()).filter(|most| *most > 0)?;
        let cpus = most / self.threads_per_cpu();
        let memory = self.partition.max_memory_per_cpu.map(|each| each.0 * most);
        let memory = memory.filter(|_| self.threads_for_memory() > Some(most));
        let stated = self.placement.stated.and_then(|stated| stated.cpus);
        Some(match memory {
            Some(mib) if stated.is_none_or(|own| u64::from(own) <= cpus) => {
                format!("--memory {mib}MB")
            }
            Some(mib) => format!("--cpus {cpus} --memory {mib}MB"),
            None => format!("--cpus {cpus}"),
        })
    }

    /// The request that just meets a limit on an amount.
    fn flags_for(&self, limit: &Limit) -> Option<String> {
        let nodes = if limit.rule == Rule::PerNode { 1 } else { u64::from(self.placement.nodes) };
        let each = match limit.rule {
            Rule::Minimum => limit.value.div_ceil(nodes),
            _ => limit.value / nodes,
        };
        let gpu = self.placement.gpu.as_ref().map_or("GPU", |gpu| &gpu.name);
        let flags = match limit.resource.as_str() {
            _ if limit.value == 0 => return None,
            "node" => format!("--num-nodes {}", limit.value),
            _ if each == 0 => "--num-nodes 1".into(),
            _ if self.is_about_whole_nodes(limit) => {
                let instead = "leave out the sbatch option `exclusive`";
                return (!self.partition.is_exclusive).then(|| instead.into());
            }
            "cpu" if limit.rule == Rule::Minimum => {
                format!("--cpus {}", each.div_ceil(self.threads_per_cpu()))
            }
            "cpu" => self.flags_for_threads(each)?,
            "mem" => format!("--memory {each}MB"),
            other if other.starts_with(GPUS) => format!("--gpus {gpu}:{each}"),
            _ => "fewer GPUs or CPUs, or less memory".into(),
        };
        Some(format!("ask for {flags}"))
    }

    /// Whether the job alone is above a limit on billing, which weighs all its resources.
    pub fn is_too_dear(&self) -> bool {
        self.amounts().any(|(limit, amount)| {
            let is_cap =
                limit.rule.is_shared() || matches!(limit.rule, Rule::PerJob | Rule::PerNode);
            limit.resource == "billing" && is_cap && amount > limit.value
        })
    }

    /// Cuts `room` down to how many such jobs the limits let run. If none may start now, says why.
    pub fn narrow(&self, room: &mut Room) -> Option<String> {
        let mut full = None;
        let minutes = self.placement.time.map_or(0, |limit| u64::from(limit.0.div_ceil(60)));
        for (limit, amount) in self.amounts() {
            let amount = match limit.rule {
                Rule::RunningMinutes => amount * minutes,
                rule => amount * u64::from(rule.is_shared()),
            };
            let Some(fit) = limit.left().checked_div(amount) else { continue };
            room.free = u64::from(room.free).min(fit) as u32;
            room.total = u64::from(room.total).min(limit.value / amount) as u32;
            if fit == 0 {
                let used = limit.figure(limit.used);
                full.get_or_insert(format!("{} allows {limit}; in use now: {used}", limit.holder));
            }
        }
        full
    }
}

/// What the limits let Towline choose of one resource, for each node.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    least: u64,
    most: u64,
    /// What running jobs have left of it.
    left: u64,
}

impl Allowance {
    pub fn of(terms: &Terms, resource: &str, nodes: u32, gpus_per_node: u32) -> Self {
        let (nodes, mut all) =
            (u64::from(nodes), Self { least: 0, most: u64::MAX, left: u64::MAX });
        for limit in terms.limits.iter().filter(|limit| limit.resource == resource) {
            match limit.rule {
                Rule::Minimum => all.least = all.least.max(limit.value.div_ceil(nodes)),
                Rule::PerNode => all.most = all.most.min(limit.value),
                Rule::PerJob => all.most = all.most.min(limit.value / nodes),
                rule if rule.is_shared() => {
                    all.most = all.most.min(limit.value / nodes);
                    all.left = all.left.min(limit.left() / nodes);
                    // Each GPU that the same rule allows keeps its part, so that all can be in use.
                    let gpus = terms.limits.iter().find(|own| {
                        (&own.holder, own.rule, own.resource.as_str())
                            == (&limit.holder, rule, GPUS)
                    });
                    let part = gpus.filter(|_| gpus_per_node > 0).and_then(|gpus| {
                        limit.value.saturating_mul(gpus_per_node.into()).checked_div(gpus.value)
                    });
                    all.most = all.most.min(part.unwrap_or(u64::MAX));
                }
                _ => {}
            }
        }
        all
    }

    /// The nearest to `wanted` that is allowed, in whole `unit`s. It is cut to what is left now,
    /// unless that is below `useful`.
    pub fn nearest(self, wanted: u64, unit: u64, useful: u64) -> u64 {
        let most = if self.left >= useful { self.most.min(self.left) } else { self.most };
        wanted.min((most / unit).max(1) * unit).max(self.least.next_multiple_of(unit))
    }
}

impl SiteFacts {
    /// The most time that a small job may have in the partition.
    pub fn longest_time(&self, partition: &Partition, scope: &Scope) -> Option<TimeLimit> {
        let placement = &Placement { nodes: 1, ..Placement::default() };
        let demand =
            Demand { site: self, partition, placement, terms: &self.terms(partition, scope) };
        demand.longest().map(|(most, _)| most)
    }
}

/// How many of these free GPUs of one model the user could take now, in the partitions that are
/// `open` to them. Partitions may share a limit, so those that have one are not added up.
pub fn usable_gpus<'a>(
    offers: &[&Offer<'_>],
    open: impl Iterator<Item = &'a (&'a Partition, Terms)>,
) -> u32 {
    let free_in = |partitions: &[&String]| {
        let is_in =
            |offer: &&&Offer<'_>| offer.node.partitions.iter().any(|own| partitions.contains(&own));
        offers.iter().filter(is_in).map(|offer| offer.free).sum::<u32>()
    };
    let (mut unlimited, mut most) = (Vec::new(), 0);
    for (partition, terms) in open {
        match gpus_left(terms, offers.first().and_then(|offer| offer.gres_type)) {
            Some(left) => most = most.max(left.min(free_in(&[&partition.name]).into()) as u32),
            None => unlimited.push(&partition.name),
        }
    }
    most.max(free_in(&unlimited))
}

/// How many more GPUs of this type the limits let the user take, if they set a number.
fn gpus_left(terms: &Terms, gres_type: Option<&str>) -> Option<u64> {
    let left = |limit: &Limit| {
        let is_gpus = limit.resource == GPUS
            || gres_type.is_some_and(|own| limit.resource == format!("{GPUS}:{own}"));
        let is_needed = [JOBS, "cpu", "node", "billing"].contains(&limit.resource.as_str());
        let is_full = limit.left() == 0 && limit.rule != Rule::Minimum;
        match is_gpus && limit.rule.is_shared() {
            true => Some(limit.left()),
            false => (is_full && (is_gpus || is_needed)).then_some(0),
        }
    };
    terms.limits.iter().filter_map(left).min()
}
