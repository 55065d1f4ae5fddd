//! Local ports that lead to jobs.
//!
//! A forward listens for as long as its job has not ended. That of a managed job which can be retried stays on
//! record, so that it comes back with the job.

use std::collections::HashSet;
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::Inside;
use super::route::Route;
use super::way::{Destination, Standing, has_ended, no_such_node};
use crate::api::{JobForwardView, JobsForward};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::loopback::Loopback;
use crate::base::{locked, timing};
use crate::model::filter::RunFilter;
use crate::model::settings::Transport;
use crate::model::state::{ManagedState, PortForward};
use crate::store::forwards::{self, JobForward, JobKey};
use crate::store::{RunRecord, SiteKey};
use crate::work::slurm_jobs::Named;

pub struct Entry {
    forward: JobForward,
    /// `None` while its job has ended.
    listening: Option<AbortOnDropHandle<()>>,
}

impl Destination {
    /// Whether the forward leads to this node's port `remote`, and from `local` if that is given.
    fn has(&self, forward: &JobForward, local: Option<u16>, remote: u16) -> bool {
        let PortForward { local: own, .. } = forward.port;
        let port = PortForward { local: local.unwrap_or(own), remote, node: self.node };
        (&forward.job, forward.port) == (&self.job, port)
    }
}

impl Inside {
    pub async fn forward(
        self: &Arc<Self>,
        request: JobsForward,
        caller: &Caller,
    ) -> Result<Vec<JobForwardView>> {
        let JobsForward { job, slurm_job, task, node, ports, remove } = request;
        if ports.is_empty() && (remove || node > 0 || task.is_some()) {
            return Err(
                Error::usage("no port is named").hint("give it after the job, as in `7 8888`")
            );
        }
        self.forget_ended_slurm_jobs().await;
        if job.is_none() && slurm_job.is_none() && ports.is_empty() {
            return self.list(None);
        }
        let (job, task) = self.identify(job, slurm_job.as_deref(), task.as_deref(), caller).await?;
        let to = Destination { job, task, node, host: true };
        if !remove && !ports.is_empty() {
            self.check_destination(&to, caller).await?;
        }
        for (local, remote) in ports {
            let (local, remote) = (local.map(u16::from), remote.get());
            if !remove {
                self.add(&to, local, remote, caller)?;
            } else if !self.remove(|own| {
                to.has(own, local, remote) && (to.task.is_none() || own.task == to.task)
            })? {
                caller.warn(format!("port {remote} was not forwarded"));
            }
        }
        self.list(Some(&to.job))
    }

    async fn check_destination(&self, to: &Destination, caller: &Caller) -> Result<()> {
        if let Standing::Ended(state) = self.find_way(to, caller).await? {
            return Err(has_ended(&to.job, &state));
        }
        // A queued job's nodes are not in Slurm's answer yet.
        let mut most = None;
        for run in self.runs_of(&to.job, to.task)? {
            let launch = self.services.store.launch(run.launch)?;
            let stage = launch.target(&run.site).stages.get(run.task as usize);
            most = most.max(stage.map(|stage| stage.placement.nodes));
        }
        most.filter(|most| to.node >= *most).map_or(Ok(()), |most| Err(no_such_node(to, most)))
    }

    /// Forwards the `ports` of a launch that was just made. A failure is only a warning.
    pub fn forward_task_ports(self: &Arc<Self>, job_ids: &[u32], caller: &Caller) {
        let Some(Ok(launch)) = job_ids.first().map(|id| self.services.store.launch(*id)) else {
            return;
        };
        let mut seen = HashSet::new();
        for (stage, index) in launch.stages.iter().zip(0..) {
            // A pipeline's port leads to whichever task is running.
            let task = (!launch.in_series).then_some(index);
            for port in stage.ports.iter().filter(|port| seen.insert((task, **port))) {
                if launch.jobs > 1 {
                    return caller.warn(format!(
                        "a sweep's ports are not forwarded by themselves; `tow jobs forward {} {port}` does that for one job",
                        launch.id
                    ));
                }
                let job = JobKey::Managed { id: launch.id, token: launch.token.clone() };
                let to = Destination { job, task, node: 0, host: true };
                caller.warn_all(
                    self.add(&to, None, *port, caller).err().map(|error| error.summary()),
                );
            }
        }
    }

    /// With no `local`, it takes the same number if that is free.
    fn add(
        self: &Arc<Self>,
        to: &Destination,
        local: Option<u16>,
        remote: u16,
        caller: &Caller,
    ) -> Result<()> {
        self.follow_managed_jobs()?;
        let site = match &to.job {
            JobKey::Slurm { site, sites_file, .. } => {
                SiteKey { name: site.clone(), file: sites_file.clone() }
            }
            job => match self.runs_of(job, to.task)?.iter().find(|run| !run.state.is_final()) {
                Some(run) => self.services.store.launch(run.launch)?.target(&run.site).key(),
                None => return Err(Error::new(format!("job {job} has ended"))),
            },
        };
        // Where the node may be this computer, the job needs that number for itself.
        let site = self.services.sites.get(caller, &site.file, &site.name)?;
        let is_here = site.is_sandbox || site.pool.access.transport == Transport::Local;
        let mut entries = locked(&self.forwards);
        let is_known =
            |own: &Entry| own.forward.task == to.task && to.has(&own.forward, local, remote);
        let index = match entries.iter().position(is_known) {
            Some(index) => index,
            None => {
                let wanted = local.unwrap_or(if is_here { 0 } else { remote });
                let port = PortForward { local: wanted, remote, node: to.node };
                let forward = JobForward { job: to.job.clone(), task: to.task, port };
                let mut entry = Entry { forward, listening: None };
                self.listen(&mut entry, local.is_none())?;
                entries.push(entry);
                self.store(&entries)?;
                entries.len() - 1
            }
        };
        let local = entries[index].forward.port.local;
        caller.warn_all(Loopback::warning());
        caller.note(format!("http://localhost:{local} leads to port {remote} of job {}.", to.job));
        Ok(())
    }

    /// With `any_port`, it takes another local port if its own is in use.
    fn listen(self: &Arc<Self>, entry: &mut Entry, any_port: bool) -> Result<()> {
        let listener = match Loopback::bind(entry.forward.port.local) {
            Err(_) if any_port => Loopback::bind(0)?,
            bound => bound?,
        };
        entry.forward.port.local = listener.port;
        let route = Arc::new(Route::new(self.clone(), &entry.forward));
        entry.listening = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                tokio::spawn(route.clone().carry(listener.next().await.0));
            }
        })));
        Ok(())
    }

    /// Returns whether any forward was removed.
    fn remove(&self, is_meant: impl Fn(&JobForward) -> bool) -> Result<bool> {
        let mut entries = locked(&self.forwards);
        let count = entries.len();
        entries.retain(|own| !is_meant(&own.forward));
        if entries.len() == count { Ok(false) } else { self.store(&entries).map(|()| true) }
    }

    fn list(self: &Arc<Self>, job: Option<&JobKey>) -> Result<Vec<JobForwardView>> {
        self.follow_managed_jobs()?;
        let view = |Entry { forward: JobForward { job, task, port }, .. }: &Entry| JobForwardView {
            job: job.to_string(),
            task_id: *task,
            node: port.node,
            local: port.local,
            remote: port.remote,
        };
        let is_shown =
            |own: &&Entry| own.listening.is_some() && job.is_none_or(|job| *job == own.forward.job);
        Ok(locked(&self.forwards).iter().filter(is_shown).map(view).collect())
    }

    fn store(&self, entries: &[Entry]) -> Result<()> {
        let all: Vec<_> = entries.iter().map(|own| &own.forward).collect();
        forwards::write(&self.services.paths, &all)
    }

    /// Empty for a job that is not managed.
    fn runs_of(&self, job: &JobKey, task: Option<u32>) -> Result<Vec<RunRecord>> {
        let JobKey::Managed { id, token } = job else { return Ok(Vec::new()) };
        let mut runs = self.services.store.runs(&RunFilter::job(*id))?;
        runs.retain(|run| {
            run.launch_dir.ends_with(token) && task.is_none_or(|task| task == run.task)
        });
        Ok(runs)
    }

    /// Opens, closes and forgets forwards by what the database says of their jobs.
    fn follow_managed_jobs(self: &Arc<Self>) -> Result<()> {
        let (mut entries, mut done) = (locked(&self.forwards), Vec::new());
        let stored = Vec::from_iter(entries.iter().map(|own| own.forward.clone()));
        for entry in entries.iter_mut() {
            let runs = self.runs_of(&entry.forward.job, entry.forward.task)?;
            let is_managed = matches!(entry.forward.job, JobKey::Managed { .. });
            if is_managed && runs.iter().all(|run| run.state.is_final()) {
                entry.listening = None;
                let is_for_good = runs.iter().all(|run| run.state == ManagedState::Succeeded);
                done.extend(is_for_good.then(|| entry.forward.clone()));
            } else if entry.listening.is_none() {
                self.listen(entry, true)?;
            }
        }
        entries.retain(|own| !done.contains(&own.forward));
        let is_same = entries.iter().map(|own| &own.forward).eq(&stored);
        if is_same { Ok(()) } else { self.store(&entries) }
    }

    /// A site that does not answer ends nothing.
    async fn forget_ended_slurm_jobs(&self) {
        let mut jobs: Vec<_> =
            locked(&self.forwards).iter().map(|own| own.forward.job.clone()).collect();
        jobs.dedup();
        let caller = &self.managed.background();
        let check = async |job: &JobKey| {
            let JobKey::Slurm { site, sites_file, id } = job else { return Ok(false) };
            let site = self.services.sites.get(caller, sites_file, site)?;
            let has_ended = match Named::ask(site, id.clone(), caller).await {
                Err(error) if error.kind == Kind::NoSuchJob => true,
                named => named?.members.iter().all(|own| own.status().is_final()),
            };
            self.remove(|own| has_ended && own.job == *job)
        };
        let checks = futures_util::future::join_all(jobs.iter().map(check));
        let _ = tokio::time::timeout(timing::LISTING, checks).await;
    }

    pub(super) fn resume_forwards(self: &Arc<Self>) {
        let complain = |error: Error| tracing::warn!("forwards: {}", error.summary());
        let stored = forwards::read(&self.services.paths).map_err(complain).unwrap_or_default();
        *locked(&self.forwards) =
            stored.into_iter().map(|forward| Entry { forward, listening: None }).collect();
        self.follow_managed_jobs().unwrap_or_else(complain);
        let (following, checking) = (self.clone(), self.clone());
        tokio::spawn(async move {
            loop {
                following.managed.saved.notified().await;
                following.follow_managed_jobs().unwrap_or_else(complain);
                tokio::time::sleep(timing::NOTICEABLE / 4).await;
            }
        });
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(timing::FORWARD_CHECK).await;
                checking.forget_ended_slurm_jobs().await;
            }
        });
    }
}
