//! `context`: the allocation that a directory's commands mean when they name none.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::terminal::{print, say};
use super::{Context, output};
use crate::api;
use crate::error::{Context as _, Error, Result};
use crate::paths::{self, Paths};

const VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    /// The same as `use NAME`; with nothing, prints this directory's
    #[arg(add = super::completions::allocations())]
    name: Option<String>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make an allocation the default here and in the directories below
    #[command(alias = "create")]
    Use {
        /// The allocation
        #[arg(add = super::completions::allocations())]
        name: String,
    },
    /// List every directory's
    #[command(alias = "list")]
    Ls(output::Output),
    /// Forget this directory's, or with NAME every one that has it; no nodes are released
    Rm { name: Option<String> },
}

#[derive(Serialize, Deserialize)]
struct Contexts {
    version: u32,
    directories: BTreeMap<String, String>,
}

fn file(paths: &Paths) -> PathBuf {
    paths.home.join("contexts.json")
}

fn here() -> Result<PathBuf> {
    std::env::current_dir().context("cannot tell the current directory")
}

impl Contexts {
    fn read(paths: &Paths) -> Result<Self> {
        let Some(bytes) = paths::read_small(&file(paths))? else {
            return Ok(Self { version: VERSION, directories: BTreeMap::new() });
        };
        serde_json::from_slice(&bytes).ok().filter(|own: &Self| own.version <= VERSION).ok_or_else(
            || {
                Error::new(format!("{} is damaged, or from a newer tow", file(paths).display()))
                    .hint("remove it, and choose again with `tow context use`")
            },
        )
    }

    fn change(paths: &Paths, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let turn = paths::open_private(&paths.state("contexts.lock")?)?;
        turn.lock().context("cannot lock the contexts")?;
        let mut all = Self::read(paths)?;
        change(&mut all)?;
        paths::replace(
            &file(paths),
            &serde_json::to_vec_pretty(&all).context("cannot write the contexts")?,
        )
    }

    /// The nearest directory that has one, and its allocation.
    fn nearest(&self) -> Result<Option<(String, String)>> {
        let found = here()?
            .ancestors()
            .find_map(|path| self.directories.get_key_value(path.to_string_lossy().as_ref()));
        Ok(found.map(|(directory, name)| (directory.clone(), name.clone())))
    }
}

pub fn current(paths: &Paths) -> Result<Option<String>> {
    Ok(Contexts::read(paths)?.nearest()?.map(|(_, name)| name))
}

pub fn choose(paths: &Paths, name: &str) -> Result<()> {
    Contexts::change(paths, |all| {
        all.directories.insert(here()?.to_string_lossy().into(), name.into());
        Ok(())
    })
    .inspect(|()| {
        say(format_args!(
            "Commands in this directory now mean {name} when they name no allocation."
        ))
    })
}

impl Context {
    /// The name that was given, or else the directory's.
    pub(super) fn name(&self, given: Option<String>) -> Result<String> {
        let own = if given.is_some() { given } else { current(&self.client.paths)? };
        own.ok_or_else(|| {
            Error::usage("no allocation is named")
                .hint("name one, or choose this directory's with `tow context use NAME`")
        })
    }

    /// Likewise for a command that takes several. Empty stands for all.
    pub(super) fn names(&self, given: Vec<String>, all: bool) -> Result<Vec<String>> {
        if all || !given.is_empty() { Ok(given) } else { Ok(vec![self.name(None)?]) }
    }
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let paths = context.client.paths.clone();
    match args.command.or(args.name.map(|name| Command::Use { name })) {
        None => print(context.name(None)? + "\n"),
        Some(Command::Use { name }) => {
            api::check_name(name.clone())?;
            if !context.call(api::Names)?.contains(&name) {
                super::terminal::warn(format_args!(
                    "there is no allocation named `{name}` yet; `tow apply FILE` makes it"
                ));
            }
            choose(&paths, &name)?;
        }
        Some(Command::Ls(format)) => {
            let all = Contexts::read(&paths)?.directories;
            match format.is_json() {
                true => output::json(&all),
                false => print(output::table(
                    &["ALLOCATION", "DIRECTORY"],
                    all.into_iter().map(|(at, name)| vec![name, at]),
                )),
            }
        }
        Some(Command::Rm { name }) => Contexts::change(&paths, |all| {
            let (before, nearest) = (all.directories.len(), all.nearest()?.map(|(at, _)| at));
            all.directories.retain(|at, own| {
                if name.is_some() {
                    Some(&*own) != name.as_ref()
                } else {
                    Some(at) != nearest.as_ref()
                }
            });
            let none =
                || Error::new("there is no such context").hint("`tow context ls` lists them");
            (all.directories.len() < before).then_some(()).ok_or_else(none)
        })?,
    }
    Ok(0)
}
