//! What could be deleted on a site.

use std::collections::BTreeSet;
use std::sync::Arc;

use wildmatch::WildMatch;

use super::in_use::InUse;
use super::script;
use crate::api::{Clean, Cleaned};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::{shell, timing};
use crate::model::settings::{ImageCache, Settings};
use crate::model::task::Reference;
use crate::site::Site;
use crate::store::{AllocationRecord, OF_SWEEP, Store};
use crate::work::managed::Pool;
use crate::work::services::Services;

/// A directory that this computer knows nothing of may be another's launch in progress, until it
/// has been left alone for so many seconds.
const ABANDONED: i64 = 3600;

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Allocation,
    /// A launch's directory, with the id of its first job.
    Launch(u32),
    /// The same for a version of a pool's workers, with the pool's name.
    Workers(u32, String),
    Image,
    /// A snapshot that no launch uses.
    Snapshot,
    /// What a cut launch or upload has left.
    Upload,
}

impl Kind {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Allocation => "allocation",
            Self::Launch(_) => "job",
            Self::Workers(..) => "pool",
            Self::Image => "image",
            Self::Snapshot => "snapshot",
            Self::Upload => "upload",
        }
    }
}

/// What a directory holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holds {
    Allocations,
    Launches,
    Snapshots,
    Uploads,
    Images,
}

impl Holds {
    /// The function of `list.sh` that lists it, and its directory below Towline's.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Allocations => ("allocations", "allocations"),
            Self::Launches => ("launches", "jobs"),
            Self::Snapshots => ("snapshots", "snapshots"),
            Self::Uploads => ("uploads", "uploads"),
            Self::Images => ("images", "images"),
        }
    }
}

pub struct Item {
    pub site: Arc<Site>,
    pub dir: String,
    pub file: String,
    /// As the user knows it.
    pub name: String,
    pub kind: Kind,
    pub bytes: u64,
    pub unused_for: i64,
    /// Changes when it is used.
    pub stamp: String,
}

impl Item {
    pub fn path(&self) -> String {
        format!("{}/{}", self.dir, self.file)
    }

    /// Whether a word of the user's means it: a glob for its name, the end of its path, a launch's id, or a pool's name.
    pub fn is_named(&self, word: &str) -> bool {
        let is_its_work = match &self.kind {
            Kind::Launch(id) => word.parse() == Ok(*id),
            Kind::Workers(_, pool) => pool == word || pool.strip_prefix(OF_SWEEP) == Some(word),
            _ => false,
        };
        is_its_work
            || WildMatch::new(word).matches(&self.name)
            || self.path().ends_with(&format!("/{word}"))
    }

    pub fn reply(&self) -> Cleaned {
        Cleaned {
            kind: self.kind.word().into(),
            name: self.name.clone(),
            site: self.site.name.clone(),
            path: self.path(),
            bytes: self.bytes,
        }
    }
}

pub async fn list(
    site: Arc<Site>,
    request: &Clean,
    settings: &Settings,
    services: &Services,
    caller: &Caller,
) -> Result<Vec<Item>> {
    let (facts, scope, store) =
        (site.facts(caller).await?, settings.resolve(&site.name, None), &services.store);
    let mut records = store.all_allocations()?;
    records.retain(|record| record.placement.site == site.name);
    let released =
        shell::join(records.iter().filter(|record| record.is_done()).map(|record| record.tag()));
    let mut roots = used_roots(&site.name, &records, store)?;
    roots.insert(facts.root(&scope)?);
    let wanted =
        [Holds::Allocations, Holds::Launches, Holds::Snapshots, Holds::Uploads, Holds::Images]
            .into_iter()
            .filter(|holds| if *holds == Holds::Images { request.images } else { request.runs });
    let mut places: BTreeSet<_> = wanted
        .flat_map(|holds| {
            roots.iter().map(move |root| (holds, format!("{root}/{}", holds.names().1)))
        })
        .collect();
    if let Some(ImageCache::At(path)) = scope.image_cache.as_ref().filter(|_| request.images) {
        places.insert((Holds::Images, facts.expand(path)?));
    }
    let mut calls = String::new();
    for (index, (holds, dir)) in places.iter().enumerate() {
        calls += &format!(
            "section {index}; list {} {} {released} || section unreadable-{index}\n",
            holds.names().0,
            quote(dir)
        );
    }
    caller.waiting(format!("Measuring on {}", site.name));
    let output = site.pool.run(caller, &script(&calls), timing::TRANSFER).await?;
    caller.waiting("");

    let (in_use, mut items) = (InUse::now(&site, store, caller).await?, Vec::new());
    for (index, (holds, dir)) in places.iter().enumerate() {
        if output.has(&format!("unreadable-{index}")) {
            return Err(site.unreadable(dir).quoting(&output.stderr));
        }
        for line in output.text(&index.to_string()).lines() {
            let [kib, age, stamp, fact, file] = line.splitn(5, ' ').collect::<Vec<_>>()[..] else {
                continue;
            };
            let (Ok(kib), Ok(age), false) =
                (kib.parse::<u64>(), age.parse::<i64>(), file.contains('/'))
            else {
                continue;
            };
            let Some((name, kind)) = identify(*holds, file, fact == "unsubmitted", age, store)?
            else {
                continue;
            };
            let item = Item {
                site: site.clone(),
                dir: dir.clone(),
                file: file.into(),
                name,
                kind,
                bytes: kib.min(1 << 40) << 10,
                unused_for: age.max(0),
                stamp: stamp.into(),
            };
            if in_use.claim(&item, services)?.is_some() {
                items.push(item);
            }
        }
    }
    Ok(items)
}

/// Towline's directories that stored work has used on a site. A task may have had a `workdir` setting of its own.
fn used_roots(site: &str, records: &[AllocationRecord], store: &Store) -> Result<BTreeSet<String>> {
    let of_allocations =
        records.iter().filter_map(|record| Some(record.dir.rsplit_once("/allocations/")?.0.into()));
    let targets = store.all_launches()?.into_iter().flat_map(|launch| launch.targets);
    let of_launches = targets.filter(|target| target.site == site).map(|target| target.root);
    Ok(of_allocations.chain(of_launches).collect())
}

/// `None` for a directory that another computer may be using.
fn identify(
    holds: Holds,
    file: &str,
    unsubmitted: bool,
    age: i64,
    store: &Store,
) -> Result<Option<(String, Kind)>> {
    let (stem, suffix) = file.rsplit_once('-').unwrap_or((file, ""));
    let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'.');
    Ok(match holds {
        Holds::Allocations if !unsubmitted || store.allocation(file)?.is_some() => {
            Some((stem.into(), Kind::Allocation))
        }
        Holds::Allocations => (is_hex(suffix) && (age > ABANDONED || store.has_sent(file)?))
            .then(|| (stem.into(), Kind::Upload)),
        Holds::Launches => match store.launch_with_token(suffix)? {
            Some(launch) if launch.version().is_some() => Pool::of(store, &launch)?
                .map(|pool| (launch.name, Kind::Workers(launch.id, pool.name))),
            Some(launch) => Some((launch.name, Kind::Launch(launch.id))),
            None => (unsubmitted && is_hex(suffix)).then(|| (file.into(), Kind::Upload)),
        },
        Holds::Snapshots => (file.len() >= 20 && is_hex(file.trim_end_matches("part")))
            .then(|| (file.into(), Kind::Snapshot)),
        Holds::Uploads => is_hex(file).then(|| (file.into(), Kind::Upload)),
        Holds::Images => Reference::name_in(file).map(|name| (name, Kind::Image)),
    })
}
