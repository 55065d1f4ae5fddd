//! The parent of all that the sandbox runs. It adopts orphans, so it can always end every one.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::files::Ports;
use super::{Sandbox, nodes, programs, wait_for};
use crate::base::error::{Context, Error, Result};
use crate::base::paths;

pub fn run(sandbox: &Sandbox, ready: impl FnOnce()) -> Result<()> {
    let mut lock = paths::open_private(&sandbox.lock)?;
    lock.lock().context("cannot lock the sandbox")?;
    lock.set_len(0)
        .and_then(|()| writeln!(lock, "{}", std::process::id()))
        .context("cannot record the sandbox's process")?;
    nix::sys::prctl::set_child_subreaper(true).context("cannot adopt the sandbox's processes")?;

    let started = start(sandbox);
    if started.is_ok() {
        // Blocked only now, because children inherit the mask.
        let signals =
            SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD]);
        let _ = signals.thread_block();
        ready();
        while signals.wait() == Ok(Signal::SIGCHLD) {
            reap();
        }
    }
    let _ = fs::remove_file(&sandbox.sites_file);
    let all_gone = || {
        let left = descendants();
        for pid in &left {
            let _ = kill(*pid, Signal::SIGKILL);
        }
        reap();
        Ok(left.is_empty())
    };
    started.and(wait_for(all_gone, "some of the sandbox's processes would not end"))
}

fn start(sandbox: &Sandbox) -> Result<()> {
    let _ = fs::remove_dir_all(&sandbox.run);
    let run = paths::private_directory(sandbox.run.clone())?;
    let at = |name: &str| run.join(name).display().to_string();
    let variables = sandbox.variables()?;
    #[expect(clippy::disallowed_methods, reason = "the sandbox starts its processes here")]
    let command = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(programs::find(program).unwrap_or(program.into()));
        command
            .args(arguments)
            .env_clear()
            .envs(variables.clone())
            .current_dir(&run)
            .stdin(Stdio::null());
        command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        command
    };
    let daemon = |name: &str, program: &str, arguments: &[&str]| -> Result<(String, Child)> {
        let log = || paths::open_private(&run.join(format!("{name}.log")));
        let child = command(program, arguments).stdout(log()?).stderr(log()?).spawn();
        Ok((name.into(), child.context(format_args!("cannot start {program}"))?))
    };
    let all_alive = |daemons: &mut Vec<(String, Child)>| {
        let Some((name, _)) = daemons
            .iter_mut()
            .find_map(|(name, child)| Some((name.clone(), child.try_wait().ok()??)))
        else {
            return Ok(());
        };
        let log = fs::read_to_string(at(&format!("{name}.log"))).unwrap_or_default();
        let last: Vec<_> = log.lines().rev().take(5).collect();
        Err(Error::new(format!("the sandbox's {name} stopped"))
            .details(last.into_iter().rev())
            .hint(format!("its logs are in {}", run.display())))
    };

    let ports = Ports::choose()?;
    let version = command("slurmd", &["-V"]).output().context("cannot run slurmd")?.stdout;
    sandbox.write_slurm(&ports, &String::from_utf8_lossy(&version))?;
    for key in ["host_key", "user_key"] {
        command("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key])
            .status()
            .context("cannot make a key")?;
    }
    sandbox.write_sshd(&ports)?;
    if nix::unistd::geteuid().is_root() {
        fs::create_dir_all("/run/sshd").context("cannot make sshd's empty directory")?;
    }
    let files = [
        ("key-file", "munge.key"),
        ("socket", "munge.sock"),
        ("pid-file", "munged.pid"),
        ("seed-file", "munge.seed"),
    ];
    let munge = files.map(|(option, name)| format!("--{option}={}", at(name)));
    // The nodes share one munged, which would call a step's credential replayed on the second node. After such
    // a complaint, two steps at once can crash slurmd 22.05. `--benchmark` turns that check off.
    let munge: Vec<&str> = ["--foreground", "--force", "--benchmark"]
        .into_iter()
        .chain(munge.iter().map(String::as_str))
        .collect();
    // From OpenSSH 9.8, a few failed logins would lock the user out of their own sandbox.
    let config = at("sshd_config");
    let mut sshd = vec!["-D", "-e", "-f", &config, "-oPerSourcePenalties=no"];
    if !command("sshd", &sshd).arg("-t").output().is_ok_and(|trial| trial.status.success()) {
        sshd.pop();
    }
    let mut daemons = vec![daemon("munged", "munged", &munge)?, daemon("sshd", "sshd", &sshd)?];
    wait_for(
        || all_alive(&mut daemons).map(|()| run.join("munge.sock").exists()),
        "munged did not start",
    )?;

    let states = || {
        command("sinfo", &["--noheader", "--Node", "--format=%N %t"])
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default()
    };
    let listens = |port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok();
    daemons.push(daemon("slurmctld", "slurmctld", &["-D"])?);
    // A client that finds no controller sleeps for a second before it tries again.
    wait_for(
        || all_alive(&mut daemons).map(|()| listens(ports.controller)),
        "slurmctld did not start",
    )?;
    for node in nodes() {
        daemons.push(daemon(&node, "slurmd", &["-D", "-N", &node])?);
    }
    let idle = || {
        let states = String::from_utf8_lossy(&states()).into_owned();
        nodes().iter().all(|node| states.lines().any(|line| line == format!("{node} idle")))
    };
    wait_for(
        || all_alive(&mut daemons).map(|()| idle() && listens(ports.ssh)),
        &format!("the nodes did not come up; see {}", run.display()),
    )?;
    sandbox.write_site(&ports)
}

fn reap() {
    while matches!(waitpid(None, Some(WaitPidFlag::WNOHANG)), Ok(status) if status != WaitStatus::StillAlive)
    {
    }
}

fn descendants() -> Vec<Pid> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let family = || {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read(entry.path().join("stat")).ok()?;
            Some((
                String::from_utf8_lossy(&stat)
                    .rsplit_once(") ")?
                    .1
                    .split(' ')
                    .nth(1)?
                    .parse()
                    .ok()?,
                pid,
            ))
        };
        if let Some((parent, pid)) = family() {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut parents) = (Vec::new(), vec![Pid::this().as_raw()]);
    while let Some(parent) = parents.pop() {
        let own = children.remove(&parent).unwrap_or_default();
        found.extend(own.iter().copied().map(Pid::from_raw));
        parents.extend(own);
    }
    found
}
