//! `completions`: the shell asks `tow` itself at each Tab, so the script is never out of date.

use std::ffi::OsStr;

use clap_complete::engine::ValueCompleter;
use clap_complete::env::Shells;
use clap_complete::{
    ArgValueCandidates, ArgValueCompleter, CompleteEnv, CompletionCandidate, PathCompleter,
};

use super::{Context, terminal};
use crate::api::{self, Words};
use crate::base::error::{Context as _, Result};
use crate::base::paths::Paths;
use crate::base::text;
use crate::store::contexts;

const VARIABLE: &str = "TOW_COMPLETE";

#[derive(clap::Args)]
#[command(after_help = "\
bash, in ~/.bashrc:                    source <(tow completions bash)
zsh, in ~/.zshrc after compinit:       source <(tow completions zsh)
fish, in ~/.config/fish/config.fish:   tow completions fish | source")]
pub struct Args {
    /// The shell that is to read it
    #[arg(value_parser = ["bash", "zsh", "fish"])]
    shell: String,
}

pub fn run(args: Args) -> Result<u8> {
    let mut script = Vec::new();
    if let Some(shell) = Shells::builtins().completer(&args.shell) {
        let written = shell.write_registration(VARIABLE, "tow", "tow", "tow", &mut script);
        written.context("cannot write the script")?;
    }
    terminal::print_raw(script);
    Ok(0)
}

/// Ends the program, if it was run for a Tab.
pub fn answer_shell() {
    CompleteEnv::with_factory(super::command).var(VARIABLE).complete();
}

pub fn allocations() -> ArgValueCandidates {
    ArgValueCandidates::new(names)
}

pub fn allocations_or_files() -> ArgValueCompleter {
    or_files(names)
}

pub fn managed_jobs_or_files() -> ArgValueCompleter {
    or_files(|| candidates(Words::ManagedJobs))
}

fn or_files(words: fn() -> Vec<CompletionCandidate>) -> ArgValueCompleter {
    ArgValueCompleter::new(move |typed: &OsStr| {
        let mut found = starting_with(typed, words());
        found.extend(PathCompleter::any().complete(typed));
        found
    })
}

/// The jobs of the allocation that the line names. Until it names one: allocations, and the context's jobs.
pub fn allocations_or_jobs() -> ArgValueCompleter {
    ArgValueCompleter::new(|typed: &OsStr| {
        let mut found = names();
        let named = named_on_line(typed, &found);
        found.retain(|_| named.is_none());
        found.extend(jobs_of(named));
        starting_with(typed, found)
    })
}

/// The jobs of the allocation that the line names, or else the context's.
pub fn jobs() -> ArgValueCompleter {
    ArgValueCompleter::new(|typed: &OsStr| {
        starting_with(typed, jobs_of(named_on_line(typed, &names())))
    })
}

fn named_on_line(typed: &OsStr, names: &[CompletionCandidate]) -> Option<String> {
    let is_name = |word: &_| word != typed && names.iter().any(|own| own.get_value() == word);
    // The shell's line follows `tow --`, and begins with `tow COMMAND`.
    std::env::args_os().skip(4).find(is_name)?.into_string().ok()
}

fn jobs_of(named: Option<String>) -> Vec<CompletionCandidate> {
    let name = named.or_else(|| contexts::current(&Paths::from_env().ok()?).ok()?);
    name.map(|name| candidates(Words::Jobs(name))).unwrap_or_default()
}

pub fn words(kind: Words) -> ArgValueCandidates {
    ArgValueCandidates::new(move || candidates(kind.clone()))
}

fn starting_with(typed: &OsStr, mut all: Vec<CompletionCandidate>) -> Vec<CompletionCandidate> {
    all.retain(|own| own.get_value().as_encoded_bytes().starts_with(typed.as_encoded_bytes()));
    all
}

fn names() -> Vec<CompletionCandidate> {
    ask(api::Names {}).into_iter().map(CompletionCandidate::new).collect()
}

/// Names from a cluster reach the command line, so only plain ones are offered.
fn candidates(kind: Words) -> Vec<CompletionCandidate> {
    let all = ask(api::Complete { kind }).into_iter();
    all.filter(|(word, _)| crate::base::shell::quote(word) == *word)
        .map(|(word, remark)| {
            let remark = Some(text::printable_line(remark.trim())).filter(|own| !own.is_empty());
            CompletionCandidate::new(word).help(remark.map(Into::into))
        })
        .collect()
}

/// Nothing may be printed in the middle of the user's line, so a failure only offers nothing.
fn ask<R: api::Request<Reply: Default>>(request: R) -> R::Reply {
    let ask = || Context::new(Paths::from_env()?)?.call(request);
    ask().unwrap_or_default()
}
