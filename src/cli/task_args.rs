//! The task and its flags, as `launch`, `exec` and `render` take them.

use std::path::{Path, PathBuf};

use super::completions;
use crate::api::Words;
use crate::api::{Entry, TaskRequest};
use crate::base::error::{Error, Result};
use crate::base::{paths, shell, text};
use crate::model::task;
use crate::model::task::{Assignment, Overrides, envfile};

#[derive(clap::Args)]
#[command(next_help_heading = "Task")]
pub struct TaskArgs {
    /// A task file, or a command: one argument is shell text, and several are its words
    #[arg(value_name = "FILE|COMMAND", trailing_var_arg = true, value_hint = clap::ValueHint::AnyPath, help_heading = "Arguments")]
    pub entry: Vec<String>,
    /// The job's name
    #[arg(short, long)]
    name: Option<String>,
    /// A local directory to send, in which the job runs
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath, conflicts_with = "git_url")]
    pub workdir: Option<String>,
    /// A git repository to clone on the login node as the workdir
    #[arg(long, value_name = "URL")]
    git_url: Option<String>,
    /// Its branch, tag or commit
    #[arg(long, value_name = "REF")]
    git_ref: Option<String>,
    #[command(flatten)]
    variables: VariableArgs,
    /// A setting, or a file of settings
    #[arg(long, value_name = "KEY=VALUE|FILE")]
    config: Vec<String>,
    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(clap::Args)]
pub struct VariableArgs {
    /// Set a variable; NAME alone copies yours and keeps it secret
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Read variables from a dotenv file
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Like --env, and always secret
    #[arg(long, value_name = "NAME[=VALUE]")]
    secret: Vec<String>,
    /// Like --env-file, and always secret
    #[arg(long, value_name = "FILE")]
    secret_file: Vec<PathBuf>,
}

impl VariableArgs {
    pub fn read(&self) -> Result<Vec<Assignment>> {
        let mut variables = Vec::new();
        for (files, flags, secret) in
            [(&self.env_file, &self.env, false), (&self.secret_file, &self.secret, true)]
        {
            for file in files {
                let found = read_env_file(file)?;
                variables.extend(
                    found.into_iter().map(|own| Assignment { secret: own.secret || secret, ..own }),
                );
            }
            for flag in flags {
                variables.push(assignment(flag, secret)?);
            }
        }
        variables.iter().try_for_each(Assignment::check)?;
        Ok(variables)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Resources (`none` clears the task's own)")]
struct ResourceArgs {
    /// slurm, slurm/SITE or slurm/SITE/PARTITION; also sets aside another cloud's fields
    #[arg(long, add = completions::words(Words::Infras))]
    infra: Option<String>,
    #[arg(long, hide = true)]
    cloud: Option<String>,
    #[arg(long, hide = true)]
    region: Option<String>,
    #[arg(long, hide = true)]
    zone: Option<String>,
    /// GPUs per node, such as H100:8
    #[arg(long, value_name = "NAME[:COUNT]", add = completions::words(Words::Gpus))]
    gpus: Option<String>,
    /// How many nodes
    #[arg(long, value_name = "N")]
    num_nodes: Option<String>,
    /// CPUs per node, such as 8 or 8+
    #[arg(long)]
    cpus: Option<String>,
    /// Memory per node, such as 64, 64+ or 512MB
    #[arg(long)]
    memory: Option<String>,
    /// CPUs, memory and GPUs in one, such as 4CPU--16GB--H100:1
    #[arg(short = 't', long, value_name = "TYPE")]
    instance_type: Option<String>,
    /// A container to run in, such as docker:nvcr.io/nvidia/pytorch:24.12-py3
    #[arg(long, value_name = "IMAGE")]
    image_id: Option<String>,
    /// Import the image again, in case its tag has moved
    #[arg(long)]
    pull: bool,
    /// How long to hold the nodes, such as 90m or 12:00:00
    #[arg(long)]
    time: Option<String>,
    /// The Slurm partition
    #[arg(long)]
    partition: Option<String>,
    /// The Slurm account to charge
    #[arg(long)]
    account: Option<String>,
    /// The Slurm QOS
    #[arg(long)]
    qos: Option<String>,
    #[arg(long, hide = true, overrides_with = "no_use_spot")]
    use_spot: bool,
    #[arg(long, hide = true)]
    no_use_spot: bool,
    /// Ports to forward to this computer, such as 8888 or 8000-8010
    #[arg(long)]
    ports: Vec<String>,
    #[arg(long, hide = true)]
    disk_size: Option<String>,
    #[arg(long, hide = true)]
    disk_tier: Option<String>,
    #[arg(long, hide = true)]
    network_tier: Option<String>,
    #[arg(long, hide = true)]
    local_disk: Option<String>,
    #[arg(long, hide = true, allow_negative_numbers = true)]
    priority: Option<String>,
}

fn has_yaml_name(word: &str) -> bool {
    let lower = word.to_lowercase();
    // `python train.py --config a.yaml` in one argument is a command.
    (lower.ends_with(".yaml") || lower.ends_with(".yml"))
        && (!word.contains(char::is_whitespace) || Path::new(word).exists())
}

/// A pipe can be read only once, so it is taken for a task unseen.
pub fn is_task_file(word: &str) -> bool {
    let contents = || paths::read_text(Path::new(word)).ok().flatten();
    has_yaml_name(word)
        || word == "/dev/stdin"
        || word.starts_with("/dev/fd/")
        || (Path::new(word).is_file() && contents().is_some_and(|text| task::is_task_file(&text)))
}

impl TaskArgs {
    pub fn flags_follow_file(&self) -> bool {
        self.entry.len() > 1 && self.names_file()
    }

    /// The variables that have a flag of their own.
    pub fn stated_names(&self) -> Vec<String> {
        let flags = self.variables.env.iter().chain(&self.variables.secret);
        flags.filter_map(|flag| flag.split('=').next()).map(String::from).collect()
    }

    pub fn names_file(&self) -> bool {
        self.entry.first().is_some_and(|word| is_task_file(word))
    }

    pub fn request(self) -> Result<TaskRequest> {
        let variables = self.variables.read()?;
        let entry = entry(&self.entry)?;
        let r = self.resources;
        let fields = [
            ("name", self.name),
            ("workdir", self.workdir),
            ("git_url", self.git_url),
            ("git_ref", self.git_ref),
            ("infra", r.infra),
            ("cloud", r.cloud),
            ("region", r.region),
            ("zone", r.zone),
            ("partition", r.partition),
            ("gpus", r.gpus),
            ("num_nodes", r.num_nodes),
            ("cpus", r.cpus),
            ("memory", r.memory),
            ("instance_type", r.instance_type),
            ("image_id", r.image_id),
            ("pull", r.pull.then(String::new)),
            ("time", r.time),
            ("account", r.account),
            ("qos", r.qos),
            ("use_spot", (r.use_spot || r.no_use_spot).then(|| r.use_spot.to_string())),
            ("ports", (!r.ports.is_empty()).then(|| r.ports.join(","))),
            ("disk_size", r.disk_size),
            ("disk_tier", r.disk_tier),
            ("network_tier", r.network_tier),
            ("local_disk", r.local_disk),
            ("priority", r.priority),
        ];
        let fields = given(fields).collect();
        Ok(TaskRequest { entry, overrides: Overrides { fields, variables }, config: self.config })
    }
}

/// The flags that have a value, as a request names them.
pub fn given<const N: usize>(
    flags: [(&str, Option<String>); N],
) -> impl Iterator<Item = (String, String)> {
    flags.into_iter().filter_map(|(key, value)| Some((key.into(), value?)))
}

pub fn read_env_file(file: &Path) -> Result<Vec<Assignment>> {
    envfile::parse(&file.display().to_string(), &paths::require_text(file)?, |name| {
        std::env::var(name).ok()
    })
}

fn entry(words: &[String]) -> Result<Entry> {
    match words {
        [file] if is_task_file(file) => {
            Ok(Entry::File { name: file.clone(), text: paths::require_text(Path::new(file))? })
        }
        [first, _, ..] if is_task_file(first) => Err(Error::usage(format!(
            "a task file takes no arguments, but there are also: {}",
            words.join(" ")
        ))
        .hint("pass values with --env")),
        words => shell_command(words).map(Entry::Command),
    }
}

/// Shell text for a command that was given either in quotes, or as a program and its arguments.
pub fn shell_command(words: &[String]) -> Result<String> {
    match words {
        [command] => Ok(text::unix_lines(command)),
        [first, next, ..] if is_shell_text(first, next) => {
            // What comes later may be a secret.
            let next = next.split('=').next().unwrap_or_default();
            Err(Error::usage(format!("`{next}` follows a quoted command")).hint(
                "put tow's flags before the command, and the command's own inside the quotes",
            ))
        }
        words => Ok(shell::join(words)),
    }
}

/// Whether the first of several words is a whole command, and not a program with a space in its path.
fn is_shell_text(first: &str, next: &str) -> bool {
    let Some((start, _)) = first.split_once(char::is_whitespace) else { return false };
    let may_be_path = start.contains('/') || !next.starts_with("--") || Path::new(first).exists();
    !(first.contains('/') && may_be_path)
}

fn assignment(flag: &str, secret: bool) -> Result<Assignment> {
    if let Some((name, value)) = flag.split_once('=') {
        return Ok(Assignment { name: name.into(), value: value.into(), secret });
    }
    let value = std::env::var(flag).map_err(|_| {
        Error::usage(format!("the variable {flag} is not set here"))
            .hint(format!("export it, or write {flag}=VALUE"))
    })?;
    Ok(Assignment { name: flag.into(), value, secret: true })
}
