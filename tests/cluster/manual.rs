//! The commands of the tutorial and the README work, and the manual's links lead somewhere.
//!
//! A fenced block whose first line is `# NAME.EXT` is saved as that file. Any other `sh` block is
//! run. In a `console` block each `$ ` line is run, and must print the lines below it in their order,
//! where `...` stands for any text. A block after `<!-- not run: REASON -->` is left out.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::scripting::shell;
use crate::world::{World, finish, put};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const FENCE: &str = "```";

pub struct Block<'a> {
    language: &'a str,
    pub text: &'a str,
    is_left_out: bool,
}

impl<'a> Block<'a> {
    pub fn file_name(&self) -> Option<&'a str> {
        let comment = self.text.lines().next()?.strip_prefix("# ")?;
        (comment.contains('.') && !comment.contains(' ')).then_some(comment)
    }
}

pub fn blocks(page: &str) -> Vec<Block<'_>> {
    let parts: Vec<_> = page.split(FENCE).collect();
    let with_prose_before = parts.chunks_exact(2).map(|pair| {
        let (language, text) = pair[1].split_once('\n').unwrap();
        let line_before = pair[0].lines().last().unwrap_or_default();
        Block { language, text, is_left_out: line_before.starts_with("<!-- not run: ") }
    });
    with_prose_before.collect()
}

/// Someone who types a page's commands into one terminal.
struct Reader<'a> {
    w: &'a World,
    directory: PathBuf,
    /// Everything that the commands have printed.
    screen: String,
}

impl<'a> Reader<'a> {
    /// Follows a page from its top, and gives the screen.
    fn follow(w: &'a World, page: &str, blocks_left_out: usize) -> String {
        let mut reader = Self { w, directory: w.project(""), screen: String::new() };
        let (left_out, followed): (Vec<_>, Vec<_>) =
            blocks(page).into_iter().partition(|block| block.is_left_out);
        assert_eq!(left_out.len(), blocks_left_out);
        for block in followed {
            match (block.file_name(), block.language) {
                (Some(name), _) => put(&reader.directory.join(name), block.text),
                (None, "sh") => reader.run(block.text, ""),
                (None, "console") => {
                    for step in block.text.strip_prefix("$ ").unwrap().split("\n$ ") {
                        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
                        reader.run(command, shown);
                    }
                }
                (None, _) => panic!("neither a file nor commands:\n{}", block.text),
            }
        }
        reader.screen
    }

    fn run(&mut self, commands: &str, shown: &str) {
        // OpenSSH reads the account's home, not $HOME.
        let ssh = r#"ssh() { command ssh -F ~/.ssh/config "$@"; }"#;
        let script = format!("exec 2>&1\n{ssh}\n{commands}\nprintf %s \"$PWD\" >~/directory");
        let ran = finish(shell(self.w, &script).current_dir(&self.directory), "");
        assert_eq!(ran.code, 0, "{commands}\n{}", ran.stdout);
        assert_eq!(first_missing(shown, &ran.stdout), None, "{commands}\n{}", ran.stdout);
        self.directory = fs::read_to_string(self.w.home.join("directory")).unwrap().into();
        self.screen += &ran.stdout;
    }
}

/// The first of the lines shown that was not printed in its turn. A busy machine prints more lines
/// between them, about waiting, and the width of a column depends on its contents.
fn first_missing<'a>(shown: &'a str, printed: &str) -> Option<&'a str> {
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut printed = printed.lines().map(squeezed);
    shown.lines().filter(|line| *line != "...").find(|line| {
        let pattern = regex_lite::escape(&squeezed(line)).replace(r"\.\.\.", ".*");
        let pattern = Regex::new(&format!("^{pattern}$")).unwrap();
        !printed.any(|line| pattern.is_match(&line))
    })
}

#[test]
fn the_commands_of_the_tutorial_and_the_readme_work() {
    let w = World::bare();
    let screen = Reader::follow(&w, &read("docs/tutorial.md"), 2);
    assert!(screen.contains("3 jobs: 3 succeeded"), "{screen}");

    // The README starts in a checkout, and shows no output.
    std::os::unix::fs::symlink(Path::new(ROOT).join("examples"), w.project("examples")).unwrap();
    let screen = Reader::follow(&w, &read("README.md"), 1);
    let expected = "H100 ... of 16 free\n(...) hello from rank 1 of 2, ...\n2 jobs: 2 succeeded";
    assert_eq!(first_missing(expected, &screen), None, "{screen}");
}

#[test]
fn shown_output_must_be_printed_whole_and_in_order() {
    let printed = "waiting\nID   LR\n(pid=7) done\n";
    assert_eq!(first_missing("...\nID LR\n(pid=...) done", printed), None);
    assert_eq!(first_missing("(pid=...) done\nID LR", printed), Some("ID LR"));
    assert_eq!(first_missing("done", printed), Some("done"));
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn files_below(directory: &str) -> impl Iterator<Item = PathBuf> {
    let entries = ignore::Walk::new(Path::new(ROOT).join(directory));
    entries.map(|entry| entry.unwrap().into_path()).filter(|path| path.is_file())
}

/// A page without its fenced blocks.
fn prose(page: &Path) -> String {
    read(page).split(FENCE).step_by(2).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let prose = prose(page).to_lowercase();
    let headings = prose.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().replace(' ', "-");
        words.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_of_the_manual_resolves() {
    let link = Regex::new(r"\]\(([^)#\s]*)(?:#([^)\s]*))?\)").unwrap();
    let pages = files_below("docs").filter(|path| path.extension().is_some_and(|e| e == "md"));
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages.chain([Path::new(ROOT).join("README.md")]) {
        for parts in link.captures_iter(&prose(&page)).filter(|parts| !parts[1].contains("://")) {
            let target = match &parts[1] {
                "" => page.clone(),
                path => page.parent().unwrap().join(path),
            };
            let has = |anchor: &str| anchors(&target).iter().any(|own| own == anchor);
            if !(target.exists() && parts.get(2).is_none_or(|anchor| has(anchor.as_str()))) {
                broken.push(format!("{}: {}", page.display(), &parts[0]));
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_that_the_source_names_exists() {
    let name = Regex::new(r"docs/[\w/-]+\.md").unwrap();
    let (mut checked, mut missing) = (0, Vec::new());
    for file in files_below("src") {
        let source = fs::read(&file).unwrap();
        for page in name.find_iter(&String::from_utf8_lossy(&source)) {
            if !Path::new(ROOT).join(page.as_str()).exists() {
                missing.push(format!("{}: {}", file.display(), page.as_str()));
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && missing.is_empty(), "{missing:#?}");
}
