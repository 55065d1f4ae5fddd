//! What `check` has learned of the programs that each site's jobs have. A file of its own, so that `validate`
//! needs no daemon. It is only a cache: one that cannot be read counts as empty.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result};
use crate::base::paths::{self, Paths};
use crate::model::task::Tools;

const FILE: &str = "tools.json";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteTools {
    pub on_login: Tools,
    pub has_runtime: bool,
    /// How a compute node differed from the login node, at the last `check --deep`.
    pub only_on_login: Tools,
    pub only_on_nodes: Tools,
}

impl SiteTools {
    /// What jobs have, given what the login node has.
    pub fn in_jobs(&self, on_login: &Tools) -> Tools {
        &(on_login - &self.only_on_login) | &self.only_on_nodes
    }
}

/// By site.
pub fn read(paths: &Paths) -> BTreeMap<String, SiteTools> {
    let bytes = paths::read_small(&paths.home.join("state").join(FILE)).ok().flatten();
    serde_json::from_slice(&bytes.unwrap_or_default()).unwrap_or_default()
}

pub fn change(paths: &Paths, site: &str, change: impl FnOnce(&mut SiteTools)) -> Result<SiteTools> {
    let turn = paths::open_private(&paths.state("tools.lock")?)?;
    turn.lock().context("cannot lock the list of tools")?;
    let mut all = read(paths);
    change(all.entry(site.into()).or_default());
    let json = serde_json::to_vec(&all).context("cannot write the list of tools")?;
    paths::replace(&paths.state(FILE)?, &json).map(|()| all[site].clone())
}
