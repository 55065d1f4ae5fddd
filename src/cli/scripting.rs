//! `-o json` and `-o id` of the commands that submit work, and their errors as JSON.

use std::ffi::OsString;
use std::io::Write;
use std::sync::OnceLock;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, CommandFactory};
use serde::Serialize;

use super::{Cli, output, task_args, terminal};
use crate::base::error::Error;

/// Whether an error is to be JSON, once the command has read its flags.
static WANTS_JSON: OnceLock<bool> = OnceLock::new();

#[derive(clap::Args)]
pub struct SubmitOutput {
    /// Like -d, and print only this to stdout; with json, an error is JSON too
    #[arg(id = "output", short = 'o', long = "output", value_name = "FORMAT", ignore_case = true)]
    format: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Id,
}

impl SubmitOutput {
    /// Also settles the form of any later error.
    pub fn choose(&self) -> Option<Format> {
        let _ = WANTS_JSON.set(self.format == Some(Format::Json));
        self.format
    }
}

impl Format {
    pub fn print(self, reply: &impl Serialize, ids: &[u32]) {
        match self {
            Self::Json => output::json(reply),
            Self::Id => terminal::print(ids.iter().map(|id| format!("{id}\n")).collect::<String>()),
        }
    }
}

/// Prints the error that ends a command as JSON, if that was asked for.
pub fn report(error: &Error) {
    if *WANTS_JSON.get_or_init(|| asks_for_json(&Vec::from_iter(std::env::args_os()))) {
        print_error(error);
    }
}

/// Ends a command whose line could not be read.
pub fn refuse(mut error: clap::Error, line: &[OsString]) -> ! {
    // clap's own tip, to put `--` first, would make the flag the script's name.
    if error.kind() == ErrorKind::UnknownArgument
        && line.get(1).is_some_and(|word| word == "sbatch")
    {
        let tip = "sbatch's other options go in the script's #SBATCH lines".into();
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip]));
    }
    if error.use_stderr() && asks_for_json(line) {
        print_error(&usage_error(&error));
    }
    error.exit()
}

/// The exit code must stay the error's own, even if nobody reads this.
fn print_error(error: &Error) {
    let text = output::json_text(&serde_json::json!({"error": error}));
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// The first paragraph of clap's message, which is followed by the usage.
fn usage_error(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let mut lines = text.lines().map(str::trim).take_while(|line| !line.is_empty());
    let message = lines.next().unwrap_or_default().trim_start_matches("error: ");
    let tip = text.lines().find_map(|line| line.trim().strip_prefix("tip: "));
    Error::usage(message).details(lines).hint(tip.unwrap_or("--help lists the flags"))
}

/// Whether a line that may be wrong gives `-o json` to a command that submits, and not to the user's own program.
fn asks_for_json(line: &[OsString]) -> bool {
    let mut words = line.iter().skip(1).map(|word| word.to_string_lossy()).peekable();
    let all = Cli::command();
    let mut command = &all;
    while let Some(inner) = words.peek().and_then(|word| command.find_subcommand(&**word)) {
        command = inner;
        words.next();
    }
    let takes_id = |arg: &Arg| arg.get_possible_values().iter().any(|own| own.get_name() == "id");
    if !command.get_arguments().any(|arg| arg.get_id() == "output" && takes_id(arg)) {
        return false;
    }
    let (mut is_json, mut may_be_name) = (false, command.get_name() == "exec");
    while let Some(word) = words.next().filter(|word| word != "--") {
        if !word.starts_with('-') {
            if !task_args::is_task_file(&word) && !std::mem::take(&mut may_be_name) {
                break;
            }
            continue;
        }
        let (flag, attached) = last_flag(command, &word);
        let takes_value = flag.is_none_or(|flag| flag.get_action().takes_values());
        let value = attached.map(String::from).or_else(|| {
            words.next_if(|next| takes_value && !next.starts_with('-')).map(String::from)
        });
        match flag.map(|flag| flag.get_id().as_str()) {
            Some("output") => is_json = value.is_some_and(|own| own.eq_ignore_ascii_case("json")),
            Some("cluster") => may_be_name = false,
            _ => {}
        }
    }
    is_json
}

/// The flag that a word such as `--output=json` or `-yojson` ends in, if it is known, and a value that is part of the word.
fn last_flag<'a>(command: &'a Command, word: &'a str) -> (Option<&'a Arg>, Option<&'a str>) {
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) =
            long.split_once('=').map_or((long, None), |(name, own)| (name, Some(own)));
        return (command.get_arguments().find(|arg| arg.get_long() == Some(name)), value);
    }
    let mut flag = None;
    for (at, letter) in word.char_indices().skip(1) {
        flag = command.get_arguments().find(|arg| arg.get_short() == Some(letter));
        if flag.is_some_and(|flag| flag.get_action().takes_values()) {
            let rest = word[at + letter.len_utf8()..].trim_start_matches('=');
            return (flag, Some(rest).filter(|rest| !rest.is_empty()));
        }
    }
    (flag, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_towlines_own_flag_asks_for_json() {
        let asks = |line: &str| asks_for_json(&Vec::from_iter(line.split(' ').map(OsString::from)));
        for line in [
            "tow launch -o json",
            "tow launch --bogus 3 -yojson",
            "tow launch -c dev task.yaml --output=JSON --gpus",
            "tow exec dev -o json --raw true",
            "tow jobs launch --num-jobs many -o json true",
        ] {
            assert!(asks(line), "{line}");
        }
        for line in [
            "tow launch -o id",
            "tow launch -y kubectl get pods -o json",
            "tow exec dev kubectl -o json",
            "tow exec -c dev kubectl -o json",
            "tow exec dev -- -o json",
            "tow status --bogus -o json",
            "tow -o json",
        ] {
            assert!(!asks(line), "{line}");
        }
    }
}
