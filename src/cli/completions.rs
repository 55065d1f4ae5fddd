//! `completions`: the shell asks `tow` itself at each Tab, so the script is never out of date.

use std::ffi::OsStr;

use clap::CommandFactory;
use clap_complete::engine::ValueCompleter;
use clap_complete::env::Shells;
use clap_complete::{
    ArgValueCandidates, ArgValueCompleter, CompleteEnv, CompletionCandidate, PathCompleter,
};

use super::{Cli, Context, terminal};
use crate::api;
use crate::base::error::{Context as _, Result};
use crate::base::paths::Paths;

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
    CompleteEnv::with_factory(Cli::command).var(VARIABLE).complete();
}

pub fn allocations() -> ArgValueCandidates {
    ArgValueCandidates::new(names)
}

pub fn allocations_or_files() -> ArgValueCompleter {
    ArgValueCompleter::new(|typed: &OsStr| {
        let mut found = names();
        found.retain(|name| {
            name.get_value().as_encoded_bytes().starts_with(typed.as_encoded_bytes())
        });
        found.extend(PathCompleter::any().complete(typed));
        found
    })
}

fn names() -> Vec<CompletionCandidate> {
    let ask = || Context::new(Paths::from_env()?)?.call(api::Names {});
    ask().unwrap_or_default().into_iter().map(CompletionCandidate::new).collect()
}
