//! Keeps docs/cli.md the same as `--help`.

use clap::{Command, CommandFactory};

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
    let mut command = super::Cli::command();
    command.build();
    describe(&mut command, &mut page);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli.md");
    if std::env::var_os("TOW_TEST_UPDATE").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "see the top of docs/cli.md");
}
