use std::fs;
use std::net::TcpListener;

use crate::world::{TOW, World, chmod, eventually, finish, free_port, put};

/// Describes the sandbox's sshd as the site `far`, without the lines that start with `omit`.
pub fn site(w: &World, omit: &[&str], more: &str) {
    let own = fs::read_to_string(w.local("ssh_config")).unwrap().replace("Host local", "Host far");
    let kept: Vec<_> =
        own.lines().filter(|line| !omit.iter().any(|word| line.trim().starts_with(word))).collect();
    put(&w.home.join(".slurm/config"), format!("{}\n{more}\n", kept.join("\n")));
}

pub fn at_terminal(w: &World, line: &str, typed: &str) -> crate::world::Ran {
    finish(w.command("script").args(["-qec", &format!("{TOW} {line}"), "/dev/null"]), typed)
}

#[test]
fn a_host_key_is_recorded_on_yes_and_refused_when_it_changes() {
    let w = World::sandbox();
    site(&w, &["UserKnownHostsFile", "StrictHostKeyChecking"], "HashKnownHosts yes");
    let known = w.home.join(".ssh/known_hosts");
    w.tow("check far", &[]).exits(1).says("is not known").says("in a terminal");
    at_terminal(&w, "check far", "no\n").exits(1).says("SHA256:");
    assert!(!known.exists());
    at_terminal(&w, "check far", "yes\n").exits(0);
    let strict = format!("UserKnownHostsFile={}", known.display());
    finish(
        w.command("ssh").args([
            "-F",
            "../.slurm/config",
            "-o",
            &strict,
            "-o",
            "StrictHostKeyChecking=yes",
            "far",
            "true",
        ]),
        "",
    )
    .exits(0);
    w.ok("api stop");
    w.ok("check far");

    let line = fs::read_to_string(&known).unwrap();
    let other = fs::read_to_string(w.local("run/user_key.pub")).unwrap();
    for (text, words) in [
        (format!("{} {other}", line.split(' ').next().unwrap()), "has changed"),
        (format!("{line}@revoked {line}"), "revoked"),
    ] {
        put(&known, text);
        w.ok("api stop");
        at_terminal(&w, "check far", "yes\n").exits(1).says(words);
    }
}

#[test]
fn each_command_brings_its_own_agent() {
    let w = World::sandbox();
    site(&w, &["Identit"], "");
    w.tow("check far", &[]).exits(1).says("no key").says("ssh-add");
    let script = format!("ssh-add -q {} && {TOW} check far", w.local("run/user_key").display());
    finish(w.command("ssh-agent").args(["sh", "-c", &script]), "").exits(0).says("far: enabled");
}

#[test]
fn keys_of_each_kind_log_in_and_a_stranger_does_not() {
    let w = World::sandbox();
    for kind in ["rsa", "ecdsa"] {
        finish(w.command("ssh-keygen").args(["-q", "-N", "", "-t", kind, "-f", kind]), "").exits(0);
        site(&w, &["IdentityFile"], &format!("IdentityFile ~/project/{kind}"));
        w.tow("check far", &[]).exits(1).says("no key was accepted").says("authorized_keys");
        fs::copy(w.project(&format!("{kind}.pub")), w.local("run/user_key.pub")).unwrap();
        w.ok("check far");
    }
}

#[test]
fn a_jump_host_may_be_in_the_users_own_config() {
    let w = World::sandbox();
    put(
        &w.home.join(".ssh/config"),
        fs::read_to_string(w.local("ssh_config")).unwrap().replace("Host local", "Host gate"),
    );
    site(&w, &[], "ProxyJump gate");
    w.ok("check far");
    assert_eq!(fs::read_to_string(w.local("run/sshd.log")).unwrap().matches("Accepted").count(), 2);
    site(&w, &[], "ProxyCommand ssh -F ~/.ssh/config -W '%h:%p' gate");
    w.ok("check far");
    site(&w, &[], "ProxyCommand sh -c 'echo token expired >&2'");
    w.tow("check far", &[]).exits(1).says("token expired");
}

#[test]
fn dead_sites_hold_up_no_other() {
    let w = World::sandbox();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = free_port();
    let host =
        |name, port| format!("Host {name}\nHostName 127.0.0.1\nPort {port}\nConnectTimeout 1h\n");
    site(&w, &[], &(host("hung", silent.local_addr().unwrap().port()) + &host("off", closed)));
    w.ok("gpus list")
        .says("Site far")
        .says("All sites")
        .says("hung is left out")
        .says("connection refused");
    w.ok("launch -y -c dev true").says("dev on far/gpu");
    w.tow("launch -y --infra slurm/off true", &[]).exits(1).says("port-forward");
}

#[test]
fn the_home_and_slurm_are_checked_through_a_noisy_profile() {
    let w = World::sandbox();
    put(&w.local("home/.bashrc"), "echo Welcome");
    put(
        &w.local("home/.bash_profile"),
        "PATH=~/bin:$PATH; echo Hello; read -r answer; export SINFO_PARTITION=none",
    );
    chmod(&w.local("home"), 0o775);
    w.ok("check").says("16 H100").says("chmod go-w");
    w.wrap("sinfo", "echo 'Unable to contact slurm controller' >&2; exit 1");
    w.ok("api stop");
    eventually(|| w.tow("check", &[]).stdout.contains("controller of local does not answer"));
}
