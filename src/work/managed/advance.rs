//! How news from Slurm and from the job itself changes a run. No I/O.

use crate::base::text;
use crate::model::slurm::job::{End, SlurmState};
use crate::model::slurm::reason;
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::state_file::StateFile;
use crate::store::RunRecord;

/// What Slurm has to say of a run.
#[derive(Debug, Clone, Copy)]
pub enum Observation<'a> {
    Listed(&'a SlurmState),
    /// Not in the listing, which proves nothing.
    Missing,
    /// The controller has forgotten it. Its log or the accounts may tell how it ended.
    Gone(Option<End>),
}

fn why_requeued(reason: Option<Reason>) -> String {
    match (reason, reason.and_then(Reason::interruption)) {
        (Some(Reason::Hang), _) => "it hung".into(),
        (Some(Reason::GpuFault), _) => "a GPU failed".into(),
        (Some(Reason::BadNode), _) => "it failed twice on one node".into(),
        (_, Some(End::Cancelled) | None) => "Slurm requeued it".into(),
        (_, Some(cause)) => cause.to_string(),
    }
}

impl RunRecord {
    pub(super) fn advance(
        &mut self,
        slurm: Observation<'_>,
        state_file: Option<&StateFile>,
        cancel: bool,
        now: i64,
    ) {
        use ManagedState::*;
        if let Some(state_file) = state_file {
            (self.started_at, self.recoveries) = (state_file.started_at, state_file.recoveries);
            (self.failed_rank, self.avoided) = (state_file.failed_rank, state_file.avoided.clone());
            self.has_begun = true;
        }
        let said = state_file.and_then(|state_file| state_file.state);
        let has_nodes = matches!(
            slurm,
            Observation::Listed(
                SlurmState::Running { .. } | SlurmState::Suspended | SlurmState::Leaving
            )
        );
        // Slurm may requeue a plain script by its exit code, and then it runs again.
        let is_requeued =
            self.is_script && matches!(slurm, Observation::Listed(SlurmState::Pending { .. }));
        if let Some((state_file, state)) =
            state_file.zip(said.filter(|state| state.is_final() && !is_requeued))
        {
            if has_nodes {
                (self.state, self.details) = (WindingDown, None);
            } else {
                self.exit_code = state_file.code;
                self.close(state, state_file.reason.unwrap_or(Reason::Unknown), state_file.at);
            }
            return;
        }
        let ended_at =
            state_file.filter(|_| said.is_none()).map_or(now, |state_file| state_file.at);
        let end = match slurm {
            Observation::Missing => return,
            Observation::Listed(SlurmState::Ended(end)) => Some(*end),
            Observation::Gone(end) => end,
            Observation::Listed(_) if cancel => return self.state = Cancelling,
            Observation::Listed(SlurmState::Leaving) => return,
            Observation::Listed(SlurmState::Suspended) => {
                return self.details = Some("Slurm has suspended it".into());
            }
            Observation::Listed(SlurmState::Pending { reason, .. }) => {
                let cause = state_file.map(|state_file| why_requeued(state_file.reason));
                self.details = Some(match cause {
                    // Slurm gives a requeued job a start time of its own.
                    Some(cause) if reason == "BeginTime" => cause,
                    Some(cause) => format!("{cause}; {}", reason::waiting(reason)),
                    None => reason::waiting(reason),
                });
                self.state = if state_file.is_some() { Recovering } else { Pending };
                // The script counts this one when it starts again.
                self.recoveries += u32::from(state_file.is_some());
                return;
            }
            Observation::Listed(SlurmState::Running { in_grace, .. }) => {
                self.details =
                    in_grace.then(|| "it was preempted, and is in its grace period".into());
                self.state = match said {
                    Some(Running) => Running,
                    None if state_file.is_some() => return,
                    _ if self.recoveries > 0 => Recovering,
                    _ => Starting,
                };
                return;
            }
        };
        // A plain script ends as it likes when it is interrupted, and Slurm's notice is not in a log of ours.
        let recorded =
            state_file.filter(|_| self.is_script).and_then(|own| own.reason?.interruption());
        match end.filter(|end| !matches!(end, End::Completed | End::Failed)).or(recorded).or(end) {
            // The script exits with 0 only once the task has succeeded.
            Some(End::Completed) if said.is_some() || state_file.is_none() => {
                self.exit_code = Some(0);
                self.close(Succeeded, Reason::Exit, now);
            }
            _ if cancel => self.close(Cancelled, Reason::Cancelled, ended_at),
            Some(End::Cancelled) => self.close(Cancelled, Reason::Cancelled, ended_at),
            Some(End::Completed | End::Failed) | None => {
                self.close(FailedController, Reason::Unknown, ended_at)
            }
            Some(end) => self.close(Failed, end.into(), ended_at),
        }
    }

    /// Nothing of it has run, so a job may go to another site. A worker keeps its state, with which it tries other nodes.
    pub(super) fn close_unstarted(&mut self, now: i64) {
        let state =
            if self.as_worker().is_some() { self.state } else { ManagedState::FailedPrechecks };
        self.close(state, Reason::Refused, now);
        self.details = Some("Slurm could not start its batch script".into());
    }

    /// Whether only Slurm's own log can tell why it failed.
    pub(super) fn has_ended_in_silence(&self) -> bool {
        matches!(self.state, ManagedState::FailedController | ManagedState::FailedPrechecks)
            && matches!(self.reason, Some(Reason::Unknown | Reason::Refused))
    }

    /// Why it ended or waits, in plain words.
    pub fn explanation(&self) -> Option<String> {
        let is_avoiding = !self.avoided.is_empty();
        let avoided =
            is_avoiding.then(|| format!("requeued away from {}", text::list(&self.avoided)));
        self.cause()
            .into_iter()
            .chain(avoided)
            .reduce(|cause, avoided| format!("{cause}; {avoided}"))
    }

    fn cause(&self) -> Option<String> {
        let words = match (self.reason, self.exit_code) {
            (None, _) if self.slot.is_none() && self.details.is_none() => {
                "the daemon is about to submit it"
            }
            (None, _) | (Some(Reason::Refused | Reason::Dependency), _) => {
                return self.details.clone();
            }
            (Some(Reason::NoPool | Reason::Cancelled), _)
                if self.details.is_some() && self.in_pool.is_some() =>
            {
                return self.details.clone();
            }
            (Some(Reason::Exit), Some(0) | None) => return None,
            (Some(Reason::Exit), Some(code)) => return Some(format!("exit code {code}")),
            (Some(Reason::Timeout), _) => "it reached its time limit",
            (Some(Reason::OutOfMemory), _) => "it ran out of memory",
            (Some(Reason::Preempted), _) => "it was preempted, and the site does not requeue",
            (Some(Reason::NodeFailure), _) => "a node failed",
            (Some(Reason::Cancelled), _) => "it was cancelled",
            (Some(Reason::EarlierTask), _) => "an earlier task did not succeed",
            (Some(Reason::PrimaryEnded), _) => "its group's primary tasks ended",
            (Some(Reason::NoContainer), _) => "its container did not start",
            (Some(Reason::NoFiles), _) => {
                "its files or scratch directory could not be made, or were no longer as launched"
            }
            (Some(Reason::NoWorkers), _) => "a node's worker did not start, or was lost",
            (Some(Reason::Bucket), _) => "a bucket's mount or upload failed",
            (Some(Reason::NotStarted), _) => "it did not start within wait_for_scheduling_timeout",
            (Some(Reason::NoPool), _) => "its pool was taken down, or had no worker for it",
            (Some(Reason::BadNode), _) => "one job after another failed on its node",
            (Some(Reason::Hang), _) => "it hung: it printed nothing for max_silence",
            (Some(Reason::GpuFault), _) => "a GPU failed",
            (Some(Reason::IdleGpus), _) => "a GPU stayed below its utilization_policy",
            (Some(Reason::NoRequeue), _) => "Slurm would not requeue it",
            (Some(Reason::Unknown), _) if self.is_script && self.started_at.is_none() => {
                "it never started; unless it was cancelled by hand, see that the directories of its --output, --error and --chdir exist, and that any image starts and has bash; Slurm may say more in its output file"
            }
            (Some(Reason::Unknown), _) => "it ended with no word of how",
        };
        Some(words.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::script::protocol::state_file::state_files;

    #[test]
    fn news_becomes_states() {
        let running = SlurmState::Running { head: "n".into(), ends_at: None, in_grace: false };
        let pending = SlurmState::Pending { reason: "BeginTime".into(), expected_start: None };
        let [timeout, completed] = [End::Timeout, End::Completed].map(SlurmState::Ended);
        let listed = Observation::Listed;
        for (slurm, said, expected) in [
            (listed(&pending), "", "PENDING None 0"),
            (listed(&running), "", "STARTING None 0"),
            (listed(&running), "RUNNING.0.-.-", "RUNNING None 0"),
            (listed(&pending), "INTERRUPTED.0.-.-", "RECOVERING None 1"),
            (listed(&running), "STARTING.1.-.-", "RECOVERING None 1"),
            (listed(&running), "FAILED.0.3.exit", "WINDING_DOWN None 0"),
            (Observation::Missing, "FAILED.2.137.out_of_memory", "FAILED Some(OutOfMemory) 2"),
            (Observation::Missing, "RUNNING.0.-.-", "PENDING None 0"),
            (listed(&timeout), "INTERRUPTED.0.-.-", "FAILED Some(Timeout) 0"),
            (listed(&completed), "INTERRUPTED.0.-.-", "FAILED_CONTROLLER Some(Unknown) 0"),
            (Observation::Gone(Some(End::Preempted)), "RUNNING.0.-.-", "FAILED Some(Preempted) 0"),
            (listed(&completed), "", "SUCCEEDED Some(Exit) 0"),
            (Observation::Gone(None), "", "FAILED_CONTROLLER Some(Unknown) 0"),
        ] {
            let parts: Vec<_> = said.split('.').chain([""; 3]).collect();
            let name = format!(
                "0.0.0.2.{}.{}.0.0.0.5.9.{}.{}\nvoid-a",
                parts[0], parts[1], parts[2], parts[3]
            );
            let (mut run, state_files) = (RunRecord::default(), state_files(&name));
            run.advance(slurm, state_files.get(&run.key()), false, 10);
            assert_eq!(
                format!("{} {:?} {}", run.state, run.reason, run.recoveries),
                expected,
                "{slurm:?} {said}"
            );
        }
    }
}
