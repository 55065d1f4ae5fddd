//! What a site has: its nodes, and their GPUs under names that a task can ask for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::model::gpu::{GpuName, UNTYPED};
use crate::model::settings::Scope;
use crate::model::slurm::Memory;
use crate::model::slurm::node::Node;
use crate::model::slurm::partition::Partition;

#[derive(Default, Clone)]
pub struct Catalog {
    pub nodes: Vec<Node>,
    pub partitions: Vec<Partition>,
}

/// One kind of GPU on one node.
pub struct Offer<'a> {
    pub node: &'a Node,
    pub name: Arc<GpuName>,
    pub gres_type: Option<&'a str>,
    /// The node feature that named an untyped GPU, and so must be asked for with it.
    pub feature: Option<&'a str>,
    pub total: u32,
    pub free: u32,
}

/// One kind of GPU over a site or a partition.
#[derive(Debug, Default, PartialEq)]
pub struct Summary {
    pub total: u32,
    pub free: u32,
    pub most_per_node: u32,
    pub device_memory_gb: Option<u32>,
    /// The most that any one of its nodes has.
    pub cpus: u32,
    pub memory: Option<Memory>,
    pub partitions: BTreeSet<String>,
}

impl Catalog {
    pub fn nodes_in<'a>(&'a self, partition: &'a str) -> impl Iterator<Item = &'a Node> {
        self.nodes.iter().filter(move |node| node.partitions.iter().any(|name| name == partition))
    }

    /// Leaves out the partitions that are not listed, but for those in `named`, and their nodes.
    pub fn keep_listed(&mut self, named: &[&String]) {
        self.partitions.retain(|own| own.is_listed() || named.contains(&&own.name));
        for node in &mut self.nodes {
            node.partitions.retain(|name| self.partitions.iter().any(|own| own.name == *name));
        }
        self.nodes.retain(|node| !node.partitions.is_empty());
    }

    /// Every GPU on offer. An untyped one is named by `gpu_partition_map`, or by a node feature.
    pub fn offers<'a>(&'a self, settings: &'a Scope) -> Vec<Offer<'a>> {
        let mut names: HashMap<&str, Arc<GpuName>> = HashMap::new();
        let mut name = |raw: &'a str| {
            let parse = || {
                let alias =
                    settings.gpu_aliases.iter().find(|(own, _)| own.eq_ignore_ascii_case(raw));
                Arc::new(GpuName::new(alias.map_or(raw, |(_, meaning)| meaning)))
            };
            names.entry(raw).or_insert_with(parse).clone()
        };
        let mut offers = Vec::new();
        for node in &self.nodes {
            for gpus in &node.gpus {
                let gres_type = gpus.gres_type.as_deref();
                let mapped = || {
                    let mut map = settings.gpu_partition_map.iter();
                    let found = map.find(|(_, to)| to.iter().any(|p| node.partitions.contains(p)));
                    found.map(|(gpu, _)| gpu.as_str())
                };
                let stated = gres_type.or_else(mapped);
                let mut features = node.features.iter().map(String::as_str);
                let feature = features.find(|f| stated.is_none() && name(f).is_known_model());
                offers.push(Offer {
                    node,
                    name: name(stated.or(feature).unwrap_or(UNTYPED)),
                    gres_type,
                    feature,
                    total: gpus.total,
                    free: if node.available { gpus.total - gpus.used } else { 0 },
                });
            }
        }
        offers
    }
}

/// Sums offers up by shown name.
pub fn summarise<'a>(offers: impl Iterator<Item = &'a Offer<'a>>) -> BTreeMap<String, Summary> {
    let mut rows: BTreeMap<String, Summary> = BTreeMap::new();
    for offer in offers {
        let row = rows.entry(offer.name.shown()).or_default();
        row.total += offer.total;
        row.free += offer.free;
        row.most_per_node = row.most_per_node.max(offer.total);
        row.device_memory_gb = row.device_memory_gb.into_iter().chain(offer.name.memory_gb()).min();
        row.cpus = row.cpus.max(offer.node.cpus);
        row.memory = row.memory.max(Some(offer.node.memory).filter(|memory| memory.0 > 1));
        row.partitions.extend(offer.node.partitions.iter().cloned());
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::slurm::node;

    #[test]
    fn a_mixed_site_is_summed_by_model() {
        let nodes = node::parse(include_str!("../../../fixtures/slurm/mixed/sinfo.txt"));
        let catalog = Catalog { nodes, partitions: Vec::new() };
        let mut settings = Scope::default();
        settings.gpu_partition_map.insert("H200".into(), vec!["hopper".into()]);
        settings.gpu_aliases.insert("a100l".into(), "A100-80GB".into());
        let rows = summarise(catalog.offers(&settings).iter());
        let rows: Vec<_> =
            rows.iter().map(|(name, r)| format!("{name} {}/{}", r.free, r.total)).collect();
        assert_eq!(
            rows,
            [
                "A100 3/4",
                "A100-1G.5GB 12/14",
                "A100-80GB 4/4",
                "GPU 2/2",
                "H100-80GB 11/32",
                "H200 8/8",
                "L4 1/1",
                "MI250 8/8",
                "V100 4/4"
            ]
        );
    }
}
