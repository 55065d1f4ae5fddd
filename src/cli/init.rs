use std::io::IsTerminal;

use super::terminal::say;
use super::{Context, check};
use crate::api::Listener;
use crate::base::caller::{Origin, Question};
use crate::base::error::{Error, Result};
use crate::site;
use crate::site::NewSite;

#[derive(clap::Args)]
pub struct Args {
    /// The site's name; asked for if left out
    name: Option<String>,
    /// Copy this Host of ~/.ssh/config
    #[arg(long, value_name = "ALIAS")]
    from_ssh: Option<String>,
    /// The login node's name or address
    #[arg(long)]
    host: Option<String>,
    /// Your user name there
    #[arg(long)]
    user: Option<String>,
    /// Its SSH port
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The private key; your agent and usual keys if left out
    #[arg(long, value_name = "FILE")]
    identity_file: Option<String>,
    /// A jump host, as for `ssh -J`
    #[arg(long, value_name = "HOST")]
    proxy_jump: Option<String>,
}

pub fn run(mut args: Args, context: &mut Context) -> Result<u8> {
    let origin = Origin::of_this_process();
    let mut ask = |question: &str| -> Result<Option<String>> {
        if !std::io::stdin().is_terminal() {
            return Ok(None);
        }
        Ok(Some(context.terminal.ask(Question::Text, question)?.trim().to_string())
            .filter(|answer| !answer.is_empty()))
    };
    let missing = || {
        Error::usage("init needs a name, and a host")
            .hint("for example: tow init mycluster --host login.example.org --user me")
    };
    let name = match args.name.or(args.from_ssh.clone()) {
        Some(name) => name,
        None => ask("A name for the site, or a Host of ~/.ssh/config: ")?.ok_or_else(missing)?,
    };
    if args.host.is_none() && args.from_ssh.is_none() {
        if site::is_ssh_alias(&name, &origin)? {
            args.from_ssh = Some(name.clone());
        } else {
            args.host = Some(ask("Login node: ")?.ok_or_else(missing)?);
            args.user = args.user.map_or_else(
                || ask("User there (empty for the same as here): "),
                |user| Ok(Some(user)),
            )?;
            args.identity_file = args.identity_file.map_or_else(
                || ask("Key file (empty for your usual keys): "),
                |file| Ok(Some(file)),
            )?;
        }
    }
    let key = args
        .identity_file
        .map(|file| origin.resolve(&file).display().to_string().replace('%', "%%"));
    let values = [
        ("HostName", args.host),
        ("User", args.user),
        ("Port", args.port.map(|port| port.to_string())),
        ("IdentityFile", key),
        ("ProxyJump", args.proxy_jump),
    ];
    let values =
        values.into_iter().filter_map(|(keyword, value)| Some((keyword, value?))).collect();
    NewSite { name: &name, values, from_ssh: args.from_ssh.as_deref() }.add(&origin)?;
    say(format_args!("Added {name} to {}.", origin.sites_file().display()));
    check::run(check::Args::of(name), context)
}
