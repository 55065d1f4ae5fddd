//! A task's `workdir`, `file_mounts` and `volumes`.

use super::Task;
use crate::model::settings;
use crate::model::settings::HostMount;
use crate::model::yaml::{Entry, Report, Value};

const STORAGE_FIELDS: &[&str] =
    &["name", "source", "store", "mode", "persistent", "type", "config", "sync_on_reconstruction"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Workdir {
    Local(String),
    Git { url: String, reference: Option<String> },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub destination: String,
    pub source: Source,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// A local path, or a URL to copy from.
    Copy(String),
    /// Local paths, each copied into the destination under its own name.
    Several(Vec<String>),
    /// A bucket that the task wants mounted, in this mode.
    Mounted(&'static str),
    /// A bucket that SkyPilot would create.
    NewBucket,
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

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Volume {
    pub path: String,
    /// `None` is a cloud's named volume.
    pub host: Option<HostMount>,
}

impl Task {
    /// Each path, URL and git reference in `workdir`, `file_mounts` and `volumes`.
    pub fn paths(&self) -> Vec<&String> {
        let mut paths = match &self.workdir {
            Some(Workdir::Local(path)) => vec![path],
            Some(Workdir::Git { url, reference }) => [url].into_iter().chain(reference).collect(),
            None => Vec::new(),
        };
        for Mount { destination, source } in &self.mounts {
            paths.push(destination);
            match source {
                Source::Copy(path) => paths.push(path),
                Source::Several(several) => paths.extend(several),
                Source::Mounted(_) | Source::NewBucket => {}
            }
        }
        for Volume { path, host } in &self.volumes {
            paths.extend([path].into_iter().chain(host.as_ref().map(|host| &host.host_path)));
        }
        paths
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
        let source = match &entry.node.value {
            Value::Map(fields) => storage(fields, report),
            Value::Null => {
                report.invalid(entry, "needs a source: a local path or a bucket's URL");
                return None;
            }
            _ => Source::Copy(report.string(entry)?),
        };
        Some(Self { destination: entry.key.clone(), source })
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let sources = match &mut self.source {
            Source::Copy(source) => std::slice::from_mut(source),
            Source::Several(sources) => &mut sources[..],
            Source::Mounted(_) | Source::NewBucket => &mut [],
        };
        sources.iter_mut().chain([&mut self.destination])
    }
}

fn storage(fields: &[Entry], report: &mut Report) -> Source {
    let (mut mode, mut source) = ("MOUNT", Source::NewBucket);
    for field in fields {
        match field.key.as_str() {
            "mode" => {
                let modes = ["MOUNT", "COPY", "MOUNT_CACHED"].map(|mode| (mode, mode));
                mode = report.choice(field, &modes).unwrap_or(mode);
            }
            "source" if matches!(field.node.value, Value::List(_)) => {
                source = Source::Several(report.strings(field));
            }
            "source" => source = report.string(field).map_or(source, Source::Copy),
            key if STORAGE_FIELDS.contains(&key) => {}
            _ => report.unknown(field, "a file mount", STORAGE_FIELDS),
        }
    }
    if mode != "COPY" {
        return Source::Mounted(mode);
    }
    for field in fields.iter().filter(|field| !matches!(field.key.as_str(), "mode" | "source")) {
        report.notice(format!(
            "a file mount's `{}` is ignored: no bucket is made for a copy",
            field.key
        ));
    }
    source
}

impl Volume {
    pub(super) fn read(entry: &Entry, report: &mut Report) -> Self {
        let host = entry.node.get("host_path").and_then(|_| settings::host_mount(entry, report));
        Self { path: entry.key.clone(), host }
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        self.host.iter_mut().map(|host| &mut host.host_path).chain([&mut self.path])
    }
}

impl Task {
    /// Fills the task's variables into its `workdir`, `file_mounts` and `volumes`.
    pub(super) fn fill_in_paths(&mut self) -> crate::base::error::Result<()> {
        let workdir = self.workdir.iter_mut().flat_map(Workdir::paths);
        let mounts = self.mounts.iter_mut().flat_map(Mount::paths);
        self.variables.substitute(
            workdir.chain(mounts).chain(self.volumes.iter_mut().flat_map(Volume::paths)),
        )
    }
}
