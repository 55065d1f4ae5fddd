//! Recognises an sbatch script given in place of a task, and says how each directive carries over.

use crate::base::error::Error;

/// The options on the script's `#SBATCH` lines.
fn directives(text: &str) -> Vec<(&str, Option<&str>)> {
    let mut found: Vec<(&str, Option<&str>)> = Vec::new();
    for line in text.lines().filter_map(|line| line.strip_prefix("#SBATCH")) {
        for word in line.split(" #").take(1).flat_map(str::split_whitespace) {
            if word.starts_with("--") {
                found.push(
                    word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value))),
                );
            } else if let Some((name, value)) =
                word.split_at_checked(2).filter(|_| word.starts_with('-'))
            {
                found.push((name, Some(value).filter(|value| !value.is_empty())));
            } else if let Some((_, value @ None)) = found.last_mut() {
                *value = Some(word);
            }
        }
    }
    found
}

pub fn is_batch_script(text: &str) -> bool {
    !directives(text).is_empty()
}

pub fn refusal(name: &str, text: &str) -> Error {
    let lines = directives(text).into_iter().map(|(option, value)| {
        let given = value.map_or(option.into(), |value| format!("{option} {value}"));
        format!(
            "{given:<28} {}",
            counterpart(option, value.unwrap_or("true").trim_matches(['"', '\'']))
        )
    });
    Error::new(format!("{name} is an sbatch script, not a task file. In a task, write:"))
        .details(lines)
        .hint("put the script's commands under `run:`, and add `run_on: head` to start them once as sbatch does")
}

fn counterpart(option: &str, value: &str) -> String {
    let setting = |key: &str| format!("config.slurm.{key}: {value}");
    let gpus = |spec: &str| match spec.split_once(':') {
        Some((model, count)) => format!("{}:{count}", model.to_uppercase()),
        None => format!("GPU:{spec}"),
    };
    match option {
        "-J" | "--job-name" => format!("name: {value}"),
        "-N" | "--nodes" => format!("num_nodes: {value}"),
        "-c" | "--cpus-per-task" => format!("resources.cpus: {value} (times the tasks on a node)"),
        // Slurm's bare numbers are megabytes, and a task's are gigabytes.
        "--mem" if value.parse::<u64>().is_ok_and(|n| n > 0) => {
            format!("resources.memory: {value}MB")
        }
        "--mem" if value == "0" => {
            "resources.memory: the node's size, from `tow gpus list -v`".into()
        }
        "--mem" => format!("resources.memory: {value}"),
        "--gres" => match value.strip_prefix("gpu:") {
            Some(spec) => format!("resources.accelerators: {}", gpus(spec)),
            None => setting("sbatch_options.gres"),
        },
        "--gpus-per-node" => format!("resources.accelerators: {}", gpus(value)),
        "-G" | "--gpus" | "--gpus-per-task" => {
            format!("resources.accelerators: {} (counted per node)", gpus(value))
        }
        "-p" | "--partition" => setting("partition"),
        "-t" | "--time" => setting("time"),
        "-A" | "--account" => setting("account"),
        "-q" | "--qos" => setting("qos"),
        "-C" => setting("sbatch_options.constraint"),
        "-w" => setting("sbatch_options.nodelist"),
        "-x" => setting("sbatch_options.exclude"),
        "--container-image" => format!("resources.image_id: docker:{value}"),
        "--container-mounts" => "volumes: {/in/container: {host_path: /on/host}}".into(),
        "-D" | "--chdir" => "workdir: the local directory to send".into(),
        "--export" => "envs: {NAME: value}".into(),
        "-o" | "--output" | "-e" | "--error" => "nothing: `tow logs` shows the output".into(),
        "-n" | "--ntasks" | "--ntasks-per-node" => {
            "nothing: start the processes in `run`, with torchrun or srun".into()
        }
        "-a" | "--array" => "nothing: queue one `tow exec -d --env K=V` for each member".into(),
        "-M" | "--clusters" => "a site of its own, with the setting `cluster`".into(),
        _ => match option.strip_prefix("--") {
            Some(name) => setting(&format!("sbatch_options.{name}")),
            None => "its long name, under config.slurm.sbatch_options".into(),
        },
    }
}
