//! Puts members into their pool's queue, in batches. Posting one twice does no harm, since its claims are its own.

use super::super::files::{put, stage_script};
use super::{Managed, PoolCache};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::filter::RunFilter;
use crate::script::protocol::pool::entry;
use crate::script::{self, layout};
use crate::site::Site;
use crate::store::{LaunchRecord, RunRecord, Slot};

/// No lane reads more members than this, and no directory has more claims.
const BATCH: u32 = layout::SHARD;

/// Stands for Slurm's id in a member's slot, once its batch is in the queue.
const POSTED: &str = "0";

impl Managed {
    /// `due` are those of one launch on this site that have no slot.
    pub(in super::super) async fn post_members(
        &self,
        site: &Site,
        launch: &LaunchRecord,
        due: &RunFilter,
        cache: &mut PoolCache,
        caller: &Caller,
    ) -> Result<()> {
        let store = &self.services.store;
        // Without its offsets, the next round looks for batches that are in doubt.
        let offsets = cache.offsets.remove(&launch.id);
        let is_whole = store.count(due)? == launch.jobs;
        for ids in store.job_ids(due)?.chunks(BATCH as usize) {
            let mut runs = store.runs(&due.narrowed_to(ids))?;
            let tag = format!("batch-{}", random_hex(8));
            for (run, index) in runs.iter_mut().zip(0..) {
                run.slot = Some(Slot {
                    tag: tag.clone(),
                    index: Some(index),
                    id: None,
                    at: timing::now(),
                });
                run.details = None;
            }
            self.save(&runs, true)?;
            self.post_batch(site, launch, &mut runs, caller).await?;
        }
        cache
            .offsets
            .extend(offsets.or(is_whole.then(Default::default)).map(|own| (launch.id, own)));
        Ok(())
    }

    /// `runs` are a whole batch, in order.
    pub(super) async fn post_batch(
        &self,
        site: &Site,
        launch: &LaunchRecord,
        runs: &mut [RunRecord],
        caller: &Caller,
    ) -> Result<()> {
        let Some(Slot { tag, at, .. }) = runs.first().and_then(|run| run.slot.clone()) else {
            return Ok(());
        };
        let target = launch.target(&site.name);
        let (Some(link), Some((share, _))) = (&launch.pool, target.stages[0].task.as_member())
        else {
            return Err(Error::bug());
        };
        let (dir, batch) = (launch.dir(target), format!("batches/{tag}"));
        let members: String =
            runs.iter().map(|run| format!(" {}.{}", run.member(), run.attempt)).collect();
        let is_plain = |(name, _): &&(String, String)| !launch.secrets.contains(name);
        let variables =
            script::batch_variables(runs.iter().map(|run| run.parameters.iter().filter(is_plain)));
        let queue = layout::pool(&target.root, &link.home) + "/queue";
        let entry = entry((at, runs[0].job), &launch.dir_name(), &tag, runs.len(), share);
        let files = layout::Launch(".");
        // A lane may be reading these, if an earlier try got further than its answer.
        let commands = [
            format!(
                "mkdir -p {batch} journals {} || exit\nif [[ ! -s {} ]]; then\n",
                quote(&queue),
                files.receipt(&tag)
            ),
            put(&format!("{batch}/variables"), &variables),
            format!("printf %s - >>{batch}/cancelled || exit\n"),
            put(&files.members(&tag), &format!("0 array{members}")),
            put(&files.receipt(&tag), POSTED),
            format!("fi\ntrue >{} || exit\n", quote(&format!("{queue}/{entry}"))),
        ];
        let staged = stage_script(site, &dir, commands.into_iter(), caller).await?;
        let script = format!("umask 077 && cd {} || exit\n{staged}", quote(&dir));
        site.run(caller, &script).await?.or(|| site.unwritable(&dir))?;
        runs.iter_mut()
            .filter_map(|run| run.slot.as_mut())
            .for_each(|slot| slot.id = Some(POSTED.into()));
        self.save(&*runs, false)
    }
}
