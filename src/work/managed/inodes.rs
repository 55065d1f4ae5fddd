//! The warning for a sweep that would make very many files. Shared storage has a quota on their number.

use indicatif::HumanCount;

use super::plan::Plan;

const MANY_FILES: u64 = 100_000;
/// What a job on one node's host leaves beside its copy of the snapshot, with directories and links: 20
/// in its own directory, its state, and Slurm's log. tests/cluster/results.rs holds it to a real run.
const OWN_FILES: u64 = 22;
/// The same for a member of a plain script's array.
const SCRIPT_FILES: u64 = 10;

/// The same for a pool's member: its directory, its workdir, its log and its claim.
const MEMBER_FILES: u64 = 4;

/// What is known before a launch. A repository or bucket that the login node copies adds to it.
struct Footprint {
    jobs: u64,
    /// For each job: the copies of the user's files, and Towline's own.
    copied: u64,
    own: u64,
    is_script: bool,
}

pub(super) fn warning(plan: &Plan) -> Option<String> {
    let (task, candidate) = (&plan.tasks[0], &plan.sites.first()?[0].candidate);
    let (jobs, nodes) = (plan.sweep.jobs().into(), u64::from(candidate.placement.nodes));
    if plan.script.is_some() {
        // An array's members share one workdir.
        return Footprint { jobs, copied: 0, own: SCRIPT_FILES, is_script: true }.warning();
    }
    let homes = if candidate.scope.node_workdirs == Some(true) { nodes } else { 1 };
    let copied = homes * plan.sources[0].files_in_home(candidate.placement.image.is_some());
    // Each further node has a log of `run` and a record of its use. `setup` adds its script, and a log for each further node.
    let own =
        OWN_FILES + 2 * nodes.saturating_sub(1) + if task.setup.is_some() { nodes } else { 0 };
    Footprint { jobs, copied, own, is_script: false }.warning()
}

/// The same for a pool's members. `workers` is the plan of a sweep's own, with their number.
pub(super) fn pool_warning(jobs: u32, workers: Option<(&Plan, u32)>) -> Option<String> {
    let of_workers = workers.map_or(0, |(plan, count)| {
        let in_container = plan.sites[0][0].candidate.placement.image.is_some();
        u64::from(count) * (plan.sources[0].files_in_home(in_container) + OWN_FILES)
    });
    let total = u64::from(jobs) * MEMBER_FILES + of_workers;
    let copies = if workers.is_some() {
        ", and a copy of the workdir for each of the --workers"
    } else {
        ""
    };
    (total > MANY_FILES).then(|| {
        format!(
            "this sweep makes about {} files on shared storage, which may pass your quota: {MEMBER_FILES} for each job{copies}",
            HumanCount(total)
        )
    })
}

impl Footprint {
    fn warning(&self) -> Option<String> {
        let total = self.jobs.saturating_mul(self.copied + self.own);
        if self.jobs < 2 || total <= MANY_FILES {
            return None;
        }
        let each = match self.copied {
            0 => format!("{} of Towline's own", self.own),
            copied => {
                format!("a copy of your {} and {} of Towline's own", HumanCount(copied), self.own)
            }
        };
        let advice = match self.is_script {
            true => "As a task, `tow jobs launch --workers N` would make far fewer",
            false => "With --workers N, the jobs share N batch jobs and make far fewer",
        };
        Some(format!(
            "this sweep makes about {} files on shared storage, which may pass your quota: each of its {} jobs has {each}. {advice}",
            HumanCount(total),
            HumanCount(self.jobs)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sweep_of_more_than_100_000_files_is_warned_of() {
        let warning =
            |jobs, copied| Footprint { jobs, copied, own: 21, is_script: false }.warning();
        for (jobs, copied, warns) in
            [(4761, 0, false), (4762, 0, true), (100, 979, false), (1, 500_000, false)]
        {
            assert_eq!(warning(jobs, copied).is_some(), warns, "{jobs} of {copied}");
        }
        assert_eq!(
            warning(100, 1000).unwrap(),
            "this sweep makes about 102,100 files on shared storage, which may pass your quota: each of its 100 jobs has \
             a copy of your 1,000 and 21 of Towline's own. With --workers N, the jobs share N batch jobs and make far fewer"
        );
    }
}
