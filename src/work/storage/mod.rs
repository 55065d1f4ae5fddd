//! `storage ls`, `delete` and `gather`: the named stores on each site.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;
use indicatif::HumanBytes;
use wildmatch::WildMatch;

use crate::api::{self, StorageDelete, StorageGather, StorageList, StoreView};
use crate::base::caller::{Caller, Question};
use crate::base::error::{Error, Result};
use crate::base::shell::{self, assign};
use crate::base::{text, timing};
use crate::model::task::is_store_name;
use crate::script::{Mounts, layout};
use crate::site::relay::Relays;
use crate::site::{Site, read_settings};
use crate::work::files;
use crate::work::services::Services;

const FUNCTIONS: &str = include_str!("stores.sh");

struct Found {
    site: Arc<Site>,
    /// The site's directory of stores.
    dir: String,
    view: StoreView,
}

/// Where a job's path is on shared storage, if it lies in one of its mounts. `dir` is the job's directory.
pub fn locate(mounts: &Mounts, path: &str, dir: &str) -> Result<Option<String>> {
    match mounts.find(path, dir) {
        Some((mount, None)) => {
            Err(Error::new(format!("{path} is in the bucket {}", mount.url().unwrap_or_default()))
                .hint("fetch it from there, with the bucket's own tools"))
        }
        found => Ok(found.and_then(|(_, kept)| kept)),
    }
}

impl Services {
    /// The stores that a name or glob matches; all if none is given. A site that cannot be read fails it all, unless `may_skip`.
    async fn find_stores(
        &self,
        names: &[String],
        sites: &[String],
        may_skip: bool,
        caller: &Caller,
    ) -> Result<Vec<Found>> {
        let settings = read_settings(&self.paths, caller)?;
        let sites = self.sites.list(
            caller,
            &settings,
            &Vec::from_iter(sites.iter().map(String::as_str)),
        )?;
        let list = async |site: Arc<Site>| {
            let dir =
                site.brief_facts(caller).await?.stores(&settings.resolve(&site.name, None))?;
            let script = format!("{FUNCTIONS}{}", shell::join(["list_stores", &dir]));
            let output = site
                .pool
                .run(caller, &script, timing::TRANSFER)
                .await?
                .or(|| site.unreadable(&dir))?;
            let read = |line: &str| {
                let [kib, at, name] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
                let view = StoreView {
                    name: is_store_name(name).then(|| name.into())?,
                    site: site.name.clone(),
                    path: layout::in_store(&dir, name, ""),
                    bytes: kib.parse::<u64>().ok()?.min(1 << 50) << 10,
                    changed_at: at.parse().ok().filter(|at| timing::is_time(*at)),
                };
                Some(Found { site: site.clone(), dir: dir.clone(), view })
            };
            Ok::<_, Error>(Vec::from_iter(output.text("").lines().filter_map(read)))
        };
        let lists = join_all(
            sites.iter().map(async |own| caller.unless_gone(list(own.site.clone()?)).await),
        )
        .await;
        let mut all = Vec::new();
        for (site, found) in sites.iter().zip(lists) {
            match found {
                Ok(found) => all.extend(found),
                Err(error) if may_skip && sites.len() > 1 => {
                    caller.warn(format!("{} is passed over: {}", site.name, error.summary()))
                }
                Err(error) => {
                    return Err(error.details([format!(
                        "so the stores of {} are not known; --site names the sites to look on",
                        site.name
                    )]));
                }
            }
        }
        let matches =
            |pattern: &String, own: &Found| WildMatch::new(pattern).matches(&own.view.name);
        if let Some(name) = names.iter().find(|name| !all.iter().any(|own| matches(name, own))) {
            let near = text::did_you_mean(name, all.iter().map(|own| own.view.name.as_str()));
            return Err(Error::new(format!("there is no store `{name}`{near}"))
                .hint("`tow storage ls` lists them"));
        }
        all.retain(|own| names.is_empty() || names.iter().any(|name| matches(name, own)));
        Ok(all)
    }

    pub async fn list_stores(
        &self,
        request: StorageList,
        caller: &Caller,
    ) -> Result<Vec<StoreView>> {
        let found = self.find_stores(&[], &request.sites, true, caller).await?;
        Ok(found.into_iter().map(|own| own.view).collect())
    }

    pub async fn delete_stores(
        &self,
        request: StorageDelete,
        caller: &Caller,
    ) -> Result<Vec<StoreView>> {
        api::exactly_one("stores to delete", &[request.all, !request.names.is_empty()])?;
        let found = self.find_stores(&request.names, &request.sites, false, caller).await?;
        let named = |own: &Found| {
            format!("{} on {} ({})", own.view.name, own.view.site, HumanBytes(own.view.bytes))
        };
        if found.is_empty() {
            caller.note("There are no stores.");
        } else if !caller
            .permits(
                Question::Trust,
                format!("Delete {} for good?", text::list(found.iter().map(named))),
            )
            .await?
        {
            return Err(
                Error::new("not confirmed, so nothing was deleted").hint("answer yes, or pass -y")
            );
        }
        let mut failure = None;
        for own in &found {
            caller.check_present()?;
            match self.delete_store(own, caller).await {
                Ok(()) => caller.note(format!("Deleted {}.", named(own))),
                Err(error) => {
                    caller.warn_all(failure.replace(error).map(|earlier| earlier.summary()))
                }
            }
        }
        failure.map_or(Ok(found.into_iter().map(|own| own.view).collect()), Err)
    }

    async fn delete_store(&self, Found { site, dir, view }: &Found, caller: &Caller) -> Result<()> {
        let (name, script) =
            (&view.name, format!("{FUNCTIONS}{}", shell::join(["delete_store", dir, &view.name])));
        let output = site.pool.run(caller, &script, timing::TRANSFER).await?;
        let output = output
            .or(|| Error::new(format!("cannot delete all of {dir}/{name} on {}", site.name)))?;
        if output.has("used") {
            return Err(Error::new(format!(
                "{name} is kept: on {}, your Slurm job {} mounts it",
                site.name,
                output.text("used").trim()
            ))
            .hint("end that work first; `tow status` and `tow jobs queue` list it"));
        }
        self.store.remove_allocation(&files::store_id(&site.name, dir, name))
    }

    pub async fn gather_store(&self, request: StorageGather, caller: &Caller) -> Result<PathBuf> {
        let (name, path) = request.remote.split_once('/').unwrap_or((&request.remote, ""));
        let found = self.find_stores(&[name.into()], &request.sites, true, caller).await?;
        let [Found { site, dir, view }] = &found[..] else {
            let all = text::list(
                found.iter().map(|own| format!("{} on {}", own.view.name, own.view.site)),
            );
            return Err(Error::new(format!("`{name}` could mean {all}"))
                .hint("name one, with --site if need be"));
        };
        let (relays, local) = (Arc::new(Relays::default()), caller.origin.resolve(&request.local));
        let open = |script| relays.open_on_login_node(site, caller, script);
        let find = assign("path", &layout::in_store(dir, &view.name, path));
        let fetched = caller
            .unless_gone(files::download(open, &find, "*", &local, &self.store, caller))
            .await?;
        let absent = || {
            Error::new(format!("the store {name} has no {path}"))
                .hint("leave the path out to fetch all of it")
        };
        fetched.ok_or_else(absent)?.tell(&request.local, caller);
        Ok(local)
    }
}
