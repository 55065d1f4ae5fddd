//! `check`: whether each site can be used, and if not, the cause and the fix.

mod findings;

use serde::{Deserialize, Serialize};

use self::findings::Probe;
use crate::caller::Caller;
use crate::config::settings::Settings;
use crate::error::{Error, Result};
use crate::shell::quote;
use crate::site::{Listed, Site};
use crate::timing;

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
        Self { check: check.into(), level: Level::Ok, message: message.into(), fix: None }
    }

    fn warning(check: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: Level::Warning, fix: Some(fix.into()), ..Self::ok(check, message) }
    }

    fn error(check: &str, error: Error) -> Self {
        let lines: Vec<_> = std::iter::once(error.message).chain(error.details).collect();
        Self { level: Level::Error, fix: error.hint, ..Self::ok(check, lines.join("\n")) }
    }
}

pub async fn check(listed: &Listed, settings: &Settings, caller: &Caller) -> Report {
    let mut findings = Vec::new();
    let examined = match &listed.site {
        Ok(site) => examine(site, settings, caller, &mut findings).await,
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
    settings: &Settings,
    caller: &Caller,
    found: &mut Vec<Finding>,
) -> Result<String, Finding> {
    let failed = |check: &'static str| move |error| Finding::error(check, error);
    site.pool.connect(caller).await.map_err(failed("login"))?;
    site.pool.run(caller, ":", timing::SURVEY).await.map_err(failed("login"))?;
    let entry = site.pool.entry();
    found.push(Finding::ok(
        "login",
        format!("{}@{} port {}", entry.user, entry.hostname, entry.port),
    ));

    site.forget_setup();
    let facts = site.facts(caller).await.map_err(failed("slurm"))?;
    let base = facts.base(&settings.resolve(&site.name, None)).map_err(failed("workdir"))?;
    let script = format!("{}probe {}", include_str!("probe.sh"), quote(&base));
    let output = site.pool.run(caller, &script, timing::SURVEY).await.map_err(failed("workdir"))?;
    let probe = Probe(output.text(""));
    found.extend(probe.tools());
    found.extend(probe.home());
    found.extend(probe.workdir(&base, site.is_sandbox || facts.catalog.nodes.len() < 2));
    let (offer, nodes) = findings::nodes(&facts, &settings.resolve(&site.name, None));
    found.extend(nodes);
    Ok(format!(
        "{}, {offer}{}",
        probe.slurm_version(),
        if site.is_sandbox { " (simulated)" } else { "" }
    ))
}
