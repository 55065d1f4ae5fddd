//! Local ports that lead to ports on an allocation's nodes.

use std::sync::Arc;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::{Allocation, Allocations};
use crate::api::{Forward, Forwards};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::locked;
use crate::base::loopback::Loopback;
use crate::model::settings::Transport;
use crate::model::state::PortForward;
use crate::site::relay::{Backlog, Input, Piece, Stream};

impl PortForward {
    fn is(&self, local: Option<u16>, remote: u16, node: u32) -> bool {
        (self.local, self.remote, self.node) == (local.unwrap_or(self.local), remote, node)
    }
}

impl Allocations {
    pub fn forward_one(
        &self,
        Forward { name, port }: Forward,
        caller: &Caller,
    ) -> Result<Option<PortForward>> {
        let request =
            Forwards { name, ports: vec![(None, port)], ranks: Default::default(), remove: false };
        Ok(self
            .forward(request, caller)?
            .into_iter()
            .find(|own| (own.remote, own.node) == (port.get(), 0)))
    }

    pub fn forward(&self, request: Forwards, caller: &Caller) -> Result<Vec<PortForward>> {
        let allocation = self.named(&request.name)?;
        let node = allocation.record().processes(&request.ranks, true)?[0].node;
        if !request.remove {
            allocation.state().gone().map_or(Ok(()), Err)?;
        }
        for (local, remote) in request.ports {
            let (local, remote) = (local.map(u16::from), remote.get());
            if !request.remove {
                allocation.add_forward(local, remote, node, caller)?;
                continue;
            }
            let meant = |own: &PortForward| own.is(local, remote, node);
            let ended: Vec<_> = allocation.record().forwards.into_iter().filter(meant).collect();
            if ended.is_empty() {
                caller.warn(format!("port {remote} was not forwarded"));
            }
            locked(&allocation.listeners)
                .retain(|port, _| ended.iter().all(|own| own.local != *port));
            allocation.set(|state| state.record.forwards.retain(|own| !meant(own)));
        }
        Ok(allocation.record().forwards)
    }
}

impl Allocation {
    /// With no `local`, it takes the same number if that is free.
    pub(super) fn add_forward(
        self: &Arc<Self>,
        local: Option<u16>,
        remote: u16,
        node: u32,
        caller: &Caller,
    ) -> Result<()> {
        let known = self.record().forwards.into_iter().find(|own| own.is(local, remote, node));
        let forward = match (known, local) {
            (Some(known), _) => known,
            (None, Some(local)) => self.listen(PortForward { local, remote, node })?,
            (None, None) => {
                // Where the node may be this computer, the job needs that number for itself.
                let (site, _) = self.background()?;
                let here = site.is_sandbox || site.pool.access.transport == Transport::Local;
                self.listen_anywhere(PortForward {
                    local: if here { 0 } else { remote },
                    remote,
                    node,
                })?
            }
        };
        self.set(|state| state.record.forwards.extend(known.is_none().then_some(forward)));
        caller.note(format!(
            "http://localhost:{} leads to port {remote} on {}.",
            forward.local,
            crate::ssh::hosts::host_name(&self.name, node)
        ));
        Ok(())
    }

    /// Opens the stored forwards again, in a new daemon or for new nodes.
    pub(super) fn resume_forwards(self: &Arc<Self>) {
        let stored = self.record().forwards.into_iter();
        let forwards = stored.map(|own| self.listen_anywhere(own).unwrap_or(own)).collect();
        self.set(|state| state.record.forwards = forwards);
    }

    fn listen_anywhere(self: &Arc<Self>, wanted: PortForward) -> Result<PortForward> {
        self.listen(wanted).or_else(|_| self.listen(PortForward { local: 0, ..wanted }))
    }

    fn listen(self: &Arc<Self>, forward: PortForward) -> Result<PortForward> {
        let listener = Loopback::bind(forward.local)?;
        let (local, this) = (listener.port, Arc::downgrade(self));
        let accepting = tokio::spawn(async move {
            while let ((socket, _), Some(this)) = (listener.next().await, this.upgrade()) {
                let stream = this.open_port(forward.node, "localhost", forward.remote.into());
                tokio::spawn(join(socket, stream));
            }
        });
        locked(&self.listeners).insert(local, AbortOnDropHandle::new(accepting));
        Ok(PortForward { local, ..forward })
    }
}

async fn join(socket: TcpStream, Stream { input, mut output }: Stream) -> std::io::Result<()> {
    let (mut reader, mut writer) = socket.into_split();
    let send = async {
        let (backlog, mut buffer) = (Backlog::default(), BytesMut::with_capacity(1 << 16));
        while reader.read_buf(&mut buffer).await? > 0 {
            let _ = input.send(Input::Data(backlog.count(buffer.split().freeze())));
            backlog.room().await;
            buffer.reserve(1 << 16);
        }
        let _ = input.send(Input::Eof);
        Ok::<_, std::io::Error>(())
    };
    let receive = async {
        loop {
            match output.recv().await {
                Some(Piece::Out(bytes)) => writer.write_all(&bytes).await?,
                Some(Piece::Eof) => return writer.shutdown().await,
                Some(Piece::Lost(_)) | None => {
                    return Err(std::io::ErrorKind::ConnectionAborted.into());
                }
                Some(_) => {}
            }
        }
    };
    tokio::try_join!(send, receive).map(drop)
}
