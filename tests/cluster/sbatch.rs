//! Plain sbatch scripts as managed jobs.

use std::fs;

use crate::managed::column;
use crate::world::{World, eventually, finish, put};

#[test]
fn a_script_runs_as_under_sbatch_and_is_a_managed_job() {
    let w = World::sandbox();
    let profile = "export state=mine LC_ALL=C.UTF-8 SBATCH_TIMELIMIT=7\ngreet() { echo hello; }; export -f greet\n";
    put(&w.local("home/.bash_profile"), profile);
    w.write("data", "sent");
    w.write(".gitignore", "logs\n");
    w.write(
        "jobs/train.sbatch",
        "\u{feff}#!/bin/bash -e\r\n#SBATCH -J 'my train' -N2 --gres=gpu:h100:2 # each\r\n#SBATCH --mem-per-cpu=10M\r\n\
         #SBATCH -o logs/%x-%j.out -e logs/%j.err\r\n\
         echo \"$SLURM_JOB_NAME|$(cat data)|$1|$2|$A|$KEY|$state|$LC_ALL|$(greet)|$HOME|${SLURM_MEM_PER_NODE:-}\"\r\n\
         [ $SLURM_SUBMIT_DIR -ef . ] && ! env | grep ^TOW_ && grep -q 'SigIgn:.*0000$' /proc/self/status\r\n\
         ls $(dirname $(scontrol show job $SLURM_JOB_ID | sed -n 's/.*Command=\\([^ ]*\\).*/\\1/p')) -A\r\n\
         squeue -hj $SLURM_JOB_ID -o %l; srun bash -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES' | sort\r\n\
         echo oops >&2; echo made >result; exit 3\r\n",
    );
    let flags = "sbatch -y -e A=$(x) --secret KEY=hunter2 --memory 100MB jobs/train.sbatch -y";
    let ran =
        w.tow(flags, &["two 'words'"]).exits(100).says("FAILED (exit code 3)").says("2x(H100:2");
    let home = w.local("home");
    let first = format!(
        "my train|sent|-y|two 'words'|$(x)|hunter2|mine|C.UTF-8|hello|{}|100",
        home.display()
    );
    let lines: Vec<_> = ran.stdout.lines().filter(|line| *line != "oops").collect();
    assert_eq!(lines, [&first, "train.sbatch", "7:00", "node1 0,1", "node2 0,1"]);
    ran.says("oops\n");
    w.ok("jobs gather 1 out");
    assert_eq!(fs::read_to_string(w.project("out/result")).unwrap(), "made\n");
    let id = &column(&w, "1", "slurm_job_id")[0];
    assert_eq!(fs::read_to_string(w.project(&format!("out/logs/{id}.err"))).unwrap(), "oops\n");
    let logs = w.ok("jobs logs 1 0 --sync-down").says("every task").stdout;
    w.ok("jobs queue --infra slurm/local/gpu").says("the whole site");
    assert!(
        fs::read_to_string(format!("{}/1/run-0.log", logs.trim())).unwrap().starts_with(&first)
    );

    // A retry with the workdir takes the script as it is now.
    w.write(
        "jobs/train.sbatch",
        "#!/bin/sh\n#SBATCH -N1\ncat result data; echo $SLURM_MEM_PER_NODE $CUDA_VISIBLE_DEVICES",
    );
    w.write("data", "new\n");
    w.tow("jobs retry -y 1 --secret KEY=hunter2 --gpus B200", &[])
        .exits(1)
        .says("nothing was changed");
    w.ok("jobs retry -y 1 --secret KEY=hunter2 --workdir . --gpus H100:3");
    assert_eq!(w.ok("jobs logs 1").stdout, "made\nnew\n100 0,1,2\n");

    // An array keeps its indexes and its size through a retry, and shares one directory.
    w.write(
        "array.py",
        "#!/usr/bin/env python3\n#SBATCH --array=2-6:2%2 -c1\nimport os\n\
         i, n = (os.environ['SLURM_ARRAY_TASK_' + k] for k in ('ID', 'COUNT'))\n\
         print(i, 'of', n, 'in', os.environ['SLURM_JOB_NAME']); open('part-' + i, 'a').write('x')\n\
         exit(i == '4' and 'FIXED' not in os.environ)\n",
    );
    w.tow("sbatch -y array.py", &[]).exits(100).says("2 succeeded, 1 failed");
    assert_eq!(column(&w, "3", "label"), ["SLURM_ARRAY_TASK_ID=4"]);
    w.ok("jobs retry -y 2-4 -e FIXED=1");
    assert_eq!(w.ok("jobs logs 3").stdout, "4 of 3 in array.py\n");
    w.ok("jobs gather 2-4 parts");
    let parts = [2, 4, 6]
        .map(|index| fs::read_to_string(w.project(&format!("parts/part-{index}"))).unwrap());
    assert_eq!(parts, ["x", "xx", "x"]);
    assert!(!w.project("parts/tow-job.json").exists());
    let workdir = column(&w, "2", "workdir").remove(0);
    w.ssh(&format!("cd {workdir} && for n in 2 4 6; do echo 0.$n >loss-$n; done")).exits(0);
    w.ok("jobs results 2-4 loss-$SLURM_ARRAY_TASK_ID -o csv").says("3,4,1,\"SUCCEEDED\",0.4\n");
    w.ok("jobs results 2-4 loss-2").says("share one workdir");
    let other = w.second_computer();
    other.ok("status -r");
    other.ok("jobs wait array.py");
    other.ok("api stop");

    for (script, code, words) in [
        ("#SBATCH -N1\ntrue", 2, "does not start with #!"),
        ("#!/bin/sh\n#SBATCH -p nope\ntrue", 1, "invalid partition specified: nope"),
        ("#!/bin/sh\n#SBATCH --frobnicate\ntrue", 1, "unrecognized option"),
        ("#!/bin/sh\n#SBATCH -M other\ntrue", 2, "the setting `cluster`"),
        ("#!/bin/sh\n#SBATCH -a 0-999999\ntrue", 2, "more than 100000"),
    ] {
        w.write("bad", script);
        w.tow("sbatch -y bad", &[]).exits(code).says(words);
    }
    for command in ["bash jobs/train.sbatch", "jobs/train.sbatch"] {
        w.tow(&format!("jobs launch -y {command}"), &[])
            .exits(1)
            .says("`tow sbatch jobs/train.sbatch`");
    }
    w.write("task.yaml", w.ok("convert array.py").says("--sweep SLURM_ARRAY_TASK_ID=2,4,6").stdout);
    w.ok("jobs launch -y task.yaml -e SLURM_ARRAY_TASK_ID=2 -e SLURM_ARRAY_TASK_COUNT=1")
        .says("2 of 1 in");
    assert_eq!(column(&w, "", "status").len(), 5);
}

#[test]
fn a_script_gets_its_signals_requeues_itself_and_is_never_submitted_twice() {
    let w = World::sandbox();
    w.write(
        "again.sh",
        "#!/bin/bash\n#SBATCH --requeue -o out\ntrap 'echo warned; scontrol requeue $SLURM_JOB_ID; exit 0' USR1\n\
         trap 'echo saving; exit 0' TERM\necho run ${SLURM_RESTART_COUNT:-0}\nwhile :; do sleep 0.1; done\n",
    );
    let commit = "git init -q --separate-git-dir ~/linked && git add . && git -c user.name=a -c user.email=a@b commit -qm first";
    finish(w.command("sh").args(["-c", commit]), "").exits(0);
    // The answer is lost, so the job must be found though it has no name of Towline's.
    w.wrap(
        "sbatch",
        "[[ $* == *--test-only* ]] && exec $real \"$@\"; $real \"$@\" >/dev/null; exit 0",
    );
    assert_eq!(w.ok("sbatch -y -o id -e A=given again.sh").stdout, "1\n");
    let shows = |words: &str| eventually(|| w.tow("jobs logs 1 --no-follow", &[]).stdout == words);
    shows("run 0\n");
    assert_eq!(w.squeue("%j"), "again.sh");
    assert_eq!(
        w.run("jobs exec 1", "echo $A $(cat out) $SLURM_JOB_NAME").stdout,
        "given run 0 again.sh\n"
    );
    assert_eq!(w.json("status --all")["slurm_jobs"], serde_json::json!([]));
    assert_eq!(column(&w, "1", "git_dirty"), ["false"]);
    let submitted = w.ssh("scontrol write batch_script $(squeue -h -o %i) -").exits(0).stdout;
    finish(w.command("shellcheck").arg("-"), &submitted).exits(0);
    w.ssh("scancel --batch --signal=USR1 --name=again.sh").exits(0);
    // One who begins to follow between two runs gets the whole of the second.
    eventually(|| column(&w, "-r 1", "recovery_count") == ["1"]);
    let log = std::thread::scope(|scope| {
        let follower = scope.spawn(|| w.tow("jobs logs 1", &[]).exits(103).stdout);
        shows("run 1\n");
        w.ok("jobs cancel -y 1");
        follower.join().unwrap()
    });
    assert!(log.contains("run 1\n"), "{log}");
    assert_eq!(log.matches("saving").count(), 1, "{log}");
    assert_eq!(
        [column(&w, "1", "recovery_count"), column(&w, "", "status")],
        [["1"], ["CANCELLED"]]
    );

    w.write("lost.sh", "#!/bin/sh\n#SBATCH -o /no/such/directory/out\ntrue\n");
    w.tow("sbatch -y lost.sh", &[]).exits(100).says("directories of its --output");
    let hash = &column(&w, "2", "git_commit")[0];
    assert_eq!([hash.len().to_string(), column(&w, "2", "git_dirty").concat()], ["40", "true"]);
    w.ok("jobs queue -v 2").says(&format!("{}-dirty", &hash[..10]));
    w.write(
        "mixed.sh",
        "#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\necho $SLURM_HET_SIZE\n",
    );
    w.ok("sbatch -yd mixed.sh");
    assert_eq!(column(&w, "-r 3", "status").len(), 1);
    w.ok("jobs cancel -y 3");
    assert_eq!(w.squeue("%j"), "");

    // A common way to clean up sends TERM to the script's whole group as it ends.
    w.write(
        "tidy.sh",
        "#!/bin/bash\n#SBATCH -J tidy -o logs/%x/%j\ntrap exit TERM; trap 'kill 0' EXIT; sleep 100 & sleep 1; echo done\n",
    );
    assert_eq!(w.ok("sbatch -y tidy.sh").stdout, "done\n");
    w.tow("sbatch --array=1-2 tidy.sh", &[]).exits(2).says("in the script's #SBATCH lines");
}
