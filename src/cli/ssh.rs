//! `ssh SITE`: a shell or a command on a login node, through the daemon's connection.

use std::io::IsTerminal;

use super::completions;
use super::{Context, session};
use crate::api;
use crate::api::Words;
use crate::base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// A site from `tow check`
    #[arg(add = completions::words(Words::Sites))]
    site: String,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// As with ssh, your shell there reads these words; a login shell if left out
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

pub fn run(Args { site, tty, command }: Args, context: &mut Context) -> Result<u8> {
    let command = (!command.is_empty()).then(|| command.join(" "));
    let tty = tty || (command.is_none() && std::io::stdin().is_terminal());
    session::with_ticket(&context.call(api::SiteAttach { site, command })?, tty, context)
}
