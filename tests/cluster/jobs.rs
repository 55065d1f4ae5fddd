use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::world::{TOW, World, eventually, put};

#[test]
fn gpu_jobs_get_distinct_devices_and_queue_in_order() {
    let w = World::sandbox();
    w.ok("launch -y -c dev --gpus H100:2");
    for gpus in [1, 1, 2, 1] {
        w.run(&format!("exec dev -d --gpus H100:{gpus}"), "echo $CUDA_VISIBLE_DEVICES; sleep 600");
    }
    let devices = |id: u32| {
        let read = || w.tow(&format!("logs dev {id} --no-follow"), &[]).exits(101).lines().concat();
        eventually(|| !read().is_empty());
        read()
    };
    let mut first = [devices(1), devices(2)];
    first.sort();
    assert_eq!(first, ["0", "1"]);
    w.ok("cancel -y dev");
    // A job that names no GPUs passes the queue; job 4 would fit, but does not.
    assert_eq!(w.ok("exec dev printenv SKYPILOT_NUM_GPUS_PER_NODE").lines(), ["2"]);
    assert_eq!(w.states("dev"), ["RUNNING", "CANCELLED", "PENDING", "PENDING", "SUCCEEDED"]);
    w.ok("cancel -y dev 1");
    assert_eq!(devices(3), "0,1");
    w.ok("cancel -y -a dev");
    w.tow("logs dev 4 --status", &[]).exits(103).says("Job 4: CANCELLED");
    w.tow("logs dev 99", &[]).exits(102);
    w.ok("exec dev --qos z true").says("does not apply: --qos=z");
    w.tow("exec dev --gpus H100:4 true", &[]).exits(1).says("does not fit");
    w.tow("exec dev --num-nodes 2 true", &[]).exits(1).says("does not fit");
}

#[test]
fn ranks_fail_and_finish_together() {
    let w = World::sandbox();
    w.ok("launch -y -c dev --num-nodes 2");
    let script = "if [ $SKYPILOT_NODE_RANK = 1 ]; then until [ -e up ]; do sleep 0.1; done; sleep 0.5; exit 7; fi\n\
                  trap 'echo saved; exit 1' TERM; touch up; sleep 600 & wait";
    w.tow("exec dev --num-nodes 2", &[script])
        .exits(100)
        .says("exit code 7 on rank 1")
        .says("saved");
    assert_eq!(w.json("queue dev")["dev"][0]["exit_code"], 7);

    // What a finished rank left running lives until its peers are done, and no longer.
    let script = "if [ $SKYPILOT_NODE_RANK = 1 ]; then sleep 600 & echo $! >pid; exit; fi\n\
                  until [ -s pid ]; do sleep 0.1; done; sleep 0.5; kill -0 $(cat pid)";
    w.run("exec dev --num-nodes 2", script);
    w.run("exec dev", "! kill -0 $(cat pid)");

    w.write(
        "task.yaml",
        "num_nodes: 2\nsetup: exit $((SKYPILOT_SETUP_NODE_RANK * 5))\nrun: echo ran",
    );
    let failed = w
        .tow("launch -c dev task.yaml", &[])
        .exits(100)
        .says("FAILED_SETUP (exit code 5 on rank 1)");
    assert!(matches!(failed.lines()[..], [only] if only.contains("node_workdirs")), "{failed:?}");
    assert_eq!(w.ok("launch -c dev --no-setup task.yaml").lines(), ["ran", "ran"]);
}

#[test]
fn ctrl_c_detaches() {
    let w = World::sandbox();
    let script = "echo begun; until [ -e go ]; do sleep 0.1; done; echo ended";
    let mut launch = w
        .command(TOW)
        .args(["launch", "-y", "-c", "dev", script])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(launch.stdout.take().unwrap()).lines();
    assert!(output.next().unwrap().unwrap().ends_with("begun"));
    kill(Pid::from_raw(launch.id() as i32), Signal::SIGINT).unwrap();
    let parting = launch.wait_with_output().unwrap();
    assert_eq!(parting.status.code(), Some(130));
    assert!(String::from_utf8_lossy(&parting.stderr).contains("tow logs dev 1"));
    put(&w.workdir("dev").join("go"), "");
    assert_eq!(w.ok("logs dev").lines(), ["begun", "ended"]);
}

#[test]
fn text_stays_text_and_logs_are_whole() {
    let w = World::sandbox();
    let value = "it's \"$(touch pwned)\" `id` \\ é\nEOF\n*";
    let ran = w.tow("launch -y -c dev --env", &[&format!("V={value}"), "printenv", "V"]).exits(0);
    assert_eq!(ran.lines().join("\n"), value);
    assert_eq!(
        w.tow("exec dev printf %s|", &["a b", "$HOME", "", "-d"]).exits(0).lines(),
        ["a b|$HOME||-d|"]
    );
    let numbers: Vec<String> = (1..=400_000).map(|n| n.to_string()).collect();
    assert!(w.ok("exec dev seq 400000").lines() == numbers);
    assert_eq!(w.ok("logs dev --tail 2").lines(), ["399999", "400000"]);
    assert_eq!(w.ok("logs dev").lines().len(), 1000);
    // A state that moves the cursor, or that nothing is drawn over, still shows on a terminal.
    let bar = r"printf '\r%s%%' {1..9999}; printf '\n\rin\033[A\r9\r10\r\033[0m\r\n'";
    w.run("exec dev", &format!("echo before; {bar}"));
    let tail = w.ok("logs dev --rank 0 --tail 5").says("last state of each progress bar");
    assert_eq!(tail.stdout, "before\n\r9999%\n\rin\x1b[A\r10\r\x1b[0m\r\n");
    assert_eq!(w.run("exec dev", "[ -t 1 ] || printf 'a\\0b'").lines(), ["a\0b"]);
}

#[test]
fn scripts_find_python_srun_and_their_home() {
    let w = World::sandbox();
    let wheel = "import zipfile\nz = zipfile.ZipFile('tiny-1-py3-none-any.whl', 'w')\nz.writestr('tiny.py', 'X = 42')\n\
                 z.writestr('tiny-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1')\n\
                 z.writestr('tiny-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true')\n\
                 z.writestr('tiny-1.dist-info/RECORD', '')\nz.close()";
    w.write("wheel_maker.py", wheel);
    w.write(
        "task.yaml",
        "num_nodes: 2\nworkdir: .\nsetup: |\n  python wheel_maker.py && pip install -q --no-index --disable-pip-version-check tiny-1-*.whl\n  \
         printf 'case $- in *i*) ;; *) return;; esac\\nexport RC=yes\\n' >~/.bashrc; touch ~/.cache/shared\n\
         run: python -c 'import os, tiny; print(tiny.X, os.environ[\"RC\"])'",
    );
    assert!(w.ok("launch -y -c dev task.yaml").lines().ends_with(&["42 yes", "42 yes"]));
    assert!(w.local("home/.cache/shared").exists() && !w.local("home/.bashrc").exists());
    assert_eq!(w.ok("exec dev srun printenv SLURMD_NODENAME").sorted_lines(), ["node1", "node2"]);
    let port = || w.ok("exec dev printenv MASTER_PORT").lines().concat();
    assert_ne!(port(), port());

    let other = w.run(
        "launch -y -c other --config slurm.home=real",
        "echo $HOME; ! python -c 'import tiny' 2>/dev/null",
    );
    assert_eq!(other.lines(), [w.local("home").to_str().unwrap()]);
}

#[test]
fn a_secret_is_in_one_private_file_and_only_while_its_job_runs() {
    let w = World::sandbox();
    w.write("vars.env", "export HF_TOKEN=\"hush-hush\"\r\nA=file\r\nB=file\r\n");
    w.write("task.yaml", "envs: {A: yaml, B: yaml, C: yaml}\nsecrets: {HF_TOKEN: }\nrun: echo $A $B $C ${#HF_TOKEN}; until [ -e go ]; do sleep 0.1; done");
    w.ok("launch -y -d -c dev task.yaml --env A=flag --env-file vars.env");
    let holders = || {
        w.ssh(&format!(
            "grep -rl hush-hush {} | xargs -r stat -c %a",
            w.home.join(".towline").display()
        ))
        .stdout
    };
    assert_eq!(holders(), "600\n");
    put(&w.workdir("dev").join("go"), "");
    assert_eq!(w.ok("logs dev").lines(), ["flag file yaml 9"]);
    assert_eq!(holders(), "");
}

#[test]
fn a_job_ends_what_it_left_running_and_nothing_else() {
    let w = World::sandbox();
    let mut bystander = w.command("cat");
    bystander.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut bystander = bystander.spawn().unwrap();
    w.ok("launch -y -c dev");
    for pause in [0, 1] {
        let left =
            w.run("exec dev", &format!("sleep {pause}; sleep 600 & echo $!")).lines().concat();
        eventually(|| {
            std::fs::read(format!("/proc/{left}/cmdline")).unwrap_or_default().is_empty()
        });
    }
    assert!(bystander.wait().unwrap().success());
}
