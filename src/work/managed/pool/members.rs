//! How the journals and the workers' states change a member. No I/O.

use super::look::Line;
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::pool::Seat;
use crate::store::RunRecord;

impl RunRecord {
    /// Lines come in any order, and more than once. A success stands, whatever else is said.
    pub(super) fn take_line(&mut self, Line { key, state: line, seat }: &Line) {
        use ManagedState::*;
        let (was, is_own) = (self.state, *key == self.key());
        let Some(member) = self.as_member_mut().filter(|_| is_own && was != Succeeded) else {
            return;
        };
        let is_news = line.serial > member.serial
            && (!was.is_final() || (line.is_final() && line.state != Some(was)));
        if !is_news && line.state != Some(Succeeded) {
            return;
        }
        member.serial = line.serial;
        if seat.is_some() || !line.is_final() {
            member.seat = seat.clone().filter(|_| line.state.is_some());
        }
        if let Some(seat) = seat {
            self.node_list.clone_from(&seat.node);
        }
        (self.started_at, self.recoveries, self.details) = (line.started_at, line.recoveries, None);
        match line.state {
            Some(state) if state.is_final() => {
                self.exit_code = line.code;
                self.close(state, line.reason.unwrap_or(Reason::Unknown), line.at);
            }
            Some(_) => self.state = Running,
            // Its lane found it on the list of cancelled members.
            None if line.reason == Some(Reason::NotStarted) => {
                self.state = if line.recoveries > 0 { Recovering } else { Pending };
                self.started_at = self.started_at.filter(|_| line.recoveries > 0);
                self.node_list.clear();
                self.has_begun &= self.attempt > 0;
            }
            None => self.interrupt(line.reason),
        }
        self.has_begun |= self.started_at.is_some();
    }

    pub(super) fn interrupt(&mut self, reason: Option<Reason>) {
        let what = match reason {
            Some(Reason::Preempted) => "was preempted",
            Some(Reason::Timeout) => "reached its time limit",
            Some(Reason::Cancelled) => "was cancelled",
            _ => "was lost",
        };
        (self.state, self.details) = (ManagedState::Recovering, Some(format!("its worker {what}")));
        self.recoveries += 1;
    }

    /// Of a worker: whether that start of it is the present one.
    pub(super) fn holds(&self, seat: &Seat) -> bool {
        self.attempt == seat.attempt && !self.has_left(seat)
    }

    /// Of a worker: whether that start of it is over, by Slurm's word.
    pub(super) fn has_left(&self, seat: &Seat) -> bool {
        let is_later = self.state.is_final() || self.recoveries > seat.requeues;
        self.attempt > seat.attempt || (self.attempt == seat.attempt && is_later)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::script::protocol::pool::journal;
    use crate::store::InPool;

    #[test]
    fn lines_in_any_order_come_to_the_same_state() {
        let [running, interrupted, skipped, again, succeeded, failed, closed, other_attempt] = [
            "0.1.RUNNING.0.0.0.0.5.5.-.-",
            "0.99999.INTERRUPTED.0.0.0.0.5.6.-.preempted",
            "0.2.INTERRUPTED.0.0.0.0.5.6.-.not_started",
            "0.100001.RUNNING.1.0.0.0.5.7.-.-",
            "0.100002.SUCCEEDED.1.0.0.0.5.8.0.exit",
            "0.100002.FAILED.1.0.1.0.5.8.3.exit",
            "0.4000000000.CANCELLED.0.0.0.0.0.9.-.cancelled",
            "1.2.SUCCEEDED.0.0.0.0.5.8.0.exit",
        ];
        for (lines, expected) in [
            (vec![running], "RUNNING 0 None Some(5) true"),
            (vec![running, interrupted], "RECOVERING 1 None Some(5) false"),
            (vec![running, skipped], "PENDING 0 None None false"),
            (vec![running, interrupted, again], "RUNNING 1 None Some(5) true"),
            (vec![running, interrupted, again, failed], "FAILED 1 Some(3) Some(5) true"),
            (vec![running, again, succeeded, closed], "SUCCEEDED 1 Some(0) Some(5) true"),
            (vec![running, other_attempt], "RUNNING 0 None Some(5) true"),
        ] {
            for lines in [lines.clone(), lines.iter().rev().chain(&lines).copied().collect()] {
                let mut run = RunRecord {
                    in_pool: Some(InPool::Member(Default::default())),
                    ..RunRecord::default()
                };
                // A full disk has cut the first line short.
                let text: String = lines.iter().map(|line| format!("job 0.0.{line}\n")).collect();
                for (key, state) in journal(&format!("job 0.0.0.7.SUCC{text}")) {
                    run.take_line(&Line {
                        key,
                        state,
                        seat: Seat::parse("1.1.0.7_0.node.example"),
                    });
                }
                let RunRecord { state, recoveries, exit_code, started_at, .. } = &run;
                let said = format!(
                    "{state} {recoveries} {exit_code:?} {started_at:?} {}",
                    run.seat().is_some()
                );
                assert_eq!(said, expected, "{lines:?}");
            }
        }
    }
}
