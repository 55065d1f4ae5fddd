//! Asks the sites, and settles on a placement that Slurm would accept.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Allocations, TaskRequest};
use crate::caller::Caller;
use crate::config::settings::Settings;
use crate::error::{Error, Kind, Result};
use crate::paths::user_name;
use crate::plan::{self, Candidate, Misfit, Plan, Readiness, SiteFacts};
use crate::render::{self, Batch, JobSpec};
use crate::site::{Answer, Site, ask_all, is_late, none_answered};
use crate::task::{Purpose, Task};
use crate::timing;

/// The most placements that sbatch is asked about for one launch.
const MAX_TRIALS: usize = 12;

/// What one site could do for a task.
type Heard = (Plan, Arc<Site>, Arc<SiteFacts>);

pub(super) struct Choice {
    pub candidate: Candidate,
    pub site: Arc<Site>,
    pub facts: Arc<SiteFacts>,
}

impl Choice {
    pub fn batch(&self, task: &Task) -> Result<Batch<'_>> {
        let Candidate { placement, scope, .. } = &self.candidate;
        let expand = |path: &str| self.facts.expand(path);
        let base = self.facts.base(scope)?;
        let mut container = render::container(task, placement, scope, Some(&base), expand)?;
        if let Some(container) = container.as_mut().filter(|_| task.pull) {
            container.pull_after = self.facts.now;
        }
        let tmp = expand(scope.tmpdir.as_deref().unwrap_or("/tmp"))?;
        Ok(Batch { placement, scope, container, tmp })
    }

    /// Before any node is held, looks at an image file, or fills the cache if the settings say so.
    pub async fn prepare_image(&self, batch: &Batch<'_>, caller: &Caller) -> Result<()> {
        if let Some(path) = batch.container.as_ref().and_then(|container| container.file()) {
            let look = format!(
                "[[ -e {0} ]] || exit 2; [[ -d {0} ]] || head -c 64 {0} | grep -qaE '^hsqs|SIF_MAGIC'",
                crate::shell::quote(path)
            );
            match self.site.run(caller, &look).await?.status {
                0 => {}
                2 => caller.warn(format!("the login node has no {path}; the compute nodes must")),
                _ => {
                    return Err(Error::new(format!(
                        "{path} is not a readable squashfs or SIF image"
                    ))
                    .hint("make one with `enroot import` or `apptainer build`"));
                }
            }
        }
        let wanted = batch.container.as_ref().filter(|_| batch.scope.import_on_login == Some(true));
        let Some(script) = wanted.and_then(|container| container.import_script()) else {
            return Ok(());
        };
        let output = caller.unless_gone(self.site.run_reporting(caller, &script)).await?;
        let hint = match output.stderr.as_str() {
            "" => "the login node lacks enroot or Apptainer; remove the setting `image_import`",
            words => crate::slurm::container::hint(words),
        };
        let failed = || {
            Error::new(format!("the login node of {} could not import the image", self.site.name))
                .hint(hint)
        };
        output.or(failed).map(drop)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Render {
    pub task: TaskRequest,
    pub hold: bool,
}

impl Allocations {
    /// Fails with `NoAnswer` or `Login` only if no site could be asked at all.
    pub(super) async fn place(
        &self,
        task: &Task,
        settings: &Settings,
        caller: &Caller,
    ) -> Result<Choice> {
        let named: Option<Vec<&str>> =
            task.alternatives.iter().map(|r| r.site.as_deref()).collect();
        let sites = self.services.sites.list(caller, settings, &named.unwrap_or_default())?;
        let shared = Arc::new((task.clone(), settings.clone()));
        let ask = |site: Arc<Site>| {
            let (caller, shared) = (caller.clone(), shared.clone());
            async move {
                let facts = site.facts(&caller).await?;
                Ok((plan::plan(&shared.0, &shared.1, &facts), site, Arc::new(facts)))
            }
        };
        let enough = |answers: &[Answer<Heard>]| {
            let ideal = |c: &Candidate| c.readiness == Readiness::Now && c.preference == 0;
            let ideal =
                |(plan, site, _): &Heard| !site.is_sandbox && plan.candidates.iter().any(ideal);
            let first = answers
                .iter()
                .position(|a| matches!(&a.result, Some(Ok(answer)) if ideal(answer)))?;
            let earlier_done = answers[..first].iter().all(|answer| answer.result.is_some());
            Some(if earlier_done { Duration::ZERO } else { timing::SLOW_SITE_GRACE })
        };
        let mut answers = ask_all(&sites, ask, enough).await;
        let mut outcome = self.choose(task, answers, caller).await;
        if matches!(outcome, Err((_, true))) {
            // Those that we did not wait for are needed after all.
            answers = ask_all(&sites, ask, |_| None).await;
            outcome = self.choose(task, answers, caller).await;
        }
        outcome.map_err(|(error, _)| error)
    }

    /// The error comes with whether sbatch refused while some site was still unheard.
    async fn choose(
        &self,
        task: &Task,
        answers: Vec<(String, Result<Heard>)>,
        caller: &Caller,
    ) -> Result<Choice, (Error, bool)> {
        let (mut plans, mut heard, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (name, answer) in answers {
            match answer {
                Ok((plan, site, facts)) => (plans.push(plan), heard.push((site, facts))).0,
                Err(error) => failures.push((name, error)),
            }
        }
        if heard.is_empty() {
            return Err((none_answered(failures), false));
        }
        let Plan { mut candidates, mut misfits } = Plan::merge(plans);
        let site_of = |candidate: &Candidate| {
            heard.iter().find(|(site, _)| site.name == candidate.placement.site).cloned()
        };
        // Simulated GPUs are never preferred to real ones, however long the queue.
        candidates
            .sort_by_key(|candidate| site_of(candidate).is_some_and(|(site, _)| site.is_sandbox));
        let mut refusals = Vec::new();
        for candidate in candidates.into_iter().take(MAX_TRIALS) {
            let Some((site, facts)) = site_of(&candidate) else { continue };
            let mut choice = Choice { candidate, site, facts };
            let Err(error) = try_out(&mut choice, caller).await else {
                let passed_over = failures.iter().filter(|(_, error)| {
                    !is_late(error) || choice.candidate.readiness != Readiness::Now
                });
                caller.warn_all(
                    passed_over
                        .chain(&refusals)
                        .map(|(place, e)| format!("{place} is passed over: {}", e.summary())),
                );
                caller.warn_all(choice.candidate.notices.clone());
                if choice.site.is_sandbox && choice.candidate.placement.gpu.is_some() {
                    caller.warn("the GPUs of the site `local` are simulated");
                }
                return Ok(choice);
            };
            let doubts = choice
                .candidate
                .notices
                .iter()
                .filter(|_| choice.candidate.readiness == Readiness::Doubtful);
            refusals.push((choice.candidate.placement.place(), error.details(doubts)));
        }
        let worth_waiting =
            !refusals.is_empty() && failures.iter().any(|(_, error)| is_late(error));
        misfits.extend(refusals.iter().map(|(place, error)| Misfit::refused(place, error)));
        misfits.extend(failures.iter().map(|(place, error)| Misfit::unheard(place, error)));
        Err((plan::nothing_fits(task, &misfits), worth_waiting))
    }

    /// The script for plain sbatch: fitted to a site if one answers, and as written if none does.
    pub async fn render(&self, request: Render, caller: &Caller) -> Result<String> {
        let (task, settings) = request.task.load(Purpose::Render, &self.services.paths, caller)?;
        let name = task.name.as_deref().unwrap_or("towline");
        let placed = match self.place(&task, &settings, caller).await {
            Err(error) if matches!(error.kind, Kind::NoAnswer | Kind::Login | Kind::NoSite) => {
                Err(error)
            }
            placed => Ok(placed?),
        };
        let offline = plan::without_site(&task, &settings);
        let (batch, base) = match &placed {
            Ok(choice) => {
                let base = choice.facts.base(&choice.candidate.scope)?;
                (choice.batch(&task)?, choice.candidate.scope.workdir.as_ref().map(|_| base))
            }
            Err(error) => {
                caller.warn(format!(
                    "{}; the script is not fitted to a cluster, so check its #SBATCH lines",
                    error.summary()
                ));
                let Candidate { placement, scope, .. } = &offline;
                let expand = |path: &str| match path.contains('$') {
                    true => Err(Error::new(format!("{path} needs a site's variables"))
                        .hint("write the path out, or set the site up")),
                    false => Ok(path.to_string()),
                };
                let base = scope.workdir.as_deref().map(expand).transpose()?;
                let container =
                    render::container(&task, placement, scope, base.as_deref(), expand)?;
                let tmp = expand(scope.tmpdir.as_deref().unwrap_or("/tmp"))?;
                (Batch { placement, scope, container, tmp }, base)
            }
        };
        if placed.is_ok() {
            caller.note(format!(
                "Fitted to {}. Time limit: {}.",
                batch.placement.place(),
                batch.placement.time_limit()
            ));
        }
        let job = JobSpec {
            task: &task,
            allocation: name,
            placement: batch.placement,
            gpus: batch.placement.gpus_per_node(),
            user: &user_name(),
            task_id: &format!("sky-{name}"),
            setup_together: batch.scope.setup_together.unwrap_or(false),
            placed: &[],
            new_paths: &[],
        };
        let (script, notices) = render::standalone(&batch, &job, base.as_deref(), request.hold);
        caller.warn_all(notices);
        Ok(script)
    }
}

/// Asks sbatch. A time limit that only came from the partition is dropped if that helps: a QOS
/// or a submit filter may allow less than the partition says.
async fn try_out(choice: &mut Choice, caller: &Caller) -> Result<()> {
    let Choice { candidate: Candidate { placement, scope, .. }, site, facts } = choice;
    let base = facts.base(scope)?;
    let verdict = site
        .would_accept(caller, &base, &render::sbatch_arguments("tow-trial", placement, scope))
        .await;
    let (Err(Error { kind: Kind::Failed, .. }), Some(limit), None) =
        (&verdict, placement.time, &scope.time)
    else {
        return verdict;
    };
    placement.time = None;
    placement.time_origin =
        format!("Slurm refused the partition's limit of {limit}, so the site's default applies");
    site.would_accept(caller, &base, &render::sbatch_arguments("tow-trial", placement, scope))
        .await
        .or(verdict)
}
