//! The stores and buckets that a batch script mounts: as bind mounts in a container, and as links on the host.

use serde::{Deserialize, Serialize};

use super::layout;
use crate::base::shell::{self, assign, quote};
use crate::model::settings::Scope;
use crate::model::task::{Destination, Storage, StorageMount, Task};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Mounts {
    /// The site's directory of stores. A relative path is below the home.
    pub stores: String,
    pub all: Vec<StorageMount>,
    /// Buckets are copied in and written back.
    pub copies_buckets: bool,
}

/// What the directory of a bucket or an empty volume is called. It is the same in each hold.
fn key(mount: &StorageMount) -> String {
    let about = format!("{} {}", mount.destination, mount.url().unwrap_or_default());
    blake3::hash(about.as_bytes()).to_hex()[..12].into()
}

/// A shell word for the directory that a mount shows.
fn target(mount: &StorageMount) -> String {
    match &mount.storage {
        Storage::Store { name, below } => {
            format!("\"$TOW_STORES\"{}", quote(&layout::in_store("", name, below)))
        }
        Storage::Bucket { .. } => format!("\"$TOW_BUCKETS\"/{}", key(mount)),
        Storage::Empty => format!("\"$TOW_VOLUMES\"/{}", key(mount)),
    }
}

/// A line for a job's `env.sh` on the host.
pub(super) fn link(mount: &StorageMount) -> String {
    let destination = match &mount.destination {
        Destination::Workdir(path) => format!("\"$TOW_WORKDIR\"/{} inside", quote(path)),
        Destination::Home(path) => format!("\"$HOME\"/{} inside", quote(path)),
        Destination::Root(path) => format!("/{} outside", quote(path)),
    };
    format!("tow_link {} {destination}\n", target(mount))
}

impl Mounts {
    pub fn of(task: &Task, scope: &Scope, stores: String) -> Self {
        Self { stores, all: task.storage(), copies_buckets: scope.copy_buckets == Some(true) }
    }

    pub fn has_buckets(&self) -> bool {
        self.all.iter().any(|mount| mount.url().is_some())
    }

    /// The mount in which a job's path lies, and where that path is on shared storage, if it is there. `dir` is the job's directory.
    pub fn find(&self, path: &str, dir: &str) -> Option<(&StorageMount, Option<String>)> {
        let path = Destination::parse(path).ok()?.in_container() + "/";
        self.all.iter().find_map(|mount| {
            let rest = path.strip_prefix(&(mount.destination.in_container() + "/"))?;
            let top = match &mount.storage {
                Storage::Store { name, below } => Some(layout::in_store(&self.stores, name, below)),
                Storage::Empty => Some(format!("{dir}/volumes/{}", key(mount))),
                Storage::Bucket { .. } => {
                    self.copies_buckets.then(|| format!("{dir}/buckets/{}", key(mount)))
                }
            };
            Some((mount, top.map(|top| format!("{top}/{rest}").trim_end_matches('/').into())))
        })
    }

    /// For the file `mounted` in a Slurm job's directory: a line `STORE PATH` for each mount. STORE is `-` for another kind,
    /// and PATH is given if it is a link on the host that other jobs can see.
    pub fn listing(&self, in_container: bool) -> String {
        let line = |mount: &StorageMount| {
            let is_seen = !in_container && matches!(mount.destination, Destination::Root(_));
            let path = if is_seen { mount.destination.to_string() } else { String::new() };
            format!("{} {path}\n", mount.store().unwrap_or("-"))
        };
        self.all.iter().map(line).collect()
    }

    /// What `storage.sh` and `buckets.sh` read.
    pub(super) fn render(&self, in_container: bool) -> String {
        let home = if self.stores.starts_with('/') { "" } else { "$HOME/" };
        let mut text = format!("export TOW_STORES={home}{}\n", quote(&self.stores));
        if self.all.is_empty() {
            return text;
        }
        let (mut listing, mut buckets) = (String::new(), String::new());
        for mount in &self.all {
            match &mount.storage {
                Storage::Bucket { url, options } => {
                    let options = options
                        .iter()
                        .map(String::as_str)
                        .chain(mount.read_only.then_some("--read-only"));
                    buckets += &format!(
                        "  \"$1\" {} {} {}\n",
                        key(mount),
                        quote(url),
                        shell::join(options)
                    );
                }
                _ => listing += &format!("  directories+=({})\n", target(mount)),
            }
            if in_container {
                let inside = mount.destination.in_container();
                let mode = if mount.read_only { ":ro" } else { "" };
                listing += &format!("  mounts+=({}:{}{mode})\n", target(mount), quote(&inside));
                // The workdir is a mount itself, and must have the mount point.
                let below = inside.strip_prefix("/root/sky_workdir/");
                listing
                    .extend(below.map(|path| {
                        format!("  directories+=(\"$TOW_WORKDIR\"/{})\n", quote(path))
                    }));
            }
        }
        text += &format!("list_storage() {{\n{listing}  :\n}}\n");
        if !buckets.is_empty() {
            text += &assign("copies_buckets", if self.copies_buckets { "1" } else { "" });
            text += &format!("each_bucket() {{\n{buckets}}}\n");
        }
        text
    }
}
