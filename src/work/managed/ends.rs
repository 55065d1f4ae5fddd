//! Learns how runs ended that Slurm has let go of, and that left no final state in `states`.
//!
//! The batch script also writes its final state to Slurm's log, which is open already and so needs
//! no inode. Slurm's own notices there, and its accounts, tell of the ends that it caused.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Managed;
use super::advance::Observation;
use super::states::AllStates;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::{shell, timing};
use crate::model::filter::RunFilter;
use crate::model::slurm::job::{self, End};
use crate::model::state::ManagedState;
use crate::script::layout;
use crate::script::protocol::state_file::{StateFile, state_files};
use crate::site::{Site, States};
use crate::store::RunRecord;

/// What is left of a run outside `states`.
#[derive(Default)]
pub struct LeftoverLog {
    /// The final state that the batch script wrote to Slurm's log.
    pub state_file: Option<StateFile>,
    pub end: Option<End>,
    /// Slurm could not start some step, and the batch script has said nothing.
    pub has_failed_start: bool,
    /// Whether its log was read, or is surely not there.
    pub complete: bool,
}

/// For each of the runs, in order.
pub async fn read_leftover_logs(
    site: &Site,
    runs: &[&RunRecord],
    caller: &Caller,
) -> Result<Vec<LeftoverLog>> {
    let (mut script, mut ids) = (include_str!("ends.sh").to_string(), BTreeSet::new());
    for run in runs {
        let slot = run.slot.as_ref();
        let (dir, tag) = (layout::Launch(&run.launch_dir), slot.map_or("", |slot| &slot.tag));
        let log = dir.log(tag, slot.and_then(|slot| slot.index));
        script += &format!("show_log {}\n", shell::join([log, dir.members(tag)]));
        ids.extend(slot.and_then(|slot| slot.id.as_deref()));
    }
    if runs.is_empty() {
        return Ok(Vec::new());
    } else if !ids.is_empty() {
        script += &format!(
            "section accounts; timeout 20 sacct -nPX --jobs={} --format=JobID,State,JobName",
            quote(&Vec::from_iter(ids).join(","))
        );
    }
    let output = site.run(caller, &script).await?;
    let accounts = output.text("accounts");
    let accounted = |run: &RunRecord| {
        let slot = run.slot.as_ref()?;
        End::accounted(&accounts, &slot.tag, slot.id.as_ref()?, slot.index)
    };
    let each = runs.iter().zip(output.parts(&["run"])).map(|(run, part)| {
        let log = part.text("log");
        let said: Vec<_> = log.lines().filter_map(|line| line.strip_prefix("tow-state ")).collect();
        // Only a cancellation ends a job that Slurm never started. A plain script may also have had no place for its log.
        let is_telling = !run.is_script || run.has_prerequisites;
        let unstarted = part.has("unstarted") && !run.has_begun && is_telling;
        LeftoverLog {
            state_file: state_files(&said.join("\n"))
                .remove(&run.key())
                .filter(StateFile::is_final),
            end: accounted(run).or(End::in_log(&log)).or(unstarted.then_some(End::Cancelled)),
            has_failed_start: said.is_empty() && job::tells_of_failed_start(&log),
            complete: part.has("log") || part.has("absent"),
        }
    });
    Ok(each.collect())
}

impl Managed {
    /// Corrects ended runs by their final state files. One may have been closed while its directory was
    /// away, or by an older tow that could not read it.
    pub(super) async fn correct_by_state_files(
        self: &Arc<Self>,
        filter: &RunFilter,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        for key in store.sites(filter)? {
            let (site, mut states) = (self.reach(&key, caller).await?, AllStates::default());
            let here = filter.clone().on(&key);
            for page in store.pages(&here)? {
                let dirs: BTreeSet<_> =
                    store.runs(&page)?.into_iter().map(|run| run.launch_dir).collect();
                states.read(&site, dirs.iter().map(String::as_str).collect(), caller).await?;
            }
            let unreadable = states.0.values().find_map(|own| match own {
                States::Unreadable(error) => Some(error.clone()),
                _ => None,
            });
            let correct = move |run: &mut RunRecord| {
                let was = run.state;
                if let Some(file) =
                    states.state_file(run).filter(|file| was.is_final() && file.is_final())
                {
                    run.advance(Observation::Gone(None), Some(file), false, timing::now());
                }
                run.state != was
            };
            self.revise(&key, here, correct).await?;
            unreadable.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Looks again at the runs that ended with no word of how, as far as their sites answer soon.
    pub async fn look_again_at_unknown(
        self: &Arc<Self>,
        filter: &RunFilter,
        caller: &Caller,
    ) -> Result<()> {
        let unknown = RunFilter { states: vec![ManagedState::FailedController], ..filter.clone() };
        let sites = self.services.store.sites(&unknown)?;
        let each = sites.iter().map(async |key| {
            let own = unknown.clone().on(key);
            tokio::time::timeout(timing::LISTING, self.correct_by_state_files(&own, caller)).await
        });
        futures_util::future::join_all(each).await;
        Ok(())
    }
}
