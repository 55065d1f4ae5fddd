//! The daemon: keeps connections and watchers alive between commands. One runs per TOW_HOME.

mod allocations;
mod check;
mod completions;
mod dashboard;
pub mod gateway;
mod gpus;
mod jobs;
mod routes;
mod stream;
mod usage;
mod views;

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::api::Build;
use crate::api::views::DaemonView;
use crate::base::caller::{Origin, Questions};
use crate::base::error::{Context, Error, Result};
use crate::base::paths::Paths;
use crate::base::{paths, timing};
use crate::daemon::dashboard::Dashboard;
use crate::site::Sites;
use crate::ssh::hosts;
use crate::store::{SCHEMA_VERSION, Store};
use crate::work::allocation::Allocations;
use crate::work::inside::Inside;
use crate::work::managed::Managed;
use crate::work::services::Services;

const MAX_LOG_BYTES: u64 = 4 << 20;

struct Daemon {
    allocations: Arc<Allocations>,
    managed: Arc<Managed>,
    inside: Arc<Inside>,
    dashboard: Dashboard,
    questions: Questions,
    build: Build,
    started_at: i64,
    socket: PathBuf,
    stop: Notify,
}

impl Daemon {
    fn services(&self) -> &Services {
        &self.allocations.services
    }

    fn info(&self) -> Result<DaemonView> {
        let state = |name| self.services().paths.state(name).map(|path| path.display().to_string());
        Ok(DaemonView {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            socket: self.socket.display().to_string(),
            database: state("state.db")?,
            schema_version: SCHEMA_VERSION,
            log: state("daemon.log")?,
        })
    }

    /// No new command reaches us from here on.
    fn begin_to_stop(&self) {
        let _ = fs::remove_file(&self.socket);
        self.stop.notify_one();
    }
}

/// Serves until told to stop. `ready` is called once commands can connect.
pub fn run(paths: Paths, ready: impl FnOnce()) -> Result<()> {
    // Each thread's own heap would keep the peak of a large sweep for good.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes two numbers, and may be called at any time.
    let _ = unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1) };
    #[cfg(target_os = "macos")]
    allow_more_files();
    let lock = take_lock(&paths)?;
    let log = paths::open_private(&paths.state("daemon.log")?)?;
    if log.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
        let _ = log.set_len(0);
    }
    tracing_subscriber::fmt()
        .with_writer(Arc::new(log))
        // The complaint about a full disk would go to the same file, and panic.
        .log_internal_errors(false)
        .with_target(false)
        .with_max_level(tracing::Level::INFO)
        .init();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.context("cannot start the daemon's threads")?;
    let outcome = runtime.block_on(serve(paths, ready));
    runtime.shutdown_timeout(Duration::from_millis(200));
    drop(lock);
    outcome
}

/// macOS allows 256 unless asked, and each forwarded connection and session takes some.
#[cfg(target_os = "macos")]
fn allow_more_files() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    const OPEN_MAX: u64 = 10_240;
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(soft, hard)| {
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(OPEN_MAX)), hard)
    });
}

/// A daemon that is stopping keeps the lock a moment longer than its socket.
fn take_lock(paths: &Paths) -> Result<File> {
    let file = paths::open_private(&paths.state("daemon.lock")?)?;
    let (sender, taken) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(file.lock().map(|()| file)));
    let busy = |_| {
        Error::new("another daemon is using this TOW_HOME")
            .hint("stop it with `tow api stop`, or end its process")
    };
    taken
        .recv_timeout(timing::DAEMON_START / 2)
        .map_err(busy)?
        .context("cannot lock the daemon's state")
}

async fn serve(paths: Paths, ready: impl FnOnce()) -> Result<()> {
    let socket = paths.socket()?;
    let services = Services {
        store: Store::open(&paths.state("state.db")?)?,
        sites: Sites::new(paths.clone()),
        claims: Default::default(),
        notices: Default::default(),
        paths,
    };
    let key = hosts::host_key(&services.paths.state("gateway_key")?)?;
    let ssh = listen(&gateway::socket(&services.paths)?)?;
    let (services, origin) = (Arc::new(services), Arc::new(Origin::of_this_process()));
    let allocations = Allocations::resume(services.clone(), &origin).await?;
    let managed = Managed::resume(services.clone(), origin)?;
    tokio::spawn(crate::work::notify::send_notices(services.clone(), managed.clone()));
    let inside = Inside::resume(services, managed.clone());
    tokio::spawn(gateway::serve(ssh, key, allocations.clone(), inside.clone()));
    let listener = listen(&socket)?;
    let daemon = Arc::new(Daemon {
        allocations,
        managed,
        inside,
        dashboard: Dashboard::default(),
        questions: Questions::default(),
        build: Build::own(),
        started_at: timing::now(),
        socket,
        stop: Notify::new(),
    });
    let mut terminate = signal(SignalKind::terminate()).context("cannot catch signals")?;
    let lock = daemon.services().paths.state("daemon.lock")?;
    tracing::info!(pid = std::process::id(), version = env!("CARGO_PKG_VERSION"), "started");
    ready();

    let serving = tokio::spawn(axum::serve(listener, routes::router(daemon.clone())).into_future());
    tokio::select! {
        _ = serving => {}
        // Long enough for the answer to the request that stops us to go out.
        () = async { daemon.stop.notified().await; tokio::time::sleep(Duration::from_millis(50)).await } => {}
        _ = terminate.recv() => daemon.begin_to_stop(),
        _ = tokio::signal::ctrl_c() => daemon.begin_to_stop(),
        () = replaced(&daemon.socket) => {}
        () = replaced(&lock) => {}
    }
    tracing::info!("stopped");
    Ok(())
}

fn listen(socket: &Path) -> Result<UnixListener> {
    let _ = fs::remove_file(socket);
    let failed = format!("cannot listen on {}", socket.display());
    let listener = UnixListener::bind(socket).context(&failed)?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600)).context(&failed)?;
    Ok(listener)
}

/// Ends when the file is deleted: a daemon that no command can reach must not linger.
async fn replaced(path: &Path) {
    let identity = || fs::metadata(path).ok().map(|metadata| metadata.ino());
    let own = identity();
    while identity() == own {
        tokio::time::sleep(timing::DAEMON_SELF_CHECK).await;
    }
}
