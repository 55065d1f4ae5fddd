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
    /// Why it ended, in plain words.
    Ended(String),
}

pub fn parse(squeue: &str) -> Vec<SlurmJob> {
    squeue.lines().filter_map(parse_line).collect()
}

fn parse_line(line: &str) -> Option<SlurmJob> {
    let row: Vec<&str> = line.trim().splitn(8, '|').collect();
    let [name, id, state, head, start, end, limit, reason] = row[..] else { return None };
    let ended = |why: &str| SlurmState::Ended(why.into());
    let state = match state {
        "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD" => {
            let reason = if state == "CONFIGURING" { state } else { reason };
            SlurmState::Pending { reason: reason.into(), expected_start: start.parse().ok() }
        }

        "RUNNING" => SlurmState::Running {
            head: head.into(),
            ends_at: limit
                .parse::<TimeLimit>()
                .ok()
                .filter(|limit| *limit < NO_LIMIT)
                .and(end.parse().ok()),
        },
        "COMPLETED" => ended("its batch script ended"),
        "CANCELLED" => ended("it was cancelled in Slurm"),
        "TIMEOUT" | "DEADLINE" => ended("it reached its time limit"),
        "PREEMPTED" => ended("it was preempted"),
        "NODE_FAIL" | "BOOT_FAIL" => ended("a node failed"),
        "OUT_OF_MEMORY" => ended("it ran out of memory"),
        "FAILED" => ended("its batch script failed"),
        // A state that we do not know is not an end.
        _ => SlurmState::Leaving,
    };
    Some(SlurmJob { name: name.into(), id: id.into(), state })
}

/// The id in `sbatch --parsable`'s answer, which a site's wrapper may surround with chatter.
pub fn submitted_id(stdout: &str) -> Option<String> {
    stdout.lines().rev().find_map(|line| {
        let line = line.trim().trim_start_matches("Submitted batch job ");
        let id = line.split(';').next()?;
        id.parse::<u64>().is_ok().then(|| id.to_string())
    })
}

/// Why a job ended, by the last notice in its log. That outlasts Slurm's own memory.
pub fn cause_in_log(log: &str) -> Option<&'static str> {
    let notice = log.lines().rev().find(|line| line.contains("*** JOB "))?;
    let causes = [
        ("TIME LIMIT", "it reached its time limit"),
        ("PREEMPTION", "it was preempted"),
        ("NODE FAILURE", "a node failed"),
    ];
    causes.iter().find(|(words, _)| notice.contains(words)).map(|(_, cause)| *cause)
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
                SlurmState::Ended("it reached its time limit".into()),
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
