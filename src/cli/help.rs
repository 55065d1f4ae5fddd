//! The groups in which `tow --help` lists its commands. clap itself has only one list.

use std::ffi::OsString;

use clap::Command;

const GROUPS: [(&str, &[&str]); 8] = [
    ("Set up", &["init", "check", "gpus", "local"]),
    ("Hold nodes", &["launch", "status", "autostop", "stop", "start", "down"]),
    ("Run jobs on them", &["exec", "queue", "logs", "wait", "cancel"]),
    ("Work on them", &["shell", "sync", "gather", "forward", "context", "apply", "kill"]),
    ("Run batch jobs and sweeps", &["jobs", "sbatch"]),
    ("Watch and debug", &["top", "usage", "dashboard", "debug", "profile"]),
    ("Task files and storage", &["validate", "render", "convert", "storage", "clean"]),
    ("Other", &["ssh", "api", "completions", "skill"]),
];

/// Leaves the groups out for a line that names a command, since that can show only the command's own help.
pub fn for_line(tow: Command, line: &[OsString]) -> Command {
    let names_command = line.get(1).is_some_and(|word| tow.find_subcommand(word).is_some());
    if names_command { tow } else { with_groups(tow) }
}

pub fn with_groups(tow: Command) -> Command {
    let (header, literal) = (*tow.get_styles().get_header(), *tow.get_styles().get_literal());
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (group, names) in GROUPS {
        template += &format!("\n{header}{group}:{header:#}\n");
        for name in names {
            let about = tow.find_subcommand(name).and_then(Command::get_about);
            let about = about.map(ToString::to_string).unwrap_or_default();
            template += &format!("  {literal}{name:11}{literal:#}  {about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}\n\n");
    tow.help_template(
        template
            + "`tow help COMMAND` shows its flags. With no cluster, begin with `tow local up`.",
    )
}

#[test]
fn each_command_is_in_one_group() {
    let tow = super::command();
    let shown = tow.get_subcommands().filter(|command| !command.is_hide_set());
    let mut lists =
        [Vec::from_iter(shown.map(Command::get_name)), GROUPS.map(|group| group.1).concat()];
    lists.iter_mut().for_each(|list| list.sort_unstable());
    assert_eq!(lists[0], lists[1]);
}

#[test]
fn every_way_to_the_main_help_shows_the_groups() {
    use clap::CommandFactory;

    for line in ["tow", "tow -h", "tow --help", "tow help", "tow --help launch"] {
        let words = Vec::from_iter(line.split(' ').map(OsString::from));
        let help = for_line(super::Cli::command(), &words).try_get_matches_from(&words);
        assert!(help.unwrap_err().to_string().contains("Hold nodes:"), "{line}");
    }
}
