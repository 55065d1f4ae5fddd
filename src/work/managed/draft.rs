//! What one call of sbatch is given for some runs of a task. No I/O.

use super::files::put;
use super::sbatch::ScriptOrder;
use crate::base::paths::random_hex;
use crate::script::layout;
use crate::site::cluster::SCRIPT_SUFFIX;
use crate::store::{LaunchRecord, RunRecord, TargetRecord};

pub(super) struct Draft {
    pub tag: String,
    /// Each run's, if it is an array.
    pub indexes: Option<Vec<u32>>,
    pub arguments: Vec<String>,
    /// Shell text that writes its files.
    pub prepare: String,
}

/// The nodes that a pool's worker must keep off.
pub(super) fn avoids(run: &RunRecord) -> &[String] {
    run.as_worker().map_or(&[], |own| &own.avoids)
}

impl Draft {
    /// `conditions` are for `--dependency`.
    pub fn new(
        launch: &LaunchRecord,
        target: &TargetRecord,
        runs: &[RunRecord],
        conditions: Vec<String>,
    ) -> Self {
        let (task, dir) = (runs[0].task as usize, launch.dir(target));
        let stage = target.stage(&runs[0]);
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        let name: String = launch.name.chars().map(plain).take(40).collect();
        let suffix = if stage.task.script().is_some() { SCRIPT_SUFFIX } else { "" };
        let tag = format!("{name}-{}-{task}-{}{suffix}", launch.token, random_hex(4));
        let at_once = target.at_once.map(|most| format!("%{most}")).unwrap_or_default();
        let (mut options, indexes, command, members, prepare);
        if let Some(script) = stage.task.script() {
            let order =
                ScriptOrder::new(script, runs, (&tag, &target.script_name(&runs[0])), &at_once);
            options = [stage.blueprint.own_arguments(), order.options].concat();
            members = order.command[2..].join(" ");
            (indexes, command, prepare) = (order.indexes, order.command, order.prepare);
        } else {
            let is_array = launch.jobs > 1 && target.longest_array > 0;
            options = stage.blueprint.arguments(&tag);
            if options.iter().all(|option| option != "--no-requeue") {
                options.push("--requeue".into());
            }
            options.push(format!(
                "--output={}",
                layout::Launch(".").log(&tag, is_array.then_some("%a"))
            ));
            options.extend(is_array.then(|| format!("--array=0-{}{at_once}", runs.len() - 1)));
            let recovery = &launch.stages[task].recovery;
            options.extend(
                (recovery.on_timeout > 0).then(|| format!("--signal=B:USR2@{}", recovery.grace)),
            );
            if !avoids(&runs[0]).is_empty() {
                // The last `--exclude` would take the place of the task's own.
                let own = stage.blueprint.option("exclude").into_iter();
                let nodes = Vec::from_iter(own.chain(avoids(&runs[0]).iter().map(String::as_str)));
                options.push(format!("--exclude={}", nodes.join(",")));
            }
            let words = runs.iter().map(|run| format!("{}.{}", run.member(), run.attempt));
            command = [target.script_name(&runs[0])].into_iter().chain(words).collect();
            members = command[1..].join(" ");
            (indexes, prepare) =
                (is_array.then(|| Vec::from_iter(0..runs.len() as u32)), String::new());
        }
        if !conditions.is_empty() {
            // The last `--dependency` would take the place of the user's own.
            let own = stage.trial().into_iter().rfind(|word| word.starts_with("--dependency="));
            let own = own.map_or("--dependency=".into(), |word| word + ",");
            options.extend([own + &conditions.join(","), "--kill-on-invalid-dep=yes".into()]);
        }
        // So that another computer can tell which job is which.
        let list =
            format!("{task} {} {members}", if indexes.is_some() { "array" } else { "single" });
        let prepare = put(&layout::Launch(&dir).members(&tag), &list) + &prepare;
        Self { tag, indexes, arguments: [options, command].concat(), prepare }
    }
}
