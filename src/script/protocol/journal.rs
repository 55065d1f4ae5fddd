//! The lines of a hold's `events` file, which the runner writes. Each is a time and one of:
//!
//! ```text
//! format VERSION
//! runner PID DIRECTORY
//! up NODE... / ADDRESS...
//! job ID STATE [CODE FAILED_RANK CODE_OF_EACH_RANK...]    a code or rank that is unknown is `-`
//! cause ID REASON
//! breakpoint NODE THREAD [ID RANK PLACE]                  without the last three, it has gone on
//! ending stop|down MINUTES                                0 if the user asked for it
//! warning TEXT
//! progress TEXT, busy                                     only in the copy on the node
//! ```

use super::MAX_COUNT;
use crate::base::timing::is_time;
use crate::model::state::{Breakpoint, JobState, Reason};

#[derive(Debug, PartialEq, Eq)]
pub enum Line {
    /// A runner has started, with this directory on its node.
    Runner(String),
    /// The idle time counts from here.
    Busy(i64),
    /// The runner gives its nodes back.
    Ending {
        down: bool,
        minutes: u32,
    },
    Warning(String),
    /// The runner takes jobs.
    Up {
        nodes: Vec<String>,
        addresses: Vec<String>,
    },
    /// What holds the start up.
    Progress(String),
    Job {
        at: i64,
        id: u32,
        state: JobState,
        exit_code: Option<i32>,
        rank: Option<u32>,
        codes: Vec<Option<i32>>,
    },
    /// What ends the job, if that is not the job itself. It comes before the final state.
    Cause {
        id: u32,
        reason: Reason,
    },
    /// A thread of that job waits in pdb.
    Paused(u32, Breakpoint),
    Resumed {
        node: u32,
        thread: u32,
    },
    /// Of no use to the daemon, or from a later format.
    Other,
}

/// Whether a word can be a node's name or address, which other programs are given.
pub(super) fn is_host(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
}

/// `None` is no journal line at all.
pub fn parse(line: &str) -> Option<Line> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let (at, words) = words.split_first()?;
    let at = at.parse().ok().filter(|at| is_time(*at))?;
    Some(match words {
        ["up", rest @ ..] if rest.iter().all(|word| *word == "/" || is_host(word)) => {
            let mut lists = rest
                .split(|word| *word == "/")
                .map(|list| list.iter().map(|w| w.to_string()).collect());
            Line::Up { nodes: lists.next()?, addresses: lists.next()? }
        }
        ["runner", ..] => {
            Line::Runner(line.splitn(4, ' ').nth(3).filter(|dir| dir.starts_with('/'))?.into())
        }
        ["busy"] => Line::Busy(at),
        ["ending", how, minutes] => {
            Line::Ending { down: *how == "down", minutes: minutes.parse().ok()? }
        }
        ["cause", id, reason] => (id.parse().ok().zip(Reason::parse(reason)))
            .map_or(Line::Other, |(id, reason)| Line::Cause { id, reason }),
        ["breakpoint", node, thread] => {
            Line::Resumed { node: node.parse().ok()?, thread: thread.parse().ok()? }
        }
        ["breakpoint", node, thread, id, rank, place @ ..] => Line::Paused(
            id.parse().ok()?,
            Breakpoint {
                rank: rank.parse().ok()?,
                node: node.parse().ok()?,
                pid: thread.parse().ok()?,
                place: place.join(" "),
            },
        ),
        ["warning", words @ ..] => Line::Warning(words.join(" ")),
        ["progress", words @ ..] => Line::Progress(words.join(" ")),
        ["job", id, state, rest @ ..] => match JobState::parse(state) {
            Some(state) => Line::Job {
                at,
                id: id.parse().ok().filter(|id| (1..MAX_COUNT).contains(id))?,
                state,
                exit_code: rest.first().and_then(|code| code.parse().ok()),
                rank: rest.get(1).and_then(|rank| rank.parse().ok()),
                codes: rest.iter().skip(2).map(|code| code.parse().ok()).collect(),
            },
            None => Line::Other,
        },
        _ => Line::Other,
    })
}
