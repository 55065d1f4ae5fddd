//! The user's Slurm jobs that Towline did not submit. Nothing is stored of them: each command asks Slurm.

mod logs;
mod owner;

use std::sync::Arc;

use futures_util::future::join_all;

pub use self::owner::{Owner, Owners};
use crate::api::{self, SlurmCancel, SlurmJobView, SlurmListing, SlurmQueue};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::{text, timing};
use crate::model::slurm::details::{JobDetails, JobId};
use crate::model::slurm::reason;
use crate::site::cluster::{Cluster, Control};
use crate::site::{Listed, Site, read_settings, within};
use crate::work::services::Services;

/// What `SITE:SLURM_ID` stands for.
pub struct Named {
    pub site: Arc<Site>,
    pub id: JobId,
    /// The job, or each member of its array.
    pub members: Vec<JobDetails>,
}

impl std::fmt::Display for Named {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.site.name, self.id)
    }
}

impl Named {
    pub async fn ask(site: Arc<Site>, id: JobId, caller: &Caller) -> Result<Self> {
        Ok(Self { members: site.job_details(caller, &id).await?, site, id })
    }

    /// The job, unless it is an array. A heterogeneous job goes by its first part, which runs the batch script.
    pub fn one(&self) -> Result<&JobDetails> {
        if let Some(first) = self.members.iter().find(|job| job.id.ends_with("+0")) {
            return Ok(first);
        }
        let example = self.members.iter().min_by_key(|job| job.state != "RUNNING");
        match (&self.members[..], example) {
            ([job], _) => Ok(job),
            (all, example) => {
                Err(Error::usage(format!("{self} is {} jobs", all.len())).hint(format!(
                    "name one, such as {}:{}",
                    self.site.name,
                    example.map_or("", |job| &job.id)
                )))
            }
        }
    }

    pub fn views(&self) -> Vec<SlurmJobView> {
        self.members.iter().map(|job| view(&self.site, job)).collect()
    }
}

impl Services {
    pub fn site_named(&self, name: &str, caller: &Caller) -> Result<Arc<Site>> {
        let settings = read_settings(&self.paths, caller)?;
        self.sites.list(caller, &settings, &[name])?.remove(0).site
    }

    pub async fn slurm_job(&self, word: &str, caller: &Caller) -> Result<Named> {
        let (site, id) = api::slurm_job(word)?;
        Named::ask(self.site_named(site, caller)?, id, caller).await
    }

    /// The same, with a notice if Towline's own commands know the job better.
    pub async fn slurm_job_as_such(&self, word: &str, caller: &Caller) -> Result<Named> {
        let named = self.slurm_job(word, caller).await?;
        let owner = Owners::on(&named.site, &self.store)?.of(&named.members[0]);
        caller.warn_all(owner.map(|owner| {
            format!("{named} belongs to {owner}, but by this name it is a plain Slurm job")
        }));
        Ok(named)
    }

    pub async fn slurm_queue(&self, request: SlurmQueue, caller: &Caller) -> Result<SlurmListing> {
        let mut listing = SlurmListing { slurm_jobs: Vec::new(), unanswered: Vec::new() };
        let only: Vec<_> = request.sites.iter().map(String::as_str).collect();
        let sites = match self.sites.list(caller, &read_settings(&self.paths, caller)?, &only) {
            Err(error) if error.kind == Kind::NoSite && only.is_empty() => return Ok(listing),
            listed => listed?,
        };
        let ask = async |listed: &Listed| {
            let site = listed.site.clone()?;
            site.pool.connect(caller).await?;
            let jobs = within(timing::SURVEY, site.live_jobs(caller)).await?;
            Ok::<_, Error>((site, jobs))
        };
        let answers = caller.unless_gone(async { Ok(join_all(sites.iter().map(ask)).await) });
        for (listed, answer) in sites.iter().zip(answers.await?) {
            let (site, jobs) = match answer {
                Ok(answer) => answer,
                Err(error) => {
                    caller.warn(format!(
                        "{}'s jobs are not shown: {}",
                        listed.name,
                        error.summary()
                    ));
                    listing.unanswered.push(listed.name.clone());
                    continue;
                }
            };
            let (owners, mut unknown) = (Owners::on(&site, &self.store)?, Vec::new());
            for job in &jobs {
                match owners.of(job) {
                    None => listing.slurm_jobs.push(view(&site, job)),
                    Some(Owner::AnotherComputer) => unknown.push(&job.id),
                    Some(_) => {}
                }
            }
            if let Some(first) = unknown.first() {
                caller.note(format!(
                    "{} also has work that Towline launched from another computer (Slurm job {}); `tow status -r` finds it, unless it is still racing.",
                    site.name, text::and_more(first, unknown.len())
                ));
            }
        }
        listing.slurm_jobs.sort_by_key(|job| std::cmp::Reverse(job.submitted_at));
        Ok(listing)
    }

    pub async fn slurm_cancel(&self, request: SlurmCancel, caller: &Caller) -> Result<()> {
        if request.jobs.is_empty() {
            return Err(Error::usage("no job is named").hint("give each as SITE:SLURM_ID"));
        }
        let (mut live, mut descriptions) = (Vec::new(), Vec::new());
        for word in &request.jobs {
            let named = self.slurm_job_as_such(word, caller).await?;
            let going: Vec<_> =
                named.members.iter().filter(|job| !job.status().is_final()).collect();
            let about = match going[..] {
                [] => {
                    caller.note(format!("There is nothing to cancel: {named} has ended."));
                    continue;
                }
                [job] => job.state.clone(),
                _ => text::count(going.len(), "job"),
            };
            descriptions
                .push(format!("{named} ({}, {about})", text::printable_line(&going[0].name)));
            live.push(named);
        }
        if live.is_empty() {
            return Ok(());
        }
        caller.confirm(format!("Cancel {}?", text::list(descriptions))).await?;
        for named in live {
            named.site.cluster(caller).control(Control::Cancel, &[named.id.for_scancel()]).await?;
            caller.note(format!("Cancelled {named}."));
        }
        Ok(())
    }
}

/// Why it waits, in words.
pub fn explanation(job: &JobDetails) -> Option<String> {
    match job.state.as_str() {
        "PENDING" => Some(reason::waiting(&job.reason)),
        "CONFIGURING" => Some(reason::waiting(&job.state)),
        _ => None,
    }
}

fn view(site: &Site, job: &JobDetails) -> SlurmJobView {
    SlurmJobView {
        id: format!("{}:{}", site.name, job.id),
        slurm_job_id: job.id.clone(),
        job_name: job.name.clone(),
        region: site.name.clone(),
        zone: job.partition.clone(),
        status: job.status(),
        slurm_state: job.state.clone(),
        details: explanation(job),
        nodes: job.node_count,
        node_names: job.nodes(),
        gpus: job.gpus,
        submitted_at: job.submitted_at,
        start_at: job.started_at,
        end_at: job.ends_at.filter(|_| job.status().is_final()),
        workdir: job.workdir.clone(),
    }
}
