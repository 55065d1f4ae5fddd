//! Chooses the sites that can take a request's tasks, and whether those race.

use std::sync::Arc;

use futures_util::future::try_join_all;
use indexmap::IndexSet;

use super::pool::WorkersPlan;
use super::request::Request;
use super::{Managed, spread};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::model::notify::Notify;
use crate::model::plan::{Candidate, Placement, Room};
use crate::model::task::{Header, Recovery, Sweep, Task};
use crate::script::PlainScript;
use crate::work::files::Sources;
use crate::work::placement::{Choice, PlaceOptions};
use crate::work::race;

/// All that is settled before any site is written to.
pub(super) struct Plan {
    pub header: Header,
    pub tasks: Vec<Task>,
    pub sources: Vec<Sources>,
    pub sweep: Sweep,
    /// For each site that could take the launch, best first: a choice for each task.
    pub sites: Vec<Vec<Choice>>,
    /// A plain script runs in the place of the one task, which then has only its files and variables.
    pub script: Option<PlainScript>,
    pub depends_on: Vec<(u32, u32)>,
    pub races: bool,
    pub notify: Option<Notify>,
    /// Set if the launch's runs are a pool's workers.
    pub workers: Option<WorkersPlan>,
}

impl Plan {
    /// Takes the request's jobs out of it, for a pool's workers to run. They need no files or sites of their own.
    pub fn of_members(request: &mut Request) -> Self {
        Self {
            header: request.header.clone(),
            tasks: request.tasks.clone(),
            sources: Vec::new(),
            sweep: std::mem::replace(&mut request.sweep, Sweep::of(1)),
            sites: Vec::new(),
            script: None,
            depends_on: std::mem::take(&mut request.depends_on),
            races: false,
            notify: request.notify.clone(),
            workers: None,
        }
    }

    pub fn name(&self) -> String {
        self.header.name.clone().or(self.tasks[0].name.clone()).unwrap_or("task".into())
    }

    /// One for each of `sites`.
    pub fn rooms(&self) -> Vec<Room> {
        self.sites.iter().map(|choices| choices[0].candidate.room).collect()
    }

    /// For each of `sites`: how many jobs it gets, and its part of the limit `at_once`.
    pub fn shares(&self, at_once: Option<u32>) -> Vec<(u32, Option<u32>)> {
        if self.races {
            return vec![(1, None); self.sites.len()];
        }
        spread::spread(self.sweep.jobs(), at_once, &self.rooms())
    }
}

impl Managed {
    pub(super) async fn place_request(
        self: &Arc<Self>,
        request: Request,
        options: PlaceOptions,
        caller: &Caller,
    ) -> Result<Plan> {
        let Request { header, tasks, settings, sweep, depends_on, race, notify, .. } = request;
        let sources = try_join_all(
            tasks.iter().map(|task| Sources::scan(task, caller, &self.services.paths.home)),
        )
        .await?;
        let is_set_to_race = settings[0].global().race;
        let needs_every_site = race
            || is_set_to_race == Some(true)
            || sweep.jobs() > 1
            || tasks.len() > 1
            || !depends_on.is_empty();
        let options = PlaceOptions { all: options.all || needs_every_site, ..options };
        let placed = try_join_all(
            tasks
                .iter()
                .zip(&settings)
                .map(|(task, settings)| self.services.place(task, settings, options, caller)),
        )
        .await?;
        let with_store = tasks.iter().position(|task| !task.stores().is_empty());
        let by_task = placed.into_iter().map(|own| own.choices).collect();
        let mut sites = common_sites(by_task, with_store.unwrap_or(0));
        // On another site, a store of the same name has other files.
        if with_store.is_some() {
            sites.truncate(1);
        }
        if sites.is_empty() {
            return Err(Error::new("no one site can run all the tasks")
                .hint("they share Slurm's dependencies and a directory; launch them separately"));
        }
        for Candidate { placement, wanted, .. } in
            sites.iter().flatten().map(|choice| &choice.candidate)
        {
            if let Some(recovery) = &wanted.recovery {
                check_grace(placement, recovery, "shorten job_recovery's timeout_grace")?;
            }
        }
        let is_entry = |choices: &Vec<Choice>| choices.iter().all(race::is_worth_entering);
        let why_not = match sites.iter().filter(|choices| is_entry(choices)).count() {
            _ if sweep.jobs() > 1 => Some("a sweep is shared among the sites"),
            _ if header.parallel => Some("a group's tasks start together"),
            _ if with_store.is_some() => Some("a store is on one site"),
            ..2 => Some("no second site can run it"),
            _ => None,
        };
        let races = race::decide(race, is_set_to_race, why_not, caller);
        sites.retain(|choices| !races || is_entry(choices));
        Ok(Plan {
            header,
            tasks,
            sources,
            sweep,
            sites,
            script: None,
            depends_on,
            races,
            notify,
            workers: None,
        })
    }
}

/// For each site that can run every task, each task's best choice there. The task `leading` ranks the sites.
fn common_sites(mut by_task: Vec<Vec<Choice>>, leading: usize) -> Vec<Vec<Choice>> {
    let ranked = IndexSet::<_>::from_iter(by_task[leading].iter().map(|own| own.site.name.clone()));
    let take_best = |choices: &mut Vec<Choice>, site: &str| {
        let at = choices.iter().position(|choice| choice.site.name == site)?;
        Some(choices.remove(at))
    };
    let on_site = |site: String| by_task.iter_mut().map(|own| take_best(own, &site)).collect();
    ranked.into_iter().filter_map(on_site).collect()
}

/// Fails if a job that restarts at its time limit would be told to stop as soon as it starts.
pub(super) fn check_grace(placement: &Placement, recovery: &Recovery, hint: &str) -> Result<()> {
    match placement.time {
        Some(limit) if recovery.on_timeout > 0 && limit.0 <= recovery.grace => {
            let words = format!("the time limit of {limit} is over before `timeout_grace` begins");
            Err(Error::new(words).hint(hint))
        }
        _ => Ok(()),
    }
}
