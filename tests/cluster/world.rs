//! A user's computer, with or without a sandbox, that nothing outside the test can affect.

use std::cell::Cell;
use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

pub const TOW: &str = env!("CARGO_BIN_EXE_tow");

/// A flag with which a job stays in the queue until `World::release_all`.
pub const HELD: &str = "--config slurm.sbatch_options.hold=true";

/// OpenSSH's default key exchange costs more CPU than most of what the tests run through it.
const QUICK_KEYS: &str = "-oKexAlgorithms=curve25519-sha256";

pub struct World {
    pub home: PathBuf,
    _scratch: tempfile::TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.stderr.contains(words) || self.stdout.contains(words),
            "no {words:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// A job's output without the labels.
    pub fn lines(&self) -> Vec<&str> {
        self.stdout
            .lines()
            .map(|line| line.split_once(") ").map_or(line, |(_, rest)| rest))
            .collect()
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines = self.lines();
        lines.sort_unstable();
        lines
    }
}

pub fn finish(command: &mut Command, input: &str) -> Ran {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    eventually_empty(|| if holds() { "" } else { "the condition never held" }.into());
}

/// Waits until `look` finds nothing, and otherwise shows what it found last.
#[track_caller]
pub fn eventually_empty(mut look: impl FnMut() -> String) {
    let began = Instant::now();
    while let found = look()
        && !found.is_empty()
    {
        // Slurm itself takes over a minute to clear a step whose creation timed out.
        assert!(began.elapsed() < Duration::from_secs(150), "{found}");
        // Most looks start a program or log in, which takes the processor from the other tests.
        let pause = began.elapsed() / 5;
        std::thread::sleep(pause.clamp(Duration::from_millis(50), Duration::from_millis(500)));
    }
}

/// A port for a server that starts later. The kernel gives those from 32768 to whoever asks in the
/// meantime, and sandboxes take those below 20000.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || (std::process::id() * 100 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 2000;
    std::iter::repeat_with(|| 20_000 + next() as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

pub fn put(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

pub fn only_entry(dir: &Path) -> PathBuf {
    fs::read_dir(dir).unwrap().next().unwrap().unwrap().path()
}

pub fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

impl World {
    pub fn bare() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(remember_panics);
        let scratch = tempfile::tempdir_in("/tmp").unwrap();
        fs::create_dir(scratch.path().join("project")).unwrap();
        Self { home: scratch.path().into(), _scratch: scratch }
    }

    pub fn sandbox() -> Self {
        Self::sandbox_with(&[])
    }

    pub fn sandbox_with(variables: &[(&str, &str)]) -> Self {
        let world = Self::bare();
        finish(world.command(TOW).args(["local", "up"]).envs(variables.iter().copied()), "")
            .exits(0)
            .says("simulated");
        world
    }

    /// No program may outlast a test for long, whatever goes wrong.
    pub fn command(&self, program: &str) -> Command {
        self.command_within(150, program)
    }

    pub fn command_within(&self, seconds: u32, program: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", &seconds.to_string(), program]).current_dir(self.project(""));
        command.env_clear().env("HOME", &self.home).env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command
    }

    /// Runs tow with the words of `line`, and then `more` as they are.
    pub fn tow(&self, line: &str, more: &[&str]) -> Ran {
        finish(self.command(TOW).args(line.split_whitespace()).args(more), "")
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Ran {
        self.tow(line, &[]).exits(0)
    }

    #[track_caller]
    pub fn run(&self, line: &str, script: &str) -> Ran {
        self.tow(line, &[script]).exits(0)
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.tow(line, &["-o", "json"]).exits(0).stdout).unwrap()
    }

    /// The lines with which a running daemon answers a `/v1` route.
    pub fn v1(&self, route: &str, mut request: Value) -> Vec<Value> {
        let socket = self.json("api info")["socket"].as_str().unwrap().to_string();
        request["origin"] = json!({"cwd": self.project(""), "env": {"HOME": self.home}});
        let url = format!("http://towline/v1/{route}");
        let curl = ["-sS", "--unix-socket", &socket, "--data-binary", "@-", &url];
        let answer = finish(self.command("curl").args(curl), &request.to_string()).exits(0);
        answer.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A computer that knows this sandbox as the site `far`, and nothing of its work.
    pub fn second_computer(&self) -> Self {
        let (other, entry) = (Self::bare(), fs::read_to_string(self.local("ssh_config")).unwrap());
        put(&other.home.join(".slurm/config"), entry.replace("Host local", "Host far"));
        other
    }

    /// The states of an allocation's jobs, oldest first.
    pub fn states(&self, name: &str) -> Vec<String> {
        let queue = self.json(&format!("queue {name}"));
        queue[name]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|job| job["status"].as_str().unwrap().into())
            .collect()
    }

    pub fn workdir(&self, name: &str) -> PathBuf {
        self.json(&format!("status {name}"))[0]["workdir"].as_str().unwrap().into()
    }

    pub fn project(&self, name: &str) -> PathBuf {
        self.home.join("project").join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        put(&self.project(name), contents);
    }

    pub fn settings(&self, yaml: &str) {
        put(&self.home.join(".towline/config.yaml"), yaml);
    }

    /// A path in the sandbox's own directory.
    pub fn local(&self, name: &str) -> PathBuf {
        self.home.join(".towline/local").join(name)
    }

    /// Runs a script on the sandbox's login node, with OpenSSH and no Towline.
    pub fn ssh(&self, script: &str) -> Ran {
        finish(
            self.command("ssh")
                .arg("-F")
                .arg(self.local("ssh_config"))
                .args([QUICK_KEYS, "local", "sh"]),
            script,
        )
    }

    #[track_caller]
    pub fn squeue(&self, format: &str) -> String {
        self.ssh(&format!("squeue --noheader --format='{format}'")).exits(0).stdout.trim().into()
    }

    pub fn release_all(&self) {
        self.ssh("scontrol release $(squeue -ho %A)").exits(0);
    }

    /// Puts a script before the real program on the login node, to inject a fault or to stand in
    /// for a tool that would need the internet.
    pub fn wrap(&self, program: &str, script: &str) {
        let path = self.local("home/bin").join(program);
        put(&path, format!("#!/bin/bash\nreal=/usr/bin/{program}\n{script}\n"));
        chmod(&path, 0o755);
    }

    /// Mounts something for as long as the result is held. `None`, with a word, if we may not.
    pub fn mount(&self, arguments: &[&str], at: &Path) -> Option<Mounted> {
        fs::create_dir_all(at).unwrap();
        let ran = finish(self.command("mount").args(arguments).arg(at), "");
        if ran.code != 0 {
            let _ =
                writeln!(std::io::stderr(), "skipping what needs a mount: {}", ran.stderr.trim());
        }
        (ran.code == 0).then(|| Mounted(at.into()))
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.home.join(".towline/state/state.db")).unwrap()
    }

    pub fn daemon_peak_kib(&self) -> usize {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.json("api info")["pid"])).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn kill_daemon(&self) {
        let pid = self.json("api info")["pid"].as_i64().unwrap();
        kill(Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();
        eventually(|| self.tow("api info", &[]).code == 1);
    }
}

pub struct Mounted(pub PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        finish(Command::new("umount").arg("--lazy").arg(&self.0), "");
    }
}

thread_local!(static LAST_PANIC: Cell<String> = const { Cell::new(String::new()) });

fn remember_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        LAST_PANIC.set(panic.to_string().chars().take(2000).collect());
        usual(panic);
    }));
}

impl Drop for World {
    fn drop(&mut self) {
        // A failure on another machine leaves nothing else to go by.
        if std::thread::panicking() {
            let daemon = self.home.join(".towline/state/daemon.log");
            println!("{}", finish(self.command("tail").arg("-8").arg(daemon), "").stdout);
            let logs = "${SLURM_CONF%/*}/{node*,slurmctld}.log $(find ~/.towline -name events -o -name slurm.log)";
            let script = format!("squeue; squeue -s; sinfo -R; bash -c 'tail -n 8 {logs}'");
            println!("{}", self.ssh(&script).stdout);
            // The cause and a summary come last, since a long report may be cut from its start.
            let slurm =
                self.ssh("echo $(squeue -ho %i=%T,%M; squeue -hso %i=%j,%M; sinfo -hRo %N=%E)");
            println!("{}\nSlurm had: {}", LAST_PANIC.take(), slurm.stdout);
        }
        self.tow("local down", &[]);
        self.tow("api stop", &[]);
    }
}
