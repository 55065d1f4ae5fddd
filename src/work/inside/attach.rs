//! `jobs shell`, `jobs exec` and `ssh`. Each gets a ticket, which its ssh then shows to the gateway.

use std::sync::Arc;
use std::time::Instant;

use super::Inside;
use super::way::{Destination, Entrance, Standing, Way, has_ended};
use crate::api::{JobsAttach, SiteAttach};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::quote;
use crate::base::{locked, timing};
use crate::model::task::MAX_VARIABLE_BYTES;
use crate::script::{self, Program, Session, Terminal};
use crate::site::Site;
use crate::site::relay::{Place, Relays, Stream};
use crate::ssh::hosts::TICKET_PREFIX;

/// One session, which is ready to start.
pub struct Ticket {
    relays: Arc<Relays>,
    site: Arc<Site>,
    caller: Caller,
    place: Place,
    program: Program,
    environment: String,
    /// The node whose worker starts it, if one does, and a rank's process there.
    worker: Option<(u32, Option<u32>)>,
}

impl Ticket {
    pub fn open(self, terminal: Option<Terminal>) -> Stream {
        let session = Session { program: self.program, terminal, environment: self.environment };
        let script = match self.worker {
            Some((node, pid)) => session.managed_script(node, pid),
            None => session.plain_script(),
        };
        self.relays.open(std::future::ready(Ok((self.site, self.caller, self.place))), script)
    }
}

impl Inside {
    /// Waits for a job that is queued or starting.
    pub async fn attach(self: &Arc<Self>, request: JobsAttach, caller: &Caller) -> Result<String> {
        let JobsAttach { job, slurm_job, task, node, host, command } = request;
        check_length(command.as_deref())?;
        let (job, task) = self.identify(job, slurm_job.as_deref(), task.as_deref(), caller).await?;
        let (to, began) = (Destination { job, task, node, host }, Instant::now());
        let Way { site, job, place, entrance } = loop {
            match caller.unless_gone(self.find_way(&to, caller)).await? {
                Standing::Running(way) => break *way,
                Standing::Ended(state) => return Err(has_ended(&to.job, &state)),
                Standing::Waiting(_) if began.elapsed() < timing::NOTICEABLE => {}
                Standing::Waiting(why) => caller.waiting(format!("Job {} waits: {why}", to.job)),
            }
            caller.pause(timing::jobs_poll(began.elapsed(), true)).await?;
        };
        caller.waiting("");
        let (environment, worker) = match entrance {
            Entrance::Worker { rank, pid, member_setup } => {
                (script::as_managed_task(rank) + &member_setup, Some((node, pid)))
            }
            Entrance::Host { dir, variables } => {
                (script::beside_job(&job, node, &dir) + &variables, None)
            }
        };
        let program = Program::Script(command.unwrap_or("exec \"$SHELL\"".into()));
        let (relays, caller) = (self.relays.clone(), Caller::background(caller.origin.clone()));
        Ok(self.issue(Ticket { relays, site, caller, place, program, environment, worker }))
    }

    pub async fn attach_to_site(
        self: &Arc<Self>,
        request: SiteAttach,
        caller: &Caller,
    ) -> Result<String> {
        check_length(request.command.as_deref())?;
        let site = self.services.site_named(&request.site, caller)?;
        site.pool.connect(caller).await?;
        let login_shell = Program::Script("exec \"$SHELL\" -l".into());
        Ok(self.issue(Ticket {
            relays: self.relays.clone(),
            site,
            caller: Caller::background(caller.origin.clone()),
            place: Place::default(),
            program: request.command.map_or(login_shell, Program::Command),
            environment: "cd\n".into(),
            worker: None,
        }))
    }

    fn issue(self: &Arc<Self>, ticket: Ticket) -> String {
        let name = format!("{TICKET_PREFIX}{}", random_hex(16));
        locked(&self.tickets).insert(name.clone(), ticket);
        let (this, expiring) = (self.clone(), name.clone());
        tokio::spawn(async move {
            tokio::time::sleep(timing::CALL).await;
            this.take_ticket(&expiring);
        });
        name
    }

    pub fn take_ticket(&self, name: &str) -> Option<Ticket> {
        locked(&self.tickets).remove(name)
    }
}

/// A command becomes one argument, quoted twice over.
fn check_length(command: Option<&str>) -> Result<()> {
    if quote(&quote(command.unwrap_or_default())).len() > MAX_VARIABLE_BYTES - 1024 {
        return Err(Error::usage("a command has a limit of 127 KiB")
            .hint("run `bash`, and give it the script on stdin"));
    }
    Ok(())
}
