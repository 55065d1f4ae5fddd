//! Local ports that lead to ports on an allocation's nodes.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::owner::Change;
use super::{Allocation, Allocations, State};
use crate::api::{Forward, Forwards};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::loopback::Loopback;
use crate::model::settings::Transport;
use crate::model::state::PortForward;

impl PortForward {
    fn is(&self, local: Option<u16>, remote: u16, node: u32) -> bool {
        (self.local, self.remote, self.node) == (local.unwrap_or(self.local), remote, node)
    }
}

impl Allocations {
    pub async fn forward_one(
        &self,
        Forward { name, port }: Forward,
        caller: &Caller,
    ) -> Result<Option<PortForward>> {
        let request =
            Forwards { name, ports: vec![(None, port)], ranks: Default::default(), remove: false };
        Ok(self
            .forward(request, caller)
            .await?
            .into_iter()
            .find(|own| (own.remote, own.node) == (port.get(), 0)))
    }

    pub async fn forward(&self, request: Forwards, caller: &Caller) -> Result<Vec<PortForward>> {
        let allocation = self.named(&request.name)?;
        let node = allocation.record().processes(&request.ranks, true)?[0].node;
        if !request.remove && !allocation.state().is_moving() {
            allocation.state().gone().map_or(Ok(()), Err)?;
        }
        for (local, remote) in request.ports {
            let (local, remote) = (local.map(u16::from), remote.get());
            if !request.remove {
                allocation.add_forward(local, remote, node, caller).await?;
                continue;
            }
            let is_meant = move |own: &PortForward| own.is(local, remote, node);
            if !allocation.record().forwards.iter().any(is_meant) {
                caller.warn(format!("port {remote} was not forwarded"));
            }
            let remove = move |state: &mut State, _| {
                state.record.forwards.retain(|own| !is_meant(own));
                let launch = state.record.fallback.as_mut().filter(|_| node == 0);
                launch.map(|own| own.closed_ports.insert(remote))
            };
            allocation.note(remove).await;
        }
        Ok(allocation.record().forwards)
    }
}

impl Allocation {
    /// With no `local`, it takes the same number if that is free.
    pub(super) async fn add_forward(
        self: &Arc<Self>,
        local: Option<u16>,
        remote: u16,
        node: u32,
        caller: &Caller,
    ) -> Result<()> {
        let known = self.record().forwards.into_iter().find(|own| own.is(local, remote, node));
        let forward = match (known, local) {
            (Some(known), _) => known,
            (None, Some(local)) => self.listen(PortForward { local, remote, node }, false).await?,
            (None, None) => {
                // Where the node may be this computer, the job needs that number for itself.
                let site = self.remote(self.record())?.site;
                let here = site.is_sandbox || site.pool.access.transport == Transport::Local;
                self.listen(
                    PortForward { local: if here { 0 } else { remote }, remote, node },
                    true,
                )
                .await?
            }
        };
        caller.warn_all(Loopback::warning());
        caller.note(format!(
            "http://localhost:{} leads to port {remote} on {}.",
            forward.local,
            crate::ssh::hosts::host_name(&self.name, node)
        ));
        Ok(())
    }

    /// Opens the stored forwards again, in a new daemon or for new nodes.
    pub(super) async fn resume_forwards(self: &Arc<Self>) {
        let record = self.record();
        for forward in record.forwards.iter().filter(|_| !record.has_ended()) {
            let _ = self.listen(*forward, true).await;
        }
    }

    /// Records the forward. With `any_port`, it takes another local port if its own is in use.
    async fn listen(self: &Arc<Self>, forward: PortForward, any_port: bool) -> Result<PortForward> {
        let listener = match Loopback::bind(forward.local) {
            Err(_) if any_port => Loopback::bind(0)?,
            bound => bound?,
        };
        let (local, this) = (listener.port, Arc::downgrade(self));
        let accepting = tokio::spawn(async move {
            while let ((socket, _), Some(this)) = (listener.next().await, this.upgrade()) {
                let stream = this.open_port(forward.node, "localhost", forward.remote.into());
                tokio::spawn(stream.join(socket));
            }
        });
        let (opened, accepting) =
            (PortForward { local, ..forward }, AbortOnDropHandle::new(accepting));
        let record = move |state: &mut State, _| {
            let forwards = &mut state.record.forwards;
            match forwards.iter_mut().find(|own| **own == forward) {
                Some(own) => *own = opened,
                None => forwards.push(opened),
            }
            Ok(opened)
        };
        let adding = self.on_owner(move |owner| {
            owner.listeners.insert(local, accepting);
            owner.apply(Change::News, record)
        });
        adding.await.unwrap_or(Ok(opened))
    }
}
