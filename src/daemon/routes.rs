//! Which work answers which request, and how its events reach the command.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};

use super::Daemon;
use crate::api::{self, Answer, Build, Envelope, Request};
use crate::caller::{Caller, Event};
use crate::error::{Context, Error, Result};
use crate::locked;

const MAX_REQUEST_BYTES: usize = 32 << 20;

type Shared = Arc<Daemon>;

pub fn router(daemon: Shared) -> Router {
    Router::new()
        .merge(route(async |d: Shared, r: api::Check, c: Caller| d.check(r, &c).await))
        .merge(route(async |d: Shared, r: api::Gpus, c: Caller| d.gpus(r, &c).await))
        .merge(route(async |d: Shared, r: api::Render, c: Caller| {
            d.allocations.render(r, &c).await
        }))
        .merge(route(async |d: Shared, r: api::Launch, c: Caller| {
            d.allocations.launch(r, &c).await
        }))
        .merge(route(async |d: Shared, r: api::Ready, c: Caller| {
            d.allocations.named(&r.name)?.wait_until_ready(&c).await
        }))
        .merge(route(async |d: Shared, r: api::Exec, c: Caller| d.allocations.exec(r, &c).await))
        .merge(route(async |d: Shared, r: api::Status, c: Caller| d.status(r, &c).await))
        .merge(route(async |d: Shared, r: api::Queue, c: Caller| d.queue(r, &c).await))
        .merge(route(async |d: Shared, r: api::Job, c: Caller| d.job(r, &c).await))
        .merge(route(async |d: Shared, r: api::Logs, c: Caller| d.logs(r, &c).await))
        .merge(route(async |d: Shared, r: api::Cancel, c: Caller| {
            d.allocations.cancel(r, &c).await
        }))
        .merge(route(async |d: Shared, r: api::Down, c: Caller| d.allocations.down(r, &c).await))
        .merge(route(async |d: Shared, r: api::Clean, c: Caller| {
            crate::clean::clean(r, &d.allocations, &c).await
        }))
        .merge(route(async |d: Shared, _: api::Info, _| d.info()))
        .merge(route(async |d: Shared, _: api::Stop, _| {
            d.begin_to_stop();
            Ok(())
        }))
        .route(api::ANSWER_ROUTE, post(answer))
        .layer(middleware::from_fn_with_state(daemon.clone(), make_way))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(daemon)
}

/// The work runs in a task of its own: a command that goes away must not cut a submission short.
fn route<R: Request, F>(
    work: impl Fn(Shared, R, Caller) -> F + Clone + Send + Sync + 'static,
) -> Router<Shared>
where
    F: Future<Output = Result<R::Reply>> + Send + 'static,
{
    let handle = async move |State(daemon): State<Shared>, Json(envelope): Json<Envelope<R>>| {
        let (caller, events) = Caller::attached(envelope.origin, daemon.questions.clone());
        let working = tokio::spawn(work(daemon, envelope.request, caller.clone()));
        tokio::spawn(async move {
            let crashed = |_| {
                Err(Error::new("the daemon hit a bug")
                    .hint("`tow api logs` shows where; please report it"))
            };
            let reply = working.await.unwrap_or_else(crashed);
            caller.send(Event::Done(
                reply.and_then(|reply| {
                    serde_json::to_value(reply).context("cannot encode the reply")
                }),
            ));
        });
        Body::from_stream(futures_util::stream::unfold(Some(events), async |events| {
            let mut events = events?;
            let (event, _credit) = events.recv().await?;
            let mut line = serde_json::to_vec(&event).ok()?;
            line.push(b'\n');
            Some((Ok::<_, Infallible>(line), (!matches!(event, Event::Done(_))).then_some(events)))
        }))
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
