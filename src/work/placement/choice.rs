//! One placement on one site, and what is needed to submit there.

use std::sync::Arc;

use indexmap::IndexMap;

use super::needs::Whereabouts;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::model::plan::{Candidate, SiteFacts, Start};
use crate::model::task::Task;
use crate::script;
use crate::script::{Batch, Mounts};
use crate::site::Site;

#[derive(Clone)]
pub struct Choice {
    pub candidate: Candidate,
    pub site: Arc<Site>,
    pub facts: Arc<SiteFacts>,
    pub start: Start,
    /// The other partition to which a submit filter sends it.
    pub(super) moved_to: Option<String>,
    /// Where each of the task's stores has its files, by name.
    pub(super) stores: IndexMap<String, Whereabouts>,
}

impl Choice {
    pub fn new(candidate: Candidate, site: &Arc<Site>, facts: &Arc<SiteFacts>) -> Self {
        let (site, facts) = (site.clone(), facts.clone());
        Self {
            candidate,
            site,
            facts,
            start: Start::Doubtful,
            moved_to: None,
            stores: IndexMap::new(),
        }
    }

    /// `found` has each store that has files on some site, with that site.
    pub(super) fn learn_of_stores(&mut self, found: &[(String, String)]) {
        for (name, site) in found {
            let unknown = self.stores.get_mut(name).filter(|at| **at == Whereabouts::Nowhere);
            unknown.into_iter().for_each(|at| *at = Whereabouts::OnSite(site.clone()));
        }
    }

    pub(super) fn missing_stores(&self) -> usize {
        self.stores.values().filter(|at| **at != Whereabouts::Here).count()
    }

    pub fn batch(&self, task: &Task) -> Result<Batch<'_>> {
        let Candidate { placement, scope, .. } = &self.candidate;
        let expand = |path: &str| self.facts.expand(path);
        let base = self.facts.base(scope)?;
        let mut container = script::container(task, placement, scope, Some(&base), expand)?;
        if let Some(container) = container.as_mut().filter(|_| task.pull) {
            container.image.pull_after = self.facts.now;
        }
        // A variable in it may be unset, which must not stop a task that has no store and a `workdir` of its own.
        let stores = self.facts.stores(scope).or_else(|error| {
            if task.stores().is_empty() { Ok(String::new()) } else { Err(error) }
        })?;
        Ok(Batch { placement, scope, container, mounts: Mounts::of(task, scope, stores) })
    }

    /// Before any node is held, looks at an image file, or fills the cache if the settings say so.
    pub async fn prepare_image(&self, batch: &Batch<'_>, caller: &Caller) -> Result<()> {
        if let Some(path) = batch.container.as_ref().and_then(|container| container.file()) {
            let look = format!(
                "[[ -e {0} ]] || exit 2; [[ -d {0} ]] || head -c 64 {0} | grep -qaE '^hsqs|SIF_MAGIC'",
                crate::base::shell::quote(path)
            );
            match self.site.run(caller, &look).await?.status {
                0 => {}
                2 => caller.warn(format!("the login node has no {path}; the compute nodes must")),
                _ => {
                    return Err(Error::new(format!(
                        "{path} is not a readable squashfs or SIF image"
                    ))
                    .hint("make one with `enroot import` or `apptainer build`"));
                }
            }
        }
        let wanted = batch.container.as_ref().filter(|_| batch.scope.import_on_login == Some(true));
        let Some(script) = wanted.and_then(|container| container.import_script()) else {
            return Ok(());
        };
        let output = caller.unless_gone(self.site.run_reporting(caller, &script)).await?;
        let hint = match output.stderr.as_str() {
            "" => "the login node lacks enroot or Apptainer; remove the setting `image_import`",
            words => crate::model::slurm::container::hint(words),
        };
        let failed = || {
            Error::new(format!("the login node of {} could not import the image", self.site.name))
                .hint(hint)
        };
        output.or(failed).map(drop)
    }

    pub fn root(&self) -> Result<String> {
        self.facts.root(&self.candidate.scope)
    }

    /// What the user is asked to confirm.
    pub fn describe(&self, title: &str) -> String {
        let placement = &self.candidate.placement;
        let store = |(name, at): (&String, &Whereabouts)| {
            let remark = match at {
                Whereabouts::Here => String::new(),
                Whereabouts::Nowhere => "; it is new".into(),
                Whereabouts::OnSite(site) => {
                    format!("; it is empty here, and its files are on {site}")
                }
            };
            format!("\n  store       {name}, {}{remark}", super::STORE_IS)
        };
        let stores: String = self.stores.iter().map(store).collect();
        let image = placement.image.as_ref().zip(placement.runtime);
        let partition = self.moved_to.as_ref().unwrap_or(&placement.partition);
        format!(
            "{title} on {}\n  resources   {}{}\n  time limit  {}\n  start       {}{stores}",
            placement.place_in(partition),
            placement.resources(),
            image
                .map(|(image, runtime)| format!("\n  image       {image}, with {runtime}"))
                .unwrap_or_default(),
            placement.time_limit(),
            self.start
        )
    }
}
