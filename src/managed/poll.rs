//! One look at all of a site's jobs: one squeue, and one listing for each launch that has begun.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Managed;
use super::advance::{Marks, Sighting, marks};
use crate::caller::Caller;
use crate::error::Result;
use crate::shell::{self, quote};
use crate::site::Site;
use crate::slurm::job::{self, End, SlurmJob, SlurmState};
use crate::slurm::reason;
use crate::store::{ManagedState, Reason, RunFilter, RunRecord};
use crate::timing;

/// Logs that are read in one round, to learn how forgotten jobs ended.
const INQUESTS: usize = 300;

/// By job and task: Slurm's reason for each run that is queued and has never started.
pub type Waiting = HashMap<(u32, u32), String>;

/// Jobs by their name and their index in an array.
pub struct Listing(HashMap<(String, Option<u32>), SlurmJob>);

impl Listing {
    pub async fn of(site: &Site, runs: &[RunRecord], caller: &Caller) -> Result<Self> {
        let tags: BTreeSet<&str> =
            runs.iter().filter_map(|run| Some(run.slot.as_ref()?.tag.as_str())).collect();
        let jobs =
            if tags.is_empty() { Vec::new() } else { site.jobs_named(caller, &tags).await? };
        let key = |job: &SlurmJob| {
            (job.name.clone(), job.id.split_once('_').and_then(|(_, index)| index.parse().ok()))
        };
        Ok(Self(jobs.into_iter().map(|job| (key(&job), job)).collect()))
    }

    pub fn find(&self, run: &RunRecord) -> Option<&SlurmJob> {
        let slot = run.slot.as_ref()?;
        self.0.get(&(slot.tag.clone(), slot.index))
    }

    fn id_of(&self, tag: &str) -> Option<String> {
        let job = self.0.values().find(|job| job.name == tag)?;
        job.id.split('_').next().map(String::from)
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

pub async fn read_marks<'a>(
    site: &Site,
    dirs: impl Iterator<Item = &'a str>,
    caller: &Caller,
) -> Result<HashMap<String, Marks>> {
    let dirs: Vec<_> = dirs.collect::<BTreeSet<_>>().into_iter().collect();
    if dirs.is_empty() {
        return Ok(HashMap::new());
    }
    let script = format!(
        "for dir in {}; do section marks; names=(\"$dir\"/states/*); printf '%s\\n' \"${{names[@]##*/}}\"; done",
        shell::join(&dirs)
    );
    let output = site.run(caller, &script).await?;
    let listings =
        output.sections().skip(1).map(|(_, listing)| marks(&String::from_utf8_lossy(listing)));
    Ok(dirs.into_iter().map(String::from).zip(listings).collect())
}

impl Managed {
    /// Brings the runs up to date, and cancels those that are to end. All are stored but for
    /// those that may yet go to another site.
    pub(super) async fn poll(
        &self,
        site: &Site,
        runs: &mut [RunRecord],
        caller: &Caller,
    ) -> Result<Waiting> {
        let before = runs.to_vec();
        let cancel = self.services.store.to_cancel()?;
        let listing = Listing::of(site, runs, caller).await?;
        self.settle(site, runs, &listing, caller).await?;
        // A job that waits may have run since the last look, and been requeued.
        let seen = |run: &&RunRecord| match listing.find(run).map(|job| &job.state) {
            Some(SlurmState::Pending { .. }) if runs.len() > 200 => {
                run.started_at.is_some() || run.jobs > 1
            }
            _ => run.slot.is_some(),
        };
        let marks =
            read_marks(site, runs.iter().filter(seen).map(|run| run.launch_dir.as_str()), caller)
                .await?;
        let mark = |run: &RunRecord| marks.get(&run.launch_dir)?.get(&run.key());
        let now = timing::now();
        let to_end = |run: &RunRecord| cancel.contains(&(run.job, run.task));
        for run in runs.iter_mut().filter(|run| !run.leaving) {
            match (&run.slot, listing.find(run)) {
                (None, _) if to_end(run) => {
                    run.close(ManagedState::Cancelled, Reason::Cancelled, now)
                }
                (None, _) => {}
                (_, job) => run.advance(
                    job.map_or(Sighting::Missing, |job| Sighting::Listed(&job.state)),
                    mark(run),
                    to_end(run),
                    now,
                ),
            }
        }
        let mut missing: Vec<_> = runs
            .iter_mut()
            .filter(|run| {
                run.slot.is_some()
                    && !run.leaving
                    && !run.state.is_final()
                    && listing.find(run).is_none()
            })
            .take(INQUESTS)
            .collect();
        let ends = inquest(site, &missing, &listing, caller).await?;
        for (run, end) in missing.iter_mut().zip(ends) {
            end.into_iter()
                .for_each(|end| run.advance(Sighting::Gone(end), mark(run), to_end(run), now));
        }
        let mut held_by_slurm = Vec::new();
        for run in runs.iter_mut().filter(|run| run.releases < timing::RELEASES) {
            if matches!(listing.find(run), Some(SlurmJob { state: SlurmState::Pending { reason, .. }, .. }) if reason::is_failed_launch(reason))
            {
                run.releases += 1;
                held_by_slurm.push(run.clone());
            }
        }
        site.release(caller, &slurm_ids(&held_by_slurm)).await?;
        let doomed = self.follow_others(runs, now)?;
        self.save(
            runs.iter()
                .zip(&before)
                .filter(|(new, old)| new != old && !new.failed_to_start())
                .map(|(new, _)| new),
            false,
        )?;

        let state = |run: &RunRecord| listing.find(run).map(|job| &job.state);
        let queued_for = |run: &RunRecord| match state(run) {
            Some(SlurmState::Pending { reason, .. }) => Some(reason.clone()),
            _ => None,
        };
        let live = |run: &RunRecord| {
            matches!(state(run), Some(SlurmState::Pending { .. } | SlurmState::Running { .. }))
        };
        let ending = runs
            .iter()
            .filter(|run| live(run) && (to_end(run) || doomed.contains(&(run.job, run.task))));
        site.cancel_ids(caller, &slurm_ids(ending)).await?;
        let held = runs.iter().filter(|run| {
            !to_end(run)
                && queued_for(run).is_some_and(|why| why == "BeginTime")
                && !run.begins_later
        });
        site.hasten(caller, &slurm_ids(held)).await?;
        let fresh = runs.iter().filter(|run| mark(run).is_none() && !to_end(run));
        Ok(fresh.filter_map(|run| Some(((run.job, run.task), queued_for(run)?))).collect())
    }

    /// Finds out what became of submissions whose answer was lost. One that left no trace is voided
    /// first, so that it cannot run beside the one that replaces it.
    async fn settle(
        &self,
        site: &Site,
        runs: &mut [RunRecord],
        listing: &Listing,
        caller: &Caller,
    ) -> Result<()> {
        let doubtful = runs.iter().filter_map(|run| {
            run.slot
                .as_ref()
                .filter(|slot| slot.id.is_none())
                .map(|slot| (slot.tag.clone(), run.launch_dir.clone()))
        });
        for (tag, dir) in doubtful.collect::<BTreeMap<_, _>>() {
            let mut id = listing.id_of(&tag);
            if id.is_none() {
                id = job::submitted_id(
                    &site
                        .run(caller, &format!("cat {}/slurm/{tag}.id", quote(&dir)))
                        .await?
                        .text(""),
                );
            }
            let mut begun = Marks::new();
            if id.is_none() {
                site.cancel(caller, &tag, &format!(": >{}/states/void-{tag} || exit", quote(&dir)))
                    .await?;
                begun = read_marks(site, [dir.as_str()].into_iter(), caller)
                    .await?
                    .remove(&dir)
                    .unwrap_or_default();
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

    /// Ends the tasks whose fate hangs on another's. Returns those that Slurm may still have queued.
    fn follow_others(&self, runs: &mut [RunRecord], now: i64) -> Result<BTreeSet<(u32, u32)>> {
        let mut doomed = BTreeSet::new();
        for own in runs.chunk_by_mut(|one, next| one.job == next.job).filter(|own| own[0].tasks > 1)
        {
            let (job, in_series) =
                (own[0].job, self.services.store.launch(own[0].launch)?.in_series);
            let mut all = self
                .services
                .store
                .runs(&RunFilter { ids: vec![(job, job)], ..RunFilter::default() })?;
            own.iter().for_each(|run| all[run.task as usize] = run.clone());
            for run in own.iter_mut().filter(|run| {
                run.started_at.is_none()
                    && matches!(run.reason, None | Some(Reason::Cancelled | Reason::Unknown))
            }) {
                let failed_before =
                    all[..run.task as usize].iter().any(|other| other.state.is_failed());
                let cancelled_before = all[..run.task as usize]
                    .iter()
                    .any(|other| other.state == ManagedState::Cancelled);
                let reason = match in_series {
                    true if failed_before => Reason::EarlierTask,
                    true if cancelled_before => Reason::Cancelled,
                    false
                        if run.auxiliary
                            && all
                                .iter()
                                .all(|other| other.auxiliary || other.state.is_final()) =>
                    {
                        Reason::PrimaryEnded
                    }
                    _ => continue,
                };
                // One that Slurm still has is closed once it has let go.
                if run.slot.is_none() || run.state.is_final() {
                    run.close(ManagedState::Cancelled, reason, now);
                } else {
                    doomed.insert((run.job, run.task));
                }
            }
        }
        Ok(doomed)
    }
}

/// For each run that squeue left out: `None` unless it is surely gone, and then how it ended.
async fn inquest(
    site: &Site,
    runs: &[&mut RunRecord],
    listing: &Listing,
    caller: &Caller,
) -> Result<Vec<Option<Option<End>>>> {
    let mut gone: HashMap<&str, bool> = HashMap::new();
    let (mut script, mut ids) = (String::new(), Vec::new());
    for (run, slot) in runs.iter().filter_map(|run| Some((run, run.slot.as_ref()?))) {
        let id = slot.id.as_deref().unwrap_or_default();
        if !gone.contains_key(slot.tag.as_str()) {
            // An answer that lists others of its array is a real one.
            let surely = id.is_empty()
                || listing.id_of(&slot.tag).is_some()
                || site.has_forgotten(caller, id, &slot.tag).await?;
            gone.insert(&slot.tag, surely);
        }
        let log = format!(
            "{}/slurm/{}{}.log",
            run.launch_dir,
            slot.tag,
            slot.index.map(|index| format!("_{index}")).unwrap_or_default()
        );
        script += &format!(
            "section log; [[ ! -e {0} ]] || {{ echo began; tail -c 1000 {0}; }}\n",
            quote(&log)
        );
        ids.extend((!id.is_empty()).then_some(id));
    }
    if !gone.values().any(|gone| *gone) {
        return Ok(Vec::new());
    }
    ids.dedup();
    script += &format!(
        "section accounts; timeout 20 sacct -nPX --array --jobs={} --format=JobID,State,JobName",
        quote(&ids.join(","))
    );
    let output = site.run(caller, &script).await?;
    let accounts = output.text("accounts");
    let logs = output
        .sections()
        .filter(|(name, _)| *name == "log")
        .map(|(_, log)| String::from_utf8_lossy(log));
    let end = |(run, log): (&&mut RunRecord, std::borrow::Cow<'_, str>)| {
        let slot = run.slot.as_ref().filter(|slot| gone[slot.tag.as_str()])?;
        let row = accounts
            .lines()
            .filter(|row| row.ends_with(&slot.tag))
            .find_map(|row| row.strip_prefix(&slot.slurm_id()?)?.strip_prefix('|'));
        let accounted = row.and_then(|row| End::named(row.split(['|', ' ']).next()?));
        // Only a cancellation ends a job that Slurm never started.
        Some(accounted.or(End::in_log(&log)).or(log.is_empty().then_some(End::Cancelled)))
    };
    Ok(runs.iter().zip(logs).map(end).collect())
}
