//! `jobs retry`: runs failed jobs again, under their ids and with their workdirs.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cancel::named;
use super::files::put_secrets;
use super::{Managed, Member};
use crate::caller::Caller;
use crate::error::Result;
use crate::render;
use crate::shell::export;
use crate::store::{LaunchRecord, ManagedState, Reason, RunFilter, RunRecord};
use crate::task::{Assignment, Variables};

#[derive(Serialize, Deserialize)]
pub struct RetryJobs {
    pub filter: RunFilter,
    pub with_cancelled: bool,
    /// For the secrets, which are not kept: all jobs' own, and each env file's.
    pub variables: Vec<Assignment>,
    pub files: Vec<Member>,
    pub yes: bool,
}

impl Managed {
    pub async fn retry(self: &Arc<Self>, request: RetryJobs, caller: &Caller) -> Result<()> {
        self.freshen(&request.filter, Duration::ZERO, caller).await?;
        let mut runs = Vec::new();
        for job in self.chosen(&request.filter)?.chunk_by(|one, next| one.job == next.job) {
            let counts = |run: &RunRecord| {
                run.state.is_failed()
                    || (request.with_cancelled && run.reason == Some(Reason::Cancelled))
            };
            if job.iter().all(|run| run.state.is_final())
                && job.iter().any(|run| !run.auxiliary && counts(run))
            {
                runs.extend(
                    job.iter()
                        .filter(|run| run.state != ManagedState::Succeeded || run.auxiliary)
                        .cloned(),
                );
            }
        }
        if runs.is_empty() {
            caller.note("There is nothing to retry: no such job has failed. --cancelled takes cancelled ones too.");
            return Ok(());
        }
        let mut launches = Vec::new();
        for own in runs.chunk_by(|one, next| one.launch == next.launch) {
            let launch = self.services.store.launch(own[0].launch)?;
            let secrets = secrets(
                &launch,
                &self.services.store.runs(&RunFilter::launch(&launch))?,
                &request,
            )?;
            launches.push((launch, secrets, own.to_vec()));
        }
        caller.confirm(request.yes, format!("Run {} again?", named(&runs))).await?;
        for (launch, secrets, mut own) in launches {
            own.sort_by(|one, other| one.site.cmp(&other.site));
            for runs in own.chunk_by_mut(|one, next| one.site == next.site) {
                let (post, site) =
                    (self.post(&runs[0].site), self.site_of(&runs[0], caller).await?);
                let _turn = post.turn.lock().await;
                let mut all = self.services.store.runs(&RunFilter {
                    site: Some(site.name.clone()),
                    ..RunFilter::launch(&launch)
                })?;
                // Another retry may have come first.
                all.retain(|stored| !runs.contains(stored));
                let fresh: Vec<_> = runs
                    .iter_mut()
                    .filter(|run| {
                        all.iter().all(|other| (other.job, other.task) != (run.job, run.task))
                    })
                    .collect();
                let (kept, mut more) = (all.len(), String::new());
                for run in fresh {
                    more += &format!("rm -f states/{}.{}.*\n", run.member(), run.task);
                    run.renew();
                    run.attempt += 1;
                    all.push(run.clone());
                }
                more.extend(
                    (0..launch.stages.len())
                        .filter(|_| !secrets.is_empty())
                        .map(|task| put_secrets(task, &secrets)),
                );
                self.furnish(&site, &launch, &all, &more, caller).await?;
                self.save(&all[kept..], true)?;
            }
            self.submit_now(&launch, caller).await?;
        }
        caller.note(format!("Submitted {} again.", named(&runs)));
        Ok(())
    }
}

/// The launch's file of secrets, if every job has all its own.
fn secrets(launch: &LaunchRecord, runs: &[RunRecord], request: &RetryJobs) -> Result<String> {
    let wanted = |all: &[Assignment]| -> Vec<Assignment> {
        all.iter()
            .filter(|own| launch.secrets.contains(&own.name))
            .map(|own| Assignment { secret: true, ..own.clone() })
            .collect()
    };
    let (common, mut members) = (wanted(&request.variables), Vec::new());
    for run in runs.iter().filter(|run| run.task == 0) {
        let is_own = |member: &&Member| {
            member.file.as_ref().is_some_and(|file| {
                run.label == *file || run.label.starts_with(&format!("{file} "))
            })
        };
        let own = request
            .files
            .iter()
            .find(is_own)
            .map(|member| wanted(&member.variables))
            .unwrap_or_default();
        let mut given = Variables::default();
        let others_only = |name: &&String| {
            !run.parameters.iter().any(|(own, _)| own == *name)
                && runs.iter().any(|other| other.parameters.iter().any(|(own, _)| own == *name))
        };
        launch
            .secrets
            .iter()
            .filter(|name| !others_only(name))
            .for_each(|name| given.require(name));
        common.iter().chain(&own).try_for_each(|variable| given.assign(variable))?;
        given.require_all()?;
        members.push(own);
    }
    let shared: String = common.iter().map(|own| export(&own.name, &own.value)).collect();
    Ok(shared + &render::member_variables(members.iter().map(Vec::as_slice), true))
}
