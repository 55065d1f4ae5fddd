//! Finds the programs that a task counts on, and that will be missing where it runs.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use super::Task;
use super::image::DEFAULT_IMAGE;
use super::launchers::BEFORE_A_COMMAND;
use crate::base::shell::is_identifier;
use crate::base::text;

/// What a site's jobs have, by the names in `site/tools.sh`.
pub type Tools = BTreeSet<String>;

/// Where a task's scripts run.
pub enum Machine<'a> {
    Image(&'a str),
    Host {
        site: &'a str,
        tools: &'a Tools,
        has_runtime: bool,
    },
    /// The host of a site that nothing is known of.
    Unknown,
}

/// What the default image gives, with the words by which a script shows that it sees to one itself.
const IN_DEFAULT_IMAGE: [(&str, &[&str]); 6] = [
    ("sudo", &[]),
    ("apt", &[]),
    ("conda", CONDA_COMES),
    ("mamba", CONDA_COMES),
    ("git", &["module load"]),
    ("uv", &["astral.sh"]),
];
const CONDA_COMES: &[&str] =
    &["miniconda", "miniforge", "mambaforge", "anaconda3", "conda.sh", "module load"];
const TEMPLATES: [&str; 2] = ["/ray/start_cluster", "/ray/stop_cluster"];

impl Task {
    pub fn tool_notices(&self, machine: &Machine<'_>) -> Vec<String> {
        let scripts = [&self.setup, &self.run].into_iter().flatten().flat_map(|own| own.lines());
        let lines: Vec<_> = scripts.filter(|line| !line.trim_start().starts_with('#')).collect();
        let (called, script) = (programs(&without_documents(&lines)), lines.join("\n"));
        let counts_on = |name: &str| {
            let asks_first = ["command -v", "which", "type"].map(|test| format!("{test} {name}"));
            called.contains(name) && !asks_first.iter().any(|test| script.contains(test))
        };
        let has =
            |name: &str| matches!(machine, Machine::Host { tools, .. } if tools.contains(name));
        let lowered = script.to_lowercase();
        let missing = IN_DEFAULT_IMAGE.into_iter().filter(|(name, cures)| {
            counts_on(name) && !has(name) && !cures.iter().any(|words| lowered.contains(words))
        });
        let missing = missing.map(|(name, _)| name);
        let way_out = "--image-id default runs it as root, in a container with apt, conda and git";
        let mut notices = Vec::new();
        match machine {
            Machine::Host { site, has_runtime, .. } => {
                let way_out = match has_runtime {
                    true => way_out,
                    false => {
                        "the site runs no containers, so load it in your profile there, or change the script"
                    }
                };
                let names = text::list(missing);
                notices.extend((!names.is_empty()).then(|| {
                    format!("the task calls {names}, which jobs on {site} cannot use; {way_out}")
                }));
            }
            Machine::Unknown => {
                let names = text::list(missing.filter(|name| !["git", "uv"].contains(name)));
                notices.extend((!names.is_empty()).then(|| {
                    format!("the task calls {names}, which jobs on most sites cannot use (`tow check` finds out); {way_out}")
                }));
            }
            Machine::Image(image) if DEFAULT_IMAGE.strip_prefix("docker:") == Some(image) => {
                let installs_curl = lines.iter().any(|line| {
                    line.split_once(" install ").is_some_and(|(_, packages)| {
                        packages.contains(" curl") || packages.starts_with("curl")
                    })
                });
                if counts_on("curl") && !installs_curl {
                    notices.push("the task calls curl, which the default image lacks; it has wget, and `conda install -y curl` adds it".into());
                }
                if called.contains("apt") && !script.contains(" update") {
                    notices.push(
                        "the default image has no lists of packages; call `apt-get update` first"
                            .into(),
                    );
                }
            }
            Machine::Image(_) => {}
        }
        if counts_on("docker") && !has("docker") {
            notices.push("the task calls docker, which its job cannot use; name the image in `image_id`, and put its command in `run`".into());
        }
        let mut templates = script.split("sky_templates").skip(1);
        if templates.any(|rest| {
            let path = rest
                .split(|c: char| !c.is_alphanumeric() && !"/_.".contains(c))
                .next()
                .unwrap_or_default();
            !TEMPLATES.iter().any(|own| own.starts_with(path))
        }) {
            notices.push("~/sky_templates has only ray/start_cluster and ray/stop_cluster; keep other scripts in the workdir".into());
        }
        notices
    }
}

/// The lines that are not the text of a here-document.
fn without_documents<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    let (mut kept, mut end) = (Vec::new(), None);
    for line in lines {
        if end.is_some() {
            end.take_if(|end| line.trim() == *end);
            continue;
        }
        let word = line
            .split_once("<<")
            .and_then(|(_, rest)| rest.trim_start_matches('-').split_whitespace().next());
        end = word.map(|word| word.trim_matches(['\'', '"'])).filter(|word| is_identifier(word));
        kept.push(*line);
    }
    kept
}

/// The programs that these lines of shell call by name. What `sudo` runs counts too.
fn programs<'a>(lines: &[&'a str]) -> IndexSet<&'a str> {
    let mut found = IndexSet::new();
    for command in lines.iter().flat_map(|line| commands(line)) {
        let is_opening = |word: &&str| {
            word.contains('=')
                || word.starts_with('-')
                || ["!", "elif", "while", "until"].contains(word)
                || BEFORE_A_COMMAND.contains(word)
        };
        // `command -v NAME` only looks for it.
        let words = command.split_whitespace().take_while(|word| *word != "-v");
        for word in words.filter(|word| !is_opening(word)) {
            found.insert(match word {
                "apt-get" | "dpkg" | "add-apt-repository" => "apt",
                "docker-compose" => "docker",
                "uvx" => "uv",
                other => other,
            });
            if word != "sudo" {
                break;
            }
        }
    }
    found
}

/// Splits a line where a command may begin, which inside quotes is only after `$(`.
fn commands(line: &str) -> Vec<&str> {
    let (mut parts, mut start, mut quote) = (Vec::new(), 0, None);
    for (at, c) in line.char_indices() {
        let splits = match (quote, c) {
            (None, '#') if line[..at].ends_with(' ') => {
                parts.push(&line[start..at]);
                return parts;
            }
            (None, '\'' | '"') => quote.replace(c).is_some(),
            (Some(open), _) if open == c => quote.take().is_none(),
            (Some('"'), '(') => line[..at].ends_with('$'),
            (None, _) => ";&|()`".contains(c),
            _ => false,
        };
        if splits {
            parts.push(&line[start..at]);
            start = at + 1;
        }
    }
    parts.push(&line[start..]);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_programs_that_a_script_counts_on_are_told_of() {
        let tools = Tools::from(["git".into(), "uv".into()]);
        let host = Machine::Host { site: "a", tools: &tools, has_runtime: true };
        let default = Machine::Image(&DEFAULT_IMAGE["docker:".len()..]);
        for (machine, script, expected) in [
            (&host, "sudo -E apt-get install -y x && git clone y", "calls sudo, apt, which"),
            (&host, "if ! conda activate x; then :; fi", "calls conda, which"),
            (&host, "eval \"$(conda shell.bash hook)\"", "calls conda, which"),
            (&host, "A=1 docker run x | tee log", "calls docker"),
            (&host, "~/sky_templates/spark/start", "has only ray"),
            (&host, "echo 'run; sudo this' \"or (conda) that\" # ; docker\n# sudo x", ""),
            (&host, "pip install conda docker; uv run x; ~/sky_templates/ray/start_cluster", ""),
            (
                &host,
                "cat >notes <<'END'\napt is missing\nEND\nls ~/sky_templates/ray; conda list",
                "calls conda, which",
            ),
            (&host, "bash Miniconda3-latest.sh -b; conda create -n x", ""),
            (&host, "if command -v sudo; then sudo true; fi", ""),
            (
                &Machine::Unknown,
                "uv run x; git pull; conda list",
                "calls conda, which jobs on most",
            ),
            (&Machine::Image("ubuntu"), "sudo apt install x; conda list; curl x", ""),
            (&Machine::Image("ubuntu"), "sudo docker ps", "calls docker"),
            (&default, "curl x | sh", "calls curl"),
            (&default, "apt install -y curl; curl x", "apt-get update"),
            (&default, "apt update && apt install -y curl; curl x; conda list", ""),
        ] {
            let notices = Task::command(script).tool_notices(machine);
            assert_eq!(notices.len(), usize::from(!expected.is_empty()), "{script}: {notices:?}");
            assert!(notices.concat().contains(expected), "{script}: {notices:?}");
        }
    }
}
