//! Reads what batch scripts have said of their runs, and tells a failed read from an empty one.

use std::collections::{BTreeSet, HashMap};

use super::advance::{Marks, StateFile, state_files};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell;
use crate::site::Site;
use crate::store::RunRecord;

/// A launch's `states` directory.
pub enum States {
    Listed(Marks),
    /// Purged, cleaned, or on a file system that is not mounted.
    Absent,
    Unreadable(Error),
}

/// By the launch's directory.
#[derive(Default)]
pub struct AllStates(pub HashMap<String, States>);

impl AllStates {
    /// Reads those of these launches that it does not have yet.
    pub async fn read(&mut self, site: &Site, dirs: BTreeSet<&str>, caller: &Caller) -> Result<()> {
        let dirs: Vec<_> = dirs.into_iter().filter(|dir| !self.0.contains_key(*dir)).collect();
        if dirs.is_empty() {
            return Ok(());
        }
        let script = format!("{}list_states {}", include_str!("states.sh"), shell::join(&dirs));
        let output = site.run(caller, &script).await?;
        let mut parts = output.parts(&["launch"]);
        for dir in dirs {
            let part = parts.next().unwrap_or_default();
            let states = if part.has("listed") {
                States::Listed(state_files(&part.text("listed")))
            } else if part.has("absent") {
                States::Absent
            } else {
                States::Unreadable(
                    site.unreadable(&format!("{dir}/states")).quoting(&part.text("launch")),
                )
            };
            self.0.insert(dir.into(), states);
        }
        Ok(())
    }

    /// For a decision that cannot be made without them.
    pub async fn required(site: &Site, dir: &str, caller: &Caller) -> Result<Marks> {
        let mut all = Self::default();
        all.read(site, [dir].into(), caller).await?;
        match all.0.remove(dir) {
            Some(States::Listed(state_files)) => Ok(state_files),
            Some(States::Unreadable(error)) => Err(error),
            _ => Err(site.unreadable(&format!("{dir}/states")).details(["it is not there"])),
        }
    }

    /// Whether a run that has no state file truly has none, as against one that could not be read.
    pub fn are_known(&self, run: &RunRecord) -> bool {
        matches!(self.0.get(&run.launch_dir), Some(States::Listed(_)))
    }

    pub fn state_file(&self, run: &RunRecord) -> Option<&StateFile> {
        let States::Listed(state_files) = self.0.get(&run.launch_dir)? else { return None };
        state_files.get(&run.key())
    }
}
