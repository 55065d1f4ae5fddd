//! How a site is reached.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Connection, local, openssh, ssh};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::model::settings::{Scope, Transport};
use crate::ssh::config::{Entry, Route};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Access {
    pub entry: Entry,
    /// The sites file that has the entry.
    pub file: PathBuf,
    /// Never `Auto`.
    pub transport: Transport,
    /// Which of the clusters behind the login node, if not its own.
    pub cluster: Option<String>,
}

impl Access {
    pub fn new(mut entry: Entry, file: PathBuf, settings: &Scope) -> Self {
        let transport = match (settings.transport.unwrap_or(Transport::Auto), &settings.kubernetes)
        {
            (_, Some(cluster)) => {
                entry.route = Route::Kubernetes(cluster.clone());
                Transport::Builtin
            }
            (Transport::Auto, _) if entry.needs_openssh.is_some() => Transport::OpenSsh,
            (Transport::Auto, _) => Transport::Builtin,
            (stated, _) => stated,
        };
        Self { entry, file, transport, cluster: settings.cluster.clone() }
    }

    /// Sets `greeted` once the site is known to be there, though logging in may take a while yet.
    pub(super) async fn connect(
        &self,
        caller: &Caller,
        greeted: &AtomicBool,
    ) -> Result<Arc<dyn Connection>> {
        let connection: Arc<dyn Connection> = match self.transport {
            Transport::Local => Arc::new(local::Here(caller.origin.clone())),
            Transport::OpenSsh => Arc::new(openssh::connect(self, caller, greeted).await?),
            Transport::Builtin | Transport::Auto => {
                Arc::new(ssh::connect(&self.entry, caller, greeted).await?)
            }
        };
        greeted.store(true, Ordering::Relaxed);
        Ok(connection)
    }
}

impl std::fmt::Display for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Entry { user, hostname, port, route, needs_openssh, .. } = &self.entry;
        match (self.transport, route, needs_openssh) {
            (Transport::Local, ..) => write!(f, "this computer, with no SSH"),
            (_, Route::Kubernetes(cluster), _) => {
                write!(f, "{user} through kubectl port-forward {}", cluster.target)
            }
            (Transport::OpenSsh, _, why) => {
                write!(f, "{user}@{hostname} port {port}, with the system's ssh")?;
                why.iter().try_for_each(|keyword| write!(f, " for {keyword}"))
            }
            _ => write!(f, "{user}@{hostname} port {port}"),
        }
    }
}
