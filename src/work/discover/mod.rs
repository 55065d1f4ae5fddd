//! Finds the user's allocations and managed jobs on the clusters, for a computer that has never
//! heard of them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::{shell, text};
use crate::model::settings::Settings;
use crate::site::{Site, read_settings};
use crate::ssh::transport::Output;
use crate::work::allocation::{Allocations, FIND_ALLOCATIONS};
use crate::work::managed::{FIND_LAUNCHES, Managed};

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
        let (Ok(site), Ok(output)) = (&listed.site, &found) else {
            caller.warn_all(
                found
                    .err()
                    .map(|error| format!("{} was not searched: {}", listed.name, error.summary())),
            );
            continue;
        };
        let pass_over = |path: &[u8], error: Error| {
            let path = text::printable_line(&String::from_utf8_lossy(path));
            caller.warn(format!(
                "{}:{path} is passed over, since {}; `squeue` there lists all your jobs",
                site.name,
                error.summary()
            ));
        };
        for (_, path) in output.sections().filter(|(name, _)| *name == "unreadable") {
            pass_over(path, Error::new("it cannot be read"));
        }
        for shown in output.parts(&["allocation", "launch"]) {
            let path = [shown.bytes("launch"), shown.bytes("allocation")].concat();
            let adopted = match shown.has("launch") {
                true => managed.adopt(shown, site, caller).await,
                false => allocations.adopt(&shown, site, caller).await,
            };
            adopted.unwrap_or_else(|error| pass_over(&path, error));
        }
    }
    managed.follow_retries(&Default::default(), caller).await?;
    // A record is as it was at launch, until its site has been asked.
    managed.freshen(&Default::default(), Duration::ZERO, caller).await.map(drop)
}

async fn search(
    site: &Site,
    settings: &Settings,
    known: &[String],
    caller: &Caller,
) -> Result<Output> {
    let root = site.facts(caller).await?.root(&settings.resolve(&site.name, None))?;
    let script = format!(
        "{FIND_ALLOCATIONS}{FIND_LAUNCHES}{}find_all {}",
        include_str!("find.sh"),
        shell::join([&root].into_iter().chain(known))
    );
    site.answered(site.run(caller, &script).await?)
}
