//! Carries a request's events to whoever asked, a line of JSON each.

use std::convert::Infallible;

use axum::body::Body;
use serde::Serialize;

use crate::base::caller::{Caller, Event, Events};
use crate::base::error::{Context, Error, Result};

/// The work runs in a task of its own: a command that goes away must not cut a submission short.
pub fn answer<T: Serialize + Send + 'static, L: Serialize + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
    (caller, events): (Caller, Events),
    line: fn(Event) -> L,
) -> Body {
    let working = tokio::spawn(work);
    tokio::spawn(async move {
        let reply = working.await.unwrap_or_else(|_| Err(Error::bug()));
        caller.send(Event::Done(reply.and_then(|reply| {
            serde_json::value::to_raw_value(&reply).context("cannot encode the reply")
        })));
    });
    Body::from_stream(futures_util::stream::unfold(Some(events), move |events| async move {
        let mut events = events?;
        let (event, _credit) = events.recv().await?;
        let more = !matches!(event, Event::Done(_));
        let mut bytes = serde_json::to_vec(&line(event)).ok()?;
        bytes.push(b'\n');
        Some((Ok::<_, Infallible>(bytes), more.then_some(events)))
    }))
}
