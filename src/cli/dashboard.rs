use super::Context;
use super::terminal::{print, say};
use crate::api;
use crate::base::error::Result;
use crate::base::spawn;

#[derive(clap::Args)]
pub struct Args {
    /// The local port; any free one if left out
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Only print the address
    #[arg(long)]
    no_open: bool,
    /// Close the port, and make the address useless
    #[arg(long, conflicts_with_all = ["port", "no_open"])]
    stop: bool,
}

pub fn run(Args { port, no_open, stop }: Args, context: &mut Context) -> Result<u8> {
    if stop {
        context.call(api::CloseDashboard {})?;
        say("The dashboard is closed.");
        return Ok(0);
    }
    let url = context.call(api::OpenDashboard { port })?;
    print(format!("{url}\n"));
    if no_open || !spawn::browser(&url) {
        say("Open that address in a browser on this computer.");
    }
    say("It lets its holder read logs and results, and end jobs, until `tow dashboard --stop`.");
    Ok(0)
}
