//! One look at a site's queue, and the questions that it leaves open. Each is asked once for a whole array.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::job::{Job, Observation, Question};
use crate::base::error::Result;
use crate::model::slurm::job::{SlurmJob, SlurmState};
use crate::script::protocol::state_file::RunKey;
use crate::site::cluster::{Cluster, Lookup};

/// Submissions that are asked for by id in one look. The others wait for the next.
const LOOKUPS: usize = 300;

#[derive(Default)]
pub struct Listing {
    /// By tag.
    submissions: HashMap<String, Known>,
    lookups: usize,
    /// By directory.
    begun: HashMap<String, Result<Option<HashSet<RunKey>>>>,
}

#[derive(Default)]
struct Known {
    id: Option<String>,
    /// By the index in an array.
    members: HashMap<Option<u32>, SlurmJob>,
    /// Once it was asked for by id: whether the controller gave a real answer.
    answered: Option<bool>,
    receipt: Option<Result<Option<String>>>,
    is_void: bool,
}

impl Listing {
    pub fn new(jobs: impl IntoIterator<Item = SlurmJob>) -> Self {
        let mut listing = Self::default();
        jobs.into_iter()
            .for_each(|job| listing.submissions.entry(job.name.clone()).or_default().add(job));
        listing
    }

    pub async fn of(cluster: &impl Cluster, tags: &BTreeSet<String>) -> Result<Self> {
        Ok(Self::new(if tags.is_empty() { Vec::new() } else { cluster.list(tags).await? }))
    }

    /// Brings the job's state up to date. After an error, the job is as it was.
    pub async fn locate(&mut self, cluster: &impl Cluster, job: &mut Job) -> Result<()> {
        if job.may_start_anew() {
            return Ok(());
        }
        let (mut next, mut observation) = (job.clone(), self.observe(job, Observation::Unlisted));
        while let Some(question) = next.step(observation) {
            observation = self.ask(cluster, &next, question).await?;
        }
        *job = next;
        Ok(())
    }

    fn observe(&self, job: &Job, otherwise: Observation) -> Observation {
        let id = self.id_of(&job.submission.tag);
        match id.zip(self.member(&job.submission.tag, job.index)) {
            Some((id, listed)) => {
                Observation::Listed { id: id.into(), state: listed.state.clone() }
            }
            // The rest of its array is there.
            None if job.id.is_none() && id.is_some() => Observation::Receipt(id.map(String::from)),
            None => otherwise,
        }
    }

    async fn ask(
        &mut self,
        cluster: &impl Cluster,
        job: &Job,
        question: Question,
    ) -> Result<Observation> {
        let submission = &job.submission;
        let known = self.submissions.entry(submission.tag.clone()).or_default();
        Ok(match question {
            Question::ReadReceipt => {
                let receipt = match known.receipt.take() {
                    Some(receipt) => receipt,
                    None => cluster.read_receipt(submission).await,
                };
                Observation::Receipt(known.receipt.insert(receipt).clone()?)
            }
            Question::WriteReceipt(id) => {
                if known.receipt.is_none() {
                    cluster.write_receipt(submission, &id).await?;
                    known.receipt = Some(Ok(Some(id)));
                }
                self.observe(job, Observation::Silence)
            }
            Question::LookUp(id) => {
                if known.answered.is_none() && self.lookups < LOOKUPS {
                    self.lookups += 1;
                    let found = cluster.look_up(submission, &id).await?;
                    known.answered = Some(!matches!(found, Lookup::Silent));
                    if let Lookup::Found(jobs) = found {
                        jobs.into_iter().for_each(|job| known.add(job));
                    }
                    // What was read of its files is older than this answer.
                    self.begun.remove(&submission.dir);
                }
                let is_forgotten = known.answered == Some(true);
                self.observe(
                    job,
                    if is_forgotten { Observation::Forgotten } else { Observation::Silence },
                )
            }
            Question::Void => {
                if !known.is_void {
                    cluster.void(submission).await?;
                    (known.is_void, known.receipt) = (true, None);
                    self.begun.remove(&submission.dir);
                }
                Observation::Voided
            }
            Question::HasBegun => {
                if !self.begun.contains_key(&submission.dir) {
                    self.begun.insert(submission.dir.clone(), cluster.begun(submission).await);
                }
                let begun = self.begun[&submission.dir].as_ref().map_err(Clone::clone)?;
                Observation::Begun(begun.as_ref().is_none_or(|keys| keys.contains(&job.key)))
            }
        })
    }

    pub fn member(&self, tag: &str, index: Option<u32>) -> Option<&SlurmJob> {
        self.submissions.get(tag)?.members.get(&index)
    }

    /// Slurm's reasons for the queued members of a submission.
    pub fn reasons(&self, tag: &str) -> impl Iterator<Item = &str> {
        let members = self.submissions.get(tag).into_iter().flat_map(|own| own.members.values());
        members.map(|job| &job.state).filter_map(SlurmState::queued_for)
    }

    pub fn id_of(&self, tag: &str) -> Option<&str> {
        self.submissions.get(tag)?.id.as_deref()
    }
}

impl Known {
    fn add(&mut self, job: SlurmJob) {
        let (id, index) = job.id.split_once('_').unwrap_or((&job.id, ""));
        self.id = Some(id.into());
        self.members.insert(index.parse().ok(), job);
    }
}
