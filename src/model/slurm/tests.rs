//! The parsers on what three releases of Slurm printed for one cluster: two nodes of four H200,
//! with half of an array of four running.

use super::job::{self, SlurmState, Verdict};
use super::policy::Policy;
use super::usage::Usage;
use super::{TimeLimit, node, partition};

const RELEASES: [&str; 3] = ["22.05", "24.11", "26.05"];

fn fixture(release: &str, name: &str) -> String {
    let root = env!("CARGO_MANIFEST_DIR");
    std::fs::read_to_string(format!("{root}/fixtures/slurm/{release}/{name}.txt")).unwrap()
}

/// These come from a cluster with accounts, while its user holds 3 GPUs under the QOS `capped`.
#[test]
fn each_release_tells_the_same_limits() {
    for release in RELEASES {
        let read = |name| fixture(release, name);
        let mut policy = Policy::of_config("AccountingStorageEnforce = associations,limits,qos");
        policy.read("vision", &read("associations"), &read("qos"));
        policy.usage =
            Usage::parse(&read("usage"), if release == "22.05" { "1001" } else { "1000" });
        let limits = |partition_qos: Option<&str>, qos| {
            let partition =
                partition::Partition { qos: partition_qos.map(Into::into), ..Default::default() };
            let limits = policy.terms(&partition, None, qos).limits;
            crate::base::text::list(limits.iter().map(|limit| format!("{limit} ({})", limit.used)))
        };
        assert_eq!(limits(None, None), "", "{release}");
        assert_eq!(limits(None, Some("capped")), "4 GPUs a user (3)", "{release}");
        assert_eq!(limits(None, Some("gpuonly")), "no less than 1 GPU a job (0)", "{release}");
        // A partition's QOS stands in place of the job's.
        let both = limits(Some("debug"), Some("strict"));
        assert_eq!(both, "00:10:00 a job (0), 2 GPUs a user (0)", "{release}");
    }
}

#[test]
fn each_release_reads_the_same() {
    for release in RELEASES {
        let read = |name| fixture(release, name);
        assert!(read("config").contains(release));
        assert_eq!(partition::longest_array(&read("config")), 1001);
        let nodes = node::parse(&read("sinfo"));
        let gpus: Vec<_> = nodes
            .iter()
            .map(|node| (node.gpus[0].gres_type.as_deref(), node.gpus[0].total, node.gpus[0].used))
            .collect();
        assert_eq!(gpus, [(Some("h200"), 4, 4); 2], "{release}");
        // sinfo's order of a node's partitions differs by release.
        let mut names = nodes[0].partitions.clone();
        names.sort();
        assert_eq!(names, ["main", "urgent"]);
        let partitions = partition::parse(&read("partitions"), &read("config"), None);
        let limits: Vec<_> =
            partitions.iter().map(|own| (own.default, own.max_time, own.tracks_memory)).collect();
        assert_eq!(
            limits,
            [(true, Some(TimeLimit(7200)), true), (false, Some(TimeLimit(3600)), true)],
            "{release}"
        );
        let mut jobs = job::parse(&read("squeue"));
        jobs.sort_by(|one, other| one.id.cmp(&other.id));
        let running: Vec<_> = jobs
            .iter()
            .map(|job| matches!(job.state, SlurmState::Running { ends_at: Some(_), .. }))
            .collect();
        assert_eq!(running, [true, true, false, false], "{release}");
        let verdict = Verdict::read(&read("test-only"));
        assert!(verdict.start.is_some() && verdict.preempts, "{release}");
    }
}
