//! Answers OpenSSH's requests. The work of each channel is in `channel`.

use std::sync::Arc;
use std::time::Duration;

use russh::keys::PrivateKey;
use russh::server::{Auth, ChannelOpenHandle, Config, Msg, Session};
use russh::{Channel, ChannelId, ChannelOpenFailure, MethodKind, Pty};

use super::channel::{self, Node, Target};
use super::reverse::Reverse;
use crate::site::relay::Backlog;
use crate::work::allocation::Allocation;
use crate::work::inside::Ticket;

const WINDOW: u32 = 2 << 20;
/// russh reopens a window by itself, so input cannot be stopped, only slowed to a trickle.
const TRICKLE: u32 = 16;

type Outcome<T = ()> = Result<T, russh::Error>;

pub fn config(key: PrivateKey) -> Config {
    Config {
        keys: vec![key],
        methods: [MethodKind::None][..].into(),
        inactivity_timeout: None,
        window_size: WINDOW,
        auth_rejection_time_initial: Some(Duration::ZERO),
        ..Config::default()
    }
}

pub struct Handler {
    /// `None` once a ticket is used.
    target: Option<Target>,
    backlog: Backlog,
}

impl Handler {
    pub fn for_node(allocation: Arc<Allocation>, node: u32) -> Self {
        let backlog = Backlog::default();
        let reverse = Arc::new(Reverse::new(allocation.clone(), node, backlog.clone()));
        Self { target: Some(Target::Node(Node { allocation, index: node, reverse })), backlog }
    }

    pub fn for_ticket(ticket: Ticket) -> Self {
        Self { target: Some(Target::Ticket(ticket.into())), backlog: Backlog::default() }
    }

    fn node(&self) -> Option<&Node> {
        if let Some(Target::Node(node)) = &self.target { Some(node) } else { None }
    }
}

impl russh::server::Handler for Handler {
    type Error = russh::Error;

    async fn auth_none(&mut self, _: &str) -> Outcome<Auth> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        session: &mut Session,
    ) -> Outcome {
        let Some(target) = self.node().cloned().map(Target::Node).or_else(|| self.target.take())
        else {
            reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            return Ok(());
        };
        reply.accept().await;
        tokio::spawn(channel::session(channel, target, session.handle(), self.backlog.clone()));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Outcome {
        let Some(node) = self.node() else {
            reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            return Ok(());
        };
        let stream = node.allocation.open_port(node.index, host, port);
        tokio::spawn(channel::port(channel, reply, stream, self.backlog.clone()));
        Ok(())
    }

    async fn agent_request(&mut self, _: ChannelId, _: &mut Session) -> Outcome<bool> {
        Ok(self.node().is_some())
    }

    async fn tcpip_forward(
        &mut self,
        address: &str,
        port: &mut u32,
        session: &mut Session,
    ) -> Outcome<bool> {
        let Some(node) = self.node() else { return Ok(false) };
        let opened = node.reverse.forward_port(address, *port, session.handle()).await;
        Ok(opened.map(|opened| *port = opened).is_some())
    }

    async fn cancel_tcpip_forward(&mut self, _: &str, port: u32, _: &mut Session) -> Outcome<bool> {
        Ok(self.node().is_some_and(|node| node.reverse.close_port(port)))
    }

    async fn streamlocal_forward(&mut self, path: &str, _: &mut Session) -> Outcome<bool> {
        if let Some(node) = self.node() {
            node.reverse
                .notify(format!("{path} is not forwarded: -R takes only a port on the node"));
        }
        Ok(false)
    }

    fn adjust_window(&mut self, _: ChannelId, _: u32) -> u32 {
        if self.backlog.is_full() { TRICKLE } else { WINDOW }
    }

    async fn data(&mut self, _: ChannelId, data: &[u8], _: &mut Session) -> Outcome {
        if data.len() <= TRICKLE as usize && self.backlog.is_full() {
            let _ = tokio::time::timeout(Duration::from_millis(10), self.backlog.room()).await;
        }
        Ok(())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Outcome {
        session.channel_success(id)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Outcome {
        session.channel_success(id)
    }

    async fn exec_request(&mut self, id: ChannelId, _: &[u8], session: &mut Session) -> Outcome {
        session.channel_success(id)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Outcome {
        if name == "sftp" { session.channel_success(id) } else { session.channel_failure(id) }
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Outcome {
        session.channel_failure(id)
    }
}
