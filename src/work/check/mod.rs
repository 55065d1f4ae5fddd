//! `check`: whether each site can be used, and if not, the cause and the fix.

mod accounts;
mod deep;
mod findings;
mod submit;
mod tools;

use std::sync::Arc;

use self::findings::Probe;
use crate::api::{Check, Finding, Level, Report};
use crate::base::caller::{Caller, Question};
use crate::base::error::{Error, Kind, Result};
use crate::base::paths::Paths;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::settings::Settings;
use crate::model::task::Image;
use crate::site::{Listed, Site};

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
    paths: &Paths,
    caller: &Caller,
) -> Report {
    let mut findings = Vec::new();
    let examined = match &listed.site {
        Ok(site) => examine(site, request, settings, paths, caller, &mut findings).await,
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
    site: &Arc<Site>,
    request: &Check,
    settings: &Settings,
    paths: &Paths,
    caller: &Caller,
    found: &mut Vec<Finding>,
) -> Result<String, Finding> {
    let failed = |check: &'static str| move |error| Finding::error(check, error);
    log_in(site, caller).await.map_err(failed("login"))?;
    found.push(Finding::ok("login", site.pool.access.to_string()));

    site.forget_setup();
    let mut facts = site.facts(caller).await.map_err(failed("slurm"))?;
    let scope = settings.resolve(&site.name, None);
    facts.catalog.keep_listed(&scope.named_partitions());
    let facts = Arc::new(facts);
    let base = facts.base(&scope).map_err(failed("workdir"))?;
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
    if request.fix && apply_fixes(site, probe.home(), caller).await.map_err(failed("home"))? {
        probe = look().await.map_err(failed("workdir"))?;
    }
    found.extend(probe.tools());
    found.extend(probe.home());
    found.extend(
        probe.workdir(&base, request.deep || site.is_sandbox || facts.catalog.nodes.len() < 2),
    );
    let (offer, nodes) = findings::nodes(&facts, settings);
    found.extend(nodes);
    found.extend(probe.containers(facts.runtime("", &scope)));
    found.extend(accounts::findings(&facts, settings));
    let trial = submit::Trial { site, facts: &facts, paths, caller };
    let (findings, accepted) = trial.run(request, settings).await;
    found.extend(findings);
    let sound = found.iter().all(|finding| finding.level != Level::Error);
    let mut on_node = None;
    if let Some(candidate) = accepted.filter(|_| request.deep && sound) {
        let image = request.image_id.as_deref().map(|id| Image::named(id, &site.name, settings));
        let findings;
        (findings, on_node) = deep::run(site, &facts, &candidate, &base, image.as_deref(), caller)
            .await
            .map_err(failed("job"))?;
        found.extend(findings);
    }
    let has_runtime = facts.runtime("", &scope).is_some();
    found.extend(tools::learn(&facts, has_runtime, on_node, paths).map_err(failed("tools"))?);
    Ok(format!(
        "{}, {offer}{}",
        probe.slurm_version(),
        if site.is_sandbox { " (simulated)" } else { "" }
    ))
}

/// Connects, and sees that the login node gives a shell.
async fn log_in(site: &Site, caller: &Caller) -> Result<()> {
    site.pool.connect(caller).await?;
    let hint = "see whether `ssh` gives you a shell there that can start bash; if not, tell the site's admins";
    match site.pool.run(caller, ":", timing::SURVEY).await {
        Err(error) if error.kind == Kind::NoAnswer && site.pool.has_greeted() => {
            Err(error.hint(hint))
        }
        outcome => outcome.map(drop),
    }
}

/// Shows the fixes that the user may make, and makes them on a yes.
async fn apply_fixes(site: &Site, findings: Vec<Finding>, caller: &Caller) -> Result<bool> {
    let commands: Vec<_> = findings.into_iter().filter_map(|finding| finding.command).collect();
    if commands.is_empty() {
        return Ok(false);
    }
    caller.note(format!("To mend on {}:\n  {}", site.name, commands.join("\n  ")));
    if !caller.permits(Question::Proceed, format!("Run that on {}?", site.name)).await? {
        return Ok(false);
    }
    site.run(caller, &commands.join(" && "))
        .await?
        .or(|| Error::new("the fix failed"))
        .map(|_| true)
}
