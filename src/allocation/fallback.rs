//! Tries a launch's placements in turn, until one has started. Never two at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::handle::Outage;
use super::submit::NewJob;
use super::{Allocation, Allocations, State, lifetime};
use crate::caller::Caller;
use crate::config::settings::Settings;
use crate::error::{Error, Result};
use crate::paths::{random_hex, user_name};
use crate::place::{Choice, Wish};
use crate::plan::Candidate;
use crate::shell::quote;
use crate::site::Site;
use crate::store::{AllocationRecord, Phase};
use crate::sync::{Sources, Target};
use crate::task::{AutostopFlags, Task};
use crate::timing;

/// A launch that has no nodes yet.
pub struct Order {
    pub name: String,
    pub task: Task,
    pub settings: Settings,
    pub sources: Sources,
    pub autostop: AutostopFlags,
    pub wish: Wish,
    /// Those that are left to try, best first.
    pub choices: VecDeque<Choice>,
}

type Submitted = (Arc<Allocation>, Option<u32>);

impl Allocations {
    /// Shows the best placement, and refuses what could not work there.
    pub(super) async fn preview(&self, order: &Order, caller: &Caller) -> Result<()> {
        let (choice, record) = (&order.choices[0], self.draft(order, &order.choices[0])?);
        caller.note(choice.describe(&order.name));
        if record.autostop.minutes > 0 {
            caller.note(format!("  autostop    it {}", lifetime::describe(record.autostop)));
        }
        Target::of(&choice.site, &record).check(&order.sources, caller).await
    }

    fn draft(&self, order: &Order, choice: &Choice) -> Result<AllocationRecord> {
        let Order { name, task, .. } = order;
        let (batch, Candidate { scope, wanted, .. }) = (choice.batch(task)?, &choice.candidate);
        let previous = self.current(name).map(|allocation| allocation.record());
        let id = previous
            .as_ref()
            .map_or_else(|| format!("{name}-{}", random_hex(8)), |own| own.id.clone());
        let mut record = AllocationRecord {
            dir: previous
                .as_ref()
                .map_or(format!("{}/allocations/{id}", choice.root()?), |own| own.dir.clone()),
            hold: previous.as_ref().map_or(1, |own| own.hold + 1),
            id,
            name: name.clone(),
            sites_file: choice.site.pool.access.file.clone(),
            placement: batch.placement.clone(),
            volumes: task
                .volumes
                .iter()
                .filter_map(|v| Some((v.path.clone(), v.host.clone()?)))
                .collect(),
            real_home: scope.real_home.unwrap_or(false),
            blueprint: batch.blueprint(name),
            autostop: order.autostop.over(wanted.autostop.or(scope.autostop)).unwrap_or_default(),
            meshes: task.meshes.clone(),
            user: user_name(),
            ..AllocationRecord::default()
        };
        record.recipe.remember(previous.map(|previous| previous.recipe.trees).unwrap_or_default());
        record.recipe.remember(order.sources.roots());
        Ok(record)
    }

    /// Needs the name's lock. A site whose answer is unknown ends the search, since it may have the job.
    pub(super) async fn submit_somewhere(
        &self,
        order: &mut Order,
        caller: &Caller,
    ) -> Result<Submitted> {
        let began = Instant::now();
        loop {
            let Some(choice) = order.choices.pop_front() else {
                caller.pause(timing::retry_pause(began.elapsed())).await?;
                order.choices = self
                    .services
                    .place(&order.task, &order.settings, order.wish, caller)
                    .await?
                    .into();
                continue;
            };
            let record = self.draft(order, &choice)?;
            let error = match self.submit_to(order, &choice, record.clone(), caller).await {
                Ok(submitted) => return Ok(submitted),
                Err(error) => error,
            };
            if self.current(&order.name).is_some_and(|own| !own.record().has_ended()) {
                return Err(error);
            }
            self.discard(&record, &choice.site, caller).await?;
            if caller.is_gone() || (order.choices.is_empty() && !order.wish.retry) {
                return Err(error);
            }
            caller.warn(format!(
                "{} is passed over: {}",
                record.placement.place(),
                error.summary()
            ));
            order.choices.front().inspect(|next| caller.note(next.describe(&order.name)));
        }
    }

    async fn submit_to(
        &self,
        order: &Order,
        choice: &Choice,
        mut record: AllocationRecord,
        caller: &Caller,
    ) -> Result<Submitted> {
        let (batch, scope) = (choice.batch(&order.task)?, &choice.candidate.scope);
        choice.prepare_image(&batch, caller).await?;
        let target = Target::of(&choice.site, &record);
        let synced = caller
            .unless_gone(target.sync(
                &order.task,
                order.sources.clone(),
                &self.services.store,
                caller,
            ))
            .await?;
        let together = scope.setup_together.unwrap_or(false);
        record.recipe.learn(&order.task, together, &synced.placed);
        let patience = scope.provision_timeout.filter(|seconds| *seconds >= 0);
        record.give_up_at =
            patience.map(|seconds| timing::now().saturating_add(seconds).saturating_add(1));
        let job = NewJob::new(
            order.task.clone(),
            record.placement.gpus_per_node(),
            together,
            synced,
            &record,
        )?;
        let login = batch.container.as_ref().and_then(|container| container.login.as_ref());
        let (allocation, job) = self.acquire(record, &choice.site, login, job, caller).await?;
        self.open_doors(&allocation, &choice.candidate.wanted.ports, &order.settings, caller);
        Ok((allocation, job))
    }

    /// Removes every trace of a fresh allocation that never ran anything.
    async fn discard(&self, record: &AllocationRecord, site: &Site, caller: &Caller) -> Result<()> {
        if record.hold == 1 {
            // A slow sbatch that still brings the job about finds no script's directory, and fails.
            let _ = site
                .pool
                .run(caller, &format!("rm -rf {}", quote(&record.dir)), timing::SURVEY)
                .await;
            crate::locked(&self.current).retain(|other| other.state().record.id != record.id);
            self.services.store.remove_allocation(&record.id)?;
        }
        Ok(())
    }

    /// Stays with a launch that has somewhere else to go until it has started, even if its command leaves.
    pub(super) async fn shepherd(
        self: &Arc<Self>,
        order: Order,
        first: Submitted,
        detached: bool,
        caller: &Caller,
    ) -> Result<Submitted> {
        if order.choices.is_empty() && !order.wish.retry {
            return Ok(first);
        }
        let (this, own, lasting) = (self.clone(), first.clone(), caller.lasting());
        let following = tokio::spawn(async move { this.fall_back(order, own, &lasting).await });
        if detached {
            return Ok(first);
        }
        caller
            .unless_gone(async {
                following.await.unwrap_or_else(|_| Err(Error::new("the daemon hit a bug")))
            })
            .await
    }

    async fn fall_back(
        &self,
        mut order: Order,
        mut submitted: Submitted,
        caller: &Caller,
    ) -> Result<Submitted> {
        loop {
            let allocation = submitted.0.clone();
            let decided =
                |state: &State| (state.is_ready() || state.record.has_ended()).then_some(());
            allocation.until(caller, Outage::SitOut, decided).await?;
            let _turn = self.lock_name(&order.name).await;
            let record = allocation.record();
            let Phase::Ended { why, details } = &record.phase else { return Ok(submitted) };
            let is_latest =
                self.current(&order.name).is_some_and(|own| Arc::ptr_eq(&own, &allocation));
            let own_jobs =
                allocation.state().jobs.values().filter(|job| job.hold == record.hold).count();
            // Someone who cancels it in Slurm means it, and a job that was added meanwhile would be lost.
            if !is_latest
                || record.is_leaving()
                || !record.nodes.is_empty()
                || why.contains("cancelled")
                || own_jobs > submitted.1.iter().len()
            {
                return Ok(submitted);
            }
            if record.placement.image.is_some() && !details.is_empty() {
                order.choices.retain(|choice| choice.site.name != record.placement.site);
            }
            if order.choices.is_empty() && !order.wish.retry {
                return Ok(submitted);
            }
            let lines = [format!("{} is passed over: {why}", record.placement.place())]
                .into_iter()
                .chain(details.clone());
            caller.warn(lines.collect::<Vec<_>>().join("\n  "));
            self.discard(&record, &allocation.background()?.0, caller).await?;
            order.choices.front().inspect(|next| caller.note(next.describe(&order.name)));
            submitted = self.submit_somewhere(&mut order, caller).await?;
        }
    }
}
