//! The link: a shell on the head node, kept open through `srun --overlap`.
//!
//! Through it, jobs are written and logs are read on the host that runs the runner.
//! The journal comes back on its stderr. It may die at any time.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::Allocation;
use super::calls::Hold;
use super::remote::Remote;
use super::step::Observation;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::{inbox, shell, timing};
use crate::script::protocol::{Request, journal, tell};
use crate::ssh::transport::{Lines, Output, Shell};

pub(super) type Call = (String, oneshot::Sender<Result<Output>>);

#[derive(Clone)]
pub struct Link {
    calls: mpsc::UnboundedSender<Call>,
}

impl Link {
    /// With the end at which its calls arrive.
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Call>) {
        let (calls, requests) = mpsc::unbounded_channel();
        (Self { calls }, requests)
    }

    /// Runs a script on the head node.
    pub async fn call(&self, script: String) -> Result<Output> {
        inbox::ask(&self.calls, |reply| (script, reply)).await.unwrap_or_else(|| {
            Err(Error::no_answer("the link to the nodes was lost").hint("try again"))
        })
    }

    /// A request that is lost with the link is repeated on the next, if it still matters.
    pub async fn tell(&self, requests: &[Request]) {
        if !requests.is_empty() {
            let _ = self.call(tell(requests)).await;
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.calls.same_channel(&other.calls)
    }
}

/// Keeps a link open for as long as it lasts, and sends the owner what it hears.
pub(super) async fn keep(
    allocation: Arc<Allocation>,
    slurm_id: String,
    head: String,
    link: Link,
    requests: mpsc::UnboundedReceiver<Call>,
    news: mpsc::Sender<Observation>,
) {
    let listener = Listener { news: &news, link: Some(link), complaints: String::new() };
    let open = async {
        let remote = allocation.remote(allocation.record())?;
        let shell = remote.site.pool.take(&remote.caller).await?;
        Ok(run(&remote, shell, &slurm_id, &head, listener, requests).await)
    };
    let last = open.await.unwrap_or_else(|error| Observation::LinkFailed(error, None));
    let _ = news.send(last).await;
}

/// Returns how it ended.
async fn run(
    remote: &Remote,
    mut shell: Shell,
    slurm_id: &str,
    head: &str,
    mut listener: Listener<'_>,
    requests: mpsc::UnboundedReceiver<Call>,
) -> Observation {
    let (record, news) = (&remote.record, listener.news);
    let arguments = [
        record.hold_dir().to_string(),
        random_hex(8),
        record.scratch.clone(),
        format!("--jobid={slurm_id}"),
        format!("--nodelist={head}"),
    ]
    .into_iter()
    .chain(record.blueprint.step_options());
    shell.move_on(
        &format!("{}become_link {}", include_str!("link.sh"), shell::join(arguments)),
        timing::link_silence(),
    );
    let mut lines = shell.side_channel();
    let make_way = async {
        // A link that never gets to work would never let its command finish.
        tokio::time::sleep(timing::NOTICEABLE).await;
        remote.site.pool.crowded.notified().await;
    };
    let failure = tokio::select! {
        biased;
        () = listener.listen(&mut lines) => String::new(),
        error = serve(shell, requests, news) => error.message,
        () = make_way => return Observation::LinkParked,
    };
    if listener.link.is_none() {
        return Observation::LinkClosed;
    }
    let error = Error::no_answer(format!("cannot attach to {} on {head}", record.name))
        .quoting(if listener.complaints.is_empty() { &failure } else { &listener.complaints })
        .hint(format!(
            "try again; `tow down {}` releases it if its nodes are in trouble",
            record.name
        ));
    tracing::warn!(allocation = record.name, "{}", error.summary());
    let files = remote.files(None).await.ok().filter(|files| files.unreadable.is_none());
    Observation::LinkFailed(error, files.map(|files| files.journal))
}

async fn serve(
    mut shell: Shell,
    mut requests: mpsc::UnboundedReceiver<Call>,
    news: &mpsc::Sender<Observation>,
) -> Error {
    // The first call waits out the prolog, during which no step can start.
    let mut outcome = watched(shell.call(":", timing::PROLOG), news).await.map(drop);
    loop {
        if let Err(error) = outcome {
            return error;
        }
        let request =
            tokio::time::timeout(timing::LINK_HEARTBEAT, requests.recv()).await.ok().flatten();
        let script = request.as_ref().map_or(":", |(script, _)| script);
        let result = watched(shell.call(script, timing::CALL), news).await;
        outcome = result.as_ref().map(drop).map_err(Clone::clone);
        if let Some((_, reply)) = request {
            let _ = reply.send(result);
        }
    }
}

/// A suspended job's link stays open and says nothing, so Slurm is asked while a call is slow.
async fn watched<T>(call: impl Future<Output = T>, news: &mpsc::Sender<Observation>) -> T {
    let (mut call, began) = (std::pin::pin!(call), std::time::Instant::now());
    loop {
        let pause = timing::slurm_poll(began.elapsed() * 5).max(timing::NOTICEABLE);
        match tokio::time::timeout(pause, &mut call).await {
            Ok(result) => return result,
            Err(_) => drop(news.try_send(Observation::LinkIsSlow)),
        }
    }
}

struct Listener<'a> {
    news: &'a mpsc::Sender<Observation>,
    /// Handed to the owner once the journal has been read to its end.
    link: Option<Link>,
    complaints: String,
}

impl Listener<'_> {
    async fn listen(&mut self, lines: &mut Lines) {
        while let Some(line) = lines.next().await {
            if let Some(line) = journal::parse(&line) {
                let _ = self.news.send(Observation::Journal(line)).await;
            } else if let Some(link) = self.link.take_if(|_| line == "caught up") {
                let _ = self.news.send(Observation::LinkOpened(link)).await;
            } else if self.complaints.len() < 2000 {
                self.complaints += &(line + "\n");
            }
        }
    }
}
