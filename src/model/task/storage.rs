//! Storage that a task mounts, and that outlasts it: named stores and buckets.

use serde::{Deserialize, Serialize};

use super::{Destination, Mount, Source, Task, Volume};
use crate::model::yaml::{Entry, Report, Value};

const FIELDS: &[&str] =
    &["name", "source", "store", "mode", "persistent", "type", "config", "sync_on_reconstruction"];
type Reader = fn(&str) -> Result<String, String>;
/// The fields of `config.mount_cached` that are rclone's flags of the same name.
const CACHE_OPTIONS: [(&str, Reader); 8] = [
    ("transfers", count),
    ("buffer_size", size),
    ("vfs_cache_max_size", size),
    ("vfs_cache_max_age", duration),
    ("vfs_read_ahead", size),
    ("vfs_read_chunk_size", size),
    ("vfs_read_chunk_streams", count),
    ("vfs_write_back", duration),
];
const MODEL: [&str; 2] = ["--vfs-read-chunk-streams=16", "--vfs-read-chunk-size=32M"];
const DATASET: [&str; 2] = ["--vfs-read-chunk-streams=0", "--vfs-read-chunk-size=8M"];
/// Each `type`, with how it reads and how many files it uploads at once. One that uploads none is read-only.
const PRESETS: [(&str, ([&str; 2], u32)); 4] = [
    ("MODEL_CHECKPOINT_RO", (MODEL, 0)),
    ("MODEL_CHECKPOINT_RW", (MODEL, 8)),
    ("DATASET_RO", (DATASET, 0)),
    ("DATASET_RW", (DATASET, 16)),
];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Copy,
    Mount,
    MountCached,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StorageMount {
    pub destination: Destination,
    pub storage: Storage,
    pub read_only: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Storage {
    /// A directory on the site's shared storage, or one `below` it.
    Store { name: String, below: String },
    /// With rclone's options.
    Bucket { url: String, options: Vec<String> },
    /// A volume that has only a size. It starts empty, and stays with the run's own files.
    Empty,
}

impl StorageMount {
    pub fn store(&self) -> Option<&str> {
        if let Storage::Store { name, .. } = &self.storage { Some(name) } else { None }
    }

    pub fn url(&self) -> Option<&str> {
        if let Storage::Bucket { url, .. } = &self.storage { Some(url) } else { None }
    }
}

/// It is a directory's name on the cluster.
pub fn is_store_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && name.len() <= 255
}

fn count(text: &str) -> Result<String, String> {
    text.parse::<u16>().map(|_| text.into()).map_err(|_| format!("`{text}` is not a whole number"))
}

fn size(text: &str) -> Result<String, String> {
    let upper = text.to_uppercase();
    let amount = upper.trim_end_matches(['B', 'I']).trim_end_matches(['K', 'M', 'G', 'T', 'P']);
    let unit = upper.get(amount.len()..=amount.len()).unwrap_or_default();
    match amount.parse::<f64>() {
        Ok(0.0..1e18) => Ok(format!("{amount}{unit}")),
        _ if upper == "OFF" => Ok("off".into()),
        _ => Err(format!("`{text}` is not a size; write 64M or 10G")),
    }
}

/// In whole seconds, which `flush_bucket` reads, or else in milliseconds.
fn duration(text: &str) -> Result<String, String> {
    let span = text.parse::<jiff::Span>().or_else(|_| format!("{text}s").parse());
    let time = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()));
    match time.map(|time| time.as_millis()) {
        Ok(millis @ 0..1000) => Ok(format!("{millis}ms")),
        Ok(millis @ 1000..) => Ok(format!("{}s", millis / 1000)),
        _ => Err(format!("`{text}` is not a time; write 5s or 1h")),
    }
}

impl Mount {
    /// Reads the long form of a file mount.
    pub(super) fn read_fields(&mut self, fields: &[Entry], report: &mut Report) {
        let fields: Vec<_> = fields.iter().filter(|field| !field.node.is_null()).collect();
        self.mode = Mode::Mount;
        for field in &fields {
            match field.key.as_str() {
                "mode" => {
                    let modes = [
                        ("MOUNT", Mode::Mount),
                        ("COPY", Mode::Copy),
                        ("MOUNT_CACHED", Mode::MountCached),
                    ];
                    self.mode = report.choice(field, &modes).unwrap_or(self.mode);
                }
                "source" if matches!(field.node.value, Value::List(_)) => {
                    self.source = Source::Several(report.strings(field));
                }
                "source" => self.source = report.string(field).map_or(Source::None, Source::One),
                "name" => self.name = report.string(field),
                "persistent" if report.flag(field) == Some(false) => report.notice(
                    "`persistent: false` is ignored: only `tow storage delete` deletes a store",
                ),
                key if FIELDS.contains(&key) => {}
                _ => report.unknown(field, "a file mount", FIELDS),
            }
        }
        // A preset comes first, since `config` overrides it.
        for key in ["type", "config"] {
            match (fields.iter().find(|field| field.key == key), self.mode) {
                (None, _) => {}
                (Some(_), Mode::Copy) => {
                    report.notice(format!("a file mount's `{key}` is ignored for a copy"))
                }
                (Some(field), _) if key == "type" => self.read_preset(field, report),
                (Some(field), _) => self.read_config(field, report),
            }
        }
    }

    fn read_preset(&mut self, field: &Entry, report: &mut Report) {
        let Some((reading, transfers)) = report.choice(field, &PRESETS) else { return };
        self.options.extend(reading.map(String::from));
        self.options.extend((transfers > 0).then(|| format!("--transfers={transfers}")));
        self.read_only = transfers == 0;
    }

    fn read_config(&mut self, config: &Entry, report: &mut Report) {
        for section in report.map(config) {
            if !matches!(section.key.as_str(), "mount" | "mount_cached") {
                report.notice(format!("a file mount's config.{} is ignored", section.key));
                continue;
            }
            for field in report.map(section).iter().filter(|field| !field.node.is_null()) {
                let key = field.key.as_str();
                if key == "read_only" {
                    self.read_only = report.flag(field).unwrap_or(self.read_only);
                } else if let Some((_, read)) = CACHE_OPTIONS.iter().find(|(name, _)| *name == key)
                {
                    let value = report.parsed(field, read).unwrap_or_default();
                    self.options.push(format!("--{}={value}", key.replace('_', "-")));
                } else {
                    let place = format!("config.{}.{key}", section.key);
                    report.notice(format!("a file mount's {place} is ignored"));
                }
            }
        }
    }

    pub fn url(&self) -> Option<&str> {
        let Source::One(source) = &self.source else { return None };
        source.contains("://").then_some(source)
    }

    /// The named store that it shows or copies, and fills from any local source.
    pub fn store(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| self.url().is_none() && is_store_name(name))
    }

    fn mounted(&self) -> Option<StorageMount> {
        let caching = match self.mode {
            Mode::Copy => return None,
            Mode::Mount => {
                ["--vfs-cache-mode=writes", "--vfs-write-back=250ms", "--dir-cache-time=5s"]
            }
            Mode::MountCached => {
                ["--vfs-cache-mode=full", "--vfs-write-back=1s", "--dir-cache-time=10s"]
            }
        };
        let usual = caching.into_iter().chain(["--vfs-cache-max-size=10G"]).map(String::from);
        let storage = match self.url() {
            Some(url) => Storage::Bucket {
                url: url.into(),
                options: usual.chain(self.options.clone()).collect(),
            },
            None => Storage::Store { name: self.store()?.into(), below: String::new() },
        };
        let destination = Destination::parse(&self.destination).ok()?;
        Some(StorageMount { destination, storage, read_only: self.read_only })
    }
}

impl Volume {
    fn mounted(&self) -> Option<StorageMount> {
        let storage = match &self.name {
            _ if self.host.is_some() => return None,
            Some(name) => {
                Storage::Store { name: name.clone(), below: self.sub_path.trim_matches('/').into() }
            }
            None => Storage::Empty,
        };
        let destination = Destination::parse(&self.path).ok()?;
        Some(StorageMount { destination, storage, read_only: false })
    }
}

impl Task {
    pub fn storage(&self) -> Vec<StorageMount> {
        let mounts = self.mounts.iter().filter_map(Mount::mounted);
        mounts.chain(self.volumes.iter().filter_map(Volume::mounted)).collect()
    }

    /// The names of the stores that it mounts or copies.
    pub fn stores(&self) -> indexmap::IndexSet<&str> {
        let volumes = self.volumes.iter().filter_map(|volume| volume.name.as_deref());
        self.mounts.iter().filter_map(Mount::store).chain(volumes).collect()
    }

    /// Its variables that say how to reach a bucket.
    pub fn bucket_variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.variables.plain().chain(self.variables.secrets());
        all.filter(|(name, value)| !value.is_empty() && is_bucket_variable(name))
    }
}

/// `start_mounters` in `script/sh/buckets.sh` has the same list.
pub fn is_bucket_variable(name: &str) -> bool {
    ["AWS_", "AZURE_", "RCLONE_", "GOOGLE_", "CLOUDSDK_"].iter().any(|own| name.starts_with(own))
}

#[cfg(test)]
mod tests {
    use crate::model::task::{Storage, parse};

    #[test]
    fn a_mounts_options_become_rclones_or_are_refused() {
        for (fields, expected) in [
            ("vfs_write_back: 3m", Some("--vfs-write-back=180s")),
            ("vfs_write_back: 0.5", Some("--vfs-write-back=500ms")),
            ("vfs_cache_max_age: 2d", Some("--vfs-cache-max-age=172800s")),
            ("buffer_size: 1.5GB", Some("--buffer-size=1.5G")),
            ("transfers: 2", Some("--transfers=2")),
            ("vfs_write_back: banana", None),
            ("buffer_size: -1M", None),
            ("transfers: 2 --rc", None),
        ] {
            let yaml = format!(
                "file_mounts: {{b: {{source: 's3://b', type: DATASET_RW, config: {{mount_cached: {{{fields}}}}}}}}}"
            );
            let last = parse("t", &yaml).ok().and_then(|file| {
                match file.tasks[0].storage().remove(0).storage {
                    Storage::Bucket { mut options, .. } => options.pop(),
                    _ => None,
                }
            });
            assert_eq!(last.as_deref(), expected, "{fields}");
        }
    }
}
