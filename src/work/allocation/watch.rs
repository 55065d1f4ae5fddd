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
use crate::model::slurm::{job, reason};
use crate::site::{Lookup, Site};
use crate::store::Phase;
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
    releases: u32,
    /// What squeue said a moment ago, which saves the next look a round trip.
    seen: Option<SlurmJob>,
    /// Why it was taken out of the queue, if it was.
    given_up: Option<String>,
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
            releases: 0,
            seen: None,
            given_up: None,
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
            "for _ in {{1..60}}; do [[ $(<{}/events) != *' runner '* ]] || break; sleep 0.02; done",
            quote(&record.hold_dir(record.hold))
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
        let path = format!("{}/events", record.hold_dir(record.hold));
        let script = format!("stat --cached=never {0} &>/dev/null; cat {0}", quote(&path));
        let output = site.run(&caller, &script).await.ok()?;
        (output.status == 0).then(|| output.text(""))
    }

    async fn look(&mut self, mut since: Instant) -> Result<()> {
        let (site, caller) = self.allocation.background()?;
        let record = self.allocation.record();
        if record.is_leaving() && !self.cancelled {
            self.link = None;
            self.allocation.set(|state| state.link = None);
            self.cancel(&site, &caller).await?;
            (self.changed_at, since) = (Instant::now(), Instant::now());
        }
        let begun = self.allocation.state().begun_jobs();
        // A command that has asked since then needs a newer answer.
        let unasked = self.allocation.state().asked == 1;
        let job = match self.seen.take().filter(|_| unasked && !record.is_leaving()) {
            None => site.job(&caller, &record.tag(), since).await?,
            seen => seen,
        };
        let is_renamed = job.is_none();
        let mut job = match job {
            Some(job) => job,
            None => match self.not_listed(&site, &caller).await? {
                Some(job) => job,
                None => return Ok(()),
            },
        };
        if record.slurm_id.is_none() {
            // sbatch's answer was lost, and other computers go by this receipt.
            let receipt = format!("{}/slurm-job-id", record.hold_dir(record.hold));
            site.run(&caller, &format!("umask 077; echo {} >{}", quote(&job.id), quote(&receipt)))
                .await?;
        }
        if (record.is_leaving() && is_renamed) || (self.given_up.is_some() && job.state.is_live()) {
            site.cancel_ids(&caller, std::slice::from_ref(&job.id)).await?;
        }
        let was_running = matches!(record.phase, Phase::Running { .. });
        if job.state.queued_for().is_some() && (was_running || !begun.is_empty()) {
            self.close_requeued(&begun, &site, &caller).await?;
        }
        if let SlurmState::Running { in_grace: true, ends_at: end @ None, .. } = &mut job.state {
            *end = site.end_of_grace(&caller, &job.id).await;
        }
        self.allocation.set(|state| state.observe(&job));
        if let Some(why) = job.state.queued_for() {
            self.give_up_if_hopeless(why, &job.id, &site, &caller).await?;
        }
        self.cancelled = job.state == SlurmState::Leaving && record.is_leaving();
        match job.state {
            SlurmState::Ended(end) => self.end(&site, &caller, Cause::Slurm(end)).await,
            SlurmState::Pending { .. }
                if record.nodes.is_empty()
                    && record.give_up_at.is_some_and(|at| at <= timing::now()) =>
            {
                self.give_up("no nodes came within provision_timeout".into(), &site, &caller).await
            }
            SlurmState::Suspended => {
                self.link = None;
                self.allocation.set(|state| state.link = None);
                Ok(())
            }
            // Slurm holds a requeued job for two minutes, unless its owner says otherwise.
            SlurmState::Pending { reason, .. }
                if reason == "BeginTime" && !record.nodes.is_empty() =>
            {
                let preempted = self.allocation.state().interrupted_by == Some(End::Preempted);
                site.hasten(&caller, &[job.id], preempted).await
            }
            SlurmState::Pending { reason, .. }
                if reason::is_failed_launch(&reason) && self.releases < timing::RELEASES =>
            {
                self.releases += 1;
                // What the node still runs of the job takes a moment to end.
                tokio::time::sleep(timing::NOTICEABLE * self.releases).await;
                site.release(&caller, &[job.id]).await
            }
            SlurmState::Running { head, .. } if self.link.is_none() && !record.is_leaving() => {
                let shell = site.pool.take(&caller).await?;
                let keeping =
                    link::keep(self.allocation.clone(), site.clone(), shell, job.id, head);
                self.link = Some(AbortOnDropHandle::new(tokio::spawn(keeping)));
                Ok(())
            }
            _ => Ok(()),
        }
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
        if self.inquired.as_ref().is_some_and(is_known) || self.given_up.is_some() {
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
            self.give_up(format!("it can never start: {}", own.words), site, caller).await?;
        }
        self.inquired = Some((why.into(), Instant::now()));
        Ok(())
    }

    /// Cancels a queued job. It may start meanwhile, so it counts as ended only once Slurm says so.
    async fn give_up(&mut self, why: String, site: &Site, caller: &Caller) -> Result<()> {
        self.cancel(site, caller).await?;
        self.given_up.get_or_insert(why);
        self.changed_at = Instant::now();
        Ok(())
    }

    /// Jobs that had begun before the allocation was seen queued again have ended, and the journal
    /// may say how.
    async fn close_requeued(&mut self, begun: &[u32], site: &Site, caller: &Caller) -> Result<()> {
        self.link = None;
        let record = self.allocation.record();
        let hold = record.hold_dir(record.hold);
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

    /// The file `released` makes a job end itself, should a slow sbatch still queue it. Without that file,
    /// nodes are still given back, but nothing is given up to be tried again.
    async fn cancel(&self, site: &Site, caller: &Caller) -> Result<()> {
        let record = self.allocation.record();
        let hold = quote(&record.hold_dir(record.hold)).into_owned();
        let how = if record.released { "down" } else { "stop" };
        let failure = if record.is_leaving() || record.slurm_id.is_some() {
            "2>/dev/null"
        } else {
            "|| exit"
        };
        site.cancel(
            caller,
            &record.tag(),
            &format!("(umask 077; mkdir -p {hold} && echo {how} >{hold}/released) {failure}"),
        )
        .await
    }

    /// Returns the job if it has only been renamed, and otherwise ends the allocation. One empty
    /// answer ends nothing: the controller must say itself that the job is gone.
    async fn not_listed(&mut self, site: &Site, caller: &Caller) -> Result<Option<SlurmJob>> {
        let record = self.allocation.record();
        let (mut id, hold) = (record.slurm_id.clone(), record.hold_dir(record.hold));
        if id.is_none() {
            let output =
                site.run(caller, &format!("read_optional {}/slurm-job-id", quote(&hold))).await?;
            id = job::submitted_id(&output.or(|| site.unreadable(&hold))?.text(""));
        }
        let Some(id) = id else {
            self.cancel(site, caller).await?;
            return self.end(site, caller, Cause::NeverSubmitted).await.map(|()| None);
        };
        match site.look_up(caller, &id, &hold).await? {
            Lookup::Found(mut jobs) => Ok(jobs.pop()),
            Lookup::Silent => Err(Error::no_answer(format!(
                "squeue on {} does not list job {id}, yet does not say that it ended",
                site.name
            ))
            .hint(format!("try again; `tow down --purge {}` forgets it", record.name))),
            Lookup::Forgotten => {
                self.allocation.set(|state| state.record.slurm_id = Some(id));
                self.end(site, caller, Cause::Forgotten).await.map(|()| None)
            }
        }
    }

    async fn end(&mut self, site: &Site, caller: &Caller, cause: Cause) -> Result<()> {
        self.link = None;
        self.allocation.set(|state| state.link = None);
        let cause = self.given_up.clone().map_or(cause, Cause::GivenUp);
        ending::end(&self.allocation, site, cause, &mut self.vanished_at, caller).await
    }
}
