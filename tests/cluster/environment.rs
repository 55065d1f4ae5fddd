//! What the user has set up on the cluster reaches a task, and a task does not harm it.

use std::fs;

use crate::gateway::sh;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{World, eventually, put};

on_both_runtimes!(a_container_gets_the_users_logins, a_noexec_disk_is_worked_round_or_named);

const LOGINS: [(&str, &str); 5] = [
    (".netrc", "machine tracker login me password hunter2\n"),
    (".gitconfig", "[user]\n\tname = Me\n[http]\n\tsslCAInfo = /etc/pki/own.crt\n"),
    (".config/pip/pip.conf", "[global]\nindex-url = http://mirror.invalid/simple\n"),
    (".aws/credentials", "[default]\naws_secret_access_key = /hunter2\n"),
    (".cache/huggingface/token", "hunter2\n"),
];

fn log_in(w: &World) {
    LOGINS.iter().for_each(|(name, text)| put(&w.local("home").join(name), text));
}

fn assert_logins_are_unharmed(w: &World) {
    for (name, text) in LOGINS {
        assert_eq!(fs::read_to_string(w.local("home").join(name)).unwrap(), text);
    }
}

#[test]
fn logins_apply_and_a_task_changes_only_its_copies() {
    let w = Production::start("");
    log_in(&w);
    put(&w.local("home/data/precious"), "kept\n");
    w.ssh("d=$(python3 -m site --user-site); mkdir -p $d && echo 'print(\"mine\")' >$d/mine.py")
        .exits(0);
    let look = "git config user.name; pip config get global.index-url; cut -d' ' -f2 ~/.netrc; grep -c hunter ~/.aws/credentials
        cat $HF_TOKEN_PATH $TOW_REAL_HOME/data/precious; python -c 'import mine'";
    let harm = "git config --global user.name Other; echo new >$HF_TOKEN_PATH; rm -rf ~/data ~/.aws ~/.local";
    let expected =
        ["Me", "http://mirror.invalid/simple", "tracker", "1", "hunter2", "kept", "mine"];
    for command in ["jobs launch -y", "launch -y -c dev"] {
        assert_eq!(w.run(command, &format!("{look}; {harm}")).lines(), expected);
    }
    assert_logins_are_unharmed(&w);
    assert_eq!(w.ssh("cat ~/data/precious; python3 -c 'import mine'").stdout, "kept\nmine\n");

    put(&w.local("home/.netrc"), "machine newer login me password hunter2\n");
    put(&w.local("home/.gitconfig"), "[user]\n\tname = Newer\n");
    put(&w.local("home/.config/git/config"), "[include]\n\tpath = ~/work.git\n");
    put(&w.local("home/work.git"), "[user]\n\temail = me@work\n");
    assert_eq!(w.run("exec dev", "git config user.email").lines(), ["me@work"]);
    assert_eq!(
        w.run("exec dev", "cut -d' ' -f2 ~/.netrc; git config user.name").lines(),
        ["newer", "Other"]
    );
    w.ok("down -y dev");
    assert_eq!(w.ssh("grep -rls 'password hunte[r]\\|= /hunte[r]' ~/.towline").stdout, "");
}

fn a_container_gets_the_users_logins(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    log_in(&w);
    let script = "cat ~/.gitconfig $HF_TOKEN_PATH; grep -c hunter ~/.netrc ~/.aws/credentials; rm ~/.netrc; : >$HF_TOKEN_PATH";
    assert_eq!(
        w.run(&format!("jobs launch -y {image}"), script).lines(),
        [
            "[user]",
            "\tname = Me",
            "[http]",
            "hunter2",
            "/root/.netrc:1",
            "/root/.aws/credentials:1"
        ]
    );
    assert_logins_are_unharmed(&w);
}

#[test]
fn a_profile_that_starts_another_shell_or_needs_a_terminal_still_arrives() {
    let w = World::sandbox();
    let launch = |profile: &str| {
        put(
            &w.local("home/.bash_profile"),
            format!("export EARLY=early\n[[ $- == *i* ]] || return 0\n{profile}\n"),
        );
        w.run("jobs launch -y", "echo $EARLY $LATE").lines().concat()
    };
    put(&w.local("home/.bash_logout"), "touch ~/logged-out\n");
    assert_eq!(launch("export LATE=late; sleep 20 &"), "early late");
    assert_eq!(launch("export LATE=before-zsh; exec zsh"), "early before-zsh");
    assert!(!w.local("home/logged-out").exists() && !w.local("home/.bash_history").exists());
    assert_eq!(launch("[ $TERM != dumb ] || return; export LATE=late"), "early late");
    assert_eq!(launch("export LATE=late; exec false"), "early");
    for command in ["launch -y true", "jobs launch -y true"] {
        w.ok(command).says("only what your profile sets for scripts");
    }
    w.ok("api stop");
    w.ok("check").says("only what your profile sets for scripts");

    let force = "ForceCommand env SHELL=/usr/bin/zsh zsh -c \"$SSH_ORIGINAL_COMMAND\"";
    let w = World::sandbox_with(&[("TOW_TEST_SSHD_CONFIG", force)]);
    put(&w.local("home/.zshrc"), "export LATE=zshrc; umask 007\n");
    assert_eq!(w.run("jobs launch -y", "echo $LATE $(umask)").lines(), ["zshrc 0007"]);
}

/// sshd's own bash reads this file too, before Towline's shell starts.
#[test]
fn nothing_at_the_top_of_a_bashrc_upsets_towline() {
    let w = World::sandbox();
    put(&w.local("home/strict"), "set -u\n");
    let top = "readonly TMOUT=1; export TMOUT BASH_ENV=~/strict mark=mine; set -C; export SHELLOPTS; head() { false; }; export -f head\n";
    put(&w.local("home/.bashrc"), top);
    w.write("data", "sent\n");
    assert_eq!(
        w.run("launch -y -c dev --workdir .", "sleep 2; cat data; echo $TMOUT $mark").lines(),
        ["sent", "1 mine"]
    );
    assert_eq!(sh(&w, "ssh dev 'sleep 2; echo still'").stdout, "still\n");
    w.write("task.yaml", "run: sleep 2; echo $TMOUT");
    put(&w.local("home/task.sbatch"), w.ok("render task.yaml").stdout);
    w.ssh("cd; bash -ic 'sbatch -o log task.sbatch'").exits(0);
    eventually(|| fs::read_to_string(w.local("home/log")).is_ok_and(|log| log == "1\n"));
}

#[test]
fn commands_get_the_launchs_variables_and_sweeps_their_size() {
    let w = World::sandbox();
    w.ok("launch -y -c dev --env LR=0.1 --env SEED=1 --secret TOKEN=hunter2");
    assert_eq!(w.run("exec dev --env SEED=2", "echo $LR $SEED $TOKEN").lines(), ["0.1 2"]);
    w.write("task.yaml", "run: echo own $LR");
    assert_eq!(w.ok("exec dev task.yaml").lines(), ["own"]);
    w.run("jobs launch -y --num-jobs 2", "echo $SKYPILOT_JOB_RANK of $SKYPILOT_NUM_JOBS");
    assert_eq!(w.ok("jobs logs 2").lines(), ["1 of 2"]);
    // uv makes its environment where this variable says, and ~/.local/bin is where `pip --user` installs.
    let places =
        "echo ${UV_PROJECT_ENVIRONMENT:-.venv}; [ $(python3 -m site --user-base) = ~/.local ]";
    assert_eq!(w.run("jobs launch -y", places).lines(), [".venv"]);
}

/// A tool of the profile's Python names that Python in its first line, as torchrun does.
#[test]
fn installed_tools_see_what_pip_adds_and_missing_certificates_are_dropped() {
    let w = World::sandbox();
    put(&w.local("home/bin/tool"), "#!/usr/bin/python3\nimport added\n");
    crate::world::chmod(&w.local("home/bin/tool"), 0o755);
    let profile = "PATH=$HOME/bin:/usr/bin:$PATH\nexport NIX_SSL_CERT_FILE=/tmp/gone/ca.crt PIP_CERT=/etc/passwd\n";
    put(&w.local("home/.bash_profile"), profile);
    let script = "echo 'print(\"added\")' >$(python -c 'import site; print(site.getsitepackages()[0])')/added.py
        tool; echo ${NIX_SSL_CERT_FILE-gone} $PIP_CERT";
    for command in ["launch -y", "jobs launch -y"] {
        assert_eq!(w.run(command, script).lines(), ["added", "gone /etc/passwd"]);
    }
}

#[test]
#[ignore = "needs conda and uv: set TOW_TEST_TORCH to the directory that has them"]
fn conda_and_uv_work_beside_torch() {
    let (w, bin) = (World::sandbox(), std::env::var("TOW_TEST_TORCH").unwrap());
    put(&w.local("home/.bash_profile"), ". ~/.bashrc\n");
    put(&w.local("home/.bashrc"), "case $- in *i*) ;; *) return ;; esac\n");
    w.ssh(&format!(
        "{bin}/conda init --quiet bash && {bin}/conda create -qy --offline -p ~/.conda/envs/mine"
    ))
    .exits(0);
    put(&w.local("home/.conda/envs/mine/bin/python"), "#!/bin/sh\necho my python\n");
    crate::world::chmod(&w.local("home/.conda/envs/mine/bin/python"), 0o755);
    w.write("pyproject.toml", "[project]\nname = 'a'\nversion = '1'\nrequires-python = '>=3.9'\n");
    w.write(
        "task.yaml",
        "workdir: .\nsetup: uv venv -q --offline && source .venv/bin/activate\nrun: |\n  set -e\n  \
         python -c 'import sys, torch; print(sys.prefix != sys.base_prefix)'\n  \
         (source .venv/bin/activate; basename $VIRTUAL_ENV)\n  conda activate mine; python\n  \
         conda deactivate; conda activate base; eval \"$(conda shell.bash hook)\"\n  \
         echo 'import sys; print(sys.prefix != sys.base_prefix)' >own.py; python own.py\n  \
         torchrun --standalone own.py 2>/dev/null",
    );
    for command in ["launch", "jobs launch"] {
        assert_eq!(
            w.ok(&format!("{command} -y task.yaml")).lines(),
            ["True", ".venv", "my python", "True", "True"]
        );
    }
}

#[test]
fn slurms_words_are_shown_for_a_batch_script_that_never_began() {
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", "TaskProlog=/bin/false")]);
    for flags in ["", "--num-jobs 2 --workers 1"] {
        w.tow(&format!("jobs launch -y {flags} true"), &[]).exits(100);
    }
    for line in ["jobs logs 1", "jobs logs 2"] {
        w.tow(line, &[])
            .exits(100)
            .says("Slurm's own log")
            .says("TaskProlog failed")
            .says("could not start its batch script");
    }
}

#[test]
fn scratch_is_the_jobs_own() {
    let prolog = tempfile::tempdir_in("/tmp").unwrap();
    let path = prolog.path().join("prolog");
    put(
        &path,
        "#!/bin/sh\nmkdir -p ${0%/*}/$SLURM_JOB_ID && echo export SLURM_TMPDIR=${0%/*}/$SLURM_JOB_ID\n",
    );
    crate::world::chmod(&path, 0o755);
    let w =
        World::sandbox_with(&[("TOW_TEST_SLURM_CONF", &format!("TaskProlog={}", path.display()))]);
    let place = "python -c pass && echo ${VIRTUAL_ENV#$SLURM_TMPDIR}";
    assert!(
        w.run("jobs launch -y --num-nodes 2", place)
            .lines()
            .iter()
            .all(|line| line.starts_with("/towline-"))
    );
    w.settings("slurm: {tmpdir: '${SLURM_TMPDIR}/a b'}");
    assert!(
        w.run("jobs launch -y", "echo \"${VIRTUAL_ENV#$SLURM_TMPDIR}\"").lines()[0]
            .starts_with("/a b/towline-")
    );
    w.ok("check --deep").says("/a b");
    w.settings("slurm: {tmpdir: $NOWHERE/tmp}");
    for command in ["launch -y true", "jobs launch -y true", "check --deep"] {
        assert_ne!(w.tow(command, &[]).says("`tmpdir` names $NOWHERE").code, 0);
    }
}

fn a_noexec_disk_is_worked_round_or_named(runtime: Runtime) {
    let w = runtime.sandbox();
    let Some(_disk) = w.mount(&["-t", "tmpfs", "-o", "noexec", "none"], &w.home.join("nodes"))
    else {
        return;
    };
    w.ok("check --deep").says("programs cannot run in");
    assert_eq!(
        w.run("jobs launch -y", "python -c 'import sys; print(sys.prefix != sys.base_prefix)'")
            .lines(),
        ["True"]
    );
    let (_registry, image) = Registry::with_busybox(&w);
    let launched = w.tow(&format!("launch -y -c dev {image} true"), &[]);
    if runtime == Runtime::Apptainer {
        assert_ne!(launched.says("programs cannot run in").code, 0);
    } else {
        assert_eq!(sh(&w, "ssh dev echo inside").stdout, "inside\n");
    }
}

#[test]
fn a_first_sync_names_what_it_leaves_out_and_what_it_should_not_send() {
    let w = World::sandbox();
    for name in ["data/a", "logs/b", "src/build/c", "__pycache__/d", ".venv/pyvenv.cfg"] {
        w.write(name, "");
    }
    w.write(".gitignore", "data\nlogs/\nbuild\n__pycache__\n");
    w.ok("launch -y -c dev --workdir .")
        .says("project: data/, logs/\n")
        .says(".venv is a virtual environment");
    w.write("new", "");
    assert!(!w.ok("sync dev").stderr.contains("data/"));
    (0..20_000).for_each(|name| fs::write(w.project(&format!("data/{name}")), "").unwrap());
    w.ok("launch -y -c many --workdir data").says("has 20001 files and directories");
}
