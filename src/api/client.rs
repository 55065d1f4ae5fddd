//! Talks to the daemon, starting it if need be.

use std::io::IsTerminal;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::UnixStream;

use super::{
    ANSWER_ROUTE, Answer, BUILD_HEADER, Build, Info, MAX_REQUEST_BYTES, PROMPTS_HEADER, Request,
    Stop,
};
use crate::base::caller::{Event, Origin, Prompts, Question};
use crate::base::error::{Context, Error, Result};
use crate::base::paths::Paths;
use crate::base::{paths, timing};

/// The user's side of a request in progress.
pub trait Listener {
    fn show(&mut self, event: Event);
    fn ask(&mut self, kind: Question, text: &str) -> Result<String>;
}

#[derive(Serialize)]
struct Envelope<R> {
    origin: super::Origin,
    #[serde(flatten)]
    request: R,
}

pub struct Client {
    pub paths: Paths,
    /// Whether the next requests ask before anything costly.
    pub confirms: bool,
    has_met_daemon: bool,
}

impl Client {
    pub fn new(paths: Paths) -> Self {
        Self { paths, confirms: false, has_met_daemon: false }
    }

    pub async fn is_running(&self) -> Result<bool> {
        Ok(UnixStream::connect(self.paths.socket()?).await.is_ok())
    }

    /// Returns whether the daemon had to be started. Racing commands take turns, so one starts it.
    pub async fn start(&self) -> Result<bool> {
        let turn = paths::open_private(&self.paths.state("start.lock")?)?;
        turn.lock().context("cannot take the lock for starting the daemon")?;
        if self.is_running().await? {
            return Ok(false);
        }
        crate::base::spawn::detached(
            &self.paths,
            &["api", "serve"],
            &self.paths.state("daemon.log")?,
            timing::DAEMON_START,
        )
        .map(|()| true)
    }

    /// Waits until the daemon's process has let go of its state.
    pub fn wait_for_exit(&self) -> Result<()> {
        paths::open_private(&self.paths.state("daemon.lock")?)?
            .lock_shared()
            .context("cannot wait for the daemon")
    }

    pub async fn call<R: Request>(
        &mut self,
        request: R,
        listener: &mut impl Listener,
    ) -> Result<R::Reply> {
        // A daemon of the first release looks at the build only on its private routes.
        if !std::mem::replace(&mut self.has_met_daemon, true)
            && self
                .post(Info::ROUTE, &Info {})
                .await
                .is_ok_and(|response| response.status() == StatusCode::CONFLICT)
        {
            self.start().await?;
        }
        let Origin { cwd, env, .. } = Origin::of_this_process();
        let response =
            self.post(R::ROUTE, &Envelope { origin: super::Origin { cwd, env }, request }).await?;
        let status = response.status();
        let mut body = response.into_body();
        if !status.is_success() {
            let words = body.collect().await.map(|all| all.to_bytes()).unwrap_or_default();
            return Err(Error::new(format!("the daemon did not take the request ({status})"))
                .quoting(&String::from_utf8_lossy(&words))
                .hint("it may be another version of tow; `tow api stop` makes way for this one"));
        }
        let mut buffer = Vec::new();
        while let Some(Ok(frame)) = body.frame().await {
            let searched = buffer.len();
            buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            let Some(end) = memchr::memrchr(b'\n', &buffer[searched..]) else { continue };
            for event in serde_json::Deserializer::from_slice(&buffer[..searched + end]).into_iter()
            {
                match event.context("cannot read the daemon's answer")? {
                    Event::Error(error) => return Err(error),
                    Event::Result(result) => {
                        return serde_json::from_str(result.get())
                            .context("cannot read the daemon's answer");
                    }
                    Event::Question { id, text, kind } => {
                        self.post(ANSWER_ROUTE, &Answer { id, text: listener.ask(kind, &text)? })
                            .await?;
                    }
                    event => listener.show(event),
                }
            }
            buffer.drain(..=searched + end);
        }
        Err(lost())
    }

    async fn post(&self, route: &str, body: &impl Serialize) -> Result<Response<Incoming>> {
        let body = serde_json::to_vec(body).context("cannot encode the request")?;
        if body.len() > MAX_REQUEST_BYTES {
            return Err(Error::usage(
                "the task and its variables pass the limit of 32 MiB for one request",
            )
            .hint("give what all jobs share with --env-file, or launch the sweep in parts"));
        }
        let socket = self.paths.socket()?;
        let stream = match UnixStream::connect(&socket).await {
            Ok(stream) => stream,
            // These are meant for the daemon that was there a moment ago.
            Err(_) if [Info::ROUTE, Stop::ROUTE, ANSWER_ROUTE].contains(&route) => {
                return Err(lost());
            }
            Err(_) => {
                self.start().await?;
                UnixStream::connect(&socket).await.map_err(|_| lost())?
            }
        };
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .map_err(|_| lost())?;
        tokio::spawn(connection);
        let terminal = std::io::stdin().is_terminal() && std::io::stderr().is_terminal();
        let prompts = Prompts { terminal, confirm: self.confirms };
        let request = hyper::Request::post(route)
            .header("host", "towline")
            .header("content-type", "application/json")
            .header(BUILD_HEADER, serde_json::to_string(&Build::own()).unwrap_or_default())
            .header(PROMPTS_HEADER, serde_json::to_string(&prompts).unwrap_or_default())
            .body(Full::new(Bytes::from(body)));
        sender.send_request(request.context("cannot build the request")?).await.map_err(|_| lost())
    }
}

fn lost() -> Error {
    Error::no_answer("the daemon stopped before this command was done")
        .hint("it does so at an upgrade too, and jobs go on; `tow status` and `tow jobs queue` take up from here")
}
