use std::io::Read;

use super::Context;
use super::output::{self, Output};
use super::terminal::{print, say};
use crate::base::error::{Context as _, Error, Kind, Result};
use crate::base::paths::Paths;
use crate::base::{spawn, timing};
use crate::{api, daemon};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the daemon
    Start {
        /// Run it in this process
        #[arg(long)]
        foreground: bool,
    },
    /// Stop the daemon. Allocations and jobs go on
    Stop,
    /// Describe the daemon; fails if none is running
    Info(Output),
    /// Print the daemon's log
    Logs {
        /// Only the last N lines
        #[arg(long, value_name = "N")]
        tail: Option<usize>,
        /// Keep printing as it grows
        #[arg(short, long)]
        follow: bool,
    },
    /// The detached process that `start` makes.
    #[command(hide = true)]
    Serve,
    #[command(external_subcommand)]
    Other(Vec<String>),
}

pub fn run(command: Command, paths: Paths) -> Result<u8> {
    if let Command::Serve = command {
        spawn::leave_parent();
        return daemon::run(paths, || spawn::announce(&Ok(())))
            .map(|()| 0)
            .inspect_err(|error| spawn::announce(&Err(error.clone())));
    }
    let mut context = Context::new(paths.clone())?;
    let running = context.runtime.block_on(context.client.is_running())?;
    match command {
        Command::Start { .. } | Command::Serve if running => say("The daemon is already running."),
        Command::Start { foreground: true } => {
            daemon::run(paths, || say("The daemon is running; Ctrl-C stops it."))?
        }
        Command::Start { .. } | Command::Serve => {
            context.runtime.block_on(context.client.start())?;
            say("Started the daemon.");
        }
        Command::Stop if !running => say("The daemon is not running."),
        Command::Stop => {
            stop(&mut context)?;
            say("Stopped the daemon. Allocations and jobs go on.");
        }
        Command::Info(_) if !running => {
            return Err(Error::new("the daemon is not running")
                .hint("any command that needs it starts it, as does `tow api start`"));
        }
        Command::Info(format) => {
            let info = context.call(api::Info {})?;
            if format.is_json() {
                output::json(&info);
            } else {
                print(format!(
                    "status    running\npid       {}\nversion   {}\nstarted   {}\nsocket    {}\ndatabase  {} (schema {})\nlog       {}\n",
                    info.pid,
                    info.version,
                    output::ago(info.started_at),
                    info.socket,
                    info.database,
                    info.schema_version,
                    info.log
                ));
            }
        }
        Command::Logs { tail, follow } => logs(&paths, tail, follow)?,
        Command::Other(words) => {
            return Err(Error::usage(format!("Towline has no `api {}`", words[0]))
                .hint("it has start, stop, info and logs"));
        }
    }
    Ok(0)
}

pub fn stop(context: &mut Context) -> Result<()> {
    match context.call(api::Stop {}) {
        Err(error) if error.kind != Kind::NoAnswer => Err(error),
        _ => context.client.wait_for_exit(),
    }
}

fn logs(paths: &Paths, mut tail: Option<usize>, follow: bool) -> Result<()> {
    let Ok(mut file) = std::fs::File::open(paths.state("daemon.log")?) else {
        return Err(Error::new("the daemon has not run yet").hint("`tow api start` starts it"));
    };
    loop {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).context("cannot read the daemon's log")?;
        let lines: Vec<_> = bytes.split_inclusive(|byte| *byte == b'\n').collect();
        print(String::from_utf8_lossy(
            &lines[lines.len().saturating_sub(tail.take().unwrap_or(usize::MAX))..].concat(),
        ));
        if !follow {
            return Ok(());
        }
        std::thread::sleep(timing::log_poll(std::time::Duration::MAX));
    }
}
