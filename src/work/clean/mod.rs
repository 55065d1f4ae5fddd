//! `clean`: the one command that deletes, and only what Towline made.

mod in_use;
mod list;

use futures_util::future::join_all;
use indicatif::HumanBytes;

use self::in_use::InUse;
use self::list::{Item, Kind, list};
use crate::api::{Clean, Cleaned};
use crate::base::caller::{Caller, Question};
use crate::base::error::{Error, Result};
use crate::base::{shell, text, timing};
use crate::site::read_settings;
use crate::work::allocation::FIND_ALLOCATIONS;
use crate::work::services::Services;

/// `calls` after the functions of `list.sh`.
fn script(calls: &str) -> String {
    format!("{FIND_ALLOCATIONS}{}{calls}", include_str!("list.sh"))
}

pub async fn clean(
    mut request: Clean,
    services: &Services,
    caller: &Caller,
) -> Result<Vec<Cleaned>> {
    if !request.images && !request.runs {
        (request.images, request.runs) = (true, true);
    }
    let settings = read_settings(&services.paths, caller)?;
    let only: Vec<&str> = request.sites.iter().map(String::as_str).collect();
    let sites = services.sites.list(caller, &settings, &only)?;
    let lists = sites.iter().map(async |listed| {
        caller.unless_gone(list(listed.site.clone()?, &request, &settings, services, caller)).await
    });
    let (mut items, mut failure) = (Vec::new(), None);
    for (listed, found) in sites.iter().zip(join_all(lists).await) {
        match found {
            Ok(found) => items.extend(found),
            Err(error) => {
                caller.warn(format!("{} is passed over: {}", listed.name, error.summary()));
                failure = Some(
                    Error::new("not every site could be cleaned").hint("`tow check` gives the fix"),
                );
            }
        }
    }
    items.retain(|item| {
        item.unused_for >= request.older_than.into()
            && (request.names.is_empty() || request.names.iter().any(|name| item.is_named(name)))
    });
    if items.is_empty() {
        failure.map_or(Ok(()), Err)?;
        caller
            .note("There is nothing to clean. An allocation's files stay until after `tow down`.");
        return Ok(Vec::new());
    }
    caller.log(table(&items).as_bytes()).await?;
    let total = HumanBytes(items.iter().map(|item| item.bytes).sum());
    if request.dryrun {
        caller.note(format!("Dry run: deleting these would free {total}."));
        return failure.map_or(Ok(items.iter().map(Item::reply).collect()), Err);
    }
    let outputs =
        if items.iter().any(|item| item.kind != Kind::Image) { ", outputs included" } else { "" };
    let question = format!("Delete these for good{outputs} ({total})?");
    if !caller.permits(Question::Trust, question).await? {
        return Err(
            Error::new("not confirmed, so nothing was deleted").hint("answer yes, or pass -y")
        );
    }
    if request.runs {
        services.update_ledger(0, caller).await?;
    }
    let mut deleted = Vec::new();
    for own in items.chunk_by(|one, next| one.site.name == next.site.name) {
        // The question may have been open for hours.
        let in_use = InUse::now(&own[0].site, &services.store, caller).await?;
        for item in own {
            caller.check_present()?;
            match delete(item, &in_use, services, caller).await {
                Ok(true) => deleted.push(item.reply()),
                Ok(false) => caller
                    .warn(format!("{} has been used since it was listed, and is kept", item.name)),
                Err(error) => {
                    caller.warn_all(failure.replace(error).map(|earlier| earlier.summary()))
                }
            }
        }
    }
    failure.map_or(Ok(()), Err)?;
    caller.note(format!("Freed {}.", HumanBytes(deleted.iter().map(|own| own.bytes).sum())));
    Ok(deleted)
}

/// Returns false if the item is in use again. A launch takes with it the snapshots that only it used.
async fn delete(item: &Item, in_use: &InUse, services: &Services, caller: &Caller) -> Result<bool> {
    let Some(_claim) = in_use.claim(item, services)? else { return Ok(false) };
    let (store, path, root) =
        (&services.store, item.path(), item.dir.rsplit_once('/').map_or("", |(root, _)| root));
    let run = async |call: [&str; 3]| {
        let output =
            item.site.pool.run(caller, &script(&shell::join(call)), timing::TRANSFER).await?;
        output.or(|| Error::new(format!("cannot delete all of {path}")))
    };
    let output = match item.kind {
        Kind::Snapshot => run(["delete_snapshot", root, &item.file]).await?,
        _ => run(["delete", &path, &item.stamp]).await?,
    };
    if output.has("changed") {
        return Ok(false);
    }
    match item.kind {
        Kind::Launch(id) | Kind::Workers(id, _) => store.remove_launch(id, &item.site.name)?,
        Kind::Allocation | Kind::Upload => store.remove_allocation(&item.file)?,
        Kind::Snapshot => store.remove_allocation(&path)?,
        Kind::Image => {}
    }
    let snapshots = output.text("snapshots");
    for name in snapshots
        .lines()
        .filter(|name| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit()))
    {
        if let Some(_claim) = in_use.claim_snapshot(name, services) {
            run(["delete_snapshot", root, name]).await?;
        }
    }
    Ok(true)
}

fn table(items: &[Item]) -> String {
    let row = |item: &Item| {
        vec![
            match item.kind {
                Kind::Launch(id) => format!("job {id}"),
                _ => item.kind.word().into(),
            },
            item.name.clone(),
            HumanBytes(item.bytes).to_string(),
            format!("{} ago", text::duration(item.unused_for)),
            format!("{}:{}", item.site.name, item.path()),
        ]
    };
    text::table(&["KIND", "NAME", "SIZE", "USED", "PATH"], items.iter().map(row))
}
