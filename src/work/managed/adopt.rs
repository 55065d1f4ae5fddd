//! Takes on a launch that was found on a cluster.

use std::collections::HashMap;
use std::sync::Arc;

use super::Managed;
use super::submissions::{Slots, slots};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::{text, timing};
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::site::Site;
use crate::ssh::transport::Output;
use crate::store::{LaunchRecord, RunRecord, SiteKey, TargetRecord, found};

/// Defines `show_launch`, whose sections `adopt` takes.
pub const FIND_LAUNCHES: &str = concat!(include_str!("submissions.sh"), include_str!("find.sh"));

const NEVER_SUBMITTED: &str =
    "the computer that launched it had not submitted it; `tow jobs retry` does";
const HELD_THERE: &str = "the computer that launched it held it back for other jobs; `tow jobs retry` runs it here whatever became of those";
const RUNS_AT_ONCE: usize = 2000;

impl Managed {
    /// The launches of which a search could tell nothing new.
    pub fn settled_tokens(&self) -> Result<Vec<String>> {
        self.services.store.whole_launches()
    }

    pub async fn adopt(
        self: &Arc<Self>,
        shown: Output,
        site: &Site,
        caller: &Caller,
    ) -> Result<()> {
        let key = SiteKey { name: site.name.clone(), file: site.pool.access.file.clone() };
        let (watcher, caller) = (self.watcher(&key), caller.clone());
        watcher
            .run(move |this, cache| {
                cache.forget_journals();
                Box::pin(async move { this.store_found(&shown, &key, &caller) })
            })
            .await?;
        watcher.expect_change();
        Ok(())
    }

    fn store_found(&self, shown: &Output, site: &SiteKey, caller: &Caller) -> Result<()> {
        if !shown.has("whole") {
            return Err(Error::no_answer("not all its files could be read"));
        }
        let found = found::launch(shown.bytes("record"), &shown.text("launch"))?;
        let (store, mut target) = (&self.services.store, found.launch.targets[0].clone());
        (target.site, target.sites_file) = (site.name.clone(), site.file.clone());
        let own = store.launch_with_token(&found.launch.token)?;
        let is_new = own.is_none();
        let shape = |launch: &LaunchRecord| (launch.first, launch.jobs, launch.stages.len());
        let mut launch = match own {
            Some(own) if shape(&own) == shape(&found.launch) => own,
            Some(_) => {
                return Err(Error::new("its record differs from that of the same launch here"));
            }
            None => self.with_new_ids(&found.launch)?,
        };
        if launch.targets.iter().all(|own| own.site != target.site) {
            launch.targets.push(target);
        }
        let (target, slots) = (launch.target(&site.name), slots(&shown.text("submissions")));
        let mut runs = found.runs().peekable();
        while runs.peek().is_some() {
            let mut page: Vec<RunRecord> =
                runs.by_ref().take(RUNS_AT_ONCE).collect::<Result<_>>()?;
            for run in &mut page {
                run.adopt(&launch, target, &slots);
            }
            self.keep_news(&mut page)?;
            if !page.is_empty() {
                store.save_launch(&launch)?;
                self.save(page, false)?;
            }
        }
        if let Some(link) = launch.pool.as_ref().filter(|link| link.version.is_some()) {
            let name = link.name.as_ref().filter(|_| is_new && link.home == launch.dir_name());
            name.into_iter()
                .for_each(|name| caller.note(format!("Found the pool {name} on {}.", site.name)));
        } else if is_new {
            caller.note(format!(
                "Found {} named {} on {}, from id {}.",
                text::count(launch.jobs, "managed job"),
                text::printable_line(&launch.name),
                site.name,
                launch.id
            ));
        }
        Ok(())
    }

    /// A found launch under ids of this computer's, with no target yet.
    fn with_new_ids(&self, found: &LaunchRecord) -> Result<LaunchRecord> {
        let store = &self.services.store;
        let mut new = LaunchRecord { targets: Vec::new(), ..found.clone() };
        new.id = match new.pool.as_mut().and_then(|link| link.version.as_mut()) {
            Some(version) => {
                version.claimant = crate::base::paths::random_hex(16);
                store.reserve_worker_ids()?
            }
            None => store.reserve_ids(new.jobs)?,
        };
        Ok(new)
    }

    /// Keeps those of the found runs that are not stored yet, or have since moved or been submitted.
    fn keep_news(&self, page: &mut Vec<RunRecord>) -> Result<()> {
        let store = &self.services.store;
        page.sort_by_key(|run| (run.job, run.task));
        let span = (page[0].job, page[page.len() - 1].job);
        let mut stored = HashMap::new();
        for own in store.each_run(&RunFilter { span: Some(span), ..RunFilter::default() })? {
            let own = own?;
            stored.insert((own.job, own.task), (own.tried.len(), own.found_unsubmitted));
        }
        // A job that moved is on record at both sites.
        page.retain(|run| {
            stored.get(&(run.job, run.task)).is_none_or(|(tried, unsubmitted)| {
                *tried < run.tried.len() || (*unsubmitted && run.slot.is_some())
            })
        });
        Ok(())
    }
}

impl RunRecord {
    /// Gives a found run this computer's ids, and the place in Slurm that its site has on record.
    fn adopt(&mut self, launch: &LaunchRecord, target: &TargetRecord, slots: &Slots) {
        (self.job, self.launch, self.leaving) = (launch.id + self.member(), launch.id, false);
        self.is_foreign = true;
        self.assign(launch, target);
        let submitted =
            slots.get(&(self.member(), self.task)).filter(|(attempt, _)| *attempt == self.attempt);
        self.slot = submitted.map(|(_, slot)| slot.clone());
        if self.as_worker().is_some() {
            self.follow_later_attempt(slots);
        }
        // Its own computer may still submit it, so this one must not.
        if self.slot.is_none() && !self.state.is_final() {
            self.close(ManagedState::FailedNoResource, Reason::Refused, timing::now());
            let why = if self.has_prerequisites { HELD_THERE } else { NEVER_SUBMITTED };
            (self.found_unsubmitted, self.details) = (true, Some(why.into()));
        }
    }
}
