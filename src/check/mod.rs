//! `check`: whether each site can be used, and if not, the cause and the fix.

mod deep;
mod findings;

use serde::{Deserialize, Serialize};

use self::findings::Probe;
use crate::caller::{Caller, Question};
use crate::config::settings::Settings;
use crate::error::{Error, Kind, Result};
use crate::plan::{self, Candidate, Plan, SiteFacts};
use crate::shell::quote;
use crate::site::{Listed, Site};
use crate::task::{Resources, Task};
use crate::{render, timing};

const MAX_TRIALS: usize = 4;

/// Each report is also sent as a `Part`, as soon as it is ready.
#[derive(Serialize, Deserialize)]
pub struct Check {
    pub sites: Vec<String>,
    pub fix: bool,
    pub yes: bool,
    pub deep: bool,
    /// A container for `deep` to start.
    pub image: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub site: String,
    pub enabled: bool,
    /// One line on what it has, or on why it cannot be used.
    pub summary: String,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
    /// The fix as a command, where the user may run it.
    #[serde(skip)]
    command: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

impl Finding {
    fn ok(check: &str, message: impl Into<String>) -> Self {
        Self {
            check: check.into(),
            level: Level::Ok,
            message: message.into(),
            fix: None,
            command: None,
        }
    }

    fn warning(check: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: Level::Warning, fix: Some(fix.into()), ..Self::ok(check, message) }
    }

    fn error(check: &str, error: Error) -> Self {
        let lines: Vec<_> = std::iter::once(error.message).chain(error.details).collect();
        Self { level: Level::Error, fix: error.hint, ..Self::ok(check, lines.join("\n")) }
    }
}

pub async fn check(
    listed: &Listed,
    request: &Check,
    settings: &Settings,
    caller: &Caller,
) -> Report {
    let mut findings = Vec::new();
    let examined = match &listed.site {
        Ok(site) => examine(site, request, settings, caller, &mut findings).await,
        Err(error) => Err(Finding::error("config", error.clone())),
    };
    let offer = examined.map_err(|finding| findings.push(finding)).unwrap_or_default();
    let failure = findings.iter().find(|finding| finding.level == Level::Error);
    Report {
        site: listed.name.clone(),
        enabled: failure.is_none(),
        summary: failure.map_or(offer, |finding| finding.message.lines().take(1).collect()),
        findings,
    }
}

/// Returns what the site offers, or the finding that made it pointless to go on.
async fn examine(
    site: &Site,
    request: &Check,
    settings: &Settings,
    caller: &Caller,
    found: &mut Vec<Finding>,
) -> Result<String, Finding> {
    let failed = |check: &'static str| move |error| Finding::error(check, error);
    site.pool.connect(caller).await.map_err(failed("login"))?;
    let shell = site.pool.run(caller, ":", timing::SURVEY).await.map_err(|error| match error.kind {
Kind::NoAnswer if site.pool.has_greeted() => error.hint("see whether `ssh` gives you a shell there that can start bash; if not, tell the site's admins"),
_ => error,
});
    shell.map_err(failed("login"))?;
    found.push(Finding::ok("login", site.pool.access.to_string()));

    site.forget_setup();
    let facts = site.facts(caller).await.map_err(failed("slurm"))?;
    let base = facts.base(&settings.resolve(&site.name, None)).map_err(failed("workdir"))?;
    let script = format!(
        "{}probe {} {}",
        include_str!("probe.sh"),
        quote(&base),
        if site.is_sandbox { "\"$HOME\"" } else { "" }
    );
    let look = async || {
        site.pool.run(caller, &script, timing::SURVEY).await.map(|output| Probe(output.text("")))
    };
    let mut probe = look().await.map_err(failed("workdir"))?;
    if request.fix && mend(site, probe.home(), request.yes, caller).await.map_err(failed("home"))? {
        probe = look().await.map_err(failed("workdir"))?;
    }
    found.extend(probe.tools());
    found.extend(probe.home());
    found.extend(
        probe.workdir(&base, request.deep || site.is_sandbox || facts.catalog.nodes.len() < 2),
    );
    let (offer, nodes) = findings::nodes(&facts, &settings.resolve(&site.name, None));
    found.extend(nodes);
    found.extend(probe.containers(facts.runtime("", &settings.resolve(&site.name, None))));
    let (trial, accepted) = trial(site, &facts, settings, &base, caller).await;
    found.push(trial);
    let sound = found.iter().all(|finding| finding.level != Level::Error);
    if let Some(candidate) = accepted.filter(|_| request.deep && sound) {
        found.extend(
            deep::run(site, &facts, &candidate, &base, request.image.as_deref(), caller)
                .await
                .map_err(failed("job"))?,
        );
    }
    Ok(format!(
        "{}, {offer}{}",
        probe.slurm_version(),
        if site.is_sandbox { " (simulated)" } else { "" }
    ))
}

/// Shows the fixes that the user may make, and makes them on a yes.
async fn mend(site: &Site, findings: Vec<Finding>, yes: bool, caller: &Caller) -> Result<bool> {
    let commands: Vec<_> = findings.into_iter().filter_map(|finding| finding.command).collect();
    if commands.is_empty() {
        return Ok(false);
    }
    caller.note(format!("To mend on {}:\n  {}", site.name, commands.join("\n  ")));
    if !yes && !caller.agrees(Question::Proceed, format!("Run that on {}?", site.name)).await? {
        return Ok(false);
    }
    site.run(caller, &commands.join(" && "))
        .await?
        .or(|| Error::new("the fix failed"))
        .map(|_| true)
}

/// Whether Slurm would take a job for which only the settings speak: one GPU, or else none.
async fn trial(
    site: &Site,
    facts: &SiteFacts,
    settings: &Settings,
    base: &str,
    caller: &Caller,
) -> (Finding, Option<Candidate>) {
    let mut task = Task::command("true");
    task.alternatives.insert(0, Resources { gpu: "GPU:1".parse().ok(), ..Resources::default() });
    task.ordered = true;
    let plan = Plan::merge([plan::plan(&task, settings, facts)]);
    let mut refusal = None;
    for mut candidate in plan.candidates.into_iter().take(MAX_TRIALS) {
        // A launch drops a limit that only came from the partition, if Slurm refuses it.
        candidate.placement.time.take_if(|_| candidate.scope.time.is_none());
        let arguments =
            render::sbatch_arguments("tow-trial", &candidate.placement, &candidate.scope);
        match site.would_accept(caller, base, &arguments).await {
            Ok(_) => {
                return (
                    Finding::ok(
                        "submit",
                        format!("Slurm would take a job on {}", candidate.placement.partition),
                    ),
                    Some(candidate),
                );
            }
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    // A task may still name what is missing, so the site stays usable.
    let error = refusal.unwrap_or_else(|| plan::nothing_fits(&task, &plan.misfits));
    let finding = Finding::error("submit", error);
    let fix = finding.fix.as_ref().map(|fix| {
        format!("{fix}; docs/settings.md shows how to set such things once for the site")
    });
    (Finding { level: Level::Warning, fix, ..finding }, None)
}
