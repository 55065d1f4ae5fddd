//! Decides whether a queued job can never start. Slurm's reason alone seldom says: it is the same
//! for a job that is above a limit as for one that waits its turn under it.

use std::time::Duration;

use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::timing;
use crate::model::plan::{Demand, Placement, SiteFacts};
use crate::model::slurm::job::OwnJob;
use crate::model::slurm::reason;
use crate::model::slurm::reason::{Figure, Outlook};
use crate::site::Site;

#[derive(Debug, Clone)]
pub struct Obstacle {
    /// The cause and the next step.
    pub words: String,
    /// The job might start if these were left to the site.
    pub figures: &'static [Figure],
    /// The job was submitted a moment ago. One that has waited long may only be paused by the
    /// site, and its place in the queue is worth something.
    pub is_new: bool,
}

impl Obstacle {
    /// A more modest request for the same task, if there is one.
    pub fn retreat(&self, placement: &Placement) -> Option<Placement> {
        let mut modest = placement.clone();
        self.figures.iter().any(|figure| modest.leave_to_site(*figure)).then_some(modest)
    }
}

/// A fresh look at a site's limits and at the user's jobs.
pub struct Inquiry {
    facts: SiteFacts,
    jobs: Vec<OwnJob>,
}

impl Inquiry {
    pub async fn open(site: &Site, caller: &Caller) -> Result<Self> {
        site.forget_policy(Duration::ZERO);
        Ok(Self { facts: site.facts(caller).await?, jobs: site.own_jobs(caller).await? })
    }

    /// `id` is the job's or its array's, and `why` Slurm's reason.
    pub fn obstacle(&self, id: &str, why: &str, placement: &Placement) -> Option<Obstacle> {
        let (site, outlook) = (&self.facts, reason::outlook(why)?);
        let job = self.jobs.iter().find(|job| job.id == id && job.is_queued)?;
        let is_new = site.now - job.submitted_at < timing::NEWLY_QUEUED;
        let partition = site.catalog.partitions.iter().find(|own| own.name == job.partition);
        let terms =
            partition.map(|own| site.policy.terms(own, job.account.as_deref(), job.qos.as_deref()));
        let placement = &Placement { time: job.time, ..placement.clone() };
        let known = partition
            .zip(terms.as_ref())
            .and_then(|(partition, terms)| Demand { site, partition, placement, terms }.obstacle());
        // A reason outlives its cause until Slurm looks again, so no other job may have run since.
        let is_alone = is_new
            && self.jobs.iter().filter(|other| self.may_share(job, other, why)).all(|other| {
                !other.has_run || other.ended_at.is_some_and(|at| at < job.submitted_at)
            });
        let words = match (known, outlook) {
            (Some(misfit), _) => misfit.with_hint(),
            (None, Outlook::Never) => reason::waiting(why),
            (None, Outlook::NeverIfAlone) if is_alone => reason::alone(why),
            _ => return None,
        };
        Some(Obstacle { words, figures: reason::figures(why), is_new })
    }

    /// Whether `other` may count towards the limit that holds `job` back for this reason.
    fn may_share(&self, job: &OwnJob, other: &OwnJob, why: &str) -> bool {
        let qoses = |job: &OwnJob| {
            let partitions = &self.facts.catalog.partitions;
            let partition = partitions.iter().find(|own| own.name == job.partition)?;
            Some(Vec::from_iter(partition.qos.clone().into_iter().chain([job.qos.clone()?])))
        };
        match qoses(job).zip(qoses(other)).filter(|_| why.starts_with("QOS")) {
            Some((own, others)) => own.iter().any(|name| others.contains(name)),
            None => true,
        }
    }
}
