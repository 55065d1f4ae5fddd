//! The state files of the launches that one round has read.

use std::collections::{BTreeSet, HashMap};

use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::script::protocol::state_file::StateFile;
use crate::site::{Site, States};
use crate::store::RunRecord;

/// By the launch's directory.
#[derive(Default)]
pub struct AllStates(pub HashMap<String, States>);

impl AllStates {
    /// Reads those of these launches that it does not have yet.
    pub async fn read(&mut self, site: &Site, dirs: BTreeSet<&str>, caller: &Caller) -> Result<()> {
        let dirs: Vec<_> = dirs.into_iter().filter(|dir| !self.0.contains_key(*dir)).collect();
        if !dirs.is_empty() {
            let found = site.read_states(caller, &dirs).await?;
            self.0.extend(dirs.into_iter().map(String::from).zip(found));
        }
        Ok(())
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
