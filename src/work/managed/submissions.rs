//! Which submissions Slurm has: those on record on a cluster, and those whose answer was lost.

use std::collections::{BTreeMap, HashMap};

use super::listing::Listing;
use super::states::AllStates;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::name::is_name;
use crate::model::slurm::job;
use crate::site::Site;
use crate::store::found::MAX_COUNT;
use crate::store::{RunRecord, Slot};

/// By member and task: the latest attempt that was submitted, and its place in Slurm.
pub type Slots = HashMap<(u32, u32), (u32, Slot)>;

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

/// Finds out what became of submissions that have no id. One that left no trace is voided first, so
/// that it cannot run beside the one that replaces it; its runs then have no slot.
pub async fn resolve_doubts(
    site: &Site,
    runs: &mut [RunRecord],
    listing: &Listing,
    caller: &Caller,
) -> Result<()> {
    let doubtful = runs.iter().filter_map(|run| {
        let slot = run.slot.as_ref().filter(|slot| slot.id.is_none())?;
        Some((slot.tag.clone(), run.launch_dir.clone()))
    });
    for (tag, dir) in doubtful.collect::<BTreeMap<_, _>>() {
        let receipt = quote(&format!("{dir}/slurm/{tag}.id")).into_owned();
        let id = match listing.id_of(&tag) {
            // Other computers go by the receipt.
            Some(id) => site
                .run(caller, &format!("echo {} >{receipt}", quote(&id)))
                .await
                .map(|_| Some(id))?,
            None => {
                let output = site.run(caller, &format!("read_optional {receipt}")).await?;
                job::submitted_id(&output.or(|| site.unreadable(&dir))?.text(""))
            }
        };
        let mut begun = HashMap::new();
        if id.is_none() {
            let states = quote(&format!("{dir}/states")).into_owned();
            site.cancel(
                caller,
                &tag,
                &format!(
                    "umask 077; mkdir -p {states} && : >{states}/void-{} || exit",
                    quote(&tag)
                ),
            )
            .await?;
            begun = AllStates::required(site, &dir, caller).await?;
        }
        for run in runs.iter_mut() {
            let key = run.key();
            let Some(slot) = run.slot.as_mut().filter(|slot| slot.tag == tag) else { continue };
            match &id {
                Some(_) => slot.id = id.clone(),
                None if begun.contains_key(&key) => slot.id = Some(String::new()),
                None => run.slot = None,
            }
        }
    }
    Ok(())
}
