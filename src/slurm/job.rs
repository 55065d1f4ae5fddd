//! Batch jobs, from `squeue`.

use super::TimeLimit;

/// What the scheduler writes into a job that has no limit.
const NO_LIMIT: TimeLimit = TimeLimit(365 * 86400);

/// The reason is last, because it may hold anything. Times must be printed as epoch seconds.
pub const FORMAT: &str = "%j|%i|%T|%B|%S|%e|%l|%r";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SlurmJob {
    pub name: String,
    /// Text, because `21+1` and `474687_4` are ids too.
    pub id: String,
    pub state: SlurmState,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SlurmState {
    Pending {
        reason: String,
        expected_start: Option<i64>,
    },
    Running {
        /// The node that runs the batch script.
        head: String,
        ends_at: Option<i64>,
    },
    /// Slurm still holds the nodes: the job is suspended, or being cleaned up.
    Leaving,
    Ended(End),
}

impl SlurmState {
    pub fn queued_for(&self) -> Option<&str> {
        if let Self::Pending { reason, .. } = self { Some(reason) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Completed,
    Cancelled,
    Timeout,
    Preempted,
    NodeFailure,
    OutOfMemory,
    Failed,
}

impl End {
    pub fn named(state: &str) -> Option<Self> {
        Some(match state {
            "COMPLETED" => Self::Completed,
            "CANCELLED" => Self::Cancelled,
            "TIMEOUT" | "DEADLINE" => Self::Timeout,
            "PREEMPTED" => Self::Preempted,
            "NODE_FAIL" | "BOOT_FAIL" => Self::NodeFailure,
            "OUT_OF_MEMORY" => Self::OutOfMemory,
            "FAILED" => Self::Failed,
            _ => return None,
        })
    }

    /// By the last notice in a job's log, which outlasts Slurm's own memory.
    pub fn in_log(log: &str) -> Option<Self> {
        let notice = log.lines().rev().find(|line| {
            line.contains("*** JOB ") || line.contains("oom-kill") || line.contains("oom_kill")
        })?;
        let causes = [
            ("TIME LIMIT", Some(Self::Timeout)),
            ("PREEMPTION", Some(Self::Preempted)),
            ("NODE FAILURE", Some(Self::NodeFailure)),
            ("REQUEUE", None),
            ("*** JOB ", Some(Self::Cancelled)),
        ];
        causes
            .iter()
            .find(|(words, _)| notice.contains(words))
            .map_or(Some(Self::OutOfMemory), |(_, cause)| *cause)
    }
}

impl std::fmt::Display for End {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Completed => "its batch script ended",
            Self::Cancelled => "it was cancelled in Slurm",
            Self::Timeout => "it reached its time limit",
            Self::Preempted => "it was preempted",
            Self::NodeFailure => "a node failed",
            Self::OutOfMemory => "it ran out of memory",
            Self::Failed => "its batch script failed",
        })
    }
}

/// What `sbatch --test-only` says of a job that it would take.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Whether it sees nodes that could run it.
    pub possible: bool,
    pub start: Option<i64>,
    pub preempts: bool,
}

impl Verdict {
    /// Times must be printed as epoch seconds.
    pub fn read(stderr: &str) -> Self {
        let start = stderr
            .split_once(" to start at ")
            .and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        Self { possible: true, start, preempts: stderr.contains("Preempts:") }
    }
}

pub fn parse(squeue: &str) -> Vec<SlurmJob> {
    squeue.lines().filter_map(parse_line).collect()
}

fn parse_line(line: &str) -> Option<SlurmJob> {
    let row: Vec<&str> = line.trim().splitn(8, '|').collect();
    let [name, id, state, head, start, end, limit, reason] = row[..] else { return None };
    let time = |text: &str| text.parse().ok().filter(|at| crate::timing::is_time(*at));
    let state = match state {
        "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD" => {
            let reason = if state == "CONFIGURING" { state } else { reason };
            SlurmState::Pending { reason: reason.into(), expected_start: time(start) }
        }

        "RUNNING" => SlurmState::Running {
            head: head.into(),
            ends_at: limit
                .parse::<TimeLimit>()
                .ok()
                .filter(|limit| *limit < NO_LIMIT)
                .and(time(end)),
        },
        // A state that we do not know is not an end.
        other => End::named(other).map_or(SlurmState::Leaving, SlurmState::Ended),
    };
    Some(SlurmJob { name: name.into(), id: id.into(), state })
}

/// Whether a job's working directory is this one of Towline's. Slurm has it with its links
/// resolved, so only the last two parts are compared; they hold a random name.
pub fn is_same_dir(workdir: &str, dir: &str) -> bool {
    workdir.rsplit('/').take(2).eq(dir.rsplit('/').take(2))
}

/// The id in `sbatch --parsable`'s answer, which a site's wrapper may surround with chatter.
pub fn submitted_id(stdout: &str) -> Option<String> {
    stdout.lines().rev().find_map(|line| {
        let line = line.trim().trim_start_matches("Submitted batch job ");
        let id = line.split(';').next()?;
        id.parse::<u64>().is_ok().then(|| id.to_string())
    })
}

/// Whether a command's complaint means that the controller never gave its verdict.
pub fn is_silence(stderr: &str) -> bool {
    let signs = ["timed out", "Unable to contact", "Zero Bytes", "Connection re", "onnect failure"];
    signs.iter().any(|sign| stderr.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_states() {
        let jobs = parse(
            "a|21+1|PENDING|n/a|N/A|N/A|5:00|ReqNodeNotAvail, UnavailableNodes:b[1-2]\n\
             b|7_4|RUNNING|n1|100|400|5:00|None\n\
             c|8|RUNNING|n1|100|31536100|365-00:00:00|None\n\
             a banner\n\
             d|9|SOMETHING_NEW|n1|100|400|5:00|None\n\
             e|10|TIMEOUT|n1|100|400|5:00|TimeLimit\n",
        );
        let reason = "ReqNodeNotAvail, UnavailableNodes:b[1-2]".into();
        assert_eq!(jobs[0].id, "21+1");
        assert_eq!(
            jobs.into_iter().map(|job| job.state).collect::<Vec<_>>(),
            [
                SlurmState::Pending { reason, expected_start: None },
                SlurmState::Running { head: "n1".into(), ends_at: Some(400) },
                SlurmState::Running { head: "n1".into(), ends_at: None },
                SlurmState::Leaving,
                SlurmState::Ended(End::Timeout),
            ]
        );
    }

    #[test]
    fn finds_the_submitted_id() {
        assert_eq!(submitted_id("Billing to lab 7\n42;alpha\n").as_deref(), Some("42"));
        assert_eq!(submitted_id("Submitted batch job 43\n").as_deref(), Some("43"));
        assert_eq!(submitted_id("maybe later\n"), None);
    }
}
