//! A managed job that races. Its runs have no site meanwhile, so no watcher touches them.

use std::sync::Arc;

use super::Managed;
use super::draft::Draft;
use super::words::name_ranges;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::script::{self, RACE_SCRIPT, RACING, layout};
use crate::store::{LaunchRecord, Prize, RaceEntry, RaceRecord, RunRecord, Slot};
use crate::work::race::{Intent, Owner};

struct RacingJob {
    managed: Arc<Managed>,
    /// Also its launch's.
    id: u32,
}

impl Managed {
    pub(super) fn resume_races(self: &Arc<Self>) -> Result<()> {
        for race in self.services.store.races()? {
            if let Prize::Managed(id) = race.prize {
                self.services.run_race(race, RacingJob { managed: self.clone(), id });
            }
        }
        Ok(())
    }

    /// Stores the runs of a launch whose files are on all its targets, and queues the first on each.
    pub(super) async fn race(
        self: &Arc<Self>,
        launch: &LaunchRecord,
        mut runs: Vec<RunRecord>,
        caller: &Caller,
    ) -> Result<()> {
        let entries = launch.targets.iter().map(|target| {
            let (Draft { tag, mut arguments, prepare, .. }, dir) =
                (Draft::new(launch, target, &runs[..1], Vec::new()), launch.dir(target));
            // Its one member comes last.
            let at = arguments.len() - 2;
            let batch_script = std::mem::replace(&mut arguments[at], RACE_SCRIPT.into());
            let gate = script::enter_race(&dir, &batch_script, &layout::Launch(&dir).void(&tag));
            RaceEntry::new(target.key(), (tag, dir), prepare + &gate, arguments, target.patience)
        });
        let race =
            RaceRecord::new(launch.token.clone(), Prize::Managed(launch.id), entries.collect());
        let waits = !self.standing(&launch.depends_on)?.sites.is_empty();
        let after = format!("the daemon queues it after {}", name_ranges(&launch.depends_on));
        for run in &mut runs {
            (run.site, run.partition, run.details) =
                (String::new(), String::new(), waits.then(|| after.clone()));
        }
        // A race that finds no runs ends, while runs with no race would wait for ever.
        self.services.store.save_race(&race)?;
        let saved = self.save(runs, true);
        self.services.run_race(race, RacingJob { managed: self.clone(), id: launch.id });
        saved?;
        if waits {
            caller.warn(format!("{after}, so it must be running then"));
            return Ok(());
        }
        self.services.announce_race(&launch.name, &launch.token, caller).await
    }
}

impl RacingJob {
    /// Those that it has not given to a site yet.
    fn runs(&self) -> Result<Vec<RunRecord>> {
        let mut runs = self.managed.services.store.runs(&RunFilter::job(self.id))?;
        runs.retain(RunRecord::is_racing);
        Ok(runs)
    }

    /// Why it is not to run after all, if it is not.
    fn obstacle(
        &self,
        launch: &LaunchRecord,
        first: &RunRecord,
    ) -> Result<Option<(Reason, Option<String>)>> {
        let limit =
            launch.stages[0].start_within.map(|seconds| first.submitted_at + i64::from(seconds));
        Ok(match self.managed.standing(&launch.depends_on)?.failure {
            _ if self.managed.services.store.to_cancel()?.contains(&(self.id, 0)) => {
                Some((Reason::Cancelled, None))
            }
            Some(failure) => Some((Reason::Dependency, Some(failure))),
            None => limit.filter(|at| *at < timing::now()).map(|_| (Reason::NotStarted, None)),
        })
    }
}

impl Owner for RacingJob {
    fn caller(&self) -> Caller {
        self.managed.background()
    }

    fn intent(&self) -> Result<Intent> {
        let (store, mut runs) = (&self.managed.services.store, self.runs()?);
        let Some(first) = runs.first() else { return Ok(Intent::End) };
        let launch = store.launch(self.id)?;
        if self.obstacle(&launch, first)?.is_some() {
            return Ok(Intent::End);
        }
        let cancelled = store.to_cancel()?;
        for run in
            runs.iter_mut().filter(|run| run.task > 0 && cancelled.contains(&(run.job, run.task)))
        {
            run.close(ManagedState::Cancelled, Reason::Cancelled, timing::now());
            self.managed.save([&*run], false)?;
        }
        let is_due = self.managed.standing(&launch.depends_on)?.sites.is_empty();
        Ok(if is_due { Intent::Run } else { Intent::Wait })
    }

    async fn tell(&self, news: &str, _: bool) -> Result<()> {
        let racing =
            RunFilter { site: Some(String::new()), ..RunFilter::job(self.id).unfinished() };
        if self.managed.services.store.explain(&racing, news)? {
            self.managed.changes.send_replace(());
        }
        Ok(())
    }

    async fn award(&self, race: &RaceRecord, index: usize) -> Result<bool> {
        let (launch, entry) = (self.managed.services.store.launch(self.id)?, &race.entries[index]);
        let mut runs = self.runs()?;
        for run in &mut runs {
            run.assign(&launch, &launch.targets[index]);
            let slot = Slot {
                tag: entry.tag.clone(),
                index: None,
                id: entry.slurm_id.clone(),
                at: timing::now(),
            };
            (run.slot, run.details) = ((run.task == 0).then_some(slot), None);
        }
        self.managed.save(runs, true)?;
        self.managed.watcher(&entry.site).expect_change();
        Ok(true)
    }

    fn before_grant(&self) -> String {
        String::new()
    }

    async fn give_up(&self, cause: Option<&str>) -> Result<()> {
        let mut runs = self.runs()?;
        let Some(first) = runs.first() else { return Ok(()) };
        let launch = self.managed.services.store.launch(self.id)?;
        let obstacle = self.obstacle(&launch, first)?;
        for run in &mut runs {
            run.assign(&launch, &launch.targets[0]);
            match (cause, &obstacle) {
                _ if run.state.is_final() => {}
                (Some(_), _) if run.task > 0 => {
                    run.close(ManagedState::Cancelled, Reason::EarlierTask, timing::now())
                }
                (Some(cause), _) => {
                    run.close(ManagedState::FailedNoResource, Reason::Refused, timing::now());
                    run.details = Some(cause.into());
                }
                (None, Some((_, Some(failure)))) => run.close_for(failure),
                (None, own) => run.close(
                    ManagedState::Cancelled,
                    own.as_ref().map_or(Reason::Cancelled, |own| own.0),
                    timing::now(),
                ),
            }
        }
        self.managed.save(runs, true)
    }

    /// A retry or a move may have taken the directory into use since, and has then written its record anew.
    fn tidy(&self, race: &RaceRecord, entry: usize) -> Result<String> {
        let dir = quote(&race.entries[entry].dir);
        Ok(format!(
            "[[ -e {dir}/launch.json{RACING} ]] && is_absent {dir}/launch.json && remove_tree {dir}"
        ))
    }
}
