use std::fs;

use crate::login::site;
use crate::world::{TOW, World, chmod, finish, free_port, put};

#[test]
fn modes_are_mended_only_on_a_yes() {
    let w = World::sandbox();
    let keys = w.local("home/.ssh/authorized_keys");
    put(&keys, "");
    chmod(&keys, 0o666);
    finish(w.command(TOW).args(["check", "--fix"]), "n\n")
        .exits(0)
        .says("To mend on local")
        .says("mode 666");
    assert!(!w.ok("check --fix -y").stdout.contains("warning"));
    assert_eq!(w.ssh("stat -c %a ~/.ssh/authorized_keys").stdout, "644\n");
}

/// Wrappers stand in for accounting, an old Slurm, an old enroot and its Pyxis.
#[test]
fn each_fault_of_a_site_gets_its_own_finding() {
    let unused = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = unused.local_addr().unwrap().port();
    let conf = &format!(
        "NodeName=tiny NodeAddr=127.0.0.1 Port={port} State=CLOUD RealMemory=512\nPartitionName=small Nodes=tiny\nPrivateData=cloud"
    );
    let w = World::sandbox_with(&[("TOW_TEST_SLURM_CONF", conf)]);
    site(&w, &[], "");
    w.wrap("sbatch", "[[ $* == *--account=* ]] || { echo 'Invalid account or account/partition combination specified' >&2; exit 1; }");
    w.wrap("sinfo", "[[ $1 == --version ]] && echo slurm 21.08.5 || exec $real \"$@\"");
    w.wrap("srun", "echo --container-image");
    w.wrap("enroot", "echo 3.5.0");
    w.ok("check far")
        .says("--account")
        .says("older than 22.05")
        .says("enroot 3.5.0")
        .says("tiny: only 512 MiB")
        .says("the account's home is");
    w.settings("slurm: {account: lab, cluster_configs: {fra: {}}}");
    w.ssh("scontrol update partition=small state=drain").exits(0);
    w.ok("check far -v")
        .says("Slurm would take a job")
        .says("partition small is DRAIN")
        .says("did you mean `far`");

    w.settings("slurm: {workdir: /proc/nowhere}");
    w.tow("check far", &[]).exits(1).says("cannot write to /proc/nowhere");
    w.settings("");
    w.wrap("sinfo", "exit 127");
    let report = w.tow("check far -o json", &[]).exits(1);
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&report.stdout).unwrap()[0]["findings"][1]["check"],
        "slurm"
    );
}

#[test]
fn a_login_node_that_hangs_is_named() {
    let w = World::bare();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    put(
        &w.home.join(".slurm/config"),
        format!(
            "Host a\nHostName 127.0.0.1\nPort {}\nConnectTimeout 1",
            silent.local_addr().unwrap().port()
        ),
    );
    w.tow("check", &[]).exits(1).says("accepts the connection and then says nothing");
    w.settings("slurm: {transport: openssh}");
    w.tow("check", &[]).exits(1).says("ssh cannot reach a");
}

#[test]
fn a_deep_check_runs_a_job_and_leaves_nothing() {
    let w = World::sandbox();
    w.ok("check --deep").says("ran a job, and shares").says("Slurm gave device 0,");
    w.tow("check --deep --image-id docker:ubuntu", &[]).exits(1).says("docker:ubuntu did not run");
    // The wrapper hides the file, as a directory that is not shared would.
    w.wrap("srun", "rm -f ~/.towline-check-*; exec $real \"$@\"");
    w.ok("api stop");
    w.tow("check --deep", &[]).exits(1).says("does not see");
    assert!(
        fs::read_dir(w.local("home"))
            .unwrap()
            .flatten()
            .all(|file| !file.file_name().to_string_lossy().contains("check"))
    );
}

#[test]
fn both_ssh_clients_name_the_same_causes() {
    let w = World::sandbox();
    let read = |name: &str| fs::read_to_string(w.local("run").join(name)).unwrap();
    let (known, right) = (read("known_hosts"), read("host_key.pub"));
    let host = known.split(' ').next().unwrap();
    let keys = "for n in 1 2 3 4 5 6 7 8; do ssh-keygen -qt ed25519 -N '' -f k$n; done; ssh-keygen -qt ed25519 -N secret -f locked";
    finish(w.command("sh").args(["-c", keys]), "").exits(0);
    put(
        &w.local("run/user_key.pub"),
        read("user_key.pub") + &fs::read_to_string(w.project("locked.pub")).unwrap(),
    );
    let key = |name: &str| format!("IdentityFile {}\n", w.project(name).display());
    let many: String = (1..=8).map(|n| key(&format!("k{n}"))).collect();
    let closed = free_port();
    for transport in ["builtin", "openssh"] {
        w.settings(&format!("slurm: {{transport: {transport}}}"));
        for (hosts, omit, more, words) in [
            (String::new(), "#", String::new(), "is not known"),
            (
                format!("{host} {}", fs::read_to_string(w.project("k1.pub")).unwrap()),
                "#",
                String::new(),
                "has changed",
            ),
            (format!("{known}@revoked {known}"), "#", String::new(), "is revoked"),
            (known.clone(), "IdentityFile", key("k1"), "kubectl exec"),
            (known.clone(), "IdentityFile", key("locked"), "login needed"),
            (known.clone(), "IdentityFile", many.clone(), "IdentitiesOnly yes"),
            (known.clone(), "Port", format!("Port {closed}"), "port-forward"),
            (format!("127.0.0.1 {right}"), "#", String::new(), "far: enabled"),
        ] {
            put(&w.local("run/known_hosts"), hosts);
            site(&w, &[omit], &more);
            w.tow("check far", &[]).exits(i32::from(words != "far: enabled")).says(words);
        }
    }
}
