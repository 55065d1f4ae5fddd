//! `ssh dev` with the real OpenSSH programs, on the host and in a busybox container.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::terminal::Terminal;
use crate::world::{Ran, TOW, World, eventually, finish, free_port, put};

on_both_runtimes!(ssh_lands_in_the_container, a_daemon_ends_with_its_container);

/// OpenSSH reads the account's home, not $HOME.
const CONFIG: &str = "-F ../.ssh/config";

pub fn sh(w: &World, script: &str) -> Ran {
    let tools = ["ssh", "scp", "sftp"]
        .map(|tool| format!("{tool}() {{ command {tool} {CONFIG} \"$@\"; }}\n"));
    finish(w.command("bash").args(["-c", &(tools.concat() + script)]), "")
}

fn terminal(w: &World) -> Terminal {
    Terminal::start(w, &["ssh", "-F", "../.ssh/config", "dev"])
}

/// What holds wherever a session lands. `dev` has two nodes of two GPUs, and LR=0.1.
fn suite(w: &World) {
    let seen = sh(
        w,
        "for h in dev dev-worker1.tow; do ssh $h 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $LR $SKYPILOT_NODE_RANK'; done",
    );
    assert_eq!(
        (seen.stdout.as_str(), seen.stderr.as_str()),
        ("node1 0,1 0.1 0\nnode2 0,1 0.1 1\n", "")
    );
    let ran = sh(w, "printf 'a\\0b' | ssh dev 'cat; printf err >&2; [ -t 1 ] || exit 42'");
    assert_eq!((ran.code, ran.stdout.as_str(), ran.stderr.as_str()), (42, "a\0b", "err"));
    sh(w, "head -c 30000000 /dev/urandom >big && ssh dev cat <big | cmp - big").exits(0);
    sh(w, "head -c 1000000 big >some && ssh dev 'cat >&2' <some 2>&1 | cmp - some").exits(0);
    let endless = "exec 3< <(exec ssh -F ../.ssh/config dev yes); head -n 1 <&3; kill $!; yes | ssh dev head -n 1";
    assert_eq!(sh(w, &format!("{endless}; ssh dev echo next")).stdout, "y\ny\nnext\n");

    sh(w, "scp -q some dev:sent && ssh dev 'ln -s $PWD/sent link' && scp -q dev:link back && cmp some back").exits(0);
    sh(w, "echo 'rename sent moved\nls -l' | sftp -qb - dev && ssh dev 'cat ~/moved' | cmp - some")
        .exits(0)
        .says("1000000");

    let mut shell = terminal(w);
    shell.types("stty size; echo $TERM$((1+1))\r").shows("30 100").shows("xterm2");
    // stty sets the rows and the columns one after the other, so a size between the two may be seen.
    shell
        .types("until stty size | grep -x '40 120'; do sleep 0.1; done; echo $((1+2))x\r")
        .shows("done;");
    shell.resize(w, "40", "120");
    shell.shows("3x").types("sh -c 'echo $((2+2))go; exec sleep 600'\r").shows("4go");
    shell.types("\x03").shows("^C").types("echo status=$?\r").shows("status=130");
    shell.types("busybox vi ~/note\r").shows("note 1/1").types("ityped").shows("typed");
    shell.types("\x1b").shows("- ").types(":wq\r").shows("\x1b[?1049l");
    assert_eq!(sh(w, "ssh dev cat note").exits(0).stdout, "typed\n");
    assert_eq!(shell.types("exit 3\r").ends(), 3);

    reaches_back(w);

    // As VS Code does: a script on stdin starts a server, which a dynamic forward then reaches.
    let (socks, port) = (free_port(), free_port());
    let mut editor = w.command("ssh");
    editor.args(CONFIG.split(' ')).args(["-qT", "-D", &socks.to_string(), "dev", "sh"]);
    let mut editor = editor.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let script = format!(
        "mkdir -p ~/.vscode-server && cd ~/.vscode-server && echo served >page\n\
         busybox httpd -f -p 127.0.0.1:{port} >log 2>&1 </dev/null &\necho $!\n"
    );
    editor.stdin.as_mut().unwrap().write_all(script.as_bytes()).unwrap();
    let server = BufReader::new(editor.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let fetch = |how: &str| sh(w, &format!("curl -s {how}/page")).stdout;
    eventually(|| {
        fetch(&format!("--socks5-hostname localhost:{socks} localhost:{port}")) == "served\n"
    });

    // The laptop closes. What the session left running stays, and ends with the allocation.
    w.kill_daemon();
    assert_eq!(editor.wait().unwrap().code(), Some(255));
    let local = free_port();
    sh(w, &format!("ssh -fL {local}:localhost:{port} dev sleep 20 >/dev/null 2>&1")).exits(0);
    assert_eq!(fetch(&format!("localhost:{local}")), "served\n");
    w.ok("down -y dev");
    eventually(|| fs::read(format!("/proc/{server}/cmdline")).unwrap_or_default().is_empty());
}

/// `-A` and `-R`. The sandbox's nodes are this computer, so the test can stand in for a program there.
fn reaches_back(w: &World) {
    let script = format!(
        r#"cat >session <<'END'
ssh {CONFIG} dev 'echo ${{SSH_AUTH_SOCK:-unasked}}'
ssh {CONFIG} -A dev '[ -S "$SSH_AUTH_SOCK" ] && echo $TOW_SCRATCH/node1/door/${{SSH_AUTH_SOCK#"$TOW_DOOR/"}}; cat' <hold | {{
  exec 3>hold; read -r socket; echo "$socket" >socket
  for i in 1 2; do SSH_AUTH_SOCK=$socket ssh-add -T key.pub && echo signed; done
  stat -c %a "${{socket%/*}}"
}}
END
mkfifo hold && ssh-keygen -qt ed25519 -N '' -f key && ssh-agent sh -c 'ssh-add -q key && sh session'"#
    );
    assert_eq!(sh(w, &script).exits(0).stdout, "unasked\nsigned\nsigned\n700\n");
    let socket = fs::read_to_string(w.project("socket")).unwrap();
    eventually(|| !fs::exists(socket.trim()).unwrap());

    let (server, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), free_port());
    let own = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut socket in server.incoming().flatten() {
            let count = std::io::copy(&mut socket, &mut std::io::sink()).unwrap_or(0);
            let _ = writeln!(socket, "{count}");
        }
    });
    let mut holder = w.command("ssh");
    holder
        .args(CONFIG.split(' '))
        .arg(format!("-R{port}:127.0.0.1:{own}"))
        .args(["dev", "echo; cat"]);
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let ask = format!("busybox nc 127.0.0.1 {port}");
    assert_eq!(sh(w, &format!("ssh dev '{ask}' <some")).stdout, "1000000\n");
    if nix::unistd::geteuid().is_root() {
        assert_eq!(sh(w, &format!("echo a | setpriv --reuid=65534 {ask}")).stdout, "");
    }
    sh(w, &format!("ssh -R{port}:127.0.0.1:{own} dev true")).says("Address already in use");
    assert!(holder.wait().unwrap().success());
    eventually(|| TcpStream::connect(("127.0.0.1", port)).is_err());
}

const LAUNCH: &str = "launch -y -c dev --num-nodes 2 --gpus H100:2 --env LR=0.1";

#[test]
fn ssh_lands_on_the_host() {
    let w = World::sandbox();
    put(&w.local("home/.gitconfig"), "[user]\nname = Me");
    w.write("data", "sent\n");
    w.ok(&format!("{LAUNCH} --workdir .")).says("Enter with: ssh dev\n");
    let seen = sh(
        &w,
        "ssh dev 'git config user.name; cat $TOW_WORKDIR/data .towline/at/dev/data; echo $PWD'",
    );
    assert_eq!(seen.stdout, format!("Me\nsent\nsent\n{}\n", w.local("home").display()));
    sh(&w, &format!("rsync -a -e 'ssh {CONFIG}' data dev-worker1:copy && cmp data ../.towline/local/home/copy")).exits(0);

    let tmux = format!("tmux -S {}/tmux", w.home.display());
    let mut shell = terminal(&w);
    shell.types(&format!("{tmux} new 'echo in-$((1+1)); exec sleep 600'\r")).shows("in-2");
    w.kill_daemon();
    assert_eq!(shell.ends(), 255);
    terminal(&w).types(&format!("{tmux} attach\r")).shows("in-2");
    suite(&w);
}

fn ssh_lands_in_the_container(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    w.write("task.yaml", "setup: echo $SKYPILOT_SETUP_NODE_RANK >/installed");
    w.ok(&format!("{LAUNCH} {image} task.yaml"));
    let seen = sh(
        &w,
        "ssh dev-worker1 'id -u; pwd; tool' && scp -q dev-worker1:/installed . && cat installed",
    );
    assert_eq!(seen.stdout, "0\n/root\ntool\n1\n");
    w.ok("gather dev /installed got");
    assert_eq!(sh(&w, "cat got/hosts_{0,1}/installed").stdout, "0\n1\n");
    suite(&w);
}

/// The session host is killed, so it cannot end the daemon itself.
fn a_daemon_ends_with_its_container(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    let leave = |name: &str| {
        w.ok(&format!("launch -y -c {name} {image}"));
        let script =
            "busybox setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $! $(cat $TOW_DOOR/pid)";
        let pids = sh(&w, &format!("ssh {name} '{script}'")).exits(0).stdout;
        let (daemon, host) = pids.trim().split_once(' ').unwrap();
        (daemon.to_owned(), host.to_owned())
    };
    let runs = |pid: &str| !fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty();
    let ((daemon, host), (others, _)) = (leave("dev"), leave("other"));
    sh(&w, &format!("kill -KILL {host}")).exits(0);
    assert!(runs(&daemon));
    w.ok("down -y dev");
    eventually(|| !runs(&daemon));
    assert!(runs(&others));
}

/// All must be open at once for any to end.
pub fn forty_channels(w: &World) {
    let script = "ssh -fNM -S ../master dev >/dev/null 2>&1 && trap 'ssh -qS ../master -O exit dev' EXIT && ssh dev 'mkdir here' || exit\n\
        for i in $(seq 40); do\n\
        ssh -S ../master dev \"touch here/$i; until [ \\$(ls here | wc -l) = 40 ]; do sleep 1; done; echo $i\" &\n\
        done | sort -n | tr -d '\\n'";
    assert_eq!(sh(w, script).stdout, (1..=40).map(|i| i.to_string()).collect::<String>());
}

#[test]
fn forty_channels_are_open_at_once() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    forty_channels(&w);
}

/// The stall outlasts both srun's patience with a reader and a relay's with the daemon, which are shortened.
#[test]
fn a_reader_that_stalls_loses_no_byte() {
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", "EioTimeout=5")]);
    w.ok("api stop");
    finish(w.command(TOW).args(["api", "start"]).env("TOW_TEST_SILENCE", "25"), "").exits(0);
    w.ok("launch -y -c dev");
    let mut readers = ["seq 600000", "seq 5000000"].map(|command| {
        w.command("ssh")
            .args(CONFIG.split(' '))
            .args(["dev", command])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    });
    readers
        .iter_mut()
        .for_each(|reader| reader.stdout.as_mut().unwrap().read_exact(&mut [0; 2]).unwrap());
    assert_eq!(sh(&w, "ssh dev echo beside").stdout, "beside\n");
    std::thread::sleep(Duration::from_secs(30));
    for (reader, last) in readers.into_iter().zip([600_000, 5_000_000]) {
        let output = reader.wait_with_output().unwrap();
        let expected: String = (2..=last).map(|n| format!("{n}\n")).collect();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(0), expected.len()));
        assert!(output.stdout == expected.as_bytes());
    }
}

#[test]
fn the_users_ssh_configuration_is_kept_and_never_shadowed() {
    let w = World::sandbox();
    let own = b"# caf\xe9\r\nHost dev gpu-*\r\n  HostName mine.invalid\r\n".as_slice();
    put(&w.home.join("dotfiles/ssh"), own);
    fs::create_dir(w.home.join(".ssh")).unwrap();
    std::os::unix::fs::symlink("../dotfiles/ssh", w.home.join(".ssh/config")).unwrap();
    let kept = || fs::read(w.home.join("dotfiles/ssh")).unwrap();
    w.ok("launch -y -c gpu-1 --config slurm.ssh_config=false");
    assert_eq!(kept(), own);
    assert_eq!(
        finish(w.command(TOW).args(["shell", "gpu-1"]), "echo ${PWD##*/}").stdout,
        "sky_workdir\n"
    );

    w.ok("launch -y -c dev").says("Added `Include").says("ssh dev.tow\n");
    assert!(!w.ok("launch -y -c late").stderr.contains("Added"));
    let include = format!("Include {}/.towline/ssh_config\n", w.home.display());
    assert_eq!(kept(), [include.as_bytes(), own].concat());
    let ours = |host: &str| sh(&w, &format!("ssh -G {host}")).stdout.contains("ssh-proxy");
    assert_eq!(["dev", "gpu-1", "dev.tow", "late"].map(ours), [false, false, true, true]);
    sh(&w, "ssh dev.tow true").exits(0);

    put(&w.home.join("dotfiles/ssh"), [&kept()[..], b"Host late\n"].concat());
    sh(&w, "ssh late true").exits(255).says("late.tow");
    assert!(!ours("late"));
    w.ok("stop -y late");
    sh(&w, "ssh late.tow true").exits(255).says("tow start late");
    w.ok("down -y late");
    assert!(!ours("late.tow"));
    assert_eq!(sh(&w, "stat -c %a ../.towline/state{,/ssh.sock}").stdout, "700\n600\n");
}

#[test]
fn ports_are_forwarded_and_come_back_with_the_daemon() {
    let w = World::sandbox();
    let (port, other, local) = (free_port(), free_port(), free_port());
    w.write(
        "task.yaml",
        format!("resources: {{ports: {port}}}\nrun: busybox nc -ll -p {port} -e wc -c"),
    );
    w.ok("launch -y -d -c dev task.yaml").says(&format!("leads to port {port}"));
    let first = w.json("status")[0]["ports"][0]["local"].as_u64().unwrap() as u16;
    w.ok("status").says(&format!("http://localhost:{first}"));
    // The answer comes only once the server has seen the end of the question.
    let count = |local: u16| {
        let (mut socket, mut answer) =
            (TcpStream::connect(("127.0.0.1", local)).unwrap(), String::new());
        let _ = socket.write_all(&[7; 9_000_000]).and_then(|()| socket.shutdown(Shutdown::Write));
        socket.read_to_string(&mut answer).is_ok() && answer == "9000000\n"
    };
    eventually(|| count(first));
    w.ok(&format!("forward dev {local}:{port} {other}"));
    assert!((0..10).all(|_| count(local)));
    if nix::unistd::geteuid().is_root() {
        let ask = |user: &str| {
            sh(&w, &format!("echo a | setpriv --reuid={user} busybox nc 127.0.0.1 {local}")).stdout
        };
        assert_eq!([ask("0"), ask("65534")], ["2\n", ""]);
    }
    let steps = w.ssh("squeue -hs -o %j").stdout;
    assert!(steps.matches("tow-relay").count() < 5, "{steps}");
    w.tow(&format!("forward dev {local}:{other}"), &[]).exits(1).says("cannot listen");
    w.kill_daemon();
    w.ok(&format!("forward dev --remove {other}"));
    assert!(count(first) && count(local));
    assert_eq!(w.json("forward dev").as_array().unwrap().len(), 2);
    w.ok("down -y dev");
    eventually(|| TcpStream::connect(("127.0.0.1", local)).is_err());
}
