//! The watcher: follows one allocation in Slurm until it ends, and keeps its link open.
//!
//! While the link is open, Slurm is not polled: the link closes when the job ends.

use std::sync::Arc;
use std::time::Instant;

use tokio_util::task::AbortOnDropHandle;

use super::ending::Cause;
use super::{Allocation, ending, link};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result, bug_on_request, catching_bugs};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::slurm::job::{End, SlurmJob, SlurmState};
use crate::model::slurm::reason;
use crate::site::Site;
use crate::site::cluster::Cluster;
use crate::store::Phase;
use crate::work::batch::{self, Job, Listing, State, Wish};
use crate::work::placement::Inquiry;

/// A watcher that hits a bug is started again: without one, `down` could not release the nodes.
pub fn start(allocation: &Arc<Allocation>) {
    let allocation = allocation.clone();
    tokio::spawn(async move {
        while let Err(bug) = catching_bugs(Watcher::new(&allocation).run()).await {
            allocation.set(|state| (state.link, state.trouble) = (None, Some(bug)));
            let _ = tokio::time::timeout(timing::AFTER_BUG, allocation.wake.notified()).await;
        }
    });
}

struct Watcher {
    allocation: Arc<Allocation>,
    link: Option<AbortOnDropHandle<Result<()>>>,
    changed_at: Instant,
    /// Whether Slurm is known to be acting on our scancel.
    cancelled: bool,
    relaunches: u32,
    /// What squeue said a moment ago, which saves the next look a round trip.
    seen: Option<SlurmJob>,
    /// The reason that was last looked into, and when.
    inquired: Option<(String, Instant)>,
    /// When its journal was first found missing.
    vanished_at: Option<Instant>,
}

impl Watcher {
    fn new(allocation: &Arc<Allocation>) -> Self {
        Self {
            allocation: allocation.clone(),
            link: None,
            changed_at: Instant::now(),
            cancelled: false,
            relaunches: 0,
            seen: None,
            inquired: None,
            vanished_at: None,
        }
    }

    fn is_over(&self) -> bool {
        let state = self.allocation.state();
        state.record.has_ended() || state.retired
    }

    async fn run(mut self) -> Result<()> {
        self.await_start().await;
        let mut since = Instant::now();
        while !self.is_over() {
            let asked = self.allocation.state().asked;
            if asked > self.allocation.state().answered {
                since = Instant::now();
            }
            bug_on_request("allocation-watcher");
            let outcome = self.look(since).await;
            let failed = outcome.is_err();
            let refused = outcome.as_ref().is_err_and(|error| error.kind == Kind::Login);
            self.allocation.set(|state| {
                state.answered = asked;
                // An answer from Slurm does not clear the error of a link that will not open.
                let linking = matches!(state.record.phase, Phase::Running { .. })
                    && state.link.is_none()
                    && !state.suspended;
                if outcome.is_err() || !linking || state.record.is_leaving() {
                    state.trouble = outcome.err();
                }
            });
            if self.is_over() {
                break;
            }
            // A poll made for another allocation during the pause will do for this one.
            since = Instant::now();
            let pause = timing::slurm_poll(self.changed_at.elapsed());
            tokio::select! {
                () = self.allocation.wake.notified() => {}
                () = tokio::time::sleep(pause), if (self.link.is_none() || failed) && !refused => {}
                Some(closed) = async { Some(self.link.as_mut()?.await) } => {
                    (self.link, since) = (None, Instant::now());
                    self.allocation.set(|state| state.link = None);
                    self.link_closed(closed.unwrap_or_else(|_| Err(Error::bug())), pause).await;
                    self.allocation.wait_while_parked().await;
                }
            }
        }
        Ok(())
    }

    /// A job that fits starts at Slurm's next round. Its journal tells of that sooner than a poll
    /// would, and costs the controller nothing.
    async fn await_start(&mut self) {
        let record = self.allocation.record();
        let just_submitted =
            matches!(record.phase, Phase::Queued { .. }) && timing::now() - record.launched_at < 5;
        let (Ok((site, caller)), true) = (self.allocation.background(), just_submitted) else {
            return;
        };
        let script = format!(
            "for _ in {{1..60}}; do [[ $(<{}) != *' runner '* ]] || break; sleep 0.02; done",
            quote(&record.hold_dir().journal())
        );
        // The call is left to finish, since a shell cannot be reused after a dropped call.
        let looking =
            tokio::spawn(async move { site.job_after(&caller, &record.tag(), &script).await });
        tokio::select! {
            seen = looking => self.seen = seen.ok().flatten(),
            () = self.allocation.wake.notified() => {}
        }
    }

    async fn link_closed(&mut self, outcome: Result<()>, pause: std::time::Duration) {
        let Err(error) = outcome else { return self.changed_at = Instant::now() };
        tracing::warn!(allocation = self.allocation.name, "{}", error.summary());
        let journal = self.journal_from_login().await;
        self.allocation.note(|state| {
            // Preemption may take the job's private /tmp away, without which no step starts.
            let closed = Error::no_answer("its nodes cannot be entered during the grace period");
            state.trouble = Some(if state.in_grace { closed } else { error });
            state.cannot_enter = journal.is_some();
            state.apply_journal(&journal.unwrap_or_default())
        });
        // Each try may spend a job step.
        let _ = tokio::time::timeout(pause, self.allocation.wake.notified()).await;
    }

    async fn journal_from_login(&self) -> Option<String> {
        let ((site, caller), record) =
            (self.allocation.background().ok()?, self.allocation.record());
        let path = record.hold_dir().journal();
        let script = format!("stat --cached=never {0} &>/dev/null; cat {0}", quote(&path));
        let output = site.run(&caller, &script).await.ok()?;
        (output.status == 0).then(|| output.text(""))
    }

    async fn look(&mut self, mut since: Instant) -> Result<()> {
        let (site, caller) = self.allocation.background()?;
        let (cluster, record) = (site.cluster(&caller), self.allocation.record());
        let mut job = self.allocation.state().batch_job();
        if job.wish == Wish::End && !self.cancelled {
            self.close_link();
            cluster.void(&job.submission).await?;
            (self.changed_at, since) = (Instant::now(), Instant::now());
        }
        let begun = self.allocation.state().begun_jobs();
        // A command that has asked since then needs a newer answer.
        let unasked = self.allocation.state().asked == 1;
        let mut listing =
            Listing::new(match self.seen.take().filter(|_| unasked && job.wish == Wish::Run) {
                None => site.job(&caller, &record.tag(), since).await?,
                seen => seen,
            });
        listing.locate(&cluster, &mut job).await?;
        self.allocation.set(|state| state.record.slurm_id.clone_from(&job.id));
        if let Some(listed) = listing.member(&record.tag(), None) {
            self.take_in(listed.clone(), &begun, &site, &caller).await?;
        }
        let located = job.state.clone();
        self.act(&mut job, &cluster).await?;
        self.cancelled = job.state == State::Listed(SlurmState::Leaving) && job.wish == Wish::End;
        let cause = match job.state {
            // A withdrawal has seen it move on, which the next look takes in.
            State::Listed(_) if job.state != located => return Ok(()),
            State::Listed(SlurmState::Running { head, .. })
                if self.link.is_none() && job.wish != Wish::End =>
            {
                let (shell, id) = (site.pool.take(&caller).await?, job.id.unwrap_or_default());
                let keeping = link::keep(self.allocation.clone(), site.clone(), shell, id, head);
                self.link = Some(AbortOnDropHandle::new(tokio::spawn(keeping)));
                return Ok(());
            }
            State::Listed(_) => return Ok(()),
            State::InDoubt | State::Unheard => {
                let id = job.id.unwrap_or_default();
                let words = format!(
                    "squeue on {} does not list job {id}, yet does not say that it ended",
                    site.name
                );
                return Err(Error::no_answer(words)
                    .hint(format!("try again; `tow down --purge {}` forgets it", record.name)));
            }
            State::Intended => Cause::NeverSubmitted,
            State::Ended(batch::Cause::Slurm(end)) => Cause::Slurm(end),
            State::Ended(batch::Cause::Forgotten) => Cause::Forgotten,
            State::Ended(batch::Cause::Withdrawn) => {
                Cause::GivenUp(self.allocation.record().withdrawing.unwrap_or_default())
            }
        };
        self.close_link();
        ending::end(&self.allocation, &site, cause, &mut self.vanished_at, &caller).await
    }

    /// Records what squeue has said. `begun` are the jobs that had begun before it was asked.
    async fn take_in(
        &mut self,
        mut listed: SlurmJob,
        begun: &[u32],
        site: &Site,
        caller: &Caller,
    ) -> Result<()> {
        let record = self.allocation.record();
        let was_running = matches!(record.phase, Phase::Running { .. });
        match &mut listed.state {
            SlurmState::Pending { .. } if was_running || !begun.is_empty() => {
                self.close_requeued(begun, site, caller).await?
            }
            SlurmState::Running { in_grace: true, ends_at: end @ None, .. } => {
                *end = site.end_of_grace(caller, &listed.id).await
            }
            SlurmState::Suspended => self.close_link(),
            _ => {}
        }
        self.allocation.set(|state| state.observe(&listed));
        let Some(why) = listed.state.queued_for().filter(|_| record.withdrawing.is_none()) else {
            return Ok(());
        };
        if record.nodes.is_empty() && record.give_up_at.is_some_and(|at| at <= timing::now()) {
            return self.give_up("no nodes came within provision_timeout".into());
        }
        self.give_up_if_hopeless(why, &listed.id, site, caller).await
    }

    /// Does in Slurm what the allocation's wish calls for.
    async fn act(&mut self, job: &mut Job, cluster: &impl Cluster) -> Result<()> {
        {
            let state = self.allocation.state();
            if job.wish == Wish::Run
                && matches!(job.state, State::Listed(SlurmState::Pending { .. }))
            {
                job.wish = state.batch_job().wish;
            }
            job.begins_later = state.record.nodes.is_empty();
            job.was_preempted = state.interrupted_by == Some(End::Preempted);
            job.relaunches = self.relaunches;
        }
        if job.is_leaving() {
            batch::withdraw(cluster, std::slice::from_mut(job)).await?;
        } else {
            batch::tend(cluster, std::slice::from_mut(job)).await?;
        }
        self.relaunches = job.relaunches;
        if job.wish == Wish::Run {
            self.allocation.set(|state| state.record.withdrawing = None);
        }
        Ok(())
    }

    fn close_link(&mut self) {
        self.link = None;
        self.allocation.set(|state| state.link = None);
    }

    /// Gives up a job that can never start, unless it has a place in the queue to lose and nothing
    /// to gain.
    async fn give_up_if_hopeless(
        &mut self,
        why: &str,
        id: &str,
        site: &Site,
        caller: &Caller,
    ) -> Result<()> {
        let is_known =
            |(last, at): &(String, Instant)| last == why && at.elapsed() < timing::SITE_SETUP_CACHE;
        if self.inquired.as_ref().is_some_and(is_known) {
            return Ok(());
        }
        let record = self.allocation.record();
        let obstacle = match reason::outlook(why) {
            Some(_) => Inquiry::open(site, caller).await?.obstacle(id, why, &record.placement),
            None => None,
        };
        self.allocation.set(|state| state.obstacle = obstacle.clone());
        let has_fallback = self.allocation.state().has_fallback;
        if let Some(own) =
            obstacle.filter(|own| record.nodes.is_empty() && (own.is_new || has_fallback))
        {
            self.give_up(format!("it can never start: {}", own.words))?;
        }
        self.inquired = Some((why.into(), Instant::now()));
        Ok(())
    }

    fn give_up(&self, why: String) -> Result<()> {
        self.allocation.update(|state| {
            state.record.withdrawing = Some(why);
            None
        })
    }

    /// Jobs that had begun before the allocation was seen queued again have ended, and the journal
    /// may say how.
    async fn close_requeued(&mut self, begun: &[u32], site: &Site, caller: &Caller) -> Result<()> {
        self.link = None;
        let record = self.allocation.record();
        let hold = record.hold_dir().to_string();
        let script = format!(
            "cd {} || exit; stat --cached=never events slurm.log &>/dev/null\n\
             section log; tail -c 3000 slurm.log 2>/dev/null; section events; cat events",
            quote(&hold)
        );
        let output = site.run(caller, &script).await?.or(|| site.unreadable(&hold))?;
        self.changed_at = Instant::now();
        self.allocation.update(|state| {
            state.link = None;
            state.interrupted_by =
                End::in_log(&output.text("log")).filter(|end| *end != End::Cancelled);
            let mut touched = state.apply_journal(&output.text("events"));
            touched.extend(state.close_jobs(|id| begun.contains(&id), timing::now()));
            touched
        })
    }
}
