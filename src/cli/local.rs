use super::Context;
use super::terminal::{say, warn};
use crate::api;
use crate::base::caller::Origin;
use crate::base::error::Result;
use crate::base::paths::Paths;
use crate::base::spawn;
use crate::sandbox::{GPUS_PER_NODE, SITE, Sandbox, nodes};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the sandbox, and offer it as the site `local`
    Up,
    /// End the sandbox's jobs and processes. Its files are kept
    Down,
    /// The detached process that `up` makes.
    #[command(hide = true)]
    Supervise,
}

pub fn run(command: Command, paths: Paths) -> Result<u8> {
    let sandbox = Sandbox::new(&paths)?;
    match command {
        Command::Supervise => {
            spawn::leave_parent();
            sandbox
                .supervise(|| spawn::announce(&Ok(())))
                .inspect_err(|error| spawn::announce(&Err(error.clone())))?;
        }
        Command::Up => say(format_args!(
            "The sandbox is {} as the site `{SITE}`: real Slurm, with {} nodes of {GPUS_PER_NODE} H100 each.\n\
             Its GPUs are simulated: Slurm hands them out, but nothing can compute on them.\n\
             Try: tow launch -c hello --infra slurm/{SITE} --gpus H100:2 'echo $CUDA_VISIBLE_DEVICES'\nStop it with: tow local down",
            if sandbox.up()? { "up" } else { "already up" },
            nodes().len()
        )),
        Command::Down => {
            if let Err(error) = release_allocations(paths) {
                warn(error.summary());
            }
            match sandbox.down()? {
                true => say(format_args!(
                    "The sandbox is down. Its files stay in {}",
                    sandbox.home.display()
                )),
                false => say("The sandbox is not running."),
            }
        }
    }
    Ok(0)
}

/// Also stops a daemon that has no other site to serve, or that was only started for this.
fn release_allocations(paths: Paths) -> Result<()> {
    if !paths.state("state.db")?.exists() {
        return Ok(());
    }
    let mut context = Context::new(paths)?;
    let was_running = context.runtime.block_on(context.client.is_running())?;
    let released =
        context.call(api::Down { all: true, sandbox: true, purge: true, ..Default::default() });
    if !was_running || !Origin::of_this_process().sites_file().exists() {
        super::api::stop(&mut context)?;
    }
    released
}
