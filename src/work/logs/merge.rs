//! Weaves the logs of a job's ranks into one stream of labelled lines.

use std::collections::HashMap;

use super::Tail;
use crate::base::caller::Piece;

#[derive(Default)]
pub struct Style {
    pub name: String,
    /// Whether there is only one node.
    pub alone: bool,
    pub color: bool,
    /// Each rank's coordinates, if the job has them.
    pub points: Vec<String>,
    /// No labels at all.
    pub bare: bool,
}

pub struct Merger {
    style: Style,
    logs: Vec<Log>,
    /// The log whose line is half written.
    open: Option<usize>,
}

struct Log {
    name: String,
    rank: u32,
    offset: usize,
    /// Whether an unfinished line was left for the next read, to let it finish.
    held_back: bool,
    /// What comes before `offset` and is still to be shown: its tail, less redrawn progress bars.
    backlog: Vec<u8>,
    starts_late: bool,
}

/// What is to be shown of the log at `index`.
struct Part {
    index: usize,
    label: String,
    bytes: Vec<u8>,
}

impl Merger {
    pub fn new(ranks: std::ops::Range<u32>, style: Style) -> Self {
        let log = |phase, rank| Log {
            name: format!("{phase}-{rank}"),
            rank,
            offset: 0,
            held_back: false,
            backlog: Vec::new(),
            starts_late: false,
        };
        let logs = ["setup", "run"]
            .into_iter()
            .flat_map(|phase| ranks.clone().map(move |rank| log(phase, rank)));
        Self { style, logs: logs.collect(), open: None }
    }

    /// Each log's name and how far it has been read.
    pub fn offsets(&self) -> String {
        self.logs.iter().map(|log| format!("{} {} ", log.name, log.offset)).collect()
    }

    /// Has each log start at the tail that is found for its name. Returns whether any lines are skipped.
    pub fn skip_to(&mut self, mut tail_of: impl FnMut(&str) -> Tail) -> bool {
        for log in &mut self.logs {
            let tail = tail_of(&log.name);
            (log.offset, log.backlog, log.starts_late) = (tail.offset, tail.text, tail.starts_late);
        }
        self.logs.iter().any(|log| log.starts_late)
    }

    /// Labels what was read, and returns it with the number of bytes used; the rest is read again.
    /// `ranks` has a line `NAME PID ADDRESS` for each rank that has started. With `last`, no more
    /// will start; with `complete`, nothing more will be read.
    pub fn take<'b>(
        &mut self,
        chunks: impl Iterator<Item = (&'b str, &'b [u8])>,
        ranks: &str,
        last: bool,
        complete: bool,
    ) -> (Vec<u8>, usize) {
        let whole_lines = self.logs.len() > 2;
        let (parts, taken) = self.advance(chunks, ranks, last, complete, whole_lines);
        let (mut out, slurms) = (Vec::new(), self.style.dress("(slurm)"));
        for Part { index, label, bytes } in parts {
            let label = self.style.dress(&label);
            for line in bytes.split_inclusive(|byte| *byte == b'\n') {
                if self.open != Some(index) {
                    out.extend(self.open.map(|_| b'\n'));
                    let label = if is_slurms(line) { &slurms } else { &label };
                    out.extend(label.as_bytes());
                }
                out.extend(line);
                self.open = (!line.ends_with(b"\n")).then_some(index);
            }
        }
        out.extend(self.open.take_if(|_| complete).map(|_| b'\n'));
        (out, taken)
    }

    /// Like `take`, but keeps each rank's output apart. `dir` is that of the logs.
    pub fn take_apart<'b>(
        &mut self,
        chunks: impl Iterator<Item = (&'b str, &'b [u8])>,
        ranks: &str,
        last: bool,
        complete: bool,
        dir: &str,
    ) -> (Vec<Piece>, usize) {
        let (parts, taken) = self.advance(chunks, ranks, last, complete, false);
        let piece = |Part { index, label, bytes }| {
            let Log { rank, starts_late, .. } = self.logs[index];
            // Only a plain script has two logs with no labels.
            let title = match self.style.bare {
                true if rank == 1 && self.logs.len() > 2 => "errors".into(),
                true => "output".into(),
                false => label,
            };
            Piece { dir: dir.into(), rank, title, starts_late, bytes }
        };
        (parts.into_iter().map(piece).collect(), taken)
    }

    /// Moves each log past what can be shown now. With `whole_lines`, a line gets one more read to end.
    fn advance<'b>(
        &mut self,
        chunks: impl Iterator<Item = (&'b str, &'b [u8])>,
        ranks: &str,
        last: bool,
        complete: bool,
        whole_lines: bool,
    ) -> (Vec<Part>, usize) {
        let ranks: HashMap<_, _> = ranks.lines().filter_map(|line| line.split_once(' ')).collect();
        let chunks: HashMap<_, _> = chunks.collect();
        let (mut parts, mut taken) = (Vec::new(), 0);
        for (index, log) in self.logs.iter_mut().enumerate() {
            let fresh = chunks.get(log.name.as_str()).copied().unwrap_or_default();
            if fresh.is_empty() && log.backlog.is_empty() {
                continue;
            }
            let process = ranks.get(log.name.as_str()).and_then(|rest| rest.split_once(' '));
            let whole = memchr::memrchr(b'\n', fresh).map_or(0, |end| end + 1);
            let first_sight = !log.held_back && !complete;
            let keep = match process {
                None if !last && first_sight => 0,
                _ if whole_lines
                    && !complete
                    && (whole > 0 || first_sight)
                    && fresh.len() - whole < 4096 =>
                {
                    whole
                }
                _ => fresh.len(),
            };
            log.held_back = keep < fresh.len();
            log.offset += keep;
            let mut bytes = std::mem::take(&mut log.backlog);
            bytes.extend(&fresh[..keep]);
            taken += bytes.len();
            if !bytes.is_empty() {
                parts.push(Part { index, label: self.style.label(log, process), bytes });
            }
        }
        (parts, taken)
    }
}

impl Style {
    fn label(&self, log: &Log, process: Option<(&str, &str)>) -> String {
        let (pid, address) = process.unwrap_or(("?", "?"));
        let rank = log.rank;
        let label = match (log.name.starts_with("setup"), rank) {
            (true, _) if process.is_none() => "(setup)".into(),
            (true, 0) => format!("(setup pid={pid})"),
            (true, _) => format!("(setup pid={pid}, ip={address})"),
            (false, _) if !self.points.is_empty() => {
                format!("({}, rank={rank})", self.points[rank as usize])
            }
            (false, 0) if self.alone => format!("({}, pid={pid})", self.name),
            (false, 0) => format!("(head, rank=0, pid={pid})"),
            (false, _) => format!("(worker{rank}, rank={rank}, pid={pid}, ip={address})"),
        };
        crate::base::text::printable_line(&label)
    }

    fn dress(&self, label: &str) -> String {
        match (self.bare, self.color) {
            (true, _) => String::new(),
            (false, true) => format!("\x1b[36m{label}\x1b[0m "),
            (false, false) => format!("{label} "),
        }
    }
}

/// Whether srun or slurmstepd wrote the line. In later releases, slurmstepd gives the time in place
/// of its name.
fn is_slurms(line: &[u8]) -> bool {
    let has = |words: &str| memchr::memmem::find(line, words.as_bytes()).is_some();
    let is_notice = || ["*** STEP ", "*** JOB ", "in StepId="].into_iter().any(has);
    line.starts_with(b"srun: ")
        || (line.starts_with(b"slurmstepd") && has(": error: "))
        || (line.starts_with(b"[20") && has("] error: ") && is_notice())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gets_one_read_to_finish_and_is_never_mixed_with_another() {
        let mut merger = Merger::new(0..2, Style::default());
        let mut take = |chunks: &[(&str, &str)], complete| {
            let chunks = chunks.iter().map(|(name, text)| (*name, text.as_bytes()));
            String::from_utf8(merger.take(chunks, "run-0 7 a\nrun-1 8 b", complete, complete).0)
                .unwrap()
        };
        assert_eq!(take(&[("run-0", "one\ntw")], false), "(head, rank=0, pid=7) one\n");
        assert_eq!(take(&[("run-0", "two\n10%")], false), "(head, rank=0, pid=7) two\n");
        assert_eq!(take(&[("run-0", "10%\r20%")], false), "(head, rank=0, pid=7) 10%\r20%");
        assert_eq!(take(&[("run-1", "end")], true), "\n(worker1, rank=1, pid=8, ip=b) end\n");
        assert_eq!(merger.offsets(), "setup-0 0 setup-1 0 run-0 15 run-1 3 ");
    }
}
