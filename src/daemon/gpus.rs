//! Answers `gpus list`.

use std::sync::Arc;

use super::Daemon;
use crate::api::views::{GpuView, PartitionGpus, SiteGpus};
use crate::caller::Caller;
use crate::catalog::{self, Catalog, Offer};
use crate::config::settings::Scope;
use crate::error::{Error, Result};
use crate::site::{Site, ask_all, none_answered, read_settings};
use crate::{api, text};

impl Daemon {
    pub async fn gpus(
        &self,
        request: api::Gpus,
        caller: &Caller,
    ) -> Result<Vec<(String, Result<SiteGpus>)>> {
        let settings = read_settings(&self.services().paths, caller)?;
        let sites =
            self.services().sites.list(caller, &settings, request.site.as_deref().as_slice())?;
        let request = Arc::new(request);
        let ask = |site: Arc<Site>| {
            let (caller, request, scope) =
                (caller.clone(), request.clone(), settings.resolve(&site.name, None));
            async move {
                let detailed = request.with_partitions || request.partition.is_some();
                let catalog = if detailed {
                    site.facts(&caller).await?.catalog
                } else {
                    site.catalog(&caller).await?
                };
                site_gpus(&site, &catalog, &scope, &request)
            }
        };
        let answers = ask_all(&sites, ask, |_| None).await;
        if answers.iter().all(|(_, answer)| answer.is_err()) {
            return Err(none_answered(
                answers
                    .into_iter()
                    .filter_map(|(name, answer)| Some((name, answer.err()?)))
                    .collect(),
            ));
        }
        Ok(answers)
    }
}

fn site_gpus(
    site: &Site,
    catalog: &Catalog,
    scope: &Scope,
    request: &api::Gpus,
) -> Result<SiteGpus> {
    let offers = catalog.offers(scope);
    let rows = |partition: Option<&String>| {
        let counts = |offer: &&Offer<'_>| {
            offer.total >= request.per_node
                && partition.is_none_or(|p| offer.node.partitions.contains(p))
        };
        let view = |(name, row): (String, catalog::Summary)| GpuView {
            cloud: "Slurm".into(),
            instance_type: None,
            accelerator_name: name,
            accelerator_count: row.most_per_node,
            cpu_count: row.cpus,
            device_memory: row.device_memory_gb,
            memory: row.memory.map(|memory| memory.gib()),
            price: 0.0,
            spot_price: 0.0,
            region: partition.cloned().unwrap_or_else(|| Vec::from_iter(row.partitions).join(",")),
            site: site.name.clone(),
            free: row.free,
            total: row.total,
        };
        catalog::summarise(offers.iter().filter(counts)).into_iter().map(view).collect()
    };
    let chosen = catalog
        .partitions
        .iter()
        .filter(|p| request.partition.as_ref().is_none_or(|name| *name == p.name));
    let partitions: Vec<_> = chosen
        .map(|partition| PartitionGpus {
            name: partition.name.clone(),
            default: partition.default,
            state: partition.state.clone(),
            time_limit: partition.max_time.map(|limit| limit.to_string()),
            gpus: rows(Some(&partition.name)),
        })
        .collect();
    if let Some(name) = request.partition.as_ref().filter(|_| partitions.is_empty()) {
        let known = text::list(catalog.partitions.iter().map(|partition| &partition.name));
        return Err(
            Error::new(format!("there is no partition `{name}`")).hint(format!("it has {known}"))
        );
    }
    Ok(SiteGpus { simulated: site.is_sandbox, gpus: rows(request.partition.as_ref()), partitions })
}
