//! Where a job runs, and how it is entered.

use std::sync::Arc;

use super::Inside;
use crate::api::Which;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::shell::{assign, quote};
use crate::model::slurm::details::JobDetails;
use crate::model::state::ManagedState;
use crate::script::change_directory;
use crate::script::protocol::ranks::{self, Workers};
use crate::site::Site;
use crate::site::relay::Place;
use crate::store::forwards::JobKey;
use crate::store::{RunRecord, SiteKey};
use crate::work::slurm_jobs::{Named, explanation};

/// One node of a job.
#[derive(Clone)]
pub struct Destination {
    pub job: JobKey,
    /// `None` is the task that runs at the time.
    pub task: Option<u32>,
    pub node: u32,
    /// The node itself will do, without the job's container and variables.
    pub host: bool,
}

/// Whether a job can be entered now.
pub enum Standing {
    Running(Box<Way>),
    /// Holds the reason, in words.
    Waiting(String),
    /// Holds the name of its final state.
    Ended(String),
}

/// What it takes to start a session or open a port on one node of a running job.
#[derive(Clone)]
pub struct Way {
    pub site: Arc<Site>,
    pub job: JobDetails,
    pub place: Place,
    pub entrance: Entrance,
}

#[derive(Clone)]
pub enum Entrance {
    /// Through the node's worker, with the variables of that rank. `pid` is the node's first rank's.
    /// For a pool's member, the shell text `member_setup` then sets its own variables and directory.
    Worker { rank: u32, pid: Option<u32>, member_setup: String },
    /// A relay starts it beside the job, in this directory, and after the shell text `variables`.
    Host { dir: String, variables: String },
}

impl Inside {
    /// Checks a request's words, and gives the job and the task's number.
    pub(super) async fn identify(
        &self,
        job: Option<Which>,
        slurm_job: Option<&str>,
        task: Option<&str>,
        caller: &Caller,
    ) -> Result<(JobKey, Option<u32>)> {
        if job.is_some() == slurm_job.is_some() {
            return Err(Error::usage("it is not clear which job is meant")
                .hint("give either `job` or `slurm_job`"));
        }
        if let Some(which) = job {
            let run = self.managed.one_job(which, task, caller).await?;
            let token = self.services.store.launch(run.launch)?.token;
            let task = task.filter(|_| run.tasks > 1).map(|_| run.task);
            return Ok((JobKey::Managed { id: run.job, token }, task));
        } else if task.is_some() {
            return Err(Error::usage("only a managed job has tasks")
                .hint("name an array's member as SITE:12_3, and a node with --node"));
        }
        let named = self.services.slurm_job_as_such(slurm_job.unwrap_or_default(), caller).await?;
        named.one()?;
        let (site, sites_file) = (named.site.name.clone(), named.site.pool.access.file.clone());
        Ok((JobKey::Slurm { site, sites_file, id: named.id }, None))
    }

    pub(super) async fn find_way(&self, to: &Destination, caller: &Caller) -> Result<Standing> {
        match &to.job {
            JobKey::Managed { id, .. } => {
                let run = self.managed.current_run(*id, to.task, caller).await?;
                match self.managed.worker_of(&run)? {
                    Some(worker) => self.way_into_member(&run, &worker, to, caller).await,
                    None => self.way_into_run(&run, to, caller).await,
                }
            }
            JobKey::Slurm { site, sites_file, id } => {
                let key = SiteKey { name: site.clone(), file: sites_file.clone() };
                let site = self.managed.reach(&key, caller).await?;
                way_into_slurm_job(Named::ask(site, id.clone(), caller).await?, to, caller).await
            }
        }
    }

    /// A pool's member is entered through the worker that runs it, with the member's variables and directory.
    async fn way_into_member(
        &self,
        member: &RunRecord,
        worker: &RunRecord,
        to: &Destination,
        caller: &Caller,
    ) -> Result<Standing> {
        let mut standing = self.way_into_run(worker, to, caller).await?;
        let launch = self.services.store.launch(member.launch)?;
        match &mut standing {
            Standing::Running(way) => match &mut way.entrance {
                Entrance::Host { dir, .. } => dir.clone_from(&member.workdir),
                Entrance::Worker { member_setup, .. } => {
                    let own =
                        member.parameters.iter().filter(|(name, _)| !launch.secrets.contains(name));
                    let stage = &launch.target(&member.site).stages[0].task;
                    *member_setup =
                        stage.join_member(&member.launch_dir, (launch.first, member.member()), own)
                            + &change_directory(&member.workdir);
                }
            },
            // The member will run again.
            Standing::Ended(_) => standing = Standing::Waiting("its worker has ended".into()),
            Standing::Waiting(_) => {}
        }
        Ok(standing)
    }

    async fn way_into_run(
        &self,
        run: &RunRecord,
        to: &Destination,
        caller: &Caller,
    ) -> Result<Standing> {
        let why = run.explanation().unwrap_or(format!("it is {}", run.state.in_words()));
        let waits = Standing::Waiting(why);
        let id = match run.slurm_id() {
            _ if run.state.is_final() => return Ok(Standing::Ended(run.state.to_string())),
            Some(id) if run.has_begun => id,
            _ => return Ok(waits),
        };
        let site = self.managed.reach(&run.site_key(), caller).await?;
        let named = match Named::ask(site, id.try_into()?, caller).await {
            // The site's watcher will find out how it ended.
            Err(error) if error.kind == Kind::NoSuchJob => return Ok(waits),
            named => named?,
        };
        let job = named.one()?;
        if job.status() != ManagedState::Running {
            return Ok(waits);
        }
        let Some((entrance, scratch)) = self.entrance(&named.site, run, job, to, caller).await?
        else {
            return Ok(waits);
        };
        let mut place = place_in(&named.site, job, to, caller).await?;
        if let Some(scratch) = scratch {
            place.session_dir = format!("{scratch}/{}/door", job.nodes()[to.node as usize]);
        }
        Ok(Standing::Running(Way { job: job.clone(), site: named.site, place, entrance }.into()))
    }

    /// Decides how a managed run that has its nodes is entered. An entrance through a worker comes
    /// with the job's scratch directory. `None` while the workers are starting.
    async fn entrance(
        &self,
        site: &Site,
        run: &RunRecord,
        job: &JobDetails,
        to: &Destination,
        caller: &Caller,
    ) -> Result<Option<(Entrance, Option<String>)>> {
        let dir = if run.is_script { &job.workdir } else { &run.workdir };
        let on_host = |variables| Some((Entrance::Host { dir: dir.clone(), variables }, None));
        if to.host {
            return Ok(on_host(String::new()));
        } else if run.is_script {
            let launch = self.services.store.launch(run.launch)?;
            let variables = launch.target(&run.site).stage(run).task.script_variables();
            let member =
                format!("{}TOW_MEMBER={}\n", assign("TOW_LAUNCH", &run.launch_dir), run.member());
            return Ok(on_host(member + &variables));
        }
        // This host's cache may hide the file's newest lines.
        let file = format!("{}/ranks", run.logs());
        let script =
            format!("stat --cached=never {0} &>/dev/null; read_optional {0}", quote(&file));
        let lines = site.run(caller, &script).await?.or(|| site.unreadable(&file))?.text("");
        Ok(match ranks::workers(&lines, &job.id, job.restarts) {
            Workers::Up(scratch) => {
                let ranks = self.services.store.launch(run.launch)?.stages[run.task as usize]
                    .points
                    .len() as u32;
                // Only with `per_host` do a job's ranks have variables of their own.
                let rank = to.node.saturating_mul(ranks / job.node_count.max(1));
                let pid = ranks::pid(&lines, rank.max(to.node));
                Some((
                    Entrance::Worker { rank, pid, member_setup: String::new() },
                    Some(scratch.into()),
                ))
            }
            Workers::Unannounced if run.state == ManagedState::Running => {
                caller.warn(format!(
                    "an older tow submitted job {}, so this is its node and workdir, without its container or variables",
                    run.job
                ));
                on_host(String::new())
            }
            Workers::Unannounced | Workers::NotYet => None,
        })
    }
}

/// A job that Towline did not submit has no workers, so it is entered on the node itself.
async fn way_into_slurm_job(named: Named, to: &Destination, caller: &Caller) -> Result<Standing> {
    let job = named.one()?;
    Ok(match job.status() {
        ManagedState::Running => {
            let place = place_in(&named.site, job, to, caller).await?;
            let entrance = Entrance::Host { dir: job.workdir.clone(), variables: String::new() };
            Standing::Running(Way { job: job.clone(), site: named.site, place, entrance }.into())
        }
        state if state.is_final() => Standing::Ended(job.state.clone()),
        _ => Standing::Waiting(explanation(job).unwrap_or(job.state.to_lowercase())),
    })
}

/// A step on that node of a running job.
async fn place_in(
    site: &Site,
    job: &JobDetails,
    to: &Destination,
    caller: &Caller,
) -> Result<Place> {
    let nodes = job.nodes();
    let node = nodes.get(to.node as usize).ok_or_else(|| no_such_node(to, nodes.len() as u32))?;
    Ok(Place { step: site.step_in(caller, job, node).await?, session_dir: String::new() })
}

pub fn no_such_node(to: &Destination, count: u32) -> Error {
    Error::usage(format!("job {} has no node {}", to.job, to.node))
        .hint(format!("its nodes are 0 to {}", count.saturating_sub(1)))
}

pub fn has_ended(job: &JobKey, state: &str) -> Error {
    Error::new(format!("job {job} has ended: {state}"))
        .kind(Kind::NotUp)
        .hint(format!("only a running job can be entered; `tow jobs logs {job}` shows its output"))
}
