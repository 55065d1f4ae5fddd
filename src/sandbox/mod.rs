//! The sandbox: real munged, slurmctld, slurmd and sshd on this computer, as this user.
//!
//! It has its own configuration, key, socket and ports, so a Slurm that is already on the machine
//! is never touched. Only its GPUs are simulated.

#[cfg(target_os = "linux")]
mod files;
mod programs;
#[cfg(target_os = "linux")]
mod supervisor;

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::base::error::{Context, Error, Result};
use crate::base::paths::Paths;
use crate::base::{paths, timing};

pub const SITE: &str = "local";
pub const GPUS_PER_NODE: usize = 8;

/// Two, unless a benchmark asks for more.
pub fn nodes() -> Vec<String> {
    let count = std::env::var("TOW_TEST_NODE_COUNT").ok().and_then(|count| count.parse().ok());
    (1..=count.unwrap_or(2_u8)).map(|number| format!("node{number}")).collect()
}

pub struct Sandbox {
    /// The cluster's side of things: its users' home. Kept by `down`.
    pub home: PathBuf,
    /// Configuration, sockets and logs. Made anew by `up`.
    run: PathBuf,
    sites_file: PathBuf,
    lock: PathBuf,
}

impl Sandbox {
    pub fn new(paths: &Paths) -> Result<Self> {
        let root = paths::private_directory(paths.sandbox())?;
        Ok(Self {
            home: root.join("home"),
            run: paths::short_directory(root.join("run"))?,
            sites_file: paths.sandbox_sites(),
            lock: root.join("supervisor.lock"),
        })
    }

    /// The supervisor's process id, if it runs. It holds the lock, so the id cannot be stale.
    fn supervisor(&self) -> Option<Pid> {
        let held = File::open(&self.lock).is_ok_and(|file| file.try_lock_shared().is_err());
        held.then(|| fs::read_to_string(&self.lock).ok()?.trim().parse().ok().map(Pid::from_raw))?
    }

    pub fn is_up(&self) -> bool {
        self.supervisor().is_some()
    }

    /// Returns false if it was up already.
    pub fn up(&self) -> Result<bool> {
        let turn = paths::open_private(&self.lock.with_file_name("start.lock"))?;
        turn.lock().context("cannot lock the sandbox")?;
        if self.is_up() {
            return Ok(false);
        }
        programs::require_all()?;
        crate::base::spawn::detached(
            &Paths::from_env()?,
            &["local", "supervise"],
            &self.lock.with_file_name("supervisor.log"),
            timing::SANDBOX_START * 2,
        )?;
        Ok(true)
    }

    /// Returns false if it was not up.
    pub fn down(&self) -> Result<bool> {
        let supervisor = self.supervisor();
        if let Some(pid) = supervisor {
            kill(pid, Signal::SIGTERM).context("cannot stop the sandbox")?;
            wait_for(|| Ok(!self.is_up()), "the sandbox did not stop")?;
        }
        let _ = fs::remove_file(&self.sites_file);
        let _ = fs::remove_dir_all(&self.run);
        Ok(supervisor.is_some())
    }

    /// Runs the sandbox until it is told to stop. `ready` is called once it takes jobs.
    pub fn supervise(&self, ready: impl FnOnce()) -> Result<()> {
        #[cfg(target_os = "linux")]
        return supervisor::run(self, ready);
        #[cfg(not(target_os = "linux"))]
        return programs::require_all().map(|()| drop(ready));
    }
}

fn wait_for(mut done: impl FnMut() -> Result<bool>, failure: &str) -> Result<()> {
    let deadline = Instant::now() + timing::SANDBOX_START;
    while !done()? {
        if Instant::now() > deadline {
            return Err(Error::new(failure).hint("run `tow local down`, and try again"));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}
