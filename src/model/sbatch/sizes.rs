//! What a script's directives come to on each node, and its array.

use std::collections::BTreeSet;

use super::Script;
use crate::base::error::{Error, Result};
use crate::model::slurm::Memory;

/// As for a sweep.
const MOST_MEMBERS: usize = 100_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Array {
    /// In order.
    pub indexes: Vec<u32>,
    pub at_once: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Gpus {
    /// The site's own word for the model.
    pub gres_type: Option<String>,
    /// On each node, rounded down where the script gives a total.
    pub count: u32,
}

/// `[TYPE:]COUNT`, or a type alone for one. Of a list, the first.
fn typed_count(list: &str) -> (Option<String>, u32) {
    let text = list.split(',').next().unwrap_or(list);
    let (kind, count) = text.rsplit_once(':').unwrap_or(("", text));
    let (kind, count) = count.parse().map_or((text, 1), |count| (kind, count));
    (Some(kind.to_string()).filter(|kind| !kind.is_empty()), count)
}

/// Whether an item of `--gres` is for GPUs, and then what follows that word.
fn gpu_part(item: &str) -> Option<&str> {
    let item = item.trim_start_matches("gres:").trim_start_matches("gres/");
    if item == "gpu" { Some("1") } else { item.strip_prefix("gpu:") }
}

impl Script {
    pub fn count(&self, option: &str) -> Option<u32> {
        self.option(option)?.parse().ok().filter(|count| *count > 0)
    }

    /// How many nodes it asks for: the least, if it gives a range.
    pub fn nodes(&self) -> u32 {
        let stated = self.option("nodes").and_then(|range| range.split('-').next()?.parse().ok());
        let by_tasks = || Some(self.count("ntasks")?.div_ceil(self.count("ntasks-per-node")?));
        stated.or_else(by_tasks).unwrap_or(1).max(1)
    }

    pub fn tasks_per_node(&self) -> u32 {
        let shared_out = || Some(self.count("ntasks")? / self.nodes());
        self.count("ntasks-per-node").or_else(shared_out).unwrap_or(1).max(1)
    }

    pub fn gpus(&self) -> Option<Gpus> {
        let in_gres = self.option("gres").and_then(|list| list.split(',').find_map(gpu_part));
        let (gres_type, count) = if let Some(each) = in_gres.or(self.option("gpus-per-node")) {
            typed_count(each)
        } else if let Some((kind, each)) = self.option("gpus-per-task").map(typed_count) {
            (kind, each.saturating_mul(self.tasks_per_node()))
        } else {
            let (kind, total) = typed_count(self.option("gpus")?);
            (kind, (total / self.nodes()).max(total.min(1)))
        };
        (count > 0).then_some(Gpus { gres_type, count })
    }

    /// The items of `--gres` that are not GPUs.
    pub fn other_gres(&self) -> Vec<&str> {
        let items = self.option("gres").into_iter().flat_map(|list| list.split(','));
        items.filter(|item| gpu_part(item).is_none()).collect()
    }

    /// `None` also for `--mem=0`, which is all of a node's.
    pub fn memory(&self) -> Option<Memory> {
        let text = self.option("mem")?.to_uppercase();
        let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let kib: u64 = match unit.trim_end_matches('B') {
            "K" => 1,
            "" | "M" => 1 << 10,
            "G" => 1 << 20,
            "T" => 1 << 30,
            _ => return None,
        };
        let mib = digits.parse::<u64>().ok()?.checked_mul(kib)?.div_ceil(1024);
        (mib > 0).then_some(Memory(mib))
    }

    pub fn array(&self) -> Result<Option<Array>> {
        let Some(text) = self.option("array") else { return Ok(None) };
        let wrong = || {
            Error::usage(format!("`--array={text}` is not a list of indexes"))
                .hint("write 0-9, 1,3,5 or 0-99:10, and add %4 to run four at once")
        };
        let number = |word: &str| word.trim().parse::<u32>().map_err(|_| wrong());
        let (list, at_once) = match text.split_once('%') {
            Some((list, most)) => (list, Some(number(most)?).filter(|most| *most > 0)),
            None => (text, None),
        };
        let mut indexes = BTreeSet::new();
        for item in list.trim_matches(['[', ']']).split(',') {
            let (range, step) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(wrong());
            }
            indexes.extend((first..=last).step_by(step as usize).take(MOST_MEMBERS + 1));
            if indexes.len() > MOST_MEMBERS {
                return Err(Error::usage(format!(
                    "the array has more than {MOST_MEMBERS} members"
                ))
                .hint("submit it in parts"));
            }
        }
        Ok(Some(Array { indexes: indexes.into_iter().collect(), at_once }))
    }
}

impl Array {
    /// Some indexes, in order, as `--array` takes them.
    pub fn list(indexes: &[u32]) -> String {
        let range = |run: &[u32]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        Vec::from_iter(indexes.chunk_by(|one, next| one + 1 == *next).map(range)).join(",")
    }

    pub fn is_evenly_spaced(&self) -> bool {
        self.indexes.windows(3).all(|three| three[1] - three[0] == three[2] - three[1])
    }

    /// The distance between its indexes if they are evenly spaced, or else 1.
    pub fn step(&self) -> u32 {
        match self.indexes[..] {
            [first, second, ..] if self.is_evenly_spaced() => second - first,
            _ => 1,
        }
    }
}
