//! What Slurm lists of a site's managed jobs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::model::slurm::job::{SlurmJob, SlurmState};
use crate::site::{Lookup, Site};
use crate::store::{RunRecord, Slot};

/// Submissions that are asked for by id in one round. The others wait for the next.
const LOOKUPS: usize = 300;

#[derive(Default)]
pub struct Listing {
    /// By the name that they were submitted under.
    submissions: HashMap<String, Submitted>,
    /// For each that was asked for by id, whether the controller gave a real answer.
    looked_up: HashMap<String, bool>,
}

#[derive(Default)]
struct Submitted {
    id: String,
    /// The state and the partition, by the index in an array.
    members: HashMap<Option<u32>, (SlurmState, String)>,
}

impl Listing {
    pub async fn of(site: &Site, tags: &BTreeSet<String>, caller: &Caller) -> Result<Self> {
        let mut listing = Self::default();
        if !tags.is_empty() {
            site.jobs_named(caller, tags).await?.into_iter().for_each(|job| listing.add(job));
        }
        Ok(listing)
    }

    pub async fn of_runs(site: &Site, runs: &[RunRecord], caller: &Caller) -> Result<Self> {
        let tags = runs.iter().filter_map(|run| Some(run.slot.as_ref()?.tag.clone())).collect();
        Self::of(site, &tags, caller).await
    }

    fn add(&mut self, job: SlurmJob) {
        let (id, index) = job.id.split_once('_').unwrap_or((&job.id, ""));
        let submitted = self.submissions.entry(job.name).or_default();
        submitted.id = id.into();
        submitted.members.insert(index.parse().ok(), (job.state, job.partition));
    }

    /// Asks by id for a run that is not listed under its name: it has been renamed or forgotten.
    pub async fn look_up(&mut self, site: &Site, run: &RunRecord, caller: &Caller) -> Result<()> {
        let Some(Slot { tag, id: Some(id), .. }) = &run.slot else { return Ok(()) };
        if self.find(run).is_some()
            || self.looked_up.contains_key(tag)
            || self.looked_up.len() >= LOOKUPS
        {
            return Ok(());
        }
        // A submission that was voided after it had begun has no id, and was cancelled by name.
        let found = if id.is_empty() {
            Lookup::Forgotten
        } else {
            site.look_up(caller, id, &run.launch_dir).await?
        };
        self.looked_up.insert(tag.clone(), !matches!(found, Lookup::Silent));
        if let Lookup::Found(jobs) = found {
            jobs.into_iter().for_each(|job| self.add(SlurmJob { name: tag.clone(), ..job }));
        }
        Ok(())
    }

    pub fn find(&self, run: &RunRecord) -> Option<&SlurmState> {
        self.member(run).map(|(state, _)| state)
    }

    pub fn partition(&self, run: &RunRecord) -> Option<&String> {
        self.member(run).map(|(_, partition)| partition)
    }

    fn member(&self, run: &RunRecord) -> Option<&(SlurmState, String)> {
        let slot = run.slot.as_ref()?;
        self.submissions.get(&slot.tag)?.members.get(&slot.index)
    }

    /// Whether the controller itself has said that it no longer has the run.
    pub fn has_forgotten(&self, run: &RunRecord) -> bool {
        let answered =
            run.slot.as_ref().is_some_and(|slot| self.looked_up.get(&slot.tag) == Some(&true));
        answered && self.find(run).is_none()
    }

    /// Slurm's reason, if the run is queued.
    pub fn queued_for(&self, run: &RunRecord) -> Option<&str> {
        self.find(run).and_then(SlurmState::queued_for)
    }

    /// Slurm's reasons for the queued members of a submission.
    pub fn reasons(&self, tag: &str) -> impl Iterator<Item = &str> {
        self.submissions
            .get(tag)
            .into_iter()
            .flat_map(|own| own.members.values())
            .filter_map(|(state, _)| state.queued_for())
    }

    pub fn id_of(&self, tag: &str) -> Option<String> {
        self.submissions.get(tag).map(|submitted| submitted.id.clone())
    }
}

/// Slurm's ids of these runs, with the members of an array in one word.
pub fn slurm_ids<'a>(runs: impl IntoIterator<Item = &'a RunRecord>) -> Vec<String> {
    let mut arrays: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for slot in runs.into_iter().filter_map(|run| run.slot.as_ref()) {
        slot.id.iter().for_each(|id| {
            arrays.entry(id).or_default().extend(slot.index.map(|index| index.to_string()))
        });
    }
    let words = arrays.into_iter().flat_map(|(id, indexes)| match indexes.is_empty() {
        true => vec![id.to_string()],
        false => indexes.chunks(200).map(|some| format!("{id}_[{}]", some.join(","))).collect(),
    });
    words.collect()
}
