//! `jobs retry`: runs failed jobs again, under their ids and with their workdirs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::Managed;
use super::files::{put, put_secrets};
use super::new_values::NewValues;
use super::revision::{Changes, Revisions};
use super::submissions::read_submissions;
use super::words::name_jobs;
use crate::api::JobsRetry;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::quote;
use crate::model::filter::RunFilter;
use crate::model::state::{ManagedState, Reason};
use crate::script::protocol::state_file::run_name;
use crate::site::Site;
use crate::store::{LaunchRecord, RunRecord, SiteKey};

/// By job and task, the attempt that failed.
type Failed = HashMap<(u32, u32), u32>;

impl Managed {
    pub async fn retry(self: &Arc<Self>, request: JobsRetry, caller: &Caller) -> Result<()> {
        let (store, filter) = (&self.services.store, crate::api::named(&request.jobs)?);
        let changes = Changes::read(&request, &self.services.paths.home, caller).await?;
        self.freshen(&filter, Duration::ZERO, caller).await?;
        let filter = self.pinned(&filter)?;
        // What has succeeded must never run again, whatever is on record here.
        for (id, key) in self.failed(&filter, request.cancelled)?.into_keys() {
            self.correct_by_state_files(&RunFilter::launch(&store.launch(id)?).on(&key), caller)
                .await?;
        }
        let failed = self.failed(&filter, request.cancelled)?;
        if failed.is_empty() {
            caller.note("There is nothing to retry: no such job has failed. --cancelled takes cancelled ones too.");
            return Ok(());
        }
        let mut launches = Vec::new();
        for id in failed.keys().map(|(id, _)| *id).collect::<BTreeSet<_>>() {
            let mut launch = store.launch(id)?;
            self.check_prerequisites_again(&launch, |run| {
                failed.values().any(|own| own.contains_key(&(run.job, run.task)))
            })?;
            let values = NewValues::new(&request, &mut launch, store, caller)?;
            launches.push((launch, Arc::new(values)));
        }
        let mut revised = BTreeMap::new();
        for ((id, key), own) in &failed {
            let is_chosen = |run: &RunRecord| own.contains_key(&(run.job, run.task));
            let revisions = match store.launch(*id)? {
                launch if launch.pool.is_some() => {
                    self.plan_pool_retry(&launch, key, &changes, caller).await?
                }
                _ => self.plan_revisions(*id, key, is_chosen, &changes, caller).await?,
            };
            revised.insert((*id, key), revisions);
        }
        let which = name_jobs(failed.values().flat_map(|own| own.keys().map(|(job, _)| *job)));
        caller.confirm(format!("Run {which} again?")).await?;
        // No job is touched until every site has the new files.
        let _snapshots = self.send_overlays(revised.values_mut(), &changes, caller).await?;
        let mut submitted = Vec::new();
        for (launch, values) in launches {
            let _claim = self.services.claims.for_use(&launch.dir_name()).await;
            // `clean` may have come while the question was open.
            let secrets = launch.secrets.clone();
            store.save_launch(&LaunchRecord { secrets, ..store.launch(launch.id)? })?;
            let earlier = submitted.len();
            for ((_, key), own) in failed.iter().filter(|((id, _), _)| *id == launch.id) {
                let (watcher, site) = (self.watcher(key), self.reach(key, caller).await?);
                let mut revisions = revised[&(launch.id, key)].clone();
                if launch.pool.is_some() {
                    let of_workers =
                        std::mem::replace(&mut revisions, Revisions::none(launch.id, key));
                    self.ready_workers(&launch, of_workers, values.clone(), caller).await?;
                }
                let (own, values, caller) = (own.clone(), values.clone(), caller.clone());
                let retrying = watcher.run(move |this, _| {
                    Box::pin(async move {
                        this.retry_on(&site, &own, &values, &revisions, &caller).await
                    })
                });
                submitted.extend(retrying.await?);
            }
            self.submit_now(&launch, caller).await?;
            if let jobs @ [first, ..] = &submitted[earlier..] {
                let is_one = jobs.len() == 1;
                let own = if is_one { RunFilter::job(*first) } else { RunFilter::launch(&launch) };
                self.tell_outputs(&own, is_one, caller)?;
            }
        }
        caller.note(match submitted.is_empty() {
            true => "Nothing was submitted: another retry came first.".into(),
            false => format!("Submitted {} again.", name_jobs(submitted.into_iter())),
        });
        Ok(())
    }

    /// The runs that are to run again, by launch and site.
    fn failed(
        &self,
        filter: &RunFilter,
        with_cancelled: bool,
    ) -> Result<BTreeMap<(u32, SiteKey), Failed>> {
        let (store, mut failed) = (&self.services.store, BTreeMap::<_, Failed>::new());
        let counts = |run: &RunRecord| {
            run.state.is_failed()
                || (with_cancelled
                    && matches!(run.reason, Some(Reason::Cancelled | Reason::Dependency)))
        };
        for page in store.pages(filter)? {
            for job in store.runs(&page)?.chunk_by(|one, next| one.job == next.job) {
                if job.iter().all(|run| run.state.is_final())
                    && job.iter().any(|run| !run.auxiliary && counts(run))
                {
                    for run in job
                        .iter()
                        .filter(|run| run.state != ManagedState::Succeeded || run.auxiliary)
                    {
                        failed
                            .entry((run.launch, run.site_key()))
                            .or_default()
                            .insert((run.job, run.task), run.attempt);
                    }
                }
            }
        }
        Ok(failed)
    }

    /// Returns the jobs that are now to be submitted.
    async fn retry_on(
        &self,
        site: &Site,
        failed: &Failed,
        values: &NewValues,
        revisions: &Revisions,
        caller: &Caller,
    ) -> Result<Vec<u32>> {
        let (store, key) = (&self.services.store, &revisions.site);
        let launch = &revisions.added_to(store.launch(revisions.launch)?);
        let here = RunFilter::launch(launch).on(key);
        let dir = launch.dir(launch.target(&key.name));
        let (submitted, moved) = read_submissions(site, &dir, caller).await?;
        // Another retry on this computer may have come first.
        let is_due = |run: &RunRecord| {
            run.state.is_final() && failed.get(&(run.job, run.task)) == Some(&run.attempt)
        };
        // So may one on another computer, and then that attempt is followed instead.
        let (mut wanted, mut followed) = (Vec::new(), Vec::new());
        for run in store.each_run(&here)?.filter(|run| run.as_ref().map_or(true, is_due)) {
            let mut run = run?;
            if run.is_foreign && moved.contains(&run_name(run.key())) {
                let words = format!(
                    "another computer has moved job {} from {} to another site",
                    run.job, key.name
                );
                let hint =
                    "`tow status --refresh` finds it there, if that site is in ~/.slurm/config";
                return Err(Error::new(words).hint(hint));
            } else if run.follow_later_attempt(&submitted) {
                followed.push(run.job);
            } else {
                wanted.push((run.member(), run.task, run.attempt + 1));
            }
        }
        if !followed.is_empty() {
            caller.warn(format!(
                "another computer has retried {} already; that attempt is followed",
                name_jobs(followed.into_iter())
            ));
        }
        let claimed = self.claim_attempts(site, launch, &wanted, &self.token, caller).await?;
        let renewed = |mut run: RunRecord| {
            if let Some(attempt) = claimed.get(&(run.member(), run.task)) {
                run.renew();
                run.attempt = *attempt;
                // One that has begun stays with its workdir.
                if !run.has_begun {
                    run.tried_earlier = run.tried.len();
                }
                values.apply(&mut run);
                revisions.apply(&mut run, launch);
            } else if is_due(&run) {
                run.follow_later_attempt(&submitted);
            }
            run
        };

        let (mut again, mut succeeded, mut changes) =
            (String::new(), String::new(), BTreeMap::new());
        for run in store.each_run(&here)? {
            let run = run?;
            if claimed.contains_key(&(run.member(), run.task)) {
                again += &format!(" {}.{}", run.member(), run.task);
                changes.insert(run.member(), values.changes(&run));
            } else if run.tasks > 1 && run.state == ManagedState::Succeeded {
                succeeded += &format!(" {}", run_name(run.key()));
            }
        }
        let jobs = changes.keys().map(|member| launch.id + member).collect();
        if !again.is_empty() {
            let mut more = format!(
                "{}forget_states{again} && restore_successes{succeeded} || exit\n",
                include_str!("retry.sh")
            );
            for (name, text) in values.member_files(launch.jobs, store.each_run(&here)?)? {
                more += &format!("[[ -e {name} ]] || {}", put(&name, &text));
            }
            more +=
                &format!("printf %s {} >>members.sh || exit\n", quote(&values.additions(changes)));
            more.extend(
                (0..launch.stages.len())
                    .filter(|_| !values.secrets.is_empty())
                    .map(|task| put_secrets(task, &values.secrets)),
            );
            self.write_launch_dir(
                site,
                launch,
                store.each_run(&here)?.map(|run| run.map(renewed)),
                &more,
                caller,
            )
            .await?;
            store.save_launch(&revisions.added_to(store.launch(launch.id)?))?;
        }
        for page in store.pages(&here)? {
            self.save(store.runs(&page)?.into_iter().filter(is_due).map(renewed), true)?;
        }
        Ok(jobs)
    }
}
