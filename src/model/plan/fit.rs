//! Fits one alternative of a task to one partition.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::limits::Allowance;
use super::placement::NodeSize;
use super::size::{self, Size, TooBig};
use super::{Candidate, Misfit, PlacedGpu, Readiness, Room, SiteFacts};
use crate::base::text;
use crate::model::catalog::Offer;
use crate::model::gpu::UNTYPED;
use crate::model::settings::{GpuForm, MemoryForm, Scope};
use crate::model::slurm::node::Node;
use crate::model::slurm::partition::Partition;
use crate::model::slurm::policy::Terms;
use crate::model::task::{GpuChoice, GpuRequest, MemoryRequest, Resources, Task};

pub struct Request<'a> {
    pub task: &'a Task,
    pub resources: &'a Resources,
    pub site: &'a SiteFacts,
    pub partition: &'a Partition,
    pub scope: &'a Scope,
    pub terms: &'a Terms,
}

impl Request<'_> {
    pub fn fit(&self, offers: &[Offer<'_>]) -> Result<Candidate, Misfit> {
        let nodes: Vec<_> =
            self.site.catalog.nodes_in(&self.partition.name).map(|node| (node, 0)).collect();
        let candidate = match &self.resources.gpu {
            _ if nodes.is_empty() => self.unseen(),
            None => self.on_nodes(&nodes, None)?,
            Some(gpu) => self.with_gpus(gpu, offers)?,
        };
        self.check_partition()?;
        match &*self.partition.state {
            "UP" => Ok(candidate),
            closed => Err(self.misfit(format!("is {closed}")).for_now()),
        }
    }

    /// With no node to measure against, Slurm is asked for just what the task states.
    pub fn unseen(&self) -> Candidate {
        let gpu = self.resources.gpu.as_ref().map(|gpu| {
            let mapped = self
                .scope
                .gpu_partition_map
                .keys()
                .any(|name| name.eq_ignore_ascii_case(&gpu.name));
            let typed = matches!(gpu.choice, GpuChoice::Named(_)) && !mapped;
            PlacedGpu {
                name: gpu.name.clone(),
                model: gpu.name.clone(),
                gres_type: typed.then(|| gpu.name.to_lowercase()),
                constraint: None,
                count: gpu.count,
                other_nodes: Vec::new(),
            }
        });
        let stated = self.stated();
        self.candidate(gpu, stated.cpus, stated.memory, Readiness::Doubtful)
    }

    /// Whether the partition is the one that the user would get, or has asked for.
    pub fn is_usual(&self) -> bool {
        self.partition.default || super::named_partition(self.resources, self.scope).is_some()
    }

    fn misfit(&self, why: impl Into<String>) -> Misfit {
        Misfit::new(&format!("{}/{}", self.site.name, self.partition.name), why)
    }

    fn check_partition(&self) -> Result<(), Misfit> {
        let partition = self.partition;
        if let Some(why) =
            self.site.closed(partition, self.scope).filter(|_| partition.needs_reservation)
        {
            return Err(self
                .misfit(why)
                .or("name yours with `sbatch_options: {reservation: NAME}`"));
        }
        // A QOS may lift the partition's limits. One that cannot be read is left to Slurm.
        let is_unread = self.terms.qos.is_some() && self.site.policy.associations.is_empty();
        let holds = |flag| !self.terms.qos_has(flag) && !is_unread && !self.terms.is_hidden;
        let most_nodes = partition.max_nodes.filter(|_| holds("PartitionMaxNodes"));
        if let Some(most) = most_nodes.filter(|most| self.task.nodes() > *most) {
            let why = format!("allows a job at most {}", text::count(most, "node"));
            return Err(self.misfit(why).nearly(format!("ask for --num-nodes {most}")));
        }
        if self.task.nodes() < partition.min_nodes && holds("PartitionMinNodes") {
            let why = format!("takes only jobs of {} nodes or more", partition.min_nodes);
            return Err(self
                .misfit(why)
                .or(format!("ask for --num-nodes {}", partition.min_nodes)));
        }
        let asked = self.stated().time;
        match partition.max_time.filter(|most| asked > Some(*most) && holds("PartitionTimeLimit")) {
            Some(most) => Err(self
                .misfit(format!("allows at most {most}"))
                .nearly(format!("ask for --time {most}"))),
            None => Ok(()),
        }
    }

    fn with_gpus(&self, gpu: &GpuRequest, offers: &[Offer<'_>]) -> Result<Candidate, Misfit> {
        let here: Vec<_> =
            offers.iter().filter(|o| o.node.partitions.contains(&self.partition.name)).collect();
        // One job names one type, so each of the site's spellings is a choice of its own.
        let mut kinds: IndexMap<_, Vec<&Offer<'_>>> = IndexMap::new();
        for offer in &here {
            if let Some(distance) = gpu.distance(&offer.name) {
                kinds.entry((distance, offer.gres_type, offer.feature)).or_default().push(offer);
            }
        }
        kinds.sort_by_cached_key(|(distance, ..), kind| (*distance, std::cmp::Reverse(kind.len())));
        let (mut fits, mut misfits) = (Vec::new(), Vec::new());
        for ((distance, ..), kind) in &kinds {
            match self.with_kind(gpu, kind, &here) {
                Ok(found) => fits
                    .push(Candidate { closeness: (*distance, found.closeness.1, false), ..found }),
                Err(misfit) => misfits.push(misfit),
            }
        }
        let best = fits.into_iter().min_by_key(|candidate| candidate.readiness);
        best.ok_or_else(|| misfits.into_iter().next().unwrap_or_else(|| self.lacks(gpu, &here)))
    }

    fn lacks(&self, gpu: &GpuRequest, here: &[&Offer<'_>]) -> Misfit {
        let names: BTreeSet<String> = here.iter().map(|offer| offer.name.shown()).collect();
        let Some(first) = names.first() else { return self.misfit("has no GPUs") };
        if names.contains(UNTYPED) {
            return self.misfit("has GPUs whose model Slurm does not name").perhaps(format!(
                "ask for --gpus GPU:{}, or say where the {} are with the setting `gpu_partition_map`",
                gpu.count, gpu.name
            ));
        }
        let described: BTreeSet<String> = here.iter().map(|offer| offer.name.described()).collect();
        let misfit = self.misfit(format!("has {}, not {}", text::list(described), gpu.name));
        let is_model = matches!(&gpu.choice, GpuChoice::Named(name) if name.is_known_model());
        let unknown =
            here.iter().find(|offer| !offer.name.is_known_model() && !offer.name.is_slice());
        if let Some(own) = unknown.filter(|_| is_model).map(|offer| offer.name.raw()) {
            return misfit.perhaps(format!("if the site's `{own}` is that GPU, set `gpu_aliases: {{{own}: {}}}`; `tow gpus list` shows all", gpu.name));
        }
        let suggest = |name: &str| {
            let most = here
                .iter()
                .filter(|offer| offer.name.shown() == name)
                .map(|offer| offer.total)
                .max();
            format!("--gpus {name}:{}", gpu.count.min(most.unwrap_or(1)))
        };
        match text::closest(&gpu.name, names.iter().map(String::as_str)).filter(|_| !is_model) {
            Some(near) => misfit.perhaps(format!(
                "the nearest name is {}; `tow gpus list` shows all",
                suggest(near)
            )),
            None => misfit.or(format!("choose from `tow gpus list`, such as {}", suggest(first))),
        }
    }

    /// `kind` are those of the partition's `offers` that one request can name.
    fn with_kind(
        &self,
        gpu: &GpuRequest,
        kind: &[&Offer<'_>],
        offers: &[&Offer<'_>],
    ) -> Result<Candidate, Misfit> {
        let (first, name) = (kind[0], kind[0].name.shown());
        let most = kind.iter().map(|offer| offer.total).max().unwrap_or(1);
        if gpu.count > most {
            let biggest = kind.iter().filter(|offer| offer.total == most).count() as u32;
            let nodes = (gpu.count.saturating_mul(self.task.nodes())).div_ceil(most).min(biggest);
            let misfit = self.misfit(format!("has at most {most} {name} per node"));
            return Err(misfit.nearly(format!(
                "GPUs are counted per node: try --gpus {name}:{most} --num-nodes {nodes}"
            )));
        }
        let nodes: Vec<_> =
            kind.iter().filter(|o| o.total >= gpu.count).map(|o| (o.node, o.free)).collect();
        let is_untyped = self.scope.request_gpus == Some(GpuForm::UntypedGres);
        let others = offers.iter().filter(|own| is_untyped && own.gres_type != first.gres_type);
        let mut other_nodes: BTreeSet<_> = others.map(|own| &own.node.name).collect();
        for own in kind {
            other_nodes.remove(&own.node.name);
        }
        let placed = PlacedGpu {
            other_nodes: other_nodes.into_iter().cloned().collect(),
            name,
            model: first.name.raw().into(),
            gres_type: first.gres_type.map(String::from),
            constraint: first.feature.map(String::from),
            count: gpu.count,
        };
        self.on_nodes(&nodes, Some(placed))
    }

    /// `nodes` come with their free GPUs of the kind asked for.
    fn on_nodes(
        &self,
        nodes: &[(&Node, u32)],
        gpu: Option<PlacedGpu>,
    ) -> Result<Candidate, Misfit> {
        let each = gpu.as_ref().map_or(0, |gpu| gpu.count);
        let allowed = ["cpu", "mem"]
            .map(|resource| Allowance::of(self.terms, resource, self.task.nodes(), each));
        let sizes = nodes
            .iter()
            .map(|(node, _)| size::size(self.resources, node, self.partition, self.scope, allowed));
        let sizes: Vec<_> = sizes.collect();
        let fitting: Vec<(&Node, u32, Size)> = nodes
            .iter()
            .zip(&sizes)
            .filter_map(|((node, free), size)| Some((*node, *free, size.ok()?)))
            .collect();
        let needed = self.task.nodes() as usize;
        match sizes.iter().filter_map(|size| size.err()).max().filter(|_| fitting.is_empty()) {
            Some(TooBig::Cpus(most)) => {
                return Err(self
                    .misfit(format!("has at most {most} CPUs per node"))
                    .nearly(format!("ask for --cpus {most}")));
            }
            Some(TooBig::Memory(most)) => {
                let instead = format!("ask for --memory {}MB, or leave the memory out", most.0);
                return Err(self.misfit(format!("has at most {most} per node")).nearly(instead));
            }
            None if fitting.len() < needed => {
                let why = format!("has only {} that would fit", text::count(fitting.len(), "node"));
                return Err(self
                    .misfit(why)
                    .nearly(format!("ask for --num-nodes {}", fitting.len())));
            }
            None => {}
        }
        // The smallest default, so that Slurm may use any of these nodes.
        let cpus = fitting.iter().map(|(.., size)| size.cpus).min();
        let memory = fitting.iter().map(|(.., size)| size.memory).min().flatten();
        let working: Vec<_> = fitting.iter().filter(|(node, ..)| node.available).collect();
        let threads_per_core = fitting.iter().map(|(node, ..)| node.threads_per_core).max();
        let held = fitting.iter().map(|(node, ..)| size::threads_per_cpu(node, self.scope)).max();
        let (core, held) = (threads_per_core.unwrap_or(1), held.unwrap_or(1));
        let sizes = fitting.iter().map(|(node, ..)| NodeSize {
            gpus: node.gpus.iter().map(|own| own.total).sum(),
            threads: node.cpus,
        });
        let whole_node =
            sizes.min().filter(|_| size::holds_whole_nodes(self.partition, self.scope));
        let threads = cpus.map(|cpus| (cpus * held).next_multiple_of(core));
        let threads = whole_node.map(|node| node.threads).or(threads);
        let fits = |gpus: u32, free_cpus: u32, free_memory: u64| {
            let by_memory = memory
                .and_then(|memory| free_memory.checked_div(memory.0))
                .map(|n| n.min(u32::MAX.into()) as u32);
            [gpus.checked_div(each), threads.and_then(|all| free_cpus.checked_div(all)), by_memory]
                .into_iter()
                .flatten()
                .min()
                .unwrap_or(1)
        };
        let free: Vec<u32> = (working.iter())
            .map(|(node, gpus, _)| {
                fits(
                    *gpus,
                    node.cpus.saturating_sub(node.cpus_used),
                    node.memory.0.saturating_sub(node.memory_used.0),
                )
            })
            .collect();
        let total: u32 = working
            .iter()
            .map(|(node, ..)| {
                fits(node.gpus.iter().map(|own| own.total).sum(), node.cpus, node.memory.0)
            })
            .sum();
        let readiness = match (free.iter().filter(|jobs| **jobs > 0).count(), working.len()) {
            (free, _) if free >= needed => Readiness::Now,
            (_, working) if working >= needed => Readiness::Queue,
            _ => Readiness::Doubtful,
        };
        let mut candidate = self.candidate(gpu, cpus, memory, readiness);
        candidate.room =
            Room { free: free.iter().sum::<u32>() / needed as u32, total: total / needed as u32 };
        candidate.closeness.2 = fitting.iter().all(|(node, ..)| !node.gpus.is_empty());
        (candidate.placement.cpus_per_core, candidate.placement.threads_per_cpu) =
            (core / held, held);
        candidate.placement.whole_node = whole_node;
        if let Some(node) =
            whole_node.filter(|node| self.partition.is_exclusive && node.gpus > each)
        {
            candidate.notices.push(format!(
                "the partition gives whole nodes, so the job holds {} on each",
                text::count(node.gpus, "GPU")
            ));
        }
        if memory.is_none()
            && self.resources.memory.is_some_and(|m| m != MemoryRequest::SiteDefault)
        {
            candidate.notices.push(
                match self.scope.request_memory {
                    Some(MemoryForm::None) => {
                        "with `request_memory: none`, the site decides the memory"
                    }
                    _ => "Slurm does not track memory there, so `memory` is not requested",
                }
                .into(),
            );
        }
        if fitting.iter().any(|(.., size)| size.is_cut) {
            candidate.notices.push(
                "it gets fewer CPUs or less memory than usual, to fit your limits; `tow check` lists them".into(),
            );
        }
        let needs =
            memory.zip(self.partition.max_memory_per_cpu).map(|(all, each)| all.0.div_ceil(each.0));
        if let Some(needs) = needs.filter(|needs| cpus.is_some_and(|cpus| *needs > cpus.into())) {
            candidate.notices.push(format!(
                "the partition limits memory per CPU, so Slurm will hold {needs} CPUs for this much"
            ));
        }
        if readiness == Readiness::Doubtful {
            candidate.notices.push("nodes that it needs are down, drained or reserved".into());
        }
        Ok(candidate)
    }
}
