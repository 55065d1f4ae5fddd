//! Answers the public routes, with the same work as the commands.

use std::fmt::Display;
use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use bytes::Bytes;
use indexmap::IndexMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Daemon, stream};
use crate::api;
use crate::api::views::JobView;
use crate::api::{outcome, v1};
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Result};
use crate::base::paths;
use crate::model::autostop::{AutostopFlags, idle_minutes};
use crate::model::filter::RunFilter;
use crate::model::state::PortForward;
use crate::model::task;

/// Who may call, which decides whose files and settings a request works with.
#[derive(Clone)]
enum Audience {
    /// A program, which may state its own surroundings.
    Program,
    /// The dashboard, with those of the command that opened it.
    Page(Arc<Origin>),
}

struct Routes {
    daemon: Arc<Daemon>,
    audience: Audience,
    router: Router,
}

pub fn for_programs(daemon: Arc<Daemon>) -> Router {
    Routes::watching(daemon, Audience::Program)
        .add("parse", async |_, r, c| parse(r, &c))
        .add("launch", launch)
        .add("exec", exec)
        .add("forward", async |d, r, c| forward(&d, r, &c))
        .add("jobs/launch", jobs_launch)
        .router
}

/// A page can look and end things, but run nothing.
pub fn for_page(daemon: Arc<Daemon>, origin: Arc<Origin>) -> Router {
    Routes::watching(daemon, Audience::Page(origin)).router
}

impl Routes {
    fn watching(daemon: Arc<Daemon>, audience: Audience) -> Self {
        Self { daemon, audience, router: Router::new() }
            .add("gpus", gpus)
            .add("status", async |d, v1::Status { names, refresh }, c| {
                d.status(api::Status { names, refresh }, &c).await
            })
            .add("queue", queue)
            .add("logs", logs)
            .add("cancel", cancel)
            .add("down", async |d, v1::Down { name, purge }, c| {
                let names = vec![name];
                let request = api::Down { names, purge, yes: true, ..Default::default() };
                d.allocations.down(request, &c).await
            })
            .add("jobs/queue", jobs_queue)
            .add("jobs/logs", jobs_logs)
            .add("jobs/cancel", jobs_cancel)
    }

    fn add<R, T, F>(
        mut self,
        name: &str,
        work: impl Fn(Arc<Daemon>, R, Caller) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        R: DeserializeOwned + Send + 'static,
        T: Serialize + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (daemon, audience) = (self.daemon.clone(), self.audience.clone());
        let handle = async move |body: Bytes| {
            let (stated, request) = match read::<R>(&body) {
                Ok((origin, request)) => (origin, Ok(request)),
                Err(error) => (None, Err(error)),
            };
            let (caller, events) = match audience {
                Audience::Page(origin) => Caller::unattended(origin),
                Audience::Program => Caller::attached(
                    stated.map_or_else(Origin::of_this_process, Origin::from),
                    daemon.questions.clone(),
                ),
            };
            let own = caller.clone();
            let work = async move { work(daemon, request?, own).await };
            stream::answer(work, (caller, events), v1::line)
        };
        self.router = self.router.route(&format!("/v1/{name}"), post(handle));
        self
    }
}

fn read<R: DeserializeOwned>(body: &[u8]) -> Result<(Option<v1::Origin>, R)> {
    let wrong = |cause: &dyn Display| {
        Error::usage(format!("cannot read the request: {cause}"))
            .hint("check that field against the page on the daemon's API")
    };
    let body = if body.is_empty() { b"{}" } else { body };
    let mut fields: Map<_, _> = serde_json::from_slice(body).map_err(|cause| wrong(&cause))?;
    let origin = serde_json::from_value(fields.remove("origin").unwrap_or_default());
    let request = serde_path_to_error::deserialize(Value::Object(fields));
    Ok((origin.map_err(|cause| wrong(&cause))?, request.map_err(|cause| wrong(&cause))?))
}

fn parse(request: v1::Parse, caller: &Caller) -> Result<Vec<Value>> {
    match (request.path, request.text) {
        (Some(path), None) => {
            task::documents(&path, &paths::require_text(&caller.origin.resolve(&path))?)
        }
        (None, Some(text)) => {
            task::check_size(text.len()).and_then(|()| task::documents("the task", &text))
        }
        _ => Err(Error::usage("no one task is given").hint("give either `path` or `text`")),
    }
}

async fn gpus(daemon: Arc<Daemon>, _: v1::Gpus, caller: Caller) -> Result<Vec<v1::Site>> {
    let request = api::Gpus { site: None, partition: None, per_node: 0, with_partitions: false };
    let site = |(site, found): (String, Result<_>)| match found {
        Ok(found) => v1::Site { site, found: Some(found), error: None },
        Err(error) => v1::Site { site, found: None, error: Some(error) },
    };
    Ok(daemon.gpus(request, &caller).await?.into_iter().map(site).collect())
}

async fn launch(
    daemon: Arc<Daemon>,
    request: v1::Launch,
    caller: Caller,
) -> Result<Option<v1::Submitted>> {
    let minutes = request.idle_minutes.map(|minutes| idle_minutes(&minutes.to_string()));
    let request = api::Launch {
        name: request.name,
        task: v1::task_request(request.task, None),
        yes: true,
        dry_run: request.dryrun,
        skip_setup: request.no_setup,
        retry: request.retry_until_up,
        detached: false,
        autostop: AutostopFlags {
            minutes: minutes.transpose().map_err(Error::usage)?,
            down: request.down,
            wait_for: request.wait_for,
        },
        see_start: false,
    };
    let Some(api::Launched { name, job }) = daemon.allocations.launch(request, &caller).await?
    else {
        return Ok(None);
    };
    daemon.allocations.named(&name)?.wait_until_ready(&caller).await?;
    Ok(Some(v1::Submitted { name, job_id: job }))
}

async fn exec(
    daemon: Arc<Daemon>,
    v1::Exec { task, name }: v1::Exec,
    caller: Caller,
) -> Result<v1::Submitted> {
    let request = api::Exec {
        name: name.clone(),
        task: v1::task_request(task, None),
        selection: Default::default(),
        cwd: None,
        keep_going: false,
        sync: false,
    };
    Ok(v1::Submitted { name, job_id: daemon.allocations.exec(request, &caller).await? })
}

async fn queue(
    daemon: Arc<Daemon>,
    v1::Queue { names, limit }: v1::Queue,
    caller: Caller,
) -> Result<IndexMap<String, Vec<JobView>>> {
    let mut queues = daemon.queue(api::Queue { names }, &caller).await?;
    queues.iter_mut().for_each(|(_, jobs)| jobs.truncate(limit.unwrap_or(usize::MAX)));
    Ok(queues.into_iter().collect())
}

async fn logs(daemon: Arc<Daemon>, request: v1::Logs, caller: Caller) -> Result<v1::Outcome> {
    let v1::Logs { name, job_id: job, follow, tail } = request;
    let tail = (tail > 0).then_some(tail);
    let request = api::Logs { name, job, follow, tail, color: false, rank: None };
    let job = daemon.logs(request, &caller).await?;
    Ok(v1::Outcome { status: job.status.to_string(), code: outcome::of_job(&job, false) })
}

async fn cancel(daemon: Arc<Daemon>, request: v1::Cancel, caller: Caller) -> Result<()> {
    let v1::Cancel { name, job_ids: jobs, all } = request;
    exactly_one(all, !jobs.is_empty())?;
    daemon.allocations.cancel(api::Cancel { name, jobs, all, yes: true }, &caller).await
}

/// A list that came out empty must cancel nothing.
fn exactly_one(all: bool, named: bool) -> Result<()> {
    if all == named {
        return Err(Error::usage("it is not clear which jobs to cancel")
            .hint("either name some, or ask for all"));
    }
    Ok(())
}

fn forward(daemon: &Daemon, request: v1::Forward, caller: &Caller) -> Result<Option<PortForward>> {
    let (name, port) = (request.name, request.port.get());
    let ports = vec![(None, port)];
    let request = api::Forward { name, ports, selection: Default::default(), remove: false };
    let all = daemon.allocations.forward(request, caller)?;
    Ok(all.into_iter().find(|forward| (forward.remote, forward.node) == (port, 0)))
}

async fn jobs_launch(
    daemon: Arc<Daemon>,
    request: v1::JobsLaunch,
    caller: Caller,
) -> Result<Value> {
    let request = api::JobsLaunch {
        sweep: task::Sweep::of(request.num_jobs.map_or(1, |count| count.get().into())),
        retry: request.retry_until_up,
        task: v1::task_request(request.task, request.name),
        at_once: None,
        yes: true,
        dry_run: false,
    };
    let launched = daemon.managed.launch(request, &caller).await?;
    Ok(json!({"job_ids": launched.iter().flat_map(|ids| ids.first..=ids.last).collect::<Vec<_>>()}))
}

async fn jobs_queue(
    daemon: Arc<Daemon>,
    request: v1::JobsQueue,
    caller: Caller,
) -> Result<api::JobsListing> {
    let filter = RunFilter {
        search: request.search,
        states: request.states,
        unfinished: request.skip_finished,
        launches: request.limit.filter(|_| request.summarize),
        jobs: request.limit.filter(|_| !request.summarize),
        ..v1::filter(request.jobs)
    };
    let request =
        api::JobsQueue { filter, open_sweeps: !request.summarize, refresh: request.refresh };
    daemon.jobs_queue(request, &caller).await
}

async fn jobs_logs(
    daemon: Arc<Daemon>,
    v1::JobsLogs { job, task, follow, tail }: v1::JobsLogs,
    caller: Caller,
) -> Result<v1::Outcome> {
    let is_range = matches!(job, Some(v1::Which::Range(..)));
    let filter = RunFilter { launches: (!is_range).then_some(1), ..v1::filter(job) };
    let tail = (tail > 0).then_some(tail);
    let request = api::JobLogs { filter, task, follow, tail, color: false };
    let conclusion = daemon.jobs_logs(request, &caller).await?;
    Ok(v1::Outcome { status: conclusion.state().to_string(), code: conclusion.code() })
}

async fn jobs_cancel(
    daemon: Arc<Daemon>,
    v1::JobsCancel { jobs, all, task }: v1::JobsCancel,
    caller: Caller,
) -> Result<()> {
    exactly_one(all, !jobs.is_empty())?;
    let filter = RunFilter { unfinished: all, ..v1::filter(jobs) };
    daemon.managed.cancel(api::CancelJobs { filter, task, yes: true }, &caller).await
}
