//! Turns stored records into what listings show.

use crate::api::views::{
    AllocationStatus, AllocationView, JobMetadata, JobView, ManagedView, RankView,
};
use crate::base::error::Error;
use crate::base::timing;
use crate::model::slurm::hostlist;
use crate::store::{AllocationRecord, JobRecord, Phase, RunRecord};
use crate::work::allocation::State;

/// `doubt` is why its state could not be confirmed.
pub fn allocation_view(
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

pub fn live_job_view(job: &JobRecord, state: &State) -> JobView {
    JobView { breakpoints: state.breakpoints(job), ..job_view(job, &state.record) }
}

pub fn job_view(job: &JobRecord, allocation: &AllocationRecord) -> JobView {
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

pub fn managed_view(run: &RunRecord) -> ManagedView {
    let (git_commit, git_dirty) = crate::model::git::split(run.git_commit.as_deref());
    ManagedView {
        job_id: run.job,
        task_id: run.task,
        job_name: run.name.clone(),
        task_name: run.task_name.clone(),
        task_count: run.tasks,
        is_primary: !run.auxiliary,
        status: run.state,
        end_reason: run.reason,
        exit_code: run.exit_code,
        failed_rank: run.failed_rank.filter(|_| run.state.is_failed()),
        avoided_nodes: run.avoided.clone(),
        used: None,
        details: run.explanation(),
        recovery_count: run.recoveries,
        resources: run.resources.clone(),
        cloud: "Slurm".into(),
        region: run.site.clone(),
        zone: run.partition.clone(),
        slurm_job_id: run.slurm_id().or(run.seat().map(|seat| seat.slurm_id.clone())),
        pool: run.pool_name(),
        worker_id: run.seat().map(|seat| seat.worker),
        node_names: hostlist::expand(&run.node_list),
        submitted_at: run.submitted_at,
        start_at: run.started_at,
        end_at: run.ended_at,
        sweep: (run.jobs > 1).then(|| format!("{}-{}", run.launch, run.launch + run.jobs - 1)),
        label: run.label.clone(),
        parameters: run.parameters.iter().cloned().collect(),
        workdir: run.workdir.clone(),
        log_path: run.logs(),
        git_commit,
        git_dirty,
    }
}
