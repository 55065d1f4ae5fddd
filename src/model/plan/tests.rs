use super::*;
use crate::model::slurm::{node, partition};

fn site() -> SiteFacts {
    let partitions = include_str!("../../../fixtures/slurm/mixed/partitions.txt");
    SiteFacts {
        name: "s".into(),
        catalog: Catalog {
            nodes: node::parse(include_str!("../../../fixtures/slurm/mixed/sinfo.txt")),
            partitions: partition::parse(partitions, "SelectTypeParameters = CR_CORE_MEMORY", None),
        },
        maintenance: partition::maintenance(
            "ReservationName=fix StartTime=100000 Flags=MAINT,SPEC_NODES",
        ),
        ..SiteFacts::default()
    }
}

/// The best candidate's sbatch options and notices, or the error.
fn outcome(resources: &str, slurm: &str) -> String {
    let yaml = format!("resources: {{{resources}}}\nconfig: {{slurm: {{{slurm}}}}}");
    let task = crate::model::task::parse("t", &yaml).unwrap().tasks.remove(0);
    let plan = Plan::merge([plan(
        &task,
        &Settings { files: Vec::new(), task: task.settings.clone() },
        &site(),
    )]);
    let Some(best) = plan.candidates.first() else {
        return nothing_fits(&task, &plan.reasons()).to_string();
    };
    let mut words = crate::script::sbatch_arguments("", &best.placement, &best.scope);
    words.retain(|word| {
        !["--job-name=", "--nodes=1", "--wait-all-nodes=1"].contains(&word.as_str())
    });
    [&[words.join(" ")], &best.notices[..]].concat().join("\n")
}

#[test]
fn requests_are_translated_for_a_mixed_site() {
    let cases = [
        ("accelerators: H100:8", "time: 1h"),
        ("accelerators: H100:1, cpus: 4+, memory: 600+", ""),
        (
            "accelerators: H100:2, zone: long",
            "quota: {account: a}, sbatch_options: {account: b, qos: q}",
        ),
        ("accelerators: L4", ""),
        ("accelerators: L4, memory: 0.5, cpus: 1", ""),
        ("zone: tiny", ""),
        ("memory: 64", "cpu_partition: cpu"),
        ("accelerators: A100", ""),
        ("accelerators: 1g.5gb", ""),
        ("accelerators: V100:2", "sbatch_options: {constraint: 'a|b'}"),
        ("accelerators: H200:4, memory: 8", "gpu_partition_map: {h200: hopper}"),
        ("accelerators: 'amd:64GB+'", "sbatch_options: {exclusive: true}"),
        (
            "accelerators: L4",
            "omit_directives: [gres, cpus-per-task], sbatch_options: {mem_per_cpu: 100}",
        ),
        ("accelerators: T4, zone: burst", ""),
        ("accelerators: [B200, L4, H100]", ""),
        ("accelerators: A100-80GB", ""),
        ("accelerators: H100:16, zone: batch", ""),
        ("accelerators: L4, memory: 1, zone: tiny", ""),
        ("zone: mig", "time: 5h"),
        ("accelerators: MI250", "time: 5h"),
        ("zone: cpu, cpus: 2, memory: 16", ""),
        ("zone: cpu", "sbatch_options: {signal: SIGUSR1@90}"),
        ("zone: cpu", "sbatch_options: {signal: 'R:10'}"),
        ("zone: cpu", "sbatch_options: {signal: CONT@90}"),
    ];
    let all: Vec<_> = cases
        .iter()
        .map(|(r, slurm)| format!("# {r} | {slurm}\n{}\n", outcome(r, slurm)))
        .collect();
    insta::with_settings!({snapshot_path => "../../../fixtures/expected", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!("placements", all.join("\n"));
    });
}
