//! One suite for every way to a login node, and then what is particular to each.

use std::fs;
use std::io::{Read, Write};
use std::process::{Child, Stdio};

use crate::login::{at_terminal, site};
use crate::world::{Ran, TOW, World, chmod, eventually, finish, free_port, put};

/// Three allocations and a stalled reader take more sessions than `MaxSessions 2` allows.
fn suite(w: &World, cluster: &World, name: &str, tow: impl Fn(&str) -> Ran) {
    w.write("data", "sent\n");
    tow(&format!("check {name}")).exits(0).says("16 H100");
    for allocation in ["a", "b", "c"] {
        let ran =
            tow(&format!("launch -y -c {allocation} --infra slurm/{name} --workdir . cat data"));
        assert_eq!(ran.exits(0).lines(), ["sent"]);
    }
    let mut stalled = w
        .command(TOW)
        .args(["exec", "a", "seq", "2000000"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    stalled.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert_eq!(tow("exec b echo beside").exits(0).lines(), ["beside"]);
    assert_eq!(tow("exec a echo same").exits(0).lines(), ["same"]);
    assert!(stalled.wait_with_output().unwrap().stdout.ends_with(b" 2000000\n"));
    tow("down -y -a").exits(0);
    assert_eq!(cluster.squeue("%i"), "");
}

fn use_transport(w: &World, transport: &str) {
    w.settings(&format!("slurm: {{cluster_configs: {{far: {{transport: {transport}}}}}}}"));
}

#[test]
fn both_ssh_clients_work_with_two_sessions() {
    for transport in ["builtin", "openssh"] {
        let w =
            World::sandbox_with(&[("TOW_TEST_SSHD_CONFIG", "MaxSessions 2\nBanner /etc/issue")]);
        site(&w, &[], "");
        use_transport(&w, transport);
        assert_eq!(
            w.ok("check far -v").stdout.contains("the system's ssh"),
            transport == "openssh"
        );
        suite(&w, &w, "far", |line| w.tow(line, &[]));

        // The job ends the server's side of every connection, and its output still arrives whole.
        let cut = format!(
            "echo 1; kill $(cat /proc/$(cat {})/task/*/children); sleep 1; echo 2",
            w.home.join("sshd.pid").display()
        );
        let listener = fs::read_dir("/proc").unwrap().flatten().find(|process| {
            let line = String::from_utf8_lossy(
                &fs::read(process.path().join("cmdline")).unwrap_or_default(),
            )
            .into_owned();
            line.contains(w.local("run/sshd_config").to_str().unwrap()) && line.contains("listener")
        });
        put(&w.home.join("sshd.pid"), listener.unwrap().file_name().as_encoded_bytes());
        assert_eq!(w.run("launch -y --infra slurm/far", &cut).lines(), ["1", "2"]);
    }
}

#[test]
fn on_a_login_node_no_config_is_needed() {
    let (cluster, w) = (World::sandbox(), World::bare());
    let slurm = cluster.ssh("env").stdout;
    let slurm: Vec<_> = slurm
        .lines()
        .filter(|line| {
            ["SLURM_CONF=", "LD_PRELOAD=", "NSS_"].iter().any(|name| line.starts_with(name))
        })
        .collect();
    put(&w.home.join(".bash_profile"), format!("export {}", slurm.join(" ")));
    let conf = cluster.local("run/slurm.conf");
    let tow = |line: &str| {
        finish(
            w.command(TOW).env("SLURM_CONF", &conf).env("MY_KEY", "private").args(line.split(' ')),
            "",
        )
    };
    tow("check -v").says("this computer, with no SSH");
    tow("launch -y printenv MY_KEY").exits(100);
    suite(&w, &cluster, "here", tow);
}

/// A script stands in for kubectl: it forwards a port to the sandbox's real sshd.
#[test]
fn a_port_forward_is_started_and_restarted() {
    let w = World::sandbox();
    site(&w, &[], "");
    let kubectl = w.home.join("bin/kubectl");
    put(&kubectl, include_str!("../../fixtures/kubectl.py"));
    chmod(&kubectl, 0o755);
    let path = format!("{}/bin:/usr/bin:/bin", w.home.display());
    let tow = |line: &str| finish(w.command(TOW).env("PATH", &path).args(line.split(' ')), "");
    w.settings("slurm: {cluster_configs: {far: {kubernetes: {context: wrong}}}}");
    tow("check far").exits(1).says("context was not found");
    w.settings("slurm: {cluster_configs: {far: {kubernetes: {context: sunk, namespace: ns}}}}");
    let calls = w.home.join("kubectl.log");
    let script =
        format!("kill $(tail -n 1 {} | cut -d' ' -f1); sleep 1; echo back", calls.display());
    w.write("task.yaml", format!("run: {script}"));
    assert_eq!(tow("launch -y --infra slurm/far task.yaml").exits(0).lines(), ["back"]);
    let calls = fs::read_to_string(calls).unwrap();
    assert_eq!(
        calls
            .matches(
                "port-forward --namespace=ns --context=sunk --address=127.0.0.1 svc/slurm-login :"
            )
            .count(),
        2
    );
    w.kill_daemon();
    let last = calls.lines().last().unwrap().split(' ').next().unwrap();
    eventually(|| fs::read(format!("/proc/{last}/cmdline")).unwrap_or_default().is_empty());
}

#[test]
fn a_users_own_master_is_used() {
    let w = World::sandbox();
    site(&w, &[], &format!("ControlPath {}/master", w.home.display()));
    let ssh = |words: &str| {
        finish(
            w.command("sh")
                .args(["-c", &format!("ssh -F ~/.slurm/config {words} far >/dev/null 2>&1")]),
            "",
        )
        .exits(0)
    };
    ssh("-fNM");
    put(&w.local("run/user_key.pub"), "");
    let checked = w.tow("check far -v", &[]);
    ssh("-O exit");
    checked.exits(0).says("for ControlPath");
}

#[test]
fn any_login_shell_may_put_slurm_on_the_path() {
    let shells = [
        ("tcsh", ".login", "setenv PATH /usr/bin"),
        ("zsh", ".zprofile", "PATH=/usr/bin"),
        ("fish", ".config/fish/config.fish", "set -x PATH /usr/bin"),
    ];
    for (shell, profile, line) in shells {
        let force =
            format!("ForceCommand env SHELL=/usr/bin/{shell} {shell} -c \"$SSH_ORIGINAL_COMMAND\"");
        let w = World::sandbox_with(&[("TOW_TEST_SSHD_CONFIG", &force)]);
        w.ssh("mkdir ~/some; ln -s /usr/bin/* ~/some; cd ~/some; rm sbatch sinfo squeue srun scontrol scancel").exits(0);
        put(&w.local("home/.bash_profile"), "PATH=~/some");
        put(&w.local("home").join(profile), format!("echo Welcome\n{line}\n"));
        assert_eq!(w.ok("launch -y echo ran").lines(), ["ran"], "{shell}");
    }
}

/// A second real sshd for the sandbox, which wants the key and then a code from PAM.
struct TwoFactor(Child);

impl TwoFactor {
    fn start(w: &World, method: &str) -> Self {
        let library = |name: &str| {
            glob::glob(&format!("/usr/lib/*/{name}"))
                .unwrap()
                .flatten()
                .next()
                .unwrap()
                .display()
                .to_string()
        };
        let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name;
        put(&w.home.join("codes"), format!("{user}:314159:sshd\n"));
        let stack = format!(
            "auth required {} passdb={}/codes\naccount required pam_permit.so\nsession required pam_permit.so\n",
            library("pam_wrapper/pam_matrix.so"),
            w.home.display()
        );
        put(&w.home.join("pam/sshd"), stack + "auth optional pam_permit.so\n");
        let port = free_port();
        let own = fs::read_to_string(w.local("run/sshd_config")).unwrap();
        let rest: Vec<_> = own.lines().filter(|line| !line.starts_with("ListenAddress")).collect();
        let first = format!(
            "UsePAM yes\nPermitRootLogin yes\nKbdInteractiveAuthentication yes\nPasswordAuthentication yes\nAuthenticationMethods publickey,{method}\nMaxSessions 2"
        );
        put(
            &w.home.join("sshd_config"),
            format!("ListenAddress 127.0.0.1:{port}\n{first}\n{}\n", rest.join("\n")),
        );
        let mut sshd = std::process::Command::new("/usr/sbin/sshd");
        sshd.args(["-D", "-E"]).arg(w.home.join("2fa.log")).current_dir(&w.home).env_clear();
        sshd.args(["-f".as_ref(), w.home.join("sshd_config").as_os_str()]).stderr(Stdio::null());
        sshd.env("LD_PRELOAD", library("libpam_wrapper.so"))
            .env("PAM_WRAPPER", "1")
            .env("PAM_WRAPPER_SERVICE_DIR", w.home.join("pam"));
        let server = Self(sshd.spawn().unwrap());
        eventually(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        site(w, &["Port", "Strict"], &format!("Port {port}\nStrictHostKeyChecking accept-new"));
        server
    }
}

impl Drop for TwoFactor {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Types `answer` once `prompt` shows, since a hidden prompt discards what was typed before it.
fn answer(w: &World, line: &str, prompt: &str, answer: &str) -> Option<i32> {
    let mut child = w
        .command("script")
        .args(["-qec", &format!("{TOW} {line}"), "/dev/null"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(prompt.as_bytes()) {
        child
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut byte)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&seen)));
        seen.push(byte[0]);
    }
    let mut input = child.stdin.take().unwrap();
    writeln!(input, "{answer}").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(!String::from_utf8_lossy(&output.stdout).contains(answer), "the answer was echoed");
    output.status.code()
}

#[test]
fn a_second_factor_is_asked_once() {
    for transport in ["builtin", "openssh"] {
        let w = World::sandbox();
        let _server = TwoFactor::start(&w, "keyboard-interactive");
        use_transport(&w, transport);
        let log = || fs::read_to_string(w.home.join("2fa.log")).unwrap();
        let count = |words| log().matches(words).count();
        w.tow("check far", &[]).exits(1).says("login needed");
        assert_eq!(answer(&w, "check far", "Password: ", "271828"), Some(1));
        let code = answer(&w, "check far", "Password: ", "314159");
        assert_eq!(code, Some(0), "{transport}: {}", log());
        suite(&w, &w, "far", |line| w.tow(line, &[]));
        w.ok("launch -y -c dev --infra slurm/far");
        crate::gateway::forty_channels(&w);
        w.run("ssh far", "squeue").says("dev-");
        crate::inside::uses_a_terminal(&w, &["ssh", "far"], "");
        // This sshd is not the sandbox's, so only the job's end stops the sruns that it started.
        w.ok("down -y dev");
        assert_eq!(
            (count("Accepted keyboard-interactive"), count("PAM: Authentication failure")),
            (1, 1),
            "{transport}"
        );
    }
}

#[test]
fn encrypted_keys_and_certificates_log_in() {
    let w = World::sandbox();
    let sh = |script: &str| finish(w.command("sh").args(["-ec", script]), "").exits(0);
    let authorized = w.local("run/user_key.pub");
    sh(
        "ssh-keygen -qt ed25519 -N open-sesame -f key; ssh-keygen -qt ed25519 -N '' -f ca; ssh-keygen -qs ca -I me -n \"$(id -un)\" key.pub",
    );
    put(
        &authorized,
        format!("cert-authority {}", fs::read_to_string(w.project("ca.pub")).unwrap()),
    );
    site(&w, &["IdentityFile"], "IdentityFile ~/project/key");
    w.tow("check far", &[]).exits(1).says("login needed").says("passphrase");
    assert_eq!(answer(&w, "check far", "/key: ", "open-sesame"), Some(0));
}

#[test]
fn init_adds_a_site_and_keeps_the_rest() {
    let w = World::sandbox();
    put(
        &w.home.join(".ssh/config"),
        fs::read_to_string(w.local("ssh_config")).unwrap().replace("Host local", "Host mine"),
    );
    let rest = "HostName 127.0.0.1\nUser nobody\n# mine\nHost *\n  User wrong\n";
    put(&w.home.join(".slurm/config"), rest);
    let closed = free_port();
    w.ok("init far --from-ssh mine").says("far: enabled");
    w.tow("init far --host 127.0.0.1", &[]).exits(1).says("already has");
    at_terminal(&w, "init", "mine\n").exits(0);
    w.tow("init off --host 127.0.0.1 --user me --port", &[&closed.to_string()])
        .exits(1)
        .says("Added off")
        .says("connection refused");
    assert!(fs::read_to_string(w.home.join(".slurm/config")).unwrap().ends_with(rest));
}

#[test]
fn a_refused_login_is_not_tried_again_unasked() {
    let w = World::sandbox();
    w.ok("launch -y -c dev");
    let authorized = w.local("run/user_key.pub");
    let key = fs::read(&authorized).unwrap();
    put(&authorized, "");
    w.ok("api stop");
    let refusals = || {
        fs::read_to_string(w.local("run/sshd.log")).unwrap().matches("authenticating user").count()
    };
    for _ in 0..10 {
        w.ok("status").says("showing what was last known");
    }
    eventually(|| refusals() > 0);
    assert_eq!(refusals(), 1);
    put(&authorized, key);
    w.ok("exec dev true");
}

#[test]
fn a_password_is_relayed() {
    let w = World::sandbox();
    let _server = TwoFactor::start(&w, "password");

    assert_eq!(answer(&w, "check far", "@far: ", "314159"), Some(0));
    assert!(fs::read_to_string(w.home.join("2fa.log")).unwrap().contains("Accepted password"));
}

#[test]
fn a_jump_host_with_its_own_master_goes_through_the_systems_ssh() {
    let w = World::sandbox();
    let gate =
        fs::read_to_string(w.local("ssh_config")).unwrap().replace("Host local", "Host gate");
    put(
        &w.home.join(".ssh/config"),
        format!("{gate}ControlMaster auto\nControlPath {}/gate\n", w.home.display()),
    );
    site(&w, &[], "ProxyJump gate");
    w.ok("check far -v").says("the system's ssh");
    suite(&w, &w, "far", |line| w.tow(line, &[]));
}

#[test]
fn a_host_certificate_is_trusted_through_its_authority() {
    let keys = World::bare();
    let script = "for k in ca host; do ssh-keygen -qt ed25519 -N '' -f $k; done; ssh-keygen -qs ca -h -I h -n 127.0.0.1 host.pub";
    finish(keys.command("sh").args(["-ec", script]), "").exits(0);
    let config =
        format!("HostKey {0}\nHostCertificate {0}-cert.pub", keys.project("host").display());
    let w = World::sandbox_with(&[("TOW_TEST_SSHD_CONFIG", &config)]);
    let authority = fs::read_to_string(keys.project("ca.pub")).unwrap();
    put(&w.local("run/known_hosts"), format!("@cert-authority * {authority}"));
    site(&w, &[], "HostKeyAlias other");
    w.tow("check far", &[]).exits(1).says("is not known");
    w.ok("check local");
}
