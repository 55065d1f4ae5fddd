//! Where everything is on a cluster. docs/architecture.md draws the tree.

use std::fmt;

/// Below an allocation's or a managed job's directory.
pub const WORKDIR: &str = "home/sky_workdir";

/// A sweep's states and variables are kept by the thousand, so that no member reads more than that.
pub const SHARD: u32 = 1000;

pub fn allocation(root: &str, id: &str) -> String {
    format!("{root}/allocations/{id}")
}

pub fn snapshot(root: &str, name: &str) -> String {
    format!("{root}/snapshots/{name}")
}

/// Below a store's directory. Beside it are the versions that uploads have replaced.
pub const STORE_FILES: &str = "files";

/// `stores` is the site's directory of them.
pub fn in_store(stores: &str, name: &str, path: &str) -> String {
    format!("{stores}/{name}/{STORE_FILES}/{path}").trim_end_matches('/').into()
}

/// With `node_workdirs`, what stands for `dir` on the node with that index.
pub fn node_dir(dir: &str, node: u32) -> String {
    if node == 0 { dir.into() } else { format!("{dir}/nodes/{node}") }
}

pub fn workdir(dir: &str) -> String {
    format!("{dir}/{WORKDIR}")
}

/// The directory of one Slurm job of an allocation.
pub struct Hold(String);

impl Hold {
    pub fn new(allocation_dir: &str, number: u32) -> Self {
        Self(format!("{allocation_dir}/hold-{number}"))
    }

    pub fn at(dir: &str) -> Self {
        Self(dir.into())
    }

    pub fn dir(&self) -> &str {
        &self.0
    }

    pub fn journal(&self) -> String {
        format!("{self}/events")
    }

    /// Has the Slurm job's id.
    pub fn receipt(&self) -> String {
        format!("{self}/slurm-job-id")
    }

    /// Once this is there, the batch script ends as soon as it starts.
    pub fn released(&self) -> String {
        format!("{self}/released")
    }

    pub fn autostop(&self) -> String {
        format!("{self}/autostop")
    }

    pub fn jobs(&self) -> String {
        format!("{self}/jobs")
    }

    pub fn job(&self, id: u32) -> String {
        format!("{self}/jobs/{id}")
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The directory of a launch of managed jobs. A `tag` is the Slurm name of one of its submissions.
#[derive(Clone, Copy)]
pub struct Launch<'a>(pub &'a str);

impl Launch<'_> {
    pub fn states(self) -> String {
        format!("{}/states", self.0)
    }

    /// Once this is there, that submission's batch script ends as soon as it starts.
    pub fn void(self, tag: &str) -> String {
        format!("{}/states/void-{tag}", self.0)
    }

    /// Has a line with the `run_name` of each run that went to another site.
    pub fn moved(self) -> String {
        format!("{}/moved", self.0)
    }

    /// Has a file with the `run_name` of each attempt that a computer has claimed.
    pub fn retries(self) -> String {
        format!("{}/retries", self.0)
    }

    pub fn receipt(self, tag: &str) -> String {
        format!("{}/slurm/{tag}.id", self.0)
    }

    /// Says which member each index of the array is.
    pub fn members(self, tag: &str) -> String {
        format!("{}/slurm/{tag}.members", self.0)
    }

    pub fn log(self, tag: &str, index: Option<impl fmt::Display>) -> String {
        let index = index.map(|index| format!("_{index}")).unwrap_or_default();
        format!("{}/slurm/{tag}{index}.log", self.0)
    }
}

/// What the workers of all a pool's versions share on one site. It is below the directory of the first version.
pub fn pool(root: &str, home: &str) -> String {
    format!("{root}/jobs/{home}/pool")
}
