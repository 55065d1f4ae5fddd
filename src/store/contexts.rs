//! Which allocation each directory means. A file of its own, so that no daemon is needed to read it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Error, Result};
use crate::base::paths;
use crate::base::paths::Paths;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contexts {
    version: u32,
    directories: BTreeMap<String, String>,
}

fn file(paths: &Paths) -> PathBuf {
    paths.home.join("contexts.json")
}

fn here() -> Result<PathBuf> {
    std::env::current_dir().context("cannot tell the current directory")
}

impl Contexts {
    fn read(paths: &Paths) -> Result<Self> {
        let Some(bytes) = paths::read_small(&file(paths))? else {
            return Ok(Self { version: VERSION, directories: BTreeMap::new() });
        };
        serde_json::from_slice(&bytes).ok().filter(|own: &Self| own.version <= VERSION).ok_or_else(
            || {
                Error::new(format!("{} is damaged, or from a newer tow", file(paths).display()))
                    .hint("remove it, and choose again with `tow context use`")
            },
        )
    }

    fn change(paths: &Paths, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let turn = paths::open_private(&paths.state("contexts.lock")?)?;
        turn.lock().context("cannot lock the contexts")?;
        let mut all = Self::read(paths)?;
        change(&mut all)?;
        paths::replace(
            &file(paths),
            &serde_json::to_vec_pretty(&all).context("cannot write the contexts")?,
        )
    }

    /// The nearest directory that has one, and its allocation.
    fn nearest(&self) -> Result<Option<(String, String)>> {
        let found = here()?
            .ancestors()
            .find_map(|path| self.directories.get_key_value(path.to_string_lossy().as_ref()));
        Ok(found.map(|(directory, name)| (directory.clone(), name.clone())))
    }
}

pub fn current(paths: &Paths) -> Result<Option<String>> {
    Ok(Contexts::read(paths)?.nearest()?.map(|(_, name)| name))
}

pub fn all(paths: &Paths) -> Result<BTreeMap<String, String>> {
    Ok(Contexts::read(paths)?.directories)
}

pub fn choose(paths: &Paths, name: &str) -> Result<()> {
    Contexts::change(paths, |all| {
        all.directories.insert(here()?.to_string_lossy().into(), name.into());
        Ok(())
    })
}

/// Every one that has the name, or else this directory's.
pub fn forget(paths: &Paths, name: Option<&str>) -> Result<()> {
    Contexts::change(paths, |all| {
        let (before, nearest) = (all.directories.len(), all.nearest()?.map(|(at, _)| at));
        all.directories.retain(|at, own| match name {
            Some(name) => own != name,
            None => Some(at) != nearest.as_ref(),
        });
        let none = || Error::new("there is no such context").hint("`tow context ls` lists them");
        (all.directories.len() < before).then_some(()).ok_or_else(none)
    })
}
