//! A task's `workdir`, `file_mounts` and `volumes`.

use super::Task;
use super::storage::Mode;
use crate::model::settings;
use crate::model::settings::HostMount;
use crate::model::yaml::{Entry, Report, Value};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Workdir {
    Local(String),
    Git { url: String, reference: Option<String> },
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mount {
    pub destination: String,
    pub source: Source,
    pub mode: Mode,
    /// That of a store, unless the source is a bucket.
    pub(super) name: Option<String>,
    pub(super) read_only: bool,
    /// rclone's, for a bucket that is mounted.
    pub(super) options: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    None,
    /// A local path, or a URL.
    One(String),
    /// Local paths, each copied into the destination under its own name.
    Several(Vec<String>),
}

/// Where a mount's destination lies. Each path is relative, without `.` or `..`.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    Workdir(String),
    Home(String),
    /// Below `/`.
    Root(String),
}

/// A directory of the cluster, a named store, or with neither an empty directory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Volume {
    pub path: String,
    pub host: Option<HostMount>,
    pub(super) name: Option<String>,
    /// The part of the store to show.
    pub(super) sub_path: String,
}

impl Task {
    /// Each path, URL, name and git reference in `workdir`, `file_mounts`, `volumes` and `image_id`.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let workdir = self.workdir.iter_mut().flat_map(Workdir::paths);
        let mounts = self.mounts.iter_mut().flat_map(Mount::paths);
        let images = self
            .alternatives
            .iter_mut()
            .flat_map(|own| &mut own.image)
            .flat_map(|own| own.0.values_mut());
        workdir.chain(mounts).chain(self.volumes.iter_mut().flat_map(Volume::paths)).chain(images)
    }

    /// Fills the task's variables into its `paths`.
    pub(super) fn fill_in_paths(&mut self) -> crate::base::error::Result<()> {
        let variables = self.variables.clone();
        variables.substitute(self.paths())
    }
}

impl Destination {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("a destination is a path on the cluster, not a URL".into());
        }
        let parts: Vec<&str> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.contains(&"..") {
            return Err("write the destination without `..`".into());
        }
        match parts[..] {
            [] if text.starts_with('/') => Err("name a directory below `/`".into()),
            _ if text.starts_with('/') => Ok(Self::Root(parts.join("/"))),
            ["~" | "$HOME" | "${HOME}", "sky_workdir", ..] => {
                Ok(Self::Workdir(parts[2..].join("/")))
            }
            ["~" | "$HOME" | "${HOME}", ..] => Ok(Self::Home(parts[1..].join("/"))),
            _ => Ok(Self::Workdir(parts.join("/"))),
        }
    }

    pub fn in_container(&self) -> String {
        let whole = match self {
            Self::Workdir(path) => format!("/root/sky_workdir/{path}"),
            Self::Home(path) => format!("/root/{path}"),
            Self::Root(path) => format!("/{path}"),
        };
        whole.trim_end_matches('/').into()
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Workdir(path) => write!(f, "~/sky_workdir/{path}"),
            Self::Home(path) => write!(f, "~/{path}"),
            Self::Root(path) => write!(f, "/{path}"),
        }
    }
}

impl Workdir {
    pub(super) fn read(entry: &Entry, report: &mut Report) -> Option<Self> {
        let Value::Map(fields) = &entry.node.value else {
            return report.string(entry).map(Self::Local);
        };
        let (mut url, mut reference) = (None, None);
        for field in fields {
            match field.key.as_str() {
                "url" => url = report.string(field),
                "ref" => reference = report.string(field),
                _ => report.unknown(field, "workdir", &["url", "ref"]),
            }
        }
        if url.is_none() {
            report.invalid(
                entry,
                "needs the `url` of a git repository, or must be a local directory",
            );
        }
        Some(Self::Git { url: url?, reference })
    }

    fn paths(&mut self) -> Vec<&mut String> {
        match self {
            Self::Local(path) => vec![path],
            Self::Git { url, reference } => reference.iter_mut().chain([url]).collect(),
        }
    }
}

impl Mount {
    pub(super) fn read(entry: &Entry, report: &mut Report) -> Option<Self> {
        if let Err(message) = Destination::parse(&entry.key) {
            report.invalid(entry, message);
        }
        let mut mount = Self { destination: entry.key.clone(), ..Self::default() };
        match &entry.node.value {
            Value::Map(fields) => mount.read_fields(fields, report),
            Value::Null => {
                report.invalid(entry, "needs a source: a local path or a bucket's URL");
                return None;
            }
            _ => mount.source = Source::One(report.string(entry)?),
        }
        Some(mount)
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let sources = match &mut self.source {
            Source::One(source) => std::slice::from_mut(source),
            Source::Several(sources) => &mut sources[..],
            Source::None => &mut [],
        };
        sources.iter_mut().chain(&mut self.name).chain([&mut self.destination])
    }
}

impl Volume {
    pub(super) fn read(entry: &Entry, report: &mut Report) -> Self {
        let mut volume = Self { path: entry.key.clone(), ..Self::default() };
        match &entry.node.value {
            _ if entry.node.get("host_path").is_some() => {
                volume.host = settings::host_mount(entry, report)
            }
            Value::Map(fields) => {
                for field in fields {
                    match field.key.as_str() {
                        "name" => volume.name = report.string(field),
                        "sub_path" => volume.sub_path = report.string(field).unwrap_or_default(),
                        key => report.notice(format!(
                            "a volume's `{key}` is ignored: it is a directory on shared storage"
                        )),
                    }
                }
            }
            _ => volume.name = Some(report.string(entry).unwrap_or_default()),
        }
        volume
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let host = self.host.iter_mut().map(|host| &mut host.host_path);
        host.chain(&mut self.name).chain([&mut self.sub_path, &mut self.path])
    }
}
