//! The task file that is nearest to a script. What it cannot say becomes a comment at its top.

use indexmap::IndexMap;

use super::{Directive, Script};
use crate::base::error::Result;
use crate::base::{shell, text};
use crate::model::settings::reserved_option;

/// A task's fields, as lines of YAML, and the remarks on them.
#[derive(Default)]
struct Draft {
    top: Vec<String>,
    resources: Vec<String>,
    volumes: Vec<String>,
    envs: Vec<String>,
    slurm: Vec<String>,
    options: IndexMap<String, String>,
    lost: Vec<String>,
}

/// A value that reads as this very text.
fn scalar(value: &str) -> String {
    let is_plain = value.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c))
        && !value.ends_with(':')
        && !["null", "true", "false", "yes", "no", "on", "off"].contains(&&*value.to_lowercase());
    if is_plain {
        return value.into();
    }
    let escape = |c: char| match needs_escape(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    serde_json::Value::from(value).to_string().chars().map(escape).collect()
}

/// YAML has no way to write it outside double quotes.
fn needs_escape(c: char) -> bool {
    (c.is_control() && !"\t\n".contains(c))
        || "\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}".contains(c)
}

fn field(key: &str, value: &str) -> String {
    format!("{key}: {}", scalar(value))
}

fn block(key: &str, lines: &[String]) -> Vec<String> {
    let nested = lines.iter().map(|line| format!("  {line}"));
    (!lines.is_empty()).then(|| format!("{key}:")).into_iter().chain(nested).collect()
}

pub fn convert(name: &str, script: &Script) -> Result<String> {
    let mut draft = Draft::default();
    let last: IndexMap<_, _> = script.first_component().map(|own| (&own.name, own)).collect();
    last.into_values().for_each(|directive| draft.carry(directive, script));
    draft.add_sizes(script)?;
    let later = script.directives.iter().skip(script.first_component().count());
    for directive in later.filter(|own| !own.starts_component()) {
        draft.lose(directive, "a task has one kind of node, so only the first component is here");
    }
    for line in script.unread_lines() {
        draft.lost.push(format!("line {line}: sbatch takes it for a comment too"));
    }
    let body = body(script);
    if ["$1", "${1", "$@", "${@", "$*"].iter().any(|word| body.contains(word)) {
        draft.lost.push("arguments: a task has none; if the script takes any, use `envs`".into());
    }

    Ok(draft.render(name) + &run_field(&body))
}

/// As a block of lines, unless it has a character that only a quoted string can hold.
fn run_field(body: &str) -> String {
    if body.contains(needs_escape) {
        return field("run", body) + "\n";
    }
    // A first line that is indented would otherwise set the block's own indentation.
    let mut out =
        String::from(if body.starts_with([' ', '\t']) { "run: |2\n" } else { "run: |\n" });
    out.extend(
        body.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("  {line}\n") }),
    );
    out
}

/// A remark may quote a name that has a line break.
fn comment(line: &str) -> String {
    let mark = if line.starts_with('#') { "" } else { "# " };
    format!("{mark}{}\n", text::printable_line(line))
}

/// The script as `run`, which bash reads.
fn body(script: &Script) -> String {
    let is_command = |(index, line): &(usize, &str)| {
        *index > 0 && (*index >= script.header_lines || !line.starts_with(super::MAGIC))
    };
    let lines = script.text.lines().enumerate().filter(is_command).map(|(_, line)| line);
    let commands: String =
        lines.skip_while(|line| line.trim().is_empty()).map(|line| format!("{line}\n")).collect();
    let interpreter = script.interpreter();
    let words: Vec<_> = interpreter.iter().flat_map(|word| word.split_whitespace()).collect();
    let names: Vec<_> = words.iter().filter_map(|word| word.rsplit('/').next()).collect();
    match names.strip_prefix(&["env"]).unwrap_or(&names) {
        // A task has the profile of a login already.
        ["bash" | "sh"] | ["bash" | "sh", "-l" | "--login"] => commands,
        ["bash" | "sh", flags]
            if flags.starts_with('-') && flags[1..].chars().all(|c| "euxvl".contains(c)) =>
        {
            format!("set {}\n{commands}", flags.replace('l', ""))
        }
        _ => format!(
            "script=$(mktemp)\n{}{} \"$script\"\n",
            shell::heredoc("\"$script\"", &commands),
            shell::join(interpreter)
        ),
    }
}

fn has_several_models(option: &str, value: &str) -> bool {
    value.split(',').filter(|item| option != "gres" || item.contains("gpu")).count() > 1
}

impl Draft {
    /// The task file up to `run`. `name` is the script's.
    fn render(mut self, name: &str) -> String {
        let mut lines = vec![format!("# The nearest task to {name}. `tow jobs launch` runs it.")];
        lines.extend((!self.lost.is_empty()).then(|| "#\n# Not carried over:".into()));
        lines.extend(self.lost.iter().map(|remark| format!("#   {remark}")));
        let mut out: String = lines.join("\n").lines().map(comment).collect();
        let options: Vec<_> =
            self.options.iter().map(|(key, own)| format!("{key}: {own}")).collect();
        self.slurm.extend(block("sbatch_options", &options));
        let fields = [
            self.top,
            block("resources", &self.resources),
            block("volumes", &self.volumes),
            block("envs", &self.envs),
            block("config", &block("slurm", &self.slurm)),
            vec!["workdir: .".into(), "run_on: head".into()],
        ];
        out.extend(fields.concat().into_iter().map(|line| line + "\n"));
        out
    }

    /// Notes a directive that the task cannot say, with what happens or what to do instead.
    fn lose(&mut self, directive: &Directive, instead: &str) {
        self.lost.push(format!("{}: {instead}", directive.as_written()));
    }

    /// Puts a directive into the field that means the same, or notes that there is none.
    fn carry(&mut self, directive: &Directive, script: &Script) {
        let (name, value) =
            (directive.name.as_str(), directive.value.as_deref().unwrap_or_default());
        let in_container = script.has("container-image");
        match name {
            "job-name" => self.top.push(field("name", value)),
            "nodes" if value.contains(['-', ',']) => self.lose(directive, "a task takes the least"),
            "mem" if script.memory().is_none() => {
                self.lose(directive, "set `resources.memory`; `tow gpus list -v` has each node's")
            }
            "gres" | "gpus" | "gpus-per-node" if has_several_models(name, value) => {
                self.lose(directive, "a task has one model of GPU, so only the first is here")
            }
            "gpus"
                if !script.has("nodes")
                    && script.gpus().is_some_and(|own| own.count > 1)
                    && script.nodes() == 1 =>
            {
                self.lose(directive, "a task has them all on one node, unless you set `num_nodes`")
            }
            "signal" => {
                self.options.insert(name.into(), scalar(value));
                self.lose(
                    directive,
                    "it is sent, but a task that ends after it has reached its time limit",
                );
            }
            "gpus-per-task" => self.lose(directive, "each node gets as many, bound to no task"),
            "gpus"
                if script.gpus().is_some_and(|own| {
                    !value.ends_with(&own.count.saturating_mul(script.nodes()).to_string())
                }) =>
            {
                self.lose(directive, "each node of a task gets the same number")
            }
            "nodes" | "mem" | "cpus-per-task" | "gres" | "gpus" | "gpus-per-node" | "array" => {}
            "partition" if value.contains(',') => {
                self.lose(directive, "with no `partition`, tow takes the one that starts first")
            }
            "time" if value.parse::<crate::model::slurm::TimeLimit>().is_err() => {
                self.lose(directive, "with no `time`, a task gets the partition's limit")
            }
            "partition" | "time" | "account" | "qos" => self.slurm.push(field(name, value)),
            "container-image" => {
                let image = value.trim_start_matches("docker://").replacen('#', "/", 1);
                self.resources.push(field("image_id", &format!("docker:{image}")));
            }
            "container-mounts" if in_container => value.split(',').for_each(|own| self.mount(own)),
            _ if name.contains("container") => self.lose(directive, "tow starts the container"),
            "export" => self.export(directive, value),
            "chdir" => {
                self.lose(directive, "a task starts in its `workdir`, or after a `cd` in `run`")
            }
            "output" | "error" => self.lose(directive, "`tow jobs logs` shows the output"),
            "input" => self.lose(directive, "redirect it in `run`"),
            "dependency" => {
                self.lose(directive, "pass --depends-on with the ids of `tow jobs queue`")
            }
            "requeue" => {}
            _ if name.len() == 1 => self.lose(directive, "put its long name in `sbatch_options`"),
            _ => match reserved_option(name) {
                Some(instead) => self.lose(directive, instead),
                None => {
                    let value = directive.value.as_deref().map_or("true".into(), scalar);
                    self.options.insert(name.into(), value);
                }
            },
        }
    }

    /// Pyxis has `HOST[:INSIDE][:FLAGS]`.
    fn mount(&mut self, mount: &str) {
        let parts: Vec<_> = mount.split(':').collect();
        if !parts[0].starts_with('/') {
            return self
                .lost
                .push(format!("the mount {mount}: `volumes` takes only absolute paths"));
        }
        let inside = parts.get(1).filter(|path| path.starts_with('/')).unwrap_or(&parts[0]);
        let mode = if parts[1..].contains(&"ro") { "ro" } else { "rw" };
        self.volumes.push(format!("{}:", scalar(inside)));
        self.volumes.extend([field("  host_path", parts[0]), field("  mode", mode)]);
    }

    fn export(&mut self, directive: &Directive, list: &str) {
        let stated = list.split(',').filter_map(|item| item.split_once('='));
        let stated = stated.filter(|(name, _)| shell::is_identifier(name));
        self.envs.extend(stated.map(|(name, value)| field(name, value)));
        if !list.split(',').any(|item| item.eq_ignore_ascii_case("all")) {
            self.lose(directive, "a task has all the variables of your profile");
        }
    }

    fn add_sizes(&mut self, script: &Script) -> Result<()> {
        self.top.extend((script.nodes() > 1).then(|| format!("num_nodes: {}", script.nodes())));
        if script.count("ntasks") > Some(1)
            && !script.has("nodes")
            && !script.has("ntasks-per-node")
        {
            self.lost.push("Slurm's choice of the number of nodes: set `num_nodes`".into());
        }
        if let Some(gpus) = script.gpus() {
            let model = gpus.gres_type.map_or("GPU".into(), |name| name.to_uppercase());
            self.resources.push(field("accelerators", &format!("{model}:{}", gpus.count)));
        }
        // With an `ntasks` option, Slurm holds them once for each task, as it does for the script.
        let has_tasks = ["ntasks", "ntasks-per-node"].iter().any(|name| script.has(name));
        let one_each = (has_tasks && !script.has("cpus-per-gpu")).then_some(1);
        let cpus = script.count("cpus-per-task").or(one_each);
        self.resources.extend(cpus.map(|count| format!("cpus: {count}")));
        self.resources.extend(script.memory().map(|memory| match memory.0 % 1024 {
            0 => format!("memory: {}", memory.0 / 1024),
            _ => format!("memory: {}MB", memory.0),
        }));
        if !script.other_gres().is_empty() {
            self.options.insert("gres".into(), scalar(&script.other_gres().join(",")));
        }
        self.slurm.extend((!script.has("container-image")).then(|| "home: real".into()));
        if let Some(array) = script.array()? {
            let values = match array.indexes[..] {
                [first, .., last] if array.indexes.len() > 10 && array.is_evenly_spaced() => {
                    format!("$(seq -s, {first} {} {last})", array.step())
                }
                ref all => text::list(all).replace(' ', ""),
            };
            let at_once = array.at_once.map(|most| format!(" --max-parallel {most}"));
            self.lost.push(format!(
                "--array={}: launch it with --sweep SLURM_ARRAY_TASK_ID={values}{}",
                script.option("array").unwrap_or_default(),
                at_once.unwrap_or_default()
            ));
        }
        Ok(())
    }
}
