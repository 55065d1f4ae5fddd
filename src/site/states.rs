//! Reads what managed jobs have said of themselves, and tells a failed read from an empty one.

use super::Site;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell;
use crate::script::layout;
use crate::script::protocol::state_file::{StateFiles, state_files};

/// A launch's `states` directory.
pub enum States {
    Listed(StateFiles),
    /// Purged, cleaned, or on a file system that is not mounted.
    Absent,
    Unreadable(Error),
}

impl Site {
    /// For each of these launches' directories, in order.
    pub async fn read_states(&self, caller: &Caller, dirs: &[&str]) -> Result<Vec<States>> {
        let script = format!("{}list_states {}", include_str!("states.sh"), shell::join(dirs));
        let output = self.run(caller, &script).await?;
        let mut parts = output.parts(&["launch"]);
        let each = dirs.iter().map(|dir| match parts.next().unwrap_or_default() {
            part if part.has("listed") => States::Listed(state_files(&part.text("listed"))),
            part if part.has("absent") => States::Absent,
            part => States::Unreadable(
                self.unreadable(&layout::Launch(dir).states()).quoting(&part.text("launch")),
            ),
        });
        Ok(each.collect())
    }
}
