//! The parsers on what three releases of Slurm printed for one cluster: two nodes of four H200,
//! with half of an array of four running.

use super::job::{self, SlurmState, Verdict};
use super::{TimeLimit, node, partition};

#[test]
fn each_release_reads_the_same() {
    for release in ["22.05", "24.11", "26.05"] {
        let read = |name: &str| {
            std::fs::read_to_string(format!(
                "{}/fixtures/slurm/{release}/{name}.txt",
                env!("CARGO_MANIFEST_DIR")
            ))
            .unwrap()
        };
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
        let partitions = partition::parse(&read("partitions"), &read("config"));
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
