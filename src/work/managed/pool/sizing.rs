//! The part of a round that keeps a pool at its size: it measures the demand, and does what `scale` decides.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::look::Look;
use super::outlook::{Outlook, Survey};
use super::scale::{Demand, scale};
use super::tend::{Tending, count_cancelled};
use super::workers::put_size;
use super::{Managed, Pool};
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::model::filter::RunFilter;
use crate::model::state::ManagedState;
use crate::script::protocol::pool::{Seat, SizeFile};
use crate::store::RunRecord;

impl Managed {
    fn demand(&self, round: &mut Tending<'_>, look: &Look) -> Result<Demand> {
        let store = &self.services.store;
        let mut demand = Demand { has_queue: look.has_queue, ..Demand::default() };
        for id in round.launches.keys() {
            let all = round.members_of(*id);
            let running =
                store.count(&RunFilter { states: vec![ManagedState::Running], ..all.clone() })?;
            demand.running += running;
            demand.backlog += store
                .count(&all)?
                .saturating_sub(running + store.count(&RunFilter { due: true, ..all })?);
        }
        // Those that are leaving still count, or their reason to leave would go as soon as they are listed.
        demand.backlog = demand.backlog.saturating_sub(count_cancelled(&round.cache.listed));
        let size = round.pool.version().size;
        let delay = Duration::from_secs(size.up_delay.into());
        if round.cache.waits.may_grow(demand.backlog > size.threshold, delay, Instant::now()) {
            demand.may_add = if round.pool.is_named() { 1 } else { size.most };
        }
        Ok(demand)
    }

    /// Writes the sizes that are missing or out of date, and starts and cancels workers. Returns what members can expect here.
    pub(super) async fn size_workers(
        &self,
        round: &mut Tending<'_>,
        workers: &mut [RunRecord],
        look: &Look,
    ) -> Result<Outlook> {
        let demand = self.demand(round, look)?;
        let Tending { site, pool, cache, caller, .. } = round;
        if look.is_down && !pool.version().is_down {
            self.mark_down(pool)?;
        }
        let (newest, version) = (pool.newest(), pool.version());
        let (earlier, own) =
            workers.split_at_mut(workers.partition_point(|run| run.launch < newest.id));
        let size = look.sizes[&newest.id]
            .clone()
            .filter(|_| !version.is_down)
            .unwrap_or_else(|| pool.size_file());
        let is_ready = |run: &RunRecord| run.state == ManagedState::Running;
        let may_retire = !version.is_blue_green || size.kept.is_empty() || own.iter().any(is_ready);
        let script =
            update_sizes(pool, &site.name, look, (!own.is_empty()).then_some(&size), may_retire);
        // A site that has none of its workers has no directory for them.
        let has_directory = !own.is_empty() || !earlier.is_empty();
        if has_directory && !script.is_empty() {
            site.run(caller, &script).await?.or(|| site.unwritable(&pool.dir(&site.name)))?;
        }
        self.note_shared_write(own, look)?;

        let is_unwanted = |run: &&mut RunRecord| {
            !run.state.is_final() && (version.is_down || (may_retire && run.is_coming()))
        };
        self.dismiss_workers(earlier.iter_mut().filter(is_unwanted))?;
        if version.is_down {
            self.dismiss_all(own)?;
            return Ok(Outlook::Down);
        }
        let mut verdict = scale(own, newest.first, &size, demand);
        let would_act = !verdict.start.is_empty()
            || (verdict.halted_by.is_some() && !round.launches.is_empty());
        if would_act && self.follow_workers(site, newest, own, caller).await? {
            verdict = scale(own, newest.first, &size, demand);
        }
        let by_number: HashMap<_, _> =
            own.iter().chain(&*earlier).map(|run| (pool.number_of(run), run)).collect();
        let is_held = |seat: &Seat| by_number.get(&seat.worker).is_some_and(|run| run.holds(seat));
        let has_orphans = look.has_silent || !look.roster.iter().all(is_held);
        let survey = Survey { own, first: newest.first, size: &size, earlier, demand, has_orphans };
        let outlook = cache.waits.outlook(&survey, &verdict, Instant::now());
        if matches!(outlook, Outlook::Lost) {
            return Ok(outlook);
        } else if !verdict.start.is_empty() {
            self.start_workers(site, newest, own, &verdict.start).await?;
        }
        self.dismiss_workers(
            (0..).zip(&mut *own).filter(|(at, _)| verdict.cancel.contains(at)).map(|(_, run)| run),
        )?;
        Ok(outlook)
    }

    /// Keeps, with the first of a version's workers, the first file that members have written into their shared code.
    fn note_shared_write(&self, workers: &mut [RunRecord], look: &Look) -> Result<()> {
        if let Some(first) = workers.first_mut().filter(|_| look.shared_write.is_some())
            && let Some(record) =
                first.as_worker_mut().filter(|record| record.shared_write.is_none())
        {
            record.shared_write.clone_from(&look.shared_write);
            self.save([&*first], false)?;
        }
        Ok(())
    }
}

/// The commands that bring the files `size` and `down` up to date. `size` is the newest version's, if the site has any
/// of its workers. With `may_retire`, earlier versions get a size of none.
fn update_sizes(
    pool: &Pool,
    site: &str,
    look: &Look,
    size: Option<&SizeFile>,
    may_retire: bool,
) -> String {
    let mut script = String::new();
    for version in &pool.versions {
        let Some(written) = look.sizes.get(&version.id) else { continue };
        let wanted = match version.id == pool.newest().id {
            true => size.cloned(),
            false => may_retire.then(SizeFile::default),
        };
        if let Some(wanted) = wanted.filter(|wanted| written.as_ref() != Some(wanted)) {
            script += &put_size(version, site, &wanted);
        }
    }
    if pool.version().is_down && !look.is_down {
        script += &format!("true >{}/down\n", quote(&pool.dir(site)));
    }
    script
}
