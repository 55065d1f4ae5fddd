//! Plans the launch of a pool's workers, for `jobs pool apply` and `jobs launch --workers` alike.

use std::sync::Arc;

use super::super::plan::Plan;
use super::super::prepare::Prepared;
use super::super::request::Request;
use super::super::spread;
use super::Managed;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::{text, timing};
use crate::model::task::{MOST_WORKERS, PoolSize, Recovery, Sweep};
use crate::store::PoolVersion;
use crate::work::placement::PlaceOptions;

/// The seconds before its time limit at which a worker stops its members, unless their task says more.
const GRACE: u32 = 15;

/// What makes a launch one of workers.
pub struct WorkersPlan {
    pub name: Option<String>,
    /// `None` for a new pool.
    pub home: Option<String>,
    /// The number of its first worker.
    pub first: u32,
    pub version: PoolVersion,
    /// The directory of the only launch that they serve, if that is on one site.
    pub sweep: Option<String>,
}

impl WorkersPlan {
    pub(super) fn new(name: Option<String>, size: PoolSize) -> Self {
        let version = PoolVersion {
            number: 1,
            size,
            fingerprint: String::new(),
            is_blue_green: false,
            is_down: false,
            applied_at: timing::now(),
            claimant: random_hex(16),
        };
        Self { name, home: None, first: 1, version, sweep: None }
    }

    /// A worker goes on in a new slot for as long as it is needed, and leaves errors to its members.
    pub fn recovery(of_task: &Recovery) -> Recovery {
        let grace = if of_task.on_timeout > 0 { of_task.grace } else { GRACE };
        Recovery { on_timeout: u32::MAX, grace, ..Recovery::default() }
    }
}

/// Refuses what neither a worker nor a member can be, and takes out what they do without.
pub(super) fn fit_to_pool(request: &mut Request, caller: &Caller) -> Result<()> {
    let refuse = |what: &str, instead: &str| {
        Err(Error::usage(format!("a pool cannot run {what}")).hint(instead.to_string()))
    };
    let [task] = &mut request.tasks[..] else {
        return refuse("a pipeline or a group", "launch each task by itself, with --depends-on");
    };
    if task.nodes() > 1 {
        return refuse(
            "a task of several nodes",
            "launch it without a pool, or with --num-nodes 1",
        );
    } else if !task.per_host.is_empty() {
        return refuse("a task with `per_host`", "start the ranks in `run`, or use no pool");
    }
    let mut ignored = Vec::new();
    ignored.extend(task.callback.take().map(|_| "event_callback"));
    ignored.extend(task.start_within.take().map(|_| "wait_for_scheduling_timeout"));
    ignored.extend(task.policy.take().map(|_| "utilization_policy"));
    for wanted in &mut task.alternatives {
        ignored.extend(
            wanted.recovery.as_mut().and_then(|own| own.signal.take()).map(|_| "timeout_signal"),
        );
        ignored.extend((!std::mem::take(&mut wanted.ports).is_empty()).then_some("ports"));
    }
    let ignored = indexmap::IndexSet::<_>::from_iter(ignored);
    if !ignored.is_empty() {
        caller.warn(format!("ignored in a pool: {}", text::list(ignored)));
    }
    Ok(())
}

impl Managed {
    /// Places the task as a pool's workers.
    pub(super) async fn plan_workers(
        self: &Arc<Self>,
        mut request: Request,
        workers: WorkersPlan,
        options: PlaceOptions,
        caller: &Caller,
    ) -> Result<Plan> {
        // It has ids for as many as it may ever be resized to.
        (request.sweep, request.depends_on) = (Sweep::of(MOST_WORKERS), Vec::new());
        let plan = caller.unless_gone(self.place_request(request, options, caller)).await?;
        Ok(Plan { workers: Some(workers), ..plan })
    }

    pub(super) async fn prepare_workers(
        &self,
        plan: &mut Plan,
        name: &str,
        caller: &Caller,
    ) -> Result<Prepared> {
        let id = self.services.store.reserve_worker_ids()?;
        self.prepare_somewhere(plan, id, name, worker_shares, caller).await
    }
}

/// A pool of no workers still has one on record, by which it is found.
fn worker_shares(plan: &Plan) -> Vec<(u32, Option<u32>)> {
    let most = plan.workers.as_ref().map_or(1, |own| own.version.size.most.max(1));
    spread::spread(most, None, &plan.rooms())
}

pub(super) fn describe_workers(plan: &Plan, purpose: &str, caller: &Caller) {
    let may_grow = (plan.workers.as_ref())
        .is_some_and(|own| own.name.is_some() && own.version.size.least < own.version.size.most);
    for (choices, (count, _)) in
        plan.sites.iter().zip(worker_shares(plan)).filter(|(_, (count, _))| *count > 0)
    {
        let workers = text::count(count, "worker");
        let heading = if may_grow { format!("Up to {workers}") } else { workers };
        caller.note(choices[0].describe(&format!("{heading} for {purpose}")));
    }
}
