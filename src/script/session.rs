//! The files of one ssh session, which a node's session host runs.

use crate::base::shell;
use crate::base::shell::{export, quote};

pub enum Program {
    Shell,
    /// For the user's own shell, as sshd runs it.
    Command(String),
    Sftp,
    /// Shell text that runs as a job's script does.
    Script(String),
}

pub struct Terminal {
    pub name: String,
    pub columns: u32,
    pub rows: u32,
}

pub struct Session {
    pub program: Program,
    pub terminal: Option<Terminal>,
    /// Shell text that sets variables, and may change the directory.
    pub environment: String,
}

const TOOLS: &str =
    "$TOW_DOOR/tools:$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh";
const BEST_SHELL: &str = "$(command -v bash || command -v sh)";

/// A line that finds one of the node's own programs, or ends the session.
fn find(program: &str, instead: &str) -> String {
    format!(
        "tool=$(PATH={TOOLS}; command -v {program}) || {{ echo 'tow: the node has no `{program}`; {instead}' >&2; exit 127; }}\n"
    )
}

/// A line that enters a directory, which may start with `~`.
pub fn change_directory(path: &str) -> String {
    let word = match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        Some(rest) => format!("\"$HOME\"{}", quote(rest)),
        None => quote(path).into(),
    };
    format!(
        "cd -- {word} 2>/dev/null || {{ echo 'tow: cannot enter the directory' {word} >&2; exit 1; }}\n"
    )
}

impl Session {
    /// For a relay, which runs it in the session's directory.
    pub fn script(&self) -> String {
        let enter = ". \"$TOW_HOLD/enter.sh\"\n";
        // Only bash can hand on the profile's functions, such as `module`.
        let shell = format!("exec \"{BEST_SHELL}\" -c '{enter}exec \"$SHELL\" \"$@\"' -");
        let run = match &self.program {
            Program::Shell => format!("{shell}\n"),
            Program::Command(text) => format!("{shell} -c {}\n", quote(text)),
            Program::Sftp => {
                format!("{enter}{}exec \"$tool\"\n", find("sftp-server", "use rsync or scp -O"))
            }
            Program::Script(text) => {
                let script = format!("{enter}{text}");
                format!("TOW_PHASE=run exec \"{BEST_SHELL}\" -c {} 3>/dev/null\n", quote(&script))
            }
        };
        let mut environment = format!(
            "unset SKYPILOT_INTERNAL_JOB_ID\nrm -f \"$TOW_JOB/env.sh\"\n{}",
            self.environment
        );
        let start = match &self.terminal {
            None => run,
            Some(Terminal { name, columns, rows }) => {
                environment.insert_str(0, &export("TERM", name));
                let inner = format!(
                    "SHELL=$TOW_SHELL\ntty >\"$TOW_JOB/tty\"\nstty echo; {{ stty cols {columns} rows {rows}; stty iutf8; }} 2>/dev/null\n{run}"
                );
                let script = shell::join(["-qfec", &inner, "/dev/null"]);
                let found = find("script", "a terminal needs util-linux");
                format!("{found}TOW_SHELL=${{SHELL:-}} SHELL=/bin/sh exec \"$tool\" {script}\n")
            }
        };
        format!(
            "printf %s {} >env.sh && printf %s {} >start.sh && open_session",
            quote(&environment),
            quote(&start)
        )
    }
}
