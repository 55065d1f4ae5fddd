//! Answers OpenSSH's requests. The work of each channel is in `channel`.

use std::sync::Arc;
use std::time::Duration;

use russh::keys::PrivateKey;
use russh::server::{Auth, ChannelOpenHandle, Config, Msg, Session};
use russh::{Channel, ChannelId, MethodKind, Pty};

use super::channel;
use crate::site::relay::Backlog;
use crate::work::allocation::Allocation;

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
    allocation: Arc<Allocation>,
    node: u32,
    backlog: Backlog,
}

impl Handler {
    pub fn new(allocation: Arc<Allocation>, node: u32) -> Self {
        Self { allocation, node, backlog: Backlog::default() }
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
        _: &mut Session,
    ) -> Outcome {
        reply.accept().await;
        tokio::spawn(channel::session(
            channel,
            self.allocation.clone(),
            self.node,
            self.backlog.clone(),
        ));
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
        let stream = self.allocation.open_port(self.node, host, port);
        tokio::spawn(channel::port(channel, reply, stream, self.backlog.clone()));
        Ok(())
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
