//! The link: a shell on the head node, kept open through `srun --overlap`.
//!
//! Through it, jobs are written and logs are read on the host that runs the runner.
//! The journal comes back on its stderr. It may die at any time.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::{Allocation, submit};
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::{shell, timing};
use crate::script::protocol::{Request, journal, tell};
use crate::site::Site;
use crate::ssh::transport::{Lines, Output, Shell};

type Call = (String, oneshot::Sender<Result<Output>>);

#[derive(Clone)]
pub struct Link {
    calls: mpsc::UnboundedSender<Call>,
}

impl Link {
    /// Runs a script on the head node.
    pub async fn call(&self, script: String) -> Result<Output> {
        let (reply, answer) = oneshot::channel();
        let _ = self.calls.send((script, reply));
        answer.await.unwrap_or_else(|_| {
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

/// Keeps a link open for as long as it lasts. An error means that it never worked.
pub async fn keep(
    allocation: Arc<Allocation>,
    site: Arc<Site>,
    mut shell: Shell,
    slurm_id: String,
    head: String,
) -> Result<()> {
    let record = allocation.record();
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
        timing::LINK_SILENCE,
    );
    let mut lines = shell.side_channel();
    let (calls, requests) = mpsc::unbounded_channel();
    let mut listener = Listener {
        allocation: &allocation,
        link: Link { calls },
        caught_up: false,
        complaints: String::new(),
    };

    let mut made_way = false;
    let make_way = async {
        // A link that never gets to work would never let its command finish.
        tokio::time::sleep(timing::NOTICEABLE).await;
        site.pool.crowded.notified().await;
    };
    let failure = tokio::select! {
        biased;
        () = listener.listen(&mut lines) => None,
        error = serve(shell, requests, &allocation) => Some(error),
        () = make_way => {
            made_way = true;
            None
        }
    };
    allocation.set(|state| (state.link, state.parked) = (None, made_way));
    if listener.caught_up || made_way {
        return Ok(());
    }
    let words = if listener.complaints.is_empty() {
        failure.map(|f| f.message).unwrap_or_default()
    } else {
        listener.complaints
    };
    Err(Error::no_answer(format!("cannot attach to {} on {head}", record.name))
        .quoting(&words)
        .hint(format!(
            "try again; `tow down {}` releases it if its nodes are in trouble",
            record.name
        )))
}

async fn serve(
    mut shell: Shell,
    mut requests: mpsc::UnboundedReceiver<Call>,
    allocation: &Allocation,
) -> Error {
    // The first call waits out the prolog, during which no step can start.
    let mut outcome = watched(shell.call(":", timing::PROLOG), allocation).await.map(drop);
    loop {
        if let Err(error) = outcome {
            return error;
        }
        let request =
            tokio::time::timeout(timing::LINK_HEARTBEAT, requests.recv()).await.ok().flatten();
        let script = request.as_ref().map_or(":", |(script, _)| script);
        let result = watched(shell.call(script, timing::CALL), allocation).await;
        outcome = result.as_ref().map(drop).map_err(Clone::clone);
        if let Some((_, reply)) = request {
            let _ = reply.send(result);
        }
    }
}

/// A suspended job's link stays open and says nothing, so Slurm is asked while a call is slow.
async fn watched<T>(call: impl Future<Output = T>, allocation: &Allocation) -> T {
    let (mut call, began) = (std::pin::pin!(call), std::time::Instant::now());
    loop {
        let pause = timing::slurm_poll(began.elapsed() * 5).max(timing::NOTICEABLE);
        match tokio::time::timeout(pause, &mut call).await {
            Ok(result) => return result,
            Err(_) => allocation.wake.notify_one(),
        }
    }
}

struct Listener<'a> {
    allocation: &'a Arc<Allocation>,
    /// Handed to the allocation once the journal has been read to its end.
    link: Link,
    caught_up: bool,
    complaints: String,
}

impl Listener<'_> {
    async fn listen(&mut self, lines: &mut Lines) {
        while let Some(line) = lines.next().await {
            if let Some(line) = journal::parse(&line) {
                let mut heard = None;
                self.allocation.note(|state| {
                    let known = state.jobs.len();
                    let id = state.apply_journal_line(line);
                    heard = id.filter(|_| state.jobs.len() > known);
                    id
                });
                if let Some(id) = heard {
                    tokio::spawn(submit::describe(self.allocation.clone(), self.link.clone(), id));
                }
            } else if line == "caught up" && !self.caught_up {
                self.caught_up = true;
                let link = self.link.clone();
                self.allocation.set(|state| {
                    (state.link, state.trouble) = (Some(link.clone()), None);
                    state.cannot_enter = false;
                });
                tokio::spawn(submit::resend_requests(self.allocation.clone(), link));
            } else if self.complaints.len() < 2000 {
                self.complaints += &(line + "\n");
            }
        }
    }
}
