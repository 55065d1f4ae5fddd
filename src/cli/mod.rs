//! The command line: a file per command, which turns flags into a request and prints the reply.

mod api;
mod cancel;
mod check;
mod clean;
mod completions;
mod contexts;
mod dashboard;
mod debug;
mod down;
mod exec;
mod files;
mod forward;
mod gpus;
mod help;
mod init;
mod input;
mod jobs;
mod launch;
mod lifetime;
mod local;
mod logs;
mod monarch;
mod output;
mod profile;
mod proxy;
mod queue;
#[cfg(test)]
mod reference;
mod render;
mod sbatch;
mod scripting;
mod selectors;
mod session;
mod shell;
mod skill;
mod ssh;
mod status;
mod storage;
mod task_args;
mod terminal;
mod top;
mod usage;
mod validate;
mod wait;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::terminal::Terminal;
use crate::api::{Client, Request};
use crate::base::error::{Context as _, Error, Result};
use crate::base::paths::Paths;
use crate::ssh::transport::askpass;

/// Run GPU work on Slurm and SUNK from your own computer, with SkyPilot's task files
#[derive(Parser)]
#[command(name = "tow", version, args_override_self = true, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Add a site to ~/.slurm/config, and check it
    Init(init::Args),
    /// See whether each site can be used, and what to mend if not
    Check(check::Args),
    /// See the GPUs of each site
    #[command(subcommand)]
    Gpus(gpus::Command),
    #[command(hide = true)]
    ShowGpus(gpus::Args),
    /// Get nodes, or reuse a name's, and run a task on them
    Launch(launch::Args),
    /// Run a task or command on nodes that are already held
    Exec(exec::Args),
    /// Open a shell in an allocation's workdir
    Shell(shell::Args),
    /// Open a shell or run a command on a site's login node, with no second login
    Ssh(ssh::Args),
    #[command(hide = true)]
    SshProxy(proxy::Args),
    /// Reach a port of a node from this computer
    Forward(forward::Args),
    /// Send local changes to an allocation
    Sync(files::SyncArgs),
    /// Fetch files from an allocation
    Gather(files::GatherArgs),
    /// List allocations, and with --all your other Slurm jobs
    Status(status::Args),
    /// List the jobs of allocations
    Queue(queue::Args),
    /// Watch what running work does with its GPUs, CPUs and memory
    Top(top::Args),
    /// Sum up GPU-hours by site, model and name, and how many were idle
    Usage(usage::Args),
    /// List the ranks that wait at a Python breakpoint(), and attach to one
    Debug(debug::Args),
    /// Sample every rank's Python with py-spy, into one trace for Perfetto
    Profile(profile::Args),
    /// Show a job's output
    Logs(logs::Args),
    /// Wait until an allocation's jobs have ended, and exit with how
    Wait(wait::Args),
    /// Cancel jobs, and keep the nodes
    Cancel(cancel::Args),
    /// Release nodes, and keep the files
    Down(down::Args),
    /// Release nodes, and keep the name too
    Stop(down::StopArgs),
    /// Get new nodes for a stopped allocation
    Start(lifetime::StartArgs),
    /// Have allocations end themselves when idle; after 5 minutes unless -i is given
    Autostop(lifetime::AutostopArgs),
    /// Choose the allocation that this directory's commands mean
    Context(contexts::Args),
    /// Launch a task file as this directory's context, unasked; or apply a Monarch job
    Apply(launch::Args),
    /// Release this directory's context without asking
    Kill {
        /// Another allocation
        #[arg(add = completions::allocations())]
        name: Option<String>,
    },
    /// Managed jobs and sweeps: batch jobs that end when their task does
    #[command(subcommand)]
    Jobs(jobs::Command),
    /// Submit a plain sbatch script, with this directory, as a managed job
    Sbatch(Box<sbatch::Args>),
    /// Print the task file that is nearest to an sbatch script
    Convert(sbatch::ConvertArgs),
    /// Named stores: lasting directories that tasks mount
    #[command(subcommand)]
    Storage(storage::Command),
    /// Watch GPUs, allocations, jobs and logs in a browser
    Dashboard(dashboard::Args),
    /// Delete the directories of ended work and cached images, after listing them
    Clean(clean::Args),
    /// Print a task as a script for plain sbatch
    Render(render::Args),
    /// Read a task file and report its problems, with no cluster
    Validate(validate::Args),
    /// Run a small Slurm cluster with simulated GPUs on this computer
    #[command(subcommand)]
    Local(local::Command),
    /// Manage the daemon, which other commands start by themselves
    #[command(subcommand)]
    Api(api::Command),
    /// Print a script that lets a shell complete commands, flags and names
    Completions(completions::Args),
    /// Print a skill that teaches a coding agent to use tow
    Skill,
    #[command(external_subcommand)]
    Other(Vec<String>),
}

fn command() -> clap::Command {
    help::with_groups(Cli::command())
}

/// What a command works with.
struct Context {
    client: Client,
    terminal: Terminal,
    runtime: tokio::runtime::Runtime,
}

impl Context {
    fn new(paths: Paths) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start")?;
        Ok(Self { client: Client::new(paths), terminal: Terminal::default(), runtime })
    }

    /// For a request that asks before it does anything costly, unless `yes` was given.
    fn confirmed<R: Request>(&mut self, yes: bool, request: R) -> Result<R::Reply> {
        self.client.confirms = !yes;
        let reply = self.call(request);
        self.client.confirms = false;
        reply
    }

    fn call<R: Request>(&mut self, request: R) -> Result<R::Reply> {
        let reply = self.runtime.block_on(self.client.call(request, &mut self.terminal));
        self.terminal.stop_waiting();
        reply
    }
}

pub fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        terminal::error(&error);
        scripting::report(&error);
        error.exit_code()
    }))
}

fn run() -> Result<u8> {
    if let Some(socket) = std::env::var_os(askpass::VARIABLE) {
        let prompt = std::env::args_os().nth(1).unwrap_or_default();
        return Ok(askpass::ask(socket.as_ref(), &prompt.to_string_lossy())
            .map(terminal::print_raw)
            .map_or(1, |()| 0));
    }
    completions::answer_shell();
    let paths = Paths::from_env()?;
    let context = || Context::new(paths.clone());
    let command =
        parse(std::env::args_os().collect(), |word| exec::is_name(word, &mut context()?))?;
    match command {
        Command::Init(args) => init::run(args, &mut context()?),
        Command::Check(args) => check::run(args, &mut context()?),
        Command::Gpus(gpus::Command::List(args)) | Command::ShowGpus(args) => {
            gpus::run(args, &mut context()?)
        }
        Command::Launch(args) => launch::run(args, &mut context()?),
        Command::Exec(args) => exec::run(args, &mut context()?),
        Command::Status(args) => status::run(args, &mut context()?),
        Command::Queue(args) => queue::run(args, &mut context()?),
        Command::Top(args) => top::run(args, &mut context()?),
        Command::Usage(args) => usage::run(args, &mut context()?),
        Command::Debug(args) => debug::run(args, &mut context()?),
        Command::Profile(args) => profile::run(args, &mut context()?),
        Command::Logs(args) => logs::run(args, &mut context()?),
        Command::Wait(args) => wait::run(args, &mut context()?),
        Command::Skill => skill::run(),
        Command::Cancel(args) => cancel::run(args, &mut context()?),
        Command::Down(args) => down::run(args, &mut context()?),
        Command::Stop(args) => down::stop(args, &mut context()?),
        Command::Kill { name } => down::kill(name, &mut context()?),
        Command::Start(args) => lifetime::start(args, &mut context()?),
        Command::Autostop(args) => lifetime::autostop(args, &mut context()?),
        Command::Context(args) => contexts::run(args, &mut context()?),
        Command::Apply(args) => launch::apply(args, &mut context()?),
        Command::Shell(args) => shell::run(args, &mut context()?),
        Command::Ssh(args) => ssh::run(args, &mut context()?),
        Command::SshProxy(args) => proxy::run(args),
        Command::Forward(args) => forward::run(args, &mut context()?),
        Command::Sync(args) => files::sync(args, &mut context()?),
        Command::Gather(args) => files::gather(args, &mut context()?),
        Command::Jobs(command) => jobs::run(command, &mut context()?),
        Command::Sbatch(args) => sbatch::run(*args, &mut context()?),
        Command::Convert(args) => sbatch::convert(args),
        Command::Storage(command) => storage::run(command, &mut context()?),
        Command::Dashboard(args) => dashboard::run(args, &mut context()?),
        Command::Completions(args) => completions::run(args),
        Command::Clean(args) => clean::run(args, &mut context()?),
        Command::Render(args) => render::run(args, &mut context()?),
        Command::Validate(args) => validate::run(args, &paths),
        Command::Local(command) => local::run(command, paths),
        Command::Api(command) => api::run(command, paths),
        Command::Other(words) => Err(unknown(&words[0])),
    }
}

/// From a command's first word on, everything is the command's. But flags may follow an
/// allocation's name or a task file, so these are moved out of the way and the line is read again.
fn parse(mut line: Vec<OsString>, is_name: impl Fn(&str) -> Result<bool>) -> Result<Command> {
    loop {
        let command = help::for_line(Cli::command(), &line)
            .try_get_matches_from(&line)
            .and_then(|mut matches| Cli::from_arg_matches_mut(&mut matches))
            .unwrap_or_else(|error| scripting::refuse(error, &line))
            .command;
        let (task, needs_name) = match &command {
            Command::Launch(args) | Command::Apply(args) => (&args.task, false),
            Command::Exec(args) => (&args.task, args.cluster.is_none()),
            Command::Render(args) => (&args.task, false),
            Command::Jobs(jobs::Command::Launch(args)) => (&args.task, false),
            Command::Jobs(jobs::Command::Pool(jobs::pool::Command::Apply(args))) => {
                (&args.task, false)
            }
            _ => return Ok(command),
        };
        let first = line.len() - task.entry.len();
        if needs_name && !task.entry.is_empty() && is_name(&task.entry[0])? {
            line.remove(first);
            line.insert(2, format!("--cluster={}", task.entry[0]).into());
        } else if task.flags_follow_file() && line[first - 1] != "--" {
            let file = line.remove(first);
            line.extend(["--".into(), file]);
        } else {
            return Ok(command);
        }
    }
}

fn unknown(word: &str) -> Error {
    if word == "volumes" {
        return Error::usage(
            "a named volume is a store, which the first task that mounts it makes",
        )
        .hint("`tow storage ls` lists them");
    } else if ["serve", "pool", "workspace", "cost-report"].contains(&word) {
        return Error::usage(format!("Towline does not have SkyPilot's `{word}`"))
            .hint("`tow --help` lists what it has");
    }
    let all = Cli::command();
    let names = all.get_subcommands().filter(|command| !command.is_hide_set());
    let near = crate::base::text::did_you_mean(word, names.map(|command| command.get_name()));
    Error::usage(format!("`{word}` is not a command{near}")).hint("`tow --help` lists them")
}
