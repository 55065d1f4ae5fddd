use std::num::NonZeroU16;

use super::terminal::{print, say};
use super::{Context, output, selectors};
use crate::api;
use crate::base::error::{Error, Result};
use crate::model::state::PortForward;

#[derive(clap::Args)]
#[command(override_usage = "tow forward [OPTIONS] [NAME] [[LOCAL:]PORT]...")]
pub struct Args {
    /// The allocation, unless it is this directory's context; then ports. With none, lists the forwards
    #[arg(value_name = "NAME|[LOCAL:]PORT", add = super::completions::allocations())]
    words: Vec<String>,
    /// Close these forwards instead
    #[arg(long)]
    remove: bool,
    #[command(flatten)]
    output: output::Output,
    #[command(flatten)]
    place: selectors::One,
}

/// Each word is `[LOCAL:]PORT`.
pub fn ports(words: &[String]) -> Result<Vec<(Option<NonZeroU16>, NonZeroU16)>> {
    let ports = words.iter().map(|word| {
        let number = |text: &str| text.parse::<NonZeroU16>().ok();
        let pair = match word.split_once(':') {
            Some((local, remote)) => number(local).map(Some).zip(number(remote)),
            None => number(word).map(|remote| (None, remote)),
        };
        pair.ok_or_else(|| {
            Error::usage(format!("`{word}` is not a port"))
                .hint("write 8888, or 9000:8888 to choose the local one")
        })
    });
    ports.collect()
}

pub fn run(mut args: Args, context: &mut Context) -> Result<u8> {
    let named = args.words.first().is_some_and(|word| word.starts_with(char::is_alphabetic));
    let name = context.name(named.then(|| args.words.remove(0)))?;
    let ports = ports(&args.words)?;
    let listing = ports.is_empty();
    let all = context.call(api::Forwards {
        name: name.clone(),
        ports,
        ranks: args.place.into(),
        remove: args.remove,
    })?;
    if args.output.is_json() {
        output::json(&all);
    } else if listing && all.is_empty() {
        say(format_args!("Nothing is forwarded. `tow forward {name} 8888` adds a port."));
    } else if listing {
        let row = |own: &PortForward| {
            vec![
                format!("localhost:{}", own.local),
                crate::ssh::hosts::host_name(&name, own.node),
                own.remote.to_string(),
            ]
        };
        print(output::table(&["LOCAL", "HOST", "PORT"], all.iter().map(row)));
    }
    Ok(0)
}
