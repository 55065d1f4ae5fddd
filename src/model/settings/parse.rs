//! Reads one layer of settings.

use super::{
    Allowed, GpuForm, HostMount, ImageCache, Kubernetes, Layer, MemoryForm, Runtime, Scope, Time,
    Transport, options,
};
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::notify::Notify;
use crate::model::yaml;
use crate::model::yaml::{Entry, Node, Report, Value};

const KEYS: &[&str] = &[
    "allowed_clusters",
    "provision_timeout",
    "time",
    "account",
    "qos",
    "quota",
    "partition",
    "cpu_partition",
    "sbatch_options",
    "srun_options",
    "omit_directives",
    "request_gpus",
    "request_memory",
    "cluster",
    "gpu_partition_map",
    "gpu_aliases",
    "container_mounts",
    "container_runtime",
    "image_uri",
    "image_cache",
    "image_import",
    "autostop",
    "ssh_config",
    "workdir",
    "tmpdir",
    "home",
    "setup_order",
    "keep_daemons",
    "race",
    "notify",
    "node_workdirs",
    "buckets",
    "default_image",
    "transport",
    "kubernetes",
    "cluster_configs",
    "partition_configs",
];

/// A settings file. It may be shared with SkyPilot, so what we do not know is only a notice.
pub fn from_file(name: &str, text: &str, notices: &mut Vec<String>) -> Result<Layer> {
    let mut report = Report::new(name);
    let mut reader = Reader { origin: name, lenient: true, layer: Layer::default() };
    for node in yaml::parse(text, &mut report)? {
        let root = Entry { key: "settings".into(), line: node.line, node };
        for section in report.map(&root) {
            match section.key.as_str() {
                "slurm" => reader.layer.global = reader.scope(section, None, &mut report),
                key if is_misplaced(key) => {
                    report.notice(format!("`{key}` is ignored; settings go under `slurm`"))
                }
                _ => {}
            }
        }
    }
    notices.extend(report.finish()?);
    Ok(reader.layer)
}

/// Whether a section's name is that of a setting, or a slip for `slurm`. `kubernetes` is also the section of another cloud.
fn is_misplaced(key: &str) -> bool {
    (KEYS.contains(&key) && key != "kubernetes") || text::closest(key, ["slurm"]).is_some()
}

/// One `--config dotted.key=value`.
pub fn from_assignment(assignment: &str, notices: &mut Vec<String>) -> Result<Layer> {
    let Some((path, value)) = assignment.split_once('=') else {
        return Err(Error::usage(format!("--config {assignment}: no such file, and no `=`"))
            .hint("write --config slurm.qos=debug, or name a settings file"));
    };
    let mut report = Report::new("--config");
    let mut node = Node { line: 1, value: Value::Text(value.into()) };
    if value.starts_with(['[', '{', '"', '\'']) || matches!(value, "" | "null") {
        node =
            yaml::parse(value, &mut report)?.pop().unwrap_or(Node { line: 1, value: Value::Null });
    }
    for key in path.rsplit('.') {
        node = Node { line: 1, value: Value::Map(vec![Entry { key: key.into(), line: 1, node }]) };
    }
    let layer =
        task_config(&Entry { key: "config".into(), line: 1, node }, "--config", &mut report);
    notices.extend(report.finish()?);
    Ok(layer)
}

/// A task's `config:`.
pub fn task_config(config: &Entry, origin: &str, report: &mut Report) -> Layer {
    let mut reader = Reader { origin, lenient: false, layer: Layer::default() };
    for section in report.map(config) {
        match section.key.as_str() {
            "slurm" => reader.layer.global = reader.scope(section, None, report),
            "hooks" => report
                .notice("hooks are read only from a task's own `config`, so these are ignored"),
            key if is_misplaced(key) => {
                report.problem(
                    section.line,
                    format!("`{key}` is not a section; settings go under `slurm`"),
                );
            }
            key => report.notice(format!("config.{key} has no meaning on Slurm and is ignored")),
        }
    }
    reader.layer
}

/// `/host/path`, or `{host_path, mode}`.
pub fn host_mount(entry: &Entry, report: &mut Report) -> Option<HostMount> {
    let path = |text: &str| match text {
        _ if text.trim_end_matches('/').is_empty() => Err("mount a directory, not `/`".into()),
        _ if !text.starts_with(['/', '$']) => Err(format!("`{text}` must be an absolute path")),
        _ => Ok(text.to_string()),
    };
    if let Err(message) = path(&entry.key) {
        report.problem(entry.line, message);
    }
    let Value::Map(fields) = &entry.node.value else {
        return Some(HostMount { host_path: report.parsed(entry, path)?, writable: false });
    };
    let (mut host_path, mut writable) = (None, None);
    for field in fields {
        match field.key.as_str() {
            "host_path" => host_path = report.parsed(field, path),
            "mode" => writable = report.choice(field, &[("ro", false), ("rw", true)]),
            _ => report.unknown(field, "a mount", &["host_path", "mode"]),
        }
    }
    if entry.node.get("host_path").is_none_or(Node::is_null) {
        report.invalid(entry, "needs a `host_path`");
    }
    Some(HostMount { host_path: host_path?, writable: writable.unwrap_or(false) })
}

struct Reader<'a> {
    origin: &'a str,
    lenient: bool,
    layer: Layer,
}

impl Reader<'_> {
    fn scope(&mut self, parent: &Entry, site: Option<&str>, report: &mut Report) -> Scope {
        let mut scope = Scope::default();
        for entry in report.map(parent) {
            match (entry.key.as_str(), site) {
                ("cluster_configs", None) => {
                    for site in report.map(entry) {
                        let scope = self.scope(site, Some(&site.key), report);
                        self.layer.sites.insert(site.key.clone(), scope);
                    }
                }
                ("partition_configs", Some(site)) => {
                    for partition in report.map(entry) {
                        let scope = self.scope(partition, Some(site), report);
                        self.layer.partitions.insert((site.into(), partition.key.clone()), scope);
                    }
                }
                ("cluster_configs" | "partition_configs", _) => {
                    report
                        .invalid(entry, "belongs at slurm.cluster_configs.SITE.partition_configs");
                }
                ("cluster", Some(site)) if self.lenient && parent.key != site => {
                    report.invalid(entry, "belongs to a site, not to a partition");
                }
                ("race" | "notify", Some(_)) => {
                    report.invalid(entry, "is for all sites, so it belongs directly under `slurm`")
                }
                _ => self.setting(entry, &mut scope, report),
            }
        }
        scope
    }

    fn setting(&self, entry: &Entry, scope: &mut Scope, report: &mut Report) {
        match entry.key.as_str() {
            "allowed_clusters" => {
                let names = report.strings(entry);
                let all = names == ["all"] || entry.node.is_null();
                scope.allowed_clusters =
                    Some(if all { Allowed::All } else { Allowed::Only(names) });
            }
            "provision_timeout" => {
                let seconds =
                    |text: &str| text.parse().map_err(|_| "expected whole seconds".into());
                scope.provision_timeout = report.parsed(entry, seconds);
            }
            "time" => scope.time = Some(self.time(entry, report)),
            "account" => scope.account = report.parsed(entry, one_line),
            "qos" => scope.qos = report.parsed(entry, one_line),
            "partition" => scope.partition = report.parsed(entry, one_line),
            "cpu_partition" => scope.cpu_partition = report.parsed(entry, one_line),
            "workdir" => scope.workdir = report.parsed(entry, remote_directory),
            "tmpdir" => scope.tmpdir = report.parsed(entry, remote_directory),
            "home" => scope.real_home = report.choice(entry, &[("private", false), ("real", true)]),
            "setup_order" => {
                scope.setup_together =
                    report.choice(entry, &[("head_first", false), ("together", true)]);
            }
            "keep_daemons" => scope.keep_daemons = report.flag(entry),
            "race" => scope.race = report.flag(entry),
            "notify" => match report.parsed(entry, Notify::parse) {
                // A task and its flags are stored.
                Some(Some(Notify::Webhook(_))) if !self.lenient => report.invalid(
                    entry,
                    "is a URL, and so a secret; give it with --notify, or in a file of settings",
                ),
                notify => scope.notify = notify.or(entry.node.is_null().then_some(None)),
            },
            "node_workdirs" => scope.node_workdirs = report.flag(entry),
            "buckets" => {
                scope.copy_buckets = report.choice(entry, &[("mount", false), ("copy", true)])
            }
            "default_image" => scope.default_image = report.parsed(entry, image),
            "request_gpus" => scope.request_gpus = report.choice(entry, &GpuForm::NAMED),
            "request_memory" => scope.request_memory = report.choice(entry, &MemoryForm::NAMED),
            "transport" | "kubernetes" | "cluster" if !self.lenient => {
                report.invalid(entry, "belongs in a settings file")
            }
            "transport" => {
                let transports = [
                    ("auto", Transport::Auto),
                    ("builtin", Transport::Builtin),
                    ("openssh", Transport::OpenSsh),
                    ("local", Transport::Local),
                ];
                scope.transport = report.choice(entry, &transports);
            }
            "cluster" => scope.cluster = report.parsed(entry, cluster_name),
            "kubernetes" => scope.kubernetes = Some(kubernetes(entry, report)),
            "quota" => {
                for field in report.map(entry) {
                    match field.key.as_str() {
                        "account" => scope.account = report.parsed(field, one_line),
                        "queue" => scope.qos = report.parsed(field, one_line),
                        _ => self.unknown(field, &["account", "queue"], report),
                    }
                }
            }
            "sbatch_options" => {
                let all = report.map(entry);
                let time = all.iter().rfind(|own| options::name(own) == "time");
                scope.time = time.map(|own| self.time(own, report)).or(scope.time.take());
                scope.sbatch_options = options::for_sbatch(all, entry.line, report);
            }
            "srun_options" => scope.srun_options = options::read(report.map(entry).iter(), report),
            "omit_directives" => scope.omit_directives = Some(options::omitted(entry, report)),
            "gpu_partition_map" => {
                let gpus = report.map(entry).iter();
                scope.gpu_partition_map =
                    gpus.map(|gpu| (gpu.key.clone(), report.strings(gpu))).collect();
            }
            "gpu_aliases" => {
                let aliases = report.map(entry).iter();
                scope.gpu_aliases =
                    aliases.filter_map(|a| Some((a.key.clone(), report.string(a)?))).collect();
            }
            "container_mounts" => {
                let mounts = report.map(entry).iter();
                scope.container_mounts =
                    mounts.filter_map(|m| Some((m.key.clone(), host_mount(m, report)?))).collect();
            }
            "container_runtime" => {
                let runtimes = [
                    ("auto", None),
                    ("pyxis", Some(Runtime::Pyxis)),
                    ("apptainer", Some(Runtime::Apptainer)),
                ];
                scope.container_runtime = report.choice(entry, &runtimes);
            }
            "image_uri" => {
                scope.docker_style_uris =
                    report.choice(entry, &[("enroot", false), ("docker", true)]);
            }
            "image_cache" => {
                scope.image_cache = report.parsed(entry, |text| match text {
                    "none" | "false" => Ok(ImageCache::Off),
                    path => remote_directory(path).map(ImageCache::At),
                });
            }
            "image_import" => {
                scope.import_on_login = report.choice(entry, &[("job", false), ("login", true)]);
            }
            "autostop" => {
                scope.autostop = crate::model::autostop::Autostop::read(entry, report);
                if entry.node.get("hook").is_some() {
                    report
                        .notice("autostop's hook is read only from a task, so this one is ignored");
                }
            }
            "ssh_config" => scope.ssh_config = report.flag(entry),
            "pricing" | "prometheus" | "prometheus_url" | "submit_as_user" | "username_map" => {
                report
                    .notice(format!("{}: slurm.{} is not used by Towline", self.origin, entry.key));
            }
            _ => self.unknown(entry, KEYS, report),
        }
    }

    fn time(&self, entry: &Entry, report: &mut Report) -> Time {
        let limit = report.parsed(entry, |text| match text.to_lowercase().as_str() {
            "false" | "none" => Ok(None),
            _ => text.parse().map(Some),
        });
        Time { limit: limit.flatten(), origin: self.origin.into() }
    }

    fn unknown(&self, entry: &Entry, known: &[&str], report: &mut Report) {
        if !self.lenient {
            return report.unknown(entry, "the slurm settings", known);
        }
        let near = text::did_you_mean(&entry.key, known.iter().copied());
        let notice = format!("the unknown setting `{}` is ignored{near}", entry.key);
        report.notice(report.locate(entry.line, &notice));
    }
}

/// The defaults are SUNK's.
fn kubernetes(entry: &Entry, report: &mut Report) -> Kubernetes {
    let mut cluster = Kubernetes {
        context: None,
        namespace: "tenant-slurm".into(),
        target: "svc/slurm-login".into(),
    };
    for field in report.map(entry) {
        match (field.key.as_str(), report.parsed(field, one_line)) {
            ("context", value) => cluster.context = value,
            ("namespace", Some(value)) => cluster.namespace = value,
            ("target", Some(value)) => cluster.target = value,
            ("namespace" | "target", None) => {}
            _ => report.unknown(field, "kubernetes", &["context", "namespace", "target"]),
        }
    }
    cluster
}

pub fn one_line(text: &str) -> Result<String, String> {
    if text.contains(char::is_control) { Err("must be one line".into()) } else { Ok(text.into()) }
}

/// It can only be a container, so its `docker:` may be left out.
fn image(text: &str) -> Result<String, String> {
    match text {
        "none" | "false" => Ok("none".into()),
        _ if text.is_empty() || text.contains(char::is_whitespace) => {
            Err("expected an image's name or path, or `none`".into())
        }
        _ => Ok(format!("docker:{}", text.trim_start_matches("docker:"))),
    }
}

fn cluster_name(text: &str) -> Result<String, String> {
    match text != "all" && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        true => Ok(text.into()),
        false => Err("expected one cluster's name, from `sacctmgr show cluster`".into()),
    }
}

fn remote_directory(text: &str) -> Result<String, String> {
    if !text.starts_with(['/', '$']) {
        return Err(format!("`{text}` must be an absolute path; write $HOME for ~"));
    }
    one_line(text)
}
