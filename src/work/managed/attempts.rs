//! Gives each attempt of a retry to one computer.
//!
//! A retry may be submitted long after it was asked for, so Slurm's queue cannot show that it is taken. A file in
//! the launch's `retries` does. If its computer has submitted nothing after a while, another may claim the
//! attempt after it. A batch script that finds such a later claim runs nothing.

use std::collections::HashMap;

use super::Managed;
use super::words::name_jobs;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::{join, quote};
use crate::base::{text, timing};
use crate::script::layout;
use crate::script::protocol::MAX_COUNT;
use crate::script::protocol::state_file::{RunKey, run_name};
use crate::site::Site;
use crate::store::LaunchRecord;

impl Managed {
    /// By member and task, the attempts that this computer may submit: the wanted ones, or later ones.
    pub(super) async fn claim_attempts(
        &self,
        site: &Site,
        launch: &LaunchRecord,
        wanted: &[RunKey],
        claimant: &str,
        caller: &Caller,
    ) -> Result<HashMap<(u32, u32), u32>> {
        if wanted.is_empty() {
            return Ok(HashMap::new());
        }
        let dir = launch.dir(launch.target(&site.name));
        let script = format!(
            "{}claim_attempts {} {} {} {}",
            include_str!("attempts.sh"),
            quote(&layout::Launch(&dir).retries()),
            quote(claimant),
            timing::RETRY_CLAIM_MINUTES,
            join(wanted.iter().copied().map(run_name))
        );
        let output = site.run(caller, &script).await?;
        let answers = output.or(|| site.unwritable(&dir))?.text("");
        let (mut claimed, mut lost, mut answers) = (HashMap::new(), Vec::new(), answers.lines());
        for (member, task, least) in wanted {
            let attempt = answers.next().and_then(|word| word.parse().ok());
            match attempt.filter(|attempt| (*least..MAX_COUNT).contains(attempt)) {
                Some(attempt) => drop(claimed.insert((*member, *task), attempt)),
                None => lost.push(launch.id + member),
            }
        }
        if !lost.is_empty() {
            caller.warn(format!(
                "another computer is retrying {}; `tow jobs queue -r` shows when it has submitted that. If it has not after {}, a retry here takes over",
                name_jobs(lost.into_iter()),
                text::count(timing::RETRY_CLAIM_MINUTES, "minute")
            ));
        }
        Ok(claimed)
    }
}
