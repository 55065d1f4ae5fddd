use super::*;

fn script(lines: &str) -> Script {
    Script::parse("s", &format!("#!/bin/bash\n{lines}\ntrue\n")).unwrap()
}

#[test]
fn directives_are_split_as_sbatch_splits_them() {
    for (lines, arguments) in [
        ("#SBATCH -J train -N2 # two", "--job-name=train|--nodes=2"),
        ("#SBATCH --time 1:00 --exclusive --mem=4G#all", "--time=1:00|--exclusive|--mem=4G"),
        (r#"#SBATCH --comment="a #b" -J 'c d'\ e"#, "--comment=a #b|--job-name=c d e"),
        ("#SBATCH -HN 2 --part=gpu --out x -S1", "--hold|--nodes=2|--partition=gpu|--output=x|-S1"),
        ("\n  # note\n##SBATCH -N3\n #SBATCH -N4\n#SBATCH\t-n1\r\ncd\n#SBATCH -N5", "--ntasks=1"),
        ("#SBATCH -n1 --wait -Q\n#SBATCH hetjob\n#SBATCH -n2", "--ntasks=1|:|--ntasks=2"),
    ] {
        assert_eq!(script(lines).arguments(&[], Vec::new()).join("|"), arguments);
    }
    assert_eq!(script("##SBATCH -N3\n #SBATCH -N4\ncd\n#SBATCH -N5").unread_lines(), [3, 5]);
}

#[test]
fn only_a_line_with_a_rival_of_a_flag_is_rewritten() {
    let script = script("# note\n#SBATCH -J 'a b' --mem-per-cpu=1G\n#SBATCH  -t 5 # short");
    assert_eq!(
        script.header(&["mem"]),
        "# note\n#SBATCH --job-name=\"a b\"\n#SBATCH  -t 5 # short\n"
    );
}

#[test]
fn gpus_are_counted_for_each_node() {
    for (options, gpus) in [
        ("--gres=gpu", Some((None, 1))),
        ("--gres=lscratch:9,gpu:a100:4", Some((Some("a100"), 4))),
        ("--gres=gpu:v100", Some((Some("v100"), 1))),
        ("-N2 -G h100:8", Some((Some("h100"), 4))),
        ("-n8 --ntasks-per-node=4 --gpus-per-task=2", Some((None, 8))),
        ("--gres=gpu:0", None),
    ] {
        let found = script(&format!("#SBATCH {options}")).gpus();
        assert_eq!(
            found.as_ref().map(|own| (own.gres_type.as_deref(), own.count)),
            gpus,
            "{options}"
        );
    }
}

#[test]
fn an_array_has_its_own_indexes_and_a_limit() {
    let array = |text: &str| script(&format!("#SBATCH -a {text}")).array();
    let found = array("7,1-3,10-20:5%2").unwrap().unwrap();
    assert_eq!((Array::list(&found.indexes), found.at_once), ("1-3,7,10,15,20".into(), Some(2)));
    for text in ["3-1", "a", "1-9:0", "1,", "1%x", "0-4000000000"] {
        assert!(array(text).is_err(), "{text}");
    }
}

#[test]
fn a_script_becomes_a_task_that_reads_with_no_notice() {
    let text = include_str!("../../../fixtures/tasks/sbatch.sh");
    let others = [
        "#!/usr/bin/env python3\n#SBATCH -J 'no' --comment='a: \"b\"' -t 0 -p a,b\nprint('EOF')\n",
        "#!/bin/bash -eu\n#SBATCH --container-image=nvcr.io\\#nvidia/pytorch:24.12-py3 --mem=0\n\
         #SBATCH --container-mounts=/data,/a:/b:ro --export=NONE,A=1 -N 2-4 -G 3\necho $1\n",
        "#!/bin/sh\n#SBATCH -a 0-20:2,31 --gpus-per-node=v100:2,a100:1 --signal=B:USR1@90\necho '\x0c\x7f'\n",
        "#!/bin/sh\n#SBATCH -a 0-40:2 -G h100:16 --container-image=a --container-mounts=data:/data\ntrue\n",
        "#!/bin/sh\n#SBATCH -n4\n#SBATCH hetjob\n#SBATCH -n2\n  indented\nflush\n#SBATCH -t 1\n",
    ];
    let tasks = [text].into_iter().chain(others).map(|text| {
        let task = convert("train.sbatch", &Script::parse("s", text).unwrap()).unwrap();
        let notices = crate::model::task::parse("task", &task).unwrap().notices;
        assert!(notices.is_empty(), "{notices:?}\n{task}");
        task
    });
    insta::with_settings!({snapshot_path => "../../../fixtures/expected", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!("convert", tasks.collect::<Vec<_>>().join("\n"));
    });
}
