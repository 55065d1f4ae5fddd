//! `context`: the allocation that a directory's commands mean when they name none.

use super::terminal::{print, say};
use super::{Context, output};
use crate::api;
use crate::base::error::{Error, Result};
use crate::base::paths::Paths;
use crate::model::name::check_name;
use crate::store::contexts;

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

pub fn choose(paths: &Paths, name: &str) -> Result<()> {
    contexts::choose(paths, name)?;
    say(format_args!("Commands in this directory now mean {name} when they name no allocation."));
    Ok(())
}

impl Context {
    /// The name that was given, or else the directory's.
    pub(super) fn name(&self, given: Option<String>) -> Result<String> {
        let own = if given.is_some() { given } else { contexts::current(&self.client.paths)? };
        own.ok_or_else(|| {
            Error::usage("no allocation is named")
                .hint("name one, or choose this directory's with `tow context use NAME`")
        })
    }

    /// Likewise for a command that takes several. Empty stands for all.
    pub(super) fn names(&self, given: Vec<String>, all: bool) -> Result<Vec<String>> {
        if all || !given.is_empty() { Ok(given) } else { Ok(vec![self.name(None)?]) }
    }

    /// Splits `[NAME] JOB...`. A name starts with a letter, and a glob with no digit.
    pub(super) fn name_and_jobs(&self, mut words: Vec<String>) -> Result<(String, Vec<u32>)> {
        let named =
            words.first().is_some_and(|word| !word.starts_with(|c: char| c.is_ascii_digit()));
        let name = self.name(named.then(|| words.remove(0)))?;
        let number = |word: &String| {
            word.parse().map_err(|_| {
                Error::usage(format!("`{word}` is not a job's number"))
                    .hint(format!("`tow queue {name}` lists them"))
            })
        };
        let jobs = words.iter().map(number).collect::<Result<_>>()?;
        Ok((name, jobs))
    }
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let paths = context.client.paths.clone();
    match args.command.or(args.name.map(|name| Command::Use { name })) {
        None => print(context.name(None)? + "\n"),
        Some(Command::Use { name }) => {
            check_name(name.clone())?;
            if !context.call(api::Names {})?.contains(&name) {
                super::terminal::warn(format_args!(
                    "there is no allocation named `{name}` yet; `tow apply FILE` makes it"
                ));
            }
            choose(&paths, &name)?;
        }
        Some(Command::Ls(format)) => {
            let all = contexts::all(&paths)?;
            match format.is_json() {
                true => output::json(&all),
                false => print(output::table(
                    &["ALLOCATION", "DIRECTORY"],
                    all.into_iter().map(|(at, name)| vec![name, at]),
                )),
            }
        }
        Some(Command::Rm { name }) => contexts::forget(&paths, name.as_deref())?,
    }
    Ok(0)
}
