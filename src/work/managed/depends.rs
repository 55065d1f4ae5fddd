//! `--depends-on`: a launch that starts once other jobs have succeeded.
//!
//! Slurm sees to that if it has them all, so no laptop is needed. Otherwise the launch is held back here. Slurm
//! also cancels it when one of them only moves or is submitted anew, and then it is submitted again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Managed;
use super::words::name_ranges;
use crate::api::{self, Which};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::store::{LaunchRecord, RunRecord, SiteKey};

/// With more ids than this in one `--dependency`, the daemon waits in Slurm's place.
const MOST_IDS: usize = 200;

/// How the jobs stand that a launch depends on.
#[derive(Default)]
pub(super) struct Standing {
    /// The first that has ended badly, in words.
    pub failure: Option<String>,
    /// The sites of those that have not ended.
    pub sites: BTreeSet<SiteKey>,
    /// Their ids in Slurm, unless one has none yet.
    ids: Option<Vec<String>>,
    /// The submissions of all of them.
    pub tags: BTreeSet<String>,
}

impl Standing {
    /// Whether the launch can be given to that site now. Slurm cannot hold a pool's members back.
    pub fn lets_submit(&self, launch: &LaunchRecord, site: &SiteKey) -> bool {
        self.slurm_ids(site).is_some_and(|ids| ids.is_empty() || launch.pool.is_none())
    }

    /// What Slurm on that site would have to wait for. `None` if only the daemon can.
    pub fn slurm_ids(&self, site: &SiteKey) -> Option<&[String]> {
        self.ids
            .as_deref()
            .filter(|ids| ids.len() <= MOST_IDS && self.sites.iter().all(|own| own == site))
    }
}

impl Managed {
    /// The ranges of ids that a request names. Fails if one of those jobs has ended badly.
    pub(super) async fn prerequisites(
        self: &Arc<Self>,
        jobs: &[Which],
        caller: &Caller,
    ) -> Result<Vec<(u32, u32)>> {
        let mut ids = BTreeSet::new();
        for which in jobs {
            ids.extend(self.chosen(&api::newest(std::slice::from_ref(which)))?);
        }
        let ids = Vec::from_iter(ids);
        let ranges =
            ids.chunk_by(|one, next| one + 1 == *next).map(|run| (run[0], run[run.len() - 1]));
        let ranges: Vec<_> = ranges.collect();
        if !ranges.is_empty() {
            self.freshen(
                &RunFilter { ids: ranges.clone(), ..RunFilter::default() },
                timing::JOBS_FRESH,
                caller,
            )
            .await?;
        }
        match self.standing(&ranges)?.failure {
            Some(failure) => Err(Error::new(format!("{failure}, so this would never start"))
                .hint("run it again with `tow jobs retry`, or leave it out of --depends-on")),
            None => Ok(ranges),
        }
    }

    /// Fails if a retry of the launch would be cancelled at once, for a job that is not retried with it.
    pub(super) fn check_prerequisites_again(
        &self,
        launch: &LaunchRecord,
        is_retried: impl Fn(&RunRecord) -> bool,
    ) -> Result<()> {
        if launch.depends_on.is_empty() {
            return Ok(());
        }
        let awaited = RunFilter { ids: launch.depends_on.clone(), ..RunFilter::default() };
        for run in self.services.store.each_run(&awaited)? {
            let run = run?;
            if run.dooms_dependents() && !is_retried(&run) {
                return Err(Error::new(format!(
                    "job {} is {}, so job {} would never start",
                    run.job, run.state, launch.id
                ))
                .hint(format!("retry job {} first, or with it", run.job)));
            }
        }
        Ok(())
    }

    /// Only ended jobs are cleaned, and their end has been seen by then, so one that is missing counts as done.
    pub(super) fn standing(&self, ranges: &[(u32, u32)]) -> Result<Standing> {
        self.standing_with(ranges, &[])
    }

    /// `fresh` are runs, in order, that are newer than the database's.
    fn standing_with(&self, ranges: &[(u32, u32)], fresh: &[RunRecord]) -> Result<Standing> {
        let mut standing = Standing { ids: Some(Vec::new()), ..Standing::default() };
        if ranges.is_empty() {
            return Ok(standing);
        }
        // By tag: the array's id, and its awaited members that have not ended.
        let mut submissions = BTreeMap::<String, (String, Vec<String>)>::new();
        let mut whole_launches = BTreeMap::new();
        for run in self
            .services
            .store
            .each_run(&RunFilter { ids: ranges.into(), ..RunFilter::default() })?
        {
            let run = run?;
            let newer = fresh.binary_search_by_key(&(run.job, run.task), |own| (own.job, own.task));
            let run = newer.map_or(run, |at| fresh[at].clone());
            standing.tags.extend(run.tag().map(String::from));
            if run.dooms_dependents() {
                standing.failure.get_or_insert(format!("job {} is {}", run.job, run.state));
            }
            if run.auxiliary || run.state.is_final() {
                continue;
            }
            standing.sites.insert(run.site_key());
            let last = run.launch + run.jobs - 1;
            let is_whole =
                run.attempt == 0 && ranges.iter().any(|own| own.0 <= run.launch && last <= own.1);
            let own = run.slurm_id().filter(|_| !run.leaving);
            match run.slot.and_then(|slot| Some((own?, slot.id?, slot.tag))) {
                Some((own, array, tag)) => {
                    *whole_launches.entry(tag.clone()).or_insert(true) &= is_whole;
                    submissions.entry(tag).or_insert((array, Vec::new())).1.push(own);
                }
                None => standing.ids = None,
            }
        }
        for (tag, (array, members)) in submissions {
            let is_many = members.len() > MOST_IDS && whole_launches[&tag];
            standing.ids.iter_mut().for_each(|ids| {
                if is_many { ids.push(array.clone()) } else { ids.extend(members.clone()) }
            });
        }
        Ok(standing)
    }

    /// Ends the unstarted runs that wait for a job which has ended badly, and renews those that Slurm has cancelled for
    /// less. Returns those that are to be taken out of the queue.
    pub(super) fn follow_prerequisites(
        &self,
        runs: &mut [RunRecord],
        is_to_end: impl Fn(&RunRecord) -> bool,
    ) -> Result<BTreeSet<(u32, u32)>> {
        let mut doomed = BTreeSet::new();
        let waits = |run: &RunRecord| {
            run.has_prerequisites
                && run.started_at.is_none()
                && !run.is_foreign
                && !is_to_end(run)
                && matches!(run.reason, None | Some(Reason::Cancelled))
        };
        let launches: BTreeSet<_> =
            runs.iter().filter(|run| waits(run)).map(|run| run.launch).collect();
        for launch in launches {
            let standing =
                self.standing_with(&self.services.store.launch(launch)?.depends_on, runs)?;
            let is_stale = |run: &RunRecord| {
                standing.ids.is_none() || !standing.tags.iter().all(|tag| run.awaited.contains(tag))
            };
            for run in runs.iter_mut().filter(|run| run.launch == launch && waits(run)) {
                match &standing.failure {
                    Some(_) if run.slot.is_some() && !run.state.is_final() => {
                        doomed.insert((run.job, run.task));
                    }
                    Some(failure) => run.close_for(failure),
                    None if run.state.is_final() && !run.awaited.is_empty() && is_stale(run) => {
                        run.renew()
                    }
                    None => {}
                }
            }
        }
        Ok(doomed)
    }

    /// Tells the launch's held runs why they are.
    pub(super) fn hold_for_prerequisites(
        &self,
        launch: &LaunchRecord,
        held: &RunFilter,
        standing: &Standing,
    ) -> Result<()> {
        let Some(failure) = &standing.failure else {
            let words = format!("the daemon submits it after {}", name_ranges(&launch.depends_on));
            return self.services.store.explain(held, &words).map(drop);
        };
        for page in self.services.store.pages(held)? {
            let mut runs = self.services.store.runs(&page)?;
            runs.iter_mut().for_each(|run| run.close_for(failure));
            self.save(runs, false)?;
        }
        Ok(())
    }
}

impl RunRecord {
    fn dooms_dependents(&self) -> bool {
        !self.auxiliary && self.state.is_final() && self.state != ManagedState::Succeeded
    }

    pub(super) fn close_for(&mut self, failure: &str) {
        self.close(ManagedState::Cancelled, Reason::Dependency, timing::now());
        self.details = Some(format!("{failure}, and it depends on that"));
    }
}
