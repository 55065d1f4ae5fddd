//! Nodes, from `sinfo --Node`.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::Memory;
use super::gres::{self, Gpus};

/// A size of 0 lifts sinfo's 20-character cut. Features come last: they are free text.
pub const FORMAT: &str = "NodeList:0|,Partition:0|,StateLong:0|,CPUsState:0|,Threads:0|,\
                          Memory:0|,AllocMem:0|,Gres:0|,GresUsed:0|,Features:0";

#[derive(Debug, Clone)]
pub struct Node {
    pub name: String,
    pub partitions: Vec<String>,
    /// Whether Slurm would start a new job here: not down, drained or reserved.
    pub available: bool,
    pub cpus: u32,
    pub cpus_used: u32,
    pub threads_per_core: u32,
    pub memory: Memory,
    pub memory_used: Memory,
    pub gpus: Vec<Gpus>,
    pub features: Vec<String>,
}

/// sinfo prints a row per node and partition; each node comes back once.
pub fn parse(sinfo: &str) -> Vec<Node> {
    let mut nodes: IndexMap<&str, Node> = IndexMap::new();
    for line in sinfo.lines() {
        let row: Vec<&str> = line.splitn(10, '|').map(str::trim).collect();
        let [name, partition, state, cpus, threads, memory, memory_used, gres, used, features] =
            row[..]
        else {
            continue;
        };
        if name.is_empty() || state == "n/a" {
            continue;
        }
        // Allocated/idle/other/total.
        let cpu = |index: usize| cpus.split('/').nth(index).map_or(0, number);
        let node = nodes.entry(name).or_insert_with(|| Node {
            name: name.into(),
            partitions: Vec::new(),
            available: is_available(state),
            cpus: cpu(3),
            cpus_used: cpu(0),
            threads_per_core: number(threads).max(1),
            memory: Memory(number(memory).into()),
            memory_used: Memory(number(memory_used).into()),
            gpus: gres::gpus(gres, used),
            features: features.split(',').filter(|f| *f != "(null)").map(String::from).collect(),
        });
        node.partitions.push(partition.trim_end_matches('*').into());
    }
    nodes.into_values().collect()
}

/// Takes off what each node keeps for its own system, which only `scontrol show node` tells.
pub fn keep_allocatable(nodes: &mut [Node], scontrol: &str) {
    let details: HashMap<_, _> = (scontrol.lines().map(super::fields))
        .filter_map(|fields| Some((*fields.get("NodeName")?, fields)))
        .collect();
    for node in nodes {
        let Some(fields) = details.get(node.name.as_str()) else { continue };
        let get = |key| fields.get(key).map(|value| number(value));
        node.cpus = get("CPUEfctv").unwrap_or(node.cpus);
        node.memory.0 = node.memory.0.saturating_sub(get("MemSpecLimit").unwrap_or(0).into());
    }
}

/// sinfo marks the least of several values with `+`.
fn number(text: &str) -> u32 {
    text.trim_end_matches('+').parse().unwrap_or(0)
}

fn is_available(state: &str) -> bool {
    let state = state.to_lowercase();
    let words: Vec<&str> = state.split(|c: char| !c.is_ascii_alphabetic() && c != '_').collect();
    let has = |names: &[&str]| words.iter().any(|word| names.contains(word));
    let silent = state.contains('*') || has(&["not_responding"]);
    let booting = state.contains('#') || has(&["powering_up"]);
    // `$` is a maintenance reservation; `@` and `^` are a reboot.
    let held =
        state.contains(['$', '@', '^']) || has(&["drain", "reserved", "maintenance", "fail"]);
    matches!(words[0], "idle" | "mix" | "mixed" | "alloc" | "allocated" | "planned" | "plnd")
        && !held
        && (booting || !silent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_working_nodes_are_available() {
        let available = "idle mixed- idle~ mix# allocated+ IDLE+DYNAMIC_NORM ALLOCATED+CLOUD \
                         IDLE+CLOUD+POWER_DOWN+POWERED_DOWN MIXED+CLOUD+NOT_RESPONDING+POWERING_UP";
        let out = "draining@ drained* drained$ drng down* idle* idle$ completing reserved maint \
                   inval future IDLE+DRAIN DOWN*+DRAIN IDLE+RESERVED DOWN+CLOUD+POWERED_DOWN";
        available.split(' ').for_each(|state| assert!(is_available(state), "{state}"));
        out.split(' ').for_each(|state| assert!(!is_available(state), "{state}"));
    }

    #[test]
    fn a_node_in_two_partitions_is_one_node() {
        let mut nodes = parse(
            "gn01.example|htc*|mixed|4/12/0/16|2|229376+|1024|gpu:a30:3|gpu:a30:1(IDX:0)|ib,a30\n\
             gn01.example|long|mixed|4/12/0/16|2|229376+|1024|gpu:a30:3|gpu:a30:1(IDX:0)|ib,a30\n\
             |empty|n/a|0/0/0/0|0|0|0|(null)|(null)|(null)\n",
        );
        keep_allocatable(&mut nodes, "NodeName=gn01.example CPUEfctv=14 MemSpecLimit=376");
        let [node] = &nodes[..] else { panic!("{nodes:?}") };
        assert_eq!(node.partitions, ["htc", "long"]);
        assert_eq!((node.cpus, node.cpus_used, node.memory), (14, 4, Memory(229_000)));
    }
}
