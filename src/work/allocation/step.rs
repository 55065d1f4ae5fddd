//! Follows a hold in Slurm: `step` takes one observation, and says what to do next. No I/O.
//!
//! A look runs `Locate`, perhaps `Inquire`, then `Tend`, and `Close` if the job has ended.

use super::State;
use super::calls::{Answer, Call, Cause, HoldFiles};
use super::link::Link;
use super::state::LinkState;
use crate::base::error::{Error, Kind, Result};
use crate::base::timing::{self, Now};
use crate::model::slurm::job::{End, SlurmJob, SlurmState};
use crate::model::slurm::{container, reason};
use crate::model::state::JobState;
use crate::script::protocol::journal::Line;
use crate::store::Phase;
use crate::work::batch::{self, Job, Wish};

pub(super) enum Observation {
    /// The time of `next_look` has come.
    Due,
    Answered(Box<Result<Answer>>),
    Journal(Line),
    /// The journal has been read to its end.
    LinkOpened(Link),
    /// A suspended job's link stays open and says nothing.
    LinkIsSlow,
    LinkClosed,
    LinkParked,
    /// It never worked. The journal comes from the login node, if it could be read there.
    LinkFailed(Error, Option<String>),
}

pub(super) enum Effect {
    /// It takes the place of any call in flight.
    Call(Box<Call>),
    OpenLink {
        slurm_id: String,
        head: String,
    },
    /// Repeats the requests that a cut link may have lost.
    Resend(Link),
    /// Reads what another computer wrote of this job.
    Describe(u32),
}

fn call(call: Call) -> Option<Effect> {
    Some(Effect::Call(Box::new(call)))
}

impl State {
    pub(super) fn next_look(&self) -> Option<std::time::Instant> {
        self.schedule.next_look().filter(|_| !self.record.has_ended())
    }

    pub(super) fn wants_link(&self) -> bool {
        matches!(self.link, LinkState::Opening | LinkState::Open(_))
    }

    pub(super) fn step(&mut self, observation: Observation, now: Now) -> Option<Effect> {
        match observation {
            _ if self.record.has_ended() => {}
            Observation::Due => return self.locate(now),
            Observation::Answered(_) if !self.schedule.take_answer() => {}
            Observation::Answered(answer) => match answer.and_then(|own| self.take_in(own, now)) {
                Ok(effect @ Some(Effect::Call(_))) => return effect,
                Ok(effect) => {
                    self.end_look(now);
                    return effect;
                }
                Err(error) => self.fail(error, now),
            },
            _ if !self.wants_link() => {}
            Observation::Journal(line) => {
                let foreign = match line {
                    Line::Job { id, .. } if !self.jobs.contains_key(&id) => Some(id),
                    _ => None,
                };
                self.apply_journal_line(line);
                return foreign.map(Effect::Describe);
            }
            Observation::LinkOpened(link) => {
                (self.link, self.trouble) = (LinkState::Open(link.clone()), None);
                self.hold.cannot_enter = false;
                return Some(Effect::Resend(link));
            }
            Observation::LinkIsSlow => self.schedule.look_by(now.instant),
            // A launch that may have to move is always waiting for news.
            Observation::LinkParked if self.record.fallback.is_none() => {
                self.link = LinkState::Parked
            }
            Observation::LinkClosed | Observation::LinkParked => {
                self.link = LinkState::Closed;
                self.schedule.note_change(now);
            }
            Observation::LinkFailed(error, journal) => {
                (self.link, self.hold.cannot_enter) = (LinkState::Closed, journal.is_some());
                self.apply_journal(&journal.unwrap_or_default());
                // Preemption may take the job's private /tmp away, without which no step starts.
                let closed =
                    Error::no_answer("its nodes cannot be entered during the grace period");
                self.note_trouble(if self.hold.in_grace { closed } else { error }, now);
            }
        }
        None
    }

    /// Ends the look with an error.
    pub(super) fn fail(&mut self, error: Error, now: Now) {
        self.schedule.end_look(now);
        self.note_trouble(error, now);
    }

    /// A refused login is tried again only for a command.
    fn note_trouble(&mut self, error: Error, now: Now) {
        if error.kind != Kind::Login {
            self.schedule.look_later(now);
        }
        self.trouble = Some(error);
    }

    fn end_look(&mut self, now: Now) {
        self.schedule.end_look(now);
        // An answer from Slurm does not clear the error of a link that will not open.
        let is_linking = matches!(self.record.phase, Phase::Running { .. })
            && self.link().is_none()
            && !self.hold.suspended;
        if !is_linking || self.record.is_leaving() {
            self.trouble = None;
        }
        if matches!(self.link, LinkState::Closed) {
            self.schedule.look_later(now);
        }
    }

    fn locate(&mut self, now: Now) -> Option<Effect> {
        let (job, (since, awaits_start)) = (self.batch_job(), self.schedule.begin_look(now));
        let voids = job.wish == Wish::End && !self.schedule.is_cancelled;
        if voids {
            self.link = LinkState::Closed;
        }
        let begun = self.unfinished_jobs().filter(|job| job.state > JobState::Pending);
        let begun: Vec<u32> = begun.map(|job| job.id).collect();
        let has_run = matches!(self.record.phase, Phase::Running { .. }) || !begun.is_empty();
        call(Call::Locate { job, voids, since, awaits_start, begun: has_run.then_some(begun) })
    }

    fn take_in(&mut self, answer: Answer, now: Now) -> Result<Option<Effect>> {
        match answer {
            Answer::Located { job, listed, requeued } => {
                self.record.slurm_id.clone_from(&job.id);
                if let Some((begun, files)) = requeued {
                    self.close_requeued(&begun, *files, now)?;
                }
                Ok(match listed.and_then(|listed| self.observe(listed, now)) {
                    Some(why) => call(Call::Inquire { job, why }),
                    None => self.tend(job),
                })
            }
            Answer::Inquired { job, why, obstacle } => {
                // It is given up, unless it has a place in the queue to lose and nothing to gain.
                let may_leave =
                    |is_new| self.record.nodes.is_empty() && (is_new || self.has_other_places());
                if let Some(own) = obstacle.as_ref().filter(|own| may_leave(own.is_new)) {
                    self.record.withdrawing = Some(format!("it can never start: {}", own.words));
                }
                (self.hold.obstacle, self.schedule.inquired) = (obstacle, Some((why, now.instant)));
                Ok(self.tend(job))
            }
            Answer::Tended { job, located } => self.conclude(job, &located),
            Answer::Closed { cause, files } => self.close(cause, files, now).map(|()| None),
        }
    }

    /// The jobs that had `begun` before the hold was seen queued again have ended, and the journal may say how.
    fn close_requeued(&mut self, begun: &[u32], files: HoldFiles, now: Now) -> Result<()> {
        (self.link, self.schedule.changed_at) = (LinkState::Closed, now.instant);
        files.unreadable.map_or(Ok(()), Err)?;
        self.hold.interrupted_by = End::in_log(&files.log).filter(|end| *end != End::Cancelled);
        self.apply_journal(&files.journal);
        self.close_jobs(|job| begun.contains(&job.id), now.epoch);
        Ok(())
    }

    /// Takes in what squeue said, but for an end. Returns a reason for waiting that needs looking into.
    fn observe(&mut self, listed: SlurmJob, now: Now) -> Option<String> {
        self.record.partition = Some(listed.partition);
        self.hold.cannot_enter &= matches!(listed.state, SlurmState::Running { .. });
        self.hold.suspended = listed.state == SlurmState::Suspended;
        self.hold.in_grace = matches!(listed.state, SlurmState::Running { in_grace: true, .. });
        match listed.state {
            SlurmState::Pending { reason, expected_start } => {
                self.record.phase = Phase::Queued { reason: reason.clone(), expected_start };
                return self.judge_wait(reason, now);
            }
            SlurmState::Running { head, ends_at, .. } => {
                (self.hold.obstacle, self.hold.interrupted_by) = (None, None);
                self.record.phase = Phase::Running { head, ends_at, ready: self.is_ready() };
            }
            SlurmState::Suspended => self.link = LinkState::Closed,
            SlurmState::Leaving | SlurmState::Ended(_) => {}
        }
        None
    }

    fn judge_wait(&mut self, why: String, now: Now) -> Option<String> {
        let is_overdue = self.record.give_up_at.is_some_and(|at| at <= now.epoch);
        let is_known =
            self.schedule.inquired.as_ref().is_some_and(|(last, at)| {
                *last == why && now.instant - *at < timing::SITE_SETUP_CACHE
            });
        if self.record.withdrawing.is_some() {
            return None;
        } else if self.record.nodes.is_empty() && is_overdue {
            self.record.withdrawing = Some("no nodes came within provision_timeout".into());
            return None;
        } else if reason::outlook(&why).is_none() {
            (self.hold.obstacle, self.schedule.inquired) = (None, None);
            return None;
        }
        (!is_known).then_some(why)
    }

    fn tend(&self, mut job: Job) -> Option<Effect> {
        let is_queued = matches!(job.state, batch::State::Listed(SlurmState::Pending { .. }));
        if job.wish == Wish::Run && is_queued {
            job.wish = self.batch_job().wish;
        }
        job.begins_later = self.record.nodes.is_empty();
        job.relaunches = self.hold.relaunches;
        call(Call::Tend(job))
    }

    /// `located` is where the job stood before it was tended.
    fn conclude(&mut self, job: Job, located: &batch::State) -> Result<Option<Effect>> {
        use batch::State::*;
        self.hold.relaunches = job.relaunches;
        // A withdrawal that came too late shows that nodes did come.
        if self.record.withdrawing.take_if(|_| job.wish == Wish::Run).is_some() {
            self.record.give_up_at = None;
        }
        self.schedule.is_cancelled =
            job.state == Listed(SlurmState::Leaving) && job.wish == Wish::End;
        let (record, slurm_id) = (&self.record, job.id.unwrap_or_default());
        let cause = match job.state {
            // A withdrawal has seen it move on, which the next look takes in.
            Listed(_) if job.state != *located => return Ok(None),
            Listed(SlurmState::Running { head, .. })
                if matches!(self.link, LinkState::Closed) && job.wish != Wish::End =>
            {
                self.link = LinkState::Opening;
                return Ok(Some(Effect::OpenLink { slurm_id, head }));
            }
            Listed(_) => return Ok(None),
            InDoubt | Unheard => {
                let words = format!(
                    "squeue on {} does not list job {slurm_id}, yet does not say that it ended",
                    record.placement.site
                );
                return Err(Error::no_answer(words)
                    .hint(format!("try again; `tow down --purge {}` forgets it", record.name)));
            }
            Intended => Cause::NeverSubmitted,
            Ended(batch::Cause::Slurm(end)) => Cause::Slurm(end),
            Ended(batch::Cause::Forgotten) => Cause::Forgotten,
            Ended(batch::Cause::Withdrawn) => {
                Cause::GivenUp(record.withdrawing.clone().unwrap_or_default())
            }
        };
        let secrets = self.hold.secrets.as_ref().map(|_| record.recipe.secrets.clone());
        self.link = LinkState::Closed;
        Ok(call(Call::Close { cause, secrets: secrets.unwrap_or_default() }))
    }

    /// While the journal cannot be read and might tell how a job ended, this fails and the hold stays open.
    fn close(&mut self, cause: Cause, files: HoldFiles, now: Now) -> Result<()> {
        self.hold.secrets.iter_mut().for_each(|known| known.extend(files.secrets.clone()));
        let never_written = files.is_absent && self.record.slurm_id.is_none();
        let unreadable = files.unreadable.filter(|_| !never_written);
        let all_is_told = !self.record.nodes.is_empty() && self.unfinished_jobs().next().is_none();
        if let Some(error) =
            unreadable.clone().filter(|_| !all_is_told && !self.record.is_leaving())
        {
            let is_purged = files.is_absent
                && now.instant - *self.schedule.vanished_at.get_or_insert(now.instant)
                    > timing::VANISHED;
            if !is_purged {
                let words =
                    "Slurm has let go of its nodes, and how its jobs ended is not known yet";
                return Err(error.details([words]));
            }
        }
        let (log, no_container) = (&files.log, container::did_not_start(&files.log));
        self.hold.interrupted_by = End::in_log(log);
        let cause = match self.hold.interrupted_by.filter(|end| *end != End::Cancelled) {
            Some(end) => Cause::Slurm(end),
            None if no_container => Cause::NoContainer,
            None => cause,
        };
        // Another computer may have released it.
        self.record.released |= files.is_released;
        self.apply_journal(&files.journal);
        // It may also have added or cancelled jobs in the queue, of which no runner has told.
        for id in files.written {
            self.known_job(id, now.epoch);
        }
        let open = self.unfinished_jobs().map(|job| job.id);
        self.request_cancel(
            &Vec::from_iter(open.filter(|id| files.cancelled.contains(id))),
            now.epoch,
        );
        // What the script printed explains a failed start; after a good one it is only noise.
        let details = match self.record.nodes.is_empty() {
            true if no_container => container::explain(log),
            true => log.lines().map(String::from).collect(),
            false => Vec::new(),
        };
        // Someone who cancels it in Slurm means it.
        let was_cancelled = matches!(cause, Cause::Slurm(End::Cancelled));
        let never_ran = unreadable.is_none() && self.record.nodes.is_empty() && !files.has_begun;
        self.end(cause.describe(), details, never_ran && !was_cancelled, now);
        Ok(())
    }
}
