//! Asks Slurm whether it would take a placement, and when it would start.

use futures_util::future::join_all;

use super::{Choice, PlaceOptions};
use crate::base::caller::Caller;
use crate::base::error::{Kind, Result};
use crate::model::plan::{Candidate, Demand, Placement, Readiness, Start};
use crate::model::slurm::job::Verdict;
use crate::model::slurm::reason;
use crate::model::slurm::reason::Figure;
use crate::script;
use crate::site::cluster::{Refusal, RefusalReason};

/// What is left to the site, in turn, after it has refused Towline's own figures.
const RETREATS: [&[Figure]; 3] =
    [&[Figure::Time], &[Figure::Memory], &[Figure::Time, Figure::Memory, Figure::Cpus]];

/// Tries a site's choices, which come best first. Each trial costs the controller two requests, so
/// an allocation that can start in the first leaves the others until it falls back on them.
pub(super) async fn try_all(
    mut choices: Vec<Choice>,
    place_options: PlaceOptions,
    caller: &Caller,
) -> Vec<(Choice, Result<()>)> {
    let attempt = async |mut choice: Choice| {
        let outcome = choice.try_out(place_options.managed, caller).await;
        (choice, outcome)
    };
    let mut tried = Vec::new();
    let looks_free = choices.first().is_some_and(|own| own.candidate.readiness == Readiness::Now);
    if looks_free && !place_options.all && !place_options.managed {
        let (first, outcome) = attempt(choices.remove(0)).await;
        let is_enough = outcome.is_ok() && first.is_ideal() && first.moved_to.is_none();
        tried.push((first, outcome));
        if is_enough {
            let unasked = |choice| (Choice { start: Start::Unasked, ..choice }, Ok(()));
            tried.extend(choices.drain(..).map(unasked));
        }
    }
    tried.extend(join_all(choices.into_iter().map(attempt)).await);
    tried
}

impl Choice {
    /// Whether no other choice could be better.
    pub(super) fn is_ideal(&self) -> bool {
        self.start == Start::Now && self.candidate.preference == 0 && !self.candidate.is_last_resort
    }

    /// Runs `sbatch --test-only` for a choice that `try_all` skipped.
    pub async fn ask_if_unasked(&mut self, caller: &Caller) -> Result<()> {
        match self.start {
            Start::Unasked => self.try_out(false, caller).await,
            _ => Ok(()),
        }
    }

    pub async fn ask(&self, placement: &Placement, caller: &Caller) -> Result<Verdict, Refusal> {
        let scope = &self.candidate.scope;
        let arguments = script::sbatch_arguments("tow-trial", placement, scope);
        self.site.would_accept(caller, &self.facts.base(scope)?, &arguments).await
    }

    /// Sets `start`. A figure that Towline chose is dropped if that helps: a submit filter, or a
    /// limit that cannot be read, may allow less than the partition says.
    async fn try_out(&mut self, may_hold_back: bool, caller: &Caller) -> Result<()> {
        let verdict = match self.ask(&self.candidate.placement, caller).await {
            Ok(verdict) => verdict,
            Err(Refusal { reason: RefusalReason::TooMany, error }) => {
                self.start = Start::AtLimit;
                return if may_hold_back { Ok(()) } else { Err(error) };
            }
            Err(Refusal { error, .. }) if error.kind == Kind::Failed => {
                self.retreat(caller).await.ok_or(error)?
            }
            Err(Refusal { error, .. }) => return Err(error),
        };
        self.start = self.judge(&verdict, caller).await;
        let Candidate { placement, notices, .. } = &mut self.candidate;
        if let Some(other) = verdict.partition.filter(|own| *own != placement.partition) {
            notices.push(format!("the site moves such a job to the partition {other}"));
            self.moved_to = Some(other);
        }
        Ok(())
    }

    async fn retreat(&mut self, caller: &Caller) -> Option<Verdict> {
        let mut tried = vec![self.candidate.placement.clone()];
        for figures in RETREATS {
            let mut modest = tried[0].clone();
            for figure in figures {
                modest.leave_to_site(*figure);
            }
            if tried.contains(&modest) {
                continue;
            }
            if let Ok(verdict) = self.ask(&modest, caller).await {
                if (modest.cpus, modest.memory) != (tried[0].cpus, tried[0].memory) {
                    self.candidate.notices.push(format!(
                        "Slurm refused {}, so the site's defaults fill in; `tow check --fix` looks for a form that it takes",
                        tried[0].resources()
                    ));
                }
                self.candidate.placement = modest;
                return Some(verdict);
            }
            tried.push(modest);
        }
        None
    }

    async fn judge(&self, verdict: &Verdict, caller: &Caller) -> Start {
        let Candidate { placement, scope, readiness, wanted, is_at_limit, .. } = &self.candidate;
        let mut partitions = self.facts.catalog.partitions.iter();
        let is_default = partitions.any(|own| own.default && own.name == placement.partition);
        let is_usual = is_default || wanted.partition.is_some() || scope.partition.is_some();
        let start = Start::judge(*readiness, is_usual, verdict, self.facts.now);
        if *is_at_limit && start != Start::Doubtful {
            return Start::AtLimit;
        }
        // Slurm's guess counts all queued jobs as ahead, even those that wait for no node.
        let may_be_misled = *readiness == Readiness::Now
            && matches!(start, Start::In(_) | Start::Queued)
            && verdict.start.is_some()
            && self.facts.maintenance_within(placement.time).is_none()
            && !scope.has_option("begin");
        if !may_be_misled {
            return start;
        }
        let own = self.site.own_jobs(caller).await.unwrap_or_default();
        let queued =
            || own.iter().filter(|job| job.is_queued && job.partition == placement.partition);
        match queued().count() > 0 && queued().all(|job| reason::wants_no_nodes(&job.reason)) {
            true => Start::Now,
            false => start,
        }
    }

    /// Whether a submit filter gives this job an account or QOS under which it can start, though
    /// the user's default ones would bar it.
    pub(super) async fn is_freed_by_filter(&self, caller: &Caller) -> Result<bool> {
        let (Candidate { placement, scope, .. }, site) = (&self.candidate, &*self.facts);
        if !site.policy.has_filter || scope.qos.is_some() || scope.has_option("qos") {
            return Ok(false);
        }
        let arguments = script::sbatch_arguments("tow-trial", placement, scope);
        let real = self.site.filtered(caller, &site.base(scope)?, &arguments).await?;
        Ok(real.is_some_and(|[partition, account, qos]| {
            site.catalog.partitions.iter().filter(|own| own.name == partition).any(|partition| {
                let terms = &site.policy.terms(partition, Some(&account), Some(&qos));
                Demand { site, partition, placement, terms }.obstacle().is_none()
            })
        }))
    }
}
