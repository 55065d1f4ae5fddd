//! `sbatch` and `convert`, for a script that is written for Slurm itself.

use std::path::{Path, PathBuf};

use super::Context;
use super::completions;
use super::jobs::launch::Prerequisites;
use super::task_args::{VariableArgs, given};
use super::terminal::{on_interrupt, print_raw};
use crate::api;
use crate::api::Words;
use crate::base::error::Result;
use crate::base::paths;
use crate::model::sbatch::{self, Script};

#[derive(clap::Args)]
#[command(override_usage = "tow sbatch [OPTIONS] SCRIPT [ARGS]...")]
pub struct Args {
    /// The script, and then its own arguments
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::FilePath)]
    words: Vec<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Return once it is submitted, and print its id
    #[arg(short, long, alias = "async")]
    detach_run: bool,
    /// Show where it would go, and change nothing
    #[arg(long, alias = "dry-run")]
    dryrun: bool,
    /// The local directory to send, in which it is submitted [default: this one]
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    workdir: Option<String>,
    /// slurm/SITE or slurm/SITE/PARTITION
    #[arg(long, add = completions::words(Words::Infras))]
    infra: Option<String>,
    /// Tell this address or webhook of a start after a long wait, and of the end
    #[arg(long, value_name = "EMAIL|URL")]
    notify: Option<String>,
    #[command(flatten)]
    output: super::scripting::SubmitOutput,
    #[command(flatten)]
    prerequisites: Prerequisites,
    #[command(flatten)]
    variables: VariableArgs,
    /// A setting, or a file of settings
    #[arg(long, value_name = "KEY=VALUE|FILE")]
    config: Vec<String>,
    #[command(flatten)]
    slurm: SlurmArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "In place of the script's own lines")]
struct SlurmArgs {
    /// The job's name, here and in Slurm
    #[arg(short, long)]
    name: Option<String>,
    /// The time limit, such as 90m or 12:00:00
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
    /// GPUs per node, such as H100:8
    #[arg(long, value_name = "NAME[:COUNT]", add = completions::words(Words::Gpus))]
    gpus: Option<String>,
    /// How many nodes
    #[arg(long, value_name = "N")]
    num_nodes: Option<String>,
    /// CPUs for each of its tasks
    #[arg(long)]
    cpus: Option<String>,
    /// Memory per node, such as 64 or 512MB
    #[arg(long)]
    memory: Option<String>,
}

#[derive(clap::Args)]
pub struct ConvertArgs {
    /// An sbatch script
    script: PathBuf,
}

pub fn run(mut args: Args, context: &mut Context) -> Result<u8> {
    let format = args.output.choose();
    let (name, slurm) = (args.words.remove(0), args.slurm);
    let flags = [
        ("workdir", args.workdir),
        ("infra", args.infra),
        ("name", slurm.name),
        ("time", slurm.time),
        ("partition", slurm.partition),
        ("account", slurm.account),
        ("qos", slurm.qos),
        ("gpus", slurm.gpus),
        ("num_nodes", slurm.num_nodes),
        ("cpus", slurm.cpus),
        ("memory", slurm.memory),
    ];
    let request = api::Sbatch {
        text: paths::require_text(Path::new(&name))?,
        name,
        arguments: args.words,
        flags: given(flags).collect(),
        variables: args.variables.read()?,
        config: args.config,
        depends_on: args.prerequisites.depends_on,
        dryrun: args.dryrun,
        notify: args.notify,
    };
    on_interrupt("Interrupted. `tow jobs queue` shows whether it was submitted.".into());
    let ids = context.confirmed(args.yes, request)?.job_ids;
    super::jobs::launch::after_submission(&ids, args.detach_run, format, context)
}

pub fn convert(args: ConvertArgs) -> Result<u8> {
    let name = args.script.display().to_string();
    let script = Script::parse(&name, &paths::require_text(&args.script)?)?;
    print_raw(sbatch::convert(&name, &script)?);
    Ok(0)
}
