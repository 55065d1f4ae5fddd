//! Runs ssh for a session that goes through the daemon's gateway. OpenSSH looks after the terminal.

use std::io::IsTerminal;

use super::Context;
use crate::api;
use crate::base::caller::Origin;
use crate::base::error::Result;
use crate::base::spawn;
use crate::ssh::hosts::{Hosts, host_name};

/// Whether a session gets a terminal on the cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tty {
    /// ssh carries each stream as it is.
    Never,
    /// Only if this command has one.
    IfLocal,
    Always,
}

impl Tty {
    fn ssh_flag(self) -> &'static str {
        match self {
            Self::Never => "-T",
            Self::IfLocal => "-t",
            Self::Always => "-tt",
        }
    }
}

/// Runs a session on one of an allocation's nodes, and returns its status.
pub fn in_allocation(request: api::Attach, tty: Tty, context: &mut Context) -> Result<u8> {
    let name = request.name.clone();
    let api::Attached { node, ticket } = context.call(request)?;
    let hosts = Hosts { paths: &context.client.paths, origin: &Origin::default() };
    let file = hosts.file().display().to_string();
    let host = format!("{}.tow", host_name(&name, node));
    ssh(&["-F", &file], tty, &host, &ticket)
}

/// Runs a session that the daemon has prepared in a job or on a login node, and returns its status.
pub fn with_ticket(ticket: &str, wants_tty: bool, context: &Context) -> Result<u8> {
    let hosts = Hosts { paths: &context.client.paths, origin: &Origin::default() };
    let options = hosts.ticket_options(ticket)?;
    let options = Vec::from_iter(options.iter().map(String::as_str));
    // The ticket says where and what, so the host and the command are only placeholders.
    ssh(&options, if wants_tty { Tty::Always } else { Tty::Never }, "towline", "session")
}

/// Only a session with a terminal at both ends writes straight to this command's output.
fn ssh(options: &[&str], tty: Tty, host: &str, command: &str) -> Result<u8> {
    let arguments = [options, &["-oLogLevel=ERROR", tty.ssh_flag(), host, command]].concat();
    match tty != Tty::Never && std::io::stdout().is_terminal() {
        true => spawn::ssh(&arguments),
        false => spawn::ssh_in_pipeline(&arguments),
    }
}
