//! Carries a request's events to whoever asked, a line of JSON each.

use std::convert::Infallible;

use axum::body::Body;
use serde::Serialize;

use crate::base::caller::{Caller, Event, Events};
use crate::base::error::{Context, Error, Result};
use crate::base::text::printable;

/// The work runs in a task of its own: a command that goes away must not cut a submission short.
pub fn answer<T: Serialize + Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
    (caller, events): (Caller, Events),
) -> Body {
    let working = tokio::spawn(work);
    tokio::spawn(async move {
        let reply = working.await.unwrap_or_else(|_| Err(Error::bug()));
        let encoded = reply.and_then(|reply| {
            serde_json::value::to_raw_value(&reply).context("cannot encode the reply")
        });
        caller.send(encoded.map_or_else(Event::Error, Event::Result));
    });
    Body::from_stream(futures_util::stream::unfold(Some(events), move |events| async move {
        let mut events = events?;
        let (event, _credit) = events.recv().await?;
        let more = !matches!(event, Event::Result(_) | Event::Error(_));
        let mut bytes = serde_json::to_vec(&for_printing(event)).ok()?;
        bytes.push(b'\n');
        Some((Ok::<_, Infallible>(bytes), more.then_some(events)))
    }))
}

/// A program may print the messages, which can hold a cluster's words.
fn for_printing(event: Event) -> Event {
    match event {
        Event::Note(text) => Event::Note(printable(&text)),
        Event::Warning(text) => Event::Warning(printable(&text)),
        Event::Waiting(text) => Event::Waiting(printable(&text)),
        Event::Error(error) => Event::Error(Error {
            message: printable(&error.message),
            details: error.details.iter().map(|line| printable(line)).collect(),
            hint: error.hint.as_deref().map(printable),
            ..error
        }),
        other => other,
    }
}
