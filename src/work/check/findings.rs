//! Judges what was seen on a site. No I/O.

use crate::api::Finding;
use crate::base::error::Error;
use crate::base::shell::quote;
use crate::base::text;
use crate::model::catalog;
use crate::model::plan::SiteFacts;
use crate::model::settings::{Runtime, Settings};

/// The first version of Slurm whose `--overlap` shares GPUs and memory.
const OLDEST_SLURM: (u32, u32) = (22, 5);
/// File systems that belong to one host, as `stat -f` names them.
const LOCAL_FILE_SYSTEMS: [&str; 7] =
    ["ext2/ext3", "xfs", "btrfs", "zfs", "tmpfs", "overlayfs", "f2fs"];
const OLDEST_ENROOT: [u32; 3] = [4, 0, 1];
const TINY_MIB: u64 = 2048;
const LOW_SPACE_BYTES: u64 = 1 << 30;

/// The output of `probe.sh`.
pub struct Probe(pub String);

impl Probe {
    fn all<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '))
    }

    pub fn get<'a>(&'a self, key: &'a str) -> &'a str {
        self.all(key).next().unwrap_or_default()
    }

    pub fn slurm_version(&self) -> String {
        format!("Slurm {}", self.get("slurm").split(' ').nth(1).unwrap_or("of unknown version"))
    }

    pub fn tools(&self) -> Vec<Finding> {
        let missing = text::list(self.all("missing"));
        if !missing.is_empty() {
            let error = Error::new(format!("not found on the login node: {missing}"))
                .hint("put them on PATH in your profile there");
            return vec![Finding::error("slurm", error)];
        }
        let version = self.slurm_version();
        vec![match crate::model::slurm::version(&version) {
            Some(own) if own < OLDEST_SLURM => Finding::warning(
                "slurm",
                format!(
                    "{version} is older than 22.05, so jobs may not share an allocation's GPUs"
                ),
                "ask the admins about an upgrade",
            ),
            _ => Finding::ok("slurm", format!("{version}; its controller answers")),
        }]
    }

    /// sshd refuses keys when these are wrong, so a login that works today may not tomorrow.
    pub fn home(&self) -> Vec<Finding> {
        let (user, home) = (self.get("user"), self.get("home"));
        let mut found = Vec::new();
        let mut seen_home = false;
        for line in self.all("mode") {
            let [owner, mode, path] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { continue };
            seen_home |= path == home;
            if owner != user && (owner != "root" || path == home) {
                let fix = format!("an admin runs: chown {} {}", quote(user), quote(path));
                found.push(Finding::warning(
                    "home",
                    format!("{path} belongs to {owner}, not {user}"),
                    fix,
                ));
            }
            let bits = u32::from_str_radix(mode, 8).unwrap_or(0o700);
            if path == home && owner == user && bits & 0o700 != 0o700 {
                let command = format!("chmod u+rwx {}", quote(path));
                let finding = Finding::warning(
                    "home",
                    format!("{path} has mode {mode}, so you cannot write to it"),
                    format!("on the login node: {command}"),
                );
                found.push(Finding { command: Some(command), ..finding });
            }
            if bits & 0o022 != 0 {
                let message = format!(
                    "others can write to {path} (mode {mode}), for which sshd may refuse your key"
                );
                let command = format!("chmod go-w {}", quote(path));
                let finding =
                    Finding::warning("home", message, format!("on the login node: {command}"));
                found.push(Finding { command: (owner == user).then_some(command), ..finding });
            }
        }
        if let Some(moved) = self.all("moved").next() {
            let message = format!(
                "$HOME is {moved}, but the account's home is {home}, where sshd looks for keys"
            );
            found.push(Finding::warning(
                "home",
                message,
                "stop setting HOME in your profile; the setting `workdir` moves Towline's files",
            ));
        }
        if self.get("profile") == "plain" {
            found.push(Finding::warning(
                "home",
                "an interactive login does not finish within 15 s without a terminal, so jobs get only what your profile sets for scripts",
                "in your start-up files, put `[ -t 0 ] &&` before what waits or exits, such as tmux",
            ));
        }
        if !seen_home {
            let error = Error::new(format!("the home directory {home} does not exist"));
            found.push(Finding::error(
                "home",
                error.hint(format!(
                    "an admin runs: install -d -o {} -m 700 {}",
                    quote(user),
                    quote(home)
                )),
            ));
        }
        if found.is_empty() {
            found.push(Finding::ok("home", format!("{home}, with the right owner and modes")));
        }
        found
    }

    pub fn enroot(&self) -> Option<Finding> {
        let version = Some(self.get("enroot")).filter(|version| !version.is_empty())?;
        let numbers: Vec<u32> = version.split('.').filter_map(|part| part.parse().ok()).collect();
        Some(match numbers[..] < OLDEST_ENROOT[..] {
            true => Finding::warning(
                "containers",
                format!(
                    "enroot {version} is older than 4.0.1, so jobs may not find their container"
                ),
                "ask the admins to upgrade it; on SUNK, that takes version 7",
            ),
            false => Finding::ok("containers", format!("enroot {version}")),
        })
    }

    pub fn containers(&self, runtime: Option<Runtime>) -> Vec<Finding> {
        let found = match (runtime, self.get("apptainer")) {
            (Some(Runtime::Pyxis), _) => "Pyxis",
            (Some(Runtime::Apptainer), "") => "Apptainer, which the login node does not have",
            (Some(Runtime::Apptainer), version) => version,
            (None, _) => "no Pyxis or Apptainer, so tasks with an image cannot run here",
        };
        let enroot = self.enroot().filter(|_| runtime == Some(Runtime::Pyxis));
        let is_old = runtime == Some(Runtime::Pyxis) && self.get("pyxis") == "old";
        let old = is_old.then(|| {
            Finding::warning(
                "containers",
                "Pyxis is older than 0.15: it lacks --container-env, without which no container starts",
                "ask the admins to upgrade it; if the site has Apptainer, set `container_runtime: apptainer`",
            )
        });
        [Finding::ok("containers", found)].into_iter().chain(old).chain(enroot).collect()
    }

    /// Warns of a workdir on a local disk, unless the site has `one_host` or a job will test it.
    pub fn workdir(&self, base: &str, one_host: bool) -> Vec<Finding> {
        let elsewhere = "choose a shared directory of your own with the setting `workdir`";
        if let Some(why) = self.all("unwritable").next() {
            return vec![Finding::error(
                "workdir",
                Error::new(format!("cannot write to {base}: {why}")).hint(elsewhere),
            )];
        }
        let disk: Vec<&str> = self.get("disk").rsplitn(3, ' ').collect();
        let [block, blocks, kind] = disk[..] else { return Vec::new() };
        let free = blocks.parse::<u64>().unwrap_or(0).saturating_mul(block.parse().unwrap_or(0));
        let about = format!("{base} is on {kind}, with {} free", indicatif::HumanBytes(free));
        vec![if LOCAL_FILE_SYSTEMS.contains(&kind) && !one_host {
            Finding::warning(
                "workdir",
                format!("{about}; compute nodes may not share it"),
                format!("if they do not, {elsewhere}"),
            )
        } else if free < LOW_SPACE_BYTES {
            Finding::warning("workdir", about, format!("free some space, or {elsewhere}"))
        } else {
            Finding::ok("workdir", about)
        }]
    }
}

/// A few words on what the site has, and the findings about its nodes.
pub fn nodes(facts: &SiteFacts, settings: &Settings) -> (String, Vec<Finding>) {
    let scope = &settings.resolve(&facts.name, None);
    let nodes = &facts.catalog.nodes;
    let gpus = catalog::summarise(facts.catalog.offers(scope).iter());
    let gpus = gpus.iter().map(|(name, row)| format!("{} {name}", row.total));
    let offer = text::list(std::iter::once(text::count(nodes.len(), "node")).chain(gpus));
    let working = nodes.iter().filter(|node| node.available).count();
    let open = facts
        .catalog
        .partitions
        .iter()
        .filter(|p| p.default || facts.catalog.nodes_in(&p.name).next().is_some())
        .filter(|p| facts.closed(p, &settings.resolve(&facts.name, Some(&p.name))).is_none());
    let (mut usable, mut closed) = (Vec::new(), Vec::new());
    for partition in open {
        let own: Vec<_> = facts.catalog.nodes_in(&partition.name).collect();
        let why = match partition.state.as_str() {
            "UP" if own.iter().any(|node| node.available) => {
                usable.push(&partition.name);
                continue;
            }
            "UP" if own.is_empty() => "shows you no nodes".into(),
            "UP" => "has only nodes that are down, drained or reserved".into(),
            state => format!("is {state}"),
        };
        let fix = "`sinfo -R` and `scontrol show partition` on the login node give the reasons";
        closed.push(Finding::warning(
            "nodes",
            format!("the partition {} {why}", partition.name),
            fix,
        ));
    }
    let partitions = text::list(usable);
    let finding = match working {
        0 => Finding::warning(
            "nodes",
            "no node takes jobs now, so a launch would wait",
            "`sinfo -R` on the login node gives the reasons",
        ),
        _ => Finding::ok(
            "nodes",
            format!("{working} of {} take jobs; partitions: {partitions}", nodes.len()),
        ),
    };
    let tiny: Vec<_> = nodes.iter().filter(|node| (2..TINY_MIB).contains(&node.memory.0)).collect();
    let tiny = tiny.first().map(|node| {
        let message = format!("{}: only {} of RealMemory", text::and_more(&node.name, tiny.len()), node.memory);
        Finding::warning("nodes", message, "leave `memory` out of tasks for such nodes; if they have more, an admin sets RealMemory")
    });
    (offer, [finding].into_iter().chain(closed).chain(tiny).collect())
}
