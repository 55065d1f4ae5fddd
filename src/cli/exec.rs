use std::path::{Path, PathBuf};

use super::input::DroppedInput;
use super::scripting::SubmitOutput;
use super::session::{self, Tty};
use super::task_args::TaskArgs;
use super::terminal::{on_interrupt, say};
use super::{Context, down, logs, selectors};
use crate::api;
use crate::api::{Entry, outcome};
use crate::base::caller::Origin;
use crate::base::error::{Error, Result};
use crate::base::{paths, shell};
use crate::store::contexts;

#[derive(clap::Args)]
#[command(override_usage = "tow exec [NAME] [OPTIONS] FILE|COMMAND...")]
#[command(mut_arg("entry", |arg| arg.add(super::completions::allocations_or_files())))]
#[command(mut_arg("output", |arg| arg.conflicts_with_all(["kill", "tty", "raw", "exit_code"])))]
pub struct Args {
    /// The allocation, if it is not the first argument or the directory's context
    #[arg(short, long, value_name = "NAME", add = super::completions::allocations())]
    pub cluster: Option<String>,
    /// Return once the job is submitted, without its output
    #[arg(short, long, alias = "async", conflicts_with_all = ["kill", "tty", "raw", "exit_code"])]
    detach_run: bool,
    #[command(flatten)]
    output: SubmitOutput,
    /// First send local changes, as `tow sync` does
    #[arg(long)]
    sync: bool,
    /// Run this local script, or with - the one on standard input
    #[arg(long, value_name = "FILE|-")]
    script: Option<PathBuf>,
    /// The directory on the node to start in
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Give the command a terminal, as for pdb; it then ends with this one, and is no job
    #[arg(long, conflicts_with_all = ["gpus", "num_nodes"])]
    tty: bool,
    /// Pass stdin, stdout, stderr and the exit status through, as ssh does; it is then no job
    #[arg(long, conflicts_with_all = ["tty", "gpus", "num_nodes", "all", "keep_going"])]
    raw: bool,
    /// Exit with the command's own status, not with 100
    #[arg(long)]
    exit_code: bool,
    /// Let the other ranks finish when one fails
    #[arg(long)]
    keep_going: bool,
    /// Release the allocation when the command has ended
    #[arg(long)]
    kill: bool,
    #[command(flatten)]
    ranks: selectors::Many,
    #[command(flatten)]
    pub task: TaskArgs,
}

/// Whether `exec`'s first word is an allocation. Only with a context can it be something else.
pub fn is_name(word: &str, context: &mut Context) -> Result<bool> {
    Ok(contexts::current(&context.client.paths)?.is_none()
        || context.call(api::Names {})?.iter().any(|name| name == word))
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let format = args.output.choose();
    if args.task.entry.is_empty() == args.script.is_none() {
        return Err(Error::usage("exec needs an allocation, and either a command or a --script")
            .hint("for example: tow exec dev nvidia-smi"));
    }
    args.task.workdir.as_deref().map_or(Ok(()), check_workdir)?;
    let name = context.name(args.cluster)?;
    let file = args.script.as_deref().or(args.task.entry.first().map(Path::new));
    let mut input = DroppedInput::unless_read_as(file);
    let mut task = args.task.request()?;
    if let Some(path) = &args.script {
        task.entry = Entry::Command(script(path)?);
    }
    let (ranks, cwd, sync) = (args.ranks.into(), args.cwd, args.sync);
    let code = if args.raw || args.tty {
        let request = api::Attach { name: name.clone(), task, ranks, cwd, sync };
        let tty = if args.raw { Tty::Never } else { Tty::Always };
        let code = session::in_allocation(request, tty, context)?;
        if code == 0 || args.raw || args.exit_code { code } else { outcome::FAILED }
    } else {
        on_interrupt(format!(
            "Interrupted. `tow queue {name}` shows whether the job was submitted."
        ));
        let request =
            api::Exec { name: name.clone(), task, ranks, cwd, keep_going: args.keep_going, sync };
        let kill_remark =
            if args.kill { format!("{name} is not released.") } else { String::new() };
        let submitted = context.call(request)?;
        format.inspect(|format| format.print(&submitted, submitted.job_id.as_slice()));
        match submitted.job_id {
            Some(job) => {
                input.warn_if_piped();
                let detached = args.detach_run || format.is_some();
                let ended = logs::after_submission(&name, job, detached, &kill_remark, context)?;
                // A slow program may have written only by now.
                input.warn_if_piped();
                ended.map_or(0, |job| outcome::of_job(&job, args.exit_code))
            }
            None => {
                say("The task has no `run`, so no job was made.");
                0
            }
        }
    };
    if args.kill {
        down::kill(Some(name), context)?;
    }
    Ok(code)
}

/// The daemon refuses a missing workdir too. But Monarch's `exec --workdir` means a directory on the node,
/// so whoever comes from there needs to hear of `--cwd`.
fn check_workdir(path: &str) -> Result<()> {
    // Only the daemon fills in the task's variables.
    if path.contains('$') || Origin::of_this_process().resolve(path).exists() {
        return Ok(());
    }
    Err(Error::new(format!("workdir {path} does not exist on this computer")).hint(format!(
        "--workdir sends a local directory; to start in one on the node, use --cwd {}",
        shell::quote(path)
    )))
}

/// A script for another interpreter is written out on the node, and run from there.
fn script(path: &Path) -> Result<String> {
    let text = crate::base::text::unix_lines(&paths::require_text(if path == "-" {
        Path::new("/dev/stdin")
    } else {
        path
    })?);
    match text.lines().next().and_then(|line| line.strip_prefix("#!")) {
        _ if text.trim().is_empty() => {
            Err(Error::usage("the script is empty").hint("give a file with commands in it"))
        }
        Some(interpreter) => Ok(format!(
            "tow_script=$TOW_JOB/script-$TOW_RANK\n{}{} \"$tow_script\"",
            shell::heredoc("\"$tow_script\"", &text),
            shell::join(interpreter.split_whitespace())
        )),
        None => Ok(text),
    }
}

#[test]
fn a_workdir_with_a_variable_is_left_to_the_daemon() {
    assert!(check_workdir("runs/$NAME").is_ok());
    assert!(check_workdir("/on/the/node").unwrap_err().to_string().contains("--cwd /on/the/node"));
}
