//! The dashboard: one page from the binary, on loopback, below a path that is its token.

mod followers;
mod terminal;

use std::sync::Mutex;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use futures_util::StreamExt;
use tokio::sync::watch;

use self::followers::Followers;
use crate::base::error::{Context, Result};
use crate::base::locked;
use crate::base::loopback::Loopback;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
const FILES: &[(&str, &str, &str)] = &[
    ("", "text/html; charset=utf-8", include_str!("index.html")),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("style.css", STYLE, include_str!("style.css")),
    ("panel.css", STYLE, include_str!("panel.css")),
    ("address.js", SCRIPT, include_str!("address.js")),
    ("api.js", SCRIPT, include_str!("api.js")),
    ("dom.js", SCRIPT, include_str!("dom.js")),
    ("ending.js", SCRIPT, include_str!("ending.js")),
    ("fresh.js", SCRIPT, include_str!("fresh.js")),
    ("gpus.js", SCRIPT, include_str!("gpus.js")),
    ("jobs.js", SCRIPT, include_str!("jobs.js")),
    ("log.js", SCRIPT, include_str!("log.js")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("nodes.js", SCRIPT, include_str!("nodes.js")),
    ("panel.js", SCRIPT, include_str!("panel.js")),
    ("plots.js", SCRIPT, include_str!("plots.js")),
    ("pools.js", SCRIPT, include_str!("pools.js")),
    ("results.js", SCRIPT, include_str!("results.js")),
    ("states.js", SCRIPT, include_str!("states.js")),
    ("terminal.js", SCRIPT, include_str!("terminal.js")),
];

/// The daemon's time in milliseconds, on each answer. The browser's clock may be another computer's.
const CLOCK: HeaderName = HeaderName::from_static("tow-clock");
/// The time on that clock after which a request is refused, so that a Cancel that lay unread never acts.
const DEADLINE: HeaderName = HeaderName::from_static("tow-deadline");

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Closed until it is asked for.
#[derive(Default)]
pub struct Dashboard {
    serving: Mutex<Option<Serving>>,
    followers: Followers,
}

struct Serving {
    port: u16,
    url: String,
    /// Dropping it closes the port.
    _open: watch::Sender<()>,
}

#[derive(Clone)]
struct Guard {
    /// Of the token, since hashes compare in constant time.
    hash: blake3::Hash,
    open: watch::Receiver<()>,
}

impl Dashboard {
    /// The page's address, which stays the same unless another port is asked for.
    pub fn open(&self, port: Option<u16>, api: Router) -> Result<String> {
        let mut serving = locked(&self.serving);
        if let Some(own) = serving.as_ref().filter(|own| port.is_none_or(|port| port == own.port)) {
            return Ok(own.url.clone());
        }
        let listener = Loopback::bind(port.unwrap_or(0))?;
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).context("cannot make a token")?;
        let token = &blake3::hash(&seed).to_hex()[..32];
        let (open, mut closed) = watch::channel(());
        let guard = Guard { hash: blake3::hash(token.as_bytes()), open: closed.clone() };
        let mut router = Router::new().nest(&format!("/{token}"), api);
        let page = Redirect::temporary(&format!("/{token}/"));
        router = router.route(&format!("/{token}"), get(async move || page));
        for &(name, kind, text) in FILES {
            let file = async move || ([(header::CONTENT_TYPE, kind)], text);
            router = router.route(&format!("/{token}/{name}"), get(file));
        }
        let router = router.layer(middleware::from_fn_with_state(guard, admit));
        let (port, ending) = (listener.port, async move { drop(closed.changed().await) });
        tokio::spawn(axum::serve(listener, router).with_graceful_shutdown(ending).into_future());
        let url = format!("http://127.0.0.1:{port}/{token}/");
        Ok(serving.insert(Serving { port, url, _open: open }).url.clone())
    }

    pub fn close(&self) {
        *locked(&self.serving) = None;
        self.followers.clear();
    }
}

async fn admit(State(mut guard): State<Guard>, request: Request, next: Next) -> Response {
    let token = request.uri().path().split('/').nth(1).unwrap_or_default();
    let known = blake3::hash(token.as_bytes()) == guard.hash && guard.open.has_changed().is_ok();
    let now = jiff::Timestamp::now().as_millisecond();
    let deadline = request.headers().get(DEADLINE).and_then(|at| at.to_str().ok()?.parse().ok());
    let mut response = if !known || !is_from_here(request.headers()) {
        (StatusCode::FORBIDDEN, "Open the address that `tow dashboard` prints.\n").into_response()
    } else if deadline.is_some_and(|deadline| now > deadline) {
        StatusCode::PRECONDITION_FAILED.into_response()
    } else {
        // Closing the port ends no answer that has begun, such as a log.
        let closed = async move { drop(guard.open.changed().await) };
        let cut = |body: Body| Body::from_stream(body.into_data_stream().take_until(closed));
        next.run(request).await.map(cut)
    };
    response.headers_mut().insert(CLOCK, now.into());
    response.headers_mut().extend(HEADERS.map(|(name, own)| (name, HeaderValue::from_static(own))));
    response
}

/// Another site's page has its own Origin, or through DNS rebinding its own Host. The port is free,
/// since `ssh -L` may change it.
fn is_from_here(headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    matches!(name.map_or(host, |(name, _)| name), "127.0.0.1" | "localhost")
        && headers.get(header::ORIGIN).is_none_or(|origin| *origin == format!("http://{host}"))
}
