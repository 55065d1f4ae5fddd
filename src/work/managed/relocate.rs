//! Moves a job that has never started to another site. It leaves one before it joins the next.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use super::files::{put, put_secrets};
use super::poll::Waiting;
use super::{Managed, snapshot};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::base::{shell, timing};
use crate::model::filter::RunFilter;
use crate::model::slurm::reason;
use crate::model::state::{ManagedState, Reason};
use crate::script::layout;
use crate::script::protocol::state_file::run_name;
use crate::site::Site;
use crate::site::relay::Relays;
use crate::store::{LaunchRecord, RunRecord, TargetRecord};
use crate::work::batch::{self, Wish};

impl RunRecord {
    pub(super) fn failed_to_start(&self) -> bool {
        self.state == ManagedState::FailedPrechecks
            && self.started_at.is_none()
            && self.attempt == 0
            && !self.is_foreign
    }

    pub(super) fn sites_ruled_out(&self) -> &[String] {
        self.tried.get(self.tried_earlier..).unwrap_or_default()
    }
}

impl Managed {
    pub(super) async fn relocate(
        self: &Arc<Self>,
        site: &Site,
        runs: &mut [RunRecord],
        waiting: &Waiting,
        stuck_since: &mut HashMap<String, Instant>,
        caller: &Caller,
    ) -> Result<()> {
        for own in runs.chunk_by_mut(|one, next| one.launch == next.launch) {
            let queued = |run: &RunRecord| waiting.get(&(run.job, run.task));
            if !own.iter().any(|run| run.leaving || run.failed_to_start() || queued(run).is_some())
            {
                continue;
            }
            let launch = self.services.store.launch(own[0].launch)?;
            let target = launch.target(&site.name);
            let overdue = |run: &RunRecord| {
                let waited = run.slot.as_ref().map_or(0, |slot| timing::now() - slot.at);
                target.patience.is_some_and(|most| waited > most)
                    && queued(run).is_some_and(|why| !reason::is_our_own_doing(why))
            };
            let stuck =
                |run: &RunRecord| queued(run).is_some_and(|why| reason::may_be_for_good(why));
            let mut leave: Vec<usize> = (0..own.len())
                .filter(|index| own[*index].leaving || overdue(&own[*index]))
                .collect();
            if let Some(first) = own
                .iter()
                .find(|run| stuck(run))
                .filter(|_| launch.stages.len() == 1 && launch.targets.len() > 1)
            {
                let tag = first.tag().unwrap_or_default().to_string();
                let since = stuck_since.entry(tag).or_insert_with(Instant::now);
                if Instant::now().saturating_duration_since(*since) > timing::STUCK {
                    *since = Instant::now() + timing::FULL_SITE;
                    if is_stuck_for_good(site, target, &waiting[&(first.job, first.task)], caller)
                        .await?
                        && self.next_site(&launch, first, caller).await.is_some()
                    {
                        // Those that wait behind it would be stuck next.
                        leave = (0..own.len())
                            .filter(|index| {
                                queued(&own[*index]).is_some() || own[*index].slot.is_none()
                            })
                            .filter(|index| own[*index].revision.is_none())
                            .collect();
                    }
                }
            }
            leave.retain(|index| !own[*index].state.is_final());
            let mut free = self.withdraw(site, own, &leave, caller).await?;
            free.extend((0..own.len()).filter(|index| own[*index].failed_to_start()));
            self.move_to_next_site(site, &launch, own, &free, caller).await?;
        }
        Ok(())
    }

    /// Takes runs out of the queue, and returns those that surely never started.
    pub(super) async fn withdraw(
        &self,
        site: &Site,
        runs: &mut [RunRecord],
        chosen: &[usize],
        caller: &Caller,
    ) -> Result<Vec<usize>> {
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        chosen.iter().for_each(|index| runs[*index].leaving = true);
        self.save(chosen.iter().map(|index| &runs[*index]), true)?;
        let (queued, mut free): (Vec<usize>, Vec<usize>) =
            chosen.iter().partition(|index| runs[**index].slot.is_some());
        let mut jobs: Vec<_> =
            queued.iter().filter_map(|index| runs[*index].batch_job(Wish::Withdraw)).collect();
        // A launch whose directory cannot be read holds up no other, and is tried again in the next round.
        if let Err(error) = batch::withdraw(&site.cluster(caller), &mut jobs).await {
            tracing::warn!(
                job = runs[chosen[0]].job,
                "cannot leave {}: {}",
                site.name,
                error.summary()
            );
        }
        for (index, job) in queued.into_iter().zip(jobs) {
            if job.may_start_anew() {
                free.push(index);
            } else if !job.is_leaving() {
                runs[index].leaving = false;
                self.save([&runs[index]], false)?;
            }
        }
        for index in &free {
            runs[*index].close(ManagedState::FailedNoResource, Reason::Refused, timing::now());
            runs[*index].details = Some(format!("it got no nodes on {}", site.name));
        }
        Ok(free)
    }

    /// The best site that the run has not tried, and that would take it now.
    pub(super) async fn next_site<'a>(
        &self,
        launch: &'a LaunchRecord,
        run: &RunRecord,
        caller: &Caller,
    ) -> Option<(&'a TargetRecord, Arc<Site>)> {
        let others = launch.targets.iter().filter(|target| {
            target.site != run.site && !run.sites_ruled_out().contains(&target.site)
        });
        for target in others.filter(|_| launch.stages.len() == 1 && run.revision.is_none()) {
            let Ok(site) = self.reach(&target.key(), caller).await else { continue };
            let arguments = target.stages[0].trial();
            if site
                .would_accept(caller, &target.root, &arguments)
                .await
                .is_ok_and(|verdict| verdict.possible)
            {
                return Some((target, site));
            }
        }
        None
    }

    /// Gives runs that have ended without starting to another site, if there is one, and stores them.
    pub(super) async fn move_to_next_site(
        self: &Arc<Self>,
        from: &Site,
        launch: &LaunchRecord,
        runs: &mut [RunRecord],
        chosen: &[usize],
        caller: &Caller,
    ) -> Result<()> {
        let mut alike: BTreeMap<(Vec<String>, bool), Vec<usize>> = BTreeMap::new();
        chosen.iter().for_each(|index| {
            let run = &runs[*index];
            alike
                .entry((run.sites_ruled_out().to_vec(), run.revision.is_some()))
                .or_default()
                .push(*index)
        });
        for indexes in alike.into_values() {
            if let Some((target, site)) = self.next_site(launch, &runs[indexes[0]], caller).await {
                let moved = indexes.iter().map(|index| {
                    let mut run = runs[*index].clone();
                    run.renew();
                    run.has_begun = false;
                    run.tried.push(from.name.clone());
                    run.assign(launch, target);
                    run
                });
                let moved: Vec<_> = moved.collect();
                match self.carry_over(launch, &site, &runs[indexes[0]], &moved, caller).await {
                    Ok(()) => {
                        let (first, from, to) = (&runs[indexes[0]], &from.name, &site.name);
                        let why = first.explanation().unwrap_or_default();
                        let words = format!("{from} is passed over for {to}: {why}");
                        tracing::info!(job = first.job, "{words}");
                        caller.warn(words);
                        indexes.iter().zip(moved).for_each(|(index, run)| runs[*index] = run);
                    }
                    Err(error) => {
                        let (from, to, why) = (&from.name, &site.name, error.summary());
                        let words = format!(
                            "it did not start on {from}, and could not move to {to}: {why}"
                        );
                        indexes.iter().for_each(|index| runs[*index].details = Some(words.clone()));
                    }
                }
            }
            self.save(indexes.iter().map(|index| &runs[*index]), true)?;
            self.watcher(&runs[indexes[0]].site_key()).expect_change();
        }
        Ok(())
    }

    /// The snapshot comes from the old site, since the user's own files have moved on.
    pub(super) async fn carry_over(
        &self,
        launch: &LaunchRecord,
        to: &Arc<Site>,
        old: &RunRecord,
        moved: &[RunRecord],
        caller: &Caller,
    ) -> Result<()> {
        let (source, target) = (launch.target(&old.site), launch.target(&to.name));
        let from = self.reach(&old.site_key(), caller).await?;
        let [there, here] = [source, target]
            .map(|own| quote(&layout::snapshot(&own.root, &own.stages[0].snapshot)).into_owned());
        let _claim =
            self.services.claims.for_use(snapshot::family(&target.stages[0].snapshot)).await;
        let _own = self.services.claims.for_use(&launch.dir_name()).await;
        if to.run(caller, &format!("touch -c {here} && [[ -d {here} ]]")).await?.status != 0 {
            let relays = Arc::new(Relays::default());
            let open = |site, script: String| {
                relays.open_on_login_node(site, caller, shell::join(["open_script", &script]))
            };
            let unpack = format!(
                "umask 077; fresh={here}.$BASHPID; mkdir -p \"$fresh\" && tar -xzpf - -C \"$fresh\" && {{ mv -T \"$fresh\" {here} || [[ -d {here} ]]; }}; status=$?; rm -rf --one-file-system \"$fresh\"; exit $status"
            );
            let copied = open(&from, format!("tar -cz --exclude=./home/.cache -C {there} ."))
                .pour_into(open(to, unpack))
                .await?;
            if copied.status != 0 {
                return Err(to.unwritable(&target.root).quoting(&copied.stderr));
            }
        }
        let names = || crate::script::member_file_names(launch.jobs);
        let read = format!(
            "cd {} || exit\nfor name in {}; do section $name && cat $name || exit; done\nsection secrets && {{ {} cat jobs/0/secrets-*; }}",
            quote(&old.launch_dir),
            shell::join(names()),
            if launch.secrets.is_empty() { "true ||" } else { "" }
        );
        let output = from.run(caller, &read).await?.or(|| Error::new("its scripts are gone"))?;
        let secrets = Some(output.text("secrets")).filter(|text| !text.is_empty());
        let more = names().map(|name| put(&name, &output.text(&name))).collect::<String>()
            + &secrets.map(|text| put_secrets(0, &text)).unwrap_or_default();
        let stored = self.services.store.each_run(&RunFilter::launch(launch).on(&target.key()))?;
        self.write_launch_dir(
            to,
            launch,
            stored.chain(moved.iter().cloned().map(Ok)),
            &more,
            caller,
        )
        .await?;
        // Another computer would take them for cancelled or failed, and might retry them.
        let lines: String = moved.iter().map(|run| run_name(run.key()) + "\n").collect();
        let moved = layout::Launch(&old.launch_dir).moved();
        let mark = format!("printf %s {} >>{}", quote(&lines), quote(&moved));
        from.run(caller, &mark).await?.or(|| from.unwritable(&source.root)).map(drop)
    }
}

/// Slurm gives some reasons both for nodes that are broken and for nodes that are only busy.
async fn is_stuck_for_good(
    site: &Site,
    target: &TargetRecord,
    why: &str,
    caller: &Caller,
) -> Result<bool> {
    if !reason::is_about_nodes(why) {
        return Ok(true);
    }
    let (placement, catalog) =
        (&target.stages[0].placement, site.brief_facts(caller).await?.catalog);
    let has_gpus = |node: &crate::model::slurm::node::Node| {
        placement.gpu.as_ref().is_none_or(|gpu| {
            node.gpus.iter().any(|own| gpu.gres_type.is_none() || own.gres_type == gpu.gres_type)
        })
    };
    Ok(catalog
        .nodes_in(&placement.partition)
        .filter(|node| node.available && has_gpus(node))
        .count()
        < placement.nodes as usize)
}
