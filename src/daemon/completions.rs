//! Answers a Tab from what the daemon knows already, so that a slow site never holds up a shell.

use std::collections::BTreeMap;

use super::Daemon;
use crate::api::{self, Words};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::model::catalog::Catalog;
use crate::model::filter::RunFilter;
use crate::model::gpu;
use crate::model::settings::Scope;
use crate::site::read_settings;

/// Only the newest so many jobs or launches are offered, and the first so many of a sweep.
const MOST_JOBS: u32 = 50;

impl Daemon {
    pub fn complete(&self, kind: Words, caller: &Caller) -> Result<Vec<(String, String)>> {
        // Notices about the user's files would land in the middle of the line that is being typed.
        let caller = &Caller::background(caller.origin.clone());
        let (store, plain) = (&self.services().store, |word: String| (word, String::new()));
        Ok(match kind {
            Words::Sites => self.known_sites(caller)?.into_iter().map(|own| plain(own.0)).collect(),
            Words::Infras => {
                let infras = |(site, _, catalog): (String, Scope, Option<Catalog>)| {
                    let partitions = catalog.into_iter().flat_map(|own| own.partitions);
                    let whole = format!("slurm/{site}");
                    let parts = partitions.map(move |own| format!("slurm/{site}/{}", own.name));
                    [whole].into_iter().chain(parts).map(plain)
                };
                self.known_sites(caller)?.into_iter().flat_map(infras).collect()
            }
            Words::Gpus => self.gpu_names(caller).into_iter().collect(),
            Words::Jobs(name) => {
                let state = self.allocations.named(&name)?.state();
                let newest = state.jobs.values().rev().take(MOST_JOBS as usize);
                let remark = |name: &Option<String>| name.clone().unwrap_or_default();
                newest
                    .map(|job| (job.id.to_string(), format!("{} {}", job.state, remark(&job.name))))
                    .collect()
            }
            Words::ManagedJobs => {
                let filter = RunFilter { launches: Some(MOST_JOBS), ..api::every(&[]) };
                let firsts = store.runs_in_brief(&filter)?.into_iter().filter(|run| run.task == 0);
                let mut words = Vec::new();
                for run in firsts.rev() {
                    let last = run.job + run.jobs - 1;
                    if run.jobs == 1 {
                        words.push((run.job.to_string(), format!("{} {}", run.state, run.name)));
                        continue;
                    }
                    words.push((format!("{}-{last}", run.job), run.name.clone()));
                    let members = (run.job..=last).take(MOST_JOBS as usize);
                    words.extend(members.map(|id| (id.to_string(), run.name.clone())));
                }
                words
            }
        })
    }

    fn known_sites(&self, caller: &Caller) -> Result<Vec<(String, Scope, Option<Catalog>)>> {
        let settings = read_settings(&self.services().paths, caller)?;
        let sites = self.services().sites.list(caller, &settings, &[])?.into_iter().map(|own| {
            let catalog = own.site.ok().and_then(|site| site.last_catalog());
            (own.name.clone(), settings.resolve(&own.name, None), catalog)
        });
        Ok(sites.collect())
    }

    /// Each with a site that has it. Until a site has been read, it may have any model.
    fn gpu_names(&self, caller: &Caller) -> BTreeMap<String, String> {
        let (sites, mut names) = (self.known_sites(caller).unwrap_or_default(), BTreeMap::new());
        if sites.iter().all(|(_, _, catalog)| catalog.is_none()) {
            names.extend(gpu::known_models().map(|name| (name.into(), String::new())));
        }
        for (site, scope, catalog) in &sites {
            let offers = catalog.iter().flat_map(|own| own.offers(scope));
            names.extend(offers.map(|offer| (offer.name.shown(), format!("on {site}"))));
        }
        names
    }
}
