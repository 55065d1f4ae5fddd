use indicatif::HumanBytes;

use super::Context;
use super::completions;
use super::output::{self, Output};
use super::terminal::{on_interrupt, print, say};
use crate::api::Words;
use crate::api::{self, StoreView};
use crate::base::error::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the stores of each site
    Ls {
        #[command(flatten)]
        sites: Sites,
        #[arg(short, long, hide = true)]
        verbose: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Delete stores for good
    Delete {
        /// Names or globs
        #[arg(required_unless_present = "all")]
        names: Vec<String>,
        /// Every store
        #[arg(short, long, conflicts_with = "names")]
        all: bool,
        #[command(flatten)]
        sites: Sites,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// Fetch a store's files
    Gather {
        /// The store, or a path in it
        #[arg(value_name = "NAME[/PATH]")]
        remote: String,
        /// A directory here
        #[arg(value_hint = clap::ValueHint::DirPath)]
        local: String,
        #[command(flatten)]
        sites: Sites,
    },
}

#[derive(clap::Args)]
pub struct Sites {
    /// Only on this site
    #[arg(long, value_name = "SITE", add = completions::words(Words::Sites))]
    site: Vec<String>,
}

pub fn run(command: Command, context: &mut Context) -> Result<u8> {
    match command {
        Command::Ls { sites, output, .. } => {
            let stores = context.call(api::StorageList { sites: sites.site })?;
            if output.is_json() {
                output::json(&stores);
            } else if stores.is_empty() {
                say(format_args!(
                    "There are no stores. A task makes one with a file mount that has a `name`."
                ));
            } else {
                print(output::table(
                    &["NAME", "SITE", "SIZE", "CHANGED", "PATH"],
                    stores.into_iter().map(row),
                ));
            }
        }
        Command::Delete { names, all, sites, yes } => {
            context.confirmed(yes, api::StorageDelete { names, all, sites: sites.site })?;
        }
        Command::Gather { remote, local, sites } => {
            on_interrupt(String::new());
            context.call(api::StorageGather { remote, local, sites: sites.site })?;
        }
    }
    Ok(0)
}

fn row(store: StoreView) -> Vec<String> {
    let changed = output::or_dash(store.changed_at.map(output::ago));
    vec![store.name, store.site, HumanBytes(store.bytes).to_string(), changed, store.path]
}
