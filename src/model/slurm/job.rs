//! Batch jobs, from `squeue`.

use super::TimeLimit;

/// What the scheduler writes into a job that has no limit.
const NO_LIMIT: TimeLimit = TimeLimit(365 * 86400);

/// For squeue's `--Format`. The reason is last, because it may hold anything. Times must be printed as epoch seconds.
pub const FORMAT: &str = "Name:0|,JobArrayID:0|,State:0|,BatchHost:0@,NodeList:0|,StartTime:0|,EndTime:0|,\
                          TimeLimit:0|,Partition:0|,PreemptTime:0|,Reason:0";

/// For `OwnJob`, and squeue's `--format`.
pub const OWN_FORMAT: &str = "%F|%T|%a|%q|%P|%V|%e|%l|%N|%r";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SlurmJob {
    pub name: String,
    /// Text, because `21+1` and `474687_4` are ids too.
    pub id: String,
    pub state: SlurmState,
    pub partition: String,
    /// In Slurm's short form.
    pub node_list: String,
}

impl SlurmJob {
    /// Slurm keeps a job that it has refused for lack of such nodes, as one that failed without any.
    pub fn may_be_refused(&self) -> bool {
        self.state == SlurmState::Ended(End::Failed) && self.node_list.is_empty()
    }

    /// A heterogeneous job goes by its first component, which runs the batch script. `None` for the others.
    pub fn leading(self) -> Option<Self> {
        match self.id.split_once('+') {
            Some((id, "0")) => Some(Self { id: id.into(), ..self }),
            Some(_) => None,
            None => Some(self),
        }
    }
}

/// Any job of the user's, as accounting sees it.
#[derive(Debug, Clone)]
pub struct OwnJob {
    /// For a member of an array, the array's.
    pub id: String,
    pub is_queued: bool,
    /// False for one that is queued, or was cancelled while it was.
    pub has_run: bool,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub partition: String,
    pub submitted_at: i64,
    /// `None` while it holds nodes.
    pub ended_at: Option<i64>,
    pub time: Option<TimeLimit>,
    pub reason: String,
}

impl OwnJob {
    pub fn parse(line: &str) -> Option<Self> {
        let row: Vec<&str> = line.trim().splitn(10, '|').collect();
        let [id, state, account, qos, partition, submitted, end, limit, nodes, reason] = row[..]
        else {
            return None;
        };
        let name = |text: &str| (!matches!(text, "" | "(null)")).then(|| text.to_string());
        Some(Self {
            id: id.into(),
            is_queued: state == "PENDING",
            has_run: !nodes.is_empty() || state == "COMPLETING",
            account: name(account),
            qos: name(qos),
            partition: partition.into(),
            submitted_at: time(submitted)?,
            ended_at: End::named(state).and(time(end)),
            time: limit.parse().ok().filter(|limit| *limit < NO_LIMIT),
            reason: reason.into(),
        })
    }
}

pub fn time(text: &str) -> Option<i64> {
    text.parse().ok().filter(|at| crate::base::timing::is_time(*at))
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
        /// It has been preempted, and has until `ends_at` to save its state.
        in_grace: bool,
    },
    /// Its processes are stopped, and it keeps its nodes.
    Suspended,
    /// Slurm still holds the nodes while it cleans up.
    Leaving,
    Ended(End),
}

impl SlurmState {
    /// Whether it would go on unless it is cancelled.
    pub fn is_live(&self) -> bool {
        matches!(self, Self::Pending { .. } | Self::Running { .. } | Self::Suspended)
    }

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

    /// By the rows `ID|STATE|NAME` of sacct, which joins the members of an array that never
    /// started, as in `7_[2-5,9%3]`.
    pub fn accounted(sacct: &str, name: &str, id: &str, index: Option<u32>) -> Option<Self> {
        let covers = |members: &str| {
            let list = members.trim_matches(['[', ']']).split('%').next().unwrap_or_default();
            list.split(',').any(|range| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                index.is_some()
                    && first.parse().is_ok_and(|first| Some(first) <= index)
                    && index <= last.parse().ok()
            })
        };
        sacct.lines().filter(|row| row.ends_with(name)).find_map(|row| {
            let (job, rest) = row.split_once('|')?;
            let is_own = job
                .split_once('_')
                .map_or(job == id, |(array, members)| array == id && covers(members));
            Self::named(rest.split(['|', ' ']).next().filter(|_| is_own)?)
        })
    }

    /// By the last notice in a job's log, which outlasts Slurm's own memory.
    pub fn in_log(log: &str) -> Option<Self> {
        let notice = log.lines().rev().find(|line| {
            // Any other step's kill for lack of memory ended only a job inside an allocation.
            let lacked_memory = line.contains("oom-kill") || line.contains("oom_kill");
            line.contains("*** JOB ") || (lacked_memory && line.contains(".batch"))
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
    /// A submit filter may have chosen another than was asked for.
    pub partition: Option<String>,
}

impl Verdict {
    /// Times must be printed as epoch seconds.
    pub fn read(stderr: &str) -> Self {
        let start = stderr
            .split_once(" to start at ")
            .and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        let partition =
            stderr.lines().filter(|line| line.contains(" to start at ")).find_map(|line| {
                line.split_once(" in partition ")?.1.split_whitespace().next().map(String::from)
            });
        Self { possible: true, start, preempts: stderr.contains("Preempts:"), partition }
    }
}

pub fn parse(squeue: &str) -> Vec<SlurmJob> {
    squeue.lines().filter_map(parse_line).collect()
}

fn parse_line(line: &str) -> Option<SlurmJob> {
    let row: Vec<&str> = line.trim().splitn(10, '|').collect();
    let [name, id, state, hosts, start, end, limit, partition, preempted, reason] = row[..] else {
        return None;
    };
    let (head, node_list) = hosts.split_once('@').unwrap_or((hosts, ""));
    let state = match state {
        "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD" => {
            let reason = if state == "CONFIGURING" { state } else { reason };
            SlurmState::Pending { reason: reason.into(), expected_start: time(start) }
        }
        "RUNNING" => {
            let in_grace = time(preempted).is_some();
            let has_limit = limit.parse::<TimeLimit>().is_ok_and(|limit| limit < NO_LIMIT);
            let ends_at = time(end).filter(|_| has_limit || in_grace);
            SlurmState::Running { head: head.into(), ends_at, in_grace }
        }
        "SUSPENDED" | "STOPPED" => SlurmState::Suspended,
        // A state that we do not know is not an end.
        other => End::named(other).map_or(SlurmState::Leaving, SlurmState::Ended),
    };
    Some(SlurmJob {
        name: name.into(),
        id: id.into(),
        state,
        partition: partition.into(),
        node_list: node_list.into(),
    })
}

/// Whether a log has slurmstepd's words for a task that it could not start. They may be about any of the job's steps.
pub fn tells_of_failed_start(log: &str) -> bool {
    ["Failed to invoke spank plugin stack", "TaskProlog failed", "error: execve()"]
        .iter()
        .any(|sign| log.contains(sign))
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
            "a|21+1|PENDING|n/a|N/A|N/A|5:00|p|N/A|ReqNodeNotAvail, UnavailableNodes:b[1-2]\n\
             b|7_4|RUNNING|n1@n[1-2]|100|400|5:00|p|N/A|None\n\
             c|8|RUNNING|n1|100|31536100|365-00:00:00|p|N/A|None\n\
             c|8|RUNNING|n1|100|220|UNLIMITED|p|200|None\n\
             a banner\n\
             d|9|SOMETHING_NEW|n1|100|400|5:00|p|N/A|None\n\
             e|10|TIMEOUT|n1|100|400|5:00|p|N/A|TimeLimit\n",
        );
        let reason = "ReqNodeNotAvail, UnavailableNodes:b[1-2]".into();
        assert_eq!(jobs[0].id, "21+1");
        assert_eq!(jobs[1].node_list, "n[1-2]");
        assert_eq!(
            jobs.into_iter().map(|job| job.state).collect::<Vec<_>>(),
            [
                SlurmState::Pending { reason, expected_start: None },
                SlurmState::Running { head: "n1".into(), ends_at: Some(400), in_grace: false },
                SlurmState::Running { head: "n1".into(), ends_at: None, in_grace: false },
                SlurmState::Running { head: "n1".into(), ends_at: Some(220), in_grace: true },
                SlurmState::Leaving,
                SlurmState::Ended(End::Timeout),
            ]
        );
    }

    #[test]
    fn finds_a_member_in_the_accounts() {
        let rows =
            "7_0|TIMEOUT|tag\n7_[2-5,9%3]|CANCELLED by 0|tag\n8|NODE_FAIL|tag\n9|FAILED|other";
        let ends = [("7", Some(0)), ("7", Some(4)), ("7", Some(6)), ("8", None), ("9", None)]
            .map(|(id, index)| End::accounted(rows, "tag", id, index));
        assert_eq!(
            ends,
            [Some(End::Timeout), Some(End::Cancelled), None, Some(End::NodeFailure), None]
        );
    }

    #[test]
    fn finds_the_submitted_id() {
        assert_eq!(submitted_id("Billing to lab 7\n42;alpha\n").as_deref(), Some("42"));
        assert_eq!(submitted_id("Submitted batch job 43\n").as_deref(), Some("43"));
        assert_eq!(submitted_id("maybe later\n"), None);
    }
}
