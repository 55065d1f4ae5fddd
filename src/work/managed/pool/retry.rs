//! What a retry of members means for their workers.
//!
//! A sweep's own workers get the retry's new files, resources, variables and secrets. A named pool's do not change.

use std::sync::Arc;

use super::super::files::put_secrets;
use super::super::new_values::NewValues;
use super::super::revision::{Changes, Revisions};
use super::workers::forgive;
use super::{Managed, Pool};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::model::filter::RunFilter;
use crate::store::{LaunchRecord, SiteKey};

impl Managed {
    /// The revisions of the workers that these members of a launch need on a site. It changes nothing.
    pub(in super::super) async fn plan_pool_retry(
        &self,
        members: &LaunchRecord,
        key: &SiteKey,
        changes: &Changes,
        caller: &Caller,
    ) -> Result<Revisions> {
        let store = &self.services.store;
        let pool =
            Pool::of(store, members)?.filter(|pool| !pool.version().is_down).ok_or_else(|| {
                Error::new(format!("the pool of job {} was taken down or cleaned", members.id))
                    .hint("launch the jobs anew")
            })?;
        if !changes.is_empty() && pool.is_named() {
            return Err(Error::usage(format!(
                "job {} has the files and resources of the pool {}",
                members.id, pool.name
            ))
            .hint(format!(
                "change those with `tow jobs pool apply -p {}`, and then retry",
                pool.name
            )));
        } else if !changes.is_empty()
            && !pool.busy_launches(store, RunFilter::default())?.is_empty()
        {
            return Err(Error::new(format!(
                "the workers of job {} still have jobs, which share their files and resources",
                members.id
            ))
            .hint("wait for the sweep or cancel it, and then retry"));
        }
        let is_own = !pool.is_named();
        self.plan_revisions(pool.newest().id, key, |_| is_own, changes, caller).await
    }

    /// Comes before the members are renewed, so that they are not failed for the workers' last end.
    pub(in super::super) async fn ready_workers(
        self: &Arc<Self>,
        members: &LaunchRecord,
        revisions: Revisions,
        values: Arc<NewValues>,
        caller: &Caller,
    ) -> Result<()> {
        let Some(pool) = Pool::of(&self.services.store, members)? else { return Ok(()) };
        if pool.is_named() {
            return self.forgive_workers(&pool, false).await;
        }
        // One that is still there would serve the members as it is.
        self.await_sweep_workers(&pool.home, caller).await?;
        let (site, caller) = (self.reach(&revisions.site, caller).await?, caller.clone());
        let watcher = self.watcher(&revisions.site);
        let readying = watcher.run(move |this, _| {
            Box::pin(async move {
                let store = &this.services.store;
                let launch = revisions.added_to(store.launch(revisions.launch)?);
                let mut workers = store.runs(&RunFilter::launch(&launch).on(&revisions.site))?;
                for run in workers.iter_mut().filter(|run| run.state.is_final()) {
                    forgive(run);
                    revisions.apply(run, &launch);
                }
                let mut more = format!(
                    "printf %s {} >>members.sh || exit\n",
                    quote(&values.common_variables())
                );
                more.extend(
                    (!launch.secrets.is_empty()).then(|| put_secrets(0, &values.common_secrets)),
                );
                this.write_launch_dir(
                    &site,
                    &launch,
                    workers.iter().cloned().map(Ok),
                    &more,
                    &caller,
                )
                .await?;
                store.save_launch(&launch)?;
                this.save(workers, true)
            })
        });
        readying.await
    }
}
