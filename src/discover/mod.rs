//! Finds the user's allocations and managed jobs on the clusters, for a computer that has never
//! heard of them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use crate::allocation::{Allocations, FoundAllocation};
use crate::caller::Caller;
use crate::config::settings::Settings;
use crate::error::{Kind, Result};
use crate::managed::{FoundLaunch, Managed};
use crate::render::FORMAT;
use crate::shell;
use crate::site::{Site, read_settings};

pub async fn discover(
    allocations: &Allocations,
    managed: &Arc<Managed>,
    caller: &Caller,
) -> Result<()> {
    let services = &allocations.services;
    let settings = read_settings(&services.paths, caller)?;
    let sites = match services.sites.list(caller, &settings, &[]) {
        Err(error) if error.kind == Kind::NoSite => return Ok(()),
        listed => listed?,
    };
    let mut known = managed.settled_tokens()?;
    known.extend(services.store.all_allocations()?.iter().map(|record| record.tag()));
    let searches = sites.iter().map(async |listed| {
        search(listed.site.as_ref().map_err(Clone::clone)?, &settings, &known, caller).await
    });
    for (listed, found) in sites.iter().zip(join_all(searches).await) {
        let (Ok(site), Ok(sections)) = (&listed.site, &found) else {
            caller.warn_all(
                found
                    .err()
                    .map(|error| format!("{} was not searched: {}", listed.name, error.summary())),
            );
            continue;
        };
        let mut rest = &sections[..];
        while let [(kind, text), after @ ..] = rest {
            match (kind.as_str(), after) {
                ("allocation", [(_, autostop), (_, jobs), (_, events), ..]) => {
                    if let Some(record) = read(text, "allocation", site, caller) {
                        let jobs = jobs
                            .lines()
                            .filter_map(|line| read(line, "job", site, caller))
                            .collect();
                        allocations
                            .adopt(FoundAllocation { record, jobs, autostop, events }, site, caller)
                            .await?;
                    }
                }
                ("launch", [(_, slots), ..]) => {
                    if let Some((launch, runs)) =
                        read(text, "launch", site, caller).zip(read(text, "runs", site, caller))
                    {
                        managed.adopt(FoundLaunch { launch, runs, slots }, site, caller).await?;
                    }
                }
                _ => {}
            }
            rest = after;
        }
    }
    // A record is as it was at launch, until its site has been asked.
    managed.freshen(&Default::default(), Duration::ZERO, caller).await.map(drop)
}

async fn search(
    site: &Site,
    settings: &Settings,
    known: &[String],
    caller: &Caller,
) -> Result<Vec<(String, String)>> {
    let root = site.facts(caller).await?.root(&settings.resolve(&site.name, None))?;
    let script = format!(
        "{}find_all {}",
        include_str!("find.sh"),
        shell::join([&root].into_iter().chain(known))
    );
    let output = site.run(caller, &script).await?;
    Ok(output
        .sections()
        .map(|(name, bytes)| (name.into(), String::from_utf8_lossy(bytes).into()))
        .collect())
}

/// One field of a record that carries its format.
fn read<T: DeserializeOwned>(text: &str, field: &str, site: &Site, caller: &Caller) -> Option<T> {
    let mut whole: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if whole["format"].as_u64() > Some(FORMAT.into()) {
        caller.warn(format!("{} has a record that only a newer tow can read", site.name));
        return None;
    }
    let found = whole.get_mut(field).and_then(|value| serde_json::from_value(value.take()).ok());
    if found.is_none() {
        caller.warn(format!(
            "a damaged record on {} is passed over; `squeue` there lists all your jobs",
            site.name
        ));
    }
    found
}
