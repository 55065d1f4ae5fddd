//! Plain sbatch from an interactive login says what a job should inherit. The manual lists every difference.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::gateway::sh;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{World, eventually, put};

on_both_runtimes!(a_container_differs_only_as_the_manual_says);

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/environment");
const PROFILES: [&str; 3] = ["installers", "hardened", "modules"];
const SITE: &str = "PropagateResourceLimits=ALL\nMpiDefault=pmix";
const REQUEST: &str = "--num-nodes 2 --cpus 4 --memory 1 --gpus H100:2";

type Seen = BTreeMap<String, String>;

/// The names and patterns in the first column of the manual's table under this heading.
fn listed(heading: &str) -> Vec<&'static str> {
    let section =
        include_str!("../../docs/reference/environment.md").split(heading).nth(1).unwrap();
    let rows =
        section.split("\n#").next().unwrap().lines().filter_map(|row| row.strip_prefix("| `"));
    rows.flat_map(|row| row.split("` |").next().unwrap().split("`, `")).collect()
}

fn matches(pattern: &str, name: &str) -> bool {
    let bare = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => name.contains(bare),
        (true, false) => name.ends_with(bare),
        (false, true) => name.starts_with(bare),
        (false, false) => name == bare,
    }
}

struct Oracle<'a> {
    w: &'a World,
    profile: &'a str,
    plain: Seen,
}

impl<'a> Oracle<'a> {
    fn new(w: &'a World, profile: &'a str) -> Self {
        fs::copy(format!("{FIXTURES}/{profile}"), w.local("home/.bashrc")).unwrap();
        fs::copy(format!("{FIXTURES}/probe"), w.local("home/probe")).unwrap();
        put(&w.local("home/.bash_profile"), "PATH=$HOME/bin:$PATH\n. ~/.bashrc\n");
        let mut this = Self { w, profile, plain: Seen::new() };
        put(&w.local("home/plain.sh"), format!("#!/bin/bash\n{}\n", this.probe("sbatch")));
        w.ssh("cd; bash -lic 'sbatch -N2 -c4 --mem=1G --gres=gpu:h100:2 plain.sh'").exits(0);
        this.plain = this.seen("sbatch", "node1");
        assert!(
            this.plain.contains_key("limit of open files")
                && this.plain.contains_key("signals Ign")
        );
        this
    }

    /// The command that records what this kind of job inherits.
    fn probe(&self, kind: &str) -> String {
        let dir = self.w.local(&format!("home/seen/{}-{kind}", self.profile));
        fs::create_dir_all(&dir).unwrap();
        format!(
            "$(command -v bash || echo sh) {} {}",
            self.w.local("home/probe").display(),
            dir.display()
        )
    }

    fn seen(&self, kind: &str, node: &str) -> Seen {
        let path = self.w.local(&format!("home/seen/{}-{kind}/{node}", self.profile));
        eventually(|| path.exists());
        let text = fs::read_to_string(path).unwrap();
        text.lines()
            .filter_map(|line| line.split_once('='))
            .map(|(k, v)| (k.into(), v.into()))
            .collect()
    }

    /// Runs the probe in each way, and returns what the launch saw on the worker.
    fn compare(&self, flags: &str, allowed: &[&str]) -> Seen {
        let w = self.w;
        // The hardened profile's TMOUT is shorter.
        let pause = if self.profile == "hardened" { "sleep 3; " } else { "" };
        w.run(
            &format!("launch -y -c dev {REQUEST} {flags}"),
            &format!("{pause}{}", self.probe("launch")),
        );
        w.run("exec dev --num-nodes 2", &self.probe("exec"));
        for host in ["dev", "dev-worker1"] {
            sh(w, &format!("ssh {host} '{}'", self.probe("ssh"))).exits(0);
        }
        w.ok("down -y dev");
        w.run(
            &format!("jobs launch -y {REQUEST} {flags}"),
            &format!("{pause}{}", self.probe("managed")),
        );
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let mut differences = BTreeSet::new();
        for kind in ["launch", "exec", "ssh", "managed"] {
            for (rank, node) in ["node1", "node2"].into_iter().enumerate() {
                let seen = self.seen(kind, node);
                for name in seen.keys().chain(self.plain.keys()) {
                    let (own, plain) = (seen.get(name), self.plain.get(name));
                    let is_hosts_path = !flags.is_empty()
                        && own.is_none_or(|own| own.starts_with('/'))
                        && plain.is_some_and(|path| path.starts_with('/'));
                    if own != plain
                        && !is_hosts_path
                        && !allowed.iter().any(|own| matches(own, name))
                    {
                        differences.insert(format!("{kind}: {name} is {own:?}, not {plain:?}"));
                    }
                }
                for name in ["NODE_RANK", "SLURM_NODEID", "SLURM_PROCID"] {
                    assert_eq!(seen[name], rank.to_string(), "{kind} {name}");
                }
                assert_eq!(seen["SLURM_MEM_PER_NODE"], "1024", "{kind}");
                assert_eq!(seen["TOW_REAL_HOME"], self.plain["HOME"]);
                // The sandbox's nodes share this computer's name, and Slurm gives a batch script the node's.
                assert_eq!(seen["HOSTNAME"], host.trim(), "{kind}");
                assert!(
                    !flags.is_empty() || seen["PATH"].contains(&self.plain["PATH"]),
                    "{kind}: {}",
                    seen["PATH"]
                );
                for gone in ["SSH_CONNECTION", "DISPLAY", "XDG_RUNTIME_DIR"] {
                    assert!(!seen.contains_key(gone), "{kind} {gone}");
                }
            }
        }
        assert!(differences.is_empty(), "{}: {differences:#?}", self.profile);
        self.seen("launch", "node2")
    }
}

/// One daemon serves all the profiles, so each launch must read the profile anew.
#[test]
fn the_host_differs_only_as_the_manual_says() {
    let w = Production::start(SITE);
    for profile in PROFILES {
        let seen = Oracle::new(&w, profile).compare("", &listed("## Differences from sbatch"));
        assert_eq!(seen["SLURM_SUBMIT_DIR"], seen["PWD"]);
        match profile {
            "installers" => assert_eq!((&*seen["umask"], &*seen["NCCL_DEBUG"]), ("0007", "WARN")),
            "hardened" => {
                assert_eq!((&*seen["limit of open files"], &*seen["run"]), ("100", "mine"));
                assert!(seen["SHELLOPTS"].contains("noclobber"));
            }
            _ => {
                assert!(seen["HOST"] == seen["HOSTNAME"] && seen.contains_key("BASH_FUNC_module%%"))
            }
        }
    }
}

fn a_container_differs_only_as_the_manual_says(runtime: Runtime) {
    let pyxis = std::env::var("TOW_TEST_PYXIS").ok().filter(|_| runtime == Runtime::Pyxis);
    let w = World::sandbox_with(&[
        ("TOW_TEST_SLURM_CONF", SITE),
        ("TOW_TEST_PYXIS", &pyxis.unwrap_or_default()),
    ]);
    runtime.prepare(&w);
    let (registry, busybox) = Registry::with_busybox(&w);
    registry.push("full:1 python");
    let with_bash = format!("--image-id docker:{}/full:1", registry.host);
    let allowed = [listed("## Differences from sbatch"), listed("### In a container")].concat();
    for profile in PROFILES {
        let oracle = Oracle::new(&w, profile);
        let seen = match profile {
            "modules" => oracle.compare(&with_bash, &[&allowed[..], &["FROM_BASH_ENV"]].concat()),
            _ => oracle.compare(&busybox, &[&allowed[..], &["signals Ign"]].concat()),
        };
        let get = |name: &str| seen.get(name).map(String::as_str);
        match profile {
            "installers" => assert_eq!((get("PYTHONPATH"), get("NVM_DIR").is_some()), (None, true)),
            "hardened" => assert_eq!((get("umask"), get("code")), (Some("0077"), Some("7"))),
            _ => assert_eq!(
                ["SSL_CERT_FILE", "SITE_DATA", "SITE_LIST", "CUDA_HOME"].map(get),
                [None, None, Some("/bin"), None]
            ),
        }
    }
}
