//! The lines of a hold's `events` file, which the runner writes.

use crate::store::JobState;

#[derive(Debug, PartialEq, Eq)]
pub enum Line {
    /// A runner has started, with this directory on its node.
    Runner(String),
    /// The idle time counts from here.
    Busy(i64),
    /// The runner gives its idle nodes back.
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
    /// Of no use to the daemon, or from a later format.
    Other,
}

/// `None` is no journal line at all.
pub fn parse(line: &str) -> Option<Line> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let (at, words) = words.split_first()?;
    let at = at.parse().ok()?;
    Some(match words {
        ["up", rest @ ..] => {
            let mut lists = rest
                .split(|word| *word == "/")
                .map(|list| list.iter().map(|w| w.to_string()).collect());
            Line::Up { nodes: lists.next()?, addresses: lists.next()? }
        }
        ["runner", ..] => Line::Runner(line.splitn(4, ' ').nth(3)?.into()),
        ["busy"] => Line::Busy(at),
        ["ending", how, minutes] => {
            Line::Ending { down: *how == "down", minutes: minutes.parse().ok()? }
        }
        ["warning", words @ ..] => Line::Warning(words.join(" ")),
        ["progress", words @ ..] => Line::Progress(words.join(" ")),
        ["job", id, state, rest @ ..] => match JobState::parse(state) {
            Some(state) => Line::Job {
                at,
                id: id.parse().ok()?,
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
