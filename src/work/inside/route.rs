//! Leads a forward's connections to wherever its job runs at the time.

use std::sync::Arc;
use std::time::Instant;

use tokio::net::TcpStream;

use super::Inside;
use super::way::{Destination, Standing, Way};
use crate::base::error::Kind;
use crate::base::timing;
use crate::site::relay::Piece;
use crate::store::forwards::JobForward;

pub struct Route {
    inside: Arc<Inside>,
    to: Destination,
    port: u16,
    /// The last answer, and when it came. It is held while Slurm is asked, so that a browser's many
    /// connections ask once.
    last: tokio::sync::Mutex<Option<(Instant, Option<Way>)>>,
}

impl Route {
    pub fn new(inside: Arc<Inside>, forward: &JobForward) -> Self {
        let JobForward { job, task, port } = forward.clone();
        let to = Destination { job, task, node: port.node, host: true };
        Self { inside, to, port: port.remote, last: Default::default() }
    }

    /// The connection is closed at once if the job is not running, or nothing listens there.
    pub async fn carry(self: Arc<Self>, socket: TcpStream) {
        let (mut failed_at, caller) = (None, self.inside.managed.background());
        while let Some(way) = self.way(failed_at).await {
            let (began, target) = (Instant::now(), (way.site, caller.clone(), way.place));
            let script = format!("open_port localhost {}", self.port);
            let mut stream = self.inside.relays.open(std::future::ready(Ok(target)), script);
            match stream.output.recv().await {
                Some(Piece::Opened) => return drop(stream.join(socket).await),
                // The job has left that node.
                Some(Piece::Lost(error)) if error.kind == Kind::NoAnswer && failed_at.is_none() => {
                    failed_at = Some(began);
                }
                _ => return,
            }
        }
    }

    /// An answer from before `failed_at` will not do.
    async fn way(&self, failed_at: Option<Instant>) -> Option<Way> {
        let mut last = self.last.lock().await;
        last.take_if(|(at, way)| {
            let good_for = if way.is_some() { timing::FORWARD_ROUTE } else { timing::NOTICEABLE };
            at.elapsed() > good_for || failed_at.is_some_and(|failed| *at < failed)
        });
        if last.is_none() {
            let way = match self.inside.find_way(&self.to, &self.inside.managed.background()).await
            {
                Ok(Standing::Running(way)) => Some(*way),
                Ok(Standing::Waiting(_) | Standing::Ended(_)) => None,
                Err(error) => {
                    tracing::warn!(
                        "a forward cannot reach job {}: {}",
                        self.to.job,
                        error.summary()
                    );
                    None
                }
            };
            *last = Some((Instant::now(), way));
        }
        last.as_ref()?.1.clone()
    }
}
