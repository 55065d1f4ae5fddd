//! The submissions that are on record in a launch's directory, whichever computer made them.

use std::collections::{BTreeSet, HashMap};

use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::name::is_name;
use crate::model::slurm::job;
use crate::script::layout;
use crate::script::protocol::MAX_COUNT;
use crate::site::Site;
use crate::store::Slot;

/// By member and task: the latest attempt that was submitted, and its place in Slurm.
pub type Slots = HashMap<(u32, u32), (u32, Slot)>;

/// What has been submitted from a launch's directory, and the lines of the runs that have left it.
pub async fn read_submissions(
    site: &Site,
    dir: &str,
    caller: &Caller,
) -> Result<(Slots, BTreeSet<String>)> {
    let script = format!(
        "{0}is_absent {1}/slurm || {{ list_submissions {1} && section moved && read_optional {2}; }}",
        include_str!("submissions.sh"),
        quote(dir),
        quote(&layout::Launch(dir).moved())
    );
    let output = site.run(caller, &script).await?.or(|| site.unreadable(dir))?;
    Ok((slots(&output.text("")), output.text("moved").lines().map(String::from).collect()))
}

/// Reads what `list_submissions` printed.
pub fn slots(listing: &str) -> Slots {
    let mut slots = Slots::new();
    for line in listing.lines() {
        let [tag, id, task, kind, ref members @ ..] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            continue;
        };
        let (Some(id), Ok(task)) = (job::submitted_id(id), task.parse()) else { continue };
        // A launch's name, which the tag starts with, need not start with a letter.
        if !is_name(&format!("t{tag}")) {
            continue;
        }
        for (word, index) in members.iter().zip(0..) {
            // A plain script has indexes of its own.
            let own =
                word.split_once(':').and_then(|(index, word)| Some((index.parse().ok()?, word)));
            let (index, word) = own.unwrap_or((index, word));
            let numbers = word
                .split_once('.')
                .and_then(|(member, attempt)| member.parse().ok().zip(attempt.parse().ok()));
            let Some((member, attempt)) = numbers.filter(|(_, attempt)| *attempt < MAX_COUNT)
            else {
                continue;
            };
            let slot = Slot {
                tag: tag.into(),
                index: (kind == "array").then_some(index),
                id: Some(id.clone()),
                at: timing::now(),
            };
            if slots.get(&(member, task)).is_none_or(|(earlier, _)| *earlier <= attempt) {
                slots.insert((member, task), (attempt, slot));
            }
        }
    }
    slots
}
