//! Reads a job's output by offsets, so that a cut connection loses and repeats nothing.

mod merge;
mod tail;

use std::ops::Range;

use merge::Merger;
pub use merge::Style;
pub use tail::{REDRAWS, REDRAWS_NOTE, Tail};

use crate::base::caller::{Caller, Event};
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::ssh::transport::Output;

/// The most log that one call fetches.
const BUDGET: usize = 1 << 20;

pub struct Reader {
    dir: String,
    enter: String,
    ranks: u32,
    merger: Merger,
    /// Start at each rank's last so many lines.
    tail: Option<u32>,
}

pub enum Read {
    Complete,
    /// Read again at once.
    More,
    Some,
    Nothing,
}

impl Reader {
    /// A `tail` of 0 is all.
    pub fn new(dir: &str, ranks: Range<u32>, style: Style, tail: u32) -> Self {
        let tail = (tail > 0).then_some(tail);
        let functions = concat!(include_str!("../../script/sh/files.sh"), include_str!("logs.sh"));
        let enter = format!(
            "{REDRAWS}{functions}cd {0} || {{ is_absent {0} && section absent; exit; }}\n",
            quote(dir)
        );
        Self { dir: dir.into(), enter, ranks: ranks.end, merger: Merger::new(ranks, style), tail }
    }

    /// What to run next, on a host that sees the logs, and may be the one that writes them all.
    pub fn script(&self, written_here: bool) -> String {
        let here = if written_here { "1" } else { "" };
        match self.tail {
            Some(lines) => {
                format!("{}find_tails {lines} {} {}", self.enter, self.ranks, Tail::MOST)
            }
            None => format!(
                "{}written_here={here}\nread_logs {BUDGET} {}",
                self.enter,
                self.merger.offsets()
            ),
        }
    }

    /// Shows what the script printed. With `last`, the logs have stopped growing.
    pub async fn take(&mut self, output: Output, last: bool, caller: &Caller) -> Result<Read> {
        if !last && (output.status != 0 || output.has("absent")) {
            // The job goes on, and its storage may come back.
            return Ok(Read::Nothing);
        } else if output.has("absent") {
            caller.warn("the job's log is not on the cluster; it may have been purged or cleaned");
            return Ok(Read::Complete);
        }
        let output = output.or(|| {
            Error::new("cannot read the job's log")
                .hint("the queue's `-o json` gives its path on the cluster")
        })?;
        if let Some(lines) = self.tail.take() {
            let mut lacks_redraws = false;
            let starts_late = self.merger.skip_to(|name| {
                let tail = Tail::parse(&output.text(&format!("tail:{name}")), output.bytes(name));
                lacks_redraws |= tail.lacks_redraws;
                tail
            });
            if starts_late && !caller.has_terminals() {
                caller.note(format!("Showing each node's last {lines} lines; --tail 0 shows all."));
            } else if lacks_redraws && !caller.has_terminals() {
                caller.note(REDRAWS_NOTE);
            }
            return Ok(Read::More);
        }
        let chunks = || {
            output
                .sections()
                .filter(|(name, _)| name.contains('-'))
                .map(|(name, bytes)| (name, &bytes[..]))
        };
        let fetched: usize = chunks().map(|(_, bytes)| bytes.len()).sum();
        let complete = last && fetched < BUDGET;
        let ranks = output.text("ranks");
        let taken = if caller.has_terminals() {
            let (pieces, taken) =
                self.merger.take_apart(chunks(), &ranks, last, complete, &self.dir);
            for piece in pieces {
                caller.send_output(Event::Piece(piece)).await?;
            }
            taken
        } else {
            let (text, taken) = self.merger.take(chunks(), &ranks, last, complete);
            caller.log(&text).await?;
            taken
        };
        Ok(match taken {
            _ if complete => Read::Complete,
            0 => Read::Nothing,
            _ if fetched == BUDGET => Read::More,
            _ => Read::Some,
        })
    }
}
