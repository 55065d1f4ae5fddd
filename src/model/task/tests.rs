use super::*;
use crate::base::text;

/// Each task's alternatives in brief, then its variables and the notices; or the error.
fn describe(yaml: &str) -> String {
    let file = match parse("task.yaml", yaml) {
        Ok(file) => file,
        Err(error) => return error.to_string(),
    };
    let mut lines = Vec::new();
    for task in &file.tasks {
        lines.push(format!(
            "task {:?}, {} nodes, ordered {}, {:?}",
            task.name,
            task.nodes(),
            task.ordered,
            task.variables
        ));
        for r in &task.alternatives {
            let parts = [
                r.cloud.clone(),
                r.site.clone(),
                r.partition.clone(),
                r.gpu.as_ref().map(ToString::to_string),
                r.cpus.map(|cpus| format!("cpus {cpus}")),
                r.memory.map(|memory| format!("memory {memory}")),
                r.image.as_ref().map(|image| format!("{:?}", image.0)),
            ];
            lines.push(format!("  {}", text::list(parts.into_iter().flatten())));
        }
        lines.extend(task.refusals());
    }
    [lines, file.notices].concat().join("\n")
}

#[test]
fn every_form_is_read() {
    for path in
        glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/tasks/*")).unwrap().flatten()
    {
        let name = path.file_stem().unwrap().to_str().unwrap().to_string();
        insta::with_settings!({snapshot_path => "../../../fixtures/expected", prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!(name, describe(&std::fs::read_to_string(&path).unwrap()));
        });
    }
}

#[test]
fn flags_beat_the_file_and_are_substituted_into_paths_only() {
    let yaml = "resources: {infra: slurm/a/p, cpus: 4, accelerators: [A, B], image_id: 'docker:$D'}\nenvs: {D: old}\nworkdir: ${D}/$NO\nrun: echo $D";
    let mut task = parse("t", yaml).unwrap().tasks.remove(0);
    let fields =
        [("infra", "SLURM"), ("cpus", "none"), ("gpus", "L4:2")].map(|(k, v)| (k.into(), v.into()));
    let variables = vec![Assignment { name: "D".into(), value: "new".into(), secret: false }];
    Overrides { fields: fields.into(), variables }.apply(&mut task).unwrap();
    let [r] = &task.alternatives[..] else { panic!("{task:?}") };
    assert_eq!(
        (&r.site, &r.partition, r.cpus, r.gpu.as_ref().unwrap().count),
        (&None, &None, None, 2)
    );
    assert_eq!(r.image.as_ref().unwrap().container(""), Some("new"));
    assert_eq!(
        (task.workdir, task.run),
        (Some(Workdir::Local("new/$NO".into())), Some("echo $D".into()))
    );
}

#[test]
fn every_form_of_autostop_is_read() {
    for (yaml, expected) in [
        ("true", "1 stop jobs_and_ssh"),
        ("0", "1 stop jobs_and_ssh"),
        ("false", "0 stop jobs_and_ssh"),
        ("'30'", "30 stop jobs_and_ssh"),
        ("2h", "120 stop jobs_and_ssh"),
        ("1w", "10080 stop jobs_and_ssh"),
        ("{down: true}", "5 down jobs_and_ssh"),
        ("{idle_minutes: 7, wait_for: none}", "7 stop none"),
    ] {
        let file = parse("t", &format!("resources: {{autostop: {yaml}}}")).unwrap();
        assert_eq!(file.tasks[0].alternatives[0].autostop.unwrap().line(), expected);
    }
    assert!(parse("t", "resources: {autostop: soon}").is_err());
}
