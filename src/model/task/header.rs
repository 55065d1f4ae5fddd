//! The first document of a pipeline or a job group.

use std::collections::HashMap;

use super::{Task, recovery};
use crate::base::text;
use crate::model::yaml::{Entry, Node, Report, Value};

const FIELDS: &[&str] =
    &["name", "execution", "primary_tasks", "termination_delay", "inter_connection"];

#[derive(Debug, Clone, Default)]
pub struct Header {
    pub name: Option<String>,
    pub parallel: bool,
    /// Empty means all.
    primary: Vec<String>,
    delays: HashMap<String, u32>,
}

pub fn is_header(node: &Node) -> bool {
    matches!(&node.value, Value::Map(fields) if fields.iter().all(|f| FIELDS.contains(&f.key.as_str())))
        || node.get("execution").is_some()
}

impl Header {
    pub fn read(document: &Entry, tasks: &[Task], report: &mut Report) -> Self {
        let mut header = Self::default();
        let names = || tasks.iter().filter_map(|task| task.name.as_deref());
        let known = |name: &str, entry: &Entry, report: &mut Report| {
            if names().all(|own| own != name) {
                report.invalid(
                    entry,
                    format!(
                        "names `{name}`, which is not a task{}",
                        text::did_you_mean(name, names())
                    ),
                );
            }
        };
        for entry in report.map(document).iter().filter(|entry| !entry.node.is_null()) {
            match (entry.key.as_str(), &entry.node.value) {
                ("name", _) => header.name = report.parsed(entry, super::parse::name),
                ("execution", _) => {
                    header.parallel =
                        report.choice(entry, &[("serial", false), ("parallel", true)]) == Some(true)
                }
                ("primary_tasks", _) => {
                    header.primary = report.strings(entry);
                    header.primary.iter().for_each(|name| known(name, entry, report));
                }
                ("termination_delay", Value::Map(delays)) => {
                    for delay in delays {
                        if delay.key != "default" {
                            known(&delay.key, entry, report);
                        }
                        header.delays.extend(
                            report
                                .parsed(delay, recovery::seconds)
                                .map(|time| (delay.key.clone(), time)),
                        );
                    }
                }
                ("termination_delay", _) => header.delays.extend(
                    report.parsed(entry, recovery::seconds).map(|time| ("default".into(), time)),
                ),
                ("inter_connection", _) => {
                    if report.flag(entry) == Some(true) {
                        report.invalid(entry, "needs Kubernetes; on Slurm, have the tasks leave their addresses in a shared directory");
                    }
                }
                _ => report.unknown(entry, "the header", FIELDS),
            }
        }
        let distinct: std::collections::HashSet<_> = names().collect();
        if header.parallel && distinct.len() < tasks.len() {
            report.problem(document.line, "each task of a job group needs a name of its own");
        } else if !header.parallel && !header.primary.is_empty() {
            report.notice("primary_tasks is for `execution: parallel`, and is ignored");
        }
        header
    }

    /// For a task that ends with the primary ones, how many seconds later.
    pub fn outlasts_by(&self, task: &Task) -> Option<u32> {
        let name = task.name.as_ref().filter(|_| self.parallel && !self.primary.is_empty())?;
        let delay = self.delays.get(name).or(self.delays.get("default"));
        (!self.primary.contains(name)).then(|| delay.copied().unwrap_or(0))
    }
}
