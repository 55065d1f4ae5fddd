//! `kubectl port-forward`, for SUNK with no LoadBalancer. Each connection has its own, so one
//! that dies is replaced when the connection is.

use tokio_util::task::AbortOnDropHandle;

use super::process;
use crate::base::caller::Origin;
use crate::base::error::{Error, Result};
use crate::model::settings::Kubernetes;

/// A port of 127.0.0.1 that leads to `port` of the login service, for as long as the handle lives.
pub async fn forward(
    cluster: &Kubernetes,
    port: u16,
    origin: &Origin,
) -> Result<(u16, AbortOnDropHandle<()>)> {
    let (namespace, ports) = (format!("--namespace={}", cluster.namespace), format!(":{port}"));
    let context = cluster.context.as_ref().map(|name| format!("--context={name}"));
    let mut words = vec!["kubectl", "port-forward", &namespace];
    words.extend(context.as_deref());
    words.extend(["--address=127.0.0.1", &cluster.target, &ports]);
    let mut pipe = process::pipe(process::tethered(&words, origin))?;
    let local = pipe
        .expect(|text| {
            text.split_once("Forwarding from 127.0.0.1:")?.1.split_once(' ')?.0.parse().ok()
        })
        .await;
    let local = local.map_err(|complaints| {
        Error::no_answer("kubectl port-forward failed").quoting(&complaints).hint(format!(
            "check the setting `kubernetes`, and that this works: {}",
            crate::base::shell::join(&words)
        ))
    })?;
    Ok((local, pipe.keep_running()))
}
