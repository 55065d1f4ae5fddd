//! Streams into a running allocation: sessions, ports, and scripts on a node.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::remote::Remote;
use super::{Allocation, Allocations};
use crate::api::{Attach, Attached};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::export;
use crate::base::{locked, shell, timing};
use crate::model::task::{MAX_VARIABLE_BYTES, Purpose};
use crate::script;
use crate::script::protocol::Request;
use crate::script::{Program, Session};
use crate::site::relay::{Place, Stream};

/// Keeps an allocation from counting as idle.
pub struct InUse {
    _stop: oneshot::Sender<()>,
}

impl Allocations {
    /// Gets ready for an ssh that was given `host`.
    pub async fn connect(&self, name: &str, host: &str, caller: &Caller) -> Result<()> {
        let hosts =
            crate::ssh::hosts::Hosts { paths: &self.services.paths, origin: &caller.origin };
        if !host.ends_with(".tow") && hosts.is_taken(host) {
            self.publish_hosts(caller, false)?;
            return Err(Error::new(format!(
                "your ssh configuration now has a Host {host} of its own"
            ))
            .hint(format!(
                "run the same command again to reach that; the allocation is {host}.tow"
            )));
        }
        let allocation = self.named(name)?;
        allocation.wait_until_ready(caller).await?;
        allocation.reach(caller).await.map(drop)
    }

    pub async fn attach(&self, request: Attach, caller: &Caller) -> Result<Attached> {
        let allocation = self.named(&request.name)?;
        let (task, _) = request.task.load(Purpose::Exec, &self.services.paths, caller)?;
        let [process] = &allocation.record().processes(&request.ranks, true)?[..] else {
            return Err(Error::usage("a terminal belongs to one process")
                .hint("choose it with --point, as in --point host=1"));
        };
        if task.processes.len() > 1 {
            caller.warn("a terminal belongs to one process, so `per_host` is not used");
        }
        // It becomes an argument, quoted twice over.
        if task.run.as_ref().is_some_and(|script| {
            shell::quote(&shell::quote(script)).len() > MAX_VARIABLE_BYTES - 1024
        }) {
            return Err(Error::usage("with a terminal, a command has a limit of 127 KiB")
                .hint("send it as a file in the workdir, and run that"));
        }
        let sources = self.scan_for(&allocation, &task, request.sync, caller).await?;
        allocation.wait_until_ready(caller).await?;
        let synced = self.send_files(&allocation, &task, sources, caller).await?;
        if !synced.new_paths.is_empty() {
            allocation.note(|state, _| state.unnoticed.extend(synced.new_paths)).await;
        }
        let own = task.variables.plain().chain(task.variables.secrets());
        let mut environment: String = own.map(|(name, value)| export(name, value)).collect();
        environment += "cd \"$TOW_WORKDIR\"\n";
        environment
            .extend(process.variables.iter().map(|(name, value)| export(name, &value.to_string())));
        environment.extend(request.cwd.as_deref().map(script::change_directory));
        let ticket = format!("tow-{}", random_hex(16));
        let program = task.run.map_or(Program::Shell, Program::Script);
        locked(&allocation.tickets).insert(ticket.clone(), (program, environment));
        let (expiring, own) = (allocation.clone(), ticket.clone());
        tokio::spawn(async move {
            tokio::time::sleep(timing::CALL).await;
            locked(&expiring.tickets).remove(&own);
        });
        self.publish_hosts(caller, false)?;
        Ok(Attached { node: process.node, ticket })
    }
}

impl Allocation {
    pub fn open_session(self: &Arc<Self>, node: u32, mut session: Session) -> Stream {
        if let Program::Command(text) = &session.program
            && let Some((program, environment)) = locked(&self.tickets).remove(text)
        {
            (session.program, session.environment) = (program, environment);
        }
        let record = self.record();
        let own: String =
            record.recipe.variables.iter().map(|(name, value)| export(name, value)).collect();
        let (site, partition) = (&record.placement.site, &record.placement.partition);
        let about = script::cluster_variables(&record.name, site, partition, &record.user);
        let (state, since) = (self.state(), timing::now() - timing::FILE_CACHE.as_secs() as i64);
        let just_sent = state.just_sent.iter().filter(|(at, _)| *at >= since);
        let notice = script::notice(just_sent.map(|(_, path)| path));
        session.environment.insert_str(0, &(notice + &about + &own));
        self.open(Some(node), true, session.script())
    }

    pub fn open_port(self: &Arc<Self>, node: u32, host: &str, port: u32) -> Stream {
        self.open(Some(node), false, shell::join(["open_port", host, &port.to_string()]))
    }

    /// For one of the relay's own functions.
    pub fn open_on_node(self: &Arc<Self>, node: u32, script: String) -> Stream {
        self.open(Some(node), false, script)
    }

    /// On a node, or on the login node. `with_sessions` starts that node's session host.
    pub(super) fn open(
        self: &Arc<Self>,
        node: Option<u32>,
        with_sessions: bool,
        script: String,
    ) -> Stream {
        let this = self.clone();
        let target = async move {
            let Remote { site, caller, record } = this.remote(this.record())?;
            let Some(index) = node else { return Ok((site, caller, Place::default())) };
            let link = this
                .link_unless_queued(&record.tag(), &caller)
                .await?
                .filter(|_| this.state().is_ready());
            let record = this.record();
            let (Some(link), Some(node), Some(id)) =
                (link, record.nodes.get(index as usize), record.slurm_id)
            else {
                return Err(
                    Error::new(format!("{} is not up", this.name)).hint("`tow status` shows why")
                );
            };
            if with_sessions {
                tokio::spawn(async move { link.tell(&[Request::Sessions { node: index }]).await });
            }
            let mut step = vec![format!("--jobid={id}"), format!("--nodelist={node}")];
            step.extend(record.blueprint.step_options());
            Ok((
                site,
                caller,
                Place { step, session_dir: format!("{}/{node}/door", record.scratch) },
            ))
        };
        self.relays.open(target, script)
    }

    /// Reports a session to the runner again and again, so that a dead connection stops counting as use.
    pub fn in_use(self: &Arc<Self>) -> InUse {
        let (stop, mut stopped) = oneshot::channel();
        let this = self.clone();
        tokio::spawn(async move {
            this.note(|state, _| state.sessions += 1).await;
            while tokio::time::timeout(timing::IN_USE, {
                this.report_session_open().await;
                &mut stopped
            })
            .await
            .is_err()
            {}
            this.report_session_open().await;
            this.note(|state, _| state.sessions -= 1).await;
        });
        InUse { _stop: stop }
    }

    async fn report_session_open(&self) {
        let Ok(Remote { caller, record, .. }) = self.remote(self.record()) else { return };
        if let Ok(Some(link)) = self.link_unless_queued(&record.tag(), &caller).await {
            link.tell(&[Request::Active]).await;
        }
    }
}
