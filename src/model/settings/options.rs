//! Reads the settings that add options to sbatch and srun, or take some away.

use std::collections::BTreeMap;

use super::SlurmOption;
use super::parse::one_line;
use crate::model::yaml::{Entry, Report};

/// The directives that Towline writes by itself, and so can be told to leave out.
const GENERATED: &[&str] = &[
    "partition",
    "nodes",
    "gres",
    "constraint",
    "cpus-per-task",
    "mem",
    "time",
    "account",
    "qos",
    "wait-all-nodes",
];

/// Options that would contradict the task, or cut Towline off from its own job.
const RESERVED: &[(&str, &str)] = &[
    ("partition", "set `partition` or pass --partition"),
    ("nodes", "set `num_nodes`"),
    ("cpus-per-task", "set `resources.cpus`"),
    ("mem", "set `resources.memory`"),
    ("job-name", "name the allocation with -c"),
    ("output", "`tow logs` shows the output"),
    ("error", "`tow logs` shows the output"),
    ("chdir", "set `workdir`"),
    ("clusters", "add the other cluster as a site, with the setting `cluster`"),
    ("wait-all-nodes", "jobs need every node ready"),
    ("open-mode", "a requeued job adds to its log"),
    ("array", "an allocation is one job"),
    ("wrap", "set `run`"),
    ("wait", "`tow launch` waits unless given -d"),
    ("quiet", "Towline needs sbatch's answer"),
    ("test-only", "pass --dryrun"),
];

/// What to do in place of an sbatch option that a task cannot have.
pub fn reserved_option(name: &str) -> Option<&'static str> {
    RESERVED.iter().find(|(option, _)| *option == name).map(|(_, instead)| *instead)
}

/// All but `time`, which is a setting of its own.
pub fn for_sbatch(
    entries: &[Entry],
    line: usize,
    report: &mut Report,
) -> BTreeMap<String, SlurmOption> {
    let mut passed = Vec::new();
    for entry in entries {
        let name = name(entry);
        if let Some(instead) = reserved_option(&name) {
            let notice = format!("the sbatch option `{name}` is ignored; {instead}");
            report.notice(report.locate(entry.line, &notice));
        } else if name != "time" {
            passed.push(entry);
        }
    }
    let mut all = read(passed.into_iter(), report);
    if let Some(SlurmOption::Value(list)) = all.get_mut("gres") {
        let (gpus, others): (Vec<_>, Vec<_>) =
            list.split(',').map(str::trim).partition(|item| item.split(':').next() == Some("gpu"));
        if !gpus.is_empty() {
            let notice =
                "GPUs in the sbatch option `gres` are ignored; set `resources.accelerators`";
            report.notice(report.locate(line, notice));
        }
        *list = others.join(",");
    }
    all
}

pub fn name(entry: &Entry) -> String {
    entry.key.trim_start_matches('-').replace('_', "-")
}

pub fn read<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    report: &mut Report,
) -> BTreeMap<String, SlurmOption> {
    let option = |entry: &Entry| {
        let name = name(entry);
        if name.len() < 2 || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            report.invalid(entry, "expected an option's long name, such as `constraint`");
        }
        let value = report.parsed(entry, one_line);
        let value = match value.as_deref() {
            None | Some("false" | "False" | "FALSE" | "no") => SlurmOption::Off,
            Some("true" | "True" | "TRUE" | "yes") => SlurmOption::Flag,
            Some(text) => SlurmOption::Value(text.into()),
        };
        (name, value)
    };
    entries.map(option).collect()
}

pub fn omitted(entry: &Entry, report: &mut Report) -> Vec<String> {
    let known: Vec<_> = GENERATED.iter().map(|name| (*name, *name)).collect();
    let items = report.items(entry);
    items.iter().filter_map(|item| report.choice(item, &known)).map(String::from).collect()
}
