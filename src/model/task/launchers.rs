//! Finds lines of an sbatch script that do not mean the same in a task.

use super::Task;

/// Each starts a program on all the nodes by itself.
const LAUNCHERS: [&str; 4] = ["srun", "mpirun", "mpiexec", "horovodrun"];
pub(super) const BEFORE_A_COMMAND: [&str; 10] =
    ["exec", "time", "env", "nohup", "then", "else", "do", "if", "command", "{"];
/// Each runs a command that follows its own arguments.
const WRAPPERS: [&str; 4] = ["timeout", "nice", "stdbuf", "taskset"];

impl Task {
    pub fn script_notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        for (field, script) in [("setup", &self.setup), ("run", &self.run)] {
            if script.as_deref().is_some_and(has_directives) {
                notices.push(format!(
                    "#SBATCH lines in `{field}` are only comments; use `resources`, or config.slurm.sbatch_options"
                ));
            }
        }
        let sizes = self.per_host.iter().map(|(_, size)| *size as usize);
        let copies =
            sizes.fold(self.nodes() as usize, usize::saturating_mul).max(self.processes.len());
        let instead = if self.per_host.is_empty() { "" } else { " in place of `per_host`" };
        let run = self.run.as_deref().filter(|_| copies > 1 && !self.run_on_head);
        notices.extend(run.and_then(unguarded_launcher).map(|name| {
            format!(
                "`run` starts {copies} times, so its {name} would run everything {copies} times; write `run_on: head` in the task{instead}, or leave {name} out"
            )
        }));
        notices
    }
}

/// Those in a here-document are for a script that this one submits.
fn has_directives(script: &str) -> bool {
    let lines = script.lines().map(str::trim);
    let mut opening = lines.take_while(|line| !line.contains("<<") && !line.contains("sbatch "));
    opening.any(|line| line.starts_with("#SBATCH"))
}

/// The first launcher that no test of the node's rank comes before.
fn unguarded_launcher(script: &str) -> Option<&'static str> {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let lines = lines.take_while(|line| !line.contains("<<") || !script.contains("sbatch"));
    for command in lines.flat_map(|line| line.split([';', '&', '|'])) {
        let words = || command.split_whitespace();
        let is_test = words()
            .any(|word| ["[", "[[", "test", "case"].contains(&word) || word.starts_with("(("));
        if is_test
            && ["rank", "slurm_nodeid", "slurm_procid"]
                .iter()
                .any(|name| command.to_lowercase().contains(name))
        {
            return None;
        }
        let names: Vec<_> = words()
            .skip_while(|word| word.contains('=') || BEFORE_A_COMMAND.contains(word))
            .filter_map(|path| path.trim_start_matches('(').rsplit('/').next())
            .collect();
        let programs = match &names[..] {
            // As in `uv run` and `conda run`.
            [tool, "run", rest @ ..] if !LAUNCHERS.contains(tool) => rest,
            [tool, rest @ ..] if WRAPPERS.contains(tool) => rest,
            all => &all[..all.len().min(1)],
        };
        if let Some(found) = LAUNCHERS.into_iter().find(|own| programs.contains(own)) {
            return Some(found);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launcher_that_every_node_would_run_is_named() {
        for (script, found) in [
            ("srun python train.py", Some("srun")),
            ("cd x && OMP_NUM_THREADS=1 time /opt/mpi/bin/mpirun ./a", Some("mpirun")),
            ("echo $SKYPILOT_NODE_RANK\nsrun torchrun --node-rank=$NODE_RANK a", Some("srun")),
            ("timeout 1h srun a", Some("srun")),
            ("conda run -n a mpirun a", Some("mpirun")),
            ("if [ -e data ]; then srun a; fi", Some("srun")),
            ("if [ \"$SKYPILOT_NODE_RANK\" = 0 ]; then\n  mpirun a\nfi", None),
            ("((NODE_RANK == 0)) || exit 0; srun a", None),
            ("# srun a\necho no srun here", None),
            ("sbatch <<EOF\n#SBATCH -n 2\nsrun a\nEOF", None),
        ] {
            assert_eq!(unguarded_launcher(script), found, "{script}");
        }
        assert!(has_directives("#!/bin/bash\n  #SBATCH --time=5\ntrue"));
        assert!(!has_directives("cat >job <<EOF\n#SBATCH --time=5\nEOF"));
    }
}
