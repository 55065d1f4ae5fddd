//! Takes members out of their pool's queue: those that are cancelled, that no worker will come for, or that another site can run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::Managed;
use super::outlook::Outlook;
use super::tend::{Stopping, Tending};
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::pool::{cancellation, closing_line, entries_of};
use crate::store::{LaunchRecord, RunRecord, TargetRecord};

impl Managed {
    /// By job and attempt, the members that are to stop, and whether they are to end if they run. Then the commands
    /// that put them on their lists.
    pub(super) fn list_stopping(&self, round: &Tending<'_>) -> Result<(Stopping, String)> {
        let store = &self.services.store;
        let cancelled = BTreeSet::from_iter(store.to_cancel()?.into_iter().map(|(job, _)| job));
        let (mut stopping, mut lists) = (HashMap::new(), BTreeMap::<String, String>::new());
        for page in store.runs_with_ids(cancelled.union(&round.cache.leaving).copied()) {
            let is_here = |run: &RunRecord| {
                round.launches.contains_key(&run.launch) && run.site_key() == *round.key
            };
            for run in page?.into_iter().filter(|run| is_here(run) && !run.state.is_final()) {
                let (id, is_to_end) = ((run.job, run.attempt), cancelled.contains(&run.job));
                stopping.insert(id, is_to_end);
                if let Some(slot) =
                    run.slot.filter(|_| round.cache.listed.get(&id) != Some(&is_to_end))
                {
                    let list = lists
                        .entry(format!("{}/batches/{}/cancelled", run.launch_dir, slot.tag))
                        .or_default();
                    *list += &cancellation(slot.index.unwrap_or(0), is_to_end);
                }
            }
        }
        let append = |(path, words): (String, String)| {
            format!("printf %s {} >>{1} || is_absent {1} || exit\n", quote(&words), quote(&path))
        };
        Ok((stopping, lists.into_iter().map(append).collect()))
    }

    /// Closes or moves the listed members that do not run. Returns whether there was any.
    pub(super) async fn stop_members(
        self: &Arc<Self>,
        round: &mut Tending<'_>,
        outlook: &Outlook,
    ) -> Result<bool> {
        let (store, now) = (&self.services.store, timing::now());
        let listed = BTreeSet::from_iter(round.cache.listed.keys().map(|(job, _)| *job));
        round.cache.leaving.retain(|job| listed.contains(job));
        let (end, mut has_stopped) = (outlook.end(&round.pool.name), false);
        for page in store.runs_with_ids(listed.into_iter()) {
            let mut runs = page?;
            runs.retain(RunRecord::is_waiting);
            for own in runs.chunk_by_mut(|one, next| one.launch == next.launch) {
                let (launch, before) = (&round.launches[&own[0].launch], own.to_vec());
                let (mut lines, mut moved) = (String::new(), BTreeMap::<_, Vec<RunRecord>>::new());
                let places = self.other_places(round, launch, outlook)?;
                for run in own.iter_mut() {
                    let is_cancelled =
                        round.cache.listed.get(&(run.job, run.attempt)) == Some(&true);
                    let place = places.iter().find(|target| run.may_go_to(target));
                    if let Some(target) = place.filter(|_| !is_cancelled) {
                        let mut gone = run.clone();
                        gone.renew();
                        gone.tried.push(round.key.name.clone());
                        gone.assign(launch, target);
                        moved.entry(target.key()).or_default().push(gone);
                    } else {
                        lines.extend(run.stop(is_cancelled, end.as_ref(), now));
                    }
                }
                for (key, gone) in moved {
                    let to = self.reach(&key, round.caller).await?;
                    self.carry_over(launch, &to, &before[0], &gone, round.caller).await?;
                    for run in gone {
                        let at = own.partition_point(|other| other.job < run.job);
                        own[at] = run;
                    }
                    self.save(&*own, true)?;
                    self.watcher(&key).expect_change();
                }
                self.save(&*own, true)?;
                has_stopped |= *own != before;
                self.tidy_queue(round, launch, &before, &lines).await?;
            }
        }
        Ok(has_stopped)
    }

    /// Adds the daemon's lines to a journal, and removes the entries of those members' batches that have nobody left.
    async fn tidy_queue(
        &self,
        round: &Tending<'_>,
        launch: &LaunchRecord,
        stopped: &[RunRecord],
        lines: &str,
    ) -> Result<()> {
        let tags = BTreeSet::from_iter(stopped.iter().filter_map(RunRecord::tag).map(String::from));
        if tags.is_empty() {
            return Ok(());
        }
        let left = self.services.store.tags(&round.members_of(launch.id))?;
        let journal = format!("{}/journals/daemon-{}", stopped[0].launch_dir, self.token);
        let script = format!("printf %s {} >>{}\n", quote(lines), quote(&journal))
            + &remove_entries(round, launch, tags.difference(&left));
        round.site.run(round.caller, &script).await.map(drop)
    }

    /// For a sweep that has ended here: removes the entries that an interrupted `tidy_queue` or a late hand-back has
    /// left, for which a worker would go on waiting in Slurm's queue.
    pub(super) async fn clear_queue(&self, round: &Tending<'_>) -> Result<()> {
        let (store, mut script) = (&self.services.store, String::new());
        for (id, _) in store.pool_launches(&round.pool.home)? {
            let launch = store.launch(id)?;
            let tags = store.tags(&RunFilter::launch(&launch).on(round.key))?;
            let left = store.tags(&round.members_of(id))?;
            script += &remove_entries(round, &launch, tags.difference(&left));
        }
        round.site.run(round.caller, &script).await.map(drop)
    }

    /// The other sites on which the launch's members would fare better, best first.
    fn other_places<'a>(
        &self,
        round: &Tending<'_>,
        launch: &'a LaunchRecord,
        outlook: &Outlook,
    ) -> Result<Vec<&'a TargetRecord>> {
        let (store, pool, mut places) = (&self.services.store, &round.pool, Vec::new());
        let allowed =
            RunFilter { jobs: Some(pool.version().size.most), ..RunFilter::launch(pool.newest()) };
        for target in launch.targets.iter().filter(|target| target.site != round.key.name) {
            let mut workers = store.runs(&allowed)?;
            workers.retain(|run| run.site == target.site && !run.is_broken());
            let waiting = RunFilter {
                states: vec![ManagedState::Pending],
                launch: Some(launch.id),
                ..RunFilter::default().on(&target.key()).unfinished()
            };
            let is_better = match outlook {
                Outlook::Halted(_) => !workers.is_empty(),
                Outlook::Unserved => {
                    workers.iter().any(RunRecord::has_been_ready) && store.count(&waiting)? == 0
                }
                Outlook::Fine | Outlook::Lost | Outlook::Down => false,
            };
            places.extend(is_better.then_some(target));
        }
        Ok(places)
    }

    /// Marks those that the next round is to take out.
    pub(super) fn choose_leaving(&self, round: &mut Tending<'_>, outlook: &Outlook) -> Result<()> {
        let (store, must_go) = (&self.services.store, outlook.end("").is_some());
        for launch in round.launches.values().filter(|_| !matches!(outlook, Outlook::Fine)) {
            let places = self.other_places(round, launch, outlook)?;
            if !must_go && places.is_empty() {
                continue;
            }
            for page in store.pages(&round.members_of(launch.id))? {
                let mut runs = store.runs(&page)?;
                runs.retain(|run| {
                    !run.leaving && (must_go || places.iter().any(|target| run.may_go_to(target)))
                });
                runs.iter_mut().for_each(|run| run.leaving = true);
                round.cache.leaving.extend(runs.iter().map(|run| run.job));
                self.save(runs, true)?;
            }
        }
        Ok(())
    }
}

/// The commands that remove every entry of these batches.
fn remove_entries<'a>(
    round: &Tending<'_>,
    launch: &LaunchRecord,
    tags: impl Iterator<Item = &'a String>,
) -> String {
    let queue = round.pool.dir(&round.key.name) + "/queue/";
    tags.map(|tag| {
        format!("rm -f {}{}\n", quote(&queue), entries_of(&launch.dir_name(), &quote(tag)))
    })
    .collect()
}

impl RunRecord {
    pub(super) fn is_waiting(&self) -> bool {
        !self.state.is_final() && self.state != ManagedState::Running
    }

    /// For a listed member that waits, and goes to no other site. `end` is its outlook's. Returns the line for a journal, if it is closed.
    pub(super) fn stop(
        &mut self,
        is_cancelled: bool,
        end: Option<&(ManagedState, String)>,
        now: i64,
    ) -> Option<String> {
        if is_cancelled {
            self.close(ManagedState::Cancelled, Reason::Cancelled, now);
        } else if let Some((state, words)) = end {
            let is_cancelled = *state == ManagedState::Cancelled;
            self.close(*state, if is_cancelled { Reason::Cancelled } else { Reason::NoPool }, now);
            self.details = Some(words.clone());
        } else if self.seat().is_none() {
            // It stays after all. Its old place is on the list for good, so it gets a new one.
            self.renew();
            self.attempt += 1;
        }
        let end = (self.state, self.reason.filter(|_| self.slot.is_some())?);
        Some(closing_line(self.key(), end, self.recoveries, (self.started_at.unwrap_or(0), now)))
    }

    /// One that has begun stays with its workdir, and none goes back to where it has been.
    fn may_go_to(&self, target: &TargetRecord) -> bool {
        !self.has_begun
            && !self.is_foreign
            && self.seat().is_none()
            && !self.sites_ruled_out().contains(&target.site)
    }
}
