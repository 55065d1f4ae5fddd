//! Connections from a node back to the user's computer: a forwarded agent, and `ssh -R`. Each lasts as long
//! as the SSH connection that asked for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use russh::server::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::channel;
use crate::base::error::Result;
use crate::base::locked;
use crate::site::relay::{Address, Backlog, Listener};
use crate::work::allocation::Allocation;

/// What a client gives for the loopback, or if the user named no address.
const LOOPBACK: [&str; 2] = ["localhost", "127.0.0.1"];

pub struct Reverse {
    allocation: Arc<Allocation>,
    node: u32,
    backlog: Backlog,
    /// The forwarded agent's directory on the node, and the task that serves it. The connection's sessions share it.
    agent: tokio::sync::Mutex<Option<(String, AbortOnDropHandle<()>)>>,
    ports: Mutex<HashMap<u32, AbortOnDropHandle<()>>>,
    /// SSH cannot carry the reason for a refusal, so the next session shows these.
    notices: Mutex<Vec<String>>,
}

impl Reverse {
    pub fn new(allocation: Arc<Allocation>, node: u32, backlog: Backlog) -> Self {
        let (agent, ports, notices) = Default::default();
        Self { allocation, node, backlog, agent, ports, notices }
    }

    /// A line that gives a session the agent.
    pub async fn forward_agent(&self, client: Handle) -> Option<String> {
        let mut agent = self.agent.lock().await;
        agent.take_if(|(_, serving)| serving.is_finished());
        if agent.is_none() {
            let listener = self.listen(Address::Agent).await.inspect_err(|error| {
                self.notify(format!("the agent is not forwarded: {}", error.summary()));
            });
            *agent = listener.ok().map(|own| (own.dir.clone(), self.serve(own, client, None)));
        }
        Some(format!("export SSH_AUTH_SOCK=\"$TOW_DOOR/{}/agent\"\n", agent.as_ref()?.0))
    }

    /// Returns the node's port.
    pub async fn forward_port(&self, address: &str, port: u32, client: Handle) -> Option<u32> {
        let listener =
            self.listen(Address::Port(port.try_into().ok()?)).await.inspect_err(|error| {
                self.notify(format!("port {port} is not forwarded: {}", error.summary()));
            });
        let listener = listener.ok()?;
        let port = listener.port.into();
        if !LOOPBACK.contains(&address) {
            self.notify(format!("port {port} is open only on the node's 127.0.0.1"));
        }
        locked(&self.ports).insert(port, self.serve(listener, client, Some(address.into())));
        Some(port)
    }

    pub fn close_port(&self, port: u32) -> bool {
        locked(&self.ports).remove(&port).is_some()
    }

    pub fn notify(&self, notice: String) {
        tracing::warn!(allocation = self.allocation.name, "{notice}");
        locked(&self.notices).push(notice);
    }

    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.notices))
    }

    async fn listen(&self, address: Address) -> Result<Listener> {
        Listener::start(address, |script| self.allocation.open_on_node(self.node, script)).await
    }

    /// Opens a channel for each connection: to the agent, or for a port that the client knows by `address`.
    fn serve(
        &self,
        mut listener: Listener,
        client: Handle,
        address: Option<String>,
    ) -> AbortOnDropHandle<()> {
        let (allocation, node, backlog) =
            (self.allocation.clone(), self.node, self.backlog.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok(script) = listener.accept().await {
                // If the client refuses, dropping this closes the connection on the node.
                let stream = allocation.open_on_node(node, script);
                let (client, address, backlog) = (client.clone(), address.clone(), backlog.clone());
                let port = listener.port.into();
                tokio::spawn(async move {
                    let opened = match address {
                        Some(own) => {
                            client.channel_open_forwarded_tcpip(own, port, "127.0.0.1", 0).await
                        }
                        None => client.channel_open_agent().await,
                    };
                    if let Ok(opened) = opened {
                        channel::connection(opened, stream, backlog).await;
                    }
                });
            }
        }))
    }
}
