//! For a user who is already on a login node.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{BASH, Connection, Pipe, process};
use crate::base::caller::Origin;
use crate::base::error::Result;

pub struct Here(pub Arc<Origin>);

impl Connection for Here {
    fn start_bash(&self) -> BoxFuture<'_, Result<Option<Pipe>>> {
        // The caller's own variables may be secrets, which must not ride into every later job.
        let mut origin = (*self.0).clone();
        let login =
            ["HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "LD_LIBRARY_PATH", "KRB5CCNAME"];
        origin
            .env
            .retain(|name, _| login.contains(&name.as_str()) || name.starts_with("SLURM_CONF"));
        Box::pin(async move { process::pipe(process::shell_command(BASH, &origin)).map(Some) })
    }

    fn is_closed(&self) -> bool {
        false
    }

    fn needed_a_person(&self) -> bool {
        false
    }
}
