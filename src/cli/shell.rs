//! `shell`, and the two ends of the way through ssh.

use std::io::{IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::task_args::VariableArgs;
use super::{Context, down, selectors};
use crate::api;
use crate::api::{Entry, TaskRequest};
use crate::base::caller::Origin;
use crate::base::error::{Context as _, Result};
use crate::base::paths::Paths;
use crate::base::spawn;
use crate::daemon::gateway;
use crate::model::task::Overrides;
use crate::ssh::hosts::{Hosts, TICKET_PREFIX, host_name};

#[derive(clap::Args)]
pub struct Args {
    /// The allocation; this directory's context if left out
    #[arg(add = super::completions::allocations())]
    name: Option<String>,
    /// The directory on the node to start in; the workdir if left out
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Release the allocation when the shell ends
    #[arg(long)]
    kill: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    place: selectors::One,
}

#[derive(clap::Args)]
pub struct ProxyArgs {
    home: PathBuf,
    name: String,
    node: u32,
    host: String,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let name = context.name(args.name)?;
    let overrides = Overrides { fields: Vec::new(), variables: args.variables.read()? };
    let task = TaskRequest { entry: Entry::Command(String::new()), overrides, config: Vec::new() };
    let code = attach(
        api::Attach {
            name: name.clone(),
            task,
            ranks: args.place.into(),
            cwd: args.cwd,
            sync: false,
        },
        false,
        context,
    )?;
    if args.kill {
        down::kill(Some(name), context)?;
    }
    Ok(code)
}

/// OpenSSH looks after the terminal. `insist` makes one on the node even if there is none here.
pub fn attach(request: api::Attach, insist: bool, context: &mut Context) -> Result<u8> {
    enter(request, if insist { "-tt" } else { "-t" }, context)
}

/// A session with no terminal, in which ssh carries each stream as it is.
pub fn raw(request: api::Attach, context: &mut Context) -> Result<u8> {
    enter(request, "-T", context)
}

/// `terminal` is ssh's flag for one, or for none.
fn enter(request: api::Attach, terminal: &str, context: &mut Context) -> Result<u8> {
    let name = request.name.clone();
    let api::Attached { node, ticket } = context.call(request)?;
    let hosts = Hosts { paths: &context.client.paths, origin: &Origin::default() };
    let (file, host) =
        (hosts.file().display().to_string(), format!("{}.tow", host_name(&name, node)));
    ssh(&["-F", &file, "-oLogLevel=ERROR", terminal, &host, &ticket], terminal != "-T")
}

/// Only a session with a terminal at both ends writes straight to this one's output.
fn ssh(arguments: &[&str], tty: bool) -> Result<u8> {
    match tty && std::io::stdout().is_terminal() {
        true => spawn::ssh(arguments),
        false => spawn::ssh_in_pipeline(arguments),
    }
}

/// Runs the session that the daemon has got ready, and returns its status.
pub fn use_ticket(ticket: &str, tty: bool, context: &Context) -> Result<u8> {
    let hosts = Hosts { paths: &context.client.paths, origin: &Origin::default() };
    let options = hosts.ticket_options(ticket)?;
    // The ticket says where and what, so the last two words only keep the places of a host and a command.
    let rest = ["-oLogLevel=ERROR", if tty { "-tt" } else { "-T" }, "towline", "session"];
    ssh(&options.iter().map(String::as_str).chain(rest).collect::<Vec<_>>(), tty)
}

/// ssh's ProxyCommand.
pub fn proxy(ProxyArgs { home, name, node, host }: ProxyArgs) -> Result<u8> {
    let mut context = Context::new(Paths { home })?;
    if !name.starts_with(TICKET_PREFIX) {
        context.call(api::Connect { name: name.clone(), host })?;
    }
    let failed = "cannot reach the daemon's gateway";
    let mut socket =
        UnixStream::connect(gateway::socket(&context.client.paths)?).context(failed)?;
    let header = serde_json::to_string(&gateway::Destination { name, node }).context(failed)?;
    writeln!(socket, "{header}").context(failed)?;
    let mut sender = socket.try_clone().context(failed)?;
    std::thread::spawn(move || {
        copy(std::io::stdin().lock(), &mut sender);
        sender.shutdown(std::net::Shutdown::Both)
    });
    copy(socket, std::io::stdout().lock());
    Ok(0)
}

fn copy(mut from: impl Read, mut to: impl Write) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if to.write_all(&buffer[..length]).and_then(|()| to.flush()).is_err() {
            return;
        }
    }
}
