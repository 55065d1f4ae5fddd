//! Which work answers which of the CLI's requests.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};

use super::{Daemon, stream, v1};
use crate::api;
use crate::api::{Answer, Build, Envelope, MAX_REQUEST_BYTES, Request};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::locked;

type Shared = Arc<Daemon>;

/// Each line is a request, and the work that answers it given the daemon, the request and its caller.
macro_rules! routes {
    ($($request:ident: |$d:pat_param, $r:pat_param, $c:pat_param| $work:expr,)*) => {
        Router::new()$(.merge(route(async |$d: Shared, $r: api::$request, $c: Caller| $work)))*
    };
}

pub fn router(daemon: Shared) -> Router {
    let requests = routes! {
        Check: |d, r, c| d.check(r, &c).await,
        Gpus: |d, r, c| d.gpus(r, &c).await,
        Render: |d, r, c| d.services().render(r, &c).await,
        Launch: |d, r, c| d.allocations.launch(r, &c).await,
        Ready: |d, r, c| d.allocations.named(&r.name)?.wait_until_ready(&c).await,
        Exec: |d, r, c| d.allocations.exec(r, &c).await,
        Names: |d, _, _| Ok(d.allocations.all().iter().map(|own| own.name.clone()).collect()),
        Status: |d, r, c| d.status(r, &c).await,
        Queue: |d, r, c| d.queue(r, &c).await,
        Job: |d, r, c| d.job(r, &c).await,
        Logs: |d, r, c| d.logs(r, &c).await,
        Cancel: |d, r, c| d.allocations.cancel(r, &c).await,
        Down: |d, r, c| d.allocations.down(r, &c).await,
        Connect: |d, r, c| d.allocations.connect(&r.name, &r.host, &c).await,
        Attach: |d, r, c| d.allocations.attach(r, &c).await,
        Forward: |d, r, c| d.allocations.forward(r, &c),
        Push: |d, r, c| d.allocations.push(r, &c).await,
        Gather: |d, r, c| d.allocations.gather(r, &c).await,
        GatherLogs: |d, r, c| d.allocations.gather_logs(r, &c).await,
        SetAutostop: |d, r, c| d.allocations.autostop(r, &c).await,
        Start: |d, r, c| d.allocations.start(r, &c).await,
        JobsLaunch: |d, r, c| d.managed.launch(r, &c).await,
        JobsQueue: |d, r, c| d.jobs_queue(r, &c).await,
        JobLogs: |d, r, c| d.jobs_logs(r, &c).await,
        WaitJobs: |d, r, c| d.conclude(&d.managed.wait(r, &c).await?, None),
        CancelJobs: |d, r, c| d.managed.cancel(r, &c).await,
        RetryJobs: |d, r, c| d.managed.retry(r, &c).await,
        GatherJobs: |d, r, c| d.managed.gather(r, &c).await,
        Clean: |d, r, c| crate::work::clean::clean(r, d.services(), &c).await,
        OpenDashboard: |d, r, c| d.dashboard.open(r.port, v1::for_page(d.clone(), c.origin)),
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
    requests
        .route(api::ANSWER_ROUTE, post(answer))
        .layer(middleware::from_fn_with_state(daemon.clone(), make_way))
        .with_state(daemon.clone())
        .merge(v1::for_programs(daemon))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
}

fn route<R: Request, F>(
    work: impl Fn(Shared, R, Caller) -> F + Clone + Send + Sync + 'static,
) -> Router<Shared>
where
    F: Future<Output = Result<R::Reply>> + Send + 'static,
{
    let handle = async move |State(daemon): State<Shared>, Json(envelope): Json<Envelope<R>>| {
        let (caller, events) = Caller::attached(envelope.origin, daemon.questions.clone());
        let work = work(daemon, envelope.request, caller.clone());
        stream::answer(work, (caller, events), |event| event)
    };
    Router::new().route(R::ROUTE, post(handle))
}

async fn answer(State(daemon): State<Shared>, Json(answer): Json<Answer>) {
    if let Some(asker) = locked(&daemon.questions).remove(&answer.id) {
        let _ = asker.send(answer.text);
    }
}

/// After an upgrade, the first command stops this daemon and starts its own.
async fn make_way(
    State(daemon): State<Shared>,
    request: axum::extract::Request,
    next: Next,
) -> Response {
    let theirs = request
        .headers()
        .get(api::BUILD_HEADER)
        .and_then(|value| serde_json::from_slice::<Build>(value.as_bytes()).ok());
    if theirs.is_none_or(|build| build <= daemon.build) {
        return next.run(request).await;
    }
    daemon.begin_to_stop();
    // Read to the end, so that the command gets this answer and not a broken pipe.
    let _ = axum::body::to_bytes(request.into_body(), MAX_REQUEST_BYTES).await;
    StatusCode::CONFLICT.into_response()
}
