//! Keeps docs/cli.md the same as `--help`, and every released command and flag in place.

use std::collections::BTreeSet;
use std::path::Path;

use clap::Command;

fn describe(command: &mut Command, page: &mut String) {
    let help = command.clone().term_width(100).render_help().to_string();
    let lines: Vec<_> = help.trim().lines().map(str::trim_end).collect();
    let name = command.get_bin_name().unwrap_or("tow");
    *page += &format!("\n## {name}\n\n```text\n{}\n```\n", lines.join("\n"));
    let shown = |command: &&mut Command| !command.is_hide_set() && command.get_name() != "help";
    command.get_subcommands_mut().filter(shown).for_each(|command| describe(command, page));
}

#[test]
fn the_cli_reference_is_current() {
    let mut page = "# CLI reference\n\nThis is each command's `--help`. \
        `TOW_TEST_UPDATE=1 cargo test --lib reference` writes it anew.\n"
        .to_string();
    let mut command = super::command();
    command.build();
    describe(&mut command, &mut page);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli.md");
    if std::env::var_os("TOW_TEST_UPDATE").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "see the top of docs/cli.md");
}

/// A line for each way to spell a command, a flag, or a flag's fixed value. Hidden ones count too.
fn spellings(command: &Command, path: &str, lines: &mut BTreeSet<String>) {
    lines.insert(path.into());
    for argument in command.get_arguments() {
        let value = if argument.get_action().takes_values() { " VALUE" } else { "" };
        let longs =
            argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
        let shorts = argument
            .get_short()
            .into_iter()
            .chain(argument.get_all_short_aliases().unwrap_or_default());
        let flags =
            longs.map(|long| format!("--{long}")).chain(shorts.map(|short| format!("-{short}")));
        for word in flags.chain(argument.get_index().map(|index| format!("<{index}>"))) {
            lines.insert(format!("{path} {word}{value}"));
            let choices = argument.get_possible_values().into_iter().filter(|_| !value.is_empty());
            lines.extend(choices.map(|choice| format!("{path} {word} = {}", choice.get_name())));
        }
    }
    for below in command.get_subcommands().filter(|below| below.get_name() != "help") {
        for name in below.get_all_aliases().chain([below.get_name()]) {
            spellings(below, &format!("{path} {name}"), lines);
        }
    }
}

#[test]
fn every_command_and_flag_of_each_release_is_still_taken() {
    let (mut command, mut lines) = (super::command(), BTreeSet::new());
    command.build();
    spellings(&command, "tow", &mut lines);
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/releases");
    if let Some(name) = std::env::var_os("TOW_TEST_RECORD") {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        std::fs::create_dir_all(releases.join(&name)).unwrap();
        std::fs::write(releases.join(name).join("commands.txt"), text).unwrap();
    }
    for release in std::fs::read_dir(releases).unwrap() {
        let path = release.unwrap().path().join("commands.txt");
        let recorded = std::fs::read_to_string(&path).unwrap();
        let lost: Vec<_> = recorded.lines().filter(|line| !lines.contains(*line)).collect();
        assert!(lost.is_empty(), "{} has {lost:#?}", path.display());
    }
}
