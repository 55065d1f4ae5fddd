//! Answers `gpus list`.

use std::collections::HashMap;
use std::sync::Arc;

use super::Daemon;
use crate::api;
use crate::api::views::{GpuView, PartitionGpus, SiteGpus};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::catalog;
use crate::model::catalog::Offer;
use crate::model::plan::{SiteFacts, usable_gpus};
use crate::model::settings::Settings;
use crate::model::slurm::partition::Partition;
use crate::site::{Answer, Site, ask_all, none_answered, read_settings};

impl Daemon {
    pub async fn gpus(&self, request: api::Gpus, caller: &Caller) -> Result<Vec<api::Site>> {
        let settings = read_settings(&self.services().paths, caller)?;
        let sites =
            self.services().sites.list(caller, &settings, request.site.as_deref().as_slice())?;
        let request = Arc::new(request);
        let ask = |site: Arc<Site>| {
            let (caller, request, settings) = (caller.clone(), request.clone(), settings.clone());
            async move {
                let mut facts = match request.with_partitions || request.partition.is_some() {
                    true => site.facts(&caller).await?,
                    false => site.brief_facts(&caller).await?,
                };
                let scope = settings.resolve(&site.name, None);
                let named = [scope.named_partitions(), Vec::from_iter(&request.partition)].concat();
                facts.catalog.keep_listed(&named);
                let barred = site.closed_to_host(&caller, &facts.catalog.partitions).await;
                site_gpus(&site, &facts, &barred, &settings, &request)
            }
        };
        let answers = ask_all(&sites, ask, |_| None).await;
        let answers: Vec<_> = answers.into_iter().map(Answer::outcome).collect();
        if answers.iter().all(|(_, answer)| answer.is_err()) {
            return Err(none_answered(
                answers
                    .into_iter()
                    .filter_map(|(name, answer)| Some((name, answer.err()?)))
                    .collect(),
            ));
        }
        let row = |(site, answer): (String, Result<SiteGpus>)| api::Site {
            site,
            error: answer.as_ref().err().cloned(),
            found: answer.ok(),
        };
        Ok(answers.into_iter().map(row).collect())
    }
}

/// `barred` are the partitions that take no job from the login node.
fn site_gpus(
    site: &Site,
    facts: &SiteFacts,
    barred: &[String],
    settings: &Settings,
    request: &api::Gpus,
) -> Result<SiteGpus> {
    let (catalog, scope) = (&facts.catalog, settings.resolve(&site.name, None));
    let offers = catalog.offers(&scope);
    let scope_of = |partition: &Partition| settings.resolve(&site.name, Some(&partition.name));
    let closed = |partition: &Partition| match barred.contains(&partition.name) {
        true => Some("takes no jobs from this login node".into()),
        false => facts.closed(partition, &scope_of(partition)),
    };
    let open = catalog.partitions.iter().filter(|own| own.state == "UP" && closed(own).is_none());
    let open: Vec<_> = open.map(|own| (own, facts.terms(own, &scope_of(own)))).collect();
    let rows = |partition: Option<&String>| {
        let counts = |offer: &&Offer<'_>| {
            offer.total >= request.per_node
                && partition.is_none_or(|p| offer.node.partitions.contains(p))
        };
        let open = open.iter().filter(|(own, _)| partition.is_none_or(|name| *name == own.name));
        let mut by_name: HashMap<String, Vec<&Offer<'_>>> = HashMap::new();
        for offer in offers.iter().filter(counts).filter(|offer| offer.free > 0) {
            by_name.entry(offer.name.shown()).or_default().push(offer);
        }
        let view = |(name, row): (String, catalog::Summary)| GpuView {
            usable: by_name.get(&name).map_or(0, |offers| usable_gpus(offers, open.clone())),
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
            time_limit: facts
                .longest_time(partition, &scope_of(partition))
                .map(|own| own.to_string()),
            closed: closed(partition),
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
