//! One Slurm installation, and the typed calls that Towline makes to it.

mod accounts;
mod add;
pub mod cluster;
mod details;
mod facts;
mod jobs;
mod registry;
pub mod relay;
mod settings;
mod slurm;
mod states;
mod survey;

use std::sync::Mutex;
use std::time::Instant;

pub use add::{NewSite, is_ssh_alias};
pub use facts::LIST_TOOLS;
pub use registry::{Listed, Sites};
pub use settings::read_settings;
pub use states::States;
pub use survey::{Answer, ask_all, none_answered, within};

use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::export;
use crate::base::timing;
use crate::model::catalog::Catalog;
use crate::model::slurm::job::is_silence;
use crate::model::slurm::policy::Policy;
use crate::ssh::transport::{Access, Output, Pool};

/// bash's status for a command that it cannot find.
const NOT_FOUND: i32 = 127;

/// What every script on a login node can count on.
const PRELUDE: &str = concat!(
    include_str!("../script/sh/profile.sh"),
    include_str!("login.sh"),
    include_str!("../script/sh/files.sh"),
    include_str!("remove.sh")
);

pub struct Site {
    pub name: String,
    pub is_sandbox: bool,
    pub pool: Pool,
    setup: Mutex<Option<facts::Setup>>,
    /// With when it was read.
    policy: Mutex<Option<(Instant, Policy)>>,
    /// As last read.
    catalog: Mutex<Option<Catalog>>,
    polls: jobs::Polls,
}

impl Site {
    fn new(access: Access, is_sandbox: bool) -> Self {
        // Every one of Slurm's commands goes by this variable.
        let cluster = access.cluster.as_ref().map(|name| export("SLURM_CLUSTERS", name));
        Self {
            name: access.entry.alias.clone(),
            is_sandbox,
            pool: Pool::new(access, format!("{PRELUDE}{}", cluster.unwrap_or_default())),
            policy: Mutex::default(),
            setup: Mutex::default(),
            catalog: Mutex::default(),
            polls: jobs::Polls::default(),
        }
    }

    /// Runs a script that is safe to repeat on the login node.
    pub async fn run(&self, caller: &Caller, script: &str) -> Result<Output> {
        self.pool.run(caller, script, timing::CALL).await
    }

    /// The error for shared storage that gave no answer, which may pass.
    pub fn unreadable(&self, path: &str) -> Error {
        Error::no_answer(format!("cannot read {path} on {}", self.name))
            .hint("check the directory's permissions and its file system there; nothing is concluded meanwhile")
    }

    pub fn unwritable(&self, path: &str) -> Error {
        Error::new(format!("cannot write to {path} on {}", self.name))
            .hint("check its permissions and your quota, or choose another directory with the setting `workdir`")
    }

    /// Runs a long script once. Each line that it writes to descriptor 8 is shown as progress.
    pub async fn run_reporting(&self, caller: &Caller, script: &str) -> Result<Output> {
        let mut shell = self.pool.take(caller).await?;
        shell.prepare("exec 8>&2");
        let mut lines = shell.side_channel();
        let show = async {
            while let Some(line) = lines.next().await {
                caller.waiting(line);
            }
            std::future::pending().await
        };
        let output = tokio::select! {
            output = shell.call(script, timing::TRANSFER) => output,
            never = show => never,
        };
        caller.waiting("");
        output
    }

    /// The output of a script of Slurm queries, if they all succeeded.
    pub fn answered(&self, output: Output) -> Result<Output> {
        let name = &self.name;
        match output.status {
            NOT_FOUND => Err(Error::new(format!("Slurm's commands were not found on {name}"))
                .hint("check that the host is a login node, and that your profile there puts sinfo and sbatch on PATH")),
            _ if is_silence(&output.stderr) => output.or(|| {
                Error::no_answer(format!("the Slurm controller of {name} does not answer"))
                    .hint("it may be restarting; try again, and tell the site's admins if this lasts")
            }),
            _ => output.or(|| {
                let hint = match self.pool.access.cluster {
                    Some(_) => "check the setting `cluster` against `sacctmgr show clusters` there",
                    None => "see whether `sinfo` works when you log in there",
                };
                Error::no_answer(format!("Slurm's commands fail on {name}")).hint(hint)
            }),
        }
    }
}
