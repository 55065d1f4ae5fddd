//! Whether Slurm would take a job for which only the settings speak, and if not, in which form.

use std::sync::{Arc, Mutex};

use crate::api::{Check, Finding, Level};
use crate::base::caller::{Caller, Question};
use crate::base::error::{Error, Result};
use crate::base::paths::Paths;
use crate::base::{locked, paths, text};
use crate::model::plan::{Candidate, Plan, SiteFacts, Start};
use crate::model::settings::Settings;
use crate::model::slurm::reason::Figure;
use crate::model::task::{Resources, Task};
use crate::model::{plan, settings};
use crate::site::cluster::RefusalReason;
use crate::site::{Site, read_settings};
use crate::work::placement::Choice;

const MAX_TRIALS: usize = 4;

pub struct Trial<'a> {
    pub site: &'a Arc<Site>,
    pub facts: &'a Arc<SiteFacts>,
    pub paths: &'a Paths,
    pub caller: &'a Caller,
}

impl Trial<'_> {
    /// Returns the findings, and a placement that Slurm would take.
    pub async fn run(
        &self,
        request: &Check,
        settings: &Settings,
    ) -> (Vec<Finding>, Option<Candidate>) {
        let (error, choice) = match self.attempt(settings).await {
            Ok(candidate) => return (vec![taken(&candidate)], Some(candidate)),
            Err(refused) => *refused,
        };
        if choice.as_ref().is_some_and(|own| own.start == Start::AtLimit) {
            return (vec![refused(error.hint.clone(), error)], None);
        } else if let Some(words) = choice.as_ref().and_then(Choice::unknown_name) {
            let fix = format!("{words}; or correct it in your settings");
            return (vec![refused(Some(fix), error)], None);
        }
        let remedy = match &choice {
            Some(choice) => choice.find_remedy(true, self.caller).await,
            None => None,
        };
        let demands = choice.zip(remedy).and_then(|(choice, remedy)| choice.demands(remedy));
        let changes = remedy.map(|remedy| remedy.settings()).unwrap_or_default();
        let once = "docs/reference/settings.md shows how to set such things once for the site";
        let mut fixes = Vec::from_iter(demands.map(|words| format!("{words}; {once}")));
        if !changes.is_empty() {
            let words = text::list(changes.iter().map(|(key, value)| format!("`{key}: {value}`")));
            match self.save(&changes, &words, request).await {
                Ok(Some(settings)) => {
                    let again = Check { fix: false, ..request.clone() };
                    return Box::pin(self.run(&again, &settings)).await;
                }
                Ok(None) => fixes
                    .push(format!("it takes the job with {words}; `tow check --fix` saves that")),
                Err(error) => fixes.push(format!(
                    "{}; put {words} under slurm.cluster_configs.{} yourself",
                    error.summary(),
                    self.site.name
                )),
            }
        } else if fixes.is_empty() {
            fixes.extend(error.hint.as_ref().map(|hint| format!("{hint}; {once}")));
        }
        (vec![refused(Some(fixes.join("\n")), error)], None)
    }

    /// Tries a job with one GPU, or with none where no GPU can be had.
    async fn attempt(
        &self,
        settings: &Settings,
    ) -> Result<Candidate, Box<(Error, Option<Choice>)>> {
        let mut task = Task::command("true");
        task.alternatives
            .insert(0, Resources { gpu: "GPU:1".parse().ok(), ..Resources::default() });
        let mut plan = Plan::merge([plan::plan(&task, settings, self.facts)]);
        if plan.candidates.iter().any(|own| own.placement.gpu.is_some()) {
            plan.candidates.retain(|own| own.placement.gpu.is_some());
        }
        let mut refused = None;
        for candidate in plan.candidates.iter().take(MAX_TRIALS) {
            let mut choice = Choice::new(candidate.clone(), self.site, self.facts);
            let Err(refusal) = choice.ask(&candidate.placement, self.caller).await else {
                return Ok(choice.candidate);
            };
            if refusal.reason == RefusalReason::TooMany {
                choice.start = Start::AtLimit;
            }
            // A launch would drop its own time too.
            let mut modest = candidate.placement.clone();
            if modest.leave_to_site(Figure::Time) && choice.ask(&modest, self.caller).await.is_ok()
            {
                return Ok(choice.candidate);
            }
            refused.get_or_insert((refusal.error, Some(choice)));
        }
        Err(Box::new(refused.unwrap_or_else(|| (plan::nothing_fits(&task, &plan.reasons()), None))))
    }

    /// Returns the new settings, unless the user has not asked for this or declines.
    async fn save(
        &self,
        changes: &[(&str, &str)],
        words: &str,
        request: &Check,
    ) -> Result<Option<Settings>> {
        /// Sites are checked side by side, and share the file.
        static TURN: Mutex<()> = Mutex::new(());
        let (name, path) = (&self.site.name, self.paths.settings());
        let question = format!("Save {words} for {name} in {}?", path.display());
        if !request.fix || !self.caller.permits(Question::Proceed, question).await? {
            return Ok(None);
        }
        let _turn = locked(&TURN);
        let mut text = paths::read_text(&path)?.unwrap_or_default();
        for (key, value) in changes {
            text = settings::with_site_setting(&text, name, key, value)
                .ok_or_else(|| Error::new(format!("cannot add to {}", path.display())))?;
        }
        paths::replace(&path, text.as_bytes())?;
        self.caller.note(format!("Saved {words} for {name} in {}.", path.display()));
        read_settings(self.paths, self.caller).map(Some)
    }
}

/// A task may still name what is missing, so the site stays usable.
fn refused(fix: Option<String>, error: Error) -> Finding {
    Finding { level: Level::Warning, fix, ..Finding::error("submit", error) }
}

fn taken(candidate: &Candidate) -> Finding {
    Finding::ok("submit", format!("Slurm would take a job on {}", candidate.placement.partition))
}
