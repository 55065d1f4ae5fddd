//! Answers the commands that only look.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Daemon;
use crate::api;
use crate::api::Report;
use crate::api::views::{
    AllocationStatus, AllocationView, DaemonView, JobMetadata, JobView, RankView,
};
use crate::base::caller::{Caller, Event};
use crate::base::error::{Error, Result};
use crate::base::timing;
use crate::model::state::JobState;
use crate::site::read_settings;
use crate::ssh::hosts::Hosts;
use crate::store::{AllocationRecord, JobRecord, Phase, SCHEMA_VERSION};
use crate::work::allocation::{Allocation, State};
use crate::work::check;

impl Daemon {
    pub async fn check(&self, request: api::Check, caller: &Caller) -> Result<Vec<Report>> {
        let services = self.services();
        let settings = read_settings(&services.paths, caller)?;
        let only: Vec<&str> = request.sites.iter().map(String::as_str).collect();
        let sites = services.sites.list(caller, &settings, &only)?;
        let checks = sites.iter().map(async |listed| {
            let report = check::check(listed, &request, &settings, &services.paths, caller).await;
            caller.send(Event::Report(serde_json::json!(report)));
            report
        });
        let reports = join_all(checks).await;
        // What was refused a login waits for one to be made for it.
        join_all(self.allocations.all().iter().map(|allocation| allocation.retry())).await;
        self.managed.retry_sites();
        Ok(reports)
    }

    pub async fn status(
        &self,
        request: api::Status,
        caller: &Caller,
    ) -> Result<Vec<AllocationView>> {
        if request.refresh {
            caller
                .unless_gone(crate::work::discover::discover(
                    &self.allocations,
                    &self.managed,
                    caller,
                ))
                .await?;
        }
        let mut chosen = self.allocations.all();
        let matches = |pattern: &str, allocation: &Allocation| {
            wildmatch::WildMatch::new(pattern).matches(&allocation.name)
        };
        for name in request
            .names
            .iter()
            .filter(|name| !chosen.iter().any(|allocation| matches(name, allocation)))
        {
            caller.warn(format!("there is no allocation named `{name}`"));
        }
        chosen.retain(|allocation| {
            request.names.is_empty() || request.names.iter().any(|name| matches(name, allocation))
        });
        let doubts = freshen(&chosen, request.refresh, caller).await;
        for record in self.services().store.idled_since(timing::now() - timing::RECENT)? {
            let shown = request.names.is_empty()
                && chosen.iter().all(|own| own.name != record.name || own.record().is_done());
            if let (Phase::Ended { why, .. }, true) = (record.phase, shown) {
                caller.note(format!("{} was released: {why}.", record.name));
            }
        }
        let hosts = Hosts { paths: &self.services().paths, origin: &caller.origin };
        let views = chosen
            .iter()
            .zip(doubts)
            .filter(|(allocation, _)| !allocation.state().record.is_done());
        Ok(views
            .rev()
            .map(|(allocation, doubt)| {
                allocation_view(&allocation.state(), doubt, hosts.shortest(&allocation.name))
            })
            .collect())
    }

    /// One whose name was used again is left out, since its logs are asked for by name.
    pub fn released(&self, request: api::Released) -> Result<Vec<api::ReleasedView>> {
        let (store, mut views) = (&self.services().store, Vec::new());
        for record in store.idled_since(timing::now() - timing::RECENT)? {
            let is_latest =
                store.latest_allocation(&record.name)?.is_some_and(|own| own.id == record.id);
            if let (Phase::Ended { why, .. }, Some(released_at), true) =
                (&record.phase, record.idled_at, is_latest)
            {
                let newest = store.jobs(&record.id)?.into_iter().rev().take(request.limit);
                let jobs = newest.map(|job| job_view(&job, &record)).collect();
                let (name, why) = (record.name.clone(), why.clone());
                views.push(api::ReleasedView { name, released_at, why, jobs });
            }
        }
        Ok(views)
    }

    pub async fn queue(
        &self,
        request: api::Queue,
        caller: &Caller,
    ) -> Result<indexmap::IndexMap<String, Vec<JobView>>> {
        let chosen = self.allocations.select_or_all(&request.names)?;
        let doubts = freshen(&chosen, false, caller).await;
        let listing = |(allocation, doubt): (&Arc<Allocation>, Option<Error>)| {
            caller.warn_all(doubt.map(|error| {
                format!("{}: showing what was last known: {}", allocation.name, error.summary())
            }));
            let state = allocation.state();
            let newest = state.jobs.values().rev().take(request.limit.unwrap_or(usize::MAX));
            (allocation.name.clone(), newest.map(|job| live_job_view(job, &state)).collect())
        };
        Ok(chosen.iter().zip(doubts).map(listing).collect())
    }

    pub async fn job(&self, request: api::Job, caller: &Caller) -> Result<JobView> {
        let allocation = self.allocations.named(&request.name)?;
        if !allocation.state().job(request.job_id).is_ok_and(|job| job.state.is_final()) {
            allocation.catch_up(caller).await?;
        }
        let state = allocation.state();
        Ok(live_job_view(state.job(request.job_id)?, &state))
    }

    pub async fn logs(&self, request: api::Logs, caller: &Caller) -> Result<api::Logged> {
        let allocation = self.allocations.named(&request.name)?;
        let job = allocation.logs(&request, caller).await?;
        let record = allocation.record();
        if let (Phase::Ended { why, details }, JobState::FailedDriver) = (&record.phase, job.state)
            && job.exit_code.is_none()
            && job.hold == record.hold
        {
            let (name, id) = (&record.name, job.id);
            let mut lines = vec![format!("{name} ended before job {id} did: {why}")];
            lines.extend(details.clone());
            if record.nodes.is_empty() && !record.released {
                lines.push(format!(
                    "It never came up. To launch it on any site again, first free the name with `tow down {name}`."
                ));
            }
            caller.warn(lines.join("\n  "));
        }
        if request.follow && request.rank.is_none() {
            self.tell_job_used(&record, &job, caller).await;
        }
        let job = job_view(&job, &record);
        Ok(api::Logged {
            status: job.status.to_string(),
            code: api::outcome::of_job(&job, false),
            job,
        })
    }

    pub fn info(&self) -> Result<DaemonView> {
        let state = |name| self.services().paths.state(name).map(|path| path.display().to_string());
        Ok(DaemonView {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            socket: self.socket.display().to_string(),
            database: state("state.db")?,
            schema_version: SCHEMA_VERSION,
            log: state("daemon.log")?,
        })
    }
}

/// For each allocation, why its state could not be confirmed. A plain listing asks no questions,
/// repeats no refused login, and waits only a moment.
pub(super) async fn freshen(
    allocations: &[Arc<Allocation>],
    ask_slurm: bool,
    caller: &Caller,
) -> Vec<Option<Error>> {
    let quiet = Caller::background(caller.origin.clone());
    let freshen = async |allocation: &Arc<Allocation>| {
        let news = async {
            if ask_slurm {
                allocation.refresh(caller).await
            } else {
                allocation.catch_up(&quiet).await
            }
        };
        let limit = if ask_slurm { timing::CALL } else { timing::LISTING };
        let late = || {
            allocation
                .state()
                .trouble
                .clone()
                .unwrap_or_else(|| Error::no_answer("the cluster has not answered yet"))
        };
        tokio::time::timeout(limit, news).await.unwrap_or_else(|_| Err(late())).err()
    };
    join_all(allocations.iter().map(freshen)).await
}

fn allocation_view(
    state: &State,
    doubt: Option<Error>,
    ssh_host: Option<String>,
) -> AllocationView {
    let record = &state.record;
    let placement = &record.placement;
    let unless_racing =
        |name: &String| if state.race().is_some() { String::new() } else { name.clone() };
    AllocationView {
        name: record.name.clone(),
        status: match record.phase {
            Phase::Ended { .. } if !state.is_moving() => AllocationStatus::Stopped,
            _ if state.is_ready() && !record.is_leaving() => AllocationStatus::Up,
            _ => AllocationStatus::Init,
        },
        launched_at: record.launched_at,
        autostop: if record.autostop.minutes > 0 { record.autostop.minutes.into() } else { -1 },
        to_down: record.autostop.down && record.autostop.minutes > 0,
        idle_since: state.idle_since(),
        ports: if record.has_ended() { Vec::new() } else { record.forwards.clone() },
        meshes: record.meshes.clone(),
        ssh_host,
        nodes: placement.nodes,
        cloud: "Slurm".into(),
        region: unless_racing(&placement.site),
        zone: unless_racing(record.partition.as_ref().unwrap_or(&placement.partition)),
        cpus: placement.cpus,
        memory: placement.memory.map(|memory| memory.gib()),
        accelerators: placement.gpu.as_ref().map(|gpu| [(gpu.name.clone(), gpu.count)].into()),
        resources_str: placement.resources(),
        cluster_name_on_cloud: record.tag(),
        node_names: record.nodes.clone(),
        user_name: record.user.clone(),
        last_event: state.activity(timing::now()),
        slurm_job_id: record.slurm_id.clone(),
        head_ip: record.addresses.first().cloned(),
        node_ips: record.addresses.clone(),
        image: placement.image.clone(),
        workdir: record.workdir(),
        time_limit: placement.time.map(|limit| limit.0),
        ends_at: if let Phase::Running { ends_at, .. } = record.phase { ends_at } else { None },
        unconfirmed: doubt.map(|error| error.summary()),
    }
}

pub(super) fn live_job_view(job: &JobRecord, state: &State) -> JobView {
    JobView { breakpoints: state.breakpoints(job), ..job_view(job, &state.record) }
}

fn job_view(job: &JobRecord, allocation: &AllocationRecord) -> JobView {
    let each = match &allocation.placement.gpu {
        _ if job.gpus == 0 => "shared".into(),
        Some(gpu) if job.hold == allocation.hold => format!("{}:{}", gpu.name, job.gpus),
        _ => format!("GPU:{}", job.gpus),
    };
    let (git_commit, git_dirty) = crate::model::git::split(job.git_commit.as_deref());
    JobView {
        job_id: job.id,
        job_name: job.name.clone(),
        username: job.user.clone(),
        submitted_at: job.submitted_at,
        start_at: job.started_at,
        end_at: job.ended_at,
        resources: format!("{}x[{each}]", job.nodes),
        status: job.state,
        log_path: allocation.job_dir(job),
        metadata: JobMetadata { git_commit, git_dirty },
        exit_code: job.exit_code,
        end_reason: job.reason.filter(|_| job.state.is_final()),
        failed_rank: job.failed_rank.filter(|_| job.ranks() > 1),
        ranks: (0..job.ranks() as usize)
            .map(|rank| RankView {
                point: job.points.get(rank).cloned(),
                exit_code: job.rank_codes.get(rank).copied().flatten(),
            })
            .collect(),
        breakpoints: Vec::new(),
    }
}
