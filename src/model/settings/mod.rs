//! Settings: layers of the `slurm:` section, narrowed to one site and partition.

mod options;
mod parse;
mod save;

use std::collections::BTreeMap;

use indexmap::IndexMap;
pub use options::reserved_option;
pub use parse::{from_assignment, from_file, host_mount, one_line, task_config};
pub use save::with_site_setting;

use crate::base::error::{Error, Result};
use crate::model::notify::Notify;
use crate::model::slurm::TimeLimit;

/// What can be set at one level: everywhere, for a site, or for a partition.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    pub allowed_clusters: Option<Allowed>,
    /// Seconds to wait in the queue; negative is for ever.
    pub provision_timeout: Option<i64>,
    pub time: Option<Time>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub partition: Option<String>,
    pub cpu_partition: Option<String>,
    pub sbatch_options: BTreeMap<String, SlurmOption>,
    pub srun_options: BTreeMap<String, SlurmOption>,
    pub omit_directives: Option<Vec<String>>,
    pub gpu_partition_map: IndexMap<String, Vec<String>>,
    pub gpu_aliases: BTreeMap<String, String>,
    pub container_mounts: BTreeMap<String, HostMount>,
    pub container_runtime: Option<Option<Runtime>>,
    pub docker_style_uris: Option<bool>,
    pub image_cache: Option<ImageCache>,
    pub import_on_login: Option<bool>,
    pub autostop: Option<crate::model::autostop::Autostop>,
    pub ssh_config: Option<bool>,
    pub workdir: Option<String>,
    pub tmpdir: Option<String>,
    pub real_home: Option<bool>,
    pub setup_together: Option<bool>,
    pub keep_daemons: Option<bool>,
    pub race: Option<bool>,
    /// The inner `None` is nobody.
    pub notify: Option<Option<Notify>>,
    pub node_workdirs: Option<bool>,
    /// Buckets are copied in and written back, where they cannot be mounted.
    pub copy_buckets: Option<bool>,
    /// As for `image_id`, or `none`.
    pub default_image: Option<String>,
    /// The site's `workdir` in the settings files. Stores are below it, whatever a task or a partition sets.
    pub site_workdir: Option<String>,
    pub transport: Option<Transport>,
    pub kubernetes: Option<Kubernetes>,
    pub request_gpus: Option<GpuForm>,
    pub request_memory: Option<MemoryForm>,
    /// Which of the clusters behind the login node the site is.
    pub cluster: Option<String>,
}

/// How sbatch is asked for GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum GpuForm {
    #[default]
    Gres,
    UntypedGres,
    PerNode,
    Total,
}

impl GpuForm {
    pub const NAMED: [(&str, Self); 4] = [
        ("gres", Self::Gres),
        ("untyped_gres", Self::UntypedGres),
        ("per_node", Self::PerNode),
        ("total", Self::Total),
    ];
}

/// How sbatch is asked for memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryForm {
    #[default]
    PerNode,
    PerCpu,
    PerGpu,
    None,
}

impl MemoryForm {
    pub const NAMED: [(&str, Self); 4] = [
        ("per_node", Self::PerNode),
        ("per_cpu", Self::PerCpu),
        ("per_gpu", Self::PerGpu),
        ("none", Self::None),
    ];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Auto,
    Builtin,
    OpenSsh,
    Local,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    Pyxis,
    Apptainer,
}

impl std::fmt::Display for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

#[derive(Debug, Clone)]
pub enum ImageCache {
    Off,
    At(String),
}

/// Where `kubectl port-forward` finds a login node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kubernetes {
    pub context: Option<String>,
    pub namespace: String,
    pub target: String,
}

#[derive(Debug, Clone)]
pub enum Allowed {
    All,
    Only(Vec<String>),
}

#[derive(Debug, Clone)]
pub struct Time {
    /// `None` sends no `--time`, whatever a wider scope says.
    pub limit: Option<TimeLimit>,
    /// Where it was set, for telling the user.
    pub origin: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SlurmOption {
    Off,
    Flag,
    Value(String),
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HostMount {
    pub host_path: String,
    pub writable: bool,
}

impl Scope {
    pub fn omits(&self, directive: &str) -> bool {
        self.omit_directives.iter().flatten().any(|name| name == directive)
    }

    pub fn has_option(&self, name: &str) -> bool {
        self.sbatch_options.get(name).is_some_and(|option| *option != SlurmOption::Off)
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        let SlurmOption::Value(value) = self.sbatch_options.get(name)? else { return None };
        Some(value)
    }

    /// The partitions that these settings name.
    pub fn named_partitions(&self) -> Vec<&String> {
        let mapped = self.gpu_partition_map.values().flatten();
        self.partition.iter().chain(&self.cpu_partition).chain(mapped).collect()
    }

    fn overlay(mut self, over: &Self) -> Self {
        let over = over.clone();
        self.sbatch_options.extend(over.sbatch_options);
        self.srun_options.extend(over.srun_options);
        self.gpu_partition_map.extend(over.gpu_partition_map);
        self.gpu_aliases.extend(over.gpu_aliases);
        self.container_mounts.extend(over.container_mounts);
        Self {
            allowed_clusters: over.allowed_clusters.or(self.allowed_clusters),
            provision_timeout: over.provision_timeout.or(self.provision_timeout),
            time: over.time.or(self.time),
            account: over.account.or(self.account),
            qos: over.qos.or(self.qos),
            partition: over.partition.or(self.partition),
            cpu_partition: over.cpu_partition.or(self.cpu_partition),
            omit_directives: over.omit_directives.or(self.omit_directives),
            container_runtime: over.container_runtime.or(self.container_runtime),
            docker_style_uris: over.docker_style_uris.or(self.docker_style_uris),
            image_cache: over.image_cache.or(self.image_cache),
            import_on_login: over.import_on_login.or(self.import_on_login),
            autostop: over.autostop.or(self.autostop),
            ssh_config: over.ssh_config.or(self.ssh_config),
            workdir: over.workdir.or(self.workdir),
            tmpdir: over.tmpdir.or(self.tmpdir),
            real_home: over.real_home.or(self.real_home),
            keep_daemons: over.keep_daemons.or(self.keep_daemons),
            race: over.race.or(self.race),
            notify: over.notify.or(self.notify),
            node_workdirs: over.node_workdirs.or(self.node_workdirs),
            copy_buckets: over.copy_buckets.or(self.copy_buckets),
            default_image: over.default_image.or(self.default_image),
            setup_together: over.setup_together.or(self.setup_together),
            transport: over.transport.or(self.transport),
            kubernetes: over.kubernetes.or(self.kubernetes),
            request_gpus: over.request_gpus.or(self.request_gpus),
            request_memory: over.request_memory.or(self.request_memory),
            cluster: over.cluster.or(self.cluster),
            ..self
        }
    }
}

/// One source of settings: a file, a task's `config:`, or a flag.
#[derive(Debug, Clone, Default)]
pub struct Layer {
    pub global: Scope,
    sites: BTreeMap<String, Scope>,
    partitions: BTreeMap<(String, String), Scope>,
}

/// Every layer, weakest first. Among files the narrower scope wins; the task beats all files.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub files: Vec<Layer>,
    pub task: Vec<Layer>,
}

impl Settings {
    /// Whom a launch notifies, given its flag.
    pub fn notify(&self, flag: Option<&str>) -> Result<Option<Notify>> {
        let Some(flag) = flag else { return Ok(self.global().notify.flatten()) };
        Notify::parse(flag).map_err(|why| Error::usage("--notify names nobody to tell").hint(why))
    }

    /// The sites that `cluster_configs` names.
    pub fn sites(&self) -> impl Iterator<Item = &str> {
        self.files.iter().chain(&self.task).flat_map(|layer| layer.sites.keys()).map(String::as_str)
    }

    pub fn global(&self) -> Scope {
        self.resolve("", None)
    }

    pub fn resolve(&self, site: &str, partition: Option<&str>) -> Scope {
        let key = (site.to_string(), partition.unwrap_or_default().to_string());
        let mut scope = Scope::default();
        for layers in std::iter::once(&self.files[..]).chain(self.task.chunks(1)) {
            let global = layers.iter().map(|layer| &layer.global);
            let sites = layers.iter().filter_map(|layer| layer.sites.get(site));
            let partitions = layers.iter().filter_map(|layer| layer.partitions.get(&key));
            scope = global.chain(sites).chain(partitions).fold(scope, Scope::overlay);
        }
        let globals = self.files.iter().map(|layer| &layer.global);
        let own = globals.chain(self.files.iter().filter_map(|layer| layer.sites.get(site)));
        Scope { site_workdir: own.rev().find_map(|scope| scope.workdir.clone()), ..scope }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrower_scopes_and_then_the_task_win() {
        let user = "aws: {x: 1}\nslurm:\n  sbatch_options: {mail_type: END, time: 12:00:00, nice: 5}\n  \
                    cluster_configs:\n    a:\n      quota: {account: site}\n      partition_configs:\n        \
                    p: {sbatch_options: {nice: null}, quota: {queue: high}}\n";
        let project = "slurm: {account: project, qos: low}";
        let mut notices = Vec::new();
        let files = [("user", user), ("project", project)];
        let files = files.map(|(name, text)| from_file(name, text, &mut notices).unwrap());
        let mut settings = Settings { files: files.into(), task: Vec::new() };

        let scope = settings.resolve("a", Some("p"));
        assert_eq!((scope.account.as_deref(), scope.qos.as_deref()), (Some("site"), Some("high")));
        assert!(scope.has_option("mail-type") && !scope.has_option("nice"));
        assert_eq!(scope.time.unwrap().limit, Some(TimeLimit(12 * 3600)));
        assert_eq!(settings.resolve("b", None).account.as_deref(), Some("project"));

        settings.task.push(from_assignment("slurm.quota.queue=debug", &mut notices).unwrap());
        assert_eq!(settings.resolve("a", Some("p")).qos.as_deref(), Some("debug"));
        assert_eq!(notices, [""; 0]);
    }

    #[test]
    fn slips_and_reserved_options_are_pointed_out() {
        let mut notices = Vec::new();
        let text = "slurm:\n  sbatch_option: {}\n  sbatch_options: {job_name: x}\nrace: true\nserve: {}\nssh: {}";
        let layer = from_file("c.yaml", text, &mut notices).unwrap();
        assert!(layer.global.sbatch_options.is_empty());
        assert!(notices[0].starts_with("c.yaml:2:") && notices[0].ends_with("`sbatch_options`?"));
        assert!(notices[1].contains("`job-name` is ignored"));
        assert!(notices[2].contains("`race` is ignored") && notices.len() == 3, "{notices:?}");
        let text = "slurm: {sbatch_options: {comment: \"a\\nb\"}}";
        assert!(from_file("c.yaml", text, &mut notices).unwrap_err().message.contains("one line"));
    }
}
