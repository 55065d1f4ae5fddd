//! `clean`: the one command that deletes, and only what Towline made.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::allocation::Allocations;
use crate::caller::{Caller, Question};
use crate::config::settings::{ImageCache, Settings};
use crate::error::{Error, Result};
use crate::shell::{self, quote};
use crate::site::{Site, read_settings};
use crate::store::{AllocationRecord, RunFilter, Store};
use crate::task::Reference;
use crate::{text, timing};

#[derive(Serialize, Deserialize)]
pub struct Clean {
    /// Names or globs; empty means all. Likewise `sites`.
    pub names: Vec<String>,
    pub sites: Vec<String>,
    pub images: bool,
    pub runs: bool,
    /// In seconds.
    pub older_than: i64,
    pub dry_run: bool,
    pub yes: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// With its id.
    Allocation(String),
    /// With its first job's id.
    Launch(u32),
    Image,
}

/// What a directory holds, and the function of `list.sh` that lists it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holds {
    Allocations,
    Launches,
    Images,
}

struct Item {
    site: Arc<Site>,
    path: String,
    /// The allocation's or the image's.
    name: String,
    kind: Kind,
    bytes: u64,
    unused_for: i64,
}

pub async fn clean(request: Clean, allocations: &Allocations, caller: &Caller) -> Result<()> {
    let services = &allocations.services;
    let settings = read_settings(&services.paths, caller)?;
    let only: Vec<&str> = request.sites.iter().map(String::as_str).collect();
    let sites = services.sites.list(caller, &settings, &only)?;
    let records = services.store.all_allocations()?;
    let lists = sites.iter().map(async |listed| {
        list(listed.site.clone()?, &request, &settings, &records, &services.store, caller).await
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
        let named = |pattern: &String| {
            WildMatch::new(pattern).matches(&item.name)
                || item.path.ends_with(&format!("/{pattern}"))
                || pattern.parse().is_ok_and(|id| item.kind == Kind::Launch(id))
        };
        item.unused_for >= request.older_than
            && (request.names.is_empty() || request.names.iter().any(named))
    });
    if items.is_empty() {
        caller
            .note("There is nothing to clean. An allocation's files stay until after `tow down`.");
        return failure.map_or(Ok(()), Err);
    }
    caller.log(table(&items).as_bytes()).await?;
    let total = HumanBytes(items.iter().map(|item| item.bytes).sum());
    if request.dry_run {
        caller.note(format!("Dry run: deleting these would free {total}."));
        return failure.map_or(Ok(()), Err);
    }
    let outputs =
        if items.iter().any(|item| item.kind != Kind::Image) { ", outputs included" } else { "" };
    let question = format!("Delete these for good{outputs} ({total})?");
    if !request.yes && !caller.agrees(Question::Trust, question).await? {
        return Err(
            Error::new("not confirmed, so nothing was deleted").hint("answer yes, or pass -y")
        );
    }
    for item in &items {
        let script = format!("{}delete {}", include_str!("list.sh"), quote(&item.path));
        let output = item.site.pool.run(caller, &script, timing::TRANSFER).await?;
        match output.or(|| Error::new(format!("cannot delete all of {}", item.path))) {
            Ok(_) => match &item.kind {
                Kind::Allocation(id) => services.store.remove_allocation(id)?,
                Kind::Launch(id) => services.store.remove_launch(*id, &item.site.name)?,
                Kind::Image => {}
            },
            Err(error) => caller.warn_all(failure.replace(error).map(|earlier| earlier.summary())),
        }
    }
    failure.map_or(Ok(()), Err).inspect(|()| caller.note(format!("Freed {total}.")))
}

async fn list(
    site: Arc<Site>,
    request: &Clean,
    settings: &Settings,
    records: &[AllocationRecord],
    store: &Store,
    caller: &Caller,
) -> Result<Vec<Item>> {
    let (facts, scope) = (site.facts(caller).await?, settings.resolve(&site.name, None));
    let own = facts.root(&scope)?;
    let records = || records.iter().filter(|record| record.placement.site == site.name);
    let released =
        shell::join(records().filter(|record| record.is_done()).map(|record| &record.id));
    // A task may have had a `workdir` setting of its own.
    let parents = records().filter_map(|record| Some(record.dir.rsplit_once("/allocations/")?.0));
    let roots: BTreeSet<&str> = parents.chain([own.as_str()]).collect();
    let mut places = Vec::new();
    for root in roots {
        places.extend(request.runs.then(|| (format!("{root}/allocations"), Holds::Allocations)));
        places.extend(request.runs.then(|| (format!("{root}/jobs"), Holds::Launches)));
        places.extend(request.images.then(|| (format!("{root}/images"), Holds::Images)));
    }
    if let Some(ImageCache::At(path)) = scope.image_cache.as_ref().filter(|_| request.images) {
        places.push((facts.expand(path)?, Holds::Images));
    }
    places.sort();
    places.dedup();
    let mut script = include_str!("list.sh").to_string();
    for (index, (path, holds)) in places.iter().enumerate() {
        let function = match holds {
            Holds::Allocations => "list_runs",
            Holds::Launches => "list_launches",
            Holds::Images => "list_images",
        };
        script += &format!("section {index}; ({function} {} {released})\n", quote(path));
    }
    script += "section live; squeue --noheader --all --user=\"$UID\" --format=%j";
    caller.waiting(format!("Measuring on {}", site.name));
    let output = site.answered(site.pool.run(caller, &script, timing::TRANSFER).await?)?;
    caller.waiting("");

    let live = output.text("live");
    let starting = records().filter(|record| !record.has_ended() && record.nodes.is_empty());
    let needed: Vec<String> = starting
        .filter_map(|record| Some(Reference::parse(record.placement.image.as_ref()?)?.key()))
        .collect();
    let in_use = |file: &str| {
        live.lines().any(|job| job.starts_with(file))
            || records().any(|record| record.id == file && !record.is_done())
            || needed.iter().any(|key| file.starts_with(key))
    };
    let mut items = Vec::new();
    for (index, (path, holds)) in places.iter().enumerate() {
        let item = |line: &str| {
            let [kib, age, file] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
            let (stem, token) = file.rsplit_once('-')?;
            let (name, kind) = match holds {
                Holds::Allocations => (stem.to_string(), Kind::Allocation(file.into())),
                Holds::Images => (Reference::name_in(file)?, Kind::Image),
                Holds::Launches => {
                    let launch = store.launch_with_token(token).ok()??;
                    let ended = store.busy_sites(&RunFilter::launch(&launch)).ok()?.is_empty()
                        && !live.contains(token);
                    ended.then_some((launch.name, Kind::Launch(launch.id)))?
                }
            };
            (!in_use(file)).then_some(Item {
                site: site.clone(),
                path: format!("{path}/{file}"),
                name,
                kind,
                bytes: kib.parse::<u64>().ok()? << 10,
                unused_for: age.parse::<i64>().ok()?.max(0),
            })
        };
        items.extend(output.text(&index.to_string()).lines().filter_map(item));
    }
    Ok(items)
}

fn table(items: &[Item]) -> String {
    let row = |item: &Item| {
        vec![
            match item.kind {
                Kind::Allocation(_) => "allocation".into(),
                Kind::Launch(id) => format!("job {id}"),
                Kind::Image => "image".into(),
            },
            item.name.clone(),
            HumanBytes(item.bytes).to_string(),
            format!("{} ago", text::duration(item.unused_for)),
            format!("{}:{}", item.site.name, item.path),
        ]
    };
    text::table(&["KIND", "NAME", "SIZE", "USED", "PATH"], items.iter().map(row))
}
