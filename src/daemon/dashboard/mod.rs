//! The dashboard: one page from the binary, on loopback, below a path that is its token.

use std::sync::Mutex;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use tokio::sync::watch;

use crate::base::error::{Context, Result};
use crate::base::locked;
use crate::base::loopback::Loopback;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("", "text/html; charset=utf-8", include_str!("index.html")),
    ("style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("api.js", SCRIPT, include_str!("api.js")),
    ("dom.js", SCRIPT, include_str!("dom.js")),
    ("nodes.js", SCRIPT, include_str!("nodes.js")),
    ("jobs.js", SCRIPT, include_str!("jobs.js")),
    ("log.js", SCRIPT, include_str!("log.js")),
];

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
pub struct Dashboard(Mutex<Option<Serving>>);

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
        let mut serving = locked(&self.0);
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
        for (name, kind, text) in FILES {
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
        *locked(&self.0) = None;
    }
}

async fn admit(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let token = request.uri().path().split('/').nth(1).unwrap_or_default();
    let known = blake3::hash(token.as_bytes()) == guard.hash && guard.open.has_changed().is_ok();
    let mut response = if known && is_from_here(request.headers()) {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, "Open the address that `tow dashboard` prints.\n").into_response()
    };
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
