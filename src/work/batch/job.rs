//! The states of a batch job, and what moves it between them. No I/O.

use crate::base::timing;
use crate::model::slurm::job::{End, SlurmState};
use crate::model::slurm::reason;
use crate::script::protocol::state_file::RunKey;
use crate::site::cluster::{Control, Submission};

/// A whole submission, or one member of an array.
#[derive(Debug, Clone)]
pub struct Job {
    pub submission: Submission,
    pub index: Option<u32>,
    /// What its script is known by in the submission's directory.
    pub key: RunKey,
    /// For a member of an array, the array's.
    pub id: Option<String>,
    pub state: State,
    pub wish: Wish,
    /// The user asked for a start time, which is then not Slurm's wait after a requeue.
    pub begins_later: bool,
    /// How often it was let go after a node had failed to start it.
    pub relaunches: u32,
    /// Its script has recorded its end, so it is not worth a request by id.
    pub has_said_end: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    /// Slurm does not have it, and nothing of it has run.
    Intended,
    /// sbatch may have queued it.
    InDoubt,
    /// Slurm took it, and has not said where it stands now. That is not an end.
    Unheard,
    /// Queued, running, suspended or being cleaned up.
    Listed(SlurmState),
    Ended(Cause),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Slurm(End),
    /// The controller no longer knows it. Only its files can tell how it ended.
    Forgotten,
    /// It was taken out of the queue, and nothing of it has run.
    Withdrawn,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wish {
    Run,
    End,
    /// Leave the queue, unless it has begun. It is put on hold first, since it may start between a
    /// look and a cancellation.
    Withdraw,
    /// A withdrawal came too late. Any hold is lifted, and the wish is then `Run`.
    Stay,
}

/// What must be asked or done before a job's state is known.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Question {
    ReadReceipt,
    /// Other computers go by the receipt, which the lost sbatch may not have written.
    WriteReceipt(String),
    LookUp(String),
    Void,
    HasBegun,
}

#[derive(Debug, Clone)]
pub(super) enum Observation {
    Listed {
        id: String,
        state: SlurmState,
    },
    /// It is not in the listing under its name.
    Unlisted,
    Receipt(Option<String>),
    /// Asked by id, the controller said nothing.
    Silence,
    Forgotten,
    Voided,
    /// True also if its files are gone, and so cannot show that it has not.
    Begun(bool),
}

impl Job {
    /// As its owner has stored it.
    pub fn new(submission: Submission, id: Option<String>, wish: Wish) -> Self {
        Self {
            state: if id.is_some() { State::Unheard } else { State::InDoubt },
            submission,
            id,
            wish,
            index: None,
            key: RunKey::default(),
            begins_later: false,
            relaunches: 0,
            has_said_end: false,
        }
    }

    /// Whether submitting its work again cannot make that run twice.
    pub fn may_start_anew(&self) -> bool {
        matches!(self.state, State::Intended | State::Ended(Cause::Withdrawn))
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.wish, Wish::Withdraw | Wish::Stay)
    }

    /// Takes in one observation, and says what to ask next.
    pub(super) fn step(&mut self, observation: Observation) -> Option<Question> {
        match observation {
            Observation::Listed { id, .. } if self.id.as_ref() != Some(&id) => {
                self.id = Some(id.clone());
                Some(Question::WriteReceipt(id))
            }
            Observation::Listed { state: SlurmState::Ended(end), .. } => {
                self.enter(State::Ended(Cause::Slurm(end)))
            }
            Observation::Listed { state, .. } => self.enter(State::Listed(state)),
            Observation::Unlisted => match self.id.clone() {
                None => Some(Question::ReadReceipt),
                Some(_) if self.has_said_end => self.enter(State::Unheard),
                // It may have been renamed, and one empty answer ends nothing.
                Some(id) => Some(Question::LookUp(id)),
            },
            Observation::Receipt(Some(id)) => Some(Question::LookUp(self.id.insert(id).clone())),
            // A script leaves a receipt as it begins, so there is no way left to find this one.
            Observation::Receipt(None) if self.state == State::Unheard => {
                self.enter(State::Ended(Cause::Forgotten))
            }
            Observation::Receipt(None) => Some(Question::Void),
            Observation::Silence => self.enter(State::Unheard),
            Observation::Forgotten => self.enter(State::Ended(Cause::Forgotten)),
            // It may have begun just before that.
            Observation::Voided if self.wish != Wish::End => Some(Question::HasBegun),
            Observation::Voided | Observation::Begun(true) if self.state == State::InDoubt => {
                self.state = State::Unheard;
                Some(Question::ReadReceipt)
            }
            Observation::Voided => None,
            Observation::Begun(begun) => {
                match (&self.state, begun) {
                    (State::InDoubt, _) => self.state = State::Intended,
                    (State::Ended(_), false) => self.state = State::Ended(Cause::Withdrawn),
                    (State::Ended(_), true) => self.wish = Wish::Run,
                    (_, true) => self.wish = Wish::Stay,
                    (_, false) => {}
                }
                None
            }
        }
    }

    fn enter(&mut self, state: State) -> Option<Question> {
        self.state = state;
        match (self.wish, &self.state) {
            (_, State::Unheard | State::Listed(SlurmState::Leaving))
            | (Wish::Run | Wish::End, _) => {}
            (
                Wish::Withdraw,
                State::Listed(SlurmState::Pending { .. })
                | State::Ended(Cause::Forgotten | Cause::Slurm(End::Cancelled)),
            ) => return Some(Question::HasBegun),
            (_, State::Listed(_)) => self.wish = Wish::Stay,
            _ => self.wish = Wish::Run,
        }
        None
    }

    /// What its wish and its state call for.
    pub(super) fn next_control(&self) -> Option<Control> {
        let State::Listed(listed) = &self.state else { return None };
        match (self.wish, listed.queued_for()) {
            _ if !listed.is_live() => None,
            (Wish::End, _) => Some(Control::Cancel),
            (Wish::Stay, _) => Some(Control::Release),
            (_, None) => None,
            (Wish::Withdraw, Some(why)) if reason::is_held(why) => Some(Control::Cancel),
            (Wish::Withdraw, Some(_)) => Some(Control::Hold),
            (Wish::Run, Some("BeginTime")) => (!self.begins_later).then_some(Control::Hasten),
            (Wish::Run, Some(why)) => (reason::is_failed_launch(why)
                && self.relaunches < timing::RELEASES)
                .then_some(Control::Relaunch),
        }
    }

    pub(super) fn was_controlled(&mut self, control: Control) {
        match control {
            Control::Release => self.wish = Wish::Run,
            Control::Relaunch => self.relaunches += 1,
            _ => {}
        }
    }
}
