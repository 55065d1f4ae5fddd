//! Asks the sites, and ranks the placements that Slurm would accept.

mod choice;
mod needs;
mod obstacle;
mod refit;
mod remedy;
mod render;
mod request;
mod script;
mod trial;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use choice::Choice;
pub use obstacle::{Inquiry, Obstacle};
pub use refit::Resize;

use self::needs::Whereabouts;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::{text, timing};
use crate::model::plan;
use crate::model::plan::{Misfit, Plan, Readiness, SiteFacts, Start};
use crate::model::settings::Settings;
use crate::model::task::Task;
use crate::site::{Answer, Site, ask_all, none_answered};
use crate::store::tools::{self, SiteTools};
use crate::work::services::Services;

/// The most placements that one site's sbatch is asked about.
const MAX_TRIALS: usize = 8;

/// What a launch says of a named store, which elsewhere would be a bucket.
pub const STORE_IS: &str = "a lasting directory on the site's shared storage (`tow storage ls`)";

#[derive(Clone, Copy, Default)]
pub struct PlaceOptions {
    /// Wait for every site, even if the first could start the task now.
    pub all: bool,
    /// Keep asking while sites are out of reach or refuse.
    pub retry: bool,
    /// The task can be held back while a site takes no more jobs.
    pub managed: bool,
    /// False for a dry run.
    pub will_submit: bool,
}

pub struct Placed {
    /// Best first, and never empty.
    pub choices: Vec<Choice>,
    /// The sites that were not waited for.
    pub late: Vec<String>,
}

/// What one site could do for a task.
#[derive(Default)]
struct SiteOffers {
    choices: Vec<Choice>,
    misfits: Vec<Misfit>,
    refusals: Vec<(String, Error)>,
    /// Each of the task's stores that has files there, with the site's name.
    stores: Vec<(String, String)>,
}

impl SiteOffers {
    /// Keeps the choices that Slurm would take. If it takes none, the first refusal's hint says what the site wants.
    async fn add_trials(&mut self, trials: Vec<(Choice, Result<()>)>, caller: &Caller) {
        let mut first_refused = None;
        for (choice, outcome) in trials {
            let candidate = &choice.candidate;
            match outcome {
                Ok(()) => self.choices.push(choice),
                Err(error) => {
                    let doubts = candidate
                        .notices
                        .iter()
                        .filter(|_| candidate.readiness == Readiness::Doubtful);
                    self.refusals.push((candidate.placement.place(), error.details(doubts)));
                    first_refused.get_or_insert(choice);
                }
            }
        }
        // A job that a submit filter moves should be sized for the partition that it ends up in.
        if self.choices.iter().any(|choice| choice.moved_to.is_none()) {
            self.choices.retain(|choice| choice.moved_to.is_none());
        }
        if let (Some(choice), [(_, error), ..], []) =
            (first_refused, &mut self.refusals[..], &self.choices[..])
            && error.kind == Kind::Failed
            && choice.start != Start::AtLimit
        {
            let demands = match choice.unknown_name() {
                None => choice.find_remedy(false, caller).await.and_then(|own| choice.demands(own)),
                hint => hint,
            };
            error.hint = demands.or(error.hint.take());
        }
    }
}

impl Services {
    /// Fails with `NoAnswer` or `Login` only if no site could be asked.
    pub async fn place(
        &self,
        task: &Task,
        settings: &Settings,
        place_options: PlaceOptions,
        caller: &Caller,
    ) -> Result<Placed> {
        let began = Instant::now();
        loop {
            match self.survey(task, settings, place_options, caller).await {
                Err((error, true)) if place_options.retry => {
                    caller.waiting(format!("Trying again: {}", error.summary()));
                    caller.pause(timing::retry_pause(began.elapsed())).await?;
                }
                outcome => {
                    caller.waiting("");
                    return outcome.map_err(|(error, _)| error);
                }
            }
        }
    }

    /// Asks the sites once. An error comes with whether asking again may help.
    async fn survey(
        &self,
        task: &Task,
        settings: &Settings,
        place_options: PlaceOptions,
        caller: &Caller,
    ) -> Result<Placed, (Error, bool)> {
        let named: Option<Vec<&str>> =
            task.alternatives.iter().map(|r| r.site.as_deref()).collect();
        let sites = self
            .sites
            .list(caller, settings, &named.unwrap_or_default())
            .map_err(|error| (error, false))?;
        // Any site may be the one that has its stores.
        let place_options =
            PlaceOptions { all: place_options.all || !task.stores().is_empty(), ..place_options };
        let shared = Arc::new((task.clone(), settings.clone(), tools::read(&self.paths)));
        let ask = |site: Arc<Site>| {
            let (caller, shared) = (caller.clone(), shared.clone());
            async move {
                let (task, settings, known) = &*shared;
                let tools = known.get(&site.name);
                ask_site(site, task, settings, tools, place_options, &caller).await
            }
        };
        let enough = |answers: &[Answer<SiteOffers>]| grace_for_others(answers, place_options);
        let (mut all, mut failures, mut answered) = (SiteOffers::default(), Vec::new(), false);
        let answers = ask_all(&sites, ask, enough).await;
        let late = answers.iter().filter(|answer| answer.result.is_none());
        let late: Vec<_> = late.map(|answer| answer.name.clone()).collect();
        for (name, answer) in answers.into_iter().map(Answer::outcome) {
            match answer {
                Ok(offers) => {
                    answered = true;
                    all.choices.extend(offers.choices);
                    all.misfits.extend(offers.misfits);
                    all.refusals.extend(offers.refusals);
                    all.stores.extend(offers.stores);
                }
                Err(error) => failures.push((name, error)),
            }
        }
        let may_pass = !all.refusals.is_empty()
            || all.misfits.iter().any(|misfit| misfit.may_pass)
            || failures.iter().any(|(_, error)| error.kind == Kind::NoAnswer);
        if !answered {
            return Err((none_answered(failures), may_pass));
        }
        let SiteOffers { mut choices, mut misfits, refusals, stores } = all;
        // They come first, since these are the places that the task fits.
        misfits.splice(..0, refusals.iter().map(|(place, error)| Misfit::refused(place, error)));
        misfits.extend(failures.iter().map(|(place, error)| Misfit::unheard(place, error)));
        prefer_real_sites(&mut choices);
        choices.iter_mut().for_each(|choice| choice.learn_of_stores(&stores));
        choices
            .sort_by_key(|choice| (choice.missing_stores(), choice.start.rank(&choice.candidate)));
        let Some(best) = choices.first() else {
            return Err((plan::nothing_fits(task, &misfits).kind(Kind::NoFit), may_pass));
        };
        if choices.len() + misfits.len() > 1 {
            caller.note(table(&choices, &misfits));
        }
        // An allocation asks a late site again if it needs one. A managed job never goes there.
        let misses_late = place_options.managed || best.start != Start::Now;
        let passed_over = failures.iter().filter(|(site, _)| misses_late || !late.contains(site));
        caller.warn_all(
            passed_over.map(|(place, e)| format!("{place} is passed over: {}", e.summary())),
        );
        caller.warn_all(best.candidate.notices.clone());
        if best.site.is_sandbox && best.candidate.placement.gpu.is_some() {
            caller.warn("the GPUs of the site `local` are simulated");
        }
        Ok(Placed { choices, late })
    }
}

/// How much longer to wait for the sites that have not answered, once one has an ideal choice.
fn grace_for_others(answers: &[Answer<SiteOffers>], options: PlaceOptions) -> Option<Duration> {
    let is_ideal = |choice: &Choice| choice.is_ideal() && !choice.site.is_sandbox;
    let has_ideal = |answer: &Answer<SiteOffers>| match &answer.result {
        Some(Ok(offers)) => offers.choices.iter().any(is_ideal),
        _ => false,
    };
    let first = answers.iter().position(has_ideal).filter(|_| !options.all)?;
    let earlier_done = answers[..first].iter().all(|answer| answer.result.is_some());
    Some(match (options.managed, earlier_done) {
        (true, _) => timing::FALLBACK_SITE_GRACE,
        (false, true) => timing::OTHER_SITE_GRACE,
        (false, false) => timing::SLOW_SITE_GRACE,
    })
}

async fn ask_site(
    site: Arc<Site>,
    task: &Task,
    settings: &Settings,
    tools: Option<&SiteTools>,
    place_options: PlaceOptions,
    caller: &Caller,
) -> Result<SiteOffers> {
    if place_options.will_submit {
        site.expect_submission(caller);
    }
    let look = async || {
        let mut facts = site.facts(caller).await?;
        tools.inspect(|known| facts.tools = known.in_jobs(&facts.tools));
        Ok::<_, Error>(Arc::new(facts))
    };
    let mut facts = look().await?;
    let needs = needs::survey(task, settings, &site, &facts, caller).await?;
    let here = needs.stores.iter().filter(|(_, at)| **at == Whereabouts::Here);
    let stores = here.map(|(name, _)| (name.clone(), site.name.clone())).collect();
    if let Some(misfit) = needs.misfit {
        return Ok(SiteOffers { misfits: vec![misfit], stores, ..SiteOffers::default() });
    }
    let make_plan = |facts: &SiteFacts| Plan::merge([plan::plan(&needs.task, settings, facts)]);
    let mut plan = make_plan(&facts);
    // Nothing is refused for a limit that may have been lifted since it was read.
    let is_barred = |plan: &Plan| plan.candidates.is_empty() && !plan.barred.is_empty();
    if is_barred(&plan) && site.forget_policy(timing::SLOW_SITE_GRACE) {
        facts = look().await?;
        plan = make_plan(&facts);
    }
    if is_barred(&plan)
        && Choice::new(plan.barred[0].0.clone(), &site, &facts).is_freed_by_filter(caller).await?
    {
        plan.candidates.push(plan.barred.remove(0).0);
    }
    let candidates = std::mem::take(&mut plan.candidates).into_iter().take(MAX_TRIALS);
    let choices = candidates.map(|mut candidate| {
        candidate.notices.splice(..0, needs.notice.clone());
        Choice { stores: needs.stores.clone(), ..Choice::new(candidate, &site, &facts) }
    });
    let choices = choices.collect();
    let mut offers = SiteOffers { misfits: plan.reasons(), stores, ..SiteOffers::default() };
    offers.add_trials(trial::try_all(choices, place_options, caller).await, caller).await;
    Ok(offers)
}

/// Simulated GPUs are never preferred to real ones, however long the queue.
fn prefer_real_sites(choices: &mut Vec<Choice>) {
    if choices.iter().any(|choice| !choice.site.is_sandbox) {
        choices.retain(|choice| !choice.site.is_sandbox);
    }
}

fn table(choices: &[Choice], misfits: &[Misfit]) -> String {
    let row = |(index, choice): (usize, &Choice)| {
        let placement = &choice.candidate.placement;
        vec![
            if index == 0 { "*" } else { "" }.into(),
            placement.place(),
            placement.resources(),
            choice.start.to_string(),
        ]
    };
    let out = misfits.iter().map(|misfit| {
        vec![String::new(), misfit.place.clone(), "-".into(), format!("out: {}", misfit.why)]
    });
    let rows: indexmap::IndexSet<_> = choices.iter().enumerate().map(row).chain(out).collect();
    text::table(&["", "PLACE", "RESOURCES", "START"], rows)
}
