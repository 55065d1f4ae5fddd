//! Which work answers which request.

use std::fmt::Display;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Daemon, stream};
use crate::api;
use crate::api::{Answer, Build, MAX_REQUEST_BYTES, Request};
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Result};
use crate::base::locked;

type Shared = Arc<Daemon>;

/// Who may call, which decides whose files and settings a request works with.
#[derive(Clone)]
enum Audience {
    /// The CLI or a program, which may state its own surroundings.
    Program,
    /// The dashboard, with those of the command that opened it.
    Page(Arc<Origin>),
}

/// Each line is a request, and the work that answers it given the daemon, the request and its caller.
macro_rules! routes {
    ($audience:expr; $($request:ident: |$d:pat_param, $r:pat_param, $c:pat_param| $work:expr,)*) => {
        Router::new()$(.merge(route($audience.clone(), async |$d: Shared, $r: api::$request, $c: Caller| $work)))*
    };
}

/// The routes that the dashboard may call too. They look at work and end it, and run nothing.
fn shared_routes(audience: Audience) -> Router<Shared> {
    routes! { audience;
        Gpus: |d, r, c| d.gpus(r, &c).await,
        Status: |d, r, c| d.status(r, &c).await,
        Queue: |d, r, c| d.queue(r, &c).await,
        Logs: |d, r, c| d.logs(r, &c).await,
        Cancel: |d, r, c| d.allocations.cancel(r, &c).await,
        Down: |d, r, c| d.allocations.down(r, &c).await,
        JobsQueue: |d, r, c| d.jobs_queue(r, &c).await,
        JobsLogs: |d, r, c| d.jobs_logs(r, &c).await,
        Metrics: |d, r, c| d.metrics(r, &c).await,
        JobsCancel: |d, r, c| d.managed.cancel(r, &c).await,
        JobsResults: |d, r, c| d.managed.results(r, &c).await,
        PoolStatus: |d, r, c| d.managed.pool_status(r, &c).await,
        PoolDown: |d, r, c| d.managed.pool_down(r, &c).await,
    }
}

fn dashboard_routes(origin: Arc<Origin>) -> Router<Shared> {
    let audience = Audience::Page(origin);
    let own = routes! { audience;
        ReadLog: |d, r, c| Ok(d.read_log(r, &c)),
        Released: |d, r, _| d.released(r),
    };
    own.merge(shared_routes(audience))
}

pub fn router(daemon: Shared) -> Router {
    let others = routes! { Audience::Program;
        Check: |d, r, c| d.check(r, &c).await,
        Parse: |_, r, c| r.documents(&c),
        Render: |d, r, c| d.services().render(r, &c).await,
        Launch: |d, r, c| d.allocations.launch(r, &c).await,
        Ready: |d, r, c| d.allocations.named(&r.name)?.wait_until_ready(&c).await,
        Exec: |d, r, c| d.allocations.exec(r, &c).await,
        Names: |d, _, _| Ok(d.allocations.all().iter().map(|own| own.name.clone()).collect()),
        Job: |d, r, c| d.job(r, &c).await,
        Wait: |d, r, c| d.wait(r, &c).await,
        Connect: |d, r, c| d.allocations.connect(&r.name, &r.host, &c).await,
        Attach: |d, r, c| d.allocations.attach(r, &c).await,
        Forward: |d, r, c| d.allocations.forward_one(r, &c).await,
        Forwards: |d, r, c| d.allocations.forward(r, &c).await,
        Push: |d, r, c| d.allocations.push(r, &c).await,
        Gather: |d, r, c| d.allocations.gather(r, &c).await,
        GatherLogs: |d, r, c| d.allocations.gather_logs(r, &c).await,
        SetAutostop: |d, r, c| d.allocations.autostop(r, &c).await,
        Start: |d, r, c| d.allocations.start(r, &c).await,
        JobsLaunch: |d, r, c| {
            let launched = d.managed.launch(r, &c).await?;
            d.inside.forward_task_ports(&launched.job_ids, &c);
            Ok(launched)
        },
        Sbatch: |d, r, c| d.managed.sbatch(r, &c).await,
        JobsWait: |d, r, c| d.jobs_wait(r, &c).await,
        JobsRetry: |d, r, c| d.managed.retry(r, &c).await,
        JobsGather: |d, r, c| d.managed.gather(r, &c).await,
        JobsStatus: |d, r, c| d.conclude(&d.managed.status(&r, &c).await?, r.task.as_deref()),
        JobsForward: |d, r, c| d.inside.forward(r, &c).await,
        PoolApply: |d, r, c| d.managed.apply_pool(r, &c).await,
        PoolLogs: |d, r, c| d.managed.pool_logs(r, &c).await,
        Top: |d, r, c| d.top(r, &c).await,
        Profile: |d, r, c| d.allocations.profile(r, &c).await,
        Complete: |d, r, c| d.complete(r.kind, &c),
        Usage: |d, r, c| d.usage(r, &c).await,
        JobsAttach: |d, r, c| d.inside.attach(r, &c).await,
        SiteAttach: |d, r, c| d.inside.attach_to_site(r, &c).await,
        SlurmQueue: |d, r, c| d.services().slurm_queue(r, &c).await,
        SlurmStatus: |d, r, c| Ok(d.services().slurm_job(&r.job, &c).await?.views()),
        SlurmLogs: |d, r, c| d.services().slurm_logs(r, &c).await,
        SlurmCancel: |d, r, c| d.services().slurm_cancel(r, &c).await,
        HookLogs: |d, r, c| d.allocations.hook_logs(r, &c).await,
        StorageList: |d, r, c| d.services().list_stores(r, &c).await,
        StorageDelete: |d, r, c| d.services().delete_stores(r, &c).await,
        StorageGather: |d, r, c| d.services().gather_store(r, &c).await,
        Clean: |d, r, c| crate::work::clean::clean(r, d.services(), &c).await,
        OpenDashboard: |d, r, c| d.dashboard.open(r.port, dashboard_routes(c.origin).with_state(d.clone())),
        CloseDashboard: |d, _, _| {
            d.dashboard.close();
            Ok(())
        },
        Info: |d, _, _| d.info(),
        Stop: |d, _, _| {
            d.begin_to_stop();
            Ok(())
        },
    };
    others
        .merge(shared_routes(Audience::Program))
        .route(api::ANSWER_ROUTE, post(answer))
        .layer(middleware::from_fn_with_state(daemon.clone(), stop_if_outdated))
        .with_state(daemon)
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
}

fn route<R: Request, F>(
    audience: Audience,
    work: impl Fn(Shared, R, Caller) -> F + Clone + Send + Sync + 'static,
) -> Router<Shared>
where
    F: Future<Output = Result<R::Reply>> + Send + 'static,
{
    let handle = async move |State(daemon): State<Shared>, headers: HeaderMap, body: Bytes| {
        let (stated, request) = match read::<R>(&body) {
            Ok((origin, request)) => (origin, Ok(request)),
            Err(error) => (None, Err(error)),
        };
        let (caller, events) = match audience {
            Audience::Page(origin) => Caller::unattended(Arc::new(Origin {
                prompts: Default::default(),
                ..(*origin).clone()
            })),
            Audience::Program => {
                let prompts = header(&headers, api::PROMPTS_HEADER).unwrap_or_default();
                let origin =
                    Origin { prompts, ..stated.map_or_else(Origin::of_this_process, Origin::from) };
                Caller::attached(origin, daemon.questions.clone())
            }
        };
        let own = caller.clone();
        stream::answer(async move { work(daemon, request?, own).await }, (caller, events))
    };
    Router::new().route(R::ROUTE, post(handle))
}

fn read<R: DeserializeOwned>(body: &[u8]) -> Result<(Option<api::Origin>, R)> {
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

fn header<T: DeserializeOwned>(headers: &HeaderMap, name: &str) -> Option<T> {
    serde_json::from_slice(headers.get(name)?.as_bytes()).ok()
}

async fn answer(State(daemon): State<Shared>, Json(answer): Json<Answer>) {
    if let Some(asker) = locked(&daemon.questions).remove(&answer.id) {
        let _ = asker.send(answer.text);
    }
}

/// After an upgrade, the first command stops this daemon and starts its own.
async fn stop_if_outdated(
    State(daemon): State<Shared>,
    request: axum::extract::Request,
    next: Next,
) -> Response {
    if header::<Build>(request.headers(), api::BUILD_HEADER)
        .is_none_or(|build| build <= daemon.build)
    {
        return next.run(request).await;
    }
    daemon.begin_to_stop();
    // Read to the end, so that the command gets this answer and not a broken pipe.
    let _ = axum::body::to_bytes(request.into_body(), MAX_REQUEST_BYTES).await;
    StatusCode::CONFLICT.into_response()
}
